"""Gates hold back some jobs without holding up the rest.

A job that reaches the head of its line but finds its key's or its runner's gate shut is *parked*
there. Whenever the gate may have opened, its best parked job goes back to the line with its old
ticket. So order is kept, and a shut gate costs nothing however many jobs wait behind it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from threading import Thread
from typing import Any, Literal, Protocol

from .._limits.interface import Limit, Limiter
from .._limits.keys import KeyLimits
from .._limits.outage import Outage
from .._time.clock import NEVER
from .._time.timers import Timer
from .._values.stats import Reason
from .job import Attempt, Job
from .line import Line

_REMEMBERED_KEYS = 1000  # The counters of this many forgotten keys are kept, for `stats(key=...)`.


@dataclass(slots=True)
class Counters:
    started: int = 0
    succeeded: int = 0
    failed: int = 0
    throttled: int = 0
    retried: int = 0
    cancelled: int = 0
    rate_increases: int = 0
    rate_decreases: int = 0
    cooldowns: int = 0
    cooldown_total: float = 0.0


class Gate:
    """Counts the slots in use behind it. Runners and keys also count their jobs that are not done."""

    def __init__(self) -> None:
        self.slots = NEVER
        self.running = 0
        self.jobs = 0
        self.parked: dict[Line[Job], Line[Job]] = {}  # By the line that they came from.


class Runner(Gate):
    """A place where attempts run. The scheduler calls it under the lock, so it must not block."""

    loop: Any = None  # The event loop that its attempts need.

    def __init__(self) -> None:
        super().__init__()
        self.unentered = 0.0  # The seconds of an even schedule given to attempts that it has yet to enter.

    def start(self, attempt: Attempt) -> bool | None:
        """Have the attempt run, and report its end. Returns true if its callable is entered right now."""
        raise NotImplementedError

    def interrupt(self, attempt: Attempt) -> None:
        """Make the callable stop, if that can be done."""

    def restart(self, attempts: list[Attempt]) -> None:
        """Ctrl-C cut a step short. Start those of these attempts that were not started."""

    def retire(self) -> None:
        """It has no jobs left."""

    def activity(self) -> list[tuple[Attempt, int | None]]:
        """Its attempts, each with the thread that runs it, if known. For the virtual clock."""
        raise NotImplementedError


class LimitListener(Protocol):
    """The gatekeeper, as a gate with limits sees it."""

    def limit_changed(
        self,
        gate: "LimitedGate",
        limit: Literal["rate", "concurrency"],
        old: float,
        new: float,
        hook: Callable[[Any], object] | None,
    ) -> None: ...

    def limiter_failed(self, error: BaseException) -> None: ...

    def startable(self, gate: "LimitedGate") -> int: ...

    def update(self, action: Callable[[float], None]) -> None: ...


class LimitedGate(Gate):
    """A gate with limiters and a cooldown. It is their `Owner`."""

    key: Hashable = None
    host: str | None = None  # Of its latest success. The log names this, as a key may be a secret.
    timer: Timer | None = None
    _least_slots = 0

    def __init__(self, listener: LimitListener, counters: Counters) -> None:
        super().__init__()
        self.counters = counters
        self.cooldown_until = -NEVER
        self.reason: Reason | None = None  # Why it last held a job back.
        self.limiters: list[Limiter] = []  # In the order of their limits.
        self.asked: list[Limiter] = []  # Those that each start must pass, in the order of asking.
        self.cap = NEVER  # What the user and the limiters allow. A lane may add to it in `slots`.
        self._limits: tuple[Limit, ...] = ()
        self._given_cap = NEVER
        self._listener = listener

    def configure(self, rates: tuple[Limit, ...], cap: int | Limit | None) -> None:
        limits = (*rates, cap) if isinstance(cap, Limit) else rates
        self._given_cap = cap if isinstance(cap, int) else NEVER
        if limits != self._limits:
            self._replace_limiters(limits)
        self.asked = in_asking_order(self.limiters)
        self._update_cap()

    def _replace_limiters(self, limits: tuple[Limit, ...]) -> None:
        # Leases are held by running calls, so a change of rate must leave their limiter alone.
        keeps_cap = bool(limits) and limits[-1:] == self._limits[-1:]
        kept = [old for old in self.limiters if old.is_lease] if keeps_cap else []
        made = [new for limit in (limits[:-1] if kept else limits) if (new := limit.limiter(self, limits))]
        if self.limiters:
            _hand_down([old for old in self.limiters if old not in kept], made)
        self.limiters, self._limits = made + kept, limits

    def _update_cap(self) -> None:
        self.slots = self.cap = self._cap_with(self._least_slots)

    def _cap_with(self, least: float) -> float:
        slots = [max(it.slots, min(least, it.spare_slots)) if least else it.slots for it in self.limiters]
        return min([self._given_cap, *slots])

    def can_widen(self) -> bool:
        """Whether it is full only because an automatic cap has shrunk."""
        return self.slots <= self.running < self._cap_with(NEVER)

    def keep_at_least(self, slots: int) -> None:
        self._least_slots = slots
        self._update_cap()

    def cool(self, until: float, now: float) -> float:
        """Start nothing before `until`. Returns the seconds that this added."""
        added = until - max(self.cooldown_until, now)
        if added <= 0:
            return 0
        self.cooldown_until = until
        for limiter in self.limiters:
            limiter.cool(until, now)
        return added

    def decide(self, now: float, quiet_until: float, has_work: bool) -> float:
        """Make the decisions that are due, none before `quiet_until`. Returns when the next one is."""
        soonest = NEVER
        for limiter in self.limiters:
            if limiter.next_decision <= now and quiet_until <= now:
                limiter.next_decision = max(limiter.next_decision, quiet_until)
                limiter.decide(now, has_work)
            if limiter.next_decision < soonest:
                soonest = limiter.next_decision
        return soonest if soonest > quiet_until else quiet_until

    def close(self) -> list[Thread]:
        return [thread for limiter in self.limiters for thread in limiter.close()]

    def limit_changed(
        self,
        limit: Literal["rate", "concurrency"],
        old: float,
        new: float,
        hook: Callable[[Any], object] | None = None,
    ) -> None:
        if limit == "concurrency":
            self._update_cap()
        self._listener.limit_changed(self, limit, old, new, hook)

    def limiter_failed(self, error: BaseException) -> None:
        self._listener.limiter_failed(error)

    def startable(self) -> int:
        return self._listener.startable(self)

    def update(self, action: Callable[[float], None]) -> None:
        self._listener.update(action)


def _hand_down(replaced: list[Limiter], heirs: list[Limiter]) -> None:
    inherited: list[Limiter] = []
    for heir in heirs:
        # The limiter that stays busy longest is the one that remembers most.
        if kin := [old for old in replaced if old.unit == heir.unit and old.is_lease == heir.is_lease]:
            old = max(kin, key=lambda limiter: limiter.quiet_at())
            heir.inherit(old, sole_heir=old not in inherited)
            inherited.append(old)
    for old in replaced:
        if old.is_remote:
            old.close()


def in_asking_order(limiters: list[Limiter]) -> list[Limiter]:
    """What a server grants expires if it is not used, so it is asked last. A rate expires soonest."""
    if len(limiters) < 2:
        return limiters  # As for most keys, of which there may be very many.
    return sorted(limiters, key=lambda it: (it.is_remote, it.is_remote and not it.is_lease))


class KeyGate(LimitedGate):
    """In front of one key of one lane."""

    def __init__(
        self, listener: LimitListener, lane: "Lane", key: Hashable, limits: KeyLimits, outage: Outage | None
    ) -> None:
        super().__init__(listener, lane.forgotten.pop(key, Counters()))
        self.key = key
        self.lane = lane
        self.key_limits = limits
        self.outage = outage
        self.configure(limits.rate, limits.concurrency)
        if outage is not None:
            self.asked = [outage, *self.asked]

    def quiet_at(self) -> float:
        """When a new gate would do as well as this one, if nothing more starts."""
        return max([self.cooldown_until, *[limiter.quiet_at() for limiter in self.asked]])


class Lane(LimitedGate):
    """Jobs that share one set of slots. Tasks have a lane, and attached requests have another."""

    def __init__(self, listener: LimitListener, counters: Counters) -> None:
        super().__init__(listener, counters)
        self.line: Line[Job] = Line()
        self.borrowers: Line[Job] = Line()  # Nested calls that have a borrowed slot, and wait for a start.
        self.waiting = 0
        self.keys: dict[Hashable, KeyGate] = {}
        self.forgotten: dict[Hashable, Counters] = {}
        self.last_shut_key: KeyGate | None = None
        self._removals = 0

    def forget(self, gate: KeyGate) -> None:
        gate.close()
        gate.limiters, gate.asked = [], []  # They refer back to the gate, and a cycle would outlive the key.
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
            self.keys, self._removals = dict(self.keys), 0  # A dict never shrinks by itself.
