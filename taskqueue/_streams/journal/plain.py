"""Plain data as JSON that keeps its types. Reading it runs no code.

This is part of the journal's format, so a fingerprint must never change, and what was written must stay
readable.
A type that JSON lacks becomes an object with one member, whose name starts with "$". `objects.py` has those
that belong to a class, and `tables.py` those of NumPy and pandas.
"""

import hashlib
import json
import math
import struct
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from . import objects, tables
from .classes import Classes

MAX_DEPTH = 100  # What is written must be readable however deep the reader's stack already is.
_LARGEST_INT = 2**63 - 1  # Python refuses to read very long decimal numbers, and other programs round them.
# So many floats in a list are a vector. To write embeddings as decimal numbers would take ten times as long,
# and until they are written, a kill loses what was paid for them.
_SHORTEST_VECTOR = 64


class NotPlain(Exception):
    """Its message says what was found, such as "an object of type Row"."""


def dumps(value: object, classes: Classes) -> bytes:
    return _utf8(_write(_to_json(value, 0, False, classes)))


def reader(classes: Classes) -> Callable[[bytes], Any]:
    readers = _READERS | objects.readers(classes) | tables.READERS
    decode = json.JSONDecoder(object_hook=partial(_from_json, readers)).decode
    return lambda data: decode(data.decode("utf-8", "surrogatepass"))


def fingerprint(value: object, classes: Classes) -> bytes:
    """The same in every process for the same content, whatever the order of its dicts and sets."""
    return hashlib.sha256(_utf8(_write(_to_json(value, 0, True, classes)))).digest()[:16]


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")  # File names and cut-off replies can hold lone surrogates.


def _to_json(value: Any, depth: int, is_sorted: bool, classes: Classes) -> Any:
    kind = type(value)  # A subclass would come back as its base, so it is not plain.
    if kind is str or kind is bool or value is None:
        return value
    if (kind is int and abs(value) <= _LARGEST_INT) or (kind is float and math.isfinite(value)):
        return value
    if kind in _SCALARS:
        return {f"${kind.__name__.lower()}": _SCALARS[kind](value)}
    if depth == MAX_DEPTH:
        raise NotPlain(f"data that contains itself, or is nested more than {MAX_DEPTH} deep")
    depth += 1
    if kind is dict:
        if all(type(key) is str for key in value) and not _looks_tagged(value):
            return {
                key: _to_json(value[key], depth, is_sorted, classes)
                for key in (sorted(value) if is_sorted else value)
            }
        pairs = [[_to_json(part, depth, is_sorted, classes) for part in pair] for pair in value.items()]
        return {"$dict": sorted(pairs, key=_write) if is_sorted else pairs}
    if kind not in (list, tuple, set, frozenset):
        if parts := objects.take_apart(value, classes, is_identity=is_sorted):
            return {parts[0]: _to_json(parts[1], depth, is_sorted, classes)}
        if isinstance(value, str) and not is_sorted:
            return str.__str__(value)  # LangChain's parser gives a subclass. A result may come back as text.
        raise NotPlain(f"an object of type {kind.__qualname__}")
    if kind is list and not is_sorted and len(value) >= _SHORTEST_VECTOR and set(map(type, value)) == {float}:
        return {"$vector": b64encode(struct.pack(f"<{len(value)}d", *value)).decode()}
    members = [_to_json(member, depth, is_sorted, classes) for member in value]
    if kind is list:
        return members
    return {f"${kind.__name__}": members if kind is tuple else sorted(members, key=_write)}


def _looks_tagged(members: dict[str, Any]) -> bool:
    return len(members) == 1 and next(iter(members)).startswith("$")


def _from_json(readers: dict[str, Callable[[Any], Any]], members: dict[str, Any]) -> Any:
    if not _looks_tagged(members):
        return members
    [(tag, content)] = members.items()
    return readers[tag](content)


def _read_vector(text: str) -> list[float]:
    data = b64decode(text)
    return list(struct.unpack(f"<{len(data) // 8}d", data))


def _write_moment(moment: datetime | time) -> list[Any]:
    """A zone with a name keeps it. Any other is stored as its offset, which gives an equal value."""
    zone = moment.tzinfo
    offset = moment.utcoffset()
    name = zone.key if type(zone) is ZoneInfo else None
    seconds = None if offset is None else offset.total_seconds()
    return [moment.replace(tzinfo=None).isoformat(), name or seconds, moment.fold]


def _read_moment(kind: type[datetime] | type[time], text: str, zone: str | float | None, fold: int) -> Any:
    moment = kind.fromisoformat(text).replace(fold=fold)
    if zone is None:
        return moment
    return moment.replace(
        tzinfo=ZoneInfo(zone) if isinstance(zone, str) else timezone(timedelta(seconds=zone))
    )


_SCALARS: dict[type, Callable[[Any], Any]] = {
    int: hex,
    float: repr,
    complex: lambda number: [repr(number.real), repr(number.imag)],
    Decimal: lambda number: str(number).replace("e", "E"),  # The letter's case follows the thread's context.
    Fraction: lambda number: [hex(number.numerator), hex(number.denominator)],
    bytes: lambda data: b64encode(data).decode(),
    bytearray: lambda data: b64encode(data).decode(),
    date: date.isoformat,
    datetime: _write_moment,
    time: _write_moment,
    timedelta: lambda span: [span.days, span.seconds, span.microseconds],
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "$int": lambda text: int(text, 16),
    "$float": float,
    "$complex": lambda parts: complex(*map(float, parts)),
    "$decimal": Decimal,
    "$fraction": lambda parts: Fraction(int(parts[0], 16), int(parts[1], 16)),
    "$bytes": b64decode,
    "$bytearray": lambda text: bytearray(b64decode(text)),
    "$date": date.fromisoformat,
    "$datetime": lambda parts: _read_moment(datetime, *parts),
    "$time": lambda parts: _read_moment(time, *parts),
    "$timedelta": lambda parts: timedelta(*parts),
    "$vector": _read_vector,
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$dict": dict,
}
_write = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
