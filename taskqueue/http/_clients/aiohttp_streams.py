"""The body of an aiohttp response: its own `content` as a `Source`, and one that reads from a `Body`."""

import asyncio
import inspect
import weakref
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy

from .._body import Body, Source, run_blocking

_LONGEST_CHUNK = 1024 * 1024


def tap(response: Any, body_of: Callable[[Source], Body]) -> Body:
    content = response.content
    body = body_of(_ContentSource(content, response.connection))
    if content is aiohttp.streams.EMPTY_PAYLOAD:
        return body
    response.content = _Reader(body, content)
    if response.connection is not None:
        # A short body arrives whether or not the caller reads, and its request is then over.
        content.on_eof(partial(_call_if_alive, weakref.WeakMethod(body.tell_of_end)))
        response.content.on_eof(partial(_call_if_alive, weakref.WeakMethod(response._response_eof)))
        _watch_for_drop(response, content, body)
    return body


def response_from(request: Any, headers: dict[str, str], body: bytes) -> Any:
    """A 200 that is read from memory."""
    loop = asyncio.get_running_loop()
    options = {
        **dict.fromkeys(("writer", "continue100", "timer")),
        "request_info": request.request_info,
        "traces": [],
        "loop": loop,
        "session": request._session,
    }
    if "stream_writer" in inspect.signature(aiohttp.ClientResponse).parameters:
        options["stream_writer"] = SimpleNamespace(output_size=0)
    response = request.response_class(request.method, request.original_url, **options)
    response.version = aiohttp.HttpVersion11
    response.status = 200
    response.reason = "OK"
    response._headers = CIMultiDictProxy(CIMultiDict(headers))
    response._raw_headers = tuple((name.encode(), value.encode()) for name, value in headers.items())
    response.content = aiohttp.StreamReader(_NoFlowControl(), len(body), loop=loop)
    response.content.feed_data(body)
    response.content.feed_eof()
    return response


class _ContentSource:
    def __init__(self, content: Any, connection: Any) -> None:
        self._content = content
        self._connection = connection
        self._chunk = bytearray()  # It is kept if the caller's wait for the rest of a chunk is cancelled.

    async def read(self) -> bytes:
        content = self._content
        if content.exception() is not None and content._buffer:
            # aiohttp would drop what came before a break.
            self._chunk += content._read_nowait_chunk(-1)
        elif getattr(content, "_http_chunk_splits", None) is None:
            return await content.readany()  # type: ignore[no-any-return]
        else:
            await self._read_chunk()
        piece = bytes(self._chunk)
        self._chunk.clear()
        return piece

    async def _read_chunk(self) -> None:
        """Some callers take each chunk for one message, so a piece is a whole chunk."""
        while len(self._chunk) < _LONGEST_CHUNK and not self._content.at_eof():
            data, is_end = await self._content.readchunk()
            self._chunk += data
            if is_end and self._chunk:
                return

    async def close(self) -> None:
        if not self._content.is_eof():
            self._content.set_exception(aiohttp.ClientConnectionError("Connection closed"))
            self._connection.close()


class _NoFlowControl:
    """Stands for the protocol of a reader that is not fed by a connection, and so need not pause one."""

    _reading_paused = False

    def pause_reading(self) -> None: ...

    def resume_reading(self, resume_parser: bool = True) -> None: ...


class _Reader(aiohttp.StreamReader):  # type: ignore[misc]
    """Where a plain reader would wait for its connection, this one reads a piece."""

    def __init__(self, body: Body, original: Any) -> None:
        protocol: Any = _NoFlowControl()
        super().__init__(protocol, original._low_water, loop=asyncio.get_running_loop())
        self._body = body
        self._is_reading = False
        self._is_chunked = original._http_chunk_splits is not None
        if self._is_chunked:
            self.begin_http_chunk_receiving()

    async def _wait(self, func_name: str) -> None:
        if self._is_reading:
            raise RuntimeError(f"{func_name}() called while another coroutine is already waiting for data")
        self._is_reading = True
        try:
            self._take_in(await self._body.read())
        except Exception as error:
            self.set_exception(self.exception() or error)
        finally:
            self._is_reading = False
        if (failure := self.exception()) is not None:
            raise failure

    async def wait_eof(self) -> None:
        while not self.is_eof():
            await self._wait("wait_eof")

    def take_in_what_is_ahead(self) -> None:
        while self._body.ahead:
            self._take_in(self._body.ahead.popleft())

    def _take_in(self, piece: bytes) -> None:
        if not piece:
            self.feed_eof()
            return
        self.feed_data(piece)
        if self._is_chunked:
            self.end_http_chunk_receiving()

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """This is how a response says that it was closed. Closing the body never suspends."""
        super().set_exception(*args, **kwargs)
        run_blocking(self._body.close())


def _watch_for_drop(response: Any, content: Any, body: Body) -> None:
    """The connection keeps an unread response alive, so it must hold it weakly for a drop to be seen."""
    callbacks = content._eof_callbacks
    if response._response_eof in callbacks:
        weak_callback = partial(_call_if_alive, weakref.WeakMethod(response._response_eof))
        callbacks[callbacks.index(response._response_eof)] = weak_callback
        response._tapped = body, content
        kind: Any = type(response)
        response.__class__ = _watched(kind)


def _call_if_alive(reference: Callable[[], Any]) -> None:
    if (method := reference()) is not None:
        method()


@cache
def _watched(kind: Any) -> type:
    def on_drop(response: Any) -> None:
        body, content = response._tapped
        body.tell_of_end()
        if not response.closed:
            # The caller may have kept `content`, so the connection takes the response back, as before.
            content.on_eof(response._response_eof)

    return type(kind.__name__, (kind,), {"__del__": on_drop, "__module__": kind.__module__, "__slots__": ()})
