"""Keeps a task from being run again on a file or an iterator that it has used up.

A retry calls the same function with the same arguments. A file that the task opens is fresh each time, but
one that it is given is not, and would be sent empty. So where such inputs stand is noted before each attempt.
They are looked for among the task's arguments, their fields, and its closed-over variables. Each item of a
batch counts as an argument.
The rules that judge the task must leave each failure in `job.record.last_failure`, for the error to tell of.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from .._scheduling.job import Job
from .._support.inputs import Input, inputs_in, is_input, is_source_file, noted, put_back
from .._support.objects import attribute
from .._values.errors import TaskFailed


def prepare_inputs(job: Job, find: Callable[[Job], list[Input]]) -> TaskFailed | None:
    """Before each attempt: rewind what the last one has read, or else give the error that bars this one."""
    notes = job.record
    if notes.inputs and (spent := put_back(notes.inputs)) is not None:
        error = TaskFailed(
            f"{job.name()} got {notes.last_failure.describe()} and was not retried: it uses a "
            f"{type(spent).__name__} that can be read only once, so a retry could send empty or partial "
            "data. Open the file inside the task, make the generator there, or pass bytes or a list.",
            notes.last_failure.failure.value,
        )
        error.__cause__ = notes.last_failure.failure.error
        return error
    notes.inputs = find(job)
    if (group := job.terms.group) and group.inputs_of:
        notes.inputs += group.inputs_of(job)
    return None


def inputs_of_http_task(job: Job) -> list[Input]:
    arguments, closed_over = _candidates(job)
    found = [noted(it, may_rewind=False) for it in closed_over]
    for argument in arguments:
        found += [noted(argument, may_rewind=True)] if is_input(argument) else inputs_in(argument)
    return found


def inputs_of_service_task(job: Job) -> list[Input]:
    """Its user has said that it can be repeated, so a counter or a log in its closure is no concern."""
    arguments, closed_over = _candidates(job)
    found = [noted(it, may_rewind=False) for it in closed_over if is_source_file(it)]
    return found + [it for argument in arguments for it in inputs_in(argument)]


def _candidates(job: Job) -> tuple[list[object], Iterable[object]]:
    """A task's arguments, and the files and iterators that its function closes over."""
    fn = job.fn
    arguments = [*job.args, *job.kwargs.values()]
    while isinstance(fn, partial):
        arguments += (*fn.args, *fn.keywords.values())
        fn = fn.func
    closed_over = []
    for cell in attribute(fn, "__closure__") or ():
        with suppress(ValueError):  # The cell is empty.
            closed_over.append(cell.cell_contents)
    return arguments, filter(is_input, closed_over)
