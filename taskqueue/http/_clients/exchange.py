"""What the life of a request (`../_request.py`) needs from each client."""

import copy
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from typing_extensions import Self

from .._body import Body, Source
from .._identity import is_credential
from .._reply import header_text, held_body

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Exchange(ABC):
    """One request, in a client's own terms.

    The methods are coroutines so that one piece of logic serves all clients. Those of a blocking client
    never suspend.

    Attributes:
        library: Its name.
        request: The client's own object, with a `method`, a `url` and `headers`.
        host: That of its URL, if the adapter has worked that out already.
        path: That of its URL.
        query: That of its URL.
        credential: The values of its headers that may hold one.
        maker: What makes its credentials, if they are not fixed.
        source: What its body is read from, if the adapter knows that.
        is_blocking: Its caller is a thread, and no asyncio task.
        may_run_callers_code: It is blocking, or its body may come from a generator.
        is_for_sdk: An SDK made it that has retries of its own.
        is_streamed: Its caller reads the reply's body bit by bit, or may decide not to read it.
        decodes: The client undoes a `Content-Encoding` before the queue can see the body.
        break_error: What its `Source` raises if the connection breaks.
        more_headers: If this asks for the rest of a body that broke off: the headers to add for that.
    """

    library: str
    request: Any
    host: str | None = None
    path: str
    query: str
    credential: bytes
    maker: object = None
    source: Any = None
    is_blocking = False
    may_run_callers_code = True
    is_for_sdk = False
    is_streamed = True
    decodes = False
    break_error: type[Exception] = ConnectionResetError
    more_headers: Mapping[str, str] | None = None

    async def renew(self, is_retry: bool) -> None:
        """The request has waited, or is sent again. Make its credentials afresh."""

    def has_spent_generator(self) -> bool:
        """If so, even an error that says "not connected" may have come from the body, halfway through."""
        return getattr(self.source, "gi_frame", getattr(self.source, "ag_frame", True)) is None

    def again(self, more_headers: Mapping[str, str]) -> Self:
        """The same request, to ask for the rest of its reply's body. The caller keeps the first response."""
        twin = copy.copy(self)
        twin.more_headers = more_headers
        twin.is_streamed = True
        return twin

    @abstractmethod
    async def send(self) -> Any:
        """Send the request once, and give the response as soon as its headers have come."""

    def tap(self, response: Any, body_of: Callable[[Source], Body]) -> Body | None:
        """Make the response read from `body_of` its own source. Gives `None` if nothing is left to read."""
        return None

    async def load(self, response: Any, body: Body) -> None:
        """Read the whole body, as a caller who does not stream would do next. A break may be raised."""
        await body.read_all_ahead()

    def holding(self, response: Any, start: bytes) -> Any:
        """A response to judge, which holds the start of the body. `start` is as the source gave it."""
        return response

    def content_of(self, response: Any) -> bytes:
        """The whole body of a response that had nothing left to `tap`, decoded."""
        return held_body(response, most=None)

    def decoded(self, body: bytes, encoding: str) -> bytes:
        """Undo a `Content-Encoding` of what a source has given, as far as that goes. It never raises."""
        try:
            return body if self.decodes else zlib.decompressobj(_GZIP_OR_ZLIB).decompress(body)
        except zlib.error:
            return b""

    @abstractmethod
    def response_from(self, headers: dict[str, str], body: bytes) -> Any:
        """Make a 200 that the server has not sent. Its caller can read it in all the usual ways."""

    def header_items(self) -> Iterable[tuple[str, str]]:
        """The request's headers, with their names in lower case."""
        return (
            (header_text(name).lower(), header_text(value)) for name, value in self.request.headers.items()
        )

    async def discard(self, response: Any) -> None:
        """Close a response that nobody will read, if it can hold a connection."""

    @abstractmethod
    def body(self) -> bytes:
        """The request's body, if that is held in memory."""

    @abstractmethod
    def rewind(self) -> bool:
        """Make the body ready to be sent again, and say whether that could be done."""

    @abstractmethod
    def connection_error(self) -> tuple[type[Exception], dict[str, Any]]:
        """What the client raises if it gets no connection, and the attributes that such an error has."""


def credential_in(headers: Any) -> bytes:
    return "".join(sorted(str(value) for name, value in headers.items() if is_credential(name))).encode(
        errors="replace"
    )
