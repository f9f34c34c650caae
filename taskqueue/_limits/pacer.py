"""The limiter that keeps to a rate within one process."""

from threading import Thread

from .._time.clock import NEVER
from .interface import CATCH_UP, STARTS, Cost, Demand, Limiter, Permit, Status
from .window import Window


class Pacer(Limiter):
    """A start must pass two tests. Subclasses may move the rate.

    The window holds the hard rule: at most `count` in any `per` seconds.
    The schedule spreads starts out: each unit of cost puts the next start `gap` later.
    """

    rate: float
    _is_inherited = False  # Another pacer has taken its window over.

    def __init__(self, count: float, per: float, gap: float, unit: str | None) -> None:
        self.rate = self.count = count
        self.per = per
        self.gap = gap
        self.unit = unit
        self._unnamed_cost = int(unit == STARTS)  # What a start is charged if its cost leaves out the unit.
        self.window = Window()
        self._anchor = -NEVER  # Where the latest start stood in the schedule.
        self._owed: float = 0  # What it cost. The gap is applied late, as the rate may change.
        self._credit: float = 0  # Refunds that the schedule has yet to make use of. Idle time forfeits them.
        # Nested jobs keep their own distance, or those whose parents are refunded together would go together.
        # That is not done for tokens and the like, where a distance would go by estimates.
        self._next_nested_at = -NEVER
        self._latest_nested: Permit | None = None

    def ready_at(self, demand: Demand, now: float) -> float:
        if not (amount := demand.cost.get(self.unit, self._unnamed_cost)):
            return now
        due = self._anchor + self._owed * self.gap
        if self._next_nested_at > due and demand.parent is not None:
            due = self._next_nested_at
        return due if due > now else self.window.fits_at(amount, self.count, self.per, now)

    def take(self, demand: Demand, now: float) -> Permit:
        amount = demand.cost.get(self.unit, self._unnamed_cost)
        permit = Permit(self, amount, now)
        if not amount:
            return permit  # It takes no turn, but `set_cost` may yet charge it.
        due = self._anchor + self._owed * self.gap
        if now - due > CATCH_UP:
            due = now
            self._credit = 0
        self._anchor = due
        self._owed = amount
        if self._credit:
            covered = min(self._credit, amount)
            self._credit -= covered
            self._owed = amount - covered
        permit.spacing = self._owed * self.gap
        if demand.parent is not None and self.unit is None:
            is_on_time = now - self._next_nested_at <= CATCH_UP
            self._next_nested_at = (self._next_nested_at if is_on_time else now) + amount * self.gap
            self._latest_nested = permit
        self.window.reserved += amount
        return permit

    def enter(self, permit: Permit, now: float) -> None:
        permit.is_entered = True
        window = self.window
        window.reserved = window.reserved - permit.amount if window.reserved > permit.amount else 0
        if now - permit.at > CATCH_UP and permit.amount:
            self._anchor = now
        permit.at = now
        window.record(permit)

    def adjust(self, permit: Permit, cost: Cost, now: float) -> None:
        if self.unit not in cost:
            return
        if not permit.is_entered:
            self.window.reserved += cost[self.unit] - permit.amount
            permit.amount = cost[self.unit]
            return
        parts = permit, *permit.debts
        extra = cost[self.unit] - sum(part.amount for part in parts)
        if permit is self._latest_nested:
            self._next_nested_at += extra * self.gap
        if extra > 0:
            # A debt counts from now: the start itself may be about to leave the window.
            permit.debts += (self._owe(extra, now),)
            return
        left = cost[self.unit]
        for part in parts:
            self.window.refund(part, max(0, part.amount - left))
            left -= part.amount
        due = self._anchor + self._owed * self.gap
        if due > now and self.gap:
            moved = max(extra * self.gap, now - due)
            self._anchor += moved
            self._credit += moved / self.gap - extra

    def charge(self, now: float) -> None:
        if self.unit in (None, STARTS):
            self.window.fits_at(0, NEVER, self.per, now)  # That drops what has expired.
            self._owe(1, now)

    def _owe(self, amount: float, now: float) -> Permit:
        self._anchor = max(self._anchor + self._owed * self.gap, now)
        self._owed = amount
        debt = Permit(self, amount, now)
        self.window.record(debt)
        return debt

    def refund(self, permit: Permit, now: float) -> None:
        if self.unit in (None, STARTS):
            self.adjust(permit, {self.unit: 0}, now)

    def release(self, permit: Permit, now: float) -> None:
        if not permit.is_entered:
            self.window.reserved = max(0, self.window.reserved - permit.amount)

    def recount(self, held: list[Permit]) -> None:
        self.window.reserved = sum(permit.amount for permit in held if not permit.is_entered)

    def status(self) -> Status:
        log = self.window.log
        quiet_at = max(self._anchor + self._owed * self.gap, log[-1].at + self.per if log else -NEVER)
        return Status(self.rate, self.per, quiet_at)

    def inherit(self, replaced: list[Limiter]) -> None:
        kin = [old for old in replaced if isinstance(old, Pacer) and old.unit == self.unit]
        if kin:
            # The one that stays busy longest is the one that remembers most.
            old = max(kin, key=lambda pacer: pacer.status().quiet_at)
            self.window = old.window.copy() if old._is_inherited else old.window
            self._anchor = old._anchor
            self._owed = old._owed
            old._is_inherited = True

    def close(self) -> list[Thread]:
        self.window.log.clear()  # Its permits point back here, and a cycle would outlive the key.
        self._latest_nested = None
        return []
