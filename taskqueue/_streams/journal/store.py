"""The journal's SQLite file: opening it safely, and reading and writing the results of one maker.

A *maker* is one version of the stream's function. A file that is refused, for whatever reason, is left
exactly as it was, so every check comes before the first commit.
"""

import errno
import os
import re
import sqlite3
import sysconfig
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ..._support.compat import holding
from . import schema
from .changes import Maker
from .schema import APPLICATION_ID, VERSION, Call, Failures, Row

ROWS_PER_WRITE = 120  # Old releases of SQLite take at most 999 parameters in a statement.
_LOCK_PATIENCE = 1.0  # A process that was just killed, or a stream just left, may still be letting go.
# A connection keeps the file locked until its last statement is freed. Free-threaded Python may leave that
# to the thread that made the statement, which can be idle for good.
_CACHED_STATEMENTS = 0 if sysconfig.get_config_var("Py_GIL_DISABLED") else 128
_SETTINGS = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;  -- A power cut may lose the last rows, but never the file.
    PRAGMA checkpoint_fullfsync = ON;  -- On macOS, a plain sync does not reach the disk.
    PRAGMA temp_store = FILE;
    PRAGMA temp.journal_mode = OFF;
    PRAGMA wal_autocheckpoint = 4000;  -- Pages. Each checkpoint waits for the disk.
"""
_FIND = "SELECT encoding, result, file, checksum FROM results WHERE maker = ? AND item = ? AND copy = ?"
# Damage can leave a value of any type in any column. These two pass over such rows.
_FIND_CALLS = """
    SELECT request, number, serial, headers, body, checksum FROM calls WHERE item = ? AND copy = ?
    AND typeof(request) = 'blob' AND typeof(number) = 'integer' AND typeof(serial) = 'blob'
    AND typeof(headers) = 'text' AND typeof(body) = 'blob'
"""
_FIND_FAILURES = """
    SELECT times, rejected FROM failures WHERE item = ? AND copy = ?
    AND typeof(times) = 'integer' AND typeof(rejected) = 'blob'
"""
_SQLITE_ERRORS = (sqlite3.Error, OverflowError, UnicodeDecodeError)
_FOREIGN = "{!r} is not a journal, and was left as it is: give journal= another path"
_DAMAGED = (
    "the journal {!r} is damaged or cut short: put back a whole copy of it, "
    "or move it away to run every item again"
)

Change = Row | Call | Failures | Maker


def path_of(given: object) -> str:
    if not isinstance(given, str | bytes | os.PathLike) or not os.fspath(given):
        raise TypeError(f"journal must be the path of a file, such as 'results.db', not {given!r}")
    return os.path.realpath(os.path.expanduser(os.fsdecode(given)))


class Store:
    """An open journal, locked against every other user until `close`. Any thread may call it.

    Its methods raise `ValueError` for a file that will never do, and `OSError` for trouble that may pass.

    Args:
        choose: It is given the file's makers, the last to be used first, and returns the one whose results
            to read and write. It may raise to refuse the file, and may be asked twice.
        checks_pages: Read the whole file to look for damage. After a crash, that is always done.
    """

    def __init__(self, path: str, choose: Callable[[list[Maker]], Maker], *, checks_pages: bool) -> None:
        self._path = path
        self._choose = choose
        self._lock = threading.RLock()
        _prepare_file(path)
        # A crash leaves SQLite's log beside the file. If the file was then deleted, SQLite drops the log.
        was_left_open = os.path.exists(path + "-wal") and os.path.getsize(path) > 0
        try:
            if was_left_open:
                self._check_without_writing()
            self._db = _connect(path, "rw")
            try:
                self._take_over(was_left_open, checks_pages)
            except BaseException:
                self._db.close()
                raise
        except _SQLITE_ERRORS as error:
            raise _explain(error, path) from error

    def begin_run(self, home: str, has_changed: bool) -> None:
        """Record that the chosen maker is in use. `home` is the module of the stream's function."""
        if has_changed:  # The answers that the old function rejected may suit this one.
            self.query("DELETE FROM failures")
        # A new number goes by the results, so that those of a maker whose row is lost are never adopted.
        [(unused,)] = self.query("SELECT coalesce(max(maker), 0) + 1 FROM results")
        self.maker.number = self.maker.number or int(unused)
        self.query("INSERT OR REPLACE INTO about VALUES ('module', ?)", (home,))
        self.write([self.maker])
        self.home = home
        self._has_calls = bool(self.query("SELECT 1 FROM calls LIMIT 1"))

    def count(self) -> int:
        return int(self.query("SELECT count(*) FROM results WHERE maker = ?", (self.maker.number,))[0][0])

    def find(self, item: bytes, copy: int) -> Row | None:
        for *fields, checksum in self.query(_FIND, (self.maker.number, item, copy)):
            row = Row(item, copy, *fields)
            if type(row.result) is not bytes or row.checksum(self.maker.number) != checksum:
                raise ValueError(_DAMAGED.format(self._path))
            return row
        return None

    def find_calls(self, item: bytes, copy: int) -> tuple[list[Call], Failures]:
        """A call that is damaged is left out, and so is sent again."""
        rows = self.query(_FIND_CALLS, (item, copy)) if self._has_calls else []
        stored = ((Call(item, copy, *fields), checksum) for *fields, checksum in rows)
        calls = [call for call, checksum in stored if call.checksum() == checksum]
        if calls and (failures := self.query(_FIND_FAILURES, (item, copy))):
            return calls, Failures(item, copy, *failures[0])
        return calls, Failures(item, copy)

    def write(self, changes: Sequence[Change]) -> None:
        """Once this returns, they outlive the process. Statements are few, as each waits for the GIL."""
        for change in changes:
            if isinstance(change, Maker):
                schema.write_maker(self.query, change)
        self._insert("calls", [(*it, it.checksum()) for it in changes if isinstance(it, Call)])
        self._insert("failures", [it for it in changes if isinstance(it, Failures)])
        self._insert("results", [it.columns(self.maker.number) for it in changes if isinstance(it, Row)])

    def forget(self, items: Sequence[bytes]) -> None:
        """The calls go first. Or a kill could leave an item to be answered from the file again."""
        for start in range(0, len(items), ROWS_PER_WRITE):
            some = items[start : start + ROWS_PER_WRITE]
            is_among = f"item IN ({','.join('?' * len(some))})"
            self.query(f"DELETE FROM calls WHERE {is_among}", some)
            self.query(f"DELETE FROM failures WHERE {is_among}", some)
            self.query(f"DELETE FROM results WHERE maker IN (SELECT maker FROM makers) AND {is_among}", some)

    def query(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        try:
            return holding(self._lock, lambda: self._db.execute(statement, values).fetchall())
        except _SQLITE_ERRORS as error:
            raise _explain(error, self._path) from error

    def close(self) -> None:
        holding(self._lock, self._db.close)

    def _insert(self, table: str, rows: Sequence[tuple[Any, ...]]) -> None:
        if rows:
            places = ",".join([f"({','.join('?' * len(rows[0]))})"] * len(rows))
            self.query(f"INSERT OR REPLACE INTO {table} VALUES {places}", [it for row in rows for it in row])

    # Opening

    def _check_without_writing(self) -> None:
        """Closing a connection that may write folds SQLite's log into the file, even one that we refuse."""
        try:
            with closing(_connect(self._path, "ro")) as reader:
                makers = self._read_makers(reader)
                self._check_pages(reader)
                self._choose(makers)
        except sqlite3.OperationalError as error:
            if "I/O error" not in str(error):  # A reader needs shared memory, which not every disk has.
                raise

    def _take_over(self, was_left_open: bool, checks_pages: bool) -> None:
        """Lock the file, check it or set it up, and bring it to the present format."""
        db = self._db
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("BEGIN EXCLUSIVE")
        size = os.path.getsize(self._path)
        if size == 0:
            with suppress(OSError):  # Some file systems have no modes.
                os.chmod(self._path, 0o600)  # The user may have made the empty file.
            schema.migrate(db, 0)
        makers = self._read_makers(db)
        if size and not was_left_open:
            # SQLite would read the missing end of a page as zeros.
            if size < _pragma(db, "page_count") * _pragma(db, "page_size"):
                raise ValueError(_DAMAGED.format(self._path))
            if checks_pages:
                self._check_pages(db)
        schema.migrate(db, _pragma(db, "user_version"))
        self.maker = self._choose(makers)
        db.execute("COMMIT")
        with suppress(OSError):
            os.remove(self._path + "-shm")  # Readers leave it behind, and the lock shows that none is left.
        db.executescript(_SETTINGS)

    def _read_makers(self, db: sqlite3.Connection) -> list[Maker]:
        """It first checks that the file is a journal, in a format that this release knows."""
        if _pragma(db, "application_id") != APPLICATION_ID:
            raise ValueError(_FOREIGN.format(self._path))
        if (version := _pragma(db, "user_version")) > VERSION:
            raise ValueError(
                f"the journal {self._path!r} has format version {version}, and this release of taskqueue "
                f"reads up to version {VERSION}: use the later release that wrote it, or another path"
            )
        about: dict[str, str] = dict(db.execute("SELECT name, value FROM about"))
        if "created" not in about:
            raise ValueError(_DAMAGED.format(self._path))
        self.created = about["created"]
        self.home = about.get("module", "__main__")
        return schema.read_makers(db, version)

    def _check_pages(self, db: sqlite3.Connection) -> None:
        if db.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
            raise ValueError(_DAMAGED.format(self._path))


def _prepare_file(path: str) -> None:
    """It never opens a file that exists: closing that would drop the locks that this process has on it."""
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except FileExistsError:
        if not os.path.isfile(path):
            raise ValueError(_FOREIGN.format(path)) from None
    except OSError as error:
        raise OSError(
            error.errno,
            f"the journal {path!r} cannot be made ({error.strerror}): "
            "give journal= a path in a folder that exists and can be written",
        ) from None
    for name, what in ((path, "it"), (os.path.dirname(path), "its folder")):
        if not os.access(name, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
            raise OSError(
                errno.EACCES,
                f"the journal {path!r} cannot be used, as {what} is read-only: "
                "allow writing, or move the journal",
            )


def _connect(path: str, mode: str) -> sqlite3.Connection:
    location = Path(path).as_uri().removeprefix("file:")
    # SQLite takes no host in a URI, so the server of a Windows share must be part of the path.
    address = f"file:{'' if location.startswith('///') else '//'}{location}?mode={mode}"
    return sqlite3.connect(
        address,
        uri=True,
        timeout=_LOCK_PATIENCE,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=_CACHED_STATEMENTS,
    )


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchall()[0][0])


def _explain(error: Exception, path: str) -> Exception:
    """The error for the user. It goes by SQLite's own words, as Python 3.10 does not give its codes."""
    reason = str(error)
    if "is locked" in reason:
        return OSError(
            errno.EBUSY,
            f"the journal {path!r} is in use by another stream or program: "
            "wait for that to end, or give this job its own journal",
        )
    if "not a database" in reason:
        return ValueError(_FOREIGN.format(path))
    if re.search("malformed|no such|decode|unsupported file", reason):
        return ValueError(_DAMAGED.format(path))
    if "too big" in reason or isinstance(error, OverflowError):
        return ValueError(
            f"a result is too big for the journal {path!r}: write it to a file, and return the file's name"
        )
    return OSError(
        errno.ENOSPC if "is full" in reason else errno.EIO,
        f"the journal {path!r} cannot be written ({reason}). What it holds is safe: see that its disk and "
        "the temporary folder are not full, and run the job again",
    )
