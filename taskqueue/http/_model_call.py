"""What the queue does for a call of a model besides sending it: counting its usage, and keeping its reply."""

import asyncio
import hashlib
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from .._engine.engine import Engine
from .._limits.interface import ONE_START
from .._scheduling.job import Attempt, Job
from .._servers.outcome import printable
from .._values.kept_calls import KEPT_CALLS, KeptReply
from . import _repeats, _usage
from ._answers import AWS_EVENT_STREAM, EVENT_STREAM, MAY_BE_FINAL, ModelReply, is_stream, media_type_of
from ._body import Body
from ._clients.exchange import Exchange
from ._identity import is_credential

_SECRET = r".*(?:cookie|authoriz|authentic|secret|session).*"
_OF_THE_CONNECTION = r"connection|keep-alive|content-length|transfer-encoding"
_SAYS_NOTHING_OF_THE_ANSWER = re.compile(
    rf"{_SECRET}|{_OF_THE_CONNECTION}|host|user-agent|x-goog-api-client|accept-encoding|(?:x-)?idempotency-key"
    r"|(?:x-stainless|amz-sdk|x-b3|x-datadog)-.*|(?:.*-)?(?:date|timestamp)"
    r"|b3|baggage|.*trace.*|.*(?:request|correlation)-?id"
)
_NOT_KEPT = re.compile(
    rf"{_SECRET}|{_OF_THE_CONNECTION}|content-encoding|content-md5|x-amz-crc32|.*rate-?limit.*"
)
_IS_FREE = re.compile(r"(?:count.?tokens|input_tokens|moderations)$", re.IGNORECASE)


class ModelCall:
    """One request for a model, with all its tries.

    Attributes:
        only_asks: It has no side effects, so it can be repeated, and its reply can be kept.
        before_task_ends: Functions that a journal calls then, if one is to keep the reply.
    """

    def __init__(self, engine: Engine, job: Job, exchange: Exchange, host: str | None, model: str | None):
        self.exchange = exchange
        self.only_asks = _repeats.only_asks(exchange, model)
        self._kept = KEPT_CALLS.get() if self.only_asks and exchange.body() else None
        self._digest = b"" if self._kept is None else _digest_of(exchange, host)
        self.before_task_ends = set() if self._kept is None else self._kept.before_end
        self._engine = engine
        self._meter: _usage.Meter = engine.settings.classifier.rules.meter  # type: ignore[attr-defined]
        self._payer = _payer_for(job)
        self._host = host
        self._model = model and unquote(model)

    async def kept_response(self) -> Any:
        """None if the request must be sent."""
        if self._kept is None:
            return None
        if (reply := self._kept.find(self._digest)) is not None:
            headers = reply.headers | {"content-length": str(len(reply.body))}
            return self.exchange.response_from(headers, reply.body)
        # So a kill costs each task only one call, whether that is in flight or is being written.
        last_write = self._kept.last_write
        if last_write is not None and not last_write.done():
            last_write.result() if self.exchange.is_blocking else await asyncio.to_thread(last_write.result)
        self.note_wait()
        return None

    def note_wait(self) -> None:
        """The task is about to wait for the reply, or for a piece of it. `return_to_task` must follow."""
        if self._kept is not None:
            self._kept.asking.add(self)

    async def return_to_task(self, unread: Body | None) -> None:
        """If the stream has been closed meanwhile, this reads the rest of the reply, and ends the task.

        That has been left running only so that its replies are kept. It must not act on them: its result
        would not be stored, so the next run would act a second time.
        """
        kept = self._kept
        if kept is None:
            return
        try:
            if kept.closed_task is not None and unread is not None:
                await unread.read_all_ahead()
        finally:
            kept.asking.discard(self)
        task = kept.closed_task
        if task is None or task.done():
            return
        if not kept.asking:
            task.abort()
        if not self.exchange.is_blocking:
            # This raises the cancel once the task's other replies have come. If this branch of the task is
            # cancelled sooner, the shield keeps that from reaching the others.
            await asyncio.shield(asyncio.wrap_future(task))

    def keep(self, reply: ModelReply) -> None:
        if self._kept is not None:
            headers = {name: value for name, value in reply.headers.items() if _is_kept(name)}
            self._kept.keep(self._digest, KeptReply(headers, reply.body))

    def note_usage(self, tokens: _usage.Tokens | None) -> None:
        """If a reply states none, a budget cannot be kept."""
        usage = _usage.usage_of(tokens, self._model, self._host, self.exchange.path) if tokens else {}
        name = f"the model '{printable(self._model)}'" if self._model else "a model"
        self._tell(self._meter.note_reply, usage, name)

    def note_break(self) -> None:
        self._tell(self._meter.note_break)

    def note_rejection(self) -> None:
        """The server has turned it down with a 4xx, for which nobody charges."""
        self._tell(lambda now, ledger, payer: ledger.note_unpaid_call(payer))

    def _tell(self, note: Callable[..., None], *details: object) -> None:
        engine = self._engine
        if not (engine.lock.is_inherited or _IS_FREE.search(self.exchange.path)):
            engine.lock.run(note, engine.scheduler.ledger, self._payer, *details)


class Listener:
    """Hears the body of one 200 go by, and tells its call how it ends. Header names are in lower case.

    An answer is kept once it is whole and its request has been judged a success. Either may come first.
    """

    _answer: ModelReply | None = None
    _is_success = False
    _searched = 0  # The bytes that have been searched for the final event.
    _is_done = False

    def __init__(self, call: ModelCall, headers: Mapping[str, str]) -> None:
        self._call = call
        self._headers = headers
        self._encoding = headers.get("content-encoding", "")
        self._length = None if self._encoding and call.exchange.decodes else headers.get("content-length")
        self._has_plain_events = media_type_of(headers) == EVENT_STREAM and not self._encoding
        self._body = bytearray()

    def note_success(self) -> None:
        self._is_success = True
        self._keep_if_ready()
        if not self._is_done:
            self._call.before_task_ends.add(self._hear_task_end)

    def hear(self, piece: bytes) -> None:
        """A client may stop reading at the last byte or the final event, and leave its response open."""
        self._body += piece
        if str(len(self._body)) == self._length:
            self.hear_end(has_ended=True, has_broken=False)
        elif self._has_plain_events and piece.endswith(b"\n"):
            if MAY_BE_FINAL.search(self._body, self._searched):
                self._end_if_good(has_ended=False)
            self._searched = len(self._body)

    def check_end(self) -> None:
        if not self._is_done and is_stream(self._headers):
            self._raise_if_cut(self._reply_so_far())

    def _raise_if_cut(self, reply: ModelReply) -> None:
        """A gateway may end a stream in good order when its model fails, and SDKs take that for an answer."""
        if self._length is None and reply.is_in_mid_answer():
            raise self._call.exchange.break_error("the model's stream ended in the middle of its answer")

    async def wait_for(self, piece: Awaitable[object], body: Body) -> None:
        if not self._is_success:  # Until then, the queue itself is the reader.
            await piece
            return
        self._call.note_wait()
        try:
            await piece
        except BaseException:
            await self._call.return_to_task(None)
            raise
        await self._call.return_to_task(body)

    def _hear_task_end(self) -> None:
        """After a `break` out of an SDK's stream, only the garbage collector would close the response."""
        if self._has_plain_events:
            self._end_if_good(has_ended=True)

    def _end_if_good(self, has_ended: bool) -> None:
        if not self._is_done and (reply := self._reply_so_far()).is_good(has_ended):
            self._end_with(reply, has_ended=False, has_broken=False)

    def hear_end(self, has_ended: bool, has_broken: bool) -> None:
        if not self._is_done:
            self._end_with(self._reply_so_far(), has_ended, has_broken)

    def hear_whole(self, decoded_body: bytes) -> None:
        """For a body that its client had read before the queue got the response."""
        reply = ModelReply(self._headers, decoded_body, self._call.exchange.body())
        self._raise_if_cut(reply)
        self._end_with(reply, has_ended=True, has_broken=False)

    def _reply_so_far(self) -> ModelReply:
        body = bytes(self._body)
        if self._encoding:
            body = self._call.exchange.decoded(body, self._encoding)
        return ModelReply(self._headers, body, self._call.exchange.body())

    def _end_with(self, reply: ModelReply, has_ended: bool, has_broken: bool) -> None:
        self._is_done = True
        self._body.clear()
        self._call.before_task_ends.discard(self._hear_task_end)
        is_good = reply.is_good(has_ended)
        # A reader may leave once every choice has ended. That is all of the answer, but maybe not its usage.
        if is_good or (reply.is_stream and not has_broken and reply.is_good(has_ended=True)):
            self._answer = reply
        tokens = _usage.tokens_in(reply) if self._answer or has_ended else None
        self._keep_if_ready()
        # Bedrock's usage comes after the event that ends its answer.
        if tokens or (is_good and (has_ended or media_type_of(self._headers) != AWS_EVENT_STREAM)):
            self._call.note_usage(tokens)
        elif not has_ended and not reply.begins_with_error():
            self._call.note_break()

    def _keep_if_ready(self) -> None:
        if self._is_success and (answer := self._answer):
            self._answer = None
            self._call.keep(answer)


def _payer_for(job: Job) -> Attempt | None:
    """The innermost attempt around it that has an estimate for a reply to replace, or else the outermost."""
    payer = None
    for payer in job.parents():
        if payer.job.terms.cost is not ONE_START:
            break
    return payer


def _digest_of(exchange: Exchange, host: str | None) -> bytes:
    """Equal requests have one digest. Credentials do not count, so a new key finds the old replies."""
    query = [it for it in exchange.query.split("&") if not is_credential(it.partition("=")[0])]
    headers = sorted((name, value) for name, value in exchange.header_items() if _counts(name))
    digest = hashlib.sha256(ascii([exchange.request.method, host, exchange.path, query, headers]).encode())
    digest.update(exchange.body())
    return digest.digest()[:16]


@lru_cache(maxsize=256)
def _counts(header: str) -> bool:
    return not (is_credential(header) or _SAYS_NOTHING_OF_THE_ANSWER.fullmatch(header))


@lru_cache(maxsize=256)
def _is_kept(header: str) -> bool:
    return not (is_credential(header) or _NOT_KEPT.fullmatch(header))
