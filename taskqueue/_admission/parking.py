"""Parks tickets at shut gates, and is the one place where a gate is looked at again.

That happens when the gate is on the noticeboard's `changed` list, or when the time that it gave has come.
"""

from .._time.clock import NEVER
from .._time.timers import Timers
from .gates import Gate, KeyGate, LimitedGate, Noticeboard, Parked, ServerGate
from .health import GIVEN_UP
from .lane import Lane
from .line import Line, is_ahead
from .reporter import Reporter
from .strays import KeylessGate
from .task_slots import TaskSlots
from .ticket import Ticket


class Parking:
    def __init__(
        self, board: Noticeboard, lanes: tuple[Lane, Lane], task_slots: TaskSlots, reporter: Reporter
    ) -> None:
        self.reviews: Timers[LimitedGate] = Timers()
        self._changed = board.changed
        self._ask_again = board.ask_again
        self._lanes = lanes
        self._task_slots = task_slots
        self._reporter = reporter

    # Parking

    def _park(self, ticket: Ticket, line: Line[Ticket], gate: Gate) -> None:
        origin = line, ticket.site
        if origin not in gate.parked:
            gate.parked[origin] = Parked()
        parked = gate.parked[origin]
        parked.is_turned_away = True
        parked.push(ticket)
        line.remove(ticket)

    def park_at_site(self, ticket: Ticket, line: Line[Ticket]) -> None:
        """Its key's gate keeps the rest of that site's tickets, and is looked at when this one moves on."""
        self._park(ticket, line, ticket.site)

    def park_at_key(
        self, now: float, ticket: Ticket, line: Line[Ticket], gate: KeyGate, ready_at: float
    ) -> None:
        self._park(ticket, line, gate)
        self.count_held_back(ticket, 1)
        self._review_by(gate, ready_at)
        if ticket.is_request and isinstance(ticket.gate, ServerGate):
            self._task_slots.count_stuck(now, ticket.gate)
        for passed in (ticket.site, gate.outer):  # It may have been the one that these had sent back.
            if passed is not None and passed.parked:
                self._changed[passed] = None

    def move_to(self, ticket: Ticket, line: Line[Ticket]) -> None:
        """From wherever it waits, parked or not."""
        left = ticket.line
        assert left is not None
        line.push(ticket)
        left.remove(ticket)
        self.note_left(ticket, left)
        self.note_moved_on(ticket)

    def note_left(self, ticket: Ticket, line: Line[Ticket]) -> None:
        """The ticket has left this line, which may have been one of parked tickets."""
        for gate in ticket.path:
            if line in gate.parked.values():
                self.count_held_back(ticket, -1)

    def note_moved_on(self, ticket: Ticket) -> None:
        """That may let another through its gates."""
        if ticket.site.parked:
            self._changed[ticket.site] = None
        for gate in ticket.path:
            if gate.parked:
                self._changed[gate] = None

    def count_held_back(self, ticket: Ticket, change: int) -> None:
        """A stream reads on past those of its items that are held back."""
        group = ticket.terms.group
        if group is None or ticket.is_request:
            return
        group.count_held_back(ticket.terms.key, change)
        if change > 0 and group.wake is not None:
            self._reporter.after_unlock.append(group.wake)

    # Looking again

    def note_due_reviews(self, now: float) -> None:
        for gate in self.reviews.due(now):
            self._changed[gate] = None
            gate.timer = None

    def look_again(self, now: float) -> None:
        changed = self._changed
        while changed:
            gate, _ = changed.popitem()
            if isinstance(gate, LimitedGate):
                self._review(now, gate)
            if gate.parked:
                self._unpark(gate)
            self._ask_again.discard(gate)

    def _unpark(self, gate: Gate) -> None:
        """Send back the best of each line and site. At a full gate all borrowers go, to ask for loans."""
        is_full = gate.running >= gate.slots
        is_for_all = gate in self._ask_again
        for (line, site), parked in list(gate.parked.items()):
            parked.is_turned_away = False
            while (ticket := parked.head()) is not None:
                line.push(ticket)
                parked.remove(ticket)
                if gate is not site:
                    self.count_held_back(ticket, -1)
                if not (is_for_all or (is_full and ticket.terms.is_borrowing)):
                    break
            if parked.head() is None:
                del gate.parked[line, site]

    def _review(self, now: float, gate: LimitedGate) -> None:
        """Let its limiters make the decisions that are due, and forget it if it is idle."""
        tasks, requests = self._lanes
        quiet_until = max(gate.cooldown_until, tasks.cooldown_until)
        if isinstance(gate, KeyGate):
            has_work = gate.tickets > gate.running
        else:
            has_work = tasks.waiting + requests.waiting > 0
        review_at = NEVER
        for limiter in gate.limiters:
            review_at = min(review_at, limiter.review(now, quiet_until, has_work))
        if isinstance(gate, KeyGate):
            review_at = self._review_key(now, gate, review_at)
        self._review_by(gate, review_at)

    def _review_key(self, now: float, gate: KeyGate, review_at: float) -> float:
        for each in gate.related():
            if isinstance(each, ServerGate) and (each.callers or each.stuck_tasks):
                self._task_slots.count_stuck(now, each)
        gate.has_idle_review = isinstance(gate, ServerGate) and not gate.tickets
        if gate.tickets or review_at < NEVER or not gate.path:
            return review_at
        quiet_at = gate.quiet_at()
        if quiet_at > now:
            return quiet_at
        if isinstance(gate, ServerGate) and (gate.inner or isinstance(gate, KeylessGate)):
            # It stays for its inner gates, or as the tasks with no key will be back. Its failures are stale.
            if gate.health.state is not GIVEN_UP:
                gate.health.recover()
            return NEVER
        self._forget(gate)
        return NEVER

    def _forget(self, gate: KeyGate) -> None:
        tasks, requests = self._lanes
        lane = requests if requests.keys.gates.get(gate.key) in gate.path else tasks
        if lane.last_shut_key is gate:
            lane.last_shut_key = None
        self._cancel_review(gate)
        lane.keys.forget(gate)

    def _review_by(self, gate: LimitedGate, when: float) -> None:
        if when < NEVER and (gate.timer is None or when < gate.timer[0]):
            self._cancel_review(gate)
            gate.timer = self.reviews.set(when, gate)

    def _cancel_review(self, gate: LimitedGate) -> None:
        if gate.timer is not None:
            self.reviews.cancel(gate.timer)
            gate.timer = None


def is_behind_parked(ticket: Ticket, line: Line[Ticket], gate: KeyGate) -> bool:
    """A cheap ticket must not slip past a costly one that is parked, unless that waits for its site."""
    if ticket.terms.is_borrowing:
        return False
    for (origin, site), parked in gate.parked.items():
        first = parked.head() if origin is line else None
        waits_for_site = site.is_shut() and not parked.is_turned_away
        if first is not None and is_ahead(first, ticket) and not waits_for_site:
            return True
    return False
