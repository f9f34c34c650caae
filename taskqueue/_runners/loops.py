"""Running coroutine tasks on an event loop, and noticing when that loop ends.

A loop ends in two ways. `asyncio.run` first cancels every task, which a sentinel task of ours feels, so
that no backlog starts on a dying loop. A bare `close()` tells nobody, but it drops the loop's timers,
and with them a `CloseDetector`.
"""

import asyncio
import threading
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context, ContextVar
from functools import partial
from inspect import isawaitable
from sys import is_finalizing
from types import CoroutineType
from typing import Any, Protocol, cast

from .._scheduling import states
from .._scheduling.job import Attempt, Runner
from .._support.compat import never_report_as_pending, running_loop
from .._support.interrupts import came_from_signal
from .own_loop import OwnLoop, own_loop_of
from .running import set_running

_A_DAY = 86400.0  # Some loops cannot set a timer much further off.

# The coroutine task on one of the library's own loops that this code descends from: its queue and its loop.
ANCESTOR: ContextVar["tuple[weakref.ref[Reports], OwnLoop] | None"] = ContextVar(
    "taskqueue.ancestor", default=None
)


class Reports(Protocol):
    """Where a runner sends its news. These take the lock themselves."""

    name: str
    read: Callable[..., Any]

    def enter(self, attempt: Attempt) -> None: ...

    def invoke(self, attempt: Attempt) -> Any: ...

    def report(self, attempt: Attempt, value: object, error: BaseException | None) -> object: ...

    def report_cancelled(self, attempt: Attempt, reason: object) -> None: ...

    def loop_ended(self, runner: "OnLoop") -> None: ...


class OnLoop(Runner):
    """A runner whose work needs one event loop. Unless kept, it lasts only while it has jobs."""

    loop: asyncio.AbstractEventLoop
    is_kept = False

    def __init__(
        self, loop: asyncio.AbstractEventLoop, reports: Reports, forget: "Callable[[OnLoop], None]"
    ) -> None:
        super().__init__()
        self.loop = loop
        self.own_loop = own_loop_of(loop)  # `None` if the loop is the user's.
        self.thread: int | None = None
        self.reports = reports
        self.is_discarded = False
        self._forget = forget
        self._is_retired = False
        self._inbox: deque[Callable[[], object]] = deque()
        self._close_timer: Callable[[], asyncio.TimerHandle | None] = lambda: None

    def open(self) -> None:
        self._on_loop(self._watch)

    def thread_of(self, attempt: Attempt) -> int | None:
        return self.thread

    def retire(self) -> None:
        if self.is_kept:
            return
        self._is_retired = True
        self._on_loop(self._stop_watching)  # First, as the library's own loop may stop once it is unused.
        self._forget(self)

    def discard(self, attempt: Attempt) -> None:
        """Without the lock: the loop will never run again, so end the attempt."""
        self.reports.report_cancelled(attempt, None)

    def _on_loop(self, action: Callable[[], object]) -> None:
        if running_loop() is self.loop and not self._inbox:
            action()
        else:
            self.post(action)

    def post(self, action: Callable[[], object]) -> None:
        self._inbox.append(action)
        if len(self._inbox) == 1:
            self._wake_loop()

    def _wake_loop(self) -> None:
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self._read_inbox, CloseDetector(self), context=Context())
        if self.loop.is_closed():
            self.reports.loop_ended(self)

    def _read_inbox(self, detector: "CloseDetector") -> None:
        for action in self.reports.read(self._take_inbox):
            action()

    def _take_inbox(self) -> deque[Callable[[], object]]:
        actions = self._inbox
        self._inbox = deque()
        return actions

    def _watch(self) -> None:
        self.thread = threading.get_ident()
        self._set_close_timer()

    def _set_close_timer(self) -> None:
        if not self._is_retired:
            self._close_timer = weakref.ref(
                self.loop.call_later(_A_DAY, CloseDetector(self), context=Context())
            )

    def _stop_watching(self) -> None:
        if timer := self._close_timer():
            timer.cancel()

    def _loop_was_closed(self) -> None:
        self.reports.loop_ended(self)


class CloseDetector:
    """Held only by a loop, which lets go of it when it is closed."""

    def __init__(self, runner: OnLoop) -> None:
        self._runner = runner

    def __call__(self) -> None:
        self._runner._set_close_timer()

    def __del__(self) -> None:
        if not is_finalizing() and hasattr(self, "_runner") and self._runner.loop.is_closed():
            self._runner._loop_was_closed()


class LoopRunner(OnLoop):
    """Runs each attempt as an asyncio task.

    Each of those is let go as it ends, on the loop. Free-threaded 3.14 can corrupt its memory if one is
    freed on another thread (python/cpython#153809).
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, reports: Reports, forget: "Callable[[OnLoop], None]"
    ) -> None:
        super().__init__(loop, reports, forget)
        self.tasks: dict[Attempt, asyncio.Task[None] | None] = {}  # `None` until the task is made.
        self._attempts: dict[asyncio.Task[None], Attempt] = {}
        self._handed_over: dict[Attempt, Coroutine[Any, Any, Any]] = {}
        self._sentinel: asyncio.Task[None] | None = None
        self._dismissal: asyncio.Future[None] | None = None
        self._no_context = Context()

    # Under the lock, from any thread

    def start(self, attempt: Attempt) -> None:
        self.tasks[attempt] = None
        if self._inbox or running_loop() is not self.loop:
            self.post(partial(self._create_task, attempt, attempt.job.context))
        else:
            self._create_task(attempt, attempt.job.context)

    def take_over(self, attempt: Attempt, coroutine: Coroutine[Any, Any, Any], context: Context) -> None:
        """Await the coroutine that a thread task returned."""
        self.tasks[attempt] = None
        self._handed_over[attempt] = coroutine
        self.post(partial(self._create_task, attempt, context))

    def interrupt(self, attempt: Attempt) -> None:
        self._on_loop(partial(self._cancel, attempt))

    def restart(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            self.tasks.setdefault(attempt, None)
            self._inbox.append(partial(self._create_task, attempt, attempt.job.context))
        self._wake_loop()

    # Without the lock

    def discard(self, attempt: Attempt) -> None:
        """Closes the coroutine, so that it has ended when its slot is freed."""
        self._inbox.clear()
        task = self.tasks.pop(attempt, None)
        if task is not None and self._attempts.pop(task, None) is not None:
            never_report_as_pending(task)
            with suppress(RuntimeError):  # It tried to await in its clean-up.
                cast(Any, task.get_coro()).close()
        self._give_up(attempt)

    def _loop_was_closed(self) -> None:
        sentinel = self._sentinel
        self._sentinel = None
        _close_if_unstarted(sentinel and sentinel.get_coro())
        super()._loop_was_closed()

    # On the loop

    def _is_ending(self) -> bool:
        if self._dismissal is not None and self._dismissal.cancelled():
            return True
        return (self._sentinel is not None and self._sentinel.cancelled()) or self.loop.is_closed()

    def _watch(self) -> None:
        self._dismissal = self.loop.create_future()
        name = f"{self.reports.name}-sentinel"
        self._sentinel = Context().run(asyncio.Task, _wait_for(self._dismissal), loop=self.loop, name=name)
        never_report_as_pending(self._sentinel)
        self._sentinel.add_done_callback(self._sentinel_ended, context=Context())
        super()._watch()

    def _stop_watching(self) -> None:
        if self._dismissal is not None and not self._dismissal.done():
            self._dismissal.set_result(None)
        super()._stop_watching()

    def _sentinel_ended(self, sentinel: "asyncio.Task[None]") -> None:
        if self._dismissal is not None:
            self._dismissal.cancel()  # It may have been cancelled before it could await this.
        self._sentinel = None
        if not self._is_retired:
            self.reports.loop_ended(self)

    def _create_task(self, attempt: Attempt, context: Context) -> None:
        if self.tasks.get(attempt, True) is not None:
            return  # `restart` asked for it again.
        if self._is_ending():
            # A task made now would be missed by `asyncio.run`, which has already listed its tasks.
            self.loop.call_soon(self._give_up, attempt, context=Context())
            return
        # Not `create_task`: an eager task factory would run the user's code here, under the lock.
        self.tasks[attempt] = task = context.copy().run(asyncio.Task, self._run(attempt), loop=self.loop)
        self._attempts[task] = attempt
        task.add_done_callback(self._task_cut_short, context=self._no_context)

    def _cancel(self, attempt: Attempt) -> None:
        # `asyncio.run` cancels every task itself, and a second cancel would cut its clean-up short.
        if (task := self.tasks.get(attempt)) and attempt.stop_reason and not self._is_ending():
            task.cancel(attempt.stop_reason[0])

    def _task_cut_short(self, task: "asyncio.Task[None]") -> None:
        """A task that is cancelled before its first step runs none of `_run`."""
        if not task.cancelled():
            task.exception()  # A signal's, which has already been raised from the loop.
        if attempt := self._attempts.pop(task, None):
            self._give_up(attempt)

    def _give_up(self, attempt: Attempt) -> None:
        _close_if_unstarted(self._handed_over.pop(attempt, None))
        if self._is_ending():
            self.reports.loop_ended(self)
        self.reports.report_cancelled(attempt, None)
        self.tasks.pop(attempt, None)

    async def _run(self, attempt: Attempt) -> None:
        reports = self.reports
        job = attempt.job
        if job.state is states.STARTING:
            reports.enter(attempt)
        if job.state is not states.RUNNING:
            return
        set_running((reports, attempt, self.thread))
        if self.own_loop is not None:
            ANCESTOR.set((weakref.ref(reports), self.own_loop))
        try:
            value = self._handed_over.pop(attempt, None) or reports.invoke(attempt)
            if type(value) is CoroutineType or isawaitable(value):
                value = await value
        except asyncio.CancelledError as cancelled:
            if self._is_ending():
                Context().run(reports.loop_ended, self)
            Context().run(reports.report_cancelled, attempt, cancelled.args[0] if cancelled.args else None)
        except BaseException as error:
            if running_loop() is not self.loop:
                return  # `discard` is closing it.
            # In an empty context, so that callbacks and classifiers see none of the task's changes.
            Context().run(reports.report, attempt, None, error)
            if came_from_signal(error):
                raise
        else:
            Context().run(reports.report, attempt, value, None)
        # All is reported, so spare the loop a callback. Ctrl-C in the lines above leaves it in place.
        if task := self.tasks.pop(attempt):
            task.remove_done_callback(self._task_cut_short)
            del self._attempts[task]


async def _wait_for(future: "asyncio.Future[None]") -> None:
    await future


def _close_if_unstarted(coroutine: Any) -> None:
    """Spares the user a "never awaited" warning. Closing one that has started would run its code."""
    if getattr(coroutine, "cr_await", True) is None and not coroutine.cr_running:
        coroutine.close()
