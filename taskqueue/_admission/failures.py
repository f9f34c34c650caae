"""What follows from a failure: for its server's health, for the limits, and for its ticket."""

from dataclasses import replace

from .._support.log import identity_of
from .._time.clock import NEVER
from .._values.outcome import Kind, Outcome
from . import routing
from .admission import Admission
from .gates import Counters, KeyGate, ServerGate
from .health import GIVEN_UP, HEALTHY, HELD, LONGEST_GAP, TROUBLE, FailedCall, History, gap_after
from .parties import PartyGate
from .probes import history_of
from .strays import KeylessGate
from .ticket import Grant, Ticket


def judge(admission: Admission, now: float, grant: Grant, outcome: Outcome, may_retry: bool) -> bool:
    """Returns whether the ticket is to be retried, `grant.retry_in` seconds after its release."""
    ticket = grant.ticket
    outcome.duration = now - grant.entered_at
    history = grant.history = history_of(ticket) or History(now)
    hangs_again = history.was_overtaken and outcome.status is None
    was_suspect = history.faults > 0 or hangs_again or history.is_on_last_try

    gate = ticket.gate
    was_last_try = history.is_on_last_try and outcome.kind is not Kind.REFUSED  # A refusal is no try.
    retry_in = outcome.retry_in if may_retry and not was_last_try else None
    is_trouble = False
    if isinstance(gate, ServerGate):
        gate = _tell_health(admission, now, grant, outcome, gate)
        is_trouble = outcome.kind in TROUBLE
        admission.reporter.let_go_of(history.last)
        history.last = outcome
    if retry_in is not None and is_trouble and ticket.terms.has_default_retry:
        assert isinstance(gate, ServerGate)
        retry_in = _wait_out_trouble(admission, now, ticket, history, gate, retry_in)
    elif retry_in is not None:
        retry_in = _spend_retry(ticket, history, retry_in)

    for counters in counters_of(admission, ticket):
        counters.failed += 1
        counters.throttled += outcome.kind is Kind.REFUSED or bool(outcome.refused_by)
        counters.retried += retry_in is not None
    longest_wait = admission.holds.patience.named_wait if admission.holds else NEVER
    if outcome.wait is not None and outcome.wait <= longest_wait:
        is_for_all = gate is None or (gate.key is None and gate.outer is None)
        cool(admission, now, None if is_for_all else gate, outcome.wait, outcome)
    # An item that has failed before, while others succeeded, would have failed under any load.
    is_about_load = outcome.kind is Kind.REFUSED or not (is_trouble and was_suspect)
    _tell_limiters(admission, now, grant, outcome if is_about_load else None)
    if retry_in is not None:
        grant.is_retried = True
        grant.retry_in = retry_in
        history.backoffs += retry_in > 0 or not is_trouble
        admission.reporter.retrying(grant, outcome, now)
    return grant.is_retried


def _spend_retry(ticket: Ticket, history: History, retry_in: float) -> float | None:
    if history.spent >= ticket.terms.retry.times:
        return None
    history.spent += 1
    return retry_in


def _wait_out_trouble(
    admission: Admission, now: float, ticket: Ticket, history: History, gate: ServerGate, backoff: float
) -> float | None:
    """With the default retries, only the failures that have proved to be the item's own are counted."""
    assert admission.holds is not None and history.last is not None
    patience = admission.holds.patience
    health = gate.health
    if (history.last.wait or 0) > patience.named_wait:
        return 0.0  # The gate has given up, and says so.
    if health.state is not HEALTHY:
        return 0.0  # The hold does the waiting.
    times = ticket.terms.retry.times
    if _is_blameless(history.last, gate):
        is_hopeless = history.failures > times and now - history.first_at > patience.hold
        if is_hopeless:
            return None
        # It is not the item's doing, so one that is unlucky must not wait ever longer for it.
        return 0.0 if history.last.wait else min(backoff, gap_after(now - history.first_at))
    if history.spent + history.faults > times:
        return None
    if not health.streak.is_one_item() or history not in health.streak.witnesses:
        return min(backoff, LONGEST_GAP) if ticket.is_request else backoff  # Its task keeps a slot meanwhile.
    time_left = health.streak.since + patience.alone - now
    if time_left > 0:  # Its last try comes at the end of that time.
        return time_left if history.backoffs + 1 >= times else min(backoff, time_left)
    if not admission.tasks.waiting:  # Otherwise the next item shows whether it was the server.
        health.recover()
    return None


def _tell_health(
    admission: Admission, now: float, grant: Grant, outcome: Outcome, gate: ServerGate
) -> ServerGate:
    """Returns the gate whose business the failure is."""
    assert admission.holds is not None and grant.history is not None
    kind = outcome.kind
    if kind is Kind.CLIENT_BUSY or (kind is Kind.FAILED and outcome.status is None):
        return gate
    if kind is Kind.FAILED or kind is Kind.UNAUTHORIZED:
        admission.holds.note_served(now, grant, outcome, gate)
        return gate

    if isinstance(gate, KeylessGate):
        is_first = grant.history.last is None
        gate = routing.gate_of_host(admission.tasks.keys, grant.ticket, gate, outcome, is_first)
    elif isinstance(gate, PartyGate):
        gate = _gate_of_request(admission, now, grant, outcome, gate)
    _note_failure(admission, now, grant, outcome, gate)
    return gate


def _gate_of_request(
    admission: Admission, now: float, grant: Grant, outcome: Outcome, party: PartyGate
) -> ServerGate:
    """A limit is the party's business, and any other trouble is the host's."""
    host = party.outer
    kind = outcome.kind
    routing.note_reply(now, grant.ticket, party, outcome)
    if not (outcome.is_plain_refusal or kind is Kind.EXHAUSTED):
        if kind is not Kind.REFUSED:
            _end_hold(admission, party)  # It no longer refuses.
        return host
    may_move = grant.ticket not in admission.loans.shared
    gate = routing.gate_refused(admission.requests.keys, grant, party, outcome, may_move)
    routing.note_refused(now, host, gate, admission.serials)
    if gate is not host:
        _end_hold(admission, host)  # It is up.
    return gate


def _is_blameless(outcome: Outcome, gate: ServerGate) -> bool:
    """Whether no item could have caused it. A key may stand for many hosts, of which one is dead."""
    has_served = outcome.host is not None and outcome.host == gate.host
    return outcome.kind is Kind.REFUSED or (outcome.never_left and has_served)


def _end_hold(admission: Admission, gate: ServerGate) -> None:
    if gate.health.state is HELD:
        gate.health.recover()
        gate.look_again()


def _note_failure(admission: Admission, now: float, grant: Grant, outcome: Outcome, gate: ServerGate) -> None:
    holds = admission.holds
    health = gate.health
    ticket = grant.ticket
    assert holds is not None and grant.history is not None
    was = health.state
    probe = health.hold.probe
    is_probe = grant.is_probe and was is not HEALTHY and (probe is grant or probe in ticket.terms.lenders)
    gate.has_idle_review = False
    if outcome.kind is Kind.EXHAUSTED:
        reason = "its credit or quota is used up; add credit, or wait until the quota is renewed"
        health.give_up(now, reason, admission.serials, outcome)
    elif (outcome.wait or 0) > holds.patience.named_wait:
        reason = f"it asks for a wait of {outcome.wait:.0f} s; to wait that long, raise max_cooldown="
        health.give_up(now, reason, admission.serials, outcome)
    else:
        grant.history.was_overtaken |= gate.served_serial > grant.serial
        call = FailedCall(
            outcome,
            grant.serial,
            grant.history,
            item=_item_of(grant),
            function=identity_of(ticket.fn),
            is_repeatable=outcome.retry_in is not None and not ticket.is_request,
            is_probe=is_probe,
            is_blameless=_is_blameless(outcome, gate),
        )
        health.note_failure(now, call, admission.serials)

    if health.state is not HEALTHY:
        gate.look_again()
        if was is HEALTHY:
            admission.board.newly_shut[gate] = None
    if health.state is GIVEN_UP:
        admission.reporter.gave_up(gate, health.error())
    elif health.state is HELD:
        admission.reporter.holding(gate, outcome, now, is_new=was is HEALTHY)
        if is_probe or was is HEALTHY:
            holds.look_further(ticket, gate)


def _item_of(grant: Grant) -> History:
    """A nested call and the task around it fail together, so they are one witness."""
    while grant.ticket.terms.parent is not None and not grant.ticket.is_request:
        grant = grant.ticket.terms.parent
    grant.history = grant.history or History(grant.entered_at)
    return grant.history


def _tell_limiters(admission: Admission, now: float, grant: Grant, outcome: Outcome | None) -> None:
    """A failure that is the business of one key must not lower the limits that the queue has found."""
    if outcome is not None and admission.is_open and _is_keys_own(grant.ticket.gate, outcome):
        lane = admission.tasks
        muted = replace(outcome, kind=Kind.FAILED, refused_by=(), wait=None, quotas=())
        is_stray = grant.ticket.gate is not None and grant.ticket.gate.key is None
        permits = grant.unfinished
        found = [it for it in permits if it.limiter in lane.limiters and it.limiter not in lane.given]
        deaf = permits if is_stray and not grant.ticket.is_request else found
        grant.unfinished = [it for it in permits if it not in deaf]
        for permit in deaf:
            permit.limiter.finish(permit, muted, now)
    admission.tell_limiters(now, grant, outcome)


def _is_keys_own(gate: KeyGate | None, outcome: Outcome) -> bool:
    if not isinstance(gate, ServerGate) or isinstance(gate, KeylessGate) or outcome.kind is Kind.CLIENT_BUSY:
        return False
    if outcome.kind is not Kind.REFUSED or gate.health.state is not HEALTHY or gate.key is None:
        return True
    return any(limiter.hears_refusals and not limit.is_cap for limiter, limit in gate.limiters.items())


def cool(
    admission: Admission, now: float, gate: KeyGate | None, seconds: float, cause: Outcome | None = None
) -> None:
    """Start nothing, or nothing behind one gate, for so long."""
    if gate is None:
        admission.requests.cool(now + seconds, now)
    cooled = gate or admission.tasks
    added = cooled.cool(now + seconds, now)
    if gate is not None and gate.outer is not None and len(gate.outer.inner) == 1:
        for limiter in gate.outer.limiters:  # A shared one tells the other processes.
            limiter.cool(now + seconds, now)
    if not added:
        return
    for counters in (admission.board.totals, cooled.counters):
        counters.cooldowns += 1
        counters.cooldown_total += added
    admission.board.newly_shut[cooled] = None
    admission.reporter.cooling(cooled, seconds, added, cause)


def counters_of(admission: Admission, ticket: Ticket) -> list[Counters]:
    counters = [admission.lanes[ticket.is_request].counters]
    if ticket.gate is not None:
        counters.append(ticket.gate.counters)
    return counters
