"""How the rules in `health.py` apply to tickets."""

from functools import partial
from itertools import islice

from .._support.log import identity_of
from .._values.outcome import Kind, Outcome
from .gates import KeyGate
from .health import HEALTHY, Blame, Health, History
from .line import Line
from .reporter import Reporter
from .ticket import Grant, Ticket

_CANDIDATES = 100  # Of each line.
_UNANSWERED_TO_WARN = 20  # More than a dead link or two bring about.


def ready_at(now: float, ticket: Ticket, gate: KeyGate, health: Health) -> float:
    when = health.ready_at(now)
    if when <= now or _may_pass(ticket, health):
        return now
    if (error := health.rejection()) is not None:
        raise error
    gate.reason = "outage" if health.is_unexplained(now) else "cooldown"
    return when


def choose_probe(head: Ticket, line: Line[Ticket], gate: KeyGate) -> Ticket:
    health = gate.health
    assert health is not None
    if health.owes_probe or head.terms.is_borrowing:
        return head
    wants_fresh = health.probes % 2 == 1
    wants_suspect = not wants_fresh and health.may_hide_good_work()
    looks_ahead = wants_fresh and health.may_be_bad_items()

    def rank(ticket: Ticket) -> tuple[bool, bool, float, int, int]:
        history = ticket.grant.history if ticket.grant else None
        is_repeatable = history is not None or health.repeatable.get(identity_of(ticket.fn), False)
        is_suspect = history is not None and history.own_kind is not None
        tries = ticket.grant.number if ticket.grant else 0
        return (
            not is_repeatable,
            is_suspect != wants_suspect,
            -ticket.terms.priority,
            tries if wants_fresh else -tries,
            -ticket.number if looks_ahead else ticket.number,
        )

    lines = [line, *gate.parked.values(), *head.site.parked.values()]
    nearest = (ticket for line in lines for ticket in islice(line, _CANDIDATES))
    alike = (ticket for ticket in nearest if ticket.gate is gate and ticket.site is head.site)
    return min([head, *(ticket for ticket in alike if not ticket.terms.lenders)], key=rank)


def _may_pass(ticket: Ticket, health: Health) -> bool:
    if health.owes_probe:
        return ticket.grant is None
    return ticket.terms.is_borrowing and health.probe in ticket.terms.lenders


def note_child(now: float, parent: Grant | None, is_nested: bool) -> None:
    while parent is not None:
        gate = parent.ticket.gate
        if gate is not None and gate.health is not None and gate.health.probe is parent:
            gate.health.note_probes_child(is_nested, now)
            gate.look_again()
            return
        parent = parent.ticket.terms.parent


def note_start(now: float, grant: Grant, health: Health) -> None:
    health.note_start(grant, now)
    if grant.ticket.terms.parent is not None and not grant.ticket.is_request:
        grant.function = identity_of(grant.ticket.fn)


def note_success(
    now: float, grant: Grant, outcome: Outcome, gate: KeyGate, health: Health, reporter: Reporter
) -> None:
    ticket = grant.ticket
    if health.probe is grant:
        health.probe = None
    is_nested = ticket.terms.parent is not None and not ticket.is_request
    if is_nested and outcome.status is None and grant.function not in health.repeatable:
        health.note_served(outcome.host)
        return
    held_since = health.held_since
    _free_last_failure_later(health, reporter)
    if not health.note_success(outcome, grant.serial):
        outcome.quotas = ()
    elif held_since is not None and health.held_since is None:
        reporter.recovered(gate.key, outcome.host, now - held_since)


def blame_for(
    now: float,
    grant: Grant,
    outcome: Outcome,
    gate: KeyGate,
    latest_serial: int,
    waiting_tasks: int,
    reporter: Reporter,
) -> Blame:
    ticket = grant.ticket
    health = gate.health
    assert grant.history is not None and health is not None
    was_held = health.held_since is not None
    unanswered = health.unanswered
    _free_last_failure_later(health, reporter)
    parent = ticket.terms.parent
    health.has_backlog = ticket.is_request and parent is not None and waiting_tasks > 0
    item = ticket if ticket.is_request else ticket.outermost()
    blame = health.note_failure(outcome, grant.serial, grant.history, item, latest_serial, now)
    if health.probe is grant:
        health.probe = None
    if outcome.kind is Kind.UNAUTHORIZED and parent is not None and parent.ticket.gate is gate:
        parent.history = parent.history or History()
        parent.history.has_unauthorized_call = True
    if health.last_failure is not None:
        code = identity_of(ticket.fn)
        health.repeatable[code] = health.repeatable.get(code, True) and outcome.retry_in is not None
    if health.gave_up_because is not None:
        reporter.gave_up(gate.key, health.error(health.gave_up_because))
    elif health.held_since is not None:
        reporter.holding(gate.key, outcome, now - health.held_since, health.doubt(), is_new=not was_held)
    elif unanswered < _UNANSWERED_TO_WARN <= health.unanswered:
        reporter.never_answered(outcome, health.unanswered)
    return blame


def retry_delay(grant: Grant, outcome: Outcome, blame: Blame, longest_wait: float) -> float | None:
    ticket = grant.ticket
    history = grant.history
    assert history is not None
    if outcome.retry_in is None:
        return None
    if blame is Blame.SERVER and ticket.terms.has_default_retry:
        assert ticket.gate is not None and ticket.gate.health is not None
        return outcome.retry_in if ticket.gate.health.state is HEALTHY else 0.0
    own_wait = (outcome.wait or 0.0) if blame is Blame.OTHER_HOST else 0.0
    if history.spent >= ticket.terms.retry.times or own_wait > longest_wait:
        return None
    history.spent += 1
    return max(outcome.retry_in, own_wait)


def _free_last_failure_later(health: Health, reporter: Reporter) -> None:
    if health.last_failure is not None:
        reporter.after_unlock.append(partial(id, health.last_failure))
