"""Every way to add work. A queue and its `options` views share them."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import (
    AsyncIterable,
    Awaitable,
    Callable,
    Coroutine,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
)
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, ParamSpec, TypedDict, TypeVar, cast, overload

from .._engine.engine import Engine
from .._engine.options import Options, nested
from .._engine.task import HiddenTask, Latch, Task
from .._limits.interface import ONE_START
from .._runners.running import enclosing, get_running
from .._scheduling.job import EMPTY_CONTEXT, NO_KEYWORDS, Job
from .._scheduling.terms import Terms
from .._support import checks
from .._support.checks import Duration, is_async
from .._support.compat import running_loop
from .._values.retry import Retry
from .slot import Slot, a_block

if TYPE_CHECKING:  # Streams and their journal, `map` and `wrap` are loaded when they are first used.
    from typing_extensions import Unpack

    from .._streams.async_stream import AsyncStream
    from .._streams.options import StreamOptions
    from .._streams.stream import Stream
    from .._values.error_rules import Errors

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")
Function = TypeVar("Function", bound=Callable[..., Any])


class TaskOptions(TypedDict, total=False):
    priority: float | Callable[..., float]
    cost: float | Mapping[str, float] | Callable[..., float | Mapping[str, float]]
    key: Hashable | Callable[..., Hashable]
    retry: int | Retry
    timeout: Duration | None
    deadline: Duration | None
    idempotent: bool | None
    rerun: bool | None


class Submitter:
    _engine: Engine

    def _use(self, options: Options) -> None:
        self._options = options
        self._shared_options = options.fixed if options.are_the_same_for_all else None
        # These stand for the shared ones in `slot` and `fire`, and are made when first needed.
        self._slot_options: Terms | None = None
        self._fired_options: Terms | None = None

    def _job(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], loop: object) -> Job:
        if not callable(fn):
            checks.task_function(fn)
        options = self._shared_options
        if options is None or self._engine.settings.checks_every_task:
            options = self._options.for_task(self._engine, args, kwargs)
        return Job(fn, args, kwargs, copy_context() or EMPTY_CONTEXT, options, loop)

    def _put(
        self, job: Job, on_loop: bool, may_follow_up: bool = True, timeout: float | None = None
    ) -> Task[Any]:
        engine = self._engine
        if engine.settings.max_size is None:
            return engine.add(job, on_loop, may_follow_up)
        room = Latch(engine, [job])
        task = engine.add(job, on_loop, may_follow_up, room)
        try:
            if room.result(timeout) is False:
                task.result()
        except BaseException:
            task.abort()
            raise
        return task

    def _put_blocking(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], **how: Any) -> Task[Any]:
        """For callers that will block for the result, so that a coroutine cannot have their loop."""
        return self._put(self._job(fn, args, kwargs, None), is_async(fn), **how)

    @overload
    def add(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Task[T]: ...
    @overload
    def add(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
    def add(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Task[Any]:
        """Call `fn(*args, **kwargs)` on a pool thread, when its turn comes.

        A coroutine function, or a coroutine that `fn` returns, is awaited on the loop that is running
        now, or else on a loop of the queue's own.

        Raises:
            QueueFull: The queue holds `max_size` tasks.
            QueueClosed: It was shut down or aborted.
        """
        return self._engine.add(self._job(fn, args, kwargs, running_loop()), is_async(fn))

    @overload
    def add_async(
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]: ...
    @overload
    def add_async(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]: ...
    def add_async(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        """Call `fn(*args, **kwargs)` on the running loop, when its turn comes, and await what it returns.

        The task joins the line now, not at the `await`. Cancelling the future cancels the task.
        Raises as `add` does.
        """
        loop = running_loop()
        if loop is None:
            raise RuntimeError("add_async needs a running event loop; from plain code, use add")
        engine = self._engine
        job = self._job(fn, args, kwargs, loop)
        task: HiddenTask[Any] = HiddenTask(engine, job)
        try:
            engine.add(job, True, True, None, task)
            return task.wrap()
        except BaseException:
            task.abort()
            raise

    @overload
    def put(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Task[T]: ...
    @overload
    def put(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
    def put(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Task[Any]:
        """`add`, but wait for room if the queue is full.

        Raises:
            DeadlockError: There could never be room.
            QueueClosed: The queue was shut down or aborted, before or during the wait.
        """
        return self._put(self._job(fn, args, kwargs, running_loop()), is_async(fn))

    @overload
    async def put_async(
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]: ...
    @overload
    async def put_async(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]: ...
    async def put_async(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        """`add_async`, but wait for room if the queue is full. Await the returned future for the result."""
        engine = self._engine
        job = self._job(fn, args, kwargs, asyncio.get_running_loop())
        task: HiddenTask[Any] = HiddenTask(engine, job)
        room = None if engine.settings.max_size is None else Latch(engine, [job])
        try:
            engine.add(job, True, True, room, task)
            if room is not None and await room is False:
                task.result()
        except BaseException:
            task.abort()
            raise
        return task.wrap()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Task[T]:
        """`add`, under its standard name. After `shutdown` it is refused even inside a task."""
        return self._engine.add(self._job(fn, args, kwargs, running_loop()), is_async(fn), False)

    def fire(self, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """`add` with no handle. Returning `False` counts as a failure, and a final failure is logged."""
        job = self._job(fn, args, kwargs, running_loop())
        if job.terms is self._shared_options:
            job.terms = self._fired_options = self._fired_options or job.terms.changed(is_fired=True)
        else:
            job.terms = job.terms.changed(is_fired=True)
        self._engine.add(job, is_async(fn))

    @overload
    def map(
        self,
        fn: Callable[..., Coroutine[Any, Any, T]],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]: ...
    @overload
    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]: ...
    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Any]:
        """As `Executor.map`: results in order, ending at the first failure. `chunksize` has no effect."""
        from .mapping import map_in_order

        checks.task_function(fn)
        put = functools.partial(self._put_blocking, fn, kwargs={}, may_follow_up=False)
        return map_in_order(
            put, zip(*iterables, strict=False), timeout, checks.optional_count("buffersize", buffersize)
        )

    @overload
    def stream(
        self,
        fn: Callable[[Item], Coroutine[Any, Any, T]],
        items: Iterable[Item],
        **options: Unpack[StreamOptions[Item]],
    ) -> Stream[Item, T]: ...
    @overload
    def stream(
        self,
        fn: Callable[[Item], T],
        items: Iterable[Item],
        **options: Unpack[StreamOptions[Item]],
    ) -> Stream[Item, T]: ...
    @overload
    def stream(
        self,
        fn: Callable[[list[Item]], Coroutine[Any, Any, Iterable[T | Exception]]],
        items: Iterable[Item],
        *,
        batch: int,
        split_on: Errors | None = None,
        **options: Unpack[StreamOptions[Item]],
    ) -> Stream[Item, T]: ...
    @overload
    def stream(
        self,
        fn: Callable[[list[Item]], Coroutine[Any, Any, None]],
        items: Iterable[Item],
        *,
        batch: int,
        split_on: Errors | None = None,
        **options: Unpack[StreamOptions[Item]],
    ) -> Stream[Item, None]: ...
    @overload
    def stream(
        self,
        fn: Callable[[list[Item]], Iterable[T | Exception]],
        items: Iterable[Item],
        *,
        batch: int,
        split_on: Errors | None = None,
        **options: Unpack[StreamOptions[Item]],
    ) -> Stream[Item, T]: ...
    @overload
    def stream(
        self,
        fn: Callable[[list[Item]], None],
        items: Iterable[Item],
        *,
        batch: int,
        split_on: Errors | None = None,
        **options: Unpack[StreamOptions[Item]],
    ) -> Stream[Item, None]: ...
    def stream(
        self,
        fn: Callable[[Any], Any],
        items: Iterable[Item],
        **options: Any,
    ) -> Stream[Item, Any]:
        """Call `fn(item)` for each item, and yield `(item, task)` as each task is done.

        One failure ends nothing. Leaving the loop aborts the tasks that the stream added. Ctrl-C while it
        waits starts nothing more, yields what is finished or running, and then raises.

        Args:
            ordered: Yield in the order of `items`, not as tasks finish.
            progress: Show a progress bar. Needs tqdm.
            total: How many items there are, if they have no `len`.
            buffersize: The most items to read ahead of the consumer. The default follows the slots.
            journal: A file that keeps each success. Run again, the stream yields those without a call.
            id: Gives the data by which the journal knows an item. The default is the item itself.
            codec: Has `dumps` and `loads`, as `pickle` does, for results that the journal cannot keep.
            if_changed: For a journal whose results were made by other code or data than `fn` now has:
                "stop" raises, "keep" adopts them, and "redo" makes them again.
            version: Plain data that stands for `fn`. The journal then compares only this.
            replay: Run `fn` for every item on every run, and let the journal answer only its calls of models.
            batch: Call `fn` with a list of up to so many items. It returns a result or an exception for each.
            split_on: Errors for which a batch is halved until its bad items stand alone, as it is for a 400.

        Raises:
            GaveUp: The queue gave up on every server that the stream has used.
            ValueError: The function has changed since it made the journal's results.
        """
        from .._streams.settings import StreamSettings
        from .._streams.stream import Stream

        if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
            raise TypeError(f"items must be an iterable (stream_async takes async ones too), not {items!r}")
        settings = StreamSettings(self._engine, self._options, fn, is_async(fn), items, options)
        return Stream(self, settings, iter(items))

    @overload
    def stream_async(
        self,
        fn: Callable[[Item], Awaitable[T]],
        items: Iterable[Item] | AsyncIterable[Item],
        **options: Unpack[StreamOptions[Item]],
    ) -> AsyncStream[Item, T]: ...
    @overload
    def stream_async(
        self,
        fn: Callable[[Item], T],
        items: Iterable[Item] | AsyncIterable[Item],
        **options: Unpack[StreamOptions[Item]],
    ) -> AsyncStream[Item, T]: ...
    @overload
    def stream_async(
        self,
        fn: Callable[[list[Item]], Awaitable[Iterable[T | Exception]]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        batch: int,
        split_on: Errors | None = None,
        **options: Unpack[StreamOptions[Item]],
    ) -> AsyncStream[Item, T]: ...
    @overload
    def stream_async(
        self,
        fn: Callable[[list[Item]], Awaitable[None]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        batch: int,
        split_on: Errors | None = None,
        **options: Unpack[StreamOptions[Item]],
    ) -> AsyncStream[Item, None]: ...
    @overload
    def stream_async(
        self,
        fn: Callable[[list[Item]], Iterable[T | Exception]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        batch: int,
        split_on: Errors | None = None,
        **options: Unpack[StreamOptions[Item]],
    ) -> AsyncStream[Item, T]: ...
    @overload
    def stream_async(
        self,
        fn: Callable[[list[Item]], None],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        batch: int,
        split_on: Errors | None = None,
        **options: Unpack[StreamOptions[Item]],
    ) -> AsyncStream[Item, None]: ...
    def stream_async(
        self,
        fn: Callable[[Any], Any],
        items: Iterable[Item] | AsyncIterable[Item],
        **options: Any,
    ) -> AsyncStream[Item, Any]:
        """`stream` for `async for`. It calls `fn` on the loop, and `items` may be an async iterable."""
        from .._streams.async_stream import AsyncStream
        from .._streams.settings import StreamSettings

        if not isinstance(items, Iterable | AsyncIterable) and not hasattr(items, "__getitem__"):
            raise TypeError(f"items must be an iterable or an async iterable, not {items!r}")
        return AsyncStream(self, StreamSettings(self._engine, self._options, fn, True, items, options), items)

    def wrap(self, fn: Function) -> Function:
        """A decorator that sends every call of `fn` through the queue, waiting for room if need be.

        It runs on its caller's thread or asyncio task, retries included, and a coroutine function stays one.
        Only a time limit or an `executor` moves a blocking function to another thread. Called inside a task
        or block of the same queue, it may run in that one's slot, so wrapped functions can call each other.
        """
        from .wrapped import WrappedCall

        checks.task_function(fn)

        @functools.wraps(fn)
        def blocking(*args: Any, **kwargs: Any) -> Any:
            engine = self._engine
            job = self._job(fn, args, kwargs, None)
            has_executor = engine.settings.executor is not None
            job.terms = terms = nested(engine, job.terms, needs_worker=has_executor)
            # A thread cannot be stopped, so a caller that must not outwait a time limit needs a second one.
            if has_executor or terms.timeout is not None or terms.deadline is not None:
                return self._put(job, False).result()
            return WrappedCall(engine, job).run()

        @functools.wraps(fn)
        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            job = self._job(fn, args, kwargs, None)
            job.terms = nested(self._engine, job.terms)
            return await WrappedCall(self._engine, job).run_async()

        return cast(Function, awaiting if _wraps_coroutine_function(fn) else blocking)

    def slot(self) -> Slot:
        """Wait in the line for a slot and a start, then run the block of a `with` or `async with` right here.

        An error that leaves the block counts as a failed attempt, and is never retried. Inside a task or
        block of the same queue, it may run in that one's slot.

        Raises:
            TaskTimeout: The `deadline` passed, or the block outlived its `timeout`.
            QueueClosed: The queue was shut down or aborted.
        """
        engine = self._engine
        options = self._slot_options
        if options is None or engine.settings.checks_every_task:
            if self._options.computed:
                names = " and ".join(self._options.computed)
                raise TypeError(
                    f"a slot() has no arguments to compute its {names} from: give options() a value"
                )
            costs = [attempt.job.terms.cost for owner, attempt, _ in enclosing() if owner is engine.attempts]
            paid = next((cost for cost in costs if cost is not ONE_START), ONE_START)
            options = self._options.for_task(engine, (), {}, paid)
            options.is_block = True
            self._slot_options = options if self._shared_options else None
        if get_running() is not None:
            options = nested(engine, options)
        return Slot(engine, Job(a_block, (), NO_KEYWORDS, EMPTY_CONTEXT, options, None))

    def options(self, **options: Unpack[TaskOptions]) -> QueueView:
        """A view of the queue whose tasks have these options. It has all the ways to add work.

        Args:
            priority: Higher goes first. The default is 0.
            cost: What a start is charged: a number, or amounts by unit such as `{"tokens": 1200}`.
            key: Whose `per_key` limits and cooldown apply.
            retry: As for the queue. A number changes only the count.
            timeout: As for the queue; `None` lifts it.
            deadline: As for the queue; `None` lifts it.
            idempotent: As for `http_queue`, for these tasks and their requests.
            rerun: As for `http_queue`.

        `priority`, `cost` and `key` may be functions, which are called with each task's arguments.
        """
        for name in options.keys() - TaskOptions.__annotations__.keys():
            raise TypeError(f"options must be among {list(TaskOptions.__annotations__)}, not {name!r}")
        return QueueView(self, self._options.changed(self._engine.settings, dict(options)))


class QueueView(Submitter):
    """What `queue.options(...)` returns: the same queue, adding tasks with other options."""

    def __init__(self, source: Submitter, options: Options) -> None:
        self._queue: Submitter = source._queue if isinstance(source, QueueView) else source
        self._use(options)

    @property
    def _engine(self) -> Engine:  # type: ignore[override]
        return self._queue._engine


def _wraps_coroutine_function(fn: Any) -> bool:
    """Looks through `partial` and plain decorators, such as those on the openai client's methods."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return is_async(inspect.unwrap(fn, stop=is_async))
