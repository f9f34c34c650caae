"""The life of one request that a queue carries, whichever client it is.

    wait for a slot -> send -> read the reply -> record it -> hand the response over, or round again

A response that is handed over with its body unread keeps its slot until that `Body` has ended. If the body
of a GET breaks off, a second loop asks for the rest. It borrows the slot, but is paced like any request.
"""

import asyncio
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from .._engine.options import check_key
from .._servers.gates import TaskCall
from .._servers.outcome import CallOutcome
from .._servers.sender import RequestCall, Sender
from .._support.compat import contexts_awaiting, running_loop
from .._time.clock import NEVER
from .._values.errors import GaveUp
from .._values.outcome import Kind
from . import _identity, _repeats, _sdk
from ._body import Body, Source
from ._classify import fill_in
from ._clients.exchange import Exchange
from ._clients.signing import note_for
from ._connection import meaning_of
from ._download import Download, resumable
from ._foreign import host_of
from ._given_up import as_client_error, note_given_up, was_given_up
from ._hidden_errors import how_far_to_peek, says_no_more
from ._model_call import Listener, ModelCall
from ._reply import lower_headers, read_reply, status_of
from ._route import IDEMPOTENT_METHODS, Route, note_route
from ._rules import HttpRules

# While a request is out: its host and its library. One library may send through another, which must let it
# pass, and then empties this list.
CARRIED: ContextVar[list[str | None] | None] = ContextVar("taskqueue.carried", default=None)
# This caller's requests that may hold a slot which it cannot give back by waiting. It may borrow those.
# One is a request whose response is open. The other is one under way, which may run the caller's own code:
# the generator of its body, or on a thread a hook.
_HOLDING: ContextVar[tuple[Sender, ...]] = ContextVar("taskqueue.holding", default=())
_SUCCEEDED = Kind.SUCCEEDED
_PAID_SENDS = 3


class RetryLoop:
    _needs_renewal = False
    _body: Body | None = None  # Of the latest response, if that had one to read.
    _listener: Listener | None = None  # It hears that body, if that is a model's answer.
    _model_call: ModelCall | None = None
    _paid_sends = NEVER  # How many more times it may go unanswered.

    def __init__(
        self, queue: Any, key_of: Callable[[Any], Hashable] | None, exchange: Exchange, *lenders: Sender
    ) -> None:
        request = exchange.request
        engine = queue._engine
        self._queue = queue
        self._key_of = key_of
        self._exchange = exchange
        self._tries = 0  # With those that have asked for the rest of its body.
        self._rules: HttpRules = engine.settings.classifier.rules
        self._rules.missed_hosts = None
        self._holding = _HOLDING.get()
        self._call = _sdk.call_of(request) if exchange.is_for_sdk else note_for(request.headers).call
        call = RequestCall()
        call.host = self._host = exchange.host or host_of(request.url)
        call.blocks_a_loop = exchange.is_blocking and running_loop() is not None
        call.endpoint = _identity.endpoint_of(exchange.path)
        is_post = request.method == "POST"
        model = _identity.model_of(exchange.path, exchange.body(), exchange.is_for_sdk) if is_post else None
        if key_of is not None:
            key = check_key(key_of(request))
            call.host = None  # The user has said whose limit it is, so no endpoint is set apart.
        else:
            key = (self._host, model) if exchange.is_for_sdk and model is not None else self._host
            call.credential = _identity.digest_of(exchange.credential, exchange.query, exchange.maker)
            call.model = model
        self._sender = Sender(engine, queue._options.fixed, call, key, self._holding + lenders)
        job = self._sender.job
        if call.task is not None and call.task.job.record.failed_request is not None:
            self._take_over_suspicions(call.task.job.record)
        if is_post and _repeats.is_for_model(exchange, model):
            self._model_call = ModelCall(engine, job, exchange, self._host, model)

        idempotent = self._rules.idempotent if job.terms.idempotent is None else job.terms.idempotent
        self._forbids_repeats = idempotent is False
        if idempotent is None and request.method not in IDEMPOTENT_METHODS:
            only_asks = self._model_call is not None and self._model_call.only_asks
            idempotent = only_asks or "idempotency-key" in map(str.lower, request.headers)
            self._paid_sends = _PAID_SENDS if idempotent else NEVER
        call.is_repeatable = self._is_safe = idempotent is not False

    def _take_over_suspicions(self, task: TaskCall) -> None:
        """A task may have a retry loop of its own. A bad item need not be found out anew in each round."""
        fingerprint, suspicions = task.failed_request
        task.failed_request = None
        if fingerprint == self._fingerprint():
            self._sender.job.record.suspicions = suspicions
            for suspicion in suspicions.values():
                suspicion.backoffs = 0  # Each request begins with short waits.

    def _fingerprint(self) -> int:
        request = self._exchange.request
        credential = self._sender.job.record.credential
        return hash((request.method, str(request.url), credential, self._exchange.body()))

    async def send(self) -> Any:
        """Gives the last response, or raises the client's last error or the queue's own."""
        sender = self._sender
        exchange = self._exchange
        if self._model_call is not None and (kept := await self._model_call.kept_response()) is not None:
            sender.note_kept_reply()
            return kept
        if exchange.may_run_callers_code:
            _HOLDING.set((*self._holding, sender))
        response = None
        try:
            while True:
                if not (sender.wait() if exchange.is_blocking else await sender.wait_async()):
                    raise sender.why_ended()
                if response is not None:
                    await exchange.discard(response)
                    response = self._body = self._listener = None
                if self._needs_renewal or sender.has_waited:
                    await self._renew()

                try:
                    response = await self._send_once()
                    outcome = await self._receive(response)
                except Exception as error:
                    if not self._record_failure(self._read_error(error), error):
                        raise
                else:
                    if outcome.kind is _SUCCEEDED or not self._record_failure(outcome, response):
                        break
                if self._body is not None:
                    await self._body.close()  # Its connection must not wait with it.
                self._needs_renewal = True
                sender.release()
            is_open = self._hand_over(outcome)
            if self._model_call is not None:
                await self._model_call.return_to_task(self._body)
        except BaseException as error:
            replacement = sender.why_ended() if sender.was_interrupted(error) else None
            sender.abandon()
            if response is not None:
                await exchange.discard(response)
            if self._model_call is not None:
                await self._model_call.return_to_task(None)
            if (replacement := self._error_for_caller(replacement or error)) is not error:
                raise replacement from (replacement.__cause__ or error.__cause__)
            raise
        finally:
            # The traceback of an error has this frame, and a body that can be resumed has this object.
            outcome = replacement = self._body = None  # type: ignore[assignment]
            if exchange.may_run_callers_code:
                _HOLDING.set(self._holding)
        if is_open:
            _note_open(sender)
            for context in () if exchange.is_blocking else contexts_awaiting(asyncio.current_task()):
                context.run(_note_open, sender)
        return response

    async def _renew(self) -> None:
        """Make the credentials afresh."""
        sender = self._sender
        exchange = self._exchange
        is_watched = exchange.maker is not None
        if is_watched:
            sender.watch_signing()
        await exchange.renew(is_retry=self._needs_renewal)
        if self._call is not None:
            await _sdk.renew_aws_signature(self._call, exchange.request)
        # They are not made again after this wait, or a slow signer would never get to send.
        if is_watched and sender.has_lost_slot():
            has_slot = sender.wait() if exchange.is_blocking else await sender.wait_async()
            if not has_slot:
                raise sender.why_ended()

    async def _send_once(self) -> Any:
        self._tries += 1
        before = CARRIED.get()
        CARRIED.set([self._host, self._exchange.library])
        try:
            return await self._exchange.send()
        except asyncio.CancelledError:
            if self._model_call is not None:  # The model may go on, and be paid for.
                self._model_call.note_break()
            raise
        finally:
            CARRIED.set(before)  # `reset` raises if the garbage collector is closing this coroutine.

    # Reading the reply

    async def _receive(self, response: Any) -> CallOutcome:
        """Read as much of the body as it takes to tell how the request went."""
        exchange = self._exchange
        status = self._status = getattr(response, "status_code", None) or response.status
        if self._model_call is not None and status == 200:
            self._listener = Listener(self._model_call, lower_headers(response.headers))
        body = self._body = exchange.tap(response, partial(self._body_of, response.headers))
        if body is None and self._listener is not None:
            self._listener.hear_whole(exchange.content_of(response))
        if body is not None and status < 300 and not exchange.is_streamed:
            await exchange.load(response, body)
        has_own_rule = self._rules.own_rule is not None
        is_ordinary = status < 400 and not has_own_rule and says_no_more(response)
        is_enough = None
        if not (is_ordinary and exchange.request.method == "GET"):
            is_enough = how_far_to_peek(
                exchange,
                status,
                response.headers,
                is_for_model=bool(self._model_call),
                has_own_rule=has_own_rule,
            )
        if body is not None:
            if is_enough is not None:
                response = exchange.holding(response, await body.peek(is_enough))
            if body.error is not None and status < 300:
                return self._read_error(body.error)
        if is_enough is None and is_ordinary:
            return _success_at(self._host, status)
        return self._read(response, None)

    def _body_of(self, headers: Any, source: Source) -> Body:
        if self._status < 300 and self._exchange.request.method == "GET" and self._is_safe:
            source = resumable(source, self._status, headers, self._exchange, self._ask_again)
        return Body(source, self._listener)

    def _read_error(self, error: Exception) -> CallOutcome:
        outcome = self._read(None, error)
        if outcome.kind is Kind.UNREACHABLE and self._body is not None:
            outcome.kind = Kind.SERVER_ERROR  # The server is there, and it may be only this item.
        return outcome

    def _read(self, response: Any, error: Exception | None) -> CallOutcome:
        exchange = self._exchange
        outcome = CallOutcome(_SUCCEEDED if error is None else Kind.FAILED, response, error)
        result = response if error is None else error
        method = exchange.request.method
        route = Route(method, self._host, method in IDEMPOTENT_METHODS, is_for_model=bool(self._model_call))
        if error is not None:
            note_route(error, route)
        if (reply := read_reply(result)) is not None:
            reply.sent = exchange.path, exchange.query, exchange.body()
        fill_in(outcome, result, reply, route, self._is_safe, self._rules.own_rule)
        return outcome

    # Ending

    def _record_failure(self, outcome: CallOutcome, result: Any) -> bool:
        """Returns whether the request is sent again. `result` is what the caller gets if not."""
        never_left = outcome.never_left and not self._exchange.has_spent_generator()
        has_no_reply = outcome.error is not None and outcome.status is None
        may_be_paid_for = (has_no_reply or outcome.kind is Kind.TIMED_OUT) and not never_left
        self._paid_sends -= may_be_paid_for
        if may_be_paid_for and self._model_call is not None and self._body is None:  # A body tells by itself.
            self._model_call.note_break()
        is_paid_for = self._model_call is not None or self._paid_sends != NEVER
        has_sdk_retries = self._call is not None and not self._forbids_repeats
        is_left_to_sdk = has_sdk_retries and _sdk.retries_itself(outcome, is_paid_for)
        body_error = self._body and self._body.error
        is_spent = is_left_to_sdk or self._paid_sends <= 0 or was_given_up(body_error or result)
        outcome.is_final = is_spent or not (never_left or self._exchange.rewind())
        if self._sender.record_failure(outcome):
            return True
        is_unsafe = not is_spent and (outcome.is_final or not outcome.is_repeatable)
        for task in self._sender.job.parents():
            task.job.record.has_unsafe_failure = is_unsafe
        call = self._sender.job.record
        if is_unsafe and outcome.is_repeatable:
            self._rules.tell_of_spent_body(outcome, call.task)
        if call.task is not None:
            call.task.job.record.failed_request = self._fingerprint(), call.suspicions
        # Neither the task around the request nor its SDK is to try it again.
        note_given_up(result)
        if body_error:
            note_given_up(body_error)
        if self._call is not None and not is_left_to_sdk:
            self._call.forbid_second_try(body_error if has_no_reply and body_error else result)
        return False

    def _hand_over(self, outcome: CallOutcome) -> bool:
        """Returns whether the request keeps its slot, as its body is still to come."""
        sender = self._sender
        success = outcome if outcome.kind is _SUCCEEDED else None
        if success is not None and self._listener is not None:
            self._listener.note_success()
        if self._status < 400:
            sender.job.note_reply(success is not None)  # An error inside a 200 may be taken for an answer.
        elif self._status < 500 and self._model_call is not None:
            self._model_call.note_rejection()
        if self._body is None or self._body.is_over:
            sender.release(success)
            return False
        if success is not None:
            sender.record_headers(success)
        call = self._call if self._exchange.request.method == "POST" else None
        self._body.on_end = partial(_end_body, sender, call, self._forbids_repeats)
        return True

    def _error_for_caller(self, error: BaseException) -> BaseException:
        call = self._call
        # An SDK would sleep and try again after its client's error, so it gets its own on the way out.
        if isinstance(error, GaveUp) and (call is None or not call.is_known):
            error = as_client_error(error, *self._exchange.connection_error())
        if call is not None and isinstance(error, _sdk.OUR_ERRORS):
            call.forbid_second_try(error)
        return error

    # Resuming

    async def _ask_again(self, download: Download, more_headers: dict[str, str]) -> Source | None:
        """Give the rest of a body that broke off, unless the retries for that are spent."""
        sender = self._sender
        terms = sender.job.terms
        loop = _Resumption(self._queue, self._key_of, self._exchange.again(more_headers), sender)
        if not terms.has_default_retry:  # A given count bounds all the tries together.
            retries_left = terms.retry.times - self._tries
            if retries_left < 0:
                return None
            loop._sender.job.terms.retry = replace(terms.retry, times=retries_left)
            loop._sender.job.terms.has_default_retry = False
        rest = await loop.resume(download)
        self._tries += loop._tries
        return rest


class _Resumption(RetryLoop):
    """A request for the rest of a body, and then the `Source` of that.

    A try succeeds once it has got further than the caller. So any number of breaks is outlasted, and a body
    that always breaks at one place is a call that keeps failing.
    """

    _needs_renewal = True

    async def resume(self, download: Download) -> Source:
        self._download = download
        try:
            self._response = await self.send()
        finally:
            del self._download  # It will hold this object.
        return self

    async def _receive(self, response: Any) -> CallOutcome:
        self._status = status_of(response) or 0
        if self._status >= 300:
            return await super()._receive(response)
        self._body = self._exchange.tap(response, Body)
        if self._body is not None:
            self._rest = self._body
            await self._download.catch_up(self._rest, self._status, response.headers)
        return self._read(response, None)

    async def read(self) -> bytes:
        return await self._rest.read()

    async def close(self) -> None:
        if self._response is not None:
            await self._exchange.discard(self._response)
        self._response = None


@lru_cache(maxsize=256)
def _success_at(host: str | None, status: int) -> CallOutcome:
    """It is never changed."""
    outcome = CallOutcome(_SUCCEEDED)
    outcome.host = host
    outcome.status = status
    return outcome


def _end_body(sender: Sender, call: _sdk.Call | None, forbids_repeats: bool, error: Exception | None) -> None:
    # anthropic asks for a stream, and reads it whole.
    if error is not None and call is not None and call.is_under_way:
        note_given_up(error)
        if forbids_repeats:
            call.forbid_second_try(error)
    sender.release(body_failure=None if error is None else meaning_of(error).kind)


def _note_open(sender: Sender) -> None:
    still_holding = (other for other in _HOLDING.get() if other.attempt is not None)
    _HOLDING.set((*still_holding, sender))
