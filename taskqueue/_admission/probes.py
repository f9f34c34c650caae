"""Which item probes a held server. Only one that is untried can tell bad items from a sick server.

Bad items often lie together, so each probe comes from further ahead in the line than the last. An attached
request exists only once its task has started, so there a task is started ahead of its turn, as a *scout*.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from .._support.log import identity_of
from .gates import ServerGate
from .health import REACHES, Health, History
from .lane import Lane
from .line import Line, rank_of
from .ticket import Ticket

FURTHEST = max(REACHES) + 1


def history_of(ticket: Ticket) -> History | None:
    """`None` if the item has never failed."""
    if ticket.grant is not None and ticket.grant.history is not None:
        return ticket.grant.history
    parent = ticket.terms.parent
    inherited = parent.history if parent is not None and ticket.is_request else None
    return inherited if inherited is not None and inherited.has_given_way else None


def in_order_of_choice(head: Ticket, line: Line[Ticket], gate: ServerGate) -> list[Ticket]:
    """The tickets that could probe in place of `head`. None is one that a failure would lose."""
    health = gate.health
    lines = [line, *head.site.parked.values(), *gate.parked.values()]
    for inner in gate.inner.values():
        lines += inner.parked.values()
    tickets = [it for it in _nearest(lines) if _is_for(it, gate) and it.site is head.site]
    is_odd_turn = health.hold.failed_probes % 2
    # A fault may have been a mistake, so the least tried have every other turn.
    tried = sorted(filter(history_of, tickets), key=_failures_of if is_odd_turn else _doubts_about)
    safe = [it for it in tickets if history_of(it) is None and _is_known_to_repeat(it, health)]
    if not health.streak.may_be_the_items():
        # Some servers refuse each item's first tries, so the most tried have every other turn.
        return safe + tried if is_odd_turn else sorted(tried, key=_doubts_about_refusal) + safe
    if head.is_request and head.terms.parent is not None:
        return sorted(safe, key=lambda it: -it.number) + tried  # A scout's is the newest.
    return safe[health.reach() :: -1] + tried


def _nearest(lines: Iterable[Line[Ticket]]) -> list[Ticket]:
    nearest = {ticket for line in lines for ticket in islice(line, 2 * FURTHEST)}
    return sorted((ticket for ticket in nearest if not ticket.terms.is_borrowing), key=rank_of)


def _failures_of(ticket: Ticket) -> int:
    history = history_of(ticket)
    return history.failures if history else 0


def _doubts_about(ticket: Ticket) -> tuple[int, int]:
    history = history_of(ticket)
    return history.faults if history else 0, _failures_of(ticket)


def _doubts_about_refusal(ticket: Ticket) -> tuple[int, int]:
    faults, tries = _doubts_about(ticket)
    return faults, -tries


def _is_for(ticket: Ticket, gate: ServerGate) -> bool:
    return isinstance(ticket.gate, ServerGate) and gate in (ticket.gate, ticket.gate.server)


def _is_known_to_repeat(ticket: Ticket, health: Health) -> bool:
    return ticket.terms.is_repeatable or health.streak.repeatable.get(identity_of(ticket.fn), False)


def pick_scout(tasks: Lane, like: Ticket, reach: int) -> Ticket | None:
    """A waiting task that has not been tried, from among those of the same key."""
    gate = like.gate
    lines = list(gate.parked.values()) if gate is not None and gate.key is not None else []
    untried = (ticket for ticket in _each([*lines, tasks.line]) if ticket.grant is None)
    alike = (it for it in untried if it.gate is gate and it.terms.parent is None)
    nearest = list(islice(alike, reach + 1))
    return nearest[-1] if nearest else None


def _each(lines: Iterable[Line[Ticket]]) -> Iterator[Ticket]:
    return chain.from_iterable(islice(line, 2 * FURTHEST) for line in lines)
