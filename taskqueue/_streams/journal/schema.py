"""The journal's tables, and the way from each earlier format to this one."""

import json
import sqlite3
import zlib
from datetime import datetime, timezone
from typing import NamedTuple

from ..._values.kept_calls import KeptReply
from .changes import Maker
from .recipe import NAME

APPLICATION_ID = int.from_bytes(b"tskq", "big")
VERSION = 3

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
_FROM_2_TO_3 = (
    "ALTER TABLE results ADD COLUMN file TEXT NOT NULL DEFAULT ''",
    "CREATE TABLE calls (item BLOB NOT NULL, copy INTEGER NOT NULL, request BLOB NOT NULL,"
    " number INTEGER NOT NULL, serial BLOB NOT NULL, headers TEXT NOT NULL, body BLOB NOT NULL,"
    " checksum INTEGER NOT NULL, PRIMARY KEY (item, copy, request, number))",
    "CREATE TABLE failures (item BLOB NOT NULL, copy INTEGER NOT NULL, times INTEGER NOT NULL,"
    " rejected BLOB NOT NULL, PRIMARY KEY (item, copy))",
    "PRAGMA user_version = 3",
)
_DAMAGED = -1  # No checksum has this value.


class Damaged(Exception):
    pass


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


class Call(NamedTuple):
    item: bytes
    copy: int
    request: bytes
    number: int  # Which of the task's equal requests it answered.
    serial: bytes  # Tells it from a reply that has replaced it.
    headers: str
    body: bytes

    @classmethod
    def of(
        cls, item: bytes, copy: int, request: bytes, number: int, serial: bytes, reply: KeptReply
    ) -> "Call":
        return cls(item, copy, request, number, serial, json.dumps(reply.headers), reply.body)

    def reply(self) -> KeptReply:
        return KeptReply(json.loads(self.headers), self.body)

    def checksum(self) -> int:
        key = f"{self.item.hex()} {self.copy} {self.request.hex()} {self.number} {self.serial.hex()} "
        return zlib.crc32(self.body, zlib.crc32((key + self.headers).encode()))


class Failures(NamedTuple):
    """How often an item's task has failed since its function last changed, and the serials it rejected."""

    item: bytes
    copy: int
    times: int
    rejected: bytes


def set_up(db: sqlite3.Connection) -> None:
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    for statement in (_ABOUT, _MAKERS, _RESULTS, *_FROM_2_TO_3):
        db.execute(statement)
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    db.execute("INSERT INTO about VALUES ('created', ?)", (now,))


def read_makers(db: sqlite3.Connection, version: int) -> list[Maker]:
    """The last to be used comes first."""
    if version == 1:
        names = db.execute("SELECT value FROM about WHERE name = 'function'").fetchall()
        if not names:
            raise Damaged
        return [Maker(1, {NAME: names[0][0]}, is_old=True, has_results=True)]
    makers = []
    for number, recipe, checksum in db.execute(
        "SELECT maker, recipe, checksum FROM makers ORDER BY used DESC"
    ):
        if _checksum_of(number, recipe) != checksum:
            raise Damaged
        fields = json.loads(recipe)
        if isinstance(fields, list):
            maker = Maker(number, fields[0], ignored=set(fields[1]) - {""}, is_old=True)
        else:
            maker = Maker(number, fields["parts"], fields["left"], set(fields["written"]))
        maker.has_results = bool(
            db.execute("SELECT 1 FROM results WHERE maker = ? LIMIT 1", (number,)).fetchall()
        )
        makers.append(maker)
    return makers


def unused_number(db: sqlite3.Connection) -> int:
    """It goes by the results, so that those of a maker whose row is lost are never adopted."""
    return int(db.execute("SELECT coalesce(max(maker), 0) + 1 FROM results").fetchall()[0][0])


def write_maker(db: sqlite3.Connection, maker: Maker) -> None:
    ignored = sorted(maker.ignored)
    fields = {"parts": maker.parts, "left": maker.left, "written": ignored}
    recipe = json.dumps([maker.parts, ignored] if maker.is_old else fields)
    db.execute(
        "INSERT OR REPLACE INTO makers VALUES (?, (SELECT coalesce(max(used), 0) + 1 FROM makers), ?, ?)",
        (maker.number, recipe, _checksum_of(maker.number, recipe)),
    )


def _checksum_of(number: object, recipe: object) -> int:
    return zlib.crc32(f"{number} {recipe}".encode())


def migrate(db: sqlite3.Connection, version: int) -> None:
    """It is part of the caller's transaction, so a kill leaves the old format whole."""
    if version == 1:
        _migrate_from_1_to_2(db)
    for statement in _FROM_2_TO_3 if version < 3 else ():
        db.execute(statement)


def _migrate_from_1_to_2(db: sqlite3.Connection) -> None:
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


def _new_checksum(item: bytes, copy: int, encoding: str, result: bytes, old: int) -> int:
    is_whole = type(item) is bytes and type(result) is bytes and zlib.crc32(result) == old
    return Row(item, copy, encoding, result).checksum(1) if is_whole else _DAMAGED
