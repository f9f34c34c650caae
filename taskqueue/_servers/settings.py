"""The settings of a queue whose tasks call servers: which limits it finds by itself, and its patience."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from .._engine.settings import Settings
from .._limits.automatic import AutoConcurrency, AutoRate
from .._limits.interface import Limit
from .._limits.keys import KeyLimits
from .._time.clock import NEVER
from .._values.retry import Retry
from .delay import BACKOFF
from .gates import Policy
from .patience import PATIENCE, SHORT_PATIENCE, Patience
from .scheduler import ServerScheduler


class ServerSettings(Settings):
    """Attributes:
    carries_all: Nothing is attached, so the queue carries every request that its tasks make.
    patience_outside_tasks: A request outside any task may be a web handler's, so it waits less by default.
    """

    carries_all = True

    def __init__(self, patience: float | None, finds_rates: bool, finds_caps: bool, **settings: Any) -> None:
        """`rate=None` turns off `finds_rates`, and `concurrency=None` turns off `finds_caps`."""
        super().__init__(**settings)
        longest_wait = self.classifier.max_cooldown or NEVER
        policy = Policy(Patience(patience or PATIENCE, patience or SHORT_PATIENCE, longest_wait), finds_rates)
        self.scheduler_class = partial(ServerScheduler, policy)
        self.patience_outside_tasks = NEVER if patience else SHORT_PATIENCE
        self._finds_rates = finds_rates
        self._finds_caps = finds_caps
        # Without `per_key`, the queue's own rate serves all tasks, and its own cap those that have no key.
        self._of_keyless = KeyLimits(None, rate=None)
        self._of_any_key = KeyLimits("auto" if finds_caps else None, rate=None)

    def checked_retry(self, retry: object) -> Retry:
        checked = super().checked_retry(retry)
        return replace(checked, backoff=checked.backoff or BACKOFF)

    def allows_any_unit(self, rates: tuple[Limit, ...]) -> bool:
        return True  # A server may state a quota in any unit.

    def limits_of(self, key: Hashable) -> KeyLimits:
        """Once anything is attached, `per_key` is meant for hosts, and spares the tasks that have no key."""
        if key is None and not (self.per_key and self.carries_all):
            return self._of_keyless
        if self.per_key is None:
            return self._of_any_key
        return self._completed(super().limits_of(key))

    def limits_of_host(self, key: Hashable) -> KeyLimits:
        """For a host that is attached. It may run user code."""
        return self.found_limits(None) if self.per_key is None else self._completed(super().limits_of(key))

    def found_limits(self, of_key: KeyLimits | None) -> KeyLimits:
        """What a host finds, if `per_key` is not meant for it. `of_key` are its first task's limits."""
        rates = self.rates if of_key is None else of_key.rate
        cap = self.cap if of_key is None else of_key.concurrency
        rate = next((it for it in rates if isinstance(it, AutoRate)), None)
        if of_key is None and self._finds_rates and not any(it.is_found_for_all for it in rates):
            rate = rate or AutoRate()
        finds_cap = isinstance(cap, AutoConcurrency) or (of_key is None and self._finds_caps)
        return KeyLimits(AutoConcurrency() if finds_cap else None, rate=rate)

    def _completed(self, given: KeyLimits | None) -> KeyLimits:
        """A limit that `KeyLimits` leaves out is found."""
        assert given is not None
        if not given.left_out:
            return given
        cap = "auto" if "concurrency" in given.left_out else given.concurrency
        return KeyLimits(cap, rate="auto" if "rate" in given.left_out else given.rate)
