"""`http_queue`: a `TaskQueue` with the HTTP rules in place."""

from collections.abc import Callable
from types import EllipsisType
from typing import Any

from .. import _checks as checks
from .._checks import Duration
from .._clock import NEVER
from .._limits.parse import ConcurrencyLike
from .._queue import TaskQueue
from .._retry import Backoff, Retry
from .._settings import ServerDefaults
from ._rules import HttpRules

_RETRY = Retry(8, backoff=Backoff.exponential(0.25, max_delay=30, jitter=0.5))
_MAX_COOLDOWN = 3600
_PATIENCE = 15 * 60


class HttpQueue(TaskQueue):
    """The `TaskQueue` that `http_queue` makes."""

    def __init__(self, server: ServerDefaults, concurrency: ConcurrencyLike | None, **options: Any) -> None:
        self._server = server
        super().__init__(concurrency, **options)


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
        patience: How long one unbroken hold may last before what waits fails with `GaveUp`. It is 15
            minutes by default, and None is for ever.
        max_cooldown: The longest wait that a server may name. Beyond it, the queue gives up.
        **options: Any other argument of `TaskQueue`. `rate` is "auto" by default, or None with `per_key`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range.
    """
    if idempotent is not None and not isinstance(idempotent, bool):
        raise TypeError(f"idempotent must be True, False or None, not {idempotent!r}")
    checks.hook("throttled", throttled)
    if options.get("per_key") is None:
        options.setdefault("rate", "auto")
    server = ServerDefaults(
        rules=HttpRules(idempotent, throttled),
        retry=_RETRY,
        has_default_retry=retry is ...,
        patience=_PATIENCE if patience is ... else checks.optional_seconds("patience", patience) or NEVER,
        finds_rates=options.get("rate") is not None,
        finds_caps=concurrency is not None,
    )
    retry = _RETRY if retry is ... else retry
    return HttpQueue(server, concurrency, retry=retry, max_cooldown=max_cooldown, **options)
