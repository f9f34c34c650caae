"""Turns what a callable returned or raised into an `Outcome`. It asks user code, so never under the lock."""

import asyncio
import concurrent.futures
from collections.abc import Callable
from typing import Any

from .._limits.interface import Limiter
from .._scheduling.job import Attempt, Job
from .._support import checks
from .._support.checks import Duration
from .._support.interrupts import came_from_signal
from .._support.log import log_failure, logger
from .._time.clock import NEVER
from .._values.errors import TaskFailed
from .._values.failure import Failure, On, ask
from .._values.outcome import Kind, Outcome

_NEVER_RETRIED = (KeyboardInterrupt, SystemExit, asyncio.CancelledError, concurrent.futures.CancelledError)
# By default. With the default backoff, that is about as long as a refused call is retried.
_ITEM_RETRIES = 40
_TIMEOUTS = (TimeoutError, asyncio.TimeoutError)


class Rules:
    """What a queue knows of its tasks' results. This one knows nothing, and `http_queue` has a subclass."""

    is_plain = True  # Whatever is returned is a success, and any failure may mean "too fast".
    sees_requests = False

    def prepare(self, attempt: Attempt) -> None:
        """The attempt is about to call its function. Raises if it must not."""

    def read(self, attempt: Any, value: object, error: BaseException | None) -> Outcome:
        """How the attempt ended. A failure that was returned has a failing kind, and no error yet."""
        if error is None:
            outcome = Outcome(Kind.SUCCEEDED, value)
        else:
            outcome = Outcome(Kind.TIMED_OUT if isinstance(error, _TIMEOUTS) else Kind.FAILED, None, error)
        outcome.is_repeatable = True
        return outcome

    def read_item(self, error: BaseException) -> Outcome:
        """What an error says that a batch's function has returned in one item's place."""
        return self.read(None, None, error)

    def blames_input(self, error: Exception) -> bool:
        """Whether the other side has rejected a whole call as invalid or too large."""
        return False

    def discard(self, outcome: Outcome) -> None:
        """Free what a failure holds, now that a retry will replace it."""


class Classifier:
    """The user's `is_failure`, `cooldown_from` and `Retry`, on top of the queue's own `Rules`."""

    def __init__(
        self,
        is_failure: Callable[[object], object] | None,
        cooldown_from: Callable[[Failure], Duration | None] | None,
        max_cooldown: float | None,
        rules: Rules,
    ) -> None:
        self.is_failure = is_failure
        self.cooldown_from = cooldown_from
        self.max_cooldown = max_cooldown
        self.rules = rules

    def classify(
        self, attempt: Attempt, value: object, error: BaseException | None, may_retry: bool
    ) -> Outcome:
        outcome = self.rules.read(attempt, value, error)
        if outcome.kind is Kind.SUCCEEDED:
            if attempt.job.terms.is_fired and value is False:
                outcome.kind = Kind.FAILED
            elif not self._is_users_failure(outcome, value):
                return outcome
        self.complete(attempt, outcome, may_retry)
        return outcome

    def complete(self, attempt: Attempt, outcome: Outcome, may_retry: bool) -> None:
        """Make three separate decisions about a failure: to cool down, to lower a rate, and to retry."""
        job = attempt.job
        value = outcome.value if outcome.error is None else None
        failure = outcome.failure = Failure(outcome.error, value, attempt.number)
        if outcome.error is None:
            # The repr of an answer may show a URL, and so a secret.
            what = outcome.describe() if outcome.is_answered else _brief(value)
            message = f"{job.name()} returned {what}, a failure, on attempt {attempt.number}"
            outcome.error = TaskFailed(f"{message}; what it returned is this error's .value", value)

        if (asked := self._users_cooldown(job, failure)) is not None:
            outcome.wait = max(asked, outcome.wait or 0)

        listening = (permit.limiter for permit in attempt.permits if permit.limiter.hears_refusals)
        outcome.refused_by = [it for it in listening if self._is_refusal(job, it, outcome, failure)]

        retry = job.terms.retry
        may_retry = may_retry and (attempt.number <= retry.times or job.terms.has_default_retry)
        if may_retry and not outcome.is_final and self._is_retryable(job, retry.on, outcome, failure):
            outcome.retry_in = retry.backoff.delay(attempt.number) if retry.backoff else 0

    def delay_for_item(self, job: Job, failure: Failure) -> float:
        """The seconds before an item of a batch is tried again, or `NEVER`."""
        assert failure.error is not None
        retry = job.terms.retry
        outcome = self.rules.read_item(failure.error)
        times = _ITEM_RETRIES if job.terms.has_default_retry else retry.times
        if failure.attempt > times or not self._is_retryable(job, retry.on, outcome, failure):
            return NEVER
        return max(outcome.wait or 0, retry.backoff.delay(failure.attempt) if retry.backoff else 0)

    def capped_cooldown(self, name: str, seconds: object) -> float:
        asked = checks.seconds(name, seconds, zero=True)
        return asked if self.max_cooldown is None else min(asked, self.max_cooldown)

    def _is_users_failure(self, outcome: Outcome, value: object) -> bool:
        try:
            if self.is_failure is None or not self.is_failure(value):
                return False
        except BaseException as mistake:
            if came_from_signal(mistake):
                raise
            outcome.error = mistake  # A value that cannot be judged is no result.
        outcome.kind = Kind.FAILED
        return True

    def _users_cooldown(self, job: Job, failure: Failure) -> float | None:
        if self.cooldown_from is None:
            return None
        try:
            seconds = self.cooldown_from(failure)
            return None if seconds is None else self.capped_cooldown("what cooldown_from returns", seconds)
        except BaseException as mistake:
            _log(mistake, f"cooldown_from failed for {job.name()}, so it adds no cooldown")
            return None

    def _is_refusal(self, job: Job, limiter: Limiter, outcome: Outcome, failure: Failure) -> bool:
        if limiter.on is None:
            return self.rules.is_plain or outcome.kind is Kind.REFUSED
        try:
            return bool(ask(limiter.on, failure))
        except BaseException as mistake:
            _log(mistake, f"the rate's `on` raised for {job.name()}, so that counts as a rate error")
            return True

    def _is_retryable(self, job: Job, on: On | None, outcome: Outcome, failure: Failure) -> bool:
        if isinstance(failure.error, _NEVER_RETRIED):
            return False
        if on is None:
            return outcome.is_repeatable
        try:
            answer = ask(on, failure)
            if answer is not True and answer:
                message = "Retry's `on` returned %s for %s, which is not retried; only True itself retries"
                logger.error(message, _brief(answer), job.name())
        except BaseException as mistake:
            _log(mistake, f"Retry's `on` raised for {job.name()}, so the task is retried")
            return True
        return answer is True


def _log(mistake: BaseException, consequence: str) -> None:
    if came_from_signal(mistake):
        raise mistake
    log_failure(consequence, mistake)


def _brief(value: object) -> str:
    """A repr of bounded length, on one line, that cannot raise."""
    try:
        return " ".join(repr(value)[:200].split())
    except Exception:
        return f"a {type(value).__name__}"
