"""`http_queue`: a `TaskQueue` with the HTTP rules in place."""

from collections.abc import Callable, Hashable, Sequence
from types import EllipsisType
from typing import Any, TypeVar

from .._admission.patience import PATIENCE, SHORT_PATIENCE
from .._api.options import check_key
from .._api.queue import TaskQueue
from .._api.settings import ServerDefaults
from .._engine.sender import Sender
from .._limits.parse import ConcurrencyLike
from .._support import checks
from .._support.checks import Duration
from .._time.clock import NEVER
from .._values.retry import Backoff, Retry
from ._attach import attach
from ._rules import HttpRules

_BACKOFF = Backoff.exponential(0.25, max_delay=30, jitter=0.5)
_RETRY = Retry(8, backoff=_BACKOFF)
_MAX_COOLDOWN = 3600

Client = TypeVar("Client")


class HttpQueue(TaskQueue):
    """The `TaskQueue` that `http_queue` makes."""

    def __init__(
        self,
        rules: HttpRules,
        server: ServerDefaults,
        patience_outside_tasks: float | None,
        concurrency: ConcurrencyLike | None,
        **options: Any,
    ) -> None:
        self._rules = rules
        self._server = server
        self._patience_outside_tasks = patience_outside_tasks
        super().__init__(concurrency, **options)

    def attach(self, client: Client, *, key: Callable[[Any], Hashable] | None = None) -> Client:
        """Send every request of a client, or to a host, through this queue. Returns its argument.

        Each request is paced and retried by itself, on its caller's thread or asyncio task. The client keeps
        its settings. The latest `attach` wins, and that of a host ends when its queue does.

        Args:
            client: A host such as `"api.github.com"`, `"localhost:8000"` or `"*.amazonaws.com"`, or a URL,
                for the requests of any library. Or a client of httpx, httpx2, openai or anthropic, or a
                session of requests or aiohttp.
            key: Given a request, with its `method`, `url` and `headers`, says whose limits it counts
                against. By default each host has its own, and so has each credential and model there.

        Raises:
            TypeError: It is no host and no such client.
            ValueError: It is text, but no host.
            RuntimeError: This version of a library is not built as expected.
        """
        checks.hook("key", key)
        attach(self, client, key)
        settings = self._engine.settings
        if settings.per_key is not None and not settings.has_clients:
            settings.has_clients = True
            self._use(self._options.with_fixed({"key_limits": settings.limits_of(None)}))
        return client

    def _sender(self, key: Hashable, others: Sequence[Sender]) -> Sender:
        key = key if type(key) is str else check_key(key)
        return Sender(self._engine, self._options.fixed, key, others, self._patience_outside_tasks)


def http_queue(
    concurrency: ConcurrencyLike | None = "auto",
    *,
    idempotent: bool | None = None,
    throttled: Callable[[Any], object] | None = None,
    retry: int | Retry | EllipsisType = ...,
    patience: Duration | EllipsisType | None = ...,
    max_cooldown: Duration | None = _MAX_COOLDOWN,
    **options: Any,
) -> HttpQueue:
    """A `TaskQueue` that finds a server's limits, outlasts its troubles, and retries what is safe to repeat.

    Tasks may return their client's response or raise its error. A returned refusal or server fault is a
    failure: when no retry follows, the future raises `TaskFailed`, whose `.value` is the response.

    Args:
        concurrency: The most tasks that run at once.
        idempotent: Whether a request that may have been carried out can be repeated. None goes by the
            method, so a POST is not. True and False hold for every method.
        throttled: Knows one more kind of refusal. Given a response or an error, it returns `True`, or
            the seconds to wait.
        retry: A count, or a `Retry`, which is a hard bound on a task's runs. By default there are eight
            retries, and failures that are the server's fault spend none of them.
        patience: How long one unbroken hold may last before what waits fails with `GaveUp`. None is
            for ever. By default it is 15 minutes, or two where waiting can save little.
        max_cooldown: The longest wait that a server may name. Beyond it, the queue gives up.
        **options: Any other argument of `TaskQueue`. `rate` is "auto" by default, or None with `per_key`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range.
    """
    checks.optional_flag("idempotent", idempotent)
    checks.hook("throttled", throttled)
    if options.get("per_key") is None:
        options.setdefault("rate", "auto")
    given = None if patience is ... else checks.optional_seconds("patience", patience) or NEVER
    rules = HttpRules(idempotent, throttled)
    server = ServerDefaults(
        rules=rules,
        backoff=_BACKOFF,
        has_default_retry=retry is ...,
        patience=given or PATIENCE,
        short_patience=given or SHORT_PATIENCE,
        finds_rates=options.get("rate") is not None,
        finds_caps=concurrency is not None,
    )
    retry = _RETRY if retry is ... else retry
    outside = None if given else SHORT_PATIENCE  # A request outside any task may be a web handler's.
    return HttpQueue(rules, server, outside, concurrency, retry=retry, max_cooldown=max_cooldown, **options)
