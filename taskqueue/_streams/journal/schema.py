"""The journal's tables, and the way from each earlier format to this one."""

import json
import sqlite3
import zlib
from datetime import datetime, timezone
from typing import NamedTuple

from .changes import Maker
from .recipe import NAME

APPLICATION_ID = int.from_bytes(b"tskq", "big")
VERSION = 2

_ABOUT = "CREATE TABLE about (name TEXT PRIMARY KEY, value TEXT NOT NULL)"
_MAKERS = (
    "CREATE TABLE makers (maker INTEGER PRIMARY KEY, used INTEGER NOT NULL, recipe TEXT NOT NULL,"
    " checksum INTEGER NOT NULL)"
)
_RESULTS = (
    "CREATE TABLE results (maker INTEGER NOT NULL, item BLOB NOT NULL, copy INTEGER NOT NULL,"
    " encoding TEXT NOT NULL, result BLOB NOT NULL, checksum INTEGER NOT NULL,"
    " PRIMARY KEY (maker, item, copy))"
)
_DAMAGED = -1  # No checksum has this value.


class Damaged(Exception):
    pass


class Row(NamedTuple):
    item: bytes
    copy: int
    encoding: str
    result: bytes

    def checksum(self, maker: int) -> int:
        """It covers the key, so a damaged index cannot pass one item's result off as another's."""
        return zlib.crc32(
            self.result, zlib.crc32(f"{maker} {self.item.hex()} {self.copy} {self.encoding} ".encode())
        )


def set_up(db: sqlite3.Connection) -> None:
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {VERSION}")
    for table in (_ABOUT, _MAKERS, _RESULTS):
        db.execute(table)
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    db.execute("INSERT INTO about VALUES ('created', ?)", (now,))


def read_makers(db: sqlite3.Connection, version: int) -> list[Maker]:
    """Those that have results, the last to be used first."""
    if version == 1:
        names = db.execute("SELECT value FROM about WHERE name = 'function'").fetchall()
        if not names:
            raise Damaged
        return [Maker(1, {NAME: names[0][0]}, frozenset([""]))]
    makers = []
    for number, recipe, checksum in db.execute(
        "SELECT maker, recipe, checksum FROM makers ORDER BY used DESC"
    ):
        if _checksum_of(number, recipe) != checksum:
            raise Damaged
        parts, altered = json.loads(recipe)
        if db.execute("SELECT 1 FROM results WHERE maker = ? LIMIT 1", (number,)).fetchall():
            makers.append(Maker(number, parts, frozenset(altered)))
    return makers


def unused_number(db: sqlite3.Connection) -> int:
    """It goes by the results, so that those of a maker whose row is lost are never adopted."""
    return int(db.execute("SELECT coalesce(max(maker), 0) + 1 FROM results").fetchall()[0][0])


def write_maker(db: sqlite3.Connection, maker: Maker) -> None:
    recipe = json.dumps([maker.parts, sorted(maker.altered)])
    db.execute(
        "INSERT OR REPLACE INTO makers VALUES (?, (SELECT coalesce(max(used), 0) + 1 FROM makers), ?, ?)",
        (maker.number, recipe, _checksum_of(maker.number, recipe)),
    )


def _checksum_of(number: object, recipe: object) -> int:
    return zlib.crc32(f"{number} {recipe}".encode())


def migrate_from_1(db: sqlite3.Connection) -> None:
    """It is part of the caller's transaction, so a kill leaves the old format whole."""
    (maker,) = read_makers(db, 1)
    db.create_function("checksum_2", 5, _new_checksum)
    db.execute("ALTER TABLE results RENAME TO results_1")
    db.execute(_MAKERS)
    db.execute(_RESULTS)
    db.execute(
        "INSERT OR REPLACE INTO results SELECT 1, item, copy, encoding, result,"
        " checksum_2(item, copy, encoding, result, checksum) FROM results_1 NOT INDEXED"
    )
    db.execute("DROP TABLE results_1")
    db.execute("DELETE FROM about WHERE name = 'function'")
    write_maker(db, maker)
    db.execute(f"PRAGMA user_version = {VERSION}")


def _new_checksum(item: bytes, copy: int, encoding: str, result: bytes, old: int) -> int:
    is_whole = type(item) is bytes and type(result) is bytes and zlib.crc32(result) == old
    return Row(item, copy, encoding, result).checksum(1) if is_whole else _DAMAGED
