"""urllib3, and so requests and botocore.

A pool's `_make_request` is one attempt on the wire, below urllib3's own retries and redirects.
"""

import inspect
import io
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

import urllib3

from ..._values.errors import TaskTimeout
from .._foreign import host_of
from .._reply import MOST_BODY
from .._wanted import carrier_for, host_at, is_carried, may_be_wanted
from .exchange import Release
from .plain import Answer, BlockingExchange, Request, Rest, path_and_query, release_after
from .signing import Note, note_for
from .wrapping import unknown_version, wrap_method

# An attached session that leaves its request to this file.
SESSION: ContextVar[object] = ContextVar("taskqueue.session", default=None)


def wrap(module: ModuleType) -> None:
    pool = module.HTTPConnectionPool
    if "response_conn" not in inspect.signature(getattr(pool, "_make_request", wrap)).parameters:
        raise unknown_version(pool, "it must be 2.0 or later")
    wrap_method(pool, "_make_request", _through_a_queue)
    wrap_method(module.Retry, "increment", _letting_our_timeout_out)


def _letting_our_timeout_out(increment: Any) -> Any:
    """urllib3 takes any `TimeoutError` for a broken connection, and would try again beyond the deadline."""

    def wrapper(*args: Any, **options: Any) -> Any:
        for cause in getattr(options.get("error"), "args", ()):
            if isinstance(cause, TaskTimeout):
                raise cause
        return increment(*args, **options)

    return wrapper


def _through_a_queue(make_request: Any) -> Any:
    def wrapper(pool: Any, connection: Any, method: str, url: str, **options: Any) -> Any:
        session = SESSION.get()
        if not may_be_wanted(session):
            return make_request(pool, connection, method, url, **options)
        is_for_proxy = not url.startswith("/")
        host = host_of(url) if is_for_proxy else host_at(pool.scheme, pool.host, pool.port)
        carrier = carrier_for(host, session)
        if carrier is None or is_carried(host, "urllib3"):
            return make_request(pool, connection, method, url, **options)
        headers = options.get("headers") or {}
        request = Request(method, url if is_for_proxy else f"{pool.scheme}://{host}{url}", headers)
        keeps_connection = options.pop("response_conn", None) is not None
        send = partial(make_request, pool, connection, method)
        exchange = _Exchange(send, pool, connection, request, url, options, note_for(headers))
        token = SESSION.set(None)  # Its body or its signer may make requests of their own.
        try:
            response = carrier.send_blocking(exchange).result
        finally:
            SESSION.reset(token)
        if keeps_connection:
            exchange.leave_connection()
        return response

    return wrapper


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
        note: Note | None,
    ) -> None:
        super().__init__(request, path_and_query(target), options.get("body"))
        self._send = send
        self._pool = pool
        self._connection = connection
        self._is_tunnelled = getattr(connection, "_tunnel_host", None) is not None
        self._target = target
        self._options = options
        self._note = note
        self._raw: Any = None
        if note is not None:
            self.request = note.request() or request
            self.maker = note.maker

    async def renew(self) -> None:
        if not getattr(self._connection, "is_connected", True):  # The server has hung up meanwhile.
            self._connection.close()
        if self._note is None or self._note.sign is None:
            return
        signed = self._note.sign()
        for_proxy = {name: value for name, value in self._options["headers"].items() if _is_for_proxy(name)}
        self._options["headers"] = {**signed.headers, **for_proxy}
        self._target = path_and_query(signed.url) if self._target[0] == "/" else signed.url

    async def send(self) -> Answer:
        try:
            if self._is_tunnelled and self._connection.is_closed:
                self._pool._prepare_proxy(self._connection)  # A closed connection forgets its tunnel.
            raw = self._raw = self._send(self._target, **self._options)
            if not isinstance(raw, urllib3.HTTPResponse):  # It is vcrpy's, which is all in memory.
                return Answer(raw.status, raw.headers, raw)
            if self._note is None or self._note.is_streamed or raw.status >= 300:
                return Answer(raw.status, raw.headers, raw, raw._body or b"")
            self.is_reading_body = True
            return Answer(raw.status, raw.headers, with_body(io.BytesIO(raw.read(decode_content=False)), raw))
        except BaseException:
            self._connection.close()
            raise

    async def peek(self, response: Answer) -> Answer:
        if isinstance(self._raw, urllib3.HTTPResponse) and not self._options.get("preload_content", True):
            response.result, response._content = read_ahead(response.result)
        return response

    async def discard(self, response: Answer) -> None:
        if self.is_open(response):
            self._raw.close()
            self._connection.close()

    def rewind(self) -> bool:
        if self._note is None or self._note.rewind is None:
            return super().rewind()
        with suppress(Exception):
            self._note.rewind()
            return True
        return False

    def is_open(self, response: object) -> bool:
        return isinstance(self._raw, urllib3.HTTPResponse) and not self._raw.isclosed()

    def hand_over(self, response: Answer, release: Release) -> None:
        release_after(self._raw, ("release_conn", "close"), release)

    def leave_connection(self) -> None:
        if self.is_open(None):
            self._raw._connection = self._connection
        else:
            self._pool._put_conn(self._connection)
        self._raw = None


def _is_for_proxy(header: str) -> bool:
    return header.lower().startswith("proxy-")


def read_ahead(raw: Any) -> tuple[Any, bytes]:
    """Gives a response that still has the whole body, and the start of that, decoded."""

    def close() -> None:
        raw.close()
        raw.release_conn()

    rest = Rest(partial(raw.read, decode_content=False), close, MOST_BODY)
    start = b""
    with suppress(urllib3.exceptions.HTTPError):
        start = with_body(io.BytesIO(rest.start), raw).read(MOST_BODY, decode_content=True)
    return with_body(rest, raw), start


def with_body(body: Any, like: Any) -> Any:
    return urllib3.HTTPResponse(
        body,
        like.headers,
        like.status,
        like.version,
        reason=like.reason,
        preload_content=False,
        decode_content=like.decode_content,
        original_response=like._original_response,
        pool=like._pool,
        retries=like.retries,
        enforce_content_length=False,
        request_url=like.url,
    )
