"""The progress of a stream: a bar on a terminal or in a notebook, and elsewhere a line now and then."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from .._engine.engine import Engine
from .._scheduling.reporter import describe_rate
from .._support.compat import Thread, start_thread
from .._values.stats import Stats, describe_spending

_REDRAW_EVERY = 0.1
# The gaps between lines double, so that a short job shows some and a night's work does not fill a log.
_FIRST_LINE = 2.0
_LONGEST_GAP = 60.0
_SPEED_SAMPLES = 60  # One a second, so the speed is that of the last minute.


class Progress:
    """Draws on a thread of its own: a cooldown must count down while no task finishes."""

    def __init__(self, engine: Engine, total: int | None) -> None:
        try:
            from tqdm.auto import tqdm
        except ImportError as error:
            raise ImportError("progress=True needs tqdm: pip install tqdm") from error
        self.total = total
        self._tqdm = tqdm
        self._engine = engine
        self._counts = {"succeeded": 0, "failed": 0, "reused": 0}
        self._closing = threading.Event()
        self._painter: Thread | None = None

    def start(self) -> None:
        self._retried_before = _retries_in(self._engine.stats())
        self._began = time.monotonic()
        self._samples = deque([(self._began, 0)], _SPEED_SAMPLES)
        can_redraw = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        paint = self._draw_bar if can_redraw else self._print_lines
        self._painter = start_thread(f"{self._engine.name}-progress", paint, daemon=True)

    def count(self, what: Literal["succeeded", "failed", "reused"]) -> None:
        """Under the queue's lock."""
        self._counts[what] += 1

    def close(self) -> None:
        self._closing.set()
        painter = self._painter
        lock = self._engine.lock
        if (
            painter
            and painter is not threading.current_thread()
            and not (lock.is_held_here() or lock.is_inherited)
        ):
            painter.join()

    def _draw_bar(self) -> None:
        layout = "{percentage:3.0f}%|{bar}| {desc}" if self.total else "{desc}"
        with self._tqdm(
            total=self.total, desc=self._describe(), bar_format=layout, dynamic_ncols=True
        ) as bar:

            def draw() -> None:
                bar.total = self._total()
                bar.n = sum(self._counts.values())
                bar.set_description_str(self._describe())

            self._repeat(draw, _REDRAW_EVERY, _REDRAW_EVERY)

    def _print_lines(self) -> None:
        def draw() -> None:
            with suppress(AttributeError, OSError, ValueError):  # There is no stderr, or nobody reads it now.
                sys.stderr.write(f"{self._engine.name}: {self._describe()}\n")
                sys.stderr.flush()

        self._repeat(draw, _FIRST_LINE, _LONGEST_GAP)

    def _repeat(self, draw: Callable[[], None], gap: float, longest_gap: float) -> None:
        while not self._closing.wait(gap):
            draw()
            gap = min(2 * gap, longest_gap)
        draw()

    def _total(self) -> int | None:
        """`total=` may have been a guess."""
        return self.total and max(self.total, sum(self._counts.values()))

    def _describe(self) -> str:
        """Such as "120/500 [00:38 left, 10/s, limited by rate 600/min, 1 failed, 7 retried (429)]"."""
        counts = self._counts.copy()
        now = time.monotonic()
        total = self._total()
        engine = self._engine
        done = sum(counts.values())
        stats = engine.stats()
        speed = self._speed(now, done - counts["reused"])
        if total and done < total and not self._closing.is_set():
            clock = f"{self._tqdm.format_interval((total - done) / speed) if speed else '?'} left"
        else:
            clock = self._tqdm.format_interval(now - self._began)
        notes = [clock, describe_rate(speed, 1), engine.lock.read(self._limit, stats)]
        if counts["failed"]:
            notes.append(f"{counts['failed']} failed")
        if retried := _retries_in(stats) - self._retried_before:
            cause, _, _ = engine.scheduler.reporter.last_retry_cause.partition(" from ")
            notes.append(f"{retried} retried ({cause})")
        if counts["reused"]:
            notes.append(f"{counts['reused']} reused")
        notes.append(describe_spending(stats.spent))
        count = f"{done}/{total}" if total else f"{done} done"
        return f"{count} [{', '.join(filter(None, notes))}]"

    def _speed(self, now: float, finished: int) -> float:
        samples = self._samples
        while len(samples) > 1 and samples[1][0] <= now - _SPEED_SAMPLES:
            samples.popleft()
        since, finished_then = samples[0]
        if now - samples[-1][0] >= 1:
            samples.append((now, finished))
        return (finished - finished_then) / (now - since) if now > since else 0.0

    def _limit(self, stats: Stats) -> str:
        """Under the queue's lock."""
        if stats.limited_by is not None:
            return self._engine.scheduler.snapshots.describe_limit(stats)
        if stats.cooldown_remaining:
            return f"cooldown {stats.cooldown_remaining:.0f}s"
        rate, period = self._engine.scheduler.snapshots.rate()
        return f"limit {describe_rate(rate, period)}" if rate else ""


def _retries_in(stats: Stats) -> int:
    return stats.retried + stats.requests.retried
