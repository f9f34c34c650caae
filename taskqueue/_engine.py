"""The path of a task, from `add` to its result. Read it from the top.

The engine tells the core what happened, and hands what the core starts to a thread or a loop.
Threads, loops and tasks refer to the engine, never to the `TaskQueue`, so that one can be dropped.
A method that calls `act` or `read`, or runs a task, is called without the lock; the rest, with it.
"""

import threading
from collections import OrderedDict
from collections.abc import Coroutine, Hashable
from contextvars import Context
from functools import lru_cache, partial
from typing import Any

from . import _cancelling as cancelling
from . import _time_limits as time_limits
from ._current import RUNNING
from ._errors import QueueClosed, QueueFull
from ._limits.interface import Cost
from ._lock import Monitor
from ._log import logger, name_of
from ._meter_desk import MeterDesk
from ._runners import executor as foreign
from ._runners.hosts import Hosts
from ._runners.loops import LoopHost
from ._runners.threads import Pool
from ._safety import awaiting, recovery
from ._safety.blocking import Blocking
from ._safety.interrupts import ctrl_c
from ._scheduling.job import SUCCESS, Attempt, Job, Verdict
from ._scheduling.lifecycle import FINAL
from ._scheduling.scheduler import Scheduler
from ._settings import Settings
from ._stats import State, Stats
from ._task import CANCELLED, RAISED, RETURNED, Latch, Raised, Task

_LONG_COOLDOWN = 10.0  # A hold this long looks like a hang unless it is explained.
_RUNNING = State.RUNNING


@lru_cache(maxsize=256)
def _is_coroutine_type(kind: type) -> bool:
    """Asks the type, as `isinstance` would run the code of a proxy object, and is slow besides."""
    return issubclass(kind, Coroutine)


def _nothing() -> None:
    pass


class Engine(Monitor):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.name = settings.name
        self.now = settings.clock.now()
        self.desk = MeterDesk(self)
        self.core = Scheduler(settings.concurrency, settings.limits, self.desk)
        self.pool = Pool(self.name, self.lock, self.serve)
        self.hosts = Hosts(self, self.core.runners)
        self.alarm = settings.clock.alarm(self)
        self.blocking = Blocking(self)
        # Jobs whose `put` waits for room, each with what it waits on and whether it may be a follow-up.
        self.lobby: OrderedDict[Job, tuple[Latch, bool]] = OrderedDict()
        self.idle_waiters: dict[Latch, None] = {}
        self.failure: Raised | None = None
        self.closed_because = "it was shut down"
        self.allows_follow_ups = True
        self.allows_retries = True
        self.has_seen_costs = False
        self.last_threads: list[threading.Thread] | None = None  # Known once the queue is wound up.
        self.was_interrupted = False  # Unlike `ctrl_c`, this outlasts an add to another queue.
        self.is_inherited = False
        self._clock_now = settings.clock.now

    # Adding

    def add(self, job: Job, on_loop: bool, may_follow_up: bool, room: Latch | None = None) -> Task[Any]:
        """Raises what refuses the job. With `room`, a full queue keeps it in the lobby instead."""
        task: Task[Any] = Task(self, job)
        job.future = task
        try:
            refused = self.act(self._accept, job, on_loop, may_follow_up, room)
        except BaseException:
            if job.place is None:
                task.abort()
            raise
        if refused:
            task.result()
        return task

    def _accept(self, job: Job, on_loop: bool, may_follow_up: bool, room: Latch | None) -> bool:
        core = self.core
        if core.state is not _RUNNING:
            if error := self.refusal(job, may_follow_up):
                self.settle(job, RAISED, Raised(error, (self.name, name_of(job.fn))))
                return True
            if room is not None or not self._is_full():
                core.apply("add", self.now)
        if (self.was_interrupted or ctrl_c.is_fresh) and job.context.get(RUNNING) is None:
            self.was_interrupted = ctrl_c.is_fresh = False  # The program has carried on.
        job.runner = self.hosts.bind(job).gate if on_loop else core.threads
        if self.settings.max_size is None or not self._is_full():
            core.accept(job, self.now)
        elif room is not None:
            self.lobby[job] = room, may_follow_up
            core.book_deadline(job, self.now)
            if job.expiry is not None:
                room._awaits = [None]  # That will end the wait, so it is no deadlock.
            return False
        else:
            error = QueueFull(
                f"{self.name!r} holds its max_size of {self.settings.max_size} tasks; put() waits"
            )
            self.settle(job, RAISED, Raised(error, (self.name, name_of(job.fn))))
            return True
        if room is not None:
            self.settle_latch(room)
        return False

    def refusal(self, job: Job, may_follow_up: bool) -> BaseException | None:
        state = self.core.state
        if self.failure is not None:
            return self.failure.read()
        if state is State.ABORTED:
            return QueueClosed(f"{self.name!r} takes no more tasks: it was aborted")
        if state is State.CLOSED:
            parent = job.context.get(RUNNING)
            is_follow_up = parent is not None and parent[0] is self and not parent[1].ended
            if not (is_follow_up and may_follow_up and self.allows_follow_ups):
                return QueueClosed(f"{self.name!r} takes no more tasks: {self.closed_because}")
        return None

    def _is_full(self) -> bool:
        max_size = self.settings.max_size
        return max_size is not None and self.core.waiting + len(self.core.running) >= max_size

    # Starting: whatever an action changed, this follows it

    def before(self) -> None:
        self.now = self._clock_now()
        if self.core.uses_time:
            self.desk.tick()

    def after(self, worker: int | None = None) -> Attempt | None:
        core = self.core
        self._admit()
        claimed = None if worker is None else self._claim(worker)
        if self.pool.ready:
            self._staff_pool()
        if core.uses_time:
            self._set_alarm()
        if not core.waiting and not core.running and (self.idle_waiters or core.state is not _RUNNING):
            self._rest()
        return claimed

    def mend(self) -> None:
        recovery.mend(self)

    def _admit(self) -> None:
        core = self.core
        while self.lobby and not self._is_full():
            job, (room, _) = self.lobby.popitem(last=False)
            core.accept(job, self.now)
            self.settle_latch(room)
        if core.uses_time:
            self.desk.tick()
        while attempt := core.next_start(self.now):
            if attempt.runner is core.threads:
                self.pool.ready.append(attempt)
            else:
                attempt.job.host.launch(attempt)

    def _staff_pool(self) -> None:
        try:
            # Work may wait for a worker that is in a callback, but not while its timeout runs.
            self.pool.staff(self.core.threads.slots * (1 if self.pool.ready[-1].expiry is None else 2))
        except RuntimeError as refusal:
            while self.pool.ready:
                self.end(self.pool.ready.popleft(), None, Verdict(refusal))
                self._admit()

    def _set_alarm(self) -> None:
        try:
            self.alarm.set(self.core.wake_at())
        except RuntimeError as refusal:  # With no timer thread, what waits might wait for ever.
            for job in self.core.waiting_jobs():
                self.drop(job, RAISED, Raised(refusal, (self.name, name_of(job.fn))))

    def _rest(self) -> None:
        waiters, self.idle_waiters = self.idle_waiters, {}
        for waiter in waiters:
            self.settle_latch(waiter)
        if self.last_threads is None and (self.core.state is State.CLOSED or self.core.state in FINAL):
            parts = self.pool, self.alarm, self.core.throttle, self.hosts.own
            self.last_threads = [thread for part in parts if part for thread in part.close()]

    # Running on a thread (`LoopHost` is the same for coroutines)

    def serve(self) -> None:
        """The life of a worker."""
        worker = threading.get_ident()
        while True:
            with self.lock:
                is_wanted = self.pool.await_work(worker)
                # Without a rate, taking an attempt is no news to the core.
                attempt = None if self.core.uses_time else self.pool.claim(worker)
            if self.deferred:
                self.run_deferred()
            if not is_wanted:
                return
            attempt = attempt or self.act(_nothing, worker=worker)
            while attempt is not None:
                attempt = self.run(attempt, worker)
            if self.is_inherited:
                return

    def _claim(self, worker: int) -> Attempt | None:
        if self.errands:
            self.pool.busy[worker] = None
            return None  # Callbacks may be slow, so leave what is ready to another worker.
        attempt = self.pool.claim(worker)
        if attempt is not None and attempt.permits:
            self.core.enter(attempt, self.now)
            if len(self.core.running) < self.core.slots:
                self._admit()
        return attempt

    def run(self, attempt: Attempt, worker: int) -> Attempt | None:
        """Returns the worker's next attempt, if there is one at once."""
        context = attempt.job.context.copy()
        value, error = context.run(self.call, attempt)
        if self.is_inherited:
            return None  # The task forked, and this is the child.
        if _is_coroutine_type(type(value)):  # type: ignore[arg-type]
            self.act(self._hand_over, attempt, value, context)
            return None
        try:
            return self.report(attempt, value, error, worker)
        finally:
            del error  # Its traceback leads to this frame.

    def call(self, attempt: Attempt) -> tuple[object, BaseException | None]:
        if attempt.abandoned:
            return None, None
        job, executor = attempt.job, self.settings.executor
        RUNNING.set((self, attempt))
        try:
            if executor is None:
                return job.fn(*job.args, **job.kwargs), None
            return foreign.run_on(executor, job.fn, job.args, job.kwargs), None
        except BaseException as error:
            return None, error

    def _hand_over(self, attempt: Attempt, coroutine: Coroutine[Any, Any, Any], context: Context) -> None:
        job, verdict = attempt.job, None
        try:
            if not attempt.abandoned:
                host: LoopHost = job.host or self.hosts.bind(job)
                attempt.thread = None
                self.core.leave_thread(attempt, host.gate)
                host.take_over(attempt, coroutine, context)
                return
        except (RuntimeError, OSError) as refusal:  # No thread or no sockets for the queue's own loop.
            verdict = Verdict(refusal)
        self.later(coroutine.close)
        self.end(attempt, None, verdict)

    def enter(self, attempt: Attempt) -> None:
        self.act(lambda: self.core.enter(attempt, self.now))

    # Ending

    def report(
        self, attempt: Attempt, value: object, error: BaseException | None, worker: int | None = None
    ) -> Attempt | None:
        """The callable is over."""
        job, judge = attempt.job, self.settings.judge
        if attempt.abandoned or (error is None and judge.is_failure is None and not job.terms.fired):
            verdict = SUCCESS
        else:
            verdict = judge.verdict(attempt, value, error, self.allows_retries)
        if verdict is SUCCESS and job.terms.timeout is None:
            job.release()  # A slow finaliser must not come between the next start and its callable.
        following: Attempt | None = self.act(self.end, attempt, value, verdict, worker=worker)
        if job.future is None and not attempt.judging:
            job.release()
        return following

    def report_cancelled(self, attempt: Attempt, reason: object) -> None:
        """The coroutine ended by cancellation, whether ours or not."""
        self.act(cancelling.end_cancelled, self, attempt, reason)

    def end(self, attempt: Attempt, value: object, verdict: Verdict | None) -> None:
        if attempt.ended:
            return
        attempt.ended = True
        if not attempt.concluded and not attempt.judging:
            self.conclude(attempt, value, None if attempt.abandoned else verdict)
        if attempt.concluded:
            self.vacate(attempt)

    def conclude(self, attempt: Attempt, value: object, verdict: Verdict | None) -> None:
        if verdict is not None and verdict.error is not None:
            self._conclude_failure(attempt, verdict, verdict.error)
            return
        self.core.conclude(attempt, verdict, self.now)
        if verdict is not None:
            self.settle(attempt.job, RETURNED, value)

    def _conclude_failure(self, attempt: Attempt, verdict: Verdict, error: BaseException) -> None:
        counters, job = self.core.counters, attempt.job
        if not self.allows_retries:
            verdict = verdict._replace(retry_in=None)
        cooled = counters.cooldown_total
        self.core.conclude(attempt, verdict, self.now)
        if counters.cooldown_total - cooled >= _LONG_COOLDOWN:
            held = "every task" if job.terms.key is None else "the tasks of its key"
            self.later(logger.warning, "%r: a failure holds %s for %.0f s", self.name, held, verdict.cooldown)
        if verdict.retry_in is None:
            self.fail(job, error)

    def vacate(self, attempt: Attempt) -> None:
        self.core.vacate(attempt, self.now)
        if attempt.job.host is not None and attempt.job.future is None:
            self.hosts.unbind(attempt.job)

    # Settling

    def settle(self, job: Job, status: int, value: object) -> None:
        """Give the task its outcome. This happens once, whatever races for it."""
        task = job.future
        if task is None:
            return
        # An unread failure is logged when its task is freed, so the errand keeps that past the lock.
        if task._settle(status, value) or status == RAISED:
            self.errands.append(task._run_callbacks)
        self.core.withdraw(job, self.now)
        if job.place is None:
            if job in self.lobby:
                self.settle_latch(self.lobby.pop(job)[0])
            if job.host is not None:
                self.hosts.unbind(job)
            self.errands.append(job.release)

    def fail(self, job: Job, error: BaseException) -> None:
        names = self.name, name_of(job.fn)
        if job.terms.fired:
            self.later(partial(logger.error, "%r: fired task %s failed", *names, exc_info=error))
        self.drop(job, RAISED, Raised(error, None if job.terms.fired else names), reason=error)

    def drop(
        self, job: Job, status: int, value: object, *, reason: object = None, interrupt: bool = True
    ) -> None:
        """Settle the task from outside, and tell its callable to stop if that is running."""
        if isinstance(job.place, Attempt) and not job.place.ended:
            self.abandon(job.place, value if status == CANCELLED else reason, interrupt)
        self.settle(job, status, value)

    def abandon(self, attempt: Attempt, reason: object, interrupt: bool) -> None:
        attempt.abandoned = True
        if attempt.signalled:
            return
        attempt.signalled, attempt.reason = True, reason
        if interrupt and attempt.runner is not self.core.threads:
            attempt.job.host.interrupt(attempt)
        if attempt.signal is not None:
            self.settle_latch(attempt.signal)

    def settle_latch(self, latch: Latch, status: int = RETURNED, value: object = None) -> None:
        if not latch.done() and latch._settle(status, value):
            self.errands.append(latch._run_callbacks)

    # Called, without the lock, by tasks, loops and clocks

    def cancel(self, task: Task[Any], reason: object, *, force: bool) -> None:
        if not self.is_inherited:
            self.act(cancelling.cancel, self, task, reason, force)

    def loop_ended(self, host: LoopHost) -> None:
        if not self.is_inherited:
            self.act(lambda: cancelling.evict(self, host, for_good=host.loop.is_closed()))

    def look_for_deadlock(self, host: LoopHost) -> bool:
        return not self.is_inherited and awaiting.look(self, host)

    def ring(self, *, inline: bool) -> None:
        self.act(time_limits.expire, self, inline)

    def signal_of(self, attempt: Attempt) -> Latch:
        def make() -> Latch:
            attempt.signal = attempt.signal or Latch(self, "signal")
            if attempt.signalled and not attempt.signal.done():
                attempt.signal._settle(RETURNED, None)
            return attempt.signal  # type: ignore[no-any-return]

        return self.read(make)

    def set_cost(self, attempt: Attempt, cost: Cost) -> None:
        self.settings.check_units(cost, attempt.job.terms.key_limits)
        self.act(lambda: self.core.correct_cost(attempt, cost, self.now))

    def stats(self) -> Stats:
        return self.read(lambda: self.core.stats(self._clock_now()))

    def finishing_threads(self) -> list[threading.Thread]:
        return self.read(lambda: [*(self.last_threads or ()), *self.couriers])

    def activity(self) -> list[tuple[Hashable, int | None]]:
        def thread_of(attempt: Attempt) -> int | None:
            return attempt.thread if attempt.runner is self.core.threads else attempt.job.host.thread

        return self.read(
            lambda: [*((a, thread_of(a)) for a in self.core.running), *self.rounds.copy().items()]
        )
