"""How an `AdaptiveRate` moves: an observation in, a decision out."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

from .._support import checks


@dataclass(frozen=True)
class Observation:
    """What one interval showed.

    Attributes:
        current_rate: Starts per interval, as it stands.
        min_rate: The `min` of the `AdaptiveRate`.
        max_rate: Its `max`.
        error_count: Rate errors since the last decision.
        error_threshold: Its `errors_per_interval`.
        has_pending_work: Whether any task is waiting.
        was_backed_off: Whether this interval, or the one before, was skipped.
    """

    current_rate: int
    min_rate: int
    max_rate: int
    error_count: int
    error_threshold: int
    has_pending_work: bool
    was_backed_off: bool


@dataclass(frozen=True)
class Decision:
    """The next rate, which is then clamped to `min..max`, and whether to ask to skip an interval."""

    next_rate: int
    back_off: bool = False


Strategy: TypeAlias = Callable[[Observation], Decision]


def linear(seen: Observation) -> Decision:
    """One start fewer after too many errors, one more after a clean interval with work waiting."""
    return _step(seen, lower=seen.current_rate - 1, higher=seen.current_rate + 1)


def aimd(increase_by: int = 1, decrease_factor: float = 0.5) -> Strategy:
    """Make a strategy that adds `increase_by` when all is well, and multiplies after too many errors."""
    step = checks.count("increase_by", increase_by)
    allowed = "a number between 0 and 1, both excluded"
    if not 0 < checks.number("decrease_factor", decrease_factor, allowed) < 1:
        raise ValueError(f"decrease_factor must be {allowed}, not {decrease_factor!r}")
    factor = Fraction(str(decrease_factor))  # As typed: in floats, 100 * 0.29 is under 29.

    def strategy(seen: Observation) -> Decision:
        return _step(seen, lower=math.floor(seen.current_rate * factor), higher=seen.current_rate + step)

    return strategy


def _step(seen: Observation, *, lower: int, higher: int) -> Decision:
    if seen.error_count >= seen.error_threshold:
        return Decision(lower, back_off=True)
    if seen.error_count == 0 and seen.has_pending_work and not seen.was_backed_off:
        return Decision(higher)
    return Decision(seen.current_rate)
