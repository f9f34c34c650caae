"""Notes where files and iterators stand, so that a function is never run again on one that it has used up."""

import inspect
import io
import operator
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import fields, is_dataclass
from itertools import count, cycle, repeat
from typing import Any, NamedTuple

from .objects import attribute, is_async_file, position_of, seek_back

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = (tuple, list, dict)
_PLAIN_TYPES = _SCALARS.union(_CONTAINERS)
_MOST_FIELDS = 32  # A larger tuple, list or dict is a table, and too costly to search for each task.


class Input(NamedTuple):
    """Where a file or an iterator stood. A `position` of `None` stands for "cannot tell"."""

    stream: Any
    position: int | None
    may_rewind: bool


def noted(stream: object, *, may_rewind: bool) -> Input:
    return Input(stream, _position(stream), may_rewind)


def inputs_in(argument: object) -> list[Input]:
    """The argument itself, or its fields if it is a record, such as `(name, file)`.

    A file that is open for writing is not rewound, as all tasks may be writing to it.
    """
    if type(argument) in _SCALARS:
        return []
    if is_input(argument):
        return [noted(argument, may_rewind=is_source_file(argument))]
    values = _fields_of(argument)
    if _PLAIN_TYPES.issuperset(map(type, values)):
        return []
    return [noted(it, may_rewind=is_source_file(it)) for it in values if is_input(it) and _is_unspent(it)]


def _fields_of(thing: Any) -> Iterable[object]:
    kind = type(thing)
    if issubclass(kind, _CONTAINERS) and len(thing) <= _MOST_FIELDS:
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


def is_source_file(stream: Any) -> bool:
    """A `BytesIO` is always writable, but it is how bytes are passed to what wants a file."""
    try:
        return isinstance(stream, io.BytesIO) or is_async_file(stream) or not stream.writable()
    except (AttributeError, ValueError):  # It is no file, or is closed.
        return False


def put_back(inputs: list[Input]) -> Any:
    """Rewind what an attempt has read. Returns an input for which that cannot be done, if there is one.

    A closed-over file that has moved is not rewound, because other tasks may be reading it too.
    """
    for stream, position, may_rewind in inputs:
        is_unread = position is not None and position == _position(stream)
        if not is_unread and not (may_rewind and hasattr(stream, "seek") and seek_back(stream, position)):
            return stream
    return None


def is_input(thing: Any) -> bool:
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
