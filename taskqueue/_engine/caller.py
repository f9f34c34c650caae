"""A thread or a coroutine that waits for its own job's turn, and then does the work itself.

That is how a `slot()` block and a wrapped function run. No other thread is involved, so the work sees its
caller's locals and transaction. The scheduler takes a `Caller` for the job's task: it wakes the caller with
`grant` when an attempt may begin, and with `_settle` when the job has its outcome.
"""

import asyncio
import concurrent.futures
import threading
from contextlib import suppress
from contextvars import Context
from typing import Any

from .._runners.running import Running, get_running, set_running
from .._scheduling import short_cut
from .._scheduling.job import Attempt, Job
from .._scheduling.states import RAISED, STARTING, UNSETTLED
from .._support.compat import running_loop
from .._support.wakeup import Wakeup, set_unless_done
from .._values.errors import DeadlockError, QueueClosed, TaskTimeout
from .._values.stats import State
from .blocking import INTERRUPTED
from .engine import Engine


class Caller:
    """Only its own thread or coroutine may wait on it."""

    def __init__(self, engine: Engine, job: Job) -> None:
        self.job = job
        self.attempt: Attempt | None = None  # From when it is granted until the caller gives it back.
        self.thread = 0  # The id of the caller's thread, once it has lined up.
        self._engine = engine
        self._granted = 0  # The serial of its latest attempt.
        self._status: int = UNSETTLED
        self._value: Any = None
        self._waker: Wakeup | asyncio.Future[None] | None = None
        self._asyncio_task: asyncio.Task[Any] | None = None  # While that does the work, and may be cancelled.
        self._has_cancelled_itself = False
        self._running: Running | None = None
        self._outer: Running | None = None

    def wait(self) -> Attempt | None:
        """Block until the next attempt may begin, or return `None` if the job has its outcome.

        In that case, or if this raises, the caller must `abandon` the job.
        """
        wakeup = self._line_up(None)
        if wakeup is not None:
            self._sleep(wakeup)
        return self._enter(None)

    async def wait_async(self) -> Attempt | None:
        loop = asyncio.get_running_loop()
        woken = self._line_up(loop)
        if woken is not None:
            await woken
        return self._enter(loop)

    def _line_up(self, loop: asyncio.AbstractEventLoop | None) -> Any:
        """Returns what to wait on before `_enter`, unless the wait is over already. A loop gets a future."""
        lock = self._engine.lock
        if lock.is_held_here():
            raise DeadlockError(INTERRUPTED)
        if self.thread:
            return lock.read(self._make_waker, loop)
        self.thread = threading.get_ident()
        lock.run_pair(self._add, loop, None, None)  # It calls `_add(now, loop, None)` under the lock.
        if self.attempt is not None:
            return None
        return self._waker or lock.read(self._make_waker, loop)

    def _enter(self, loop: asyncio.AbstractEventLoop | None) -> Attempt | None:
        attempt = self.attempt
        if attempt is not None and self.job.state is STARTING:
            self._engine.attempts.enter(attempt)
        if self._status != UNSETTLED:
            return None
        if loop is not None:
            self._asyncio_task = asyncio.current_task(loop)
        return attempt

    def become_current(self, attempt: Attempt) -> None:
        """From now on `current()` gives this attempt, and the caller's further jobs are nested in it."""
        self._outer = get_running()
        self._running = self._engine.attempts, attempt, self.thread
        set_running(self._running)

    def stop_being_current(self) -> None:
        # The garbage collector closes a coroutine in an unrelated context, which must stay as it is.
        if get_running() is self._running:
            set_running(self._outer)
        self._running = self._outer = None

    def abandon(self) -> None:
        """Leave the line or give the slot back, whichever it takes. No retry follows."""
        self._asyncio_task = None
        self.attempt = None
        if not self._engine.lock.is_inherited:  # After a fork, the slot is the parent process's.
            self._engine.lock.run(self._leave)

    def was_interrupted(self, error: BaseException | None) -> bool:
        """The work has ended with `error`. Says whether that is the cancel by which the queue stopped it."""
        task = self._asyncio_task
        self._asyncio_task = None
        if not self._has_cancelled_itself or task is None:
            return False
        self._has_cancelled_itself = False
        others: int = task.uncancel() if hasattr(task, "uncancel") else 0  # Python 3.10 does not count them.
        return isinstance(error, asyncio.CancelledError) and not others

    def why_ended(self) -> BaseException:
        """The error for the caller of a block that the queue has turned away, or has asked to stop."""
        attempt = self.job.attempt
        reason: Any = attempt.stop_reason[0] if attempt and attempt.stop_reason else self._value
        if self._status == RAISED or isinstance(reason, TaskTimeout):
            assert isinstance(reason, BaseException)
            return reason
        state = self._engine.scheduler.lifecycle.state
        if state in (State.ABORTED, State.CLOSED):
            return QueueClosed(
                f"{self._engine.name!r} was {state}, which ended this call; "
                "to let it finish, shut the queue down with no timeout and no cancel_futures"
            )
        return concurrent.futures.CancelledError(reason)

    def _sleep(self, wakeup: Wakeup) -> None:
        """A blocked thread cannot be cancelled, so this wait also ends when the task around it is stopped."""
        engine = self._engine
        parent = self.job.terms.parent
        signal = parent and engine.attempts.signal_of(parent)
        if signal:
            signal.add_done_callback(self._cancel_with_parent)
        try:
            engine.waits.block(lambda: [self.job], wakeup.wait, self.is_woken, None)
        finally:
            if signal:
                signal.remove_done_callback(self._cancel_with_parent)

    def _cancel_with_parent(self, signal: object) -> None:
        self._engine.lock.run(self._engine.scheduler.cancel, self.job, "its task was stopped")

    # Under the lock

    def _add(self, now: float, loop: asyncio.AbstractEventLoop | None, _: None) -> object:
        engine = self._engine
        runner = engine.calling_threads if loop is None else engine.loops.runner_of_callers(loop)
        parent = self.job.terms.parent
        if parent is None:
            reply = short_cut.add(engine.scheduler, now, self.job, self, runner)
        else:
            reply = engine.scheduler.add(now, self.job, self, runner, parent)
        if reply is not None and self.attempt is None:
            self._make_waker(loop)
        return reply

    def _leave(self, now: float) -> None:
        scheduler = self._engine.scheduler
        attempt = self.job.attempt
        # If the function has returned a coroutine that a loop now runs, that must be interrupted instead.
        runs_in_caller = attempt is None or attempt.runner.runs_in_caller
        scheduler.cancel(now, self.job, None, interrupt=not runs_in_caller)
        if attempt is not None and runs_in_caller:
            scheduler.finish(now, attempt, None, None)

    def is_woken(self) -> bool:
        return self.attempt is not None or self._status != UNSETTLED

    def done(self) -> bool:
        return self._status != UNSETTLED

    def _is_awaited(self) -> bool:
        return True

    def _make_waker(self, loop: asyncio.AbstractEventLoop | None) -> object:
        if not self.is_woken():
            self._waker = Wakeup() if loop is None else loop.create_future()
        return self._waker

    def grant(self, attempt: Attempt) -> bool:
        """Returns true if the caller was not asleep, and so goes ahead at once."""
        if attempt.serial == self._granted and self.attempt is None:
            return False  # After Ctrl-C an attempt may be granted twice, and this one has ended already.
        self.attempt = attempt
        self._granted = attempt.serial
        if self._waker is None:
            return threading.get_ident() == self.thread
        self._wake(self._waker)
        return False

    def _settle(self, status: int, value: Any, is_logged: bool = False) -> None:
        if self._status == UNSETTLED:
            self._value = value
            self._status = status
        if self._waker is not None:
            self._wake(self._waker)

    def _wake(self, waker: "Wakeup | asyncio.Future[None]") -> None:
        if isinstance(waker, Wakeup):
            waker.ring()
        elif running_loop() is not self.job.runner.loop:
            with suppress(RuntimeError):  # The loop has closed, which its runner will notice.
                waker.get_loop().call_soon_threadsafe(set_unless_done, waker, context=Context())
        else:
            set_unless_done(waker)
        self._waker = None

    # On the loop

    def cancel_own_task(self, attempt: Attempt) -> None:
        parent = self.job.terms.parent
        if parent is not None and parent.stop_reason and parent.runner.loop is attempt.runner.loop:
            return  # Its task is being cancelled already, and a second cancel would cut the clean-up short.
        if self.attempt is attempt and self._asyncio_task is not None:
            self._has_cancelled_itself = self._asyncio_task.cancel()
