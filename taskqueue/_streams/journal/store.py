"""The journal's SQLite file. docs/long-jobs.md describes the format, which every later release must read."""

import errno
import os
import sqlite3
import threading
import zlib
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from ..._support.compat import holding
from .copies import Copies

APPLICATION_ID = int.from_bytes(b"tskq", "big")
VERSION = 1
ROWS_PER_WRITE = 128  # Old releases of SQLite take at most 999 parameters in a statement.
_LOCK_PATIENCE = 1.0  # A process that was just killed, or a stream just left, may still be letting go.

_TABLES = (
    "CREATE TABLE about (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE results (item BLOB NOT NULL, copy INTEGER NOT NULL, encoding TEXT NOT NULL,"
    " result BLOB NOT NULL, checksum INTEGER NOT NULL, PRIMARY KEY (item, copy))",
)
_FIND = "SELECT encoding, result, checksum FROM results WHERE item = ? AND copy = ?"


class Row(NamedTuple):
    item: bytes
    copy: int
    encoding: str
    result: bytes


class Store:
    """An open journal, locked against every other user until `close`. Any thread may call it.

    Its methods raise `ValueError` for a file that will never do, and `OSError` for trouble that may pass.
    """

    def __init__(self, path: str, function: str) -> None:
        self._path = path
        self._function = function
        self._lock = threading.RLock()
        self._prepare_file()
        try:
            # A crash leaves SQLite's log beside the file. If the file was then deleted, SQLite drops the log.
            was_left_open = os.path.exists(path + "-wal") and os.path.getsize(path) > 0
            if was_left_open:
                # Closing a connection that may write folds that log into the file, even one that we refuse.
                with closing(self._connect("ro")) as reader:
                    self._check_identity(reader)
                    self._check_pages(reader)
            self._db = self._connect("rw")
            try:
                self.created = self._take_over(was_left_open)
            except BaseException:
                self._db.close()
                raise
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def find(self, item: bytes) -> tuple[int, Row | None]:
        """Count one more copy of the item. Returns that copy's number, and its row if it has one."""
        try:
            copy = self._copies.count(item)
            found = self._query(_FIND, (item, copy)) if self._had_results else None
        except sqlite3.Error as error:
            raise self._explain(error) from error
        if not found:
            return copy, None
        encoding, result, checksum = found[0]
        if type(result) is not bytes or zlib.crc32(result) != checksum:
            raise self._damaged()
        return copy, Row(item, copy, encoding, result)

    def write(self, rows: Sequence[Row]) -> None:
        """Once this returns, the rows outlive the process. One statement, as each must win back the GIL."""
        statement = "INSERT OR REPLACE INTO results VALUES " + ",".join(["(?,?,?,?,?)"] * len(rows))
        values = [value for row in rows for value in (*row, zlib.crc32(row.result))]
        try:
            self._query(statement, values)
        except (sqlite3.Error, OverflowError) as error:
            raise self._explain(error) from error

    def close(self) -> None:
        holding(self._lock, self._db.close)

    def _query(self, statement: str, values: Sequence[Any]) -> list[Any]:
        return holding(self._lock, lambda: self._db.execute(statement, values).fetchall())

    def _prepare_file(self) -> None:
        """Never opens a file that exists: closing it would drop the locks that this process has on it."""
        path = self._path
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except FileExistsError:
            if not os.path.isfile(path):
                raise self._foreign() from None
        except OSError as error:
            advice = "give journal= a path in a folder that exists and can be written"
            raise OSError(
                error.errno, f"the journal {path!r} cannot be made ({error.strerror}): {advice}"
            ) from None
        for name, what in ((path, "it"), (os.path.dirname(path), "its folder")):
            if not os.access(name, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
                advice = "allow writing, or move the journal"
                raise OSError(
                    errno.EACCES, f"the journal {path!r} cannot be used, as {what} is read-only: {advice}"
                )

    def _connect(self, mode: str) -> sqlite3.Connection:
        address = f"{Path(self._path).as_uri()}?mode={mode}"
        return sqlite3.connect(
            address, uri=True, timeout=_LOCK_PATIENCE, isolation_level=None, check_same_thread=False
        )

    def _take_over(self, was_left_open: bool) -> str:
        """Lock the file, and check it or set it up. Returns when it was made."""
        db = self._db
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("BEGIN EXCLUSIVE")
        size = os.path.getsize(self._path)
        if size == 0:
            self._set_up()
        created = self._check_identity(db)
        if size and not was_left_open:
            if size < _pragma(db, "page_count") * _pragma(db, "page_size"):
                raise self._damaged()  # SQLite would read the missing end of a page as zeros.
            self._check_pages(db)
        db.execute("COMMIT")
        with suppress(OSError):
            os.remove(self._path + "-shm")  # Readers leave it behind, and the lock shows that none is left.
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")  # A power cut may lose the last rows, but never the file.
        db.execute("PRAGMA temp_store = FILE")
        db.execute("PRAGMA temp.journal_mode = OFF")
        db.execute("PRAGMA wal_autocheckpoint = 4000")  # Pages. Each checkpoint waits for the disk.
        self._copies = Copies(self._query)
        self._had_results = bool(self._query("SELECT 1 FROM results LIMIT 1", ()))
        return created

    def _set_up(self) -> None:
        with suppress(OSError):  # Some file systems have no modes.
            os.chmod(self._path, 0o600)  # The user may have made the empty file.
        for statement in (
            f"PRAGMA application_id = {APPLICATION_ID}",
            f"PRAGMA user_version = {VERSION}",
            *_TABLES,
        ):
            self._db.execute(statement)
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._db.execute("INSERT INTO about VALUES ('function', ?), ('created', ?)", (self._function, now))

    def _check_identity(self, db: sqlite3.Connection) -> str:
        """Returns when the journal was made."""
        if _pragma(db, "application_id") != APPLICATION_ID:
            raise self._foreign()
        if (version := _pragma(db, "user_version")) > VERSION:
            raise ValueError(
                f"the journal {self._path!r} has format version {version}, and this release of taskqueue "
                f"reads up to version {VERSION}: use the later release that wrote it, or another path"
            )
        about: dict[str, str] = dict(db.execute("SELECT name, value FROM about"))
        if not about.keys() >= {"function", "created"}:
            raise self._damaged()
        if about["function"] != self._function:
            raise ValueError(
                f"the journal {self._path!r} holds results of the function {about['function']!r}, not of "
                f"{self._function!r}: give each function its own journal, or give this one its old name back"
            )
        return about["created"]

    def _check_pages(self, db: sqlite3.Connection) -> None:
        if db.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
            raise self._damaged()

    def _explain(self, error: Exception) -> Exception:
        """Goes by SQLite's own words, as Python 3.10 does not give its codes."""
        reason = str(error)
        journal = f"the journal {self._path!r}"
        if "is locked" in reason:
            advice = "wait for that to end, or give this job its own journal"
            return OSError(errno.EBUSY, f"{journal} is in use by another stream or program: {advice}")
        if "not a database" in reason:
            return self._foreign()
        if "malformed" in reason or "no such" in reason:
            return self._damaged()
        if "too big" in reason or isinstance(error, OverflowError):
            return ValueError(
                f"a result is too big for {journal}: write it to a file, and return the file's name"
            )
        return OSError(
            errno.ENOSPC if "is full" in reason else errno.EIO,
            f"{journal} cannot be written ({reason}). What it holds is safe: see that its disk and the "
            "temporary folder are not full, and run the job again",
        )

    def _foreign(self) -> ValueError:
        return ValueError(
            f"{self._path!r} is not a journal, and was left as it is: give journal= another path"
        )

    def _damaged(self) -> ValueError:
        return ValueError(
            f"the journal {self._path!r} is damaged or cut short: put back a whole copy of it, "
            "or move it away to run every item again"
        )


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchall()[0][0])
