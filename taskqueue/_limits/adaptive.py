"""A rate that a strategy moves between two bounds, one decision per interval."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from .._support import checks
from .._support.checks import Duration
from .._time.clock import NEVER
from .._values.failure import On, check_on
from .._values.outcome import Outcome
from .interface import Demand, Limit, Limiter, OwningGate, Permit, Status
from .pacer import Pacer
from .strategies import Decision, Observation, Strategy, aimd, linear

# How long an idle key keeps the rate that it has learnt.
REMEMBER_FOR = 60.0


@dataclass(frozen=True, init=False)
class AdaptiveRate(Limit):
    """Between `min` and `max` starts in any `per` seconds, beginning at the midpoint.

    Args:
        evenly_spaced: As for `Rate`.
        strategy: `linear`, `aimd(...)`, or your own pure function from `Observation` to `Decision`.
            It runs under the queue's lock. If it raises, or gives a rate that is no `int`, the queue fails.
        errors_per_interval: How many rate errors in one interval lower the rate.
        back_off: Skip one whole interval when the strategy asks for it.
        on: Which failures are rate errors: an exception class, a tuple of them, or a function of
            the `Failure`. By default, all.
        on_change: Called with the new rate after each change, in order.
        timing: "interval" decides on the outcomes that arrived in the interval. "settled" waits
            for the attempts that began in it, and starts nothing meanwhile.
    """

    min: int
    max: int
    per: float
    evenly_spaced: bool
    strategy: Strategy
    errors_per_interval: int
    back_off: bool
    on: On | None
    on_change: Callable[[int], object] | None
    timing: Literal["interval", "settled"]

    def __init__(
        self,
        min: int,
        max: int,
        per: Duration,
        *,
        evenly_spaced: bool = True,
        strategy: Strategy = linear,
        errors_per_interval: int = 5,
        back_off: bool = False,
        on: On | None = None,
        on_change: Callable[[int], object] | None = None,
        timing: Literal["interval", "settled"] = "interval",
    ) -> None:
        min = checks.count("min", min)
        max = checks.count("max", max)
        if min > max:
            raise ValueError(f"min must be at most max ({max}), not {min}")
        if timing not in ("interval", "settled"):
            raise ValueError(f"timing must be 'interval' or 'settled', not {timing!r}")
        if id(strategy) == id(aimd):
            raise TypeError("strategy must be aimd(), with the parentheses, not aimd")
        checks.flag("evenly_spaced", evenly_spaced)
        checks.flag("back_off", back_off)
        checks.hook("strategy", strategy, optional=False)
        checks.hook("on_change", on_change)
        check_on(on)
        vars(self).update(
            min=min,
            max=max,
            per=checks.seconds("per", per),
            evenly_spaced=evenly_spaced,
            strategy=strategy,
            errors_per_interval=checks.count("errors_per_interval", errors_per_interval),
            back_off=back_off,
            on=on,
            on_change=on_change,
            timing=timing,
        )

    @property
    def largest_cost(self) -> float:
        return self.max

    @property
    def starts_per_second(self) -> float:
        return self.max / self.per

    def second_count(self) -> None:
        """Two would each move their own rate."""

    def limiters(self, owner: OwningGate, together: tuple[Limit, ...]) -> list[Limiter]:
        return [(_SettledPacer if self.timing == "settled" else _IntervalPacer)(self, owner)]


class _IntervalPacer(Pacer):
    """Intervals follow each other without a break while things happen. Only those get a decision."""

    hears_refusals = True

    def __init__(self, limit: AdaptiveRate, owner: OwningGate) -> None:
        super().__init__(limit.max, limit.per, 0, None)
        self.on = limit.on
        self._limit = limit
        self._owner = owner
        self._set_rate((limit.min + limit.max + 1) // 2)
        self.pause()

    def pause(self) -> None:
        """No interval is under way until the next start."""
        self._errors = 0
        self._next_decision = NEVER
        self._ends_at = -NEVER  # Of the current interval.
        self._skip_until = -NEVER
        self._wary_until = -NEVER  # An interval that begins before this is a skipped one, or the next.

    def ready_at(self, demand: Demand, now: float) -> float:
        return self._skip_until if self._skip_until > now else super().ready_at(demand, now)

    def take(self, demand: Demand, now: float) -> Permit:
        self._plan_decision(now)
        return super().take(demand, now)

    def finish(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        if outcome is not None:
            self._errors += self in outcome.refused_by
            self._plan_decision(now)

    def cool(self, until: float, now: float) -> None:
        if self._skip_until > now:
            self._skip_until = self._ends_at = -NEVER
            self._wary_until = until + self.per / 2

    def review(self, now: float, cooldown_until: float, has_work: bool) -> float:
        due = max(self._next_decision, cooldown_until)
        if due > now:
            return due
        self._end_interval(due, now, has_work)
        return NEVER

    def status(self) -> Status:
        status = super().status()
        return status._replace(quiet_at=max(status.quiet_at, self._ends_at, self._skip_until) + REMEMBER_FOR)

    def _plan_decision(self, now: float) -> None:
        if self._next_decision == NEVER:
            if self._ends_at <= now:
                self._ends_at = now + self.per
            self._next_decision = self._ends_at
            self._owner.look_again()

    def _end_interval(self, due: float, now: float, has_work: bool) -> None:
        # A timer that is a little late must not shift the intervals.
        at = due if now - due < self.per else now
        self._decide(at, has_work)
        self._ends_at = at + self.per

    def _decide(self, at: float, has_work: bool) -> None:
        limit = self._limit
        old = int(self.rate)
        wary = self._ends_at - self.per < self._wary_until
        seen = Observation(old, limit.min, limit.max, self._errors, limit.errors_per_interval, has_work, wary)
        self._errors = 0
        self._next_decision = NEVER
        try:
            decision = _checked(limit.strategy(seen))
        except BaseException as error:
            return self._owner.limiter_failed(error)
        self._set_rate(max(limit.min, min(limit.max, decision.next_rate)))
        if decision.back_off and limit.back_off:
            self._skip_until = at + self.per
            self._wary_until = at + 1.5 * self.per
        if self.rate != old:
            self._owner.rate_changed(old, self.rate, self.per, limit.on_change)

    def _set_rate(self, rate: int) -> None:
        self.rate = self.count = rate
        self.gap = self.per / rate if self._limit.evenly_spaced else 0


class _SettledPacer(_IntervalPacer):
    """Puts each decision off until the attempts that began in its interval have ended."""

    def pause(self) -> None:
        super().pause()
        self._unsettled: set[Permit] = set()

    def ready_at(self, demand: Demand, now: float) -> float:
        # A nested call is let in, as the attempt that it is nested in cannot end without it.
        if self._next_decision <= now and demand.parent is None:
            return NEVER
        return super().ready_at(demand, now)

    def take(self, demand: Demand, now: float) -> Permit:
        permit = super().take(demand, now)
        self._unsettled.add(permit)
        return permit

    def finish(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        if permit in self._unsettled:
            super().finish(permit, outcome, now)
            self._unsettled.remove(permit)
            if not self._unsettled:
                self._owner.look_again()

    def review(self, now: float, cooldown_until: float, has_work: bool) -> float:
        return NEVER if self._unsettled else super().review(now, cooldown_until, has_work)

    def recount(self, held: list[Permit]) -> None:
        super().recount(held)
        self.pause()

    def _end_interval(self, due: float, now: float, has_work: bool) -> None:
        """The next interval does not follow at once, but begins with the next start."""
        self._decide(now, has_work)


def _checked(decision: object) -> Decision:
    if isinstance(decision, Decision) and type(decision.next_rate) is int and type(decision.back_off) is bool:
        return decision
    raise TypeError(f"strategy must return a Decision(next_rate: int, back_off: bool), not {decision!r}")
