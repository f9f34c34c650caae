"""The event loop on which a queue runs coroutines that were added from outside any loop."""

import asyncio
import contextlib
import threading

from .threads import LINGER, start_thread


class OwnLoop:
    """The thread comes and goes with the work. The loop stays, as clients and locks are tied to it.

    Call the methods with the queue's lock held.
    """

    def __init__(self, name: str, lock: threading.RLock) -> None:
        self.loop = asyncio.new_event_loop()
        self._name = f"{name}-loop"
        self._lock = lock
        self._thread: threading.Thread | None = None
        self._stopper: asyncio.TimerHandle | None = None
        self._wanted = False
        self._closed = False

    def hold(self) -> None:
        """Raises `RuntimeError` if the system refuses a thread."""
        if self._thread is None:
            self._thread = start_thread(self._name, self._serve, daemon=True)
        self._wanted = True

    def release(self) -> None:
        self._wanted = False
        self.loop.call_soon_threadsafe(self._stop_later)

    def close(self) -> list[threading.Thread]:
        if not self._closed:
            self._closed = True
            try:
                self.hold()
                self.loop.call_soon_threadsafe(self.loop.stop)
            except RuntimeError:
                self.loop.close()
        return [self._thread] if self._thread else []

    def disown(self) -> None:
        """In a forked child, where closing the loop would unhook the parent's from their shared selector."""
        self.loop.close = lambda: None  # type: ignore[method-assign]

    def _stop_later(self) -> None:
        if self._stopper is not None:
            self._stopper.cancel()
        self._stopper = self.loop.call_later(LINGER, self.loop.stop)

    def _serve(self) -> None:
        while True:
            # asyncio lets these two out of any task, such as one that the user's coroutine made.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()
            with self._lock:
                if self._closed:
                    break
                if not self._wanted:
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
