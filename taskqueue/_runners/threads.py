"""The thread pool: a deque of attempts that hold a slot, and workers that wait on a condition."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from itertools import count
from typing import cast

from .._compat import LINGER, Thread, start_thread
from .._scheduling.job import Attempt


class _Role(threading.local):
    """The pool that this thread works for."""

    pool: "Pool | None" = None


role = _Role()


def _this_worker() -> Thread:
    return cast(Thread, threading.current_thread())


class Pool:
    """Call everything with the queue's lock held."""

    def __init__(self, name: str, lock: threading.RLock, serve: Callable[[], None]) -> None:
        self.ready: deque[Attempt] = deque()
        # Workers with an attempt, or with callbacks. The rest will look at `ready` next.
        self.busy: dict[int, Attempt | None] = {}
        # The waits of workers that are blocked in a callback, and so may be replaced.
        self.lent: Counter[object] = Counter()
        self._name = name
        self._serve = serve
        self._work_arrived = threading.Condition(lock)
        self.sleeping = 0
        self._woken = 0
        self._workers: set[Thread] = set()
        self._leaving: list[Thread] = []
        self._numbers = count(1)
        self._closed = False

    def staff(self, most: float) -> None:
        """See that a worker is on its way to each ready attempt.

        Raises:
            RuntimeError: There is no worker, and the system refused to start one.
        """
        while len(self.ready) > len(self._workers) - len(self.busy) - self.sleeping:
            if self.sleeping:
                self.wake_one()
            elif len(self._workers) - len(self.lent) >= most or not self._hire():
                return

    def wake_one(self) -> None:
        self._work_arrived.notify()
        self.sleeping, self._woken = self.sleeping - 1, self._woken + 1

    def wake_all(self) -> None:
        self._work_arrived.notify_all()
        self.sleeping, self._woken = 0, self._woken + self.sleeping

    def claim(self, worker: int) -> Attempt | None:
        if not self.ready:
            self.busy.pop(worker, None)
            return None
        attempt = self.busy[worker] = self.ready.popleft()
        attempt.thread = worker
        return attempt

    def _hire(self) -> bool:
        try:
            worker = start_thread(f"{self._name}-worker-{next(self._numbers)}", self._work, daemon=False)
        except RuntimeError:
            if len(self._workers) > len(self.lent):
                return False
            raise
        self._workers.add(worker)
        return True

    def _work(self) -> None:
        role.pool = self
        with self._work_arrived:
            self._workers.add(_this_worker())  # In case Ctrl-C stopped `_hire` short.
        self._serve()

    def await_work(self, worker: int) -> bool:
        """Sleep until an attempt is ready. If none comes, this worker is let go."""
        self.busy.pop(worker, None)
        while not self.ready:
            self.sleeping += 1
            notified = not self._closed and self._work_arrived.wait(LINGER)
            if self._woken:
                self._woken -= 1
            else:
                self.sleeping -= 1
            if not notified and not self.ready:
                self._let_go()
                return False
        return True

    def _let_go(self) -> None:
        worker = _this_worker()
        self._workers.discard(worker)
        self._leaving = [*(thread for thread in self._leaving if not thread.is_over), worker]

    def close(self) -> list[threading.Thread]:
        self._closed = True
        self.wake_all()
        return [*self._workers, *self._leaving]
