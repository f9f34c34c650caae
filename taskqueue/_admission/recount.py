"""Counts everything afresh from where the tickets are, after Ctrl-C has cut a step short."""

from collections import Counter

from .admission import Admission
from .gates import Gate, ServerGate
from .ticket import Ticket


def recount(admission: Admission, now: float) -> list[Ticket]:
    """Returns the tickets that wait. One that is in two places stays with its grant, or else in its line."""
    for grant in admission.granted:
        grant.ticket.line = None
        grant.ticket.grant = grant
    holding = {grant.ticket for grant in admission.granted}
    waiting = [ticket for ticket in admission.waiting_tickets() if ticket not in holding]
    for gate in (*admission.lanes, *admission.sites, *admission.key_gates()):
        gate.running = 0
        gate.tickets = 0
    _recount_tickets(admission, waiting)
    _recount_slots(admission, holding)
    _recount_permits(admission)
    _recount_probes(admission, now)
    admission.look_at_all()
    return waiting


def _recount_tickets(admission: Admission, waiting: list[Ticket]) -> None:
    for lane in admission.lanes:
        lane.waiting = 0
        lane.backing_off = 0
        lane.suspects = 0
    for ticket in waiting:
        lane = admission.lanes[ticket.is_request]
        lane.waiting += 1
        lane.backing_off += ticket.line is None
        lane.suspects += ticket.grant is not None and ticket.grant.is_suspect
    for gate in admission.requests.keys:
        gate.callers.clear()
    for ticket in (*waiting, *(grant.ticket for grant in admission.granted)):
        ticket.site.tickets += 1
        parent = ticket.terms.parent
        for key in ticket.path:
            key.tickets += 1
        if ticket.gate is not None and ticket.is_request and parent is not None:
            ticket.gate.callers[parent] = ticket.gate.callers.get(parent, 0) + 1
    for grant in admission.granted:
        grant.site.running += 1
        grant.site.tickets += grant.site is not grant.ticket.site


def _recount_slots(admission: Admission, holding: set[Ticket]) -> None:
    loans = admission.loans
    for ticket in list(loans.shared):
        lane = admission.lanes[ticket.is_request]
        if ticket.line is None and ticket not in holding:
            loans.leave(ticket)
        elif ticket.line is not None and ticket.terms.lenders:
            ticket.terms.is_borrowing = True
            if ticket.line is lane.line:
                lane.borrowers.push(ticket)
    slots: set[tuple[Gate, object]] = set()
    for ticket, shared in loans.shared.items():
        for gate, slot in shared.items():
            slot.holders = [it for it in slot.holders if loans.shared.get(it, {}).get(gate) is slot]
            if ticket not in slot.holders:
                slot.holders.append(ticket)
            slots.add((gate, slot))
    for ticket in holding:
        keys = ticket.path
        for own in (admission.lanes[ticket.is_request], *keys):
            if own not in loans.shared.get(ticket, ()):
                slots.add((own, ticket))
    for gate, count in Counter(gate for gate, _ in slots).items():
        gate.running = count


def _recount_permits(admission: Admission) -> None:
    unentered = [grant for grant in admission.granted if grant.awaits_entry]
    for site in admission.sites:
        site.unentered = sum(grant.spacing for grant in unentered if grant.ticket.site is site)
    held = [permit for grant in admission.granted for permit in grant.permits]
    shared = {slot for slots in admission.loans.shared.values() for slot in slots.values()}
    held += [permit for slot in shared for permit in slot.permits]
    for gate in (*admission.lanes, *admission.key_gates()):
        for limiter in gate.limiters:
            limiter.recount([permit for permit in held if permit.limiter is limiter])


def _recount_probes(admission: Admission, now: float) -> None:
    for gate in admission.key_gates():
        if (
            isinstance(gate, ServerGate)
            and (probe := gate.health.hold.probe)
            and probe not in admission.granted
        ):
            gate.health.end_probe(now)
