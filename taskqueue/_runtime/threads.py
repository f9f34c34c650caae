import contextvars
import gc
import threading
from collections.abc import Callable

# How long a thread with nothing to do waits for more before it ends.
LINGER = 1.0


def start_thread(name: str, target: Callable[[], None], *, daemon: bool) -> threading.Thread:
    """Start a thread. Safe under a queue's lock.

    Raises:
        RuntimeError: The system refused.
    """
    thread = threading.Thread(target=target, name=name, daemon=daemon)
    # `start` waits for the thread's first steps. If those set off a collection, a finaliser could
    # run there and wait for the lock that we hold.
    collecting = gc.isenabled()
    try:
        gc.disable()
        contextvars.Context().run(thread.start)  # Free-threaded builds pass the context on.
    finally:
        if collecting:
            gc.enable()
    return thread
