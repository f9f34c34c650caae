"""The thread that writes a journal, so that neither an event loop nor the queue's lock waits for the disk."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from ..._support.compat import start_thread
from ..._support.wakeup import Wakeup
from .changes import Maker
from .schema import Row
from .store import ROWS_PER_WRITE, Store


class Writer:
    """Rows that arrive while it writes share the next commit.

    Its thread keeps the store alive, which also stops a forked child from ever closing the parent's file.
    """

    def __init__(self, store: Store, name: str, on_failure: Callable[[Exception], None]) -> None:
        self._store = store
        self._on_failure = on_failure
        self._rows: deque[tuple[Row | Maker, Future[None]]] = deque()
        self._wakeup = Wakeup()
        self._is_closing = False
        self._pid = os.getpid()
        self._thread = start_thread(name, self._run, daemon=True)
        atexit.register(self.wait_until_closed)

    def write(self, row: Row | Maker) -> Future[None] | None:
        """The future is done once the row is in the file, or `on_failure` has been told why it is not."""
        written: Future[None] = Future()
        self._rows.append((row, written))
        self._wakeup.ring()
        return None if self._is_closing else written  # The thread may have ended.

    def close(self) -> None:
        """The thread writes what is waiting, and then closes the file."""
        self._is_closing = True
        self._wakeup.ring()

    def wait_until_closed(self) -> None:
        self.close()
        if os.getpid() == self._pid and threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        waiting = self._rows
        try:
            while not self._is_closing or waiting:
                if waiting:
                    self._write([waiting.popleft() for _ in range(min(len(waiting), ROWS_PER_WRITE))])
                else:
                    self._wakeup.wait()
        finally:
            self._store.close()
            atexit.unregister(self.wait_until_closed)

    def _write(self, batch: list[tuple[Row | Maker, Future[None]]]) -> None:
        try:
            self._store.write([row for row, _ in batch])
        except Exception as error:
            if len(batch) > 1:
                for single in batch:  # Some may still fit.
                    self._write([single])
                return
            self._on_failure(error)
        for _, written in batch:
            written.set_result(None)
