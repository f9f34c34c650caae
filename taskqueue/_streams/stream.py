"""What `stream` returns."""

import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from .._engine.task import Task
from .._support.wakeup import Wakeup
from .batches import buffer_for
from .ctrl_c import PostponedCtrlC, interrupt_when_freed
from .options import Item
from .settings import StreamSettings

T = TypeVar("T")

_END = object()


class _Results(Iterator[tuple[Item, Task[T]]]):
    _reader: "_Reader"

    def __next__(self) -> tuple[Item, Task[T]]:
        try:
            return self._reader.next()
        finally:
            del self  # An error that is kept for later keeps this frame, which must not keep the stream open.


class Stream(_Results[Item, T], Generic[Item, T]):
    """An iterator of `(item, task)`, and a context manager that closes it."""

    def __init__(self, queue: object, settings: StreamSettings, items: Iterator[Item]) -> None:
        self._queue = queue  # A queue that is dropped shuts down.
        self._reader = _Reader(settings, items)

    def __iter__(self) -> Iterator[tuple[Item, Task[T]]]:
        return _Loop(self)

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


class _Loop(_Results[Item, T], Generic[Item, T]):
    """One `for` loop over a stream. It is dropped when that loop is left, whoever still holds the stream."""

    def __init__(self, stream: Stream[Item, T]) -> None:
        self._stream = stream
        self._reader = stream._reader

    def __del__(self) -> None:
        if not sys.is_finalizing() and self._reader.ctrl_c is not None and self._reader.close():
            interrupt_when_freed(self)


class _Reader:
    """Reads items and waits for results, on the consumer's own thread."""

    def __init__(self, settings: StreamSettings, items: Iterator[object]) -> None:
        self.ctrl_c: PostponedCtrlC | None = None
        self._items = items
        self._wakeup = Wakeup()
        self._journal = settings.journal
        try:
            if self._journal is not None:
                self._journal.open()
            self._buffer = buffer_for(settings, self._wakeup.ring)
        except BaseException:
            if self._journal is not None:  # Nobody else could close it, so its file would stay locked.
                self._journal.close(may_look=False, was_idle=False)
            raise

    def next(self) -> tuple[Any, Task[Any]]:
        try:
            self._buffer.is_awaited = True
            try:
                return self._wait_for_next()
            except KeyboardInterrupt as interrupt:
                if self.ctrl_c is not None:
                    raise
                self.ctrl_c = PostponedCtrlC()
                self._buffer.stop_for_ctrl_c(interrupt)
                return self._wait_for_next()
        except BaseException as error:
            self.close(error)
            raise
        finally:
            self._buffer.is_awaited = False

    def close(self, cause: BaseException | None = None, *, is_deliberate: bool = False) -> bool:
        """Returns whether a Ctrl-C has yet to be raised."""
        is_owed = self.ctrl_c is not None and self.ctrl_c.claim()
        is_second_ctrl_c = self.ctrl_c is not None and not is_owed
        try:
            # If the consumer is still waiting for a result, it is not the one who leaves.
            if self._journal is not None and not (self._buffer.is_awaited or is_second_ctrl_c):
                self._buffer.store_running_tasks()
        except KeyboardInterrupt:
            is_owed = True
        self._buffer.close(cause, is_deliberate=is_deliberate)
        self._items = iter(())
        if self._journal is not None and not self._buffer.engine.lock.is_held_here():
            self._journal.wait_until_closed()
        return is_owed

    def _wait_for_next(self) -> tuple[Any, Task[Any]]:
        buffer = self._buffer
        while True:
            buffer.refill()
            # One read for each result keeps the queue fed; more only while there is nothing to yield.
            if has_read := buffer.room() > 0:
                self._read()
            if (pair := buffer.take()) is not None:
                return pair
            if buffer.is_over():
                buffer.finish()
                raise StopIteration
            if not has_read:
                buffer.engine.waits.block(buffer.awaited, self._wakeup.wait, buffer.can_go_on, None)

    def _read(self) -> None:
        journal = self._journal
        try:
            item = next(self._items, _END)
            if item is _END:
                self._buffer.note_end_of_items()
            else:
                self._buffer.add(item, None if journal is None else journal.look_up(journal.identify(item)))
        except Exception as error:
            self._buffer.stop_reading(error)
