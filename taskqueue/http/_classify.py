"""Turning what a call returned or raised into a `CallOutcome`, and the public questions about a failure."""

from collections.abc import Callable

from .._servers.outcome import CallOutcome
from .._support.log import logger
from .._values.errors import TaskFailed
from .._values.failure import Failure
from .._values.outcome import Kind
from ._connection import FINAL, Meaning, meaning_of
from ._hidden_errors import error_inside
from ._refusals import REFUSED, is_global, judge, refusal_wait
from ._reply import Reply, read_reply, status_of
from ._route import Route, route_of

# The user's own rule: whether a response or an error is a refusal, and the seconds to wait.
OwnRule = Callable[[object], tuple[bool, float | None]]

_MOST_BESIDE_A_RESPONSE = 8  # As in `return url, response`.
_UNAUTHORIZED = Meaning(Kind.UNAUTHORIZED, may_pass=False)


def is_throttled(failure: object, /) -> bool:
    """Whether the server asked for fewer requests.

    That is a 429, 503 or 529, or another reply whose headers or body say so. Running out of credit is no
    throttle, nor is a request that is too large ever to pass.

    Args:
        failure: A `Failure`, an exception or a response. Anything else gives False.
    """
    return _read_failure(failure, None).kind is Kind.REFUSED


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
    return _read_failure(failure, idempotent).is_repeatable


def retry_after(failure: object, /) -> float | None:
    """The seconds that a refusal or a server's fault asked to wait, or None if it did not say.

    `retry-after-ms` and its like come first, then `Retry-After`, then, on a refusal only, a wait named in the
    body or the reset of a quota that is spent. A value that makes no sense is passed over.

    Args:
        failure: A `Failure`, an exception or a response. Anything else gives None.
    """
    return _read_failure(failure, None).wait


def result_in(value: object, error: BaseException | None) -> object:
    """The error or the response that an attempt is judged by."""
    result = value if error is None else error
    if type(result) is TaskFailed:
        result = result.value
    elif error is not None:
        return _refusal_behind(error) or error
    if isinstance(result, (tuple, list, dict)) and len(result) <= _MOST_BESIDE_A_RESPONSE:
        parts = result.values() if isinstance(result, dict) else result
        responses = [
            part for part in parts if status_of(part) is not None and not isinstance(part, Exception)
        ]
        if len(responses) == 1:  # With more, a retry would repeat those that went well.
            return responses[0]
    return result


def _refusal_behind(error: BaseException) -> BaseException | None:
    """An error of the user's own, or of an SDK, does not hide a refusal that it was raised `from`."""
    cause = error.__cause__
    reply = read_reply(cause)
    if reply is None or isinstance(error, TaskFailed) or read_reply(error):
        return None
    meaning, _ = judge(reply, None)
    return cause if meaning and meaning.kind in (Kind.REFUSED, Kind.EXHAUSTED) else None


def read_outcome(
    value: object, error: BaseException | None, idempotent: bool | None, own_rule: OwnRule | None = None
) -> CallOutcome:
    """It never raises: what cannot be read is an ordinary result, or an error of the task's own."""
    outcome = CallOutcome(Kind.SUCCEEDED if error is None else Kind.FAILED, value, error)
    try:
        result = result_in(value, error)
        if error is not None or own_rule is not None or status_of(result) is not None:  # Or it is only data.
            fill_in(outcome, result, read_reply(result), route_of(result), idempotent, own_rule)
    except Exception:
        logger.debug("Could not read a result as HTTP", exc_info=True)
    return outcome


def fill_in(
    outcome: CallOutcome,
    result: object,
    reply: Reply | None,
    route: Route,
    idempotent: bool | None,
    own_rule: OwnRule | None,
) -> None:
    """Add to a bare outcome what the reply, or the lack of one, says."""
    outcome.host = route.host
    outcome.method = route.method
    meaning = None
    if reply is not None:
        reply = error_inside(reply, route)
        outcome.status = reply.status
        outcome.is_answered = True
        outcome.quotas = reply.quotas
        meaning, outcome.wait = judge(reply, route.host)
        outcome.is_global = meaning is not None and is_global(reply)
    if meaning is None and outcome.error is not None:
        if reply is None or reply.status < 300:  # An error may name the 200 whose body broke off.
            meaning = meaning_of(outcome.error)
            outcome.never_left = reply is None and not meaning.may_be_done
        else:
            meaning = _UNAUTHORIZED if reply.status == 401 else FINAL
    if own_rule is not None:
        is_refusal, wait = own_rule(result)
        if is_refusal:
            named = refusal_wait(reply) if reply else None
            meaning = REFUSED
            outcome.wait = named if wait is None else max(wait, outcome.wait or 0.0)
    if meaning is not None:
        outcome.kind = meaning.kind
        outcome.is_vague = outcome.status == 503 and not outcome.wait
        is_safe = route.is_idempotent if idempotent is None else idempotent
        outcome.is_repeatable = meaning.may_pass and (
            is_safe or not (meaning.may_be_done or route.was_answered)
        )


def _read_failure(failure: object, idempotent: bool | None) -> CallOutcome:
    if isinstance(failure, Failure):
        return read_outcome(failure.value, failure.error, idempotent)
    if isinstance(failure, BaseException):
        return read_outcome(None, failure, idempotent)
    return read_outcome(failure, None, idempotent)
