"""What `stream` returns."""

import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from .._engine.task import Task
from .._support.wakeup import Wakeup
from .batches import buffer_for
from .buffer import Buffer
from .ctrl_c import PostponedCtrlC, interrupt_when_freed
from .settings import StreamSettings

Item = TypeVar("Item")
T = TypeVar("T")

_END: Any = object()


class Stream(Generic[Item, T]):
    """An iterator of `(item, task)`, and a context manager that closes it."""

    def __init__(self, settings: StreamSettings, items: Iterator[Item]) -> None:
        self._queue = settings.queue
        self._reader: _Reader[Item, T] = _Reader(settings, items)

    def __iter__(self) -> Iterator[tuple[Item, Task[T]]]:
        return _Loop(self)

    def __next__(self) -> tuple[Item, Task[T]]:
        try:
            return self._reader.next()
        finally:
            del self  # An error that is kept for later keeps this frame, which must not keep the stream open.

    def close(self) -> None:
        """Abort the tasks that this stream added and has not yielded. Raises a Ctrl-C that it was keeping."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._reader.close(error, is_deliberate=True):
            raise KeyboardInterrupt

    def __del__(self) -> None:
        """Leaving a `for` loop drops the stream, unless a variable holds it."""
        if not sys.is_finalizing() and hasattr(self, "_reader") and self._reader.close():
            interrupt_when_freed(self)


class _Loop(Generic[Item, T]):
    """One `for` loop over a stream. It is dropped when that loop is left, whoever still holds the stream."""

    def __init__(self, stream: Stream[Item, T]) -> None:
        self._stream = stream
        self._reader = stream._reader

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Item, Task[T]]:
        try:
            return self._reader.next()
        finally:
            del self  # As in `Stream`.

    def __del__(self) -> None:
        if not sys.is_finalizing() and self._reader.ctrl_c is not None and self._reader.close():
            interrupt_when_freed(self)


class _Reader(Generic[Item, T]):
    """Reads items and waits for results, on the consumer's own thread."""

    def __init__(self, settings: StreamSettings, items: Iterator[Item]) -> None:
        self.ctrl_c: PostponedCtrlC | None = None
        self._items = items
        self._wakeup = Wakeup()
        if settings.journal is not None:
            settings.journal.open()
        self._buffer: Buffer[Item, T] = buffer_for(settings, self._wakeup.ring)
        if settings.progress is not None:
            settings.progress.start()

    def next(self) -> tuple[Item, Task[T]]:
        journal = self._buffer.journal
        if journal is None:
            return self._next()
        journal.is_awaited = True
        try:
            return self._next()
        finally:
            journal.is_awaited = False

    def _next(self) -> tuple[Item, Task[T]]:
        try:
            try:
                pair = self._wait_for_next()
            except KeyboardInterrupt as interrupt:
                if self.ctrl_c is not None:
                    raise
                self.ctrl_c = PostponedCtrlC()
                self._buffer.stop_for_ctrl_c(interrupt)
                pair = self._wait_for_next()
            if pair is not None:
                return pair
            self._buffer.finish()
        except BaseException as error:
            self.close(error)
            raise
        self.close()
        raise StopIteration

    def close(self, cause: BaseException | None = None, *, is_deliberate: bool = False) -> bool:
        """Returns whether a Ctrl-C has yet to be raised."""
        buffer = self._buffer
        is_owed = self.ctrl_c is not None and self.ctrl_c.claim()
        buffer.close(cause, is_deliberate=is_deliberate)
        self._items = iter(())
        if buffer.journal is not None and not buffer.engine.lock.is_held_here():
            buffer.journal.wait_until_closed()
        return is_owed

    def _wait_for_next(self) -> tuple[Item, Task[T]] | None:
        buffer = self._buffer
        while True:
            # One read for each result keeps the queue fed; more only while there is nothing to yield.
            buffer.refill()
            if buffer.journal is not None:
                buffer.journal.note_alterations()
            if has_read := buffer.room() > 0:
                self._read()
            if (pair := buffer.take()) is not None or buffer.is_over():
                return pair
            if not has_read:
                buffer.engine.waits.block(buffer.awaited, self._wakeup.wait, buffer.can_go_on, None)

    def _read(self) -> None:
        buffer = self._buffer
        journal = self._buffer.journal
        try:
            item = next(self._items, _END)
            if item is _END:
                buffer.note_end_of_items()
            else:
                buffer.add(item, None, None if journal is None else journal.look_up(journal.identify(item)))
        except Exception as error:
            buffer.stop_reading(error)
