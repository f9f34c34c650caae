"""The thread pool: a deque of attempts that hold a slot, and workers that wait on a condition."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from itertools import count
from typing import cast

from .._scheduling.job import Attempt, Runner
from .._scheduling.replies import CALLBACKS_ELSEWHERE
from .._scheduling.states import RUNNING
from .._support.compat import LINGER, Thread, start_thread
from .._time.clock import NEVER


class _ThisThread(threading.local):
    pool: "Pool | None" = None  # The one that it works for.


this_thread = _ThisThread()


class Pool(Runner):
    """Call everything with the queue's lock held."""

    serve: Callable[[], None]  # What each worker runs.

    def __init__(self, name: str, lock: threading.RLock) -> None:
        super().__init__()
        self.ready: deque[Attempt] = deque()
        # To start an attempt is to put it here. `staff` then wakes a worker for it.
        self.start = self.ready.append  # type: ignore[method-assign, assignment]
        # Workers with an attempt, or with callbacks. The rest will look at `ready` next.
        self.busy: dict[int, Attempt | None] = {}
        self.workers: set[Thread] = set()
        self._name = name
        self._work_arrived = threading.Condition(lock)
        self._blocked: Counter[object] = Counter()  # The waits of workers that are blocked on this queue.
        self.sleeping = 0
        self._woken = 0
        self._leaving: list[Thread] = []
        self._numbers = count(1)
        self._is_closed = False

    def staff(self) -> None:
        """See that a worker is on its way to each ready attempt.

        Raises:
            RuntimeError: No worker can ever come, as the system refused to start one.
        """
        while len(self.ready) > len(self.workers) - len(self.busy) - self.sleeping:
            if self.sleeping:
                self._work_arrived.notify()
                self.sleeping -= 1
                self._woken += 1
                continue
            # Work may wait for a worker that is in a callback, unless it has a time limit to keep.
            most = max(self.slots, self.running) * (1 if self.ready[-1].job.terms.timeout is None else 2)
            if len(self.workers) - len(self._blocked) >= most or not self._hire():
                return

    def wake_all(self) -> None:
        self._work_arrived.notify_all()
        self._woken += self.sleeping
        self.sleeping = 0

    def replace_blocked_worker(self, now: float, waiter: object) -> object:
        self._blocked[waiter] += 1
        return CALLBACKS_ELSEWHERE  # `concurrent.futures.wait` has its futures locked.

    def note_unblocked(self, waiter: object) -> None:
        """Needs no lock. `as_completed` begins once for each task, and ends likewise, one by one."""
        if self._blocked[waiter] > 1:
            self._blocked[waiter] -= 1
        else:
            self._blocked.pop(waiter, None)

    def restart(self, attempts: list[Attempt]) -> None:
        started = {*self.ready, *self.busy.values()}
        self.ready.extend(attempt for attempt in attempts if attempt not in started)
        self.wake_all()  # A `notify` that was cut short would swallow the next one.

    def thread_of(self, attempt: Attempt) -> int | None:
        return next((worker for worker, claimed in self.busy.items() if claimed is attempt), None)

    def _hire(self) -> bool:
        try:
            worker = start_thread(f"{self._name}-worker-{next(self._numbers)}", self._work, daemon=False)
        except RuntimeError:
            if len(self.workers) > len(self._blocked):
                return False
            raise
        self.workers.add(worker)
        return True

    def _work(self) -> None:
        this_thread.pool = self
        with self._work_arrived:
            self.workers.add(cast(Thread, threading.current_thread()))  # In case Ctrl-C cut `_hire` short.
        self.serve()

    def await_work(self, worker: int, due_in: float) -> bool:
        """Sleep until an attempt is ready, or for `due_in` seconds. Returns false if the worker is let go."""
        self.busy.pop(worker, None)
        if self.ready:
            return True
        self.sleeping += 1
        is_notified = not self._is_closed and self._work_arrived.wait(min(max(0, due_in), LINGER))
        if self._woken:
            self._woken -= 1
        else:
            self.sleeping -= 1
        if is_notified or self.ready or (due_in < NEVER and not self._is_closed):
            return True
        thread = cast(Thread, threading.current_thread())
        self.workers.discard(thread)
        self._leaving = [*(other for other in self._leaving if not other.is_over), thread]
        return False

    def claim_if_begun(self, worker: int) -> Attempt | None:
        """The next attempt, unless the scheduler has to hear of the moment at which it is entered."""
        if not self.ready or self.ready[0].job.state is not RUNNING:
            return None
        self.busy[worker] = attempt = self.ready.popleft()
        return attempt

    def close(self) -> list[threading.Thread]:
        self._is_closed = True
        self.wake_all()
        return [*self.workers, *self._leaving]
