from threading import Thread

from .._clock import NEVER
from .interface import CATCH_UP, Cost, Demand, Limiter, Permit
from .window import Window


class Pacer(Limiter):
    """Enforces a rate in this process. Subclasses choose the rate.

    A start must pass two tests. The window holds the hard rule: at most `count` in any `per` seconds.
    The schedule spreads starts out: each unit of cost puts the next start `gap` later.
    """

    rate: float

    def __init__(self, count: float, per: float, gap: float, unit: str | None) -> None:
        self.rate = self.count = count
        self.period = self.per = per
        self.gap = gap
        self.unit = unit
        self.window = Window()
        self._anchor = -NEVER  # Where the latest start stood in the schedule.
        self._owed: float = 0  # What it cost. The gap is applied late, as the rate may change.
        self._credit: float = 0  # Refunds that the schedule has yet to make use of. Idle time forfeits them.
        # Nested calls keep their own distance, or tasks that refund together would send together.
        self._next_call_at = -NEVER
        self._latest_call: Permit | None = None
        self._unspent: _UnspentStarts | None = None

    def ready_at(self, demand: Demand, now: float) -> float:
        if demand.expects_refund and self.unit is None:
            return self._unspent_starts().ready_at(demand, now)
        due = self._anchor + self._owed * self.gap
        if self._next_call_at > due and demand.parent is not None:
            due = self._next_call_at
        if due > now:
            return due
        return self.window.fits_at(demand.cost.get(self.unit, 0), self.count, self.per, now)

    def is_on_schedule(self, now: float) -> bool:
        return now - (self._anchor + self._owed * self.gap) <= CATCH_UP

    def acquire(self, demand: Demand, now: float) -> Permit:
        if demand.expects_refund and self.unit is None:
            return self._unspent_starts().acquire(demand, now)
        amount, due = demand.cost.get(self.unit, 0), self._anchor + self._owed * self.gap
        if now - due > CATCH_UP:
            due, self._credit = now, 0
        self._anchor, self._owed = due, amount
        if self._credit:
            covered = min(self._credit, amount)
            self._credit, self._owed = self._credit - covered, amount - covered
        permit = Permit(self, amount, now, self._owed * self.gap)
        if demand.parent is not None:
            place = self._next_call_at if now - self._next_call_at <= CATCH_UP else now
            self._next_call_at, self._latest_call = place + amount * self.gap, permit
        self.window.reserved += amount
        return permit

    def _unspent_starts(self) -> "_UnspentStarts":
        unspent = self._unspent = self._unspent or _UnspentStarts(self)
        unspent.count, unspent.gap = self.count, self.gap
        return unspent

    def enter(self, permit: Permit, now: float) -> None:
        window = self.window
        window.reserved = window.reserved - permit.amount if window.reserved > permit.amount else 0
        if now - permit.at > CATCH_UP:
            self._anchor = now
        permit.at = now
        window.record(permit)

    def forgo(self, permit: Permit, now: float) -> None:
        self.window.reserved = max(0, self.window.reserved - permit.amount)

    def correct(self, permit: Permit, cost: Cost, now: float) -> None:
        if self.unit not in cost:
            return
        extra = cost[self.unit] - permit.amount
        if permit is self._latest_call:
            self._next_call_at += extra * self.gap
        if extra <= 0:
            self.window.refund(permit, -extra)
        else:
            # A debt counts from now: the start itself may be about to leave the window.
            self.window.record(Permit(self, extra, now))
        due = self._anchor + self._owed * self.gap
        if due > now:
            moved = max(extra * self.gap, now - due)
            self._anchor += moved
            self._credit += max(0, moved / self.gap - extra) if self.gap else 0
        elif extra > 0:
            self._anchor, self._owed = now, extra

    def refund(self, permit: Permit, now: float) -> None:
        """Only the start is given back. Tokens and the like stay charged, as nested calls name none."""
        if self.unit is None:
            self.correct(permit, {None: 0}, now)

    def recount(self, held: list[Permit], unentered: list[Permit]) -> None:
        self.window.reserved = sum(permit.amount for permit in unentered)

    def quiet_at(self) -> float:
        log = self.window.log
        return max(self._anchor + self._owed * self.gap, log[-1].at + self.per if log else -NEVER)

    def inherit(self, old: Limiter, *, sole_heir: bool) -> None:
        if isinstance(old, Pacer):
            self.window = old.window if sole_heir else old.window.copy()
            self._anchor, self._owed = old._anchor, old._owed

    def close(self) -> list[Thread]:
        self.window.log.clear()  # Its permits point back here, and a cycle would outlive the key.
        self._latest_call = self._unspent = None
        return []


class _UnspentStarts(Limiter):
    """Paces the starts that are expected to be refunded, apart from the calls that they will make.

    In the same window as those calls, each would keep one out for as long as its task works before it calls.
    """

    def __init__(self, pacer: Pacer) -> None:
        self.count, self.gap = pacer.count, pacer.gap
        self._pacer = pacer
        self._window = Window()
        self._due = -NEVER

    def ready_at(self, demand: Demand, now: float) -> float:
        if self._due > now:
            return self._due
        return self._window.fits_at(demand.cost[None], self.count, self._pacer.per, now)

    def acquire(self, demand: Demand, now: float) -> Permit:
        permit = Permit(self, demand.cost[None], now)
        self._due = (self._due if now - self._due <= CATCH_UP else now) + permit.amount * self.gap
        self._window.record(permit)
        return permit

    def refund(self, permit: Permit, now: float) -> None:
        permit.mark = "refunded"

    def release(self, permit: Permit, now: float) -> None:
        if permit.mark is None:  # It made no nested call after all, so it may have called the server itself.
            self._pacer.window.record(Permit(self._pacer, permit.amount, now))
