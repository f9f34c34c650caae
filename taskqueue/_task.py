"""`Task`, the future that the queue hands back."""

import asyncio
import builtins
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, InvalidStateError, TimeoutError
from contextlib import suppress
from types import FunctionType
from typing import Any, Final, NoReturn, Protocol, TypeVar

from ._log import logger
from ._safety.deadlock import Goal
from ._safety.interrupts import call_each
from ._scheduling.job import Attempt, Job
from ._waiters import Waitable, Waited

T = TypeVar("T")

UNSETTLED: Final = 0
RETURNED: Final = 1
RAISED: Final = 2
CANCELLED: Final = 3


class Blocker(Waited, Protocol):
    def wait_for(self, task: "Task[Any]", timeout: float | None) -> None: ...

    def check_await(self, goal: Goal) -> None: ...


class Owner(Protocol):
    """The queue, as a task sees it. Its lock guards the task, which has none of its own."""

    @property
    def blocking(self) -> Blocker: ...

    def cancel(self, task: "Task[Any]", reason: object, *, force: bool) -> None: ...

    def read(self, look: Callable[..., T], *args: Any) -> T: ...


class Task(Waitable[T]):
    """A `concurrent.futures.Future` that can also be awaited, and cancelled with a reason."""

    def __init__(self, owner: Owner, job: Job | None = None) -> None:
        self._owner = owner
        self._job = job
        self._status: int = UNSETTLED
        self._value: Any = None  # The result, the `Raised`, or the reason for cancelling.
        self._callbacks: list[Callable[[Any], object]] | None = None
        self._sleepers: tuple[threading.Lock, ...] = ()

    def result(self, timeout: float | None = None) -> T:
        """Wait for the task, and return its value or raise its exception.

        Raises:
            concurrent.futures.CancelledError: It was cancelled. The reason, if any, is the argument.
            concurrent.futures.TimeoutError: `timeout` seconds passed. The task goes on.
            DeadlockError: There is no timeout, and the wait could never end.
        """
        if self._status != RETURNED:
            self._wait_for_outcome(timeout)
            if self._status == RAISED:
                try:
                    raise self._value.read()
                finally:
                    del self  # The traceback keeps this frame, and must not keep the task.
        return self._value  # type: ignore[no-any-return]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the task, and return its exception or `None`. Raises as `result` does."""
        if self._status != RETURNED:
            self._wait_for_outcome(timeout)
        if self._status == RETURNED:
            return None
        error: BaseException = self._value.read()
        if isinstance(error, StopIteration) and sys._getframe(1).f_globals["__name__"] == "asyncio.futures":
            # `wrap_future` is asking, and would hang on 3.10 and 3.11: no asyncio future can hold this.
            error, cause = RuntimeError("the task raised StopIteration"), error
            error.__cause__ = cause
        return error

    def cancel(self, reason: object = None) -> bool:
        """Remove a waiting task, or cancel a running coroutine. Returns whether the task is cancelled.

        A task that is running on a thread is left alone; see `abort`.
        """
        if self._status == UNSETTLED:
            self._owner.cancel(self, reason, force=False)
        return self._status == CANCELLED

    def abort(self, reason: object = None) -> bool:
        """Cancel the task even if it is running. Returns whether the task is cancelled.

        A thread cannot be stopped: its `current().signal` is set, it keeps its slot until it
        returns, and what it returns is dropped.
        """
        if self._status == UNSETTLED:
            self._owner.cancel(self, reason, force=True)
        return self._status == CANCELLED

    @property
    def cancel_reason(self) -> Any:
        """The reason that the task was cancelled with, or `None`."""
        return self._value if self._status == CANCELLED else None

    def cancelled(self) -> bool:
        return self._status == CANCELLED

    def done(self) -> bool:
        return self._status != UNSETTLED

    def running(self) -> bool:
        job = self._job
        return job is not None and type(job.place) is Attempt

    def add_done_callback(self, fn: Callable[["Task[T]"], object]) -> None:
        """Call `fn(task)` when the task is done, or now if it is. What it raises is logged."""
        if type(fn) is FunctionType and fn.__module__ == "asyncio.tasks":
            fn = _OnLoop(fn)
        if not self._owner.read(self._enlist, fn, sys.maxsize):
            call_each([fn], self)

    def remove_done_callback(self, fn: Callable[["Task[T]"], object]) -> int:
        """Take back a callback of a task that is not done. Returns how often it had been added."""
        callbacks = list(self._callbacks or ())  # Comparing them may run the user's code.
        return self._owner.read(self._discharge, [callback for callback in callbacks if callback == fn])

    def __await__(self) -> Generator[Any, None, T]:
        if self._status == RETURNED:
            return self._value  # type: ignore[no-any-return]
        self._owner.blocking.check_await(self._goal())
        try:
            return (yield from asyncio.wrap_future(self))
        except asyncio.CancelledError as cancelled:
            if self._status == CANCELLED and self._value is not None and not cancelled.args:
                cancelled.args = (self._value,)
            self.abort(*cancelled.args[:1])
            raise
        except builtins.TimeoutError:
            if not self._is_copied_by_asyncio():
                raise
        return self.result()

    def __repr__(self) -> str:
        states = ("running" if self.running() else "pending", "finished", "failed", "cancelled")
        return f"<Task at {id(self):#x} state={states[self._status]}>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidStateError("only its queue settles a Task; use cancel() or abort()")

    set_result = set_exception = set_running_or_notify_cancel = _refuse

    # The queue's side

    def _settle(self, status: int, value: object) -> bool:
        """Under the lock. Returns whether `_run_callbacks` has work to do once it is let go."""
        self._value = value
        self._status = status
        self._job = None
        for sleeper in self._sleepers:
            sleeper.release()
        return self._callbacks is not None

    def _run_callbacks(self) -> None:
        callbacks, self._callbacks = self._callbacks, None
        call_each(callbacks or (), self)

    def _call_first(self, callback: Any) -> None:
        if not self._owner.read(self._enlist, callback, 0):
            callback(self)

    def _enlist(self, callback: Callable[[Any], object], position: int) -> bool:
        if self._status != UNSETTLED:
            return False
        if self._callbacks is None:
            self._callbacks = [callback]
        else:
            self._callbacks.insert(position, callback)
        return True

    def _discharge(self, callbacks: list[Callable[[Any], object]]) -> int:
        if self._status != UNSETTLED or not self._callbacks:
            return 0
        before, unwanted = self._callbacks, set(map(id, callbacks))
        self._callbacks = [callback for callback in before if id(callback) not in unwanted]
        return len(before) - len(self._callbacks)

    def _is_copied_by_asyncio(self) -> bool:
        """On Python 3.11 and 3.12, `wrap_future` swaps this error for one with no traceback or cause."""
        return self._status == RAISED and self._value.kind is builtins.TimeoutError

    def _waited(self) -> Waited:
        return self._owner.blocking

    def _has_failed(self) -> bool:
        return self._status == RAISED

    def _goal(self) -> Goal:
        return [self._job]

    def _wait_for_outcome(self, timeout: float | None) -> None:
        if self._status == UNSETTLED:
            self._owner.blocking.wait_for(self, timeout)
        if self._status == UNSETTLED:
            raise TimeoutError
        if self._status == CANCELLED:
            raise CancelledError() if self._value is None else CancelledError(self._value)

    def _wait(self, timeout: float | None) -> bool:
        self._owner.blocking.wait_for(self, timeout)
        return self._status != UNSETTLED


class _OnLoop:
    """A callback of `asyncio.wait`, which takes any awaitable for a future of its own loop."""

    def __init__(self, callback: Callable[[Any], object]) -> None:
        self._callback = callback
        self._loop = asyncio.get_running_loop()

    def __call__(self, task: Task[Any]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._callback, task)

    def __eq__(self, other: object) -> bool:
        return other is self._callback


class Latch(Task[Any]):
    """A future with no job behind it: the queue becoming idle, room in it, or a signal.

    The latch for room gives `False` if its task was turned away.
    """

    def __init__(self, owner: Owner, awaits: Goal, *, heeds_failure: bool = False) -> None:
        super().__init__(owner)
        self.heeds_failure = heeds_failure
        self._awaits = awaits

    def _goal(self) -> Goal:
        return self._awaits


class Raised:
    """A task's exception. Only the task refers to this, so it can report a failure that nobody read."""

    __slots__ = ("_error", "_traceback", "_unread")

    def __init__(self, error: BaseException, unread: tuple[str, str] | None = None) -> None:
        self._error = error
        self._traceback = error.__traceback__
        self._unread = unread  # The names of the queue and the function.

    @property
    def kind(self) -> type[BaseException]:
        return type(self._error)

    def read(self) -> BaseException:
        self._unread = None
        return self._error.with_traceback(self._traceback)  # Or it would grow with each raise.

    def __del__(self) -> None:
        if self._unread is not None:
            logger.error(
                "%r: task %s failed, and nobody read its result", *self._unread, exc_info=self._error
            )
