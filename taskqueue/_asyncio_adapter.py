"""From a `Task` to an asyncio future."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ._task import RETURNED, Task

T = TypeVar("T")


def to_asyncio(task: Task[T], loop: asyncio.AbstractEventLoop) -> asyncio.Future[T]:
    """For a task that nobody else has seen yet."""
    future = asyncio.wrap_future(task, loop=loop)
    if callbacks := task._callbacks:
        callbacks[0] = partial(_deliver, future, callbacks[0])
    return future


def _deliver(future: asyncio.Future[Any], general: Callable[[Any], object], task: Task[Any]) -> None:
    # Before 3.13, `wrap_future` writes to the loop's wake-up socket even from the loop's own thread.
    if task._status == RETURNED and asyncio._get_running_loop() is future.get_loop() and not future.done():
        future.set_result(task._value)
        return
    try:
        if task._is_copied_by_asyncio():
            future.get_loop().call_soon_threadsafe(_fail, future, task)
        else:
            general(task)
    except RuntimeError:
        if not future.get_loop().is_closed():  # It looks first, but the loop can close in between.
            raise


def _fail(future: asyncio.Future[Any], task: Task[Any]) -> None:
    if not future.done():
        future.set_exception(task._value.read())
