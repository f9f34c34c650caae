"""Joins the scheduler, which only decides, to the lock, the clock and the places where work runs.

    add -> the scheduler starts an attempt -> a worker or a loop calls the function -> `Attempts.report`

Threads, loops and tasks refer to the engine, never to the `TaskQueue`, so that one can be dropped.
A method whose first argument is `now` runs under the lock. The others are called without it.
"""

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from .._limits.keys import KeyLimits
from .._runners.caller import CallingThreads
from .._runners.running import enclosing, get_running
from .._runners.threads import Pool
from .._scheduling import controls, short_cut
from .._scheduling.gates import Surroundings
from .._scheduling.job import Attempt, Job, Promise
from .._scheduling.lifecycle import ENDED, OPEN
from .._scheduling.repair import repair_after_interrupt
from .._scheduling.replies import CALLBACKS_ELSEWHERE, NOTHING_TO_START, REFUSED, Reply
from .._scheduling.reporter import Reporter
from .._scheduling.states import CANCELLED
from .._support.interrupts import wake_running_loop
from .._values.errors import TaskTimeout
from .._values.events import Event
from .._values.stats import Stats
from .attempts import Attempts
from .blocking import BlockingWaits
from .lock import QueueLock
from .settings import MOST_THREADS, Settings
from .task import Latch, Task
from .workers import Workers


def _update_from_afar(lock: QueueLock, action: Callable[[float], None]) -> None:
    """For a limiter's own thread, which must run no hook. One that waited would hold up all its answers."""

    def command(now: float) -> Reply:
        action(now)
        return CALLBACKS_ELSEWHERE

    lock.run(command)


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.name = name = settings.name
        reporter = Reporter(name, settings.clock.now, settings.on_event)
        self.lock = lock = QueueLock(name, settings.clock.now, reporter.after_unlock)
        self.read: Callable[..., Any] = lock.read
        self.to_wake = lock.to_wake
        self.pool = pool = Pool(name, lock.mutex)
        around = Surroundings(reporter, partial(_update_from_afar, lock), settings.new_ledger())
        self.scheduler = scheduler = settings.scheduler_class(
            around, settings.max_size, self._classify_timeout
        )
        self.attempts = Attempts(self, settings, lock, scheduler)
        self.loops = self.attempts.loops
        self.workers = Workers(settings, lock, scheduler, pool, self.attempts, settings.clock.alarm(self))
        self.calling_threads = CallingThreads()
        self.waits = BlockingWaits(lock, scheduler, pool, self.loops)
        self.last_threads: list[threading.Thread] | None = None  # Known once the queue is wound up.
        self.after_winding_up: set[Callable[[], None]] = set()
        lock.follow_commands_with(self._after_command, self.workers.claim, self._repair, pool.ready)
        self.use_limits()

    def use_limits(self) -> None:
        """Under the lock: put the limits of the settings in force."""
        cap = self.settings.cap
        self.scheduler.configure(self.settings.rates, cap)
        self.pool.slots = cap if isinstance(cap, int) else MOST_THREADS
        admission = self.scheduler.admission
        for runner in admission.runners:
            runner.seconds_not_begun = 0.0  # That was in seconds of the old rate.
            for waitlist in runner.waitlists():
                admission.unpark(waitlist)
        groups = {attempt.job.terms.group for attempt in admission.attempts}
        self.scheduler.after_unlock += [group.wake for group in groups if group]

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
        elif not job.terms.enclosing:
            # What this job goes on to do will not be seen as the doing of the tasks that have added it.
            for _, attempt, _ in enclosing():
                attempt.has_side_effects = True
        try:
            if running is None and room is None:
                reply = self.lock.run_pair(self._add_on_loop if on_loop else self._add, job, task, None)
                if on_loop and reply is not NOTHING_TO_START:
                    wake_running_loop()
            else:
                adder = running[1] if running and running[0] is self.attempts else None
                reply = self.lock.run(self._add_in_full, job, task, on_loop, adder, may_follow_up, room)
        except BaseException:
            if not is_given:
                task.abort()
            raise
        if reply is REFUSED:
            task.result()
        return task

    def _add(self, now: float, job: Job, task: Promise) -> Reply | None:
        return short_cut.add(self.scheduler, now, job, task, self.pool)

    def _add_on_loop(self, now: float, job: Job, task: Promise) -> Reply | None:
        return short_cut.add(self.scheduler, now, job, task, self.loops.runner_of(job))

    def _add_in_full(
        self,
        now: float,
        job: Job,
        task: Promise,
        on_loop: bool,
        adder: Attempt | None,
        may_follow_up: bool,
        room: Promise | None,
    ) -> Reply | None:
        runner = self.loops.runner_of(job) if on_loop else self.pool
        return self.scheduler.add(now, job, task, runner, adder, may_follow_up, room)

    # After every command

    def _after_command(self, now: float, worker: int | None) -> Attempt | None:
        """Start what can start. A worker gets its next attempt at once, without sleeping."""
        scheduler = self.scheduler
        workers = self.workers
        scheduler.dispatch(now)
        attempt = workers.claim(now, worker) if worker is not None or workers.ready else None
        if scheduler.wake_at != workers.alarm_at:
            workers.set_alarm(now, scheduler.wake_at)
        if scheduler.lifecycle.state is not OPEN and self.last_threads is None:
            self._wind_up_if_idle()
        return attempt

    def _wind_up_if_idle(self) -> None:
        scheduler = self.scheduler
        if (
            scheduler.lifecycle.state in ENDED
            and not scheduler.admission.attempts
            and not scheduler.admission.waiting
        ):
            self.loops.close()
            gates = scheduler.all_gates()
            self.last_threads = self.workers.close() + [thread for gate in gates for thread in gate.close()]
            self.lock.after_unlock += self.after_winding_up

    def _repair(self, now: float) -> None:
        runners = [self.pool, self.calling_threads, *self.loops.runners]
        repair_after_interrupt(now, self.scheduler, runners, self.attempts.being_stored)
        self._after_command(now, None)

    # What tasks, the scheduler and the clock call

    def cancel(self, task: Task[Any], reason: object, *, force: bool) -> None:
        if not self.lock.is_inherited:
            self.lock.run(self._cancel, task, reason, force)

    def _cancel(self, now: float, task: Task[Any], reason: object, force: bool) -> None:
        job = task._job
        if job is None:
            controls.settle_latch(self.scheduler, task, CANCELLED, reason)
            return
        attempt = job.attempt
        is_on_thread = attempt is not None and not attempt.is_over and attempt.runner is self.pool
        if force or not is_on_thread:
            self.scheduler.cancel(now, job, reason)

    def _classify_timeout(self, attempt: Attempt, error: TaskTimeout) -> None:
        self.attempts.report_timeout(attempt, error)

    def ring(self, *, inline: bool) -> None:
        self.lock.run(self._ring, inline)

    def _ring(self, now: float, inline: bool) -> Reply | None:
        self.scheduler.expire(now)
        return None if inline else CALLBACKS_ELSEWHERE  # A slow callback must not hold up the next timeout.

    # Looking on

    def key_limits(self, key: Hashable) -> KeyLimits | None:
        """May run user code, but only for a key that is new or has been forgotten."""
        gate = self.scheduler.keys.gates.get(key)
        return self.settings.limits_of(key) if gate is None else gate.key_limits

    def stats(self, key: Hashable = None) -> Stats:
        def look() -> Stats:
            now = self.settings.clock.now()
            snapshots = self.scheduler.snapshots
            return snapshots.of_queue(now) if key is None else snapshots.of_key(now, key)

        return self.lock.read(look)

    def listen(self, listener: Callable[[Event], object]) -> None:
        """Add a hook beside `on_event`."""
        self.lock.run(self._listen, listener)

    def _listen(self, now: float, listener: Callable[[Event], object]) -> None:
        self.scheduler.reporter.listeners += (listener,)

    def finishing_threads(self) -> list[threading.Thread]:
        return self.lock.read(lambda: [*(self.last_threads or ()), *self.lock.callback_threads])

    def has_callbacks_on_own_loop(self) -> bool:
        """Other than on this thread. The loop is shared, so its thread cannot be joined."""
        threads = {thread.ident for own in self.loops.own_loops.copy() if (thread := own.thread)}
        threads.discard(threading.get_ident())
        return not threads.isdisjoint(self.lock.threads_in_callbacks())
