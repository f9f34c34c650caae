"""How many calls should be in flight? Three small estimators each see one side of that.

A call's *level* is the number that were in flight once it had started, itself included.
"""

import math
from collections import deque
from itertools import islice

from .._time.clock import NEVER

FIRST_SLOTS = 32  # The size of pool that people choose by hand, so a short job is no slower than theirs.


class CapDetector:
    """Do refusals follow the number in flight?

    They do if two in a row stand above the accepted calls: this one above the recent calls, and the
    one before it above those since. Under a rate, it is time that lets a call in, at any level.
    """

    __slots__ = ("_levels", "_refused_level", "since_refusal")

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

    __slots__ = ("_failed_level", "_rest", "is_confirmed", "known", "lowered_at", "slots", "step")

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
        if slots < NEVER and slots <= self.slots:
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


class Round:
    """The durations of some calls that started at about one level. Logarithms tame their long tail."""

    __slots__ = ("awaited", "count", "room", "squares", "total")

    def __init__(self, size: int) -> None:
        self.room = size
        self.awaited = size - size // 5  # It would take too long to wait for the slowest.
        self.count = 0
        self.total = self.squares = 0.0


class QueueEstimator:
    """Do more slots bring more successes, or only a longer queue?

    By Little's law it is the queue if calls then take longer. So each round of calls that fill the slots is
    compared with the quickest. Calls can also just get slower, which shows when fewer slots do not help.
    """

    GROW_BELOW = 1.4  # Times the quickest. Chance explains that much.
    HALVE_ABOVE = 2.2  # Then half as many still keep the server's workers busy.
    HELPED = 1.4  # Halving a queue makes calls twice as quick. This is halfway there.
    # The quickest round may have queued too. Halving for one round in so many costs 3% at most.
    ROUNDS_TO_RECHECK = 12
    PRECISION = 0.12  # Of a round's mean. The more that calls differ, the more of them that takes,
    FEWEST_CALLS = 12
    MOST_CALLS = 200
    FIRST_CALLS = 4  # but only the very first ones are sure to meet no queue.
    # A small server may time out before a call that fills the slots ends. An early round warns of that.
    EARLY_LEVEL = 10
    EARLY_CALLS = 6
    JITTER = 0.005  # Seconds. Differences below this come from our own threads.

    def __init__(self, most: int) -> None:
        self.slots = min(FIRST_SLOTS, most)
        self.quickest = NEVER  # Seconds that a call takes when it meets no queue.
        self.stretch = 1.0  # How many times longer the calls of the last round took.
        self._fewest = 1
        self.most = most
        self._server: object = None
        self._first = Round(self.FIRST_CALLS)
        self._round = Round(self.FEWEST_CALLS)
        self._early: Round | None = Round(self.EARLY_CALLS)
        self._before_cut = NEVER
        self._rounds_held = 0

    def join(self, level: int, slots: float) -> Round | None:
        """The round that a call which starts now is part of. `slots` is the cap in force."""
        if self._first.room:
            chosen = self._first
        elif level >= 0.9 * slots:
            chosen = self._round
        elif level >= self.EARLY_LEVEL and self._early:
            chosen = self._early
        else:
            return None
        if not chosen.room:
            return None
        chosen.room -= 1
        return chosen

    def restart(self, slots: float) -> None:
        """Something else has lowered the slots, so this round no longer speaks for them."""
        self.slots = math.ceil(min(self.slots, slots))
        self._round = Round(self.FEWEST_CALLS)
        self._early = None
        self.stretch = 1.0

    def ended(self, joined: Round, seconds: float | None, slots: float, server: object) -> None:
        """`seconds` is `None` unless the call succeeded. `server` tells one that was called from another."""
        if seconds is None:
            joined.room += 1
            return
        if self._server is not None and server != self._server:
            # Servers differ in speed, and a queue at one is no reason to starve the others.
            self._fewest = min(FIRST_SLOTS, self.most)
        self._server = server
        value = math.log(seconds + self.JITTER)
        joined.count += 1
        joined.total += value
        joined.squares += value * value
        if joined.count != joined.awaited:
            return
        mean = joined.total / joined.count
        variance = max(0.0, joined.squares / joined.count - mean * mean)
        # A round that was quick by luck must not make all later ones look slow.
        at_most = math.exp(mean + math.sqrt(variance / (joined.count - 1)))
        self.quickest = min(self.quickest, at_most)
        if joined is self._early and math.exp(mean) > self.HALVE_ABOVE * self.quickest:
            self.restart(max(self.slots / 2, self._fewest))
        elif joined is self._round:
            self._early = None
            before = self.slots
            self._decide(math.exp(mean), at_most, slots)
            size = max(self.FEWEST_CALLS, variance / self.PRECISION**2)
            is_growing = slots == before < self.slots
            if not is_growing:  # Then there is time for a larger sample.
                size = max(size, min(slots, self.slots))
            self._round = Round(int(min(size, self.MOST_CALLS)))

    def _decide(self, seconds: float, at_most: float, slots: float) -> None:
        if seconds * self.HELPED > self._before_cut:
            self.quickest = at_most
        self.stretch = max(1.0, seconds / self.quickest)
        self._before_cut = NEVER
        if self.stretch < self.GROW_BELOW:
            self.slots = min(max(self.slots, round(2 * slots / self.stretch)), self.most)
        elif self.stretch > self.HALVE_ABOVE or self._rounds_held >= self.ROUNDS_TO_RECHECK:
            self.slots = max(math.ceil(slots / 2), self._fewest)
            self._before_cut = seconds
            self._rounds_held = 0
        else:
            self._rounds_held += 1
