"""The life of one request of an attached client, whichever client it is.

wait for a slot -> send -> read the reply -> record it -> hand the response over, or round again
"""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any, Protocol

from .._admission.parties import NOBODY
from .._api.current import enclosing
from .._engine.engine import Engine
from .._engine.sender import Sender
from .._scheduling.lifecycle import ENDED
from .._support.compat import contexts_awaiting
from .._time.clock import NEVER
from .._values.outcome import Kind, Outcome
from . import _party, _repeats, _sdk
from ._classify import fill_in
from ._clients.exchange import Exchange
from ._connection import meaning_of
from ._foreign import host_of
from ._given_up import note_given_up, was_given_up
from ._reply import read_reply
from ._route import IDEMPOTENT_METHODS, Route
from ._rules import HttpRules, says_no_more
from ._wanted import CARRIED

# This caller's requests that may hold a slot which it cannot give back by waiting. It may borrow those.
# One is a request whose response is open. The other is one under way, which may run the caller's own code:
# the generator of its body, or on a thread a hook.
_HOLDING: ContextVar[tuple[Sender, ...]] = ContextVar("taskqueue.holding", default=())
_SUCCEEDED = Kind.SUCCEEDED


class Queue(Protocol):
    _rules: HttpRules
    _engine: Engine

    def _sender(self, key: Hashable, others: Sequence[Sender]) -> Sender: ...


class Attachment:
    """What ties one client or host to its queue."""

    def __init__(self, queue: Queue, key: Callable[[Any], Hashable] | None) -> None:
        self.queue = queue
        self.key = key

    def has_ended(self) -> bool:
        """A queue that was shut down still serves the tasks that it is waiting for."""
        engine = self.queue._engine
        if engine.scheduler.lifecycle.state not in ENDED:
            return False
        return not any(supervisor is engine.attempts for supervisor, _, _ in enclosing())

    def is_gone(self) -> bool:
        scheduler = self.queue._engine.scheduler
        return scheduler.lifecycle.state in ENDED and not (scheduler.waiting or scheduler.admission.granted)

    def send_blocking(self, exchange: Exchange) -> Any:
        try:
            self.send(exchange).send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError("a blocking client's request has suspended")

    def send(self, exchange: Exchange) -> Coroutine[Any, Any, Any]:
        """Gives the last response, or raises the client's last error or the queue's own."""
        return _RetryLoop(self, exchange).send()


class _RetryLoop:
    __slots__ = ("_call", "_exchange", "_holding", "_host", "_idempotent", "_paid_sends", "_rules", "_sender")

    def __init__(self, attachment: Attachment, exchange: Exchange) -> None:
        request = exchange.request
        self._exchange = exchange
        self._rules = attachment.queue._rules
        self._host = exchange.host or host_of(request.url)
        self._holding = _HOLDING.get()
        self._call = _sdk.call_of(request) if exchange.is_for_sdk else None
        self._paid_sends = NEVER  # How many more times it may go unanswered.
        model = _model_of(exchange) if request.method == "POST" else None
        if attachment.key is not None:
            self._sender = attachment.queue._sender(attachment.key(request), self._holding)
            party = NOBODY
            endpoint = ""
        else:
            key = _party.key_of(self._host, model) if exchange.is_for_sdk else self._host
            self._sender = attachment.queue._sender(key, self._holding)
            party = _party.party_of(exchange.credential, exchange.maker, model)
            endpoint = _party.endpoint_of(exchange.path)
        self._idempotent = self._sender.ticket.terms.idempotent
        if self._idempotent is None:
            self._idempotent = self._rules.idempotent
        self._sender.present(party, endpoint, self._find_whether_safe(model))

    def _find_whether_safe(self, model: str | None) -> bool:
        exchange = self._exchange
        request = exchange.request
        if self._idempotent is False and self._call is not None:
            return False
        if self._call is not None:
            self._sender.note_paid_for(self._call.max_retries)
            self._idempotent = True
        elif request.method == "POST" and self._idempotent is None and _repeats.is_safe_post(exchange, model):
            self._sender.note_paid_for(_repeats.PAID_SENDS - 1)
            self._paid_sends = _repeats.paid_sends(exchange)
            self._idempotent = True
        is_safe = request.method in IDEMPOTENT_METHODS or bool(self._idempotent)
        if not is_safe:
            self._sender.note_side_effect()
        return is_safe

    async def send(self) -> Any:
        sender = self._sender
        exchange = self._exchange
        if exchange.may_run_callers_code:
            _HOLDING.set((*self._holding, sender))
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
                    self._note_last_failure(error if response is None else response)
                    if response is None:
                        raise
                    return response
                if response is not None:
                    await exchange.discard(response)
                    response = None
                if sender.has_waited or outcome is not None:
                    await self._renew()
                try:
                    response = await self._send_once()
                except Exception as error:
                    outcome = self._read(None, error)
                    if not self._record_failure(outcome, error):
                        raise
                else:
                    status = getattr(response, "status_code", None) or response.status
                    if status >= 400 or self._may_refuse(response, status):
                        outcome = self._read(await exchange.peek(response), None)
                    else:
                        outcome = self._read_success(response, status)
                    if outcome.kind is _SUCCEEDED or not self._record_failure(outcome, response):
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
            call = self._call if exchange.request.method == "POST" else None
            exchange.hand_over(response, partial(_end_body, sender, call, bool(self._idempotent)))
        except BaseException as error:
            replacement = sender.interruption(error)
            sender.abandon()
            if response is not None:
                await exchange.discard(response)
            if self._call is not None and isinstance(replacement or error, _sdk.OUR_ERRORS):
                _sdk.forbid_second_try(self._call, replacement or error)
            if replacement is not None:
                raise replacement from (replacement.__cause__ or error.__cause__)
            raise
        finally:
            outcome = None  # Its error's traceback has this frame.
            if exchange.may_run_callers_code:
                _HOLDING.set(self._holding)
        _note_open(sender)
        for context in () if exchange.is_blocking else contexts_awaiting(asyncio.current_task()):
            context.run(_note_open, sender)
        return response

    async def _renew(self) -> None:
        await self._exchange.renew()
        if self._call is not None:
            await _sdk.renew_aws_signature(self._call, self._exchange.request)

    async def _send_once(self) -> Any:
        self._exchange.is_reading_body = False
        before = CARRIED.get()
        CARRIED.set([(self._host, self._exchange.library)])
        try:
            return await self._exchange.send()
        finally:
            CARRIED.set(before)  # `reset` raises if the garbage collector is closing this coroutine.

    def _read_success(self, response: Any, status: int) -> Outcome:
        """Most responses need no reading."""
        is_plain = self._rules.own_rule is None and says_no_more(response)
        return _success_at(self._host, status) if is_plain else self._read(response, None)

    def _may_refuse(self, response: Any, status: int) -> bool:
        is_plain_get = self._exchange.request.method == "GET" and self._rules.own_rule is None
        return (
            status == 200 and not is_plain_get and _may_refuse_with_200(self._exchange, self._rules, response)
        )

    def _read(self, response: Any, error: Exception | None) -> Outcome:
        outcome = Outcome(_SUCCEEDED if error is None else Kind.FAILED, response, error)
        result = response if error is None else error
        route = Route([self._exchange.request.method], self._host)
        fill_in(outcome, result, read_reply(result), route, self._idempotent, self._rules.own_rule)
        if outcome.kind is Kind.UNREACHABLE and self._exchange.is_reading_body:
            outcome.kind = Kind.SERVER_ERROR  # The server is there, and it may be only this item.
        return outcome

    def _record_failure(self, outcome: Outcome, result: Any) -> bool:
        """Returns whether the request is sent again. `result` is what the caller gets if not."""
        has_no_reply = outcome.error is not None and outcome.status is None
        never_left = outcome.never_left
        self._paid_sends -= has_no_reply and not never_left
        is_left_to_sdk = self._call is not None and _sdk.retries_itself(outcome)
        is_spent = is_left_to_sdk or self._paid_sends <= 0 or was_given_up(result)
        outcome.is_final = is_spent or not (never_left or self._exchange.rewind())
        if self._sender.record(outcome):
            return True
        if is_left_to_sdk:
            note_given_up(result)
        else:
            self._note_last_failure(result)
        return False

    def _note_last_failure(self, result: Any) -> None:
        """Neither the task around the request nor its SDK is to try it again."""
        note_given_up(result)
        if self._call is not None:
            _sdk.forbid_second_try(self._call, result)


@lru_cache(maxsize=256)
def _success_at(host: str | None, status: int) -> Outcome:
    """It is never changed."""
    return Outcome(_SUCCEEDED, host=host, status=status)


def _model_of(exchange: Exchange) -> str | None:
    model = _party.model_in(exchange.body()) if exchange.is_for_sdk else None
    return model or _party.model_of(exchange.path, exchange.body())


def _end_body(
    sender: Sender, call: _sdk.Call | None, is_safe: bool, error: BaseException | None = None
) -> None:
    if error is not None:
        sender.record_broken_body(meaning_of(error).kind)
        if call is not None and call.is_under_way:  # anthropic asks for a stream, and reads it whole.
            note_given_up(error)
            if not is_safe:
                _sdk.forbid_second_try(call, error)
    sender.release()


def _note_open(sender: Sender) -> None:
    still_holding = (other for other in _HOLDING.get() if other.grant is not None)
    _HOLDING.set((*still_holding, sender))


def _may_refuse_with_200(exchange: Exchange, rules: HttpRules, response: Any) -> bool:
    if rules.own_rule is None:
        # Only GraphQL and gateways to models do. Reading ahead would delay any other reply that is streamed.
        is_graphql = b'"query"' in exchange.body() or "graphql" in str(exchange.request.url).lower()
        if exchange.is_for_sdk or not (is_graphql or exchange.path.endswith("/completions")):
            return False
    media_type: str = response.headers.get("content-type", "").partition(";")[0]
    return media_type.strip().endswith(("/json", "+json"))
