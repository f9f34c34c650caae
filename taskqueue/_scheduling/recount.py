"""Ctrl-C, or a signal handler that raises, can stop the main thread between any two lines of the core."""

from .job import Attempt
from .scheduler import Scheduler


def recount(core: Scheduler, now: float) -> None:
    """A job is never without a place, so everything can be counted afresh from where the jobs are."""
    for attempt in core.running:
        attempt.job.place = attempt
    waiting = [job for job in core.waiting_jobs() if not isinstance(job.place, Attempt | None)]
    core.waiting = len(waiting)

    keys = list(core.keys.gates.values())
    for runner in core.runners:
        runner.running = 0
    for key in keys:
        key.running = key.jobs = 0
    for attempt in core.running:
        attempt.runner.running += 1
        if attempt.job.key is not None:
            attempt.job.key.running += 1
    for job in (*waiting, *(attempt.job for attempt in core.running)):
        if job.key is not None:
            job.key.jobs += 1

    unentered = [permit for attempt in core.running if not attempt.entered for permit in attempt.permits]
    for throttle in (core.throttle, *(key.throttle for key in keys)):
        for meter in throttle.meters:
            meter.recount(unentered)
    for job in waiting:
        if job.future is None:
            core.withdraw(job, now)
    core.reopen_all_gates(now)
