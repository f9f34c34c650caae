"""The threads that serve a queue: the workers, which run its thread tasks, and the thread of its alarm.

The *alarm* wakes the scheduler when its next timer is due, such as a timeout or a retry. Both are kept here
because the system may refuse a new thread. If the alarm gets none, idle workers wake the scheduler instead.

An `Attempt` is one run of a job. `pool.ready` has the attempts that hold a slot and wait for a worker.

A *command* is a change to the scheduler. `lock.run_pair(command, a, b, worker)` calls `command(now, a, b)`
under the queue's lock, and then starts whatever can start, unless the command returns `NOTHING_TO_START`.
Given a worker's thread id, it returns that worker's next attempt, if any. User code must not run under the
lock, so a command leaves callbacks in `lock.after_unlock`.
"""

import threading
from collections.abc import Coroutine
from contextvars import Context
from functools import partial
from typing import Any

from .._runners.running import set_running
from .._runners.threads import Pool
from .._scheduling.job import Attempt
from .._scheduling.replies import NOTHING_TO_START, Reply
from .._scheduling.scheduler import Scheduler
from .._scheduling.states import RUNNING, STARTING
from .._time.clock import NEVER, Alarm
from .attempts import Attempts
from .current import current
from .lock import QueueLock
from .settings import Settings


def _is_coroutine_type(kind: type) -> bool:
    """This takes a type, as `isinstance` on a value would run the code of a proxy object, and is slow."""
    return hasattr(kind, "__await__") and issubclass(kind, Coroutine)


class Workers:
    def __init__(
        self,
        settings: Settings,
        lock: QueueLock,
        scheduler: Scheduler,
        pool: Pool,
        attempts: Attempts,
        alarm: Alarm,
    ) -> None:
        self.pool = pool
        self.ready = pool.ready
        self.alarm_at = NEVER  # When the alarm will ring. `NEVER` is infinity, and means that it is not set.
        self._settings = settings
        self._lock = lock
        self._scheduler = scheduler
        self._attempts = attempts
        self._alarm = alarm
        self._invoke = attempts.invoke if settings.executor is None else self._invoke_on_executor
        pool.serve = self._serve

    # Under the lock

    def claim(self, now: float, worker: int | None) -> Attempt | None:
        """Give this worker, if any, its next attempt, and see that other workers come for the rest."""
        pool = self.pool
        attempt = None
        if worker is not None:
            # Callbacks may be slow, so a worker that has some to run leaves what is ready to another.
            if pool.ready and not self._lock.after_unlock:
                attempt = pool.ready.popleft()
            pool.busy[worker] = attempt
            # `enter` tells the scheduler that the work begins, as rates and the timeout count from then. That
            # may set a timer or let other jobs start, which `after_command` sees to.
            is_starting = attempt is not None and attempt.job.state is STARTING
            if is_starting and self._scheduler.enter(now, attempt) is not NOTHING_TO_START:  # type: ignore[arg-type]
                self._lock.after_command(now, None)
        # More attempts are ready than there are workers who are awake and free to take them.
        if pool.ready and len(pool.ready) + len(pool.busy) + pool.sleeping > len(pool.workers):
            self._staff(now)
        return attempt

    def _staff(self, now: float) -> None:
        """Wake or start workers for the ready attempts. If no worker can ever come, fail their jobs."""
        pool = self.pool
        timeout = pool.ready[-1].job.terms.timeout
        if timeout is not None and pool.workers and self.alarm_at == NEVER:
            # The timeout needs the alarm, so start its thread before workers use up all the system allows.
            self.set_alarm(now, now + timeout)
        try:
            pool.staff()
        except RuntimeError as no_thread:
            while pool.ready:
                attempt = pool.ready.popleft()
                self._scheduler.fail(now, attempt.job, no_thread)
                self._scheduler.finish(now, attempt, None, None)
                self._scheduler.dispatch(now)

    def set_alarm(self, now: float, when: float) -> None:
        """If neither the alarm nor any worker has a thread, the waiting jobs fail, as nothing would wake."""
        try:
            self._alarm.set(when)
            self.alarm_at = when
        except RuntimeError as no_thread:  # The alarm got no thread. The next command tries again.
            self.alarm_at = NEVER
            if self.pool.workers:
                self.pool.wake_all()  # Idle workers then sleep only until the next timer is due.
                return
            for job in self._scheduler.waiting_jobs():
                self._scheduler.fail(now, job, no_thread)
            self._scheduler.dispatch(now)

    def close(self) -> list[threading.Thread]:
        return self.pool.close() + self._alarm.close()

    def _look_for_work(self, now: float, keeps_time: bool, _: None) -> Reply | None:
        """A command that a woken worker runs to get an attempt. One that `keeps_time` fires due timers."""
        if not keeps_time:
            return NOTHING_TO_START
        self._scheduler.expire(now)
        return None

    def hand_over(self, attempt: Attempt, coroutine: Any, context: Context, worker: int | None) -> Any:
        """Move an attempt to an event loop, because its function has returned a coroutine.

        Unlike its neighbours, this is called without the lock. It returns the next attempt of `worker`.
        """
        return self._lock.run_pair(self._hand_over, attempt, (coroutine, context), worker)

    def _hand_over(
        self, now: float, attempt: Attempt, returned: tuple[Coroutine[Any, Any, Any], Context]
    ) -> None:
        scheduler = self._scheduler
        job = attempt.job
        coroutine, context = returned
        if job.state is RUNNING:
            try:
                runner = self._attempts.loops.runner_of(job)
            except (RuntimeError, OSError) as no_thread_or_socket:
                scheduler.fail(now, job, no_thread_or_socket)
            else:
                scheduler.admission.move(attempt, runner)
                runner.take_over(attempt, coroutine, context)
                return
        self._lock.after_unlock.append(coroutine.close)
        scheduler.finish(now, attempt, None, None)

    # On a worker

    def _serve(self) -> None:
        """The main loop of a worker thread: wait for an attempt, call its function, and report the outcome.

        `LoopRunner._run` calls and reports in the same way for a coroutine, so keep the two in step.
        """
        worker = threading.get_ident()
        lock = self._lock
        scheduler = self._scheduler
        report = self._attempts.report
        while not lock.is_inherited:  # The lock is inherited in the child of a task that has forked.
            with lock.mutex:
                # If the alarm will not ring in time for the next timer, this worker stands in for it.
                keeps_time = scheduler.wake_at < self.alarm_at
                due_in = scheduler.wake_at - self._settings.clock.now() if keeps_time else NEVER
                is_wanted = self.pool.await_work(worker, due_in)
                # An attempt that needs no `scheduler.enter` can be taken here, which saves a command.
                attempt = self.pool.claim_if_begun(worker) if is_wanted and not keeps_time else None
            # `run_deferred` makes the calls that signal handlers or finalisers tried under the mutex.
            if not is_wanted:
                return lock.run_deferred()
            if lock.deferred:
                lock.run_deferred()
            attempt = attempt or lock.run_pair(self._look_for_work, keeps_time, None, worker)
            while attempt is not None:
                context = attempt.job.context.copy()
                value, error = context.run(self._call, attempt, worker)
                if lock.is_inherited:
                    return
                if value is not None and _is_coroutine_type(type(value)):
                    attempt = self.hand_over(attempt, value, context, worker)
                else:
                    attempt = report(attempt, value, error, worker)
                del context, value, error  # An idle worker must not keep the user's objects alive.

    def _call(self, attempt: Attempt, worker: int) -> tuple[object, BaseException | None]:
        if attempt.job.state is not RUNNING:
            return None, None
        set_running((self._attempts, attempt, worker))
        try:
            return self._invoke(attempt), None
        except BaseException as error:
            return None, error

    def _invoke_on_executor(self, attempt: Attempt) -> object:
        from .._runners.executor import run_on  # Imported late, as few programs use an executor.

        assert self._settings.executor is not None
        job = attempt.job
        self._settings.classifier.rules.prepare(attempt)  # This may rewind the job's files for a retry.
        # Bind the arguments here, or the executor's `submit` might take some for its own options. Dask's
        # does that with `key` and `priority`.
        call = partial(job.fn, *job.args, **job.kwargs)
        return run_on(self._settings.executor, call, current().signal.add_callback)
