"""The event loop on which a queue runs coroutines that were added from outside any loop."""

import asyncio
import contextlib
import threading
from typing import ClassVar
from weakref import WeakValueDictionary

from .._compat import LINGER, start_thread
from .._safety.interrupts import holding


class OwnLoop:
    """The thread comes and goes with the work. The loop stays, as clients and locks are tied to it.

    A coroutine here may add to another queue, which then holds this loop too. Hence a lock of its own.
    """

    _all: ClassVar["WeakValueDictionary[asyncio.AbstractEventLoop, OwnLoop]"] = WeakValueDictionary()

    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        self._all[self.loop] = self
        self._name = f"{name}-loop"
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._stopper: asyncio.TimerHandle | None = None
        self._holders: set[object] = set()
        self._is_closing = False

    @classmethod
    def of(cls, loop: asyncio.AbstractEventLoop) -> "OwnLoop | None":
        return cls._all.get(loop)

    @property
    def is_closed(self) -> bool:
        return self._is_closing and not self._holders

    def hold(self, holder: object) -> None:
        """Raises `RuntimeError` if the system refuses a thread."""
        holding(self._lock, self._hold, holder)

    def release(self, holder: object) -> None:
        holding(self._lock, self._release, holder)

    def close(self) -> list[threading.Thread]:
        """Once no other queue holds it."""
        return holding(self._lock, self._close)

    def disown(self) -> None:
        """In a forked child, where closing the loop would unhook the parent's from their shared selector."""
        self.loop.close = lambda: None  # type: ignore[method-assign]

    def _hold(self, holder: object) -> None:
        self._thread = self._thread or start_thread(self._name, self._serve, daemon=True)
        self._holders.add(holder)

    def _release(self, holder: object) -> None:
        self._holders.discard(holder)
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self.loop.stop if self.is_closed else self._stop_later)

    def _close(self) -> list[threading.Thread]:
        try:
            self._hold(self)
        except RuntimeError:
            self.loop.close()
        self._is_closing = True
        self._release(self)
        return [self._thread] if self._thread and self.is_closed else []

    def _stop_later(self) -> None:
        if self._stopper is not None:
            self._stopper.cancel()
        self._stopper = self.loop.call_later(LINGER, self.loop.stop)

    def _serve(self) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():
                return  # Ctrl-C cut `hold` short.
        while True:
            # asyncio lets these two out of any task, such as one that the user's coroutine made.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()
            with self._lock:
                if self.is_closed:
                    break
                if not self._holders:
                    self._thread = None
                    return
        with contextlib.closing(self.loop):
            self._finish()

    def _finish(self) -> None:
        """End as `asyncio.run` does."""
        last_rites = self.loop.create_task(_cancel_the_rest(self.loop))
        last_rites.add_done_callback(lambda _: self.loop.stop())
        while not last_rites.done():  # An earlier `stop` may still be on its way.
            self.loop.run_forever()


async def _cancel_the_rest(loop: asyncio.AbstractEventLoop) -> None:
    leftovers = asyncio.all_tasks() - {asyncio.current_task()}
    for task in leftovers:
        task.cancel()
    await asyncio.gather(*leftovers, return_exceptions=True)
    await loop.shutdown_asyncgens()
