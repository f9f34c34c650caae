"""The arguments of `stream` and `stream_async`, checked."""

import inspect
from collections.abc import Callable, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from .._engine.engine import Engine
from .._engine.options import Options
from .._support import checks
from .._values.error_rules import Errors
from .journal.journal import StreamJournal
from .progress import Progress

_OF_STREAM = ("ordered", "progress", "total", "buffersize", "journal", "batch", "split_on")
_OF_JOURNAL = {"id": None, "codec": None, "if_changed": "stop", "replay": False, "version": None}
_TABLES = ("DataFrame", "LazyFrame", "Table")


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
    journal: StreamJournal | None  # Not yet opened.
    batch: int | None
    split_on: Errors | None


def stream_settings(
    queue: Queue, fn: Callable[[Any], Any], is_on_loop: bool, items: object, given: Mapping[str, Any]
) -> StreamSettings:
    checks.task_function(fn)
    for name in given.keys() - {*_OF_STREAM, *_OF_JOURNAL}:
        raise TypeError(f"a stream's options are {', '.join([*_OF_STREAM, *_OF_JOURNAL])}, and not {name!r}")
    _check_items(items)
    is_ordered = given.get("ordered", False)
    has_progress = given.get("progress", False)
    checks.flag("ordered", is_ordered)
    checks.flag("progress", has_progress)
    total = _total_of(items, given.get("total"))
    batch = checks.optional_count("batch", given.get("batch"))
    checks.error_rule("split_on", given.get("split_on"), "the error")
    if batch is not None and (inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn)):
        raise TypeError(
            "with batch=, fn must return its results: a generator would do its work outside the queue"
        )
    if batch is None and given.get("split_on") is not None:
        raise TypeError("split_on can be given only with batch=, the most items to a call")
    engine = queue._engine
    return StreamSettings(
        queue,
        engine,
        queue._options,
        fn,
        is_on_loop,
        is_ordered,
        checks.optional_count("buffersize", given.get("buffersize")),
        total,
        Progress(engine, total) if has_progress else None,
        _journal_of(engine, fn, given),
        batch,
        given.get("split_on"),
    )


def _check_items(items: object) -> None:
    if any(kind.__name__ in _TABLES for kind in type(items).__mro__) and hasattr(items, "columns"):
        raise TypeError(
            "items is a whole table, and a loop over that gives its columns. Pass one column, as in "
            'frame["text"], or its rows, as in frame.to_dict("records") or, with polars, frame.to_dicts()'
        )


def _total_of(items: object, total: object) -> int | None:
    if total is not None:
        return checks.count("total", total, least=0)
    with suppress(TypeError, OverflowError, NotImplementedError):  # Some have `__len__` but no length.
        return len(items) if isinstance(items, Sized) else None
    return None


def _journal_of(engine: Engine, fn: object, given: Mapping[str, Any]) -> StreamJournal | None:
    chosen = {
        name: given[name]
        for name, default in _OF_JOURNAL.items()
        if not _is(given.get(name, default), default)
    }
    if given.get("journal") is None:
        for name in chosen:
            raise TypeError(f"{name} can be given only with journal=, the path of a file")
        return None
    sees_calls = engine.settings.classifier.rules.sees_requests
    is_batched = given.get("batch") is not None
    if chosen.get("replay") and not sees_calls:
        raise TypeError("replay=True needs an http_queue, as only that sees the calls that it would keep")
    if chosen.get("replay") and is_batched:
        raise ValueError("replay=True cannot be used with batch=, as the calls of batches are not kept")
    return StreamJournal(engine, fn, given["journal"], keeps_calls=sees_calls and not is_batched, **chosen)


def _is(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default
