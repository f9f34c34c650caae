"""What `stream_async` returns."""

import asyncio
from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import suppress
from types import TracebackType
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from .._compat import running_loop
from .._scheduling.job import Job
from .._task import Latch, Task
from .buffer import END, Batch, Closing, never_silent

Item = TypeVar("Item")
T = TypeVar("T")


class AsyncStream(Closing[Item, T]):
    """An async iterator of `(item, task)`, and an async context manager that closes it."""

    def __init__(
        self,
        batch: Batch[Item, T],
        items: Iterable[Item] | AsyncIterable[Item],
        make_job: Callable[[Item], Job],
    ) -> None:
        self._batch = batch
        self._feeder = _Feeder(batch, items, make_job)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Item, Task[T]]:
        batch, feeder = self._batch, self._feeder
        feeder.nudge()
        while not batch.has_result():
            if batch.is_over():
                batch.finish()
                raise StopAsyncIteration
            try:
                await feeder.news.wait(batch.has_result)
            except BaseException:
                del self  # Or the traceback would keep the stream open after its loop has been left.
                raise
        return batch.take()

    async def aclose(self) -> None:
        """Abort the tasks that this stream added and has not yielded."""
        self._close(quietly=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._close(quietly=kind is None)

    def _close(self, *, quietly: bool) -> None:
        super()._close(quietly=quietly)
        self._feeder.stop(quietly=quietly)


class _Feeder(Generic[Item, T]):
    """Reads items in a task of its own, so that a slow source holds back no result."""

    def __init__(
        self,
        batch: Batch[Item, T],
        items: Iterable[Item] | AsyncIterable[Item],
        make_job: Callable[[Item], Job],
    ) -> None:
        self.news = _Bell()
        self._demand = _Bell()
        self._batch = batch
        self._items = items
        self._make_job = make_job
        self._task: asyncio.Task[None] | None = None
        batch.wake = self.news.ring

    def nudge(self) -> None:
        if self._demand.waiter is not None:
            self._demand.ring()
        elif self._task is None and self._batch.is_reading:
            self._task = asyncio.ensure_future(self._feed())
            self._task.add_done_callback(self._stopped)

    def stop(self, *, quietly: bool) -> None:
        if quietly and isinstance(self._items, Closing):
            self._items.is_excused = True
        if task := self._task:
            with suppress(RuntimeError):
                task.get_loop().call_soon_threadsafe(task.cancel)
        self.news.ring()

    async def _feed(self) -> None:
        batch, items = self._batch, self._items
        source = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        is_async, is_bounded = isinstance(items, AsyncIterable), batch.engine.settings.max_size is not None
        while batch.is_reading:
            if not batch.wants_item():
                await self._demand.wait(batch.wants_item)  # Only the consumer rings.
                continue
            item: Any = await anext(source, END) if is_async else next(source, END)  # type: ignore[arg-type]
            if item is END or not batch.is_reading:
                return
            job = self._make_job(item)
            room = Latch(batch.engine, [job]) if is_bounded else None
            task = batch.engine.add(job, True, True, room)
            if room is not None:
                await entered(task, room)
                if not batch.is_reading:  # The stream was closed meanwhile.
                    task.abort()
                    return
            batch.track(item, task)

    def _stopped(self, task: "asyncio.Task[None]") -> None:
        if self._batch.is_reading:
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            self._batch.stop_reading(error and never_silent(error))
        # The task here, on its loop (see `LoopRunner`); the source, as it may be a stream that this closes.
        self._task, self._items = None, ()
        self.news.ring()


class _Bell:
    """Wakes one coroutine, from any thread."""

    def __init__(self) -> None:
        self.waiter: asyncio.Future[None] | None = None

    async def wait(self, is_needless: Callable[[], bool]) -> None:
        if self.waiter is not None and not self.waiter.done():
            raise RuntimeError("a stream can have only one consumer at a time")
        self.waiter = waiter = asyncio.get_running_loop().create_future()
        if is_needless():  # Another thread got in first.
            waiter.cancel()
        else:
            await waiter

    def ring(self) -> None:
        waiter = self.waiter
        if waiter is None:
            return
        if running_loop() is waiter.get_loop():
            self.waiter = None
            if not waiter.done():
                waiter.set_result(None)
        else:
            with suppress(RuntimeError):
                waiter.get_loop().call_soon_threadsafe(self.ring)


async def entered(task: Task[Any], room: Latch) -> None:
    """Wait until a task that may be blocked is in the queue. Raises what turned it away."""
    try:
        if await room is False:
            await task
    except BaseException:
        task.abort()
        raise
