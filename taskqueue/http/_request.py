"""The life of one request that a queue carries, whichever client it is.

wait for a slot -> send -> read the reply -> record it -> hand the response over, or round again
"""

import asyncio
import re
from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextvars import ContextVar
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

from .._engine.options import Options, check_key
from .._runners.running import enclosing
from .._scheduling.job import Attempt
from .._scheduling.lifecycle import ENDED, FINAL
from .._scheduling.terms import Terms
from .._servers.outcome import CallOutcome
from .._servers.sender import RequestCall, Sender
from .._support.compat import contexts_awaiting
from .._time.clock import NEVER
from .._values.outcome import Kind
from . import _identity, _repeats, _sdk
from ._classify import fill_in
from ._clients.exchange import Carrier, Exchange
from ._connection import meaning_of
from ._foreign import host_of
from ._given_up import note_given_up, was_given_up
from ._reply import read_reply
from ._route import IDEMPOTENT_METHODS, Route, note_route
from ._rules import HttpRules, says_no_more
from ._wanted import CARRIED

# This caller's requests that may hold a slot which it cannot give back by waiting. It may borrow those.
# One is a request whose response is open. The other is one under way, which may run the caller's own code:
# the generator of its body, or on a thread a hook.
_HOLDING: ContextVar[tuple[Sender, ...]] = ContextVar("taskqueue.holding", default=())
_SUCCEEDED = Kind.SUCCEEDED
# Clouds keep their credentials at these addresses, and an SDK expects to learn at once that there are none.
_LINK_LOCAL = re.compile(r"169\.254\.\d+\.\d+(:|$)|\[(fe[89ab].:|fd00:ec2:)|metadata\.google\.internal\b")
_NO_OPTIONS = Options(Terms(), {})  # A request takes all its terms from the task around it.
_MOST_HOSTS_NAMED = 10


class Attachment:
    """What carries the requests of one client or host through a queue.

    Attributes:
        queue: Has the `_engine`, which a fork replaces, and the `_options`.
        key: The user's function that says whose limits a request counts against.
    """

    def __init__(self, queue: Any, key: Callable[[Any], Hashable] | None) -> None:
        self.queue = queue
        self.key = key

    def has_ended(self) -> bool:
        """A queue that was shut down still carries requests until its last task has ended."""
        engine = self.queue._engine
        scheduler = engine.scheduler
        state = scheduler.lifecycle.state
        if state not in ENDED or (state not in FINAL and scheduler.gate.running + scheduler.gate.waiting):
            return False
        return not any(supervisor is engine.attempts for supervisor, _, _ in enclosing())

    def is_gone(self) -> bool:
        scheduler = self.queue._engine.scheduler
        admission = scheduler.admission
        return scheduler.lifecycle.state in ENDED and not (admission.waiting or admission.attempts)

    def send_blocking(self, exchange: Exchange) -> Any:
        try:
            self.send(exchange).send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError("a blocking client's request has suspended")

    def send(self, exchange: Exchange) -> Coroutine[Any, Any, Any]:
        """Gives the last response, or raises the client's last error or the queue's own."""
        return _RetryLoop(self, exchange).send()


def carrier_in_task(attempts: Any, attempt: Attempt, host: str, carrier: Carrier | None) -> Carrier | None:
    """A task of an `http_queue` is making a request. `carrier` is whatever has a better claim to that."""
    engine = attempts.owner
    rules = engine.settings.classifier.rules
    if carrier is None and engine.settings.carries_all and not _LINK_LOCAL.match(host):
        return Attachment(SimpleNamespace(_engine=engine, _options=_NO_OPTIONS), None)
    if not (isinstance(carrier, Attachment) and carrier.queue._engine is engine):
        attempt.job.record.has_unsafe_request = True
        if (missed := rules.missed_hosts) is not None and len(missed) < _MOST_HOSTS_NAMED:
            missed[host] = None
    return carrier


class _RetryLoop:
    _is_fresh = False

    def __init__(self, attachment: Attachment, exchange: Exchange) -> None:
        request = exchange.request
        queue = attachment.queue
        engine = queue._engine
        self._exchange = exchange
        self._rules: HttpRules = engine.settings.classifier.rules
        self._rules.missed_hosts = None
        self._holding = _HOLDING.get()
        self._call = _sdk.call_of(request) if exchange.is_for_sdk else None
        self._paid_sends = NEVER  # How many more times it may go unanswered.
        call = RequestCall()
        call.host = self._host = exchange.host or host_of(request.url)
        call.endpoint = _identity.endpoint_of(exchange.path)
        model = _model_of(exchange) if request.method == "POST" else None
        if attachment.key is not None:
            key = check_key(attachment.key(request))
            call.host = None  # The user has said whose limit it is, so no endpoint is set apart.
        else:
            key = _identity.key_of(self._host, model) if exchange.is_for_sdk else self._host
            call.credential = _identity.digest_of(exchange.credential, exchange.query, exchange.maker)
            call.model = model
        self._sender = Sender(engine, queue._options.fixed, call, key, self._holding)
        self._idempotent = self._sender.job.terms.idempotent
        if self._idempotent is None:
            self._idempotent = self._rules.idempotent
        call.is_repeatable = self._find_whether_safe(model)
        if request.method != "GET":
            for notes in self._notes_of_tasks():
                notes.has_unsafe_request = True

    def _find_whether_safe(self, model: str | None) -> bool:
        exchange = self._exchange
        method = exchange.request.method
        if method == "POST" and self._idempotent is None and _repeats.is_safe_post(exchange, model):
            self._paid_sends = _repeats.paid_sends(exchange)
            self._idempotent = True
        return method in IDEMPOTENT_METHODS if self._idempotent is None else self._idempotent

    def _notes_of_tasks(self) -> Iterator[Any]:
        parent = self._sender.job.terms.parent
        while parent is not None:
            yield parent.job.record
            parent = parent.job.terms.parent

    async def send(self) -> Any:
        sender = self._sender
        exchange = self._exchange
        if exchange.may_run_callers_code:
            _HOLDING.set((*self._holding, sender))
        response = None
        outcome = None
        try:
            while True:
                if not (sender.wait() if exchange.is_blocking else await sender.wait_async()):
                    raise sender.why_ended()
                if response is not None:
                    await exchange.discard(response)
                    response = None
                if (outcome is not None or sender.has_waited) and not await self._renew():
                    continue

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
            exchange.hand_over(response, partial(_end_body, sender, call, self._idempotent is not False))
        except BaseException as error:
            replacement = sender.why_ended() if sender.was_interrupted(error) else None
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

    async def _renew(self) -> bool:
        """Make the credentials afresh. Returns false if that has cost the request its slot."""
        is_watched = self._exchange.maker is not None
        if self._is_fresh:  # They were just made, and a slow signer would otherwise never get to send.
            self._is_fresh = False
            return True
        if is_watched:
            self._sender.watch_signing()
        await self._exchange.renew()
        if self._call is not None:
            await _sdk.renew_aws_signature(self._call, self._exchange.request)
        self._is_fresh = is_watched and self._sender.has_lost_slot()
        return not self._is_fresh

    async def _send_once(self) -> Any:
        self._exchange.is_reading_body = False
        before = CARRIED.get()
        CARRIED.set([(self._host, self._exchange.library)])
        try:
            return await self._exchange.send()
        finally:
            CARRIED.set(before)  # `reset` raises if the garbage collector is closing this coroutine.

    def _read_success(self, response: Any, status: int) -> CallOutcome:
        """Most responses need no reading."""
        is_plain = self._rules.own_rule is None and says_no_more(response)
        return _success_at(self._host, status) if is_plain else self._read(response, None)

    def _may_refuse(self, response: Any, status: int) -> bool:
        is_plain_get = self._exchange.request.method == "GET" and self._rules.own_rule is None
        return (
            status == 200 and not is_plain_get and _may_refuse_with_200(self._exchange, self._rules, response)
        )

    def _read(self, response: Any, error: Exception | None) -> CallOutcome:
        outcome = CallOutcome(_SUCCEEDED if error is None else Kind.FAILED, response, error)
        result = response if error is None else error
        method = self._exchange.request.method
        route = Route(method, self._host, method in IDEMPOTENT_METHODS)
        if error is not None:
            note_route(error, route)
        fill_in(outcome, result, read_reply(result), route, self._idempotent, self._rules.own_rule)
        if outcome.kind is Kind.UNREACHABLE and self._exchange.is_reading_body:
            outcome.kind = Kind.SERVER_ERROR  # The server is there, and it may be only this item.
        return outcome

    def _record_failure(self, outcome: CallOutcome, result: Any) -> bool:
        """Returns whether the request is sent again. `result` is what the caller gets if not."""
        has_no_reply = outcome.error is not None and outcome.status is None
        never_left = outcome.never_left
        self._paid_sends -= has_no_reply and not never_left
        sdk_may_retry = self._call is not None and self._idempotent is not False
        is_left_to_sdk = sdk_may_retry and _sdk.retries_itself(outcome)
        is_spent = is_left_to_sdk or self._paid_sends <= 0 or was_given_up(result)
        outcome.is_final = is_spent or not (never_left or self._exchange.rewind())
        if self._sender.record(outcome):
            return True
        for notes in self._notes_of_tasks():
            notes.has_unsafe_failure = not is_spent and (outcome.is_final or not outcome.is_repeatable)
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
def _success_at(host: str | None, status: int) -> CallOutcome:
    """It is never changed."""
    outcome = CallOutcome(_SUCCEEDED)
    outcome.host = host
    outcome.status = status
    return outcome


def _model_of(exchange: Exchange) -> str | None:
    model = _identity.model_in(exchange.body()) if exchange.is_for_sdk else None
    return model or _identity.model_of(exchange.path, exchange.body())


def _end_body(
    sender: Sender, call: _sdk.Call | None, is_safe: bool, error: BaseException | None = None
) -> None:
    # anthropic asks for a stream, and reads it whole.
    if error is not None and call is not None and call.is_under_way:
        note_given_up(error)
        if not is_safe:
            _sdk.forbid_second_try(call, error)
    sender.release(body_failure=None if error is None else meaning_of(error).kind)


def _note_open(sender: Sender) -> None:
    still_holding = (other for other in _HOLDING.get() if other.attempt is not None)
    _HOLDING.set((*still_holding, sender))


def _may_refuse_with_200(exchange: Exchange, rules: HttpRules, response: Any) -> bool:
    if rules.own_rule is None:
        # Only GraphQL and gateways to models do. Reading ahead would delay any other reply that is streamed.
        is_graphql = b'"query"' in exchange.body() or "graphql" in str(exchange.request.url).lower()
        if exchange.is_for_sdk or not (is_graphql or exchange.path.endswith("/completions")):
            return False
    media_type: str = response.headers.get("content-type", "").partition(";")[0]
    return media_type.strip().endswith(("/json", "+json"))
