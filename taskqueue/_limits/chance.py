"""Is a refusal a sign of a limit, or only chance? Some servers refuse a few calls however slowly they come.

Such refusals are *noise*. It is measured only on *safe* calls, which the queue did not send in search of a
limit. Just above a limit a server refuses a few calls too, and if those counted as noise, the queue would
learn to overlook the limit.

Whether refusals exceed the noise is a sequential test (a CUSUM). Each refusal adds to the evidence for a
limit, and each accepted call takes from it. The more noise there may be, the less a refusal adds. Where a
limit is expected, a single refusal is believed, unless noise has been proven.
"""

import math

LEAST_NOISE = 0.0005  # Shares of all calls.
MOST_NOISE = 0.4  # If more is clearly refused, it is a limit after all.
EXCESS = 0.15  # The share that a limit is taken to refuse, on top of twice the noise.
STRONG = 8.0  # The logarithm of the odds at which refusals are believed. Half will do if a limit is expected.
EXCUSED = 2  # So many refusals of safe calls prove no noise, since a limit may have fallen.
EXCUSED_AT_FIRST = 4  # Besides those. The first measures of a limit are often too high.
MEMORY = 400  # The share of noise is that of about so many safe calls.


class Chance:
    """Tell it the answer to each call, in the order in which the calls started."""

    def __init__(self) -> None:
        self._evidence = 0.0  # It is infinite from when refusals are believed until a call is accepted.
        self._known_noise = LEAST_NOISE
        self._measure_afresh()

    def _measure_afresh(self) -> None:
        # Both counts fade with `MEMORY`. A few calls are assumed, so that the first ones decide little.
        self._safe_calls = 10.0
        self._safe_refusals = -float(EXCUSED_AT_FIRST)
        self._in_question = 0  # How many of those refusals are part of the evidence.

    @property
    def is_noisy(self) -> bool:
        return self._safe_refusals > EXCUSED

    def accepted(self, is_safe: bool) -> None:
        if is_safe:
            self._measure(0)
        if self._evidence:
            noise = self._noise(0)
            self._evidence += math.log((1 - 2 * noise - EXCESS) / (1 - noise))
            if not 0 < self._evidence < math.inf:
                self._evidence = self._in_question = 0

    def refused(self, is_safe: bool, is_expected: bool, is_unlikely: bool, is_vague: bool) -> bool:
        """Returns whether to believe it. Where a limit `is_unlikely`, noise need not have been proven.

        One that `is_vague`, such as a 502, may come from one dead machine of two. So any share may be noise.
        """
        if is_safe:
            self._measure(1)
            self._in_question += 1
        if self._noise(-EXCUSED_AT_FIRST) >= MOST_NOISE and not is_vague:
            self._measure_afresh()
            self._evidence = math.inf
        noise = self._noise(-EXCUSED_AT_FIRST - 1 if is_unlikely else EXCUSED)
        self._evidence += math.log((2 * noise + EXCESS) / noise)
        if self._evidence < (STRONG / 2 if is_expected else STRONG):
            return False
        # However many refusals it took to show a limit, they prove no noise. But the more noise is proven,
        # the more they count, or heavy noise would be measured too low, and be believed again and again.
        share_not_noise = max(0, 1 - (noise / EXCESS) ** 2)
        self._safe_refusals -= share_not_noise * max(0, self._in_question - EXCUSED)
        self._in_question = 0
        self._evidence = math.inf
        return True

    def has_doubled(self) -> bool:
        """Whether the noise has doubled since this last said so. What was believed until then is in doubt."""
        noise = self._noise(EXCUSED)
        has_doubled = noise > 2 * self._known_noise
        self._known_noise = noise if has_doubled else self._known_noise
        return has_doubled

    def _measure(self, refusals: int) -> None:
        self._safe_calls += 1 - self._safe_calls / MEMORY
        self._safe_refusals += refusals - self._safe_refusals / MEMORY

    def _noise(self, excused: int) -> float:
        return min(max((self._safe_refusals - excused) / self._safe_calls, LEAST_NOISE), MOST_NOISE)
