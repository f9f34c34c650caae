"""Whether a blocking wait could never end.

A wait can end if any one of the things that it needs can move. So follow those from wait to wait: it is
deadlocked if every path leads to another wait, and one leads back to itself. In doubt a thing can move,
because a false alarm would break a program that works.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from .._scheduling.job import Attempt, Job
from .._scheduling.scheduler import Scheduler
from .._scheduling.states import BLOCKED, HOLDING_A_SLOT, TIMED_OUT, TIMED_OUT_AND_ENDED
from .._time.clock import NEVER

# An idle queue, or any one of several jobs. `None` stands for something that comes by itself.
Goal: TypeAlias = Literal["idle"] | list[Job | None]


@dataclass(eq=False)
class Wait:
    goal: Callable[[], Goal]
    is_over: Callable[[], bool]
    attempts: Collection[Attempt]  # Those of the waiting thread, which keep their slots.
    loops: Collection[object]  # The event loops that cannot run meanwhile.


def is_deadlocked(scheduler: Scheduler, suspect: Wait, waits: Iterable[Wait]) -> bool:
    if suspect.is_over():
        return False
    if suspect.goal() == "idle":
        needs_loop = any(runner.jobs and runner.loop in suspect.loops for runner in scheduler.gates.runners)
        return bool(suspect.attempts) or needs_loop
    if scheduler.stalls.gates_to_widen():
        return False
    graph = _WaitGraph(scheduler, [wait for wait in waits if not wait.is_over()])
    reached: set[Wait] = set()
    to_follow = [suspect]
    while to_follow:
        for needed in graph.needs(to_follow.pop()):
            if needed is None:
                return False
            if needed not in reached:
                reached.add(needed)
                to_follow.append(needed)
    return suspect in reached


class _WaitGraph:
    """Each method yields the waits of which one must end first, and `None` for a way out."""

    def __init__(self, scheduler: Scheduler, waits: list[Wait]) -> None:
        self._scheduler = scheduler
        self._by_attempt = {attempt: wait for wait in waits for attempt in wait.attempts}
        self._by_loop = {loop: wait for wait in waits for loop in wait.loops}

    def needs(self, wait: Wait) -> Iterator[Wait | None]:
        goal = wait.goal()
        if goal == "idle" or not goal:
            yield None
            return
        for job in goal:
            yield from self._to_settle(job)

    def _to_settle(self, job: Job | None) -> Iterator[Wait | None]:
        if job is None or job.task is None or job.deadline_timer is not None:
            yield None
        elif job.state in HOLDING_A_SLOT:
            yield self._to_end(job.attempt) if job.attempt else None
        elif job.state is BLOCKED:
            yield from self._to_make_room()
        elif job.runner.loop in self._by_loop:
            yield self._by_loop[job.runner.loop]
        else:
            yield from self._to_start(job)

    def _to_end(self, attempt: Attempt) -> Wait | None:
        job = attempt.job
        # When its time is up its task is settled, and its signal may cancel what it waits for.
        if attempt.timer or job.deadline_timer or job.state in (TIMED_OUT, TIMED_OUT_AND_ENDED):
            return None
        return self._by_attempt.get(attempt) or self._by_loop.get(attempt.runner.loop)

    def _to_make_room(self) -> Iterator[Wait | None]:
        yield from map(self._to_end, self._scheduler.running)
        for job in self._scheduler.waiting_jobs():
            yield from self._to_settle(job)

    def _to_start(self, job: Job) -> Iterator[Wait | None]:
        scheduler, key_gate = self._scheduler, job.key_gate
        lane, running = scheduler.gates.lane_of(job), scheduler.running
        has_loan = job in scheduler.loans.shared
        is_key_full = key_gate is not None and key_gate.running >= key_gate.slots
        if job.options.lender is not None and not (
            has_loan and is_key_full and not scheduler.loans.key_lender(job)
        ):
            holders = []  # Its turn in its parent's slot will come.
        elif is_key_full:
            holders = [attempt for attempt in running if attempt.job.key_gate is key_gate]
        elif job.runner.running >= job.runner.slots:
            holders = [attempt for attempt in running if attempt.runner is job.runner]
        elif lane.running >= lane.slots:
            holders = [attempt for attempt in running if scheduler.gates.lane_of(attempt.job) is lane]
        else:
            holders = list(running) if self._stands_still() else []
        if not holders or any(not self._has_holder(other) for other in scheduler.loans.shared):
            yield None
        yield from map(self._to_end, holders)

    def _has_holder(self, job: Job) -> bool:
        """False for a nested call that waits in a slot whose owner has gone."""
        slots = self._scheduler.loans.shared[job].values()
        return all(any(holder.state in HOLDING_A_SLOT for holder in slot.holders) for slot in slots)

    def _stands_still(self) -> bool:
        """Nothing is due, as when a rate with `timing="settled"` waits for the waiter."""
        scheduler = self._scheduler
        due_at = min(scheduler.head_ready_at, scheduler.gates.reviews.earliest, scheduler.backoffs.earliest)
        is_remote = any(limiter.is_remote for limiter in scheduler.tasks.limiters)
        return scheduler.may_start and due_at == NEVER and not is_remote
