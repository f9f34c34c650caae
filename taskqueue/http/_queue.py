"""`http_queue`: a `TaskQueue` with the HTTP rules in place."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeVar

from .._engine.engine import Engine
from .._limits.parse import ConcurrencyLike
from .._servers.queue import MAX_COOLDOWN, QueueOptions, ServerQueue
from .._servers.settings import ServerSettings
from .._support import checks
from .._support.checks import Duration
from .._values.retry import Retry
from ._attach import attach, wrap_all
from ._rules import HttpRules
from ._wanted import drop_those_gone, live_queues

if TYPE_CHECKING:
    from typing_extensions import Unpack

Client = TypeVar("Client")


class HttpQueue(ServerQueue):
    """The `TaskQueue` that `http_queue` makes."""

    _rules: HttpRules

    def _adopt(self, engine: Engine) -> None:
        super()._adopt(engine)
        live_queues.add(engine.attempts)
        engine.after_winding_up.add(drop_those_gone)
        engine.after_winding_up.add(partial(live_queues.discard, engine.attempts))

    def attach(self, client: Client, *, key: Callable[[Any], Hashable] | None = None) -> Client:
        """Send every request of a client, or to a host, through this queue. Returns its argument.

        Each request is paced and retried by itself, on its caller's thread or asyncio task. The client keeps
        its settings. The latest `attach` wins, and that of a host lasts until its queue is shut down. From
        now on the queue carries only what is attached, but from anywhere in the process.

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
        assert isinstance(settings, ServerSettings)
        if settings.carries_all:
            settings.carries_all = self._engine.scheduler.progress.carries_all = False  # type: ignore[attr-defined]
            self._rules.missed_hosts = {}
            self._use(self._options.with_fixed(key_limits=settings.limits_of(None)))
        return client


def http_queue(
    concurrency: ConcurrencyLike | None = "auto",
    *,
    idempotent: bool | None = None,
    rerun: bool | None = None,
    throttled: Callable[[Any], object] | None = None,
    retry: int | Retry | EllipsisType = ...,
    patience: Duration | EllipsisType | None = ...,
    max_cooldown: Duration | None = MAX_COOLDOWN,
    **options: Unpack[QueueOptions],
) -> HttpQueue:
    """A `TaskQueue` that finds a server's limits, outlasts its troubles, and retries what is safe to repeat.

    With nothing attached, it carries every HTTP request that its tasks make. Each is paced and retried by
    itself, and the task around it runs once.

    Tasks may return their client's response or raise its error. A returned refusal or server fault is a
    failure: when no retry follows, the future raises `TaskFailed`, whose `.value` is the response.

    Args:
        concurrency: The most tasks that run at once.
        idempotent: Whether a request that may have been carried out can be repeated. None goes by the
            method, so a POST is not. True and False hold for every method.
        rerun: True says that a task's function is safe to run again from its start. By default only a task in
            which the queue saw no request is retried, and False forbids that too.
        throttled: Knows one more kind of refusal. Given a response or an error, it returns `True`, or
            the seconds to wait.
        retry: A count, or a `Retry`, which is a hard bound on the tries of a call. By default there are eight
            retries, and failures that are the server's fault spend none of them.
        patience: How long one unbroken hold may last before what waits fails with `GaveUp`. None is
            for ever. By default it is 15 minutes, or two if the server has never answered or at most
            eight items or a tenth of them are left.
        max_cooldown: The longest wait that a server may name. Beyond it, the queue gives up.
        **options: Any other argument of `TaskQueue`. `rate` is "auto" by default, or None with `per_key`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range.
    """
    checks.optional_flag("idempotent", idempotent)
    checks.hook("throttled", throttled)
    checks.optional_flag("rerun", rerun)
    wrap_all()
    return HttpQueue(
        HttpRules(idempotent, throttled, rerun), concurrency, retry, patience, max_cooldown, options
    )
