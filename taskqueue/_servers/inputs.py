"""Keeps a task from being run again on a file or an iterator that it has used up.

A retry calls the same function with the same arguments. A file that the task opens is fresh each time, but
one that it is given is not, and would be sent empty. So where such inputs stand is noted before each attempt.
They are looked for among the task's arguments, their fields, and its closed-over variables. Each item of a
batch counts as an argument.
"""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .._runners.running import lineage
from .._scheduling.job import Job
from .._support.inputs import Input, first_spent, inputs_in, is_input
from .._support.objects import attribute, is_async_file
from .._values.errors import TaskFailed
from .outcome import CallOutcome


def prepare_inputs(job: Job, is_watched: Callable[[Any], bool] = is_input) -> TaskFailed | None:
    """Before each attempt: rewind what the last one has read, or else give the error that bars this one.

    `is_watched` says which of the variables that the function closes over are inputs.
    """
    notes = job.record
    if notes.inputs and (spent := first_spent(notes.inputs)) is not None:
        error = TaskFailed(
            f"{job.name()} got {notes.last_outcome.describe()} and was not retried: it uses a "
            f"{type(spent).__name__} that can be read only once or that others may be using, so a retry "
            "could send empty or partial data. Open the file inside the task, make the generator there, or "
            "pass bytes or a list.",
            notes.last_outcome.failure.value,
        )
        error.__cause__ = notes.last_outcome.failure.error
        return error
    # While none is watched, look again: the last attempt may have stored a file for this one to send.
    if all(it.is_ignored for it in notes.inputs or ()):
        notes.inputs = _inputs_of(job, is_watched)
        for it in notes.inputs:
            it.job_id = id(job)
    return None


def note_outcome(job: Job, outcome: CallOutcome) -> None:
    """After each attempt, for the error to tell of. The user's `is_failure` may yet make a success fail."""
    if job.record.inputs:
        job.record.last_outcome = outcome


def is_source_file(thing: Any) -> bool:
    """A `BytesIO` is always writable, but it is how bytes are passed to what wants a file."""
    if not is_input(thing):
        return False
    try:
        return isinstance(thing, io.BytesIO) or is_async_file(thing) or not thing.writable()
    except (AttributeError, ValueError):  # It is no file, or is closed.
        return False


def _inputs_of(job: Job, is_watched: Callable[[Any], bool]) -> list[Input]:
    group = job.terms.group
    of_batch = group and group.inputs_of
    found = of_batch(job) if of_batch else []
    arguments = [] if of_batch else [*job.args, *job.kwargs.values()]
    fn = job.fn
    while isinstance(fn, partial):
        arguments += (*fn.args, *fn.keywords.values())
        fn = fn.func
    for cell in attribute(fn, "__closure__") or ():
        with suppress(ValueError):  # The cell is empty.
            # A closed-over file is not rewound, because other tasks may be reading it too.
            if is_watched(variable := cell.cell_contents):
                found.append(Input(variable, lineage(job), "bar"))
    return found + inputs_in(arguments, partial(lineage, job))
