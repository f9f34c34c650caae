"""Where meters bring their news: rate changes, failures, and answers from a server."""

import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _controls as controls
from ._safety.interrupts import call_each
from ._scheduling.lifecycle import FINAL

if TYPE_CHECKING:
    from ._engine import Engine


class MeterDesk:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._failure: BaseException | None = None
        self._notices: deque[tuple[Callable[[Any], object], float]] = deque()
        self._announcing = threading.Lock()

    def tick(self) -> None:
        engine = self._engine
        engine.core.tick(engine.now)
        if self._failure is not None:
            failure, self._failure = self._failure, None
            controls.fail(engine, failure)

    def rate_changed(self, hook: Callable[[Any], object] | None, old: float, new: float) -> None:
        core = self._engine.core
        if core.state in FINAL:
            return
        if new > old:
            core.counters.rate_increases += 1
        else:
            core.counters.rate_decreases += 1
        if hook is not None:
            self._notices.append((hook, new))
            self._engine.later(self._announce)

    def meter_failed(self, error: BaseException) -> None:
        self._failure = self._failure or error  # The core is in mid-step; `tick` follows.

    def startable(self) -> int:
        core = self._engine.core
        return int(min(core.waiting, core.slots - len(core.running)))

    def update(self, action: Callable[[float], None]) -> None:
        engine = self._engine
        engine.act(lambda: action(engine.now))

    def _announce(self) -> None:
        """One thread at a time calls the hooks, so they hear of changes in order."""
        while self._notices and self._announcing.acquire(blocking=False):
            try:
                if self._notices:
                    hook, rate = self._notices.popleft()
                    call_each([hook], rate)
            finally:
                self._announcing.release()
