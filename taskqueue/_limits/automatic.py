"""A rate that finds the server's limit. The search itself is in `finder.py`."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from .. import _checks as checks
from .._failure import On, check_on
from .._outcome import Outcome
from .adaptive import REMEMBER_FOR
from .finder import RateFinder
from .interface import Demand, Limit, Limiter, Owner, Permit
from .pacer import Pacer


@dataclass(frozen=True)
class AutoRate(Limit):
    """Find a limit that nobody stated, and follow it when it moves. `rate="auto"` is short for this.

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

    def limiter(self, owner: Owner, together: tuple[Limit, ...]) -> Limiter:
        return _AutoPacer(self, owner)


@dataclass(frozen=True)
class AutoConcurrency(Limit):
    """Find how many calls should be in flight. `concurrency="auto"` is short for this.

    Args:
        max: The most calls in flight ever to allow.
    """

    is_automatic = is_cap = True

    max: int = 512

    def __post_init__(self) -> None:
        vars(self)["max"] = checks.count("max", self.max)

    def limiter(self, owner: Owner, together: tuple[Limit, ...]) -> Limiter:
        return _FirstCap(min(32, self.max))


class _FirstCap(Limiter):
    is_automatic = True

    def __init__(self, slots: int) -> None:
        self.slots = slots

    def ready_at(self, demand: Demand, now: float) -> float:
        return now

    def acquire(self, demand: Demand, now: float) -> None:
        return None


class _AutoPacer(Pacer):
    """The finder sets the gap. The window only holds `max`."""

    is_automatic = hears_refusals = True

    def __init__(self, limit: AutoRate, owner: Owner) -> None:
        if limit.max is None:
            super().__init__(2**53, 1, 0, None)
        else:
            count = math.ceil(limit.max)
            super().__init__(count, count / limit.max, 0, None)
        self.period = 1
        self.on = limit.on
        self._on_change = limit.on_change
        self._owner = owner
        self._finder = RateFinder(limit.max)
        self.rate = self._finder.rate
        self.gap = 1 / self.rate

    def ready_at(self, demand: Demand, now: float) -> float:
        hold_until = self._finder.hold_until
        return hold_until if hold_until > now else super().ready_at(demand, now)

    def acquire(self, demand: Demand, now: float) -> Permit:
        paced = self.is_on_schedule(now)
        permit = super().acquire(demand, now)
        permit.mark = self._finder.started(now, paced)
        self._follow()
        return permit

    def record(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        if outcome is None:
            return
        # Any other failure got past the limit, but is no reason to go faster: the server may be sick.
        refused = self in outcome.refused_by
        mark = permit.mark._replace(paced=False) if outcome.error is not None and not refused else permit.mark
        self._finder.ended(mark, now, refused, outcome.wait)
        self._follow()

    def pause(self) -> None:
        self._finder.interrupt()

    def quiet_at(self) -> float:
        return max(super().quiet_at(), self._finder.hold_until) + REMEMBER_FOR

    def _follow(self) -> None:
        old, new = self.rate, self._finder.rate
        if new != old:
            self.rate, self.gap = new, 1 / new
            self._owner.limit_changed("rate", old, new, self._on_change)
