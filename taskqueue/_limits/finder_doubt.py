"""Does slowing down help? Under a real limit, the server accepts as many calls as before, and refuses fewer.

A server in trouble refuses many at any rate, so it accepts ever fewer. The rate then goes back to what it
was. It stays at least there for a while, as long as that does get more calls accepted.
"""

from typing import NamedTuple

from .._time.clock import NEVER

CLEAR_CHANGE = 1.3  # In the calls accepted a second. Chance explains less.
FALLS_TO_DOUBT = 3  # In a row. Two may come as a bucket spends what it had saved up.
MANY_REFUSED = 0.25  # A rate that keeps near a real limit has far fewer refused.
SHORTEST_FLOOR = 60.0  # Seconds,
FLOOR_PER_SECOND_LOST = 4  # or so many times as long as the falls took, if that is longer.


class Spell(NamedTuple):
    """One spell of refusals, with the time since the last."""

    at: float
    rate: float  # That at which the refusals came.
    average: float  # The calls accepted a second.
    was_probing: bool  # The rate was above the limit, where refusals are to be expected.
    refused_share: float
    is_refuted: bool  # The last limit is known to have been none.


class Doubt:
    __slots__ = ("_falls", "_floor_until", "_lowest", "_rate_before", "_since")

    def __init__(self) -> None:
        self._falls = 0
        self._lowest = NEVER  # The fewest calls accepted a second, over those falls.
        self._rate_before = 0.0
        self._since = 0.0
        self._floor_until = -NEVER

    def floor(self, spell: Spell) -> float:
        """Returns the rate to go back to, or 0 if the spell is to be believed."""
        if not spell.average:  # Nothing could fall below that.
            return 0.0
        if spell.at < self._floor_until and spell.average > CLEAR_CHANGE * self._lowest:
            return self._rate_before
        has_fallen = CLEAR_CHANGE * spell.average < self._lowest
        are_few_refused = spell.refused_share < MANY_REFUSED
        is_as_expected = spell.was_probing and are_few_refused and not (has_fallen or spell.is_refuted)
        if is_as_expected or self._floor_until > -NEVER or not self._rate_before:
            self._begin(spell.average, spell.rate, spell.at)
            return 0.0
        if has_fallen:
            self._falls += 1
            self._lowest = spell.average
        if self._falls < FALLS_TO_DOUBT and not spell.is_refuted:
            return 0.0
        self._floor_until = spell.at + max(SHORTEST_FLOOR, FLOOR_PER_SECOND_LOST * (spell.at - self._since))
        return self._rate_before

    def _begin(self, average: float, rate: float, at: float) -> None:
        self._falls = 0
        self._lowest = average
        self._rate_before = rate
        self._since = at
        self._floor_until = -NEVER
