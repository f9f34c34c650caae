"""The queue's one lock, and the rules for holding it.

1. A *command* is a change that could let a job start or end, and goes through `run`. `read` is for looking,
   and for changes that the scheduler need not hear of.
2. No user code runs under the lock. A command puts such code in `after_unlock`, which runs afterwards.
3. A signal handler or a finaliser can call in while its own thread holds the lock. Such a call is
   deferred until the lock is let go, so it never sees a half-changed queue.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

from .._scheduling.replies import CALLBACKS_ELSEWHERE, NOTHING_TO_START
from .._support.compat import Thread, ownership_test, start_thread
from .._support.interrupts import call_each, wake_running_loop

T = TypeVar("T")

# The calls that one command left to make after unlocking. They are in reverse order, to be popped.
Batch: TypeAlias = list[Callable[[], object]]

_YIELDS = range(20)
_all_locks: "WeakKeyDictionary[QueueLock, None]" = WeakKeyDictionary()  # Any thread can list its keys safely.


class QueueLock:
    def __init__(self, name: str, now: Callable[[], float], after_unlock: list[Callable[[], object]]) -> None:
        self.is_inherited = False  # It was copied by a fork, and belongs to the parent process.
        self.after_unlock = after_unlock
        self.to_wake: list[threading.Lock] = []  # Threads that wait for a task are blocked on these.
        self.deferred: deque[Callable[[], object]] = deque()
        self.batches: dict[int, tuple[Batch, int | None]] = {}  # Those under way, and on which thread.
        self.callback_threads: list[Thread] = []
        self._name = name
        self._now = now
        self._draining: set[int] = set()
        self.renew()
        _all_locks[self] = None

    def follow_commands_with(
        self,
        after_command: Callable[[float, int | None], Any],
        claim: Callable[[float, int | None], Any],
        repair: Callable[[float], None],
        ready: Sized,
    ) -> None:
        """One of these functions follows each command, under the lock.

        Args:
            after_command: Starts whatever can start now. This is the usual one.
            claim: If the command left nothing to start: hands started attempts to worker threads.
            repair: If the command was stopped halfway, as by Ctrl-C: puts the scheduler right.
            ready: The attempts that have started, and wait for a worker thread.
        """
        self.after_command = after_command
        self._claim = claim
        self._repair = repair
        self._ready = ready

    def renew(self) -> None:
        """Make the mutex. A forked child does so again, as the parent may have held it."""
        # It is re-entrant only so that it knows its owner, and so that a signal handler may read the stats.
        self.mutex = threading.RLock()
        self.is_held_here = ownership_test(self.mutex)

    def run(self, command: Callable[..., object], *args: Any) -> Any:
        """Call `command(now, *args)` under the lock, and then what it left to do.

        Returns the command's result, or `None` if the command had to be deferred. Two results mean something
        here. `NOTHING_TO_START` spares the search for jobs to start. `CALLBACKS_ELSEWHERE`, or a function
        that returns true, moves the user code to a new thread, because this one must not be held up.
        """
        result = self.run_pair(_spread, command, args, None)
        wake_running_loop()  # This may be a signal handler, whose loop would sleep on past what it scheduled.
        return result

    def run_pair(self, command: Callable[..., object], first: Any, second: Any, worker: int | None) -> Any:
        """`run` for two arguments, which Python passes much faster.

        A worker thread gives its id as `worker`, and gets its next attempt in place of the result.
        """
        if self.is_held_here():
            self.deferred.append(partial(self.run_pair, command, first, second, None))
            return None
        mutex = self.mutex
        batch = result = next_attempt = None
        try:
            if worker is None:
                mutex.acquire()
            elif not mutex.acquire(False):
                self._acquire_without_convoy()
            now = self._now()
            try:
                result = command(now, first, second)
                if result is not NOTHING_TO_START:
                    next_attempt = self.after_command(now, worker)
                elif worker is not None or self._ready:
                    next_attempt = self._claim(now, worker)
                if self.to_wake:
                    self._wake_sleepers()
            except BaseException:
                self._repair(now)
                self._wake_sleepers()
                raise
            finally:
                if self.after_unlock:
                    batch = self.after_unlock[::-1]
                    del self.after_unlock[:]
                    self.batches[id(batch)] = batch, threading.get_ident()
                    if result is CALLBACKS_ELSEWHERE or (callable(result) and result()):
                        self._move_to_callback_thread(batch)
        finally:
            try:  # noqa: SIM105 (Ctrl-C could land in `suppress`, and leave the lock held)
                mutex.release()
            except RuntimeError:
                pass  # Ctrl-C came before it was taken.
            if batch is not None:
                self._run_batch(batch)
            if self.deferred:
                self.run_deferred()
        return result if worker is None else next_attempt

    def read(self, look: Callable[..., T], *args: Any) -> T:
        """For what the scheduler need not hear of. It is never deferred."""
        if self.is_held_here():
            return look(*args)
        mutex = self.mutex
        try:
            mutex.acquire()
            return look(*args)
        finally:
            try:  # noqa: SIM105 (as in `run_pair`)
                mutex.release()
            except RuntimeError:
                pass
            if self.deferred:
                self.run_deferred()

    def _wake_sleepers(self) -> None:
        """This comes last. A thread that woke sooner would find the GIL taken, and sleep a second time."""
        for sleeper in self.to_wake:
            if sleeper.locked():
                sleeper.release()
        del self.to_wake[:]

    def _acquire_without_convoy(self) -> None:
        """Let a thread that lost the GIL while it held the lock finish first.

        A worker that blocked instead would wake with the lock but not the GIL, the next thread would
        block on it in turn, and from then on every task would cost two context switches.
        """
        for _ in _YIELDS:
            time.sleep(0)
            if self.mutex.acquire(False):
                return
        self.mutex.acquire()

    def run_deferred(self) -> None:
        here = threading.get_ident()
        # Each call ends by coming back here, and one garbage collection may have deferred thousands.
        while self.deferred and not self.is_held_here() and here not in self._draining:
            try:
                self._draining.add(here)
                call_each([self.deferred.popleft()])
            except IndexError:
                return  # Another thread took it.
            finally:
                self._draining.discard(here)

    def threads_in_callbacks(self) -> set[int | None]:
        """The ids of those that are running what a command left to do. `None` is one that is starting."""
        return {thread for _, thread in self.batches.copy().values()}

    def hand_over_my_callbacks(self) -> None:
        """One callback is about to block, perhaps on what the rest of its batch would bring about."""
        here = threading.get_ident()
        for batch, thread in self.batches.copy().values():
            if thread == here and batch:
                self.read(self._move_to_callback_thread, batch)

    def _move_to_callback_thread(self, batch: Batch) -> None:
        if self._start_callback_thread(batch.copy()):
            del batch[:]

    def _start_callback_thread(self, batch: Batch) -> bool:
        def serve() -> None:
            self.batches[id(batch)] = batch, threading.get_ident()
            self._run_batch(batch)

        self.batches[id(batch)] = batch, None
        try:
            thread = start_thread(f"{self._name}-callbacks", serve, daemon=False)
        except RuntimeError:
            del self.batches[id(batch)]
            return False
        self.callback_threads = [*(other for other in self.callback_threads if not other.is_over), thread]
        return True

    def _run_batch(self, batch: Batch) -> None:
        try:
            call_each(_taken_from(batch))
        finally:
            del self.batches[id(batch)]


def call_outside_locks(action: Callable[[], object]) -> None:
    """For a finaliser, which may run under the lock of any queue. The call is then deferred."""
    for ref in _all_locks.keyrefs():
        if (lock := ref()) is not None and lock.is_held_here():
            return lock.deferred.append(action)
    action()


def _taken_from(batch: Batch) -> Iterator[Callable[[], object]]:
    """One at a time, as a callback that blocks hands the rest of its batch to another thread."""
    while batch:
        yield batch.pop()


def _spread(now: float, command: Callable[..., object], args: tuple[Any, ...]) -> object:
    return command(now, *args)
