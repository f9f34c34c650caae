"""What the engine asks about the attempts of an `http_queue`. It always asks outside its lock."""

import math
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from numbers import Real
from typing import Any

from .._support.log import logger
from .._values.outcome import Kind, Outcome
from ._classify import MOST_BESIDE_A_RESPONSE, read_outcome, result_in, result_of
from ._close import close_response
from ._foreign import host_of
from ._given_up import was_given_up
from ._guard import BodyGuards
from ._quotas import TELLTALE
from ._reachable import DATA_TYPES, PLAIN_TYPES
from ._refusals import GRAPHQL_TELLTALE
from ._reply import MOST_BODY, response_in
from ._route import call_and_note_route

_RAW_TELLTALE = TELLTALE.encode()
_SUCCEEDED = Kind.SUCCEEDED


class HttpRules:
    """Reads results as HTTP, and guards the bodies of retries."""

    def __init__(
        self, idempotent: bool | None = None, throttled: Callable[[Any], object] | None = None
    ) -> None:
        self.idempotent = idempotent
        self.own_rule = None if throttled is None else _OwnRule(throttled)
        self.guard = BodyGuards().guard

    def read(self, value: Any, error: BaseException | None, idempotent: bool | None = None) -> Outcome:
        """How an attempt ended. It never raises. `idempotent` is what the task's view says."""
        if error is None and self.own_rule is None:
            if type(value) in PLAIN_TYPES:
                return Outcome(_SUCCEEDED, value)
            try:
                if outcome := _ordinary_success(value):
                    return outcome
            except Exception:  # An unusual response, which the long way reads.
                pass
        idempotent = self.idempotent if idempotent is None else idempotent
        outcome = read_outcome(value, error, idempotent, self.own_rule)
        if outcome.kind is _SUCCEEDED:
            return outcome
        result = result_in(value, error)
        if was_given_up(error if result is None else result):
            # The request's own limits have heard of it, and the task's must not hear of it again.
            outcome.kind = Kind.FAILED
            outcome.wait = None
            outcome.quotas = ()
            outcome.is_final = True
        return outcome

    def for_another_process(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return partial(call_and_note_route, fn)

    def discard(self, outcome: Outcome) -> None:
        """A retry is certain, so the response's connection can go back to its client."""
        close_response(result_of(outcome))


def _ordinary_success(value: Any) -> Outcome | None:
    """The short way for most results: no response, or a good one of httpx or requests with no quota."""
    if isinstance(value, (tuple, list, dict)):
        parts = value.values() if isinstance(value, dict) else value
        is_data = len(value) > MOST_BESIDE_A_RESPONSE or DATA_TYPES.issuperset(map(type, parts))
        return Outcome(_SUCCEEDED, value) if is_data else None
    status = getattr(value, "status_code", None)
    if status is None:
        return None if hasattr(value, "status") else Outcome(_SUCCEEDED, value)
    if status >= 400 or not says_no_more(value):
        return None
    request = value.request
    return Outcome(_SUCCEEDED, value, host=host_of(request.url), method=request.method, status=status)


def says_no_more(response: Any) -> bool:
    """A quick look at a good response: it states no quota, and holds no refusal in its body."""
    if hasattr(response.headers, "_list"):  # httpx decodes slowly.
        for _, name, _ in response.headers._list:
            if _RAW_TELLTALE in name:
                return False
    elif TELLTALE in "".join(response.headers).lower():
        return False
    body = getattr(response, "_content", None) or b""
    return len(body) > MOST_BODY or GRAPHQL_TELLTALE not in body


class _OwnRule:
    """The user's `throttled`, made safe to call."""

    def __init__(self, throttled: Callable[[Any], object]) -> None:
        self._throttled = throttled
        self._mistakes: set[type] = set()

    def __call__(self, result: object) -> tuple[bool, float | None]:
        if isinstance(result, BaseException) and not isinstance(result, Exception):
            return False, None
        # A rule that is written for responses also works behind `raise_for_status`.
        response = response_in(result)
        mistake = None
        for candidate in (result,) if response is result else (result, response):
            try:
                answer = self._throttled(candidate)
                if isinstance(answer, timedelta):
                    answer = answer.total_seconds()
                if isinstance(answer, Real) and not isinstance(answer, bool):
                    return True, None if math.isnan(answer) else max(0.0, float(answer))
                if answer:
                    return True, None
                mistake = None
            except Exception as error:
                mistake = error
        if mistake is not None and type(result) not in self._mistakes:
            self._mistakes.add(type(result))
            logger.error(
                "`throttled` raised for a %s, which is taken for no refusal. It is given every result and "
                "every error.",
                type(result).__name__,
                exc_info=mistake,
            )
        return False, None
