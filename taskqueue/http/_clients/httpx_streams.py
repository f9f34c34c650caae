"""The body of an httpx response: its own stream as a `Source`, and a stream that reads from a `Body`."""

import weakref
from collections.abc import AsyncIterator, Iterator
from functools import cache
from types import ModuleType
from typing import Any

from .._body import Body, run_blocking


class WeakResponse:
    """httpx's stream tells its response the time as it closes, which may be after that has been dropped."""

    def __init__(self, response: object) -> None:
        vars(self)["reference"] = weakref.ref(response)

    def __setattr__(self, name: str, value: object) -> None:
        if (response := vars(self)["reference"]()) is not None:
            setattr(response, name, value)


class SyncSource:
    def __init__(self, stream: Any) -> None:
        self._stream: Any = stream
        self._pieces: Iterator[bytes] = filter(None, stream)

    async def read(self) -> bytes:
        return next(self._pieces, b"")

    async def close(self) -> None:
        self._stream.close()


class AsyncSource:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._pieces: AsyncIterator[bytes] = aiter(stream)

    async def read(self) -> bytes:
        async for piece in self._pieces:
            if piece:
                return piece
        return b""

    async def close(self) -> None:
        await self._stream.aclose()


class _Stream:
    read_error: type[Exception]

    def __init__(self, body: Body, original: Any) -> None:
        self._body = body
        self._original = original

    def _check_end(self) -> None:
        if not self._body.is_whole:
            raise self.read_error("the response was closed before its body had ended")

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_original"), name)  # httpx2 keeps `elapsed` there.


class _SyncStream(_Stream):
    def __iter__(self) -> Iterator[bytes]:
        try:
            while piece := run_blocking(self._body.read()):
                yield piece
            self._check_end()
        finally:
            self.close()  # httpx reads a stream only once, so one that is left is over.

    def close(self) -> None:
        run_blocking(self._body.close())


class _AsyncStream(_Stream):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while piece := await self._body.read():
                yield piece
            self._check_end()
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        await self._body.close()


@cache
def stream_class(httpx: ModuleType, is_blocking: bool) -> type[_Stream]:
    """httpx and httpx2 each insist on a base class of their own."""
    bases = (_SyncStream, httpx.SyncByteStream) if is_blocking else (_AsyncStream, httpx.AsyncByteStream)
    return type("CarriedStream", bases, {"read_error": httpx.ReadError})
