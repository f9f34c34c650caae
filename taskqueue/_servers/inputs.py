"""Keeps a task from being run again on a file or an iterator that it has used up.

A retry calls the same function with the same arguments. A file that the task opens is fresh each time, but
one that it is given is not, and would be sent empty. So the files and iterators among a task's arguments and
closed-over variables are noted before each attempt. Nothing is searched further than that.
The rules that judge the task must leave each failure in `job.record.last`, for the error to tell of.
"""

import inspect
import operator
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from .._scheduling.job import Job
from .._support.objects import attribute, position_of, seek_back
from .._values.errors import TaskFailed

_PLAIN_TYPES = frozenset({str, bytes, int, float, bool, type(None), dict, list, tuple})


class Input(NamedTuple):
    """Where a file or an iterator stood. A `position` of `None` stands for "cannot tell"."""

    stream: Any
    position: int | None
    is_argument: bool


def prepare_inputs(job: Job, *, reads_closure: bool) -> TaskFailed | None:
    """Before each attempt: rewind what the last one has read, or else give the error that bars this one."""
    notes = job.record
    if notes.inputs and (spent := _put_back(notes.inputs)) is not None:
        error = TaskFailed(
            f"{job.name()} got {notes.last.describe()} and was not retried: it uses a "
            f"{type(spent).__name__} that can be read only once, so a retry could send empty or partial "
            "data. Open the file inside the task, make the generator there, or pass bytes or a list.",
            notes.last.failure.value,
        )
        error.__cause__ = notes.last.failure.error
        return error
    notes.inputs = _inputs_of(job, reads_closure)
    return None


def _inputs_of(job: Job, reads_closure: bool) -> list[Input]:
    fn = job.fn
    arguments = [*job.args, *job.kwargs.values()]
    while isinstance(fn, partial):
        arguments += (*fn.args, *fn.keywords.values())
        fn = fn.func
    found = [Input(it, _position(it), True) for it in arguments if _is_input(it)]
    for cell in (reads_closure and attribute(fn, "__closure__")) or ():
        with suppress(ValueError):  # The cell is empty.
            if _is_input(value := cell.cell_contents):
                found.append(Input(value, _position(value), False))
    return found


def _put_back(inputs: list[Input]) -> Any:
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
