"""What makes a function's results: its code, and the data and the user's own code that it reaches by name.

A *recipe* has a digest for each such part, under a name that an error can show.
"""

import inspect
import re
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial, partialmethod
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

from . import declarations, source
from .classes import loaded, short_name
from .digest import Digest, attributes_of, fields_of, is_secret, name_of_callable
from .own_code import OwnCode

NAME = "its name"
# Beyond these, a value is one part, and is not split into its entries.
_MOST_ENTRIES = 100
_MOST_PARTS = 2000
_DEEPEST = 4
_KEY = re.compile(r"[\w-]{1,40}")  # Any other may be the user's data, and must not be stored.
_MISSING: Any = object()

Variables = dict[str, tuple[str, Any]]  # By its name in the code: the name of its part, and its value.


def stable_name(fn: object) -> str:
    """It leaves out the module and any enclosing function, so that code may be moved."""
    while isinstance(fn, partial):
        fn = fn.func
    return name_of_callable(fn)


class Recipe:
    """Making one calls none of the functions that it reads, and never raises.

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
        # A client's method is no reason to read its library.
        self._is_own = OwnCode(self.home.partition(".")[0] if type(root) is FunctionType else None).has
        self._folder = Path(getattr(sys.modules.get(self.home), "__file__", None) or ".").absolute().parent
        self._seen: dict[tuple[object, ...], object] = {}
        self._steps: deque[Callable[[], None]] = deque()
        self._follow("self", fn)
        while self._steps:
            with suppress(Exception):  # A proxy may raise at any touch. That must hide no other part.
                self._steps.popleft()()

    def _later(self, step: Callable[..., None], *arguments: object) -> None:
        self._steps.append(partial(step, *arguments))

    def _is_new(self, *things: object) -> bool:
        key = tuple(it if type(it) is str else id(it) for it in things)
        is_new = key not in self._seen
        self._seen[key] = things  # An id is good only while its object lives.
        return is_new

    def _put(self, name: str, value: object) -> None:
        digest = Digest(self._is_own, partial(self._follow, name), self._folder).of(value)
        if isinstance(value, str) and value:
            self.texts.add(name)
        known = self.parts.get(name, digest)  # Two modules may use one name.
        self.parts[name] = "+".join(sorted({*known.split("+"), digest}))

    # Code. `name` is that of the callable, or of its `owner` if it is a method.

    def _follow(self, name: str, fn: object, owner: object = _MISSING) -> None:
        if self._is_new(fn, owner):
            self._later(self._add_callable, name, fn, owner)

    def _add_callable(self, name: str, fn: Any, owner: object) -> None:
        if isinstance(fn, partial | partialmethod):
            self._add_given_arguments(fn)
            self._follow(name, fn.func, owner)
        elif isinstance(fn, MethodType):
            self._add_method(name, fn.__func__, fn.__self__)
        elif isinstance(fn, FunctionType) and self._is_own(fn):
            self._add_function(name, fn, owner)
        elif isinstance(fn, FunctionType):  # It may be a decorator's wrapper around the user's own.
            for value in _cells_of(fn).values():
                if type(value) in (FunctionType, MethodType, partial):
                    self._follow(name, value, owner)
        elif isinstance(fn, type):
            self._add_class(fn)
        elif isinstance(fn, staticmethod):
            self._follow(name, fn.__func__)
        elif isinstance(fn, property | cached_property | classmethod):
            self._follow(name, _function_in(fn), owner)
        elif inspect.isbuiltin(fn):
            if not isinstance(fn.__self__, ModuleType | None):
                self._add_data(name, fn.__self__)
        elif callable(fn):
            self._add_method(name, type(fn).__call__, fn)
        if "__wrapped__" in attributes_of(fn) and not isinstance(fn, staticmethod):
            self._follow(name, fn.__wrapped__, owner)

    def _add_given_arguments(self, fn: Any) -> None:
        """Each goes by its parameter's name if it has one, so that a secret is known for one."""
        function = stable_name(fn.func)
        is_plain = isinstance(fn, partial) and isinstance(fn.func, FunctionType)
        by_position = dict(zip(_parameters_of(fn.func) if is_plain else (), fn.args, strict=False))
        for parameter, value in (by_position | fn.keywords).items():
            self._later(self._add_data, f"{function}.{parameter}", value)
        self._later(self._add_data, f"{function}'s given arguments", fn.args[len(by_position) :])

    def _add_method(self, name: str, method: Any, owner: object) -> None:
        self._follow(name, method, owner)
        function = _innermost(_function_in(method))
        is_read = isinstance(function, FunctionType) and self._is_own(function) and _parameters_of(function)
        if not (is_read or isinstance(method, staticmethod)):
            self._add_data(name, owner)  # There is no telling which of its fields are used.

    def _add_function(self, name: str, fn: FunctionType, owner: object) -> None:
        reading = source.read(fn)
        self._put(f"the code of {fn.__code__.co_name}", reading.text)
        variables = _variables_of(fn)
        if owner is not _MISSING and (parameters := _parameters_of(fn)):
            variables[parameters[0]] = name, owner
        for first, *attributes in sorted(reading.chains):
            if first == source.SUPER and attributes and owner is not _MISSING:
                self._later(self._add_inherited, name, fn, owner, attributes[0])
            elif first in variables and not is_secret(first):
                self._later(self._add_chain, *variables[first], attributes)
        for first, *steps in reading.altered:
            if first in variables:
                self._later(self._note_altered, *variables[first], steps)

    def _add_inherited(self, name: str, fn: FunctionType, owner: object, attribute: str) -> None:
        bases = (owner if isinstance(owner, type) else type(owner)).__mro__
        later = bases[bases.index(_cells_of(fn)["__class__"]) + 1 :]
        self._add_method(name, _member_of(later, attribute), owner)

    def _add_class(self, kind: type) -> None:
        if not self._is_own(kind):
            return
        self.classes.append(kind)
        name = short_name(kind)
        for attribute, value in declarations.constants(kind):
            self._later(self._add_data, f"{name}.{attribute}", value)
        for method in declarations.methods(kind):
            self._follow(name, method)
        self._put(f"the class {name}", declarations.heading(kind))

    # Data

    def _add_chain(self, name: str, value: Any, attributes: list[str]) -> None:
        """Of `config.model.upper`, only `config.model` counts, and not the rest of `config`."""
        if not attributes:
            self._add_data(name, value)
            return
        attribute, *rest = attributes
        if is_secret(attribute):
            return
        if isinstance(value, ModuleType):
            if self._is_own(value):
                self._add_chain(attribute, vars(value).get(attribute, _MISSING), rest)
        elif isinstance(value, type):
            self._add_class_member(name, value, attribute, rest)
        elif (fields := fields_of(value, self._is_own)) is None:
            self._add_data(name, value)
        elif attribute in fields:
            self._add_chain(f"{name}.{attribute}", fields[attribute], rest)
        else:
            self._add_member(name, value, attribute, rest)

    def _add_class_member(self, name: str, kind: type, attribute: str, rest: list[str]) -> None:
        """A class may be only a place for settings, of which one is used."""
        member = _member_of(kind.__mro__, attribute)
        if member is _MISSING or declarations.is_method(member) or issubclass(kind, Enum):
            self._follow(name, kind)
        elif self._is_own(kind):
            self._add_chain(f"{name}.{attribute}", member, rest)

    def _add_member(self, name: str, record: object, attribute: str, rest: list[str]) -> None:
        """One that is missing may be set later, by the run itself."""
        bases = type(record).__mro__
        member = _member_of(bases, attribute)
        if member is _MISSING:
            if _member_of(bases, "__getattr__") is not _MISSING:
                self._add_data(name, record)
        elif declarations.is_method(member):
            self._add_method(name, member, record)
        else:
            self._add_chain(f"{name}.{attribute}", member, rest)

    def _add_data(self, name: str, value: Any, depth: int = 0) -> None:
        """A record's fields are parts of their own, so that the run may alter one and not the others."""
        if value is _MISSING or is_secret(re.split(r"[.\[]", name)[-1].strip("']")):
            return
        if not self._is_new(name, value):
            return
        may_split = depth < _DEEPEST and len(self.parts) + len(self._steps) < _MOST_PARTS
        entries = self._entries_of(value) if may_split else None
        if entries is None:
            self._put(name, value)
            return
        self._put(name, type(value))  # A record that is handed on whole may have any of its methods called.
        for suffix, entry in entries.items():
            self._later(self._add_data, name + suffix, entry, depth + 1)

    def _entries_of(self, value: Any) -> dict[str, Any] | None:
        if (fields := fields_of(value, self._is_own)) is not None:
            return {f".{name}": field for name, field in fields.items()}
        if isinstance(value, loaded("pandas", "DataFrame")):
            if value.shape[1] > _MOST_ENTRIES or not value.columns.is_unique:
                return None
            return {".index": value.index} | {f" column {name!r}": column for name, column in value.items()}
        if not isinstance(value, dict) or len(value) > _MOST_ENTRIES:
            return None
        pairs = list(value.items())
        if all(isinstance(key, str) and _KEY.fullmatch(key) for key, _ in pairs):
            return {f"[{key!r}]": entry for key, entry in pairs}
        return None

    def _note_altered(self, name: str, value: Any, steps: list[str]) -> None:
        for step in steps:
            if step != source.COLLECTS:
                name += step if step.startswith("[") else f".{step}"
                value = inspect.getattr_static(value, step, None)
            elif not isinstance(value, list | set | deque):
                return  # A method's name proves nothing unless it is a collection's.
        self.altered.add(name)


def _innermost(fn: Any) -> Any:
    while isinstance(fn, partial):
        fn = fn.func
    with suppress(Exception):
        return fn if isinstance(fn, MethodType) else inspect.unwrap(fn)
    return fn


def _function_in(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property | partialmethod):
        return member.func
    return member.__func__ if isinstance(member, classmethod) else member


def _member_of(bases: Sequence[type], attribute: str) -> Any:
    return next((vars(base)[attribute] for base in bases if attribute in vars(base)), _MISSING)


def _parameters_of(fn: FunctionType) -> tuple[str, ...]:
    return fn.__code__.co_varnames[: fn.__code__.co_argcount]


def _cells_of(fn: FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            cells[name] = cell.cell_contents
    return cells


def _variables_of(fn: FunctionType) -> Variables:
    code = fn.__code__
    outer = {name: fn.__globals__.get(name, _MISSING) for name in source.globals_of(code)} | _cells_of(fn)
    defaults = dict(zip(reversed(_parameters_of(fn)), reversed(fn.__defaults__ or ()), strict=False))
    defaults |= fn.__kwdefaults__ or {}
    # `__file__` and `__name__` change when the file is moved.
    variables = {name: (name, value) for name, value in outer.items() if not name.endswith("__")}
    return variables | {name: (f"{code.co_name}.{name}", value) for name, value in defaults.items()}
