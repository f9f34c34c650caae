"""A lane: tickets that share one line and one set of slots. Tasks have a lane, and requests have another."""

from collections.abc import Hashable
from typing import Any, Protocol

from .._limits.keys import KeyLimits
from .._values.errors import GaveUp
from .gates import Counters, KeyGate, LimitedGate, Noticeboard
from .health import Health, Patience
from .line import Line
from .ticket import Grant, Ticket

_REMEMBERED_KEYS = 1000  # The counters of this many forgotten keys are kept, for `stats(key=...)`.


class LaneOwner(Protocol):
    """Whoever brings a lane its tickets, and hears admission's answers. Each has its own kind of ticket."""

    grant_type: type[Grant]

    def begin(self, now: float, grant: Any) -> None:
        """The ticket may start."""

    def refuse(self, now: float, ticket: Any, error: GaveUp) -> None:
        """The ticket is not worth its wait, and must be withdrawn."""


class Lane(LimitedGate):
    owner: LaneOwner

    def __init__(self, board: Noticeboard, patience: Patience | None) -> None:
        super().__init__(board, Counters())
        self.line: Line[Ticket] = Line()
        self.borrowers: Line[Ticket] = Line()  # Nested calls that have borrowed a slot, and wait for a start.
        self.waiting = 0  # In those lines, parked at a gate, or backing off.
        self.backing_off = 0
        self.keys: dict[Hashable, KeyGate] = {}
        self.forgotten: dict[Hashable, Counters] = {}
        self.last_shut_key: KeyGate | None = None
        self.serves = [self]  # The lanes whose tickets pass its limiters.
        self._patience = patience
        self._removals = 0

    def startable(self) -> int:
        count = 0
        for lane in self.serves:
            free_slots = max(0, lane.slots - lane.running)
            count += lane.borrowers.size() + int(min(lane.waiting, free_slots))
        return count

    def gate_of(self, key: Hashable, limits: KeyLimits) -> KeyGate:
        if key not in self.keys:
            health = Health(self._patience, has_many_hosts=key is None) if self._patience else None
            counters = self.forgotten.pop(key, None) or Counters()
            self.keys[key] = KeyGate(self._board, counters, key, limits, health)
        return self.keys[key]

    def forget(self, gate: KeyGate) -> None:
        gate.close()
        # They refer back to the gate, and a cycle would outlive the key.
        gate.limiters = {}
        gate.given = []
        gate.asked = []
        if self.keys.get(gate.key) is not gate:
            return
        del self.keys[gate.key]
        if self.last_shut_key is gate:
            self.last_shut_key = None
        if type(gate.key) in (str, bytes, int, tuple):  # Any other object may be large, and is let go.
            self.forgotten[gate.key] = gate.counters
        if len(self.forgotten) > 2 * _REMEMBERED_KEYS:
            self.forgotten = dict(list(self.forgotten.items())[-_REMEMBERED_KEYS:])
        self._removals += 1
        if self._removals > 4 * len(self.keys):
            self.keys = dict(self.keys)  # A dict never shrinks by itself.
            self._removals = 0
