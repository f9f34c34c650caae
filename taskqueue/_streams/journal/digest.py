"""A digest of any data, however large. What is not data counts by its class.

A value is first reduced to an *outline* of plain lists and texts, which is then hashed. Journals store these
digests, so the outline of a value must never change: an unchanged program would be stopped.
"""

import argparse
import dataclasses
import hashlib
import json
import os
import re
import string
import typing
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Mapping, MutableSequence
from contextlib import suppress
from enum import Enum
from functools import cached_property
from pathlib import Path, PurePath
from types import MappingProxyType, MemberDescriptorType, ModuleType, NoneType, SimpleNamespace, UnionType
from typing import Any

from . import libraries, plain
from .classes import Classes, loaded, short_name
from .objects import blanks_for
from .own_code import OwnCode

# Format 2 sampled what is larger than these. So the way in which such data is read now must not be compared
# with that, and is free to be a quicker one.
_MANY = 10_000
_MANY_BYTES = 8 << 20
_MANY_CELLS = 1_000_000
_DEEPEST = 30
_SECRET = re.compile(
    r"(^token|api_key|access_key|access_token|secret|password|authorization)$", re.IGNORECASE
)
_RANDOM_KEY = re.compile(r"[^\s/]{20,}")
_RECORDS = (argparse.Namespace, SimpleNamespace, string.Template, ChainMap, UserDict, UserList)
_FIELD_DETAILS = ("default", "description", "alias", "title", "examples", "json_schema_extra", "metadata")
_CLASSES = Classes()


def is_secret(name: object) -> bool:
    return isinstance(name, str) and _SECRET.search(name.replace("-", "_").lstrip("_")) is not None


def is_random_key(name: object, value: object) -> bool:
    """A name such as `OPENAI_KEY` may also be a column's or a tokenizer's, so the value decides."""
    if not (isinstance(name, str) and isinstance(value, str)):
        return False
    return name.lower().endswith(("_key", "_token", "-key", "-token")) and bool(_RANDOM_KEY.fullmatch(value))


def is_mapping_of_data(value: object) -> bool:
    """The environment is the whole process's, and a shelf is a database."""
    is_other = value is os.environ or isinstance(value, loaded("shelve", "Shelf"))
    return isinstance(value, Mapping) and not is_other


def pairs_of(mapping: Any) -> list[tuple[Any, Any]]:
    """A configuration raises for an entry that has no value yet."""
    if isinstance(mapping, dict):
        return list(mapping.items())
    pairs = []
    for key in list(mapping):
        with suppress(Exception):
            pairs.append((key, mapping[key]))
    return pairs


def name_of_callable(fn: object) -> str:
    """It leaves out the module and any enclosing function, so that code may be moved."""
    with suppress(Exception):  # An instance has no name, and its `__getattr__` may raise anything.
        if isinstance(fn.__qualname__, str):  # type: ignore[attr-defined]
            return short_name(fn)
    return short_name(type(fn))


def attributes_of(value: object) -> dict[str, Any]:
    """A copy, as a task may be adding to them. It sets off no `__getattr__`."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def fields_of(value: Any, is_own: Callable[[Any], bool]) -> dict[str, Any] | None:
    """The attributes of an object that is a record of data, and not a client or the like."""
    kind = type(value)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, value, strict=True))
    if isinstance(value, type | Enum | str | int | float | dict | list | tuple | set):
        return None
    if isinstance(value, ModuleType):
        return _variables_in(value) if is_own(value) else None
    if isinstance(value, loaded("pydantic.main", "BaseModel")):
        private = getattr(value, "__pydantic_private__", None) if is_own(kind) else None
        extra = getattr(value, "__pydantic_extra__", None)
        return _stored_in(value) | blanks_for(value) | (extra or {}) | (private or {})
    constraint = loaded("pydantic._internal._fields", "PydanticMetadata")
    if isinstance(value, (*_RECORDS, constraint)) or dataclasses.is_dataclass(kind) or is_own(kind):
        return _stored_in(value)
    return None


def _variables_in(module: ModuleType) -> dict[str, Any]:
    variables = attributes_of(module).items()
    return {name: it for name, it in variables if not name.startswith("_") and type(it) is not ModuleType}


def _stored_in(record: object) -> dict[str, Any]:
    fields = attributes_of(record)
    for base in type(record).__mro__:
        for name, member in list(vars(base).items()):
            if type(member) is cached_property:  # It is there only after its first use.
                fields.pop(name, None)
            elif type(member) is MemberDescriptorType and not name.startswith("__"):
                with suppress(AttributeError):  # The slot is empty.
                    fields[name] = member.__get__(record)
    return fields


class Digest:
    """That of one variable.

    Args:
        is_own: Whether a class is the user's.
        folder: That of the program. Paths inside it count from there, so that it may be moved.

    Attributes:
        callables: The functions and classes that were met.
        templates: The templates and environments of jinja2 that were met.
        has_unread: An object was met whose inside is unknown.
        is_read_anew: Format 2 would have given another digest.
    """

    has_unread = False
    is_read_anew = False

    def __init__(self, is_own: Callable[[Any], bool], folder: PurePath) -> None:
        self.callables: list[Any] = []
        self.templates: list[Any] = []
        self._is_own = is_own
        self._folder = os.path.join(folder, "")
        self._values = 0
        self._inside: set[int] = set()
        # Large data that is shared is read once, or a graph of objects would take for ever.
        self._known: dict[int, tuple[object, int, str]] = {}

    def of(self, value: Any) -> str:
        digest = _short_hash(self._outline(value))
        self.is_read_anew |= self._values > _MANY
        return digest

    def _outline(self, value: Any) -> Any:
        self._values += 1
        if type(value) is str and len(value) < 1000:
            return value.removeprefix(self._folder)
        if type(value) is int:
            return [hex(value)]  # Python refuses to write a very long number in decimal.
        if type(value) in (float, NoneType, bool):
            return value
        if id(value) in self._inside or len(self._inside) > _DEEPEST:
            return ...
        if id(value) in self._known:
            _, size, digest = self._known[id(value)]
            self._values += size
            return digest
        values_before = self._values
        self._inside.add(id(value))
        try:
            outline = self._outline_of_large(value)
        except Exception:  # A proxy may raise at any touch.
            self.has_unread = True
            outline = short_name(type(value))
        finally:
            self._inside.discard(id(value))
        if (size := self._values - values_before) > _MANY:
            outline = _short_hash(outline)
            self._known[id(value)] = value, size, outline
        return outline

    def _outline_of_large(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return self._outline(type(value)), value.name, self._outline(value.value)
        if isinstance(value, str | bytes | bytearray):
            data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
            return isinstance(value, str), (len(value), self._hash(data))
        if (fields := fields_of(value, self._is_own)) is not None:
            return self._outline([type(value), fields])
        if isinstance(value, dict | list | tuple) and len(value) > _MANY:
            with suppress(TypeError, ValueError):  # JSON cannot sort its keys, or it contains itself.
                return self._hash_of_many(value)
        if is_mapping_of_data(value):
            self.is_read_anew |= not isinstance(value, dict | MappingProxyType)
            pairs = (pair for pair in pairs_of(value) if not self._is_secret(*pair))
            return "dict", sorted(ascii([self._outline(key), self._outline(it)]) for key, it in pairs)
        if isinstance(value, set | frozenset):
            return "set", len(value), sorted(ascii(self._outline(member)) for member in list(value))
        if isinstance(value, tuple | MutableSequence):
            self.is_read_anew |= not isinstance(value, list | tuple | deque)
            return len(value), [self._outline(member) for member in list(value)]
        if isinstance(value, loaded("numpy", "ndarray")):
            return value.shape, str(value.dtype), self._outline_of_array(value)
        if isinstance(value, (loaded("pandas", "Series"), loaded("pandas", "Index"))):
            return len(value), self._outline_of_column(value)
        if isinstance(value, loaded("pandas", "DataFrame")):
            self.is_read_anew |= value.size >= _MANY_CELLS
            return value.shape, self._outline([value.index, *value.items()])
        return self._outline_of_other(value)

    def _outline_of_other(self, value: Any) -> Any:
        if isinstance(value, PurePath):
            return str(value).removeprefix(self._folder).replace(os.sep, "/")
        if (hint := _parts_of_hint(value)) is not None:
            return self._outline(hint)
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, range | slice):
            return repr(value)
        if callable(value):
            self.callables.append(value)
        if isinstance(value, (loaded("jinja2", "Template"), loaded("jinja2", "Environment"))):
            self.templates.append(value)
        if not isinstance(value, type) and (
            shown := libraries.contents_of(value) or libraries.settings_of(value)
        ):
            self.is_read_anew = True
            return short_name(type(value)), self._outline(shown)
        if callable(value):
            return name_of_callable(value)
        if callable(inner := attributes_of(value).get("func")):  # As in a step of a LangChain chain.
            return self._outline([type(value), inner])
        if not hasattr(type(value), "get_secret_value"):
            with suppress(plain.NotPlain):
                return plain.fingerprint(value, _CLASSES)
            self.has_unread = True
        return short_name(type(value))

    def _is_secret(self, key: object, value: object) -> bool:
        if is_secret(key):
            return True
        is_random = is_random_key(key, value)
        self.is_read_anew |= is_random
        return is_random

    def _outline_of_column(self, column: Any) -> Any:
        if column.dtype.kind in ("m", "M"):
            return self._outline(column.to_numpy(f"{column.dtype.kind}8[us]"))  # Timestamps are slow to make.
        if len(column) > _MANY:
            self._values += len(column)
            if getattr(column.dtype, "storage", None) == "pyarrow":
                return libraries.hash_of_table(column.array.__arrow_array__())
        return self._outline(column.to_numpy())

    def _outline_of_array(self, array: Any) -> Any:
        if array.dtype.hasobject:
            return self._outline(array.ravel().tolist())
        return self._hash(array.ravel().view("u1"))

    def _hash_of_many(self, members: Any) -> str:
        self._values += len(members)
        encode = json.JSONEncoder(sort_keys=True, default=lambda it: ascii(self._outline(it))).encode
        if isinstance(members, dict):
            return self._hash(encode(members).encode())
        digest = hashlib.sha256()
        for start in range(0, len(members), _MANY):
            digest.update(encode(members[start : start + _MANY]).encode())
        return digest.hexdigest()

    def _hash(self, data: Any) -> str:
        self.is_read_anew |= len(data) >= _MANY_BYTES
        return hashlib.sha256(data).hexdigest()


def digest_of_item(item: object, classes: Classes) -> bytes:
    """It tells items apart even if they are no plain data, as far as they can be read."""
    try:
        return plain.fingerprint(item, classes)
    except plain.NotPlain:
        return Digest(OwnCode(None).has, Path()).of(item).encode()


def _short_hash(outline: object) -> str:
    return hashlib.blake2s(ascii(outline).encode(), digest_size=12).hexdigest()


def _parts_of_hint(value: Any) -> object:
    """None unless it is a type hint, or the description of a model's field."""
    if isinstance(value, typing.ForwardRef):
        return value.__forward_arg__
    if isinstance(value, loaded("pydantic.fields", "FieldInfo")):
        return [getattr(value, name, None) for name in _FIELD_DETAILS]
    if type(value).__name__ == "TypeAliasType":
        return value.__value__
    origin = typing.get_origin(value)
    if origin is None:  # `Any` and its like are classes in some versions of Python only.
        return value.__name__ if getattr(value, "__module__", None) == "typing" else None
    return "Union" if origin in (UnionType, typing.Union) else origin.__name__, typing.get_args(value)
