"""Keeping a Ctrl-C for later, while a stream yields the results that are under way."""

import signal
import threading
from types import FrameType

from .._compat import interrupt_main


class PostponedCtrlC:
    """Watches for a second Ctrl-C, which takes the place of the first wherever it lands."""

    def __init__(self) -> None:
        self._is_pending = True
        self._handler = signal.getsignal(signal.SIGINT)
        if callable(self._handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._on_second)

    def claim(self) -> bool:
        """Stop watching. Returns whether it is now for the caller to raise it."""
        is_ours = signal.getsignal(signal.SIGINT) == self._on_second
        if is_ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._handler)
        was_pending, self._is_pending = self._is_pending, False
        return was_pending

    def _on_second(self, number: int, frame: FrameType | None) -> None:
        self.claim()
        assert callable(self._handler)
        self._handler(number, frame)


class CtrlCWhenFreed:
    """Python ignores what a finaliser raises, and would handle a signal inside one that is written in Python.

    This finaliser is not, so the `KeyboardInterrupt` comes in the code that dropped the object.
    """

    __del__ = staticmethod(interrupt_main)
