"""Keeps a task from being run again on a file or an iterator that it has used up.

A retry calls the same function with the same arguments. A file that the task opens is fresh each time, but
one that it is given is not, and would be sent empty. So the files and iterators among a task's arguments and
closed-over variables are noted before each attempt. Nothing is searched further than that.
"""

import inspect
import operator
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ._clients.exchange import position_of, seek_back
from ._foreign import attribute

_PLAIN_TYPES = frozenset({str, bytes, int, float, bool, type(None), dict, list, tuple})


class Input(NamedTuple):
    """Where a file or an iterator stood. A `position` of `None` stands for "cannot tell"."""

    stream: Any
    position: int | None
    is_argument: bool


def inputs_of(fn: Any, args: tuple[object, ...], kwargs: Mapping[str, object]) -> list[Input]:
    arguments = [*args, *kwargs.values()]
    while isinstance(fn, partial):
        arguments += (*fn.args, *fn.keywords.values())
        fn = fn.func
    found = [Input(it, _position(it), True) for it in arguments if _is_input(it)]
    for cell in attribute(fn, "__closure__") or ():
        with suppress(ValueError):  # The cell is empty.
            if _is_input(value := cell.cell_contents):
                found.append(Input(value, _position(value), False))
    return found


def put_back(inputs: list[Input]) -> Any:
    """Rewind what an attempt has read. Returns an input for which that cannot be done, if there is one.

    A closed-over file that has moved is not rewound, because other tasks may be reading it too.
    """
    for stream, position, is_argument in inputs:
        is_unread = position is not None and position == _position(stream)
        if not is_unread and not (is_argument and hasattr(stream, "seek") and seek_back(stream, position)):
            return stream
    return None


def _is_input(thing: Any) -> bool:
    kind = type(thing)
    # Mocks and cursors are iterators too.
    if kind in _PLAIN_TYPES or callable(thing) or hasattr(kind, "execute"):
        return False
    if not (
        issubclass(kind, Iterator | AsyncIterator)
        or (hasattr(kind, "__enter__") and attribute(thing, "seek"))
    ):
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
