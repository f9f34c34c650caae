"""Frees the slots of responses that were dropped while they were open.

Under a cap that the user gave, a response that outlives its task keeps its slot until it is closed or freed.
After a `break` out of an SDK's stream, only the garbage collector can free it. But that runs only while
Python makes objects, and a program that waits for those very slots makes none. So the queue runs it.
"""

import gc
import time

from .._runners.loops import OnLoop
from .._scheduling.job import Attempt
from .._scheduling.scheduler import Scheduler
from .._time.timers import Timer

_FIRST_LOOK = 0.05  # Seconds. Each further look waits twice as long, as the response may be in use.
_SHARE_OF_TIME = 0.1  # The most that collections may take.


class DroppedResponses:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._open: list[Attempt] = []
        self._delay = _FIRST_LOOK
        self._timer: Timer | None = None
        self._may_collect_at = 0.0  # On the real clock.

    def watch(self, now: float, request: Attempt) -> None:
        """Its task has ended, and its response is still open."""
        self._open.append(request)
        if self._timer is None or self._delay > _FIRST_LOOK:
            self._look_after(_FIRST_LOOK, now)

    def _look_after(self, delay: float, now: float) -> None:
        self._scheduler.expiries.cancel(self._timer)
        self._delay = delay
        self._timer = self._scheduler.expiries.set(now + delay, self._look)

    def _look(self, now: float) -> None:
        self._timer = None
        self._open = [request for request in self._open if not request.is_over]
        if not self._open:
            return
        self._look_after(2 * self._delay, now)
        if self._scheduler.admission.waiting:
            # An asynchronous stream is closed on its loop, which would race with a collection elsewhere.
            runner = self._open[-1].runner
            run_soon = runner.post if isinstance(runner, OnLoop) else self._scheduler.after_unlock.append
            run_soon(self._collect)

    def _collect(self) -> None:
        began = time.monotonic()
        if began >= self._may_collect_at:
            gc.collect()
            self._may_collect_at = began + (time.monotonic() - began) / _SHARE_OF_TIME
