"""Every use of CPython's private names. Each has been tested on 3.10 to 3.14.

A Python that lacks one of them fails at import, rather than hang later.
"""

import _thread
import asyncio
import concurrent.futures.thread  # noqa: F401 (its exit hook must be older than ours, so as to run after it)
import contextvars
import importlib._bootstrap
import sys
import threading
import time
import traceback
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from functools import cache, partial
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

try:
    running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
    interrupt_main = _thread.interrupt_main
    # Unlike `atexit`, this runs before threads are joined, and in `multiprocessing` children.
    register_exit_hook: Callable[[Callable[[], None]], None] = threading._register_atexit  # type: ignore[attr-defined]
    _ = threading.RLock()._is_owned, threading._active_limbo_lock, threading.Thread()._started  # type: ignore[attr-defined]
    _ = Future()._condition, Future()._state, Future()._waiters
except AttributeError as missing:
    raise ImportError(
        f"taskqueue does not work on Python {sys.version.split()[0]} ({missing}): use CPython 3.10 to 3.14"
    ) from missing


def never_report_as_pending(task: "asyncio.Task[Any]") -> None:
    """Its loop may be closed under it, which we handle."""
    task._log_destroy_pending = False  # type: ignore[attr-defined]


def callbacks_of(future: Any) -> Sequence[tuple[Any, contextvars.Context]]:
    """What an asyncio future will call when it is done, each with its context."""
    return getattr(future, "_callbacks", None) or ()


def contexts_awaiting(future: Any) -> list[contextvars.Context]:
    """Those of the tasks that await this one, directly or through `wait_for`, and so on outwards.

    Before Python 3.12 `wait_for` runs its coroutine as a task, whose changes to its context are lost.
    """
    contexts = []
    for callback, context in callbacks_of(future):
        waiting = getattr(callback, "__self__", None)
        if isinstance(waiting, asyncio.Task) and getattr(waiting, "_fut_waiter", None) is future:
            contexts += [context, *contexts_awaiting(waiting)]
        elif type(callback) is partial and callback.func is asyncio.tasks._release_waiter:  # type: ignore[attr-defined]
            contexts += contexts_awaiting(callback.args[0])
    return contexts


# Frames, imports and locks


def variables_of_caller(depth: int) -> Mapping[str, Any]:
    """Those of the function that is so many calls above the one that asks."""
    return sys._getframe(depth + 1).f_locals


def wait_for_import(name: str) -> None:
    """If another thread has begun to import the module. It is in `sys.modules` for only part of that time."""
    importlib._bootstrap._lock_unlock_module(name)  # type: ignore[attr-defined]


def ownership_test(lock: Any) -> Callable[[], bool]:
    """Gives a function that says whether the calling thread holds this `RLock`."""
    return lock._is_owned  # type: ignore[no-any-return]


def holding(lock: Any, action: Callable[..., T], *args: object) -> T:
    """Call it with an `RLock` held. On Python 3.14, Ctrl-C can leave a plain `with` holding its lock."""
    if lock._is_owned():
        return action(*args)
    try:
        with lock:
            return action(*args)
    except BaseException:
        if lock._is_owned():
            lock.release()
        raise


def has_interrupted_a_holder() -> bool:
    """Whether this is a signal handler or a finaliser that runs in the middle of `holding`."""
    return any(frame.f_code is holding.__code__ for frame, _ in traceback.walk_stack(sys._getframe()))


# Starting threads under a queue's lock.
#
# A collection can run a finaliser on any thread, at any point, and that may wait for the queue's lock.
# So the lock's holder must wait neither for a new thread's first steps nor for a lock of `threading`'s.

LINGER = 1.0  # How long a thread with nothing to do waits for more before it ends.
_REGISTRY_TIMEOUT = 0.05
_RLOCK = _thread.RLock


class _UnawaitedEvent(threading.Event):
    def wait(self, timeout: float | None = None) -> bool:
        return True

    def really_wait(self, timeout: float | None) -> bool:
        return super().wait(timeout)


class Thread(threading.Thread):
    """Its `start` returns without waiting for it to run."""

    is_over = False  # To ask under a queue's lock, as `is_alive` takes one of its own.

    def __init__(self, name: str, target: Callable[[], None], daemon: bool) -> None:
        super().__init__(target=target, name=name, daemon=daemon)
        self._started = _UnawaitedEvent()

    def start_patiently(self, target: Callable[[], None]) -> None:
        """On a bare thread, which can afford to wait. Nobody is left to hear of a refusal."""
        while True:
            try:
                return self.start()
            except RuntimeError:
                time.sleep(LINGER)
                started = self._started
                super().__init__(target=target, name=self.name, daemon=self.daemon)  # Or it cannot try again.
                self._started = started

    def run(self) -> None:
        try:
            super().run()
        finally:
            self.is_over = True

    def is_alive(self) -> bool:
        return not self._started.is_set() or super().is_alive()

    def join(self, timeout: float | None = None) -> None:
        if self._started.really_wait(timeout):
            super().join(timeout)


@cache
def _thread_class_on(base: object) -> type[Thread]:
    """gevent may swap the standard class for its own after we are imported, or a test for a mock."""
    return type("Thread", (Thread, base), {}) if isinstance(base, type) else Thread


def start_thread(name: str, target: Callable[[], None], *, daemon: bool) -> Thread:
    """Raises `RuntimeError` if the system refuses."""
    thread = _thread_class_on(threading.Thread)(name, target, daemon)
    registry = threading._active_limbo_lock  # type: ignore[attr-defined]
    if type(registry) is not _RLOCK:
        registry = _RLOCK()  # gevent's cannot be taken twice, and is never held across a switch.
    try:
        if registry.acquire(timeout=_REGISTRY_TIMEOUT):
            contextvars.Context().run(thread.start)  # Free-threaded builds pass the context on.
        else:
            _thread.start_new_thread(thread.start_patiently, (target,))
    finally:
        try:  # noqa: SIM105 (Ctrl-C could land in `suppress`, and leave the lock held)
            registry.release()
        except RuntimeError:
            pass
    return thread


def set_clock_resolution(loop: Any, seconds: float) -> None:
    """A loop fires the timers that are due before its time plus this."""
    loop._clock_resolution = seconds


# The private side of `concurrent.futures.Future`.
#
# `wait` and `as_completed` lock a future's `_condition`, read its `_state` and join its `_waiters`.
# Building those for every task is most of what the standard executor costs, so a `Task` builds them
# on first use, as a mirror that is brought up to date under its own lock.


class WaitListener(Protocol):
    def wait_began(self, waiter: object) -> None: ...

    def wait_ended(self, waiter: object) -> None: ...

    def note_ctrl_c(self) -> None: ...


class _Mirror(list[Any]):
    """A future's waiters, with the lock and the state that they look at.

    Joining and leaving this list is the only sign that `wait` gives of blocking a thread.
    """

    __slots__ = ("_listener", "lock", "state")

    def __init__(self, listener: WaitListener) -> None:
        self._listener = listener
        self.lock = threading.RLock()
        self.state = PENDING

    def append(self, waiter: Any) -> None:
        super().append(waiter)
        self._listener.wait_began(waiter)

    def remove(self, waiter: Any) -> None:
        super().remove(waiter)
        self._listener.wait_ended(waiter)
        _, error, trace = sys.exc_info()
        if isinstance(error, KeyboardInterrupt) and trace and trace.tb_frame is sys._getframe(1):
            self._listener.note_ctrl_c()  # It is passing through `as_completed`.


class LeanFuture(Future[T]):
    """A future without the standard one's fields, which the standard library can use all the same."""

    _asyncio_future_blocking = None  # Tells `asyncio.isfuture` "no", which a missing name does slowly.

    @abstractmethod
    def _wait_listener(self) -> WaitListener: ...

    @abstractmethod
    def _has_failed(self) -> bool: ...

    @abstractmethod
    def _call_first(self, callback: Any) -> None: ...

    def _get_snapshot(self) -> tuple[bool, bool, Any, BaseException | None]:
        """How asyncio reads a future after Python 3.14: done, cancelled, result and exception."""
        if not self.done() or self.cancelled():
            return self.done(), self.cancelled(), None, None
        error = self.exception()
        return True, False, self.result() if error is None else None, error

    @property
    def _condition(self) -> threading.RLock:  # type: ignore[override]
        if self.done():
            self._update_mirror()  # Its callback may be waiting behind a slow one.
        return self._mirror().lock

    @property
    def _state(self) -> str:  # type: ignore[override]
        return self._mirror().state

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        return self._mirror()

    def _mirror(self) -> _Mirror:
        fields = self.__dict__
        mirror: _Mirror | None = fields.get("_mirrored")
        if mirror is None:
            mirror = fields.setdefault("_mirrored", _Mirror(self._wait_listener()))
            self._call_first(LeanFuture._update_mirror)
        return mirror

    def _update_mirror(self) -> None:
        mirror = self._mirror()
        holding(mirror.lock, self._tell_waiters, mirror)

    def _tell_waiters(self, mirror: _Mirror) -> None:
        if mirror.state != PENDING:
            return
        mirror.state = CANCELLED_AND_NOTIFIED if self.cancelled() else FINISHED
        for waiter in mirror:
            if self.cancelled():
                waiter.add_cancelled(self)
            elif self._has_failed():
                waiter.add_exception(self)
            else:
                waiter.add_result(self)
