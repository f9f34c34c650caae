"""The queue's one lock, and the rules for holding it.

1. Every change happens inside `act`.
2. No user code runs under the lock. It is left as an errand, and runs once the lock is let go.
3. A signal handler or a finaliser can call in while its own thread holds the lock. Such a call is
   deferred until the lock is let go, so it never sees a half-changed queue.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ._compat import Thread, start_thread
from ._safety.interrupts import call_each

T = TypeVar("T")

_POLITE_TRIES = range(20)


class _Round:
    """The errands of one action. A second thread may join in."""

    def __init__(self, errands: list[Callable[[], object]]) -> None:
        self.left = deque(errands)

    def __iter__(self) -> Iterator[Callable[[], object]]:
        with suppress(IndexError):
            while self.left:
                yield self.left.popleft()


class Monitor:
    name: str

    def __init__(self) -> None:
        self.new_lock()
        self.errands: list[Callable[[], object]] = []
        self.rounds: dict[_Round, int] = {}  # Those under way, and on which thread.
        self._draining: set[int] = set()
        self.couriers: list[Thread] = []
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
                        errands, self.errands = _Round(self.errands), []
                        self.rounds[errands] = threading.get_ident()
        except BaseException:
            self.release_if_leaked()
            raise
        finally:
            if errands is not None:
                self._run(errands)
            if self.deferred:
                self.run_deferred()
        return result if worker is None else following

    def read(self, look: Callable[..., T], *args: Any) -> T:
        """For what the core need not hear of. Never deferred."""
        if self.is_held_here():
            return look(*args)
        try:
            with self.lock:
                return look(*args)
        except BaseException:
            self.release_if_leaked()
            raise
        finally:
            if self.deferred:
                self.run_deferred()

    def release_if_leaked(self) -> None:
        """As `holding` does, for paths that cannot afford its call."""
        if self.is_held_here():
            self.lock.release()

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

    def run_deferred(self) -> None:
        here = threading.get_ident()
        # Each call ends by coming back here, and one collection may have deferred thousands.
        while self.deferred and not self.is_held_here() and here not in self._draining:
            try:
                self._draining.add(here)
                call_each([self.deferred.popleft()])
            except IndexError:
                return  # Another thread took it.
            finally:
                self._draining.discard(here)

    # Errands

    def later(self, errand: Callable[..., object], *args: Any) -> None:
        self.errands.append(partial(errand, *args) if args else errand)

    def send_errands_away(self) -> None:
        """Under the lock: this thread has no time for user code."""
        if self.errands and self._send_courier(_Round(self.errands)):
            self.errands = []

    def share_my_errands(self) -> None:
        """One errand is about to block, perhaps on what the rest would bring about."""
        here = threading.get_ident()
        for errands, thread in self.rounds.copy().items():
            if thread == here and errands.left:
                self.read(self._send_courier, errands)

    def _send_courier(self, errands: _Round) -> bool:
        try:
            courier = start_thread(f"{self.name}-callbacks", partial(self._run, errands), daemon=False)
        except RuntimeError:
            return False
        self.couriers = [*(other for other in self.couriers if not other.is_over), courier]
        return True

    def _run(self, errands: _Round) -> None:
        self.rounds[errands] = threading.get_ident()
        try:
            call_each(errands)
        finally:
            self.rounds.pop(errands, None)
