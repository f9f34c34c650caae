"""Decides who may start. A ticket's whole way through, from the top of this file down:

    enqueue -> poll -> (the owner begins it) -> enter -> succeed, or `failures.judge` -> release

`release` lines a failed ticket up again if it is to be retried. `withdraw` takes one out that still waits.

Apart from the scheduler's short cuts, nothing starts but in `poll`, which follows every change. Every other
method only notes which gates it may have opened.

Ctrl-C can land at any call. So a ticket is put in its new place before it leaves the old one, and
`recount.py` can then count everything afresh.
"""

from collections.abc import Callable
from dataclasses import replace

from .._limits.interface import Limiter
from .._time.clock import NEVER
from .._time.timers import Timers
from .._values.errors import GaveUp
from .._values.outcome import Outcome
from . import routing
from .gates import Gate, KeyGate, Noticeboard, ServerGate, Site
from .health import HEALTHY, HELD
from .holds import Holds, is_barred, note_function
from .keys import Keys
from .lane import Lane
from .line import Line
from .loans import Loans
from .parking import Parking, is_behind_parked
from .parties import PartyGate
from .patience import Patience
from .probes import in_order_of_choice
from .refunds import Refunds, give_back
from .reporter import Reporter
from .task_slots import TaskSlots
from .ticket import Grant, Terms, Ticket

_PLACES_PER_SUSPECT = 10


class Admission:
    def __init__(
        self, reporter: Reporter, patience: Patience | None, update: Callable[[Callable[[float], None]], None]
    ) -> None:
        """`patience` turns on the rules for a server in trouble. `update` is for limiters' own threads."""
        self.reporter = reporter
        self.board = board = Noticeboard(reporter.limit_changed, reporter.let_go_of, update)
        self.sites: set[Site] = set()  # Those that have tickets.
        self.backoffs: Timers[Ticket] = Timers()
        self.tasks = Lane(board, Keys(board, patience is not None, False), self.sites, self.backoffs, False)
        self.requests = Lane(board, Keys(board, True, True), self.sites, self.backoffs, True)
        self.tasks.serves.append(self.requests)
        self.lanes = (self.tasks, self.requests)  # A ticket's `is_request` is the index of its lane.
        self.granted: dict[Grant, None] = {}
        self.task_slots = TaskSlots(self.tasks, self.requests, reporter)
        self.parking = Parking(self.board, self.lanes, self.task_slots, reporter)
        self.loans = Loans(self.parking)
        self.refunds = Refunds(self.tasks, self.requests)
        self.holds = Holds(self.lanes, self.parking, patience, reporter) if patience else None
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
            lane.keys.join(ticket)
        lane.line.push(ticket)
        lane.waiting += 1
        if terms.parent is not None or terms.lenders or self.reporter.listeners:
            self.note_waiting(now, ticket)

    def note_waiting(self, now: float, ticket: Ticket) -> None:
        """A nested call takes over its parent's start, and may borrow its slot."""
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
            if tasks.waiting and self.requests.keys.gates:
                self.task_slots.update(now)
            if (
                self.requests.waiting
                or self.loans.shared
                or (self.holds and tasks.waiting and tasks.scouts.head())
            ):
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
                self._line_up_again(ticket)
                self.lanes[ticket.is_request].backing_off -= 1
                self.parking.count_held_back(ticket, -1)
                self.note_waiting(now, ticket)

    def _advance_best_line(self, now: float) -> bool:
        """Among equals, requests and nested calls go first, as they belong to work that has begun."""
        tasks, requests = self.lanes
        if not (tasks.waiting or self.loans.shared):
            return requests.running < requests.slots and self._advance(now, requests, requests.line)
        lines = [(requests, requests.borrowers), (requests, requests.line)] if requests.waiting else []
        lines += [(tasks, tasks.borrowers), (tasks, tasks.scouts), (tasks, tasks.line)]
        heads: list[tuple[float, int, Lane, Line[Ticket]]] = []
        for lane, line in lines:
            slots = self.task_slots.for_scouts() if line is lane.scouts else lane.slots
            if (line is lane.borrowers or lane.running < slots) and (ticket := line.head()):
                heads.append((-ticket.terms.priority, len(heads), lane, line))
        heads.sort()
        has_backlog = False
        for _, _, lane, line in heads:
            if has_backlog and line is tasks.line:
                continue
            if self._advance(now, lane, line):
                return True
            # A call that goes refunds its task's start. If a new task took that, the backlog would stay.
            has_backlog |= (
                line in (requests.line, tasks.borrowers) and line.size() > 1 and not self.refunds.trials
            )
        return False

    def _advance(self, now: float, lane: Lane, line: Line[Ticket]) -> bool:
        """Start, park or refuse the head of a line. Returns false if it has to stay there."""
        ticket = line.head()
        if ticket is None:
            return False
        if ticket.site.is_shut(is_borrowing=ticket.terms.is_borrowing):
            self.parking.park_at_site(ticket, line)
            return True
        gate = ticket.gate
        if isinstance(gate, PartyGate) and not routing.route(now, lane.keys, ticket, gate):
            return self._wait_at_key(now, ticket, line, gate, NEVER)
        try:
            return self._pass_gates(now, lane, line, ticket)
        except GaveUp as refusal:
            lane.owner.refuse(now, ticket, refusal.with_traceback(None))
            return True

    def _pass_gates(self, now: float, lane: Lane, line: Line[Ticket], ticket: Ticket) -> bool:
        demand = self.refunds.demand_of(ticket) if self.refunds.trials else ticket.terms
        held = None
        for gate in ticket.path:
            if gate.parked and is_behind_parked(ticket, line, gate):
                return self._wait_at_key(now, ticket, line, gate, NEVER)
            if isinstance(gate, ServerGate) and gate.health.state is not HEALTHY:
                assert self.holds is not None
                if gate.health.state is HELD and self.holds.check_patience(now, ticket, gate, self.serials):
                    return True
                ready_at = self.holds.ready_at(now, ticket, gate)
                if ready_at > now:
                    return self._wait_at_key(now, ticket, line, gate, ready_at)
                held = held or gate
                demand = self._as_probe(ticket)
            ready_at = self._ask_key(now, ticket, demand, gate)
            if ready_at > now:
                return self._wait_at_key(now, ticket, line, gate, ready_at)
        if held is not None and not ticket.terms.is_borrowing:
            choices = in_order_of_choice(ticket, line, held)
            ticket = next((it for it in choices if self._can_probe(now, it)), ticket)
            demand = self._as_probe(ticket)
        return self._pass_lane(now, lane, ticket, demand)

    def _ask_key(self, now: float, ticket: Ticket, demand: Terms, gate: KeyGate) -> float:
        if gate.running >= gate.slots and not self.loans.key_lender(ticket, gate):
            gate.reason = "concurrency"
            return NEVER
        if ticket.terms.to_refund:
            give_back(now, ticket.terms, gate.asked)
        return gate.ready_at(demand, now)

    def _pass_lane(self, now: float, lane: Lane, ticket: Ticket, demand: Terms) -> bool:
        if lane.asked or lane.cooldown_until > now:
            if ticket.terms.to_refund:
                give_back(now, ticket.terms, lane.asked)
            ready_at = lane.ready_at(demand, now)
            if ready_at > now:  # Nobody in this line passes, so cheap tickets cannot starve a costly one.
                self.head_ready_at = min(self.head_ready_at, ready_at)
                return False
        self._grant(now, ticket, demand, lane)
        return True

    def _can_probe(self, now: float, ticket: Ticket) -> bool:
        demand = self._as_probe(ticket)
        try:
            return not any(
                is_barred(now, gate) or self._ask_key(now, ticket, demand, gate) > now for gate in ticket.path
            )
        except GaveUp:
            return False

    def _as_probe(self, ticket: Ticket) -> Terms:
        return replace(self.refunds.demand_of(ticket), is_probe=True)

    def _wait_at_key(
        self, now: float, ticket: Ticket, line: Line[Ticket], gate: KeyGate, ready_at: float
    ) -> bool:
        lane = self.lanes[ticket.is_request]
        lane.last_shut_key = gate
        is_only_gate = gate.key is None and len(lane.keys.gates) == 1 and gate.outer is None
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
            if ticket.grant.is_suspect:
                self._count_suspect(ticket.grant, -1)
        if gate is not None or lane.asked:  # First, so that Ctrl-C cannot leave a start unpaid for.
            limiters = lane.asked
            for each in gate.path if gate else ():
                limiters = limiters + each.asked
            self.take_permits(now, grant, demand, limiters)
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
            self._take_key_slots(now, grant, line, gate)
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

    def _take_key_slots(self, now: float, grant: Grant, line: Line[Ticket], innermost: KeyGate) -> None:
        ticket = grant.ticket
        innermost.counters.started += 1
        lane = self.lanes[ticket.is_request]
        if line is not lane.scouts and not innermost.is_held():
            lane.front = ticket.terms.seniority or ticket.number
        for gate in innermost.path:
            if not (ticket.terms.is_borrowing and self.loans.borrow_key_slot(ticket, gate)):
                gate.running += 1
            if gate.parked:
                self.board.changed[gate] = None
                if line in gate.parked.values():
                    self.parking.count_held_back(ticket, -1)
            if isinstance(gate, ServerGate) and gate.health.state is not HEALTHY and self.holds:
                self.holds.note_start(now, grant, gate)
        if ticket.is_nested:
            note_function(grant)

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
        grant.awaits_entry = False
        site.unentered = site.unentered - grant.spacing if site.unentered > grant.spacing else 0.0
        if site.parked or grant.ticket.gate is not None:
            self.parking.note_moved_on(grant.ticket)

    # Ending

    def succeed(self, now: float, grant: Grant, outcome: Outcome) -> None:
        ticket = grant.ticket
        gate = ticket.gate
        lane = self.lanes[ticket.is_request]
        lane.counters.succeeded += 1
        if gate is not None:
            gate.counters.succeeded += 1
            gate.host = outcome.host
        if isinstance(gate, ServerGate) and self.holds is not None:
            lane.latest_success = grant.serial
            lane.served_at = gate.served_at = now
            gate.server.served_serial = grant.serial
            gate.server.host = outcome.host
            self.holds.note_served(now, grant, outcome, gate)
            if isinstance(gate, PartyGate):
                routing.note_served(now, ticket, gate, outcome)
                self.task_slots.note_served(gate)
            elif grant.history is not None:  # Its last failure may hold a response.
                self.reporter.let_go_of(grant.history.last)
                grant.history.last = None
        if grant.open_reply is not None:
            self._tell_of_headers(now, grant, outcome)
        elif grant.unfinished:
            self.tell_limiters(now, grant, outcome)
        if self.reporter.listeners:
            self.reporter.ended("succeeded", ticket, now)

    def _tell_of_headers(self, now: float, grant: Grant, outcome: Outcome) -> None:
        permits = grant.unfinished
        grant.unfinished = [permit for permit in permits if permit.limiter.awaits_body]
        for permit in permits:
            if not permit.limiter.awaits_body:
                permit.limiter.finish(permit, outcome if self.is_open else None, now)
                self.parking.note_moved_on(grant.ticket)

    def tell_limiters(self, now: float, grant: Grant, outcome: Outcome | None) -> None:
        """With no outcome, the start says nothing about the server. Nor does any during a pause."""
        permits = grant.unfinished
        grant.unfinished = ()
        if self.refunds.trials and grant.function and permits and not grant.is_refunded:
            self.refunds.note_no_refund(now, grant, outcome)
        for permit in permits:
            permit.limiter.finish(permit, outcome if self.is_open else None, now)
        self.parking.note_moved_on(grant.ticket)

    def release(self, now: float, grant: Grant, is_retried: bool) -> None:
        """The work has really ended. Free the slot, and line up any retry after `grant.retry_in`."""
        ticket = grant.ticket
        lane = self.lanes[ticket.is_request]
        gate = ticket.gate
        if grant.unfinished:
            self.tell_limiters(now, grant, grant.open_reply)
        if grant.awaits_entry:
            self._stop_expecting(grant)
        if is_retried and grant.retry_in:
            grant.timer = self.backoffs.set(min(now, self.paused_at) + grant.retry_in, ticket)
        elif is_retried:
            self._line_up_again(ticket)
        del self.granted[grant]
        grant.is_over = True
        grant.site.running -= 1
        if ticket in self.loans.shared or ticket in self.loans.applicants:
            self.loans.release(now, ticket, lane, grant)
        else:
            lane.running -= 1
            for each in gate.path if gate else ():
                each.running -= 1
            for permit in grant.permits:
                permit.limiter.release(permit, now)
        if grant.is_probe and self.holds is not None:
            self.holds.note_end(now, grant)
        if grant.site is not ticket.site:
            grant.site.tickets -= 1
            self.retire_if_unused(grant.site)
        if is_retried:
            self._wait_again(now, ticket, lane)
        else:
            self._leave(ticket)

    def _line_up_again(self, ticket: Ticket) -> None:
        """It goes to the back, unless others that it belongs with wait for it, or its server failed."""
        lane = self.lanes[ticket.is_request]
        grant = ticket.grant
        assert grant is not None and grant.history is not None
        history = grant.history
        is_awaited = ticket.is_request or ticket.terms.group is not None
        if history.faults:
            # It lets some others go first, so that bad items get only a small share.
            self._count_suspect(grant, 1)
            ticket.number = lane.front + _PLACES_PER_SUSPECT * lane.suspects
            if ticket.is_request:
                ticket.terms.seniority = 0
        elif history.has_given_way or not (is_awaited or history.keeps_place):
            ticket.number = self.numbers = self.numbers + 1
        lane.line.push(ticket)

    def _count_suspect(self, grant: Grant, change: int) -> None:
        ticket = grant.ticket
        grant.is_suspect = change > 0
        self.lanes[ticket.is_request].suspects += change
        if ticket.terms.group is not None and not ticket.is_request:
            ticket.terms.group.suspects += change

    def _wait_again(self, now: float, ticket: Ticket, lane: Lane) -> None:
        lane.waiting += 1
        self.parking.note_moved_on(ticket)
        if ticket.line is None:
            lane.backing_off += 1
            self.parking.count_held_back(ticket, 1)
        else:
            self.note_waiting(now, ticket)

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
        if ticket.grant is not None and ticket.grant.is_suspect:
            self._count_suspect(ticket.grant, -1)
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
        if terms.trial_for is not None:
            routing.end_trial(ticket, is_served=False)
        if gate is not None:
            self.lanes[ticket.is_request].keys.leave(ticket, gate)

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
            if isinstance(gate, ServerGate):
                gate.health.note_pause(paused_at, now)
        self.look_at_all()

    def look_at_all(self) -> None:
        gates: list[Gate] = [*self.sites, self.tasks, *self.key_gates()]
        self.board.changed.update(dict.fromkeys(gates))

    def shared_limiters(self) -> list[Limiter]:
        gates = (*self.lanes, *self.key_gates())
        return [limiter for gate in gates for limiter, limit in gate.limiters.items() if limit.is_remote]

    def key_gates(self) -> list[KeyGate]:
        return [*self.tasks.keys, *self.requests.keys]

    def waiting_tickets(self, only: KeyGate | None = None) -> list[Ticket]:
        """All of them, or those of one key, in the order in which they lined up."""
        lanes = [lane for lane in self.lanes if only is None or only.key in lane.keys.gates]
        tickets = (ticket for lane in lanes for ticket in lane.waiting_for(only))
        return sorted(tickets, key=lambda ticket: ticket.number)
