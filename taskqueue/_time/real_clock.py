"""The real clock: one thread for each queue that has something due, asleep until then."""

import threading
import time

from .._support.compat import LINGER, start_thread
from .._support.wakeup import Wakeup
from .clock import NEVER, Clock, Sleeper

_LONGEST_SLEEP = 3600.0  # A lock's timeout overflows long before a float does.


class RealClock(Clock):
    now = staticmethod(time.monotonic)

    def alarm(self, sleeper: Sleeper) -> "Timer":
        return Timer(sleeper)


class Timer:
    def __init__(self, sleeper: Sleeper) -> None:
        self._sleeper = sleeper
        self._wakeup = Wakeup()
        self._when = NEVER
        self._asleep_until = -NEVER
        self._thread: threading.Thread | None = None
        self._closed = False

    def set(self, when: float) -> None:
        self._when = when
        if when < self._asleep_until:
            self._wakeup.ring()
            self._asleep_until = -NEVER
        elif self._thread is None and when < NEVER and not self._closed:
            self._wakeup = Wakeup()  # gevent may have patched locks since the last was made.
            self._thread = start_thread(f"{self._sleeper.name}-timer", self._keep_time, daemon=True)

    def close(self) -> list[threading.Thread]:
        self._closed = True
        self._wakeup.ring()
        return [self._thread] if self._thread else []

    def _keep_time(self) -> None:
        when: float | None = -NEVER
        while (when := self._sleeper.read(self._plan, when == NEVER)) is not None:
            delay = LINGER if when == NEVER else min(when - time.monotonic(), _LONGEST_SLEEP)
            if self._wakeup.wait(max(0, delay)):
                continue
            self._asleep_until = -NEVER
            self._sleeper.ring(inline=False)

    def _plan(self, has_lingered: bool) -> float | None:
        """When to ring next, or `None` to end."""
        if self._thread is not threading.current_thread():
            return None  # Ctrl-C cut `set` short, and it has started another.
        if self._closed or (has_lingered and self._when == NEVER):
            self._thread = None
            self._asleep_until = -NEVER
            return None
        self._asleep_until = self._when
        return self._when
