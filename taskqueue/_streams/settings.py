"""The arguments of `stream` and `stream_async`, checked."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from .._engine.engine import Engine
from .._engine.options import Options
from .._support import checks
from .journal.journal import StreamJournal
from .options import StreamOptions
from .progress import Progress

_NAMES = (*StreamOptions.__annotations__, "batch", "split_on")
_OF_JOURNAL = {"id": None, "codec": None, "if_changed": "stop", "replay": False, "version": None}
_TABLES = ("DataFrame", "LazyFrame", "Table")


class StreamSettings:
    """Making one starts no progress bar and opens no journal, so a bad argument leaves nothing to undo."""

    def __init__(
        self,
        engine: Engine,
        options: Options,
        fn: Callable[[Any], Any],
        is_on_loop: bool,
        items: object,
        given: Mapping[str, Any],
    ) -> None:
        checks.task_function(fn)
        for name in given.keys() - _NAMES:
            raise TypeError(f"a stream's options are {', '.join(_NAMES)}, and not {name!r}")
        if any(kind.__name__ in _TABLES for kind in type(items).__mro__) and hasattr(items, "columns"):
            raise TypeError(
                "items is a whole table, and a loop over that gives its columns. Pass one column, as in "
                'frame["text"], or its rows, as in frame.to_dict("records") or, with polars, frame.to_dicts()'
            )
        self.engine = engine
        self.options = options
        self.fn = fn
        self.is_on_loop = is_on_loop
        self.is_ordered = given.get("ordered", False)
        checks.flag("ordered", self.is_ordered)
        checks.flag("progress", given.get("progress", False))
        self.total = _total_of(items, given.get("total"))
        self.batch = checks.optional_count("batch", given.get("batch"))
        self.split_on = given.get("split_on")
        checks.error_rule("split_on", self.split_on, "the error")
        if self.batch is not None and (inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn)):
            raise TypeError("with batch=, fn must return its results, and cannot be a generator function")
        if self.batch is None and self.split_on is not None:
            raise TypeError("split_on can be given only with batch=, the most items to a call")
        self.buffersize = checks.optional_count("buffersize", given.get("buffersize"))
        self.progress = Progress(engine) if given.get("progress") else None
        self.journal = self._journal_from(given)

    def _journal_from(self, given: Mapping[str, Any]) -> StreamJournal | None:
        chosen = {name: given.get(name, default) for name, default in _OF_JOURNAL.items()}
        if given.get("journal") is None:
            for name, default in _OF_JOURNAL.items():
                # The types are compared first, as `!=` on an array gives no plain answer.
                if type(chosen[name]) is not type(default) or chosen[name] != default:
                    raise TypeError(f"{name} can be given only with journal=, the path of a file")
            return None
        sees_calls = self.engine.settings.classifier.rules.sees_requests
        if chosen["replay"] and not sees_calls:
            raise TypeError("replay=True needs an http_queue, as only that sees the calls that it would keep")
        if chosen["replay"] and self.batch is not None:
            raise ValueError("replay=True cannot be used with batch=, as the calls of batches are not kept")
        keeps_calls = sees_calls and self.batch is None
        return StreamJournal(self.engine, self.fn, given["journal"], keeps_calls=keeps_calls, **chosen)


def _total_of(items: Any, total: object) -> int | None:
    if total is not None:
        return checks.count("total", total, least=0)
    with suppress(TypeError, OverflowError, NotImplementedError):  # Even some with `__len__` have no length.
        return len(items)
    return None
