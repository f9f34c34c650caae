"""Turns what a callable returned or raised into an `Outcome`. It asks user code, so never under the lock."""

import asyncio
import concurrent.futures
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from .._limits.interface import Limiter
from .._safety.interrupts import came_from_signal
from .._scheduling.job import Attempt, Job
from .._support import checks
from .._support.checks import Duration
from .._support.log import logger, name_of
from .._values.errors import TaskFailed, TaskTimeout
from .._values.failure import Failure, On, ask
from .._values.outcome import Kind, Outcome
from .reporter import describe, name_of_job

_NEVER_RETRIED = (KeyboardInterrupt, SystemExit, asyncio.CancelledError, concurrent.futures.CancelledError)
_TIMEOUTS = (TimeoutError, asyncio.TimeoutError)


class Rules(Protocol):
    """What a queue knows of a protocol, as `http_queue` does of HTTP."""

    def read(self, value: object, error: BaseException | None) -> Outcome:
        """What the server said. A returned failure has a failing kind, and no error yet."""

    def before_attempt(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], source: object
    ) -> object:
        """Note the state of the request bodies that the call may use up."""

    def prepare_retry(
        self,
        outcome: Outcome,
        snapshot: Any,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Callable[[], None] | None:
        """Put those bodies back, or raise to fail the task instead. Returns any last check of them."""

    def for_another_process(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """What to give an executor in place of `fn`, so that its errors can still be read."""

    def discard(self, outcome: Outcome) -> None:
        """Free what a failure holds, now that a retry will replace it."""


@dataclass(frozen=True)
class Classifier:
    is_failure: Callable[[Any], object] | None
    cooldown_from: Callable[[Failure], Duration | None] | None
    max_cooldown: float | None
    rules: Rules | None

    def before_attempt(self, attempt: Attempt) -> None:
        """The last attempt left a check of the bodies, or their snapshot if it timed out while using them."""
        job, rules, left = attempt.job, self.rules, attempt.bodies
        assert rules is not None
        if left is not None and not callable(left):
            timeout = Outcome(Kind.TIMED_OUT, error=TaskTimeout(f"{name_of(job.fn)} timed out"))
            rules.prepare_retry(timeout, left, job.fn, job.args, job.kwargs)
        group = job.options.group
        attempt.bodies = rules.before_attempt(job.fn, job.args, job.kwargs, group and group.source)
        if callable(left):
            left()

    def classify(
        self,
        attempt: Attempt,
        value: object,
        error: BaseException | None,
        may_retry: bool,
        has_ended: bool = True,
    ) -> Outcome:
        job = attempt.job
        if self.rules is not None:
            outcome = self.rules.read(value, error)
        elif error is None:
            outcome = Outcome(Kind.SUCCEEDED, value)
        else:
            outcome = Outcome(Kind.TIMED_OUT if isinstance(error, _TIMEOUTS) else Kind.FAILED, None, error)
        outcome.value = value
        if outcome.kind is Kind.SUCCEEDED:
            if job.options.is_fired and value is False:
                outcome.kind = Kind.FAILED
            elif self.is_failure is None or not self._is_users_failure(outcome, value):
                return outcome
        outcome.error = error if outcome.error is None else outcome.error
        outcome.is_repeatable &= not attempt.has_side_effects
        self.complete(attempt, outcome, may_retry)
        if self.rules is not None and outcome.retry_in is not None and has_ended:
            snapshot, attempt.bodies = attempt.bodies, None
            try:
                attempt.bodies = self.rules.prepare_retry(outcome, snapshot, job.fn, job.args, job.kwargs)
            except Exception as objection:
                outcome.error, outcome.retry_in = objection, None
        return outcome

    def complete(self, attempt: Attempt, outcome: Outcome, may_retry: bool) -> Outcome:
        """Make three separate decisions about a failure: to cool down, to lower a rate, and to retry."""
        if outcome.kind is Kind.SUCCEEDED:
            return outcome
        job, value = attempt.job, outcome.value if outcome.error is None else None
        failure = outcome.failure = Failure(outcome.error, value, attempt.number)
        if outcome.error is None:
            what = describe(outcome) if outcome.status else _brief(value)  # A response's repr has its URL.
            message = f"{name_of_job(job)} returned {what}, a failure, on attempt {attempt.number}"
            message += "; what it returned is this error's .value"
            outcome.error = TaskFailed(message, value)
        if (asked := self._users_cooldown(job, failure)) is not None:
            outcome.wait = max(asked, outcome.wait or 0)
        listening = (permit.limiter for permit in attempt.permits if permit.limiter.hears_refusals)
        refused_by = [it for it in listening if self._is_refusal(job, it, outcome, failure)]
        if any(limiter.is_found_for_all for limiter in refused_by):
            # An automatic cap sees only its own process's calls, and would blame them for the fleet's rate.
            refused_by = [limiter for limiter in refused_by if limiter.rate or not limiter.is_automatic]
        outcome.refused_by = refused_by
        retry, spent = job.options.retry, attempt.history.spent if attempt.history else 0
        may_retry = may_retry and (spent < retry.times or job.options.has_default_retry)
        if may_retry and not outcome.is_final and self._is_retryable(job, retry.on, outcome, failure):
            outcome.retry_in = retry.backoff.delay(spent + 1) if retry.backoff else 0
        return outcome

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
            _log(mistake, f"cooldown_from failed for {name_of(job.fn)}, so it adds no cooldown")
            return None

    def _is_refusal(self, job: Job, limiter: Limiter, outcome: Outcome, failure: Failure) -> bool:
        if limiter.on is None:
            return self.rules is None or outcome.kind is Kind.REFUSED
        try:
            return bool(ask(limiter.on, failure))
        except BaseException as mistake:
            _log(mistake, f"the rate's `on` raised for {name_of(job.fn)}, so that counts as a rate error")
            return True

    def _is_retryable(self, job: Job, on: On | None, outcome: Outcome, failure: Failure) -> bool:
        if isinstance(failure.error, _NEVER_RETRIED):
            return False
        if on is None:
            return self.rules is None or outcome.is_repeatable
        try:
            answer = ask(on, failure)
            if answer is not True and answer:
                message = "Retry's `on` returned %s for %s, which is not retried; only True itself retries"
                logger.error(message, _brief(answer), name_of(job.fn))
        except BaseException as mistake:
            _log(mistake, f"Retry's `on` raised for {name_of(job.fn)}, so the task is retried")
            return True
        return answer is True


def _log(mistake: BaseException, consequence: str) -> None:
    if came_from_signal(mistake):
        raise mistake
    logger.error(consequence, exc_info=mistake)


def _brief(value: object) -> str:
    """A repr of bounded length, on one line, that cannot raise."""
    try:
        return " ".join(repr(value)[:200].split())
    except Exception:
        return f"a {type(value).__name__}"
