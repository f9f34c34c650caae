"""Stand-ins for the libraries that have no object for a request, or none that holds a reply's body."""

import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from ..._support.objects import position_of, seek_back
from .exchange import Exchange, credential_in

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
        self.source = body
        self._position = None if isinstance(body, _IN_MEMORY) else position_of(body)

    def body(self) -> bytes:
        if isinstance(self.source, str):
            return self.source.encode(errors="replace")
        return bytes(self.source) if isinstance(self.source, (bytes, bytearray)) else b""

    def rewind(self) -> bool:
        return isinstance(self.source, _IN_MEMORY) or seek_back(self.source, self._position)


def path_and_query(url: str) -> str:
    """`geturl` would keep the fragment, and some Pythons would change a path that begins with `//`."""
    parts = urlsplit(f"//host{url}" if url.startswith("/") else url)
    return (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
