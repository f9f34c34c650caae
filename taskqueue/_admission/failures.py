"""What follows from a failure: for its server's health, for the limits, and for its ticket."""

from dataclasses import replace

from .._time.clock import NEVER
from .._values.outcome import Kind, Outcome
from . import holds
from .admission import Admission
from .gates import Counters, KeyGate
from .health import HEALTHY, Blame, History
from .ticket import Grant, Ticket


def judge(admission: Admission, now: float, grant: Grant, outcome: Outcome, may_retry: bool) -> bool:
    """Returns whether the ticket is to be retried, `grant.retry_in` seconds after its release."""
    ticket = grant.ticket
    gate = ticket.gate
    longest_wait = admission.patience.named_wait if admission.patience else NEVER
    outcome.duration = now - grant.entered_at
    grant.history = grant.history or History()

    blame = Blame.TASK
    if gate is not None and gate.health is not None:
        was_healthy = gate.health.state is HEALTHY
        blame = holds.blame_for(
            now, grant, outcome, gate, admission.serials, admission.tasks.waiting, admission.reporter
        )
        gate.has_idle_review = False
        if was_healthy and gate.health.state is not HEALTHY:
            admission.board.newly_shut[gate] = None
    retry_in = holds.retry_delay(grant, outcome, blame, longest_wait) if may_retry else None

    for counters in counters_of(admission, ticket):
        counters.failed += 1
        counters.throttled += outcome.kind is Kind.REFUSED or bool(outcome.refused_by)
        counters.retried += retry_in is not None
    heard = outcome
    if blame is Blame.OTHER_HOST:
        heard = Outcome(Kind.FAILED, error=outcome.error, duration=outcome.duration)
    elif outcome.wait is not None and outcome.wait <= longest_wait:
        cool(admission, now, None if ticket.terms.key is None else gate, outcome.wait, outcome)
    _tell_limiters(admission, now, grant, heard)
    if retry_in is not None:
        grant.is_retried = True
        grant.retry_in = retry_in
        admission.reporter.retrying(grant, outcome, now)
    return grant.is_retried


def _tell_limiters(admission: Admission, now: float, grant: Grant, outcome: Outcome) -> None:
    """A failure that is the business of one key must not lower the limits that the queue has found."""
    if admission.is_open and _is_keys_own(grant.ticket.gate, outcome):
        lane = admission.tasks
        muted = replace(outcome, kind=Kind.FAILED, refused_by=(), wait=None)
        permits = grant.unfinished
        found = [it for it in permits if it.limiter in lane.limiters and it.limiter not in lane.given]
        grant.unfinished = [it for it in permits if it not in found]
        for permit in found:
            permit.limiter.finish(permit, muted, now)
    admission.tell_limiters(now, grant, outcome)


def _is_keys_own(gate: KeyGate | None, outcome: Outcome) -> bool:
    if gate is None or gate.key is None or gate.health is None or outcome.kind is Kind.CLIENT_BUSY:
        return False
    if outcome.kind is not Kind.REFUSED or gate.health.state is not HEALTHY:
        return True
    return any(limiter.hears_refusals and not limit.is_cap for limiter, limit in gate.limiters.items())


def cool(
    admission: Admission, now: float, gate: KeyGate | None, seconds: float, cause: Outcome | None = None
) -> None:
    """Start nothing, or nothing of one key, for so long."""
    if gate is None:
        admission.requests.cool(now + seconds, now)
    cooled = gate or admission.tasks
    added = cooled.cool(now + seconds, now)
    if not added:
        return
    for counters in (admission.board.totals, cooled.counters):
        counters.cooldowns += 1
        counters.cooldown_total += added
    admission.board.newly_shut[cooled] = None
    admission.reporter.cooling(cooled.key, seconds, added, cause)


def counters_of(admission: Admission, ticket: Ticket) -> list[Counters]:
    counters = [admission.lanes[ticket.is_request].counters]
    if ticket.gate is not None:
        counters.append(ticket.gate.counters)
    return counters
