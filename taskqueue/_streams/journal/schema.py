"""The journal's tables, and the way from each earlier format to this one."""

import json
import sqlite3
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from .changes import Maker
from .recipe import NAME

APPLICATION_ID = int.from_bytes(b"tskq", "big")
VERSION = 3

_MAKERS = (
    "CREATE TABLE makers (maker INTEGER PRIMARY KEY, used INTEGER NOT NULL, recipe TEXT NOT NULL,"
    " checksum INTEGER NOT NULL)"
)
_RESULTS = (
    "CREATE TABLE results (maker INTEGER NOT NULL, item BLOB NOT NULL, copy INTEGER NOT NULL,"
    " encoding TEXT NOT NULL, result BLOB NOT NULL, checksum INTEGER NOT NULL,"
    " PRIMARY KEY (maker, item, copy))"
)
_FROM_2_TO_3 = (
    "ALTER TABLE results ADD COLUMN file TEXT NOT NULL DEFAULT ''",
    "CREATE TABLE calls (item BLOB NOT NULL, copy INTEGER NOT NULL, request BLOB NOT NULL,"
    " number INTEGER NOT NULL, serial BLOB NOT NULL, headers TEXT NOT NULL, body BLOB NOT NULL,"
    " checksum INTEGER NOT NULL, PRIMARY KEY (item, copy, request, number))",
    "CREATE TABLE failures (item BLOB NOT NULL, copy INTEGER NOT NULL, times INTEGER NOT NULL,"
    " rejected BLOB NOT NULL, PRIMARY KEY (item, copy))",
    "PRAGMA user_version = 3",
)
_FROM_1_TO_2 = (
    "ALTER TABLE results RENAME TO results_1",
    _MAKERS,
    _RESULTS,
    "INSERT OR REPLACE INTO results SELECT 1, item, copy, encoding, result,"
    " checksum_2(item, copy, encoding, result, checksum) FROM results_1 NOT INDEXED",
    "DROP TABLE results_1",
)
_FROM_NOTHING = (
    f"PRAGMA application_id = {APPLICATION_ID}",
    "CREATE TABLE about (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "INSERT INTO about VALUES ('created', strftime('%Y-%m-%dT%H:%M:%S+00:00', 'now'))",
    _MAKERS,
    _RESULTS,
    *_FROM_2_TO_3,
)
# By the version that a file has, which is 0 if it is empty.
_STEPS_FROM = {0: _FROM_NOTHING, 1: (*_FROM_1_TO_2, *_FROM_2_TO_3), 2: _FROM_2_TO_3}
_READ_MAKERS = """
    SELECT maker, recipe, checksum, EXISTS (SELECT 1 FROM results WHERE results.maker = makers.maker)
    FROM makers ORDER BY used DESC
"""


class Row(NamedTuple):
    item: bytes
    copy: int
    encoding: str
    result: bytes
    file: str = ""  # If the item is a path: the state in which its task left that file.

    def checksum(self, maker: int) -> int:
        """It covers the key, so a damaged index cannot pass one item's result off as another's."""
        key = f"{maker} {self.item.hex()} {self.copy} {self.encoding} {self.file}"
        return zlib.crc32(self.result, zlib.crc32(key.encode()))

    def columns(self, maker: int) -> tuple[Any, ...]:
        return maker, self.item, self.copy, self.encoding, self.result, self.checksum(maker), self.file


class Call(NamedTuple):
    item: bytes
    copy: int
    request: bytes
    number: int  # Which of the task's equal requests it answered.
    serial: bytes  # Tells it from a reply that has replaced it.
    headers: str  # As JSON.
    body: bytes

    def checksum(self) -> int:
        key = f"{self.item.hex()} {self.copy} {self.request.hex()} {self.number} {self.serial.hex()} "
        return zlib.crc32(self.body, zlib.crc32((key + self.headers).encode()))


class Failures(NamedTuple):
    """How often an item's task has failed since its function last changed, and the serials it rejected."""

    item: bytes
    copy: int
    times: int = 0
    rejected: bytes = b""


def migrate(db: sqlite3.Connection, version: int) -> None:
    """It is part of the caller's transaction, so a kill leaves the old format whole."""
    db.create_function("checksum_2", 5, _checksum_in_format_2)
    for statement in _STEPS_FROM.get(version, ()):
        db.execute(statement)
    if version == 1:
        write_maker(db.execute, _maker_of_format_1(db))
        db.execute("DELETE FROM about WHERE name = 'function'")


def read_makers(db: sqlite3.Connection, version: int) -> list[Maker]:
    """The last to be used comes first."""
    if version == 1:
        return [_maker_of_format_1(db)]
    return [_maker_of(*row) for row in db.execute(_READ_MAKERS).fetchall()]


def write_maker(execute: Callable[[str, Any], object], maker: Maker) -> None:
    """It becomes the last to be used."""
    ignored = sorted(maker.ignored)
    fields = {"parts": maker.parts, "left": maker.left, "written": ignored}
    recipe = json.dumps([maker.parts, ignored] if maker.is_old else fields)
    execute(
        "INSERT OR REPLACE INTO makers VALUES (?, (SELECT coalesce(max(used), 0) + 1 FROM makers), ?, ?)",
        (maker.number, recipe, _checksum_of(maker.number, recipe)),
    )


def _maker_of(number: int, recipe: str, checksum: int, has_results: bool) -> Maker:
    if _checksum_of(number, recipe) != checksum:
        raise sqlite3.DatabaseError("a recipe is malformed")  # That is SQLite's own word for damage.
    fields = json.loads(recipe)
    if isinstance(fields, list):  # Format 2 wrote it.
        return Maker(number, fields[0], ignored=set(fields[1]) - {""}, is_old=True, has_results=has_results)
    return Maker(number, fields["parts"], fields["left"], set(fields["written"]), has_results=has_results)


def _checksum_of(number: int, recipe: str) -> int:
    return zlib.crc32(f"{number} {recipe}".encode())


def _maker_of_format_1(db: sqlite3.Connection) -> Maker:
    names = db.execute("SELECT value FROM about WHERE name = 'function'").fetchall()
    if not names:
        raise sqlite3.DatabaseError("no such function")
    return Maker(1, {NAME: names[0][0]}, is_old=True, has_results=True)


def _checksum_in_format_2(item: bytes, copy: int, encoding: str, result: bytes, old: int) -> int:
    """A row that was damaged gets -1, which no checksum equals, and so stays damaged."""
    is_whole = type(item) is bytes and type(result) is bytes and zlib.crc32(result) == old
    return Row(item, copy, encoding, result).checksum(1) if is_whole else -1
