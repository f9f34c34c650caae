"""Keeps a task from being run again on a file or an iterator that it has used up.

A retry calls the same function with the same arguments. A file that the task opens is fresh each time, but
one that it is given is not, and would be sent empty. So where such inputs stand is noted before each attempt.
They are looked for among the task's arguments and closed-over variables. A stream's function has only one
argument, so the fields of an argument that is a record, such as `(name, file)`, count too.
The rules that judge the task must leave each failure in `job.record.last_failure`, for the error to tell of.
"""

import inspect
import io
import operator
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import count, cycle, repeat
from typing import Any, NamedTuple

from .._scheduling.job import Job
from .._support.objects import attribute, is_async_file, position_of, seek_back
from .._values.errors import TaskFailed

_PLAIN_TYPES = frozenset({str, bytes, int, float, bool, type(None), dict, list, tuple})
_MOST_FIELDS = 32  # A larger tuple, list or dict is a table, and too costly to search for each task.


class Input(NamedTuple):
    """Where a file or an iterator stood. A `position` of `None` stands for "cannot tell"."""

    stream: Any
    position: int | None
    may_rewind: bool


def prepare_inputs(job: Job, find: Callable[[Job], list[Input]]) -> TaskFailed | None:
    """Before each attempt: rewind what the last one has read, or else give the error that bars this one."""
    notes = job.record
    if notes.inputs and (spent := _put_back(notes.inputs)) is not None:
        error = TaskFailed(
            f"{job.name()} got {notes.last_failure.describe()} and was not retried: it uses a "
            f"{type(spent).__name__} that can be read only once, so a retry could send empty or partial "
            "data. Open the file inside the task, make the generator there, or pass bytes or a list.",
            notes.last_failure.failure.value,
        )
        error.__cause__ = notes.last_failure.failure.error
        return error
    notes.inputs = find(job)
    return None


def inputs_of_http_task(job: Job) -> list[Input]:
    given, in_records, closed_over = _candidates(job)
    found = _noted(given, may_rewind=True) + _noted_with_care(in_records)
    return found + _noted(closed_over, may_rewind=False)


def inputs_of_service_task(job: Job) -> list[Input]:
    """Its user has said that it can be repeated, so a counter or a log in its closure is no concern."""
    given, in_records, closed_over = _candidates(job)
    found = _noted_with_care([*given, *in_records])
    return found + _noted(filter(_is_source_file, closed_over), may_rewind=False)


def _noted(streams: Iterable[object], *, may_rewind: bool) -> list[Input]:
    return [Input(it, _position(it), may_rewind) for it in streams]


def _noted_with_care(streams: Iterable[object]) -> list[Input]:
    """A file that is open for writing is not rewound, as all tasks may be writing to it."""
    return [Input(it, _position(it), _is_source_file(it)) for it in streams]


def _candidates(job: Job) -> tuple[Iterable[object], Iterable[object], Iterable[object]]:
    """The files and iterators among a task's arguments, their fields, and what its function closes over."""
    fn = job.fn
    arguments = [*job.args, *job.kwargs.values()]
    while isinstance(fn, partial):
        arguments += (*fn.args, *fn.keywords.values())
        fn = fn.func
    closed_over = []
    for cell in attribute(fn, "__closure__") or ():
        with suppress(ValueError):  # The cell is empty.
            closed_over.append(cell.cell_contents)
    in_records = (it for argument in arguments for it in _fields_of(argument) if _is_input(it))
    return filter(_is_input, arguments), filter(_is_unspent, in_records), filter(_is_input, closed_over)


def _fields_of(thing: Any) -> Iterable[object]:
    kind = type(thing)
    if issubclass(kind, tuple | list | dict) and len(thing) <= _MOST_FIELDS:
        return list(dict.values(thing) if issubclass(kind, dict) else thing)
    return [attribute(thing, field.name) for field in fields(kind)] if is_dataclass(kind) else ()


def _is_unspent(field: Any) -> bool:
    """A record may also hold what all tasks share: a source of ids, or an output, which stands at its end."""
    if inspect.isgenerator(field):
        return _position(field) == 0
    if is_async_file(field):
        return True
    try:
        if field.readable() and field.writable():
            size = len(field.getvalue()) if hasattr(field, "getvalue") else os.fstat(field.fileno()).st_size
            return bool(size > field.tell())
        return bool(field.readable())
    except (AttributeError, OSError, ValueError):  # It is no file, or is closed.
        return not isinstance(field, count | cycle | repeat)


def _is_source_file(stream: Any) -> bool:
    """A `BytesIO` is always writable, but it is how bytes are passed to what wants a file."""
    try:
        return isinstance(stream, io.BytesIO) or is_async_file(stream) or not stream.writable()
    except (AttributeError, ValueError):  # It is no file, or is closed.
        return False


def _put_back(inputs: list[Input]) -> Any:
    """Rewind what an attempt has read. Returns an input for which that cannot be done, if there is one.

    A closed-over file that has moved is not rewound, because other tasks may be reading it too.
    """
    for stream, position, may_rewind in inputs:
        is_unread = position is not None and position == _position(stream)
        if not is_unread and not (may_rewind and hasattr(stream, "seek") and seek_back(stream, position)):
            return stream
    return None


def _is_input(thing: Any) -> bool:
    kind = type(thing)
    # Mocks and cursors are iterators too.
    if kind in _PLAIN_TYPES or callable(thing) or hasattr(kind, "execute"):
        return False
    may_be_file = hasattr(kind, "__enter__") or hasattr(kind, "__aenter__")
    if not (issubclass(kind, Iterator | AsyncIterator) or (may_be_file and attribute(thing, "seek"))):
        return False
    mode = attribute(thing, "mode")
    return not (isinstance(mode, str) and ("a" in mode or not {"r", "+"} & set(mode)))  # That is an output.


def _position(stream: Any) -> int | None:
    if inspect.isgenerator(stream):
        return 0 if inspect.getgeneratorstate(stream) == inspect.GEN_CREATED else None
    if hasattr(stream, "seek"):
        return position_of(stream)
    left = operator.length_hint(stream, -1)  # An iterator over a list knows how much is left.
    return None if left < 0 else -left
