import queue
from typing import Any


class QueueFull(queue.Full):
    """The queue already holds `max_size` tasks. `put` waits for room instead."""


class QueueClosed(RuntimeError):
    """The queue was shut down or aborted, and takes no more tasks."""


class DeadlockError(RuntimeError):
    """This wait could never end, so it was refused."""


class TaskTimeout(TimeoutError):
    """An attempt outlived its `timeout`, or a task its `deadline`."""


class TaskFailed(Exception):
    """The task's last attempt returned `value`, which counts as a failure."""

    def __init__(self, message: str, value: Any = None) -> None:
        super().__init__(message)
        self.value = value


class GaveUp(TaskFailed):
    """The server has been in trouble for too long, or waiting cannot help, so this was not sent.

    The server's last failure is its `__cause__`, or its `value` if that was a returned response.
    """


class BudgetSpent(GaveUp):
    """The queue's `budget` has no room for this, so it was not sent."""
