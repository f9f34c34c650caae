"""Keeps to the limits that a server states in its replies."""

from dataclasses import dataclass

from .._clock import NEVER
from .._outcome import Outcome
from .interface import Demand, Limit, Limiter, Owner, Permit


@dataclass(frozen=True)
class StatedQuotas(Limit):
    longest_wait: float

    def limiter(self, owner: Owner, together: tuple[Limit, ...]) -> Limiter:
        return StatedLimiter(owner, self.longest_wait)


class StatedLimiter(Limiter):
    """Once a reply says that nothing remains of a window, nothing starts until its reset."""

    def __init__(self, owner: Owner, longest_wait: float) -> None:
        self._longest_wait = longest_wait
        self._spent_until = -NEVER

    def ready_at(self, demand: Demand, now: float) -> float:
        return self._spent_until

    def acquire(self, demand: Demand, now: float) -> Permit:
        return Permit(self, 1, now)

    def record(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        for quota in outcome.quotas if outcome else ():
            if quota.remaining < 1 and not quota.is_bucket and 0 < (quota.reset or 0) <= self._longest_wait:
                self._spent_until = max(self._spent_until, now + (quota.reset or 0))

    def quiet_at(self) -> float:
        return self._spent_until
