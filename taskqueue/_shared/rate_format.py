"""What a store is told about a limit, and what it answers."""

import json
import math
from typing import Any, NamedTuple

from .._limits.automatic import AutoRate
from .._limits.fixed import Rate
from .fleet_finder import Pace
from .store import SharedRateError, text

_UNLIMITED = 2**53


class Reservation(NamedTuple):
    """One start that the server has set aside for us."""

    opens: float  # It may be used from this time until `expires`, by the queue's clock.
    expires: float
    ends: float  # The server's time for `expires`, from which it counts the window.
    is_call: bool
    amounts: tuple[float, ...]  # What it is charged, for each limit.
    entries: tuple[int, ...]  # Where that stands in each limit's log.
    start: str  # The server's time for it, by which an automatic rate's reports know it.


class Answer(NamedTuple):
    """Times are the server's."""

    now: float
    cooldown_ends: float
    ask_again_at: float  # If nothing was reserved.
    pace: Pace | None  # Of the automatic limit.
    reports: list[list[Any]] | None  # Everyone's, if it is for us to find that.
    starts: list[tuple[str, tuple[int, ...]]]  # For each reservation: its time and entries.


def key_of(name: str, rate: Rate | AutoRate, counts_requests: bool) -> str:
    if isinstance(rate, AutoRate):
        return f"taskqueue:auto:v1:{name}"
    return f"taskqueue:sent:v1:{name}" if counts_requests else f"taskqueue:v1:{name}"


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
    now, cooldown_ends, ask_again_at = map(float, answer[:3])
    reports: Any
    pace, reports = json.loads(answer[3]) if answer[3] else (None, False)
    starts = [(text(start), tuple(entries)) for start, *entries in answer[4:]]
    # Lua writes an empty list as an object.
    return Answer(
        now,
        cooldown_ends,
        ask_again_at,
        pace and Pace(*pace),
        None if reports is False else list(reports),
        starts,
    )
