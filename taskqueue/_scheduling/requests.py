"""The queue's side of an attached request. It is a bare ticket: its caller sends it, and loops to retry.

add -> (admission) -> begin -> enter -> record -> release, and round again if `record` said so
"""

from functools import partial
from threading import get_ident
from typing import Protocol

from .._admission import failures
from .._admission.gates import ServerGate, Site
from .._admission.health import FAILURES_TO_HOLD, LONGEST_GAP, Health
from .._admission.ticket import Grant, Promise, Terms, Ticket
from .._values.errors import TaskTimeout
from .._values.outcome import Kind, Outcome
from .giving_way import give_way_if_due
from .job import Job
from .jobs import Jobs
from .lifecycle import OPEN
from .owner import TicketOwner, unsent
from .states import RAISED, RETURNED


class WaitingSender(Promise, Protocol):
    """The caller that waits to send a request."""

    grant: Grant | None

    def _grant(self, grant: Grant) -> bool:
        """Hand it the grant. Returns true if it was not asleep, and so goes ahead at once."""

    def _interrupt(self, grant: Grant) -> None:
        """Make it stop sending, if that can be done."""


def request() -> None:
    """Stands for a request's function."""


class Request(Ticket):
    __slots__ = ("longest_hold", "made_at", "thread")

    is_request = True
    task: WaitingSender | None
    made_at: float

    def __init__(self, terms: Terms, longest_hold: float | None) -> None:
        self.fn = request
        self.terms = terms
        self.longest_hold = longest_hold  # How long it sits out an unexplained hold, if less than its gate.
        self.thread = get_ident()  # That of its sender.
        self.task = None
        self.line = None
        self.grant = None
        self.gate = None
        self.deadline_timer = None


class Requests(TicketOwner[Request]):
    grant_type = Grant
    tasks: Jobs

    def add(self, now: float, request: Request, sender: WaitingSender, site: Site) -> None:
        request.task = sender
        request.site = site
        request.made_at = now
        terms = request.terms
        if self.lifecycle.state is not OPEN and self._turn_away(now, request):
            return
        self.admission.sites.add(site)
        site.tickets += 1
        if terms.deadline is not None:
            self._set_deadline(now + terms.deadline, request)
        self.admission.enqueue(now, request)
        self._check_wait(now, request)

    def _turn_away(self, now: float, request: Request) -> bool:
        parent = request.terms.parent
        error = self.lifecycle.closed_error(request, is_follow_up=parent is not None and not parent.is_over)
        if error is None:
            self.lifecycle.change(now, "add")
        else:
            self.settle(now, request, RAISED, error)
            self.admission.retire_if_unused(request.site)
        return error is not None

    def begin(self, now: float, grant: Grant) -> None:
        sender = grant.ticket.task
        self.note_sent(grant.ticket)
        if sender._grant(grant):  # type: ignore[union-attr]
            self.admission.enter(now, grant)

    def note_sent(self, request: Ticket) -> None:
        if request.terms.group is not None and (task := request.outermost().grant) is not None:
            task.has_sent = True

    def enter(self, now: float, grant: Grant) -> bool:
        """The sender has woken. Returns whether that may let another start."""
        return grant.awaits_entry and grant.ticket.task is not None and self.admission.enter(now, grant)

    def record(self, now: float, request: Request, outcome: Outcome) -> bool:
        """Take in how a try went, and keep its slot. Returns whether a retry follows the `release`."""
        grant = request.grant
        if request.task is None or grant is None or grant.is_over:
            return False
        if outcome.error is None:
            self.admission.succeed(now, grant, outcome)
            self.settle(now, request, RETURNED, None)
        elif not failures.judge(self.admission, now, grant, outcome, self.lifecycle.allows_retries):
            self.fail(now, request, outcome.error, outcome, interrupt=False)
        else:
            give_way_if_due(self.tasks, now, grant, request.made_at, outcome)
        return grant.is_retried

    def record_headers(self, now: float, request: Request, success: Outcome) -> None:
        """The try has succeeded so far, and keeps its slot until its body has been read."""
        if request.grant is not None:
            request.grant.open_reply = Outcome(Kind.SUCCEEDED, host=success.host)
        self.record(now, request, success)

    def record_broken_body(self, now: float, grant: Grant, kind: Kind) -> None:
        """Its caller deals with that. Only the limits need to know."""
        if grant.open_reply is not None:
            grant.open_reply = Outcome(kind, duration=now - grant.entered_at)

    def release(self, now: float, request: Request, grant: Grant) -> None:
        """Give the slot back. If no outcome was recorded, the request counts as cancelled."""
        if grant.is_over:
            return
        if request.task is not None and not grant.is_retried:
            self.cancel(now, request, None, interrupt=False)
        if grant.open_reply is not None and _has_timed_out(request.terms.parent):
            self.record_broken_body(now, grant, Kind.TIMED_OUT)
        is_retried = request.task is not None
        self.admission.release(now, grant, is_retried)
        if is_retried:
            self._check_wait(now, request)

    def close_responses(self, now: float, attempt: Grant) -> None:
        """A task that has failed will not read its open responses, though its error may keep them."""
        if not self.admission.requests.running:
            return
        for grant in list(self.admission.granted):
            ticket = grant.ticket
            is_open_response = ticket.is_request and ticket.task is None and grant.stop_reason is None
            if is_open_response and grant.is_inside(attempt):
                self.admission.release(now, grant, False)

    def settle(
        self, now: float, ticket: Request, status: int, value: object, is_logged: bool = False
    ) -> None:
        sender = ticket.task
        if sender is None:
            return
        line = ticket.line
        is_backing_off = line is None and ticket.grant is not None and ticket.grant.is_over
        sender._settle(status, value)
        ticket.task = None
        ticket.line = None
        if ticket.deadline_timer is not None:
            self.expiries.cancel(ticket.deadline_timer)
            ticket.deadline_timer = None
        if line is not None or is_backing_off:
            self.admission.withdraw(now, ticket, line)

    def _interrupt(self, ticket: Request) -> None:
        assert ticket.task is not None and ticket.grant is not None
        ticket.task._interrupt(ticket.grant)

    # Waits that are not worth it

    def _check_wait(self, now: float, request: Request) -> None:
        if request.terms.group is not None:
            self.cancel_if_stream_stopped(now, request)
        if request.longest_hold is not None:
            self.has_bounded_waits = True
        if request.deadline_timer is not None or (request.longest_hold is not None and _held(request)):
            self.bound_wait(now, request)

    def cancel_if_stream_stopped(self, now: float, ticket: Request) -> None:
        group = ticket.terms.group
        if group is None or group.stop_reason is None:
            return
        task = ticket.outermost()
        assert isinstance(task, Job)
        has_begun = task.grant is not None and task.grant.has_sent
        if group.lets_requests_finish and has_begun and not self._must_sit_out(now, ticket):
            self.has_bounded_waits = True  # It is asked again if a hold begins.
            return
        self.tasks.cancel(now, task, group.stop_reason)
        self.cancel(now, ticket, group.stop_reason)

    def _must_sit_out(self, now: float, request: Request) -> bool:
        gates = (self.admission.requests, *request.path)
        is_long = any(gate.cooldown_until > now + LONGEST_GAP for gate in gates)
        has_kept_failing = request.grant is not None and request.grant.number >= FAILURES_TO_HOLD
        return is_long or has_kept_failing or _held(request) is not None

    def bound_wait(self, now: float, ticket: Request) -> None:
        super().bound_wait(now, ticket)
        if ticket.task is not None:
            self.cancel_if_stream_stopped(now, ticket)
        health = _held(ticket)
        if ticket.longest_hold is not None and health is not None:
            self.expiries.set(
                now + ticket.longest_hold, partial(self._lose_patience, ticket, health.hold.since)
            )

    def _lose_patience(self, request: Request, held_since: float, now: float) -> None:
        health = _held(request)
        if request.task is None or health is None or health.hold.since != held_since:
            return
        is_waiting = request.grant is None or request.grant.is_over
        if is_waiting and health.is_unexplained(now):
            reason = (
                f"it is down, and a request outside any task waits {request.longest_hold:g} s at most; "
                "to wait longer, give the queue a patience="
            )
            self.fail(now, request, unsent(request, health.error(reason)))
        else:
            self.expiries.set(now + 1, partial(self._lose_patience, request, held_since))


def _has_timed_out(task: Grant | None) -> bool:
    return task is not None and task.stop_reason is not None and isinstance(task.stop_reason[0], TaskTimeout)


def _held(request: Request) -> Health | None:
    """That of the first of its gates that is held."""
    for gate in request.path:
        if isinstance(gate, ServerGate) and gate.is_held():
            return gate.health
    return None
