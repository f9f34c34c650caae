"""The threads that serve a queue: workers, which run its thread tasks, and the one behind its alarm.

They are kept together because either may have to do without a new thread, and then idle workers keep time.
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
    """Asks the type, as `isinstance` would run the code of a proxy object, and is slow besides."""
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
        self.alarm_at = NEVER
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
            is_starting = attempt is not None and attempt.job.state is STARTING
            if is_starting and self._scheduler.enter(now, attempt) is not NOTHING_TO_START:  # type: ignore[arg-type]
                self._lock.after_command(now, None)
        if pool.ready and len(pool.ready) + len(pool.busy) + pool.sleeping > len(pool.workers):
            self._staff(now)
        return attempt

    def _staff(self, now: float) -> None:
        pool = self.pool
        timeout = pool.ready[-1].job.terms.timeout
        if timeout is not None and pool.workers and self.alarm_at == NEVER:
            self.set_alarm(now, now + timeout)  # The timer gets its thread before the workers take them all.
        try:
            pool.staff()
        except RuntimeError as no_thread:
            while pool.ready:
                attempt = pool.ready.popleft()
                self._scheduler.fail(now, attempt.job, no_thread)
                self._scheduler.finish(now, attempt, None, None)
                self._scheduler.dispatch(now)

    def set_alarm(self, now: float, when: float) -> None:
        try:
            self._alarm.set(when)
            self.alarm_at = when
        except RuntimeError as no_thread:  # There is no thread for the timer. The next command tries again.
            self.alarm_at = NEVER
            if self.pool.workers:
                self.pool.wake_all()  # Those with nothing to do keep the time.
                return
            for job in self._scheduler.waiting_jobs():
                self._scheduler.fail(now, job, no_thread)
            self._scheduler.dispatch(now)

    def close(self) -> list[threading.Thread]:
        return self.pool.close() + self._alarm.close()

    def _look_for_work(self, now: float, is_timer: bool, _: None) -> Reply | None:
        if not is_timer:
            return NOTHING_TO_START
        self._scheduler.expire(now)
        return None

    def hand_over(self, attempt: Attempt, coroutine: Any, context: Context, worker: int | None) -> Any:
        """Without the lock: the function has returned a coroutine, so its attempt moves to a loop."""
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
        """The life of a worker. `LoopRunner._run` is the same for a coroutine."""
        worker = threading.get_ident()
        lock = self._lock
        scheduler = self._scheduler
        report = self._attempts.report
        while not lock.is_inherited:  # Or a task has forked, and this is the child.
            with lock.mutex:
                is_timer = scheduler.wake_at < self.alarm_at
                due_in = scheduler.wake_at - self._settings.clock.now() if is_timer else NEVER
                is_wanted = self.pool.await_work(worker, due_in)
                attempt = self.pool.claim_if_begun(worker) if is_wanted and not is_timer else None
            if not is_wanted:
                return lock.run_deferred()
            if lock.deferred:
                lock.run_deferred()
            attempt = attempt or lock.run_pair(self._look_for_work, is_timer, None, worker)
            while attempt is not None:
                context = attempt.job.context.copy()
                value, error = context.run(self._call, attempt, worker)
                if lock.is_inherited:
                    return
                if value is not None and _is_coroutine_type(type(value)):
                    attempt = self.hand_over(attempt, value, context, worker)
                else:
                    attempt = report(attempt, value, error, worker)
                del context, value, error  # An idle worker must keep nothing of the user's.

    def _call(self, attempt: Attempt, worker: int) -> tuple[object, BaseException | None]:
        if attempt.job.state is not RUNNING:
            return None, None
        set_running((self._attempts, attempt, worker))
        try:
            return self._invoke(attempt), None
        except BaseException as error:
            return None, error

    def _invoke_on_executor(self, attempt: Attempt) -> object:
        from .._runners.executor import run_on  # Few programs need it.

        assert self._settings.executor is not None
        job = attempt.job
        self._settings.classifier.rules.prepare(attempt)
        # With no arguments left, `submit` can claim none, as Dask's does `key` and `priority`.
        call = partial(job.fn, *job.args, **job.kwargs)
        return run_on(self._settings.executor, call, current().signal.add_callback)
