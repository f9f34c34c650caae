"""The states of a queue, and the triggers that move between them.

1. A trigger that is not in a state's row does nothing.
2. Tasks start only while running or closed: a closed queue finishes what it accepted.
3. Aborted and failed are final. Their tasks are all settled, though callables may still be running.
"""

from types import TracebackType
from typing import Literal, TypeAlias

from .._admission.admission import Admission
from .._admission.ticket import Ticket
from .._values.errors import QueueClosed
from .._values.stats import State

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
    def __init__(self, name: str, admission: Admission) -> None:
        self.state = OPEN
        self.closed_because = "it was shut down"
        self.allows_follow_ups = True
        self.allows_retries = True  # Also nested calls, once the queue is closed.
        self.failure: BaseException | None = None
        self.failure_traceback: TracebackType | None = None
        self._name = name
        self._admission = admission

    def change(self, now: float, trigger: Trigger) -> bool:
        """Follow the table. Returns whether the state changed."""
        state = TRANSITIONS[self.state].get(trigger)
        if state is None:
            return False
        self.state = state
        self.tell_admission(now)
        return True

    def tell_admission(self, now: float) -> None:
        admission = self._admission
        admission.board.is_heard = self.state not in FINAL
        if admission.holds is not None:
            admission.holds.is_closing = self.state is State.CLOSED
        may_start = self.state in (State.RUNNING, State.CLOSED)
        if admission.is_open and not may_start:
            admission.pause(now)
        elif may_start and not admission.is_open:
            admission.resume(now)

    def closed_error(self, ticket: Ticket, is_follow_up: bool) -> BaseException | None:
        """What keeps the queue from taking this ticket, if anything."""
        if self.failure is not None:
            return self.failure.with_traceback(self.failure_traceback)  # Or it would grow with each raise.
        if self.state is State.ABORTED:
            return self._closed_to(ticket, "it was aborted")
        if self.state is not State.CLOSED or (is_follow_up and self.allows_follow_ups):
            return None
        parent = ticket.terms.parent
        if parent is not None and not parent.is_over and self.allows_retries:
            return None
        return self._closed_to(ticket, self.closed_because)

    def _closed_to(self, ticket: Ticket, reason: str) -> QueueClosed:
        return QueueClosed(
            f"{self._name!r} did not take {ticket.name()}, as {reason}; add work before "
            "the queue ends, such as inside its `with` block"
        )
