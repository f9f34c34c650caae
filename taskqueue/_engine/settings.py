"""A queue's checked arguments, and the checks that a task's options must pass against them."""

from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from typing import TypeAlias

from .._limits.cost import check_fit, check_units, parse_budget
from .._limits.interface import Cost, Limit
from .._limits.keys import NO_LIMITS, KeyLimits
from .._limits.parse import parse_concurrency, parse_limits
from .._scheduling.ledger import Ledger
from .._scheduling.scheduler import Scheduler
from .._support import checks
from .._time.clock import Clock
from .._values.events import Event
from .._values.retry import Retry
from .classifier import Classifier

PerKey: TypeAlias = KeyLimits | Callable[..., KeyLimits]

MOST_THREADS = 256  # Unless the user gives a number for `concurrency`.


class Settings:
    """They outlive a fork, after which the child makes itself a new scheduler from them.

    Attributes:
        scheduler_class: A queue that knows more about its tasks has subclasses of both.
        rates: Those of the queue as a whole.
        cap: Its concurrency.
        checks_every_task: Even a task that was added with no options may be unable to start.
    """

    scheduler_class: Callable[..., Scheduler] = Scheduler
    rates: tuple[Limit, ...] = ()
    cap: int | Limit | None = None
    checks_every_task: bool

    def __init__(
        self,
        name: str,
        max_size: int | None,
        clock: Clock,
        executor: Executor | None,
        classifier: Classifier,
        on_event: Callable[[Event], object] | None,
        per_key: PerKey | None,
        budget: object,
    ) -> None:
        if not isinstance(clock, Clock):
            raise TypeError(f"clock must be a taskqueue.testing.VirtualClock, or left out, not {clock!r}")
        if not isinstance(executor, Executor | None):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor, such as a process pool or "
                f"Dask's client.get_executor(), not {executor!r}"
            )
        if not isinstance(per_key, KeyLimits | None) and (not callable(per_key) or isinstance(per_key, type)):
            raise TypeError(f"per_key must be a KeyLimits or a function from key to one, not {per_key!r}")
        self.name = name
        self.max_size = max_size
        self.clock = clock
        self.executor = executor
        self.classifier = classifier
        self.on_event = on_event
        self.per_key = per_key
        self.budget = None if budget is None else parse_budget(budget)

    def new_ledger(self) -> Ledger:
        if self.budget is None:
            return Ledger()
        from .._scheduling.budget import Budget

        return Budget(self.budget)

    # The queue's own limits

    def checked_cap(self, concurrency: object) -> int | Limit | None:
        if concurrency is None and self.executor is not None:
            raise ValueError("concurrency must be a whole number when there is an executor, not None")
        cap = parse_concurrency(concurrency)
        if isinstance(cap, Limit):
            self._check_clock("concurrency", cap)
        return cap

    def checked_rates(self, rate: object) -> tuple[Limit, ...]:
        rates = parse_limits(rate)
        for limit in rates:
            limit.check_among(rates)
            self._check_clock("rate", limit)
        return rates

    def _check_clock(self, name: str, limit: Limit) -> None:
        if limit.is_remote and not self.clock.runs_itself:
            raise ValueError(
                f"{name} must not be shared on a virtual clock, as other processes keep real time: {limit!r}"
            )

    def use_limits(self, rates: tuple[Limit, ...], cap: int | Limit | None) -> None:
        self.rates = rates
        self.cap = cap
        key_rates = self.per_key.rate if isinstance(self.per_key, KeyLimits) else ()
        self.checks_every_task = callable(self.per_key) or any(limit.unit for limit in (*rates, *key_rates))

    def checked_retry(self, retry: object) -> Retry:
        if isinstance(retry, Retry):
            return retry
        checks.number("retry", retry, "a whole number or a taskqueue.Retry")
        return Retry(checks.count("retry", retry, least=0))

    # Keys

    def limits_of(self, key: Hashable) -> KeyLimits | None:
        """`None` says that tasks with this key need no gate of their own. It may run user code."""
        if self.per_key is None:
            return None if key is None else NO_LIMITS
        given = self.per_key(key) if callable(self.per_key) else self.per_key
        if not isinstance(given, KeyLimits):
            raise TypeError(f"per_key must return a KeyLimits, not {given!r} (for the key {key!r})")
        for limit in given.shared():
            self._check_clock("per_key", limit)
            limit.check_key(key)
        return given

    # Costs

    def check_cost(self, cost: Cost, key_limits: KeyLimits | None) -> None:
        """Raises `ValueError` if a task with this cost could never start."""
        self.check_units(cost, key_limits)
        check_fit(cost, self.rates + (key_limits or NO_LIMITS).rate)

    def check_units(self, cost: Cost, key_limits: KeyLimits | None) -> None:
        rates = self.rates + (key_limits or NO_LIMITS).rate
        if self.budget is not None:
            cost = {unit: amount for unit, amount in cost.items() if unit not in self.budget}
        # With a function for `per_key`, a unit that no limit here counts may be another key's.
        if not callable(self.per_key) and (
            any(limit.unit for limit in rates) or not self.allows_any_unit(rates)
        ):
            check_units(cost, rates)

    def allows_any_unit(self, rates: tuple[Limit, ...]) -> bool:
        """Rates that are found count starts, and ignore costs."""
        return bool(rates) and all(limit.is_automatic or limit.is_found_for_all for limit in rates)
