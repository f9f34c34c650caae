import asyncio
import threading


class Wakeup:
    """Wakes one thread, which must then look for what changed. Safe in a signal handler or a finaliser.

    Not an `Event`, whose lock such a caller may already hold; nor a `SimpleQueue`, whose timed `get`
    can sleep for ever (seen on Python 3.10) if its time runs out at the wrong moment.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def ring(self) -> None:
        try:  # noqa: SIM105 (`suppress` is slow, and a stream rings for every task)
            self._lock.release()
        except RuntimeError:
            pass  # It has been rung already.

    def wait(self, seconds: float = -1) -> bool:
        """Returns whether it was rung. -1 is no limit."""
        return self._lock.acquire(True, seconds)


def set_unless_done(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
