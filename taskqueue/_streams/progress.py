"""The progress of a stream: a bar on a terminal or in a notebook, and elsewhere a line now and then."""

import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from copy import copy

from .._engine.engine import Engine
from .._scheduling.reporter import describe_rate
from .._support.compat import start_thread
from .._values.stats import Stats, describe_spending
from .tally import Tally

_REDRAW_EVERY = 0.1
# The gaps between lines double, so that a short job shows some and a night's work does not fill a log.
_FIRST_LINE = 2.0
_LONGEST_GAP = 60.0
_SPEED_WINDOW = 60.0  # The speed is that of the last minute.


class Progress:
    """Draws on a thread of its own: a cooldown must count down while no task finishes."""

    def __init__(self, engine: Engine) -> None:
        try:
            from tqdm.auto import tqdm
        except ImportError as error:
            raise ImportError("progress=True needs tqdm: pip install tqdm") from error
        self._tqdm = tqdm
        self._engine = engine
        self._closing = threading.Event()

    def start(self, tally: Tally) -> None:
        self._tally = tally
        self._retried_before = _retries_in(self._engine.stats())
        self._began = time.monotonic()
        self._samples = deque([(self._began, 0)])  # At most one a second.
        can_redraw = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        paint = self._draw_bar if can_redraw else self._print_lines
        self._painter = start_thread(f"{self._engine.name}-progress", paint, daemon=True)

    def close(self, may_wait: bool) -> None:
        """A finaliser may close the stream on any thread, and so on the one that draws."""
        self._closing.set()
        if may_wait and self._painter is not threading.current_thread():
            self._painter.join()

    def _draw_bar(self) -> None:
        layout = "{percentage:3.0f}%|{bar}| {desc}" if self._tally.total else "{desc}"
        with self._tqdm(
            total=self._tally.total, desc=self._describe(), bar_format=layout, dynamic_ncols=True
        ) as bar:
            for _ in self._times_to_draw(_REDRAW_EVERY, _REDRAW_EVERY):
                bar.total = _total_of(self._tally)
                bar.n = self._tally.done
                bar.set_description_str(self._describe())

    def _print_lines(self) -> None:
        for _ in self._times_to_draw(_FIRST_LINE, _LONGEST_GAP):
            with suppress(AttributeError, OSError, ValueError):  # There is no stderr, or nobody reads it now.
                sys.stderr.write(f"{self._engine.name}: {self._describe()}\n")
                sys.stderr.flush()

    def _times_to_draw(self, gap: float, longest_gap: float) -> Iterator[None]:
        while not self._closing.wait(gap):
            yield
            gap = min(2 * gap, longest_gap)
        yield

    def _describe(self) -> str:
        """Such as "120/500 [00:38 left, 10/s, limited by rate 600/min, 1 failed, 7 retried (429)]"."""
        engine = self._engine
        tally = engine.lock.read(copy, self._tally)
        now = time.monotonic()
        total = _total_of(tally)
        stats = engine.stats()
        speed = self._speed(now, tally.done - tally.reused)
        if total and tally.done < total and not self._closing.is_set():
            clock = f"{self._tqdm.format_interval((total - tally.done) / speed) if speed else '?'} left"
        else:
            clock = self._tqdm.format_interval(now - self._began)
        notes = [clock, describe_rate(speed, 1), engine.lock.read(self._limit, stats)]
        if tally.failed:
            notes.append(f"{tally.failed} failed")
        if retried := _retries_in(stats) - self._retried_before:
            cause, _, _ = engine.scheduler.reporter.last_retry_cause.partition(" from ")
            notes.append(f"{retried} retried ({cause})")
        if tally.reused:
            notes.append(f"{tally.reused} reused")
        notes.append(describe_spending(stats.spent))
        count = f"{tally.done}/{total}" if total else f"{tally.done} done"
        return f"{count} [{', '.join(filter(None, notes))}]"

    def _speed(self, now: float, finished: int) -> float:
        samples = self._samples
        while len(samples) > 1 and samples[1][0] <= now - _SPEED_WINDOW:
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


def _total_of(tally: Tally) -> int | None:
    """`total=` may have been a guess."""
    return tally.total and max(tally.total, tally.done)


def _retries_in(stats: Stats) -> int:
    return stats.retried + stats.requests.retried
