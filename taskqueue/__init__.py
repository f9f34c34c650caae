"""One queue for threads and asyncio that caps concurrency, paces starts, finds limits and retries."""

from ._api.current import current
from ._api.queue import TaskQueue
from ._api.submit import QueueView
from ._api.task import Task
from ._limits.adaptive import AdaptiveRate
from ._limits.automatic import AutoConcurrency, AutoRate
from ._limits.fixed import Rate
from ._limits.keys import KeyLimits
from ._limits.strategies import Decision, Observation, aimd, linear
from ._values.errors import DeadlockError, GaveUp, QueueClosed, QueueFull, TaskFailed, TaskTimeout
from ._values.events import Event
from ._values.failure import Failure
from ._values.retry import Backoff, Retry
from ._values.stats import State, Stats
from .http import HttpQueue, http_queue

__all__ = [
    "AdaptiveRate",
    "AutoConcurrency",
    "AutoRate",
    "Backoff",
    "DeadlockError",
    "Decision",
    "Event",
    "Failure",
    "GaveUp",
    "HttpQueue",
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
]

# So that tracebacks and pickles show the public name, not the module that it lives in.
for _error in (DeadlockError, GaveUp, QueueClosed, QueueFull, TaskFailed, TaskTimeout):
    _error.__module__ = __name__
