"""Finding the most calls that a server takes at once, from the levels at which calls fail.

A call's *level* is the number that were in flight once it had started, itself included.
"""

from collections import deque
from itertools import islice

from .._time.clock import NEVER


class CapDetector:
    """Do refusals follow the number in flight?

    They do if two in a row stand above the accepted calls: this one above the recent calls, and the
    one before it above those since. Under a rate, it is time that lets a call in, at any level.
    """

    RECENT_TURNS = 4  # Of all the slots. Over less, any rise in the level would look like a new height.
    FEWEST_CALLS = 32
    MOST_CALLS = 1024
    EXCEPTIONS = 0.2  # Calls in transit count for us and not for the server, which blurs the line.

    def __init__(self) -> None:
        self._levels: deque[int] = deque(maxlen=self.MOST_CALLS)
        self._refused_level = self.since_refusal = 0

    def accepted(self, level: int) -> None:
        self._levels.append(level)
        self.since_refusal += 1

    def explains(self, level: int) -> bool:
        previous = self._refused_level
        since = self.since_refusal
        if not since and level < previous:
            return False  # Fewer in flight did not help.
        self._refused_level = level
        self.since_refusal = 0
        recent = max(self.FEWEST_CALLS, self.RECENT_TURNS * level)
        return self._is_above(previous, since) and self._is_above(level, recent)

    def _is_above(self, level: int, calls: int) -> bool:
        accepted = list(islice(reversed(self._levels), calls))
        return level > 1 and sum(each >= level for each in accepted) <= self.EXCEPTIONS * len(accepted)


class Ceiling:
    """How many may be in flight, given the levels at which calls have failed?

    It is tested by raising it in steps that double. The first test comes soon. If that fails at the same
    level, the ceiling is confirmed, and it rests until enough calls have passed to make up for the failures.
    """

    CALLS_PER_FAILURE = 100  # So tests waste about one call in a hundred,
    LONGEST_REST = 60  # but a cap that has risen is found within this many turns of all the slots.
    SAME_LEVEL = 0.2  # A test may get this share further by chance.

    def __init__(self) -> None:
        self.slots = self.known = NEVER  # With the steps of a test, and without.
        self.step = 0
        self.is_confirmed = False
        self._failed_level = 0
        self.lowered_at = -NEVER
        self._rest = 0.0

    def is_news(self, started_at: float) -> bool:
        """Whether a call that started then has tested the ceiling as it is now."""
        return started_at >= self.lowered_at

    def failed(self, level: int, slots: float, started_at: float, now: float, calls_lost: float = 1) -> None:
        """A call has failed at `level`, so there should be no more than `slots`."""
        if self.is_news(started_at):
            before = self._failed_level
            self.is_confirmed = self.known < level <= 1 + (1 + self.SAME_LEVEL) * before
            self._failed_level = level
            self.lowered_at = now
            self._rest = 0
        if slots <= self.slots:
            self.slots = self.known = max(1, slots)
            self.step = 0
        if self.is_confirmed:
            longest = max(self.CALLS_PER_FAILURE, self.LONGEST_REST * self.slots)
            self._rest = min(self._rest + self.CALLS_PER_FAILURE * calls_lost, longest)

    def passed(self, level: float) -> None:
        self._rest -= 1
        if self._rest < 0 and level >= self.slots:
            self.step = 2 * self.step or 1
            self.slots += self.step
