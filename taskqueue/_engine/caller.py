"""A thread or a coroutine that waits for its own ticket's turn, and then does the work itself.

A `slot()` block is one kind, and a request of an attached client is the other.
"""

import asyncio
import concurrent.futures
import threading
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any

from .._admission.ticket import Grant, Ticket
from .._safety.blocking import INTERRUPTED
from .._scheduling.job import Attempt
from .._scheduling.states import RAISED, UNSETTLED
from .._support.compat import running_loop
from .._support.wakeup import Wakeup, set_unless_done
from .._values.errors import DeadlockError, QueueClosed, TaskTimeout
from .._values.stats import State
from .engine import Engine


class Caller:
    """Only its own thread or coroutine may wait on it."""

    __slots__ = (
        "_asyncio_task",
        "_engine",
        "_has_cancelled_itself",
        "_status",
        "_value",
        "_waker",
        "grant",
        "thread",
        "ticket",
    )
    _value: Any

    def __init__(self, engine: Engine, ticket: Ticket) -> None:
        self.ticket = ticket
        self.grant: Grant | None = None  # While it holds a slot.
        self.thread = 0  # Until it has lined up.
        self._engine = engine
        self._status: int = UNSETTLED
        self._waker: Wakeup | asyncio.Future[None] | None = None
        self._asyncio_task: asyncio.Task[Any] | None = None
        self._has_cancelled_itself = False

    def wait(self) -> None:
        """Block until there is a slot and a start. If it raises, the caller must `abandon` its ticket."""
        wakeup = self.line_up(None)
        if wakeup is not None:
            self._sleep(wakeup)
        self.enter(None)

    async def wait_async(self) -> None:
        loop = asyncio.get_running_loop()
        woken = self.line_up(loop)
        if woken is not None:
            await woken
        self.enter(loop)

    def line_up(self, loop: asyncio.AbstractEventLoop | None) -> Any:
        """Returns what to wait on before `enter`, unless the wait is over already. A loop gets a future."""
        lock = self._engine.lock
        if lock.is_held_here():
            raise DeadlockError(INTERRUPTED)
        if not self.thread:
            self.thread = threading.get_ident()
            lock.run_pair(self._add, loop, None, None)
        if self._waker is not None or self.grant is not None:
            return self._waker
        return lock.read(self._make_waker, loop)

    def enter(self, loop: asyncio.AbstractEventLoop | None) -> None:
        grant = self.grant
        if grant is not None and (grant.awaits_entry or self.ticket.terms.timeout is not None):
            self._engine.lock.run_pair(self._enter, grant, None, None)
        if self._status != UNSETTLED:
            raise self.why_ended()
        if loop is not None:
            self._asyncio_task = asyncio.current_task(loop)

    def abandon(self) -> None:
        """Leave the line or give the slot back, whichever it takes. No retry follows."""
        self._asyncio_task = None
        if not self._engine.lock.is_inherited:
            self._engine.lock.run(self._leave)

    def interruption(self, error: BaseException | None) -> BaseException | None:
        """If `error` is the cancel by which the queue stopped this caller, what to raise in its place."""
        task = self._asyncio_task
        self._asyncio_task = None
        if not self._has_cancelled_itself or task is None:
            return None
        others: int = task.uncancel() if hasattr(task, "uncancel") else 0  # Python 3.10 does not count them.
        return self.why_ended() if isinstance(error, asyncio.CancelledError) and not others else None

    def why_ended(self) -> BaseException:
        """The error for a caller that the queue has turned away, or has asked to stop."""
        grant = self.ticket.grant
        reason: Any = grant.stop_reason[0] if grant and grant.stop_reason else self._value
        if self._status == RAISED or isinstance(reason, TaskTimeout):
            assert isinstance(reason, BaseException)
            return reason
        state = self._engine.scheduler.lifecycle.state
        if state in (State.ABORTED, State.CLOSED):
            what = "call" if self.ticket.is_request else "slot()"
            return QueueClosed(
                f"{self._engine.name!r} was {state}, which ended this {what}; "
                "to let it finish, shut the queue down with no timeout and no cancel_futures"
            )
        return concurrent.futures.CancelledError(reason)

    def _sleep(self, wakeup: Wakeup) -> None:
        """Nothing can cancel a thread's wait from outside, so the signal of its task has to."""
        engine = self._engine
        parent = self.ticket.terms.parent
        signal = engine.attempts.signal_of(parent) if isinstance(parent, Attempt) else None
        if signal:
            signal.add_done_callback(self._cancel_with_parent)
        try:
            engine.waits.block(lambda: [self.ticket], wakeup.wait, self.is_woken, None)
        finally:
            if signal:
                signal.remove_done_callback(self._cancel_with_parent)

    def _cancel_with_parent(self, signal: object) -> None:
        self._engine.lock.run(self._engine.scheduler.cancel, self.ticket, "its task was stopped")

    # Under the lock. The commands have the two arguments of `run_pair`.

    @abstractmethod
    def _add(self, now: float, loop: asyncio.AbstractEventLoop | None, _: None) -> object: ...

    @abstractmethod
    def _enter(self, now: float, grant: Any, _: None) -> object: ...

    @abstractmethod
    def _leave(self, now: float) -> None: ...

    def is_woken(self) -> bool:
        return self.grant is not None or self._status != UNSETTLED

    def done(self) -> bool:
        return self._status != UNSETTLED

    def _make_waker(self, loop: asyncio.AbstractEventLoop | None) -> object:
        if self.grant is None and self._status == UNSETTLED:
            self._waker = Wakeup() if loop is None else loop.create_future()
        return self._waker

    def _grant(self, grant: Grant) -> bool:
        self.grant = grant
        if self._waker is None:
            return True
        self._wake(self._waker)
        return False

    def _settle(self, status: int, value: Any, is_logged: bool = False) -> Callable[[], object] | None:
        if self._status == UNSETTLED:
            self._value = value
            self._status = status
        if self._waker is not None:
            self._wake(self._waker)
        return None

    def _wake(self, waker: "Wakeup | asyncio.Future[None]") -> None:
        if isinstance(waker, Wakeup):
            waker.ring()
        elif running_loop() is not self.ticket.site.loop:
            with suppress(RuntimeError):  # The loop has closed, which its site will notice.
                waker.get_loop().call_soon_threadsafe(set_unless_done, waker, context=Context())
        else:
            set_unless_done(waker)
        self._waker = None

    # On the loop

    def _cancel_own_task(self, grant: Grant) -> None:
        parent = self.ticket.terms.parent
        if parent is not None and parent.stop_reason and parent.site.loop is grant.site.loop:
            return  # Its task is being cancelled already, and a second cancel would cut the clean-up short.
        if self.grant is grant and self._asyncio_task is not None:
            self._has_cancelled_itself = self._asyncio_task.cancel()
