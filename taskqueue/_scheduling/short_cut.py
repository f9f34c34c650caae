"""The one short cut: on a queue with nothing but a cap, a success hands its slot straight to the next job.

It is `Scheduler.finish` and the start that would follow, without their checks for features that are not in
use. That saves a fifth of the cost of a task. A property test shows that it changes no outcome.
"""

from .job import Attempt
from .scheduler import NOTHING_TO_START, Scheduler
from .states import ENTER, RELEASE, RETURNED, RUNNING, SETTLE, START, WAITING

_ENDED, _BEGUN = RELEASE[SETTLE[RUNNING]], ENTER[START[WAITING]]


def finish(scheduler: Scheduler, now: float, attempt: Attempt, value: object) -> object:
    job = attempt.job
    lane, runner, task = scheduler.tasks, attempt.runner, job.task
    following = None if scheduler.uses_time or job.options.has_extras else lane.line.head()
    if (
        following is None
        or following.options is not job.options
        or following.attempt is not None
        or following.runner is not runner
        or job.runner is not runner
        or job.state is not RUNNING
        or job.attempt is not attempt
        or task is None
        or lane.running != lane.slots
        or runner.parked
        or scheduler.blocked
        or scheduler.has_several_lines
        or scheduler.reporter.listeners
        or not scheduler.may_start
        or now >= scheduler.next_look
    ):
        scheduler.finish(now, attempt, value)
        return None

    if (callbacks := task._settle(RETURNED, value, False)) is not None:
        scheduler.after_unlock.append(callbacks)
    counters = scheduler.counters
    started = Attempt(following, counters.started + 1, now)
    # There is no call in these lines, so Ctrl-C cannot land between them.
    del scheduler.running[attempt]
    scheduler.running[started] = None
    job.task = job.attempt = following.line = None
    job.state, following.state, following.attempt = _ENDED, _BEGUN, started
    counters.started = started.serial
    counters.succeeded += 1
    lane.waiting -= 1
    runner.jobs -= 1
    lane.line.remove(following)
    runner.start(started)
    return NOTHING_TO_START
