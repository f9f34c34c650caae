"""Notices when every running task has added work that cannot start, and nothing moves.

The tasks may be waiting for that work, which would be a deadlock, or they may just be slow. An `await` gives
no way to tell, so under a cap that the user gave this only logs an error. But an automatic cap must not bring
about a deadlock. So the tasks that fill one are *excused*: they stop counting against it until they end.
"""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial

from .._time.timers import Timers
from .admission import Admission
from .deadlock import Wait, WaitGraph
from .job import Attempt, Job
from .states import WAITING

STALL_SECONDS = 5.0


class StallWatch:
    def __init__(
        self, admission: Admission, blocked: Collection[Job], timers: Timers[Callable[[float], None]]
    ) -> None:
        """`blocked` has the jobs that wait for room under `max_size`."""
        self.last_added: dict[Attempt, Job] = {}  # For each running attempt that has added any job.
        self._admission = admission
        self._blocked = blocked
        self._timers = timers
        self._is_timer_set = False
        self._excused: set[Attempt] = set()

    def note_add(self, now: float, attempt: Attempt, job: Job) -> None:
        self.last_added[attempt] = job
        self._look_later(now)

    def note_release(self, now: float, attempt: Attempt) -> None:
        self.last_added.pop(attempt, None)
        if attempt in self._excused:
            self._excused.remove(attempt)
            self._admission.excuse(attempt.job, -1)
        if self.last_added:
            self._look_later(now)

    def attempts_to_excuse(self) -> list[Attempt]:
        """Those that will be excused unless something moves."""
        # A job has a `task` until it has its outcome.
        adders = [it for it, job in self.last_added.items() if job.task and it not in self._excused]
        held = Counter(gate for attempt in adders for gate in attempt.job.gates)
        # Only an automatic cap has a `ceiling` above its `slots`, and so has room to excuse any.
        full = {gate for gate, count in held.items() if gate.cap <= count and gate.slots < gate.ceiling}
        return [attempt for attempt in adders if not full.isdisjoint(attempt.job.gates)]

    def _is_stalled(self) -> bool:
        """Whether it would be a deadlock if each attempt were waiting for the job that it added last."""
        waits = [Wait(goal=partial(list, [job]), attempts=[it]) for it, job in self.last_added.items()]
        graph = WaitGraph(self._admission, self._blocked, waits, trusts_timers=False)
        return any(map(graph.is_deadlocked, waits))

    def _look_later(self, now: float) -> None:
        if not self._is_timer_set:
            self._is_timer_set = True
            self._timers.set(now + STALL_SECONDS, partial(self._look, self._progress()))

    def _progress(self) -> tuple[int, int]:
        """How many attempts have started so far, and how many are running."""
        return self._admission.last_serial, len(self._admission.attempts)

    def _look(self, earlier_progress: tuple[int, int], now: float) -> None:
        self._is_timer_set = False
        if not self.last_added:
            return
        # A job that waits and is in no line is waiting out the delay before a retry.
        is_any_backing_off = any(it.state is WAITING and it.line is None for it in self.last_added.values())
        if earlier_progress != self._progress() or is_any_backing_off:
            self._look_later(now)
        elif attempts := self.attempts_to_excuse():
            self._excused.update(attempts)
            for attempt in attempts:
                self._admission.excuse(attempt.job, 1)
            self._look_later(now)
        elif self._is_stalled():
            names = [attempt.job.name() for attempt in self.last_added]
            self._admission.around.reporter.stalled(names, STALL_SECONDS)
