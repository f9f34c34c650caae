"""Everything that `rate=` and `concurrency=` accept, turned into limits."""

from collections.abc import Sequence
from typing import TypeAlias

from .._support import checks
from .interface import Limit

RateLike: TypeAlias = str | Limit | Sequence[str | Limit]
ConcurrencyLike: TypeAlias = int | str | Limit


def parse_concurrency(concurrency: object) -> int | Limit | None:
    if isinstance(concurrency, str) and concurrency.strip().lower() == "auto":
        from .automatic import AutoConcurrency  # Most programs need no finder, so it is loaded late.

        return AutoConcurrency()
    if isinstance(concurrency, Limit) and concurrency.is_cap:
        return concurrency
    if concurrency is not None:
        checks.number("concurrency", concurrency, 'a whole number, 1 or more, or "auto"')
    return checks.optional_count("concurrency", concurrency)


def parse_limits(rate: object) -> tuple[Limit, ...]:
    if rate is None:
        return ()
    return tuple(map(parse_limit, rate if isinstance(rate, list | tuple) else [rate]))


def parse_limit(rate: object) -> Limit:
    if isinstance(rate, Limit) and not rate.is_cap:
        return rate
    if isinstance(rate, str):
        from .rate_text import parse_text  # Its patterns and fractions take long to load.

        return parse_text(rate)
    hint = f': it has no unit, so write "{rate}/s" or "{rate}/min"' if type(rate) in (int, float) else ""
    raise TypeError(f'rate must be a string such as "100/min", a Rate or a list of them, not {rate!r}{hint}')
