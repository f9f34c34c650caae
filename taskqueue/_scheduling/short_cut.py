"""Short cuts for plain tasks, which have no key, time limit or parent, on a queue where little is going on.

They do what `Jobs` and `Admission` would, without the checks for features that are not in use. That saves a
third of the cost of a task. A property test shows that they change no outcome.
"""

from .._admission.ticket import Promise
from .._limits.interface import CATCH_UP
from .._values.outcome import PLAIN_SUCCESS
from .job import Attempt, Job, Runner
from .replies import NOTHING_TO_START, Reply
from .scheduler import Scheduler
from .states import ENTER, LINE_UP, NEW, RELEASE, RETURNED, RUNNING, SETTLE, START

_WAITING = LINE_UP[NEW]
_STARTING = START[_WAITING]
_BEGUN = ENTER[_STARTING]
_ENDED = RELEASE[SETTLE[RUNNING]]


def add(
    scheduler: Scheduler, now: float, job: Job, task: Promise, runner: Runner | None = None
) -> Reply | None:
    """A job joins the line if the slots are full, or else takes one if nothing could hold it back."""
    jobs = scheduler.jobs
    terms = job.terms
    runner = runner or jobs.threads
    if (
        terms.has_extras
        or now >= scheduler.plain_until
        or not scheduler.takes_any_job
        or (terms.group is not None and terms.group.stop_reason is not None)
    ):
        return jobs.add(now, job, task, None, True, None, runner)
    admission = scheduler.admission
    lane = jobs.lane
    job.task = task
    job.site = runner
    job.number = admission.numbers = admission.numbers + 1
    if not runner.tickets:
        admission.sites.add(runner)
    runner.tickets += 1
    is_full = lane.running >= lane.slots
    if is_full or lane.waiting or lane.asked or runner.running >= runner.slots:
        lane.line.push(job)
        job.state = _WAITING
        lane.waiting += 1
        return NOTHING_TO_START if is_full else None

    attempt = Attempt(job, admission.serials + 1, now)
    # There is no call in these lines, so Ctrl-C cannot land between them.
    admission.granted[attempt] = None
    admission.serials += 1
    job.grant = attempt
    job.state = _BEGUN
    lane.counters.started += 1
    lane.running += 1
    runner.running += 1
    runner.start(attempt)
    return NOTHING_TO_START


def finish(scheduler: Scheduler, now: float, attempt: Attempt, value: object) -> Reply | None:
    """A success hands its slot straight to the next job, or just frees it if none waits."""
    job = attempt.ticket
    task = job.task
    runner = attempt.site
    admission = scheduler.admission
    lane = admission.tasks
    if (
        now >= scheduler.plain_until
        or job.terms.has_extras
        or job.state is not RUNNING
        or job.grant is not attempt
        or job.site is not runner
        or task is None
        or runner.parked
    ):
        return _finish_in_full(scheduler, now, attempt, value)

    started = None
    if lane.waiting:
        following = lane.line.head()
        if (
            following is None
            or following.terms is not job.terms
            or following.site is not runner
            or following.grant is not None
            or lane.running != lane.slots
        ):
            return _finish_in_full(scheduler, now, attempt, value)
        serial = admission.serials + 1
        started = Attempt(following, serial, now)
        if (lane.asked or attempt.permits) and not _pass_limits(scheduler, now, attempt, started):
            return _finish_in_full(scheduler, now, attempt, value)
    elif attempt.permits or scheduler.idle_waiters or not scheduler.takes_any_job:
        return _finish_in_full(scheduler, now, attempt, value)

    callbacks = task._settle(RETURNED, value, False)
    if callbacks is not None:
        admission.reporter.after_unlock.append(callbacks)
    # From here there is no call until all is in place, so Ctrl-C cannot land in between.
    del admission.granted[attempt]
    attempt.is_over = True
    job.task = job.grant = None
    job.state = _ENDED
    lane.counters.succeeded += 1
    runner.tickets -= 1
    if started is None:
        lane.running -= 1
        runner.running -= 1
        admission.retire_if_unused(runner)
        return NOTHING_TO_START
    job = started.ticket
    admission.granted[started] = None
    admission.serials = serial
    job.line = None
    job.grant = started
    job.state = _STARTING if started.awaits_entry else _BEGUN
    lane.counters.started += 1
    lane.waiting -= 1
    lane.line.remove(job)
    if runner.start(started) and started.awaits_entry:
        scheduler.jobs.enter(now, started)
    return None if admission.board.changed else NOTHING_TO_START


def _finish_in_full(scheduler: Scheduler, now: float, attempt: Attempt, value: object) -> Reply | None:
    scheduler.jobs.finish(now, attempt, value)
    return None


def _pass_limits(scheduler: Scheduler, now: float, ended: Attempt, started: Attempt) -> bool:
    """Tell the limiters of one attempt's success. If they let the other start at once, charge it."""
    admission = scheduler.admission
    lane = admission.tasks
    if admission.refunds.trials or ended.is_refunded or started.site.unentered >= CATCH_UP:
        return False
    permits = ended.permits
    ended.permits = ended.unfinished = ()
    for permit in permits:
        permit.limiter.finish(permit, PLAIN_SUCCESS, now)
        permit.limiter.release(permit, now)
    if admission.board.changed or lane.running != lane.slots:
        return False
    terms = started.ticket.terms
    for limiter in lane.asked:
        if limiter.ready_at(terms, now) > now:
            return False
    admission.take_permits(now, started, terms, lane.asked)
    return True
