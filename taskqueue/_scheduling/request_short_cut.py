"""Short cuts for an attached request to a healthy host, while no other request waits.

They do what `Requests` and `Admission` would, without the line and without the checks for features that are
not in use. A property test shows that they change no outcome.
"""

from .._admission import keys
from .._admission.gates import Site
from .._admission.parties import HostGate, PartyGate
from .._admission.ticket import Grant
from .._limits.interface import ONE_START
from .._values.errors import GaveUp
from .._values.outcome import Outcome
from .requests import Request, WaitingSender
from .scheduler import Scheduler


def start(scheduler: Scheduler, now: float, request: Request, sender: WaitingSender, site: Site) -> bool:
    """Returns false, having changed nothing, if the request must go the long way."""
    terms = request.terms
    admission = scheduler.admission
    lane = admission.requests
    host = lane.keys.gates.get(terms.key)
    if now >= scheduler.plain_until or type(host) is not HostGate:
        return False
    gate = host.inner.get(terms.party)
    if (
        gate is None
        or lane.asked
        or host.asked
        or terms.lenders
        or terms.deadline is not None
        or (terms.parent is not None and _has_a_cost(terms.parent))
        or (terms.group is not None and terms.group.stop_reason is not None)
        or not (scheduler.takes_any_request and gate.is_plain(now))  # type: ignore[attr-defined]
        or lane.running >= lane.slots
        or host.running >= host.slots
        or gate.running >= gate.slots
    ):
        return False
    try:
        for limiter in gate.asked:
            if limiter.ready_at(terms, now) > now:
                return False
    except GaveUp:
        return False

    request.task = sender
    request.site = site
    request.made_at = now
    request.gate = gate
    request.number = admission.numbers = admission.numbers + 1
    admission.serials += 1
    grant = Grant(request, admission.serials, now)
    if terms.parent is not None:
        keys.note_user(request, gate)
        admission.note_waiting(now, request)
        scheduler.requests.note_sent(request)
    permits = grant.permits = grant.unfinished = []
    for limiter in gate.asked:
        permit = limiter.take(terms, now)
        if permit is not None:
            limiter.enter(permit, now)
            permits.append(permit)
    if terms.charge is not None:
        grant.charge = terms.charge
        terms.charge.permits = permits
    admission.sites.add(site)
    # There is no call in these lines, so Ctrl-C cannot land between them.
    admission.granted[grant] = None
    request.grant = sender.grant = grant
    lane.front = terms.seniority or request.number
    lane.counters.started += 1
    host.counters.started += 1
    lane.running += 1
    site.running += 1
    site.tickets += 1
    host.running += 1
    host.tickets += 1
    gate.running += 1
    gate.tickets += 1
    return True


def _has_a_cost(task: Grant) -> bool:
    """Its first request takes that over, which it must do before the limiters are asked."""
    return (task.charge or task.ticket.terms).cost is not ONE_START


def finish(scheduler: Scheduler, now: float, grant: Grant, success: Outcome) -> bool:
    """For a response that is closed. Returns false, having changed nothing, if that is no plain success."""
    request = grant.ticket
    admission = scheduler.admission
    gate = request.gate
    if (
        now >= scheduler.plain_until
        or type(gate) is not PartyGate
        or grant.number > 1
        or grant.is_probe
        or request.task is None
        or request.deadline_timer is not None
        or request.terms.lenders
        or admission.loans.applicants
        or success.quotas
        or (success.status or 0) >= 400
        or gate.stuck_tasks
        or not gate.is_plain(now)
        or request.terms.endpoint not in gate.endpoints.served  # type: ignore[union-attr]
    ):
        return False

    lane = admission.requests
    host = gate.outer
    site = grant.site
    for permit in grant.permits:
        permit.limiter.finish(permit, success, now)
        permit.limiter.release(permit, now)
    admission.task_slots.note_served(gate)
    if gate.callers:
        keys.forget_user(request, gate)
    # There is no call in these lines, so Ctrl-C cannot land between them.
    del admission.granted[grant]
    grant.is_over = True
    request.task = request.grant = request.gate = None
    lane.counters.succeeded += 1
    host.counters.succeeded += 1
    lane.latest_success = host.served_serial = grant.serial
    gate.host = host.host = success.host
    lane.served_at = gate.served_at = now
    host.latest_party = gate
    host.refused = None
    lane.running -= 1
    site.running -= 1
    site.tickets -= 1
    host.running -= 1
    host.tickets -= 1
    gate.running -= 1
    gate.tickets -= 1
    if not (host.has_idle_review and gate.has_idle_review):
        lane.keys.note_left(gate)
    admission.retire_if_unused(site)
    return True
