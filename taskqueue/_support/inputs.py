"""Notes where files and iterators stand, so that a function is never run again on one that it has used up.

Some are shared by all tasks: a log, a source of ids, or a large file in which each task seeks its own part.
Those are left alone, as to rewind one would make another task read or write in the wrong place.
"""

import inspect
import operator
import os
import threading
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from dataclasses import fields, is_dataclass
from itertools import count, cycle, repeat
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from .objects import attribute, is_async_file, position_of, seek_back

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = (tuple, list, dict)
_PLAIN_TYPES = _SCALARS.union(_CONTAINERS)
_MOST_FIELDS = 32  # A larger tuple, list or dict is a table, and too costly to search for each task.


class Input:
    """A file or an iterator that a task has, and where it stood. A `position` of `None` is "cannot tell"."""

    job_id = 0  # The `id` of the job that has it, once that has begun.

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.position = _position(stream)

    def put_back(self) -> bool:
        """Returns whether it is fit for another run."""
        return self.position is not None and self.position == _position(self.stream)


class _Holders(WeakSet[Input]):
    """The inputs of all tasks that have one stream now."""

    is_left_alone = False  # It is an output or the like, even once the other tasks are gone.


_holders: WeakValueDictionary[int, _Holders] = WeakValueDictionary()  # By the `id` of the stream.
_lock = threading.RLock()  # No second task begins to use a file while that is rewound.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _GivenInput(Input):
    """One that came with a task's arguments. It is rewound, unless it is shared."""

    def __init__(self, stream: Any, lenders: set[int], *, is_field: bool) -> None:
        super().__init__(stream)
        self._lenders = lenders
        with _lock:
            self._holders = _holders.setdefault(id(stream), _Holders())
            self._holders.is_left_alone = (is_field or self._is_shared()) and not _may_be_body(stream)
            self._holders.add(self)

    def _is_shared(self) -> bool:
        return any(it is not self and it.job_id not in self._lenders for it in self._holders)

    def put_back(self) -> bool:
        with _lock:
            if self._holders.is_left_alone or self._is_shared() or super().put_back():
                return True
            return hasattr(self.stream, "seek") and seek_back(self.stream, self.position)


def inputs_in(arguments: Collection[object], jobs: Callable[[], Iterable[object]]) -> list[Input]:
    """Those among the arguments, and among the fields of one that is a record, such as `(name, file)`.

    `jobs` gives the jobs that have led to these arguments. They have handed a stream on, which is no sharing.
    The caller must drop the inputs once its task has ended, or a later task would take them for shared.
    """
    if _SCALARS.issuperset(map(type, arguments)):
        return []
    found: list[Input] = []
    for argument in arguments:
        if not is_input(argument):
            for field in _inputs_among(_fields_of(argument)):
                found.append(_GivenInput(field, set(map(id, jobs())), is_field=True))
        elif hasattr(argument, "seek"):
            found.append(_GivenInput(argument, set(map(id, jobs())), is_field=False))
        else:  # Even if it is shared, what an attempt has drawn from it is gone.
            found.append(Input(argument))
    return found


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
        return isinstance(field, Iterator | AsyncIterator) and not isinstance(field, count | cycle | repeat)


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
