"""The queue's side of its shared rates. It runs under the lock, so only its hub talks to the store."""

import json
import math
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._limits.automatic import AutoRate
from .._limits.fixed import Rate
from .._limits.interface import CATCH_UP, STARTS, Cost, Demand, OwningGate, Permit, Status
from .._limits.rate_estimator import FIRST_RATE, HIGHEST_RATE
from .._time.clock import NEVER
from .._values.outcome import Outcome
from .fleet_finder import REFUNDED, FleetFinder, Pace, report_of
from .link import NO_PRIORITY, Hub, Link
from .store import SharedRateError, text

# A start is reserved at most this far ahead, plus a few round trips. More would keep an urgent job waiting,
# and less would lose starts to a late thread.
_LEAD = 0.02
_SHORT_LEAD = 0.003  # While a higher priority is about.
# A reservation must be used within its grace. The fleet's window is longer by as much, so less is faster.
_LEAST_GRACE = 0.01
_MOST_GRACE = 1.0
_MOST_UNENTERED = 8
_MOST_AT_ONCE = 500  # Starts to ask for, as the store does nothing else meanwhile.
_REPORT_WITHIN = 0.25  # A success can wait this long for a call that is made anyway.
_LONGEST_KEY_WAIT = 60.0  # Beyond it, each process hears the wait for itself, and can give up.
_HEAR_REPORTS_EVERY = 0.05
# A finder with no work of its own stays while others report, as a new one would not know of their refusals.
_STAY_FINDER_FOR = 3.0
_UNLIMITED = 2**53


@dataclass
class _Reservation:
    """One start that the store has set aside for us."""

    start: str  # The store's time for it, by which an automatic rate's reports know it.
    opens: float  # It may be used from this time until `expires`, by the queue's clock.
    expires: float
    ends: float  # The store's time for `expires`, from which it counts the window.
    is_call: bool
    cost: Cost  # What it is charged.
    entries: list[int]  # Where that stands in each limit's log.


class _Need(NamedTuple):
    priority: float
    is_call: bool
    cost: Cost

    def is_met_by(self, reservation: _Reservation) -> bool:
        is_enough = all(reservation.cost[unit] >= amount for unit, amount in self.cost.items())
        return is_enough and reservation.is_call >= self.is_call


_NO_NEED = _Need(NO_PRIORITY, False, {})


class SharedRateLimiter(Link):
    """Answers "later" and asks the store, which reserves a start or says when to ask again."""

    def __init__(
        self, rates: dict[str, Rate | AutoRate], hub: Hub, keys: list[str], owner: OwningGate
    ) -> None:
        super().__init__(hub, keys, owner)
        self._names = list(rates)
        self._limits = list(map(_describe, rates.values()))
        self._units = [limit["unit"] for limit in self._limits]
        self._auto = next((rate for rate in rates.values() if isinstance(rate, AutoRate)), None)
        self._rate: float = self._limits[0]["count"]  # For the stats.
        self._period: float = self._limits[0]["per"]
        if self._auto:
            self._most_rate = self._auto.max or HIGHEST_RATE
            self._rate = min(FIRST_RATE, self._most_rate)
            self._period = 1.0
            self.on = self._auto.on
            self.hears_refusals = True
        self._pace = Pace(self._rate, 1 / self._rate, 0.0)
        self._finder: FleetFinder | None = None  # While it is this process that finds an automatic rate.
        self._last_report_at = -NEVER
        self._reserved: deque[_Reservation] = deque()
        self._grace = _LEAST_GRACE
        self._fleet_cooldown = -NEVER  # When it ends, by the queue's clock.
        # Of the most urgent job to ask since the last answer or start. One that still waits asks again.
        self._need = _NO_NEED
        # What the store has yet to hear of.
        self._corrections: list[dict[str, float]] = []
        self._reports: list[list[Any]] = []
        self._refunds = 0  # Starts that were given up for a nested call, which need not line up again.
        self._own_cooldown = -NEVER
        # What we last saw, by which the script can tell that a server has lost its data.
        self._known = {"known_at": 0.0, "known_start": 0.0, "known_cooldown": 0.0}

    def status(self) -> Status:
        status = super().status()
        return status._replace(rate=self._rate, period=self._period, cooldown_until=self._fleet_cooldown)

    def ready_at(self, demand: Demand, now: float) -> float:
        need = _Need(demand.priority, demand.is_block, self._cost_of(demand))
        if need[:2] >= self._need[:2]:  # Among equals, work that has begun goes first.
            self._need = need
        if self._drop_expired(now):
            self._grace = min(1.5 * self._grace, _MOST_GRACE)
        if need.priority > self._priority_sent and self._shortfall(need):
            self.call_in(0)
        if self._reserved and need.is_met_by(self._reserved[0]):
            return self._reserved[0].opens
        return NEVER  # A reservation that does not suit it is soon used by another job, or expires.

    def take(self, demand: Demand, now: float) -> Permit:
        permit = Permit(self, 1, now)
        permit.mark = reservation = self._reserved.popleft()
        self._amend(reservation, self._cost_of(demand))
        permit.spacing = max(self._span(reservation.cost), CATCH_UP / _MOST_UNENTERED)
        self._need = _NO_NEED
        self._used_at = now
        if self._is_in_line() and not self._reserved:
            self.call_in(_LEAD / 2)  # To leave the line, unless another job asks before then.
        return permit

    def enter(self, permit: Permit, now: float) -> None:
        permit.is_entered = True
        permit.at = now
        if now > permit.mark.expires + CATCH_UP:  # Its loop or process stood still, so it counts again.
            self._charge_from_now(permit.mark.cost)

    def release(self, permit: Permit, now: float) -> None:
        if not permit.is_entered:
            self._amend(permit.mark, dict.fromkeys(self._units, 0))

    def adjust(self, permit: Permit, cost: Cost, now: float) -> None:
        self._amend(permit.mark, cost)

    def refund(self, permit: Permit, now: float) -> None:
        self._amend(permit.mark, {None: 0, STARTS: 0})
        self._refunds += 1
        self._report([permit.mark.start, REFUNDED])

    def charge(self, now: float) -> None:
        self._charge_from_now({None: 1, STARTS: 1})
        self._used_at = now

    def finish(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        self._report(report_of(permit.mark.start, outcome, now - permit.at, self))
        if outcome is not None and self in outcome.refused_by:
            self.call_in(0)
            if outcome.wait:  # The queue cools only the key or host, but this rate is for them all.
                self.cool(now + min(outcome.wait, _LONGEST_KEY_WAIT), now)

    def cool(self, until: float, now: float) -> None:
        self._own_cooldown = max(self._own_cooldown, until)
        self.pause()
        self.call_in(0)

    def pause(self) -> None:
        self._need = _NO_NEED
        while self._reserved:
            self._give_back()
        if self._is_in_line() or self._reports:
            self.call_in(0)

    # For the hub

    def request(self, now: float) -> dict[str, Any]:
        self._drop_expired(now)
        need = self._need
        waiting = 0 if need is _NO_NEED else self.owner.startable()
        starts = max(self._shortfall(need), min(self._refunds, waiting, _MOST_AT_ONCE)) if waiting else 0
        self._priority_sent = need.priority if starts else NO_PRIORITY
        margin = 2 * self.hub.round_trip
        return {
            "limits": self._limits,
            "amounts": [need.cost.get(unit, 0) for unit in self._units],
            "priority": repr(float(need.priority)),
            "is_call": need.is_call,
            "starts": starts,
            "refunds": self._refunds,
            "has_more": waiting > starts + len(self._reserved),
            "lead": _LEAD + 2 * margin,
            "short_lead": _SHORT_LEAD + margin,
            "grace": self._grace + margin,
            "cooldown": max(0, self._own_cooldown - now),
            "corrections": list(self._corrections),
            "reports": list(self._reports),
            "pace": self._pace,
            "is_finder": self._finder is not None,
            "is_closed": self.is_closed,
            **self._known,
        }

    def receive(self, answer: Any, now: float) -> None:
        """An answer has three of the store's times, the news of an automatic rate, and the reservations."""
        if text(answer[0]) == "conflict":
            return self.owner.limiter_failed(self._conflict(answer[1] - 1, text(answer[2])))
        answered_at, cooldown_ends, ask_again_at = map(float, answer[:3])
        news, *reservations = answer[3:]
        asked = self.asked
        del self._corrections[: len(asked["corrections"])]
        del self._reports[: len(asked["reports"])]
        self._refunds -= asked["refunds"]
        self._known.update(known_at=answered_at, known_cooldown=cooldown_ends)
        self._grace = max(0.97 * self._grace, _LEAST_GRACE)
        self._need = _NO_NEED
        if self._auto:
            self._follow(self._auto, news, now)

        for start, *entries in reservations:
            self._keep(text(start), entries, answered_at, now)
        self._fleet_cooldown = now + (cooldown_ends - answered_at)
        while self._reserved and (self.is_closed or self._reserved[0].ends < cooldown_ends + asked["grace"]):
            self._give_back()

        if reservations:
            self._priority_sent = NO_PRIORITY
        elif asked["starts"]:
            self.call_in(ask_again_at - answered_at - self.hub.round_trip)
        if self._reserved:
            self.call_in(self._reserved[0].expires + _LEAD - now)  # To give it back, if it is still unused.

    def _conflict(self, index: int, stored_rate: str) -> SharedRateError:
        return SharedRateError(
            f"the shared limit {self._names[index]!r} is in use at {stored_rate!r}, but this queue gives it "
            f"{self._limits[index]['rate']!r}: use one rate everywhere, or another name"
        )

    # Reservations

    def _is_in_line(self) -> bool:
        return self._priority_sent > NO_PRIORITY or self.asked.get("has_more", False)

    def _cost_of(self, demand: Demand) -> Cost:
        """In the units of these limits, and no others."""
        cost = {**demand.cost, STARTS: 1}
        return {unit: cost.get(unit, 0) for unit in self._units}

    def _span(self, cost: Cost) -> float:
        """The seconds of the tightest limit that such a start takes."""
        spans = [cost[limit["unit"]] * limit["per"] / limit["count"] for limit in self._limits]
        return float(max(*spans, cost.get(STARTS, 0) / self._pace.rate))

    def _shortfall(self, need: _Need) -> int:
        """How many starts to ask for. One in hand is enough, unless starts come faster than answers."""
        stock = 1
        if set(need.cost.values()) == {1}:  # Or the next job's cost is anybody's guess.
            useful = math.floor(4 * self.hub.round_trip / self._span(need.cost))
            stock = max(1, min(self.owner.startable(), useful, _MOST_AT_ONCE))
        return stock - len(self._reserved) if len(self._reserved) <= stock // 2 else 0

    def _keep(self, start: str, entries: list[int], answered_at: float, now: float) -> None:
        """The store read its clock between `asked_at` and `now`, so each time is taken at its safer end."""
        ends = float(start) + self.asked["grace"]
        reservation = _Reservation(
            start,
            opens=now + float(start) - answered_at,
            expires=self.asked_at + ends - answered_at,
            ends=ends,
            is_call=self.asked["is_call"],
            cost=dict(zip(self._units, self.asked["amounts"], strict=True)),
            entries=entries,
        )
        self._reserved.append(reservation)
        self._known["known_start"] = float(start)

    def _drop_expired(self, now: float) -> bool:
        count = len(self._reserved)
        while self._reserved and self._reserved[0].expires < now:
            self._give_back()
        return len(self._reserved) < count

    def _give_back(self) -> None:
        """Or a start that was never used would count against the fleet for a whole window."""
        reservation = self._reserved.popleft()
        self._report([reservation.start, REFUNDED])
        self._amend(reservation, dict.fromkeys(self._units, 0), was_used=False)

    # Corrections. The store charges a `debt` above 0 from now, and otherwise lowers the entry in its log.

    def _amend(self, reservation: _Reservation, changes: Cost, *, was_used: bool = True) -> None:
        """The start costs this much after all, in the units that are named."""
        cost = {**reservation.cost, **changes}
        for index, unit in enumerate(self._units):
            if debt := cost[unit] - reservation.cost[unit]:
                correction = {
                    "limit": index + 1,
                    "debt": debt,
                    "index": reservation.entries[index],
                    "expiry": reservation.ends + self._limits[index]["per"],
                    "amount": cost[unit],
                    "was_used": was_used,
                    "is_call": reservation.is_call,
                }
                self._corrections.append(correction)
                self.call_in(0)
        reservation.cost = cost

    def _charge_from_now(self, cost: Cost) -> None:
        for index, unit in enumerate(self._units):
            if debt := cost.get(unit):
                self._corrections.append({"limit": index + 1, "debt": debt})
        self.call_in(0)

    # An automatic rate

    def _report(self, report: list[Any]) -> None:
        if self._auto:
            self._reports.append(report)
            self.call_in(_REPORT_WITHIN)

    def _follow(self, auto: AutoRate, news: str, now: float) -> None:
        """The news is the stored pace, and everyone's reports if it is for this process to hear them."""
        pace, reports = json.loads(news)
        if reports is False:
            self._finder = None
            self._pace = Pace(*pace)
        else:
            self._find_pace(Pace(*pace), reports, now)
        old = self._rate
        self._rate = min(self._pace.rate, self._most_rate)
        if not math.isclose(self._rate, old):
            self.owner.rate_changed(old, self._rate, 1.0, auto.on_change)

    def _find_pace(self, stored: Pace, reports: list[list[Any]], now: float) -> None:
        is_outdated = not math.isclose(stored.rate, self._pace.rate)  # Another has been finding it.
        if self._finder is None or is_outdated:
            self._finder = FleetFinder(self._most_rate, stored)
        for report in reports:
            self._finder.hear(*report)
        self._pace = self._finder.pace()
        if reports:
            self._last_report_at = now
            is_urgent = self._pace.gap > stored.gap or self.is_closed
            self.call_in(0 if is_urgent else _HEAR_REPORTS_EVERY)
        elif now < self._last_report_at + _STAY_FINDER_FOR:
            self.call_in(_REPORT_WITHIN)


def _describe(rate: Rate | AutoRate) -> dict[str, Any]:
    """What the store is told about a limit."""
    if isinstance(rate, AutoRate):
        # The window only holds `max`. The script sets the gap.
        ceiling = rate.max or _UNLIMITED
        count = math.ceil(ceiling)
        per = count / ceiling if rate.max else 0
        return {"rate": "auto", "unit": STARTS, "count": count, "per": per, "ceiling": ceiling}
    spacing = "evenly spaced" if rate.evenly_spaced else "in bursts"
    return {
        # This text is stored and compared, so every release must write it alike.
        "rate": f"{rate.count} {rate.unit or 'starts'} per {rate.per!r} s, {spacing}",
        "unit": rate.unit,
        "count": rate.count,
        "per": rate.per,
        "gap": rate.per / rate.count if rate.evenly_spaced else 0,
    }
