"""The three questions about a failure: slow down, try again, and when."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._errors import TaskFailed
from .._failure import Failure
from .._log import logger
from ._connection import Fate, fate_of
from ._headers import remaining, reset_delay, stated_delay
from ._reply import Reply, read_reply, status_of
from ._route import route_of

_THROTTLES = frozenset({429, 503, 529})
_FAULTS = frozenset({408, 500, 502, 503, 504})
_IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})
_AWS_THROTTLES = frozenset(
    {
        "BandwidthLimitExceeded",
        "EC2ThrottledException",
        "LimitExceededException",
        "PriorRequestNotComplete",
        "ProvisionedThroughputExceededException",
        "RequestLimitExceeded",
        "RequestThrottled",
        "RequestThrottledException",
        "SlowDown",
        "ThrottledException",
        "Throttling",
        "ThrottlingException",
        "TooManyRequestsException",
        "TransactionInProgressException",
    }
)


def is_throttled(failure: object, /) -> bool:
    """Whether the server asked for fewer requests.

    That is a 429, 503 or 529, a 403 whose headers say that the rate limit is spent, or one of botocore's
    throttling codes. Running out of credit (`insufficient_quota`) is no throttle.

    Args:
        failure: A `Failure`, an exception or a response. Anything else gives False.
    """
    with _forgiving():
        reply = read_reply(outcome_of(failure))
        return reply is not None and _throttles(reply)
    return False


def is_transient(failure: object, /, *, idempotent: bool | None = None) -> bool:
    """Whether a repeat of the request may succeed, and is safe.

    What the server surely did not carry out is always safe to repeat: a connection that was never made, or
    a throttle other than a 503 without `Retry-After`. That 503, a 408, 500, 502 or 504, a timeout, a dropped
    connection, and any of these failures after a 301, 302 or 303 redirect may follow work that was done.

    Args:
        failure: A `Failure`, an exception or a response. Anything else gives False.
        idempotent: Whether a request that may have been carried out can be repeated. None goes by the
            method, and says no where that is unknown. True and False hold for every method.
    """
    with _forgiving():
        outcome = outcome_of(failure)
        fate = _fate(outcome)
        if fate is Fate.FINAL:
            return False
        if idempotent:
            return True
        route = route_of(outcome)
        if fate is Fate.REFUSED and not route.answered:
            return True
        return idempotent is None and route.only(_IDEMPOTENT_METHODS)
    return False


def retry_after(failure: object, /) -> float | None:
    """The seconds that the server asked to wait, or None if it did not say.

    `retry-after-ms` and `x-ms-retry-after-ms` come first, then `Retry-After`, then, on a throttled response
    only, `X-RateLimit-Reset` or `RateLimit-Reset`. A header that makes no sense is passed over.

    Args:
        failure: A `Failure`, an exception or a response. Anything else gives None.
    """
    with _forgiving():
        reply = read_reply(outcome_of(failure))
        if reply is None or reply.out_of_credit:
            return None
        delay = stated_delay(reply.headers)
        return reset_delay(reply.headers) if delay is None and _throttles(reply) else delay
    return None


def is_failed_response(value: object) -> bool:
    """Whether a returned value is a response that must not pass for a result."""
    status = status_of(value)
    return status in _THROTTLES or status in _FAULTS or (status == 403 and is_throttled(value))


def outcome_of(failure: object) -> object:
    """The error or the response itself."""
    if isinstance(failure, Failure):
        failure = failure.value if failure.error is None else failure.error
    return failure.value if isinstance(failure, TaskFailed) else failure


def _throttles(reply: Reply) -> bool:
    if reply.out_of_credit:
        return False
    if reply.status == 403 and (remaining(reply.headers) == 0 or stated_delay(reply.headers) is not None):
        return True
    return reply.status in _THROTTLES or reply.aws_code in _AWS_THROTTLES


def _fate(outcome: object) -> Fate:
    reply = read_reply(outcome)
    if reply is None:
        return fate_of(outcome) if isinstance(outcome, BaseException) else Fate.FINAL
    if reply.out_of_credit:
        return Fate.FINAL
    # A gateway also sends a bare 503 when the server behind it dies halfway through the work.
    bare = reply.status == 503 and stated_delay(reply.headers) is None
    if reply.aws_code in _AWS_THROTTLES or (_throttles(reply) and not bare):
        return Fate.REFUSED
    return Fate.LOST if reply.status in _FAULTS else Fate.FINAL


@contextmanager
def _forgiving() -> Iterator[None]:
    # The queue takes a rule that raises for a yes, and would repeat a request on the strength of it.
    try:
        yield
    except Exception:
        logger.debug("Could not read a failure as HTTP", exc_info=True)
