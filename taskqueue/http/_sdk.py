"""Sharing the retries with an SDK that has its own, as openai and anthropic do.

The queue retries what the server turned away or never got. The SDK is then told not to try again. What may
have been paid for, a POST that timed out or broke off, is left to the SDK, which knows its `max_retries`.
"""

import sys
from concurrent.futures import CancelledError
from contextvars import ContextVar
from functools import cache
from typing import Any

from .._values.errors import DeadlockError, GaveUp, QueueClosed, TaskTimeout
from .._values.outcome import Kind, Outcome

# These SDKs, and the many that are built like them, count their own retries in this header.
RETRY_COUNT_HEADER = "x-stainless-retry-count"
USUAL_RETRIES = 2  # Their `max_retries`, where only their inner client was attached.
_OUR_ERRORS = (CancelledError, DeadlockError, GaveUp, QueueClosed, TaskTimeout)

# The error that this caller's last request ended with, if the SDK is not to try that request again.
_FINAL_ERROR: ContextVar[BaseException | None] = ContextVar("taskqueue.final_error", default=None)


def retries_itself(outcome: Outcome, never_left: bool) -> bool:
    if outcome.status is not None:
        return outcome.kind is Kind.FAILED and outcome.status >= 500  # Such as 507, which only SDKs retry.
    return (
        outcome.is_repeatable
        and outcome.method == "POST"
        and not never_left
        and outcome.kind is not Kind.REFUSED
    )


def forbid_second_try(result: Any) -> None:
    if isinstance(result, BaseException):
        _FINAL_ERROR.set(result)
    else:
        result.headers["x-should-retry"] = "false"


def stop_second_try(request: Any) -> None:
    """An error has no header to tell the SDK so. If it tries again, it gets the same error, unsent."""
    if (error := _FINAL_ERROR.get()) is not None:
        if request.headers[RETRY_COUNT_HEADER] != "0":
            raise error
        _FINAL_ERROR.set(None)


def passable(request: Any, error: BaseException) -> BaseException | None:
    """anthropic takes any error but its own for a broken connection, so ours must be one of its own too."""
    anthropic = sys.modules.get("anthropic")
    if anthropic is None or type(error) not in _OUR_ERRORS or "anthropic-version" not in request.headers:
        return None
    ours: Any = type(error)
    twin = _both(ours, anthropic.AnthropicError)(*error.args)
    vars(twin).update(vars(error))
    return twin


@cache
def _both(ours: type[BaseException], theirs: type) -> type[BaseException]:
    def as_ours(error: BaseException) -> tuple[Any, ...]:
        return ours, error.args, vars(error)

    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__, "__reduce__": as_ours})
