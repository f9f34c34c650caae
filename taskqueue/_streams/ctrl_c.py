"""Keeping a Ctrl-C for later, while a stream yields the results that are under way."""

import signal
import threading
from types import FrameType

from .._support.compat import interrupt_main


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
        was_pending = self._is_pending
        self._is_pending = False
        return was_pending

    def _on_second(self, number: int, frame: FrameType | None) -> None:
        self.claim()
        assert callable(self._handler)
        self._handler(number, frame)


class _Interrupter:
    __del__ = staticmethod(interrupt_main)


def interrupt_when_freed(owner: object) -> None:
    """For `owner`'s finaliser: have `KeyboardInterrupt` raised in the code that dropped it.

    Python ignores what a finaliser raises, and that includes a signal which it handles there. So the signal
    comes from a finaliser that is not written in Python, and nothing is left to be freed after it.
    """
    vars(owner).clear()
    vars(owner)["interrupter"] = _Interrupter()
