"""The keyword arguments of `stream` and `stream_async`, for type checkers. `stream` says what each means."""

from collections.abc import Callable
from os import PathLike
from typing import Generic, TypeVar

from typing_extensions import TypedDict

from .journal.changes import IfChanged
from .journal.results import Codec

Item = TypeVar("Item")


class StreamOptions(TypedDict, Generic[Item], total=False):
    ordered: bool
    progress: bool
    total: int | None
    buffersize: int | None
    journal: str | PathLike[str] | None
    id: Callable[[Item], object] | None
    codec: Codec | None
    if_changed: IfChanged
    version: object
    replay: bool
