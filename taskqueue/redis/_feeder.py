"""The thread that talks to the server for one queue."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from threading import Thread

from .._compat import start_thread
from .._limits.interface import Owner
from .._log import logger
from .._wakeup import Wakeup
from ._ledger import Booking, Ledger, Reply, Request, refunds
from ._server import Unreachable

# A start booked further ahead than this is confirmed when it comes near, in case of a cooldown or an outage.
_HORIZON = 0.05
# A pass must be spent within its grace. The fleet's window is longer by as much, so less is faster.
_LEAST_GRACE, _MOST_GRACE = 0.01, 1.0
_RETRY_EVERY = 0.25


class Feeder:
    def __init__(self, ledger: Ledger, owner: Owner, receive: Callable[[Reply, bool, float], None]) -> None:
        self.round_trip = 0.0
        self._ledger = ledger
        self._owner = owner
        self._receive = receive
        self._inbox: deque[Request | None] = deque()
        self._wakeup = Wakeup()
        self._thread: Thread | None = None
        self._grace = _LEAST_GRACE
        self._failures = 0
        self._unsent = Request()
        self._held: list[Booking] = []
        self._is_closing = False

    # From any thread, under the queue's lock

    @property
    def is_cut_off(self) -> bool:
        return self._failures > 1  # The first may be only a connection that went stale.

    def post(self, request: Request) -> None:
        self._inbox.append(request)
        self._wakeup.ring()
        try:
            self._thread = self._thread or start_thread("taskqueue-redis", self._feed, daemon=True)
        except RuntimeError as refusal:
            self._owner.limiter_failed(refusal)

    def note_missed_pass(self) -> None:
        self._grace = min(1.5 * self._grace, _MOST_GRACE)

    def close(self) -> list[Thread]:
        self._inbox.append(None)
        self._wakeup.ring()
        return [self._thread] if self._thread else []

    # On its own thread

    def _feed(self) -> None:
        try:
            pause: float | None = None
            while not self._is_closing:
                self._gather(pause)
                pause = self._exchange()
        except Exception as error:
            failure = error
            self._owner.update(lambda _: self._owner.limiter_failed(failure))
        finally:
            self._ledger.close()

    def _gather(self, pause: float | None) -> None:
        """Wait for a request, or for `pause`, and merge all that have come into one."""
        unsent = self._unsent
        self._wakeup.wait(-1 if pause is None else pause)
        while self._inbox:
            request = self._inbox.popleft()
            if request is None:
                self._is_closing, unsent.starts = True, 0
                unsent.corrections += refunds(self._held)
                return
            if request.starts:
                unsent.amounts, unsent.starts = request.amounts, request.starts
            unsent.cooldown_until = max(unsent.cooldown_until, request.cooldown_until)
            unsent.corrections += request.corrections

    def _exchange(self) -> float | None:
        """Returns how soon to speak to the server again, if nothing comes up."""
        unsent = self._unsent
        if not (unsent.starts or unsent.cooldown_until or unsent.corrections):
            return None
        try:
            reply = self._ledger.send(unsent, self._held, self._grace + 2 * self.round_trip)
        except Unreachable as error:
            self._failures += 1
            if self._failures == 2:
                logger.warning(
                    "Redis at %s is unreachable, so nothing starts: %s", self._ledger.address, error
                )
            return _RETRY_EVERY if self.is_cut_off else 0
        if self.is_cut_off:
            logger.warning("Redis at %s is back, and work goes on", self._ledger.address)
        self._failures = 0
        self._learn(reply)
        return self._hand_over(reply)

    def _learn(self, reply: Reply) -> None:
        # One slow answer, as when this process was frozen, says little about the next.
        took = min(reply.received - reply.sent, 4 * self.round_trip + _LEAST_GRACE)
        self.round_trip += (took - self.round_trip) / 4
        self._grace = max(0.97 * self._grace, _LEAST_GRACE)

    def _hand_over(self, reply: Reply) -> float | None:
        wait = reply.surely_after(reply.bookings[0].start) - time.monotonic() if reply.bookings else 0
        is_far = wait > _HORIZON + 2 * self.round_trip
        self._held = reply.bookings if is_far else []
        self._unsent = Request(self._unsent.amounts, self._unsent.starts) if is_far else Request()
        self._owner.update(partial(self._receive, reply, bool(reply.bookings) and not is_far))
        return min(wait - _HORIZON - self.round_trip, 3600) if is_far else None
