from dataclasses import dataclass
from types import EllipsisType

from .interface import Limit
from .parse import ConcurrencyLike, RateLike, parse_concurrency, parse_limits


@dataclass(frozen=True, init=False)
class KeyLimits:
    """Limits that hold for each key by itself, inside the queue's own.

    One that is left out is automatic under `http_queue`, and otherwise absent. `None` always means none.
    A shared limit gives each key one count for all processes.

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
        cap = cap.for_each_key() if isinstance(cap, Limit) else cap
        rates = tuple(limit.for_each_key() for limit in rates)
        for limit in rates:
            limit.check_among(rates)
        left_out = frozenset(
            name for name, given in [("concurrency", concurrency), ("rate", rate)] if given is ...
        )
        vars(self).update(concurrency=cap, rate=rates, left_out=left_out)

    def shared(self) -> list[Limit]:
        return [it for it in (self.concurrency, *self.rate) if isinstance(it, Limit) and it.is_remote]


NO_LIMITS = KeyLimits()
