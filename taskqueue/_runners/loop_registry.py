"""Finds or makes the runners that one queue has on event loops.

A *runner* starts the queue's jobs in one place. Each loop may have two. A `LoopRunner` runs coroutine tasks.
A `CallingCoroutines` wakes *callers*: coroutines that wait for their turn and then do the work themselves,
as in a `slot()` block. A runner *retires* when it has no jobs left, and is then forgotten here.

An *own loop* is one that the library runs on a background thread, for coroutines that were added from outside
any loop. All queues share the own loops. There can be several, because code on one may block it while it
waits for other coroutines, which must then run on another.
"""

import asyncio
import threading
from typing import Any, TypeVar

from .._scheduling.job import Job
from .._support.compat import running_loop
from .caller import CallingCoroutines
from .loops import ANCESTOR, LoopRunner, OnLoop, Reports
from .own_loop import OwnLoop, own_loop_for, own_loop_of

Kind = TypeVar("Kind", bound=OnLoop)


class Loops:
    """The runners of one queue. Call its methods with the queue's lock held."""

    def __init__(self, reports: Reports) -> None:
        """`reports` is where the runners report to the queue. Each queue has one, which identifies it."""
        self.runners: dict[OnLoop, None] = {}
        self.own_loops: set[OwnLoop] = set()  # Those of the library's own loops that the queue has used.
        self._taking_jobs: dict[tuple[type, object], Any] = {}
        self._kept: CallingCoroutines | None = None  # The one runner that does not retire when idle.
        self._reports = reports

    def runner_of(self, job: Job) -> LoopRunner:
        """Raises if the job needs the library's own loop, and the system refuses a thread or a socket."""
        loop = job.loop or self._own_loop_for(job).loop
        return self._taking_jobs.get((LoopRunner, loop)) or self._make(LoopRunner, loop)

    def _own_loop_for(self, job: Job) -> OwnLoop:
        """Choose an own loop that will not be blocked by code that waits for this job.

        The code that adds the job may block the loop it runs on. So may the job's *ancestor*: the coroutine
        task on an own loop from which that code descends, perhaps by way of a thread.
        """
        blocked = running_loop()
        queue, own_loop = job.context.get(ANCESTOR) or (None, None)
        # `own_loop_of` gives `None` for a user's loop, and in a forked child for the parent's own loops.
        if queue and own_loop and own_loop_of(own_loop.loop) and not own_loop_of(blocked):
            # An ancestor in this same queue shares its loop with the job, as objects such as HTTP clients are
            # tied to the loop that first used them. If it blocks on the job, the queue detects the deadlock.
            if queue() is self._reports:
                return own_loop
            blocked = own_loop.loop
        return own_loop_for(blocked)

    def runner_of_callers(self, loop: asyncio.AbstractEventLoop) -> CallingCoroutines:
        """The runner that wakes callers on this loop.

        The latest such runner is kept while idle, or callers that come one by one would each set one up.
        """
        if self._kept is not None and self._kept.loop is loop:
            return self._kept
        runner = self._taking_jobs.get((CallingCoroutines, loop)) or self._make(CallingCoroutines, loop)
        if runner.own_loop is None:  # A kept runner on an own loop would keep that loop's thread alive.
            self._stop_keeping()
            runner.is_kept = True
            self._kept = runner
        return runner

    def _stop_keeping(self) -> None:
        kept = self._kept
        self._kept = None
        if kept is not None:
            kept.is_kept = False
            if not kept.jobs:
                kept.retire()

    def _make(self, kind: type[Kind], loop: asyncio.AbstractEventLoop) -> Kind:
        runner = kind(loop, self._reports, self._forget)
        if runner.own_loop is not None:
            runner.own_loop.keep_running(runner)
            self.own_loops.add(runner.own_loop)
        self.runners[runner] = None
        runner.open()
        self._taking_jobs[kind, loop] = runner
        return runner

    def seal(self, runner: OnLoop) -> bool:
        """Give this runner no more jobs. Returns whether it was still taking them.

        Later jobs for its loop, such as clean-up work while the loop shuts down, get a new runner.
        """
        is_open = self._taking_jobs.get((type(runner), runner.loop)) is runner
        if is_open:
            del self._taking_jobs[type(runner), runner.loop]
        if runner is self._kept:
            self._stop_keeping()
        return is_open

    def _forget(self, runner: OnLoop) -> None:
        self.seal(runner)
        if runner.own_loop is not None:
            runner.own_loop.release(runner)
        self.runners.pop(runner, None)

    def close(self) -> None:
        self._stop_keeping()
        for own_loop in self.own_loops:
            own_loop.stop_if_unused()

    def on_users_loops(self) -> list[OnLoop]:
        return [runner for runner in self.runners if runner.own_loop is None]

    def stopped_here(self) -> list[asyncio.AbstractEventLoop]:
        """The user's loops that this thread ran last and nobody runs now. They stall if it blocks."""
        here = threading.get_ident()
        return [it.loop for it in self.on_users_loops() if it.thread == here and not it.loop.is_running()]
