"""One queue for threads and asyncio that caps concurrency, paces starts, finds limits and retries."""

from ._base.errors import DeadlockError, QueueClosed, QueueFull, TaskFailed, TaskTimeout
from ._base.failure import Failure
from ._base.stats import State, Stats
from ._policy.keys import KeyLimits
from ._policy.rate.adaptive import AdaptiveRate
from ._policy.rate.auto import AutoRate
from ._policy.rate.fixed import Rate
from ._policy.rate.strategies import Decision, Observation, aimd, linear
from ._policy.retry import Backoff, Retry
from ._runtime.current import current
from ._runtime.task import Task
from ._shell.adding import QueueView
from ._shell.queue import TaskQueue
from .http import http_queue

__all__ = [
    "AdaptiveRate",
    "AutoRate",
    "Backoff",
    "DeadlockError",
    "Decision",
    "Failure",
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

# So that tracebacks and pickles show the public name, not the layer that it lives in.
for _error in (DeadlockError, QueueClosed, QueueFull, TaskFailed, TaskTimeout):
    _error.__module__ = __name__
