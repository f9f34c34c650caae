"""Ctrl-C, or a signal handler that raises, can stop the main thread at any call in the scheduler."""

from collections import Counter

from .._values.stats import State
from . import controls
from .gates import Gate, KeyGate, Runner
from .job import Attempt, Job
from .scheduler import Scheduler
from .states import BACKING_OFF, BLOCKED, CANCELLED, HOLDING_A_SLOT, STARTING, WAITING


def repair_after_interrupt(
    now: float, scheduler: Scheduler, runners: list[Runner], ended: set[Attempt]
) -> None:
    """No job is ever without a place, so everything can be counted afresh from where the jobs are.

    `ended` has the attempts whose callable is over, and whose end is still to be reported.
    """
    waiting = _find_waiting_jobs(scheduler)
    for job, (room, _) in list(scheduler.blocked.items()):
        if job.state is not BLOCKED:
            del scheduler.blocked[job]
            if room is not None:
                scheduler.settle_latch(room)
    keys = scheduler.gates.key_gates()
    scheduler.gates.runners.update(runners)
    for gate in (scheduler.tasks, scheduler.requests, *scheduler.gates.runners, *keys):
        gate.running = gate.jobs = 0
    _recount_jobs(scheduler, waiting)
    _recount_slots(scheduler)
    for attempt in scheduler.stalls.last_added.keys() - scheduler.running.keys():
        del scheduler.stalls.last_added[attempt]
    _recount_permits(scheduler, keys)

    for job in (*waiting, *scheduler.blocked, *(attempt.job for attempt in scheduler.running)):
        if job.task is not None and job.task.done():
            scheduler.settle(now, job, CANCELLED, None)  # The task keeps the outcome that it has.
    if scheduler.state is State.ABORTED:
        controls.abort(now, scheduler, "interrupted")
    for runner in list(scheduler.gates.runners):
        runner.restart(
            [attempt for attempt in scheduler.running if attempt.runner is runner and attempt not in ended]
        )
        scheduler.gates.retire_if_unused(runner)
    scheduler.gates.update_task_slots()
    scheduler.gates.reopen_all(now)


def _find_waiting_jobs(scheduler: Scheduler) -> list[Job]:
    """A job that is in two places stays in the one that its state names, or else in its line."""
    for attempt in scheduler.running:
        attempt.job.line = None
    waiting = [job for job in scheduler.waiting_jobs() if job.state not in HOLDING_A_SLOT]
    for job in waiting:
        job.state = BACKING_OFF if job.line is None else WAITING
    return waiting


def _recount_jobs(scheduler: Scheduler, waiting: list[Job]) -> None:
    scheduler.requests.waiting = sum(job.options.is_request for job in waiting)
    scheduler.tasks.waiting = len(waiting) - scheduler.requests.waiting
    for job in (*waiting, *(attempt.job for attempt in scheduler.running)):
        for gate in (job.runner, job.key_gate):
            if gate is not None:
                gate.jobs += 1
    for job in scheduler.blocked:
        job.runner.jobs += 1
    for attempt in scheduler.running:
        attempt.runner.running += 1
        attempt.runner.jobs += attempt.runner is not attempt.job.runner


def _recount_slots(scheduler: Scheduler) -> None:
    loans = scheduler.loans
    for job in list(loans.shared):
        if job.state is not WAITING and job.state not in HOLDING_A_SLOT:
            loans.leave(job)
        elif job.state is WAITING and job.line is scheduler.gates.lane_of(job).line:
            scheduler.gates.lane_of(job).borrowers.push(job)
    for job, shared in loans.shared.items():
        for gate, slot in shared.items():
            slot.holders = [it for it in slot.holders if loans.shared.get(it, {}).get(gate) is slot]
            if job not in slot.holders:
                slot.holders.append(job)
    slots: set[tuple[Gate, object]] = {pair for shared in loans.shared.values() for pair in shared.items()}
    for attempt in scheduler.running:
        job = attempt.job
        gates = (scheduler.gates.lane_of(job), job.key_gate)
        slots.update(
            (gate, job) for gate in gates if gate is not None and gate not in loans.shared.get(job, ())
        )
    for gate, count in Counter(gate for gate, _ in slots).items():
        gate.running = count


def _recount_permits(scheduler: Scheduler, keys: list[KeyGate]) -> None:
    starting = [attempt for attempt in scheduler.running if attempt.job.state is STARTING]
    for runner in scheduler.gates.runners:
        runner.unentered = sum(attempt.spacing for attempt in starting if attempt.job.runner is runner)
    held = [permit for attempt in scheduler.running for permit in attempt.permits]
    shared = {slot for slots in scheduler.loans.shared.values() for slot in slots.values()}
    held += [lease for slot in shared for lease in slot.leases]
    unentered = [permit for attempt in starting for permit in attempt.permits]
    for limiter in {it for gate in (scheduler.tasks, scheduler.requests, *keys) for it in gate.asked}:
        limiter.recount(*([it for it in some if it.limiter is limiter] for some in (held, unentered)))
