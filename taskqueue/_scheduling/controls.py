"""Commands that act on many jobs, or on the queue as a whole."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from .._limits.cost import check_fit
from .._limits.interface import Limit
from .._limits.keys import KeyLimits
from .._values.stats import State
from . import snapshot
from .gates import Runner, in_asking_order
from .job import Attempt, Group, Job, Promise
from .lifecycle import FINAL, HALTED, Trigger
from .scheduler import Scheduler
from .states import BACKING_OFF, RAISED, RETRYING, RETURNED, TIMED_OUT_AND_ENDED, WAITING

_LOOK_GAP = 2.0
_CLEAN_UP_SECONDS = 0.5  # What callables get to end in, once a shutdown has timed out.


@dataclass(frozen=True)
class QueueLimits:
    """The limits of a queue as a whole."""

    rates: tuple[Limit, ...]
    cap: int | Limit | None
    threads: int
    request_rates: tuple[Limit, ...]  # Besides those of `rates` that are not automatic.
    request_cap: int | Limit | None


def configure(now: float, scheduler: Scheduler, limits: QueueLimits) -> None:
    tasks, requests = scheduler.tasks, scheduler.requests
    tasks.configure(limits.rates, limits.cap)
    requests.configure(limits.request_rates, limits.request_cap)
    shared = [limiter for limiter in tasks.limiters if not limiter.is_automatic and not limiter.is_lease]
    requests.asked = in_asking_order([*shared, *requests.limiters])
    scheduler.gates.most_tasks = (
        requests.cap if isinstance(limits.cap, Limit) and limits.cap.is_automatic else 0
    )
    scheduler.gates.update_task_slots()
    scheduler.uses_time |= bool(tasks.limiters)
    scheduler.threads.slots = limits.threads
    for runner in scheduler.gates.runners:
        runner.unentered = 0.0  # That was in seconds of the old rate.
        scheduler.gates.unpark(runner)
    groups = {attempt.job.options.group for attempt in scheduler.running}
    scheduler.after_unlock += [group.wake for group in groups if group and group.wake]


def check_that_costs_fit(scheduler: Scheduler, rates: tuple[Limit, ...]) -> None:
    """Raises `ValueError` if a job that may yet have to start could never do so under these rates."""
    for job in scheduler.unsettled_jobs() if rates else ():
        if job.attempt is None or job.attempt.number <= job.options.retry.times:
            check_fit(job.options.cost, rates)


def cool_down(
    now: float, scheduler: Scheduler, seconds: float, key: Hashable, limits: KeyLimits | None
) -> None:
    if scheduler.state in FINAL:
        return
    scheduler.cool(now, scheduler.gates.key_gate(scheduler.tasks, key, limits) if limits else None, seconds)
    if limits is not None and key in scheduler.requests.keys:
        scheduler.cool(now, scheduler.requests.keys[key], seconds)


def signal_of(attempt: Attempt, new: Promise) -> Promise:
    attempt.signal = attempt.signal or new
    if attempt.stop_reason is not None and not attempt.signal.done():
        attempt.signal._settle(RETURNED, None)  # It is new, so it has no callbacks.
    return attempt.signal


def watch_for_idle(now: float, scheduler: Scheduler, waiter: Promise, hears_failure: bool) -> None:
    if scheduler.failure is not None and hears_failure:
        scheduler.settle_latch(waiter, RAISED, scheduler.failure)
    else:
        scheduler.idle_waiters[waiter] = hears_failure


def log_binding_limit(now: float, scheduler: Scheduler) -> None:
    """A limit that the user gave never changes, so nothing else would show in the log that it binds."""
    scheduler.next_look = now + _LOOK_GAP
    if scheduler.waiting and (stats := snapshot.queue_stats(now, scheduler)).limited_by:
        details = snapshot.describe_limit(scheduler, stats)
        scheduler.reporter.limited(stats.limited_by, details, stats.waiting, stats.running, now)


def cancel_all(now: float, scheduler: Scheduler, jobs: Iterable[Job], reason: object) -> None:
    """All in one command, so that no freed slot starts another of them."""
    for job in jobs:
        scheduler.cancel(now, job, reason)


def stop_stream(now: float, scheduler: Scheduler, group: Group, reason: str) -> None:
    """What is running may finish, but is not retried."""
    group.stop_reason = group.stop_reason or reason
    for job in (*scheduler.blocked, *scheduler.waiting_jobs()):
        scheduler.cancel_if_stream_stopped(now, job)


def drop_all(
    now: float,
    scheduler: Scheduler,
    jobs: list[Job],
    reason: object,
    why: str | None,
    *,
    interrupt: bool = True,
) -> None:
    """Fired tasks have no future to show that they were dropped, so with `why` the log counts them."""
    if why is not None:
        fired = sum(job.options.is_fired and job.task is not None for job in jobs)
        scheduler.reporter.dropped(fired, why)
    for job in jobs:
        scheduler.drop(now, job, reason, interrupt=interrupt)


def shut_down(now: float, scheduler: Scheduler, cancel_waiting: bool, *, is_logged: bool = False) -> None:
    scheduler.change_state(now, "shutdown")
    if cancel_waiting:
        scheduler.allows_follow_ups = scheduler.allows_retries = False
    _turn_away_blocked(now, scheduler)
    if cancel_waiting:
        jobs = [job for job in scheduler.unsettled_jobs() if job.state in (WAITING, BACKING_OFF, RETRYING)]
        drop_all(now, scheduler, jobs, None, None if is_logged else "of cancel_futures=True")


def abort(now: float, scheduler: Scheduler, reason: object, *, is_logged: bool = False) -> None:
    scheduler.change_state(now, "abort")
    if scheduler.failure is None:
        _turn_away_blocked(now, scheduler)
        drop_all(now, scheduler, scheduler.unsettled_jobs(), reason, None if is_logged else "it was aborted")


def abort_for_ctrl_c(now: float, scheduler: Scheduler) -> None:
    scheduler.reporter.dropped(scheduler.tasks.waiting, "of Ctrl-C")
    abort(now, scheduler, "interrupted", is_logged=True)


def abort_unless_idle_within(now: float, scheduler: Scheduler, seconds: float, idle: Promise) -> None:
    def abort_the_rest(now: float) -> None:
        if not idle.done():
            unfinished = sum(job.options.parent is None for job in scheduler.unsettled_jobs())
            scheduler.reporter.dropped(unfinished, f"its shutdown timed out after {seconds:g} s")
            abort(now, scheduler, "the shutdown timed out", is_logged=True)
            scheduler.expiries.set(
                now + _CLEAN_UP_SECONDS, lambda _: scheduler.settle_latch(idle, value=False)
            )

    scheduler.uses_time = True
    scheduler.expiries.set(now + seconds, abort_the_rest)


def let_go(now: float, scheduler: Scheduler, why: str, allows_follow_ups: bool = True) -> None:
    """Nobody will call this queue again. Work that is going on finishes; held work never could."""
    is_halted = scheduler.state in HALTED
    scheduler.allows_follow_ups &= allows_follow_ups
    if scheduler.state is not State.CLOSED:
        scheduler.closed_because = why
    if is_halted:
        scheduler.reporter.dropped(scheduler.waiting, f"it is {scheduler.state} and {why}")
    shut_down(now, scheduler, is_halted, is_logged=True)


def begin_as(now: float, scheduler: Scheduler, trigger: Trigger, failure: BaseException | None) -> None:
    """Put a forked child's new queue in the state that its parent's was in."""
    scheduler.change_state(now, trigger)
    scheduler.failure = failure


def jobs_of(scheduler: Scheduler, runner: Runner) -> list[Job]:
    """The unsettled jobs that need this runner. A call that has left its block needs it no more."""
    return [
        job
        for job in scheduler.unsettled_jobs()
        if (job.runner is runner or (job.attempt in scheduler.running and job.attempt.runner is runner))
        and not (job.options.is_call and job.state is TIMED_OUT_AND_ENDED)
    ]


def _turn_away_blocked(now: float, scheduler: Scheduler) -> None:
    for job, (room, is_follow_up) in list(scheduler.blocked.items()):
        if error := scheduler.closed_error(job, is_follow_up):
            if room is not None:
                scheduler.settle_latch(room, value=False)  # Which tells its `put` to raise.
            scheduler.settle(now, job, RAISED, error, is_logged=True)
