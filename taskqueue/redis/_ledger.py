"""Our side of `ledger.lua`. Used by one thread, the feeder."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, NamedTuple

from .._limits.fixed import Rate
from ._server import Server, SharedRateError

_SCRIPT = files(__package__).joinpath("ledger.lua").read_text(encoding="utf-8")
_KEY = "taskqueue:v1:"  # A change to what the script stores needs a new version here.


class Booking(NamedTuple):
    """One start that the server has set aside for us. It may be spent from `start` until `grace` later."""

    start: float  # By the server's clock.
    grace: float
    amounts: tuple[float, ...]
    entries: tuple[int, ...]


class Correction(NamedTuple):
    booking: Booking
    limit: int
    amount: float  # What the start really cost, if less than was booked.
    debt: float  # Or what it cost on top.


def refunds(unspent: Iterable[Booking]) -> list[Correction]:
    """Or a booking that was never used would count against the fleet for a whole window."""
    return [Correction(booking, limit, 0, 0) for booking in unspent for limit in range(len(booking.amounts))]


@dataclass
class Request:
    amounts: tuple[float, ...] = ()
    starts: int = 0
    cooldown_until: float = 0  # By `time.monotonic`.
    corrections: list[Correction] = field(default_factory=list)


class Reply(NamedTuple):
    """The server's clock read `server_time` at some instant between `sent` and `received` on ours."""

    bookings: list[Booking]
    cooldown: float
    server_time: float
    sent: float
    received: float

    def surely_after(self, server_time: float) -> float:
        return self.received + server_time - self.server_time

    def surely_before(self, server_time: float) -> float:
        return self.sent + server_time - self.server_time


class Ledger:
    def __init__(self, server: Server, rates: dict[str, Rate]) -> None:
        self.address = server.address
        self.rates = list(rates.values())
        self._names = list(rates)
        self._connection = server.connect()
        # What we last saw, by which the script can tell that the server has lost its memory.
        self._known = {"known_at": 0.0, "known_start": 0.0, "known_cooldown": 0.0}

    def send(self, request: Request, held: list[Booking], grace: float) -> Reply:
        """Book starts, or check that those `held` still stand. Raises as `Connection.run` does."""
        amounts, sent = request.amounts or (0,) * len(self.rates), time.monotonic()
        ask = {
            "limits": [_describe(rate, amount) for rate, amount in zip(self.rates, amounts, strict=True)],
            "starts": request.starts,
            "holding": held[0].start if held else 0,
            "grace": grace,
            "cooldown": max(0, request.cooldown_until - sent),
            "corrections": [self._describe_correction(correction) for correction in request.corrections],
            "if_void": [self._describe_correction(refund) for refund in refunds(held)],
            **self._known,
        }
        answer = self._connection.run(_SCRIPT, [_KEY + name for name in self._names], json.dumps(ask))
        received, status = time.monotonic(), _text(answer[0])
        if status == "conflict":
            index = int(answer[1]) - 1
            raise SharedRateError(
                f"the shared limit {self._names[index]!r} is in use at {_text(answer[2])!r}, but this queue "
                f"gives it {_signature(self.rates[index])!r}: use one rate everywhere, or another name"
            )
        now, cooldown = float(answer[1]), float(answer[2])
        if status == "booked":
            held = [
                Booking(float(start), grace, amounts, tuple(map(int, rest))) for start, *rest in answer[3:]
            ]
        self._known.update(known_at=now, known_cooldown=cooldown)
        if held:
            self._known["known_start"] = held[-1].start
        return Reply(held, cooldown, now, sent, received)

    def close(self) -> None:
        self._connection.close()

    def _describe_correction(self, fix: Correction) -> dict[str, float]:
        booking = fix.booking
        expiry = booking.start + booking.grace + self.rates[fix.limit].per
        index = booking.entries[fix.limit]
        return {
            "limit": fix.limit + 1,
            "index": index,
            "expiry": expiry,
            "amount": fix.amount,
            "debt": fix.debt,
        }


def _describe(rate: Rate, amount: float) -> dict[str, Any]:
    gap = rate.per / rate.count if rate.evenly_spaced else 0
    return {"rate": _signature(rate), "count": rate.count, "per": rate.per, "gap": gap, "amount": amount}


def _signature(rate: Rate) -> str:
    spacing = "evenly spaced" if rate.evenly_spaced else "in bursts"
    return f"{rate.count} {rate.unit or 'starts'} per {rate.per!r} s, {spacing}"


def _text(reply: bytes | str) -> str:
    """A client may have been told to decode its replies."""
    return reply.decode() if isinstance(reply, bytes) else reply
