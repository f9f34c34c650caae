from threading import Thread

from .._time.clock import NEVER
from .interface import CATCH_UP, Cost, Demand, Limiter, Permit, Status
from .window import Window

# Marks of permits that are kept out of the main window.
_EXPECTS_REFUND = object()
_REFUNDED = object()


class Pacer(Limiter):
    """Enforces a rate in this process. Subclasses choose the rate.

    A start must pass two tests. The window holds the hard rule: at most `count` in any `per` seconds.
    The schedule spreads starts out: each unit of cost puts the next start `gap` later.

    Starts that are expected to be refunded pass the same two tests among themselves. Beside the calls that
    they will make, each would keep one call out for as long as its task works before it calls.
    """

    rate: float
    unnamed_cost = 0  # Of a start whose cost leaves out the unit, as a task's later calls do.

    def __init__(self, count: float, per: float, gap: float, unit: str | None) -> None:
        self.rate = self.count = count
        self.per = per
        self.gap = gap
        self.unit = unit
        self.window = Window()
        self._anchor = -NEVER  # Where the latest start stood in the schedule.
        self._owed: float = 0  # What it cost. The gap is applied late, as the rate may change.
        self._credit: float = 0  # Refunds that the schedule has yet to make use of. Idle time forfeits them.
        # Nested calls keep their own distance, or tasks that refund together would send together.
        # That is not done for tokens and the like, where a distance would go by estimates.
        self._next_nested_at = -NEVER
        self._latest_nested: Permit | None = None
        self._refundable: Window | None = None
        self._next_refundable_at = -NEVER

    def ready_at(self, demand: Demand, now: float) -> float:
        if not (amount := demand.cost.get(self.unit, self.unnamed_cost)):
            return now
        window = self.window
        due = self._anchor + self._owed * self.gap
        if demand.expects_refund and self.unit is None:
            window = self._refundable or self._begin_refundable(due, now)
            due = self._next_refundable_at
        elif self._next_nested_at > due and demand.parent is not None:
            due = self._next_nested_at
        return due if due > now else window.fits_at(amount, self.count, self.per, now)

    def _begin_refundable(self, due: float, now: float) -> Window:
        """They go on from the earlier starts, or they would stay ahead of their calls by a gap or a burst."""
        self._refundable = Window()
        self._next_refundable_at = due
        if not self.gap:
            self._refundable = self.window.copy()
            self._refundable.record(Permit(self, self.window.reserved, now))
        return self._refundable

    def take(self, demand: Demand, now: float) -> Permit:
        if not (amount := demand.cost.get(self.unit, self.unnamed_cost)):
            return Permit(self, 0, now)  # It takes no turn, but `set_cost` may yet charge it.
        if demand.expects_refund and self._refundable is not None:
            permit = Permit(self, amount, now)
            permit.mark = _EXPECTS_REFUND
            self._next_refundable_at = _place(self._next_refundable_at, now) + amount * self.gap
            self._refundable.record(Permit(self, amount, now))
            return permit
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
        permit = Permit(self, amount, now, self._owed * self.gap)
        if demand.parent is not None and self.unit is None:
            self._next_nested_at = _place(self._next_nested_at, now) + amount * self.gap
            self._latest_nested = permit
        self.window.reserved += amount
        return permit

    def enter(self, permit: Permit, now: float) -> None:
        permit.is_entered = True
        if permit.mark is not None:
            return
        window = self.window
        window.reserved = window.reserved - permit.amount if window.reserved > permit.amount else 0
        if now - permit.at > CATCH_UP and permit.amount:
            self._anchor = now
        permit.at = now
        window.record(permit)

    def adjust(self, permit: Permit, cost: Cost, now: float) -> None:
        if self.unit not in cost or permit.mark is _REFUNDED:
            return
        if permit.mark is _EXPECTS_REFUND:  # It has a cost of its own after all, which counts from now.
            permit.mark = None
            permit.amount = 0
            permit.is_entered = True
        if not permit.is_entered:
            self.window.reserved += cost[self.unit] - permit.amount
            permit.amount = cost[self.unit]
            return
        parts = permit, *getattr(permit, "debts", ())
        extra = cost[self.unit] - sum(part.amount for part in parts)
        if permit is self._latest_nested:
            self._next_nested_at += extra * self.gap
        if extra <= 0:
            left = cost[self.unit]
            for part in parts:
                self.window.refund(part, max(0, part.amount - left))
                left -= part.amount
        else:
            # A debt counts from now: the start itself may be about to leave the window.
            permit.debts = *parts[1:], Permit(self, extra, now)
            self.window.record(permit.debts[-1])
        due = self._anchor + self._owed * self.gap
        if due > now:
            moved = max(extra * self.gap, now - due)
            self._anchor += moved
            self._credit += max(0, moved / self.gap - extra) if self.gap else 0
        elif extra > 0:
            self._anchor = now
            self._owed = extra

    def refund(self, permit: Permit, now: float) -> None:
        if permit.mark is not None:
            permit.mark = _REFUNDED
        elif self.unit is None:
            self.adjust(permit, {None: 0}, now)

    def release(self, permit: Permit, now: float) -> None:
        if permit.is_entered:
            if permit.mark is _EXPECTS_REFUND:  # It made no call, so it may have called the server itself.
                self.window.record(Permit(self, permit.amount, now))
        elif permit.mark is None:
            self.window.reserved = max(0, self.window.reserved - permit.amount)

    def recount(self, held: list[Permit]) -> None:
        self.window.reserved = sum(it.amount for it in held if it.mark is None and not it.is_entered)

    def status(self) -> Status:
        logs = [window.log for window in (self.window, self._refundable) if window and window.log]
        ends = [log[-1].at + self.per for log in logs]
        return Status(self.rate, self.per, quiet_at=max([self._anchor + self._owed * self.gap, *ends]))

    def inherit(self, old: Limiter, *, sole_heir: bool) -> None:
        if isinstance(old, Pacer):
            self.window = old.window if sole_heir else old.window.copy()
            self._anchor = old._anchor
            self._owed = old._owed

    def close(self) -> list[Thread]:
        self.window.log.clear()  # Its permits point back here, and a cycle would outlive the key.
        self._latest_nested = self._refundable = None
        return []


def _place(due: float, now: float) -> float:
    """A start that is a little late keeps its place in the schedule."""
    return due if now - due <= CATCH_UP else now
