"""Whether a blocking wait could never end.

A wait can end if any one of the things that it needs can move. So follow those from wait to wait: it is
deadlocked if every path leads to another wait, and one leads back to itself. In doubt a thing can move,
because a false alarm would break a program that works.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from .._admission.ticket import Grant, Ticket
from .._scheduling.job import Job
from .._scheduling.scheduler import Scheduler
from .._scheduling.states import TIMED_OUT, TIMED_OUT_AND_ENDED
from .._time.clock import NEVER

# An idle queue, or any one of several tickets. `None` stands for something that comes by itself.
Goal: TypeAlias = Literal["idle"] | Sequence[Ticket | None]


@dataclass(eq=False)
class Wait:
    goal: Callable[[], Goal]
    is_over: Callable[[], bool]
    attempts: Collection[Grant]  # Those of the waiting thread, which keep their slots.
    loops: Collection[object]  # The event loops that cannot run meanwhile.


def is_deadlocked(scheduler: Scheduler, suspect: Wait, waits: Iterable[Wait]) -> bool:
    if suspect.is_over():
        return False
    if suspect.goal() == "idle":
        needs_loop = any(site.tickets and site.loop in suspect.loops for site in scheduler.admission.sites)
        return bool(suspect.attempts) or needs_loop
    if scheduler.jobs.stalls.gates_to_widen():
        return False
    graph = _WaitGraph(scheduler, [wait for wait in waits if not wait.is_over()])
    reached: set[Wait] = set()
    to_follow = [suspect]
    while to_follow:
        for needed in graph.needs(to_follow.pop()):
            if needed is None:
                return False
            if needed not in reached:
                reached.add(needed)
                to_follow.append(needed)
    return suspect in reached


class _WaitGraph:
    """Each method yields the waits of which one must end first, and `None` for a way out."""

    def __init__(self, scheduler: Scheduler, waits: list[Wait]) -> None:
        self._admission = scheduler.admission
        self._blocked = scheduler.jobs.blocked
        self._by_grant = {grant: wait for wait in waits for grant in wait.attempts}
        self._by_loop = {loop: wait for wait in waits for loop in wait.loops}

    def needs(self, wait: Wait) -> Iterator[Wait | None]:
        goal = wait.goal()
        if goal == "idle" or not goal:
            yield None
            return
        for ticket in goal:
            yield from self._to_settle(ticket)

    def _to_settle(self, ticket: Ticket | None) -> Iterator[Wait | None]:
        if ticket is None or ticket.task is None or ticket.deadline_timer is not None:
            yield None
        elif ticket.grant is not None and not ticket.grant.is_over:
            yield self._to_end(ticket.grant)
        elif ticket in self._blocked:
            yield from self._to_make_room()
        elif ticket.site.loop in self._by_loop:
            yield self._by_loop[ticket.site.loop]
        else:
            yield from self._to_start(ticket)

    def _to_end(self, grant: Grant) -> Wait | None:
        ticket = grant.ticket
        has_timed_out = isinstance(ticket, Job) and ticket.state in (TIMED_OUT, TIMED_OUT_AND_ENDED)
        # When its time is up its task is settled, and its signal may cancel what it waits for.
        if grant.timer or ticket.deadline_timer or has_timed_out:
            return None
        return self._by_grant.get(grant) or self._by_loop.get(grant.site.loop)

    def _to_make_room(self) -> Iterator[Wait | None]:
        yield from map(self._to_end, self._admission.granted)
        for ticket in self._admission.waiting_tickets():
            yield from self._to_settle(ticket)

    def _to_start(self, ticket: Ticket) -> Iterator[Wait | None]:
        holders = self._in_the_way_of(ticket)
        if not holders or not all(map(self._has_holder, self._admission.loans.shared)):
            yield None
        yield from map(self._to_end, holders)

    def _in_the_way_of(self, ticket: Ticket) -> list[Grant]:
        admission = self._admission
        granted = admission.granted
        lane = admission.lanes[ticket.is_request]
        keys = ticket.path
        gate = next((key for key in keys if key.running >= key.slots), None)
        is_key_full = gate is not None
        if gate is not None and admission.loans.key_lender(ticket, gate):
            return []
        if ticket.terms.lenders and not (ticket.terms.is_borrowing and is_key_full):
            return []  # Its turn in its parent's slot will come.
        if is_key_full:
            return [grant for grant in granted if grant.ticket.gate and gate in grant.ticket.gate.path]
        if ticket.site.running >= ticket.site.slots:
            return [grant for grant in granted if grant.site is ticket.site]
        if lane.running >= lane.slots:
            return [grant for grant in granted if grant.ticket.is_request is ticket.is_request]
        return list(granted) if self._stands_still() else []

    def _has_holder(self, ticket: Ticket) -> bool:
        """False for a nested call that waits in a slot whose owner has gone."""
        slots = self._admission.loans.shared[ticket].values()
        return all(any(holder.line is None for holder in slot.holders) for slot in slots)

    def _stands_still(self) -> bool:
        """Nothing is due, as when a rate with `timing="settled"` waits for the waiter."""
        admission = self._admission
        due_at = min(admission.head_ready_at, admission.parking.reviews.earliest, admission.backoffs.earliest)
        return admission.is_open and due_at == NEVER and not admission.shared_limiters()
