"""The queue's side of a shared cap. A slot is a lease, which is renewed for as long as its work runs."""

from typing import Any

from .._limits.interface import Demand, OwningGate, Permit
from .._time.clock import NEVER
from .link import NO_PRIORITY, Hub, Link

_TERM = 9.0  # Seconds for which the store keeps the leases of a process that it does not hear from.
_RENEW_EVERY = 1.0
_ASK_EVERY = 0.5  # While waiting. A release is announced at once, but the end of a term is not.
_KEEP_UNUSED_FOR = 0.02  # Long enough for a shared rate to answer, so that a new lease can be used.


class Leases(Link):
    """Each call tells the store all that we run and want, so a lost or repeated call does no harm.

    A lease is never passed from one local job to the next, and one that is unused is given up with each
    call. So the store always decides who is next.
    """

    reason = "concurrency"

    def __init__(self, count: int, hub: Hub, key: str, owner: OwningGate) -> None:
        super().__init__(hub, [key], owner)
        self.slots = count
        self._unused = 0  # Granted by the last answer, and not yet taken.
        self._has_started = False  # Since the last request.
        # Of the most urgent job to ask since the last answer or start. One that still waits asks again.
        self._priority = NO_PRIORITY
        self._is_held_back = False  # A lease went unused for a whole call, as when a rate says "later".
        self._calls = 0
        self._known_at = 0.0  # The store's time for its last answer.

    def ready_at(self, demand: Demand, now: float) -> float:
        if demand.is_borrowing:
            return now
        self._priority = max(self._priority, demand.priority)
        # If this process has been frozen for longer, the leases may no longer be ours.
        if self._unused and now < self.asked_at + _TERM / 2:
            return now
        if demand.priority > self._priority_sent:
            self.call_in(0)
        return NEVER

    def take(self, demand: Demand, now: float) -> Permit | None:
        if demand.is_borrowing:  # The slot that it shares has a lease already.
            return None
        self.leases_in_use += 1
        self._unused -= 1
        self._has_started = True
        self._priority = NO_PRIORITY
        if not self._unused:
            self.call_in(0)
        return Permit(self, 1, now)

    def release(self, permit: Permit, now: float) -> None:
        self.leases_in_use -= 1
        self._used_at = now
        self.call_in(0)

    def recount(self, held: list[Permit]) -> None:
        if self._calls:
            self.leases_in_use = len(held)
            self._unused = 0
            self.call_in(0)

    def pause(self) -> None:
        self._priority = NO_PRIORITY
        if self._priority_sent > NO_PRIORITY:
            self.call_in(0)

    # For the hub

    def request(self, now: float) -> dict[str, Any]:
        wanted = self.owner.startable() if self._priority > NO_PRIORITY else 0
        self._is_held_back = self._unused > 0 and not self._has_started
        if self._is_held_back:
            wanted = min(wanted, 1)  # More would stand idle.
        self._calls += 1
        request = {
            "call": self._calls,
            "count": self.slots,
            "term": _TERM,
            "bell": self.hub.bell,
            "running": self.leases_in_use,
            "wanted": wanted,
            "priority": repr(float(self._priority if wanted else 0)),
            "has_started": self._has_started,
            "was_cut_off": self.was_cut_off,
            "known_at": self._known_at,
        }
        self._priority_sent = self._priority if wanted else NO_PRIORITY
        self._unused = 0
        self._has_started = False
        return request

    def receive(self, answer: Any, now: float) -> None:
        self._known_at = float(answer[0])
        self._unused = answer[1]
        self._priority = NO_PRIORITY
        if self.asked["wanted"]:
            self.call_in(_KEEP_UNUSED_FOR if self._unused and not self._is_held_back else _ASK_EVERY)
        elif self.leases_in_use:
            self.call_in(_RENEW_EVERY)
