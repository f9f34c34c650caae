"""The values of NumPy and pandas, as plain data. This is part of the format, and imports neither."""

import sys
from collections.abc import Callable
from datetime import timedelta, timezone
from typing import Any

from .classes import UnknownClass, loaded


def take_apart(value: Any, is_identity: bool) -> tuple[str, Any] | None:
    kind = type(value)
    if kind is loaded("numpy", "ndarray"):
        return _array_parts("$ndarray", value)
    if isinstance(value, loaded("numpy", "generic")):
        return _array_parts("$npscalar", _package("numpy").asarray(value))
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return None
    if value is pandas.NaT or value is pandas.NA:
        return "$missing", "NaT" if value is pandas.NaT else "NA"
    if kind is pandas.Timestamp:
        return "$timestamp", [value.to_datetime64(), _zone_of(value)]
    if kind is pandas.Timedelta:
        return "$duration", value.to_timedelta64()
    if kind is pandas.Series:
        index = value.index
        labels = [list(index), list(index.names), _dtype_parts(index.dtype, is_identity)]
        return "$series", [list(value), _dtype_parts(value.dtype, is_identity), value.name, *labels]
    return None


def _package(name: str) -> Any:
    if name not in sys.modules:
        raise UnknownClass(name)
    return sys.modules[name]


def _array_parts(tag: str, array: Any) -> tuple[str, Any] | None:
    dtype = array.dtype
    if not dtype.hasobject:
        return tag, [dtype.descr if dtype.names else dtype.str, list(array.shape), array.tobytes()]
    if dtype.names:  # Records with objects in them are not supported.
        return None
    return tag, [dtype.kind, list(array.shape), list(array.flat)]


def _array(content: list[Any]) -> Any:
    described, shape, data = content
    numpy = _package("numpy")
    dtype = numpy.lib.format.descr_to_dtype(described)
    if isinstance(data, list):
        return numpy.fromiter(data, object, len(data)).astype(dtype).reshape(shape)
    if dtype.hasobject:
        raise ValueError("an array of objects is never made from bytes")
    return numpy.ndarray(shape, dtype, bytearray(memoryview(data)))  # A number would be taken for a size.


def _zone_of(moment: Any) -> str | float | None:
    if moment.tzinfo is None:
        return None
    name = getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)
    return name or float(moment.utcoffset().total_seconds())


def _timestamp(content: list[Any]) -> Any:
    moment, zone = content
    if zone is None:
        return _package("pandas").Timestamp(moment)
    zone = zone if isinstance(zone, str) else timezone(timedelta(seconds=zone))
    return _package("pandas").Timestamp(moment, tz="UTC").tz_convert(zone)


def _dtype_parts(dtype: Any, is_identity: bool) -> str | list[Any]:
    """Its name is enough, except for the categories of a result. An item is known without those."""
    if is_identity or dtype.name != "category":
        return str(dtype)
    return [list(dtype.categories), str(dtype.categories.dtype), dtype.ordered]


def _dtype(parts: str | list[Any]) -> Any:
    if isinstance(parts, str):
        return parts
    categories, dtype, is_ordered = parts
    pandas = _package("pandas")
    return pandas.CategoricalDtype(pandas.Index(categories, dtype, tupleize_cols=False), is_ordered)


def _series(content: list[Any]) -> Any:
    values, dtype, name, labels, label_names, label_dtype = content
    pandas = _package("pandas")
    if len(label_names) > 1:
        index = pandas.MultiIndex.from_tuples(labels, names=label_names)
    else:
        index = pandas.Index(labels, _dtype(label_dtype), name=label_names[0], tupleize_cols=False)
    return pandas.Series(values, index, _dtype(dtype), name)


# For each tag, what makes the value from its content.
READERS: dict[str, Callable[[Any], Any]] = {
    "$ndarray": _array,
    "$npscalar": lambda content: _array(content)[()],
    "$missing": lambda name: _package("pandas").NaT if name == "NaT" else _package("pandas").NA,
    "$timestamp": _timestamp,
    "$duration": lambda span: _package("pandas").Timedelta(span),
    "$series": _series,
}
