"""Is a failure a sign of a limit, or of trouble? The finder must learn nothing from trouble.

1. A sign that is not plain means trouble for a while, once a call that went alone has met one that no
   limit would give.
2. A server that has lately shown its rate by one sign does not also show it by a vaguer one.
3. A limit refuses promptly. Late refusals count only from calls that began after the first of them came.
"""

from enum import IntEnum

from .._time.clock import NEVER
from .._values.outcome import Kind, Outcome

USUAL_ROUND_TRIP = 0.5  # Seconds. What a call takes beyond this is the server's work, which a refusal skips.
LATELY = 60.0  # Seconds for which any of this is remembered.

OVERLOAD = (Kind.TIMED_OUT, Kind.UNREACHABLE)


class Sign(IntEnum):
    """From the vaguest to the plainest."""

    OVERLOAD = 0  # A timeout, or a gateway's error.
    BARE_503 = 1
    PLAIN = 2


def sign_of(outcome: Outcome) -> Sign:
    if outcome.kind in OVERLOAD:
        return Sign.OVERLOAD
    return Sign.BARE_503 if outcome.status == 503 and not outcome.wait else Sign.PLAIN


def may_be_sickness(outcome: Outcome, success_takes: float, may_be_a_window: bool) -> bool:
    """Some servers limit calls with a 5xx, but those answer, and do not first spend time on the work.

    A run of bad items may get a 502 or a 504 too. Unlike a window, it lets few calls through between spells.
    """
    is_prompt = outcome.status is not None and outcome.duration <= max(USUAL_ROUND_TRIP, success_takes / 2)
    may_be_bad_items = outcome.kind in OVERLOAD and not may_be_a_window
    return may_be_bad_items or not is_prompt


class Trouble:
    __slots__ = ("_late_refusal_at", "_late_refusals_began", "_seen_at", "_sick_until")

    def __init__(self) -> None:
        self._sick_until = [-NEVER] * len(Sign)
        self._seen_at = [-NEVER] * len(Sign)  # On the clock that stands still while there is no work.
        self._late_refusals_began = -NEVER
        self._late_refusal_at = -NEVER

    def note_lone_failure(self, sign: Sign, now: float) -> None:
        self._sick_until[sign] = now + LATELY

    def is_sick(self, sign: Sign, now: float) -> bool:
        return now < self._sick_until[sign]

    def note_refusal(self, sign: Sign, busy_at: float) -> None:
        self._seen_at[sign] = busy_at

    def has_plainer_sign(self, sign: Sign, busy_at: float) -> bool:
        return any(busy_at < at + LATELY for at in self._seen_at[sign + 1 :])

    def may_be_a_blip(self, started_at: float, now: float) -> bool:
        """For a late refusal."""
        if now - self._late_refusal_at > LATELY:
            self._late_refusals_began = now
        self._late_refusal_at = now
        return started_at < self._late_refusals_began
