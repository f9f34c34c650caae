from dataclasses import dataclass

from .._support import checks
from .._support.checks import Duration
from .._time.clock import NEVER
from .interface import Limit, Limiter, OwningGate
from .pacer import Pacer


@dataclass(frozen=True, init=False)
class Rate(Limit):
    """At most `count` starts in any `per` seconds, wherever that window lies.

    Args:
        count: Starts per window; or, with costs, the total that they may cost.
        per: The window's length.
        evenly_spaced: Keep starts `per / count` apart. Otherwise up to `count` go at once.
        unit: Charge this limit by that entry of a task's `cost`, as in `cost={"tokens": 1200}`.
    """

    count: int
    per: float
    evenly_spaced: bool
    unit: str | None

    def __init__(
        self, count: int, per: Duration, *, evenly_spaced: bool = True, unit: str | None = None
    ) -> None:
        checks.flag("evenly_spaced", evenly_spaced)
        vars(self).update(
            count=checks.count("count", count),
            per=checks.seconds("per", per),
            evenly_spaced=evenly_spaced,
            unit=None if unit is None else checks.text("unit", unit),
        )

    @property
    def largest_cost(self) -> float:
        return self.count

    @property
    def starts_per_second(self) -> float:
        return self.count / self.per if self.unit is None else NEVER

    def limiters(self, owner: OwningGate, together: tuple[Limit, ...]) -> list[Limiter]:
        gap = self.per / self.count if self.evenly_spaced else 0
        return [Pacer(self.count, self.per, gap, self.unit)]
