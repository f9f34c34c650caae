"""One queue for threads and asyncio that caps concurrency, paces starts, finds limits and retries."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._api.queue import TaskQueue
from ._api.submit import QueueView
from ._engine.current import current
from ._engine.task import Task
from ._limits.keys import KeyLimits
from ._values.errors import (
    BudgetSpent,
    DeadlockError,
    GaveUp,
    QueueClosed,
    QueueFull,
    TaskFailed,
    TaskTimeout,
)
from ._values.events import Event
from ._values.failure import Failure
from ._values.retry import Backoff, Retry
from ._values.stats import State, Stats

if TYPE_CHECKING:
    from ._limits.adaptive import AdaptiveRate
    from ._limits.automatic import AutoConcurrency, AutoRate
    from ._limits.fixed import Rate
    from ._limits.strategies import Decision, Observation, aimd, linear
    from ._servers.service import service_queue
    from ._streams.journal.public import Journal
    from .http import HttpQueue, http_queue

__all__ = [
    "AdaptiveRate",
    "AutoConcurrency",
    "AutoRate",
    "Backoff",
    "BudgetSpent",
    "DeadlockError",
    "Decision",
    "Event",
    "Failure",
    "GaveUp",
    "HttpQueue",
    "Journal",
    "KeyLimits",
    "Observation",
    "QueueClosed",
    "QueueFull",
    "QueueView",
    "Rate",
    "Retry",
    "State",
    "Stats",
    "Task",
    "TaskFailed",
    "TaskQueue",
    "TaskTimeout",
    "aimd",
    "current",
    "http_queue",
    "linear",
    "service_queue",
]

# A program that only adds tasks needs none of these modules, so each is loaded when a name of it is first
# used.
_LOADED_LATE = {
    "AdaptiveRate": "._limits.adaptive",
    **dict.fromkeys(("AutoConcurrency", "AutoRate"), "._limits.automatic"),
    **dict.fromkeys(("Decision", "Observation", "aimd", "linear"), "._limits.strategies"),
    "Rate": "._limits.fixed",
    "Journal": "._streams.journal.public",
    "service_queue": "._servers.service",
    **dict.fromkeys(("HttpQueue", "http_queue", "http"), ".http"),
}


if not TYPE_CHECKING:  # A type checker would take any misspelt name for one that this provides.

    def __getattr__(name: str) -> Any:
        if name not in _LOADED_LATE:
            raise AttributeError(f"module 'taskqueue' has no attribute {name!r}")
        module = import_module(_LOADED_LATE[name], __name__)
        return globals().setdefault(name, getattr(module, name, None))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# So that tracebacks and pickles show the public name, not the module that it lives in.
for _error in (BudgetSpent, DeadlockError, GaveUp, QueueClosed, QueueFull, TaskFailed, TaskTimeout):
    _error.__module__ = __name__
