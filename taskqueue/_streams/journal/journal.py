"""A journal as a stream uses it: items and results go in, and rows never show."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import datetime
from typing import Any, NamedTuple, Protocol, get_args
from weakref import WeakValueDictionary

from ..._support import checks
from ..._support.log import logger
from . import plain
from .changes import IfChanged, Maker, altered_between, stop_error
from .classes import Classes, UnknownClass
from .recipe import Recipe, stable_name
from .schema import Row
from .store import Store
from .writer import Writer

_PLAIN = "plain data, a dataclass, a named tuple, a pydantic model, or a value of NumPy or pandas"
_MISSES_TO_WARN = 100
_SHARE_FOR_LOOKS = 0.02  # Of the time, for looking at what the run has altered.

_open_journals: "WeakValueDictionary[tuple[int, str], Journal]" = WeakValueDictionary()


class Codec(Protocol):
    """Turns results into bytes or text and back, as the modules `pickle` and `json` do."""

    def dumps(self, value: Any, /) -> bytes | str: ...

    def loads(self, data: Any, /) -> Any: ...


class Entry(NamedTuple):
    """One copy of an item, and the row of its result if an earlier run stored one."""

    fingerprint: bytes
    copy: int
    row: Row | None


class Journal:
    """Making one only checks the arguments. `open`, `look_up` and `wait_until_closed` block."""

    on_failure: Callable[[Exception], None] | None = None  # Hears of each result that could not be kept.
    on_takeover: Callable[[], None] | None = None  # Closes its stream.
    is_awaited = False  # Its stream's consumer is waiting for a result.

    def __init__(
        self,
        path: object,
        fn: object,
        id: Callable[[Any], object] | None,
        codec: Codec | None,
        if_changed: IfChanged,
        queue_name: str,
    ) -> None:
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            raise TypeError(f"journal must be the path of a file, such as 'results.db', not {path!r}")
        checks.hook("id", id)
        if codec is not None and not all(callable(getattr(codec, name, None)) for name in ("dumps", "loads")):
            raise TypeError(f"codec must have dumps and loads, as the module pickle does, not {codec!r}")
        if if_changed not in get_args(IfChanged):
            raise ValueError(f'if_changed must be "stop", "keep" or "redo", not {if_changed!r}')
        self.unmatched = 0  # The stored results that no item has been matched with so far.
        self.path = os.path.realpath(os.path.expanduser(os.fsdecode(path)))
        self._fn = fn
        self._function = stable_name(fn)
        self._if_changed = if_changed
        self._id = id
        self._codec = codec
        self._queue_name = queue_name
        self._writer: Writer | None = None
        self._is_closed = False
        self._has_reused = False
        self._is_unchecked = False  # It is of format 1, so nothing is known of what made its results.
        self._looked_up = 0
        self._next_look_at = 0.0

    def open(self) -> None:
        self._recipe = recipe = Recipe(self._fn)
        self._classes = Classes(recipe.home, recipe.classes)
        self._read = plain.reader(self._classes)
        self._take_over_from_idle_stream()
        self._store = Store(self.path, self._choose_maker)
        self._maker = self._store.maker
        self.unmatched = self._store.size
        _open_journals[os.getpid(), self.path] = self
        try:
            self._writer = Writer(self._store, f"{self._queue_name}-journal", self._fail)
        except BaseException:
            self._store.close()
            raise
        if self._is_closed:  # Its stream was closed from another thread meanwhile.
            self._writer.close()

    def _take_over_from_idle_stream(self) -> None:
        other = _open_journals.get((os.getpid(), self.path))
        if other is not None and not other.is_awaited:
            if close_its_stream := other.on_takeover:
                close_its_stream()
            other.wait_until_closed()

    def _choose_maker(self, makers: list[Maker]) -> Maker:
        parts = self._recipe.parts
        altered = frozenset(self._recipe.altered)
        chosen = next((it for it in makers if not it.changes(parts, altered)), None)
        if chosen is not None and not chosen.is_only_named:
            # Its own parts stay, or a column that was written back would count from now on.
            return chosen._replace(altered=chosen.altered | altered)
        if chosen is None and makers and self._if_changed == "stop":
            raise stop_error(self.path, makers[0], parts, makers[0].changes(parts, altered))
        if chosen is None and makers and self._if_changed == "keep":
            chosen = makers[0]
        if chosen is None:
            return Maker(0, parts, altered.union(*(it.altered for it in makers)) - {""})
        self._is_unchecked = chosen.is_only_named
        return Maker(chosen.number, parts, (altered | chosen.altered) - {""})

    def note_alterations(self, *, is_last: bool = False) -> None:
        """What has changed since the run began is the run's doing.

        Call it only while the consumer is in the stream. Once that has left, a change may be the user's.
        """
        began = time.monotonic()
        if self._writer is None or self._is_closed or (began < self._next_look_at and not is_last):
            return
        altered = altered_between(self._recipe, Recipe(self._fn))
        if not altered <= self._maker.altered:
            self._maker = self._maker._replace(altered=self._maker.altered | altered)
            self._writer.write(self._maker)
        self._next_look_at = began + (time.monotonic() - began) / _SHARE_FOR_LOOKS

    def close(self) -> None:
        self._is_closed = True
        self.on_takeover = None
        self.on_failure = None
        if self._writer is not None:
            self._writer.close()

    def wait_until_closed(self) -> None:
        if self._writer is not None:
            self._writer.wait_until_closed()

    def identify(self, item: object) -> bytes:
        try:
            return plain.fingerprint(item if self._id is None else self._id(item), self._classes)
        except plain.NotPlain as found:
            source = "the item has" if self._id is None else "id= returned"
            raise TypeError(
                f"the journal cannot recognise an item for {self._function!r}, as {source} {found}. "
                f"Pass an id= that returns {_PLAIN}, such as id=lambda row: row.number"
            ) from None

    def look_up(self, fingerprint: bytes) -> Entry:
        """Call it once for each item, in the order of the input, as it counts the copies."""
        entry = Entry(fingerprint, *self._store.find(fingerprint))
        self._looked_up += 1
        self.unmatched -= entry.row is not None
        if self._looked_up == _MISSES_TO_WARN and 0 < self.unmatched == self._store.size:
            logger.warning(
                "%r: none of the first %d items is among the %d results in the journal %r, so the items may "
                "have changed, as a new column changes every row; id= says what to know an item by",
                *(self._queue_name, _MISSES_TO_WARN, self.unmatched, self.path),
            )
        return entry

    def load(self, row: Row) -> Any:
        """The result that a row holds."""
        if row.encoding != "plain" and self._codec is None:
            raise ValueError(
                f"the journal {self.path!r} has results from a codec: pass the same codec= again"
            )
        try:
            if row.encoding == "plain" or self._codec is None:
                value = self._read(row.result)
            else:
                is_text = row.encoding == "codec-text"
                value = self._codec.loads(
                    row.result.decode("utf-8", "surrogatepass") if is_text else row.result
                )
        except UnknownClass as missing:
            raise ValueError(
                f"a result in the journal {self.path!r} needs {missing}, which the program has not imported. "
                'Import it before the stream starts, or pass if_changed="redo" if it has changed'
            ) from None
        except Exception as error:
            raise ValueError(
                f"a result in the journal {self.path!r} cannot be read back ({type(error).__name__}): "
                "use the codec= and the classes that wrote it, or move the journal away to start afresh"
            ) from error
        if not self._has_reused:
            self._has_reused = True
            self._log_reuse()
        return value

    def _log_reuse(self) -> None:
        message = "%r: reusing results of %r from the journal %r, begun %s"
        details = (self._queue_name, self._function, self.path, _local_time(self._store.created))
        if self._is_unchecked:
            logger.warning(f"{message}; delete it if the function or its settings have changed", *details)
        else:
            logger.info(message, *details)

    def save(self, entry: Entry, value: object) -> Future[None] | None:
        """Encodes the value at once. Any future is done when it is in the file, or is known not to be."""
        assert self._writer is not None
        try:
            row = Row(entry.fingerprint, entry.copy, *self._encode(value))
        except Exception as error:
            self._fail(error)
            return None
        return self._writer.write(row)

    def _fail(self, error: Exception) -> None:
        if on_failure := self.on_failure:
            on_failure(error)

    def _encode(self, value: object) -> tuple[str, bytes]:
        refusal = f"the journal cannot keep a result of {self._function!r}"
        if self._codec is None:
            try:
                return "plain", plain.dumps(value, self._classes)
            except plain.NotPlain as found:
                raise TypeError(
                    f"{refusal}, as it has {found}. Either return {_PLAIN}, "
                    "or pass a codec= with dumps and loads, such as codec=pickle"
                ) from None
        try:
            data = self._codec.dumps(value)
        except Exception as error:
            advice = "return something that it can encode, or pass another codec="
            raise TypeError(f"{refusal}, as codec.dumps raised {type(error).__name__}: {advice}") from error
        if isinstance(data, str):
            return "codec-text", data.encode("utf-8", "surrogatepass")
        if isinstance(data, bytes | bytearray | memoryview):
            return "codec-bytes", bytes(data)
        raise TypeError(f"{refusal}: codec.dumps must return bytes or text, not {type(data).__qualname__}")


def _local_time(stamp: str) -> str:
    return datetime.fromisoformat(stamp).astimezone().strftime("%Y-%m-%d %H:%M %Z")
