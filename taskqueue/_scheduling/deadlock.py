"""Whether a wait could never end.

A wait can end if any one of the things that it needs can move. So follow those from wait to wait: it is
deadlocked if every path leads to another wait, and one leads back to itself. In doubt a thing can move,
because a false alarm would break a program that works.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Literal, TypeAlias

from .._time.clock import NEVER
from . import loans
from .admission import Admission
from .job import Attempt, Job
from .states import TIMING_OUT

# An idle queue, or the end of any one of several jobs. `None` stands for something that comes by itself.
Goal: TypeAlias = Literal["idle"] | Sequence[Job | None]


class Wait:
    """One waiter, what it waits for, and what it keeps from others meanwhile.

    Attributes:
        attempts: Those of the waiter, which keep their slots.
        loops: The event loops that cannot run.
    """

    def __init__(self, goal: Callable[[], Goal], attempts: Collection[Attempt]) -> None:
        self.goal = goal
        self.attempts = attempts
        self.loops: Collection[object] = ()


class WaitGraph:
    """The private methods yield the waits of which one must end first, and `None` for a way out."""

    def __init__(
        self, admission: Admission, blocked: Collection[Job], waits: Iterable[Wait], trusts_timers: bool
    ) -> None:
        """`blocked` has the jobs that wait for room. With `trusts_timers`, a time limit is a way out."""
        self._admission = admission
        self._blocked = blocked
        self._by_attempt = {attempt: wait for wait in waits for attempt in wait.attempts}
        self._by_loop = {loop: wait for wait in waits for loop in wait.loops}
        self._trusts_timers = trusts_timers

    def is_deadlocked(self, suspect: Wait) -> bool:
        if suspect.goal() == "idle":
            return bool(suspect.attempts) or any(it.loop in suspect.loops for it in self._admission.runners)
        reached: set[Wait] = set()
        to_follow = [suspect]
        while to_follow:
            for needed in self._needs(to_follow.pop()):
                if needed is None:
                    return False
                if needed not in reached:
                    reached.add(needed)
                    to_follow.append(needed)
        return suspect in reached

    def _needs(self, wait: Wait) -> Iterator[Wait | None]:
        goal = wait.goal()
        for job in [None] if goal == "idle" or not goal else goal:
            yield from self._to_settle(job)

    def _to_settle(self, job: Job | None) -> Iterator[Wait | None]:
        if job is None or job.task is None or (job.deadline_timer and self._trusts_timers):
            yield None
        elif job.attempt is not None and not job.attempt.is_over:
            yield self._to_end(job.attempt)
        elif job in self._blocked:
            yield from map(self._to_end, self._admission.attempts)
            for other in self._admission.waiting_jobs():
                yield from self._to_settle(other)
        elif job.runner.loop in self._by_loop:
            yield self._by_loop[job.runner.loop]
        else:
            yield from [self._to_end(holder) for holder in self._in_the_way_of(job)] or [None]

    def _to_end(self, attempt: Attempt) -> Wait | None:
        job = attempt.job
        # When its time is up its task is settled, and its signal may cancel what it waits for.
        if self._trusts_timers and (attempt.timer or job.deadline_timer or job.state in TIMING_OUT):
            return None
        return self._by_attempt.get(attempt) or self._by_loop.get(attempt.runner.loop)

    def _in_the_way_of(self, job: Job) -> list[Attempt]:
        """The attempts of which one must end before the job can start."""
        admission = self._admission
        attempts = admission.attempts
        for gate in job.gates:
            if gate.running >= gate.slots and not loans.lender_at(gate, job):
                return [attempt for attempt in attempts if gate in attempt.job.gates]
        if job.terms.lenders:
            return []
        if job.runner.running >= job.runner.slots:
            return [attempt for attempt in attempts if attempt.runner is job.runner]
        # Nothing may be due at all, as when a rate with `timing="settled"` waits for the waiter to end.
        is_due = min(admission.alarms.earliest, admission.backoffs.earliest, admission.paused_at) < NEVER
        is_shared = any(limiter.is_remote for gate in job.gates for limiter in gate.asked)
        return [] if is_due or is_shared else list(attempts)
