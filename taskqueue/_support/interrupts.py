"""Living with signal handlers. We catch all that user code raises, but must not swallow what they throw."""

import asyncio
import signal
import threading
import traceback
from collections.abc import Callable, Iterable
from contextvars import Context

from .compat import running_loop
from .log import log_failure, name_of


def came_from_signal(error: BaseException) -> bool:
    """Signals are handled on the main thread. There, every `KeyboardInterrupt` is taken for Ctrl-C."""
    if isinstance(error, Exception) or threading.current_thread() is not threading.main_thread():
        return False
    if isinstance(error, KeyboardInterrupt):
        return True
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def call_each(callbacks: Iterable[Callable[..., object]], *args: object) -> None:
    """Call them all, whatever any of them raises. Errors are logged; Ctrl-C is raised at the end."""
    interrupt = None
    for callback in callbacks:
        try:
            callback(*args)
        except BaseException as error:
            if came_from_signal(error):
                interrupt = error
            else:
                log_failure(f"the callback {name_of(callback)} raised", error)
    if interrupt is not None:
        raise interrupt


def wake_running_loop() -> None:
    """A handler runs while its thread's loop sleeps, and the loop would sleep on past what it scheduled."""
    if (loop := running_loop()) is not None and asyncio.current_task(loop) is None:
        loop.call_soon_threadsafe(int, context=Context())
