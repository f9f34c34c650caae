"""We catch everything that user code raises, but must not swallow what a signal threw into it."""

import opcode
import signal
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from .._log import logger, name_of

T = TypeVar("T")


class _CtrlC:
    """Whether Ctrl-C has cut a wait short, with nothing added since. Exit then drops every backlog."""

    def __init__(self) -> None:
        self.is_fresh = False


ctrl_c = _CtrlC()


def holding(lock: Any, action: Callable[..., T], *args: object) -> T:
    """Call it with an `RLock` held. On Python 3.14, Ctrl-C can leave a plain `with` holding its lock."""
    if lock._is_owned():
        return action(*args)
    try:
        with lock:
            return action(*args)
    except BaseException:
        if lock._is_owned():
            lock.release()
        raise


def came_from_signal(error: BaseException) -> bool:
    if isinstance(error, Exception) or threading.current_thread() is not threading.main_thread():
        return False
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        return True
    # Python's own Ctrl-C handler leaves no frame, so it shows only by not being a `raise` statement.
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not isinstance(error, KeyboardInterrupt):
        return False
    return opcode.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS"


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
                logger.exception("the callback %s raised", name_of(callback))
    if interrupt is not None:
        raise interrupt
