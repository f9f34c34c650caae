"""aiohttp, and so aiobotocore.

The queue is the outermost middleware of every request, so the user's own sign each attempt after its wait.
It is added by a stand-in for the session, because a request's `middlewares=` would replace the session's, and
because `ClientTimeout.total` would count the time in the queue. That timeout is kept here instead, and runs
only while a request is really out.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import aiohttp
from aiohttp.helpers import TimeoutHandle, sentinel
from yarl import URL

from ..._values.errors import TaskTimeout
from .._body import Body, Source
from .._foreign import host_of
from .._wanted import carrier_for, may_be_wanted
from .aiohttp_streams import response_from, tap
from .exchange import Exchange, credential_in
from .signing import note_for, resolved
from .wrapping import require_fields, unknown_version, wrap_method

_SWITCHING_PROTOCOLS = 101
_METHODS = ("request", "get", "options", "head", "post", "put", "patch", "delete")

Handler = Callable[[Any], Awaitable[Any]]


def wrap(module: ModuleType) -> None:
    session = module.ClientSession
    if "_middlewares" not in session.ATTRS:
        raise unknown_version(session, "it must be 3.12.1 or later")
    require_fields(module.StreamReader, "_buffer", "_eof_callbacks", "_http_chunk_splits", "_wait")
    for name in _METHODS:
        wrap_method(session, name, _through_a_queue)
    wrap_method(session, "_request", _for_direct_callers)


def _through_a_queue(method: Any, /, session: Any, *args: Any, **kwargs: Any) -> Any:
    if may_be_wanted(session) and not _is_mocked(session):
        session = SimpleNamespace(_request=partial(_request, session, session._request))
    return method(session, *args, **kwargs)


async def _for_direct_callers(
    request: Any, /, session: Any, method: str, str_or_url: Any, **options: Any
) -> Any:
    """`aiohttp.request` is one. This cannot serve for all, as mocks replace `_request`."""
    is_seen = type(options.get("middlewares")) is _Chain
    if is_seen or not may_be_wanted(session) or _is_mocked(session):
        return await request(session, method, str_or_url, **options)
    return await _request(session, partial(request, session), method, str_or_url, **options)


def _is_mocked(session: Any) -> bool:
    """A mock sends nothing, and records the arguments that it is given."""
    return hasattr(session._request, "mock")


class _Chain(tuple[Any, ...]):
    """Middlewares that have the queue among them."""


async def _request(
    session: Any, send: Any, method: str, url: Any, *, middlewares: Any = None, **options: Any
) -> Any:
    """Takes the place of a session's `_request`, which is `send`, during one call."""
    theirs = (session._middlewares if middlewares is None else middlewares) or ()
    host = host_of(url) or host_of(session._base_url)
    is_wanted = carrier_for(host, session) is not None
    ours = _Middleware(session, _take_total(options, session) if is_wanted else None, theirs)
    chain = _Chain((ours, *theirs, ours.innermost) if theirs else (ours,))
    try:
        return await send(method, url, middlewares=chain, **options)
    except aiohttp.ClientOSError as error:
        # Before Python 3.11, aiohttp takes our timeout for a socket's.
        if isinstance(error.__cause__, TaskTimeout):
            raise error.__cause__ from None
        raise


def _take_total(options: dict[str, Any], session: Any) -> float | None:
    given = options.get("timeout", sentinel)
    given = session.timeout if given is sentinel else given
    timeout = copy.copy(given) if isinstance(given, aiohttp.ClientTimeout) else aiohttp.ClientTimeout(given)
    total: float | None = timeout.total
    object.__setattr__(timeout, "total", None)  # It is frozen, and ours is a copy.
    options["timeout"] = timeout
    return total


class _Middleware:
    """Serves one call, with all its redirects."""

    def __init__(self, session: Any, total: float | None, theirs: Any) -> None:
        self._session = session
        self._time_left = total
        self._maker = theirs[-1] if theirs else None
        self._last_error: Exception | None = None
        self._exchange: _Exchange | None = None

    async def __call__(self, request: Any, handler: Handler) -> Any:
        if self._last_error is not None:  # aiohttp's own second try would double the queue's retries.
            raise self._last_error
        carrier = carrier_for(host_of(request.url), self._session, _Exchange.library)
        if carrier is None and self._time_left is None:
            return await handler(request)
        exchange = _Exchange(request, handler, self._time_left, self._maker)
        self._exchange = exchange if carrier else None
        try:
            response = await (carrier.send(exchange) if carrier else exchange.send())
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
            self._last_error = error if carrier else None
            raise
        finally:
            self._exchange = None
        self._time_left = exchange.time_left()
        return response

    async def innermost(self, request: Any, handler: Handler) -> Any:
        """A middleware may send more than once. The attempt that it is part of has paid for the first."""
        exchange = self._exchange
        carrier = carrier_for(host_of(request.url), self._session)
        if exchange is None or carrier is None:
            return await handler(request)
        exchange.sends += 1
        if exchange.sends == 1:
            return await handler(request)
        return await carrier.send(_Exchange(request, handler, None, None))


class _Exchange(Exchange):
    library = "aiohttp"
    decodes = True
    break_error = aiohttp.ClientPayloadError

    def __init__(self, request: Any, handler: Handler, total: float | None, maker: object) -> None:
        self.request = request
        self.may_run_callers_code = maker is not None or (bool(request.body) and not self.body())
        self.path = request.url.raw_path
        self.query = request.url.raw_query_string
        self.sends = 0
        self._note = note_for(request.headers)
        self.credential = credential_in(request.headers)
        self.maker = self._note.maker or (None if self.credential else maker)
        self._unsigned = None if maker is None else (request.url, request.headers.copy())
        self._handler = handler
        self._total = total
        self._loop = asyncio.get_running_loop()
        self._sent_at = 0.0

    async def renew(self, is_retry: bool) -> None:
        request = self.request
        if self._unsigned is not None:
            request.url = self._unsigned[0]
            request.headers = self._unsigned[1].copy()
        if self._note.sign is not None:
            signed = await resolved(self._note.sign())
            request.url = URL(signed.url, encoded=True)
            request.headers.update(signed.headers)

    def time_left(self) -> float | None:
        # aiohttp takes 0 for no limit.
        return self._total and max(1e-9, self._total - (self._loop.time() - self._sent_at))

    async def send(self) -> Any:
        request = self.request
        if getattr(request._session, "closed", False):
            # This is what a new request gets. Its connector's error would be retried.
            raise RuntimeError("Session is closed")
        headers = request.headers
        if self.more_headers:
            request.headers = headers.copy()
            request.headers.update(self.more_headers)
        if request._continue is not None:  # An earlier try has used up its wait for a "100 Continue".
            request._continue = self._loop.create_future()
        self.sends = 0
        self._sent_at = self._loop.time()
        timeout = TimeoutHandle(self._loop, self._total)
        alarm = timeout.start()
        try:
            with timeout.timer():
                response = await self._handler(request)
        finally:
            request.response = None  # The body keeps the request, which must not keep the response alive.
            if self.more_headers:
                request.headers = headers
            if alarm is not None:
                alarm.cancel()
        is_open = response.connection is not None and response.status != _SWITCHING_PROTOCOLS
        if (left := self.time_left()) and is_open:
            alarm = self._loop.call_later(left, response.content.set_exception, asyncio.TimeoutError())
            response.connection.add_callback(alarm.cancel)
        return response

    def tap(self, response: Any, body_of: Callable[[Source], Body]) -> Body | None:
        is_complete = response.connection is None and self.more_headers is None
        # A WebSocket keeps its connection, but is no request in flight.
        return None if is_complete or response.status == _SWITCHING_PROTOCOLS else tap(response, body_of)

    def holding(self, response: Any, start: bytes) -> Any:
        response.content.take_in_what_is_ahead()
        return response

    def response_from(self, headers: dict[str, str], body: bytes) -> Any:
        return response_from(self.request, headers, body)

    async def discard(self, response: Any) -> None:
        response.close()
        await response.wait_for_close()  # An upload that was answered early must let go of its file.

    def body(self) -> bytes:
        value = getattr(self.request.body, "_value", None)
        return value if type(value) is bytes else b""

    def rewind(self) -> bool:
        # aiohttp would rewind a file only after the body has been signed.
        is_rewound = self._note.rewind is None or self._note.rewind()
        return is_rewound and _can_replay(self.request.body)

    def connection_error(self) -> tuple[type[Exception], dict[str, Any]]:
        fields = {"_conn_key": self.request.connection_key, "_os_error": OSError("the queue has given up")}
        return aiohttp.ClientConnectorError, fields


def _can_replay(body: Any) -> bool:
    """Files rewind themselves. An iterator counts as `consumed` only once it has run out."""
    if isinstance(body, aiohttp.MultipartWriter):
        return all(_can_replay(part) for part, _, _ in body)
    return not (isinstance(body, aiohttp.AsyncIterablePayload) or getattr(body, "consumed", False))
