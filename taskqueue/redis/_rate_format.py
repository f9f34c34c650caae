"""What `rate.lua` is told about a limit, and what it answers."""

import math
from typing import Any, NamedTuple

from .._limits.automatic import AutoRate
from .._limits.fixed import Rate
from ._server import SharedRateError, text

_UNLIMITED = 2**53


class Reservation(NamedTuple):
    """One start that the server has set aside for us."""

    opens: float  # It may be used from this time until `expires`, by the queue's clock.
    expires: float
    ends: float  # The server's time for `expires`, from which it counts the window.
    is_call: bool
    amounts: tuple[float, ...]  # What it is charged, for each limit.
    entries: tuple[int, ...]  # Where that stands in each limit's log.
    sample: str  # What an automatic rate wants back with the outcome.


class Answer(NamedTuple):
    """Times are the server's."""

    now: float
    cooldown_ends: float
    ask_again_at: float  # If nothing was reserved.
    found_rate: float  # Of the automatic limit, or 0.
    starts: list[tuple[float, str, tuple[int, ...]]]  # For each reservation: its time, sample and entries.


def key_of(name: str, rate: Rate | AutoRate) -> str:
    return f"taskqueue:auto:v1:{name}" if isinstance(rate, AutoRate) else f"taskqueue:v1:{name}"


def describe(rate: Rate | AutoRate) -> dict[str, Any]:
    if isinstance(rate, AutoRate):
        # The window only holds `max`. The script sets the gap.
        count = math.ceil(rate.max) if rate.max else _UNLIMITED
        per = count / rate.max if rate.max else 0
        return {"rate": "auto", "count": count, "per": per, "ceiling": rate.max or _UNLIMITED}
    spacing = "evenly spaced" if rate.evenly_spaced else "in bursts"
    return {
        # This text is stored and compared, so every release must write it alike.
        "rate": f"{rate.count} {rate.unit or 'starts'} per {rate.per!r} s, {spacing}",
        "count": rate.count,
        "per": rate.per,
        "gap": rate.per / rate.count if rate.evenly_spaced else 0,
    }


def parse_answer(answer: Any, rates: dict[str, Rate | AutoRate]) -> Answer:
    if text(answer[0]) == "conflict":
        name = list(rates)[answer[1] - 1]
        raise SharedRateError(
            f"the shared limit {name!r} is in use at {text(answer[2])!r}, but this queue gives it "
            f"{describe(rates[name])['rate']!r}: use one rate everywhere, or another name"
        )
    now, cooldown_ends, ask_again_at, found_rate = map(float, answer[:4])
    starts = [(float(start), text(sample), tuple(entries)) for start, sample, *entries in answer[4:]]
    return Answer(now, cooldown_ends, ask_again_at, found_rate, starts)
