"""Decides who may start. A ticket's whole way through, from the top of this file down:

    enqueue -> poll -> (the owner begins it) -> enter -> succeed, or `failures.judge` -> release

`release` lines a failed ticket up again if it is to be retried. `withdraw` takes one out that still waits.

Nothing starts but in `poll`, which the scheduler calls after every change. Every other method only notes
which gates it may have opened.

Ctrl-C can land at any call. So a ticket is put in its new place before it leaves the old one, and
`recount.py` can then count everything afresh.
"""

from collections.abc import Callable

from .._limits.interface import CATCH_UP, Limiter
from .._time.clock import NEVER
from .._time.timers import Timers
from .._values.errors import GaveUp
from .._values.outcome import Outcome
from . import holds
from .gates import Gate, KeyGate, Noticeboard, Site
from .health import HEALTHY, Patience
from .lane import Lane
from .line import Line, rank_of
from .loans import Loans
from .parking import Parking
from .refunds import Refunds, give_back
from .reporter import Reporter
from .task_slots import TaskSlots
from .ticket import Grant, Terms, Ticket

_MOST_GROUP_KEYS = 1000


class Admission:
    def __init__(
        self, reporter: Reporter, patience: Patience | None, update: Callable[[Callable[[float], None]], None]
    ) -> None:
        """`patience` turns on the rules for a server in trouble. `update` is for limiters' own threads."""
        self.reporter = reporter
        self.patience = patience
        self.board = Noticeboard(reporter.limit_changed, update)
        self.tasks = Lane(self.board, patience)
        self.requests = Lane(self.board, patience)
        self.tasks.serves.append(self.requests)
        self.lanes = (self.tasks, self.requests)  # A ticket's `is_request` is the index of its lane.
        self.sites: set[Site] = set()  # Those that have tickets.
        self.granted: dict[Grant, None] = {}
        self.backoffs: Timers[Ticket] = Timers()
        self.task_slots = TaskSlots(self.tasks, self.requests, reporter)
        self.parking = Parking(self.board, self.lanes, self.task_slots, reporter)
        self.loans = Loans(self.parking)
        self.refunds = Refunds(self.tasks, self.requests)
        self.paused_at = NEVER
        self.is_open = True  # Not paused, so tickets may start.
        self.head_ready_at = NEVER  # When a line whose head had to stay there may move.
        self.numbers = 0  # Given to tickets so far.
        self.serials = 0  # Given to grants so far.

    # Lining up

    def enqueue(self, now: float, ticket: Ticket) -> None:
        lane = self.lanes[ticket.is_request]
        terms = ticket.terms
        ticket.number = self.numbers = self.numbers + 1
        if terms.key_limits is not None:
            self._join_key(ticket, lane)
        lane.line.push(ticket)
        lane.waiting += 1
        if terms.parent is not None or terms.lenders or self.reporter.listeners:
            self._after_lining_up(now, ticket)

    def _join_key(self, ticket: Ticket, lane: Lane) -> None:
        terms = ticket.terms
        gate = lane.keys.get(terms.key) or self._new_gate(terms, lane)
        ticket.gate = gate
        gate.tickets += 1
        if ticket.is_request and terms.parent is not None:
            gate.callers[terms.parent] = gate.callers.get(terms.parent, 0) + 1
        if terms.group is not None:
            used = terms.group.request_keys if ticket.is_request else terms.group.task_keys
            if len(used) < _MOST_GROUP_KEYS:
                used.add(terms.key)

    def _new_gate(self, terms: Terms, lane: Lane) -> KeyGate:
        assert terms.key_limits is not None
        gate = lane.gate_of(terms.key, terms.key_limits)
        if terms.key in self.tasks.keys:  # A host may be told to cool down before its first request.
            gate.cooldown_until = self.tasks.keys[terms.key].cooldown_until
        return gate

    def _after_lining_up(self, now: float, ticket: Ticket) -> None:
        terms = ticket.terms
        parent = terms.parent
        ticket.queued_at = now
        if terms.is_call and parent is not None and parent.can_be_refunded():
            self.refunds.take_over(now, parent, ticket)
            self.tell_limiters(now, parent, None)
        if terms.lenders:
            self.loans.offer(ticket, self.lanes[ticket.is_request])

    # Starting

    def poll(self, now: float) -> None:
        """Start all that can start."""
        tasks = self.tasks
        board = self.board
        self.head_ready_at = NEVER
        if self.backoffs.earliest <= now and self.is_open:
            self._end_backoffs(now)
        if self.parking.reviews.earliest <= now:
            self.parking.note_due_reviews(now)
        while True:
            if board.changed:
                self.parking.look_again(now)
            if not self.is_open or board.error is not None:
                return
            if tasks.waiting and self.requests.keys:
                self.task_slots.update(now)
            if self.requests.waiting or self.loans.shared:
                has_moved = self._advance_best_line(now)
            elif tasks.waiting and tasks.running < tasks.slots:
                has_moved = self._advance(now, tasks, tasks.line)
            else:
                return
            if not has_moved:
                return

    def _end_backoffs(self, now: float) -> None:
        for ticket in self.backoffs.due(now):
            if ticket.line is None and ticket.grant is not None and ticket.grant.is_over:
                self._line_up_again(now, ticket)
                self.lanes[ticket.is_request].backing_off -= 1
                self.parking.count_held_back(ticket, -1)
                self._after_lining_up(now, ticket)

    def _advance_best_line(self, now: float) -> bool:
        """Among equals, requests and nested calls go first, as they belong to work that has begun."""
        tasks, requests = self.lanes
        has_task = tasks.waiting and tasks.running < tasks.slots
        if not (has_task or self.loans.shared):
            return requests.running < requests.slots and self._advance(now, requests, requests.line)
        heads: list[tuple[float, int, Lane, Line[Ticket]]] = []
        for lane in (requests, tasks):
            if self.loans.shared and (ticket := lane.borrowers.head()):
                heads.append((-ticket.terms.priority, len(heads), lane, lane.borrowers))
            if lane.running < lane.slots and (ticket := lane.line.head()):
                heads.append((-ticket.terms.priority, len(heads), lane, lane.line))
        heads.sort()
        for _, _, lane, line in heads:  # noqa: SIM110 (a generator would double the cost of a request)
            if self._advance(now, lane, line):
                return True
        return False

    def _advance(self, now: float, lane: Lane, line: Line[Ticket]) -> bool:
        """Start, park or refuse the head of a line. Returns false if it has to stay there."""
        ticket = line.head()
        if ticket is None:
            return False
        site = ticket.site
        is_full = site.running >= site.slots and not ticket.terms.is_borrowing
        # A site that is slow to begin its work gets no more, or that would come out as a burst.
        if is_full or site.unentered >= CATCH_UP:
            self.parking.park(ticket, line, site)
            return True
        demand = self.refunds.demand_of(ticket) if self.refunds.trials else ticket.terms
        gate = ticket.gate
        try:
            if gate is not None:
                ready_at = self._ask_key(now, ticket, demand, line, gate)
                if ready_at > now:
                    return self._wait_at_key(now, ticket, lane, line, gate, ready_at)
                if gate.health is not None and gate.health.state is not HEALTHY:
                    ticket = holds.choose_probe(ticket, line, gate)
                    demand = self.refunds.demand_of(ticket)
            if lane.asked or lane.cooldown_until > now:
                if demand.to_refund:
                    give_back(now, demand, lane.asked)
                ready_at = lane.ready_at(demand, now)
                if ready_at > now:  # Nobody in this line passes, so cheap tickets cannot starve a costly one.
                    self.head_ready_at = min(self.head_ready_at, ready_at)
                    return False
        except GaveUp as refusal:
            lane.owner.refuse(now, ticket, refusal.with_traceback(None))
        else:
            self._grant(now, ticket, demand, lane)
        return True

    def _ask_key(self, now: float, ticket: Ticket, demand: Terms, line: Line[Ticket], gate: KeyGate) -> float:
        if gate.running >= gate.slots and not self.loans.key_lender(ticket, gate):
            gate.reason = "concurrency"
            return NEVER
        if line in gate.parked and not demand.is_borrowing:
            first = gate.parked[line].head()
            if first is not None and rank_of(first) < rank_of(ticket):
                return NEVER  # A cheap ticket must not slip past a costly one.
        if demand.to_refund:
            give_back(now, demand, gate.asked)
        health = gate.health
        if health is not None and health.last_failure is not None:
            ready_at = holds.ready_at(now, ticket, gate, health)
            if ready_at > now:
                return ready_at
        return gate.ready_at(demand, now)

    def _wait_at_key(
        self, now: float, ticket: Ticket, lane: Lane, line: Line[Ticket], gate: KeyGate, ready_at: float
    ) -> bool:
        lane.last_shut_key = gate
        is_only_gate = gate.key is None and len(lane.keys) == 1
        if is_only_gate and line is lane.line and not gate.parked:  # Parking it would let nobody past.
            lane.reason = gate.reason
            self.head_ready_at = min(self.head_ready_at, ready_at)
            return False
        self.parking.park_at_key(now, ticket, line, gate, ready_at)
        return True

    def _grant(self, now: float, ticket: Ticket, demand: Terms, lane: Lane) -> None:
        site = ticket.site
        gate = ticket.gate
        line = ticket.line
        assert line is not None
        self.serials += 1
        grant = lane.owner.grant_type(ticket, self.serials, now)
        if ticket.grant is not None:
            grant.follow(ticket.grant)
        if gate is not None or lane.asked:  # First, so that Ctrl-C cannot leave a start unpaid for.
            self.take_permits(now, grant, demand, lane.asked if gate is None else lane.asked + gate.asked)
        self.granted[grant] = None
        ticket.grant = grant
        ticket.line = None
        lane.waiting -= 1
        lane.counters.started += 1
        site.running += 1
        if not demand.is_borrowing:
            lane.running += 1
        line.remove(ticket)
        if gate is not None:
            self._take_key_slot(now, grant, line, gate)
        if site.parked:
            self.board.changed[site] = None
        if self.reporter.listeners:
            self.reporter.started(ticket, now)
        lane.owner.begin(now, grant)

    def take_permits(self, now: float, grant: Grant, demand: Terms, limiters: list[Limiter]) -> None:
        permits = []
        for limiter in limiters:
            permit = limiter.take(demand, now)
            if permit is not None:
                permits.append(permit)
                if permit.spacing > grant.spacing:
                    grant.spacing = permit.spacing
        grant.permits = grant.unfinished = permits
        grant.awaits_entry = True
        grant.site.unentered += grant.spacing
        if demand.charge is not None:
            grant.charge = demand.charge
            grant.charge.permits = permits
        if self.refunds.trials and not grant.ticket.is_request:
            self.refunds.note_start(grant, demand)

    def _take_key_slot(self, now: float, grant: Grant, line: Line[Ticket], gate: KeyGate) -> None:
        ticket = grant.ticket
        gate.counters.started += 1
        if not (ticket.terms.is_borrowing and self.loans.borrow_key_slot(ticket, gate)):
            gate.running += 1
        if gate.parked:
            self.parking.note_left(ticket, line)
            self.board.changed[gate] = None
        if gate.health is not None:
            holds.note_start(now, grant, gate.health)

    def enter(self, now: float, grant: Grant) -> bool:
        """The work is about to begin. Returns whether that may let another start.

        Rates count from here, or a blocked loop would save up a burst.
        """
        grant.entered_at = now
        for permit in grant.permits:
            permit.limiter.enter(permit, now)
        self._stop_expecting(grant)
        if self.tasks.running < self.tasks.slots or self.board.changed:
            return True
        return bool(self.requests.waiting or self.loans.shared)

    def move(self, grant: Grant, site: Site) -> None:
        """The work goes on at another site. A retry would still begin at the first."""
        grant.site.running -= 1
        self.parking.note_moved_on(grant.ticket)
        grant.site = site
        self.sites.add(site)
        site.running += 1
        site.tickets += 1

    def _stop_expecting(self, grant: Grant) -> None:
        site = grant.ticket.site
        gate = grant.ticket.gate
        grant.awaits_entry = False
        site.unentered = site.unentered - grant.spacing if site.unentered > grant.spacing else 0.0
        if site.parked:
            self.board.changed[site] = None
        if gate is not None and gate.parked:
            self.board.changed[gate] = None

    # Ending

    def succeed(self, now: float, grant: Grant, outcome: Outcome) -> None:
        ticket = grant.ticket
        gate = ticket.gate
        self.lanes[ticket.is_request].counters.succeeded += 1
        if gate is not None:
            gate.counters.succeeded += 1
            gate.host = outcome.host
            if gate.health is not None:
                holds.note_success(now, grant, outcome, gate, gate.health, self.reporter)
            if ticket.is_request:
                self.task_slots.note_served(now, gate)
        if grant.unfinished:
            self.tell_limiters(now, grant, outcome)
        if self.reporter.listeners:
            self.reporter.ended("succeeded", ticket, now)

    def tell_limiters(self, now: float, grant: Grant, outcome: Outcome | None) -> None:
        """With no outcome, the start says nothing about the server. Nor does any during a pause."""
        permits = grant.unfinished
        grant.unfinished = ()
        if self.refunds.trials and grant.function and not grant.is_refunded:
            self.refunds.note_no_refund(now, grant, outcome)
        for permit in permits:
            permit.limiter.finish(permit, outcome if self.is_open else None, now)
        gate = grant.ticket.gate
        if gate is not None and gate.parked:
            self.board.changed[gate] = None

    def release(self, now: float, grant: Grant, is_retried: bool) -> None:
        """The work has really ended. Free the slot, and line up any retry after `grant.retry_in`."""
        ticket = grant.ticket
        lane = self.lanes[ticket.is_request]
        gate = ticket.gate
        if grant.unfinished:
            self.tell_limiters(now, grant, None)
        if grant.awaits_entry:
            self._stop_expecting(grant)
        if is_retried and grant.retry_in:
            grant.timer = self.backoffs.set(min(now, self.paused_at) + grant.retry_in, ticket)
        elif is_retried:
            self._line_up_again(now, ticket)
        del self.granted[grant]
        grant.is_over = True
        grant.site.running -= 1
        if ticket in self.loans.shared or ticket in self.loans.applicants:
            self.loans.release(now, ticket, lane, grant)
        else:
            lane.running -= 1
            if gate is not None:
                gate.running -= 1
            for permit in grant.permits:
                permit.limiter.release(permit, now)
        if gate is not None and gate.health is not None and gate.health.probe is grant:
            gate.health.probe = None
        if grant.site is not ticket.site:
            grant.site.tickets -= 1
            self.retire_if_unused(grant.site)
        if is_retried:
            self._wait_again(now, ticket, lane)
        else:
            self._leave(ticket)

    def _line_up_again(self, now: float, ticket: Ticket) -> None:
        """It goes to the back, unless others that it belongs with wait for it, or its server failed."""
        history = ticket.grant.history if ticket.grant else None
        keeps_place = history is not None and history.keeps_place
        if not (keeps_place or ticket.is_request or ticket.terms.group):
            ticket.number = self.numbers = self.numbers + 1
        self.lanes[ticket.is_request].line.push(ticket)

    def _wait_again(self, now: float, ticket: Ticket, lane: Lane) -> None:
        lane.waiting += 1
        self.parking.note_moved_on(ticket)
        if ticket.line is None:
            lane.backing_off += 1
            self.parking.count_held_back(ticket, 1)
        else:
            self._after_lining_up(now, ticket)

    def withdraw(self, now: float, ticket: Ticket, line: Line[Ticket] | None) -> None:
        """Take out a ticket that waited in this line, or else backed off. Clear its `line` first."""
        lane = self.lanes[ticket.is_request]
        if line is not None:
            line.remove(ticket)
            self.parking.note_left(ticket, line)
        elif ticket.grant is not None and ticket.grant.timer is not None:
            self.backoffs.cancel(ticket.grant.timer)
            lane.backing_off -= 1
            self.parking.count_held_back(ticket, -1)
        lane.waiting -= 1
        if ticket in self.loans.shared:
            self.loans.release(now, ticket, lane, None)
        self._leave(ticket)

    def _leave(self, ticket: Ticket) -> None:
        terms = ticket.terms
        site = ticket.site
        gate = ticket.gate
        ticket.grant = None
        if terms.lenders:
            self.loans.forget(ticket)
        site.tickets -= 1
        if site.parked:
            self.board.changed[site] = None
        if not site.tickets:
            self.retire_if_unused(site)
        if gate is None:
            return
        ticket.gate = None
        gate.tickets -= 1
        if ticket.is_request and (requests := gate.callers.pop(terms.parent, 0)) > 1:
            gate.callers[terms.parent] = requests - 1
        if gate.parked or gate.stuck_tasks or not (gate.tickets or gate.has_idle_review):
            self.board.changed[gate] = None

    def retire_if_unused(self, site: Site) -> None:
        if not site.tickets:
            site.retire()
            self.sites.discard(site)

    # The queue as a whole

    def pause(self, now: float) -> None:
        self.is_open = False
        self.paused_at = now
        for gate in (*self.lanes, *self.key_gates()):
            for limiter in gate.limiters:
                limiter.pause()

    def resume(self, now: float) -> None:
        paused_at = self.paused_at
        self.is_open = True
        self.paused_at = NEVER
        self.backoffs.postpone(now - paused_at)
        for gate in self.key_gates():
            if gate.health is not None:
                gate.health.note_pause(paused_at, now)
        self.look_at_all()

    def look_at_all(self) -> None:
        gates: list[Gate] = [*self.sites, self.tasks, *self.key_gates()]
        self.board.changed.update(dict.fromkeys(gates))

    def key_gates(self) -> list[KeyGate]:
        return [*self.tasks.keys.values(), *self.requests.keys.values()]

    def waiting_tickets(self, only: KeyGate | None = None) -> list[Ticket]:
        """All of them, or those of one key, in the order in which they lined up."""
        gates: list[Gate] = [*self.sites, *(self.key_gates() if only is None else [only])]
        lanes = [lane for lane in self.lanes if only is None or only.key in lane.keys]
        lines = [line for lane in lanes for line in (lane.line, lane.borrowers)]
        lines += [line for gate in gates for line in gate.parked.values()]
        tickets = {*self.backoffs.before(NEVER), *(ticket for line in lines for ticket in line)}
        chosen = (it for it in tickets if it.task is not None and only in (None, it.gate))
        return sorted(chosen, key=lambda ticket: ticket.number)
