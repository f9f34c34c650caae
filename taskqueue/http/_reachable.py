"""The files, buffers and iterators that a call can reach.

The search starts from the arguments, the closure and the globals that the function names. It goes into
containers, into the functions that are named, and into those attributes of an object whose names the code
mentions. It leaves a library's globals alone, runs no property and reads no bytecode.
"""

import inspect
import io
import itertools
import sys
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import IntEnum
from functools import cached_property, lru_cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType

from .._support.own_code import OwnCode
from ._foreign import CLIENTS, attribute, lineage, package_of

BODY_KEYWORDS = frozenset({"Body", "body", "content", "data", "fields", "file", "files"})
PLAIN_TYPES = frozenset({str, bytes, int, float, bool, type(None)})
DATA_TYPES = PLAIN_TYPES | {dict, list, tuple}
# Where the clients' requests, forms and parts keep a body.
_BODY_FIELDS = BODY_KEYWORDS | {"stream", "_data", "_fields", "_parts", "_stream", "_value", "_writer"}
_SPECIAL_METHODS = frozenset({"__call__", "__getitem__", "__init__", "__iter__"})
_RESPONSES = frozenset({"aiohttp.ClientResponse", "httpx.Response"})
_FILE_WRAPPERS = ("_TemporaryFileWrapper", "SpooledTemporaryFile")  # From tempfile, and not always IOBase.
# What `read` calls its parameter if it takes a size. An archive's takes a name, and an API client's an id.
_SIZE_NAMES = frozenset({"amount", "amt", "chunk_size", "length", "n", "nbytes", "num_bytes", "size"})
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_COUNTERS = (itertools.count, itertools.cycle, itertools.repeat, type(iter(range(0))), type(iter("")))
_LIBRARIES = CLIENTS | sys.stdlib_module_names | {"taskqueue"}

# A task can reach most of the program, and the search may run on an event loop.
_MAX_CALL_DEPTH = 5
_MAX_FUNCTIONS = 100
_MAX_OBJECTS = 2000
_SAMPLE = 50  # Of a long container. The rest is searched only for a task that has streams at all.


class Origin(IntEnum):
    """How the task came by an object."""

    ELSEWHERE = 0
    ARGUMENT = 1
    BODY = 2  # An argument of a client's own method, or one with a name such as `data`.


class Search:
    """One breadth-first walk.

    Attributes:
        streams: What it found, each with its origin.
        names_a_body: Some call in the code has a keyword such as `data`.
        uses_aiohttp: It met that package, or one of its classes or objects.
    """

    def __init__(self, fn: object, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        self.streams: list[tuple[object, Origin]] = []
        self.names_a_body = self.uses_aiohttp = False
        self._names: set[str] = set()
        self._own_names: set[str] = set()  # Those of them that the user's own code mentions.
        self._functions = 0
        module = attribute(fn.func if isinstance(fn, partial) else fn, "__module__")
        self._own_code = _own_code_of(package_of(module))
        self._line: deque[tuple[object, Origin, int]] = deque()
        self._seen: dict[int, object] = {}  # Holds the objects, so that no id is used twice.
        self._room = _MAX_OBJECTS
        self._holders: list[tuple[object, Origin, int]] = []
        self._put_off: list[tuple[list[object], Origin, int]] = []
        self._add_call(fn, args, kwargs, Origin.ARGUMENT, 0)
        self._run()

    def finish(self) -> None:
        """Go on through the long containers."""
        while self._put_off:
            items, origin, depth = self._put_off.pop()
            if self.streams:
                self._room += _MAX_OBJECTS + 10 * len(items)
                self._add(items, origin, depth)
            else:
                kinds = {
                    kind for kind in set(map(type, items)) if issubclass(kind, (Iterator, AsyncIterator))
                }
                self._add([item for item in items if type(item) in kinds] if kinds else (), origin, depth)
            self._run()

    def _run(self) -> None:
        known = len(self._names), len(self._own_names)
        while self._line:
            with suppress(Exception):  # One odd object must not hide the others.
                self._visit(*self._line.popleft())
            if not self._line and known != (len(self._names), len(self._own_names)):
                # A function found late may name an attribute of an object found early.
                known = len(self._names), len(self._own_names)
                for holder in self._holders:
                    with suppress(Exception):
                        self._add_attributes(*holder)

    def _visit(self, thing: object, origin: Origin, depth: int) -> None:
        if isinstance(thing, _CONTAINERS):
            items = list(thing.values() if isinstance(thing, dict) else thing)
            self._add(items[:_SAMPLE], origin, depth)
            if len(items) > _SAMPLE:
                self._put_off.append((items[_SAMPLE:], origin, depth))
        elif isinstance(thing, FunctionType):
            self._add_function(thing, depth)
        elif isinstance(thing, (partial, MethodType, BuiltinMethodType)):
            self._add_call(thing, (), {}, Origin.ELSEWHERE, depth)
        elif _is_stream(thing, origin):
            self.streams.append((thing, origin))
        elif package_of(type(thing).__module__) != "taskqueue":
            # A client's own request or form keeps more of a body's state than we could put back.
            if package_of(type(thing).__module__) in CLIENTS:
                origin = Origin.ELSEWHERE
            self._holders.append((thing, origin, depth))
            module = thing.__name__ if isinstance(thing, ModuleType) else attribute(thing, "__module__")
            self.uses_aiohttp |= package_of(module) == "aiohttp"
            self._add_attributes(thing, origin, depth)

    def _add_call(
        self, fn: object, args: tuple[object, ...], kwargs: Mapping[str, object], origin: Origin, depth: int
    ) -> None:
        while isinstance(fn, partial):
            args = (*fn.args, *args)
            kwargs = {**fn.keywords, **kwargs}
            fn = fn.func
        bodies = [value for name, value in kwargs.items() if name in BODY_KEYWORDS]
        self.names_a_body |= bool(bodies)
        as_body = Origin.BODY if origin else origin
        self._add(bodies, as_body, depth)
        self._add((*args, *kwargs.values()), as_body if _is_library(fn) else origin, depth)
        if isinstance(fn, (MethodType, BuiltinMethodType)):
            self._add((fn.__self__, attribute(fn, "__func__")), Origin.ELSEWHERE, depth)
        else:
            self._add((fn,), Origin.ELSEWHERE, depth)

    def _add_function(self, fn: FunctionType, depth: int) -> None:
        if _is_library(fn):
            self._add((vars(fn).get("__wrapped__"),), Origin.ELSEWHERE, depth)
            return
        self._functions += 1
        if depth >= _MAX_CALL_DEPTH or self._functions > _MAX_FUNCTIONS:
            return
        names, keywords = _names_in(fn.__code__)
        self._names |= names
        self.names_a_body |= not BODY_KEYWORDS.isdisjoint(keywords)
        reached = [*(fn.__defaults__ or ()), fn.__kwdefaults__]
        if self._own_code.has(fn):
            self._own_names |= names
            reached += map(fn.__globals__.get, names)
        for cell in fn.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                reached.append(cell.cell_contents)
        self._add(reached, Origin.ELSEWHERE, depth + 1)

    def _add_attributes(self, thing: object, origin: Origin, depth: int) -> None:
        is_module = isinstance(thing, ModuleType)
        names = (self._own_names if is_module else self._names) | _SPECIAL_METHODS
        if not is_module and _RESPONSES.isdisjoint(lineage(thing)):
            names |= _BODY_FIELDS  # Not of a response, whose streams lead the other way.
        classes = thing.__mro__ if isinstance(thing, type) else type(thing).__mro__
        spaces = [vars(cls) for cls in classes[:-1]]
        with suppress(AttributeError):
            spaces.append(object.__getattribute__(thing, "__dict__"))
        for space in spaces:
            self._add([_behind(space[name], thing) for name in space.keys() & names], origin, depth)

    def _add(self, things: Iterable[object], origin: Origin, depth: int) -> None:
        for thing in things:
            if type(thing) in PLAIN_TYPES or id(thing) in self._seen:
                continue
            if len(self._seen) < self._room or isinstance(thing, (Iterator, AsyncIterator)):
                self._seen[id(thing)] = thing
                self._line.append((thing, origin, depth))


def is_file(thing: object) -> bool:
    return isinstance(thing, io.IOBase) or type(thing).__name__ in _FILE_WRAPPERS


_own_code_of = lru_cache(maxsize=64)(OwnCode)


@lru_cache(maxsize=512)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[object]]:
    """The globals and attributes that a function mentions, and the keywords of its calls."""
    names = set(code.co_names)
    keywords = set[object]()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_names, inner_keywords = _names_in(constant)
            names |= inner_names
            keywords |= inner_keywords
        elif isinstance(constant, tuple):
            keywords.update(constant)
    return frozenset(names), frozenset(keywords)


def _behind(member: object, owner: object) -> object:
    """What a member of a class leads to, got without running it."""
    if inspect.ismemberdescriptor(member):
        return attribute(owner, member.__name__)
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    return member.__func__ if isinstance(member, (classmethod, staticmethod)) else member


def _is_library(fn: object) -> bool:
    return package_of(attribute(fn, "__module__")) in _LIBRARIES


def _is_stream(thing: object, origin: Origin) -> bool:
    if isinstance(thing, _COUNTERS) or callable(thing):  # A mock is an iterator too.
        return False
    if hasattr(type(thing), "execute"):  # So is a database's cursor, which tasks write their results to.
        return False
    if is_file(thing) or isinstance(thing, (Iterator, AsyncIterator)):
        return True
    code = attribute(type(thing), "read", "__code__")
    parameter = code.co_varnames[1] if code and code.co_argcount > 1 else None
    return parameter in _SIZE_NAMES or (parameter is not None and origin is Origin.BODY)
