"""Running coroutine tasks on an event loop, and noticing when that loop ends."""

import asyncio
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from functools import partial
from inspect import isawaitable
from sys import is_finalizing
from types import CoroutineType
from typing import Any, Protocol

from .._current import RUNNING, Supervisor
from .._safety.deadlock import Wait
from .._safety.interrupts import came_from_signal
from .._scheduling.gates import RunnerGate
from .._scheduling.job import Attempt, Job
from .._task import Task

_FIRST_LOOK, _LAST_LOOK = 0.05, 1.0
_REST_PER_LOOK = 100  # Times as long as the look took, so that looking never costs the loop over 1%.


class Reports(Supervisor, Protocol):
    """Where a host sends its news. Called without the lock."""

    name: str

    def enter(self, attempt: Attempt) -> None: ...

    def report(self, attempt: Attempt, value: object, error: BaseException | None) -> object: ...

    def report_cancelled(self, attempt: Attempt, reason: object) -> None: ...

    def loop_ended(self, host: "LoopHost") -> None: ...

    def look_for_deadlock(self, host: "LoopHost") -> bool: ...


class LoopHost:
    """One queue's presence on one loop. It lasts only while the queue has jobs for that loop.

    A loop ends in two ways. `asyncio.run` first cancels every task, which a *sentinel* task feels,
    so that no backlog starts on a dying loop. A bare `close()` tells nobody, but it drops the
    loop's timers, and with them a `_Canary`.

    Each asyncio task is let go as it ends, on the loop. Free-threaded 3.14 can corrupt its memory
    if one is freed on another thread (python/cpython#153809), as a host or an attempt may be.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, reports: Reports) -> None:
        self.loop = loop
        self.gate = RunnerGate(float("inf"))
        self.jobs: set[Job] = set()
        self.thread: int | None = None
        self.is_discarded = False
        # What its attempts awaited at the last look, and those waits that have lasted.
        self.awaited: dict[Attempt, set[Task[Any]]] = {}
        self.waits: list[Wait] = []
        self._reports = reports
        self._inbox: deque[Callable[[], object]] = deque()
        self._sentinel: asyncio.Task[None] | None = None
        self._dismissal: asyncio.Future[None] | None = None
        self._canary_timer: Callable[[], asyncio.TimerHandle | None] = lambda: None
        self._dismissed = False
        self._no_context = Context()
        self._unreported: dict[asyncio.Task[None], Attempt] = {}
        self._handed_over: dict[Attempt, Coroutine[Any, Any, Any]] = {}

    # Under the lock, from any thread

    def open(self) -> None:
        self._on_loop(self._keep_watch)

    def launch(self, attempt: Attempt) -> None:
        if self._inbox or asyncio._get_running_loop() is not self.loop:
            self._post(partial(self._create_task, attempt, attempt.job.context))
        else:
            self._create_task(attempt, attempt.job.context)

    def take_over(self, attempt: Attempt, coroutine: Coroutine[Any, Any, Any], context: Context) -> None:
        """Await the coroutine that a thread task returned."""
        self._handed_over[attempt] = coroutine
        self._post(partial(self._create_task, attempt, context))

    def relaunch(self, attempts: list[Attempt]) -> None:
        """After Ctrl-C, which may have stopped any of the calls here halfway."""
        self._inbox.extend(partial(self._create_task, a, a.job.context) for a in attempts)
        self._wake_loop()

    def interrupt(self, attempt: Attempt) -> None:
        self._on_loop(partial(self._cancel, attempt))

    def dismiss(self) -> None:
        self._dismissed = True
        self._on_loop(self._stop_watching)

    def is_ending(self) -> bool:
        sentinel, dismissal = self._sentinel, self._dismissal
        if (dismissal is not None and dismissal.cancelled()) or (
            sentinel is not None and sentinel.cancelled()
        ):
            return True
        return self.loop.is_closed()

    def _on_loop(self, action: Callable[[], object]) -> None:
        if asyncio._get_running_loop() is self.loop and not self._inbox:
            action()
        else:
            self._post(action)

    def _post(self, action: Callable[[], object]) -> None:
        self._inbox.append(action)
        if len(self._inbox) == 1:
            self._wake_loop()

    def _wake_loop(self) -> None:
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self._read_inbox, _Canary(self), context=Context())
        if self.loop.is_closed():
            self._reports.loop_ended(self)

    # Without the lock

    def discard(self, attempt: Attempt) -> None:
        """The loop will never run again: close the coroutine, so that it has ended when its slot is freed."""
        self._inbox.clear()
        task, attempt.handle = attempt.handle, None
        if self._unreported.pop(task, None):
            task._log_destroy_pending = False
            with suppress(RuntimeError):  # It tried to await in its clean-up.
                task.get_coro().close()
        self._give_up(attempt)

    # On the loop

    def attempts(self) -> list[Attempt]:
        return list(self._unreported.values())

    def _read_inbox(self, canary: "_Canary") -> None:
        for action in self._reports.read(self._take_inbox):
            action()

    def _take_inbox(self) -> deque[Callable[[], object]]:
        actions, self._inbox = self._inbox, deque()
        return actions

    def _keep_watch(self) -> None:
        self.thread = threading.get_ident()
        self._dismissal = self.loop.create_future()
        name = f"{self._reports.name}-sentinel"
        self._sentinel = Context().run(asyncio.Task, _wait_for(self._dismissal), loop=self.loop, name=name)
        self._sentinel._log_destroy_pending = False  # type: ignore[attr-defined]
        self._sentinel.add_done_callback(self._sentinel_ended, context=Context())
        self._perch(_Canary(self), _FIRST_LOOK)

    def _perch(self, canary: "_Canary", pause: float) -> None:
        timer = self.loop.call_later(pause, self._look_around, canary, pause, context=Context())
        self._canary_timer = weakref.ref(timer)

    def _look_around(self, canary: "_Canary", pause: float) -> None:
        began, pause = time.thread_time(), min(2 * pause, _LAST_LOOK)
        try:
            if self._reports.look_for_deadlock(self):
                pause = _FIRST_LOOK
        finally:
            if not self._dismissed:
                self._perch(canary, max(pause, _REST_PER_LOOK * (time.thread_time() - began)))

    def _stop_watching(self) -> None:
        if self._dismissal is not None and not self._dismissal.done():
            self._dismissal.set_result(None)
        if timer := self._canary_timer():
            timer.cancel()

    def _sentinel_ended(self, sentinel: "asyncio.Task[None]") -> None:
        if self._dismissal is not None:
            self._dismissal.cancel()  # It may have been cancelled before it could await this.
        self._sentinel = None
        if not self._dismissed:
            self._reports.loop_ended(self)

    def _create_task(self, attempt: Attempt, context: Context) -> None:
        if attempt.handle is not None or attempt.ended:
            return
        if self.is_ending():
            # A task made now would be missed by `asyncio.run`, which has already listed its tasks.
            self.loop.call_soon(self._give_up, attempt, context=Context())
            return
        # Not `create_task`: an eager task factory would run the user's code here, under the lock.
        attempt.handle = task = context.run(asyncio.Task, self._run(attempt), loop=self.loop)
        self._unreported[task] = attempt
        task.add_done_callback(self._task_cut_short, context=self._no_context)

    def _cancel(self, attempt: Attempt) -> None:
        # `asyncio.run` cancels every task itself, and a second cancel would cut its clean-up short.
        if attempt.handle is not None and not self.is_ending():
            attempt.handle.cancel(attempt.reason)

    def _task_cut_short(self, task: "asyncio.Task[None]") -> None:
        """A task that is cancelled before its first step runs none of `_run`."""
        if not task.cancelled():
            task.exception()  # A signal's, which has already been raised from the loop.
        if attempt := self._unreported.pop(task, None):
            self._give_up(attempt)
            attempt.handle = None

    def _give_up(self, attempt: Attempt) -> None:
        _close_if_unstarted(self._handed_over.pop(attempt, None))
        if not attempt.abandoned and self.is_ending():
            self._reports.loop_ended(self)
        self._reports.report_cancelled(attempt, None)

    async def _run(self, attempt: Attempt) -> None:
        reports, job = self._reports, attempt.job
        if attempt.permits and not attempt.entered:
            reports.enter(attempt)
        if attempt.abandoned:
            return
        attempt.thread = self.thread
        RUNNING.set((reports, attempt))
        try:
            value = self._handed_over.pop(attempt, None) or job.fn(*job.args, **job.kwargs)
            if type(value) is CoroutineType or isawaitable(value):
                value = await value
        except asyncio.CancelledError as cancelled:
            if self.is_ending():
                Context().run(reports.loop_ended, self)
            Context().run(reports.report_cancelled, attempt, cancelled.args[0] if cancelled.args else None)
        except BaseException as error:
            if asyncio._get_running_loop() is not self.loop:
                return  # `discard` is closing it.
            # In an empty context, so that callbacks and classifiers see none of the task's changes.
            Context().run(reports.report, attempt, None, error)
            if came_from_signal(error):
                raise
        else:
            Context().run(reports.report, attempt, value, None)
        # All is reported, so spare the loop a callback. Ctrl-C in the lines above leaves it in place.
        attempt.handle.remove_done_callback(self._task_cut_short)
        del self._unreported[attempt.handle]
        attempt.handle = None


class _Canary:
    """Held only by the loop, which lets go of it when it is closed."""

    def __init__(self, host: LoopHost) -> None:
        self._host = host

    def __del__(self) -> None:
        host = self._host
        if not is_finalizing() and host.loop.is_closed():
            sentinel, host._sentinel = host._sentinel, None
            _close_if_unstarted(sentinel and sentinel.get_coro())
            host._reports.loop_ended(host)


async def _wait_for(future: "asyncio.Future[None]") -> None:
    await future


def _close_if_unstarted(coroutine: Any) -> None:
    """Spares the user a "never awaited" warning. Closing one that has started would run its code."""
    if getattr(coroutine, "cr_await", True) is None and not coroutine.cr_running:
        coroutine.close()
