"""urllib3, and so requests and botocore.

A pool's `_make_request` is one attempt on the wire, below urllib3's own retries and redirects.
"""

import inspect
import io
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.parse import urldefrag

import urllib3
from typing_extensions import Self

from ..._values.errors import TaskTimeout
from .._body import Body, Source
from .._foreign import host_of
from .._reply import MOST_BODY
from .._wanted import carrier_for, host_at, may_be_wanted
from .http_client import ResponseSource, has_unread_body, response_from, twin_reading
from .plain import Answer, BlockingExchange, Request, path_and_query
from .signing import note_for, resolved
from .wrapping import set_meanwhile, unknown_version, wrap_method

# An attached session that leaves its request to this file.
SESSION: ContextVar[object] = ContextVar("taskqueue.session", default=None)
_ELAPSED = "_taskqueue_elapsed"


def wrap(module: ModuleType) -> None:
    pool = module.HTTPConnectionPool
    if "response_conn" not in inspect.signature(getattr(pool, "_make_request", wrap)).parameters:
        raise unknown_version(pool, "it must be 2.0 or later")
    wrap_method(pool, "_make_request", _through_a_queue)
    wrap_method(module.Retry, "increment", _letting_our_timeout_out)
    wrap_method(module.HTTPSConnectionPool, "_prepare_proxy", _connecting_later)


def _letting_our_timeout_out(increment: Any, /, *args: Any, **options: Any) -> Any:
    """urllib3 takes any `TimeoutError` for a broken connection, and would try again beyond the deadline."""
    for cause in getattr(options.get("error"), "args", ()):
        if isinstance(cause, TaskTimeout):
            raise cause
    return increment(*args, **options)


def _connecting_later(prepare_proxy: Any, pool: Any, connection: Any) -> None:
    """A pool opens a proxy's tunnel before the queue sees the request. Each attempt does that instead."""
    session = SESSION.get()
    if may_be_wanted(session) and carrier_for(host_at(pool.scheme, pool.host, pool.port), session):
        connection = SimpleNamespace(set_tunnel=connection.set_tunnel, connect=lambda: None)
    prepare_proxy(pool, connection)


def _through_a_queue(
    make_request: Any, /, pool: Any, connection: Any, method: str, url: str, **options: Any
) -> Any:
    session = SESSION.get()
    is_for_proxy = not url.startswith("/")
    host = host_of(url) if is_for_proxy else host_at(pool.scheme, pool.host, pool.port)
    carrier = carrier_for(host, session, _Exchange.library) if may_be_wanted(session) else None
    if carrier is None:
        return make_request(pool, connection, method, url, **options)
    headers = options.get("headers") or {}
    request = Request(method, url if is_for_proxy else f"{pool.scheme}://{host}{url}", headers)
    keeps_connection = options.pop("response_conn", None) is not None
    send = partial(make_request, pool, method=method)
    exchange = _Exchange(send, pool, connection, request, url, options)
    with set_meanwhile(SESSION, None):  # Its body or its signer may make requests of their own.
        response = carrier.send(exchange).result
    if keeps_connection and getattr(response, "_pool", None) is pool and not response.isclosed():
        response._connection = connection
    elif keeps_connection:
        pool._put_conn(connection)
    return response


class _Exchange(BlockingExchange):
    """The pool's connection serves all its attempts, so only the last response may give it back."""

    library = "urllib3"

    def __init__(
        self,
        send: Callable[..., Any],
        pool: Any,
        connection: Any,
        request: Request,
        target: str,
        options: dict[str, Any],
    ) -> None:
        super().__init__(request, path_and_query(target), options.get("body"))
        self._send = send
        self._pool = pool
        self._connection = connection
        self._is_tunnelled = getattr(connection, "_tunnel_host", None) is not None
        self._target = target
        self._preloads = options.get("preload_content", True)
        self._options = {**options, "preload_content": False}
        self._note = note_for(request.headers)
        self.is_streamed = not self._preloads and self._note.is_streamed
        self.request = self._note.request() or request
        self.maker = self._note.maker

    def again(self, more_headers: Mapping[str, str]) -> Self:
        """The first response has the pool's connection, and may have given it back. So this has its own."""
        twin = super().again(more_headers)
        twin._connection = self._pool._new_conn()
        twin._preloads = False
        return twin

    async def renew(self, is_retry: bool) -> None:
        if not getattr(self._connection, "is_connected", True):  # The server has hung up meanwhile.
            self._connection.close()
        if self._note.sign is None:
            return
        signed = await resolved(self._note.sign())
        for_proxy = {name: value for name, value in self._options["headers"].items() if _is_for_proxy(name)}
        self._options = {**self._options, "headers": {**signed.headers, **for_proxy}}
        self._target = path_and_query(signed.url) if self._target[0] == "/" else urldefrag(signed.url).url

    async def send(self) -> Answer:
        connection = self._connection
        options = self._options
        if self.more_headers:
            options = {**options, "headers": urllib3.HTTPHeaderDict(options.get("headers"))}
            options["headers"].update(self.more_headers)
        try:
            if self._is_tunnelled and connection.is_closed:
                self._pool._prepare_proxy(connection)  # A closed connection forgets its tunnel.
            started = time.perf_counter()
            raw = self._send(connection, url=self._target, **options)
            note_elapsed(raw, started)
            is_loaded_later = raw.status < 300 and has_unread_body(getattr(raw, "_fp", None))
            if self._preloads and not is_loaded_later and isinstance(raw, urllib3.HTTPResponse):
                raw._body = raw.read()
        except BaseException:
            _hang_up(connection)
            raise
        return Answer(raw.status, raw.headers, raw, getattr(raw, "_body", None) or b"")

    def tap(self, response: Answer, body_of: Callable[[Source], Body]) -> Body | None:
        return tap(response.result, body_of, partial(_hang_up, self._connection))

    async def load(self, response: Answer, body: Body) -> None:
        if self._preloads:
            response._content = response.result._body = response.result.read()
        else:
            await body.read_all_ahead()  # The library above words a break in its own way, when it reads.

    def holding(self, response: Answer, start: bytes) -> Answer:
        response._content = response._content or decoded(start, response.headers)
        return response

    def decoded(self, body: bytes, encoding: str) -> bytes:
        return decoded(body, {"content-encoding": encoding}, most=None)

    def response_from(self, headers: dict[str, str], body: bytes) -> Answer:
        options = {name: self._options.get(name) for name in ("retries", "decode_content")}
        raw = raw_from(headers, body, preload_content=self._preloads, request_url=self._target, **options)
        return Answer(raw.status, raw.headers, raw)

    async def discard(self, response: Answer) -> None:
        response.result.close()
        if self.more_headers is not None:
            self._connection.close()

    def rewind(self) -> bool:
        return self._note.rewind() if self._note.rewind else super().rewind()

    def connection_error(self) -> tuple[type[Exception], dict[str, Any]]:
        return urllib3.exceptions.MaxRetryError, {"pool": self._pool, "url": self._target, "reason": None}


def _is_for_proxy(header: str) -> bool:
    return header.lower().startswith("proxy-")


def _hang_up(connection: Any) -> None:
    """The pool blames the proxy for any error of a connection that does not remember having reached it."""
    had_reached_proxy = getattr(connection, "has_connected_to_proxy", False)
    connection.close()
    connection._has_connected_to_proxy = had_reached_proxy


def note_elapsed(raw: Any, started: float) -> None:
    """requests tells its caller how long the headers took to come."""
    if isinstance(raw, urllib3.HTTPResponse):
        vars(raw)[_ELAPSED] = timedelta(seconds=time.perf_counter() - started)


def elapsed_of(raw: Any) -> timedelta | None:
    """It is given once, as a cache may answer with the same object later."""
    return vars(raw).pop(_ELAPSED, None) if isinstance(raw, urllib3.HTTPResponse) else None


def tap(raw: Any, body_of: Callable[[Source], Body], hang_up: Callable[[], None]) -> Body | None:
    if not has_unread_body(getattr(raw, "_fp", None)):
        return None
    body = body_of(ResponseSource(raw._fp, hang_up))
    raw._fp = raw._original_response = twin_reading(raw._fp, body, checks_length=False)
    return body


def decoded(start: bytes, headers: Any, most: int | None = MOST_BODY) -> bytes:
    with suppress(urllib3.exceptions.HTTPError):
        file = io.BytesIO(start)
        twin = urllib3.HTTPResponse(file, headers, preload_content=False, enforce_content_length=False)
        return bytes(twin.read(most))
    return b""


def raw_from(headers: dict[str, str], body: bytes, **options: Any) -> Any:
    original = response_from(headers, body)
    return urllib3.HTTPResponse(original, headers, 200, reason="OK", original_response=original, **options)
