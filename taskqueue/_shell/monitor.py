"""The queue's one lock, and the rules for holding it.

1. Every change happens inside `act`.
2. No user code runs under the lock. It is left with `later`, and runs once the lock is let go.
3. A signal handler or a finaliser can call in while its own thread holds the lock. Such a call is
   deferred until the lock is let go, so it never sees a half-changed queue.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from .._runtime.interrupts import call_each

T = TypeVar("T")

_POLITE_TRIES = range(20)


class Monitor:
    def __init__(self) -> None:
        self.new_lock()
        self.errands: list[Callable[[], object]] = []
        self.errands_under_way: dict[object, int] = {}
        self.deferred: deque[Callable[[], object]] = deque()

    def new_lock(self) -> None:
        # Re-entrant only so that it knows its owner, and so that a signal handler may read the counts.
        self.lock = threading.RLock()
        self.is_held_here: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]

    def before(self) -> None:
        """Under the lock, ahead of each action."""

    def after(self, worker: int | None = None) -> Any:
        """Under the lock, behind each action. Gives a worker its next piece of work."""

    def mend(self) -> None:
        """Under the lock, when an action was stopped halfway."""

    def later(self, errand: Callable[..., object], *args: Any) -> None:
        self.errands.append(partial(errand, *args) if args else errand)

    def act(self, action: Callable[..., object], *args: Any, worker: int | None = None) -> Any:
        """Run `action(*args)` under the lock, and then its errands.

        Returns the action's result, or to a `worker` its next work; or `None`, if it had to be deferred.
        """
        if self.is_held_here():
            self.deferred.append(partial(self.act, action, *args))
            return None
        if worker is not None:
            self.wait_politely()
        errands = None
        try:
            with self.lock:
                try:
                    self.before()
                    result = action(*args)
                    following = self.after(worker)
                except BaseException:
                    self.mend()
                    raise
                finally:
                    if self.errands:
                        errands = self.take_errands()
        finally:
            if errands:
                errands()
            if self.deferred:
                self.run_deferred()
        return result if worker is None else following

    def wait_politely(self) -> None:
        """Let a thread that lost the GIL while it held the lock finish. For workers, which get no signals.

        A worker that blocked instead would wake with the lock but not the GIL, the next thread would
        block on it in turn, and from then on every task would cost two context switches.
        """
        for _ in _POLITE_TRIES:
            if self.lock.acquire(False):
                self.lock.release()
                return
            time.sleep(0)

    def read(self, look: Callable[[], T]) -> T:
        with self.lock:
            seen = look()
        self.run_deferred()
        return seen

    def take_errands(self) -> Callable[[], None]:
        errands, self.errands, token = self.errands, [], object()
        self.errands_under_way[token] = threading.get_ident()
        return partial(self._run_errands, errands, token)

    def _run_errands(self, errands: list[Callable[[], object]], token: object) -> None:
        try:
            call_each(errands)
        finally:
            del self.errands_under_way[token]

    def run_deferred(self) -> None:
        while self.deferred and not self.is_held_here():
            try:
                call = self.deferred.popleft()
            except IndexError:
                return  # Another thread took it.
            call_each([call])
