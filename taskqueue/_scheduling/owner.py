"""What jobs and requests have in common: the ways in which a ticket can end early."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from .._admission import failures
from .._admission.admission import Admission
from .._admission.ticket import Grant, Promise, Ticket
from .._time.timers import Timers
from .._values.errors import GaveUp, TaskTimeout
from .._values.outcome import Kind, Outcome
from .lifecycle import Lifecycle
from .states import CANCELLED, RAISED, RETURNED

T = TypeVar("T", bound=Ticket)


class TicketOwner(ABC, Generic[T]):
    """Owns the tickets of one lane."""

    def __init__(
        self, admission: Admission, lifecycle: Lifecycle, expiries: Timers[Callable[[float], None]]
    ) -> None:
        self.admission = admission
        self.lifecycle = lifecycle
        self.expiries = expiries
        self.reporter = admission.reporter
        self.after_unlock = admission.reporter.after_unlock
        self.has_bounded_waits = False  # Some ticket has had a reason not to sit out every hold.

    @abstractmethod
    def settle(self, now: float, ticket: T, status: int, value: object, is_logged: bool = False) -> None:
        """Give the outcome to whoever waits for it. This happens once, whatever races for it."""

    @abstractmethod
    def cancel_if_stream_stopped(self, now: float, ticket: T) -> None:
        """For a ticket that would have to start. A nested one takes its task along, which cannot end well."""

    @abstractmethod
    def _interrupt(self, ticket: T) -> None:
        """Make its running work stop, if that can be done."""

    def cancel(self, now: float, ticket: T, reason: object, *, interrupt: bool = True) -> None:
        """Cancel one ticket, as opposed to dropping it with its queue or its loop."""
        is_in_admission = ticket.line is not None or ticket.grant is not None
        if ticket.task is not None and is_in_admission:
            for counters in failures.counters_of(self.admission, ticket):
                counters.cancelled += 1
        self.drop(now, ticket, reason, interrupt=interrupt)

    def drop(self, now: float, ticket: T, reason: object, *, interrupt: bool = True) -> None:
        if ticket.task is not None:
            if self.reporter.listeners:
                self.reporter.ended("cancelled", ticket, now)
            self._stop(ticket, reason, interrupt)
            self.settle(now, ticket, CANCELLED, reason)

    def fail(
        self,
        now: float,
        ticket: T,
        error: BaseException | None,
        outcome: Outcome | None = None,
        *,
        interrupt: bool = True,
        is_logged: bool = False,
    ) -> None:
        if ticket.task is not None:
            self.reporter.failed(ticket, error, outcome, now, is_logged)
            if interrupt:
                self._stop(ticket, error, True)
            self.settle(now, ticket, RAISED, error, is_logged or ticket.terms.is_fired)

    def refuse(self, now: float, ticket: T, error: GaveUp) -> None:
        assert ticket.gate is not None
        refusing = next((gate for gate in ticket.gate.path if gate.is_held()), ticket.gate)
        self.reporter.gave_up(refusing, error)
        self.fail(now, ticket, unsent(ticket, error), is_logged=True)

    def end_with(self, now: float, ticket: T, failure: Outcome) -> None:
        self.fail(now, ticket, failure.error, failure)

    def _stop(self, ticket: T, reason: object, interrupt: bool) -> None:
        grant = ticket.grant
        if grant is not None and not grant.is_over and grant.stop_reason is None:
            grant.stop_reason = (reason,)
            if interrupt:
                self._interrupt(ticket)
            if grant.signal is not None:
                self.settle_latch(grant.signal)

    def settle_latch(self, latch: Promise, status: int = RETURNED, value: object = None) -> None:
        callbacks = latch._settle(status, value, True)
        if callbacks is not None:
            self.after_unlock.append(callbacks)

    # Deadlines

    def _set_deadline(self, when: float, ticket: T) -> None:
        self.has_bounded_waits = True
        ticket.deadline_timer = self.expiries.set(when, partial(self._miss_deadline, ticket))

    def bound_wait(self, now: float, ticket: T) -> None:
        """The ticket waits, perhaps at a gate that is shut for longer than it has."""
        deadline = ticket.deadline_timer
        if deadline is None or ticket.gate is None or self.admission.holds is None:
            return
        if any(deadline[0] <= gate.cooldown_until for gate in (self.admission.tasks, *ticket.gate.path)):
            self._miss_deadline(ticket, now, "would be held by a cooldown beyond")

    def _miss_deadline(self, ticket: T, now: float, why: str = "was not done by") -> None:
        error = TaskTimeout(
            f"{ticket.name()} {why} its deadline of {ticket.terms.deadline:g} s; "
            "that includes all its waits, so raise deadline= or its priority"
        )
        grant = ticket.grant
        if grant is not None and not grant.is_over and not grant.is_retried:
            self._count_as_failure(now, grant, error)
        self.fail(now, ticket, error)

    def _count_as_failure(self, now: float, grant: Grant, error: TaskTimeout) -> None:
        admission = self.admission
        for counters in failures.counters_of(admission, grant.ticket):
            counters.failed += 1
        if grant.awaits_entry:
            return
        outcome = Outcome(Kind.FAILED, None, error, now - grant.entered_at)
        if admission.holds is None:  # With no rules of HTTP, any failure may mean "too fast".
            limiters = (permit.limiter for permit in grant.permits)
            outcome.refused_by = [it for it in limiters if it.hears_refusals and it.on is None]
        admission.tell_limiters(now, grant, outcome)


def unsent(ticket: Ticket, error: BaseException) -> BaseException:
    """A limit's error says why it gave up. This adds whose error it is."""
    again = " again" if ticket.grant else ""
    error.args = (f"{ticket.name()} was not sent{again}: {error}",)
    return error
