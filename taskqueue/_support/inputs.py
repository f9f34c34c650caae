"""Notes where files and iterators stand, so that a function is never run again on one that it has used up.

A file is rewound only if that can do no harm. An output may be a log that others write to, and in a shared
file another task may have sought its own part. If such a file has moved, it counts as used up.
"""

import inspect
import operator
import os
import threading
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from dataclasses import fields, is_dataclass
from itertools import count, cycle, repeat
from typing import Any, Literal
from weakref import WeakSet, WeakValueDictionary

from .objects import attribute, is_async_file, position_of, seek_back

_IfMoved = Literal["rewind", "bar", "ignore"]

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = (tuple, list, dict)
_PLAIN_TYPES = _SCALARS.union(_CONTAINERS)
_MOST_FIELDS = 32  # A larger tuple, list or dict is a table, and too costly to search for each task.


class _Holders:
    """The inputs through which unfinished tasks have one stream."""

    def __init__(self) -> None:
        self.all: WeakSet[Input] = WeakSet()
        self.rewindable: WeakSet[Input] = WeakSet()  # No other task has begun with the stream since these.
        self.lock = threading.RLock()  # No task begins to use the stream while it is rewound.


_holders: WeakValueDictionary[int, _Holders] = WeakValueDictionary()  # By the `id` of the stream.
_lock = threading.RLock()  # It guards only that table, as a stream's own methods may block.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
    # A child has none of its parent's tasks, and no thread that would release their streams' locks.
    os.register_at_fork(after_in_child=_holders.clear)


class Input:
    """A file or an iterator that a task has, and where it stood. A `position` of `None` is "cannot tell".

    Args:
        lenders: The jobs that have led to this task. To hand a file on is no sharing.
        if_moved: What to do before a retry if the stream has moved. A rewind that could harm another task
            bars the retry instead. An input that is ignored only shows others that they are not alone.
    """

    job_id = 0  # The `id` of the job that has it, once that has begun.

    def __init__(self, stream: Any, lenders: Iterable[object], if_moved: _IfMoved):
        self.stream = stream
        self._lender_ids = set(map(id, lenders))
        with _lock:
            self._holders = _holders.setdefault(id(stream), _Holders())
        self._note_position(if_moved)

    def _note_position(self, if_moved: _IfMoved) -> None:
        self.position = _position(self.stream)
        self.is_ignored = if_moved == "ignore"
        holders = self._holders
        with holders.lock:
            holders.rewindable -= [it for it in holders.rewindable if it.job_id not in self._lender_ids]
            holders.all.add(self)
            if if_moved == "rewind" and hasattr(self.stream, "seek"):
                holders.rewindable.add(self)

    def put_back(self) -> bool:
        """Returns whether it is fit for another run."""
        if self.is_ignored:
            if _may_be_body(self.stream):  # The last attempt has filled it, for the next one to send.
                self._note_position("rewind")
            return True
        if self.position is not None and self.position == _position(self.stream):
            return True
        holders = self._holders
        with holders.lock:
            is_alone = all(it is self or it.job_id in self._lender_ids for it in holders.all)
            return is_alone and self in holders.rewindable and seek_back(self.stream, self.position)


def inputs_in(arguments: Collection[object], lenders: Callable[[], Iterable[object]]) -> list[Input]:
    """Those among the arguments, and among the fields of one that is a record, such as `(name, file)`.

    The caller must drop the inputs once its task has ended, or a later task would take them for shared.
    """
    if _SCALARS.issuperset(map(type, arguments)):
        return []
    given = {id(it): it for it in _inputs_among(arguments)}
    records = (it for it in arguments if id(it) not in given)
    in_fields = {id(it): it for record in records for it in _inputs_among(_fields_of(record))}
    # A record may also hold what all tasks use, such as a log or a counter. That bars no retry.
    return [
        Input(it, lenders(), "rewind" if _may_be_body(it) else "bar" if key in given else "ignore")
        for key, it in (in_fields | given).items()
    ]


def first_spent(inputs: list[Input]) -> Any:
    """Rewind what an attempt has read. Returns a stream for which that cannot be done, if there is one."""
    return next((it.stream for it in inputs if not it.put_back()), None)


def _inputs_among(things: Collection[object]) -> Iterable[object]:
    return () if _PLAIN_TYPES.issuperset(map(type, things)) else filter(is_input, things)


def _fields_of(thing: Any) -> Collection[object]:
    kind = type(thing)
    if issubclass(kind, _CONTAINERS) and len(thing) <= _MOST_FIELDS:
        return list(dict.values(thing) if issubclass(kind, dict) else thing)
    return [attribute(thing, field.name) for field in fields(kind)] if is_dataclass(kind) else ()


def _may_be_body(field: Any) -> bool:
    """An endless iterator cannot be, nor a generator that has begun, nor a file that stands at its end."""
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
        can_be_read = hasattr(field, "read") or isinstance(field, Iterator | AsyncIterator)
        return can_be_read and not isinstance(field, count | cycle | repeat)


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
