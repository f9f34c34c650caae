"""What the queue does for a call of a model besides sending it: counting its usage, and keeping its reply."""

import asyncio
import hashlib
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from .._engine.engine import Engine
from .._limits.interface import ONE_START
from .._scheduling.job import Attempt
from .._servers.outcome import printable
from .._values.kept_calls import KEPT_CALLS, KeptReply
from . import _answers, _usage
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
_LONGEST_MARK = 32  # Of those that `MAY_BE_FINAL` looks for, which may lie across two pieces.


class ModelCall:
    """One request for a model, with all its tries.

    Args:
        parent: The innermost attempt around it.
        only_asks: It has no side effects, so its reply may be kept.
    """

    def __init__(
        self,
        engine: Engine,
        parent: Attempt | None,
        exchange: Exchange,
        host: str | None,
        model: str | None,
        only_asks: bool,
    ) -> None:
        self.exchange = exchange
        self._engine = engine
        rules: Any = engine.settings.classifier.rules
        self._meter: _usage.Meter = rules.meter
        self._answer: KeptReply | None = None  # One that waits for its verdict.
        self._may_keep = rules.own_rule is None  # The user's `throttled` may call any reply a refusal.
        self._payer = _payer_around(parent)
        self._host = host
        self._model = model and unquote(model)
        self._kept = KEPT_CALLS.get() if only_asks and exchange.body() else None
        self._digest = b"" if self._kept is None else _digest_of(exchange, host)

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
        return None

    def note_answer(self, headers: Mapping[str, str], body: bytes, is_good: bool) -> None:
        """The server has given a 200 to its end. It `is_good` if that is a whole answer with no error."""
        if is_good and self._kept is not None:
            kept_headers = {name: value for name, value in headers.items() if _is_kept(name)}
            self._answer = KeptReply(kept_headers, body)
            if self._may_keep:
                self.note_verdict(is_success=True)
        tokens = _usage.tokens_in(headers, body)
        if tokens is not None or is_good:
            usage = _usage.usage_of(tokens, self._model, self._host, self.exchange.path) if tokens else {}
            name = f"the model '{printable(self._model)}'" if self._model else "a model"
            self._tell(self._meter.note_reply, usage, name)

    def note_verdict(self, is_success: bool) -> None:
        """The reply has been judged. That may be before or after its body has ended."""
        if is_success and self._kept is not None and self._answer is not None:
            self._kept.keep(self._digest, self._answer)
        self._answer = None
        self._may_keep |= is_success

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
    """Hears the body of one 200 go by, and tells its call how it ends. Header names are in lower case."""

    def __init__(self, call: ModelCall, headers: Mapping[str, str]) -> None:
        self._call = call
        self._headers = headers
        self._media_type = _answers.media_type_of(headers)
        self._encoding = headers.get("content-encoding", "")
        self._length = None if self._encoding and call.exchange.decodes else headers.get("content-length")
        self._body = bytearray()
        self._may_be_final = False
        self._is_done = False

    def hear(self, piece: bytes) -> None:
        """A client may stop reading at the last byte or the final event, and leave its response open."""
        start = max(0, len(self._body) - _LONGEST_MARK)
        self._body += piece
        if str(len(self._body)) == self._length:
            self.hear_end(has_ended=True)
        elif self._media_type == _answers.EVENT_STREAM and not self._encoding:
            self._may_be_final |= _answers.MAY_BE_FINAL.search(self._body, start) is not None
            if self._may_be_final and piece.endswith(b"\n"):
                self._may_be_final = False
                self._end_if_whole()

    def _end_if_whole(self) -> None:
        body = bytes(self._body)
        if not self._is_done and _answers.is_good_answer(self._media_type, body, has_ended=False):
            self._is_done = True
            self._body.clear()
            self._call.note_answer(self._headers, body, is_good=True)

    def hear_end(self, has_ended: bool) -> None:
        if not self._is_done:
            self._is_done = True
            body = bytes(self._body)
            self._body.clear()
            self.hear_all(
                self._call.exchange.decoded(body, self._encoding) if self._encoding else body, has_ended
            )

    def hear_all(self, decoded_body: bytes, has_ended: bool) -> None:
        is_good = _answers.is_good_answer(self._media_type, decoded_body, has_ended)
        if is_good or has_ended:
            self._call.note_answer(self._headers, decoded_body, is_good)
        elif not _answers.begins_with_error(self._media_type, decoded_body):
            self._call.note_break()


def _payer_around(attempt: Attempt | None) -> Attempt | None:
    """The innermost attempt that has an estimate for a reply to replace, or else the outermost."""
    while (
        attempt is not None and attempt.job.terms.cost is ONE_START and attempt.job.terms.parent is not None
    ):
        attempt = attempt.job.terms.parent
    return attempt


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
