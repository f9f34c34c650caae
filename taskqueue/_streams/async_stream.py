"""What `stream_async` returns."""

import asyncio
import sys
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import suppress
from itertools import takewhile
from types import TracebackType
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from .._engine.task import Task
from .._support.compat import running_loop
from .._support.wakeup import set_unless_done
from .batches import buffer_for
from .buffer import Buffer
from .journal.journal import Entry, StreamJournal
from .options import Item
from .settings import StreamSettings

T = TypeVar("T")

_END = object()
_PAUSE = 0.04  # Seconds. A batch that is not full goes after one or two of these with no new item.
_READS_PER_TURN = 1000  # Then the loop's other work gets a turn.


class AsyncStream(AsyncIterator[tuple[Item, Task[T]]], Generic[Item, T]):
    """An async iterator of `(item, task)`, and an async context manager that closes it."""

    def __init__(
        self, queue: object, settings: StreamSettings, items: Iterable[Item] | AsyncIterable[Item]
    ) -> None:
        self._queue = queue  # A queue that is dropped shuts down.
        self._wakeup = _AsyncWakeup()
        self._buffer = buffer_for(settings, self._wakeup.ring)
        self._reader = _Reader(self._buffer, items, self._wakeup.may_read)

    async def __anext__(self) -> tuple[Item, Task[T]]:
        buffer = self._buffer
        reader = self._reader
        try:
            if reader.task is None and buffer.is_reading:
                reader.start()
            while True:
                buffer.is_awaited = True
                buffer.refill()
                self._wakeup.may_read.set()
                if (pair := buffer.take()) is not None:
                    return pair
                if buffer.is_over():
                    break
                await self._wakeup.wait()
        finally:
            buffer.is_awaited = False
            del self  # A traceback keeps this frame, which must not keep the stream open.
        try:
            buffer.finish()
        finally:
            await reader.aclose()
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
        await self._reader.aclose()

    def __del__(self) -> None:
        """Leaving an `async for` loop drops the stream, unless a variable holds it."""
        if not sys.is_finalizing() and hasattr(self, "_reader"):
            self._buffer.close()
            self._reader.cancel()


class _Reader:
    """Reads items in a task of its own, so that a slow source holds back no result."""

    def __init__(self, buffer: Buffer, items: Any, may_read: asyncio.Event) -> None:
        self.task: asyncio.Task[None] | None = None
        self._buffer = buffer
        self._items = items
        self._may_read = may_read
        self._reads = 0
        self._is_awaiting_item = False
        self._unchecked: deque[tuple[object, Entry]] = deque()  # Not yet looked up in the journal.
        self._look_ups: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._buffer.loop = asyncio.get_running_loop()
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(self._ended)

    def cancel(self) -> None:
        """Any thread may call it, as the stream may be dropped anywhere."""
        for task in filter(None, (self.task, self._look_ups)):
            with suppress(RuntimeError):  # The loop has closed.
                task.get_loop().call_soon_threadsafe(task.cancel)

    async def aclose(self) -> None:
        self.cancel()
        if self._buffer.journal is not None:
            await asyncio.to_thread(self._buffer.journal.wait_until_closed)

    async def _run(self) -> None:
        if self._buffer.journal is not None:
            await asyncio.to_thread(self._buffer.journal.open)
        try:
            is_all_read = await self._read()
        finally:
            if self._look_ups is not None:  # Even if the source has raised, the items before that still run.
                await self._look_ups
        if is_all_read:
            self._buffer.note_end_of_items()

    async def _read(self) -> bool:
        """Returns whether it came to the end of the items."""
        buffer = self._buffer
        is_async = isinstance(self._items, AsyncIterable)
        source: Any = aiter(self._items) if is_async else iter(self._items)
        if is_async and buffer.settings.batch is not None:
            self._watch_for_pause(self._reads)
        reads_this_turn = 0
        while buffer.is_reading:
            room = buffer.room() - len(self._unchecked)
            if room <= 0:
                self._may_read.clear()
                buffer.note_full()
                await self._may_read.wait()
                reads_this_turn = 0  # A needless turn would put the reader out of step with the consumer.
            for _ in range(room):
                self._is_awaiting_item = True
                item = await anext(source, _END) if is_async else next(source, _END)
                self._is_awaiting_item = False
                if item is _END or not buffer.is_reading:
                    return item is _END
                if buffer.journal is None:
                    buffer.add(item, None)
                else:
                    self._unchecked.append((item, buffer.journal.identify(item)))
                    if self._look_ups is None:
                        self._look_ups = asyncio.create_task(self._look_up(buffer.journal))
                self._reads += 1
                reads_this_turn += 1
                if reads_this_turn % _READS_PER_TURN == 0:
                    await asyncio.sleep(0)
                    break
        return False

    def _watch_for_pause(self, reads_before: int) -> None:
        if self._is_awaiting_item and self._reads == reads_before:
            self._buffer.note_pause()
        if self._buffer.is_reading:
            asyncio.get_running_loop().call_later(_PAUSE, self._watch_for_pause, self._reads)

    async def _look_up(self, journal: StreamJournal) -> None:
        """The items that are read during one trip to the journal share the next."""
        try:
            while self._unchecked and not self._buffer.is_closed:
                entries = [entry for _, entry in self._unchecked]
                found: list[Entry] = []
                try:
                    await asyncio.to_thread(found.extend, map(journal.look_up, entries))
                except asyncio.CancelledError:
                    found = []  # The loop is ending, and nothing more may start.
                    raise
                finally:  # If an item is refused, those before it still run.
                    for entry in takewhile(lambda _: not self._buffer.is_closed, found):
                        self._buffer.add(self._unchecked.popleft()[0], entry)
        except Exception as error:
            self._buffer.stop_reading(error)
        finally:
            self._look_ups = None
            self._buffer.wake()

    def _ended(self, task: "asyncio.Task[None]") -> None:
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if error is not None and self._buffer.is_reading:
            self._buffer.stop_reading(error)
        self.task = None  # Free-threaded Python needs a task to be freed on its loop's own thread.
        self._items = ()  # The source may be another stream, which is closed by being dropped.
        self._buffer.wake()


class _AsyncWakeup:
    """As `Wakeup`, for a coroutine: any thread may ring, and a ring that nobody waits for is kept."""

    def __init__(self) -> None:
        self.may_read = asyncio.Event()  # It has the reader look for room again.
        self._is_rung = False
        self._waiter: asyncio.Future[None] | None = None

    async def wait(self) -> None:
        if self._waiter is not None:
            raise RuntimeError("a stream can have only one consumer at a time: read it in one loop")
        try:
            self._waiter = asyncio.get_running_loop().create_future()
            if not self._is_rung:
                await self._waiter
        finally:
            self._is_rung = False
            self._waiter = None

    def ring(self) -> None:
        if self._is_rung:
            return
        self._is_rung = True
        if (waiter := self._waiter) is None:
            return
        if running_loop() is waiter.get_loop():
            set_unless_done(waiter)
            self.may_read.set()  # The reader runs in the consumer's turn, or the slots would idle for one.
        else:
            with suppress(RuntimeError):  # The loop has closed.
                waiter.get_loop().call_soon_threadsafe(set_unless_done, waiter)
