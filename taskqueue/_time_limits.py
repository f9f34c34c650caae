"""`timeout` and `deadline`.

A timeout is a failure like any other, so the user's classifiers judge it, outside the lock, while
the callable may still be running. A deadline is final, and needs no judge.
"""

from typing import TYPE_CHECKING

from ._errors import TaskTimeout
from ._log import name_of
from ._scheduling.job import Attempt, Job, Verdict

if TYPE_CHECKING:
    from ._engine import Engine


def expire(engine: "Engine", inline: bool) -> None:
    for overdue in engine.core.expiries.due(engine.now):
        overdue.expiry = None
        if isinstance(overdue, Job):
            _miss_deadline(engine, overdue)
        elif not overdue.abandoned:
            error = TaskTimeout(
                f"{name_of(overdue.job.fn)} ran for its timeout of {overdue.job.terms.timeout:g} s"
            )
            overdue.judging = True
            engine.abandon(overdue, error, interrupt=True)
            engine.later(_judge_timeout, engine, overdue, error)
    if not inline:
        engine.after()
        engine.send_errands_away()


def _miss_deadline(engine: "Engine", job: Job) -> None:
    error = TaskTimeout(f"{name_of(job.fn)} was not done by its deadline of {job.terms.deadline:g} s")
    attempt = job.place
    engine.fail(job, error)
    if isinstance(attempt, Attempt) and not attempt.concluded and not attempt.judging:
        engine.core.conclude(attempt, Verdict(error), engine.now)


def _judge_timeout(engine: "Engine", attempt: Attempt, error: TaskTimeout) -> None:
    verdict = engine.settings.judge.verdict(attempt, None, error, engine.allows_retries)
    engine.act(_conclude_timeout, engine, attempt, verdict)


def _conclude_timeout(engine: "Engine", attempt: Attempt, verdict: Verdict) -> None:
    attempt.judging = False
    engine.conclude(attempt, None, None if attempt.job.future is None else verdict)
    if attempt.ended:
        engine.vacate(attempt)
