"""The settings for limits that are found, not given. The search itself is in `finder.py`."""

import math
import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from threading import Thread

from .._support import checks
from .._values.failure import On, check_on
from .finder import Finder, Start
from .finder_rate import HIGHEST_RATE
from .finder_slots import FIRST_SLOTS
from .interface import Demand, Limit, Limiter, OwningGate, Permit, Status
from .window import Window


@dataclass(frozen=True)
class AutoRate(Limit):
    """Find a limit that nobody stated, and follow it when it moves. `rate="auto"` is short for this.

    It counts starts, whatever their `cost`.

    Args:
        max: Starts per second never to exceed.
        on: Which failures are the server refusing, as for `AdaptiveRate`. By default, all.
        on_change: Called with the new rate, per second, after each change.
    """

    is_automatic = True

    max: float | None = None
    _: KW_ONLY
    on: On | None = None
    on_change: Callable[[float], object] | None = None

    def __post_init__(self) -> None:
        if self.max is not None:
            vars(self)["max"] = checks.amount("max", self.max, noun="number of starts per second")
        check_on(self.on)
        checks.hook("on_change", self.on_change)

    @property
    def is_for_each_party(self) -> bool:
        return self.max is None

    def limiter(self, owner: OwningGate, together: tuple[Limit, ...]) -> Limiter:
        """It also does the work of an `AutoConcurrency` beside it, as a refusal may be either's."""
        slots = _most_slots_among(together)
        if self.max is None:
            return Finder(owner, HIGHEST_RATE, slots, self.on, self.on_change)
        return _BoundedFinder(owner, self.max, slots, self.on, self.on_change)


@dataclass(frozen=True)
class RateBelowGiven(AutoRate):
    """A host's rate, in a queue that was given one. It begins at that, and binds only after a refusal."""

    given: float = HIGHEST_RATE

    def limiter(self, owner: OwningGate, together: tuple[Limit, ...]) -> Limiter:
        return Finder(owner, HIGHEST_RATE, _most_slots_among(together), given_rate=self.given)


@dataclass(frozen=True)
class AutoConcurrency(Limit):
    """Find how many calls should be in flight. `concurrency="auto"` is short for this.

    It begins by allowing 32, and grows while more of them bring more successes. It shrinks on refusals that
    follow the number in flight, on timeouts, and when calls merely queue.

    Args:
        max: The most calls in flight ever to allow. It also keeps to half of the process's open files.
    """

    is_automatic = True
    is_cap = True
    hears_refusals = True

    max: int = 512

    def __post_init__(self) -> None:
        vars(self)["max"] = checks.count("max", self.max)

    @property
    def is_for_each_party(self) -> bool:
        return self.max == AutoConcurrency.max

    @property
    def spare_slots(self) -> int:
        return min(FIRST_SLOTS, most_slots(self))

    def limiter(self, owner: OwningGate, together: tuple[Limit, ...]) -> Limiter | None:
        if any(isinstance(limit, AutoRate) for limit in together):
            return None
        finder = Finder(owner, None, most_slots(self))
        finder.hears_refusals = self.hears_refusals and not any(it.is_found_for_all for it in together)
        return finder


class CapBesideSharedRate(AutoConcurrency):
    """It sees only its own process's calls, and would blame their number for a whole fleet's refusals."""

    hears_refusals = False


def _most_slots_among(limits: tuple[Limit, ...]) -> int | None:
    return most_slots(limits[-1]) if isinstance(limits[-1], AutoConcurrency) else None


def most_slots(limit: AutoConcurrency) -> int:
    """Each call may hold a socket, and the rest of the program needs to open files too."""
    if sys.platform == "win32":
        return limit.max
    import resource

    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit.max if open_files == resource.RLIM_INFINITY else max(1, min(limit.max, open_files // 2))


class _BoundedFinder(Finder):
    """The schedule lets a late start catch up, so it takes a window to hold `max` exactly."""

    def __init__(
        self,
        owner: OwningGate,
        most_rate: float,
        most_slots: int | None,
        on: On | None,
        on_change: Callable[[float], object] | None,
    ) -> None:
        super().__init__(owner, most_rate, most_slots, on, on_change)
        self._count = math.ceil(most_rate)
        self._per = self._count / most_rate
        self._window = Window()

    def ready_at(self, demand: Demand, now: float) -> float:
        return max(super().ready_at(demand, now), self._window.fits_at(1, self._count, self._per, now))

    def take(self, demand: Demand, now: float) -> Start:
        self._window.reserved += 1
        return super().take(demand, now)

    def enter(self, permit: Permit, now: float) -> None:
        super().enter(permit, now)
        self._window.reserved = max(0, self._window.reserved - 1)
        permit.at = now
        self._window.record(permit)

    def release(self, permit: Permit, now: float) -> None:
        super().release(permit, now)
        if not permit.is_entered:
            self._window.reserved = max(0, self._window.reserved - 1)

    def refund(self, permit: Permit, now: float) -> None:
        super().refund(permit, now)
        self._window.refund(permit, 1)

    def inherit(self, old: Limiter, *, sole_heir: bool) -> None:
        super().inherit(old, sole_heir=sole_heir)
        if isinstance(old, _BoundedFinder):
            self._window = old._window if sole_heir else old._window.copy()

    def recount(self, held: list[Permit]) -> None:
        super().recount(held)
        self._window.reserved = sum(not permit.is_entered for permit in held)

    def status(self) -> Status:
        status = super().status()
        return status._replace(quiet_at=status.quiet_at + self._per)

    def close(self) -> list[Thread]:
        self._window.log.clear()
        return super().close()
