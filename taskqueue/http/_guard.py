"""Keeps a task whose client is not attached from being run again on a body that it has used up.

`_reachable.py` finds the task's files and iterators, and `_bodies.py` knows how to put them back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._admission.reporter import describe
from .._scheduling.job import Attempt, Job, RetryGuard
from .._support.log import logger, name_of
from .._values.errors import TaskFailed, TaskTimeout
from .._values.outcome import Kind, Outcome
from ._bodies import Mark, files_at_risk, marks_of, put_back
from ._classify import result_of
from ._foreign import attribute
from ._given_up import note_given_up
from ._reachable import DATA_TYPES, PLAIN_TYPES, Search
from ._route import route_of

_MOST_REMEMBERED = 1000
_LONGEST_LOOKED_INTO = 1000


class BodyGuards:
    def __init__(self) -> None:
        # The code of functions whose first call could reach no stream. Later calls are searched only if
        # they fail, and a stream that is found then must stand at its start.
        self._streamless: set[object] = set()

    def guard(self, attempt: Attempt) -> None:
        """The attempt is about to call its function. Raises `TaskFailed` if it must not."""
        job = attempt.ticket
        inherited = attempt.guard
        if inherited is not None:
            inherited.before_retry(job)
        fn = job.fn
        inner = fn.func if type(fn) is partial else fn
        try:
            code = getattr(inner, "__code__", None) or type(inner)
            is_known = code in self._streamless and not _may_be_given_a_file(job)
            attempt.guard = _NO_BODIES if is_known else self._search(job, code)
        except Exception:
            logger.debug("Could not look for the bodies of %s", name_of(fn), exc_info=True)
            attempt.guard = _NO_BODIES

    def _search(self, job: Job, code: object) -> RetryGuard:
        marks = marks_of(job.fn, job.args, job.kwargs, _source_of(job))
        if not marks:
            if len(self._streamless) >= _MOST_REMEMBERED:
                self._streamless.clear()
            self._streamless.add(code)
        return _Bodies(marks)


@dataclass(frozen=True)
class _Bodies:
    """Where a task's streams stood before an attempt."""

    marks: Sequence[Mark]

    @property
    def has_inputs(self) -> bool:
        return bool(self.marks)

    def prepare_retry(self, job: Job, outcome: Outcome) -> RetryGuard | None:
        source = _source_of(job)
        search = Search(job.fn, job.args, job.kwargs)
        may_have_body = route_of(result_of(outcome)).may_have_body
        at_risk = files_at_risk(search, source) if may_have_body else []  # First, so no closing goes unseen.
        spent = put_back(search, self.marks, source, may_have_body=may_have_body)
        if spent is not None:
            cause = outcome.error if outcome.value is None else None
            raise TaskFailed(_why_not_retried(job, describe(outcome), spent), outcome.value) from cause
        return _FilesAtRisk(describe(outcome), at_risk) if at_risk else None

    def before_retry(self, job: Job) -> None:
        """A retry inherits these only from an attempt that timed out while it still used them."""
        timeout = Outcome(Kind.TIMED_OUT, error=TaskTimeout(f"{name_of(job.fn)} timed out"))
        self.prepare_retry(job, timeout)


_NO_BODIES = _Bodies(())


@dataclass(frozen=True)
class _FilesAtRisk:
    """Files that aiohttp may yet close, on another thread."""

    failure: str
    files: list[object]
    has_inputs: bool = True

    def prepare_retry(self, job: Job, outcome: Outcome) -> RetryGuard | None:
        return self

    def before_retry(self, job: Job) -> None:
        for file in self.files:
            if attribute(file, "closed"):
                # It carries no cause, or the server's one failure would be counted twice.
                error = TaskFailed(_why_not_retried(job, self.failure, file))
                note_given_up(error)
                raise error


def _source_of(job: Job) -> object:
    return job.terms.group.source if job.terms.group else None


def _why_not_retried(job: Job, failure: str, spent: object) -> str:
    return (
        f"{name_of(job.fn)} got {failure} and was not retried: it uses a "
        f"{type(spent).__name__} that can be read only once, so a retry could send an empty or "
        "partial body. Open the file inside the task, make the generator there, or pass bytes. Or "
        "give the client to queue.attach(), which repeats the request and not the task."
    )


def _may_be_given_a_file(job: Job) -> bool:
    """A quick look at the arguments, which differ from call to call."""
    fn = job.fn
    if not PLAIN_TYPES.issuperset(map(type, job.args)) and _may_hold_file(job.args, 1):
        return True
    if job.kwargs and _may_hold_file(job.kwargs.values(), 3):
        return True
    return type(fn) is partial and _may_hold_file((*fn.args, *fn.keywords.values()), 3)


def _may_hold_file(values: Any, depth: int) -> bool:
    for value in values:
        kind = type(value)
        if kind in PLAIN_TYPES:
            continue
        if kind not in DATA_TYPES:
            if hasattr(kind, "__next__") or (hasattr(kind, "__enter__") and hasattr(value, "seek")):
                return True
        elif depth and len(value) <= _LONGEST_LOOKED_INTO:
            inside = value.values() if kind is dict else value
            if not PLAIN_TYPES.issuperset(map(type, inside)) and _may_hold_file(inside, depth - 1):
                return True
    return False
