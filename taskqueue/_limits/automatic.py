"""The settings for limits that are found, not given. The search is in `finder.py` and `slot_finder.py`."""

import math
import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from .._support import checks
from .._values.failure import On, check_on
from .finder import Finder
from .interface import STARTS, Limit, Limiter, OwningGate
from .pacer import Pacer
from .rate_estimator import HIGHEST_RATE
from .slot_finder import SlotFinder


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

    def finder(self, owner: OwningGate, finds_cap: bool, given_rate: float | None = None) -> Finder:
        return Finder(owner, self.max or HIGHEST_RATE, finds_cap, self.on, self.on_change, given_rate)

    def limiters(self, owner: OwningGate, together: tuple[Limit, ...]) -> list[Limiter]:
        """Its finder also serves an `AutoConcurrency` beside it, as a refusal may be due to either limit."""
        finder = self.finder(owner, isinstance(together[-1], AutoConcurrency))
        ceiling = self.second_count()
        return [finder, *(ceiling.limiters(owner, together) if ceiling else ())]

    def second_count(self) -> Limit | None:
        return None if self.max is None else _Ceiling(self.max)


@dataclass(frozen=True)
class _Ceiling(Limit):
    """The `max` of an `AutoRate`. A finder lets a late start catch up, so it takes a window to hold this."""

    per_second: float

    def limiters(self, owner: OwningGate, together: tuple[Limit, ...]) -> list[Limiter]:
        count = math.ceil(self.per_second)
        return [Pacer(count, count / self.per_second, 0, STARTS)]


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

    max: int = 512

    def __post_init__(self) -> None:
        vars(self)["max"] = checks.count("max", self.max)

    @property
    def most_slots(self) -> int:
        """Each call may hold a socket, and the rest of the program needs to open files too."""
        if sys.platform == "win32":
            return self.max
        import resource

        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return self.max if open_files == resource.RLIM_INFINITY else max(1, min(self.max, open_files // 2))

    @property
    def most_with_excused(self) -> int:
        """A `max` that the user gave is never exceeded."""
        return 10_000 if self.max == AutoConcurrency.max else self.max

    def limiters(self, owner: OwningGate, together: tuple[Limit, ...]) -> list[Limiter]:
        slots = SlotFinder(owner, self.most_slots)
        # Beside a rate that processes find together, this one's few calls would be blamed for all refusals.
        if any(isinstance(limit, AutoRate) or limit.is_found_for_all for limit in together):
            return [slots]
        return [Finder(owner, None, finds_cap=True), slots]
