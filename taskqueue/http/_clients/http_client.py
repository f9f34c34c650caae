"""The body of an `http.client` response, on which urllib3, requests, botocore and `urllib.request` are built.

Such a response reads from a file, its `fp`, and urllib3 even reads that file itself. So the queue steps in
there. The connection keeps the real response, from which a `Body` reads. The caller gets a twin, whose file
gives what that `Body` gives, framed as it was on the wire. All ways of reading then work as they do bare.
"""

import copy
import io
from collections.abc import Callable
from http.client import HTTPResponse, IncompleteRead
from types import SimpleNamespace
from typing import Any

from .._body import Body, run_blocking

_PIECE = 1024 * 1024  # Each piece is copied once more than it is bare, and large reads make up for that.
_LONGEST_CHUNK = 1024 * 1024


def has_unread_body(response: object) -> bool:
    """A mock's response is all in memory, and has no file."""
    return isinstance(response, HTTPResponse) and response.fp is not None and response.length != 0


class ResponseSource:
    """The `Source` of a response that `has_unread_body`."""

    def __init__(self, response: Any, hang_up: Callable[[], None] = lambda: None) -> None:
        """`hang_up` closes the connection, and is called if the body is left before its end."""
        self._response = response
        self._hang_up = hang_up
        self._is_broken = False

    async def read(self) -> bytes:
        response = self._response
        self._is_broken = not response.isclosed()
        piece: bytes = response.read1(_PIECE)
        if response.chunked and response.chunk_left:
            # Some callers take each chunk for one message, so a piece is a whole chunk.
            piece += response.read(min(response.chunk_left, _LONGEST_CHUNK))
        if response.length == 0:
            response.close()
        elif response.length and not piece:
            raise IncompleteRead(b"", response.length)
        self._is_broken = False
        return piece

    async def close(self) -> None:
        is_unfinished = self._is_broken or not self._response.isclosed()
        self._is_broken = False
        self._response.close()
        if is_unfinished:
            self._hang_up()


def twin_reading(response: Any, body: Body, *, checks_length: bool) -> Any:
    """Give a response like this unread one, but that reads from `body`.

    Args:
        checks_length: Raise if the body ends short. urllib3 does so itself, but `urllib.request` does not.
    """
    twin = copy.copy(response)
    wire = _Wire(body, response)
    twin.fp = _CheckedReader(wire) if checks_length and not response.chunked else io.BufferedReader(wire)
    return twin


class _Wire(io.RawIOBase):
    """Stands for the socket. A body that was cut simply ends, and the client words its own error for that."""

    raises_if_cut = False
    cut: IncompleteRead | None = None

    def __init__(self, body: Body, response: Any) -> None:
        self._body = body
        self._socket_file = getattr(response.fp, "raw", response.fp)
        self._owes_last_chunk = response.chunked
        self._unread = memoryview(b"")

    @property
    def _sock(self) -> Any:
        return self._socket_file._sock  # botocore and docker reach for it.

    def fileno(self) -> int:
        return self._socket_file.fileno()  # type: ignore[no-any-return]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        unread = self._unread or memoryview(self._next_piece())
        size = min(len(buffer), len(unread))
        buffer[:size] = unread[:size]
        self._unread = unread[size:]
        return size

    def _next_piece(self) -> bytes:
        try:
            piece = run_blocking(self._body.read())
        except IncompleteRead as cut:
            self.cut = cut
            if self.raises_if_cut:
                raise
            return b""
        if not self._owes_last_chunk:
            return piece
        self._owes_last_chunk = bool(piece)
        return b"%x\r\n%b\r\n" % (len(piece), piece)

    def close(self) -> None:
        super().close()
        run_blocking(self._body.close())


class _CheckedReader(io.BufferedReader):
    """It raises for a body that was cut, however that is read."""

    def __init__(self, wire: _Wire) -> None:
        super().__init__(wire)
        self._wire = wire
        wire.raises_if_cut = True

    def read(self, size: int | None = -1, /) -> bytes:
        """The error of this way of reading has the bytes that did come, as its `partial`."""
        self._wire.raises_if_cut = False
        try:
            data = super().read(size)
        finally:
            self._wire.raises_if_cut = True
        if self._wire.cut is not None:
            raise IncompleteRead(data, self._wire.cut.expected)
        return data


def response_from(headers: dict[str, str], body: bytes) -> HTTPResponse:
    """A 200 that is read from memory."""
    lines = ["HTTP/1.1 200 OK", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    wire = io.BytesIO("\r\n".join(lines).encode("latin-1", "replace") + body)
    socket: Any = SimpleNamespace(makefile=lambda mode: wire)
    response = HTTPResponse(socket)
    response.begin()
    return response
