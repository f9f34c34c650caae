"""httpx and httpx2, sync and async.

A client's `_send_handling_auth` is given a stand-in for the client. That takes each request, each hop of a
redirect included, through the queue: below the client's hooks, and above its transports, mounts and proxies.
"""

import copy
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

from typing_extensions import Self

from ..._support.compat import running_loop
from ..._support.log import logger
from ..._support.objects import position_of, seek_back
from .._body import Body, Source
from .._identity import is_credential
from .._reply import MOST_BODY
from .._sdk import CALL, LANGUAGE_HEADER
from .._wanted import CLIENTS_FIELD, carrier_for, may_be_wanted
from .exchange import Exchange
from .httpx_streams import AsyncSource, SyncSource, WeakResponse, stream_class
from .signing import resolved
from .wrapping import is_streamed_by_caller, require_fields, wrap_method

_RAW_SDK_HEADER = LANGUAGE_HEADER.encode()


def wrap(httpx: ModuleType) -> None:
    for client in (httpx.Client, httpx.AsyncClient):
        require_fields(client, "_send_single_request", "_send_handling_redirects", "_transport_for_url")
        wrap_method(client, "_send_handling_auth", partial(_through_a_queue, httpx))


def _through_a_queue(
    httpx: ModuleType, send: Any, client: Any, request: Any, auth: Any, follow_redirects: bool, history: Any
) -> Any:
    may_change_host = follow_redirects or type(auth) is not httpx.Auth
    is_attached = hasattr(client, CLIENTS_FIELD)
    if is_attached or (may_be_wanted() and (may_change_host or carrier_for(request.url.netloc.decode()))):
        client = _Client(httpx, client, request, auth, is_streamed_by_caller())
    return send(client, request, auth, follow_redirects, history)


class _Client:
    """Stands for a client during one call. Its `host` is that of the request that it is sending."""

    def __init__(self, httpx: ModuleType, client: Any, request: Any, auth: Any, is_streamed: bool) -> None:
        self.httpx = httpx
        self._exchange_class = _SyncExchange if isinstance(client, httpx.Client) else _AsyncExchange
        self.client = client
        self.is_streamed = is_streamed
        self.first_request = request
        self.auth: Any = None if type(auth) in (httpx.Auth, httpx.BasicAuth) else auth
        self.unsigned: Any = self.auth and _copy_of(request)
        self.signed: Any = None
        self.was_challenged = False
        # Every call reads these two, and `__getattr__` is slow.
        self.max_redirects = client.max_redirects
        self._event_hooks = client._event_hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self.client, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.client)  # A subclass's methods call `super()`.

    def _send_handling_redirects(self, request: Any, follow_redirects: bool, history: Any) -> Any:
        # An `auth` answers a challenge by sending the same request again. Any other is its own business.
        self.was_challenged = request is self.signed
        if self.auth and self.signed is None and _is_alike(request, self.unsigned):
            self.signed = request
            self.as_signed = _copy_of(request)
        return type(self.client)._send_handling_redirects(self, request, follow_redirects, history)

    def _send_single_request(self, request: Any) -> Any:
        client = self.client
        host = self.host = request.url.netloc.decode()
        carrier = carrier_for(host, client, self.httpx.__name__)
        if carrier is None:
            return client._send_single_request(request)
        if not self._exchange_class.is_blocking and running_loop() is None:
            _warn_of_other_event_loop()
            return client._send_single_request(request)
        transport: Any = client._transport_for_url(request.url) if "hishel" in sys.modules else None
        if not hasattr(transport, "next_transport"):
            return carrier.send(self._exchange_class(self, client._send_single_request, request))
        # It is hishel's cache. The queue goes below that, so that a hit spends no rate.
        cache = copy.copy(transport)
        name = "handle_request" if self._exchange_class.is_blocking else "handle_async_request"
        exchange_of = partial(self._exchange_class, self, getattr(transport.next_transport, name))
        cache.next_transport = SimpleNamespace(**{name: lambda it: carrier.send(exchange_of(it))})
        self._transport_for_url = lambda url: cache
        return type(client)._send_single_request(self, request)


@cache
def _warn_of_other_event_loop() -> None:
    logger.warning("httpx requests that do not run on asyncio, as with trio, are neither paced nor retried")


def _copy_of(request: Any) -> Any:
    twin = object.__new__(type(request))
    vars(twin).update(vars(request), headers=request.headers.copy())
    return twin


def _send_with(send: Any, more_headers: Mapping[str, str], request: Any) -> Any:
    twin = _copy_of(request)
    twin.headers.update(more_headers)
    return send(twin)


def _changed_headers(before: Any, after: Any) -> set[str]:
    return {name for name, _ in before.headers.items() ^ after.headers.items()}


def _is_alike(request: Any, other: Any) -> bool:
    """An `auth` may fetch a token first, and may sign in the query."""
    return bool(
        request.method == other.method
        and request.url.copy_with(query=None) == other.url.copy_with(query=None)
    )


class _Exchange(Exchange):
    def __init__(self, call: _Client, send: Any, request: Any) -> None:
        self._httpx = call.httpx
        self.library = call.httpx.__name__
        self._call = call
        self._send = send
        self.request = request
        self.host = call.host
        # A hook for responses runs before the body is read, and may decide against a download.
        has_hooks = bool(call._event_hooks["response"])
        self.is_streamed = call.is_streamed or (has_hooks and request.method == "GET")
        self.path, _, self.query = request.url.raw_path.decode().partition("?")
        self.credential = b""
        for _, name, value in request.headers._list:  # The public ways decode, slowly.
            if is_credential(name):
                self.credential += value
            elif name == _RAW_SDK_HEADER:
                self.is_for_sdk = True
        self._provider = self._provider_of(request) if self.is_for_sdk else None
        self.maker = getattr(call.auth, "_func", call.auth) if request is call.signed else self._provider
        self.source = getattr(request.stream, "_stream", None)
        is_in_memory = type(self.source) is bytes
        self._position = None if is_in_memory else position_of(self.source)
        self.may_run_callers_code = self.is_blocking or not is_in_memory or call.auth is not None

    def _provider_of(self, request: Any) -> Any:
        """A hop of a redirect may have been stripped of its token."""
        sdk_call = CALL.get()
        if sdk_call is None or request is not self._call.first_request:
            return None
        is_providers = request.headers.get("authorization") not in (None, f"Bearer {sdk_call.admin_key}")
        return sdk_call.provider if is_providers else None

    async def renew(self, is_retry: bool) -> None:
        call = self._call
        if call.client.is_closed:  # Its transport would open a connection that nobody closes.
            raise RuntimeError("Cannot send a request, as the client has been closed.")
        if self._provider is not None:
            self.request.headers["authorization"] = f"Bearer {await resolved(self._provider())}"
        if self.request is not call.signed or (fresh := await self._sign(self._unsigned())) is None:
            return
        # What a hook or the answer to a challenge has changed since the signing stays so.
        kept = _changed_headers(call.as_signed, self.request)
        renewed = _changed_headers(call.as_signed, fresh)
        # An answer that has been sent is spent, so it gives way if the `auth` now has something new.
        for name in renewed if call.was_challenged and is_retry else renewed - kept:
            self.request.headers.pop(name, None)
            self.request.headers.update([it for it in fresh.headers.raw if it[0].lower() == name.encode()])
        if fresh.url != call.as_signed.url:
            self.request.url = fresh.url
        call.as_signed = fresh

    def _unsigned(self) -> Any:
        """Its body is the request's own, which the `auth` may have read or replaced."""
        unsigned = _copy_of(self.request)
        unsigned.url = self._call.unsigned.url
        unsigned.headers = self._call.unsigned.headers.copy()
        return unsigned

    async def _sign(self, unsigned: Any) -> Any:
        """Run the `auth` up to the point at which it would send the request."""
        auth = self._call.auth
        flow = auth.sync_auth_flow(unsigned) if self.is_blocking else auth.async_auth_flow(unsigned)
        advance = flow.send if self.is_blocking else flow.asend
        try:
            request = await resolved(advance(None))
            while not _is_alike(request, unsigned):
                response = await resolved(self._call.client.send(request, auth=None))
                request = await resolved(advance(response))
        except (StopIteration, StopAsyncIteration):
            return None
        finally:
            flow.close() if self.is_blocking else await flow.aclose()
        return request

    def body(self) -> bytes:
        return self.source if type(self.source) is bytes else b""

    def rewind(self) -> bool:
        stream = self.request.stream
        if isinstance(stream, self._httpx.ByteStream) or isinstance(self.source, (list, tuple)):
            return True
        if hasattr(stream, "boundary"):  # A multipart form, which rewinds its own files.
            files = (getattr(field, "file", b"") for field in stream.fields)
            return all(isinstance(file, (str, bytes)) or position_of(file) is not None for file in files)
        if not seek_back(self.source, self._position):
            return False
        self.request.stream = type(stream)(self.source)  # httpx2 refuses to read one twice.
        return True

    def again(self, more_headers: Mapping[str, str]) -> Self:
        twin = super().again(more_headers)
        twin._send = partial(_send_with, self._send, more_headers)
        return twin

    def tap(self, response: Any, body_of: Callable[[Source], Body]) -> Body | None:
        # A mock's response is closed from the start, but its stream can still give the rest of a body.
        if response.is_closed and self.more_headers is None:
            return None
        stream = response.stream
        # httpx's stream refers back to its response, which would then outlive its last use.
        if getattr(stream, "_response", None) is response:
            stream._response = WeakResponse(response)
        body = body_of(SyncSource(stream) if self.is_blocking else AsyncSource(stream))
        response.stream = stream_class(self._httpx, self.is_blocking)(body, stream)
        return body

    def holding(self, response: Any, start: bytes) -> Any:
        if not response.is_closed:
            with suppress(self._httpx.DecodingError):
                return self._httpx.Response(
                    response.status_code,
                    headers=response.headers,
                    content=start[:MOST_BODY],
                    request=self.request,
                )
        return response

    def decoded(self, body: bytes, encoding: str) -> bytes:
        with suppress(self._httpx.DecodingError):
            response = self._httpx.Response(200, headers={"content-encoding": encoding}, content=body)
            return bytes(response.content)
        # A reader may leave at the final event, before gzip's trailer.
        return super().decoded(body, encoding)

    def response_from(self, headers: dict[str, str], body: bytes) -> Any:
        raw_headers = [(name, value.encode("latin-1", "replace")) for name, value in headers.items()]
        stream = self._httpx.ByteStream(body)
        response = self._httpx.Response(200, headers=raw_headers, stream=stream, request=self.request)
        response.default_encoding = self._call.client._default_encoding
        response.elapsed = timedelta()
        return response

    def header_items(self) -> list[tuple[str, str]]:
        return [(name.decode("latin-1"), it.decode("latin-1")) for _, name, it in self.request.headers._list]

    @property
    def break_error(self) -> type[Exception]:  # type: ignore[override]
        return self._httpx.ReadError  # type: ignore[no-any-return]

    def connection_error(self) -> tuple[type[Exception], dict[str, Any]]:
        return self._httpx.ConnectError, {"_request": self.request}


class _SyncExchange(_Exchange):
    is_blocking = True

    async def send(self) -> Any:
        return self._send(self.request)

    async def load(self, response: Any, body: Body) -> None:
        response.read()

    async def discard(self, response: Any) -> None:
        response.close()


class _AsyncExchange(_Exchange):
    async def send(self) -> Any:
        return await self._send(self.request)

    async def load(self, response: Any, body: Body) -> None:
        await response.aread()

    async def discard(self, response: Any) -> None:
        await response.aclose()
