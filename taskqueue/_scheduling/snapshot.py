"""What the scheduler's state looks like from outside. Nothing here changes it."""

from collections.abc import Hashable
from dataclasses import asdict, fields, replace
from itertools import islice
from typing import Any

from .._admission.gates import Counters, KeyGate, LimitedGate, ServerGate
from .._admission.health import GIVEN_UP
from .._admission.lane import Lane
from .._admission.parties import PartyGate
from .._admission.reporter import describe_rate
from .._admission.ticket import Group, Terms
from .._time.clock import NEVER
from .._values.errors import GaveUp
from .._values.stats import Reason, RequestStats, Stats
from .lifecycle import FINAL, HALTED
from .scheduler import Scheduler

_MOST_HOSTS_SUMMED = 100


def queue_stats(now: float, scheduler: Scheduler) -> Stats:
    tasks, requests = scheduler.admission.lanes
    state = scheduler.lifecycle.state
    remote_ends = [limiter.status().cooldown_until for limiter in tasks.limiters]
    cooldown_ends = max([tasks.cooldown_until, now, *remote_ends])
    counters = replace(
        scheduler.admission.board.totals,
        throttled=tasks.counters.throttled + requests.counters.throttled,
        **_counts_of_attempts(tasks.counters),
    )
    return Stats(
        state=state,
        rate=queue_rate(scheduler)[0],
        concurrency=_count(tasks.cap),
        limited_by=_limited_by(scheduler),
        waiting=scheduler.waiting,
        running=scheduler.running,
        cooldown_remaining=0.0 if state in FINAL else cooldown_ends - now,
        requests=RequestStats(**_counts_of_attempts(requests.counters)),
        **asdict(counters),
    )


def _counts_of_attempts(counters: Counters) -> dict[str, int]:
    return {field.name: getattr(counters, field.name) for field in fields(RequestStats)}


def queue_rate(scheduler: Scheduler) -> tuple[float | None, float]:
    """The starts that are allowed now, and in how many seconds."""
    tasks, requests = scheduler.admission.lanes
    has_given_rate = any(limiter.status().rate for limiter in tasks.given)
    if requests.keys.gates and not has_given_rate:  # It is the hosts' rates that pace the work.
        hosts = [_rate_of_key(gate) for gate in islice(requests.keys.gates.values(), _MOST_HOSTS_SUMMED)]
        if total := sum(rate / period for rate, period in hosts if rate):
            return total, 1.0
    return _rate_of(tasks, tasks.keys.gates.get(None))


def _rate_of_key(gate: KeyGate) -> tuple[float | None, float]:
    """That which was given for it, or else the sum of its parties' rates."""
    own = _rate_of(gate, gate)
    rates = [_rate_of(party, party)[0] for party in _parties_of(gate)]
    return own if own[0] is not None or not any(rates) else (sum(filter(None, rates)), 1.0)


def _parties_of(gate: KeyGate) -> list[KeyGate]:
    return [other for other in gate.related() if other is not gate]


def _rate_of(gate: LimitedGate, key_gate: LimitedGate | None) -> tuple[float | None, float]:
    """An automatic rate that is never refused goes on rising, while a stated quota sets the real pace."""
    for limiter in gate.limiters:
        status = limiter.status()
        if status.rate is not None:
            others = key_gate.limiters if key_gate and limiter not in gate.given else ()
            ceilings = [other.status().ceiling * status.period for other in others]
            return min([status.rate, *ceilings]), status.period
    return None, 1.0


def describe_limit(scheduler: Scheduler, stats: Stats) -> str:
    """What holds the work back, for the log and the progress bar. Such as "limited by rate 600/min"."""
    if stats.limited_by == "paused":
        return "paused"
    return f"limited by {stats.limited_by} {_details(scheduler, stats) or ''}".strip()


def _details(scheduler: Scheduler, stats: Stats) -> object:
    tasks, requests = scheduler.admission.lanes
    if stats.limited_by == "rate":
        rate, period = queue_rate(scheduler)
        return describe_rate(rate, period) if rate else None
    if stats.limited_by == "concurrency":
        host = requests.last_shut_key if requests.waiting else None
        return _count(host.cap) if host and host.parked else stats.concurrency
    if stats.limited_by == "cooldown" and stats.cooldown_remaining:
        return f"{stats.cooldown_remaining:.0f}s"
    if stats.limited_by == "key" and tasks.last_shut_key and tasks.last_shut_key.reason:
        return f"({tasks.last_shut_key.reason})"
    if stats.limited_by == "backoff":
        return f"({scheduler.reporter.last_retry_cause})"
    return "(server down)" if stats.limited_by == "outage" else None


def key_stats(now: float, scheduler: Scheduler, key: Hashable) -> Stats:
    """A host's include those of its models, which an SDK's requests have in their keys."""
    own = _stats_of_one_key(now, scheduler, key)
    keys = scheduler.admission.requests.keys
    pairs = (it for it in (*keys.gates, *keys.memories) if type(it) is tuple and len(it) == 2)
    models = [_stats_of_one_key(now, scheduler, pair) for pair in pairs if pair[0] == key]
    if not models:
        return own
    parts = [own, *models] if own.requests.started else models
    counts: dict[str, Any] = {
        name: sum(getattr(part, name) for part in parts)
        for name in ("waiting", "running", *asdict(Counters()))
    }
    requests = RequestStats(**{name: counts[name] for name in asdict(RequestStats())})
    return replace(max(parts, key=lambda part: part.waiting), requests=requests, **counts)


def _stats_of_one_key(now: float, scheduler: Scheduler, key: Hashable) -> Stats:
    """If tasks and attached requests both use the key, it shows the requests, which meet the server."""
    tasks, requests = scheduler.admission.lanes
    state = scheduler.lifecycle.state
    lane = requests if _counters_of(requests, key).started or key not in tasks.keys.gates else tasks
    if not _counters_of(lane, key).started and key not in lane.keys.gates:
        lane = tasks
    gate = lane.keys.gates.get(key)
    counters = _counters_of(lane, key)
    of_requests = RequestStats(**_counts_of_attempts(counters)) if lane is requests else RequestStats()
    if gate is None:
        return Stats(state, None, None, None, 0, 0, 0.0, **asdict(counters), requests=of_requests)
    waiting = max(0, gate.tickets - gate.running)
    reason: Reason | None = None
    if waiting and state in HALTED:
        reason = "paused"
    elif waiting:
        reason = next(filter(None, map(_key_reason, gate.related())), None) or _lane_reason(lane) or "backoff"
    return Stats(
        state=state,
        rate=_rate_of_key(gate)[0],
        concurrency=_count(min(gate.cap, sum(party.cap for party in _parties_of(gate)) or NEVER)),
        limited_by=reason,
        waiting=waiting,
        running=gate.running,
        cooldown_remaining=max(now, *(it.cooldown_until for it in (tasks, *gate.related()))) - now,
        requests=of_requests,
        **asdict(counters),
    )


def _counters_of(lane: Lane, key: Hashable) -> Counters:
    known = lane.keys.gates.get(key) or lane.keys.memories.get(key)
    return known.counters if known else Counters()


def given_up(now: float, group: Group, has_untried: bool) -> GaveUp | None:
    """The error, if every gate that a stream has used has given up, for its requests or its tasks."""
    for gates in reversed(group.gates):
        error = None
        for gate in gates.values():
            error = _refusal_of(now, gate, has_untried)
            if error is None:
                break
        if error is not None:
            return error
    return None


def _refusal_of(now: float, innermost: KeyGate, has_untried: bool) -> GaveUp | None:
    if isinstance(innermost, PartyGate) and innermost.has_another_endpoint(now):
        return None
    for gate in innermost.path:
        if isinstance(gate, ServerGate) and gate.health.state is GIVEN_UP and gate.health.hold.probe is None:
            # If it never answered, and every item has its own error to show that, nothing is left to tell.
            return gate.health.error() if has_untried or gate.health.has_answered else None
    try:
        for limiter in innermost.asked:
            limiter.ready_at(Terms(), now)
    except GaveUp as refusal:
        return refusal.with_traceback(None)
    return None


def _count(slots: float) -> int | None:
    return None if slots == NEVER else int(slots)


def _limited_by(scheduler: Scheduler) -> Reason | None:
    if not scheduler.waiting:
        return None
    if scheduler.lifecycle.state in HALTED:
        return "paused"
    tasks, requests = scheduler.admission.lanes
    # Tasks whose requests wait are only a symptom, so the requests explain more.
    lane = requests if requests.waiting else tasks
    if reason := _lane_reason(lane):
        return reason
    gate = lane.last_shut_key
    if gate is not None and gate.parked:
        is_only_key = gate.tickets >= lane.waiting + lane.running
        is_own_choice = lane is tasks and gate.key is not None
        if gate.reason and (not is_own_choice or (is_only_key and gate.reason == "outage")):
            return gate.reason
        return "key"
    sites = scheduler.admission.sites
    if any(site.parked for site in sites):
        return "rate" if any(site.unentered for site in sites) else "concurrency"
    return "backoff" if lane.backing_off >= lane.waiting else "key"


def _lane_reason(lane: Lane) -> Reason | None:
    if lane.borrowers.head() is not None:
        return lane.reason
    if lane.line.head() is None:
        return None
    return "concurrency" if lane.running >= lane.slots else lane.reason


def _key_reason(gate: KeyGate) -> Reason | None:
    return gate.reason if gate.parked else None
