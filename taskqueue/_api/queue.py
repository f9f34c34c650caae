"""`TaskQueue`: its arguments, its controls and its end. The ways to add work are in `submit.py`."""

from __future__ import annotations

import asyncio
import sys
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor
from itertools import count
from types import TracebackType
from typing import TYPE_CHECKING, Any

from .._engine import process
from .._engine.classifier import Classifier, Rules
from .._engine.engine import Engine
from .._engine.options import Options, check_key
from .._engine.settings import PerKey, Settings
from .._engine.task import Latch, Task
from .._limits.interface import Limit
from .._limits.parse import ConcurrencyLike, RateLike
from .._runners.running import enclosing
from .._scheduling import controls
from .._scheduling.terms import Terms
from .._support import checks
from .._support.checks import Duration
from .._support.compat import has_interrupted_a_holder
from .._support.log import logger
from .._time.clock import NEVER, Clock
from .._time.real_clock import RealClock
from .._values.events import Event
from .._values.failure import Failure
from .._values.retry import Retry
from .._values.stats import Stats
from .submit import Submitter

if TYPE_CHECKING:
    from typing_extensions import Self

_serials = count(1)


class TaskQueue(Submitter, Executor):
    """Runs functions and coroutines within limits. Every call is safe from any thread.

    Durations are seconds, or a `timedelta`.

    Args:
        concurrency: The most tasks that run at once, or "auto". `None` limits only threads, to 256.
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
        on_event: Called with an `Event` for each step of each task, and for each change of a limit.
        budget: The most to spend in any units of `stats().spent`, such as `{"usd": 20}`.
    """

    # A queue that knows more about its tasks, as `http_queue` does, replaces these.
    _rules = Rules()
    _settings_class: Callable[..., Settings] = Settings

    def __init__(
        self,
        concurrency: ConcurrencyLike | None = None,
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
        on_event: Callable[[Event], object] | None = None,
        budget: Mapping[str, float] | None = None,
    ) -> None:
        checks.hook("is_failure", is_failure)
        checks.hook("cooldown_from", cooldown_from)
        checks.hook("on_event", on_event)
        longest = checks.optional_seconds("max_cooldown", max_cooldown)
        settings = self._settings_class(
            name=f"queue-{next(_serials)}" if name is None else checks.text("name", name),
            max_size=checks.optional_count("max_size", max_size),
            clock=RealClock() if clock is None else clock,
            executor=executor,
            classifier=Classifier(is_failure, cooldown_from, longest, self._rules),
            on_event=on_event,
            per_key=per_key,
            budget=budget,
        )
        settings.use_limits(settings.checked_rates(rate), settings.checked_cap(concurrency))
        terms = Terms().changed(
            key_limits=None if callable(per_key) else settings.limits_of(None),
            retry=settings.checked_retry(retry),
            timeout=checks.optional_seconds("timeout", timeout),
            deadline=checks.optional_seconds("deadline", deadline),
        )
        self._use(Options(terms, {}))
        self._adopt(Engine(settings))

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
        return self._engine.lock.read(lambda: self._engine.scheduler.admission.waiting)

    @property
    def pending(self) -> int:
        """The slots in use."""
        return self._engine.lock.read(self._engine.scheduler.snapshots.slots_in_use)

    def stats(self, *, key: Hashable = None) -> Stats:
        """A consistent snapshot of the state and the counters, of the whole queue or of one key."""
        return self._engine.stats(check_key(key))

    def on_idle(self) -> Task[None]:
        """A future, to block on or await, that is done once `size` and `pending` are both 0."""
        return self._when_idle(hears_failure=True)

    def __repr__(self) -> str:
        """It does without the queue's lock, as a handler of the log calls it while holding its own."""
        scheduler = self._engine.scheduler
        counts = f"{scheduler.snapshots.slots_in_use()} running, {scheduler.admission.waiting} waiting"
        return f"<{type(self).__name__} {self.name!r} {scheduler.lifecycle.state}: {counts}>"

    # Controls

    @property
    def concurrency(self) -> int | None:
        """The cap now in force. A new one holds from the next start, and stops nothing."""
        return self.stats().concurrency

    @concurrency.setter
    def concurrency(self, concurrency: ConcurrencyLike | None) -> None:
        self._engine.lock.run(self._set_cap, self._engine.settings.checked_cap(concurrency))

    @property
    def rate(self) -> Limit | tuple[Limit, ...] | None:
        """The rate as set (`stats().rate` is its value now). A new one counts recent starts too.

        Raises:
            ValueError: A task in the queue could never start under the new rate.
        """
        limits = self._engine.settings.rates
        return limits[0] if len(limits) == 1 else limits or None

    @rate.setter
    def rate(self, rate: RateLike | None) -> None:
        if objection := self._engine.lock.run(self._set_rates, self._engine.settings.checked_rates(rate)):
            raise objection

    def _set_cap(self, now: float, cap: int | Limit | None) -> None:
        self._set_limits(self._engine.settings.rates, cap)

    def _set_rates(self, now: float, rates: tuple[Limit, ...]) -> ValueError | None:
        try:
            controls.check_that_costs_fit(self._engine.scheduler, rates)
        except ValueError as misfit:
            return ValueError(
                f"rate must suit the tasks that are already in the queue, but for one, {misfit}"
            )
        self._set_limits(rates, self._engine.settings.cap)
        return None

    def _set_limits(self, rates: tuple[Limit, ...], cap: int | Limit | None) -> None:
        engine = self._engine
        engine.settings.use_limits(rates, cap)
        if engine.last_threads is None:
            engine.use_limits()

    def cooldown_for(self, seconds: Duration, *, key: Hashable = None) -> None:
        """Start nothing, or nothing of this key, for `seconds`. Of overlapping calls the latest end wins."""
        length = self._engine.settings.classifier.capped_cooldown("seconds", seconds)
        limits = None if key is None else self._engine.key_limits(check_key(key))
        self._control(controls.cool_down, length, key, limits)

    def pause(self) -> None:
        """Start nothing until `resume()`. Running tasks finish, and retry delays are frozen."""
        scheduler = self._engine.scheduler
        self._engine.lock.run(scheduler.change_state, "pause")
        for attempts, attempt, _ in enclosing():
            if attempts is self._engine.attempts:
                attempt.paused_at = scheduler.admission.paused_at

    def resume(self) -> None:
        """End a pause."""
        self._engine.lock.run(self._engine.scheduler.change_state, "resume")

    def stop(self) -> None:
        """As `pause()`, but until the next task is added."""
        self._engine.lock.run(self._engine.scheduler.change_state, "stop")

    def abort(self, reason: object = None) -> None:
        """Abort every task and refuse new ones. Does not wait; `on_idle()` tells when all have ended."""
        self._control(controls.abort, reason)

    def _control(self, control: Callable[..., Any], *args: object) -> Any:
        return self._engine.lock.run(control, self._engine.scheduler, *args)

    # Ending

    def shutdown(
        self, wait: bool = True, *, cancel_futures: bool = False, timeout: Duration | None = None
    ) -> None:
        """Refuse new tasks and finish the accepted ones, lifting any pause. Tasks may still `add` follow-ups.

        Args:
            wait: Block until all is finished.
            cancel_futures: Cancel what is waiting, and allow no retries or follow-ups.
            timeout: After this long, abort what is left and log how much that was. The wait then ends even
                if a thread's callable has yet to return.

        Raises:
            DeadlockError: The wait could never end, as inside one of the queue's own tasks.
        """
        engine = self._engine
        idle = self._begin_shutdown(cancel_futures, timeout)
        if not wait or engine.lock.is_held_here() or has_interrupted_a_holder():
            return
        if not engine.settings.clock.runs_itself and not idle._wait(process.EXPLAIN_AFTER):
            logger.warning("%r: shutdown may be waiting for its VirtualClock to be advanced", self.name)
        elif self.stats().state == "aborted" and not idle._wait(process.EXPLAIN_AFTER):
            logger.warning("%r: aborted, but waits for %d running call(s) to return", self.name, self.pending)
        if idle.result() is not False:
            for thread in self._threads_to_join():
                thread.join()
            while engine.has_callbacks_on_own_loop():
                time.sleep(0.001)
            for own_loop in engine.loops.own_loops.copy():
                own_loop.join_if_unused()

    async def aclose(self, *, cancel_futures: bool = False, timeout: Duration | None = None) -> None:
        """`shutdown`, without blocking the loop."""
        if await self._begin_shutdown(cancel_futures, timeout) is not False:
            engine = self._engine
            while (
                any(thread.is_alive() for thread in self._threads_to_join())
                or engine.has_callbacks_on_own_loop()
            ):
                await asyncio.sleep(0.001)

    def _begin_shutdown(self, cancel_futures: bool, timeout: Duration | None) -> Latch:
        """The latch gives `False` if the wait ends with callables still running."""
        seconds = checks.optional_seconds("timeout", timeout, zero=True)
        self._control(controls.shut_down, cancel_futures)
        idle = self._when_idle(hears_failure=False, is_bounded=seconds is not None)
        if seconds is not None:
            self._control(controls.abort_unless_idle_within, seconds, idle)
        return idle

    def _when_idle(self, *, hears_failure: bool, is_bounded: bool = False) -> Latch:
        waiter = Latch(self._engine, [None] if is_bounded else "idle")
        self._control(controls.watch_for_idle, waiter, hears_failure)
        return waiter

    def _leave_block(self, error: BaseException | None) -> None:
        """Most errors leave the work to finish. These do not."""
        engine = self._engine
        if error is None:
            return
        if isinstance(error, KeyboardInterrupt) or isinstance(error.__context__, KeyboardInterrupt):
            self._control(controls.abort_for_ctrl_c)
        elif isinstance(error, asyncio.CancelledError):
            self.abort()
        elif not engine.settings.clock.runs_itself and engine.scheduler.wake_at < NEVER:
            self.abort("the test ended with an error")  # Nobody is left to advance the clock.

    def _threads_to_join(self) -> list[threading.Thread]:
        """They are only finishing callbacks. One of them must not wait for another, which may wait for it."""
        threads = self._engine.finishing_threads()
        is_in_callback = threading.get_ident() in self._engine.lock.threads_in_callbacks()
        return [] if is_in_callback or threading.current_thread() in threads else threads

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._leave_block(error)
        try:
            self.shutdown()
        except KeyboardInterrupt:
            if self.stats().state != "aborted":  # A second Ctrl-C breaks the wait.
                self._control(controls.abort_for_ctrl_c)
                self.shutdown()
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._leave_block(error)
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
