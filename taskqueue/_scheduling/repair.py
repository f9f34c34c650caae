"""Puts a scheduler right after Ctrl-C, or a signal handler that raises, has stopped it in mid-step.

Python runs signal handlers on the main thread at any function call, and the exception cannot be put off. To
make every step atomic would take a guard around each line. Instead, every step puts a job in its new place
before it takes the job out of the old one. So no job is ever lost, though one may be in two places, and the
counts may be wrong. This file decides on one place for each job, and counts everything afresh.
"""

from collections.abc import Iterable

from .._values.stats import State
from . import controls
from .job import Job, Runner
from .scheduler import Scheduler
from .states import BLOCKED, CANCELLED, NEW, STARTING, WAITING


def repair_after_interrupt(
    now: float, scheduler: Scheduler, runners: Iterable[Runner], ended: Iterable[object]
) -> None:
    """`ended` has the attempts whose function has returned, and whose end is still to be reported."""
    admission = scheduler.admission
    scheduler.change_state(now, None)
    admission.runners.update(runners)
    waiting = _place_jobs(scheduler)
    _count_jobs(scheduler, waiting)
    _count_slots(scheduler)
    for attempt in scheduler.stalls.last_added.keys() - admission.attempts.keys():
        scheduler.stalls.note_release(now, attempt)

    # A task that was settled just before the interrupt keeps the outcome that it has.
    for job in scheduler.unsettled():
        if job.task is not None and job.task.done():
            scheduler.settle(now, job, CANCELLED, None)
    if scheduler.lifecycle.state is State.ABORTED:
        controls.abort(now, scheduler, "interrupted")

    # The last start may not have reached its runner.
    attempts = [attempt for attempt in admission.attempts if attempt not in ended]
    for runner in list(admission.runners):
        runner.restart([attempt for attempt in attempts if attempt.runner is runner])
        admission.use(runner)
        admission.stop_using(runner)  # This retires it if no job needs it.


def _place_jobs(scheduler: Scheduler) -> list[Job]:
    """A job that is in two places stays with its attempt, or else in its line. Returns those that wait."""
    admission = scheduler.admission
    for attempt in admission.attempts:
        job = attempt.job
        job.line = None
        job.attempt = attempt
        if job.state in (NEW, WAITING):
            job.state = STARTING
    for key, line in list(admission.lines.items()):
        for job in list(line):
            job.line = job.task and line
        line.sweep()
        line.leave_waitlist()
        if line.size():
            admission.ready.push(line, line.head)
        else:
            del admission.lines[key]
    waiting = [job for job in admission.waiting_jobs() if job.attempt not in admission.attempts]
    for job in waiting:
        job.state = WAITING
    for job, (room, _) in list(scheduler.blocked.items()):
        if job.state is not BLOCKED:
            del scheduler.blocked[job]
            if room is not None:
                scheduler.settle_latch(room)
    return waiting


def _count_jobs(scheduler: Scheduler, waiting: list[Job]) -> None:
    admission = scheduler.admission
    admission.waiting = len(waiting)
    for gate in scheduler.all_gates():
        gate.waiting = 0
    for job in waiting:
        for gate in job.gates:
            gate.waiting += 1
    for runner in admission.runners:
        attempts = [attempt for attempt in admission.attempts if attempt.job.runner is runner]
        moved_here = [it for it in admission.attempts if it.runner is runner and it not in attempts]
        runner.running = sum(attempt.runner is runner for attempt in admission.attempts)
        runner.seconds_not_begun = sum(attempt.spacing for attempt in attempts if attempt.awaits_entry)
        runner.jobs = len(attempts) + len(moved_here)
        runner.jobs += sum(job.runner is runner for job in (*waiting, *scheduler.blocked))


def _count_slots(scheduler: Scheduler) -> None:
    attempts = scheduler.admission.attempts
    permits = [permit for attempt in attempts for permit in attempt.permits]
    for gate in scheduler.all_gates():
        gate.running = 0
        gate.look_again()
        for limiter in gate.limiters:
            limiter.recount([permit for permit in permits if permit.limiter is limiter])
    for attempt in attempts:
        attempt.borrowers = {line: None for line in attempt.borrowers or () if line.size()}
        for gate in attempt.job.gates:
            # The attempts that share a slot all have the same list of its holders.
            holders = (attempt.shared_slots or {}).get(gate, [attempt])
            holders[:] = dict.fromkeys(holder for holder in (*holders, attempt) if holder in attempts)
            gate.running += holders[0] is attempt
