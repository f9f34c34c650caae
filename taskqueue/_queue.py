"""`TaskQueue`: its arguments, its controls and its end. The ways to add work are in `adding.py`."""

import asyncio
import sys
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from itertools import count
from types import TracebackType
from typing import Any

from typing_extensions import Self

from . import _checks as checks
from . import _controls as controls
from ._checks import Duration
from ._classifier import Judge
from ._clock import Clock
from ._conventions import Conventions
from ._engine import Engine
from ._express import ExpressEngine
from ._failure import Failure
from ._limits.interface import Limit
from ._limits.parse import RateLike
from ._log import logger
from ._options import Options, check_key, key_limits
from ._retry import Retry
from ._safety import process
from ._scheduling.job import Terms
from ._settings import PerKey, Settings
from ._stats import Stats
from ._submit import Adder
from ._task import Latch, Task
from ._timer import RealClock

_serials = count(1)


class TaskQueue(Adder, Executor):
    """Runs functions and coroutines within limits. Every call is safe from any thread.

    Durations are seconds, or a `timedelta`.

    Args:
        concurrency: The most tasks that run at once. With `None`, only threads are limited, to 256.
        max_size: The most tasks that the queue holds, running ones included.
        name: Shown in logs, thread names and metrics.
        rate: How often tasks may start: "100/min", "auto", a rate object, or a list of them.
        retry: How many more times a failing task runs, or a `Retry`.
        max_cooldown: Longer cooldowns are cut to this.
        clock: A `taskqueue.testing.VirtualClock`, in tests.
        is_failure: Says whether a returned value is a failed attempt.
        cooldown_from: Gives the seconds for which a failure holds the queue, or `None`.
        timeout: Bounds each attempt.
        deadline: Bounds each task from when it is added, waiting and retries included.
        per_key: Limits for each key, or a function from key to them.
        executor: Runs thread tasks there instead, such as on a process pool. Needs `concurrency`.
        conventions: For add-ons such as `http_queue`; not a stable interface.
    """

    def __init__(
        self,
        concurrency: int | None = None,
        *,
        max_size: int | None = None,
        name: str | None = None,
        rate: RateLike | None = None,
        retry: int | Retry = 0,
        max_cooldown: Duration | None = None,
        clock: Clock | None = None,
        is_failure: Callable[[Any], object] | None = None,
        cooldown_from: Callable[[Failure], Duration | None] | None = None,
        timeout: Duration | None = None,
        deadline: Duration | None = None,
        per_key: PerKey | None = None,
        executor: Executor | None = None,
        conventions: Conventions | None = None,
    ) -> None:
        checks.hook("is_failure", is_failure)
        checks.hook("cooldown_from", cooldown_from)
        conventions = conventions or Conventions()
        longest = None if max_cooldown is None else checks.seconds("max_cooldown", max_cooldown)
        settings = Settings(
            name=f"queue-{next(_serials)}" if name is None else checks.text("name", name),
            concurrency=concurrency,
            max_size=checks.optional_count("max_size", max_size),
            clock=RealClock() if clock is None else clock,
            executor=executor,
            judge=Judge(is_failure, cooldown_from, longest, conventions),
            conventions=conventions,
            per_key=per_key,
        )
        settings.use_limits(settings.checked_limits(rate))
        terms = Terms(
            retry=settings.checked_retry(retry),
            timeout=checks.optional_seconds("timeout", timeout),
            deadline=checks.optional_seconds("deadline", deadline),
        )
        self._use(Options(terms))
        self._adopt(ExpressEngine(settings))

    def _adopt(self, engine: Engine) -> None:
        self._engine = engine
        process.register(engine, self)

    # Looking on

    @property
    def name(self) -> str:
        return self._engine.name

    @property
    def size(self) -> int:
        """Tasks that are waiting, for a first attempt or for a retry."""
        return self._engine.read(lambda: self._engine.core.waiting)

    @property
    def pending(self) -> int:
        """Tasks that hold a slot."""
        return self._engine.read(lambda: len(self._engine.core.running))

    def stats(self) -> Stats:
        """A consistent snapshot of the state and the counters."""
        return self._engine.stats()

    def on_idle(self) -> Task[None]:
        """A future, to block on or await, that is done once `size` and `pending` are both 0."""
        return self._when_idle(heeds_failure=True)

    def __repr__(self) -> str:
        stats = self.stats()
        return f"<TaskQueue {self.name!r} {stats.state}: {stats.running} running, {stats.waiting} waiting>"

    # Controls

    @property
    def concurrency(self) -> int | None:
        """The cap. A new one holds from the next start, and stops nothing."""
        return self._engine.settings.concurrency

    @concurrency.setter
    def concurrency(self, concurrency: int | None) -> None:
        self._control(controls.resize, self._engine.settings.checked_concurrency(concurrency))

    @property
    def rate(self) -> Limit | tuple[Limit, ...] | None:
        """The rate as set (`stats().rate` is its value now). A new one counts recent starts too.

        Raises:
            ValueError: A task in the queue could never start under the new rate.
        """
        limits = self._engine.settings.limits
        return limits[0] if len(limits) == 1 else limits or None

    @rate.setter
    def rate(self, rate: RateLike | None) -> None:
        if objection := self._control(controls.retune, self._engine.settings.checked_limits(rate)):
            raise objection

    def cooldown_for(self, seconds: Duration, *, key: Hashable = None) -> None:
        """Start nothing, or nothing of this key, for `seconds`. Of overlapping calls the latest end wins."""
        length = self._engine.settings.judge.capped_cooldown("seconds", seconds)
        limits = None if key is None else key_limits(self._engine, check_key(key))
        self._control(controls.cool_down, length, key, limits)

    def pause(self) -> None:
        """Start nothing until `resume()`. Running tasks finish, and retry delays are frozen."""
        self._control(controls.apply, "pause")

    def resume(self) -> None:
        """End a pause."""
        self._control(controls.apply, "resume")

    def stop(self) -> None:
        """As `pause()`, but until the next task is added."""
        self._control(controls.apply, "stop")

    def abort(self, reason: object = None) -> None:
        """Abort every task and refuse new ones. Does not wait; `on_idle()` tells when all have ended."""
        self._control(controls.abort, reason)

    def _control(self, control: Callable[..., Any], *args: object) -> Any:
        return self._engine.act(control, self._engine, *args)

    # Ending

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse new tasks and finish the accepted ones, lifting any pause. Tasks may still `add` follow-ups.

        Args:
            wait: Block until all is finished.
            cancel_futures: Cancel what is waiting, and allow no retries or follow-ups.

        Raises:
            DeadlockError: The wait could never end, as inside one of the queue's own tasks.
        """
        engine = self._engine
        self._control(controls.shut_down, cancel_futures)
        if not wait or engine.is_held_here():
            return
        idle = self._when_idle(heeds_failure=False)
        if not engine.settings.clock.runs_itself and not idle._wait(process.EXPLAIN_AFTER):
            logger.warning("%r: shutdown may be waiting for its VirtualClock to be advanced", self.name)
        elif self.stats().state == "aborted" and not idle._wait(process.EXPLAIN_AFTER):
            logger.warning("%r: aborted, but waits for %d running call(s) to return", self.name, self.pending)
        idle.result()
        for thread in self._threads_to_join():
            thread.join()

    async def aclose(self, *, cancel_futures: bool = False) -> None:
        """`shutdown`, without blocking the loop."""
        self._control(controls.shut_down, cancel_futures)
        await self._when_idle(heeds_failure=False)
        while any(thread.is_alive() for thread in self._threads_to_join()):
            await asyncio.sleep(0.001)

    def _when_idle(self, *, heeds_failure: bool) -> Latch:
        waiter = Latch(self._engine, "idle", heeds_failure=heeds_failure)
        self._control(controls.watch_for_idle, waiter)
        return waiter

    def _threads_to_join(self) -> list[threading.Thread]:
        """They are only finishing callbacks. One of them must not wait for another, which may wait for it."""
        threads = self._engine.finishing_threads()
        return [] if threading.current_thread() in threads else threads

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._control(controls.leave_block, error)
        try:
            self.shutdown()
        except KeyboardInterrupt:
            if self.stats().state != "aborted":  # A second Ctrl-C breaks the wait.
                self._control(controls.interrupt)
                self.shutdown()
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._control(controls.leave_block, error)
        try:
            await self.aclose()
        except asyncio.CancelledError:
            if not isinstance(error, asyncio.CancelledError):
                self.abort()
                await self.aclose()
            raise

    def __del__(self) -> None:
        # While finalising, a frozen daemon thread may hold the lock; and the exit hook has run.
        if hasattr(self, "_engine") and not sys.is_finalizing():
            self._control(controls.let_go, "the queue was dropped")
