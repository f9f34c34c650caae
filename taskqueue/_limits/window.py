from collections import deque

from .._time.clock import NEVER
from .interface import Permit

_ROUNDING = 1 + 1e-12  # Sums of fractional costs are not exact.
# Even an empty deque takes 700 bytes, and each of a million keys may have a window that it has yet to use.
_NO_STARTS: deque[Permit] = deque(maxlen=0)


class Window:
    """The starts of the last `per` seconds. A log is exact where buckets allow up to twice the rate.

    A start counts from when its callable is entered. Until then it is `reserved`, and cannot expire.
    """

    __slots__ = ("log", "reserved", "used")

    def __init__(self) -> None:
        self.log = _NO_STARTS
        self.used: float = 0
        self.reserved: float = 0

    def fits_at(self, amount: float, count: float, per: float, now: float) -> float:
        log = self.log
        while log and log[0].at + per <= now:
            self.used -= log.popleft().amount
        if not log:
            self.used = 0
        # A cost above an adaptive rate that has sunk waits for an empty window, not for ever.
        excess = self.used + self.reserved + (amount if amount < count else count) - count * _ROUNDING
        if excess <= 0:
            return now
        for permit in log:
            excess -= permit.amount
            if excess <= 0:
                return permit.at + per
        return NEVER

    def record(self, permit: Permit) -> None:
        if self.log is _NO_STARTS:
            self.log = deque()
        self.log.append(permit)
        self.used += permit.amount

    def refund(self, permit: Permit, amount: float) -> None:
        if self.log and permit.at >= self.log[0].at:
            self.used -= amount
        permit.amount -= amount

    def copy(self) -> "Window":
        twin = Window()
        for permit in self.log:
            twin.record(Permit(permit.limiter, permit.amount, permit.at))
        return twin
