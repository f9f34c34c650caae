"""A journal as a stream uses it: items and results go in, and rows never show."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, get_args
from weakref import WeakKeyDictionary, WeakValueDictionary

from ..._scheduling.job import Attempt
from ..._support import checks
from ..._support.interrupts import came_from_signal
from ..._support.log import logger
from ..._values.kept_calls import KEPT_CALLS
from . import files, plain
from .alterations import Alterations, excuse_earlier_stages, left_after_closing
from .calls import CallLog, ItemCalls
from .changes import IfChanged, Maker, choose_maker, listed
from .classes import Classes
from .copies import Copies
from .digest import digest_of_item
from .recipe import CODE, NAME, VERSION, Recipe
from .results import PLAIN, Codec, Results, check_codec
from .schema import Row
from .store import Store, path_of
from .writer import Writer

_MISSES_TO_WARN = 100

# By process and path. A forked child must not take its parent's journal for its own.
open_journals: "WeakValueDictionary[tuple[int, str], StreamJournal]" = WeakValueDictionary()
_paths_by_queue: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


@dataclass(slots=True)
class Entry:
    """An item as the journal knows it. `identify` fills in the first three fields, and `look_up` the others.

    Attributes:
        fingerprint: That of the item, or of its id.
        content: That of the item itself, if it has an id. It shows up two items that share one id.
        file: The item, if it is a path.
        copy: Which of several equal items it is, from 1.
        row: Its result, if an earlier run has stored one.
        calls: Its kept calls, if it has to run and the journal keeps those.
    """

    fingerprint: bytes
    content: bytes
    file: Path | None
    copy: int = 0
    row: Row | None = None
    calls: ItemCalls | None = None


class StreamJournal:
    """Making one only checks the arguments. `open`, `look_up` and `wait_until_closed` block."""

    on_failure: Callable[[BaseException], None] | None = None  # Hears of each result that could not be kept.
    # Closes its stream if that is idle, and says if it was. A stream that is still being made is not idle.
    # `None` lets anyone close the file, and so comes only with `close`.
    on_takeover: Callable[[], bool] | None = staticmethod(lambda: False)
    unmatched = 0  # The stored results that no item has been matched with so far.
    _is_open = False  # `open` has succeeded. It stays so after `close`.
    _has_changed = False  # The function differs from that of the last run.

    def __init__(
        self,
        queue: Any,
        fn: object,
        path: object,
        *,
        id: Callable[[Any], object] | None,
        codec: Codec | None,
        if_changed: IfChanged,
        version: object,
        replay: bool,
        keeps_calls: bool,
    ) -> None:
        checks.hook("id", id)
        checks.flag("replay", replay)
        check_codec(codec)
        if if_changed not in get_args(IfChanged):
            raise ValueError(f'if_changed must be "stop", "keep" or "redo", not {if_changed!r}')
        self.path = path_of(path)
        self._queue = queue
        self._fn = fn
        self._if_changed: IfChanged = "redo" if replay else if_changed
        self._id = id
        self._codec = codec
        self._version = version
        self._replays = replay
        # A codec may be there to encrypt, and kept calls would hold the same answers in the clear.
        self._keeps_calls = keeps_calls and (replay or codec is None)
        self._is_closed = False
        self._looked_up = 0

    # Opening and closing

    def open(self) -> None:
        self._take_over_from_idle_stream()
        self._recipe = recipe = Recipe(self._fn, self._version)
        self._function = recipe.parts[NAME]
        self._classes = Classes(recipe.home, recipe.classes)
        self.results = Results(self.path, self._classes, self._codec)
        self.store = store = Store(self.path, self._choose_maker, checks_pages=True)
        try:
            store.begin_run(recipe.home, self._has_changed)
            self._copies = Copies(store.query)
            # A replay trusts no stored result.
            self.unmatched = self._stored = 0 if self._replays else store.count()
            self.writer = writer = Writer(store, f"{self._queue.name}-journal", self._fail)
        except BaseException:
            store.close()
            raise
        left_after_closing.pop(self.path, None)
        open_journals[os.getpid(), self.path] = self
        self._call_log = CallLog(writer, self._queue.name, self.path, expects_calls=self._replays)
        self._alterations = Alterations(self.path, self._fn, recipe, store.maker, writer.write)
        self._is_open = True
        if self._is_closed:  # Its stream was closed from another thread meanwhile.
            writer.close()

        # A job that streams its items in several parts has no reason to find those of an earlier part.
        paths = _paths_by_queue.setdefault(self._queue, set())
        self._expects_matches = self.path not in paths
        paths.add(self.path)
        if recipe.unread and not self._replays:
            message = "%r: the journal cannot see inside %s, and so will not notice a change there"
            logger.info(message, self._queue.name, listed(sorted(recipe.unread)))

    def _take_over_from_idle_stream(self) -> None:
        other = open_journals.get((os.getpid(), self.path))
        close_if_idle = other.on_takeover if other else None
        if other is not None and (close_if_idle is None or close_if_idle()):
            other.writer.wait_until_closed()

    def _choose_maker(self, makers: list[Maker]) -> Maker:
        """It also sets `_has_changed`. The maker of the last run comes first."""
        recipe = self._recipe
        if not makers:
            return Maker(0, recipe.parts)
        makers[0].note_left(left_after_closing.get(self.path, ()))
        for maker in makers:
            excuse_earlier_stages(maker, recipe)
        changes = makers[0].changes(recipe)
        # Nothing stops a replay, so data that differs in every run would bring a bad answer back for ever.
        self._has_changed = any(name.startswith((*CODE, VERSION)) or not self._replays for name in changes)
        return choose_maker(self.path, makers, recipe, self._if_changed)

    def note_alterations(self) -> None:
        """Call it only while the consumer is in the stream. At other times, a change may be the user's."""
        if self._is_open and not self._is_closed:
            self._alterations.look_now_and_then()

    def close(self, *, may_look: bool, was_idle: bool) -> None:
        """The file stays open for the replies that tasks are still waiting for."""
        self._is_closed = True
        self.on_failure = None
        try:
            if self._is_open and may_look:
                self._alterations.note_end(was_idle)
        finally:
            self.on_takeover = None  # Only now, or a newer stream could close the writer too soon.
            if self._is_open:
                self.writer.close()
                self._call_log.report()

    def wait_until_closed(self) -> None:
        """It does not wait for replies that are still to come."""
        if self._is_open and not self.writer.awaited:
            self.writer.wait_until_closed()

    # Items

    def identify(self, item: object) -> Entry:
        try:
            fingerprint = plain.fingerprint(item if self._id is None else self._id(item), self._classes)
        except plain.NotPlain as found:
            source = "the item has" if self._id is None else "id= returned"
            raise TypeError(
                f"the journal cannot recognise an item for {self._function!r}, as {source} {found}. "
                f"Pass an id= that returns {PLAIN}, such as id=lambda row: row.number"
            ) from None
        content = b"" if self._id is None else digest_of_item(item, self._classes)
        return Entry(fingerprint, content, item if isinstance(item, Path) else None)

    def look_up(self, entry: Entry) -> Entry:
        """Call it once for each item, in the order of the input, as it counts the copies."""
        entry.copy = self._copies.count(entry.fingerprint, entry.content)
        row = self.store.find(entry.fingerprint, entry.copy) if self.unmatched else None
        self._looked_up += 1
        self.unmatched -= row is not None
        if (
            self._looked_up == _MISSES_TO_WARN
            and 0 < self.unmatched == self._stored
            and self._expects_matches
        ):
            logger.warning(
                "%r: none of the first %d items is among the %d results in the journal %r, so the items may "
                "have changed, as a new column changes every row; id= says what to know an item by",
                *(self._queue.name, _MISSES_TO_WARN, self.unmatched, self.path),
            )
        if row is not None and not (entry.file and files.has_changed(entry.file, row.file)):
            entry.row = row
        elif self._keeps_calls:
            entry.calls = ItemCalls(self._call_log, *self.store.find_calls(entry.fingerprint, entry.copy))
        return entry

    def log_reuse(self) -> None:
        message = "%r: reusing results of %r from the journal %r, begun %s"
        begun = datetime.fromisoformat(self.store.created).astimezone().strftime("%Y-%m-%d %H:%M %Z")
        details = (self._queue.name, self._function, self.path, begun)
        if unchecked := self.store.maker.unchecked:
            advice = "an earlier release did not record %s, so delete it if the function has changed there"
            logger.warning(f"{message}; {advice}", *details, listed(unchecked))
        else:
            logger.info(message, *details)

    # Tasks that end

    def save(self, entry: Entry, value: object) -> Future[None] | None:
        """Encodes the value at once. Any future is done when it is in the file, or is known not to be."""
        if entry.calls is not None:
            entry.calls.note_success()
            if self._replays:  # Every item of a replay has calls, and those are all that it stores.
                return entry.calls.last_write
        return self.save_all([(entry, value)])

    def save_all(self, results: Iterable[tuple[Entry, object]]) -> Future[None] | None:
        self._alterations.note_written_files()
        rows = []
        for entry, value in results:
            try:
                encoding, result = self.results.encode(value, self._function)
            except BaseException as error:
                if came_from_signal(error):
                    raise
                self._fail(error)
            else:
                file = files.state_of(entry.file) if entry.file else ""
                rows.append(Row(entry.fingerprint, entry.copy, encoding, result, file))
        return self.writer.write(*rows) if rows else None

    def note_no_result(self, attempt: Attempt, has_rejected: bool) -> None:
        """A task has ended in another way. It `has_rejected` its answers if it failed by its own doing."""
        if self._is_closed and attempt.runner.loop is None:
            self._alterations.note_late_task()
        if isinstance(calls := attempt.job.context.get(KEPT_CALLS), ItemCalls):
            calls.note_failure(has_rejected)

    def _fail(self, error: BaseException) -> None:
        if on_failure := self.on_failure:
            on_failure(error)
