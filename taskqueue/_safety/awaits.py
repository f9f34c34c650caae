"""Everything we know about the private side of asyncio's futures: what a suspended coroutine waits for.

Nothing here runs when a coroutine awaits. It is all read afterwards, on the coroutine's own loop.
Whatever is not understood counts as something that may yet happen.
"""

import asyncio
import gc
import inspect
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from types import CodeType
from typing import Any

from .._current import RUNNING
from .._scheduling.job import Attempt
from .._task import Task

# Helpers that sleep on a bare future, and how to find in their locals what would wake them.
_HELPERS: dict[CodeType, Callable[[Any], Iterable[Any]]] = {asyncio.wait.__code__: lambda names: names["fs"]}
if sys.version_info >= (3, 11):
    _HELPERS[asyncio.TaskGroup.__aexit__.__code__] = lambda names: names["self"]._tasks

# The callbacks by which a future passes on its cancellation, and their names for the future behind it.
_RELAYS = {
    "_chain_future.<locals>._call_check_cancel": "source",
    "shield.<locals>._outer_done_callback": "inner",
}


def awaited_tasks(attempt: Attempt, sub_tasks: Iterable[Any] = ()) -> set[Task[Any]]:
    """The tasks of which one must end for this coroutine to go on. Empty if anything else could wake it."""
    tasks, seen, todo = set(), set(), [attempt.handle, *sub_tasks]
    while todo:
        future = todo.pop()
        if isinstance(future, Task):
            tasks.add(future)
        elif future not in seen and not future.done():
            seen.add(future)
            wakers = _wakers(future, attempt)
            if wakers is None:
                return set()
            todo += wakers
    return tasks


def beyond_rescue(
    loop: asyncio.AbstractEventLoop, attempts: Iterable[Attempt]
) -> dict[Attempt, set[Task[Any]]]:
    """`awaited_tasks` of those attempts that no timer or sub-task of their own could cancel."""
    probe = loop.call_later(1, int)
    calls = _calls_to_come(loop)
    probe.cancel()
    if probe not in calls:
        return {}  # This loop keeps its timers where we cannot see them.
    live = [call for call in calls if not call.cancelled()]
    active = {_attempt_of(part) for part in gc.get_referents(*live) if type(part) is Context}
    sub_tasks = defaultdict(list)
    for task in asyncio.all_tasks(loop):
        for _, context in _callbacks(task._fut_waiter):  # type: ignore[attr-defined]
            sub_tasks[_attempt_of(context)].append(task)
    return {a: tasks for a in attempts if a not in active and (tasks := awaited_tasks(a, sub_tasks[a]))}


def _calls_to_come(loop: Any) -> list[Any]:
    if isinstance(loop, asyncio.BaseEventLoop):
        parts = [loop._scheduled, loop._ready]  # type: ignore[attr-defined]
    else:  # uvloop shows them only to the collector.
        parts = [part for part in gc.get_referents(loop) if type(part) in (set, deque)]
    return [call for part in parts for call in part.copy() if type(call).__name__.endswith("Handle")]


def _wakers(future: Any, attempt: Attempt) -> Iterable[Any] | None:
    if isinstance(future, asyncio.Task):
        return _wakers_of_task(future, attempt)
    if hasattr(future, "woken_by"):
        return future.woken_by()  # type: ignore[no-any-return]
    if isinstance(future, asyncio.tasks._GatheringFuture):  # type: ignore[attr-defined]
        return future._children  # type: ignore[no-any-return]
    for callback, _ in _callbacks(future):
        if inspect.isfunction(callback) and (name := _RELAYS.get(callback.__qualname__)):
            return [inspect.getclosurevars(callback).nonlocals[name]]
    return None


def _wakers_of_task(task: Any, attempt: Attempt) -> Iterable[Any] | None:
    waiter = task._fut_waiter
    # A task that was made outside the attempt has timers that we could not tell from any others.
    if waiter is None or waiter.done() or all(_attempt_of(c) is not attempt for _, c in _callbacks(waiter)):
        return None
    for coroutine in _awaited_in_turn(task.get_coro()):
        if find := _HELPERS.get(coroutine.cr_code):
            return find(coroutine.cr_frame.f_locals)
    return [waiter]


def _awaited_in_turn(coroutine: Any) -> Iterator[Any]:
    while inspect.iscoroutine(coroutine):
        yield coroutine
        coroutine = coroutine.cr_await


def _callbacks(future: object) -> list[tuple[object, Context]]:
    return (future._callbacks or []) if isinstance(future, asyncio.Future) else []  # type: ignore[return-value]


def _attempt_of(context: Context) -> Attempt | None:
    running = context.get(RUNNING)
    return running and running[1]
