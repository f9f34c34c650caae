"""Sharing the retries with an SDK that has its own, as openai, anthropic and botocore do.

The queue retries what the server turned away or never got. The SDK is then told not to try again. What may
have been paid for or carried out is left to the SDK, which knows its `max_retries`. That is a model's call
that got no reply, and any request that the queue itself would not repeat after a fault.
"""

import copy
import re
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from .._servers.outcome import CallOutcome
from .._values.errors import DeadlockError, GaveUp, QueueClosed, TaskTimeout
from ._clients.signing import resolved

# These SDKs, and the many that are built like them, name their language in one header. Most also count
# their own retries in another.
LANGUAGE_HEADER = "x-stainless-lang"
RETRY_COUNT_HEADER = "x-stainless-retry-count"
OUR_ERRORS = (CancelledError, DeadlockError, GaveUp, QueueClosed, TaskTimeout)
_AWS_SIGNATURE = re.compile(r"AWS4-.*SignedHeaders=([^,\s]+)")


@dataclass(slots=True)
class Call:
    """One call of an SDK, with all its own retries.

    Attributes:
        provider: Makes its bearer token, unless that is fixed.
        prepare: Its last step before a request is sent, in which a client for AWS signs that.
        admin_key: A fixed token that some of its client's calls use in place of the provider's.
        request: Its latest.
        is_known: Its SDK tells where it begins and ends. One that is only built like these does not.
        is_under_way: The SDK has not returned, so it will itself retry a body that breaks off.
        final_error: What a request of it ended with, if the SDK is not to try again.
    """

    provider: Callable[[], Any] | None = None
    prepare: Callable[[Any], Any] | None = None
    admin_key: str | None = None
    request: Any = None
    is_known: bool = True
    is_under_way: bool = False
    final_error: BaseException | None = None

    def forbid_second_try(self, result: Any) -> None:
        if isinstance(result, BaseException):
            self.final_error = result
        else:
            result.headers["x-should-retry"] = "false"


CALL: ContextVar[Call | None] = ContextVar("taskqueue.call", default=None)


def call_of(request: Any) -> Call:
    """Raises the call's final error, as that has no header to tell the SDK not to try again."""
    call = CALL.get()
    if call is None or not (call.is_known or request.headers.get(RETRY_COUNT_HEADER, "0") != "0"):
        call = Call(is_known=False)
        CALL.set(call)
    call.request = request if call.is_known else None
    if call.final_error is not None:
        raise call.final_error
    return call


async def renew_aws_signature(call: Call, request: Any) -> None:
    """A hop of a redirect that has been stripped of its signature gets none."""
    if call.prepare is None or not (match := _AWS_SIGNATURE.match(request.headers.get("authorization", ""))):
        return
    # A tracer's headers change with each attempt, so only those that were signed before are signed again.
    names = [*match[1].split(";"), "connection"]  # An old anthropic fails if it cannot leave that out itself.
    twin = copy.copy(request)
    vars(twin).update(vars(request))  # httpx leaves the body's stream out of a copy.
    twin.headers = type(request.headers)([it for it in request.headers.multi_items() if it[0] in names])
    await resolved(call.prepare(twin))
    request.headers.update(twin.headers)


def retries_itself(outcome: CallOutcome, is_paid_for: bool) -> bool:
    if outcome.status is None and is_paid_for:
        return not outcome.never_left
    is_fault = outcome.status is None or outcome.status == 408 or outcome.status >= 500
    return is_fault and not outcome.is_repeatable
