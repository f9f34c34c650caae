"""Test an hour of pacing in an instant."""

import asyncio
import math
import threading
import time
import weakref
from collections.abc import Coroutine, Hashable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from .._engine.process import is_exiting
from .._runners.running import get_running
from .._scheduling.job import Attempt
from .._support import checks
from .._support.checks import Duration
from .._support.compat import running_loop
from .._time.clock import NEVER, Clock, Sleeper
from ._activity import work_under_way
from ._loop import VirtualLoop

__all__ = ["VirtualClock"]

T = TypeVar("T")

_GLANCE = 0.001
_QUICK_GLANCES = 50  # Most tasks in a test end within microseconds.
_CALM_TURNS = 20  # Of a loop, in which results reach those who await them, who may add more.
_ROUNDING = 1e-11  # Ten steps of 0.1 must reach what is due at 1.


class _Nap(NamedTuple):
    until: float
    attempt: Attempt | None
    thread: int | None  # If the whole thread sleeps.


class VirtualClock(Clock):
    """A clock that moves only when told to. Pass it to one queue or several as `clock=`.

    Tasks still run on real threads and loops. So that they see the time at which they started, the
    clock lets them finish before it moves on. It stops waiting for a task that is in `sleep` or
    `sleep_async`, or that is still running after `patience` real seconds.
    """

    runs_itself = False

    def __init__(self, patience: Duration = 0.1) -> None:
        self._patience = checks.seconds("patience", patience, zero=True)
        self._now = self._target = 0.0
        self._alarms: weakref.WeakSet[_Alarm] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._naps: dict[Future[None], _Nap] = {}
        self._lingering: set[Hashable] = set()
        self._loop: VirtualLoop | None = None

    def now(self) -> float:
        """Seconds since the clock was made."""
        return self._now

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run it on an event loop that keeps this clock's time, and return its result.

        `asyncio.sleep` and `asyncio.timeout` are virtual too. Whenever everything waits, the clock jumps
        to what is due next.

        Raises:
            RuntimeError: Everything waits, and nothing is due.
        """
        if not asyncio.iscoroutine(coroutine):
            raise TypeError(f"run takes a coroutine, as in clock.run(main()), not {coroutine!r}")
        if running_loop() is not None or self._loop is not None:
            coroutine.close()
            raise RuntimeError("run makes a loop of its own; inside a running one, use advance_async")
        self._loop = VirtualLoop(self.now, self._jump)
        try:
            return self._loop.run_and_close(coroutine)
        finally:
            self._loop = None

    def advance(self, seconds: Duration) -> None:
        """Move on, stopping at each instant at which something is due. `advance(0)` lets tasks catch up.

        On a loop's own thread this blocks the loop, so its coroutines stand still; see `advance_async`.
        """
        for pause in self._steps(seconds, blocked_thread=threading.get_ident()):
            time.sleep(pause)

    async def advance_async(self, seconds: Duration) -> None:
        """`advance`, letting the running loop's coroutines run at each stop."""
        if self._loop is asyncio.get_running_loop():
            await self._loop.sleep_until_calm(checks.seconds("seconds", seconds, zero=True))
            return
        for pause in self._steps(seconds, blocked_thread=None):
            await asyncio.sleep(pause)

    def sleep(self, seconds: Duration) -> None:
        """In a thread task: take this long, in virtual time."""
        with self._nap(seconds, threading.get_ident()) as woken:
            while not wait([woken], timeout=0.1).done and not is_exiting():
                pass

    async def sleep_async(self, seconds: Duration) -> None:
        """In a coroutine task: take this long, in virtual time."""
        if self._loop is asyncio.get_running_loop():
            await asyncio.sleep(checks.seconds("seconds", seconds, zero=True))
            return
        with self._nap(seconds, None) as woken:
            await asyncio.wrap_future(woken)

    @contextmanager
    def _nap(self, seconds: Duration, thread: int | None) -> Iterator[Future[None]]:
        until = self._now + checks.seconds("seconds", seconds, zero=True)
        woken: Future[None] = Future()
        woken.set_running_or_notify_cancel()  # So that only the clock can settle it.
        running = get_running()
        with self._lock:
            if until > self._now:
                self._naps[woken] = _Nap(until, running and running[1], thread)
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
        self._target = target = max(self._target, self._now) + checks.seconds("seconds", seconds, zero=True)
        while True:
            yield from self._let_tasks_catch_up(blocked_thread, None)
            if not self._do_next(target + _ROUNDING * max(1, target)):
                break
        self._now = max(self._now, target)

    def _jump(self, loop: VirtualLoop, until: float) -> bool:
        """The loop has nothing to do before `until`. Returns false if nothing else could happen either."""
        for pause in self._let_tasks_catch_up(threading.get_ident(), loop):
            if loop.poll(pause):
                return True
        if loop.poll(0) or self._do_next(self._now) or loop.wake_calm_sleepers():
            return True
        # A reply may be on its way, or a thread that we cannot see may be about to wake the loop.
        is_last_chance = until == NEVER and self._next_due() == NEVER
        if (is_last_chance or loop.has_sockets()) and loop.poll(self._patience):
            return True
        if is_last_chance:
            return bool(self._lingering) or loop.has_sockets() or self._next_due() < NEVER
        if not self._do_next(until):
            self._now = max(until, math.nextafter(self._now, NEVER))
        return True

    def _next_due(self) -> float:
        with self._lock:
            return min(
                [NEVER, *(it.when for it in self._alarms), *(nap.until for nap in self._naps.values())]
            )

    def _do_next(self, limit: float) -> bool:
        """Move to the next alarm or nap, if that comes by `limit`. Naps end one by one, in order."""
        with self._lock:
            due = self._next_due()
            if due > limit or due == NEVER:
                return False
            self._now = max(self._now, due)
            ringing = [alarm for alarm in self._alarms if alarm.when <= self._now]
            if not ringing:
                woken = next(it for it, nap in self._naps.items() if nap.until <= self._now)
                del self._naps[woken]
                woken.set_result(None)
        for alarm in ringing:
            alarm.sleeper.ring(inline=True)
        return True

    def _let_tasks_catch_up(self, blocked_thread: int | None, loop: VirtualLoop | None) -> Iterator[float]:
        # Patience is counted in glances, not read off a clock, so a stall of the whole process uses none.
        calm_turns = _CALM_TURNS if blocked_thread is None else 0
        calm = 0
        glances = 0
        awaited = set[Hashable]()
        while True:
            active = self._at_work(blocked_thread, loop)
            calm = 0 if active else calm + 1
            if calm > calm_turns:
                return
            glances = glances + 1 if active and active == awaited else 0
            awaited = active
            if glances > _QUICK_GLANCES + self._patience / _GLANCE:
                self._lingering |= active
            yield _GLANCE if glances > _QUICK_GLANCES else 0

    def _at_work(self, blocked_thread: int | None, loop: VirtualLoop | None) -> set[Hashable]:
        with self._lock:
            engines: list[Any] = [alarm.sleeper for alarm in self._alarms]
            naps = list(self._naps.values())
        threads: dict[Hashable, int | None] = dict.fromkeys(loop.executor_calls if loop else ())
        for engine in engines:
            threads |= engine.read(work_under_way, engine, loop)
        self._lingering.intersection_update(threads)
        asleep = {blocked_thread, *(nap.thread for nap in naps)} - {None}
        # A coroutine that has been cancelled is about to wake.
        napping = {nap.attempt for nap in naps if nap.attempt and (nap.thread or not nap.attempt.stop_reason)}
        return {work for work, thread in threads.items() if thread not in asleep} - napping - self._lingering


class _Alarm:
    def __init__(self, sleeper: Sleeper) -> None:
        self.sleeper = sleeper
        self.when = NEVER
        self._closed = False

    def set(self, when: float) -> None:
        self.when = NEVER if self._closed else when

    def close(self) -> list[threading.Thread]:
        self._closed = True
        self.when = NEVER
        return []
