"""A requests session.

Every request, each hop of a redirect included, goes to the adapter that `get_adapter` gives. The queue steps
in there, so adapters that are mounted later are covered, and one that another session shares is not touched.
"""

import io
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import requests
import urllib3

from .._reply import MOST_BODY
from .exchange import Carrier, Exchange, Release, credential_in, position_of, seek_back


def attach(session: Any, carrier: Carrier) -> None:
    get_adapter = session.get_adapter
    session.get_adapter = lambda url: _Adapter(get_adapter(url), carrier)


class _Adapter:
    """Stands for one of the session's adapters in all but `send`."""

    def __init__(self, adapter: Any, carrier: Carrier) -> None:
        vars(self).update(_adapter=adapter, _carrier=carrier)

    def send(self, request: Any, stream: bool = False, *args: Any, **kwargs: Any) -> Any:
        send_once = partial(self._adapter.send, request, *((stream, *args) if args else ()), **kwargs)
        send_once = send_once if args else partial(send_once, stream=stream)
        response = self._carrier.send_blocking(_Exchange(send_once, request, stream))
        if getattr(response, "connection", None) is self._adapter:
            response.connection = self  # Digest auth sends its second request through this.
        return response

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._adapter)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_adapter"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._adapter, name, value)


class _Exchange(Exchange):
    is_blocking = True

    def __init__(self, send_once: Callable[[], Any], request: Any, is_streamed: bool) -> None:
        self._send_once = send_once
        self._is_streamed = is_streamed
        self.request = request
        self.path = request.path_url.partition("?")[0]
        self.credential = credential_in(request.headers)
        self._is_in_memory = isinstance(request.body, (bytes, bytearray, memoryview, str, list, type(None)))
        self._position = None if self._is_in_memory else position_of(request.body)
        self._raw: Any = None  # The response that has the connection.

    async def send(self) -> Any:
        response = self._send_once()
        self._raw = response.raw
        if not self._is_streamed and response.status_code < 300:
            _ = response.content  # The session reads it next. Here, a body that breaks off can be retried.
        return response

    async def peek(self, response: Any) -> Any:
        raw = response.raw
        if response._content is not False or not isinstance(raw, urllib3.HTTPResponse):
            return response
        rest = _Rest(raw)
        response.raw = _wrap(rest, raw, original_response=raw._original_response, retries=raw.retries)
        copy = requests.Response()
        vars(copy).update(vars(response), _content=b"", _content_consumed=True)
        with suppress(urllib3.exceptions.HTTPError):
            copy._content = _wrap(io.BytesIO(rest.start), raw).read(MOST_BODY, decode_content=True)
        return copy

    async def discard(self, response: Any) -> None:
        if response.raw is not None:
            response.close()

    def body(self) -> bytes:
        body = self.request.body
        return (
            body.encode(errors="replace") if isinstance(body, str) else body if type(body) is bytes else b""
        )

    def rewind(self) -> bool:
        return self._is_in_memory or seek_back(self.request.body, self._position)

    def is_open(self, response: Any) -> bool:
        return getattr(self._raw, "connection", None) is not None

    def hand_over(self, response: Any, release: Release) -> None:
        raw = self._raw
        self._raw = None
        on_drop = weakref.finalize(raw, release)
        on_drop.atexit = False
        for name in ("release_conn", "close"):
            setattr(raw, name, partial(_call_then, weakref.WeakMethod(getattr(raw, name)), release))


def _call_then(method: "weakref.WeakMethod[Callable[[], None]]", release: Release) -> None:
    failure = sys.exc_info()[1]  # urllib3 lets go of the connection while it raises.
    try:
        if (bound := method()) is not None:
            bound()
    finally:
        release(failure if isinstance(failure, urllib3.exceptions.HTTPError) else None)


def _wrap(body: Any, like: Any, **more: Any) -> Any:
    return urllib3.HTTPResponse(
        body,
        like.headers,
        like.status,
        like.version,
        reason=like.reason,
        preload_content=False,
        decode_content=False,
        enforce_content_length=False,
        **more,
    )


class _Rest(io.RawIOBase):
    """A body whose start has been read ahead. An error in that is kept for whoever reads that far."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self._error: Exception | None = None
        self.start = b""
        try:
            while len(self.start) < MOST_BODY and (chunk := self._read_raw(MOST_BODY - len(self.start))):
                self.start += chunk
        except urllib3.exceptions.HTTPError as error:
            self._error = error

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(partial(self.read, MOST_BODY), b""))
        if self.start:
            chunk = self.start[:size]
            self.start = self.start[size:]
            return chunk
        if self._error is not None:
            raise self._error
        return self._read_raw(size)

    read1 = read

    def close(self) -> None:
        super().close()
        self._raw.close()
        self._raw.release_conn()

    def _read_raw(self, size: int) -> bytes:
        return bytes(self._raw.read(size, decode_content=False))
