"""The life of one request of an attached client, whichever client it is.

wait for a slot -> send -> read the reply -> record it -> hand the response over, or round again
"""

import asyncio
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, Protocol

from .._api.slot import Call
from .._values.outcome import Kind, Outcome
from . import _sdk
from ._classify import fill_in
from ._clients.exchange import Exchange
from ._connection import meaning_of
from ._foreign import host_of
from ._given_up import note_given_up
from ._reply import read_reply
from ._route import IDEMPOTENT_METHODS, Route
from ._rules import HttpRules, says_no_more

# This caller's requests whose responses may still be open. It may borrow their slots.
_OPEN: ContextVar[tuple[Call, ...]] = ContextVar("taskqueue.open_responses", default=())
_SUCCEEDED = Kind.SUCCEEDED


class Queue(Protocol):
    _rules: HttpRules

    def _request_call(self, key: Hashable, open_calls: tuple[Call, ...]) -> Call: ...


class Attachment:
    """What ties one client to its queue."""

    def __init__(self, queue: Queue, key: Callable[[Any], Hashable] | None) -> None:
        self.queue = queue
        self.key = key

    def send_blocking(self, exchange: Exchange) -> Any:
        try:
            self.send(exchange).send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError("a blocking client's request has suspended")

    async def send(self, exchange: Exchange) -> Any:
        """Gives the last response, or raises the client's last error or the queue's own."""
        request, rules, is_for_sdk = exchange.request, self.queue._rules, exchange.is_for_sdk
        host = host_of(request.url)
        if is_for_sdk:
            _sdk.stop_second_try(request)
        key = self.key(request) if self.key else _sdk.key_of(host, exchange.body()) if is_for_sdk else host
        open_calls = _OPEN.get()
        call = self.queue._request_call(key, open_calls)
        response = None
        try:
            while True:
                if exchange.is_blocking:
                    call.wait()
                else:
                    loop = asyncio.get_running_loop()
                    if (woken := call.line_up(loop)) is not None:
                        await woken
                    call.enter(loop)
                try:
                    response = await exchange.send()
                except Exception as error:
                    outcome = _read(exchange, rules, host, None, error)
                    if not _record_failure(call, exchange, outcome, error):
                        raise
                else:
                    outcome = await _read_response(exchange, rules, host, response)
                    if outcome.kind is _SUCCEEDED or not _record_failure(call, exchange, outcome, response):
                        break
                    await exchange.discard(response)
                    response = None
                call.release()
            if request.method not in IDEMPOTENT_METHODS and not (is_for_sdk or rules.idempotent):
                call.note_side_effect()
            if not exchange.is_open(response):
                call.release(outcome)
            else:
                if outcome.kind is _SUCCEEDED:
                    call.record(outcome)
                exchange.hand_over(response, call.release)
        except BaseException as error:
            replacement = call.interruption(error)
            call.abandon()
            if response is not None:
                await exchange.discard(response)
            if is_for_sdk:
                replacement = _sdk.passable(request, replacement or error) or replacement
            if replacement is not None:
                raise replacement from (replacement.__cause__ or error.__cause__)
            raise
        if call.attempt is not None or open_calls:
            _OPEN.set(tuple(it for it in (*open_calls, call) if it.attempt is not None))
        return response


async def _read_response(exchange: Exchange, rules: HttpRules, host: str | None, response: Any) -> Outcome:
    status, method = getattr(response, "status_code", None) or response.status, exchange.request.method
    if status >= 400 or (status == 200 and _may_refuse_with_200(exchange, rules, response)):
        response = await exchange.peek(response)
    elif rules.own_rule is None and says_no_more(response):
        return Outcome(_SUCCEEDED, host=host, method=method, status=status)
    return _read(exchange, rules, host, response, None)


def _may_refuse_with_200(exchange: Exchange, rules: HttpRules, response: Any) -> bool:
    if rules.own_rule is None:
        # Only GraphQL does, and reading ahead would delay any other reply that is streamed.
        if exchange.request.method == "GET" or exchange.is_for_sdk:
            return False
        if b'"query"' not in exchange.body() and "graphql" not in str(exchange.request.url).lower():
            return False
    return bool(
        response.headers.get("content-type", "").partition(";")[0].strip().endswith(("/json", "+json"))
    )


def _read(
    exchange: Exchange, rules: HttpRules, host: str | None, response: Any, error: Exception | None
) -> Outcome:
    outcome = Outcome(_SUCCEEDED if error is None else Kind.FAILED, response, error)
    result = response if error is None else error
    idempotent = exchange.is_for_sdk or None if rules.idempotent is None else rules.idempotent
    fill_in(
        outcome,
        result,
        read_reply(result),
        Route([exchange.request.method], host),
        idempotent,
        rules.own_rule,
    )
    return outcome


def _record_failure(call: Call, exchange: Exchange, outcome: Outcome, result: Any) -> bool:
    """Returns whether the request is sent again. `result` is what the caller gets if not."""
    never_left = outcome.status is None and not meaning_of(result).may_be_done if outcome.error else False
    is_left_to_sdk = exchange.is_for_sdk and _sdk.retries_itself(outcome, never_left)
    outcome.is_final = is_left_to_sdk or not (never_left or exchange.rewind())
    if call.record(outcome):
        return True
    note_given_up(result)
    if exchange.is_for_sdk and not is_left_to_sdk:
        _sdk.forbid_second_try(result)
    return False
