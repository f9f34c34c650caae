"""What a queue looks like from outside: its `Stats`, and what holds its work back."""

from collections.abc import Hashable, Iterable

from .._time.clock import NEVER
from .._values.stats import Counters, Reason, Stats
from .admission import Admission
from .gates import LimitedGate
from .keys import Keys
from .lifecycle import FINAL, HALTED, Lifecycle
from .line import Waitlist
from .reporter import describe_rate


class Snapshots:
    def __init__(self, admission: Admission, keys: Keys, lifecycle: Lifecycle) -> None:
        self._admission = admission
        self._gate = admission.gate
        self._keys = keys
        self._lifecycle = lifecycle

    def of_queue(self, now: float) -> Stats:
        gate = self._gate
        state = self._lifecycle.state
        elsewhere = [limiter.status().cooldown_until for limiter in gate.limiters]
        return Stats(
            state=state,
            rate=self.rate()[0],
            concurrency=whole_or_none(gate.cap),
            limited_by=self._unless_paused(self._admission.waiting, self._limited_by()),
            waiting=self._admission.waiting,
            running=self.slots_in_use(),
            cooldown_remaining=0.0 if state in FINAL else max(now, gate.cooldown_until, *elsewhere) - now,
            spent=self._admission.around.ledger.spent(),
            **vars(gate.counters) | self._admission.around.totals.of_limits(),
        )

    def of_key(self, now: float, key: Hashable) -> Stats:
        return self._of_gate(now, self._keys.gates.get(key), self._keys.counters_of(key))

    def _of_gate(self, now: float, gate: LimitedGate | None, counters: Counters) -> Stats:
        state = self._lifecycle.state
        if gate is None:
            return Stats(state, None, None, None, 0, 0, 0.0, **vars(counters))
        in_the_way = first_in_use([*gate.waitlists(), *self._gate.waitlists()])
        return Stats(
            state=state,
            rate=rate_of(gate)[0],
            concurrency=whole_or_none(gate.cap),
            limited_by=self._unless_paused(gate.waiting, in_the_way.reason if in_the_way else "backoff"),
            waiting=gate.waiting,
            running=gate.running,
            cooldown_remaining=max(now, gate.cooldown_until, self._gate.cooldown_until) - now,
            **vars(counters),
        )

    def slots_in_use(self) -> int:
        return self._gate.running

    def rate(self) -> tuple[float | None, float]:
        """The starts that are allowed now, and in how many seconds."""
        return rate_of(self._gate)

    def describe_limit(self, stats: Stats) -> str:
        """What holds the work back, for the log and the progress bar. Such as "limited by rate 600/min"."""
        if stats.limited_by == "paused":
            return "paused"
        return f"limited by {stats.limited_by} {self._details(stats) or ''}".strip()

    def _details(self, stats: Stats) -> object:
        rate, period = self.rate()
        waitlist = self._in_the_way()
        details: dict[Reason | None, object] = {
            "rate": rate and describe_rate(rate, period),
            "concurrency": stats.concurrency,
            "cooldown": stats.cooldown_remaining and f"{stats.cooldown_remaining:.0f}s",
            "key": waitlist and f"({waitlist.reason})",
            "backoff": f"({self._admission.around.reporter.last_retry_cause})",
        }
        return details.get(stats.limited_by)

    def _unless_paused(self, waiting: int, reason: Reason) -> Reason | None:
        if not waiting:
            return None
        return "paused" if self._lifecycle.state in HALTED else reason

    def _limited_by(self) -> Reason:
        waitlist = self._in_the_way()
        if waitlist is None:
            return "backoff"
        return "key" if waitlist.is_for_key else waitlist.reason

    def _in_the_way(self) -> Waitlist | None:
        """The queue's own limits explain most, and otherwise what the oldest line waits for."""
        oldest = next(iter(self._admission.lines.values()), None)
        return first_in_use(self._gate.waitlists()) or (oldest.parked_on if oldest else None)


def first_in_use(waitlists: Iterable[Waitlist]) -> Waitlist | None:
    return next((waitlist for waitlist in waitlists if waitlist.first() is not None), None)


def rate_of(gate: LimitedGate) -> tuple[float | None, float]:
    """That of the gate's first rate, with its period."""
    statuses = (limiter.status() for limiter in gate.limiters)
    return next(((it.rate, it.period) for it in statuses if it.rate is not None), (None, 1.0))


def whole_or_none(slots: float) -> int | None:
    return None if slots == NEVER else int(slots)
