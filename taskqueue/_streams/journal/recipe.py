"""What makes a function's results: its code, and the data and the user's own code that it reaches by name.

A *recipe* has a digest for each such part, under a name that an error can show.
"""

import inspect
import os
import re
import sys
import sysconfig
import typing
from collections import deque
from collections.abc import Iterator
from enum import Enum
from functools import cached_property, partial, partialmethod
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, UnionType
from typing import Any

from . import source
from .classes import loaded, short_name
from .digest import Digest, fields_of, is_secret

NAME = "its name"
_MOST_ENTRIES = 100  # A larger dict or table is one part.
_DEEPEST = 4
_KEY = re.compile(r"[\w-]{1,40}")  # Any other may be the user's data, and must not be stored.
_MISSING: Any = object()
_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib"))
_FIELD_DETAILS = ("default", "description", "alias", "title", "examples", "json_schema_extra", "metadata")


def stable_name(fn: object) -> str:
    """It leaves out the module and any enclosing function, so that code may be moved."""
    while isinstance(fn, partial):
        fn = fn.func
    return short_name(fn if isinstance(getattr(fn, "__qualname__", None), str) else type(fn))


class Recipe:
    """Making one runs none of the user's code.

    Attributes:
        parts: The digests, by name.
        altered: The names of what the code itself assigns to or adds to.
        texts: The names of the parts that are text, as a prompt or a model is.
        classes: The user's classes that were met.
        home: The module of the function.
    """

    def __init__(self, fn: Any) -> None:
        self.parts: dict[str, str] = {NAME: stable_name(fn)}
        self.altered: set[str] = set()
        self.texts: set[str] = set()
        self.classes: list[type] = []
        root = _innermost(fn)
        self.home = str(getattr(root, "__module__", None))
        # The user's own package may be installed. A client's method is no reason to read its library.
        self._package = self.home.partition(".")[0] if isinstance(root, FunctionType) else None
        self._folder = Path(getattr(sys.modules.get(self.home), "__file__", None) or ".").absolute().parent
        self._seen: dict[tuple[object, ...], object] = {}
        self._follow(fn, "self")

    def _is_own(self, thing: Any) -> bool:
        if isinstance(thing, FunctionType):
            name = str(thing.__globals__.get("__name__"))
        else:
            name = thing.__name__ if isinstance(thing, ModuleType) else str(thing.__module__)
        package = name.partition(".")[0]
        file = getattr(sys.modules.get(name), "__file__", None)
        if name == "__main__" or file is None:
            return package not in sys.stdlib_module_names and (
                name == "__main__" or package not in sys.modules
            )
        if "site-packages" in file or "dist-packages" in file:
            return package == self._package
        return package != "taskqueue" and not os.path.realpath(file).startswith(_STANDARD_LIBRARY)

    def _is_new(self, *things: object) -> bool:
        key = tuple(it if isinstance(it, str) else id(it) for it in things)
        is_new = key not in self._seen
        self._seen[key] = things  # An id is good only while its object lives.
        return is_new

    def _put(self, name: str, value: object) -> None:
        digest = Digest(self._is_own, partial(self._follow, path=name), self._folder).of(value)
        if isinstance(value, str) and value:
            self.texts.add(name)
        known = self.parts.get(name, digest)  # Two modules may use one name.
        self.parts[name] = "+".join(sorted({*known.split("+"), digest}))

    # Code

    def _follow(self, fn: Any, path: str, owner: object = _MISSING) -> None:
        """`path` names the callable, or the object that it is a method of."""
        if not self._is_new(fn, owner):
            return
        if isinstance(fn, partial | partialmethod):
            self._add_data(f"{stable_name(fn.func)}'s given arguments", list(fn.args))
            for name, value in fn.keywords.items():
                self._add_data(f"{stable_name(fn.func)}.{name}", value)
            self._follow(fn.func, path, owner)
        elif isinstance(fn, MethodType):
            self._follow(fn.__func__, path, fn.__self__)
        elif isinstance(fn, FunctionType):
            self._add_function(fn, path, owner)
        elif isinstance(fn, type):
            self._add_class(fn)
        elif isinstance(fn, property | cached_property | classmethod | staticmethod):
            inner = (getattr(fn, name, None) for name in ("fget", "func", "__func__"))
            self._follow(
                next(filter(None, inner), None), path, _MISSING if type(fn) is staticmethod else owner
            )
        elif self._is_own(type(fn)) and callable(fn):
            self._follow(type(fn).__call__, path, fn)
        elif inspect.isbuiltin(fn) and isinstance(fn.__self__, str | dict):
            self._add_data(path, fn.__self__)
        if (wrapped := getattr(fn, "__dict__", {}).get("__wrapped__")) is not None:
            self._follow(wrapped, path, owner)

    def _add_function(self, fn: FunctionType, path: str, owner: object) -> None:
        code = fn.__code__
        cells = {
            name: _content(cell) for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True)
        }
        if not self._is_own(fn):
            for value in cells.values():  # It may be a decorator's wrapper around the user's own.
                if isinstance(value, FunctionType | MethodType | partial):
                    self._follow(value, path, owner)
            return
        reading = source.read(fn)
        self._put(f"the code of {code.co_name}", reading.text)
        arguments = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(arguments), reversed(fn.__defaults__ or ()), strict=False))
        defaults |= fn.__kwdefaults__ or {}
        names = {name: (name, fn.__globals__[name]) for name in _globals_of(code) if name in fn.__globals__}
        names |= {name: (name, value) for name, value in cells.items()}
        names |= {name: (f"{code.co_name}.{name}", value) for name, value in defaults.items()}
        if owner is not _MISSING and arguments:
            names[arguments[0]] = path, owner
        for first, *attributes in sorted(reading.chains):
            if first in names and not first.startswith("__") and not is_secret(first):
                self._add_chain(*names[first], attributes)
        for chain in reading.altered:
            self._note_altered(chain, names, is_local=chain[0] in code.co_varnames)

    def _note_altered(self, chain: source.Chain, names: dict[str, tuple[str, Any]], is_local: bool) -> None:
        first, *rest = chain
        if first not in names or (is_local and not rest):
            return
        name, value = names[first]
        for step in rest:
            if step == "()":  # A method's name proves nothing unless it is a collection's.
                if not isinstance(value, list | set | deque):
                    return
            else:
                name += step if step.startswith("[") else f".{step}"
                value = inspect.getattr_static(value, step, None)
        self.altered.add(name)

    def _add_chain(self, name: str, value: Any, attributes: list[str]) -> None:
        for attribute in attributes:
            fields = fields_of(value, self._is_own)
            is_place = isinstance(value, ModuleType | type)
            if is_secret(attribute) or (is_place and not self._is_own(value)):
                return
            if fields is None and not is_place:
                break
            found = (fields or {}).get(attribute, _MISSING)
            if isinstance(value, type):
                self._add_class(value)
            elif not is_place:
                member = inspect.getattr_static(type(value), attribute, _MISSING)
                if found is _MISSING and not (self._is_own(type(value)) and _is_own_member(value, attribute)):
                    if member is _MISSING:
                        return  # It may be set later, by the run itself.
                    break  # A library's method, which may use any field.
                if isinstance(member, cached_property) or (found is _MISSING and hasattr(member, "__get__")):
                    self._follow(member, name, value)
                    return
            if found is _MISSING:
                found = inspect.getattr_static(value, attribute, None)
            name = attribute if isinstance(value, ModuleType) else f"{name}.{attribute}"
            value = found
        self._add_data(name, value)

    def _add_class(self, kind: type) -> None:
        if not (self._is_own(kind) and self._is_new(kind, "class")):
            return
        self.classes.append(kind)
        name = short_name(kind)
        self._put(f"the class {name}", [kind.__bases__, _docstring(kind), list(self._fields_of_class(kind))])
        for attribute, member in list(vars(kind).items()):
            if isinstance(member, FunctionType | property | cached_property | classmethod | staticmethod):
                if _is_written(member):
                    self._follow(member, name)
            elif not (
                attribute.startswith(("_", "model_")) or issubclass(kind, Enum) or hasattr(member, "__get__")
            ):
                self._add_data(f"{name}.{attribute}", member)

    def _fields_of_class(self, kind: Any) -> Iterator[object]:
        if issubclass(kind, Enum):
            yield from ((member.name, member.value) for member in kind)
        elif issubclass(kind, loaded("pydantic.main", "BaseModel")):
            yield dict(getattr(kind, "model_config", {}))
            for name, field in getattr(kind, "model_fields", {}).items():
                details = [] if is_secret(name) else [getattr(field, it) for it in _FIELD_DETAILS]
                yield name, _type_outline(field.annotation), details
        else:
            hints = inspect.get_annotations(kind)
            yield from ((name, _type_outline(hint)) for name, hint in hints.items())
            yield getattr(kind, "_field_defaults", None)

    # Data

    def _add_data(self, name: str, value: Any, depth: int = 0) -> None:
        """A record's fields are parts of their own, so that the run may alter one and not the others."""
        if value is _MISSING or is_secret(re.split(r"[.\[]", name)[-1].strip("']")):
            return
        if isinstance(value, ModuleType) or not self._is_new(name, value):
            return
        entries = self._entries_of(value) if depth < _DEEPEST else None
        if entries is None:
            self._put(name, value)
            return
        # A record that is handed on whole may have any of its methods called.
        self._put(name, type(value))
        for suffix, entry in entries.items():
            self._add_data(name + suffix, entry, depth + 1)

    def _entries_of(self, value: Any) -> dict[str, Any] | None:
        if (fields := fields_of(value, self._is_own)) is not None:
            return {f".{name}": field for name, field in fields.items()}
        if isinstance(value, loaded("pandas", "DataFrame")) and value.shape[1] <= _MOST_ENTRIES:
            columns = {f" column {name!r}": column for name, column in value.items()}
            return {".index": value.index, **columns}
        if not isinstance(value, dict) or len(value) > _MOST_ENTRIES:
            return None
        pairs = list(value.items())
        if all(isinstance(key, str) and _KEY.fullmatch(key) for key, _ in pairs):
            return {f"[{key!r}]": entry for key, entry in pairs}
        return None


def _innermost(fn: Any) -> Any:
    while isinstance(fn, partial):
        fn = fn.func
    return fn if isinstance(fn, MethodType) else inspect.unwrap(fn)


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _globals_of(code: CodeType) -> Iterator[str]:
    """Also the names of attributes, which do no harm: only a chain that begins with one is followed."""
    yield from (name for name in code.co_names if name not in code.co_varnames)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_of(constant)


def _is_own_member(instance: object, attribute: str) -> bool:
    definer = next((base for base in type(instance).__mro__ if attribute in vars(base)), object)
    return definer is not object and not definer.__module__.startswith("pydantic")


def _is_written(member: Any) -> bool:
    """`dataclass` and its like make methods, which differ between versions of Python."""
    function = inspect.unwrap(getattr(member, "__func__", member))
    code = getattr(function, "__code__", None)
    return code is None or not (code.co_filename == "<string>" or code.co_name == "__annotate__")


def _docstring(kind: type) -> str:
    text = vars(kind).get("__doc__") or ""
    is_made_up = text.startswith(f"{kind.__name__}(") or text == "An enumeration."
    return "" if is_made_up else inspect.cleandoc(text)


def _type_outline(hint: Any) -> object:
    origin = typing.get_origin(hint)
    if origin is None:
        return hint.__forward_arg__ if isinstance(hint, typing.ForwardRef) else hint
    name = "Union" if origin in (UnionType, typing.Union) else getattr(origin, "__name__", None)
    return name, [_type_outline(argument) for argument in typing.get_args(hint)]
