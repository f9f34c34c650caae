"""Frees the slots of responses that were dropped while they were open.

Under a cap that the user gave, a response keeps its slot until it is closed or freed.
After a `break` out of an SDK's stream, only the garbage collector can free it. But that runs only while
Python makes objects, and a program that waits for those very slots makes none. So the queue runs it.
"""

import gc
import time
from functools import partial

from .._runners.loops import OnLoop
from .._scheduling.job import Attempt
from .._scheduling.scheduler import Scheduler
from .._scheduling.states import SETTLED
from .._time.timers import Timer
from .jobs import is_request, is_under_given_cap

# Seconds until the first look. Each further one waits twice as long, as the response may be in use.
AFTER_HEADERS = 1.0
AFTER_ITS_TASK = 0.05
_SHARE_OF_TIME = 0.1  # The most that collections may take.


class DroppedResponses:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._timer: Timer | None = None
        self._may_collect_at = 0.0  # On the real clock.

    def look_after(self, delay: float, now: float) -> None:
        """It replaces any earlier plan, so there is no look while responses keep coming."""
        expiries = self._scheduler.expiries
        expiries.cancel(self._timer)
        self._timer = expiries.set(now + delay, partial(self._look, delay))

    def _look(self, delay: float, now: float) -> None:
        self._timer = None
        still_open = list(filter(_holds_slot_of_given_cap, self._scheduler.admission.attempts))
        if still_open:
            self.look_after(2 * delay, now)
        if any(gate.waiting for request in still_open for gate in request.job.gates):
            # An asynchronous stream is closed on its loop, which would race with a collection elsewhere.
            runner = still_open[-1].runner
            run_soon = runner.post if isinstance(runner, OnLoop) else self._scheduler.after_unlock.append
            run_soon(self._collect)

    def _collect(self) -> None:
        began = time.monotonic()
        if began >= self._may_collect_at:
            gc.collect()
            self._may_collect_at = began + (time.monotonic() - began) / _SHARE_OF_TIME


def _holds_slot_of_given_cap(attempt: Attempt) -> bool:
    """A request is settled once its response has been handed over."""
    job = attempt.job
    return is_request(job) and job.state is SETTLED and is_under_given_cap(job)
