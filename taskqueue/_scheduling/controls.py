"""Commands that act on many jobs, or on the queue as a whole. Each runs under the queue's lock."""

from collections.abc import Hashable

from .._limits.cost import check_fit
from .._limits.interface import Limit
from .._limits.keys import KeyLimits
from .._values.stats import State
from .job import Attempt, Job, Promise, Runner
from .lifecycle import FINAL, HALTED
from .scheduler import Scheduler
from .states import RAISED, RETRYING, RETURNED, TIMED_OUT_AND_ENDED
from .terms import Group

_CLEAN_UP_SECONDS = 0.5  # What functions get to end in, once a shutdown has timed out.


def check_that_costs_fit(scheduler: Scheduler, rates: tuple[Limit, ...]) -> None:
    """Raises `ValueError` if a job that may yet have to start could never do so under these rates."""
    for job in scheduler.unsettled() if rates else ():
        retries = 0 if job.terms.is_block else job.terms.retry.times
        if job.attempt is None or job.attempt.number <= retries:
            check_fit(job.terms.cost, rates)


def cool_down(
    now: float, scheduler: Scheduler, seconds: float, key: Hashable, limits: KeyLimits | None
) -> None:
    """Start nothing for so long. With `limits`, that holds only for the key that has them."""
    if scheduler.lifecycle.state not in FINAL:
        gate = scheduler.gate if limits is None else scheduler.keys.gate_of(key, limits)
        scheduler.cool(now, gate, seconds)
        gate.look_again()


def signal_of(attempt: Attempt, new: Promise) -> Promise:
    """The future behind `current().signal`. It is `new` unless the attempt has one already."""
    attempt.signal = attempt.signal or new
    if attempt.stop_reason is not None and not attempt.signal.done():
        attempt.signal._settle(RETURNED, None)  # It is new, so it has no callbacks.
    return attempt.signal


def watch_for_idle(now: float, scheduler: Scheduler, waiter: Promise, hears_failure: bool) -> None:
    failure = scheduler.lifecycle.failure
    if failure is not None and hears_failure:
        scheduler.settle_latch(waiter, RAISED, failure)
    else:
        scheduler.idle_waiters[waiter] = hears_failure


def settle_latch(scheduler: Scheduler, latch: Promise, status: int, value: object) -> None:
    """For a future with no job behind it, which may be waiting for the queue to be idle."""
    scheduler.settle_latch(latch, status, value)
    scheduler.idle_waiters.pop(latch, None)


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
        scheduler.reporter.dropped(sum(job.terms.is_fired and job.task is not None for job in jobs), why)
    for job in jobs:
        scheduler.drop(now, job, reason, interrupt=interrupt)


def shut_down(now: float, scheduler: Scheduler, cancel_waiting: bool, *, is_logged: bool = False) -> None:
    scheduler.change_state(now, "shutdown")
    if cancel_waiting:
        scheduler.lifecycle.allows_follow_ups = False
        scheduler.lifecycle.allows_retries = False
    _turn_away_blocked(now, scheduler)
    if cancel_waiting:
        retrying = [attempt.job for attempt in scheduler.admission.attempts if attempt.job.state is RETRYING]
        jobs = retrying + [job for job in scheduler.waiting_jobs() if not scheduler.may_finish(now, job)]
        drop_all(now, scheduler, jobs, None, None if is_logged else "of cancel_futures=True")


def abort(now: float, scheduler: Scheduler, reason: object, *, is_logged: bool = False) -> None:
    scheduler.change_state(now, "abort")
    if scheduler.lifecycle.failure is None:
        _turn_away_blocked(now, scheduler)
        drop_all(now, scheduler, scheduler.unsettled(), reason, None if is_logged else "it was aborted")


def abort_for_ctrl_c(now: float, scheduler: Scheduler) -> None:
    scheduler.reporter.dropped(scheduler.gate.waiting, "of Ctrl-C")
    abort(now, scheduler, "interrupted", is_logged=True)


def abort_unless_idle_within(now: float, scheduler: Scheduler, seconds: float, idle: Promise) -> None:
    """`idle` gives `False` if functions are still running a moment after that."""

    def abort_the_rest(now: float) -> None:
        if not idle.done():
            unfinished = sum(job.terms.parent is None for job in scheduler.unsettled())
            scheduler.reporter.dropped(unfinished, f"its shutdown timed out after {seconds:g} s")
            abort(now, scheduler, "the shutdown timed out", is_logged=True)
            scheduler.expiries.set(now + _CLEAN_UP_SECONDS, stop_waiting)

    def stop_waiting(now: float) -> None:
        settle_latch(scheduler, idle, RETURNED, False)

    scheduler.expiries.set(now + seconds, abort_the_rest)


def let_go(now: float, scheduler: Scheduler, why: str, allows_follow_ups: bool = True) -> None:
    """Nobody will call this queue again. Work that is going on finishes, but paused work never could."""
    lifecycle = scheduler.lifecycle
    is_halted = lifecycle.state in HALTED
    lifecycle.allows_follow_ups &= allows_follow_ups
    if lifecycle.state is not State.CLOSED:
        lifecycle.closed_because = why
    if is_halted:
        scheduler.reporter.dropped(scheduler.admission.waiting, f"it is {lifecycle.state} and {why}")
    shut_down(now, scheduler, is_halted, is_logged=True)


def jobs_of(scheduler: Scheduler, runner: Runner) -> list[Job]:
    """The unsettled jobs that need this runner."""

    def needs_runner(job: Job) -> bool:
        if job.terms.is_block and job.state is TIMED_OUT_AND_ENDED:
            return False  # Its caller has left the block.
        attempt = job.attempt
        return job.runner is runner or (attempt in scheduler.admission.attempts and attempt.runner is runner)

    return list(filter(needs_runner, scheduler.unsettled()))


def _turn_away_blocked(now: float, scheduler: Scheduler) -> None:
    for job, (room, is_follow_up) in list(scheduler.blocked.items()):
        if error := scheduler.lifecycle.closed_error(job, is_follow_up):
            if room is not None:
                scheduler.settle_latch(room, value=False)  # That tells its `put` to raise.
            scheduler.settle(now, job, RAISED, error, is_logged=True)
