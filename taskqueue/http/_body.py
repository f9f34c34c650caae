"""The body of a reply, on its way from the connection to the caller.

Every adapter takes an unread body off its client's response as a `Source`, and has the response read from a
`Body` instead. So this is the one place that sees each piece go by, whichever client asks for it, and that
knows when a request is over.

The methods are coroutines so that one piece of logic serves all clients. With the source of a blocking client
they never suspend, and `run_blocking` runs them.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Source(Protocol):
    async def read(self) -> bytes:
        """Give the next piece, or nothing at the end. Raise if the body breaks off."""

    async def close(self) -> None:
        """Let go of the connection, whether or not the body is whole."""


class BodyListener(Protocol):
    def hear(self, piece: bytes) -> None: ...

    def check_end(self) -> None:
        """The source has no more. Raise if the pieces themselves show that some are missing."""

    async def wait_for(self, piece: Awaitable[object], body: "Body") -> None:
        """Await the next piece on behalf of the reader."""

    def hear_end(self, has_ended: bool, has_broken: bool) -> None:
        """Both are false if the reader has left, unless it was cut off while it waited for more."""


class Body:
    """Attributes:
    ahead: The pieces that were read ahead, and that the caller has yet to get.
    error: What broke the body off. The caller gets it after those pieces.
    is_over: The connection has been let go.
    is_whole: The source has come to its end, and was not closed before that.
    on_end: Called once, with `error`, when the body has ended, or is closed or dropped.
    """

    error: Exception | None = None
    is_over = False
    is_whole = False
    on_end: Callable[[Exception | None], None] | None = None
    _owes_piece = False  # The latest read has not returned: it is under way, has failed or was cancelled.

    def __init__(self, source: Source, listener: BodyListener | None = None) -> None:
        self._source = source
        self._listener = listener
        self.ahead: deque[bytes] = deque()

    async def read(self) -> bytes:
        if not self.ahead and not self.is_over:
            listener = self._listener
            await (listener.wait_for(self._fetch(), self) if listener else self._fetch())
        if self.ahead:
            return self.ahead.popleft()
        if self.error is not None:
            raise self.error
        return b""

    async def read_all_ahead(self) -> None:
        while not self.is_over:
            await self._fetch()

    async def peek(self, is_enough: Callable[[bytes], bool]) -> bytes:
        """Give the start of the body, which the caller can still read. It never raises for a break."""
        start = b"".join(self.ahead)
        while not self.is_over and not is_enough(start):
            start += await self._fetch()
        return start

    async def _fetch(self) -> bytes:
        self._owes_piece = True
        try:
            piece = await self._source.read()
            if not piece and (listener := self._listener):
                listener.check_end()
            self._owes_piece = False
        except Exception as error:
            self.error = error
            piece = b""
        if piece:
            self.ahead.append(piece)
            if listener := self._listener:  # Another thread may close the body, which clears that.
                listener.hear(piece)
        else:
            self.is_whole = self.error is None and not self.is_over
            await self.close()
        return piece

    async def close(self) -> None:
        if not self.is_over:
            self.is_over = True
            try:
                await self._source.close()
            finally:
                self._end()

    def tell_of_end(self) -> None:
        """An adapter may call this early, if its client has let go of the connection by itself."""
        on_end = self.on_end
        self.on_end = None
        if on_end is not None:
            on_end(self.error)

    def _end(self) -> None:
        if listener := self._listener:
            listener.hear_end(has_ended=self.is_whole, has_broken=self._owes_piece)
        self._listener = None  # It leads to the task, whose result may be this body's response.
        self.tell_of_end()

    __del__ = _end


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking client's request has suspended")
