"""The journal's SQLite file: opening it safely, and reading and writing the results of one maker."""

import errno
import os
import sqlite3
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..._support.compat import holding
from . import schema
from .changes import Maker
from .copies import Copies
from .schema import APPLICATION_ID, VERSION, Call, Damaged, Failures, Row

ROWS_PER_WRITE = 120  # Old releases of SQLite take at most 999 parameters in a statement.
_LOCK_PATIENCE = 1.0  # A process that was just killed, or a stream just left, may still be letting go.
# A connection keeps the file locked until its last statement is freed. Free-threaded Python may leave that
# to the thread that made the statement, which can be idle for good.
_CACHED_STATEMENTS = 0 if sysconfig.get_config_var("Py_GIL_DISABLED") else 128
_FIND = "SELECT encoding, result, file, checksum FROM results WHERE maker = ? AND item = ? AND copy = ?"
_CALL_TYPES = (bytes, int, bytes, int, bytes, str, bytes)

Change = Row | Call | Failures | Maker
# It is given the file's makers. It gives the one to use, and whether that is another function than last time.
Choose = Callable[[list[Maker]], tuple[Maker, bool]]


def path_of(given: object) -> str:
    if not isinstance(given, str | bytes | os.PathLike) or not os.fspath(given):
        raise TypeError(f"journal must be the path of a file, such as 'results.db', not {given!r}")
    return os.path.realpath(os.path.expanduser(os.fsdecode(given)))


class Store:
    """An open journal, locked against every other user until `close`. Any thread may call it.

    Its methods raise `ValueError` for a file that will never do, and `OSError` for trouble that may pass.
    """

    def __init__(self, path: str, choose: Choose | None = None, home: str | None = None) -> None:
        """Args:
        choose: For a stream. It may raise. Without it, the maker is the latest one that has results.
        home: The module of the stream's function.
        """
        self._path = path
        self._choose = choose
        self._lock = threading.RLock()
        self._prepare_file()
        with self._explaining():
            # A crash leaves SQLite's log beside the file. If the file was then deleted, SQLite drops the log.
            was_left_open = os.path.exists(path + "-wal") and os.path.getsize(path) > 0
            if was_left_open:
                self._check_without_writing()
            self._db = self._connect("rw")
            try:
                self._take_over(was_left_open, home)
            except BaseException:
                self._db.close()
                raise

    def count(self) -> int:
        return int(self._query("SELECT count(*) FROM results WHERE maker = ?", (self.maker.number,))[0][0])

    def count_copy(self, item: bytes, content: bytes) -> int:
        """Which copy of the item this is, from 1. All its copies must have the same `content`."""
        return self._copies.count(item, content)

    def find(self, item: bytes, copy: int) -> Row | None:
        for *fields, checksum in self._query(_FIND, (self.maker.number, item, copy)):
            row = Row(item, copy, *fields)
            if type(row.result) is not bytes or row.checksum(self.maker.number) != checksum:
                raise self._damaged()
            return row
        return None

    def find_calls(self, item: bytes, copy: int) -> tuple[list[Call], Failures | None]:
        """A call that is damaged is left out, and so is sent again."""
        calls = []
        key = item, copy
        rows = self._query("SELECT * FROM calls WHERE item = ? AND copy = ?", key) if self._has_calls else ()
        for *fields, checksum in rows:
            call = Call(*fields)
            if tuple(map(type, call)) == _CALL_TYPES and call[:2] == key and call.checksum() == checksum:
                calls.append(call)
        for fields in self._query("SELECT * FROM failures WHERE item = ? AND copy = ?", key) if calls else ():
            failures = Failures(*fields)
            if type(failures.times) is int and type(failures.rejected) is bytes:
                return calls, failures
        return calls, None

    def write(self, changes: Sequence[Change]) -> None:
        """Once this returns, they outlive the process. Statements are few, as each waits for the GIL."""
        number = self.maker.number
        calls = []
        failures = []
        results = []
        for change in changes:
            if isinstance(change, Row):
                results.append((number, *change[:4], change.checksum(number), change.file))
            elif isinstance(change, Call):
                calls.append((*change, change.checksum()))
            elif isinstance(change, Failures):
                failures.append(change)
            else:
                with self._explaining():
                    holding(self._lock, partial(schema.write_maker, self._db, change))
        self._insert("calls", calls)
        self._insert("failures", failures)
        self._insert("results", results)

    def forget(self, items: Sequence[bytes]) -> None:
        """The calls go first. Or a kill could leave an item to be answered from the file again."""
        for start in range(0, len(items), ROWS_PER_WRITE):
            some = items[start : start + ROWS_PER_WRITE]
            is_among = f"item IN ({','.join('?' * len(some))})"
            self._query(f"DELETE FROM calls WHERE {is_among}", some)
            self._query(f"DELETE FROM failures WHERE {is_among}", some)
            self._query(f"DELETE FROM results WHERE maker IN (SELECT maker FROM makers) AND {is_among}", some)

    def close(self) -> None:
        holding(self._lock, self._db.close)

    def _insert(self, table: str, rows: Sequence[tuple[Any, ...]]) -> None:
        if rows:
            places = ",".join([f"({','.join('?' * len(rows[0]))})"] * len(rows))
            self._query(f"INSERT OR REPLACE INTO {table} VALUES {places}", [it for row in rows for it in row])

    def _query(self, statement: str, values: Sequence[Any]) -> list[Any]:
        try:
            return holding(self._lock, lambda: self._db.execute(statement, values).fetchall())
        except (sqlite3.Error, OverflowError) as error:
            raise self._explain(error) from error

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, Damaged, UnicodeDecodeError) as error:
            raise self._explain(error) from error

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
        location = Path(self._path).as_uri().removeprefix("file:")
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

    def _check_without_writing(self) -> None:
        """Closing a connection that may write folds SQLite's log into the file, even one that we refuse."""
        try:
            with closing(self._connect("ro")) as reader:
                makers = self._check_identity(reader)
                self._check_pages(reader)
                if self._choose is not None:
                    self._choose(makers)
        except sqlite3.OperationalError as error:
            if "I/O error" not in str(error):  # A reader needs shared memory, which not every disk has.
                raise

    def _take_over(self, was_left_open: bool, home: str | None) -> None:
        """Lock the file, and check it or set it up."""
        db = self._db
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("BEGIN EXCLUSIVE")
        size = os.path.getsize(self._path)
        if size == 0:
            with suppress(OSError):  # Some file systems have no modes.
                os.chmod(self._path, 0o600)  # The user may have made the empty file.
            schema.set_up(db)
        makers = self._check_identity(db)
        if size and not was_left_open:
            if size < _pragma(db, "page_count") * _pragma(db, "page_size"):
                raise self._damaged()  # SQLite would read the missing end of a page as zeros.
            if self._choose is not None:  # It reads the whole file, which is too slow for each `Journal.get`.
                self._check_pages(db)
        schema.migrate(db, _pragma(db, "user_version"))
        if self._choose is None:
            self.maker = next((it for it in makers if it.has_results), Maker(0, {}))
        else:
            self._begin_run(*self._choose(makers), home)
        db.execute("COMMIT")
        with suppress(OSError):
            os.remove(self._path + "-shm")  # Readers leave it behind, and the lock shows that none is left.
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")  # A power cut may lose the last rows, but never the file.
        db.execute("PRAGMA checkpoint_fullfsync = ON")  # On macOS, a plain sync does not reach the disk.
        db.execute("PRAGMA temp_store = FILE")
        db.execute("PRAGMA temp.journal_mode = OFF")
        db.execute("PRAGMA wal_autocheckpoint = 4000")  # Pages. Each checkpoint waits for the disk.
        if self._choose is not None:
            self._copies = Copies(self._query)

    def _begin_run(self, maker: Maker, has_changed: bool, home: str | None) -> None:
        db = self._db
        maker.number = maker.number or schema.unused_number(db)
        schema.write_maker(db, maker)
        db.execute("INSERT OR REPLACE INTO about VALUES ('module', ?)", (home,))
        if has_changed:  # The answers that the old function rejected may suit this one.
            db.execute("DELETE FROM failures")
        self.maker = maker
        self.home = str(home)
        self.size = self.count()
        self._has_calls = bool(self._query("SELECT 1 FROM calls LIMIT 1", ()))

    def _check_identity(self, db: sqlite3.Connection) -> list[Maker]:
        if _pragma(db, "application_id") != APPLICATION_ID:
            raise self._foreign()
        if (version := _pragma(db, "user_version")) > VERSION:
            raise ValueError(
                f"the journal {self._path!r} has format version {version}, and this release of taskqueue "
                f"reads up to version {VERSION}: use the later release that wrote it, or another path"
            )
        about: dict[str, str] = dict(db.execute("SELECT name, value FROM about"))
        if "created" not in about:
            raise self._damaged()
        self.created = about["created"]
        self.home = about.get("module", "__main__")
        return schema.read_makers(db, version)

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
        is_garbled = any(
            sign in reason for sign in ("malformed", "no such", "not decode", "unsupported file")
        )
        if is_garbled or isinstance(error, Damaged | UnicodeDecodeError):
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
