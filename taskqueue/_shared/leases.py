"""The queue's side of a shared cap. A slot is a lease, which is renewed for as long as its work runs."""

from collections.abc import Callable
from threading import Thread
from typing import Any

from .._limits.interface import Demand, Limiter, OwningGate, Permit, Status
from .._time.clock import NEVER
from .link import QUIET_AFTER, Link, LinkedLimiter

_TERM = 9.0  # Seconds for which the server keeps the leases of a process that it does not hear from.
_RENEW_EVERY = 1.0
_ASK_EVERY = 0.5  # While waiting. A release is announced at once, but the end of a term is not.
_KEEP_UNUSED_FOR = 0.02  # Long enough for a shared rate to answer, so that a new lease can be used.


class Leases(Limiter):
    """Each call tells the server all that we run and want, so a lost or repeated call does no harm.

    A lease is never passed from one local job to the next, and one that is unused is given up with each
    call. So the server always decides who is next.
    """

    reason = "concurrency"
    is_remote = True

    def __init__(self, count: int, owner: OwningGate, link: Callable[[LinkedLimiter], Link]) -> None:
        self.slots = count
        self._owner = owner
        self._link = link(self)
        self._used_at = -NEVER
        self._running = 0
        self._unused = 0  # Granted by the last answer, and not yet acquired.
        self._unused_until = -NEVER
        self._has_started = False  # Since the last request.
        # Of the most urgent job to ask since the last answer or start. One that still waits asks again.
        self._priority: float | None = None
        self._priority_sent: float | None = None  # `None` if we are not in the server's line.
        self._is_held_back = False  # A lease went unused for a whole call, as when a rate says "later".
        self._calls = 0
        self._server_time = 0.0
        self._is_closed = False

    def status(self) -> Status:
        return Status(quiet_at=self._used_at + QUIET_AFTER, is_unreachable=self._link.hub.is_unreachable)

    def ready_at(self, demand: Demand, now: float) -> float:
        if demand.is_borrowing:
            return now
        if self._priority is None or demand.priority > self._priority:
            self._priority = demand.priority
        if self._unused and now < self._unused_until:
            return now
        if self._priority_sent is None or demand.priority > self._priority_sent:
            self._link.call_in(0)
        return NEVER

    def take(self, demand: Demand, now: float) -> Permit | None:
        if demand.is_borrowing:  # The slot that it shares has a lease already.
            return None
        self._running += 1
        self._unused -= 1
        self._has_started = True
        self._priority = None
        if not self._unused:
            self._link.call_in(0)
        return Permit(self, 1, now)

    def release(self, permit: Permit, now: float) -> None:
        self._running -= 1
        self._used_at = now
        self._link.call_in(0)

    def recount(self, held: list[Permit]) -> None:
        if self._calls:
            self._running = len(held)
            self._unused = 0
            self._link.call_in(0)

    def pause(self) -> None:
        self._priority = None
        if self._priority_sent is not None:
            self._link.call_in(0)

    def close(self) -> list[Thread]:
        self.pause()
        self._is_closed = True
        return self._link.close()

    # For the link

    @property
    def is_finished(self) -> bool:
        return self._is_closed and not self._running

    def request(self, now: float) -> dict[str, Any]:
        wanted = 0 if self._priority is None else self._owner.startable()
        self._is_held_back = self._unused > 0 and not self._has_started
        if self._is_held_back:
            wanted = min(wanted, 1)  # More would stand idle.
        self._calls += 1
        request = {
            "call": self._calls,
            "count": self.slots,
            "term": _TERM,
            "bell": self._link.hub.bell,
            "running": self._running,
            "wanted": wanted,
            "priority": repr(float(self._priority or 0)),
            "has_started": self._has_started,
            "was_cut_off": self._link.was_cut_off,
            "known_at": self._server_time,
        }
        self._priority_sent = self._priority if wanted else None
        self._unused = 0
        self._has_started = False
        return request

    def receive(self, answer: Any, sent: float, now: float) -> None:
        self._server_time = float(answer[0])
        self._unused = answer[1]
        self._unused_until = sent + _TERM / 2  # If this process is frozen for longer, they are not ours.
        self._priority = None
        if self._priority_sent is not None:
            self._link.call_in(_KEEP_UNUSED_FOR if self._unused and not self._is_held_back else _ASK_EVERY)
        elif self._running:
            self._link.call_in(_RENEW_EVERY)
