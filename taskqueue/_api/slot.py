"""Jobs that their own caller runs: the block of a `slot()`, and a request of an attached client.

wait -> (the caller works) -> record -> release, and if `record` said so, wait again for the retry
"""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import Context
from types import TracebackType
from typing import Any

from .._engine.engine import Engine
from .._limits.interface import ONE_START
from .._runners.caller import CallingCoroutines
from .._safety.blocking import INTERRUPTED
from .._scheduling.job import EMPTY_CONTEXT, NO_KEYWORDS, Attempt, Job, JobOptions
from .._scheduling.scheduler import NOTHING_TO_START, PLAIN_SUCCESS
from .._scheduling.states import NEW, RAISED, STARTING, UNSETTLED
from .._support.compat import running_loop
from .._support.wakeup import Wakeup
from .._values.errors import DeadlockError, QueueClosed, TaskTimeout
from .._values.outcome import Outcome
from .._values.stats import State
from .current import Running, enclosing, get_running, set_running

_USED = "a slot() can be entered only once: call queue.slot() anew for each block"
_CANCELLATIONS = (asyncio.CancelledError, concurrent.futures.CancelledError, GeneratorExit, KeyboardInterrupt)


def slot() -> None:
    """Stands for a block in messages, where a task's function would."""


def request() -> None:
    """Stands for a request, likewise."""


class Call:
    """One caller's place in the line, and then its slot. Only that caller may wait on it."""

    __slots__ = (
        *("attempt", "job", "thread"),
        *("_asyncio_task", "_engine", "_has_cancelled_itself", "_status", "_value", "_waker"),
    )
    _value: Any

    def __init__(self, engine: Engine, options: JobOptions) -> None:
        self.job = Job(request if options.is_request else slot, (), NO_KEYWORDS, EMPTY_CONTEXT, options, None)
        self.attempt: Attempt | None = None  # While it holds a slot.
        self.thread = 0
        self._engine = engine
        self._status: int = UNSETTLED
        self._waker: Wakeup | asyncio.Future[None] | None = None
        self._asyncio_task: asyncio.Task[Any] | None = None
        self._has_cancelled_itself = False

    def wait(self) -> None:
        """Block until there is a slot and a start. If it raises, the caller must `abandon` the call."""
        if (wakeup := self.line_up(None)) is not None:
            self._sleep(wakeup)
        self.enter(None)

    def line_up(self, loop: asyncio.AbstractEventLoop | None) -> Any:
        """Returns what to wait on before `enter`, unless the wait is over already. A loop gets a future."""
        lock = self._engine.lock
        if lock.is_held_here():
            raise DeadlockError(INTERRUPTED)
        if self.job.state is NEW:
            self.thread = threading.get_ident()
            lock.run_pair(self._add, self.job, loop, None)
        return self._waker or (None if self.attempt else lock.read(self._make_waker, loop))

    def enter(self, loop: asyncio.AbstractEventLoop | None) -> None:
        if self.job.state is STARTING and self.attempt is not None:
            self._engine.enter(self.attempt)
        if self._status != UNSETTLED:
            raise self.why_ended()
        if loop is not None:
            self._asyncio_task = asyncio.current_task(loop)

    def record(self, outcome: Outcome) -> bool:
        """Tell how the attempt went, and keep its slot. Returns whether a retry follows the `release`."""
        engine, attempt = self._engine, self.attempt
        self._asyncio_task = None
        if attempt is None or engine.lock.is_inherited:
            return False
        outcome = engine.classifier.complete(attempt, outcome, engine.scheduler.allows_retries)
        return bool(engine.lock.run(engine.scheduler.record_outcome, attempt, outcome))

    def release(self, outcome: Outcome | None = None) -> None:
        """Give the slot back, from any thread. If no outcome was ever given, the call counts as cancelled."""
        attempt, self._asyncio_task = self.attempt, None
        if attempt is not None and not self._engine.lock.is_inherited:
            self._engine.lock.run_pair(self._finish, attempt, outcome, None)

    def note_side_effect(self) -> None:
        """This call must not be made twice, so the tasks around it are no longer safe to repeat."""
        parent = self.job.options.parent
        while parent is not None:
            parent.has_side_effects, parent = True, parent.job.options.parent

    def abandon(self) -> None:
        """Leave the line or give the slot back, whichever it takes. No retry follows."""
        self._asyncio_task = None
        if not self._engine.lock.is_inherited:
            self._engine.lock.run(self._leave)

    def interruption(self, error: BaseException | None) -> BaseException | None:
        """If `error` is the cancel by which the queue stopped this call, what to raise in its place."""
        task, self._asyncio_task = self._asyncio_task, None
        if not self._has_cancelled_itself or task is None:
            return None
        others: int = task.uncancel() if hasattr(task, "uncancel") else 0  # Python 3.10 does not count them.
        return self.why_ended() if isinstance(error, asyncio.CancelledError) and not others else None

    def why_ended(self) -> BaseException:
        """The error for a call that the queue has ended, or has asked to stop."""
        attempt = self.job.attempt
        reason = attempt.stop_reason[0] if attempt and attempt.stop_reason else self._value
        if self._status == RAISED or isinstance(reason, TaskTimeout):
            return reason  # type: ignore[return-value]
        if self._engine.scheduler.state in (State.ABORTED, State.CLOSED):
            what = "slot()" if self.job.fn is slot else "call"
            return QueueClosed(
                f"{self._engine.name!r} was {self._engine.scheduler.state}, which ended this {what}; "
                "to let it finish, shut the queue down with no timeout and no cancel_futures"
            )
        return concurrent.futures.CancelledError(reason)

    def _sleep(self, wakeup: Wakeup) -> None:
        """Nothing can cancel a thread's wait from outside, so the signal of its task has to."""
        engine, parent = self._engine, self.job.options.parent
        signal = parent and engine.signal_of(parent)
        if signal:
            signal.add_done_callback(self._cancel_with_parent)
        try:
            engine.waits.block(lambda: [self.job], wakeup.wait, self._is_woken, None)
        finally:
            if signal:
                signal.remove_done_callback(self._cancel_with_parent)

    def _cancel_with_parent(self, signal: object) -> None:
        self._engine.lock.run(self._engine.scheduler.cancel, self.job, "its task was stopped")

    # Under the lock

    def _add(self, now: float, job: Job, loop: asyncio.AbstractEventLoop | None) -> object:
        engine = self._engine
        runner = engine.calling_threads if loop is None else engine.loops.runner(CallingCoroutines, loop)
        answer = engine.scheduler.add(now, job, self, job.options.parent, True, None, runner)
        if answer is NOTHING_TO_START:
            self._make_waker(loop)
        return answer

    def _finish(self, now: float, attempt: Attempt, outcome: Outcome | None) -> object:
        answer = None
        if outcome is PLAIN_SUCCESS:
            answer = self._engine.succeed(now, attempt, None)
        else:
            self._engine.scheduler.finish(now, attempt, None, outcome)
        self.job.runner.callers.pop(attempt, None)
        if self.attempt is attempt:
            self.attempt = None
        return answer

    def _leave(self, now: float) -> None:
        attempt = self.job.attempt
        self._engine.scheduler.cancel(now, self.job, None, interrupt=False)
        if attempt is not None:
            self._finish(now, attempt, None)

    def _is_woken(self) -> bool:
        return self.attempt is not None or self._status != UNSETTLED

    def _make_waker(self, loop: asyncio.AbstractEventLoop | None) -> object:
        if self.attempt is None and self._status == UNSETTLED:
            self._waker = Wakeup() if loop is None else loop.create_future()
        return self._waker

    def _grant(self, attempt: Attempt) -> bool:
        self.attempt = attempt
        if self._waker is None:
            return True
        self._wake(self._waker)
        return False

    def _wake(self, waker: "Wakeup | asyncio.Future[None]") -> None:
        if type(waker) is Wakeup:
            waker.ring()
        else:
            future: Any = waker
            if running_loop() is not self.job.runner.loop:
                with suppress(RuntimeError):  # The loop has closed, which its runner will notice.
                    future.get_loop().call_soon_threadsafe(_set_unless_cancelled, future, context=Context())
            elif not future.done():
                future.set_result(None)
        self._waker = None

    def done(self) -> bool:
        return self._status != UNSETTLED

    def _settle(self, status: int, value: Any, is_logged: bool = False) -> Callable[[], object] | None:
        if self._status == UNSETTLED:
            self._status, self._value = status, value
        if self._waker is not None:
            self._wake(self._waker)
        return None

    # On the loop

    def _cancel_own_task(self, attempt: Attempt) -> None:
        parent = self.job.options.parent
        if parent is not None and parent.stop_reason and parent.runner.loop is attempt.runner.loop:
            return  # Its task is being cancelled already, and a second cancel would cut the clean-up short.
        if self.attempt is attempt and self._asyncio_task is not None:
            self._has_cancelled_itself = self._asyncio_task.cancel()


def _set_unless_cancelled(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


class Slot(Call):
    """What `queue.slot()` returns: a context manager, for `with` or `async with`, to be used once."""

    __slots__ = ("_outer", "_running")
    _outer: Running | None
    _running: Running

    def __enter__(self) -> None:
        if self.thread:
            raise RuntimeError(_USED)
        try:
            self.wait()
            self._become_current()
        except BaseException:
            self.abandon()
            raise

    async def __aenter__(self) -> None:
        if self.thread:
            raise RuntimeError(_USED)
        try:
            loop = asyncio.get_running_loop()
            if (woken := self.line_up(loop)) is not None:
                await woken
            self.enter(loop)
            self._become_current()
        except BaseException:
            self.abandon()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        attempt, replacement = self._running[1], None
        try:
            # A block that is collected ends in somebody else's context.
            if get_running() is self._running:
                set_running(self._outer)
            if attempt.stop_reason is not None:
                is_late = error is None and isinstance(attempt.stop_reason[0], TaskTimeout)
                replacement = self.interruption(error) or (self.why_ended() if is_late else None)
                self.release()
            elif error is None:
                self.release(PLAIN_SUCCESS)
            elif isinstance(error, _CANCELLATIONS):
                self.release()
            else:
                self.release(self._engine.classifier.classify(attempt, None, error, may_retry=False))
        except BaseException:
            self.abandon()
            raise
        if replacement is not None:
            raise replacement from error

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)

    def _become_current(self) -> None:
        self._outer = get_running()
        self._running = self._engine, self.attempt, self.thread  # type: ignore[assignment]
        set_running(self._running)


def nested(engine: Engine, options: JobOptions, *, needs_worker: bool = False) -> JobOptions:
    """The options for a `slot()` or a call through `wrap`, which may borrow its parent's slot."""
    if around := enclosing():
        options = options.copy()
        options.enclosing = around
        options.parent = options.lender = next((it[1] for it in around if it[0] is engine), None)
        # A parent that runs in the executor can lend its slot, but not the executor's worker.
        is_for_executor = needs_worker and engine.settings.executor is not None
        if is_for_executor and any(it[1].runner is engine.pool for it in around):
            options.lender = None
    return options


def request_call(
    engine: Engine, base: JobOptions, key: Hashable, open_calls: tuple[Call, ...], patience: float | None
) -> Call:
    """A request of an attached client. `base` has the queue's own options.

    Args:
        open_calls: The caller's earlier requests. It may borrow the slot of one whose response is open.
        patience: For how long it sits out an unexplained hold if it is made outside any task.
    """
    options = JobOptions(0, ONE_START, key, engine.key_limits(key, is_request=True), base.retry)
    options.has_default_retry, options.deadline = base.has_default_retry, base.deadline
    for call in open_calls:
        if call._engine is engine:
            options.lender = call.attempt or options.lender
    options.is_call = options.is_request = True
    around = [it[1] for it in enclosing() if it[0] is engine] if get_running() else []
    if not around or all(attempt.job.options.is_call for attempt in around):
        options.longest_hold = patience
    if around:
        options.parent, inherited = around[0], around[0].job.options
        # Nothing else can stop a thread. A coroutine has had its cancel, and may be cleaning up.
        if around[0].stop_reason is not None and around[0].runner.loop is None:
            (reason,) = around[0].stop_reason
            if isinstance(reason, TaskTimeout):
                raise TaskTimeout(*reason.args)
            raise concurrent.futures.CancelledError("this request was not sent, as its task was aborted")
        options.priority, options.group = inherited.priority, around[-1].job.options.group
        options.retry, options.has_default_retry = inherited.retry, inherited.has_default_retry
        if inherited.is_call:  # A block is never retried, but its requests are.
            options.retry, options.has_default_retry = base.retry, base.has_default_retry
        ends = [timer[0] for attempt in around if (timer := attempt.job.deadline_timer)]
        options.deadline = max(0.0, min(ends) - engine.settings.clock.now()) if ends else None
    return Call(engine, options)
