"""A `slot()` block: a job that its own caller runs."""

import asyncio
import concurrent.futures
from types import TracebackType

from .._admission.ticket import Terms
from .._engine.caller import Caller
from .._engine.engine import Engine
from .._runners.caller import CallingCoroutines, CallingThreads
from .._scheduling import short_cut
from .._scheduling.job import EMPTY_CONTEXT, NO_KEYWORDS, Attempt, Job
from .._scheduling.replies import NOTHING_TO_START
from .._values.errors import TaskTimeout
from .._values.outcome import PLAIN_SUCCESS, Outcome
from .current import Running, enclosing, get_running, set_running

_USED = "a slot() can be entered only once: call queue.slot() anew for each block"
_CANCELLATIONS = (asyncio.CancelledError, concurrent.futures.CancelledError, GeneratorExit, KeyboardInterrupt)


def slot() -> None:
    """Stands for a block's function."""


class Slot(Caller):
    """What `queue.slot()` returns: a context manager, for `with` or `async with`, to be used once."""

    __slots__ = ("_outer", "_runner", "_running")
    ticket: Job
    grant: Attempt | None
    _outer: Running | None
    _runner: CallingThreads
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
            woken = self.line_up(loop)
            if woken is not None:
                await woken
            self.enter(loop)
            self._become_current()
        except BaseException:
            self.abandon()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        attempt = self._running[1]
        replacement = None
        try:
            # A block that is collected ends in somebody else's context.
            if get_running() is self._running:
                set_running(self._outer)
            if attempt.stop_reason is not None:
                is_late = error is None and isinstance(attempt.stop_reason[0], TaskTimeout)
                replacement = self.why_ended() if is_late else None
                replacement = self.interruption(error) or replacement
                outcome = None
            elif error is None:
                outcome = PLAIN_SUCCESS
            elif isinstance(error, _CANCELLATIONS):
                outcome = None
            else:
                outcome = self._engine.settings.classifier.classify(attempt, None, error, may_retry=False)
            self._asyncio_task = None
            if not self._engine.lock.is_inherited:
                self._engine.lock.run_pair(self._finish, attempt, outcome, None)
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
        assert self.grant is not None
        self._outer = get_running()
        self._running = self._engine.attempts, self.grant, self.thread
        set_running(self._running)

    # Under the lock

    def _add(self, now: float, loop: asyncio.AbstractEventLoop | None, _: None) -> object:
        engine = self._engine
        job = self.ticket
        runner = engine.calling_threads if loop is None else engine.loops.site(CallingCoroutines, loop)
        self._runner = runner
        if job.terms.parent is not None:
            return engine.scheduler.jobs.add(now, job, self, job.terms.parent, True, None, runner)
        reply = short_cut.add(engine.scheduler, now, job, self, runner)
        if reply is NOTHING_TO_START:
            self._make_waker(loop)
        return reply

    def _enter(self, now: float, grant: Attempt, _: None) -> object:
        return self._engine.scheduler.jobs.enter(now, grant)

    def _finish(self, now: float, attempt: Attempt, outcome: Outcome | None) -> object:
        reply = None
        if outcome is PLAIN_SUCCESS:
            reply = self._engine.attempts.succeed(now, attempt, None)
        else:
            self._engine.scheduler.jobs.finish(now, attempt, None, outcome)
        self._runner.forget(attempt)
        self.grant = None
        return reply

    def _leave(self, now: float) -> None:
        attempt = self.ticket.grant
        self._engine.scheduler.jobs.cancel(now, self.ticket, None, interrupt=False)
        if attempt is not None:
            self._finish(now, attempt, None)


def new_slot(engine: Engine, terms: Terms) -> Slot:
    if get_running() is not None:
        terms = nested(engine, terms)
    return Slot(engine, Job(slot, (), NO_KEYWORDS, EMPTY_CONTEXT, terms, None))


def nested(engine: Engine, terms: Terms, *, needs_worker: bool = False) -> Terms:
    """The terms for a `slot()` or a call through `wrap`, which may borrow its parent's slot."""
    around = enclosing()
    if not around:
        return terms
    terms = terms.copy()
    terms.enclosing = around
    ours = tuple(attempt for supervisor, attempt, _ in around if supervisor is engine.attempts)
    if ours:
        terms.nest_in(ours[0])
    # A parent that runs in the executor can lend its slot, but not the executor's worker.
    is_for_executor = needs_worker and engine.settings.executor is not None
    if not (is_for_executor and any(attempt.site is engine.workers.pool for attempt in ours)):
        terms.lenders = ours
    return terms
