"""`service_queue`: found limits, holds and patience for a service that does not speak HTTP."""

from __future__ import annotations

from datetime import timedelta
from numbers import Real
from types import EllipsisType
from typing import TYPE_CHECKING

from .._api.queue import TaskQueue
from .._engine.classifier import Rules
from .._limits.parse import ConcurrencyLike
from .._scheduling.job import Attempt, Job
from .._support import checks
from .._support.checks import Duration
from .._support.log import log_failure
from .._values.error_rules import Errors, answer_of
from .._values.errors import GaveUp, TaskFailed
from .._values.outcome import Kind
from .._values.retry import Retry
from .inputs import is_source_file, note_outcome, prepare_inputs
from .outcome import CallOutcome
from .queue import MAX_COOLDOWN, QueueOptions, ServerQueue

if TYPE_CHECKING:
    from typing_extensions import Unpack

_PASSES_THROUGH = "_taskqueue_passes_through"  # On the error of a nested call: the attempts around it.


def service_queue(
    concurrency: ConcurrencyLike | None = "auto",
    *,
    throttled: Errors | None = None,
    down: Errors | None = ConnectionRefusedError,
    retry: int | Retry | EllipsisType = ...,
    patience: Duration | EllipsisType | None = ...,
    max_cooldown: Duration | None = MAX_COOLDOWN,
    **options: Unpack[QueueOptions],
) -> TaskQueue:
    """A `TaskQueue` that finds the limits of a database, a mail server or the like, and outlasts its outages.

    Each task is one call. To name an error is to say that a call which fails with it can be repeated. Any
    other error is the task's own, and is not retried.

    Args:
        concurrency: The most tasks that run at once.
        throttled: Which errors mean "too much": an exception class, a tuple of them, or a function of the
            error. The function may return the seconds to wait in place of `True`. It is asked first.
        down: Which errors mean that the service is in trouble, in the same forms.
        retry: As for `http_queue`.
        patience: As for `http_queue`.
        max_cooldown: The longest wait that `throttled` may name. Beyond it, the queue gives up.
        **options: Any other argument of `TaskQueue`. `rate` is "auto" by default, or None with `per_key`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range.
    """
    checks.error_rule("throttled", throttled, "the error")
    checks.error_rule("down", down, "the error")
    return ServerQueue(_ServiceRules(throttled, down), concurrency, retry, patience, max_cooldown, options)


class _ServiceRules(Rules):
    is_plain = False

    def __init__(self, throttled: Errors | None, down: Errors | None) -> None:
        self._throttled = throttled
        self._down = down

    def prepare(self, attempt: Attempt) -> None:
        # Its user has said that it can be repeated, so a counter or a log in its closure is no concern.
        if error := prepare_inputs(attempt.job, is_source_file):
            raise error

    def read(self, attempt: Attempt | None, value: object, error: BaseException | None) -> CallOutcome:
        outcome = CallOutcome(Kind.SUCCEEDED if error is None else Kind.FAILED, value, error)
        if attempt is not None:
            note_outcome(attempt.job, outcome)
        if not isinstance(error, Exception) or isinstance(error, GaveUp | TaskFailed):
            return outcome
        if id(attempt) in vars(error).get(_PASSES_THROUGH, ()):
            return outcome  # A nested call has had its retries, and the task may have made others before it.
        is_refusal, outcome.wait = read_answer(_ask("throttled", self._throttled, error))
        if is_refusal:
            outcome.kind = Kind.REFUSED
            outcome.is_answered = True
        elif _ask("down", self._down, error):
            outcome.kind = Kind.UNREACHABLE
            outcome.never_left = isinstance(error, ConnectionRefusedError)
        outcome.is_repeatable = outcome.kind is not Kind.FAILED
        if attempt is not None:
            _note_retried_inside(attempt.job, outcome, error)
        return outcome


def _note_retried_inside(job: Job, outcome: CallOutcome, error: Exception) -> None:
    # A block is never retried, so its task is.
    if outcome.is_repeatable and job.terms.enclosing and not job.terms.is_block:
        vars(error)[_PASSES_THROUGH] = [id(around) for _, around, _ in job.terms.enclosing]


def _ask(name: str, rule: Errors | None, error: Exception) -> object:
    try:
        return answer_of(rule, error)
    except Exception as mistake:
        log_failure(
            f"`{name}` raised for a {type(error).__name__}, which is taken for the task's own", mistake
        )
        return False


def read_answer(answer: object) -> tuple[bool, float | None]:
    """What a user's `throttled` has returned: whether it is a refusal, and the seconds to wait."""
    if isinstance(answer, timedelta):
        answer = answer.total_seconds()
    if isinstance(answer, Real) and not isinstance(answer, bool):
        return True, float(answer) if answer > 0 else None  # type: ignore[operator]
    return bool(answer), None
