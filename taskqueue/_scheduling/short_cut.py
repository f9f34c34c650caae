"""The one short cut: on a queue with nothing but a cap, a success hands its slot straight to the next job.

It is `Jobs.finish` and the start that would follow, without their checks for features that are not in use.
That saves a fifth of the cost of a task. A property test shows that it changes no outcome.
"""

from .job import Attempt, Job
from .replies import NOTHING_TO_START, Reply
from .scheduler import Scheduler
from .states import ENTER, RELEASE, RETURNED, RUNNING, SETTLE, START, WAITING

_ENDED = RELEASE[SETTLE[RUNNING]]
_BEGUN = ENTER[START[WAITING]]


def finish(scheduler: Scheduler, now: float, attempt: Attempt, value: object) -> Reply | None:
    job = attempt.ticket
    task = job.task
    runner = attempt.site
    admission = scheduler.admission
    lane = admission.tasks
    has_only_a_cap = lane.waiting and not (attempt.permits or lane.asked or job.terms.has_extras)
    following = lane.line.head() if has_only_a_cap else None
    if (
        type(following) is not Job
        or following.terms is not job.terms
        or following.grant is not None
        or following.site is not runner
        or job.site is not runner
        or job.state is not RUNNING
        or job.grant is not attempt
        or task is None
        or lane.running != lane.slots
        or runner.parked
        or scheduler.jobs.blocked
        or scheduler.jobs.stalls.last_added
        or admission.loans.shared
        or admission.reporter.listeners
        or not admission.is_open
        or now < lane.cooldown_until
        or now >= scheduler.wake_at
        or now >= scheduler.next_look
    ):
        scheduler.jobs.finish(now, attempt, value)
        return None

    callbacks = task._settle(RETURNED, value, False)
    if callbacks is not None:
        admission.reporter.after_unlock.append(callbacks)
    started = Attempt(following, admission.serials + 1, now)
    # There is no call in these lines, so Ctrl-C cannot land between them.
    del admission.granted[attempt]
    attempt.is_over = True
    job.task = None
    job.grant = None
    job.state = _ENDED
    admission.granted[started] = None
    admission.serials = started.serial
    following.line = None
    following.grant = started
    following.state = _BEGUN
    lane.counters.started += 1
    lane.counters.succeeded += 1
    lane.waiting -= 1
    runner.tickets -= 1
    lane.line.remove(following)
    runner.start(started)
    return NOTHING_TO_START
