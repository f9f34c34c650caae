"""All of a queue that its lock guards.

    Jobs ─────┐
              ├─► Admission
    Requests ─┘

A *command* is a method of one of these that takes the time. The engine runs each under the lock, and then
calls `dispatch`. No user code runs here: it is left in `after_unlock`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._admission.admission import Admission
from .._admission.gates import KeyGate
from .._admission.patience import Patience
from .._admission.reporter import Reporter
from .._admission.ticket import Promise, Ticket
from .._time.clock import NEVER
from .._time.timers import Timers
from .._values.errors import TaskTimeout
from .job import Attempt, Runner
from .jobs import Jobs
from .lifecycle import ENDED, OPEN, Lifecycle
from .owner import TicketOwner
from .replies import CALLBACKS_ELSEWHERE
from .requests import Requests
from .states import RAISED


def _update_from_afar(
    run: Callable[[Callable[[float], Any]], object], action: Callable[[float], None]
) -> None:
    """A limiter's own thread runs no hook. One that waited would keep every answer and renewal waiting."""

    def command(now: float) -> object:
        action(now)
        return CALLBACKS_ELSEWHERE

    run(command)


class Scheduler:
    def __init__(
        self,
        threads: Runner,
        reporter: Reporter,
        max_size: int | None,
        patience: Patience | None,
        classify_timeout: Callable[[Attempt, TaskTimeout], None],
        update: Callable[[Callable[[float], Any]], object],
    ) -> None:
        """`patience` turns on the rules for a server in trouble. The two callables run without the lock."""
        self.reporter = reporter
        self.admission = admission = Admission(reporter, patience, partial(_update_from_afar, update))
        self.lifecycle = lifecycle = Lifecycle(reporter.name, admission)
        self.expiries: Timers[Callable[[float], None]] = Timers()  # These lead to user code.
        self.requests = Requests(admission, lifecycle, self.expiries)
        self.jobs = Jobs(
            admission,
            lifecycle,
            self.expiries,
            threads,
            max_size,
            classify_timeout,
            self.requests.close_responses,
        )
        self.requests.tasks = self.jobs
        admission.tasks.owner = self.jobs
        admission.requests.owner = self.requests
        self.idle_waiters: dict[Promise, bool] = {}  # With whether a failure of the queue is theirs too.
        self.wake_at = NEVER  # When to dispatch again, if nothing happens before.
        self.next_look = NEVER  # When the engine next looks whether a limit binds, for the log.
        self.progress_look_at = -NEVER
        # Until this time, nothing is going on that the short cuts would miss.
        self.plain_until = -NEVER
        self.takes_any_request = False  # It is running,
        self.takes_any_job = False  # and has no `max_size`.

    def dispatch(self, now: float) -> None:
        """Start all that can start."""
        admission = self.admission
        if admission.board.newly_shut:
            self._bound_waits(now)
        if self.jobs.blocked:
            self.jobs.admit_blocked(now)
        admission.poll(now)
        while self.jobs.blocked and self.jobs.admit_blocked(now):
            admission.poll(now)
        if admission.board.error is not None:
            self._fail_queue(now)

        wake_at = admission.head_ready_at  # Comparing is several times quicker than `min`.
        if admission.parking.reviews.earliest < wake_at:
            wake_at = admission.parking.reviews.earliest
        if admission.backoffs.earliest < wake_at and admission.is_open:
            wake_at = admission.backoffs.earliest
        if self.expiries.earliest < wake_at:
            wake_at = self.expiries.earliest
        self.wake_at = wake_at
        self._plan_short_cuts(now)
        if self.idle_waiters and not admission.tasks.running and not self.waiting:
            self._note_idle(now)

    def has_news(self) -> bool:
        """Whether a short cut has left anything for `dispatch` to do, besides starting what waits."""
        board = self.admission.board
        return bool(board.changed or board.error or self.idle_waiters or not self.takes_any_request)

    def expire(self, now: float) -> None:
        """The alarm has rung. Only this ends timeouts and deadlines, so no caller runs their callbacks."""
        for action in self.expiries.due(now):
            action(now)

    def _plan_short_cuts(self, now: float) -> None:
        admission = self.admission
        jobs = self.jobs
        is_shut = not admission.is_open or now < admission.tasks.cooldown_until
        is_waited_for = jobs.blocked or admission.requests.waiting or jobs.stalls.last_added
        if is_shut or is_waited_for or admission.loans.shared or self.reporter.listeners:
            self.plain_until = -NEVER
        else:
            self.plain_until = self.wake_at if self.wake_at < self.next_look else self.next_look
        self.takes_any_request = self.lifecycle.state is OPEN
        self.takes_any_job = self.takes_any_request and jobs.max_size is None

    def _bound_waits(self, now: float) -> None:
        newly_shut = self.admission.board.newly_shut
        while newly_shut:
            gate, _ = newly_shut.popitem()
            ends_a_deadline = self.expiries.earliest <= gate.cooldown_until
            if self.requests.has_bounded_waits or (self.jobs.has_bounded_waits and ends_a_deadline):
                for ticket in self.admission.waiting_tickets(gate if isinstance(gate, KeyGate) else None):
                    self.owner_of(ticket).bound_wait(now, ticket)

    def _note_idle(self, now: float) -> None:
        """Nobody waits for open responses, which may be read later. A queue that has ended lets them go."""
        granted = list(self.admission.granted)
        if any(grant.ticket.task is not None or grant.stop_reason for grant in granted):
            return
        for grant in granted if self.lifecycle.state in ENDED else ():
            self.admission.release(now, grant, False)
        for waiter in list(self.idle_waiters):
            self.jobs.settle_latch(waiter)
        self.idle_waiters.clear()

    def _fail_queue(self, now: float) -> None:
        """A limiter cannot go on, so the tasks fail. Callables that are running are left to finish."""
        board = self.admission.board
        error = board.error
        board.error = None
        if error is None or not self.lifecycle.change(now, "fail"):
            return
        self.lifecycle.failure = error
        self.lifecycle.failure_traceback = error.__traceback__
        self.reporter.queue_failed(error)
        for ticket in self.unsettled():
            self.owner_of(ticket).fail(now, ticket, error, interrupt=False, is_logged=True)
        for waiter, hears_failure in self.idle_waiters.items():
            if hears_failure:
                self.jobs.settle_latch(waiter, RAISED, error)

    # For tickets of either kind

    def owner_of(self, ticket: Ticket) -> TicketOwner[Any]:
        return self.requests if ticket.is_request else self.jobs

    def cancel(self, now: float, ticket: Ticket, reason: object) -> None:
        self.owner_of(ticket).cancel(now, ticket, reason)

    @property
    def waiting(self) -> int:
        """Tickets that are in a line, parked at a gate, or backing off."""
        return self.admission.tasks.waiting + self.admission.requests.waiting

    @property
    def running(self) -> int:
        """The slots in use."""
        return self.admission.tasks.running + self.admission.requests.running

    def unsettled(self) -> list[Ticket]:
        running = [grant.ticket for grant in self.admission.granted if grant.ticket.task is not None]
        return [*self.jobs.blocked, *running, *self.admission.waiting_tickets()]

    def attempts(self) -> list[Attempt]:
        return [grant for grant in self.admission.granted if isinstance(grant, Attempt)]
