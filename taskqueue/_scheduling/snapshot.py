"""What the scheduler's state looks like from outside. Nothing here changes it."""

from collections.abc import Hashable
from dataclasses import asdict
from itertools import islice

from .._engine.reporter import describe_rate
from .._limits.interface import ONE_START, Limiter
from .._time.clock import NEVER
from .._values.errors import GaveUp
from .._values.stats import Reason, Stats
from .gates import Counters, KeyGate, Lane, LimitedGate
from .job import Group, JobOptions
from .lifecycle import FINAL, HALTED
from .scheduler import Scheduler

_MOST_HOSTS_SUMMED = 100


def queue_stats(now: float, scheduler: Scheduler) -> Stats:
    tasks, requests = scheduler.tasks, scheduler.requests
    remote = [limiter.remote_cooldown for limiter in tasks.limiters]
    return Stats(
        state=scheduler.state,
        rate=queue_rate(scheduler)[0],
        concurrency=_count(tasks.cap),
        limited_by=_limited_by(scheduler),
        waiting=scheduler.waiting,
        running=tasks.running + requests.running,
        cooldown_remaining=0.0
        if scheduler.state in FINAL
        else max([tasks.cooldown_until, now, *remote]) - now,
        **asdict(scheduler.counters),
    )


def queue_rate(scheduler: Scheduler) -> tuple[float | None, float]:
    """The starts that are allowed now, and in how many seconds."""
    tasks, requests = scheduler.tasks, scheduler.requests
    first = first_rate(tasks)
    if requests.keys and (first is None or first.is_automatic):  # It is the hosts' rates that pace the work.
        hosts = [_rate_of(gate, gate) for gate in islice(requests.keys.values(), _MOST_HOSTS_SUMMED)]
        if total := sum(rate / period for rate, period in hosts if rate):
            return total, 1.0
    return _rate_of(tasks, tasks.keys.get(None))


def _rate_of(gate: LimitedGate, key_gate: LimitedGate | None) -> tuple[float | None, float]:
    """An automatic rate that is never refused goes on rising, while a stated quota sets the real pace."""
    first = first_rate(gate)
    if first is None or first.rate is None:
        return None, 1.0
    limiters = key_gate.limiters if key_gate and first.is_automatic else ()
    return min([first.rate, *[limiter.ceiling() * first.period for limiter in limiters]]), first.period


def describe_limit(scheduler: Scheduler, stats: Stats) -> str:
    """What holds the work back, for the log and the progress bar. Such as "limited by rate 600/min"."""
    reason, (rate, period), key = stats.limited_by, queue_rate(scheduler), scheduler.tasks.last_shut_key
    request_key = scheduler.requests.last_shut_key if scheduler.requests.waiting else None
    cap = _count(request_key.cap) if request_key and request_key.parked else stats.concurrency
    details = {
        "rate": rate and describe_rate(rate, period),
        "concurrency": cap,
        "cooldown": stats.cooldown_remaining and f"{stats.cooldown_remaining:.0f}s",
        "outage": "(server down)",
        "key": key and key.reason and f"({key.reason})",
    }
    return (
        "paused" if reason == "paused" else f"limited by {reason} {details.get(reason or '') or ''}".strip()
    )


def key_stats(now: float, scheduler: Scheduler, key: Hashable) -> Stats:
    """If tasks and attached requests both use the key, it shows the requests, which meet the server."""
    lanes = [
        lane for lane in (scheduler.requests, scheduler.tasks) if key in lane.keys or key in lane.forgotten
    ]
    lane = lanes[0] if lanes else scheduler.tasks
    gate = lane.keys.get(key)
    if gate is None:
        counters = asdict(lane.forgotten.get(key) or Counters())
        return Stats(scheduler.state, None, None, None, 0, 0, 0.0, **counters)
    waiting = max(0, gate.jobs - gate.running)
    reason: Reason | None = None
    if waiting:
        reason = (
            "paused" if scheduler.state in HALTED else _key_reason(gate) or _lane_reason(lane) or "backoff"
        )
    return Stats(
        state=scheduler.state,
        rate=_rate_of(gate, gate)[0],
        concurrency=_count(gate.cap),
        limited_by=reason,
        waiting=waiting,
        running=gate.running,
        cooldown_remaining=max(gate.cooldown_until, scheduler.tasks.cooldown_until, now) - now,
        **asdict(gate.counters),
    )


def first_rate(gate: LimitedGate) -> Limiter | None:
    return next((limiter for limiter in gate.limiters if limiter.rate is not None), None)


def given_up(now: float, scheduler: Scheduler, group: Group) -> BaseException | None:
    """The `GaveUp`, if every key that a stream has used has given up, for its requests or its tasks."""
    return _all_given_up(now, scheduler.requests, group.request_keys) or _all_given_up(
        now, scheduler.tasks, group.task_keys
    )


def _all_given_up(now: float, lane: Lane, keys: set[Hashable]) -> BaseException | None:
    error, demand = None, JobOptions(cost=ONE_START)
    for key in keys:
        gate = lane.keys.get(key)
        limiters = gate.asked if gate and not (gate.outage and gate.outage.owes_probe) else []
        error = next(filter(None, (limiter.rejection(demand, now) for limiter in limiters)), None)
        if not isinstance(error, GaveUp):
            return None
    return error


def _count(slots: float) -> int | None:
    return None if slots == NEVER else int(slots)


def _limited_by(scheduler: Scheduler) -> Reason | None:
    if not scheduler.waiting:
        return None
    if scheduler.state in HALTED:
        return "paused"
    # Tasks whose requests wait are only a symptom, so the requests explain more.
    lane = scheduler.requests if scheduler.requests.waiting else scheduler.tasks
    if reason := _lane_reason(lane):
        return reason
    gate = lane.last_shut_key
    if gate is not None and gate.parked:
        is_only_key = gate.jobs >= lane.waiting + lane.running
        is_own_choice = lane is scheduler.tasks and gate.key is not None
        if gate.reason and (not is_own_choice or (is_only_key and gate.reason == "outage")):
            return gate.reason
        return "key"
    if any(runner.parked for runner in scheduler.gates.runners):
        return "rate" if any(runner.unentered for runner in scheduler.gates.runners) else "concurrency"
    return "backoff" if len(scheduler.backoffs.before(NEVER)) >= lane.waiting else "key"


def _lane_reason(lane: Lane) -> Reason | None:
    if lane.borrowers.head() is not None:
        return lane.reason
    if lane.line.head() is None:
        return None
    return "concurrency" if lane.running >= lane.slots else lane.reason


def _key_reason(gate: KeyGate) -> Reason | None:
    return gate.reason if gate.parked else None
