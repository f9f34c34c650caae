"""One of each kind of plain data. journal_v1.db holds each as an item and as its own result."""

from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction

VALUES = [
    *(None, True, False, 0, 1, -(2**63), 7**6000, 1.0, -0.0, 0.1, float("inf"), float("nan")),
    *(1 - 2j, Fraction(-1, 3), Decimal("1.50"), Decimal("1E+30"), Decimal("NaN")),
    *("", "1", 'naïve 🦆 "\\\n\0', "\ud83d" + "\ude00", b"", b"\0\xff", bytearray(b"1")),
    *([], (), set(), frozenset(), {}, [1, (2, [3])], {1, "a", (2, None)}, frozenset({frozenset({1})})),
    *({"b": 1, "a": {"c": ()}}, {1: "a", "1": "b", (1,): None}, {"$set": [1]}, {"$set": 1, "$date": 2}),
    *(date(2024, 2, 29), time(1, 2, 3, 4), time(1, tzinfo=timezone.utc), timedelta(-1, 2, 3)),
    *(datetime(2024, 10, 27, 2, 30, fold=1), datetime(1, 1, 2, tzinfo=timezone(timedelta(hours=5.5)))),
]


def shape(value):
    """Equal for two values only if their types are the same throughout."""
    if isinstance(value, dict):
        return dict, [(shape(key), shape(member)) for key, member in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(shape(member)) for member in value)
    if isinstance(value, list | tuple):
        return type(value), [shape(member) for member in value]
    return hex(value) if type(value) is int else repr(value)
