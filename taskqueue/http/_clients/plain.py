"""Stand-ins for the libraries that have no object for a request, or none that holds a reply's body."""

import io
import json
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from .exchange import Exchange, Release, credential_in, position_of, seek_back

_IN_MEMORY = (bytes, bytearray, memoryview, str, list, tuple, type(None))


@dataclass
class Request:
    method: str
    url: str
    headers: Any


@dataclass
class Answer:
    """`result` is what the library's caller gets."""

    status_code: int
    headers: Any
    result: Any
    _content: bytes = b""

    @property
    def status(self) -> int:
        return self.status_code

    @property
    def content(self) -> bytes:
        return self._content

    @property
    def text(self) -> str:
        return self._content.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self._content)


class BlockingExchange(Exchange):
    """For a body that is bytes, text, a file or an iterator."""

    is_blocking = True

    def __init__(self, request: Any, path: str, body: Any) -> None:
        self.request = request
        self.path, _, self.query = path.partition("?")
        self.credential = credential_in(request.headers)
        self._body = body
        self._position = None if isinstance(body, _IN_MEMORY) else position_of(body)

    def body(self) -> bytes:
        if isinstance(self._body, str):
            return self._body.encode(errors="replace")
        return bytes(self._body) if isinstance(self._body, (bytes, bytearray)) else b""

    def rewind(self) -> bool:
        return isinstance(self._body, _IN_MEMORY) or seek_back(self._body, self._position)


def path_and_query(url: str) -> str:
    return urlsplit(url)._replace(scheme="", netloc="").geturl()


class Rest(io.RawIOBase):
    """A body whose start is read ahead. An error in that is kept for whoever reads that far."""

    def __init__(self, read: Callable[[int], bytes], close: Callable[[], None], most: int) -> None:
        self._read = read
        self._close = close
        self._error: Exception | None = None
        self.start = b""
        try:
            while len(self.start) < most and (chunk := read(most - len(self.start))):
                self.start += chunk
        except Exception as error:
            self._error = error

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.start:
            chunk = self.start[: len(buffer)]
            self.start = self.start[len(buffer) :]
        elif self._error is not None:
            raise self._error
        else:
            chunk = self._read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    read1 = io.RawIOBase.read

    def close(self) -> None:
        super().close()
        self._close()


def release_after(response: Any, methods: tuple[str, ...], release: Release) -> None:
    """Call `release` after any of these methods of the response, or when that is dropped."""
    on_drop = weakref.finalize(response, release)
    on_drop.atexit = False
    for name in methods:
        setattr(response, name, partial(_call_then, weakref.WeakMethod(getattr(response, name)), release))


def _call_then(method: "weakref.WeakMethod[Callable[[], None]]", release: Release) -> None:
    failure = sys.exc_info()[1]  # urllib3 lets go of the connection while it raises.
    try:
        if (bound := method()) is not None:
            bound()
    finally:
        release(failure if type(failure).__module__.startswith("urllib3") else None)
