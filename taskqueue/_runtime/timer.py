"""The real clock: one thread for each queue that has something due, asleep until then."""

import threading
import time
from collections import deque
from collections.abc import Callable

from .._base.clock import NEVER, Clock, Sleeper
from .threads import LINGER, start_thread

_LONGEST_SLEEP = 3600.0  # A lock's timeout overflows long before a float does.


class RealClock(Clock):
    now = staticmethod(time.monotonic)

    def alarm(self, sleeper: Sleeper) -> "Timer":
        return Timer(sleeper)


class Timer:
    def __init__(self, sleeper: Sleeper) -> None:
        self._sleeper = sleeper
        self._changed = threading.Condition(sleeper.lock)
        self._when = NEVER
        self._asleep_until = -NEVER
        self._thread: threading.Thread | None = None
        self._courier = _Courier(f"{sleeper.name}-callbacks")
        self._closed = False

    def set(self, when: float) -> None:
        self._when = when
        if when < self._asleep_until:
            self._changed.notify()
            self._asleep_until = when
        elif self._thread is None and when < NEVER and not self._closed:
            self._thread = start_thread(f"{self._sleeper.name}-timer", self._keep_time, daemon=True)

    def close(self) -> list[threading.Thread]:
        self._closed = True
        self._changed.notify_all()
        return [thread for thread in (self._thread, self._courier.thread) if thread is not None]

    def _keep_time(self) -> None:
        while self._sleep():
            self._sleeper.ring(self._courier.deliver)

    def _sleep(self) -> bool:
        """Returns whether to go on."""
        with self._changed:
            if self._thread is not threading.current_thread():
                return False  # Ctrl-C cut `set` short, and it has started another.
            was_idle = self._when == NEVER
            delay = LINGER if was_idle else min(self._when - time.monotonic(), _LONGEST_SLEEP)
            if delay > 0 and not self._closed:
                self._asleep_until = self._when
                self._changed.wait(delay)
                self._asleep_until = -NEVER
            if self._closed or (was_idle and self._when == NEVER):
                self._thread = None
                return False
            return True


class _Courier:
    """Runs the user code that a ring sets off, in order, so that a slow callback delays no start."""

    def __init__(self, name: str) -> None:
        self.thread: threading.Thread | None = None
        self._name = name
        self._lock = threading.Lock()
        self._parcels: deque[Callable[[], None]] = deque()

    def deliver(self, parcel: Callable[[], None]) -> None:
        with self._lock:
            self._parcels.append(parcel)
            if self.thread is not None:
                return
            try:
                self.thread = start_thread(self._name, self._drain, daemon=False)
                return
            except RuntimeError:
                pass
        self._drain()

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._parcels:
                    self.thread = None
                    return
                parcel = self._parcels.popleft()
            parcel()
            del parcel
