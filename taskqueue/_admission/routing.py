"""Moves a ticket to the gate that it belongs behind, as replies show whose limit is whose.

`parties.py`, `endpoints.py` and `strays.py` have the rules, and the records that they keep.
"""

from .._support.recent import remember
from .._values.outcome import Kind, Outcome
from .endpoints import ANY_OTHER_ENDPOINT, LONG_STOP, stop_in
from .gates import ServerGate
from .keys import Keys
from .parties import HostGate, PartyGate
from .strays import KeylessGate
from .ticket import Grant, Ticket

# Endpoints


def route(now: float, keys: Keys, ticket: Ticket, gate: PartyGate) -> bool:
    """Move a request to its own party's gate, or its endpoint's. Returns false if it must await a trial."""
    claimed = ticket.terms.party
    assert claimed is not None
    if gate.stands_in_for(claimed) and gate.name.endpoint is None and claimed in gate.outer.inner:
        gate = keys.party_of(gate.outer, claimed)
        keys.move(ticket, gate)
    endpoints = gate.endpoints
    if endpoints is None or endpoints.stop is None:
        return True
    host = gate.outer
    name = endpoints.name_for(now, ticket.terms.endpoint)
    if name is None:
        return True
    if endpoints.needs_trial(name):
        if host.are_endpoints_one:
            return True
        if endpoints.trial is not None:
            return False
        endpoints.trial = ticket
        ticket.terms.trial_for = gate
    keys.move(ticket, keys.party_of(host, gate.name._replace(endpoint=name)))
    return True


def note_served(now: float, ticket: Ticket, gate: PartyGate, outcome: Outcome) -> None:
    host = gate.outer
    host.latest_party = gate
    host.refused = None
    endpoints = gate.endpoints
    if outcome.quotas or endpoints is None or ticket.terms.endpoint not in endpoints.served:
        note_reply(now, ticket, gate, outcome)


def note_reply(now: float, ticket: Ticket, gate: PartyGate, outcome: Outcome) -> None:
    """Take in what a request's reply says of its endpoint."""
    endpoint = ticket.terms.endpoint
    stop = stop_in(now, endpoint, outcome) if outcome.quotas or outcome.wait else None
    if ticket.terms.trial_for is not None:
        end_trial(ticket, is_served=outcome.kind is Kind.SUCCEEDED)
        # A brief refusal is no answer, as the endpoint may have met an everyday limit of its own.
        is_stopped_too = outcome.kind is Kind.REFUSED and (stop is not None or outcome.is_global)
        gate.outer.are_endpoints_one |= is_stopped_too or outcome.kind is Kind.EXHAUSTED
    endpoints = gate.endpoints
    if endpoints is None:
        return
    is_news = endpoint not in endpoints.served
    if outcome.kind is Kind.SUCCEEDED or outcome.quotas:
        resource = next((quota.name for quota in outcome.quotas if quota.is_named), None)
        remember(endpoints.served, endpoint, resource)
    if outcome.is_global:
        endpoints.stop = None
    elif stop is not None:
        is_news = endpoints.note_stop(now, stop)
    if is_news and endpoints.stop is not None:
        gate.ask_all_again()


def end_trial(ticket: Ticket, *, is_served: bool) -> None:
    stopped = ticket.terms.trial_for
    ticket.terms.trial_for = None
    assert stopped is not None and stopped.endpoints is not None and isinstance(ticket.gate, PartyGate)
    stopped.endpoints.trial = None
    if is_served:
        stopped.endpoints.apart.add(ticket.gate.name.endpoint or ANY_OTHER_ENDPOINT)
    stopped.ask_all_again()


# Credentials


def gate_refused(keys: Keys, grant: Grant, gate: PartyGate, outcome: Outcome, may_move: bool) -> ServerGate:
    """Whose limit a refused request has met: its party's, or its host's."""
    host = gate.outer
    claimed = grant.ticket.terms.party
    assert claimed is not None
    is_final = outcome.kind is Kind.EXHAUSTED or (outcome.wait or 0) > LONG_STOP
    if gate.stands_in_for(claimed) and may_move and (is_final or claimed in host.inner):
        gate = keys.party_of(host, claimed)
        keys.move(grant.ticket, gate)
    if outcome.kind is Kind.EXHAUSTED or gate.endpoints is None:
        return gate

    other, refused_at_serial = host.refused or (gate, 0)
    if other is gate or not isinstance(other, PartyGate) or other.name.model != claimed.model:
        return gate
    is_other_held = other.is_held() or other.cooldown_until > grant.entered_at
    is_first_call = not gate.health.has_answered and grant.serial > refused_at_serial
    return host if is_other_held and is_first_call else gate


def note_refused(now: float, host: HostGate, gate: ServerGate, latest_serial: int) -> None:
    """The first party to be refused stays on record for as long as it is stuck."""
    if host.refused is None or not host.refused[0].is_stuck(now):
        host.refused = gate, latest_serial


# Hosts


def gate_of_host(
    keys: Keys, ticket: Ticket, main: KeylessGate, outcome: Outcome, is_first: bool
) -> ServerGate:
    """For a task with no key that has failed."""
    hosts = main.hosts
    if is_first:  # Or a dead host's retries would soon be most of the replies.
        hosts.note_reply(outcome.host)
    is_refused = outcome.kind is Kind.REFUSED
    if is_refused:
        hosts.note_served(outcome.host, 0)
    is_about_limits = is_refused and (outcome.status != 503 or not main.is_held())
    if hosts.speaks_for_all(outcome.host) if is_about_limits else hosts.stops_all(outcome.host):
        main.health.note_answered(hosts.has_answered(outcome.host))
        return main
    stray = keys.stray_of(main, outcome.host)
    keys.move(ticket, stray)
    return stray
