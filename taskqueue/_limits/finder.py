"""Finds a rate limit that nobody stated, and follows it when it moves.

A saturated server accepts exactly its limit, so the limit can be measured. The rate is always a little under
the believed limit plus a probe, and goes round three phases:

1. Probe: successes double the probe, again and again, until the server refuses.
2. Wait: the rate stands still until the server accepts again. While it stays shut, starts grow sparse.
3. Measure: what it accepted since the last measurement revises the belief, and the probe begins anew.

The first ramp-up is the same probe, on top of a limit of 0.
"""

import math

from .finder_belief import Belief, Measurement
from .finder_evidence import Mark, Noise, Spell, Timeline

FIRST_RATE = 10.0
HIGHEST_RATE = 1e6
SMALLEST_STEP = 0.01  # of the rate, since each change calls a user's hook

# Shares of the limit.
CRUISE = 0.98
FIRST_PROBE = 0.003
BOLD_PROBE = 0.1  # a probe that gets this far suggests that the limit rose, and speeds up
HEAD_START = 0.08  # of a rise goes into the next probe, as more may follow

# The time in which the probe doubles. About five doublings lie between one refusal and the next.
QUICKEST_DOUBLING = 0.25
SLOWEST_DOUBLING = 20.0
ROUND_TRIPS_PER_DOUBLING = 1.5
SUCCESSES_PER_DOUBLING = 16
PROBE_COSTS_PER_DOUBLING = 7
MOST_DOUBLINGS_PER_SUCCESS = 0.4

SHORTEST_SPAN = 0.25  # a measurement takes this many seconds, and either
ENOUGH_STARTS = 10  # this many starts
ENOUGH_REFUSALS = 5  # or this many refusals
OUTAGE = 70.0  # a server shut for longer than this is down, which says nothing about its limit
ROUNDING = 0.95  # Retry-After is rounded up to whole seconds, so about this much of it was not needed


class RateFinder:
    """Chooses a rate from the outcomes of starts. The caller spaces the starts and obeys cooldowns."""

    def __init__(self, ceiling: float | None) -> None:
        self._ceiling = HIGHEST_RATE if ceiling is None else ceiling
        self.rate = min(FIRST_RATE, self._ceiling)  # starts per second
        self.hold_until = -math.inf  # start nothing before this time

        self._belief = Belief()
        self._timeline = Timeline()
        self._noise = Noise()
        self._probe = self.rate
        self._probe_after = 0  # starts up to this number belong to an earlier probe
        self._spell: Spell | None = None
        self._span_start: Mark | None = None  # the measurement in progress runs from here
        self._span_refusals = 0

    def started(self, now: float, paced: bool) -> Mark:
        """Note a start, and return the mark to give to `ended`. `paced`: only the rate held it back."""
        cooldown_ends = self._spell.cooldown_ends if self._spell else -math.inf
        mark = self._timeline.start(now, self.rate, paced, max(self.hold_until, cooldown_ends))
        if self._span_start is None:
            self._span_start, self._span_refusals = mark, 0
        self._update_hold()
        return mark

    def ended(self, mark: Mark, now: float, refused: bool | None, retry_after: float | None) -> None:
        """Note an outcome. `refused` is `None` where it tells nothing about the server."""
        if refused is None or self._span_start is None or mark.number < self._span_start.number:
            return
        if refused:
            self._refused(mark, now, retry_after or 0.0)
        else:
            self._accepted(mark, now, self._span_start)
        self._update_hold()

    def interrupt(self) -> None:
        """Drop the measurement in progress, and keep the rate."""
        self._span_start = self._spell = None
        self._update_hold()

    def _refused(self, mark: Mark, now: float, cooldown: float) -> None:
        self._span_refusals += 1
        if self._noise.excuses(mark, cooldown) and self._spell is None:
            return
        self._spell = self._spell or Spell(mark)
        self._spell.refused(mark, now, cooldown)

    def _accepted(self, mark: Mark, now: float, span_start: Mark) -> None:
        self._timeline.accepted(mark, now)
        self._noise.accepted(mark)
        if self._spell is None:
            if mark.paced and mark.number > self._probe_after and self.rate < self._ceiling:
                self._grow_probe(mark)
        elif self._spell.is_ended_by(mark):
            # Refusals often come back sooner than successes, and all those counted must lie in the span.
            self._end_spell(self._spell, span_start, max(mark, self._spell.last))
            self._spell = None

    def _grow_probe(self, mark: Mark) -> None:
        # Each success stands for the time between two starts, so idle time raises nothing.
        self._probe *= 2 ** min(1 / (mark.rate * self._doubling_time()), MOST_DOUBLINGS_PER_SUCCESS)
        self._update_rate()

    def _doubling_time(self) -> float:
        """Long enough to hear of an overshoot before it grows, and to pay for one only rarely."""
        limit, cost = self._belief.limit, self._belief.probe_cost
        # A server that has shut us out may count by the second, and so takes that long to object.
        feedback = max(self._timeline.latency, min(cost, 1.0))
        quickest = max(QUICKEST_DOUBLING, ROUND_TRIPS_PER_DOUBLING * feedback)
        if not limit:
            return quickest
        thrifty = max(SUCCESSES_PER_DOUBLING / limit, PROBE_COSTS_PER_DOUBLING * cost, self._belief.window)
        boldness = 1 + self._probe / (BOLD_PROBE * limit)
        return max(quickest, min(thrifty, SLOWEST_DOUBLING) / boldness)

    def _end_spell(self, spell: Spell, start: Mark, end: Mark) -> None:
        before = self._belief.limit
        if not before or self._is_long_enough(spell, start, end):
            seen = self._measure(spell, start, end)
            if seen.accepted_rate > 0 and seen.seconds_lost <= OUTAGE and self._belief.revise(seen):
                self._noise.measured(seen.accepted_rate)
            self._span_start, self._span_refusals = end, 0

        limit = self._belief.limit
        rise = 0.0 if before and spell.cooldown else limit - before  # not worth another cooldown
        self._probe = max(FIRST_PROBE * limit, HEAD_START * rise) if limit else FIRST_RATE
        self._probe_after = self._timeline.starts
        self._update_rate()

    def _is_long_enough(self, spell: Spell, start: Mark, end: Mark) -> bool:
        seconds = end.busy_at - start.busy_at
        if seconds < max(SHORTEST_SPAN, self._belief.window):
            return False
        starts = end.number - start.number
        return starts >= ENOUGH_STARTS or self._span_refusals >= ENOUGH_REFUSALS or spell.cooldown >= 1

    def _measure(self, spell: Spell, start: Mark, end: Mark) -> Measurement:
        seconds = end.busy_at - start.busy_at
        needed = max(seconds - (ROUNDING if spell.cooldown >= 1 else 0.0), 1 / HIGHEST_RATE)
        accepted = end.number - start.number - self._span_refusals
        seconds_lost = spell.seconds_lost(end)
        unavoidable = 1 + 2 * self._timeline.latency if spell.cooldown else 0.0
        return Measurement(
            seconds=seconds,
            accepted_rate=min(accepted / needed, spell.first.rate),
            refused_rate=spell.first.rate,
            seconds_lost=seconds_lost,
            cooled_down=spell.cooldown > 0,
            shut_long=seconds_lost > unavoidable + SHORTEST_SPAN,
        )

    def _update_rate(self) -> None:
        rate = min(CRUISE * self._belief.limit + self._probe, self._ceiling)
        if rate == self._ceiling or abs(rate - self.rate) >= SMALLEST_STEP * self.rate:
            self.rate = rate

    def _update_hold(self) -> None:
        knock = self._spell.knock if self._spell else 0.0
        self.hold_until = self._timeline.last_at + knock if knock else -math.inf
