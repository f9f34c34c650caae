"""A queue's checked arguments, and the checks that a task's options must pass against them."""

from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from .._admission.patience import SHORT_PATIENCE, Patience
from .._engine.classifier import Classifier, Rules
from .._limits.automatic import AutoConcurrency, AutoRate, CapBesideSharedRate, RateBelowGiven, most_slots
from .._limits.cost import check_fit, check_units
from .._limits.fixed import StartsOnly
from .._limits.interface import Cost, Limit
from .._limits.keys import NO_LIMITS, KeyLimits
from .._limits.parse import parse_concurrency, parse_limits
from .._limits.stated import StatedQuotas
from .._scheduling.controls import QueueLimits
from .._support import checks
from .._time.clock import NEVER, Clock
from .._values.events import Event
from .._values.retry import Backoff, Retry

PerKey: TypeAlias = KeyLimits | Callable[..., KeyLimits]

MOST_THREADS = 256  # Unless the user gives a number for `concurrency`.


@dataclass(frozen=True)
class ServerDefaults:
    """What a queue does unasked when its tasks call servers, as those of `http_queue` do.

    Attributes:
        backoff: For a given `retry=` that has none.
        has_default_retry: The user gave the queue no `retry=`.
        short_patience: Where waiting could save little. It is `patience` if the user gave that.
        finds_rates: Whether keys that `per_key` does not cover may be paced. `rate=None` turns that off.
        finds_caps: The same, for `concurrency=None`.
    """

    rules: Rules
    backoff: Backoff
    has_default_retry: bool
    patience: float
    short_patience: float
    finds_rates: bool
    finds_caps: bool


@dataclass
class Settings:
    name: str
    max_size: int | None
    clock: Clock
    executor: Executor | None
    classifier: Classifier
    on_event: Callable[[Event], object] | None
    per_key: PerKey | None
    server: ServerDefaults | None
    limits: QueueLimits = field(init=False)
    patience: Patience | None = field(init=False)
    checks_every_task: bool = field(init=False)  # Even one added with no options.
    has_clients: bool = field(init=False, default=False)  # Then `per_key` spares tasks with no key.
    _completed: dict[tuple[bool, bool], KeyLimits] = field(init=False, default_factory=dict)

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
        per_key = self.per_key
        if not isinstance(per_key, KeyLimits | None) and (not callable(per_key) or isinstance(per_key, type)):
            raise TypeError(f"per_key must be a KeyLimits or a function from key to one, not {per_key!r}")
        longest_wait = self.classifier.max_cooldown or NEVER
        self.patience = None
        if (server := self.server) is not None:
            alone = server.short_patience if server.short_patience < NEVER else SHORT_PATIENCE
            self.patience = Patience(server.patience, server.short_patience, alone, longest_wait)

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
        # Attached requests find their own limits for each host, under the ceilings that the user gave.
        ceilings = [rate.max for rate in rates if isinstance(rate, AutoRate) and rate.max is not None]
        request_rates = tuple(StartsOnly(1, 1 / ceiling) for ceiling in ceilings if self.server)
        request_cap = most_slots(cap) if isinstance(cap, AutoConcurrency) else cap
        if isinstance(request_cap, Limit):
            is_unchanged = hasattr(self, "limits") and self.limits.cap is cap
            request_cap = self.limits.request_cap if is_unchanged else request_cap.for_requests()
        threads = cap if isinstance(cap, int) else MOST_THREADS
        self.limits = QueueLimits(rates, cap, threads, request_rates, request_cap)
        self._completed = {}
        key_rates = self.per_key.rate if isinstance(self.per_key, KeyLimits) else ()
        self.checks_every_task = callable(self.per_key) or any(limit.unit for limit in (*rates, *key_rates))

    def checked_retry(self, retry: object) -> Retry:
        if not isinstance(retry, Retry):
            checks.number("retry", retry, "a whole number or a taskqueue.Retry")
            retry = Retry(checks.count("retry", retry, least=0))
        return replace(retry, backoff=retry.backoff or self.server.backoff) if self.server else retry

    # Keys

    def limits_of(self, key: Hashable, *, is_request: bool = False) -> KeyLimits:
        """May run user code."""
        if self.has_clients and key is None and not is_request:
            return self._with_defaults(None, False, False)
        given = self.per_key(key) if callable(self.per_key) else self.per_key
        if callable(self.per_key) and not isinstance(given, KeyLimits):
            raise TypeError(f"per_key must return a KeyLimits, not {given!r} (for the key {key!r})")
        for limit in given.shared() if given else ():
            self._check_clock("per_key", limit)
            limit.check_key(key)
        if self.server is None:
            return given or NO_LIMITS
        if callable(self.per_key):
            return self._with_defaults(given, is_request, False)
        case = is_request, key is not None
        completed = self._completed  # Another thread may replace it, as it changes the queue's limits.
        if case not in completed:
            completed[case] = self._with_defaults(given, is_request, key is not None)
        return completed[case]

    def _with_defaults(self, given: KeyLimits | None, is_request: bool, is_named: bool) -> KeyLimits:
        assert self.server is not None and self.patience is not None
        stated = StatedQuotas(self.patience.named_wait)
        server = self.server
        is_rate_shared = any(rate.is_found_for_all for rate in self.limits.rates)
        found_cap = CapBesideSharedRate() if is_rate_shared else AutoConcurrency()
        given_rate = min((rate.starts_per_second for rate in self.limits.rates), default=NEVER)
        found_rate = RateBelowGiven(given=given_rate) if given_rate < NEVER and is_request else AutoRate()
        if given is None:  # The queue's own automatic rate serves its tasks, and its cap those with no key.
            has_rate = is_request and not is_rate_shared
            rates: list[Limit] = [found_rate, stated] if has_rate else [stated]
            has_cap = server.finds_caps and (is_request or is_named)
            return KeyLimits(found_cap if has_cap else None, rate=rates if server.finds_rates else None)
        rates = [found_rate] if "rate" in given.left_out else list(given.rate)
        cap = found_cap if "concurrency" in given.left_out else given.concurrency
        if isinstance(cap, Limit) and is_request:
            cap = cap.for_requests()
        return KeyLimits(cap, rate=[*rates, stated] if rates else None)

    # Costs

    def check_cost(self, cost: Cost, key_limits: KeyLimits | None) -> None:
        self.check_units(cost, key_limits)
        check_fit(cost, self._rates_with(key_limits))

    def _rates_with(self, key_limits: KeyLimits | None) -> tuple[Limit, ...]:
        return self.limits.rates + key_limits.rate if key_limits else self.limits.rates

    def check_units(self, cost: Cost, key_limits: KeyLimits | None) -> None:
        rates = self._rates_with(key_limits)
        # A unit that no limit here counts may be another key's, or one that the server will state.
        are_found = rates and all(limit.is_automatic or limit.is_found_for_all for limit in rates)
        ignores_costs = (self.server or are_found) and not any(limit.unit for limit in rates)
        if not (callable(self.per_key) or ignores_costs):
            check_units(cost, rates)
