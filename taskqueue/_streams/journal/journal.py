"""A journal as a stream uses it: items and results go in, and rows never show."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, Protocol

from ..._support import checks
from ..._support.log import logger
from . import plain
from .store import Row, Store
from .writer import Writer

_PLAIN = "None, booleans, numbers, text, bytes, lists, tuples, sets, dicts, dates and decimals"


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

    def __init__(
        self,
        path: object,
        fn: object,
        id: Callable[[Any], object] | None,
        codec: Codec | None,
        queue_name: str,
    ) -> None:
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            raise TypeError(f"journal must be the path of a file, such as 'results.db', not {path!r}")
        checks.hook("id", id)
        if codec is not None and not all(callable(getattr(codec, name, None)) for name in ("dumps", "loads")):
            raise TypeError(f"codec must have dumps and loads, as the module pickle does, not {codec!r}")
        self.path = os.path.realpath(os.path.expanduser(os.fsdecode(path)))
        self._function = _stable_name(fn)
        self._id = id
        self._codec = codec
        self._queue_name = queue_name
        self._writer: Writer | None = None
        self._is_closed = self._has_reused = False

    def open(self) -> None:
        self._store = Store(self.path, self._function)
        try:
            self._writer = Writer(self._store, f"{self._queue_name}-journal", self._fail)
        except BaseException:
            self._store.close()
            raise
        if self._is_closed:  # Its stream was closed from another thread meanwhile.
            self._writer.close()

    def close(self) -> None:
        self._is_closed = True
        self.on_failure = None
        if self._writer is not None:
            self._writer.close()

    def wait_until_closed(self) -> None:
        if self._writer is not None:
            self._writer.wait_until_closed()

    def identify(self, item: object) -> bytes:
        try:
            return plain.fingerprint(item if self._id is None else self._id(item))
        except plain.NotPlain as found:
            source = "the item has" if self._id is None else "id= returned"
            raise TypeError(
                f"the journal cannot recognise an item for {self._function!r}, as {source} {found}. "
                f"Pass an id= that returns plain data ({_PLAIN}), such as id=lambda row: row.number, "
                "or id=str for paths"
            ) from None

    def look_up(self, fingerprint: bytes) -> Entry:
        """Call it once for each item, in the order of the input, as it counts the copies."""
        return Entry(fingerprint, *self._store.find(fingerprint))

    def load(self, row: Row) -> Any:
        """The result that a row holds."""
        if row.encoding != "plain" and self._codec is None:
            raise ValueError(
                f"the journal {self.path!r} has results from a codec: pass the same codec= again"
            )
        try:
            if row.encoding == "plain" or self._codec is None:
                value = plain.loads(row.result)
            else:
                is_text = row.encoding == "codec-text"
                value = self._codec.loads(
                    row.result.decode("utf-8", "surrogatepass") if is_text else row.result
                )
        except Exception as error:
            raise ValueError(
                f"a result in the journal {self.path!r} cannot be read back ({type(error).__name__}): "
                "use the codec= and the classes that wrote it, or move the journal away to start afresh"
            ) from error
        if not self._has_reused:
            self._has_reused = True
            logger.warning(
                "%r: reusing results of %r from the journal %r, begun %s; delete it if the function or its "
                "settings have changed",
                *(self._queue_name, self._function, self.path, _local_time(self._store.created)),
            )
        return value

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
                return "plain", plain.dumps(value)
            except plain.NotPlain as found:
                raise TypeError(
                    f"{refusal}, as it has {found}. Either return plain data ({_PLAIN}), "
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


def _stable_name(fn: object) -> str:
    """Part of the format. It leaves out the module and any enclosing function, so that code may be moved."""
    while isinstance(fn, partial):
        fn = fn.func
    name = getattr(fn, "__qualname__", None)
    return (name if isinstance(name, str) else type(fn).__qualname__).rpartition("<locals>.")[2]


def _local_time(stamp: str) -> str:
    return datetime.fromisoformat(stamp).astimezone().strftime("%Y-%m-%d %H:%M %Z")
