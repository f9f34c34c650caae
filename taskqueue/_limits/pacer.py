from collections.abc import Hashable
from threading import Thread

from .._clock import NEVER
from .interface import CATCH_UP, Cost, Meter, Permit
from .window import Window


class Pacer(Meter):
    """Enforces a rate in this process. Subclasses choose the rate.

    A start must pass two tests. The window holds the hard rule: at most `count` in any `per` seconds.
    The schedule spreads starts out: each unit of cost puts the next start `gap` later.
    """

    def __init__(self, count: float, per: float, gap: float, unit: str | None) -> None:
        super().__init__()
        self.rate = self.count = count
        self.period = self.per = per
        self.gap = gap
        self.unit = unit
        self.window = Window()
        self._anchor = -NEVER  # Where the latest start stood in the schedule.
        self._owed: float = 0  # What it cost. The gap is applied late, as the rate may change.
        self._credit: float = 0  # Refunds that the schedule has yet to make use of. Idle time forfeits them.

    @property
    def gap_after_last(self) -> float:
        return self._owed * self.gap

    def ready_at(self, cost: Cost, now: float) -> float:
        due = self._anchor + self._owed * self.gap
        return due if due > now else self.window.fits_at(cost.get(self.unit, 0), self.count, self.per, now)

    def is_on_schedule(self, now: float) -> bool:
        return now - (self._anchor + self._owed * self.gap) <= CATCH_UP

    def grant(self, cost: Cost, runner: Hashable, now: float) -> Permit:
        permit = Permit(self, cost.get(self.unit, 0), now, runner)
        due = self._anchor + self._owed * self.gap
        if now - due > CATCH_UP:
            due, self._credit = now, 0
        self._anchor, self._owed = due, permit.amount
        if self._credit:
            covered = min(self._credit, self._owed)
            self._credit, self._owed = self._credit - covered, self._owed - covered
        self.window.reserved += permit.amount
        self._expect(permit)
        return permit

    def enter(self, permit: Permit, now: float, *, forgone: bool) -> None:
        super().enter(permit, now, forgone=forgone)
        self.window.reserved = max(0, self.window.reserved - permit.amount)
        if forgone:
            return
        if now - permit.at > CATCH_UP:
            self._anchor = now
        permit.at = now
        self.window.record(permit)

    def correct(self, permit: Permit, cost: Cost, now: float) -> None:
        if self.unit not in cost:
            return
        extra = cost[self.unit] - permit.amount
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

    def recount(self, unentered: list[Permit]) -> None:
        super().recount(unentered)
        self.window.reserved = sum(
            permit.amount
            for permit in unentered
            if isinstance(permit.meter, Pacer) and permit.meter.window is self.window
        )

    def quiet_at(self) -> float:
        log = self.window.log
        return max(self._anchor + self._owed * self.gap, log[-1].at + self.per if log else -NEVER)

    def inherit(self, old: Meter, *, sole_heir: bool) -> None:
        if isinstance(old, Pacer):
            self.window = old.window if sole_heir else old.window.copy()
            self._anchor, self._owed = old._anchor, old._owed

    def close(self) -> list[Thread]:
        self.window.log.clear()  # Its permits point back here, and a cycle would outlive the key.
        return []
