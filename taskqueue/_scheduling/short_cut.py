"""The one short cut: on a queue with nothing but a cap, a success hands its slot straight to the next job.

It is `Scheduler.finish` and the start that would follow, without their checks for features that are not in
use. That saves a fifth of the cost of a task. A property test shows that it changes no outcome.
"""

from .._clock import NEVER
from .job import Attempt
from .scheduler import NOTHING_TO_START, Scheduler
from .states import ENTER, RELEASE, RETURNED, RUNNING, SETTLE, START


class ShortCut:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.closes_at = NEVER  # From then on the engine has something to look at, so take the long way.

    def finish(self, now: float, attempt: Attempt, value: object) -> object:
        scheduler, job = self._scheduler, attempt.job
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
            or now >= self.closes_at
        ):
            scheduler.finish(now, attempt, value)
            return None

        if (callbacks := task._settle(RETURNED, value)) is not None:
            scheduler.after_unlock.append(callbacks)
        counters = scheduler.counters
        started = Attempt(following, counters.started + 1, now)
        # There is no call in these lines, so Ctrl-C cannot land between them.
        del scheduler.running[attempt]
        scheduler.running[started] = None
        job.task = job.attempt = following.line = None
        job.state = RELEASE[SETTLE[job.state]]
        following.attempt, following.state = started, ENTER[START[following.state]]
        counters.started = started.serial
        counters.succeeded += 1
        lane.waiting -= 1
        runner.jobs -= 1
        lane.line.remove(following)
        runner.start(started)
        return NOTHING_TO_START
