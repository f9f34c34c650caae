"""Learning what a run alters of the data that its function names, so that the next run is not stopped by it.

In a new process, the data is as it was at first. In a notebook, it is as the last run left it. Both pass.
"""

import time
from collections.abc import Callable
from typing import Any

from ..._support.recent import remember
from . import outside
from .changes import Maker, altered_between, mark_of
from .recipe import Recipe

_SHARE_FOR_LOOKS = 0.02  # Of a run's time.
_QUICK_LOOK = 0.1  # Seconds.

# By a journal's path: the marks of what tasks altered after their stream had closed the file.
left_after_closing: dict[str, list[str]] = {}
# The stages of a job may share a counter, which a later one finds as an earlier one has left it. That differs
# from run to run. So for the mark of each such state, this has the journal whose stream has brought it about,
# and the mark of the state before any stream.
_origins: dict[str, tuple[str, str]] = {}


def excuse_earlier_stages(maker: Maker, recipe: Recipe) -> None:
    """What other streams have made of a part is no change, if this maker's own runs alter that part too."""
    marks = (mark_of(name, recipe.parts) for name in recipe.parts)
    maker.note_left([mark for mark in marks if mark in _origins and _origins[mark][1] in maker.left])


class Alterations:
    def __init__(
        self, path: str, fn: Any, start: Recipe, maker: Maker, write: Callable[[Maker], object]
    ) -> None:
        self._path = path
        self._fn = fn
        self._start = start
        self._maker = maker
        self._write = write
        self._files = {name: it for name, it in start.files.items() if name not in maker.ignored}
        self._seen: set[str] = set()
        self._next_look_at = time.monotonic() + start.seconds / _SHARE_FOR_LOOKS

    def look_now_and_then(self) -> None:
        """Call it only while the consumer is in the stream. After that, a change may be the user's."""
        if time.monotonic() >= self._next_look_at:
            altered = self._look()
            self._seen.update(altered)
            self._note_origins(altered)
            self._next_look_at = time.monotonic() + self._start.seconds / _SHARE_FOR_LOOKS

    def note_written_files(self) -> None:
        """It is asked before each result is stored, so that a kill cannot hide what the run has written."""
        for name, (path, stamp) in list(self._files.items()):
            if outside.stamp_of(path) != stamp:
                self._files.pop(name, None)
                self._maker.ignored = self._maker.ignored | {name}
                self._write(self._maker)

    def note_end(self, was_idle: bool) -> None:
        """If the stream `was_idle`, the user may have edited anything that the run is not known to alter."""
        altered = self._look()
        if was_idle:
            altered = {name: it for name, it in altered.items() if self._is_runs_own(name)}
        else:
            self.note_written_files()
        if altered:
            self._note_origins(altered)
            self._maker.note_left(altered.values())
            self._write(self._maker)

    def note_late_task(self) -> None:
        """A thread cannot be stopped, so a task may end after its stream."""
        if self._start.seconds < _QUICK_LOOK:
            left_after_closing.setdefault(self._path, []).extend(self._look().values())

    def _note_origins(self, altered: dict[str, str]) -> None:
        for name, mark in altered.items():
            at_start = mark_of(name, self._start.parts)
            path, origin = _origins.get(at_start, (self._path, at_start))
            remember(_origins, mark, (self._path, origin))
            if path != self._path and origin not in self._maker.left:
                self._maker.note_left([origin])
                self._write(self._maker)

    def _is_runs_own(self, name: str) -> bool:
        return name in self._seen or name.rpartition("[")[0] in self._seen or self._start.may_assign(name)

    def _look(self) -> dict[str, str]:
        return altered_between(self._start, Recipe(self._fn))
