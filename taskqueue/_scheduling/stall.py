"""Notices when every running task has added work that cannot start, and nothing moves.

The tasks may be waiting for that work, which would be a deadlock, or may just be slow. An `await` gives no
way to tell, so this only logs.
"""

from collections.abc import Callable
from functools import partial

from .._log import name_of
from .._reporter import Reporter
from .gatekeeper import Gatekeeper
from .job import Attempt, Job
from .states import BLOCKED, WAITING
from .timers import Timers

STALL_SECONDS = 5.0


class StallWatch:
    def __init__(
        self,
        running: dict[Attempt, None],
        gates: Gatekeeper,
        timers: Timers[Callable[[float], None]],
        reporter: Reporter,
    ) -> None:
        self.last_added: dict[Attempt, Job] = {}  # By each running attempt that has added anything.
        self._running = running
        self._gates = gates
        self._timers = timers
        self._reporter = reporter
        self._is_set = False

    def note_add(self, now: float, attempt: Attempt, job: Job) -> None:
        self.last_added[attempt] = job
        self._look_later(now)

    def note_release(self, now: float, attempt: Attempt) -> None:
        self.last_added.pop(attempt, None)
        if self.last_added:
            self._look_later(now)

    def _look_later(self, now: float) -> None:
        if not self._is_set:
            self._is_set = True
            self._timers.set(now + STALL_SECONDS, partial(self._look, self._progress()))

    def _progress(self) -> tuple[int, int]:
        return self._gates.counters.started, len(self._running)

    def _look(self, progress: tuple[int, int], now: float) -> None:
        self._is_set = False
        if self.last_added and progress != self._progress():
            self._look_later(now)
        elif self.last_added and all(map(self._has_no_slot, self._awaited_jobs())):
            self._reporter.stalled([name_of(attempt.job.fn) for attempt in self._running], STALL_SECONDS)

    def _awaited_jobs(self) -> list[Job | None]:
        borrowers = [job for job in self._gates.loans.shared if job.state is WAITING]
        return [*map(self.last_added.get, self._running), *borrowers]

    def _has_no_slot(self, job: Job | None) -> bool:
        if job is None or job.state is not WAITING:
            return job is not None and job.state is BLOCKED
        is_borrower = job in self._gates.loans.shared
        gates = (job.key_gate,) if is_borrower else (job.key_gate, job.runner, self._gates.tasks)
        return any(gate is not None and gate.running >= gate.slots for gate in gates)
