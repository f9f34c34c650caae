"""The progress bar of a stream."""

import threading
from collections.abc import Sized
from typing import Any

from .._compat import holding, start_thread
from .._engine import Engine
from .._scheduling.snapshot import first_rate
from .._task import Task

_REDRAW_EVERY = 0.1
_LAYOUT = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{remaining} left, {rate_fmt}{postfix}]"
_LAYOUT_WITHOUT_TOTAL = "{n_fmt} done [{elapsed}, {rate_fmt}{postfix}]"


class Progress:
    """Draws on a thread of its own: a cooldown must count down while no task finishes."""

    def __init__(self, engine: Engine, items: object) -> None:
        try:
            from tqdm.auto import tqdm
        except ImportError as error:
            raise ImportError("progress=True needs tqdm: pip install tqdm") from error
        total = len(items) if isinstance(items, Sized) else None
        layout = _LAYOUT if total else _LAYOUT_WITHOUT_TOTAL
        self._bar = tqdm(
            total=total, unit="", bar_format=layout, dynamic_ncols=True, miniters=0, smoothing=0.1
        )
        self._engine = engine
        self._retried_before = engine.stats().retried
        self._done = self._failed = 0
        self._counting = threading.RLock()
        self._closing = threading.Event()
        self._painter = start_thread(f"{engine.name}-progress", self._paint, daemon=True)

    def count(self, task: Task[Any]) -> None:
        holding(self._counting, self._count, task.cancelled() or task._has_failed())

    def _count(self, has_failed: bool) -> None:
        self._done += 1
        self._failed += has_failed

    def close(self) -> None:
        self._closing.set()
        if threading.current_thread() is not self._painter and not self._engine.lock.is_held_here():
            self._painter.join()

    def _paint(self) -> None:
        with self._bar:
            while not self._closing.wait(_REDRAW_EVERY):
                self._draw()
            self._draw()

    def _draw(self) -> None:
        stats = self._engine.stats()
        notes = [f"{stats.retried - self._retried_before} retried", f"{self._failed} failed"]
        if (meter := first_rate(self._engine.scheduler.tasks)) and meter.rate:
            period = {1: "s", 60: "min", 3600: "h"}.get(meter.period, f"{meter.period:g}s")  # type: ignore[call-overload]
            notes.insert(
                0, f"limit {meter.rate:,.{0 if meter.rate >= 10 or meter.rate % 1 == 0 else 2}f}/{period}"
            )
        if stats.cooldown_remaining:
            notes.append(f"cooldown {stats.cooldown_remaining:.0f}s")
        self._bar.set_postfix_str(", ".join(notes), refresh=False)
        self._bar.update(self._done - self._bar.n)
