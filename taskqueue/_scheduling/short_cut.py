"""Quicker ways to add and to end a plain task, which is one with no key, time limit or parent.

In a batch, each new job joins a line that waits already, and each success just hands its slot to the next job
in line. The full way would free the slot, wake the line, start its first job and park the line again, and
that more than doubles the cost of a task. These functions leave any other case to the scheduler. A property
test shows that they change no outcome.
"""

from typing import Any

from .._limits.interface import CATCH_UP
from .._values.outcome import PLAIN_SUCCESS
from .job import Attempt, Job, Promise, Runner
from .line import rank_of
from .replies import NOTHING_TO_START, Reply
from .scheduler import Scheduler
from .states import DONE, RETURNED, RUNNING, STARTING, WAITING


def add(scheduler: Scheduler, now: float, job: Job, task: Promise, runner: Runner) -> Reply | None:
    """`Scheduler.add`, for a job that no task adds."""
    gate = scheduler.gate
    parked = gate.parked.heap
    line = parked and parked[0][2]
    if line and job.terms.is_plain and scheduler.takes_any_job:
        admission = scheduler.admission
        job.task = task
        job.runner = runner
        job.gates = scheduler.only_gate
        job.number = admission.last_number = admission.last_number + 1
        job.queued_at = now
        if line.push_if_like_last(job):
            job.state = WAITING
            admission.waiting += 1
            gate.waiting += 1
            runner.jobs += 1
            return NOTHING_TO_START
    return scheduler.add(now, job, task, runner)


def succeed(scheduler: Scheduler, now: float, attempt: Attempt, value: object) -> Reply | None:
    """`Scheduler.finish`, for a success that no rule has had to look at."""
    job = attempt.job
    task = job.task
    runner = job.runner
    admission = scheduler.admission
    gate = scheduler.gate
    if (
        now >= scheduler.calm_until
        or job.state is not RUNNING
        or job.attempt is not attempt
        or attempt.runner is not runner
        or attempt.shared_slots
        or not job.terms.is_plain
        or task is None
    ):
        return _finish_in_full(scheduler, now, attempt, value)

    started = None
    if admission.waiting:
        # There must be one line, which waits for just this slot, and whose first job is just like this one.
        line: Any = len(admission.lines) == len(gate.parked.heap) == 1 and gate.parked.heap[0][2]
        following: Any = line and line.head
        if not (
            following
            and following.terms is job.terms
            and following.runner is runner
            and following.attempt is None
            and (not (gate.asked or attempt.permits) or _pass_limiters(scheduler, now, attempt, following))
            and gate.running == gate.slots
        ):
            return _finish_in_full(scheduler, now, attempt, value)
        started = Attempt(following, admission.last_serial + 1, now)
        if gate.asked:
            admission.take_permits(now, started)
    elif attempt.permits or scheduler.idle_waiters or not scheduler.takes_any_job:
        return _finish_in_full(scheduler, now, attempt, value)

    callbacks = task._settle(RETURNED, value, False)
    if callbacks is not None:
        scheduler.after_unlock.append(callbacks)
    # From here there is no call until both jobs are in their new places, so Ctrl-C cannot land in between.
    del admission.attempts[attempt]
    attempt.is_over = True
    job.task = job.attempt = None
    job.state = DONE
    gate.counters.succeeded += 1
    if started is None:
        gate.running -= 1
        runner.running -= 1
        admission.stop_using(runner)
        return NOTHING_TO_START
    admission.attempts[started] = None
    admission.last_serial += 1
    admission.waiting -= 1
    gate.waiting -= 1
    gate.counters.started += 1
    runner.jobs -= 1
    following.attempt = started
    following.state = STARTING if started.awaits_entry else RUNNING

    line.remove(following)
    if head := line.head:
        line.entry[0] = rank_of(head)
    else:
        admission.close_line(line, following)
    if runner.start(started) and started.awaits_entry:
        scheduler.enter(now, started)
    return None if admission.around.changed or admission.ready.heap else NOTHING_TO_START


def _finish_in_full(scheduler: Scheduler, now: float, attempt: Attempt, value: object) -> Reply | None:
    scheduler.finish(now, attempt, value)
    return None


def _pass_limiters(scheduler: Scheduler, now: float, ended: Attempt, following: Job) -> bool:
    """Tell the limiters of one attempt's success. Returns whether they let the next job start at once."""
    if ended.is_taken_over or ended.runner.seconds_not_begun >= CATCH_UP:
        return False
    permits = ended.permits
    ended.permits = ended.unfinished = ()
    for permit in permits:
        permit.limiter.finish(permit, PLAIN_SUCCESS, now)
        permit.limiter.release(permit, now)
    return not scheduler.admission.around.changed and scheduler.gate.blocker(following, now) is None
