"""The gates of a queue's keys. Each is made when its key is first used, and dropped once it is idle.

A program may use millions of keys, so only the counters of the most recent idle ones are kept.
"""

from collections.abc import Hashable

from .._limits.keys import KeyLimits
from .._support.recent import remember
from .._values.stats import Counters
from .gates import LimitedGate, Surroundings


class KeyGate(LimitedGate):
    """The gate that the jobs of one key pass."""

    def __init__(self, around: Surroundings, counters: Counters, key: Hashable, limits: KeyLimits) -> None:
        super().__init__(around, counters, is_for_key=True)
        self.key = key
        self.key_limits = limits


class Keys:
    most_remembered = 1000

    def __init__(self, around: Surroundings) -> None:
        self.gates: dict[Hashable, KeyGate] = {}
        self.idle: dict[Hashable, Counters] = {}  # What is left of the gates that have been dropped.
        self._around = around
        self._removals = 0

    def gate_of(self, key: Hashable, limits: KeyLimits) -> KeyGate:
        gate = self.gates.get(key)
        if gate is None:
            gate = self._make(self.idle.pop(key) if key in self.idle else Counters(), key, limits)
            gate.forget = self._forget
            self.gates[key] = gate
        return gate

    def counters_of(self, key: Hashable) -> Counters:
        return self.gates[key].counters if key in self.gates else self.idle.get(key) or Counters()

    def _make(self, counters: Counters, key: Hashable, limits: KeyLimits) -> KeyGate:
        gate = KeyGate(self._around, counters, key, limits)
        gate.configure(limits.rate, limits.concurrency)
        return gate

    def _forget(self, gate: KeyGate) -> None:
        gate.forget = None
        del self.gates[gate.key]
        if type(gate.key) in (str, bytes, int, tuple):  # Any other object may be large, so it is let go.
            remember(self.idle, gate.key, gate.counters, self.most_remembered)
        gate.close()
        gate.limiters = {}  # They refer back to the gate, and that cycle would outlive the key.
        gate.asked = []
        self._removals += 1
        if self._removals > max(self.most_remembered, 4 * len(self.gates)) or not self.gates:
            self.gates = dict(self.gates)  # A dict never shrinks by itself.
            self._removals = 0
