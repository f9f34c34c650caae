"""What `stream` and `stream_async` share."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .. import _checks as checks
from .._engine import Engine
from .._log import logger
from .._scheduling import controls
from .._task import Task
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

    def awaited_tasks(self) -> list[Task[T]]:
        """Those of which any one would give a result."""
        tasks = list(self.items)  # In one step, as another thread may be asking.
        return tasks[:1] if self._ordered else tasks

    def awaited(self) -> list[Any]:
        return [task._job for task in self.awaited_tasks()]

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
        if tasks and not self.engine.lock.is_inherited:
            jobs = [job for task in tasks if (job := task._job) is not None]
            self.engine.lock.run(controls.cancel_all, self.engine.scheduler, jobs, "its stream was closed")
            self._in_turn.clear()
            if not quietly:
                logger.warning("%r: a stream was cut short; %d item(s) dropped", self.engine.name, len(tasks))

    def finish(self) -> None:
        self.close(quietly=True)
        error, self.error = self.error, None
        if error is not None:
            raise error

    def _task_done(self, task: Task[T]) -> None:
        if progress := self._progress:
            progress.count(task)
        if not self._ordered:
            self._in_turn.append(task)
        self.wake()


class Closing(Generic[Item, T]):
    _batch: Batch[Item, T]
    is_excused = False  # It fed a stream that was left on purpose.

    def _close(self, *, quietly: bool) -> None:
        self._batch.close(quietly=quietly)

    def __del__(self) -> None:
        """Leaving a `for` loop drops the iterator."""
        if not sys.is_finalizing() and hasattr(self, "_batch"):
            self._close(quietly=self.is_excused)


class End:
    pass


END = End()


def never_silent(error: BaseException) -> BaseException:
    """These two, raised from our `__next__`, would pass for the end of the items."""
    if not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    replacement = RuntimeError(f"adding an item raised {type(error).__name__}")
    replacement.__cause__ = error
    return replacement
