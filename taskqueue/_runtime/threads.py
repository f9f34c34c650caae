import contextvars
import gc
import os
import threading
from collections.abc import Callable

# How long a thread with nothing to do waits for more before it ends.
LINGER = 1.0

_pausing_gc: set[threading.Thread] = set()


def start_thread(name: str, target: Callable[[], None], *, daemon: bool) -> threading.Thread:
    """Start a thread. Safe under a queue's lock.

    Raises:
        RuntimeError: The system refused.
    """
    thread = threading.Thread(target=target, name=name, daemon=daemon)
    # `start` waits for the thread's first steps. If those set off a collection, a finaliser could
    # run there and wait for the lock that we hold.
    try:
        if gc.isenabled():
            _pausing_gc.add(thread)
            gc.disable()
        contextvars.Context().run(thread.start)  # Free-threaded builds pass the context on.
    except RuntimeError as error:
        if isinstance(error.__context__, KeyboardInterrupt) and "lock" in str(error):
            raise error.__context__ from None  # It tripped that wait up; nothing was refused.
        raise
    finally:
        if thread in _pausing_gc:
            gc.enable()
            _pausing_gc.discard(thread)
    return thread


def _resume_gc_in_child() -> None:
    if _pausing_gc:
        gc.enable()
        _pausing_gc.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_gc_in_child)
