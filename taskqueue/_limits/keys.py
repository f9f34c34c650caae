from dataclasses import dataclass
from types import EllipsisType

from .interface import Limit
from .parse import ConcurrencyLike, RateLike, parse_concurrency, parse_limits


@dataclass(frozen=True, init=False)
class KeyLimits:
    """Limits that hold for each key by itself, inside the queue's own.

    One that is left out is automatic under `http_queue`, and otherwise absent. `None` always means none.

    Args:
        concurrency: The most tasks of one key that run at once, or "auto".
        rate: As the queue's `rate`, but counted for each key.
    """

    concurrency: int | Limit | None
    rate: tuple[Limit, ...]
    left_out: frozenset[str]

    def __init__(
        self,
        concurrency: ConcurrencyLike | EllipsisType | None = ...,
        *,
        rate: RateLike | EllipsisType | None = ...,
    ) -> None:
        cap = None if concurrency is ... else parse_concurrency(concurrency)
        rates = () if rate is ... else parse_limits(rate)
        if any(limit.is_remote for limit in rates):
            raise TypeError(f"the rate of a key must be local, not {rate!r}: share the queue's rate instead")
        if isinstance(cap, Limit) and cap.is_remote:
            raise TypeError(f"the concurrency of a key must be local, not {cap!r}: share the queue's instead")
        left_out = frozenset(
            name for name, given in [("concurrency", concurrency), ("rate", rate)] if given is ...
        )
        vars(self).update(concurrency=cap, rate=rates, left_out=left_out)
