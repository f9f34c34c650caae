"""What the engine asks about the attempts of an `http_queue`. It always asks outside its lock."""

import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from numbers import Real
from typing import Any

from .._engine.reporter import describe
from .._support.log import logger, name_of
from .._values.errors import TaskFailed
from .._values.outcome import Kind, Outcome
from ._bodies import files_at_risk, marks_of, put_back
from ._classify import MOST_BESIDE_A_RESPONSE, read_outcome, result_in
from ._close import close_response
from ._foreign import attribute, host_of
from ._given_up import note_given_up, was_given_up
from ._quotas import TELLTALE
from ._reachable import PLAIN_TYPES, Search
from ._refusals import GRAPHQL_TELLTALE
from ._reply import MOST_BODY, response_in
from ._route import call_and_note_route, route_of

_DATA_TYPES = PLAIN_TYPES | {dict, list, tuple}
_RAW_TELLTALE = TELLTALE.encode()
_MOST_REMEMBERED = 1000
_SUCCEEDED = Kind.SUCCEEDED


class HttpRules:
    """Reads results as HTTP, and guards the bodies of retries."""

    def __init__(
        self, idempotent: bool | None = None, throttled: Callable[[Any], object] | None = None
    ) -> None:
        self.idempotent = idempotent
        self.own_rule = None if throttled is None else _OwnRule(throttled)
        # The code of functions whose first call could reach no stream. Later calls are searched only if
        # they fail, and a stream that is found then must stand at its start.
        self._streamless: set[object] = set()

    def read(self, value: Any, error: BaseException | None) -> Outcome:
        """How an attempt ended. It never raises."""
        if error is None and self.own_rule is None:
            if type(value) in PLAIN_TYPES:
                return Outcome(_SUCCEEDED, value)
            try:
                if outcome := _ordinary_success(value):
                    return outcome
            except Exception:  # An unusual response, which the long way reads.
                pass
        outcome = read_outcome(value, error, self.idempotent, self.own_rule)
        if outcome.kind is _SUCCEEDED:
            return outcome
        result = result_in(value, error)
        if was_given_up(error if result is None else result):
            # The request's own limits have heard of it, and the task's must not hear of it again.
            outcome.kind, outcome.wait, outcome.quotas, outcome.is_final = Kind.FAILED, None, (), True
        return outcome

    def before_attempt(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], source: object
    ) -> object:
        """What `prepare_retry` will need to know of the time before the attempt."""
        try:
            inner = fn.func if type(fn) is partial else fn
            code = getattr(inner, "__code__", None) or type(inner)
            if code in self._streamless and not (
                (args and not PLAIN_TYPES.issuperset(map(type, args)) and _may_hold_file(args, 1))
                or (kwargs and _may_hold_file(kwargs.values(), 3))
                or (type(fn) is partial and _may_hold_file((*fn.args, *fn.keywords.values()), 3))
            ):
                return (), source
            marks = marks_of(fn, args, kwargs, source)
            if not marks:
                if len(self._streamless) >= _MOST_REMEMBERED:
                    self._streamless.clear()
                self._streamless.add(code)
            return marks, source
        except Exception:
            logger.debug("Could not look for the bodies of %s", name_of(fn), exc_info=True)
            return (), source

    def prepare_retry(
        self,
        outcome: Outcome,
        snapshot: Any,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Callable[[], None] | None:
        """Put the task's bodies back where they were. Returns what is left to check as the retry begins.

        Raises:
            TaskFailed: A retry could send a spent body.
        """
        marks, source = snapshot
        search, may_have_body = Search(fn, args, kwargs), route_of(_result_of(outcome)).may_have_body
        at_risk = files_at_risk(search, source) if may_have_body else []  # First, so no closing goes unseen.
        spent = put_back(search, marks, source, may_have_body=may_have_body)
        if spent is not None:
            cause = outcome.error if outcome.value is None else None
            raise TaskFailed(_why_not_retried(fn, describe(outcome), spent), outcome.value) from cause
        return partial(_check_still_open, fn, describe(outcome), at_risk) if at_risk else None

    def for_another_process(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return partial(call_and_note_route, fn)

    def discard(self, outcome: Outcome) -> None:
        """A retry is certain, so the response's connection can go back to its client."""
        close_response(_result_of(outcome))


def _check_still_open(fn: Callable[..., Any], failure: str, files: list[object]) -> None:
    for file in files:
        if attribute(file, "closed"):
            # It carries no cause, or the server's one failure would be counted twice.
            error = TaskFailed(_why_not_retried(fn, failure, file))
            note_given_up(error)
            raise error


def _why_not_retried(fn: Callable[..., Any], failure: str, spent: object) -> str:
    return (
        f"{name_of(fn)} got {failure} and was not retried: it uses a "
        f"{type(spent).__name__} that can be read only once, so a retry could send an empty or "
        "partial body. Open the file inside the task, make the generator there, or pass bytes. Or "
        "give the client to queue.attach(), which repeats the request and not the task."
    )


def _result_of(outcome: Outcome) -> object:
    return result_in(outcome.value, outcome.error if outcome.value is None else None)


def _ordinary_success(value: Any) -> Outcome | None:
    """The short way for most results: no response, or a good one of httpx or requests with no quota."""
    if isinstance(value, (tuple, list, dict)):
        parts = value.values() if isinstance(value, dict) else value
        is_data = len(value) > MOST_BESIDE_A_RESPONSE or _DATA_TYPES.issuperset(map(type, parts))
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
    if raw := getattr(response.headers, "raw", None):  # httpx decodes slowly.
        has_quota = _RAW_TELLTALE in b"".join(dict(raw)).lower()
    else:
        has_quota = TELLTALE in "".join(response.headers).lower()
    body = getattr(response, "_content", None) or b""
    return not has_quota and (len(body) > MOST_BODY or GRAPHQL_TELLTALE not in body)


def _may_hold_file(values: Any, depth: int) -> bool:
    """A quick look at arguments, which differ from call to call."""
    for value in values:
        kind = type(value)
        if kind in PLAIN_TYPES:
            continue
        if kind not in _DATA_TYPES:
            if hasattr(kind, "__next__") or (hasattr(kind, "__enter__") and hasattr(value, "seek")):
                return True
        elif depth and len(value) <= _MOST_REMEMBERED:
            inside = value.values() if kind is dict else value
            if not PLAIN_TYPES.issuperset(map(type, inside)) and _may_hold_file(inside, depth - 1):
                return True
    return False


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
