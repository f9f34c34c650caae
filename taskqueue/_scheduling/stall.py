"""Notices when every running task has added work that cannot start, and nothing moves.

The tasks may be waiting for that work, which would be a deadlock, or may just be slow. An `await` gives no
way to tell, so this only logs. But an automatic cap must not bring that about by shrinking, so it gives way
by one slot, until one of those tasks ends.
"""

from collections.abc import Callable
from functools import partial

from .._admission.admission import Admission
from .._admission.gates import LimitedGate
from .._admission.ticket import Grant
from .._support.log import name_of
from .._time.timers import Timers
from .job import Job
from .states import BLOCKED, WAITING

STALL_SECONDS = 5.0


class StallWatch:
    def __init__(self, admission: Admission, timers: Timers[Callable[[float], None]]) -> None:
        self.last_added: dict[Grant, Job] = {}  # By each running attempt that has added anything.
        self._admission = admission
        self._timers = timers
        self._is_set = False
        self._widened: set[LimitedGate] = set()

    def note_add(self, now: float, attempt: Grant, job: Job) -> None:
        self.last_added[attempt] = job
        self._look_later(now)

    def note_release(self, now: float, attempt: Grant) -> None:
        if self.last_added.pop(attempt, None):
            while self._widened:
                self._widened.pop().keep_at_least(0)
        if self.last_added:
            self._look_later(now)

    def gates_to_widen(self) -> set[LimitedGate]:
        """Those that will give way unless something moves."""
        jobs = self._awaited_jobs()
        return self._gates_to_widen(jobs) if self.last_added and all(map(self._has_no_slot, jobs)) else set()

    def _look_later(self, now: float) -> None:
        if not self._is_set:
            self._is_set = True
            self._timers.set(now + STALL_SECONDS, partial(self._look, self._progress()))

    def _progress(self) -> tuple[int, int]:
        return self._admission.serials, len(self._admission.granted)

    def _look(self, progress: tuple[int, int], now: float) -> None:
        self._is_set = False
        if not self.last_added:
            return
        jobs = self._awaited_jobs()
        is_any_backing_off = any(job and job.state is WAITING and job.line is None for job in jobs)
        if progress != self._progress() or is_any_backing_off:
            self._look_later(now)
            return
        if not all(map(self._has_no_slot, jobs)):
            return
        if gates := self._gates_to_widen(jobs):
            self._widened |= gates
            for gate in gates:
                gate.keep_at_least(gate.running + 1)
            self._look_later(now)
        else:
            names = [name_of(grant.ticket.fn) for grant in self._admission.granted]
            self._admission.reporter.stalled(names, STALL_SECONDS)

    def _gates_to_widen(self, jobs: list[Job | None]) -> set[LimitedGate]:
        gates = [self._admission.tasks, *(job.gate for job in jobs if job and job.gate)]
        return {gate for gate in gates if gate.can_widen()}

    def _awaited_jobs(self) -> list[Job | None]:
        """What each holder of a slot may be waiting for. A nested call that runs speaks for its parent."""
        granted = self._admission.granted
        borrowers = [it for it in self._admission.loans.shared if isinstance(it, Job) and it.state is WAITING]
        jobs = [*map(self.last_added.get, granted), *borrowers]
        return [job for job in jobs if not (job and job.terms.parent and job.grant in granted)]

    def _has_no_slot(self, job: Job | None) -> bool:
        if job is None or job.line is None:
            return job is not None and job.state is BLOCKED
        gates = [job.gate] if job.terms.is_borrowing else [job.gate, job.site, self._admission.tasks]
        return any(gate is not None and gate.running >= gate.slots for gate in gates)
