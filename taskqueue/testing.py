"""Test an hour of pacing in an instant."""

import asyncio
import threading
import time
import weakref
from collections.abc import Hashable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager

from . import _checks as checks
from ._checks import Duration
from ._clock import NEVER, Clock, Sleeper
from ._current import RUNNING
from ._safety.process import is_exiting
from ._scheduling.job import Attempt

__all__ = ["VirtualClock"]

_GLANCE = 0.001
_QUICK_GLANCES = 50  # Most tasks in a test end within microseconds.
_CALM_TURNS = 20  # Of a loop, in which results reach those who await them, who may add more.
_ROUNDING = 1e-11  # Ten steps of 0.1 must reach what is due at 1.


class VirtualClock(Clock):
    """A clock that moves only when told to. Pass it to one queue or several as `clock=`.

    Tasks still run on real threads and loops. So that they see the time at which they started, the
    clock lets them finish before it moves on. It stops waiting for a task that is in `sleep` or
    `sleep_async`, or that is still running after `patience` real seconds.
    """

    runs_itself = False

    def __init__(self, patience: Duration = 0.1) -> None:
        self._glances = _QUICK_GLANCES + int(checks.seconds("patience", patience, zero=True) / _GLANCE)
        self._now = self._target = 0.0
        self._alarms: weakref.WeakSet[_Alarm] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._naps: dict[Future[None], tuple[float, Attempt | None]] = {}
        self._lingering: set[Hashable] = set()

    def now(self) -> float:
        """Seconds since the clock was made."""
        return self._now

    def advance(self, seconds: Duration) -> None:
        """Move on, stopping at each instant at which something is due. `advance(0)` lets tasks catch up.

        On a loop's own thread this blocks the loop, so its coroutines stand still; see `advance_async`.
        """
        for pause in self._steps(seconds, blocked_thread=threading.get_ident()):
            time.sleep(pause)

    async def advance_async(self, seconds: Duration) -> None:
        """`advance`, letting the running loop's coroutines run at each stop."""
        for pause in self._steps(seconds, blocked_thread=None):
            await asyncio.sleep(pause)

    def sleep(self, seconds: Duration) -> None:
        """In a thread task: take this long, in virtual time."""
        with self._nap(seconds) as woken:
            while not wait([woken], timeout=0.1).done and not is_exiting():
                pass

    async def sleep_async(self, seconds: Duration) -> None:
        """In a coroutine task: take this long, in virtual time."""
        with self._nap(seconds) as woken:
            await asyncio.wrap_future(woken)

    @contextmanager
    def _nap(self, seconds: Duration) -> Iterator[Future[None]]:
        until = self._now + checks.seconds("seconds", seconds, zero=True)
        woken: Future[None] = Future()
        woken.set_running_or_notify_cancel()  # So that only `_steps` can settle it.
        running = RUNNING.get()
        with self._lock:
            if until > self._now:
                self._naps[woken] = until, running and running[1]
            else:
                woken.set_result(None)
        try:
            yield woken
        finally:
            with self._lock:
                self._naps.pop(woken, None)

    def alarm(self, sleeper: Sleeper) -> "_Alarm":
        alarm = _Alarm(sleeper)
        with self._lock:
            self._alarms.add(alarm)
        return alarm

    def _steps(self, seconds: Duration, blocked_thread: int | None) -> Iterator[float]:
        """Does the work, and yields the real seconds for which the caller should give way."""
        self._target = target = self._target + checks.seconds("seconds", seconds, zero=True)
        while True:
            yield from self._settle(blocked_thread)
            with self._lock:
                alarms, naps = list(self._alarms), dict(self._naps)
            due = min([NEVER, *(alarm.when for alarm in alarms), *(until for until, _ in naps.values())])
            if due > target + _ROUNDING * max(1, target):
                break
            self._now = max(self._now, due)
            for alarm in alarms:
                if alarm.when <= self._now:
                    alarm.sleeper.ring(inline=True)
            for woken, (until, _) in naps.items():
                if until <= self._now:
                    with self._lock:
                        self._naps.pop(woken, None)
                    woken.set_result(None)
                    yield from self._settle(blocked_thread)  # So that ties keep their order.
        self._now = max(self._now, target)

    def _settle(self, blocked_thread: int | None) -> Iterator[float]:
        # Patience is counted in glances, not read off a clock, so a stall of the whole process uses none.
        calm, glances, awaited = 0, 0, set[Hashable]()
        while True:
            with self._lock:
                alarms, nappers = (
                    list(self._alarms),
                    [attempt for _, attempt in self._naps.values() if attempt],
                )
            activity = [pair for alarm in alarms for pair in alarm.sleeper.activity()]
            self._lingering &= {token for token, _ in activity}
            active = {token for token, thread in activity if thread is None or thread != blocked_thread}
            # A coroutine that has been cancelled is about to wake.
            active -= self._lingering | {a for a in nappers if not (a.signalled and a.handle)}
            calm = 0 if active else calm + 1
            if calm > (_CALM_TURNS if blocked_thread is None else 0):
                return
            glances, awaited = glances + 1 if active and active == awaited else 0, active
            if glances > self._glances:
                self._lingering |= active
            yield _GLANCE if glances > _QUICK_GLANCES else 0


class _Alarm:
    def __init__(self, sleeper: Sleeper) -> None:
        self.sleeper = sleeper
        self.when = NEVER
        self._closed = False

    def set(self, when: float) -> None:
        self.when = NEVER if self._closed else when

    def close(self) -> list[threading.Thread]:
        self._closed, self.when = True, NEVER
        return []
