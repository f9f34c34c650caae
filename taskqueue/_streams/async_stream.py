"""What `stream_async` returns."""

import asyncio
import sys
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import suppress
from types import TracebackType
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from .._engine.task import Task
from .._support.compat import running_loop
from .._support.wakeup import set_unless_done
from .batches import buffer_for
from .buffer import Buffer
from .journal.journal import Identity, StreamJournal
from .settings import StreamSettings

Item = TypeVar("Item")
T = TypeVar("T")

_END: Any = object()
_PAUSE = 0.04  # Seconds. A batch that is not full goes after one or two of these with no new item.
_READS_PER_TURN = 1000  # Then the loop's other work gets a turn.


class AsyncStream(Generic[Item, T]):
    """An async iterator of `(item, task)`, and an async context manager that closes it."""

    def __init__(self, settings: StreamSettings, items: Iterable[Item] | AsyncIterable[Item]) -> None:
        self._queue = settings.queue
        self._wakeup = _AsyncWakeup()
        self._buffer: Buffer[Item, T] = buffer_for(settings, self._wakeup.ring)
        self._reader = _Reader(self._buffer, items, settings.batch is not None)
        if settings.progress is not None:
            settings.progress.start()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Item, Task[T]]:
        buffer = self._buffer
        reader = self._reader
        journal = buffer.journal
        try:
            while True:
                buffer.refill()
                if journal is not None:
                    journal.is_awaited = True
                    journal.note_alterations()
                reader.resume()
                if (pair := buffer.take()) is not None:
                    return pair
                if buffer.is_over():
                    break
                await self._wakeup.wait(reader.wake)  # Or the slots would idle for a turn.
        finally:
            if journal is not None:
                journal.is_awaited = False
            del self  # A traceback keeps this frame, which must not keep the stream open.
        try:
            buffer.finish()
        finally:
            reader.stop()
            await _journal_closed(buffer.journal)
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Abort the tasks that this stream added and has not yielded."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._buffer.close(error, is_deliberate=True)
        self._reader.stop()
        await _journal_closed(self._buffer.journal)

    def __del__(self) -> None:
        """Leaving an `async for` loop drops the stream, unless a variable holds it."""
        if not sys.is_finalizing() and hasattr(self, "_reader"):
            self._buffer.close()
            self._reader.stop()


async def _journal_closed(journal: StreamJournal | None) -> None:
    if journal is not None:
        await asyncio.to_thread(journal.wait_until_closed)


class _Reader(Generic[Item, T]):
    """Reads items in a task of its own, so that a slow source holds back no result."""

    def __init__(
        self, buffer: Buffer[Item, T], items: Iterable[Item] | AsyncIterable[Item], is_batched: bool
    ) -> None:
        self._buffer = buffer
        self._watches_for_pauses = is_batched and isinstance(items, AsyncIterable)
        self._items_read = 0
        self._is_awaiting_item = False
        self._items = items
        self._task: asyncio.Task[None] | None = None
        self._resumed: asyncio.Future[None] | None = None  # While it waits for room.
        self._unchecked: deque[tuple[Item, Identity]] = deque()  # Read, but not yet looked up in the journal.
        self._look_ups: asyncio.Task[None] | None = None

    def resume(self) -> None:
        if self._resumed is not None:
            self.wake()
        elif self._task is None and self._buffer.is_reading:
            self._task = asyncio.ensure_future(self._run())
            self._task.add_done_callback(self._ended)

    def wake(self) -> None:
        if (resumed := self._resumed) is not None:
            self._resumed = None
            set_unless_done(resumed)

    def stop(self) -> None:
        if task := self._task:
            with suppress(RuntimeError):  # The loop has closed.
                task.get_loop().call_soon_threadsafe(task.cancel)

    async def _run(self) -> None:
        buffer = self._buffer
        if buffer.journal is not None:
            await asyncio.to_thread(buffer.journal.open)
        watcher = asyncio.ensure_future(self._watch_for_pauses()) if self._watches_for_pauses else None
        try:
            try:
                is_all_read = await self._read()
            except Exception:
                await self._finish_look_ups()  # The items before one that raises still run.
                raise
            await self._finish_look_ups()
        finally:
            for helper in filter(None, (self._look_ups, watcher)):
                helper.cancel()
        if is_all_read:
            buffer.note_end_of_items()

    async def _watch_for_pauses(self) -> None:
        while True:
            before = self._items_read
            await asyncio.sleep(_PAUSE)
            if self._items_read == before and self._is_awaiting_item:
                self._buffer.note_pause()

    async def _read(self) -> bool:
        """Returns whether it came to the end of the items."""
        buffer = self._buffer
        items: Any = self._items
        loop = asyncio.get_running_loop()
        is_async = isinstance(items, AsyncIterable)
        source: Any = aiter(items) if is_async else iter(items)
        journal = buffer.journal
        reads = 0
        while buffer.is_reading:
            if reads >= _READS_PER_TURN:
                reads = 0
                await asyncio.sleep(0)
            elif (room := min(buffer.room() - len(self._unchecked), _READS_PER_TURN)) <= 0:
                self._resumed = loop.create_future()
                reads = 0
                buffer.note_full()
                await self._resumed
            else:
                reads += room
                for _ in range(room):
                    self._is_awaiting_item = True
                    item = await anext(source, _END) if is_async else next(source, _END)
                    self._is_awaiting_item = False
                    self._items_read += 1
                    if item is _END or not buffer.is_reading:
                        return item is _END
                    if journal is None:
                        buffer.add(item, loop)
                    else:
                        self._unchecked.append((item, journal.identify(item)))
                        if self._look_ups is None:
                            self._look_ups = asyncio.ensure_future(self._look_up(journal, loop))
        return False

    async def _look_up(self, journal: StreamJournal, loop: object) -> None:
        """The items that are read during one trip to the journal share the next."""
        unchecked = self._unchecked
        try:
            while unchecked:
                identities = [identity for _, identity in unchecked]
                for entry in await asyncio.to_thread(list, map(journal.look_up, identities)):
                    if self._buffer.is_closed:
                        return
                    self._buffer.add(unchecked.popleft()[0], loop, entry)
        except Exception as error:
            self._buffer.stop_reading(error)
        finally:
            self._look_ups = None
            self._buffer.wake()

    async def _finish_look_ups(self) -> None:
        if self._look_ups is not None:
            await self._look_ups

    def _ended(self, task: "asyncio.Task[None]") -> None:
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if error is not None and self._buffer.is_reading:
            self._buffer.stop_reading(error)
        # The task here, on its loop (see `LoopRunner`); the source, as it may be a stream that this closes.
        self._task = None
        self._items = ()
        self._buffer.wake()


class _AsyncWakeup:
    """As `Wakeup`, for a coroutine: any thread may ring, and a ring that nobody waits for is kept."""

    def __init__(self) -> None:
        self._is_rung = False
        self._waiter: asyncio.Future[None] | None = None
        self._then: Callable[[], None] | None = None

    async def wait(self, then: Callable[[], None]) -> None:
        """A ring on the loop calls `then` too, so that what it wakes runs in the waiter's turn."""
        if self._waiter is not None:
            raise RuntimeError("a stream can have only one consumer at a time: read it in one loop")
        try:
            self._waiter = waiter = asyncio.get_running_loop().create_future()
            self._then = then
            if not self._is_rung:
                await waiter
        finally:
            self._is_rung = False
            self._waiter = None
            self._then = None

    def ring(self) -> None:
        if self._is_rung:
            return
        self._is_rung = True
        if (waiter := self._waiter) is None:
            return
        if running_loop() is waiter.get_loop():
            set_unless_done(waiter)
            if self._then is not None:
                self._then()
        else:
            with suppress(RuntimeError):  # The loop has closed.
                waiter.get_loop().call_soon_threadsafe(set_unless_done, waiter)
