"""Deadlocks through `await`. Each loop looks for them now and then, so that awaiting costs nothing.

There is no call to refuse, as there is for a blocking wait. So it is the awaited tasks, which could
never have started, that fail with `DeadlockError`.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

from .._errors import DeadlockError
from .._runners.loops import LoopHost
from .._scheduling.job import Attempt
from .._task import RAISED, Latch, Raised, Task
from .awaits import awaited_tasks, beyond_rescue
from .blocking import why_deadlocked
from .deadlock import Goal, Wait, deadlocked

if TYPE_CHECKING:
    from .._engine import Engine


def look(engine: "Engine", host: LoopHost) -> bool:
    """On the host's loop, without the lock. Returns whether to look again soon."""
    earlier, host.awaited = host.awaited, _awaited_by_each(engine, host)
    # Most waits are over by the second look, which spares them the close one.
    lasting = [attempt for attempt, tasks in host.awaited.items() if earlier.get(attempt) == tasks]
    helpless = beyond_rescue(host.loop, lasting) if lasting else {}
    helpless = {a: tasks for a, tasks in helpless.items() if all(task._owner is engine for task in tasks)}
    if helpless or host.waits:
        engine.act(_break_deadlock, engine, host, helpless)
    return host.awaited != earlier or len(host.waits) < len(helpless)


def _awaited_by_each(engine: "Engine", host: LoopHost) -> dict[Attempt, set[Task[Any]]]:
    if not (engine.core.waiting or engine.lobby or engine.idle_waiters):
        return {}
    return {
        attempt: tasks
        for attempt in host.attempts()
        if attempt.expiry is None and attempt.job.expiry is None and (tasks := awaited_tasks(attempt))
    }


def _break_deadlock(engine: "Engine", host: LoopHost, awaited: dict[Attempt, set[Task[Any]]]) -> None:
    engine.later(host.waits.clear)  # They may be all that keeps a result, whose finaliser is user code.
    host.waits = [
        Wait(partial(_goal, tasks), attempt, (), partial(_is_over, attempt, attempt.abandoned))
        for attempt, tasks in awaited.items()
    ]
    # One is enough: the slot that it frees may be all that the others need.
    for wait in reversed(deadlocked(engine.core, host.waits, engine.blocking.all_waits())):
        assert wait.attempt is not None
        if unstarted := [task for task in awaited[wait.attempt] if not task.running()]:
            host.waits.remove(wait)
            for task in unstarted:
                _refuse(engine, task, DeadlockError(why_deadlocked(task._goal())))
            return


def _goal(tasks: set[Task[Any]]) -> Goal:
    return [None if task.done() else task._goal() if isinstance(task, Latch) else task._job for task in tasks]


def _is_over(attempt: Attempt, was_abandoned: bool) -> bool:
    return attempt.ended or attempt.abandoned is not was_abandoned


def _refuse(engine: "Engine", task: Task[Any], error: DeadlockError) -> None:
    if isinstance(task, Latch):
        engine.idle_waiters.pop(task, None)
        engine.settle_latch(task, RAISED, Raised(error))
    elif task._job is not None:
        engine.fail(task._job, error)
