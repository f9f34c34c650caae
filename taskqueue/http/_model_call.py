"""What the queue does for a call of a model besides sending it: keeping its reply, or giving a kept one."""

import asyncio
import hashlib
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from .._values.kept_calls import KeptCalls, KeptReply
from . import _answers
from ._clients.exchange import Exchange
from ._identity import is_credential

_SECRET = r".*(?:cookie|authoriz|authentic|secret|session).*"
_OF_THE_CONNECTION = r"connection|keep-alive|content-length|transfer-encoding"
_SAYS_NOTHING_OF_THE_ANSWER = re.compile(
    rf"{_SECRET}|{_OF_THE_CONNECTION}|user-agent|x-goog-api-client|accept-encoding|(?:x-)?idempotency-key"
    r"|(?:x-stainless|amz-sdk|x-b3|x-datadog)-.*|(?:.*-)?(?:date|timestamp)"
    r"|b3|baggage|.*trace.*|.*(?:request|correlation)-?id"
)
_NOT_KEPT = re.compile(
    rf"{_SECRET}|{_OF_THE_CONNECTION}|content-encoding|content-md5|x-amz-crc32|.*rate-?limit.*"
)
_LONGEST_MARK = 32  # Of those that `MAY_BE_FINAL` looks for, which may lie across two pieces.


class ModelCall:
    """One request that only asks a model, and the listener of its reply's `Body`."""

    def __init__(self, exchange: Exchange, host: str | None, kept: KeptCalls) -> None:
        self._exchange = exchange
        self._kept = kept
        self._digest = _digest_of(exchange, host)

    async def kept_response(self) -> Any:
        """None if the request must be sent."""
        if (reply := self._kept.find(self._digest)) is not None:
            headers = reply.headers | {"content-length": str(len(reply.body))}
            return self._exchange.response_from(headers, reply.body)
        # So a kill costs each task only one call, whether that is in flight or is being written.
        last_write = self._kept.last_write
        if last_write is not None and not last_write.done():
            last_write.result() if self._exchange.is_blocking else await asyncio.to_thread(last_write.result)
        return None

    def listener(self, headers: Mapping[str, str]) -> "Listener":
        """For one good reply. Header names are in lower case."""

        def on_answer(body: bytes) -> None:
            kept_headers = {name: value for name, value in headers.items() if _is_kept(name)}
            self._kept.keep(self._digest, KeptReply(kept_headers, body))

        return Listener(headers, self._exchange, on_answer)


class Listener:
    """Hears a body go by, and passes it on once it is known to be a whole answer."""

    def __init__(
        self,
        headers: Mapping[str, str],
        exchange: Exchange,
        on_answer: Callable[[bytes], None],
    ) -> None:
        self._media_type = _answers.media_type_of(headers)
        self._encoding = headers.get("content-encoding", "")
        self._decoded = exchange.decoded
        self._length = None if self._encoding and exchange.decodes else headers.get("content-length")
        self._on_answer = on_answer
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
                self.hear_all(bytes(self._body), has_ended=False)

    def hear_end(self, has_ended: bool) -> None:
        if not self._is_done:
            body = bytes(self._body)
            self.hear_all(self._decoded(body, self._encoding) if self._encoding else body, has_ended)

    def hear_all(self, decoded_body: bytes, has_ended: bool) -> None:
        if not self._is_done and _answers.is_good_answer(self._media_type, decoded_body, has_ended):
            self._is_done = True
            self._on_answer(decoded_body)


def _digest_of(exchange: Exchange, host: str | None) -> bytes:
    """Equal requests have one digest. Credentials do not count, so a new key finds the old replies."""
    query = [it for it in exchange.query.split("&") if not is_credential(it.partition("=")[0])]
    headers = sorted((name, value) for name, value in exchange.header_items() if _counts(name))
    digest = hashlib.sha256(ascii([exchange.request.method, host, exchange.path, query, headers]).encode())
    digest.update(exchange.body())
    return digest.digest()[:16]


@lru_cache(maxsize=256)
def _counts(header: str) -> bool:
    return not (is_credential(header) or header == "host" or _SAYS_NOTHING_OF_THE_ANSWER.fullmatch(header))


@lru_cache(maxsize=256)
def _is_kept(header: str) -> bool:
    return not (is_credential(header) or _NOT_KEPT.fullmatch(header))
