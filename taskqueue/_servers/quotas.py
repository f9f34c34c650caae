"""Keeps to the limits that a server states in its replies.

A reply says what remained when the server counted that call. So what is left now is that, less the calls
that have started since, plus whatever has been refilled. The reply to the latest start is the one to go by.
"""

import math
from dataclasses import dataclass

from .._limits.interface import Demand
from .._time.clock import NEVER
from .._values.errors import GaveUp
from .._values.outcome import Kind
from .outcome import CallOutcome, Quota

OVERTAKING = 0.05  # Seconds within which calls may swap places on their way to the server.
ROUNDING = 1.0  # Most servers give a reset in whole seconds.
# Seconds. A window of one second can look that long: its end is rounded up, and is compared with a `Date`
# that is rounded down and may have been cached for a second.
SHORTEST_WINDOW = 4.1
UNSTATED_RESET = 1.0  # Seconds between tries when nothing remains, and the server does not say for how long.
RECENT_REPLIES = 8  # A quota applies while most of about this many replies state it.
MOST_QUOTAS = 32
REFILL_MEMORY = 0.98  # For each reply. The best bound on a bucket's refill fades, in case the limit falls.

COST_MEMORY = 0.98  # For each call, so a learnt cost is the mean of about the last 50.
# Until then, a call is taken to cost at most this share of the limit.
CALLS_TO_LEARN = 4
MOST_AT_FIRST = 1 / 8
MOST_FOR_A_REQUEST = 0.02  # Of a quota of requests. If more is gone for each call, others are using it.
# Calls differ in cost, so room is kept for one large call, and for chance among those under way.
LARGE_CALL = 4  # Times the mean.
SPREAD = 1.5  # Times the mean and the root of their number, which is two or three standard deviations.


@dataclass(slots=True)
class Position:
    """Where a start stands among all starts."""

    number: int
    at: float
    just_before: int  # How many started so shortly before it that it may have overtaken them.
    costs: dict[str | None, tuple[int, float]]  # By unit: how many so far gave a cost, and the sum of those.


class Allowance:
    """What is left of one quota."""

    def __init__(self, quota: Quota, read_at: Position) -> None:
        self.share = 0.0  # Of recent replies, that stated it.
        self.quota = quota
        self._read_at = read_at
        self._left = quota.remaining
        self._left_at = read_at.at
        self._refill = 0.0  # A second. 0 unless it is a bucket.
        self.resets_at = self._renewed_at = -NEVER
        self._window = self._since_renewal = 0.0
        self._renews_whole = False  # A sliding window gives back only a little at its reset.
        self._cost = 1.0  # Of a call that gives none.
        self._used = self._calls = 0.0

    def is_stale(self, seconds: float) -> bool:
        """Whether its window is too short to go by, so that only refusals can teach.

        It is if it ends before a reply of so many `seconds` comes back, or if rounding makes up much of it.
        """
        is_window = not self.quota.is_bucket and self.quota.reset is not None
        return is_window and self._window <= max(seconds, SHORTEST_WINDOW)

    def ready_at(self, demand: Demand, now: float) -> float:
        missing = min(self._cost_of(demand), self.quota.limit or NEVER) - self._left
        if self._refill:
            return self._left_at + missing / self._refill
        return now if missing < 0.5 else self.resets_at

    def ceiling(self) -> float:
        """The calls a second that it allows in the long run, once it has run low enough to set the pace."""
        limit = self.quota.limit or 0
        if self._refill and self._left < limit / 2:
            return self._refill / self._cost
        return (
            limit / self._window / self._cost if limit and self._window and self._left < self._cost else NEVER
        )

    def spend(self, demand: Demand, now: float) -> None:
        cost = self._cost_of(demand)
        limit = self.quota.limit
        if self._refill and limit:
            self._left = min(limit, self._left + self._refill * (now - self._left_at))
            self._left_at = now
        elif now >= self.resets_at and cost - self._left >= 0.5:
            # If it is not known how much comes back, this call goes alone and finds out.
            self._left = limit if limit and self._renews_whole else cost
            if self._read_at.at >= self._renewed_at:  # Or else the awaited reply would count as out of date.
                self._renewed_at = now
                self._since_renewal = 0
            self.resets_at = now + (self._window if self._renews_whole else UNSTATED_RESET)
        self._left -= cost
        self._since_renewal += cost

    def read(self, quota: Quota, start: Position, now: float) -> None:
        """Take in what the reply to `start` stated, unless something newer is known."""
        if not self._is_news(quota, start):
            return
        is_renewed = self._read_at.at < self._renewed_at
        is_same_window = not is_renewed and now < self.resets_at and quota.remaining <= self.quota.remaining
        if quota.is_bucket and quota.limit and quota.reset:
            # The reset may count from the call or from the reply. This is the least that the refill can be.
            at_least = (quota.limit - quota.remaining) / (quota.reset + (now - start.at))
            self._refill = max(at_least, REFILL_MEMORY * self._refill)
        if is_renewed:
            was_full = quota.remaining + self._since_renewal >= (quota.limit or NEVER)
            self._renews_whole = was_full and quota.reset is not None
        elif self._refill or (is_same_window and now < self.resets_at - ROUNDING):
            self._learn_cost(quota, start)
        if self._calls < CALLS_TO_LEARN and quota.unit and quota.limit:
            # At first, take all that is gone for ours. Others may have used it, so there is a bound.
            gone = quota.limit - quota.remaining
            self._cost = max(1.0, min(gone / start.number, quota.limit * MOST_AT_FIRST))
        self._read_reset(quota, now, now - start.at, is_same_window)
        self.quota = quota
        self._read_at = start

    def update(self, latest: Position, in_flight: int) -> None:
        """Work out what is left afresh."""
        read_at = self._read_at
        if read_at.at < self._renewed_at:
            return
        given, cost = self._given_between(read_at, latest)
        since = latest.number - read_at.number - given
        # A call that has ended with no word of this quota did not use it, or the next reply will tell.
        unknown = min(since + read_at.just_before, in_flight)
        if self._refill:
            unknown = max(unknown, since)
        spare = 0.0
        if since or self.quota.unit not in latest.costs:
            spare = (self._cost - 1) * (LARGE_CALL + SPREAD * math.sqrt(unknown))
            spare = min(spare, (self.quota.limit or NEVER) / 2)
        self._left = self.quota.remaining - cost - unknown * self._cost - spare
        self._left_at = read_at.at

    def _is_news(self, quota: Quota, start: Position) -> bool:
        last = self._read_at
        if min(start.at, last.at) < self._renewed_at:
            return start.at >= self._renewed_at
        if abs(start.at - last.at) < OVERTAKING:
            return quota.remaining <= self.quota.remaining
        return start.number > last.number

    def _read_reset(self, quota: Quota, now: float, took: float, is_same_window: bool) -> None:
        reset = quota.reset
        if reset is None:
            reset = quota.window / quota.limit if quota.window and quota.limit else UNSTATED_RESET
        # Each reply overstates the wait, by rounding and by its own delay, so the earliest is the best.
        if not (is_same_window and 0 < now + reset - self.resets_at < ROUNDING + took):
            self.resets_at = now + reset
        self._window = quota.window or max(self._window, reset)

    def _learn_cost(self, quota: Quota, start: Position) -> None:
        last = self._read_at
        had = min(quota.limit or NEVER, self.quota.remaining + self._refill * (start.at - last.at))
        given, cost = self._given_between(last, start)
        calls = start.number - last.number - given
        if calls:
            kept = COST_MEMORY ** max(0, calls)
            self._used = kept * self._used + had - quota.remaining - cost
            self._calls = kept * self._calls + calls
        if calls and self._calls >= 1:
            most = NEVER if quota.unit else (quota.limit or NEVER) * MOST_FOR_A_REQUEST
            self._cost = max(1.0, min(self._used / self._calls, most))

    def _given_between(self, first: Position, second: Position) -> tuple[int, float]:
        """How many of the calls after the first gave a cost, and their sum."""
        before, after = (each.costs.get(self.quota.unit, (0, 0.0)) for each in (first, second))
        return after[0] - before[0], after[1] - before[1]

    def _cost_of(self, demand: Demand) -> float:
        unit = self.quota.unit
        return demand.cost.get(unit, self._cost) if unit else self._cost


class StatedQuotas:
    """Keeps one credential to all the quotas that its replies state."""

    def __init__(self, longest_wait: float) -> None:
        self._longest_wait = longest_wait
        self._allowances: dict[tuple[str | None, str], Allowance] = {}  # By host and name.
        self._in_force: list[Allowance] = []
        self._latest = Position(0, -NEVER, 0, {})
        self._just_before = 0.0
        self._in_flight = self._replies = 0

    def allows_at(self, demand: Demand, now: float) -> float:
        return max(it.ready_at(demand, now) for it in self._in_force) if self._in_force else now

    def ready_at(self, demand: Demand, now: float) -> float:
        """The same, but it raises `GaveUp` if that is too far off."""
        ready_at = self.allows_at(demand, now)
        if ready_at - now > self._longest_wait and not self._in_flight:
            raise GaveUp(
                f"gave up, as the server's quota is used up for the next {ready_at - now:.0f} s; "
                "to wait that long, raise max_cooldown="
            )
        return ready_at

    def take(self, demand: Demand, now: float) -> Position:
        last = self._latest
        costs = self._latest.costs
        if len(demand.cost) > 1:
            costs = dict(costs)
            for unit, amount in demand.cost.items():
                if unit is not None:
                    calls, total = costs.get(unit, (0, 0.0))
                    costs[unit] = calls + 1, total + amount
        self._just_before = (self._just_before + 1) * math.exp((last.at - now) / OVERTAKING)
        self._latest = Position(last.number + 1, now, round(self._just_before), costs)
        self._in_flight += 1
        for allowance in self._in_force:
            allowance.spend(demand, now)
        return self._latest

    def finish(self, start: Position, outcome: CallOutcome | None, now: float) -> None:
        self._in_flight -= 1
        if outcome is not None and (outcome.quotas or outcome.kind is Kind.SUCCEEDED):
            self._replies += 1
            if outcome.quotas or self._allowances:
                self._read(outcome, start, now)
        for allowance in self._in_force:
            allowance.update(self._latest, self._in_flight)

    def explains(self, outcome: CallOutcome) -> bool:
        """Whether a refusal's quota is used up, or too low for a large call, and says when there is more."""
        for quota in outcome.quotas:
            is_kept = self._allowances.get((outcome.host, quota.name)) in self._in_force
            is_spent = quota.remaining < max(1, (quota.limit or 0) / 10 if quota.unit else 0)
            if is_kept and is_spent and (quota.is_bucket or quota.reset is not None):
                return True
        return False

    def forget_spent(self) -> None:
        """What is used up has turned out to be the quota of one endpoint only."""
        self._allowances = {name: it for name, it in self._allowances.items() if it.quota.remaining >= 1}
        self._in_force = [it for it in self._in_force if it.quota.remaining >= 1]

    def ceiling(self) -> float:
        """The calls a second to which it holds the work now."""
        return min((allowance.ceiling() for allowance in self._in_force), default=NEVER)

    def quiet_at(self) -> float:
        return max((allowance.resets_at for allowance in self._in_force), default=-NEVER)

    def _read(self, outcome: CallOutcome, start: Position, now: float) -> None:
        """Tasks may call several hosts or endpoints, and one that few of them call must not hold them all."""
        weight = 1 / min(self._replies, RECENT_REPLIES)
        allowances = self._allowances
        for allowance in allowances.values():
            allowance.share *= 1 - weight
        for quota in outcome.quotas:
            name = outcome.host, quota.name
            if name not in allowances:
                allowances[name] = Allowance(quota, start)
            allowance = allowances[name]
            allowance.read(quota, start, now)
            if not allowance.is_stale(now - start.at):
                allowance.share += weight
        while len(allowances) > MOST_QUOTAS:
            del allowances[min(allowances, key=lambda name: allowances[name].share)]
        self._in_force = [allowance for allowance in allowances.values() if allowance.share > 0.5]
