"""The queue's side of a shared limit. It runs under the lock, so it never talks to the server."""

import math
import time
from collections import deque
from threading import Thread
from typing import NamedTuple

from .._clock import NEVER
from .._limits.interface import CATCH_UP, Cost, Demand, Limiter, Owner, Permit
from ._feeder import Feeder
from ._ledger import Booking, Correction, Ledger, Reply, Request, refunds

_MOST_UNENTERED = 8


class _Pass(NamedTuple):
    """A booking, with the span of our own clock in which it is good."""

    booking: Booking
    opens: float
    expires: float


class SharedLimiter(Limiter):
    """Says "not yet" and asks the feeder, which comes back with passes that expire."""

    is_remote = True

    def __init__(self, ledger: Ledger, owner: Owner) -> None:
        self._rates = ledger.rates
        self.rate, self.period = self._rates[0].count, self._rates[0].per
        self._owner = owner
        self._feeder = Feeder(ledger, owner, self._receive)
        self._passes: deque[_Pass] = deque()
        self._is_asking = False

    @property
    def is_unreachable(self) -> bool:  # type: ignore[override]
        return self._feeder.is_cut_off

    def ready_at(self, demand: Demand, now: float) -> float:
        amounts, passes = tuple(demand.cost.get(rate.unit, 0) for rate in self._rates), self._passes
        if passes and passes[0].expires < now:
            self._feeder.note_missed_pass()
        while passes and (passes[0].expires < now or not _covers(passes[0].booking, amounts)):
            self._give_back(1)
        stock = self._stock(amounts)
        if len(passes) <= stock // 2 and not self._is_asking:
            self._is_asking = True
            self._feeder.post(Request(amounts, stock - len(passes)))
        return passes[0].opens if passes else NEVER

    def acquire(self, demand: Demand, now: float) -> Permit:
        spent = self._passes.popleft()
        spacing = max(self._span(spent.booking.amounts), CATCH_UP / _MOST_UNENTERED)
        permit = Permit(self, 1, spent.expires, spacing)
        permit.mark = spent.booking, list(spent.booking.amounts)
        return permit

    def refund(self, permit: Permit, now: float) -> None:
        self.correct(permit, {None: 0}, now)

    def enter(self, permit: Permit, now: float) -> None:
        if now > permit.at + CATCH_UP:  # Its loop or process stood still: count it again.
            booking, amounts = permit.mark
            debts = [Correction(booking, index, 0, amount) for index, amount in enumerate(amounts)]
            self._feeder.post(Request(corrections=debts))

    def correct(self, permit: Permit, cost: Cost, now: float) -> None:
        booking, amounts = permit.mark
        for index, rate in enumerate(self._rates):
            real = cost.get(rate.unit, amounts[index])
            if real != amounts[index]:
                self._feeder.post(
                    Request(corrections=[Correction(booking, index, real, real - amounts[index])])
                )
                amounts[index] = real

    def cool(self, until: float, now: float) -> None:
        self._give_back(len(self._passes))
        self._feeder.post(Request(cooldown_until=time.monotonic() + until - now))

    def pause(self) -> None:
        self._give_back(len(self._passes))

    def close(self) -> list[Thread]:
        self._give_back(len(self._passes))
        return self._feeder.close()

    def _give_back(self, count: int) -> None:
        if count:
            self._feeder.post(
                Request(corrections=refunds(self._passes.popleft().booking for _ in range(count)))
            )

    def _receive(self, reply: Reply, is_answer: bool, now: float) -> None:
        shift = now - time.monotonic()
        if reply.cooldown > reply.server_time:
            self.remote_cooldown = reply.surely_after(reply.cooldown) + shift
            self._give_back(sum(held.booking.start < reply.cooldown for held in self._passes))
        if is_answer:
            self._is_asking = False
            for booking in reply.bookings:
                opens, expires = (
                    reply.surely_after(booking.start),
                    reply.surely_before(booking.start + booking.grace),
                )
                self._passes.append(_Pass(booking, opens + shift, expires + shift))

    def _span(self, amounts: tuple[float, ...]) -> float:
        return max(amount * rate.per / rate.count for amount, rate in zip(amounts, self._rates, strict=True))

    def _stock(self, amounts: tuple[float, ...]) -> int:
        """Passes to keep in hand: one, unless starts come faster than answers."""
        if any(amount != 1 for amount in amounts):
            return 1  # The next task's cost is anybody's guess.
        return max(
            1, min(self._owner.startable(), math.floor(4 * self._feeder.round_trip / self._span(amounts)))
        )


def _covers(booking: Booking, amounts: tuple[float, ...]) -> bool:
    return all(booked >= wanted for booked, wanted in zip(booking.amounts, amounts, strict=True))
