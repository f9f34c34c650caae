from dataclasses import dataclass

from .. import _checks as checks
from .interface import Limit
from .parse import RateLike, parse_limits


@dataclass(frozen=True, init=False)
class KeyLimits:
    """Limits that hold for each key by itself, inside the queue's own.

    Args:
        concurrency: The most tasks of one key that run at once.
        rate: As the queue's `rate`, but counted for each key.
    """

    concurrency: int | None
    rate: tuple[Limit, ...]

    def __init__(self, concurrency: int | None = None, *, rate: RateLike | None = None) -> None:
        limits = parse_limits(rate)
        if any(limit.remote for limit in limits):
            raise TypeError(f"the rate of a key must be local, not {rate!r}: share the queue's rate instead")
        vars(self).update(concurrency=checks.optional_count("concurrency", concurrency), rate=limits)
