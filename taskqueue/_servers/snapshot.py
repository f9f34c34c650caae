"""The `Stats` of a queue that has requests as well as tasks."""

from collections.abc import Hashable
from dataclasses import fields, replace
from itertools import islice
from typing import Any

from .._scheduling.admission import Admission
from .._scheduling.gates import LimitedGate
from .._scheduling.keys import Keys
from .._scheduling.lifecycle import FINAL, Lifecycle
from .._scheduling.line import Waitlist
from .._scheduling.snapshot import Snapshots, first_in_use, rate_of, whole_or_none
from .._time.clock import NEVER
from .._values.stats import Counters, Reason, RequestStats, Stats
from .gates import ServerGate, finders_of

_MOST_HOSTS_SUMMED = 100


class ServerSnapshots(Snapshots):
    def __init__(
        self, admission: Admission, keys: Keys, lifecycle: Lifecycle, hosts: Keys, requests: LimitedGate
    ) -> None:
        super().__init__(admission, keys, lifecycle)
        self._hosts = hosts
        self._requests = requests

    def slots_in_use(self) -> int:
        return self._gate.running + self._requests.running

    def of_queue(self, now: float) -> Stats:
        stats = super().of_queue(now)
        counters = self._requests.counters
        hosts = list(islice(self._hosts.gates.values(), 2))
        # A wait for the only host holds the whole queue.
        wait = _wait_left(hosts[0], now) if len(hosts) == 1 and stats.state not in FINAL else 0.0
        return replace(
            stats,
            throttled=stats.throttled + counters.throttled,
            cooldown_remaining=max(stats.cooldown_remaining, wait),
            requests=_request_stats(vars(counters)),
        )

    def of_key(self, now: float, key: Hashable) -> Stats:
        """If tasks and requests both use the key, it shows the requests, which meet the server.

        A host's figures include those of its models, which the requests of an SDK have in their keys.
        """
        hosts = self._hosts
        keys = [
            it for it in (*hosts.gates, *hosts.idle) if it == key or (type(it) is tuple and it[:1] == (key,))
        ]
        parts = [self._of_host(now, it) for it in keys if hosts.counters_of(it).started or it in hosts.gates]
        if not any(part.started or part.waiting for part in parts) and (not parts or key in self._keys.gates):
            stats = super().of_key(now, key)
            gate = self._keys.gates.get(key)
            return replace(stats, rate=_rate_of_server(gate)[0]) if gate else stats
        names = ("waiting", "running", *vars(Counters()))
        sums: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in names}
        return replace(max(parts, key=lambda part: part.waiting), requests=_request_stats(sums), **sums)

    def _of_host(self, now: float, key: Hashable) -> Stats:
        gate = self._hosts.gates.get(key)
        stats = self._of_gate(now, gate, self._hosts.counters_of(key))
        if not isinstance(gate, ServerGate):
            return stats
        in_the_way = first_in_use([*gate.waitlists(), *self._requests.waitlists()])
        return replace(
            stats,
            rate=_rate_of_server(gate)[0],
            concurrency=whole_or_none(_slots_of_server(gate)),
            limited_by=self._unless_paused(gate.waiting, in_the_way.reason if in_the_way else "backoff"),
            cooldown_remaining=max(stats.cooldown_remaining, _wait_left(gate, now)),
        )

    def rate(self) -> tuple[float | None, float]:
        gate = self._gate
        if _has_given_rate(gate):
            return rate_of(gate)
        hosts = [_rate_of_server(host) for host in islice(self._hosts.gates.values(), _MOST_HOSTS_SUMMED)]
        if total := sum(rate / period for rate, period in hosts if rate):
            return total, 1.0
        # An automatic rate that is never refused goes on rising, while a stated quota sets the real pace.
        rate, period = rate_of(gate)
        keyless = self._keys.gates.get(None)
        return rate and min(rate, _stated_ceiling(keyless) if keyless else NEVER), period

    def _limited_by(self) -> Reason:
        waitlist = self._in_the_way()
        if waitlist is None:
            return "cooldown" if self._is_all_told_to_wait() else "backoff"
        line = waitlist.first()
        gate = line and line.head.gates[0]
        is_one_of_many = gate and gate.holds_back and gate.key is not None and waitlist.is_for_key
        is_only_key = gate and gate.waiting >= self._gate.waiting
        return (
            "key" if is_one_of_many and not (is_only_key and waitlist.reason == "outage") else waitlist.reason
        )

    def _is_all_told_to_wait(self) -> bool:
        job: Any = next(iter(self._admission.backoffs), None)
        return job is not None and job.record.account.stop_for(job.record).until > job.attempt.entered_at

    def _in_the_way(self) -> Waitlist | None:
        """Tasks whose requests wait are only a symptom, so the requests explain more."""
        lines = self._admission.lines.values()
        of_requests = (line for line in lines if line.head.gates[-1] is self._requests)
        line = next(of_requests, None) if self._requests.waiting else None
        return line.parked_on if line else super()._in_the_way()

    def _details(self, stats: Stats) -> object:
        waitlist = self._in_the_way()
        line = waitlist and waitlist.first()
        if stats.limited_by == "concurrency" and line and waitlist and waitlist.is_for_key:
            return whole_or_none(_slots_of_server(line.head.gates[0]))
        return "(server down)" if stats.limited_by == "outage" else super()._details(stats)


def _request_stats(counts: dict[str, Any]) -> RequestStats:
    return RequestStats(**{field.name: counts[field.name] for field in fields(RequestStats)})


def _rate_of_server(gate: Any) -> tuple[float | None, float]:
    """That which was given for it, or else what has been found."""
    found = sum(finder.rate or 0 for finder in finders_of(gate))
    return rate_of(gate) if _has_given_rate(gate) or not found else (min(found, _stated_ceiling(gate)), 1.0)


def _has_given_rate(gate: LimitedGate) -> bool:
    return any(not limit.is_automatic and not limit.is_cap for limit in gate.limiters.values())


def _stated_ceiling(gate: Any) -> float:
    accounts = gate.server.accounts.values()
    return sum(account.quotas.ceiling() if account.quotas else NEVER for account in accounts) or NEVER


def _slots_of_server(gate: Any) -> float:
    by_durations = (slots.slots for it in gate.server.all_backends() for slots in it.slots.values() if slots)
    by_refusals = sum(finder.slots for finder in finders_of(gate)) or NEVER
    slots: float = min(gate.cap, by_refusals, max(by_durations, default=NEVER))
    return slots


def _wait_left(gate: Any, now: float) -> float:
    stops = (stop for it in gate.server.accounts.values() for stop in (it.stop, *it.endpoint_stops.values()))
    return float(max([now, *(stop.until for stop in stops if not stop.too_long)]) - now)
