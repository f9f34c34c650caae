"""Which waits can never end.

Suppose that none of them ends. Strike out each wait whose goal could be reached anyway, since that
frees what it holds, and repeat. Whatever is left is deadlocked. In doubt a wait is struck out:
a false alarm would break a program that works.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from .._clock import NEVER
from .._scheduling.job import Attempt, Job
from .._scheduling.scheduler import Scheduler

# An idle queue, room in it, a signal; or any one of several goals and jobs (`None` is one that is reached).
Goal: TypeAlias = "Literal['idle', 'room', 'signal'] | list[Goal | Job | None]"


class Wait(NamedTuple):
    goal: Callable[[], Goal]
    attempt: Attempt | None  # The attempt that waits, and so keeps its slot.
    loops: Collection[object]  # The event loops that cannot run meanwhile.
    is_over: Callable[[], bool]


def deadlocked(core: Scheduler, suspects: list[Wait], waits: Iterable[Wait]) -> list[Wait]:
    """Those of the suspects that are deadlocked. They are among the waits."""
    stuck = [wait for wait in waits if not wait.is_over()]
    while suspects:
        jam = _Jam(core, stuck)
        suspects = [wait for wait in suspects if jam.blocks(wait.goal()) and not wait.is_over()]
        still = [wait for wait in stuck if suspects and jam.blocks(wait.goal())]
        if len(still) == len(stuck):
            break
        stuck = still
    return suspects


class _Jam:
    """What stands still if these waits never end."""

    def __init__(self, core: Scheduler, waits: list[Wait]) -> None:
        self._core = core
        self._loops = {loop for wait in waits for loop in wait.loops}
        self._attempts = {wait.attempt for wait in waits if wait.attempt and wait.attempt in core.running}
        if self._loops:
            self._attempts.update(a for a in core.running if self._needs_blocked_loop(a.job, a.runner))
        self._holds_all = len(self._attempts) == len(core.running)
        self._held_at = Counter(gate for a in self._attempts for gate in (a.runner, a.job.key))

    def blocks(self, goal: "Goal | Job | None") -> bool:
        if goal is None or goal == "signal" or not (self._attempts or self._loops):
            return False
        if isinstance(goal, Job):
            return self._is_stuck(goal)
        if goal == "idle":
            return bool(self._attempts) or any(map(self._is_stuck, self._core.waiting_jobs()))
        if goal == "room":
            return self._blocks_room
        return all(map(self.blocks, goal))

    @cached_property
    def _blocks_room(self) -> bool:
        head = self._core.line.head()  # Nearly always enough to tell, and the rest may be a million.
        if not self._holds_all or (head is not None and not self._is_stuck(head)):
            return False
        return all(map(self._is_stuck, self._core.waiting_jobs()))

    def _needs_blocked_loop(self, job: Job, runner: object) -> bool:
        return runner is not self._core.threads and job.loop in self._loops

    def _is_stuck(self, job: Job) -> bool:
        if job.future is None or job.expiry is not None:
            return False
        if isinstance(job.place, Attempt):
            attempt = job.place
            about_to_conclude = attempt.expiry is not None or attempt.judging
            return attempt in self._attempts and not about_to_conclude
        return self._needs_blocked_loop(job, job.runner) or self._cannot_start(job)

    def _cannot_start(self, job: Job) -> bool:
        core = self._core
        if len(self._attempts) >= core.slots:
            return True
        if any(gate is not None and self._held_at[gate] >= gate.slots for gate in (job.runner, job.key)):
            return True
        return self._stands_still

    @cached_property
    def _stands_still(self) -> bool:
        """Nothing else runs and nothing is due, as when a settled window waits for the waiter."""
        core = self._core
        if not self._holds_all or not core.is_starting or any(meter.remote for meter in core.throttle.meters):
            return False
        # A running task's time limit may close that window. A waiting task's lets nothing start.
        is_timed = any(a.expiry is not None or a.job.expiry is not None or a.judging for a in core.running)
        return not is_timed and core.wake_at(ignoring=core.expiries) == NEVER
