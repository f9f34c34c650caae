"""Which attempt the current code is running in. Runners set this, and nested work reads it."""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

from .._scheduling.job import Attempt, Job

# The `Attempts` of the queue, the attempt, and the id of its thread. Code on other threads may inherit it.
Running: TypeAlias = tuple[Any, Attempt, int | None]

CURRENT_ATTEMPT: ContextVar[Running | None] = ContextVar("taskqueue.current", default=None)
# Python would bind these anew for each call on an imported name, and every task needs them.
get_running = CURRENT_ATTEMPT.get
set_running = CURRENT_ATTEMPT.set


def enclosing() -> tuple[Running, ...]:
    """The tasks and blocks that this code is nested in and that still hold a slot, innermost first."""
    running = get_running()
    if running is None:
        return ()
    outer = running[1].job.terms.enclosing
    if not outer:
        return () if running[1].is_over else (running,)
    return tuple(it for it in (running, *outer) if not it[1].is_over)


def lineage(job: Job | None = None) -> Iterator[Job]:
    """A job, the one whose code has added it, and so on. By default it begins with the current job."""
    if job is None and (running := get_running()):
        job = running[1].job
    while job is not None:
        yield job
        running = job.context.get(CURRENT_ATTEMPT) or next(iter(job.terms.enclosing), None)
        job = running[1].job if running else None
