"""The file's tables, as one step on the counts sees them. docs/internals/formats.md describes them."""

import json
import sqlite3
import time
from typing import Any

APPLICATION_ID = int.from_bytes(b"tskl", "big")
VERSION = 1
_JUMP = 60.0  # Seconds. If the two clocks part by more, the machine has slept or been restarted.
_SWEEP_EVERY = 10.0

_SCHEMA = (
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
    "CREATE TABLE clock (offset REAL NOT NULL, steady REAL NOT NULL, wall REAL NOT NULL)",
    "CREATE TABLE counts (key TEXT PRIMARY KEY, state TEXT NOT NULL, expires REAL NOT NULL) WITHOUT ROWID",
    "CREATE TABLE log (key TEXT, entry INTEGER, expiry REAL NOT NULL, amount REAL NOT NULL,"
    " PRIMARY KEY (key, entry)) WITHOUT ROWID",
    "CREATE TABLE rings (bell TEXT, id TEXT, at REAL NOT NULL, PRIMARY KEY (bell, id)) WITHOUT ROWID",
)


def set_up(db: sqlite3.Connection) -> None:
    for statement in _SCHEMA:
        db.execute(statement)
    steady = time.monotonic()
    wall = time.time()
    db.execute("INSERT INTO clock VALUES (?, ?, ?)", (wall - steady, steady, wall))


class Tables:
    """Make one inside a transaction. `now` never goes back, whatever is done to the machine's clock."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        [(offset, last_steady, last_wall)] = db.execute("SELECT offset, steady, wall FROM clock").fetchall()
        steady = time.monotonic()
        wall = time.time()
        passed = steady - last_steady
        if passed < 0 or wall - last_wall > passed + _JUMP:
            offset += max(0.0, wall - last_wall) - passed
        self.now: float = steady + offset
        db.execute("UPDATE clock SET offset = ?, steady = ?, wall = ?", (offset, steady, wall))
        if steady // _SWEEP_EVERY != last_steady // _SWEEP_EVERY:
            self._sweep()

    def _sweep(self) -> None:
        self._db.execute(
            "DELETE FROM log WHERE key IN (SELECT key FROM counts WHERE expires < ?)", (self.now,)
        )
        self._db.execute("DELETE FROM counts WHERE expires < ?", (self.now,))
        self._db.execute("DELETE FROM rings WHERE at < ?", (self.now - _SWEEP_EVERY,))

    def load(self, key: str) -> dict[str, Any]:
        for state, expires in self._db.execute("SELECT state, expires FROM counts WHERE key = ?", (key,)):
            if expires >= self.now:
                return dict(json.loads(state))
        self._db.execute("DELETE FROM log WHERE key = ?", (key,))
        return {}

    def save(self, key: str, state: dict[str, Any], expires: float) -> None:
        self._db.execute("INSERT OR REPLACE INTO counts VALUES (?, ?, ?)", (key, json.dumps(state), expires))

    def entries(self, key: str) -> sqlite3.Cursor:
        """Each is its number, when it expires, and its amount. The oldest comes first."""
        return self._db.execute("SELECT entry, expiry, amount FROM log WHERE key = ? ORDER BY entry", (key,))

    def amount_of(self, key: str, entry: int, expiry: float) -> float:
        """0 if it is gone. A count that begins afresh uses the same numbers, so the expiry must match too."""
        query = "SELECT total(amount) FROM log WHERE key = ? AND entry = ? AND abs(expiry - ?) < 1e-6"
        return float(self._db.execute(query, (key, entry, expiry)).fetchone()[0])

    def write_entry(self, key: str, entry: int, expiry: float, amount: float) -> None:
        self._db.execute("INSERT OR REPLACE INTO log VALUES (?, ?, ?, ?)", (key, entry, expiry, amount))

    def drop_entries(self, key: str, last: int) -> None:
        self._db.execute("DELETE FROM log WHERE key = ? AND entry <= ?", (key, last))

    def ring(self, bell: str, id: str) -> None:
        self._db.execute("INSERT OR REPLACE INTO rings VALUES (?, ?, ?)", (bell, id, self.now))


def rings_since(db: sqlite3.Connection, bell: str, heard_until: float) -> list[tuple[str, float]]:
    return db.execute("SELECT id, at FROM rings WHERE bell = ? AND at > ?", (bell, heard_until)).fetchall()
