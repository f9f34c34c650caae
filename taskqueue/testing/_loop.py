"""The event loop of `VirtualClock.run`. Where a real one would sleep, this one has the clock jump."""

import asyncio
import math
import selectors
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import Any, TypeVar

from .._runners.loops import CloseDetector
from .._runners.own_loop import cancel_the_rest
from .._support.compat import set_clock_resolution
from .._time.clock import NEVER

T = TypeVar("T")


class _JumpingSelector(selectors.DefaultSelector):
    def __init__(self, on_idle: Callable[[float | None], None]) -> None:
        super().__init__()
        self._on_idle = on_idle

    def poll(self, seconds: float) -> bool:
        return bool(super().select(seconds))

    def select(self, timeout: float | None = None) -> Any:
        if timeout != 0:
            self._on_idle(timeout)
        return super().select(0)


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, now: Callable[[], float], jump: Callable[["VirtualLoop", float], bool]) -> None:
        self._now = now
        self._jump = jump
        self._jumping_selector = _JumpingSelector(self._when_idle)
        self.executor_calls: set[asyncio.Future[Any]] = set()
        self._calm = asyncio.Event()
        self._has_news = False  # Something was scheduled since the loop fell idle.
        super().__init__(self._jumping_selector)
        self._own_sockets = len(self._jumping_selector.get_map())

    def run_and_close(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """As `asyncio.run` does."""
        with closing(self):
            try:
                return self.run_until_complete(coroutine)
            finally:
                self.run_until_complete(cancel_the_rest())

    def time(self) -> float:
        now = self._now()
        # After half a year a nanosecond is lost in rounding, and a timer that is due just now would not fire.
        set_clock_resolution(self, max(1e-9, math.ulp(now)))
        return now

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        # A `CloseDetector` would always be due, and this loop never closes unseen.
        if when == NEVER or isinstance(callback, CloseDetector):
            return asyncio.TimerHandle(when, callback, args, self, context)
        self._has_news = True
        return super().call_at(when, callback, *args, context=context)

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        self._has_news = True
        return super().call_soon(callback, *args, context=context)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        future = super().run_in_executor(executor, func, *args)
        self.executor_calls.add(future)
        future.add_done_callback(self.executor_calls.discard)
        return future

    # What the clock calls

    def poll(self, seconds: float) -> bool:
        """Wait up to so many real seconds for something to do. Returns whether there is."""
        return self._jumping_selector.poll(seconds) or self._has_news

    def has_sockets(self) -> bool:
        return len(self._jumping_selector.get_map()) > self._own_sockets

    async def sleep_until_calm(self, seconds: float) -> None:
        """Sleep, and then let all that is due at that instant happen first."""
        await asyncio.sleep(seconds)
        await self._calm.wait()

    def wake_calm_sleepers(self) -> bool:
        """Returns whether there were any."""
        self._calm.set()
        self._calm.clear()
        return self._has_news

    def _when_idle(self, timeout: float | None) -> None:
        self._has_news = False
        if not self._jump(self, NEVER if timeout is None else self._now() + timeout):
            raise RuntimeError(
                "nothing can ever happen: every coroutine waits, and no timer is due. Look for a deadlock, "
                "a paused queue, or a queue that was not given this clock"
            )
