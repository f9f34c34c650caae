"""A lane: tickets that share one line and one set of slots. Tasks have a lane, and requests have another."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, Protocol

from .._time.clock import NEVER
from .._time.timers import Timers
from .._values.errors import GaveUp
from .._values.outcome import Outcome
from .gates import Counters, Gate, KeyGate, LimitedGate, Noticeboard, Site
from .keys import Keys
from .line import Line
from .ticket import Grant, Ticket


class LaneOwner(Protocol):
    """Whoever brings a lane its tickets, and hears admission's answers. Each has its own kind of ticket."""

    grant_type: type[Grant]

    def begin(self, now: float, grant: Any) -> None:
        """The ticket may start."""

    def refuse(self, now: float, ticket: Any, error: GaveUp) -> None:
        """The ticket is not worth its wait, and must be withdrawn."""

    def end_with(self, now: float, ticket: Any, failure: Outcome) -> None:
        """The same, but its last failure is the error to give."""


class Lane(LimitedGate):
    owner: LaneOwner

    def __init__(
        self,
        board: Noticeboard,
        keys: Keys,
        sites: set[Site],
        backoffs: Timers[Ticket],
        is_for_requests: bool,
    ) -> None:
        super().__init__(board, Counters())
        self.keys = keys
        self.line: Line[Ticket] = Line()
        self.borrowers: Line[Ticket] = Line()  # Nested calls that have borrowed a slot, and wait for a start.
        self.scouts: Line[Ticket] = Line()  # Tasks that start ahead of their turn, to probe a server.
        self.waiting = 0  # In those lines, parked at a gate, or backing off.
        self.backing_off = 0
        self.suspects = 0  # Of those in a line: the retries of items that have been at fault.
        self.latest_success = 0  # A serial number,
        self.served_at = -NEVER  # and its time. They are kept only where servers are watched.
        self.front = 0  # The place in line of the latest ticket to start in its turn, behind a key's gate.
        self.last_shut_key: KeyGate | None = None
        self.serves = [self]  # The lanes whose tickets pass its limiters.
        self._sites = sites
        self._backoffs = backoffs
        self.is_for_requests = is_for_requests

    def startable(self) -> int:
        count = 0
        for lane in self.serves:
            free_slots = max(0, lane.slots - lane.running)
            count += lane.borrowers.size() + int(min(lane.waiting, free_slots))
        return count

    def waiting_for(self, only: KeyGate | None) -> Iterator[Ticket]:
        """Its tickets that wait, or those of them that must pass this gate. They come in no order."""
        keys = self.keys if only is None else only.related()
        gates: list[Gate] = [*keys, *self._sites]
        lines: list[Line[Ticket]] = [line for gate in gates for line in gate.parked.values()]
        lines += [self.line, self.borrowers, self.scouts]
        seen = set()
        for ticket in chain(*lines, self._backoffs):
            if ticket.is_request is not self.is_for_requests or ticket.task is None or ticket in seen:
                continue
            seen.add(ticket)
            if only is None or (ticket.gate is not None and only in ticket.gate.path):
                yield ticket
