"""Finding a request body that one attempt uses up.

A retry calls the same function with the same arguments. A file or iterator that the task makes is fresh each
time; one that it reaches through its arguments, closure or globals is not, and would be sent empty.
"""

import inspect
import io
import itertools
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from ._foreign import CLIENTS, attribute, lineage, package_of
from ._uses import Use, keywords_in, uses_in

_BODY_KEYWORDS = frozenset({"body", "content", "data", "fields", "files"})
# Where requests, forms and their parts keep a body, in the clients and in users' own records.
_PRIVATE_FIELDS = ("_data", "_fields", "_parts", "_stream", "_value", "_writer")
_BODY_FIELDS = (*_BODY_KEYWORDS, "file", "stream", *_PRIVATE_FIELDS)
_RESPONSES = frozenset({"aiohttp.ClientResponse", "httpx.Response"})
_READING = ("read", "aread", "iter", "aiter", "buffer", "content", "file", "raw", "stream")
_COLLECTING = ("add", "append", "extend", "setdefault", "update")
_FILE_WRAPPERS = ("_TemporaryFileWrapper", "SpooledTemporaryFile")  # From tempfile, and not always IOBase.
_CONTAINERS = (dict, list, tuple, set, deque)
_PLAIN = (str, bytes, int, float, type(None), type, ModuleType)
_COUNTERS = (itertools.count, itertools.cycle, itertools.repeat, type(iter(range(0))))
_LIBRARIES = CLIENTS | sys.stdlib_module_names | {"taskqueue"}

# A task can reach most of the program, and the search may run on an event loop.
_MAX_CALL_DEPTH = 3
_MAX_ITEMS = 50  # Of one container.
_MAX_OBJECTS = 200


def one_shot_body(
    fn: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object], *, only_fetched: bool
) -> object | None:
    """The file or iterator that a second call would find used up, if there is one.

    `only_fetched` says that the failed request was of a kind that has no body.
    """
    search = _Search()
    search.call(fn, args, kwargs, depth=0)
    for stream in search.streams():
        writable = _ask(stream, "writable")
        if search.names_a_body or (_is_file(stream) and not writable):
            return stream
        # What is left may as well be a place to download to, or an iterator of something else.
        if not only_fetched and not (writable and _ask(stream, "tell") == 0):
            return stream
    return None


class _Search:
    """A breadth-first walk over the objects that a call reads or passes on."""

    def __init__(self) -> None:
        self.names_a_body = False
        self._line: deque[tuple[object, int]] = deque()
        self._seen: dict[int, object] = {}  # Holds the objects, so that no id is used twice.

    def streams(self) -> list[object]:
        found = []
        while self._line:
            thing, depth = self._line.popleft()
            with suppress(Exception):  # One odd object must not hide the others.
                if not _is_stream(thing):
                    self._look_inside(thing, depth)
                elif not _is_output(thing):
                    found.append(thing)
        return found

    def call(self, fn: object, args: tuple[object, ...], kwargs: Mapping[str, object], depth: int) -> None:
        self.names_a_body |= not _BODY_KEYWORDS.isdisjoint(kwargs)
        if isinstance(fn, partial):
            self.call(fn.func, (*fn.args, *args), {**fn.keywords, **kwargs}, depth)
        elif isinstance(fn, MethodType):
            self.call(fn.__func__, (fn.__self__, *args), kwargs, depth)
        elif isinstance(method := attribute(type(fn), "__call__"), FunctionType):
            self.call(method, (fn, *args), kwargs, depth)
        elif isinstance(fn, FunctionType) and depth < _MAX_CALL_DEPTH and not _is_library(fn):
            self._read_function(fn, args, kwargs, depth + 1)
        else:
            for argument in (*args, *kwargs.values()):
                self._add(argument, depth)

    def _read_function(
        self, fn: FunctionType, args: tuple[object, ...], kwargs: Mapping[str, object], depth: int
    ) -> None:
        variables: dict[str, object] = {}
        with suppress(TypeError):  # Arguments that do not fit never got as far as a request.
            bound = inspect.signature(fn, follow_wrapped=False).bind_partial(*args, **kwargs)
            bound.apply_defaults()
            variables.update(bound.arguments)
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                variables[name] = cell.cell_contents
        self.names_a_body |= not _BODY_KEYWORDS.isdisjoint(keywords_in(fn.__code__))
        for use in uses_in(fn.__code__):
            with suppress(Exception):
                self._follow((fn.__globals__ if use.is_global else variables).get(use.name), use, depth)

    def _follow(self, thing: object, use: Use, depth: int) -> None:
        for name in use.attributes:
            if isinstance(thing, _CONTAINERS):
                if name in _COLLECTING:
                    return
                break
            if _is_stream(thing):
                if not name.startswith(_READING):
                    return
                break
            thing = _stored(thing, name)
        if not (use.is_file_keyword and _ask(thing, "writable") and _is_text(thing)):
            self._add(thing, depth)

    def _look_inside(self, thing: object, depth: int) -> None:
        if isinstance(thing, _CONTAINERS):
            items = thing.values() if isinstance(thing, dict) else thing
            for item in list(itertools.islice(items, _MAX_ITEMS)):
                self._add(item, depth)
        elif _RESPONSES.isdisjoint(lineage(thing)):  # Their streams lead the other way.
            for name in _BODY_FIELDS:
                self._add(_stored(thing, name), depth)
            if callable(thing):
                self.call(thing, (), {}, depth)

    def _add(self, thing: object, depth: int) -> None:
        if isinstance(thing, _PLAIN) or id(thing) in self._seen:
            return
        if len(self._seen) < _MAX_OBJECTS or isinstance(thing, (Iterator, AsyncIterator)) or _is_io(thing):
            self._seen[id(thing)] = thing
            self._line.append((thing, depth))


def _stored(owner: object, name: str) -> object:
    """An attribute, got without running a property."""
    value = inspect.getattr_static(owner, name, None)
    is_method = isinstance(value, FunctionType) and value is attribute(type(owner), name)
    return attribute(owner, name) if is_method or inspect.ismemberdescriptor(value) else value


def _is_library(fn: FunctionType) -> bool:
    return package_of(fn.__globals__.get("__name__")) in _LIBRARIES


def _is_stream(thing: object) -> bool:
    if isinstance(thing, _PLAIN + _CONTAINERS + _COUNTERS) or callable(thing):  # A mock is an iterator too.
        return False
    return _is_file(thing) or isinstance(thing, (Iterator, AsyncIterator))


def _is_io(thing: object) -> bool:
    return isinstance(thing, io.IOBase) or type(thing).__name__ in _FILE_WRAPPERS


def _is_file(thing: object) -> bool:
    if _is_io(thing):
        return True
    # Other things have a `read` too: a response's takes no size, an archive's or a config parser's a name.
    takes_an_argument = (attribute(_stored(thing, "read"), "__code__", "co_argcount") or 0) > 1
    return takes_an_argument and not (_stored(thing, "open") or isinstance(thing, Mapping))


def _is_text(stream: object) -> bool:
    return attribute(stream, "encoding") is not None or isinstance(stream, io.TextIOBase)


def _is_output(stream: object) -> bool:
    mode = attribute(stream, "mode")
    if isinstance(mode, str) and ("a" in mode or not {"r", "+"} & set(mode)):
        return True
    return _ask(stream, "readable") is False


def _ask(stream: object, question: str) -> Any:
    try:
        return getattr(stream, question)()
    except Exception:  # It is closed, or no file.
        return None
