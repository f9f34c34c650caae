"""Counting how often a run has met each item, in flat memory."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

_FILTER_BITS = 1 << 25  # 4 MB. After a million items, it sends one new item in 300 to the table.
_ITEMS_PER_INSERT = 256
_INSERT = "INSERT OR REPLACE INTO seen VALUES " + ",".join(["(?,?,?)"] * _ITEMS_PER_INSERT)
_TWO_NUMBERS = struct.Struct("<II")


class Copies:
    """The counts are in a scratch table on disk. A Bloom filter spares most items the trip there.

    One thread at a time calls it.
    """

    def __init__(self, query: Callable[[str, Sequence[Any]], list[Any]]) -> None:
        self._query = query
        self._filter = bytearray(_FILTER_BITS // 8)
        self._recent: dict[bytes, tuple[bytes, int]] = {}  # The rows that are not yet in the table.
        query(
            "CREATE TEMP TABLE seen (item BLOB PRIMARY KEY, content BLOB, copies INTEGER) WITHOUT ROWID", ()
        )

    def count(self, item: bytes, content: bytes) -> int:
        """Which copy of the item this is, from 1. The item is a hash, so its bytes serve the filter."""
        is_new = False
        for number in _TWO_NUMBERS.unpack_from(item):
            index, bit = divmod(number % _FILTER_BITS, 8)
            is_new |= not self._filter[index] & 1 << bit
            self._filter[index] |= 1 << bit
        earlier = None if is_new else self._find(item)
        first_content, copies = earlier or (content, 0)
        if content != first_content:
            raise ValueError(
                "id= has given the same id to two items that differ, so their results could be mixed up: "
                "have it return something that only one item has"
            )
        self._recent[item] = content, copies + 1
        if len(self._recent) == _ITEMS_PER_INSERT:
            self._query(_INSERT, [value for key, row in self._recent.items() for value in (key, *row)])
            self._recent = {}
        return copies + 1

    def _find(self, item: bytes) -> tuple[bytes, int] | None:
        rows = self._query("SELECT content, copies FROM seen WHERE item = ?", (item,))
        return self._recent.get(item, rows[0] if rows else None)
