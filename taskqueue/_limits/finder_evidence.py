"""What a `RateFinder` observes: its own starts, stray refusals, and spells of being refused."""

import math
from typing import NamedTuple

OVERTAKING = 0.02  # seconds within which requests may swap places on their way to the server


class Mark(NamedTuple):
    """One start. Marks sort in the order of their starts."""

    number: int
    at: float
    busy_at: float  # on a clock that stands still while there is no work
    rate: float
    paced: bool


KEEPING_UP = 1.2  # starts this many times further apart than planned still keep up with the rate
TIMER_SLIP = 0.01  # seconds of lateness that a busy timer explains


class Timeline:
    """Numbers the starts, and knows whether they keep up with the rate."""

    def __init__(self) -> None:
        self.starts = 0
        self.last_at = -math.inf
        self.latency = 0.0
        self._busy_at = 0.0
        self._behind = 0.0

    def start(self, now: float, rate: float, paced: bool, held_until: float) -> Mark:
        if self.starts:
            gap = now - self.last_at
            # A slot frees up within one latency, so any longer wait was for want of work.
            self._busy_at += min(gap, max(1 / rate, held_until - self.last_at) + self.latency + TIMER_SLIP)
            # Full slots let starts through in punctual bunches, so lateness is remembered for a latency.
            most_behind = 2 * TIMER_SLIP + (KEEPING_UP - 1) * self.latency
            self._behind = min(max(0.0, self._behind + gap - KEEPING_UP / rate), most_behind)
        self.starts += 1
        self.last_at = now
        return Mark(self.starts, now, self._busy_at, rate, paced and self._behind <= TIMER_SLIP)

    def accepted(self, mark: Mark, now: float) -> None:
        self.latency += (now - mark.at - self.latency) * (0.1 if self.latency else 1)


FEWEST_SAMPLES = 30  # the share of noise is averaged over this many outcomes at first,
MOST_SAMPLES = 200  # and later over this many
NOISE_FADE = 0.0005  # per success, so that a mistaken belief in noise cannot last
LEAST_NOISE = 0.01  # so that even without noise, an old refusal is forgotten
STRAY_STARTS = 4  # refusals closer together than this look like a limit
EARLY_STRAYS = 2  # excused before any limit is known, since a false one would be far too low
MOST_STRAYS = 5  # in excess of the expected number, unless the rate or the share is high
# Cooldowns break up a limit's refusals until they look random too, so these need more proof:
STRAY_SECONDS = 2.0
LEAST_NOISE_WITH_COOLDOWNS = 0.015


class Noise:
    """Excuses the refusals that a server hands out whatever the rate.

    Their share is learnt only at rates that the server was seen to accept, where a limit would refuse none.
    """

    def __init__(self) -> None:
        self._safe_rate = 0.0
        self._share = 0.0
        self._samples = FEWEST_SAMPLES
        self._excess = 0.0  # refusals beyond twice the expected number
        self._last_refused = Mark(0, -math.inf, -math.inf, 0.0, False)

    def accepted(self, mark: Mark) -> None:
        self._share *= 1 - NOISE_FADE
        if self._is_fair_sample(mark):
            self._share -= self._share / self._samples
            self._samples = min(self._samples + 1, MOST_SAMPLES)
        expected = max(LEAST_NOISE, self._share / (1 - self._share))
        self._excess = max(0.0, self._excess - 2 * expected)

    def excuses(self, mark: Mark, cooldown: float) -> bool:
        """Count a refusal, and say whether chance explains it."""
        if cooldown:
            strays = max(0.0, self._share - LEAST_NOISE_WITH_COOLDOWNS) * MOST_SAMPLES
            weight = 1 / MOST_SAMPLES if mark.at - self._last_refused.at > cooldown + STRAY_SECONDS else 0
        else:
            strays = self._share * self._samples if self._safe_rate else EARLY_STRAYS
            weight = 1 / self._samples
        allowed = min(strays, max(MOST_STRAYS, mark.rate * OVERTAKING, self._share * MOST_SAMPLES / 2))
        if self._is_fair_sample(mark):
            self._share += (1 - self._share) * weight
        self._last_refused = max(self._last_refused, mark)
        self._excess = min(self._excess, allowed) + 1
        return self._excess <= allowed

    def measured(self, accepted_rate: float) -> None:
        self._safe_rate = accepted_rate
        self._excess = 0.0

    def _is_fair_sample(self, mark: Mark) -> bool:
        return mark.rate <= self._safe_rate and abs(mark.number - self._last_refused.number) >= STRAY_STARTS


SHUT_SHARE = 0.8  # of starts refused; not 1, since answers arrive out of order
KNOCK_SHARE = 0.4  # while the server is shut, wait this share of the time so far between starts
LONGEST_KNOCK = 5.0
HOPELESS = 120.0  # after this many seconds, knock briskly, so that a doomed batch comes to an end
HOPELESS_KNOCK = 0.2


class Spell:
    """A run of refusals. It lasts until a later start is accepted."""

    def __init__(self, first: Mark) -> None:
        self.first = self.last = first
        self.cooldown = 0.0  # the longest that the server asked for
        self.cooldown_ends = -math.inf
        self.knock = 0.0  # seconds between starts once the server seems shut, and until then 0
        self._refusals = 0
        self._earliest_end = first.at + OVERTAKING

    def refused(self, mark: Mark, now: float, cooldown: float) -> None:
        self._refusals += 1
        self.last = max(self.last, mark)
        if cooldown:
            if not self.cooldown:
                self._earliest_end = now + cooldown
            self.cooldown = max(self.cooldown, cooldown)
            self.cooldown_ends = max(self.cooldown_ends, now + cooldown)
        length = self.last.busy_at - self.first.busy_at
        shut = self._refusals >= SHUT_SHARE * (self.last.number - self.first.number + 1)
        # A spell shorter than a round trip may be over by the time we hear of it.
        if shut and length > now - mark.at:
            self.knock = min(KNOCK_SHARE * length, LONGEST_KNOCK) if length < HOPELESS else HOPELESS_KNOCK

    def is_ended_by(self, accepted: Mark) -> bool:
        return accepted.at >= self._earliest_end

    def seconds_lost(self, end: Mark) -> float:
        """How long starts were held back, beyond their usual spacing."""
        if not (self.knock or self.cooldown):
            return 0.0
        return max(0.0, end.busy_at - self.first.busy_at - 1 / self.first.rate)
