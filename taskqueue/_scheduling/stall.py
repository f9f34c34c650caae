"""Notices when every running task has added work that cannot start, and nothing moves.

The tasks may be waiting for that work, which would be a deadlock, or they may just be slow. An `await` gives
no way to tell, so this only logs an error. But an automatic cap must not bring about a deadlock by shrinking.
So such a cap is widened by one slot instead, until one of those tasks ends.
"""

from collections.abc import Callable, Collection
from functools import partial

from .._time.timers import Timers
from .admission import Admission
from .deadlock import Wait, WaitGraph
from .gates import LimitedGate
from .job import Attempt, Job
from .states import WAITING

STALL_SECONDS = 5.0


class StallWatch:
    def __init__(
        self, admission: Admission, blocked: Collection[Job], timers: Timers[Callable[[float], None]]
    ) -> None:
        self.last_added: dict[Attempt, Job] = {}  # For each running attempt that has added any job.
        self._admission = admission
        self._blocked = blocked
        self._timers = timers
        self._is_timer_set = False
        self._widened: set[LimitedGate] = set()

    def note_add(self, now: float, attempt: Attempt, job: Job) -> None:
        self.last_added[attempt] = job
        self._look_later(now)

    def note_release(self, now: float, attempt: Attempt) -> None:
        if self.last_added.pop(attempt, None):
            while self._widened:
                _keep_at_least(0, self._widened.pop())
        if self.last_added:
            self._look_later(now)

    def gates_to_widen(self) -> set[LimitedGate]:
        """Those that will be widened unless something moves."""
        waiting = (job for job in self.last_added.values() if job.line is not None)
        gates = {gate for job in waiting for gate in job.gates if gate.can_widen()}
        return gates if gates and self._is_stalled() else set()

    def _is_stalled(self) -> bool:
        """Whether it would be a deadlock if each attempt were waiting for the job that it added last."""
        waits = [Wait(partial(list, [job]), [attempt]) for attempt, job in self.last_added.items()]
        graph = WaitGraph(self._admission, self._blocked, waits, trusts_timers=False)
        return any(map(graph.is_deadlocked, waits))

    def _look_later(self, now: float) -> None:
        if not self._is_timer_set:
            self._is_timer_set = True
            self._timers.set(now + STALL_SECONDS, partial(self._look, self._progress()))

    def _progress(self) -> tuple[int, int]:
        return self._admission.last_serial, len(self._admission.attempts)

    def _look(self, earlier_progress: tuple[int, int], now: float) -> None:
        self._is_timer_set = False
        if not self.last_added:
            return
        is_any_backing_off = any(it.state is WAITING and it.line is None for it in self.last_added.values())
        if earlier_progress != self._progress() or is_any_backing_off:
            self._look_later(now)
        elif gates := self.gates_to_widen():
            self._widened |= gates
            for gate in gates:
                _keep_at_least(int(gate.cap) + 1, gate)
            self._look_later(now)
        elif self._is_stalled():
            names = [attempt.job.name() for attempt in self.last_added]
            self._admission.around.reporter.stalled(names, STALL_SECONDS)


def _keep_at_least(slots: int, gate: LimitedGate) -> None:
    gate.least_slots = slots
    gate.count_slots()
    gate.look_again()
