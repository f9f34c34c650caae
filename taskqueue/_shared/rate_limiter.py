"""The queue's side of its shared rates. It runs under the lock, so only its link talks to the server."""

import math
from collections import deque
from collections.abc import Callable
from threading import Thread
from typing import Any, NamedTuple

from .._limits.automatic import AutoRate
from .._limits.fixed import Rate
from .._limits.interface import CATCH_UP, Cost, Demand, Limiter, OwningGate, Permit, Status
from .._limits.rate_estimator import FIRST_RATE, HIGHEST_RATE
from .._time.clock import NEVER
from .._values.outcome import Outcome
from .fleet_finder import REFUNDED, FleetFinder, Pace, report_of
from .link import QUIET_AFTER, Link, LinkedLimiter
from .rate_format import Answer, Reservation, describe, parse_answer
from .store import SharedRateError

# A start is reserved at most this far ahead, plus a few round trips. More would keep an urgent job waiting,
# and less would lose starts to a late thread.
_LEAD = 0.02
_SHORT_LEAD = 0.003  # While a higher priority is about.
# A reservation must be used within its grace. The fleet's window is longer by as much, so less is faster.
_LEAST_GRACE = 0.01
_MOST_GRACE = 1.0
_MOST_UNENTERED = 8
_MOST_AT_ONCE = 500  # Starts to ask for, as the server does nothing else meanwhile.
_REPORT_WITHIN = 0.25  # A success can wait this long for a call that is made anyway.
_LONGEST_KEY_WAIT = 60.0  # Beyond it, each process hears the wait for itself, and can give up.
_HEAR_REPORTS_EVERY = 0.05
# A finder with no work of its own stays while others report, as a new one would not know of their refusals.
_STAY_FINDER_FOR = 3.0


class _Need(NamedTuple):
    priority: float
    is_call: bool
    amounts: tuple[float, ...]

    def is_met_by(self, reservation: Reservation) -> bool:
        amounts = zip(reservation.amounts, self.amounts, strict=True)
        return reservation.is_call >= self.is_call and all(held >= needed for held, needed in amounts)


class SharedRateLimiter(Limiter):
    """Answers "later" and asks the server, which reserves a start or says when to ask again."""

    is_remote = True

    def __init__(
        self, rates: dict[str, Rate | AutoRate], owner: OwningGate, link: Callable[[LinkedLimiter], Link]
    ) -> None:
        self._rates = rates
        self._limits = [describe(rate) for rate in rates.values()]
        self._auto = next((rate for rate in rates.values() if isinstance(rate, AutoRate)), None)
        self.rate: float
        self.period = 1.0
        self.remote_cooldown = -NEVER
        if self._auto:
            self.rate = min(FIRST_RATE, self._auto.max or NEVER)
            self.on = self._auto.on
            self.hears_refusals = True
        else:
            self.rate = self._limits[0]["count"]
            self.period = self._limits[0]["per"]
        self._owner = owner
        self._link = link(self)
        self._pace = Pace(self.rate, 1 / self.rate, 0.0)
        self._finder: FleetFinder | None = None  # While it is this process that finds an automatic rate.
        self._last_report_at = -NEVER
        self._used_at = -NEVER
        self._reserved: deque[Reservation] = deque()
        self._grace = _LEAST_GRACE
        # Of the most urgent job to ask since the last answer or start. One that still waits asks again.
        self._need: _Need | None = None
        self._priority_sent: float | None = None  # `None` unless the server has our request for a start.
        self._is_in_line = False
        # What the server has yet to hear of.
        self._corrections: list[dict[str, float]] = []
        self._reports: list[list[Any]] = []
        self._refunds = 0  # Starts that were given up for a nested call, which need not line up again.
        self._cooldown_ends = -NEVER
        self._last_request: dict[str, Any] = {}
        # What we last saw, by which the script can tell that the server has lost its data.
        self._known = {"known_at": 0.0, "known_start": 0.0, "known_cooldown": 0.0}
        self.is_finished = False

    def status(self) -> Status:
        is_unreachable = self._link.hub.is_unreachable
        return Status(
            self.rate,
            self.period,
            quiet_at=self._used_at + QUIET_AFTER,
            cooldown_until=self.remote_cooldown,
            is_unreachable=is_unreachable,
        )

    def ready_at(self, demand: Demand, now: float) -> float:
        need = _Need(demand.priority, demand.is_block, self._amounts(demand.cost))
        if self._need is None or need[:2] >= self._need[:2]:  # Among equals, work that has begun goes first.
            self._need = need
        if self._drop_expired(now):
            self._grace = min(1.5 * self._grace, _MOST_GRACE)
        is_news = self._priority_sent is None or need.priority > self._priority_sent
        if is_news and self._shortfall(need):
            self._link.call_in(0)
        if self._reserved and need.is_met_by(self._reserved[0]):
            return self._reserved[0].opens
        return NEVER  # A reservation that does not suit it is soon used by another job, or expires.

    def take(self, demand: Demand, now: float) -> Permit:
        reservation = self._reserved.popleft()
        amounts = self._amounts(demand.cost)
        permit = Permit(self, 1, reservation.expires)
        permit.spacing = max(self._span(amounts), CATCH_UP / _MOST_UNENTERED)
        permit.mark = reservation
        self._charge(permit, amounts)
        self._need = None
        self._used_at = now
        if self._is_in_line and not self._reserved:
            self._link.call_in(_LEAD / 2)  # To leave the line, unless another job asks before then.
        return permit

    def enter(self, permit: Permit, now: float) -> None:
        expires = permit.at
        permit.is_entered = True
        permit.at = now
        if now > expires + CATCH_UP:  # Its loop or process stood still, so it counts again from now.
            for limit, amount in enumerate(permit.mark.amounts):
                self._post_correction(permit.mark, limit, amount, debt=amount)

    def release(self, permit: Permit, now: float) -> None:
        if not permit.is_entered:
            self._charge(permit, (0,) * len(self._limits))

    def adjust(self, permit: Permit, cost: Cost, now: float) -> None:
        charged = zip(self._rates.values(), permit.mark.amounts, strict=True)
        self._charge(
            permit, tuple(old if rate is self._auto else cost.get(rate.unit, old) for rate, old in charged)
        )

    def refund(self, permit: Permit, now: float) -> None:
        charged = zip(self._rates.values(), permit.mark.amounts, strict=True)
        self._charge(permit, tuple(old if rate.unit else 0 for rate, old in charged))
        self._refunds += 1
        self._report([permit.mark.start, REFUNDED])

    def charge(self, now: float) -> None:
        for limit, rate in enumerate(self._rates.values()):
            if rate.unit is None:
                self._corrections.append({"limit": limit + 1, "debt": 1})
        self._used_at = now
        self._link.call_in(0)

    def finish(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        is_refused = outcome is not None and self in outcome.refused_by
        self._report(report_of(permit.mark.start, outcome, now - permit.at, is_refused), is_urgent=is_refused)
        # The queue cools only the key or host, but this rate is for them all.
        if is_refused and outcome is not None and outcome.wait:
            self.cool(now + min(outcome.wait, _LONGEST_KEY_WAIT), now)

    def _report(self, report: list[Any], *, is_urgent: bool = False) -> None:
        if self._auto:
            self._reports.append(report)
            self._link.call_in(0 if is_urgent else _REPORT_WITHIN)

    def cool(self, until: float, now: float) -> None:
        self._cooldown_ends = max(self._cooldown_ends, until)
        self.pause()
        self._link.call_in(0)

    def pause(self) -> None:
        self._need = None
        while self._reserved:
            self._give_back()
        if self._is_in_line or self._reports:
            self._link.call_in(0)

    def close(self) -> list[Thread]:
        self.pause()
        self.is_finished = True
        return self._link.close()

    # For the link

    def request(self, now: float) -> dict[str, Any]:
        self._drop_expired(now)
        waiting = self._owner.startable()
        need = self._need if waiting else None
        starts = max(self._shortfall(need), min(self._refunds, waiting, _MOST_AT_ONCE)) if need else 0
        self._priority_sent = need.priority if need and starts else None
        self._is_in_line = need is not None and (starts > 0 or waiting > len(self._reserved))
        margin = 2 * self._link.hub.round_trip
        self._last_request = {
            "limits": self._limits,
            "amounts": need.amounts if need else (0,) * len(self._limits),
            "priority": repr(float(need.priority if need else 0)),
            "is_call": need is not None and need.is_call,
            "starts": starts,
            "refunds": self._refunds,
            "has_more": need is not None and waiting > starts + len(self._reserved),
            "lead": _LEAD + 2 * margin,
            "short_lead": _SHORT_LEAD + margin,
            "grace": self._grace + margin,
            "cooldown": max(0, self._cooldown_ends - now),
            "corrections": list(self._corrections),
            "reports": list(self._reports),
            "pace": self._pace,
            "is_finder": self._finder is not None,
            "is_closed": self.is_finished,
            **self._known,
        }
        return self._last_request

    def receive(self, raw_answer: Any, sent: float, now: float) -> None:
        try:
            answer = parse_answer(raw_answer, self._rates)
        except SharedRateError as conflict:
            return self._owner.limiter_failed(conflict)
        asked = self._last_request
        del self._corrections[: len(asked["corrections"])]
        del self._reports[: len(asked["reports"])]
        self._refunds -= asked["refunds"]
        self._known.update(known_at=answer.now, known_cooldown=answer.cooldown_ends)
        self._grace = max(0.97 * self._grace, _LEAST_GRACE)
        self._need = None
        if answer.pace is not None:
            self._follow(answer, answer.pace, now)

        # The server read its clock between `sent` and `now`, so each time is taken at its safer end.
        for name, entries in answer.starts:
            start = float(name)
            ends = start + asked["grace"]
            opens = now + start - answer.now
            expires = sent + ends - answer.now
            self._reserved.append(
                Reservation(opens, expires, ends, asked["is_call"], asked["amounts"], entries, name)
            )
            self._known["known_start"] = start
        if answer.cooldown_ends > answer.now:
            self.remote_cooldown = now + answer.cooldown_ends - answer.now
        while self._reserved and (
            self.is_finished or self._reserved[0].ends < answer.cooldown_ends + asked["grace"]
        ):
            self._give_back()

        if answer.starts:
            self._priority_sent = None
            self._is_in_line = asked["has_more"]
        elif asked["starts"]:
            self._link.call_in(answer.ask_again_at - answer.now - self._link.hub.round_trip)
        if self._reserved:
            # One that is far off is checked for a cooldown when it comes near. Any goes back if it expires.
            first = self._reserved[0]
            is_far = first.opens - now > 4 * asked["lead"]
            self._link.call_in((first.opens - 2 * asked["lead"] if is_far else first.expires + _LEAD) - now)

    def _follow(self, answer: Answer, stored: Pace, now: float) -> None:
        assert self._auto is not None
        most = self._auto.max or HIGHEST_RATE
        if answer.reports is None:
            self._finder = None
            self._pace = stored
        else:
            is_outdated = not math.isclose(stored.rate, self._pace.rate)  # Another has been finding it.
            if self._finder is None or is_outdated:
                self._finder = FleetFinder(most, stored)
            for report in answer.reports:
                self._finder.hear(*report)
            self._pace = self._finder.pace()
            if answer.reports:
                self._last_report_at = now
                is_urgent = self._pace.gap > stored.gap or self.is_finished
                self._link.call_in(0 if is_urgent else _HEAR_REPORTS_EVERY)
            elif now < self._last_report_at + _STAY_FINDER_FOR:
                self._link.call_in(_REPORT_WITHIN)
        old = self.rate
        self.rate = min(self._pace.rate, most)
        if not math.isclose(self.rate, old):
            self._owner.rate_changed(old, self.rate, 1.0, self._auto.on_change)

    def _amounts(self, cost: Cost) -> tuple[float, ...]:
        return tuple(1 if rate is self._auto else cost.get(rate.unit, 0) for rate in self._rates.values())

    def _span(self, amounts: tuple[float, ...]) -> float:
        """The seconds of the tightest limit that such a start takes."""
        return max(
            amount / self._pace.rate if isinstance(rate, AutoRate) else amount * rate.per / rate.count
            for rate, amount in zip(self._rates.values(), amounts, strict=True)
        )

    def _shortfall(self, need: _Need) -> int:
        """How many starts to ask for. One in hand is enough, unless starts come faster than answers."""
        stock = 1
        if all(amount == 1 for amount in need.amounts):  # Or the next job's cost is anybody's guess.
            useful = math.floor(4 * self._link.hub.round_trip / self._span(need.amounts))
            stock = max(1, min(self._owner.startable(), useful, _MOST_AT_ONCE))
        return stock - len(self._reserved) if len(self._reserved) <= stock // 2 else 0

    def _drop_expired(self, now: float) -> bool:
        count = len(self._reserved)
        while self._reserved and self._reserved[0].expires < now:
            self._give_back()
        return len(self._reserved) < count

    def _give_back(self) -> None:
        """Or a start that was never used would count against the fleet for a whole window."""
        reservation = self._reserved.popleft()
        self._report([reservation.start, REFUNDED])
        for limit in range(len(self._limits)):
            self._post_correction(reservation, limit, 0, debt=0)

    def _charge(self, permit: Permit, amounts: tuple[float, ...]) -> None:
        reservation: Reservation = permit.mark
        if amounts == reservation.amounts:
            return
        for limit, (old, new) in enumerate(zip(reservation.amounts, amounts, strict=True)):
            if new != old:
                self._post_correction(reservation, limit, new, debt=new - old, was_used=True)
        permit.mark = reservation._replace(amounts=amounts)

    def _post_correction(
        self, reservation: Reservation, limit: int, amount: float, *, debt: float, was_used: bool = False
    ) -> None:
        """A `debt` above 0 is charged from now. Otherwise the log's entry is lowered to `amount`."""
        entry = {"index": reservation.entries[limit], "expiry": reservation.ends + self._limits[limit]["per"]}
        change = {"amount": amount, "debt": debt, "was_used": was_used, "is_call": reservation.is_call}
        self._corrections.append({"limit": limit + 1, **entry, **change})
        self._link.call_in(0)
