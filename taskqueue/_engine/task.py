"""`Task`, the future that the queue hands back."""

import asyncio
import builtins
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future, InvalidStateError, TimeoutError
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NoReturn, Protocol, TypeVar

from .._scheduling.deadlock import Goal
from .._scheduling.job import Job
from .._scheduling.states import CANCELLED, HOLDING_A_SLOT, RAISED, RETURNED, UNSETTLED
from .._support.compat import LeanFuture, WaitListener, callbacks_of, running_loop
from .._support.interrupts import call_each
from .._support.log import log_failure, name_of
from .._values.errors import GaveUp
from .lock import call_outside_locks

T = TypeVar("T")


class Waits(WaitListener, Protocol):
    def wait_for(self, task: "Task[Any]", timeout: float | None) -> None: ...

    def note_await_of_idle(self) -> None: ...


class OwningQueue(Protocol):
    """The queue, as a task sees it. Its lock guards the task, which has none of its own."""

    name: str
    read: Callable[..., Any]
    to_wake: list[threading.Lock]  # These are released as the queue's lock is let go.

    @property
    def waits(self) -> Waits: ...

    def cancel(self, task: "Task[Any]", reason: object, *, force: bool) -> None: ...


class Task(LeanFuture[T]):
    """A `concurrent.futures.Future` that can also be awaited, and cancelled with a reason."""

    __slots__ = ("_attempts", "_callbacks", "_job", "_owner", "_sleepers", "_status", "_value")
    _value: Any  # The result, the `Raised`, or the reason for cancelling.
    _attempts: int
    reused = False  # Its result came from a journal.

    def __init__(self, owner: OwningQueue, job: Job | None = None) -> None:
        self._owner = owner
        self._job = job
        self._status: int = UNSETTLED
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
        return None if self._status == RETURNED else self._value.read()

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

    @property
    def attempts(self) -> int:
        """How often the task has been started so far."""
        job = self._job
        attempt = job.attempt if job else None
        return attempt.number if attempt else getattr(self, "_attempts", 0)

    def cancelled(self) -> bool:
        return self._status == CANCELLED

    def done(self) -> bool:
        return self._status != UNSETTLED

    def running(self) -> bool:
        job = self._job
        return job is not None and job.state in HOLDING_A_SLOT

    def add_done_callback(self, fn: Callable[["Task[T]"], object]) -> None:
        """Call `fn(task)` when the task is done, or now if it is. What it raises is logged."""
        if type(fn) is FunctionType:
            if fn.__module__ == "asyncio.futures":
                fn = MethodType(_call_with_standard_future, fn)
            elif fn.__module__ == "asyncio.tasks":
                fn = _CalledOnLoop(fn)
        if not self._owner.read(self._add_callback, fn, sys.maxsize):
            call_each([fn], self)

    def remove_done_callback(self, fn: Callable[["Task[T]"], object]) -> int:
        """Take back a callback of a task that is not done. Returns how often it had been added."""
        callbacks = list(self._callbacks or ())  # Comparing them may run the user's code.
        removed: int = self._owner.read(self._remove_callbacks, [it for it in callbacks if it == fn])
        return removed

    def __await__(self) -> Generator[Any, None, T]:
        if self._status == RETURNED:
            return self._value  # type: ignore[no-any-return]
        try:
            return (yield from asyncio.wrap_future(self))
        except asyncio.CancelledError as cancelled:
            if self._status == CANCELLED and self._value is not None and not cancelled.args:
                cancelled.args = (self._value,)
            self.abort(*cancelled.args[:1])
            raise
        except builtins.TimeoutError:
            if not self._has_plain_timeout_error():
                raise
        return self.result()

    def __repr__(self) -> str:
        states = ("running" if self.running() else "pending", "finished", "failed", "cancelled")
        return f"<Task at {id(self):#x} state={states[self._status]}>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidStateError("only its queue settles a Task; use cancel() or abort()")

    set_result = set_exception = set_running_or_notify_cancel = _refuse

    # The queue's side

    def _settle(self, status: int, value: Any, is_logged: bool = False) -> Callable[[], object] | None:
        if self._status == UNSETTLED:
            job = self._job
            if job is not None and job.attempt is not None:
                self._attempts = job.attempt.number
            if status == RAISED:
                is_logged |= issubclass(type(value), GaveUp)  # Also where a task passes on its request's.
                unread = None if is_logged or job is None else (self._owner.name, name_of(job.fn))
                value = Raised(value, unread)
            self._value = value
            self._status = status
            self._job = None
        if self._sleepers:
            self._owner.to_wake += self._sleepers
        # An unread failure is logged when its task is freed, which must not happen under the lock.
        return self._run_callbacks if self._callbacks is not None or status == RAISED else None

    def _is_awaited(self) -> bool:
        return bool(self._sleepers or self._callbacks)

    def _run_callbacks(self) -> None:
        callbacks = self._callbacks
        self._callbacks = None
        call_each(callbacks or (), self)

    def _call_first(self, callback: Any) -> None:
        if not self._owner.read(self._add_callback, callback, 0):
            callback(self)

    def _add_callback(self, callback: Callable[[Any], object], position: int) -> bool:
        if self._status != UNSETTLED:
            return False
        if self._callbacks is None:
            self._callbacks = [callback]
        else:
            self._callbacks.insert(position, callback)
        return True

    def _remove_callbacks(self, callbacks: list[Callable[[Any], object]]) -> int:
        if self._status != UNSETTLED or not self._callbacks:
            return 0
        before = self._callbacks
        unwanted = set(map(id, callbacks))
        self._callbacks = [callback for callback in before if id(callback) not in unwanted]
        return len(before) - len(self._callbacks)

    def _has_plain_timeout_error(self) -> bool:
        """On Python 3.11 and 3.12, `wrap_future` swaps this error for one with no traceback or cause."""
        return self._status == RAISED and self._value.kind is builtins.TimeoutError

    def _wait_listener(self) -> WaitListener:
        return self._owner.waits

    def _has_failed(self) -> bool:
        return self._status == RAISED

    def _goal(self) -> Goal:
        return [self._job]

    def _wait_for_outcome(self, timeout: float | None) -> None:
        if self._status == UNSETTLED:
            self._owner.waits.wait_for(self, timeout)
        if self._status == UNSETTLED:
            raise TimeoutError
        if self._status == CANCELLED:
            raise CancelledError() if self._value is None else CancelledError(self._value)

    def _wait(self, timeout: float | None) -> bool:
        self._owner.waits.wait_for(self, timeout)
        return self._status != UNSETTLED


class Latch(Task[Any]):
    """A future with no job behind it: the queue becoming idle, room for a blocked job, or a signal."""

    def __init__(self, owner: OwningQueue, goal: Goal) -> None:
        super().__init__(owner)
        self._awaited = goal

    def __await__(self) -> Generator[Any, None, Any]:
        if self._awaited == "idle" and not self.done():
            self._owner.waits.note_await_of_idle()
        return super().__await__()

    def _goal(self) -> Goal:
        return self._awaited


class Raised:
    """A task's exception. Only the task refers to this, so it can report a failure that nobody read."""

    __slots__ = ("_error", "_traceback", "_unread")

    def __init__(self, error: BaseException, unread: tuple[str, str] | None) -> None:
        self._unread = unread  # The names of the queue and the function.
        self._error = error
        self._traceback = error.__traceback__

    @property
    def kind(self) -> type[BaseException]:
        return type(self._error)

    def read(self) -> BaseException:
        self._unread = None
        return self._error.with_traceback(self._traceback)  # Or it would grow with each raise.

    def __del__(self) -> None:
        if unread := getattr(self, "_unread", None):
            message = "{!r}: task {} failed, and nobody read its result".format(*unread)
            # Another thread may hold the lock of the log's handler, and be waiting for that of a queue.
            call_outside_locks(partial(log_failure, message, self._error))


# From a `Task` to asyncio


class HiddenTask(Task[T]):
    """A task whose caller sees only an asyncio future.

    `wrap_future` passes a cancel on to the task. The outcome takes a shorter way back than its own, which
    writes to the loop's wake-up socket even from the loop's thread, and spoils a `TimeoutError`.
    """

    __slots__ = ("_future", "_loop")

    def __init__(self, owner: OwningQueue, job: Job) -> None:
        Task.__init__(self, owner, job)
        self._loop: asyncio.AbstractEventLoop = job.loop
        self._future: asyncio.Future[T] | None = None

    def wrap(self) -> asyncio.Future[T]:
        """Call it on the loop, once the queue has taken the task."""
        self._future = future = asyncio.wrap_future(self, loop=self._loop)
        if self._status != UNSETTLED:
            self._deliver()
        return future

    def add_done_callback(self, fn: Callable[[Task[T]], object]) -> None:
        """Only `wrap_future` asks, for its way back."""

    def _settle(self, status: int, value: Any, is_logged: bool = False) -> Callable[[], object] | None:
        Task._settle(self, status, value, is_logged)
        if self._status == RAISED or running_loop() is not self._loop:
            return self._deliver  # An error may be the user's code, and the loop's socket may block.
        self._deliver()
        return None

    def _is_awaited(self) -> bool:
        return len(callbacks_of(self._future)) > 1  # The first is that of `wrap_future`.

    def _deliver(self) -> None:
        future = self._future
        if running_loop() is not self._loop:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._deliver)
        elif future is None or future.done():
            pass
        elif self._status == RETURNED:
            future.set_result(self._value)
        elif self._status == CANCELLED:
            future.cancel()
        else:
            future.set_exception(_fit_for_asyncio(self._value.read()))


def _fit_for_asyncio(error: BaseException) -> BaseException:
    if isinstance(error, CancelledError):
        return asyncio.CancelledError(*error.args)
    if not isinstance(error, StopIteration):
        return error
    replacement = RuntimeError("the task raised StopIteration, which asyncio cannot pass on: catch it there")
    replacement.__cause__ = error
    return replacement


def _call_with_standard_future(callback: Callable[[Any], object], task: Task[Any]) -> None:
    """`wrap_future` reads a future differently in each Python, and hangs if that fails. So it gets a copy."""
    copy: Future[Any] = Future()
    if task.cancelled():
        copy.cancel()
    elif (error := task.exception()) is None:
        copy.set_result(task.result())
    else:
        copy.set_exception(_fit_for_asyncio(error))
    with suppress(RuntimeError):  # It looks whether the loop is closed, but that can happen just after.
        callback(copy)


class _CalledOnLoop:
    """A callback of `asyncio.wait`, which takes any awaitable for a future of its own loop."""

    def __init__(self, callback: Callable[[Any], object]) -> None:
        self._callback = callback
        self._loop = asyncio.get_running_loop()

    def __call__(self, task: Task[Any]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._callback, task)

    def __eq__(self, other: object) -> bool:
        return other is self._callback
