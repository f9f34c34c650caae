"""Asks the user's classifiers about an attempt. Always outside the lock."""

import asyncio
import concurrent.futures
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import _checks as checks
from ._checks import Duration
from ._conventions import Conventions
from ._errors import TaskFailed
from ._failure import Failure, On, ask
from ._log import logger, name_of
from ._safety.interrupts import came_from_signal
from ._scheduling.job import SUCCESS, Attempt, Verdict

_NEVER_RETRIED = (KeyboardInterrupt, SystemExit, asyncio.CancelledError, concurrent.futures.CancelledError)


@dataclass(frozen=True)
class Judge:
    is_failure: Callable[[Any], object] | None
    cooldown_from: Callable[[Failure], Duration | None] | None
    max_cooldown: float | None
    conventions: Conventions

    def verdict(
        self, attempt: Attempt, value: object, error: BaseException | None, may_retry: bool
    ) -> Verdict:
        """Three separate decisions: to cool down, to lower a rate, and to retry."""
        failure = self._failure(attempt, value, error)
        if failure is None:
            return SUCCESS
        job, error = attempt.job, failure.error
        if error is None:
            error = TaskFailed(
                f"{name_of(job.fn)} returned {_brief(value)}, a failure, on attempt {attempt.number}", value
            )
        cooldown = self._cooldown(failure)
        meters = (permit.meter for permit in attempt.permits)
        refused_by = [meter for meter in meters if meter.on is None or _is_rate_error(meter.on, failure)]
        retry = job.terms.retry
        if not (may_retry and attempt.number <= retry.times and _is_retryable(retry.on, failure)):
            return Verdict(error, None, cooldown, refused_by)
        try:
            self.conventions.before_retry(failure, job.fn, job.args, job.kwargs)
        except Exception as objection:
            return Verdict(objection, None, cooldown, refused_by)
        return Verdict(
            error, retry.backoff.delay(attempt.number) if retry.backoff else 0, cooldown, refused_by
        )

    def capped_cooldown(self, name: str, seconds: object) -> float:
        asked = checks.seconds(name, seconds, zero=True)
        return asked if self.max_cooldown is None else min(asked, self.max_cooldown)

    def _failure(self, attempt: Attempt, value: object, error: BaseException | None) -> Failure | None:
        if error is not None:
            return Failure(error, None, attempt.number)
        try:
            failed = (attempt.job.terms.fired and value is False) or bool(
                self.is_failure and self.is_failure(value)
            )
        except BaseException as mistake:
            if came_from_signal(mistake):
                raise
            return Failure(mistake, None, attempt.number)  # A value that cannot be judged is no result.
        return Failure(None, value, attempt.number) if failed else None

    def _cooldown(self, failure: Failure) -> float | None:
        if self.cooldown_from is None:
            return None
        try:
            seconds = self.cooldown_from(failure)
            return None if seconds is None else self.capped_cooldown("what cooldown_from returns", seconds)
        except BaseException as mistake:
            _log(mistake, "cooldown_from failed, so there is no cooldown")
            return None


def _is_rate_error(on: On, failure: Failure) -> bool:
    try:
        return bool(ask(on, failure))
    except BaseException as mistake:
        _log(mistake, "the rate's `on` raised, so the failure counts as a rate error")
        return True


def _is_retryable(on: On | None, failure: Failure) -> bool:
    if isinstance(failure.error, _NEVER_RETRIED):
        return False
    try:
        answer = ask(on, failure)
        if answer is not True and answer:
            logger.error("Retry's `on` returned %s; only True itself retries", _brief(answer))
    except BaseException as mistake:
        _log(mistake, "Retry's `on` raised, so the task is retried")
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
