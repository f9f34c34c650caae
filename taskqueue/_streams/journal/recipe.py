"""What makes a function's results: its code, and the data and the user's own code that it reaches by name.

A *recipe* has a digest for each such part, under a name that an error can show. It is made by a walk from
the function. Each step reads one callable or one value, and lines up further steps for what that leads to.
Journals store the names and the digests, so a change to either would stop an unchanged program.
"""

import inspect
import os
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial, partialmethod
from importlib.util import resolve_name
from itertools import islice
from pathlib import Path, PurePath
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from . import declarations, files, libraries, plain, source
from .classes import Classes, loaded, short_name
from .digest import (
    Digest,
    attributes_of,
    fields_of,
    is_mapping_of_data,
    is_random_key,
    is_secret,
    name_of_callable,
    pairs_of,
)
from .own_code import OwnCode
from .source import Chain

NAME = "its name"
VERSION = "its version"
CODE = ("the code of ", "the class ")  # The name of a part that is code begins with one of these.
FILE = "the file "  # The name of a file's part begins with this.
# Beyond these, a value is one part, and is not split into its entries.
_MOST_ENTRIES = 100
_MOST_PARTS = 2000
_DEEPEST = 4
_LONGEST_PATH = 500
_KEY = re.compile(r"[\w-]{1,40}")  # Any other may be the user's data, and must not be stored.
_MISSING: Any = object()


def _without_arguments(fn: Any) -> Any:
    return _without_arguments(fn.func) if isinstance(fn, partial) else fn


class Recipe:
    """Making one calls none of the functions that it reads. It raises only for a `version` that will not do.

    Attributes:
        parts: The digests, by name.
        texts: The names of the parts that are text, as a prompt or a model is.
        unread: The names of the parts that hold an object whose inside is unknown.
        read_anew: The names of the parts that format 2 did not read in this way.
        files: For each part that is a file, that file as it was.
        classes: The user's classes that were met.
        home: The module of the function.
        seconds: How long it took to make.
    """

    def __init__(self, fn: Any, version: object = None) -> None:
        began = time.monotonic()
        self.parts: dict[str, str] = {NAME: name_of_callable(_without_arguments(fn))}
        self.texts: set[str] = set()
        self.unread: set[str] = set()
        self.read_anew: set[str] = set()
        self.files: dict[str, files.File] = {}
        self.classes: list[type] = []
        root = _innermost(fn)
        self.home = str(getattr(root, "__module__", None))
        # A client's method is no reason to read its library.
        self._own_code = OwnCode(self.home.partition(".")[0] if type(root) is FunctionType else None)
        self._is_own = self._own_code.has
        self._folder = Path(getattr(sys.modules.get(self.home), "__file__", None) or ".").absolute().parent
        self._assigned: set[str] = set()  # The variables and attributes that any of the code assigns to.
        # Text that may name a file, by the name that the file's part would have.
        self._paths: dict[str, str] = {}
        self._reads_environment = False
        self._seen: dict[tuple[object, ...], object] = {}
        self._steps: deque[Callable[[], None]] = deque()
        self._code_folders = [self._folder]  # Those of the user's functions that were met.
        self._template_folders: list[Path] = []
        if version is None:
            self._follow("self", fn)
        else:
            self._add_version(version)
        self._walk()
        self._seen.clear()
        self.seconds = time.monotonic() - began

    def may_assign(self, name: str) -> bool:
        """Whether any of the code assigns to a variable or an attribute that is called as this part is."""
        return _last_word(name) in self._assigned

    def _add_version(self, version: object) -> None:
        try:
            self.parts[VERSION] = plain.fingerprint(version, Classes(self.home)).hex()
        except plain.NotPlain as found:
            raise TypeError(
                f"version must be plain data, such as a number or a text, but has {found}"
            ) from None

    def _walk(self) -> None:
        while self._steps:
            with suppress(Exception):  # A proxy may raise at any touch. That must hide no other part.
                self._steps.popleft()()
        if self._reads_environment:
            self._add_environment()
        self._add_files()

    def _later(self, step: Callable[..., None], *arguments: object) -> None:
        self._steps.append(partial(step, *arguments))

    def _is_new(self, *things: object) -> bool:
        """Whether the walk meets these together for the first time. This is what ends its cycles."""
        key = tuple(it if type(it) is str else id(it) for it in things)
        is_new = key not in self._seen
        self._seen[key] = things  # An id is good only while its object lives.
        return is_new

    def _put(self, name: str, value: object) -> None:
        """Make one part of the whole value, and go on to the code and the files that it leads to."""
        reader = Digest(self._is_own, self._folder)
        digest = reader.of(value)
        for fn in reader.callables:
            self._follow(name, fn)
        for template in reader.templates:
            self._template_folders += libraries.folders_of(template)
            self._paths |= {f"{FILE}{text!r}": text for text in libraries.texts_in(template)}
        if reader.is_read_anew:
            self.read_anew.add(name)
        if reader.has_unread:
            self.unread.add(name)
        if isinstance(value, str) and value:
            self.texts.add(name)
        if isinstance(value, str | PurePath):
            self._paths[f"{FILE}in {name}"] = str(value)
        if isinstance(value, loaded("pandas", "Series")) and " column " not in name:
            self._put(f"{name}.index", value.index)
        known = self.parts.get(name, digest)  # Two modules may use one name.
        self.parts[name] = "+".join(sorted({*known.split("+"), digest}))
        self._paths |= {f"{FILE}{number} in {name}": it for number, it in enumerate(_texts_in(value))}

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
        if "__wrapped__" in attributes_of(fn):
            self._follow(name, fn.__wrapped__, owner)

    def _add_given_arguments(self, fn: Any) -> None:
        """Each goes by its parameter's name if it has one, so that a secret is known for one."""
        function = name_of_callable(_without_arguments(fn.func))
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
        """Add its code, and all that the code names: variables, imports and texts."""
        reading = source.read(fn)
        self._put(f"the code of {fn.__code__.co_name}", reading.text)
        if module_file := fn.__globals__.get("__file__"):
            self._code_folders.append(Path(module_file).absolute().parent)
        variables = _variables_of(fn)
        if owner is not _MISSING and (parameters := _parameters_of(fn)):
            variables[parameters[0]] = name, owner
        for chain in sorted(reading.chains):
            first, *attributes = chain
            if first == source.SUPER and attributes and owner is not _MISSING:
                self._later(self._add_inherited, name, fn, owner, attributes[0])
            elif first in variables and not is_secret(first):
                self._later(self._add_chain, *variables[first], attributes)
            for bound, (module, members) in reading.imports.items():
                if chain[: len(bound)] == bound:
                    self._later(self._add_import, fn, module, members, chain[len(bound) :])
        self._assigned |= source.operands_of(fn.__code__, "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
        constants = source.operands_of(fn.__code__, "LOAD_CONST")
        literals = [text for it in constants for text in ([it] if type(it) is str else _texts_in(it))]
        self._paths |= {f"{FILE}{text!r}": text for text in literals}
        self._reads_environment |= any("environ" in chain or "getenv" in chain for chain in reading.chains)

    def _add_import(self, fn: FunctionType, module: str, members: Chain, attributes: Chain) -> None:
        """The function imports a module when it runs. If that is the user's, it is imported now."""
        module = resolve_name(module, fn.__globals__.get("__package__"))
        if self._own_code.has_package(module.partition(".")[0]):
            # Unlike `import_module`, this loads a member that is a module.
            __import__(module, fromlist=members)
            self._add_chain(module, sys.modules[module], [*members, *attributes])

    def _add_inherited(self, name: str, fn: FunctionType, owner: object, attribute: str) -> None:
        """`fn` names `super().attribute`, which is found after its own class in the owner's bases."""
        bases = (owner if isinstance(owner, type) else type(owner)).__mro__
        later = bases[bases.index(_cells_of(fn)["__class__"]) + 1 :]
        self._add_method(name, _member_of(later, attribute), owner)

    def _add_class(self, kind: type) -> None:
        if not self._is_own(kind):
            return
        self.classes.append(kind)
        name = short_name(kind)
        for attribute, value in declarations.constants(kind).items():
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
        elif (fields := fields_of(value, self._is_own)) is not None:
            self._add_member(name, value, fields, attribute, rest)
        elif _is_library_mapping(value) and not hasattr(type(value), attribute) and attribute in value:
            # A library's configuration may give its entries as attributes.
            self._add_chain(f"{name}.{attribute}", value[attribute], rest)
        else:
            self._add_data(name, value)

    def _add_class_member(self, name: str, kind: type, attribute: str, rest: list[str]) -> None:
        """A class may be only a place for settings, of which one is used."""
        member = _member_of(kind.__mro__, attribute)
        if member is _MISSING or declarations.is_method(member) or issubclass(kind, Enum):
            self._follow(name, kind)
        elif self._is_own(kind):
            self._add_chain(f"{name}.{attribute}", member, rest)

    def _add_member(
        self, name: str, record: object, fields: dict[str, Any], attribute: str, rest: list[str]
    ) -> None:
        """It looks where Python would: in the record's own `fields`, and then in its classes."""
        bases = type(record).__mro__
        member = fields.get(attribute, _member_of(bases, attribute))
        if attribute not in fields and declarations.is_method(member):
            self._add_method(name, member, record)
        elif member is not _MISSING:
            self._add_chain(f"{name}.{attribute}", member, rest)
        elif _member_of(bases, "__getattr__") is not _MISSING:  # That may use any of the fields.
            self._add_data(name, record)

    def _add_data(self, name: str, value: Any, depth: int = 0) -> None:
        """A record's fields are parts of their own, so that the run may alter one and not the others."""
        if value is _MISSING or value is os.environ or is_secret(_last_word(name)):
            return
        if not self._is_new(name, value):
            return
        if is_random_key(_last_word(name), value):
            self.read_anew.add(name)
            value = None
        if _is_library_mapping(value) and fields_of(value, self._is_own) is None:
            self.read_anew.add(name)
        may_split = depth < _DEEPEST and len(self.parts) + len(self._steps) < _MOST_PARTS
        entries = self._entries_of(value) if may_split else None
        if entries is None:
            self._put(name, value)
            return
        self._put(name, type(value))  # A record that is handed on whole may have any of its methods called.
        for suffix, entry in entries.items():
            self._later(self._add_data, name + suffix, entry, depth + 1)

    def _entries_of(self, value: Any) -> dict[str, Any] | None:
        """By what each adds to the value's name. None if the value is to be one part."""
        if (fields := fields_of(value, self._is_own)) is not None:
            return {f".{name}": field for name, field in fields.items()}
        if isinstance(value, loaded("pandas", "DataFrame")):
            if value.shape[1] > _MOST_ENTRIES or not value.columns.is_unique:
                return None
            return {".index": value.index} | {f" column {name!r}": column for name, column in value.items()}
        if not (isinstance(value, dict) or _is_library_mapping(value)) or len(value) > _MOST_ENTRIES:
            return None
        pairs = pairs_of(value)
        if all(isinstance(key, str) and _KEY.fullmatch(key) for key, _ in pairs):
            return {f"[{key!r}]": entry for key, entry in pairs}
        return None

    # The environment and files

    def _add_environment(self) -> None:
        """A variable may be named in one function and read in another, so any text that was met counts."""
        for text in sorted(filter(str.isidentifier, self._paths.values())):
            if text in os.environ and text != "_":  # The shell sets that one anew for each command.
                self._add_data(f"the environment's {text}", os.environ[text])

    def _add_files(self) -> None:
        included = (name for text in self._paths.values() for name in libraries.templates_named_in(text))
        paths = self._paths | {f"{FILE}{name!r}": name for name in included}
        texts = {name: text for name, text in paths.items() if 0 < len(text) < _LONGEST_PATH}
        folders = files.folders_to_search(self._code_folders, texts.values())
        for name, text in texts.items():
            self._add_file(name, text, folders)

    def _add_file(self, name: str, text: str, folders: list[Path]) -> None:
        """jinja2 loads the first template of a name. Of other namesakes, the code may read any."""
        if name in self.parts:  # Templates may include each other.
            return
        template = islice(files.find(text, self._template_folders), 1)
        for number, file in enumerate(dict.fromkeys([*template, *files.find(text, folders)])):
            # A namesake goes by a digest of its place, as the name of a folder may be the user's data.
            place = Digest(self._is_own, self._folder).of(file.path)[:8]
            part = f"{name} (namesake {place})" if number else name
            self.parts[part] = file.content
            self.files[part] = file
            with suppress(OSError):
                for inner in libraries.templates_named_in(file.path.read_text("utf-8", "replace")):
                    self._add_file(f"{FILE}{inner!r}", inner, folders)


def _texts_in(value: object, depth: int = 0) -> list[str]:
    """The first texts and paths in a short list or dict, and in those inside it. Each may name a file."""
    if isinstance(value, str | PurePath):
        return [str(value)] if depth else []
    if not isinstance(value, list | tuple | dict) or len(value) > _MOST_ENTRIES or depth == _DEEPEST:
        return []
    members = list(value.values() if isinstance(value, dict) else value)
    return list(islice((text for it in members for text in _texts_in(it, depth + 1)), _MOST_ENTRIES))


def _last_word(name: str) -> str:
    return re.split(r"[.\[ ]", name)[-1].strip("']")


def _is_library_mapping(value: object) -> bool:
    return is_mapping_of_data(value) and not isinstance(value, dict | MappingProxyType)


def _innermost(fn: Any) -> Any:
    fn = _without_arguments(fn)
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


def _variables_of(fn: FunctionType) -> dict[str, tuple[str, Any]]:
    """By the name of each in the code: the name of its part, and its value."""
    code = fn.__code__
    names = source.operands_of(code, "_GLOBAL", "LOAD_NAME")
    outer = {name: fn.__globals__.get(name, _MISSING) for name in names} | _cells_of(fn)
    defaults = dict(zip(reversed(_parameters_of(fn)), reversed(fn.__defaults__ or ()), strict=False))
    defaults |= fn.__kwdefaults__ or {}
    # `__file__` and `__name__` change when the file is moved.
    variables = {name: (name, value) for name, value in outer.items() if not name.endswith("__")}
    return variables | {name: (f"{code.co_name}.{name}", value) for name, value in defaults.items()}
