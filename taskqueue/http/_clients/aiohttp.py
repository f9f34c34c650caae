"""An aiohttp session.

The queue is the innermost middleware of every request. It is added in the session's `_request`, because a
request's own `middlewares=` would replace the session's, and because `ClientTimeout.total` would count the
time in the queue. That timeout is kept here instead, and runs only while a request is really out.
"""

import asyncio
import copy
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import aiohttp
from aiohttp.helpers import TimeoutHandle, sentinel

from ..._values.errors import TaskTimeout
from .._reply import MOST_BODY
from .exchange import Carrier, Exchange, Release, credential_in, require_fields

_SWITCHING_PROTOCOLS = 101
_READER_FIELDS = ("_buffer", "_cursor", "_eof_callbacks", "_size")


def attach(session: Any, carrier: Carrier) -> None:
    require_fields(session, "_request", "_middlewares")
    require_fields(aiohttp.StreamReader, *_READER_FIELDS)
    request = session._request

    async def queued(*args: Any, middlewares: Any = None, timeout: Any = sentinel, **kwargs: Any) -> Any:
        timeout = session.timeout if timeout is sentinel else timeout
        timeout = (
            copy.copy(timeout)
            if isinstance(timeout, aiohttp.ClientTimeout)
            else aiohttp.ClientTimeout(timeout)
        )
        ours = _Middleware(carrier, timeout.total)
        object.__setattr__(timeout, "total", None)  # It is frozen, and ours is a copy.
        theirs = session._middlewares if middlewares is None else middlewares
        try:
            return await request(*args, middlewares=(*(theirs or ()), ours), timeout=timeout, **kwargs)
        except aiohttp.ClientOSError as error:
            # Before Python 3.11, aiohttp takes our timeout for a socket's.
            if isinstance(error.__cause__, TaskTimeout):
                raise error.__cause__ from None
            raise

    vars(session)["_request"] = queued  # In debug mode, the session warns of any attribute that is set.


class _Middleware:
    """Serves one call, with all its redirects."""

    def __init__(self, carrier: Carrier, total: float | None) -> None:
        self._carrier = carrier
        self._time_left = total
        self._last_error: Exception | None = None

    async def __call__(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        if self._last_error is not None:  # aiohttp's own second try would double the queue's retries.
            raise self._last_error
        exchange = _Exchange(request, handler, self._time_left)
        try:
            response = await self._carrier.send(exchange)
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
            self._last_error = error
            raise
        self._time_left = exchange.time_left()
        return response


class _Exchange(Exchange):
    def __init__(self, request: Any, handler: Callable[[Any], Awaitable[Any]], total: float | None) -> None:
        self.request = request
        self.may_run_callers_code = bool(request.body) and not self.body()
        self.path = request.url.raw_path
        self.credential = credential_in(request.headers)
        self._handler = handler
        self._total = total
        self._loop = asyncio.get_running_loop()
        self._sent_at = 0.0

    def time_left(self) -> float | None:
        # aiohttp takes 0 for no limit.
        return self._total and max(1e-9, self._total - (self._loop.time() - self._sent_at))

    async def send(self) -> Any:
        self._sent_at = self._loop.time()
        timeout = TimeoutHandle(self._loop, self._total)
        alarm = timeout.start()
        try:
            with timeout.timer():
                response = await self._handler(self.request)
        finally:
            if alarm is not None:
                alarm.cancel()
        if (left := self.time_left()) and self.is_open(response):
            alarm = self._loop.call_later(left, response.content.set_exception, asyncio.TimeoutError())
            response.connection.add_callback(alarm.cancel)
        return response

    async def peek(self, response: Any) -> Any:
        content = response.content
        start = b""
        with suppress(aiohttp.ClientError, asyncio.TimeoutError, OSError):  # The reader raises it again.
            while len(start) < MOST_BODY and (chunk := await content.readany()):
                start += chunk
        if start:  # As `unread_data` does, which is deprecated.
            content._buffer.appendleft(start)
            content._size += len(start)
            content._cursor -= len(start)
        return response

    async def discard(self, response: Any) -> None:
        response.close()
        await response.wait_for_close()  # An upload that was answered early must let go of its file.

    def body(self) -> bytes:
        value = getattr(self.request.body, "_value", None)
        return value if type(value) is bytes else b""

    def rewind(self) -> bool:
        return _can_replay(self.request.body)

    def is_open(self, response: Any) -> bool:
        """A WebSocket keeps its connection, but is no request in flight."""
        return response.connection is not None and response.status != _SWITCHING_PROTOCOLS

    def hand_over(self, response: Any, release: Release) -> None:
        content = response.content
        response.connection.add_callback(lambda: release(content.exception()))
        _watch_for_drop(response, release)


def _can_replay(body: Any) -> bool:
    """Files rewind themselves. An iterator counts as `consumed` only once it has run out."""
    if isinstance(body, aiohttp.MultipartWriter):
        return all(_can_replay(part) for part, _, _ in body)
    return not (isinstance(body, aiohttp.AsyncIterablePayload) or getattr(body, "consumed", False))


def _watch_for_drop(response: Any, release: Callable[[], None]) -> None:
    """The connection keeps an unread response alive, so it must hold it weakly for a drop to be seen."""
    callbacks = getattr(response.content, "_eof_callbacks", [])
    if response._response_eof in callbacks:
        callbacks[callbacks.index(response._response_eof)] = partial(_end_if_alive, weakref.ref(response))
        response._on_drop = release
        kind: Any = type(response)
        response.__class__ = _watched(kind)


def _end_if_alive(reference: Callable[[], Any]) -> None:
    if (response := reference()) is not None:
        response._response_eof()


@cache
def _watched(kind: Any) -> type:
    def on_drop(response: Any) -> None:
        response._on_drop()
        if not response.closed:
            # The caller may have kept `content`, so the connection takes the response back, as before.
            response.content.on_eof(response._response_eof)

    return type(kind.__name__, (kind,), {"__del__": on_drop, "__module__": kind.__module__, "__slots__": ()})
