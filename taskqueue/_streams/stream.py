"""What `stream` returns."""

from collections.abc import Callable, Iterator
from types import TracebackType
from typing import TypeVar

from typing_extensions import Self

from .._task import Task
from .._wakeup import Wakeup
from .buffer import END, Batch, Closing, End, never_silent

Item = TypeVar("Item")
T = TypeVar("T")


class Stream(Closing[Item, T]):
    """An iterator of `(item, task)`, and a context manager that closes it."""

    def __init__(self, batch: Batch[Item, T], items: Iterator[Item], put: Callable[[Item], Task[T]]) -> None:
        self._batch = batch
        self._items = items
        self._put = put
        self._wakeup = Wakeup()
        batch.wake = self._wakeup.ring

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
                    batch.engine.waits.block(batch.awaited, self._wakeup.wait, batch.has_result, None)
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
            item = next(self._items, END)
            if isinstance(item, End):
                self._batch.stop_reading()
            else:
                self._batch.track(item, self._put(item))
        except Exception as error:
            self._batch.stop_reading(never_silent(error))
