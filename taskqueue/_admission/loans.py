"""Nested calls borrow the slot of the task, block or request that they are made in, one at a time.

A slot that has been lent has a stack of holders. Only the one on top may lend it again, and the
slot is free once they have all left, in whatever order.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .._limits.interface import Permit
from .gates import Gate
from .lane import Lane
from .parking import Parking
from .ticket import Grant, Ticket


@dataclass(eq=False)
class SharedSlot:
    holders: list[Ticket]
    permits: Sequence[Permit] = ()  # Left by its first holder. A shared cap counts the slot by one of them.


def _lenders(ticket: Ticket) -> Iterator[Ticket]:
    return (grant.ticket for grant in ticket.terms.lenders if not grant.is_over)


class Loans:
    def __init__(self, parking: Parking) -> None:
        self.shared: dict[Ticket, dict[Gate, SharedSlot]] = {}
        self.applicants: dict[
            Ticket, OrderedDict[Ticket, None]
        ] = {}  # Waiting nested calls, by their lender.
        self._parking = parking

    def offer(self, ticket: Ticket, lane: Lane) -> None:
        """A nested call waits. It gets its lender's slot now, or when its turn comes."""
        lender = next(_lenders(ticket), None)
        if lender is not None:
            self.applicants.setdefault(lender, OrderedDict())[ticket] = None
            self._lend_to_next(lender, lane)

    def key_lender(self, ticket: Ticket, gate: Gate) -> Ticket | None:
        """Who could lend it a slot of its key, if it has borrowed one of its lane."""
        for lender in _lenders(ticket) if ticket.terms.is_borrowing else ():
            if lender.gate is not None and gate in lender.gate.path and self._can_lend(lender, gate):
                return lender
        return None

    def borrow_key_slot(self, ticket: Ticket, gate: Gate) -> bool:
        lender = self.key_lender(ticket, gate)
        if lender is not None:
            self._lend(lender, ticket, gate)
        return lender is not None

    def release(self, now: float, ticket: Ticket, lane: Lane, grant: Grant | None) -> None:
        """Give back slots that may be shared. With no `grant`, it had borrowed one and never started."""
        was_borrowing = ticket.terms.is_borrowing
        shared = self.leave(ticket)
        keys = ticket.gate.path if ticket.gate and grant else ()
        for gate in (lane, *keys):
            is_still_held = gate in shared and shared[gate].holders
            if not is_still_held:
                gate.running -= 1
        slot = shared.get(lane)
        permits = grant.permits if grant else ()
        if slot is not None and not slot.holders:
            permits = [*permits, *slot.permits]
        elif slot is not None and not was_borrowing:
            slot.permits = permits
            permits = ()
        for permit in permits:
            permit.limiter.release(permit, now)
        for orphan in self.applicants.pop(ticket, ()):
            if orphan.line is not None:
                self.offer(orphan, lane)
        if slot is not None and slot.holders:
            self._lend_to_next(slot.holders[-1], lane)

    def leave(self, ticket: Ticket) -> dict[Gate, SharedSlot]:
        """Returns the slots that the ticket shared. Those that have no holders left are free."""
        if ticket.terms.is_borrowing:
            ticket.terms.is_borrowing = False
        slots = self.shared.pop(ticket, {})
        for slot in slots.values():
            slot.holders = [holder for holder in slot.holders if holder is not ticket]
        return slots

    def forget(self, ticket: Ticket) -> None:
        """The ticket is over."""
        lender = next(_lenders(ticket), None)
        if lender in self.applicants:
            self.applicants[lender].pop(ticket, None)
        ticket.terms.lenders = ()  # Or a chain of loans would keep all its links alive.

    def _lend_to_next(self, lender: Ticket, lane: Lane) -> None:
        """Lend the slot to the longest-waiting nested call, if it is not lent already."""
        applicants = self.applicants.get(lender)
        while applicants and self._can_lend(lender, lane):
            ticket, _ = applicants.popitem(last=False)
            if ticket.line is not None and ticket not in self.shared:
                self._lend(lender, ticket, lane)
                ticket.terms.is_borrowing = True
                self._parking.move_to(ticket, lane.borrowers)

    def _can_lend(self, lender: Ticket, gate: Gate) -> bool:
        slot = self.shared.get(lender, {}).get(gate)
        return slot is None or slot.holders[-1] is lender

    def _lend(self, lender: Ticket, borrower: Ticket, gate: Gate) -> None:
        slot = self.shared.get(lender, {}).get(gate) or SharedSlot([lender])
        for ticket in (lender, borrower):  # Ctrl-C must not leave either with an empty entry.
            self.shared[ticket] = {**self.shared.get(ticket, {}), gate: slot}
        slot.holders.append(borrower)
