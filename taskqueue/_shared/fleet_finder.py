"""Finding one rate for many processes. One of them at a time gives everyone's reports to an ordinary finder.

The store collects the reports, and keeps what that process last found for all to go by.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._limits.finder import Finder
from .._limits.interface import ONE_START, Cost, Found, Permit
from .._time.clock import NEVER
from .._values.outcome import Kind, Outcome

STARTED = "started"
REFUNDED = "refunded"
UNKNOWN = "unknown"  # Its end says nothing about the server.
_MOST_UNDER_WAY = 10_000  # A process that is killed never reports its ends.


class Pace(NamedTuple):
    rate: float
    gap: float
    limit: float


@dataclass
class _OneStart:
    cost: Cost
    priority = 0.0
    is_call = False
    is_borrowing = False
    is_probe = False
    expects_refund = False
    key = None
    parent = None


class _Nobody:
    """Each process tells its own queue of a change, when it reads that from the store."""

    def rate_changed(
        self, old: float, new: float, period: float, hook: Callable[[Any], object] | None
    ) -> None:
        pass


def report_of(start: str, outcome: Outcome | None, duration: float, is_refused: bool) -> list[Any]:
    """`start` is the store's time for it."""
    if outcome is None:
        return [start, UNKNOWN]
    return [start, outcome.kind.name, duration, is_refused, outcome.wait or 0, outcome.status or 0]


class FleetFinder:
    def __init__(self, most: float, known: Pace) -> None:
        nobody: Any = _Nobody()
        self._finder = Finder(nobody, most, None)
        self._finder.recall(Found(known.rate, known.limit, NEVER))
        self._under_way: dict[str, Permit] = {}

    def pace(self) -> Pace:
        found = self._finder.status().found
        assert found is not None and found.rate is not None
        return Pace(found.rate, self._finder.gap, found.rate_limit)

    def hear(self, start: str, what: str, *details: Any) -> None:
        finder = self._finder
        at = float(start)
        if what == STARTED:
            self._under_way[start] = finder.take(_OneStart(ONE_START), at)
            if len(self._under_way) > _MOST_UNDER_WAY:
                self.hear(next(iter(self._under_way)), UNKNOWN)
        elif (permit := self._under_way.pop(start, None)) is not None:
            if what == REFUNDED:
                finder.refund(permit, at)
            outcome = self._outcome_of(what, *details) if details else None
            finder.finish(permit, outcome, at + outcome.duration if outcome else at)
            finder.release(permit, at)

    def _outcome_of(self, kind: str, duration: float, is_refused: bool, wait: float, status: int) -> Outcome:
        refused_by = [self._finder] if is_refused else []
        return Outcome(
            Kind[kind], duration=duration, refused_by=refused_by, wait=wait or None, status=status or None
        )
