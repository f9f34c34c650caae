"""A digest of any data, in bounded time. What is large is sampled. What is not data counts by its class."""

import argparse
import dataclasses
import hashlib
import re
import string
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from itertools import islice
from pathlib import PurePath
from types import MappingProxyType, SimpleNamespace
from typing import Any

from . import plain
from .classes import Classes, loaded, short_name

MOST_MEMBERS = 10_000  # Of one collection.
MOST_VALUES = 50_000  # Of one variable, however they are nested.
MOST_BYTES = 8 << 20  # Of one text or array.
_DEEPEST = 30
_SECRET = re.compile(
    r"(^token|api_key|access_key|access_token|secret|password|authorization)$", re.IGNORECASE
)
_RECORDS = (argparse.Namespace, SimpleNamespace, string.Template)
_CLASSES = Classes()


def is_secret(name: object) -> bool:
    return isinstance(name, str) and _SECRET.search(name.replace("-", "_").lstrip("_")) is not None


def fields_of(value: Any, is_own: Callable[[Any], bool]) -> dict[str, Any] | None:
    """The attributes of an object that is a record of data, and not a client or the like."""
    kind = type(value)
    if isinstance(value, type | Enum):
        return None
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, value, strict=True))
    is_model = isinstance(value, loaded("pydantic.main", "BaseModel"))
    if not (is_model or isinstance(value, _RECORDS) or dataclasses.is_dataclass(kind) or is_own(kind)):
        return None
    if isinstance(value, str | int | float | Mapping | list | tuple | set):
        return None
    slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
    fields = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    extra = getattr(value, "__pydantic_extra__", None) if is_model else None
    return fields | dict(getattr(value, "__dict__", {})) | (extra or {})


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
        self._folder = folder
        self._values_left = MOST_VALUES
        self._bytes_left = 8 * MOST_BYTES
        self._inside: set[int] = set()

    def of(self, value: Any) -> str:
        return hashlib.blake2s(ascii(self._outline(value)).encode(), digest_size=12).hexdigest()

    def _outline(self, value: Any) -> Any:
        self._values_left -= 1
        if value is None or type(value) in (bool, float) or (type(value) is str and len(value) < 1000):
            return value
        if type(value) is int:
            return [hex(value)]  # Python refuses to write a very long number in decimal.
        if id(value) in self._inside or len(self._inside) > _DEEPEST or self._values_left < -MOST_VALUES:
            return ...
        self._inside.add(id(value))
        try:
            return self._outline_of_large(value)
        finally:
            self._inside.discard(id(value))

    def _outline_of_large(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return self._outline(type(value)), value.name, self._outline(value.value)
        if isinstance(value, str | bytes | bytearray):
            return isinstance(value, str), self._hash_of_text(value)
        if (fields := fields_of(value, self._is_own)) is not None:
            return short_name(type(value)), self._outline(fields)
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
            return len(value), self._outline(
                value.take(range(0, len(value), self._step(len(value)))).tolist()
            )
        if isinstance(value, loaded("pandas", "DataFrame")):
            return self._outline([value.index, *self._sample(value.items(), value.shape[1])])
        return self._outline_of_other(value)

    def _outline_of_other(self, value: Any) -> Any:
        if isinstance(value, PurePath):
            return (
                value.relative_to(self._folder) if value.is_relative_to(self._folder) else value
            ).as_posix()
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, range | slice):
            return repr(value)
        if callable(value):
            self._follow(value)
            return short_name(value if isinstance(getattr(value, "__qualname__", None), str) else type(value))
        if not hasattr(type(value), "get_secret_value"):
            with suppress(plain.NotPlain):
                return plain.fingerprint(value, _CLASSES)
        return short_name(type(value))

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
        return max(1, -(-size // most))

    def _sample(self, members: Iterable[Any], size: int) -> list[Any]:
        return list(islice(members, 0, None, self._step(size)))
