"""The states of a queue, and the triggers that move between them.

1. A trigger that is not in a state's row does nothing.
2. Jobs start only while the queue is running or closed: a closed queue finishes what it has accepted.
3. Aborted and failed are final. Their tasks are all settled, though functions may still be running.
"""

from types import TracebackType
from typing import Literal, TypeAlias

from .._values.errors import QueueClosed
from .._values.stats import State
from .job import Job

Trigger: TypeAlias = Literal["add", "pause", "resume", "stop", "shutdown", "abort", "fail"]

_ENDINGS: dict[Trigger, State] = {"shutdown": State.CLOSED, "abort": State.ABORTED, "fail": State.FAILED}
TRANSITIONS: dict[State, dict[Trigger, State]] = {
    State.RUNNING: {"pause": State.PAUSED, "stop": State.STOPPED, **_ENDINGS},
    State.PAUSED: {"resume": State.RUNNING, "stop": State.STOPPED, **_ENDINGS},
    State.STOPPED: {"add": State.RUNNING, **_ENDINGS},
    State.CLOSED: {"abort": State.ABORTED, "fail": State.FAILED},
    State.ABORTED: {},
    State.FAILED: {},
}

OPEN = State.RUNNING  # Looking up a member of an enum is slow before Python 3.12.
HALTED = (State.PAUSED, State.STOPPED)
FINAL = (State.ABORTED, State.FAILED)
ENDED = (State.CLOSED, *FINAL)


class Lifecycle:
    """Which state a queue is in, and what it still accepts."""

    def __init__(self, name: str) -> None:
        self.state = OPEN
        self.closed_because = "it was shut down"
        self.allows_follow_ups = True  # Once it is closed: whether its running tasks may add more.
        self.allows_retries = True  # Once it is closed, this goes for nested jobs too.
        self.failure: BaseException | None = None
        self.failure_traceback: TracebackType | None = None
        self._name = name

    def closed_error(self, job: Job, is_follow_up: bool) -> BaseException | None:
        """What keeps the queue from taking this job, if anything."""
        if self.failure is not None:
            return self.failure.with_traceback(self.failure_traceback)  # Or it would grow with each raise.
        if self.state is State.ABORTED:
            return self._closed_to(job, "it was aborted")
        if self.state is not State.CLOSED or (is_follow_up and self.allows_follow_ups):
            return None
        parent = job.terms.parent
        if parent is not None and not parent.is_over and self.allows_retries:
            return None
        return self._closed_to(job, self.closed_because)

    def _closed_to(self, job: Job, reason: str) -> QueueClosed:
        return QueueClosed(
            f"{self._name!r} did not take {job.name()}, as {reason}; add work before "
            "the queue ends, such as inside its `with` block"
        )
