"""Which item probes a held server. Only one that is untried can tell bad items from a sick server.

Bad items often lie together, so each probe comes from further ahead in the line than the last. An attached
request exists only once its task has started, so there a task is started ahead of its turn, as a *scout*.
If the slots that the user gave are all taken, a task that waits for the server *gives way* to it.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from .._support.log import identity_of
from .gates import ServerGate
from .health import FAILURES_TO_HOLD, REACH_STEPS, STALE_AFTER, Health, History
from .lane import Lane
from .line import Line, rank_of
from .ticket import Grant, Ticket

# Probes come from 3, 15, 63, 255 and 1023 places ahead, then from the front, and so round again.
REACH_FACTOR = 4
FURTHEST = REACH_FACTOR ** (REACH_STEPS - 1)


def history_of(ticket: Ticket) -> History | None:
    """`None` if the item has never failed."""
    if ticket.grant is not None and ticket.grant.history is not None:
        return ticket.grant.history
    parent = ticket.terms.parent
    inherited = parent.history if parent is not None and ticket.is_request else None
    return inherited if inherited is not None and inherited.has_given_way else None


def reach_of(health: Health) -> int:
    return int(REACH_FACTOR ** ((health.reach_step + 1) % REACH_STEPS)) - 1


def choose_probe(
    head: Ticket, line: Line[Ticket], gate: ServerGate, can_start: Callable[[Ticket], bool]
) -> Ticket | None:
    """The ticket to send in place of `head`. One that a failure would lose is the last choice."""
    health = gate.health
    lines = [line, *head.site.parked.values(), *gate.parked.values()]
    for party in gate.parties.values():
        lines += party.parked.values()
    tickets = [it for it in _nearest(lines) if _is_for(it, gate) and it.site is head.site]
    # A fault may have been a mistake, so the least tried have every other turn.
    tried = sorted(filter(history_of, tickets), key=_failures_of if health.probes % 2 else _doubts_about)
    fresh = [ticket for ticket in tickets if history_of(ticket) is None]
    safe = [ticket for ticket in fresh if _is_known_to_repeat(ticket, health)]
    if not health.may_be_the_items():
        # Some servers refuse each item's first tries, so the most tried have every other turn.
        preferred = (
            chain(safe, tried) if health.probes % 2 else chain(sorted(tried, key=_doubts_about_refusal), safe)
        )
    elif head.is_request and head.terms.parent is not None:
        preferred = chain(sorted(safe, key=lambda it: -it.number), tried)  # A scout's is the newest.
    else:
        preferred = chain(reversed(safe[: reach_of(health) + 1]), tried)
    return next(filter(can_start, chain(preferred, [head])), None)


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
    return ticket.terms.is_repeatable or health.repeatable.get(identity_of(ticket.fn), False)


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


def should_give_way(now: float, grant: Grant, worked_for: float, tasks: Lane, most_slots: float) -> bool:
    """Whether the task of a request that has just failed should be stopped, and be run again later."""
    history = grant.history
    gate = grant.ticket.gate
    parent = grant.ticket.terms.parent
    assert history is not None and isinstance(gate, ServerGate) and parent is not None
    has_kept_failing = gate.server.is_held() or history.backoffs >= FAILURES_TO_HOLD
    if not (history.is_bad or (has_kept_failing and gate.server.health.may_be_the_items())):
        return False
    # What the task has done so far would be lost, so it first waits for about as long as that took.
    if now - history.first_at < min(worked_for, STALE_AFTER):
        return False
    key = parent.ticket.gate
    if key is not None and key.parked and key.running >= key.slots:
        return True
    is_full = tasks.running >= most_slots or parent.site.running >= parent.site.slots
    return is_full and tasks.waiting > tasks.backing_off
