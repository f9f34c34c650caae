"""`stream` and `stream_async`: two thin iterators over one `Batch`."""

import asyncio
import opcode
import sys
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from types import TracebackType
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from .._base import checks
from .._base.log import logger
from .._runtime.task import CANCELLED, Latch, Task
from .engine import Engine
from .progress import Progress

Item = TypeVar("Item")
T = TypeVar("T")


class Batch(Generic[Item, T]):
    """The tasks that a stream has added and not yet yielded."""

    def __init__(self, engine: Engine, items: object, ordered: bool, progress: bool, buffersize: int) -> None:
        checks.flag("ordered", ordered)
        checks.flag("progress", progress)
        self.engine = engine
        self.items: dict[Task[T], Item] = {}
        self.is_reading = True
        self.error: BaseException | None = None  # What stopped the reading. It is raised last.
        self.wake: Callable[[], None] = lambda: None
        self._buffersize = checks.count("buffersize", buffersize)
        self._ordered = ordered
        self._in_turn: deque[Task[T]] = deque()  # All the tasks if ordered; else those that are done.
        self._progress = Progress(engine, items) if progress else None

    def wants_item(self) -> bool:
        return self.is_reading and len(self.items) < self._buffersize

    def has_result(self) -> bool:
        return bool(self._in_turn) and self._in_turn[0].done()

    def is_over(self) -> bool:
        return not self.is_reading and not self.items

    def awaited(self) -> list[Any]:
        """The jobs of which any one would give a result."""
        return [task._job for task in (list(self._in_turn)[:1] if self._ordered else list(self.items))]

    def track(self, item: Item, task: Task[T]) -> None:
        self.items[task] = item
        if self._ordered:
            self._in_turn.append(task)
        task.add_done_callback(self._task_done)

    def stop_reading(self, error: BaseException | None = None) -> None:
        self.is_reading, self.error = False, error

    def take(self) -> tuple[Item, Task[T]]:
        task = self._in_turn.popleft()
        return self.items.pop(task), task

    def close(self, *, quietly: bool) -> None:
        self.is_reading = False
        tasks, self.items = list(self.items), {}
        progress, self._progress = self._progress, None
        if progress is not None:
            progress.close()
        if tasks and not self.engine.is_inherited:
            self.engine.act(self._abort, tasks)
            self._in_turn.clear()
            if not quietly:
                logger.warning("%r: a stream was cut short; %d item(s) dropped", self.engine.name, len(tasks))

    def finish(self) -> None:
        self.close(quietly=True)
        error, self.error = self.error, None
        if error is not None:
            raise error

    def _abort(self, tasks: list[Task[T]]) -> None:
        """All in one step, so that no freed slot starts another of them."""
        for task in tasks:
            if task._job is not None:
                self.engine.core.counters.cancelled += 1
                self.engine.drop(task._job, CANCELLED, "its stream was closed")

    def _task_done(self, task: Task[T]) -> None:
        if progress := self._progress:
            progress.count(task)
        if not self._ordered:
            self._in_turn.append(task)
        self.wake()


class _Closing(Generic[Item, T]):
    _batch: Batch[Item, T]

    def _close(self, *, quietly: bool) -> None:
        self._batch.close(quietly=quietly)

    def __del__(self) -> None:
        """Leaving a `for` loop drops the iterator, and says nothing of why: but `break` has its opcode."""
        if sys.is_finalizing() or not hasattr(self, "_batch"):
            return
        frame = sys._getframe().f_back
        last = "" if frame is None else opcode.opname[frame.f_code.co_code[frame.f_lasti]]
        self._close(quietly=last in ("POP_TOP", "POP_ITER"))


class Stream(_Closing[Item, T]):
    """An iterator of `(item, task)`, and a context manager that closes it."""

    def __init__(self, batch: Batch[Item, T], items: Iterator[Item], put: Callable[[Item], Task[T]]) -> None:
        self._batch = batch
        self._items = items
        self._put = put
        wakes: SimpleQueue[None] = SimpleQueue()
        self._wakes = wakes
        batch.wake = lambda: wakes.put(None) if wakes.empty() else None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Item, Task[T]]:
        batch = self._batch
        try:
            # One read for each result keeps the queue fed; more only while there is nothing to yield.
            if batch.wants_item():
                self._read()
            while not batch.has_result() and not batch.is_over():
                if batch.wants_item():
                    self._read()
                else:
                    batch.engine.blocking.block(batch.awaited, self._sleep, batch.has_result, None)
        except BaseException:
            batch.close(quietly=False)
            raise
        if batch.is_over():
            batch.finish()
            raise StopIteration
        return batch.take()

    def close(self) -> None:
        """Abort the tasks that this stream added and has not yielded."""
        self._close(quietly=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._close(quietly=kind is None)

    def _read(self) -> None:
        try:
            item = next(self._items, _END)
            if isinstance(item, _End):
                self._batch.stop_reading()
            else:
                self._batch.track(item, self._put(item))
        except Exception as error:
            self._batch.stop_reading(_never_silent(error))

    def _sleep(self, limit: float) -> bool:
        with suppress(Empty):
            self._wakes.get(timeout=None if limit < 0 else limit)
            return True
        return False


class AsyncStream(_Closing[Item, T]):
    """An async iterator of `(item, task)`, and an async context manager that closes it."""

    def __init__(
        self,
        batch: Batch[Item, T],
        items: Iterable[Item] | AsyncIterable[Item],
        add: Callable[[Item, Latch | None], Task[T]],
    ) -> None:
        self._batch = batch
        self._feeder = _Feeder(batch, items, add)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Item, Task[T]]:
        batch, feeder = self._batch, self._feeder
        feeder.nudge()
        while not batch.has_result():
            if batch.is_over():
                batch.finish()
                raise StopAsyncIteration
            await feeder.news.wait(batch.has_result)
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
        self._feeder.stop()


class _Feeder(Generic[Item, T]):
    """Reads items in a task of its own, so that a slow source holds back no result."""

    def __init__(
        self,
        batch: Batch[Item, T],
        items: Iterable[Item] | AsyncIterable[Item],
        add: Callable[[Item, Latch | None], Task[T]],
    ) -> None:
        self.news = _Bell()
        self._demand = _Bell()
        self._batch = batch
        self._items = items
        self._add = add
        self._task: asyncio.Task[None] | None = None
        batch.wake = self.news.ring

    def nudge(self) -> None:
        if self._demand.waiter is not None:
            self._demand.ring()
        elif self._task is None and self._batch.is_reading:
            self._task = asyncio.ensure_future(self._feed())
            self._task.add_done_callback(self._stopped)

    def stop(self) -> None:
        if self._task is not None and not self._task.done():
            with suppress(RuntimeError):
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        self.news.ring()

    async def _feed(self) -> None:
        batch, items = self._batch, self._items
        source = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        is_async, is_bounded = isinstance(items, AsyncIterable), batch.engine.settings.max_size is not None
        while batch.is_reading:
            if not batch.wants_item():
                await self._demand.wait(batch.wants_item)
                continue
            item: Any = await anext(source, _END) if is_async else next(source, _END)  # type: ignore[arg-type]
            if item is _END or not batch.is_reading:
                return
            room = Latch(batch.engine, "room") if is_bounded else None
            task = self._add(item, room)
            if room is not None:
                await entered(task, room)
            batch.track(item, task)

    def _stopped(self, task: "asyncio.Task[None]") -> None:
        if self._batch.is_reading:
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            self._batch.stop_reading(error and _never_silent(error))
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
        if asyncio._get_running_loop() is waiter.get_loop():
            self.waiter = None
            if not waiter.done():
                waiter.set_result(None)
        else:
            with suppress(RuntimeError):
                waiter.get_loop().call_soon_threadsafe(self.ring)


async def entered(task: Task[Any], room: Latch) -> None:
    """Wait until a task that may be in the lobby is in the queue. Raises what turned it away."""
    try:
        if await room is False:
            await task
    except BaseException:
        task.abort()
        raise


class _End:
    pass


_END = _End()


def _never_silent(error: BaseException) -> BaseException:
    """These two, raised from our `__next__`, would pass for the end of the items."""
    if not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    replacement = RuntimeError(f"adding an item raised {type(error).__name__}")
    replacement.__cause__ = error
    return replacement
