"""Is a refusal only chance? Some servers refuse a few calls at any rate, and slowing down does not help."""

FEWEST_APART = 4  # Calls. Refusals that are closer together look like a limit.
SAFE_SHARE = 0.98  # Of the limit. Up to here, the server has shown that it keeps up.
FIRST_STRAYS = 2  # Excused before any limit is known, since a false one would be far too low.
MOST_STRAYS = 4  # In excess of the expected number. Chance rarely brings more.
PROOF = 0.5  # One stray is none: the limit may have been set a little too high.
FADE = 0.7  # What is left of the evidence after a probe that met no stray.


class Noise:
    """A *stray* is a lone refusal at a safe rate. Once there have been some, as many again are excused."""

    __slots__ = ("_calls", "_excess", "_has_new_stray", "_spacing", "_strays")

    def __init__(self) -> None:
        self._strays = 0.0
        self._has_new_stray = False
        self._spacing = 100.0  # Calls from one stray to the next.
        self._excess = 0.0  # Refusals beyond twice the expected number.
        self._calls = 0

    def excuses(self, calls: int, share_of_limit: float | None, names_wait: bool) -> bool:
        """Count a refusal. `calls` were accepted so far, and the rate is that share of the limit, if any."""
        apart, self._calls = max(0, calls - self._calls), calls
        self._excess = max(0.0, self._excess - 2 * apart / self._spacing)
        is_stray = apart >= FEWEST_APART and share_of_limit is not None and share_of_limit <= SAFE_SHARE
        if is_stray:
            self._strays, self._has_new_stray = min(self._strays + 1, MOST_STRAYS + PROOF), True
        if is_stray or apart > self._spacing:
            self._spacing += (apart - self._spacing) / 5
        if share_of_limit is None:
            allowed = 0.0 if names_wait else FIRST_STRAYS
        else:
            allowed = max(0.0, self._strays - PROOF)
        self._excess = min(self._excess, allowed) + 1
        return self._excess <= allowed

    def limit_measured(self, *, was_probing: bool) -> None:
        if was_probing and not self._has_new_stray:
            self._strays *= FADE
        self._excess, self._has_new_stray = 0.0, False
