"""Learning what a run alters of the data that its function names, so that the next run is not stopped by it.

In a new process, the data is as it was at first. In a notebook, it is as the last run left it. Both pass.
"""

import time
from collections.abc import Callable
from typing import Any

from ..._support.log import logger
from ..._support.recent import remember
from . import files
from .changes import Maker, differences, mark_of
from .recipe import CODE, FILE, VERSION, Recipe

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
    """Watches one run. It makes the recipe again, and records in `maker` how that differs from `start`."""

    def __init__(
        self, path: str, fn: Any, start: Recipe, maker: Maker, write: Callable[[Maker], object]
    ) -> None:
        self._path = path
        self._fn = fn
        self._start = start
        self._maker = maker
        self._write = write
        self._seen: set[str] = set()  # The parts that this run is known to alter.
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
        for name, file in self._start.files.items():
            if name not in self._maker.ignored and files.stamp_of(file.path) != file.stamp:
                # The set is replaced, as the writer's thread may be reading it.
                self._maker.ignored = self._maker.ignored | {name}
                self._write(self._maker)
                logger.warning(
                    "%s was written during this run, so the journal %r takes it for an output, and will "
                    "not notice a change there; if you have edited it, results may be from either version",
                    *(name, self._path),
                )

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
        """The parts that have changed during the run, each with a mark for its present state.

        Code is left out, and so is text that the function cannot assign to, as those are the user's edits.
        """
        start = self._start
        if VERSION in start.parts:  # It stands for all the rest.
            return {}
        now = Recipe(self._fn)
        return {
            name: mark_of(name, now.parts)
            for name in differences(start.parts, now.parts)
            if not name.startswith((*CODE, FILE))
            and (name not in start.texts or "[" in name or start.may_assign(name))
        }
