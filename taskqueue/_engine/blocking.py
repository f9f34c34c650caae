"""Every blocking wait on a queue comes through here, to be refused if it could never end."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from .._runners.loop_registry import Loops
from .._runners.running import enclosing, get_running
from .._runners.threads import Pool, this_thread
from .._scheduling.deadlock import Goal, Wait, WaitGraph
from .._scheduling.job import Attempt
from .._scheduling.scheduler import Scheduler
from .._scheduling.states import UNSETTLED
from .._support.compat import running_loop
from .._support.log import logger
from .._time.clock import NEVER
from .._values.errors import DeadlockError
from .lock import QueueLock
from .task import Task

# A deadlock can close after its waits began, so a wait that holds something looks again now and then.
_FIRST_LOOK = 0.05
_LAST_LOOK = 2.0
_LOOP_MAY_MOVE = 0.5  # Seconds in which a loop that this thread has just stopped may start on another.
# Ctrl-C does not always end the main thread's wait for a lock. On Windows it never does. Elsewhere it is
# missed if it comes just before the thread sleeps, and free-threaded Python spins there for a while. So that
# thread sleeps in short slices, and Python runs the handler between two of them.
_MAIN_THREADS_SLICE = 0.1
_OTHER_THREADS_SLICE = 86_400.0  # A lock's timeout overflows long before a float does.

INTERRUPTED = (
    "a signal handler or finaliser cannot wait on the queue that it interrupted: "
    "add the work without waiting for it, or set a flag and wait elsewhere"
)
_FORKED = "this task was added before a fork, and runs only in the parent process: add it again here"
_LOOP = (
    "this blocks the thread of an event loop that the awaited work needs: use `await` instead "
    "(`await task`, `await queue.put_async(...)`, `async with queue`)"
)
_IDLE = "{} cannot wait for its own queue to be idle or shut down, as it keeps the queue busy"
_SLOTS = (
    "{} would wait for ever, as every slot that could end its wait is held by a task that itself waits on "
    "this queue: call the work through queue.wrap, which borrows the caller's slot, or give it a second queue"
)


class BlockingWaits:
    def __init__(self, lock: QueueLock, scheduler: Scheduler, pool: Pool, loops: Loops) -> None:
        self.was_interrupted = False  # Ctrl-C has cut a wait short, with nothing added since.
        # The waits of threads that hold a slot or a loop, each with a function that says whether it is over.
        self.watched: dict[Wait, Callable[[], bool]] = {}
        self._lock = lock
        self._scheduler = scheduler
        self._pool = pool
        self._loops = loops

    def wait_for(self, task: Task[Any], timeout: float | None) -> None:
        if task._goal() == "idle" and timeout is None and self._lock.read(self._has_interrupted_own_call):
            raise DeadlockError(INTERRUPTED)
        sleeper = threading.Lock()
        sleeper.acquire()
        try:
            if self._lock.read(_add_sleeper, task, sleeper):
                self.block(task._goal, partial(sleeper.acquire, True), task.done, timeout)
        except KeyboardInterrupt:
            self.note_ctrl_c()
            raise
        finally:
            if task._status == UNSETTLED:
                self._lock.read(_remove_sleeper, task, sleeper)

    def block(
        self,
        goal: Callable[[], Goal],
        sleep: Callable[[float], bool],
        is_over: Callable[[], bool],
        timeout: float | None,
    ) -> None:
        """Wait with `sleep(seconds)`, which returns whether the goal was reached."""
        lock = self._lock
        if lock.is_held_here() or lock.is_inherited:
            raise DeadlockError(_FORKED if lock.is_inherited else INTERRUPTED)
        if lock.deferred:
            lock.run_deferred()
        is_worker = this_thread.pool is self._pool
        attempts = self._attempts_here() if is_worker or get_running() else []
        try:
            if is_worker or lock.batches:
                self.wait_began(sleep)
            if timeout is not None:
                _sleep_in_slices(sleep, timeout)
            elif attempts or self._loops.runners or running_loop():
                self._block_and_watch(Wait(goal, attempts), is_over, sleep)
            else:
                _sleep_in_slices(sleep, NEVER)  # This thread holds nothing that the goal could need.
        except KeyboardInterrupt:
            self.note_ctrl_c()
            raise
        finally:
            if is_worker:
                self.wait_ended(sleep)

    def note_ctrl_c(self) -> None:
        self.was_interrupted = True

    def note_await_of_idle(self) -> None:
        """A timeout may yet end it, so it is not refused."""
        if attempts := self._attempts_here():
            logger.error("%r: %s", self._scheduler.reporter.name, _IDLE.format(_who(attempts)))

    def wait_began(self, waiter: object) -> None:
        """Other threads take over the queue's work that this one would have done next."""
        lock = self._lock
        if lock.is_inherited or lock.is_held_here():
            return
        if lock.batches:
            lock.hand_over_my_callbacks()
        if this_thread.pool is self._pool:
            lock.run(self._pool.replace_blocked_worker, waiter)

    def wait_ended(self, waiter: object) -> None:
        self._pool.note_unblocked(waiter)

    def _attempts_here(self) -> list[Attempt]:
        """The attempts of this queue that are running on this very thread."""
        here = threading.get_ident()
        # A worker is asked by name, as classifiers and finalisers run outside the task's context.
        claimed = self._pool.busy.get(here)
        found = [attempt for _, attempt, thread in enclosing() if thread == here]
        return [it for it in (*found, claimed) if it is not None and it in self._scheduler.admission.attempts]

    def _has_interrupted_own_call(self) -> bool:
        """Whether this thread is in the middle of a request, or of a wait for its turn."""
        runners = [it for it in self._scheduler.admission.runners if it.runs_in_caller and it.loop is None]
        if not runners or self._attempts_here():  # Those are reported by name.
            return False
        callers: list[Any] = [job.task for job in self._scheduler.unsettled() if job.runner in runners]
        return any(caller.thread == threading.get_ident() for caller in callers)

    def _block_and_watch(
        self, wait: Wait, is_over: Callable[[], bool], sleep: Callable[[float], bool]
    ) -> None:
        pause = _FIRST_LOOK
        began = time.monotonic()
        try:
            while True:
                self._lock.read(self._look, wait, is_over, time.monotonic() - began > _LOOP_MAY_MOVE)
                if _sleep_in_slices(sleep, pause):
                    return
                pause = min(2 * pause, _LAST_LOOK)
        finally:
            self._lock.read(self.watched.pop, wait, None)

    def _look(self, wait: Wait, is_over: Callable[[], bool], counts_stopped_loops: bool) -> None:
        stopped = self._loops.stopped_here() if counts_stopped_loops else []
        wait.loops = [loop for loop in (running_loop(), *stopped) if loop is not None]
        self.watched[wait] = is_over
        # The callbacks of a signal that has just been set may be about to cancel what is waited for.
        may_be_rescued = self._lock.threads_in_callbacks() - {threading.get_ident()} and any(
            attempt.stop_reason and attempt.signal for other in self.watched for attempt in other.attempts
        )
        scheduler = self._scheduler
        if not (wait.attempts or wait.loops) or may_be_rescued or is_over():
            return
        waits = [other for other, has_ended in self.watched.items() if not has_ended()]
        graph = WaitGraph(scheduler.admission, scheduler.blocked, waits, trusts_timers=True)
        if (wait.goal() == "idle" or not scheduler.stalls.attempts_to_excuse()) and graph.is_deadlocked(wait):
            del self.watched[wait]
            if not wait.attempts:
                raise DeadlockError(_LOOP)
            raise DeadlockError((_IDLE if wait.goal() == "idle" else _SLOTS).format(_who(wait.attempts)))


def _sleep_in_slices(sleep: Callable[[float], bool], seconds: float) -> bool:
    is_main_thread = threading.get_ident() == threading.main_thread().ident
    longest = _MAIN_THREADS_SLICE if is_main_thread else _OTHER_THREADS_SLICE
    while seconds > longest:
        if sleep(longest):
            return True
        seconds -= longest
    return sleep(max(0, seconds))


def _who(attempts: Any) -> str:
    job = attempts[0].job
    return "a slot() block" if job.terms.is_block else f"the task {job.name()}"


def _add_sleeper(task: Task[Any], sleeper: threading.Lock) -> bool:
    if task._status == UNSETTLED:
        task._sleepers += (sleeper,)
    return task._status == UNSETTLED


def _remove_sleeper(task: Task[Any], sleeper: object) -> None:
    task._sleepers = tuple(other for other in task._sleepers if other is not sleeper)
