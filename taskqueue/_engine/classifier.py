"""Turns what a callable returned or raised into an `Outcome`. It asks user code, so never under the lock."""

import asyncio
import concurrent.futures
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from .._admission.probes import history_of
from .._admission.reporter import describe
from .._admission.ticket import Grant, Ticket
from .._limits.interface import Limiter
from .._safety.interrupts import came_from_signal
from .._scheduling.job import Attempt
from .._support import checks
from .._support.checks import Duration
from .._support.log import logger, name_of
from .._values.errors import TaskFailed
from .._values.failure import Failure, On, ask
from .._values.outcome import Kind, Outcome

_NEVER_RETRIED = (KeyboardInterrupt, SystemExit, asyncio.CancelledError, concurrent.futures.CancelledError)
_TIMEOUTS = (TimeoutError, asyncio.TimeoutError)


class Rules(Protocol):
    """What a queue knows of a protocol, as `http_queue` does of HTTP."""

    def read(self, value: object, error: BaseException | None, idempotent: bool | None) -> Outcome:
        """What the server said. A returned failure has a failing kind, and no error yet."""

    def guard(self, attempt: Attempt) -> None:
        """The attempt is about to call its function. Raises if it must not, and may give it a guard."""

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

    def classify(
        self,
        attempt: Attempt,
        value: object,
        error: BaseException | None,
        may_retry: bool,
        has_ended: bool = True,
    ) -> Outcome:
        job = attempt.ticket
        if self.rules is not None:
            outcome = self.rules.read(value, error, job.terms.idempotent)
        elif error is None:
            outcome = Outcome(Kind.SUCCEEDED, value)
        else:
            outcome = Outcome(Kind.TIMED_OUT if isinstance(error, _TIMEOUTS) else Kind.FAILED, None, error)
        outcome.value = value
        if outcome.kind is Kind.SUCCEEDED:
            if job.terms.is_fired and value is False:
                outcome.kind = Kind.FAILED
            elif self.is_failure is None or not self._is_users_failure(outcome, value):
                return outcome
        outcome.error = error if outcome.error is None else outcome.error
        has_broken_off = outcome.method == "POST" and outcome.kind in (Kind.UNREACHABLE, Kind.TIMED_OUT)
        outcome.is_repeatable |= has_broken_off and attempt.number <= attempt.paid_retries
        outcome.is_repeatable &= not attempt.has_side_effects
        self.complete(attempt, outcome, may_retry)
        if attempt.guard is not None and outcome.retry_in is not None and has_ended:
            try:
                attempt.guard = attempt.guard.prepare_retry(job, outcome)
            except Exception as objection:
                outcome.error = objection
                outcome.retry_in = None
        return outcome

    def complete(self, grant: Grant, outcome: Outcome, may_retry: bool) -> None:
        """Make three separate decisions about a failure: to cool down, to lower a rate, and to retry."""
        if outcome.kind is Kind.SUCCEEDED:
            return
        ticket = grant.ticket
        value = outcome.value if outcome.error is None else None
        failure = outcome.failure = Failure(outcome.error, value, grant.number)
        if outcome.error is None:
            what = describe(outcome) if outcome.status else _brief(value)  # A response's repr has its URL.
            message = f"{ticket.name()} returned {what}, a failure, on attempt {grant.number}"
            message += "; what it returned is this error's .value"
            outcome.error = TaskFailed(message, value)
        if (asked := self._users_cooldown(ticket, failure)) is not None:
            outcome.wait = max(asked, outcome.wait or 0)
        listening = (permit.limiter for permit in grant.permits if permit.limiter.hears_refusals)
        outcome.refused_by = [it for it in listening if self._is_refusal(ticket, it, outcome, failure)]
        retry = ticket.terms.retry
        history = history_of(ticket)
        spent = history.spent if history else 0
        backoffs = history.backoffs if history and ticket.terms.has_default_retry else spent
        may_retry = may_retry and (spent < retry.times or ticket.terms.has_default_retry)
        if may_retry and not outcome.is_final and self._is_retryable(ticket, retry.on, outcome, failure):
            outcome.retry_in = retry.backoff.delay(backoffs + 1) if retry.backoff else 0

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

    def _users_cooldown(self, ticket: Ticket, failure: Failure) -> float | None:
        if self.cooldown_from is None:
            return None
        try:
            seconds = self.cooldown_from(failure)
            return None if seconds is None else self.capped_cooldown("what cooldown_from returns", seconds)
        except BaseException as mistake:
            _log(mistake, f"cooldown_from failed for {name_of(ticket.fn)}, so it adds no cooldown")
            return None

    def _is_refusal(self, ticket: Ticket, limiter: Limiter, outcome: Outcome, failure: Failure) -> bool:
        if limiter.on is None:
            return self.rules is None or outcome.kind is Kind.REFUSED
        try:
            return bool(ask(limiter.on, failure))
        except BaseException as mistake:
            _log(mistake, f"the rate's `on` raised for {name_of(ticket.fn)}, so that counts as a rate error")
            return True

    def _is_retryable(self, ticket: Ticket, on: On | None, outcome: Outcome, failure: Failure) -> bool:
        if isinstance(failure.error, _NEVER_RETRIED):
            return False
        if on is None:
            return self.rules is None or outcome.is_repeatable
        try:
            answer = ask(on, failure)
            if answer is not True and answer:
                message = "Retry's `on` returned %s for %s, which is not retried; only True itself retries"
                logger.error(message, _brief(answer), name_of(ticket.fn))
        except BaseException as mistake:
            _log(mistake, f"Retry's `on` raised for {name_of(ticket.fn)}, so the task is retried")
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
