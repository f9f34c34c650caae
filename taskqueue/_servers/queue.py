"""What `http_queue` and `service_queue` have in common: a `TaskQueue` with servers behind it."""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor
from functools import partial
from types import EllipsisType
from typing import Any, TypedDict

from .._api.queue import TaskQueue
from .._engine.classifier import Rules
from .._engine.settings import PerKey
from .._limits.parse import ConcurrencyLike, RateLike
from .._support import checks
from .._support.checks import Duration
from .._time.clock import NEVER, Clock
from .._values.events import Event
from .._values.failure import Failure
from .._values.retry import Retry
from .settings import ServerSettings

_RETRIES = 8
MAX_COOLDOWN = 3600


class QueueOptions(TypedDict, total=False):
    """The arguments of `TaskQueue` that are passed on as they are."""

    budget: Mapping[str, float] | None
    max_size: int | None
    name: str | None
    rate: RateLike | None
    clock: Clock | None
    is_failure: Callable[[Any], object] | None
    cooldown_from: Callable[[Failure], Duration | None] | None
    timeout: Duration | None
    deadline: Duration | None
    per_key: PerKey | None
    executor: Executor | None
    on_event: Callable[[Event], object] | None


class ServerQueue(TaskQueue):
    """A `TaskQueue` that finds a server's limits and outlasts its troubles. `rules` reads results."""

    def __init__(
        self,
        rules: Rules,
        concurrency: ConcurrencyLike | None,
        retry: int | Retry | EllipsisType,
        patience: Duration | EllipsisType | None,
        max_cooldown: Duration | None,
        options: QueueOptions,
    ) -> None:
        if options.get("per_key") is None:
            options.setdefault("rate", "auto")
        given = None if patience is ... else checks.optional_seconds("patience", patience) or NEVER
        self._rules = rules
        self._settings_class = partial(
            ServerSettings, given, options.get("rate") is not None, concurrency is not None
        )
        times = _RETRIES if retry is ... else retry
        super().__init__(concurrency, retry=times, max_cooldown=max_cooldown, **options)
        self._use(self._options.with_fixed(has_default_retry=retry is ...))

    def cooldown_for(self, seconds: Duration, *, key: Hashable = None) -> None:
        """Start nothing, or nothing of this key or host, for `seconds`. The latest end wins."""
        super().cooldown_for(seconds, key=key)
        settings = self._engine.settings
        assert isinstance(settings, ServerSettings)
        if key is not None:  # It may be a host, which has yet to get its first request.
            length = settings.classifier.capped_cooldown("seconds", seconds)
            limits = settings.found_limits(None) if settings.carries_all else settings.limits_of_host(key)
            self._engine.lock.run(self._engine.scheduler.cool_host, key, limits, length)  # type: ignore[attr-defined]
