"""What a library that signs a request tells the one below it that sends it.

A request is signed before it reaches the queue. If it then waits, or is sent again, it is signed afresh.
"""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple


class Signed(NamedTuple):
    url: str
    headers: Mapping[str, Any]  # All of them.


@dataclass(frozen=True)
class Note:
    """About the request that this caller is sending.

    Attributes:
        is_for: Given a request's headers, says whether it is that one.
        request: Gives the upper library's own object for it, if there is one.
        maker: What makes its credentials, if they are not fixed.
        sign: Gives `Signed`, or an awaitable of that.
        rewind: Makes its body ready to be sent again, and says whether that could be done.
        is_streamed: Its caller reads the body bit by bit.
        call: The `Call` that it is part of, if the upper library has retries of its own.
    """

    is_for: Callable[[Any], bool]
    request: Callable[[], Any]
    maker: object = None
    sign: Callable[[], Any] | None = None
    rewind: Callable[[], bool] | None = None
    is_streamed: bool = True
    call: Any = None


_NO_NOTE = Note(is_for=lambda headers: False, request=lambda: None)
NOTE: ContextVar[Note] = ContextVar("taskqueue.note", default=_NO_NOTE)


def note_for(headers: Any) -> Note:
    note = NOTE.get()
    return note if note.is_for(headers) else _NO_NOTE


async def resolved(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result
