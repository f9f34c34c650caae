"""The event loop for coroutines that were added from outside any loop.

All queues share it, and it stays open until exit, because clients and locks are tied to the loop that
they were first used on. Its thread comes and goes with the work.
"""

import asyncio
import contextlib
import threading
from concurrent.futures import wait
from contextvars import Context

from .._support.compat import LINGER, holding, start_thread

# A queue takes a few turns of the loop to leave it. A callback left waiting would keep that queue alive.
_LAST_TURNS = 4
_SECONDS_TO_END = 0.1


class OwnLoop:
    """Several queues call it, so it has a lock of its own."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.thread: threading.Thread | None = None
        self._lock = threading.RLock()
        self._stopper: asyncio.TimerHandle | None = None
        self._users: set[object] = set()

    def keep_running(self, user: object) -> threading.Thread:
        """Returns the loop's thread. Raises `RuntimeError` if the system refuses one."""
        return holding(self._lock, self._keep_running, user)

    def release(self, user: object) -> None:
        self._users.discard(user)
        with contextlib.suppress(RuntimeError):  # The timer must not keep the caller's context alive.
            self.loop.call_soon_threadsafe(self._stop_later, context=Context())

    def stop_if_unused(self) -> None:
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(lambda: self._users or self.loop.stop(), context=Context())

    def join_if_unused(self) -> None:
        """Only for a moment, as another queue may take the thread on, or a stray task keep it busy."""
        thread = self.thread
        if thread is not None and not self._users and thread is not threading.current_thread():
            thread.join(_SECONDS_TO_END)

    def _keep_running(self, user: object) -> threading.Thread:
        self.thread = self.thread or start_thread("taskqueue-loop", self._serve, daemon=True)
        self._users.add(user)
        return self.thread

    def _stop_later(self) -> None:
        if self._stopper is not None:
            self._stopper.cancel()
        self._stopper = self.loop.call_later(LINGER, self.loop.stop)

    def _serve(self) -> None:
        with self._lock:
            if self.thread is not threading.current_thread():
                return  # Ctrl-C cut `keep_running` short.
        while True:
            was_unused = False
            # asyncio lets these two out of any task, such as one that the user's coroutine made.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()
                was_unused = not self._users
                for _ in range(_LAST_TURNS):
                    self.loop.stop()
                    self.loop.run_forever()
            with self._lock:
                if was_unused and not self._users:
                    self.thread = None
                    return
                if not self._users:  # The last one left during those turns, so take them again.
                    self.loop.stop()

    def _close(self, seconds: float) -> None:
        """End as `asyncio.run` does."""
        with contextlib.suppress(RuntimeError):
            thread = self.keep_running(self)
            wait([asyncio.run_coroutine_threadsafe(cancel_the_rest(), self.loop)], seconds)
            self._users.clear()
            self.stop_if_unused()
            thread.join(seconds)
            self.loop.close()


async def cancel_the_rest() -> None:
    """Leave the running loop with nothing to do, as `asyncio.run` does before it closes one."""
    leftovers = asyncio.all_tasks() - {asyncio.current_task()}
    for task in leftovers:
        task.cancel()
    await asyncio.gather(*leftovers, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_asyncgens()


# A coroutine on one of them may block until other coroutines are done. Those then go to the next one.
_by_depth: dict[int, OwnLoop] = {}


def own_loop_for(blocked: asyncio.AbstractEventLoop | None) -> OwnLoop:
    """The loop to use for a caller that may block the loop `blocked`."""
    depth = next((depth + 1 for depth, own in _by_depth.copy().items() if own.loop is blocked), 0)
    if depth not in _by_depth:
        made = OwnLoop()
        if _by_depth.setdefault(depth, made) is not made:
            made.loop.close()
    return _by_depth[depth]


def own_loop_of(loop: asyncio.AbstractEventLoop | None) -> OwnLoop | None:
    return next((own for own in _by_depth.copy().values() if own.loop is loop), None)


def close_own_loops(seconds: float) -> None:
    while _by_depth:
        _by_depth.popitem()[1]._close(seconds)


def forget_own_loops() -> list[OwnLoop]:
    """In a forked child, where closing a loop would unhook the parent's from their shared selector."""
    inherited = list(_by_depth.values())
    _by_depth.clear()
    for own in inherited:
        own.loop.close = lambda: None  # type: ignore[method-assign]
    return inherited
