"""Counting how often a run has met each item, in flat memory."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

_FILTER_BITS = 1 << 25  # 4 MB. After a million items, it sends one new item in 300 to the table.
_ITEMS_PER_INSERT = 256
_TWO_NUMBERS = struct.Struct("<II")


class Copies:
    """The counts are in a scratch table on disk. A Bloom filter spares most items the trip there.

    One thread at a time calls it.
    """

    def __init__(self, query: Callable[[str, Sequence[Any]], list[Any]]) -> None:
        self._query = query
        self._filter = bytearray(_FILTER_BITS // 8)
        self._new: list[bytes] = []  # Each item that is not yet in the table, and then its content.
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
        if is_new:
            self._new += (item, content)
            if len(self._new) == 2 * _ITEMS_PER_INSERT:
                self._insert_new()
            return 1
        self._insert_new()
        counting = "INSERT INTO seen VALUES (?, ?, 1) ON CONFLICT (item) DO UPDATE SET copies = copies + 1"
        self._query(counting, (item, content))
        [(first_content, copies)] = self._query("SELECT content, copies FROM seen WHERE item = ?", (item,))
        if content != first_content:
            raise ValueError(
                "id= has given the same id to two items that differ, so their results could be mixed up: "
                "have it return something that only one item has"
            )
        return int(copies)

    def _insert_new(self) -> None:
        if count := len(self._new) // 2:
            # It is padded to a power of two, as the connection keeps each statement of another length.
            size = 1 << (count - 1).bit_length()
            padded = self._new + self._new[-2:] * (size - count)
            self._query("INSERT OR IGNORE INTO seen VALUES " + ",".join(["(?,?,1)"] * size), padded)
            self._new = []
