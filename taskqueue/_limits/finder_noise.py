"""Is a refusal only chance? Some servers refuse a few calls at any rate, and slowing down does not help."""

FEWEST_APART = 4  # Calls. Refusals that are closer together look like a limit.
SAFE_SHARE = 0.98  # Of the limit. The server has shown that it keeps up with that.
# Cooldowns break up a limit's refusals until they look random too. So with those, only a rate is safe that
# the server kept up on average until a probe met its limit. Each refusal above it weakens the evidence.
FADE_WITH_WAIT = 0.9
RAMP = 1.3  # Times the limit. A rate this far above it is ramping up, and a real limit refuses it often.
EXPECTED = 1.5  # Times as many refusals as there have been strays.
MOST_STRAYS = 3.5  # In excess of the expected number. Chance rarely brings more.
PROOF = 0.5  # One stray is none: the limit may have been set a little too high.
FADE = 0.7  # What is left of the evidence after a probe that met no stray.


class Noise:
    """A *stray* is a lone refusal at a safe rate. Once there have been some, as many again are excused."""

    __slots__ = ("_calls", "_excess", "_has_new_stray", "_kept_up", "_limit", "_spacing", "_strays")

    def __init__(self) -> None:
        self._limit = self._kept_up = 0.0
        self._strays = 0.0
        self._has_new_stray = False
        self._spacing = 100.0  # Calls from one stray to the next.
        self._excess = 0.0  # Refusals beyond the expected number.
        self._calls = 0

    def excuses(self, calls: int, rate: float, *, names_wait: bool) -> bool:
        """Count a refusal, which came after so many accepted calls in all."""
        apart = max(0, calls - self._calls)
        self._calls = calls
        self._excess = max(0.0, self._excess - EXPECTED * apart / self._spacing)
        is_lone = apart >= FEWEST_APART
        is_ramping = rate > RAMP * self._limit and not names_wait
        if is_ramping:  # The last refusal did not stop the first ramp-up, so that one was a stray.
            is_stray = is_lone and apart < calls and not self._limit
        else:
            is_stray = is_lone and rate <= SAFE_SHARE * (self._kept_up if names_wait else self._limit)
        if is_stray:
            self._strays = min(self._strays + 1, MOST_STRAYS + PROOF)
            self._has_new_stray = True
        elif names_wait:
            self._strays *= FADE_WITH_WAIT
        if is_stray or apart > self._spacing:
            self._spacing += (apart - self._spacing) / 5
        allowed = max(0.0, self._strays - PROOF)
        self._excess = min(self._excess, allowed) + 1
        return self._excess <= allowed or (is_ramping and is_lone)

    def limit_measured(self, limit: float, average: float, *, was_probing: bool) -> None:
        # What a server takes at first may be a burst that it has saved up.
        if self._limit and (was_probing or not self._kept_up):
            self._kept_up = average
        self._limit = limit
        if was_probing:
            self._strays *= 1 if self._has_new_stray else FADE
        self._excess = 0.0
        self._has_new_stray = False
