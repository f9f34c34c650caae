"""Starting threads under a queue's lock.

A collection can run a finaliser on any thread, at any point, and that may wait for the queue's
lock. So its holder must wait neither for a new thread's first steps nor for a lock of `threading`'s.
"""

import _thread
import contextvars
import threading
import time
from collections.abc import Callable
from functools import cache

# How long a thread with nothing to do waits for more before it ends.
LINGER = 1.0
_REGISTRY_PATIENCE = 0.05
_RLOCK = _thread.RLock


class _Unawaited(threading.Event):
    def wait(self, timeout: float | None = None) -> bool:
        return True

    def really_wait(self, timeout: float | None) -> bool:
        return super().wait(timeout)


class Thread(threading.Thread):
    """Its `start` returns without waiting for it to run."""

    is_over = False  # To ask under a queue's lock, as `is_alive` takes one of its own.

    def __init__(self, name: str, target: Callable[[], None], daemon: bool) -> None:
        super().__init__(target=target, name=name, daemon=daemon)
        self._started = _Unawaited()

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
def _built_on(base: object) -> type[Thread]:
    """gevent may swap the standard class for its own after we are imported, or a test for a mock."""
    return type("Thread", (Thread, base), {}) if isinstance(base, type) else Thread


def start_thread(name: str, target: Callable[[], None], *, daemon: bool) -> Thread:
    """Raises `RuntimeError` if the system refuses."""
    thread = _built_on(threading.Thread)(name, target, daemon)
    registry = threading._active_limbo_lock  # type: ignore[attr-defined]
    if type(registry) is not _RLOCK:
        registry = _RLOCK()  # gevent's cannot be taken twice, and is never held across a switch.
    try:
        if registry.acquire(timeout=_REGISTRY_PATIENCE):
            contextvars.Context().run(thread.start)  # Free-threaded builds pass the context on.
        else:
            _thread.start_new_thread(thread.start_patiently, (target,))
    finally:
        try:  # noqa: SIM105 (Ctrl-C could land in `suppress`, and leave the lock held)
            registry.release()
        except RuntimeError:
            pass
    return thread
