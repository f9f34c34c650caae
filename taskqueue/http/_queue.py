"""`http_queue`: a `TaskQueue` with the HTTP rules in place."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from .. import _checks as checks
from .._checks import Duration
from .._conventions import Conventions
from .._failure import Failure
from .._limits.adaptive import AdaptiveRate
from .._limits.automatic import AutoRate
from .._limits.interface import Limit
from .._log import logger
from .._outcome import Kind
from .._queue import TaskQueue
from .._retry import Backoff, Retry
from ._classify import is_throttled, is_transient, retry_after
from ._rules import HttpRules

_RETRIES = 8
_BACKOFF = Backoff.exponential(0.25, max_delay=30, jitter=0.5)
_MAX_COOLDOWN = 3600
_RULES = HttpRules()


def http_queue(
    concurrency: int | None = 32,
    *,
    idempotent: bool | None = None,
    retry: int | Retry = _RETRIES,
    max_cooldown: Duration | None = _MAX_COOLDOWN,
    is_failure: Callable[[Any], bool] | None = None,
    cooldown_from: Callable[[Failure], Duration | None] | None = None,
    **options: Any,
) -> TaskQueue:
    """A `TaskQueue` that finds a server's limit, obeys `Retry-After`, and retries what is safe to repeat.

    Tasks may return their client's response or raise its error. A returned throttle or server fault is a
    failure: when no retry follows, the future raises `TaskFailed`, whose `.value` is the response.

    A retry repeats the whole task, so give each task one request, and open a file to upload inside the task.
    Turn an SDK's own retries off (`max_retries=0`): they hide refusals and bypass the rate.

    Args:
        concurrency: The most tasks that run at once.
        idempotent: Whether a request that may have been carried out can be repeated. None goes by the
            method, so a POST is not. True and False hold for every method.
        retry: A count, or a `Retry`. What that leaves out stays as it is by default: `is_transient`
            chooses the failures, and the backoff is exponential with jitter.
        max_cooldown: The longest that a server can hold the queue.
        is_failure: Marks more returned values as failures. It cannot make a refusal a result.
        cooldown_from: Asks for more cooldowns. Where the server names a delay too, the longer one holds.
        **options: Any other argument of `TaskQueue`. `rate` is "auto" by default, or None with `per_key`.
            An adaptive rate without `on` is lowered by `is_throttled` failures only.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range.
    """
    if idempotent is not None and not isinstance(idempotent, bool):
        raise TypeError(f"idempotent must be True, False or None, not {idempotent!r}")
    checks.hook("is_failure", is_failure)
    checks.hook("cooldown_from", cooldown_from)
    if options.get("per_key") is None:
        options.setdefault("rate", "auto")
    return TaskQueue(
        concurrency,
        retry=retry,
        max_cooldown=max_cooldown,
        is_failure=is_failed_response if is_failure is None else partial(_either_failure, is_failure),
        cooldown_from=retry_after if cooldown_from is None else partial(_longer_cooldown, cooldown_from),
        conventions=_HttpConventions(retry, idempotent),
        **options,
    )


class _HttpConventions(Conventions):
    def __init__(self, retry: int | Retry, idempotent: bool | None) -> None:
        self._is_transient = partial(is_transient, idempotent=idempotent)
        self._queue_retry = retry if isinstance(retry, Retry) else Retry(_RETRIES)

    def retry(self, given: int | Retry) -> Retry:
        retry = given if isinstance(given, Retry) else replace(self._queue_retry, times=given)
        on = self._is_transient if retry.on is None else retry.on
        return replace(retry, on=on, backoff=retry.backoff or _BACKOFF)

    def limit(self, given: Limit) -> Limit:
        if isinstance(given, (AdaptiveRate, AutoRate)) and given.on is None:
            return replace(given, on=is_throttled)
        return given

    def before_retry(
        self, failure: Failure, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        outcome = _RULES.read(failure.value, failure.error)
        _RULES.prepare_retry(outcome, ((), None), fn, args, kwargs)
        _RULES.discard(outcome)


def is_failed_response(value: object) -> bool:
    return _RULES.read(value, None).kind is not Kind.SUCCEEDED


def _either_failure(own: Callable[[Any], bool], value: object) -> bool:
    return is_failed_response(value) or own(value)


def _longer_cooldown(own: Callable[[Failure], Duration | None], failure: Failure) -> float | None:
    stated = retry_after(failure)
    try:
        wanted = own(failure)
        if wanted is not None:
            return max(checks.seconds("cooldown_from's result", wanted, zero=True), stated or 0)
    except Exception:
        logger.exception("cooldown_from failed; only the server's own delay applies")
    return stated
