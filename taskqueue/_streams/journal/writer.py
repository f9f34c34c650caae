"""The thread that writes a journal, so that neither an event loop nor the queue's lock waits for the disk."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..._support.compat import has_interrupted_a_holder, start_thread
from ..._support.wakeup import Wakeup
from .store import ROWS_PER_WRITE, Change, Store

# Seconds after its stream is closed. The next stream that wants the file waits as long.
LONGEST_WAIT_FOR_REPLIES = 60.0


class Writer:
    """Rows that arrive while it writes share the next commit.

    Its thread keeps the store alive, which also stops a forked child from ever closing the parent's file.
    """

    def __init__(self, store: Store, name: str, on_failure: Callable[[Exception], None]) -> None:
        self._store = store
        self._on_failure = on_failure
        self._lock = threading.RLock()  # A finaliser may write while its thread holds this.
        self._rows: list[Change] = []
        self._written: Future[None] = Future()  # That of the rows that wait.
        self._wakeup = Wakeup()
        self._closes_at: float | None = None  # At the latest. It is set by `close`.
        self._is_closed = False
        # Those who may still write after `close`, each with the id of its thread. They enter themselves here.
        self.awaited: dict[Any, int | None] = {}
        self._pid = os.getpid()
        self._thread = start_thread(name, self._run, daemon=True)
        atexit.register(self._close_at_exit)

    def write(self, *rows: Change) -> Future[None] | None:
        """The future is done once the rows are in the file, or `on_failure` has been told why not."""
        with self._lock:
            self._rows += rows
            written = self._written
        self._wakeup.ring()
        return None if self._is_closed else written

    def stop_awaiting(self, caller: object) -> None:
        self.awaited.pop(caller, None)
        if self._closes_at is not None:
            self._wakeup.ring()

    def close(self, longest_wait: float = LONGEST_WAIT_FOR_REPLIES) -> None:
        """The thread writes what waits, and closes the file once `awaited` is empty or the time is up."""
        self._closes_at = time.monotonic() + longest_wait
        self._wakeup.ring()

    def wait_until_closed(self) -> None:
        """One who is `awaited` cannot end while this blocks its thread, as happens on an event loop."""
        if self._closes_at is None or threading.get_ident() in self.awaited.copy().values():
            self.close(longest_wait=0)
        is_other_thread = os.getpid() == self._pid and threading.current_thread() is not self._thread
        if is_other_thread and not has_interrupted_a_holder():  # The writer needs the store's lock.
            self._thread.join()

    def _close_at_exit(self) -> None:
        self.close(longest_wait=0)
        self.wait_until_closed()

    def _run(self) -> None:
        try:
            while not self._is_closed or self._rows:
                if self._rows:
                    self._write_waiting()
                elif self._closes_at is None:
                    self._wakeup.wait()
                elif self.awaited and (seconds := self._closes_at - time.monotonic()) > 0:
                    self._wakeup.wait(seconds)
                else:
                    self._is_closed = True
        finally:
            self._store.close()
            atexit.unregister(self._close_at_exit)

    def _write_waiting(self) -> None:
        following: Future[None] = Future()
        with self._lock:
            rows, self._rows = self._rows, []
            written, self._written = self._written, following
        for start in range(0, len(rows), ROWS_PER_WRITE):
            self._write(rows[start : start + ROWS_PER_WRITE])
        written.set_result(None)

    def _write(self, rows: list[Change]) -> None:
        try:
            self._store.write(rows)
        except Exception as error:
            if len(rows) == 1:
                self._on_failure(error)
                return
            for row in rows:  # Some may still fit.
                self._write([row])
