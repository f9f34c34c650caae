from collections.abc import Hashable
from threading import Thread

from .._clock import NEVER
from .._limits.interface import Cost, Limit, Meter, MeterOwner, Permit


class Throttle:
    """Everything that says *when* for one queue or one key: its meters and its cooldown."""

    __slots__ = ("cooldown_until", "decides", "first", "meters")

    def __init__(self, limits: tuple[Limit, ...], owner: MeterOwner) -> None:
        self.cooldown_until = -NEVER
        self.meters: list[Meter] = []
        self.decides = False
        self.first: Meter | None = None
        if limits:
            self.retune(limits, owner)

    def retune(self, limits: tuple[Limit, ...], owner: MeterOwner) -> None:
        meters = [meter for limit in limits if (meter := limit.meter(owner, limits))]
        if self.meters:
            self._hand_down(meters)
        self.decides = any(meter.decides for meter in meters)
        self.first = meters[0] if meters else None
        self.meters = sorted(meters, key=lambda meter: meter.remote) if len(meters) > 1 else meters

    def _hand_down(self, heirs: list[Meter]) -> None:
        inherited: list[Meter] = []
        for heir in heirs:
            # The meter that stays busy longest is the one that remembers most.
            kin = [old for old in self.meters if old.unit == heir.unit]
            if kin:
                old = max(kin, key=lambda meter: meter.quiet_at())
                heir.inherit(old, sole_heir=old not in inherited)
                inherited.append(old)
        for old in self.meters:
            if old.remote:
                old.close()

    def ready_at(self, cost: Cost, now: float) -> float:
        ready = self.cooldown_until
        for meter in self.meters:
            if meter.remote and ready > now:
                break  # Asking costs a round trip, and its permit would expire unused.
            fits = meter.ready_at(cost, now)
            if fits > ready:
                ready = fits
        return ready

    def is_stalled(self, runner: Hashable) -> bool:
        for meter in self.meters:  # noqa: SIM110 (a generator would double the cost, on every start)
            if meter.is_stalled(runner):
                return True
        return False

    def grant(self, cost: Cost, runner: Hashable, now: float, permits: list[Permit]) -> None:
        for meter in self.meters:
            permits.append(meter.grant(cost, runner, now))

    def cool(self, until: float, now: float) -> float:
        """Start nothing before `until`. Returns the seconds that this added."""
        added = until - max(self.cooldown_until, now)
        if added <= 0:
            return 0
        self.cooldown_until = until
        for meter in self.meters:
            meter.cool(until, now)
        return added

    def cooldown_remaining(self, now: float) -> float:
        return max([self.cooldown_until, now, *(meter.remote_cooldown for meter in self.meters)]) - now

    def next_decision(self) -> float:
        soonest = NEVER
        for meter in self.meters:
            if meter.next_decision < soonest:
                soonest = meter.next_decision
        return soonest if soonest > self.cooldown_until else self.cooldown_until

    def decide(self, now: float, has_work: bool) -> None:
        """Called once `next_decision()` has come."""
        for meter in self.meters:
            if meter.next_decision <= now:
                meter.next_decision = max(meter.next_decision, self.cooldown_until)
                meter.decide(now, has_work)

    def interrupt(self) -> None:
        for meter in self.meters:
            meter.interrupt()

    def quiet_at(self) -> float:
        quiet = self.cooldown_until
        for meter in self.meters:
            quiet = max(quiet, meter.quiet_at())
        return quiet

    def close(self) -> list[Thread]:
        return [thread for meter in self.meters for thread in meter.close()]
