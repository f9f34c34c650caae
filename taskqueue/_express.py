"""Short cuts for the commonest events. `Engine` alone gives the same outcomes, in twice the time.

Each short cut checks that nothing else could follow from its event, does in one step what the
general path does in a dozen calls, and otherwise leaves the event to that path.
"""

from typing import Any

from ._engine import Engine
from ._safety.interrupts import ctrl_c
from ._scheduling.job import Attempt, Job
from ._stats import State
from ._task import RETURNED, Latch, Task

_RUNNING = State.RUNNING


class ExpressEngine(Engine):
    def add(self, job: Job, on_loop: bool, may_follow_up: bool, room: Latch | None = None) -> Task[Any]:
        """A plain job joins the line behind full slots, or takes a free one on a plain queue."""
        if (
            not job.terms.is_plain
            or self.settings.max_size
            or self.was_interrupted
            or ctrl_c.is_fresh
            or self.is_held_here()
        ):
            return super().add(job, on_loop, may_follow_up, room)
        core = self.core
        task: Task[Any] = Task(self, job)
        job.future = task
        try:
            with self.lock:
                if core.state is _RUNNING and len(core.running) >= core.slots and (job.loop or not on_loop):
                    job.runner = self.hosts.bind(job).gate if on_loop else core.threads
                    core.waiting += 1
                    core.line_up(job)
                    taken = True
                else:
                    taken = not on_loop and self._start_on_idle_worker(job)
        except BaseException:
            self.release_if_leaked()
            self.act(self.mend)
            task.abort()
            raise
        if self.deferred:
            self.run_deferred()
        return task if taken else super().add(job, on_loop, may_follow_up, room)

    def _start_on_idle_worker(self, job: Job) -> bool:
        core, pool = self.core, self.pool
        if core.state is not _RUNNING or core.uses_time or core.waiting or not pool.sleeping:
            return False
        if core.threads.running >= core.threads.slots:
            return False
        job.runner = core.threads
        pool.ready.append(core.occupy(job))
        pool.wake_one()
        return True

    def report(
        self, attempt: Attempt, value: object, error: BaseException | None, worker: int | None = None
    ) -> Attempt | None:
        """A success on a plain queue hands its slot straight to the head of the line."""
        core, job, lock = self.core, attempt.job, self.lock
        if error is not None or core.uses_time or not job.terms.is_plain or self.settings.judge.is_failure:
            return super().report(attempt, value, error, worker)
        if worker is None:
            return self._report_from_loop(attempt, value)
        job.release()
        if not lock.acquire(False):
            self.wait_politely()
            lock.acquire()
        try:
            task = job.future
            relayed = (
                task
                and not (task._callbacks or job.host or self.lobby)
                and self.core.relay(attempt, not self.idle_waiters)
            )
            if relayed:
                if relayed is not True:
                    self.pool.ready.append(relayed)
                following = self.pool.claim(worker)
                task._settle(RETURNED, value)  # Last, as it wakes a thread that will want the GIL.
        finally:
            lock.release()
        if self.deferred:
            self.run_deferred()
        return following if relayed else super().report(attempt, value, None, worker)

    def _report_from_loop(self, attempt: Attempt, value: object) -> Attempt | None:
        job, task = attempt.job, None
        try:
            with self.lock:
                task = job.future
                relayed = task and not self.lobby and self.core.relay(attempt, not self.idle_waiters)
                if relayed:
                    task._settle(RETURNED, value)
                    if relayed is not True:
                        job.host.launch(relayed)
                    self.hosts.unbind(job)
        except BaseException:
            self.release_if_leaked()
            self.act(self._mend_relay, attempt, task, value)
            raise
        if self.deferred:
            self.run_deferred()
        if not relayed:
            return super().report(attempt, value, None)
        task._run_callbacks()
        job.release()
        return None

    def _mend_relay(self, attempt: Attempt, task: Task[Any] | None, value: object) -> None:
        """Once the core has let go of the job, `mend` cannot find its task."""
        if task is not None and attempt.concluded:
            if not task.done():
                task._settle(RETURNED, value)
            self.errands.append(task._run_callbacks)
        self.mend()
