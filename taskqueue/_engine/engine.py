"""Connects the scheduler, which only decides, to the lock, the clock and the runners.

    add -> the scheduler starts an attempt on a runner -> the runner calls the function -> report

Threads, loops and tasks refer to the engine, never to the `TaskQueue`, so that one can be dropped.
A method whose first argument is `now` runs under the lock. The others are called without it.
"""

import threading
from collections.abc import Callable, Coroutine, Hashable
from contextvars import Context
from functools import lru_cache, partial
from types import MethodType
from typing import Any

from .._api.current import get_running, set_running
from .._api.settings import Settings
from .._api.task import Latch, Task
from .._limits.interface import Cost
from .._limits.keys import KeyLimits
from .._runners import executor
from .._runners.caller import CallingThreads
from .._runners.loops import Loops, OnLoop
from .._runners.threads import Pool
from .._safety.blocking import BlockingWaits
from .._safety.interrupts import wake_own_loop
from .._scheduling import controls, short_cut, snapshot, states
from .._scheduling.job import Attempt, Job, Promise
from .._scheduling.lifecycle import ENDED, OPEN
from .._scheduling.repair import repair_after_interrupt
from .._scheduling.scheduler import NOTHING_TO_START, PLAIN_SUCCESS, Scheduler
from .._scheduling.states import DONE, RUNNING, STARTING
from .._time.clock import NEVER
from .._values.errors import TaskTimeout
from .._values.events import Event
from .._values.outcome import Outcome
from .._values.stats import Stats
from .lock import CALLBACKS_ELSEWHERE, QueueLock
from .reporter import Reporter


@lru_cache(maxsize=256)
def _is_coroutine_type(kind: type) -> bool:
    """Asks the type, as `isinstance` would run the code of a proxy object, and is slow besides."""
    return issubclass(kind, Coroutine)


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.name = name = settings.name
        self.classifier = settings.classifier
        self.reporter = Reporter(name, settings.clock.now, settings.on_event)
        self.lock = QueueLock(
            name,
            settings.clock.now,
            self.reporter.after_unlock,
            self._after_command,
            self._claim,
            self._repair,
        )
        self.read: Callable[..., Any] = self.lock.read
        self.to_wake = self.lock.to_wake
        self.pool = Pool(name, self.lock.mutex, self._serve)
        self.scheduler = Scheduler(
            self.pool,
            self.reporter,
            settings.max_size,
            settings.patience,
            self._classify_timeout,
            self.lock.run,
        )
        # These are bound once, not for each task.
        self._add, self.succeed = self.scheduler.add, MethodType(short_cut.finish, self.scheduler)
        self.loops = Loops(self)
        self.calling_threads = CallingThreads()
        self.waits = BlockingWaits(self.lock, self.scheduler, self.pool, self.loops)
        self.last_threads: list[threading.Thread] | None = None  # Known once the queue is wound up.
        self._alarm = settings.clock.alarm(self)
        self._alarm_at = NEVER
        self._being_stored: set[Attempt] = set()  # Successes that a stream's journal is still writing.
        self._reads_successes = self.classifier.rules is not None or self.classifier.is_failure is not None
        controls.configure(0.0, self.scheduler, settings.limits)
        controls.log_binding_limit(settings.clock.now(), self.scheduler)  # This only plans the first look.

    # Adding

    def add(
        self,
        job: Job,
        on_loop: bool,
        may_follow_up: bool = True,
        room: Latch | None = None,
        task: Task[Any] | None = None,
    ) -> Task[Any]:
        """Raises what refuses the job. With `room`, a full queue keeps it blocked instead.

        If Ctrl-C cuts this short, a `task` that the caller made goes on, as the caller still has it.
        """
        is_given = task is not None
        if task is None:
            task = Task(self, job)
        running = get_running()
        if running is None:
            self.waits.was_interrupted = False  # The program has carried on.
        command = self._add_on_loop if on_loop else self._add
        try:
            if running is None and room is None:
                is_refused = self.lock.run_pair(command, job, task, None)
                if on_loop and is_refused is not NOTHING_TO_START:
                    wake_own_loop()
            else:
                is_refused = self.lock.run(command, job, task, running and running[1], may_follow_up, room)
        except BaseException:
            if not is_given:
                task.abort()
            raise
        if is_refused is True:
            task.result()
        return task

    def _add_on_loop(
        self,
        now: float,
        job: Job,
        task: Promise,
        adder: Attempt | None = None,
        may_follow_up: bool = True,
        room: Promise | None = None,
    ) -> object:
        return self.scheduler.add(now, job, task, adder, may_follow_up, room, self.loops.runner_of(job))

    # After every command

    def _after_command(self, now: float, worker: int | None) -> Attempt | None:
        """Start what can start. A worker gets its next attempt at once, without sleeping."""
        scheduler = self.scheduler
        scheduler.dispatch(now)
        attempt = self._claim(now, worker) if worker is not None or self.pool.ready else None
        if scheduler.wake_at != self._alarm_at:
            self._set_alarm(now, scheduler.wake_at)
        if now >= scheduler.next_look:
            controls.log_binding_limit(now, scheduler)
        if not scheduler.running and scheduler.state is not OPEN and self.last_threads is None:
            self._wind_up_if_idle()
        return attempt

    def _claim(self, now: float, worker: int | None) -> Attempt | None:
        """Give this worker, if any, its next attempt, and see that other workers come for the rest."""
        scheduler, pool, attempt = self.scheduler, self.pool, None
        if worker is not None:
            # Callbacks may be slow, so a worker that has some to run leaves what is ready to another.
            attempt = pool.ready.popleft() if pool.ready and not scheduler.after_unlock else None
            pool.busy[worker] = attempt
            if (
                attempt
                and attempt.job.state is STARTING
                and scheduler.enter(now, attempt) is not NOTHING_TO_START
            ):
                self._after_command(now, None)
        if pool.ready and len(pool.ready) + len(pool.busy) + pool.sleeping > len(pool.workers):
            self._staff_pool(now)
        return attempt

    def _staff_pool(self, now: float) -> None:
        scheduler, pool = self.scheduler, self.pool
        timeout = pool.ready[-1].job.options.timeout
        if timeout is not None and pool.workers and self._alarm_at == NEVER:
            self._set_alarm(now, now + timeout)  # The timer gets its thread before the workers take them all.
        try:
            pool.staff()
        except RuntimeError as no_thread:
            while pool.ready:
                attempt = pool.ready.popleft()
                scheduler.fail(now, attempt.job, no_thread)
                scheduler.finish(now, attempt, None, None)
                scheduler.dispatch(now)

    def _set_alarm(self, now: float, when: float) -> None:
        try:
            self._alarm.set(when)
            self._alarm_at = when
        except RuntimeError as no_thread:  # There is no thread for the timer. The next command tries again.
            self._alarm_at = NEVER
            if self.pool.workers:
                self.pool.wake_all()  # Those with nothing to do keep the time.
                return
            for job in self.scheduler.waiting_jobs():
                self.scheduler.fail(now, job, no_thread)
            self.scheduler.dispatch(now)

    def _wind_up_if_idle(self) -> None:
        scheduler = self.scheduler
        if scheduler.state in ENDED and not scheduler.waiting:
            for own_loop in self.loops.own_loops:
                own_loop.stop_if_unused()
            parts = self.pool, self._alarm, scheduler.tasks, scheduler.requests
            self.last_threads = [thread for part in parts for thread in part.close()]

    def _repair(self, now: float) -> None:
        repair_after_interrupt(now, self.scheduler, [self.pool, *self.loops.runners], self._being_stored)
        self._after_command(now, None)

    # Running

    def _serve(self) -> None:
        """The life of a worker. `LoopRunner._run` is the same for a coroutine."""
        worker, lock, scheduler = threading.get_ident(), self.lock, self.scheduler
        while not lock.is_inherited:  # Or a task has forked, and this is the child.
            with lock.mutex:
                is_timer = scheduler.wake_at < self._alarm_at
                due_in = scheduler.wake_at - self.settings.clock.now() if is_timer else NEVER
                is_wanted = self.pool.await_work(worker, due_in)
            if not is_wanted:
                return lock.run_deferred()
            attempt = lock.run_pair(self._look_for_work, is_timer, None, worker)
            while attempt is not None:
                context = attempt.job.context.copy()
                value, error = context.run(self._call_on_thread, attempt, worker)
                if lock.is_inherited:
                    return
                if value is not None and _is_coroutine_type(type(value)):  # type: ignore[arg-type]
                    attempt = lock.run_pair(self._hand_over, attempt, (value, context), worker)
                else:
                    attempt = self.report(attempt, value, error, worker)
                del context, value, error  # An idle worker must keep nothing of the user's.

    def _look_for_work(self, now: float, is_timer: bool, _: None) -> object:
        if not is_timer:
            return NOTHING_TO_START
        self.scheduler.expire(now)
        return None

    def _call_on_thread(self, attempt: Attempt, worker: int) -> tuple[object, BaseException | None]:
        job = attempt.job
        if job.state is not RUNNING:
            return None, None
        set_running((self, attempt, worker))
        try:
            if self.classifier.rules is not None:
                self.classifier.before_attempt(attempt)
            if self.settings.executor is None:
                return job.fn(*job.args, **job.kwargs) if job.kwargs else job.fn(*job.args), None
            fn = self.classifier.rules.for_another_process(job.fn) if self.classifier.rules else job.fn
            return executor.run_on(self.settings.executor, fn, job.args, job.kwargs), None
        except BaseException as error:
            return None, error

    def invoke(self, attempt: Attempt) -> Any:
        """Call the job's function, on its loop."""
        job = attempt.job
        if self.classifier.rules is not None:
            self.classifier.before_attempt(attempt)
        return job.fn(*job.args, **job.kwargs)

    def _hand_over(
        self, now: float, attempt: Attempt, returned: tuple[Coroutine[Any, Any, Any], Context]
    ) -> None:
        scheduler, (coroutine, context) = self.scheduler, returned
        if attempt.job.state is RUNNING:
            try:
                runner = self.loops.runner_of(attempt.job)
            except (RuntimeError, OSError) as no_thread_or_socket:
                scheduler.fail(now, attempt.job, no_thread_or_socket)
            else:
                scheduler.hand_over(now, attempt, runner)
                runner.take_over(attempt, coroutine, context)
                return
        scheduler.after_unlock.append(coroutine.close)
        scheduler.finish(now, attempt, None, None)

    def enter(self, attempt: Attempt) -> None:
        self.lock.run(self.scheduler.enter, attempt)

    # Ending

    def report(
        self, attempt: Attempt, value: object, error: BaseException | None, worker: int | None = None
    ) -> Attempt | None:
        """The callable is over. Returns the worker's next attempt, if there is one at once."""
        job, outcome, has_arguments = attempt.job, PLAIN_SUCCESS, True
        options = job.options
        if job.state is RUNNING:
            if error is not None or self._reads_successes or options.is_fired:
                outcome = self.classifier.classify(attempt, value, error, self.scheduler.allows_retries)
                if outcome.error is not None:
                    self._discard_if_retried(attempt, outcome)
            if outcome.error is None:
                if options.group is not None and options.group.store and self._store(attempt, outcome, value):
                    return None
                if options.timeout is None and not self.reporter.listeners:
                    job.drop_arguments()  # A slow finaliser must not delay the next callable after its start.
                    has_arguments = False
        if outcome is PLAIN_SUCCESS:
            following = self.lock.run_pair(self.succeed, attempt, value, worker)
        else:
            following = self.lock.run_pair(self._finish_as_classified, attempt, outcome, worker)
        if has_arguments and job.state is DONE:
            job.drop_arguments()
        return following  # type: ignore[no-any-return]

    def _finish_as_classified(self, now: float, attempt: Attempt, outcome: Outcome) -> None:
        self.scheduler.finish(now, attempt, outcome.value, outcome)

    def _discard_if_retried(self, attempt: Attempt, outcome: Outcome) -> None:
        """The slot is kept meanwhile, as the retry may need the connection that the failure holds."""
        rules = self.classifier.rules
        if (
            rules
            and outcome.retry_in is not None
            and self.lock.run(self.scheduler.record_outcome, attempt, outcome)
        ):
            rules.discard(outcome)

    def _store(self, attempt: Attempt, outcome: Outcome, value: object) -> bool:
        """Returns whether the attempt is left to finish later, once its stream has stored the result."""
        job = attempt.job
        stored = job.options.group.store(job.args, value)  # type: ignore[union-attr, misc]
        if stored is None:
            return False

        def finish(_: object) -> None:
            self.lock.run(self.scheduler.finish, attempt, value, outcome)
            self._being_stored.discard(attempt)
            job.drop_arguments()

        self._being_stored.add(attempt)
        stored.add_done_callback(finish)
        return True

    def report_cancelled(self, attempt: Attempt, reason: object) -> None:
        """The coroutine ended by cancellation, whether ours or not."""
        self.lock.run(self.scheduler.finish, attempt, reason, None)
        if attempt.job.state is DONE:
            attempt.job.drop_arguments()

    def _classify_timeout(self, attempt: Attempt, error: TaskTimeout) -> None:
        outcome = self.classifier.classify(
            attempt, None, error, self.scheduler.allows_retries, has_ended=False
        )
        self.lock.run(self.scheduler.record_timeout, attempt, outcome)

    # What tasks, loops and clocks call

    def cancel(self, task: Task[Any], reason: object, *, force: bool) -> None:
        if not self.lock.is_inherited:
            self.lock.run(self._cancel, task, reason, force)

    def _cancel(self, now: float, task: Task[Any], reason: object, force: bool) -> None:
        job = task._job
        if job is None:
            self.scheduler.settle_latch(task, states.CANCELLED, reason)
        elif force or not (job.attempt in self.scheduler.running and job.attempt.runner is self.pool):
            self.scheduler.cancel(now, job, reason)

    def loop_ended(self, runner: OnLoop) -> None:
        if not self.lock.is_inherited:
            self.lock.run(self.evict, runner, runner.loop.is_closed(), "its event loop ended")

    def evict(self, now: float, runner: OnLoop, is_for_good: bool, why: str | None) -> int:
        """Cancel the jobs of a loop that has ended. Returns how many there were."""
        scheduler, jobs = self.scheduler, []
        if self.loops.seal(runner):
            jobs = controls.jobs_of(scheduler, runner)
            # `asyncio.run` has cancelled them itself, and a second cancel would cut their clean-up short.
            controls.drop_all(now, scheduler, jobs, "its event loop ended", why, interrupt=False)
        if is_for_good and not runner.is_discarded:
            runner.is_discarded = True
            doomed = [attempt for attempt in scheduler.running if attempt.runner is runner]
            scheduler.after_unlock += [partial(runner.discard, attempt) for attempt in doomed]
        return len(jobs)

    def ring(self, *, inline: bool) -> None:
        self.lock.run(self._ring, inline)

    def _ring(self, now: float, inline: bool) -> object:
        self.scheduler.expire(now)
        return None if inline else CALLBACKS_ELSEWHERE  # A slow callback must not hold up the next timeout.

    def signal_of(self, attempt: Attempt) -> Latch:
        return self.read(controls.signal_of, attempt, attempt.signal or Latch(self, [None]))  # type: ignore[no-any-return]

    def set_cost(self, attempt: Attempt, cost: Cost) -> None:
        self.settings.check_units(cost, attempt.job.options.key_limits)
        self.lock.run(self.scheduler.gates.correct, attempt, cost)

    # Looking on

    def key_limits(self, key: Hashable, *, is_request: bool = False) -> KeyLimits:
        """May run user code, but only for a key that is new or has been forgotten."""
        gate = (self.scheduler.requests if is_request else self.scheduler.tasks).keys.get(key)
        return self.settings.limits_of(key, is_request=is_request) if gate is None else gate.key_limits

    def stats(self, key: Hashable = None) -> Stats:
        def look() -> Stats:
            now, scheduler = self.settings.clock.now(), self.scheduler
            return (
                snapshot.queue_stats(now, scheduler)
                if key is None
                else snapshot.key_stats(now, scheduler, key)
            )

        return self.lock.read(look)

    def listen(self, listener: Callable[[Event], object]) -> None:
        """Add a hook beside `on_event`."""
        self.lock.read(lambda: setattr(self.reporter, "listeners", (*self.reporter.listeners, listener)))

    def finishing_threads(self) -> list[threading.Thread]:
        return self.lock.read(lambda: [*(self.last_threads or ()), *self.lock.callback_threads])

    def has_callbacks_on_own_loop(self) -> bool:
        """Other than on this thread. The loop is shared, so its thread cannot be joined."""
        threads = {own.thread.ident for own in self.loops.own_loops.copy() if own.thread} - {
            threading.get_ident()
        }
        return any(thread in threads for _, thread in self.lock.batches.copy().values())

    def activity(self, skipped_loop: object) -> list[tuple[Hashable, int | None]]:
        def look() -> list[tuple[Hashable, int | None]]:
            scheduler = self.scheduler
            runners = (it for it in scheduler.gates.runners if it.loop is None or it.loop is not skipped_loop)
            found: list[tuple[Hashable, int | None]] = [
                pair for runner in runners for pair in runner.activity()
            ]
            # What waits on this queue is not at work, though it holds a slot.
            idle = {attempt for wait in self.waits.watched if not wait.is_over() for attempt in wait.attempts}
            if skipped_loop is None and (
                scheduler.loans.applicants or scheduler.requests.running or scheduler.requests.waiting
            ):
                jobs = (*scheduler.waiting_jobs(), *(attempt.job for attempt in scheduler.running))
                idle.update(job.options.parent for job in jobs if job.options.parent and job.task)
            found = [pair for pair in found if pair[0] in scheduler.running and pair[0] not in idle]
            batches = [(number, thread) for number, (_, thread) in self.lock.batches.copy().items()]
            return [*found, *batches, *((attempt, None) for attempt in self._being_stored.copy())]

        return self.lock.read(look)
