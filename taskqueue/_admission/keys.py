"""The gates of one lane's keys: making them, putting tickets behind them, and forgetting them."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from .._limits.interface import Found, Limit
from .._limits.keys import NO_LIMITS, KeyLimits
from .._support.recent import MOST_REMEMBERED, remember
from .endpoints import Endpoints
from .gates import Counters, KeyGate, Noticeboard, ServerGate
from .health import Health
from .parties import HostGate, Party, PartyGate
from .strays import Hosts, KeylessGate, StrayGate
from .ticket import Ticket

_MOST_GROUP_GATES = 1000


class Memory(NamedTuple):
    """All that is kept of a key that has been idle."""

    counters: Counters
    has_answered: bool = False
    found: Found | None = None


class Keys:
    def __init__(self, board: Noticeboard, watches_servers: bool, has_parties: bool) -> None:
        self.gates: dict[Hashable, KeyGate] = {}
        self.memories: dict[Hashable, Memory] = {}
        self._board = board
        self._watches_servers = watches_servers
        self._has_parties = has_parties
        self._removals = 0

    def __iter__(self) -> Iterator[KeyGate]:
        """Every gate, those of parties included."""
        for gate in list(self.gates.values()):
            yield gate
            if isinstance(gate, ServerGate):
                yield from list(gate.inner.values())

    def gate_of(self, key: Hashable, limits: KeyLimits) -> KeyGate:
        if key not in self.gates:
            memory = self.memories.pop(_name_in_memory(key), None) or Memory(Counters())
            self.gates[key] = self._make(key, limits, memory)
        return self.gates[key]

    def _make(self, key: Hashable, limits: KeyLimits, memory: Memory) -> KeyGate:
        board = self._board
        if not self._watches_servers:
            plain = KeyGate(board, memory.counters, key, limits)
            plain.configure(limits.rate, limits.concurrency)
            return plain
        health = Health(board.let_go_of, memory.has_answered)
        gate: ServerGate
        rates, cap = limits.rate, limits.concurrency
        if self._has_parties:
            gate = HostGate(board, memory.counters, key, limits, health)
            rates, cap = _limits_of(limits, is_for_party=False)
        elif key is None:
            gate = KeylessGate(board, memory.counters, key, limits, health)
            gate.hosts = Hosts()
        else:
            gate = ServerGate(board, memory.counters, key, limits, health)
        gate.configure(rates, cap)
        gate.recall(memory.found)
        return gate

    def party_of(self, host: HostGate, party: Party) -> PartyGate:
        """A new one begins from what its host's others have found."""
        gate = host.inner.get(party)
        if not isinstance(gate, PartyGate):
            gate = PartyGate(self._board, host.counters, host.key, NO_LIMITS, Health(self._board.let_go_of))
            gate.endpoints = Endpoints() if party.endpoint is None else None
            gate.configure(*_limits_of(host.key_limits, is_for_party=True))
            gate.recall(host.found_by_parties())
            if party.credential is not None and (strangers := host.inner.get(Party(None, party.model))):
                gate.cooldown_until = strangers.cooldown_until  # Its first call may have been told to wait.
            host.add_inner(party, gate)
        return gate

    def stray_of(self, main: KeylessGate, host: str | None) -> ServerGate:
        if host not in main.inner:
            health = Health(self._board.let_go_of, main.hosts.has_answered(host))
            main.add_inner(host, StrayGate(self._board, main.counters, main.key, NO_LIMITS, health))
        return main.inner[host]

    # Tickets

    def join(self, ticket: Ticket) -> None:
        terms = ticket.terms
        assert terms.key_limits is not None
        gate = self.gates.get(terms.key) or self.gate_of(terms.key, terms.key_limits)
        if terms.party is not None:
            assert isinstance(gate, HostGate)
            gate.tickets += 1
            gate = gate.inner.get(terms.party) or self.party_of(gate, gate.party_for(terms.party))
        ticket.gate = gate
        gate.tickets += 1
        if terms.group is not None or terms.parent is not None:
            note_user(ticket, gate)

    def move(self, ticket: Ticket, gate: ServerGate) -> None:
        """To another gate of the same key. It must not be parked, nor share the slot that it leaves."""
        old = ticket.gate
        assert old is not None
        is_running = ticket.grant is not None and not ticket.grant.is_over
        if old is not gate.outer:
            forget_user(ticket, old)
            old.tickets -= 1
            old.running -= is_running
            old.look_again()
        ticket.gate = gate
        note_user(ticket, gate)
        gate.tickets += 1
        gate.running += is_running

    def leave(self, ticket: Ticket, gate: KeyGate) -> None:
        ticket.gate = None
        if gate.callers:
            forget_user(ticket, gate)
        for each in gate.path:
            each.tickets -= 1
        self.note_left(gate)

    def note_left(self, gate: KeyGate) -> None:
        """That may let a parked ticket through, or leave a gate idle."""
        for each in gate.path:
            if each.parked or each.stuck_tasks or not (each.tickets or each.has_idle_review):
                self._board.changed[each] = None

    # Forgetting

    def forget(self, gate: KeyGate) -> None:
        memory = Memory(gate.counters)
        if isinstance(gate, ServerGate):
            self._board.let_go_of(gate.health)
            memory = Memory(gate.counters, gate.health.has_answered, gate.learnt())
            if gate.outer is not None and gate.outer.inner.get(gate.name) is gate:
                gate.outer.drop_inner(gate)
        if self.gates.get(gate.key) is gate:
            del self.gates[gate.key]
            self._remember(gate.key, memory)
        gate.dismantle()

    def _remember(self, key: Hashable, memory: Memory) -> None:
        name = _name_in_memory(key)
        # Another object may come to have the same hash, so it must not inherit the counts.
        memory = memory if name is key else memory._replace(counters=Counters())
        most = MOST_REMEMBERED if self._watches_servers else MOST_REMEMBERED // 10
        remember(self.memories, name, memory, most)
        self._removals += 1
        if self._removals > max(most, 4 * len(self.gates)) or not self.gates:
            self.gates = dict(self.gates)  # A dict never shrinks by itself.
            self._removals = 0


def _name_in_memory(key: Hashable) -> Hashable:
    """Any object but these may be large, and is let go."""
    return key if type(key) in (str, bytes, int, tuple) else (type(key), hash(key))


def _limits_of(limits: KeyLimits, *, is_for_party: bool) -> tuple[tuple[Limit, ...], int | Limit | None]:
    rates = tuple(rate for rate in limits.rate if rate.is_for_each_party is is_for_party)
    cap = limits.concurrency
    is_cap_for_party = isinstance(cap, Limit) and cap.is_for_each_party
    return rates, cap if is_cap_for_party is is_for_party else None


def note_user(ticket: Ticket, gate: KeyGate) -> None:
    """The task around the ticket, and its stream, now depend on this gate."""
    terms = ticket.terms
    if terms.parent is not None and ticket.is_request:
        gate.callers[terms.parent] = gate.callers.get(terms.parent, 0) + 1
    if terms.group is not None:
        used = terms.group.gates[ticket.is_request]
        if len(used) < _MOST_GROUP_GATES:
            used[gate.key, gate.name] = gate


def forget_user(ticket: Ticket, gate: KeyGate) -> None:
    parent = ticket.terms.parent
    if (requests := gate.callers.pop(parent, 0)) > 1:
        gate.callers[parent] = requests - 1
