"""A digest of any data, in bounded time. What is large is sampled. What is not data counts by its class."""

import argparse
import dataclasses
import hashlib
import math
import os
import re
import string
import typing
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from functools import cached_property
from itertools import islice
from pathlib import PurePath
from types import MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace, UnionType
from typing import Any

from . import plain
from .classes import Classes, loaded, short_name

MOST_MEMBERS = 10_000  # Of one collection.
MOST_VALUES = 50_000  # Of one variable, however they are nested.
MOST_BYTES = 8 << 20  # Of one text or array.
MOST_CELLS = 1_000_000  # Of a DataFrame that is not compared column by column.
_DEEPEST = 30
_SECRET = re.compile(
    r"(^token|api_key|access_key|access_token|secret|password|authorization)$", re.IGNORECASE
)
_RECORDS = (argparse.Namespace, SimpleNamespace, string.Template, ChainMap, UserDict, UserList)
_FIELD_DETAILS = ("default", "description", "alias", "title", "examples", "json_schema_extra", "metadata")
_CLASSES = Classes()


def is_secret(name: object) -> bool:
    return isinstance(name, str) and _SECRET.search(name.replace("-", "_").lstrip("_")) is not None


def name_of_callable(fn: object) -> str:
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
        return _stored_in(value) | (getattr(value, "__pydantic_extra__", None) or {}) | (private or {})
    is_constraint = isinstance(value, loaded("pydantic._internal._fields", "PydanticMetadata"))
    if is_constraint or isinstance(value, _RECORDS) or dataclasses.is_dataclass(kind) or is_own(kind):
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
        follow: Is given each function and class that is met.
        folder: That of the program. Paths inside it count from there, so that it may be moved.
    """

    def __init__(
        self, is_own: Callable[[Any], bool], follow: Callable[[Any], None], folder: PurePath
    ) -> None:
        self._is_own = is_own
        self._follow = follow
        self._folder = os.path.join(folder, "")
        self._values_left = MOST_VALUES
        self._bytes_left = 8 * MOST_BYTES
        self._inside: set[int] = set()

    def of(self, value: Any) -> str:
        return hashlib.blake2s(ascii(self._outline(value)).encode(), digest_size=12).hexdigest()

    def _outline(self, value: Any) -> Any:
        self._values_left -= 1
        if value is None or type(value) is bool or type(value) is float:
            return value
        if type(value) is str and len(value) < 1000:
            return value.removeprefix(self._folder)
        if type(value) is int:
            return [hex(value)]  # Python refuses to write a very long number in decimal.
        if id(value) in self._inside or len(self._inside) > _DEEPEST or self._values_left < -MOST_VALUES:
            return ...
        self._inside.add(id(value))
        try:
            return self._outline_of_large(value)
        except Exception:  # A proxy may raise at any touch.
            return short_name(type(value))
        finally:
            self._inside.discard(id(value))

    def _outline_of_large(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return self._outline(type(value)), value.name, self._outline(value.value)
        if isinstance(value, str | bytes | bytearray):
            return isinstance(value, str), self._hash_of_text(value)
        if (fields := fields_of(value, self._is_own)) is not None:
            return self._outline([type(value), fields])
        if isinstance(value, dict | MappingProxyType):
            pairs = (pair for pair in self._sample(value.items(), len(value)) if not is_secret(pair[0]))
            return "dict", sorted(ascii([self._outline(key), self._outline(it)]) for key, it in pairs)
        if isinstance(value, set | frozenset):  # A sample of a large one would differ from run to run.
            members = list(value) if len(value) <= MOST_MEMBERS else []
            return "set", len(value), sorted(ascii(self._outline(member)) for member in members)
        if isinstance(value, list | tuple | deque):
            return len(value), [self._outline(member) for member in self._sample(value, len(value))]
        if isinstance(value, loaded("numpy", "ndarray")):
            return value.shape, str(value.dtype), self._outline_of_array(value)
        if isinstance(value, (loaded("pandas", "Series"), loaded("pandas", "Index"))):
            return len(value), self._outline_of_column(value)
        if isinstance(value, loaded("pandas", "DataFrame")):
            rows = value.iloc[:: 1 + value.size // MOST_CELLS]
            return value.shape, self._outline([rows.index, *self._sample(rows.items(), rows.shape[1])])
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
            self._follow(value)
            return name_of_callable(value)
        if callable(inner := attributes_of(value).get("func")):  # As in a step of a LangChain chain.
            return self._outline([type(value), inner])
        if not hasattr(type(value), "get_secret_value"):
            with suppress(plain.NotPlain):
                return plain.fingerprint(value, _CLASSES)
        return short_name(type(value))

    def _outline_of_column(self, column: Any) -> Any:
        sample = getattr(column, "iloc", column)[:: self._step(len(column))]
        if sample.dtype.kind in ("m", "M"):
            return self._outline(sample.to_numpy(f"{sample.dtype.kind}8[us]"))  # Timestamps are slow to make.
        return self._outline(sample.to_numpy())

    def _outline_of_array(self, array: Any) -> Any:
        if array.dtype.hasobject:
            return self._outline(array.flat[:: self._step(array.size)].tolist())
        step = 1 if array.nbytes <= self._most_bytes() else self._step(array.size)
        return self._hash(array.flat[::step].tobytes())

    def _hash_of_text(self, text: Any) -> tuple[int, str]:
        sample = text[:: 1 + len(text) // self._most_bytes()]
        return len(text), self._hash(
            sample.encode("utf-8", "surrogatepass") if isinstance(text, str) else sample
        )

    def _hash(self, data: bytes) -> str:
        self._bytes_left -= len(data)
        return hashlib.sha256(data).hexdigest()

    def _most_bytes(self) -> int:
        return MOST_BYTES if self._bytes_left > 0 else 1000

    def _step(self, size: int) -> int:
        most = min(MOST_MEMBERS, max(10, self._values_left // 4))
        step = max(1, -(-size // most))
        while size and math.gcd(step, size) > 1:  # Or it might meet only one column of an array.
            step += 1
        return step

    def _sample(self, members: Iterable[Any], size: int) -> list[Any]:
        return list(islice(members, 0, None, self._step(size)))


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
