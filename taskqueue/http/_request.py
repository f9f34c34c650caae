"""The life of one request of an attached client, whichever client it is.

wait for a slot -> send -> read the reply -> record it -> hand the response over, or round again
"""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

from .._admission.parties import NOBODY
from .._engine.sender import Sender
from .._support.compat import contexts_awaiting
from .._values.outcome import Kind, Outcome
from . import _party, _sdk
from ._classify import fill_in
from ._clients.exchange import Exchange
from ._connection import meaning_of
from ._foreign import host_of
from ._given_up import note_given_up
from ._reply import read_reply
from ._route import IDEMPOTENT_METHODS, Route
from ._rules import HttpRules, says_no_more

# This caller's requests that may hold a slot which it cannot give back by waiting. It may borrow those.
# One is a request whose response is open. The other is one under way, which may run the caller's own code:
# the generator of its body, or on a thread a hook.
_HOLDING: ContextVar[tuple[Sender, ...]] = ContextVar("taskqueue.holding", default=())
_SUCCEEDED = Kind.SUCCEEDED


class Queue(Protocol):
    _rules: HttpRules

    def _sender(self, key: Hashable, others: Sequence[Sender]) -> Sender: ...


class Attachment:
    """What ties one client to its queue."""

    def __init__(self, queue: Queue, key: Callable[[Any], Hashable] | None) -> None:
        self.queue = queue
        self.key = key
        self.paid_retries = _sdk.USUAL_RETRIES

    def send_blocking(self, exchange: Exchange) -> Any:
        try:
            self.send(exchange).send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError("a blocking client's request has suspended")

    async def send(self, exchange: Exchange) -> Any:
        """Gives the last response, or raises the client's last error or the queue's own."""
        host = host_of(exchange.request.url)
        holding = _HOLDING.get()
        sender = self._sender_of(exchange, host, holding)
        if exchange.may_run_callers_code:
            _HOLDING.set((*holding, sender))
        response = None
        outcome = None
        try:
            while True:
                try:
                    if exchange.is_blocking:
                        sender.wait()
                    else:
                        await sender.wait_async()
                except Exception as error:
                    if outcome is None or error is not outcome.error:
                        raise
                    # Patience has run out, and the failure that it waited to retry is its last.
                    _note_last_failure(exchange, error if response is None else response)
                    if response is None:
                        raise
                    return response
                if response is not None:
                    await exchange.discard(response)
                    response = None
                try:
                    response = await exchange.send()
                except Exception as error:
                    outcome = _read(exchange, self.queue._rules, host, None, error)
                    if not _record_failure(sender, exchange, outcome, error):
                        raise
                else:
                    outcome = await _read_response(exchange, self.queue._rules, host, response)
                    if outcome.kind is _SUCCEEDED or not _record_failure(sender, exchange, outcome, response):
                        break
                    if exchange.is_open(response):  # Its connection must not wait with it.
                        await exchange.discard(response)
                        response = None
                sender.release()
            success = outcome if outcome.kind is _SUCCEEDED else None
            if not exchange.is_open(response):
                sender.release(success)
                return response
            if success is not None:
                sender.record_headers(success)
            exchange.hand_over(response, partial(_end_body, sender))
        except BaseException as error:
            replacement = sender.interruption(error)
            sender.abandon()
            if response is not None:
                await exchange.discard(response)
            if exchange.is_for_sdk:
                replacement = _sdk.passable(exchange.request, replacement or error) or replacement
            if replacement is not None:
                raise replacement from (replacement.__cause__ or error.__cause__)
            raise
        finally:
            outcome = None  # Its error's traceback has this frame.
            if exchange.may_run_callers_code:
                _HOLDING.set(holding)
        _note_open(sender)
        for context in () if exchange.is_blocking else contexts_awaiting(asyncio.current_task()):
            context.run(_note_open, sender)
        return response

    def _sender_of(self, exchange: Exchange, host: str | None, holding: Sequence[Sender]) -> Sender:
        request = exchange.request
        key: Hashable = host
        party = NOBODY
        endpoint = ""
        if exchange.is_for_sdk:
            _sdk.stop_second_try(request)
        if self.key is not None:
            key = self.key(request)
        else:
            model = None
            if exchange.is_for_sdk:
                model = _party.model_in(exchange.body())
                key = _party.key_of(host, model)
            if model is None and request.method == "POST":
                model = _party.model_of(exchange.path, exchange.body())
            party = _party.party_of(exchange.credential, model)
            endpoint = _party.endpoint_of(exchange.path)
        sender = self.queue._sender(key, holding)
        is_safe = request.method in IDEMPOTENT_METHODS or exchange.is_for_sdk or self.queue._rules.idempotent
        sender.present(party, endpoint, bool(is_safe))
        if not is_safe:
            sender.note_side_effect()
        elif exchange.is_for_sdk and self.queue._rules.idempotent is not False:
            sender.note_paid_for(self.paid_retries)
        return sender


def _end_body(sender: Sender, error: BaseException | None = None) -> None:
    if error is not None:
        sender.record_broken_body(meaning_of(error).kind)
    sender.release()


def _note_open(sender: Sender) -> None:
    still_holding = (other for other in _HOLDING.get() if other.grant is not None)
    _HOLDING.set((*still_holding, sender))


async def _read_response(exchange: Exchange, rules: HttpRules, host: str | None, response: Any) -> Outcome:
    status = getattr(response, "status_code", None) or response.status
    method = exchange.request.method
    is_plain_get = method == "GET" and rules.own_rule is None
    if status >= 400 or (
        status == 200 and not is_plain_get and _may_refuse_with_200(exchange, rules, response)
    ):
        response = await exchange.peek(response)
    elif rules.own_rule is None and says_no_more(response):
        return Outcome(_SUCCEEDED, host=host, method=method, status=status)
    return _read(exchange, rules, host, response, None)


def _may_refuse_with_200(exchange: Exchange, rules: HttpRules, response: Any) -> bool:
    if rules.own_rule is None:
        # Only GraphQL does, and reading ahead would delay any other reply that is streamed.
        is_graphql = b'"query"' in exchange.body() or "graphql" in str(exchange.request.url).lower()
        if exchange.is_for_sdk or not is_graphql:
            return False
    media_type: str = response.headers.get("content-type", "").partition(";")[0]
    return media_type.strip().endswith(("/json", "+json"))


def _read(
    exchange: Exchange, rules: HttpRules, host: str | None, response: Any, error: Exception | None
) -> Outcome:
    outcome = Outcome(_SUCCEEDED if error is None else Kind.FAILED, response, error)
    result = response if error is None else error
    idempotent = rules.idempotent
    if idempotent is None and exchange.is_for_sdk:
        idempotent = True
    route = Route([exchange.request.method], host)
    fill_in(outcome, result, read_reply(result), route, idempotent, rules.own_rule)
    return outcome


def _record_failure(sender: Sender, exchange: Exchange, outcome: Outcome, result: Any) -> bool:
    """Returns whether the request is sent again. `result` is what the caller gets if not."""
    has_no_reply = outcome.error is not None and outcome.status is None
    never_left = has_no_reply and not meaning_of(result).may_be_done
    is_left_to_sdk = exchange.is_for_sdk and _sdk.retries_itself(outcome, never_left)
    outcome.is_final = is_left_to_sdk or not (never_left or exchange.rewind())
    if sender.record(outcome):
        return True
    if is_left_to_sdk:
        note_given_up(result)
    else:
        _note_last_failure(exchange, result)
    return False


def _note_last_failure(exchange: Exchange, result: Any) -> None:
    """Neither the task around the request nor its SDK is to try it again."""
    note_given_up(result)
    if exchange.is_for_sdk:
        _sdk.forbid_second_try(result)
