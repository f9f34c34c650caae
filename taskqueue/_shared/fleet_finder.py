"""Finding one rate for many processes. One of them at a time gives everyone's reports to an ordinary finder.

The store collects the reports, and keeps what that process last found for all to go by.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from .._limits.finder import Finder
from .._limits.interface import ONE_START, Limiter, Permit
from .._time.clock import NEVER
from .._values.outcome import Kind, Outcome

STARTED = "started"
REFUNDED = "refunded"
UNKNOWN = "unknown"  # Its end says nothing about the server.
_VAGUE = 503
_MOST_UNDER_WAY = 10_000  # A process that is killed never reports its ends.
# The reports say nothing of a job, so the finder is shown the plainest.
_PLAIN_JOB = SimpleNamespace(
    cost=ONE_START, priority=0.0, key=None, is_block=False, is_borrowing=False, parent=None
)


class Pace(NamedTuple):
    rate: float
    gap: float
    limit: float


class _Nobody:
    """Stands in for the finder's queue."""

    latest_wait = NEVER  # The reports do not say, so a backlog is assumed.

    def rate_changed(
        self, old: float, new: float, period: float, hook: Callable[[Any], object] | None
    ) -> None:
        """Each process tells its own queue of a change, when it reads that from the store."""


def report_of(start: str, outcome: Outcome | None, duration: float, limiter: Limiter) -> list[Any]:
    """`start` is the store's time for it."""
    if outcome is None or outcome.doubt:
        return [start, UNKNOWN]
    # Stored reports have an HTTP status. The finder asks only if there is one, and if it is 503.
    status = _VAGUE if outcome.is_vague else int(outcome.is_answered)
    return [start, outcome.kind.name, duration, limiter in outcome.refused_by, outcome.wait or 0, status]


class FleetFinder:
    def __init__(self, most: float, known: Pace) -> None:
        self._finder = Finder(cast(Any, _Nobody()), most, finds_cap=False)
        self._finder.recall(known.rate, known.limit)
        self._under_way: dict[str, Permit] = {}

    def pace(self) -> Pace:
        estimator = self._finder.pace
        return Pace(estimator.rate, estimator.gap, estimator.limit)

    def hear(self, start: str, what: str, *details: Any) -> None:
        finder = self._finder
        at = float(start)
        if what == STARTED:
            self._under_way[start] = finder.take(_PLAIN_JOB, at)
            if len(self._under_way) > _MOST_UNDER_WAY:
                self.hear(next(iter(self._under_way)), UNKNOWN)
        elif (permit := self._under_way.pop(start, None)) is not None:
            if what == REFUNDED:
                finder.refund(permit, at)
            outcome = self._outcome_of(what, *details) if details else None
            finder.finish(permit, outcome, at + outcome.duration if outcome else at)
            finder.release(permit, at)

    def _outcome_of(self, kind: str, duration: float, is_refused: bool, wait: float, status: int) -> Outcome:
        outcome = Outcome(Kind[kind], duration=duration)
        outcome.refused_by = [self._finder] if is_refused else []
        outcome.wait = wait or None
        outcome.is_answered = status > 0
        outcome.is_vague = status == _VAGUE
        return outcome
