"""Keeps a task from being run again on a file or an iterator that it has used up.

A retry calls the same function with the same arguments. A file that the task opens is fresh each time, but
one that it is given is not, and would be sent empty. So the files and iterators among a task's arguments and
closed-over variables are noted before each attempt. Nothing is searched further than that.
The rules that judge the task must leave each failure in `job.record.last`, for the error to tell of.
"""

import inspect
import operator
from collections.abc import AsyncIterator, Callable, Iterator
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
    may_rewind: bool


def prepare_inputs(job: Job, find: Callable[[Job], list[Input]]) -> TaskFailed | None:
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
    notes.inputs = find(job)
    return None


def inputs_of_http_task(job: Job) -> list[Input]:
    fn, arguments = _unwrapped(job)
    found = [Input(it, _position(it), True) for it in arguments if _is_input(it)]
    for cell in attribute(fn, "__closure__") or ():
        with suppress(ValueError):  # The cell is empty.
            if _is_input(value := cell.cell_contents):
                found.append(Input(value, _position(value), False))
    return found


def inputs_of_service_task(job: Job) -> list[Input]:
    """Its user has said that it can be repeated, so a counter or a cycle in its closure is no concern.

    Only a file that is open just for reading is rewound, as all tasks may be writing to any other.
    """
    inputs = filter(_is_input, _unwrapped(job)[1])
    return [Input(it, _position(it), attribute(it, "mode") in ("r", "rb")) for it in inputs]


def _unwrapped(job: Job) -> tuple[object, list[object]]:
    fn = job.fn
    arguments = [*job.args, *job.kwargs.values()]
    while isinstance(fn, partial):
        arguments += (*fn.args, *fn.keywords.values())
        fn = fn.func
    return fn, arguments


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
