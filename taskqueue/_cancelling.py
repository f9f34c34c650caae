"""How a task is cancelled: by a call, by its own coroutine, or by the end of its loop. Under the lock."""

from typing import TYPE_CHECKING, Any

from ._runners.loops import LoopHost
from ._scheduling.job import Attempt, Job
from ._task import CANCELLED, Latch, Task

if TYPE_CHECKING:
    from ._engine import Engine


def cancel(engine: "Engine", task: Task[Any], reason: object, force: bool) -> None:
    job = task._job
    if isinstance(task, Latch):
        engine.idle_waiters.pop(task, None)
        engine.settle_latch(task, CANCELLED, reason)
    elif job is not None and (force or not _is_on_thread(engine, job)):
        engine.core.counters.cancelled += job.place is not None
        engine.drop(job, CANCELLED, reason)


def _is_on_thread(engine: "Engine", job: Job) -> bool:
    return isinstance(job.place, Attempt) and job.place.runner is engine.core.threads


def evict(engine: "Engine", host: LoopHost, *, for_good: bool) -> None:
    engine.hosts.seal(host)
    doomed = []
    for job in list(host.jobs):
        attempt = job.place
        # `asyncio.run` has cancelled them itself; a second cancel would cut their clean-up short.
        engine.drop(job, CANCELLED, "its event loop ended", interrupt=False)
        if for_good and isinstance(attempt, Attempt) and attempt.runner is host.gate:
            doomed.append(attempt)
    if doomed and not host.is_discarded:
        host.is_discarded = True
        for attempt in doomed:
            engine.later(host.discard, attempt)


def end_cancelled(engine: "Engine", attempt: Attempt, reason: object) -> None:
    if not attempt.abandoned and not attempt.ended:
        engine.core.counters.cancelled += 1
        engine.drop(attempt.job, CANCELLED, reason, interrupt=False)
    engine.end(attempt, None, None)
