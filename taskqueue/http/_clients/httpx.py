"""httpx and httpx2, sync and async.

Every request, each hop of a redirect included, passes through the client's `_send_single_request`, below its
auth and hooks and above its transports, mounts and proxies. That is where the queue steps in.
"""

import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any

from .._party import CREDENTIAL_HEADERS
from .._reply import MOST_BODY
from .._sdk import RETRY_COUNT_HEADER
from .exchange import Carrier, Exchange, Release, position_of, require_fields, seek_back

_RAW_SDK_RETRY_HEADER = RETRY_COUNT_HEADER.encode()
_RAW_CREDENTIAL_HEADERS = frozenset(map(str.encode, CREDENTIAL_HEADERS))


def attach(client: Any, carrier: Carrier, httpx: ModuleType) -> None:
    require_fields(client, "_send_single_request", "_transport", "_mounts")
    send_once = client._send_single_request

    def send(request: Any) -> Any:
        return carrier.send_blocking(_SyncExchange(httpx, send_once, request))

    def send_async(request: Any) -> Any:
        return carrier.send(_AsyncExchange(httpx, send_once, request))

    client._send_single_request = send_async if isinstance(client, httpx.AsyncClient) else send


class _Exchange(Exchange):
    def __init__(self, httpx: ModuleType, send_once: Callable[[Any], Any], request: Any) -> None:
        self._httpx = httpx
        self._send_once = send_once
        self.request = request
        self.path = request.url.path
        self.credential = b""
        for name, value in request.headers.raw:  # httpx decodes slowly.
            lowered = name.lower()
            if lowered in _RAW_CREDENTIAL_HEADERS:
                self.credential += value
            elif lowered == _RAW_SDK_RETRY_HEADER:
                self.is_for_sdk = True
        self._source = getattr(request.stream, "_stream", None)
        is_in_memory = type(self._source) is bytes
        self._position = None if is_in_memory else position_of(self._source)
        self.may_run_callers_code = self.is_blocking or not is_in_memory

    def body(self) -> bytes:
        return self._source if type(self._source) is bytes else b""

    def rewind(self) -> bool:
        stream = self.request.stream
        if isinstance(stream, self._httpx.ByteStream) or isinstance(self._source, (list, tuple)):
            return True
        if hasattr(stream, "boundary"):  # A multipart form, which rewinds its own files.
            files = (getattr(field, "file", b"") for field in stream.fields)
            return all(isinstance(file, (str, bytes)) or position_of(file) is not None for file in files)
        if not seek_back(self._source, self._position):
            return False
        self.request.stream = type(stream)(self._source)  # httpx2 refuses to read one twice.
        return True

    def is_open(self, response: Any) -> bool:
        return not (response.is_closed or getattr(response.stream, "is_over", False))

    def hand_over(self, response: Any, release: Release) -> None:
        self._body_of(response).release = release

    def _body_of(self, response: Any) -> "_Body":
        stream = response.stream
        if not isinstance(stream, _Body):
            # httpx's stream refers back to its response, which would then outlive its last use.
            if getattr(stream, "_response", None) is response:
                stream._response = weakref.proxy(response)
            stream = response.stream = _body_class(self._httpx, self.is_blocking)(stream)
        return stream

    def _copy(self, response: Any, start: list[bytes]) -> Any:
        def made(content: bytes) -> Any:
            status = response.status_code
            headers = response.headers
            return self._httpx.Response(status, headers=headers, content=content, request=self.request)

        with suppress(self._httpx.DecodingError):
            return made(b"".join(start)[:MOST_BODY])
        return response


class _SyncExchange(_Exchange):
    is_blocking = True

    async def send(self) -> Any:
        return self._send_once(self.request)

    async def peek(self, response: Any) -> Any:
        if response.is_closed:
            return response
        body = self._body_of(response)
        body.rest = iter(body.stream)
        with body:
            for chunk in body.rest:
                if body.keep(chunk):
                    break
            else:
                body.close()
        return self._copy(response, body.start)

    async def discard(self, response: Any) -> None:
        response.close()


class _AsyncExchange(_Exchange):
    async def send(self) -> Any:
        return await self._send_once(self.request)

    async def peek(self, response: Any) -> Any:
        if response.is_closed:
            return response
        body = self._body_of(response)
        body.rest = aiter(body.stream)
        with body:
            async for chunk in body.rest:
                if body.keep(chunk):
                    break
            else:
                await body.aclose()
        return self._copy(response, body.start)

    async def discard(self, response: Any) -> None:
        await response.aclose()


class _Body:
    """A response's stream, which hands on what was read ahead, and says when it is closed or dropped."""

    rest: Any = None
    is_over = False  # The connection has been released, though the start may be unread.
    release: Release | None = None
    _error: Exception | None = None
    _size = 0

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.start: list[bytes] = []

    def keep(self, chunk: bytes) -> bool:
        """Returns whether that is enough."""
        self.start.append(chunk)
        self._size += len(chunk)
        return self._size >= MOST_BODY

    def __enter__(self) -> None:
        """An error in reading ahead is kept for whoever reads that far."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._error = error if isinstance(error, Exception) else None
        return self._error is not None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("stream"), name)  # httpx2 keeps `elapsed` there.

    def _give_back(self, error: Exception | None = None) -> None:
        if (release := self.release) is not None:
            self.release = None
            release(error)

    __del__ = _give_back


class _SyncBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self.start
            if self._error is not None:
                raise self._error
            yield from self.rest or self.stream
        except Exception as error:
            self._give_back(error)  # The connection is gone, whether or not the caller closes the response.
            raise

    def close(self) -> None:
        was_over = self.is_over
        self.is_over = True
        try:
            if not was_over:
                self.stream.close()
        finally:
            self._give_back()


class _AsyncBody(_Body):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        self.rest = self.rest or aiter(self.stream)
        try:
            for chunk in self.start:
                yield chunk
            if self._error is not None:
                raise self._error
            async for chunk in self.rest:
                yield chunk
        except Exception as error:
            self._give_back(error)
            raise

    async def aclose(self) -> None:
        was_over = self.is_over
        self.is_over = True
        try:
            if not was_over:
                await self.stream.aclose()
        finally:
            self._give_back()


@cache
def _body_class(httpx: ModuleType, is_blocking: bool) -> type[_Body]:
    bases = (_SyncBody, httpx.SyncByteStream) if is_blocking else (_AsyncBody, httpx.AsyncByteStream)
    return type("AttachedStream", bases, {})
