"""Changes to a queue as a whole. Each runs under the lock, through `engine.act`."""

import asyncio
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING

from ._clock import NEVER
from ._limits.cost import check_fit
from ._limits.interface import Limit
from ._limits.keys import KeyLimits
from ._log import logger
from ._scheduling.job import Attempt, Job
from ._scheduling.lifecycle import HALTED, Call
from ._stats import State
from ._task import CANCELLED, RAISED, Latch, Raised

if TYPE_CHECKING:
    from ._engine import Engine


def apply(engine: "Engine", call: Call) -> None:
    engine.core.apply(call, engine.now)


def shut_down(engine: "Engine", cancel_waiting: bool) -> None:
    engine.core.apply("shutdown", engine.now)
    if cancel_waiting:
        engine.allows_follow_ups = engine.allows_retries = False
    _turn_away(engine)
    if cancel_waiting:
        _cancel_waiting(engine)


def abort(engine: "Engine", reason: object) -> None:
    engine.core.apply("abort", engine.now)
    if engine.failure is None:
        _turn_away(engine)
        for job in _unsettled(engine):
            engine.drop(job, CANCELLED, reason)


def fail(engine: "Engine", error: BaseException) -> None:
    if not engine.core.apply("fail", engine.now):
        return
    failure = engine.failure = Raised(error)
    engine.later(partial(logger.error, "%r has failed, and so do all its tasks", engine.name, exc_info=error))
    _turn_away(engine)
    for attempt in engine.core.running:
        attempt.abandoned = True
    for job in _unsettled(engine):
        engine.settle(job, RAISED, failure)
    for waiter in list(engine.idle_waiters):
        if waiter.heeds_failure:
            engine.settle_latch(waiter, RAISED, failure)


def interrupt(engine: "Engine") -> None:
    log_dropped(engine, engine.core.waiting, "of Ctrl-C")
    abort(engine, "interrupted")


def leave_block(engine: "Engine", error: BaseException | None) -> None:
    """Most errors leave the work to finish. These do not."""
    if error is None:
        return
    if isinstance(error, KeyboardInterrupt) or isinstance(error.__context__, KeyboardInterrupt):
        interrupt(engine)
    elif isinstance(error, asyncio.CancelledError):
        abort(engine, None)
    elif not engine.settings.clock.runs_itself and engine.core.wake_at() < NEVER:
        abort(engine, "the test ended with an error")  # Nobody is left to advance the clock.


def let_go(engine: "Engine", why: str) -> None:
    """Nobody will call this queue again. Work that is going on finishes; held work never could."""
    core = engine.core
    if core.state is not State.CLOSED:
        engine.closed_because = why
    if core.state in HALTED:
        log_dropped(engine, core.waiting, f"it is {core.state} and {why}")
    shut_down(engine, cancel_waiting=core.state in HALTED)


def log_dropped(engine: "Engine", count: int, why: str) -> None:
    if count:
        engine.later(logger.warning, "%r: %d task(s) dropped because %s", engine.name, count, why)


def watch_for_idle(engine: "Engine", waiter: Latch) -> None:
    if engine.failure is not None and waiter.heeds_failure:
        engine.settle_latch(waiter, RAISED, engine.failure)
    else:
        engine.idle_waiters[waiter] = None


def cool_down(engine: "Engine", seconds: float, key: Hashable, limits: KeyLimits | None) -> None:
    engine.core.cool_down(seconds, key, limits, engine.now)


def resize(engine: "Engine", concurrency: int | None) -> None:
    engine.settings.concurrency = concurrency
    engine.core.resize(concurrency)


def retune(engine: "Engine", limits: tuple[Limit, ...]) -> ValueError | None:
    """Returns the objection, if a task that is already accepted could never start under `limits`."""
    if engine.last_threads is None:
        try:
            if engine.settings.limits != limits and (
                engine.has_seen_costs or any(limit.unit for limit in limits)
            ):
                for job in (*engine.lobby, *_unsettled(engine)):
                    if job.tries <= job.terms.retry.times:
                        check_fit(job.terms.cost, limits)
        except ValueError as misfit:
            return ValueError(
                f"rate must suit the tasks that are already in the queue, but for one, {misfit}"
            )
        engine.core.retune(limits)
    engine.settings.use_limits(limits)
    return None


def _unsettled(engine: "Engine") -> list[Job]:
    running = (attempt.job for attempt in engine.core.running if attempt.job.future is not None)
    return [*running, *engine.core.waiting_jobs()]


def _cancel_waiting(engine: "Engine") -> None:
    for job in _unsettled(engine):
        # An attempt that has concluded but holds its slot timed out, and its task waits to retry.
        if not isinstance(job.place, Attempt) or job.place.concluded:
            engine.drop(job, CANCELLED, None)


def _turn_away(engine: "Engine") -> None:
    for job, (room, may_follow_up) in list(engine.lobby.items()):
        if error := engine.refusal(job, may_follow_up):
            engine.settle_latch(room, value=False)
            engine.settle(job, RAISED, Raised(error))
