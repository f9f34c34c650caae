"""The arguments of `stream` and `stream_async`, checked."""

from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from .._engine.engine import Engine
from .._engine.options import Options
from .._support import checks
from .journal.changes import IfChanged
from .journal.journal import Codec, Journal
from .progress import Progress


class Queue(Protocol):
    """A queue or a view of one."""

    _engine: Engine
    _options: Options


@dataclass(frozen=True)
class StreamSettings:
    queue: object  # The stream keeps it alive, as a queue that is dropped shuts down.
    engine: Engine
    options: Options
    fn: Callable[[Any], Any]
    is_on_loop: bool
    is_ordered: bool
    buffersize: int | None
    total: int | None
    progress: Progress | None  # Not yet started.
    journal: Journal | None  # Not yet opened.


def stream_settings(
    queue: Queue,
    fn: Callable[[Any], Any],
    is_on_loop: bool,
    items: object,
    ordered: bool,
    progress: bool,
    total: int | None,
    buffersize: int | None,
    journal: object,
    id: Callable[[Any], object] | None,
    codec: Codec | None,
    if_changed: IfChanged,
) -> StreamSettings:
    checks.flag("ordered", ordered)
    checks.flag("progress", progress)
    if total is not None:
        total = checks.count("total", total, least=0)
    elif isinstance(items, Sized):
        with suppress(TypeError, OverflowError, NotImplementedError):  # Some have `__len__` but no length.
            total = len(items)
    for name, is_given in (("id", id), ("codec", codec), ("if_changed", if_changed != "stop")):
        if journal is None and is_given:
            raise TypeError(f"{name} can be given only with journal=, the path of a file")
    engine = queue._engine
    return StreamSettings(
        queue,
        engine,
        queue._options,
        fn,
        is_on_loop,
        ordered,
        checks.optional_count("buffersize", buffersize),
        total,
        Progress(engine, total) if progress else None,
        None if journal is None else Journal(journal, fn, id, codec, if_changed, engine.name),
    )
