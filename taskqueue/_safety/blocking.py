"""Every blocking wait on a queue comes through here, to be refused if it could never end."""

import asyncio
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from .._current import RUNNING
from .._errors import DeadlockError
from .._runners.threads import role
from .._scheduling.job import Attempt
from .._task import UNSETTLED, Task
from .deadlock import Goal, Wait, deadlocked
from .interrupts import ctrl_c

if TYPE_CHECKING:
    from .._engine import Engine

# A deadlock can close after its waits began, so a wait that holds something looks again now and then.
_FIRST_LOOK, _LAST_LOOK = 0.05, 2.0


class Blocking:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._waits: dict[object, Wait] = {}

    def wait_for(self, task: Task[Any], timeout: float | None) -> None:
        """Every microsecond before the sleep counts: a worker that wakes sooner must wait for the GIL."""
        engine, sleeper = self._engine, threading.Lock()
        if engine.is_held_here():
            raise DeadlockError(_WHY["interrupted"])
        sleeper.acquire()
        try:
            with engine.lock:
                if task._status != UNSETTLED:
                    return
                task._sleepers += (sleeper,)
            is_plain = not (engine.deferred or engine.rounds or engine.hosts.all or engine.is_inherited)
            if (
                is_plain
                and timeout is None
                and not (role.pool or RUNNING.get() or asyncio._get_running_loop())
            ):
                sleeper.acquire()  # This thread holds nothing that the task could need.
            else:
                self.block(task._goal, partial(sleeper.acquire, True), task.done, timeout)
        except BaseException as error:
            engine.release_if_leaked()
            if isinstance(error, KeyboardInterrupt):
                engine.was_interrupted = ctrl_c.is_fresh = True
            raise
        finally:
            if task._status == UNSETTLED:
                engine.read(_forget_sleeper, task, sleeper)
            elif engine.deferred:
                engine.run_deferred()

    def block(
        self,
        goal: Callable[[], Goal],
        sleep: Callable[[float], bool],
        is_over: Callable[[], bool],
        timeout: float | None,
    ) -> None:
        """Wait with `sleep(seconds)`, which returns whether the goal was reached. -1 is no limit."""
        engine = self._engine
        if engine.is_held_here():
            raise DeadlockError(_WHY["interrupted"])
        if engine.is_inherited:
            raise DeadlockError("this task was added before a fork, and runs only in the parent process")
        if engine.deferred:
            engine.run_deferred()
        attempt = self.own_attempt() if role.pool is engine.pool or RUNNING.get() else None
        try:
            self.wait_began(sleep)
            if timeout is not None:
                sleep(max(0, min(timeout, threading.TIMEOUT_MAX)))
            elif attempt or engine.hosts.all or asyncio._get_running_loop():
                self._block_watchfully(Wait(goal, attempt, (), is_over), sleep)
            else:
                sleep(-1)
        except KeyboardInterrupt:
            engine.was_interrupted = ctrl_c.is_fresh = True
            raise
        finally:
            self.wait_ended(sleep)

    def wait_began(self, waiter: object) -> None:
        """If this thread is in a callback, others take over the queue's work that it would have done next."""
        engine = self._engine
        if engine.is_inherited or engine.is_held_here():
            return
        if engine.rounds:
            engine.share_my_errands()
        if role.pool is engine.pool and self.own_attempt() is None:
            engine.act(self._lend_worker, waiter)

    def wait_ended(self, waiter: object) -> None:
        """`as_completed` begins once for each task, and ends likewise, one by one."""
        lent = self._engine.pool.lent
        if lent[waiter] > 1:
            lent[waiter] -= 1
        else:
            lent.pop(waiter, None)

    def own_attempt(self) -> Attempt | None:
        """The attempt of this queue that is running on this very thread."""
        here, running = threading.get_ident(), RUNNING.get()
        # A worker is asked by name, as classifiers and finalisers run outside the task's context.
        attempt = running[1] if running and running[0] is self._engine else self._engine.pool.busy.get(here)
        return attempt if attempt and attempt.thread == here and not attempt.ended else None

    def check_await(self, goal: Goal) -> None:
        attempt = self.own_attempt() if goal == "idle" else None
        if attempt is not None and attempt.handle is asyncio.current_task():
            raise DeadlockError(_WHY["idle"])

    def _lend_worker(self, waiter: object) -> None:
        engine = self._engine
        engine.pool.lent[waiter] += 1
        engine.after()
        engine.send_errands_away()  # `concurrent.futures.wait` has its futures locked.

    def _block_watchfully(self, wait: Wait, sleep: Callable[[float], bool]) -> None:
        engine, token, pause = self._engine, object(), _FIRST_LOOK
        loop = asyncio._get_running_loop()
        if loop is not None:
            wait = wait._replace(loops=[loop])
        began = time.monotonic()
        try:
            while True:
                # A loop that this thread has just stopped may be about to run on another.
                engine.read(lambda: self._look(token, wait, count_stopped=time.monotonic() - began > 0.5))
                if sleep(pause):
                    return
                pause = min(2 * pause, _LAST_LOOK)
        finally:
            engine.read(lambda: self._waits.pop(token, None))

    def _look(self, token: object, wait: Wait, *, count_stopped: bool) -> None:
        if count_stopped:
            wait = wait._replace(loops=[*wait.loops, *self._engine.hosts.stopped_here()])
        self._waits[token] = wait
        # A deadlock among the tasks is theirs to break, and no fault of somebody who waits outside.
        suspects = [wait] if wait.attempt or wait.loops else []
        waits = self.all_waits() if wait.attempt else self._waits.values()
        if deadlocked(self._engine.core, suspects, waits):
            del self._waits[token]
            raise DeadlockError(why_deadlocked(wait.goal()) if wait.attempt else _WHY["loop"])

    def all_waits(self) -> list[Wait]:
        """Under the lock."""
        return [*self._waits.values(), *(wait for host in self._engine.hosts.all for wait in host.waits)]


def why_deadlocked(goal: Goal) -> str:
    return _WHY["idle" if goal == "idle" else "slots"]


def _forget_sleeper(task: Task[Any], sleeper: object) -> None:
    task._sleepers = tuple(other for other in task._sleepers if other is not sleeper)


_WHY = {
    "interrupted": "a signal handler or finaliser cannot wait on the queue that it interrupted",
    "loop": "this blocks the thread of an event loop that the awaited work needs: use `await` instead "
    "(`await task`, `await queue.put_async(...)`, `async with queue`)",
    "idle": "a task cannot wait for its own queue to be idle or shut down, as it keeps the queue busy",
    "slots": "every slot that could end this wait is held by a task that itself waits on this queue: "
    "add follow-up work without waiting for it, or give it a second queue",
}
