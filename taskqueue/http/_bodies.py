"""Keeping a retry from sending a body that an earlier attempt used up.

A retry calls the same function with the same arguments. A file or iterator that the task makes is fresh each
time; one that it reaches through its arguments, closure or globals is not, and would be sent empty.
"""

import gc
import inspect
import io
import operator
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ._foreign import attribute
from ._reachable import Origin, Search, is_file

_FINISHED = -1  # The position of a stream that is closed or has run out.
_MAX_SOURCE_DEPTH = 6
_IN_MEMORY = (io.BytesIO, io.StringIO)


class Mark(NamedTuple):
    """Where a stream stood. None stands for "cannot tell"."""

    stream: object
    position: int | None
    size: int | None


def marks_of(
    fn: object, args: tuple[object, ...], kwargs: Mapping[str, object], source: object
) -> list[Mark]:
    """Where the task's streams stand before an attempt."""
    return [_mark(stream) for stream, _ in _inputs(Search(fn, args, kwargs), source)]


def put_back(search: Search, marks: Sequence[Mark], source: object, *, may_have_body: bool) -> object | None:
    """Rewind the bodies that were given as arguments, or return a stream that forbids a retry."""
    # A request with no body spent nothing, but the same task may have uploaded something before it.
    if not may_have_body and not search.names_a_body:
        return None
    search.finish()
    before = {id(mark.stream): mark for mark in marks}
    to_rewind = []
    for stream, origin in _inputs(search, source):
        then = before.get(id(stream))
        now = _mark(stream)
        if not may_have_body and (not is_file(stream) or (then and then.size != now.size)):
            continue
        is_doomed = _aiohttp_would_close(search, stream)
        if _is_unspent(then, now) and not (is_doomed and origin is Origin.BODY):
            continue
        # A file that was read only in part may be shared by tasks that each take the next piece.
        is_body = origin is Origin.BODY or (origin is Origin.ARGUMENT and now.position == now.size)
        if is_doomed or not (then and is_body and then.size == now.size and _ask(stream, "seekable")):
            return stream
        to_rewind.append(then)
    for mark in to_rewind:
        if mark.position is None or _ask(mark.stream, "seek", mark.position) is None:
            return mark.stream
    return None


def files_at_risk(search: Search, source: object) -> list[object]:
    """The open files that may turn out to have been an unsent body, by being closed before the retry."""
    if not (search.uses_aiohttp and search.names_a_body):
        return []
    streams = (stream for stream, _ in _inputs(search, source))
    return [it for it in streams if _aiohttp_would_close(search, it) and not attribute(it, "closed")]


def _aiohttp_would_close(search: Search, stream: object) -> bool:
    """It closes a body on another thread, sent or not, so the file may still look open."""
    return search.uses_aiohttp and is_file(stream) and not isinstance(stream, _IN_MEMORY)


def _is_unspent(then: Mark | None, now: Mark) -> bool:
    if now.position is None:
        return False
    if then is None:
        return now.position == 0
    # Text that has grown is a log.
    is_log = isinstance(_unwrapped(now.stream), io.TextIOBase) and (now.size or 0) > (then.size or 0)
    return now.position == then.position or (is_log and bool(_ask(now.stream, "writable")))


def _inputs(search: Search, source: object) -> list[tuple[object, Origin]]:
    if not search.streams:
        return []
    feeding = _feeding(source)
    return [
        (stream, origin)
        for stream, origin in search.streams
        if stream is not source and (origin or id(stream) not in feeding) and not _is_output(stream)
    ]


def _feeding(source: object) -> set[int]:
    """The ids of the iterators behind a stream's input, such as the file under a CSV reader."""
    found: set[int] = set()
    layer = [source]
    for _ in range(_MAX_SOURCE_DEPTH):
        inside = gc.get_referents(*layer)
        inside += [value for thing in layer for value in (attribute(thing, "__dict__") or {}).values()]
        layer = [thing for thing in inside if isinstance(thing, Iterator) and id(thing) not in found]
        found.update(map(id, layer))
    return found


def _is_output(stream: object) -> bool:
    if stream is sys.stdout or stream is sys.stderr or _ask(stream, "readable") is False:
        return True
    mode = attribute(stream, "mode")
    return isinstance(mode, str) and ("a" in mode or not {"r", "+"} & set(mode))


def _mark(stream: object) -> Mark:
    if inspect.isgenerator(stream):
        states = {inspect.GEN_CREATED: 0, inspect.GEN_CLOSED: _FINISHED}
        return Mark(stream, states.get(inspect.getgeneratorstate(stream)), None)
    if not is_file(stream):
        # An iterator over a list knows how much is left. It counts down to the position of one that ran out.
        left = -1
        with suppress(Exception):
            left = operator.length_hint(stream, -1)
        return Mark(stream, None if left < 0 else _FINISHED - left, None)
    file = _unwrapped(stream)
    position = _ask(file, "tell") if _ask(file, "seekable") else None
    size = _size(file, position or 0)
    # This comes last, as a file that another thread is closing can give any position.
    return Mark(stream, _FINISHED, None) if attribute(stream, "closed") else Mark(stream, position, size)


def _size(file: object, position: int) -> int | None:
    # Seeking to the end would disturb other threads that use the file.
    with suppress(Exception):
        if isinstance(file, _IN_MEMORY):
            return len(file.getvalue())
        if isinstance(attribute(attribute(file, "buffer") or file, "raw") or file, io.FileIO):
            return max(os.fstat(_ask(file, "fileno")).st_size, position)  # Writes may still be buffered.
    return None


def _unwrapped(stream: object) -> object:
    """The real file inside one of tempfile's."""
    if type(stream).__module__ != "tempfile":
        return stream
    return attribute(stream, "_file") or attribute(stream, "file") or stream


def _ask(stream: object, method: str, *args: object) -> Any:
    try:
        return getattr(stream, method)(*args) if is_file(stream) else None
    except Exception:  # It is closed, or cannot.
        return None
