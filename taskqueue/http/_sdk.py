"""Sharing the retries with an SDK that has its own, as openai and anthropic do.

The queue retries what the server turned away or never got. The SDK is then told not to try again. What may
have been paid for, a POST that timed out or broke off, is left to the SDK, which knows its `max_retries`.
"""

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from .._values.errors import DeadlockError, GaveUp, QueueClosed, TaskTimeout
from .._values.outcome import Kind, Outcome

# These SDKs, and the many that are built like them, name their language in one header. Most also count
# their own retries in another.
LANGUAGE_HEADER = "x-stainless-lang"
RETRY_COUNT_HEADER = "x-stainless-retry-count"
USUAL_RETRIES = 2
OUR_ERRORS = (CancelledError, DeadlockError, GaveUp, QueueClosed, TaskTimeout)


@dataclass(slots=True)
class Call:
    """One call of an SDK, with all its own retries.

    Attributes:
        provider: Makes its bearer token, unless that is fixed.
        is_known: Its SDK tells where it begins and ends. One that is only built like these does not.
        final_error: What a request of it ended with, if the SDK is not to try again.
    """

    max_retries: int = USUAL_RETRIES
    provider: Callable[[], Any] | None = None
    is_known: bool = True
    final_error: BaseException | None = None


CALL: ContextVar[Call | None] = ContextVar("taskqueue.call", default=None)


def call_of(request: Any) -> Call:
    """Raises the call's final error, as that has no header to tell the SDK not to try again."""
    call = CALL.get()
    if call is None or not (call.is_known or request.headers.get(RETRY_COUNT_HEADER, "0") != "0"):
        call = Call(is_known=False)
        CALL.set(call)
    if call.final_error is not None:
        raise call.final_error
    return call


def retries_itself(outcome: Outcome, never_left: bool) -> bool:
    if outcome.status is not None:
        return outcome.kind is Kind.FAILED and outcome.status >= 500  # Such as 507, which only SDKs retry.
    return (
        outcome.is_repeatable
        and outcome.method == "POST"
        and not never_left
        and outcome.kind is not Kind.REFUSED
    )


def forbid_second_try(call: Call, result: Any) -> None:
    if isinstance(result, BaseException):
        call.final_error = result
    else:
        result.headers["x-should-retry"] = "false"
