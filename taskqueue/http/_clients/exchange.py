"""What the life of a request (`../_request.py`) needs from each client."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import Any, Protocol

from .._identity import is_credential


class Release(Protocol):
    def __call__(self, error: BaseException | None = None) -> None:
        """`error` is what reading the body ended with."""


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
        is_blocking: Its caller is a thread, and no asyncio task.
        may_run_callers_code: It is blocking, or its body may come from a generator.
        is_for_sdk: An SDK made it that has retries of its own.
        is_reading_body: `send` has got the headers, and reads the body as its caller would do next.
    """

    library: str
    request: Any
    host: str | None = None
    path: str
    query: str
    credential: bytes
    maker: object = None
    is_blocking = False
    may_run_callers_code = True
    is_for_sdk = False
    is_reading_body = False

    async def renew(self) -> None:
        """The request has waited, or is sent again. Make its credentials afresh."""

    @abstractmethod
    async def send(self) -> Any:
        """Send the request once, and give the response. If that is streamed, its body is still to come."""

    @abstractmethod
    async def peek(self, response: Any) -> Any:
        """Give a response that holds the start of the body. The caller can still read all of it."""

    @abstractmethod
    async def discard(self, response: Any) -> None:
        """Close a response that nobody will read."""

    @abstractmethod
    def body(self) -> bytes:
        """The request's body, if that is held in memory."""

    @abstractmethod
    def rewind(self) -> bool:
        """Make the body ready to be sent again, and say whether that could be done."""

    @abstractmethod
    def is_open(self, response: Any) -> bool:
        """Whether the response still has its connection."""

    @abstractmethod
    def hand_over(self, response: Any, release: Release) -> None:
        """Have `release` called, once or more, when the connection is released or the response dropped."""


class Carrier(Protocol):
    """Takes a client's requests through a queue."""

    def send(self, exchange: Exchange) -> Awaitable[Any]: ...

    def send_blocking(self, exchange: Exchange) -> Any: ...


def credential_in(headers: Any) -> bytes:
    return "".join(sorted(str(value) for name, value in headers.items() if is_credential(name))).encode(
        errors="replace"
    )


def position_of(file: Any) -> int | None:
    """Where a file stands, if it can be put back there."""
    try:
        return int(file.tell()) if file.seekable() else None
    except (AttributeError, OSError, ValueError):
        return None


def seek_back(file: Any, position: int | None) -> bool:
    if position is None:
        return False
    try:
        file.seek(position)
    except (OSError, ValueError):
        return False
    return True
