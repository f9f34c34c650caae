"""A queue's checked arguments, and the checks that a task's terms must pass against them."""

from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TypeAlias

from . import _checks as checks
from ._classifier import Judge
from ._clock import Clock
from ._conventions import Conventions
from ._limits.cost import check_fit, check_units
from ._limits.interface import Cost, Limit
from ._limits.keys import KeyLimits
from ._limits.parse import parse_limits
from ._retry import Retry

PerKey: TypeAlias = KeyLimits | Callable[..., KeyLimits]

_NO_LIMITS = KeyLimits()


@dataclass
class Settings:
    name: str
    concurrency: int | None
    max_size: int | None
    clock: Clock
    executor: Executor | None
    judge: Judge
    conventions: Conventions
    limits: tuple[Limit, ...] = ()
    per_key: PerKey | None = None
    checks_every_task: bool = False  # Even one added with no options.

    def __post_init__(self) -> None:
        if not isinstance(self.clock, Clock):
            raise TypeError(
                f"clock must be a taskqueue.testing.VirtualClock, or left out, not {self.clock!r}"
            )
        if self.executor is not None and not isinstance(self.executor, Executor):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor, such as a process pool or "
                f"Dask's client.get_executor(), not {self.executor!r}"
            )
        if isinstance(self.per_key, KeyLimits):
            self.per_key = self._complete(self.per_key)
        elif self.per_key is not None and (not callable(self.per_key) or isinstance(self.per_key, type)):
            raise TypeError(
                f"per_key must be a KeyLimits or a function from key to one, not {self.per_key!r}"
            )
        self.concurrency = self.checked_concurrency(self.concurrency)

    def checked_concurrency(self, concurrency: object) -> int | None:
        if concurrency is None and self.executor is not None:
            raise ValueError("concurrency must be a whole number when there is an executor, not None")
        return checks.optional_count("concurrency", concurrency)

    def checked_limits(self, rate: object) -> tuple[Limit, ...]:
        limits = tuple(map(self.conventions.limit, parse_limits(rate)))
        for limit in limits:
            limit.check_among(limits)
            if limit.remote and not self.clock.runs_itself:
                raise ValueError(
                    f"rate must be local on a virtual clock, as a server keeps real time: {limit!r}"
                )
        return limits

    def checked_retry(self, retry: object) -> Retry:
        if not isinstance(retry, Retry):
            checks.number("retry", retry, "a whole number or a taskqueue.Retry")
            retry = checks.count("retry", retry, least=0)
        return self.conventions.retry(retry)

    def use_limits(self, limits: tuple[Limit, ...]) -> None:
        self.limits = limits
        self.checks_every_task = self.per_key is not None or any(limit.unit for limit in limits)

    def limits_of(self, key: Hashable) -> KeyLimits:
        """May run user code."""
        if not callable(self.per_key):
            return self.per_key or _NO_LIMITS
        limits = self.per_key(key)
        if not isinstance(limits, KeyLimits):
            raise TypeError(f"per_key must return a KeyLimits, not {limits!r} (for the key {key!r})")
        return self._complete(limits)

    def check_cost(self, cost: Cost, key_limits: KeyLimits | None) -> None:
        self.check_units(cost, key_limits)
        check_fit(cost, self.limits + key_limits.rate if key_limits else self.limits)

    def check_units(self, cost: Cost, key_limits: KeyLimits | None) -> None:
        if not callable(self.per_key):  # Otherwise a unit that this key lacks may be another's.
            check_units(cost, self.limits + key_limits.rate if key_limits else self.limits)

    def _complete(self, limits: KeyLimits) -> KeyLimits:
        completed = tuple(map(self.conventions.limit, limits.rate))
        return limits if completed == limits.rate else KeyLimits(limits.concurrency, rate=completed)
