"""`Journal`: reading and editing a journal's file, with no function and no queue."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from . import plain
from .changes import Maker
from .classes import Classes, loaded
from .journal import open_journals
from .results import PLAIN, Codec, Results, check_codec
from .store import Store, path_of


class Journal:
    """The results that a stream has kept in a file, for the latest function that has any.

    The file is open only during each call. If the stream had an `id=`, give ids in place of items.

    Args:
        path: What the stream was given as `journal=`.
        codec: What it was given as `codec=`.

    Raises:
        FileNotFoundError: There is no such file.
        OSError: Another process is using it.
        ValueError: It is no journal, or is damaged.
    """

    def __init__(self, path: str | os.PathLike[str], *, codec: Codec | None = None) -> None:
        check_codec(codec)
        self._path = path_of(path)
        self._codec = codec
        with self._opened():
            pass

    def __len__(self) -> int:
        with self._opened() as store:
            return store.count()

    def get(self, item: object, default: Any = None) -> Any:
        """The item's stored result. Of several equal items, it gives that of the first."""
        with self._opened() as store:
            classes = Classes(store.home)
            row = next(filter(None, (store.find(it, 1) for it in _fingerprints(item, classes))), None)
        return default if row is None else Results(self._path, classes, self._codec).decode(row)

    def forget(self, items: Iterable[object]) -> None:
        """Drop the results and the kept calls of these items, so that the next run asks for them again."""
        if isinstance(items, str | bytes):
            raise TypeError("forget takes several items, so put a single one in a list")
        items = list(items)  # A generator may read this very journal.
        with self._opened() as store:
            classes = Classes(store.home)
            store.forget([it for item in items for it in _fingerprints(item, classes)])

    @contextmanager
    def _opened(self) -> Iterator[Store]:
        """A stream of this process that has the file open lends its connection."""
        other = open_journals.get((os.getpid(), self._path))
        if other is not None:
            if other.on_takeover is not None:
                yield other.store
                return
            other.writer.wait_until_closed()
        if not os.path.exists(self._path):
            raise FileNotFoundError(errno.ENOENT, "there is no journal at this path", self._path)
        # To check its pages is to read the whole file, which is too slow for each `get`.
        with closing(Store(self._path, _latest_with_results, checks_pages=False)) as store:
            yield store


def _latest_with_results(makers: list[Maker]) -> Maker:
    return next((it for it in makers if it.has_results), Maker(0, {}))


def _fingerprints(item: Any, classes: Classes) -> list[bytes]:
    """pandas gives its values as NumPy's or as Python's, depending on how it is asked."""
    twin = _with_python_values(item)
    forms = [item] if twin is item else [item, twin]
    try:
        return [plain.fingerprint(form, classes) for form in forms]
    except plain.NotPlain as found:
        raise TypeError(f"an item or its id must be {PLAIN}, but this has {found}") from None


def _with_python_values(item: Any) -> Any:
    if isinstance(item, loaded("pandas", "Series")):
        values = list(map(_with_python_values, item))
        return type(item)(values, item.index, item.dtype, _with_python_values(item.name))
    if type(item) is tuple:  # The name of a row under a MultiIndex.
        return tuple(map(_with_python_values, item))
    return item.item() if isinstance(item, loaded("numpy", "generic")) else item
