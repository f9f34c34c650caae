"""Gates hold back some tickets without holding up the rest.

A ticket must pass its `Site`, its `KeyGate` if it has one, and its `Lane`. If one of the first two is shut,
the ticket is *parked* there, and the line moves on. Whatever may have opened a gate calls `look_again`, and
the gate's best parked ticket then goes back to its old place in the line. So order is kept, and a shut gate
costs nothing however many tickets wait behind it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from threading import Thread
from typing import Any, Literal, Protocol

from .._limits.interface import CATCH_UP, Demand, Found, Limit, Limiter
from .._limits.keys import KeyLimits
from .._time.clock import NEVER
from .._time.timers import Timer
from .._values.stats import Reason
from .health import HEALTHY, STALE_AFTER, Health
from .line import Line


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


class Parked(Line[Any]):
    """The tickets of one line and one site that wait at a gate."""

    __slots__ = ("is_turned_away",)

    def __init__(self) -> None:
        super().__init__()
        self.is_turned_away = False  # The gate has stopped one of them since it last sent one back.


class Gate:
    """Counts the slots in use behind it, and its tickets that are not over."""

    def __init__(self) -> None:
        self.slots = NEVER
        self.running = 0
        self.tickets = 0
        # By the line that they came from, and by their site, so that a slow site holds up no other.
        self.parked: dict[tuple[Line[Any], Site], Parked] = {}


class Site(Gate):
    """Where work is done: the thread pool, an event loop, or callers' own threads."""

    loop: Any = None  # The event loop that its work needs.

    def __init__(self) -> None:
        super().__init__()
        self.unentered = 0.0  # The seconds of an even schedule given to work that it has yet to begin.

    def is_shut(self, *, is_borrowing: bool = False) -> bool:
        """A site that is slow to begin its work gets no more, or that would come out as a burst."""
        return self.unentered >= CATCH_UP or (self.running >= self.slots and not is_borrowing)

    def retire(self) -> None:
        """It has no tickets left."""


class LimitReporter(Protocol):
    def __call__(
        self,
        key: Hashable,
        host: str | None,
        limit: Literal["rate", "concurrency"],
        old: float,
        new: float,
        period: float,
        hook: Callable[[Any], object] | None,
    ) -> None: ...


@dataclass(eq=False)
class Noticeboard:
    """What the gates of one queue share.

    Attributes:
        report: Tells the log and the user's hooks that a limit has changed.
        let_go_of: Keeps objects until the lock is released, so that their finalisers run outside it.
        update: What `OwningGate.update` does.
        changed: The gates to look at again.
        ask_again: Those of them whose parked tickets must all go back, as some may now belong elsewhere.
        newly_shut: Those that have begun a hold or a cooldown, which some tickets have no time for.
        totals: The queue's counts of cooldowns and of changes of rate.
        error: What a limiter could not go on from.
        is_heard: False once the queue has ended for good, and its counters have stopped.
        hubs: What `OwningGate.hubs` gives.
    """

    report: LimitReporter
    let_go_of: Callable[[object], None]
    update: Callable[[Callable[[float], None]], None]
    changed: dict[Gate, None] = field(default_factory=dict)
    ask_again: set[Gate] = field(default_factory=set)
    newly_shut: "dict[LimitedGate, None]" = field(default_factory=dict)
    totals: Counters = field(default_factory=Counters)
    error: BaseException | None = None
    is_heard: bool = True
    hubs: dict[Hashable, Any] = field(default_factory=dict)


class LimitedGate(Gate):
    """A gate with limiters and a cooldown. It is their `OwningGate`."""

    key: Hashable = None
    host: str | None = None  # Of its latest success. The log names this, as a key may be a secret.
    timer: Timer | None = None  # When it is looked at again, if nothing happens before.
    _least_slots = 0

    def __init__(self, board: Noticeboard, counters: Counters) -> None:
        super().__init__()
        self.counters = counters
        self.cooldown_until = -NEVER
        self.reason: Reason | None = None  # Why it last held a ticket back.
        self.limiters: dict[Limiter, Limit] = {}  # Its own, each with the setting that made it.
        self.given: list[Limiter] = []  # Those of them whose limits are not found by this queue.
        self.asked: list[Limiter] = []  # Those that each start must pass, in the order of asking.
        self.cap = NEVER  # What the user and the limiters allow. A lane may add to it in `slots`.
        self._given_cap: int | Limit | None = None
        self._limits: tuple[Limit, ...] = ()
        self._board = board

    def ready_at(self, demand: Demand, now: float) -> float:
        """When to ask again, or `now`. Raises `GaveUp` if it is not worth waiting."""
        if self.cooldown_until > now:
            self.reason = "cooldown"
            return self.cooldown_until
        for limiter in self.asked:
            ready_at = limiter.ready_at(demand, now)
            if ready_at > now:
                self.reason = limiter.reason
                return ready_at
        return now

    def cool(self, until: float, now: float) -> float:
        """Start nothing before `until`. Returns the seconds that this added."""
        added = until - max(self.cooldown_until, now)
        if added <= 0:
            return 0
        self.cooldown_until = until
        for limiter in self.limiters:
            limiter.cool(until, now)
        self.look_again()
        return added

    def close(self) -> list[Thread]:
        return [thread for limiter in self.limiters for thread in limiter.close()]

    # Its limits

    def configure(self, rates: tuple[Limit, ...], cap: int | Limit | None) -> None:
        limits = (*rates, cap) if isinstance(cap, Limit) else rates
        if limits != self._limits:
            self._replace_limiters(limits)
        self._given_cap = cap
        self.given = [limiter for limiter, limit in self.limiters.items() if not limit.is_automatic]
        self.asked = in_asking_order(self.limiters)
        self._update_cap()

    def _replace_limiters(self, limits: tuple[Limit, ...]) -> None:
        # Running calls hold the slots of a shared cap, so a change of rate must leave its limiter alone.
        kept = {old: limit for old, limit in self.limiters.items() if limit.is_leased and limit in limits}
        replaced = {old: limit for old, limit in self.limiters.items() if old not in kept}
        made = {}
        for limit in limits:
            if limit not in kept.values() and (limiter := limit.limiter(self, limits)):
                made[limiter] = limit
        if replaced:
            _hand_down(replaced, made)
        self.limiters = made | kept
        self._limits = limits

    def _update_cap(self) -> None:
        self.slots = self.cap = self._cap_with(self._least_slots)

    def _cap_with(self, least: float) -> float:
        given = self._given_cap
        if not isinstance(given, Limit):
            return NEVER if given is None else given
        found = min(limiter.slots for limiter in self.limiters)
        return max(found, min(least, given.spare_slots)) if least else found

    def can_widen(self) -> bool:
        """Whether it is full only because an automatic cap has shrunk."""
        return self.slots <= self.running < self._cap_with(NEVER)

    def keep_at_least(self, slots: int) -> None:
        self._least_slots = slots
        self._update_cap()
        self.look_again()

    # What its limiters call

    @property
    def hubs(self) -> dict[Hashable, Any]:
        return self._board.hubs

    def look_again(self) -> None:
        self._board.changed[self] = None

    def rate_changed(
        self, old: float, new: float, period: float, hook: Callable[[Any], object] | None
    ) -> None:
        board = self._board
        if board.is_heard:
            for counters in (board.totals, self.counters):
                counters.rate_increases += new > old
                counters.rate_decreases += new < old
            board.report(self.key, self.host, "rate", old, new, period, hook)

    def slots_changed(self, old: float, new: float) -> None:
        self._update_cap()
        if self._board.is_heard:
            self._board.report(self.key, self.host, "concurrency", old, new, 1.0, None)

    def limiter_failed(self, error: BaseException) -> None:
        """It may be called in the middle of a step, so the scheduler does the rest after that step."""
        self._board.error = self._board.error or error

    def startable(self) -> int:
        return int(max(0, min(self.tickets, self.slots) - self.running))

    def update(self, action: Callable[[float], None]) -> None:
        self._board.update(action)


class KeyGate(LimitedGate):
    """In front of the tickets of one key."""

    outer: "ServerGate | None" = None  # The gate that its tickets pass first, if a key has several.
    name: Hashable = None  # Among the inner gates of that.
    has_idle_review = False  # It will be looked at in time to be forgotten, and has had no failure since.
    stuck_tasks = 0  # As last counted in its lane's total.

    def __init__(self, board: Noticeboard, counters: Counters, key: Hashable, limits: KeyLimits) -> None:
        super().__init__(board, counters)
        self.key = key
        self.key_limits = limits
        self.path: tuple[KeyGate, ...] = (self,)
        self.callers: dict[object, int] = {}  # How many of its requests each task has made.

    def related(self) -> list["KeyGate"]:
        """The gates at which its tickets may be parked."""
        return list(self.path)

    def is_held(self) -> bool:
        return False

    def quiet_at(self) -> float:
        """When a new gate would do as well as this one, if nothing more starts."""
        return max([self.cooldown_until, *(limiter.status().quiet_at for limiter in self.limiters)])

    def dismantle(self) -> None:
        """These refer back to the gate, and a cycle would outlive its key."""
        self.close()
        self.limiters = {}
        self.given = []
        self.asked = []
        self.path = ()


class ServerGate(KeyGate):
    """The gate of a key whose server's health is watched.

    Requests pass a `HostGate` and a `PartyGate` (`parties.py`). Tasks with no key pass a `KeylessGate`, and
    perhaps a `StrayGate` (`strays.py`). Tasks with a key pass one of this class itself.
    """

    served_at = -NEVER
    served_serial = 0  # That of the latest call to succeed.

    def __init__(
        self, board: Noticeboard, counters: Counters, key: Hashable, limits: KeyLimits, health: Health
    ) -> None:
        super().__init__(board, counters, key, limits)
        self.health = health
        self.inner: dict[Hashable, ServerGate] = {}

    @property
    def server(self) -> "ServerGate":
        """The gate that knows whether its server is up."""
        return self

    def add_inner(self, name: Hashable, gate: "ServerGate") -> None:
        gate.outer = self
        gate.name = name
        gate.path = (self, gate)
        self.inner[name] = gate

    def drop_inner(self, gate: "ServerGate") -> None:
        del self.inner[gate.name]
        self.look_again()

    def related(self) -> list[KeyGate]:
        return [*self.path, *self.inner.values()]

    def is_held(self) -> bool:
        return self.health.state is not HEALTHY

    def is_stuck(self, now: float) -> bool:
        """Whether it lets nothing through for now, whatever its outer gate does."""
        return self.is_held() or self.cooldown_until > now

    def quiet_at(self) -> float:
        return max(super().quiet_at(), self.health.quiet_at(), self.served_at + STALE_AFTER)

    def learnt(self) -> Found | None:
        return next(filter(None, (limiter.status().found for limiter in self.limiters)), None)

    def recall(self, found: Found | None) -> None:
        if found is not None:
            for limiter in self.limiters:
                limiter.recall(found)
            self._update_cap()

    def ask_all_again(self) -> None:
        self._board.ask_again.add(self)
        self.look_again()


def in_asking_order(limiters: dict[Limiter, Limit]) -> list[Limiter]:
    """What a server grants expires if it is not used, so it is asked last. A rate expires soonest."""

    def lateness(limiter: Limiter) -> tuple[bool, bool]:
        limit = limiters[limiter]
        return limit.is_remote, limit.is_remote and not limit.is_cap

    return sorted(limiters, key=lateness)


def _hand_down(replaced: dict[Limiter, Limit], heirs: dict[Limiter, Limit]) -> None:
    inherited: list[Limiter] = []
    for heir, limit in heirs.items():
        kin = [
            old for old, was in replaced.items() if (was.unit, was.is_leased) == (limit.unit, limit.is_leased)
        ]
        if kin:
            # The limiter that stays busy longest is the one that remembers most.
            old = max(kin, key=lambda limiter: limiter.status().quiet_at)
            heir.inherit(old, sole_heir=old not in inherited)
            inherited.append(old)
    for old, limit in replaced.items():
        if limit.is_remote:
            old.close()
