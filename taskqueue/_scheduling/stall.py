"""Notices when every running task has added work that cannot start, and nothing moves.

The tasks may be waiting for that work, which would be a deadlock, or may just be slow. An `await` gives no
way to tell, so this only logs. But an automatic cap must not bring that about by shrinking, so it gives way
by one slot, until one of those tasks ends.
"""

from collections.abc import Callable
from functools import partial

from .._engine.reporter import Reporter
from .._support.log import name_of
from .._time.timers import Timers
from .gatekeeper import Gatekeeper
from .gates import LimitedGate
from .job import Attempt, Job
from .states import BACKING_OFF, BLOCKED, WAITING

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
        self._widened: set[LimitedGate] = set()

    def note_add(self, now: float, attempt: Attempt, job: Job) -> None:
        self.last_added[attempt] = job
        self._look_later(now)

    def note_release(self, now: float, attempt: Attempt) -> None:
        if self.last_added.pop(attempt, None) and self._widened:
            for gate in self._widened:
                gate.keep_at_least(0)
            self._widened.clear()
            self._gates.update_task_slots()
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
        if not self.last_added:
            return
        jobs = self._awaited_jobs()
        if progress != self._progress() or any(job and job.state is BACKING_OFF for job in jobs):
            self._look_later(now)
        elif gates := self.gates_to_widen():
            self._widened |= gates
            for gate in gates:
                gate.keep_at_least(gate.running + 1)
                self._gates.unpark(gate)
            self._gates.update_task_slots()
            self._look_later(now)
        elif all(map(self._has_no_slot, jobs)):
            self._reporter.stalled([name_of(attempt.job.fn) for attempt in self._running], STALL_SECONDS)

    def gates_to_widen(self) -> set[LimitedGate]:
        """Those that will give way unless something moves."""
        jobs = self._awaited_jobs() if self.last_added else [None]
        if not all(map(self._has_no_slot, jobs)):
            return set()
        gates = [self._gates.tasks, *(job.key_gate for job in jobs if job and job.key_gate)]
        return {gate for gate in gates if gate.can_widen()}

    def _awaited_jobs(self) -> list[Job | None]:
        borrowers = [job for job in self._gates.loans.shared if job.state is WAITING]
        jobs = [*map(self.last_added.get, self._running), *borrowers]
        # A nested call that runs speaks for its parent.
        return [job for job in jobs if not (job and job.options.parent and job.attempt in self._running)]

    def _has_no_slot(self, job: Job | None) -> bool:
        if job is None or job.state is not WAITING:
            return job is not None and job.state is BLOCKED
        is_borrower = job in self._gates.loans.shared
        gates = (job.key_gate,) if is_borrower else (job.key_gate, job.runner, self._gates.tasks)
        return any(gate is not None and gate.running >= gate.slots for gate in gates)
