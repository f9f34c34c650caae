"""A SQLite file as a store. Only a hub's threads open it, so nothing else ever waits for its lock."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from .._shared.store import TIMEOUT, Script, SharedRateError, Unreachable
from . import _tables
from ._concurrency import lease
from ._rate import reserve
from ._tables import APPLICATION_ID, VERSION, Tables

T = TypeVar("T")

_STEPS = {"rate": reserve, "concurrency": lease}
_TRY_LOCK_EVERY = 0.0005  # SQLite's own waits grow to 100 ms, which would starve the unlucky.
_LISTEN_EVERY = 0.005
_STEPS_PER_CHECKPOINT = 200
_MAY_PASS = ("is full", "I/O error", "locking protocol")

# A child must not inherit an open connection: SQLite would take the parent's locks for its own.
_in_use = threading.RLock()
_connections: set["_Connection"] = set()


class File:
    may_stay_silent = False

    def __init__(self, path: object) -> None:
        if path is not None and not (isinstance(path, str | os.PathLike) and os.fspath(path)):
            raise TypeError(f"path must be that of a file, such as 'limits.db', or left out, not {path!r}")
        self._is_default = path is None
        # Not a folder that an environment variable names, as cron and a shell would then disagree.
        self.address = os.path.realpath(os.path.expanduser(path or "~/.taskqueue/limits.db"))
        self.title = f"The file of shared limits {self.address!r}"

    def connect(self) -> "_Connection":
        return _Connection(self.address, self._is_default)


class _Connection:
    def __init__(self, path: str, makes_folder: bool) -> None:
        self._path = path
        self._makes_folder = makes_folder
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None  # That of the file which is open.
        self._steps = 0

    def run(self, script: Script, keys: list[str], ask: dict[str, Any]) -> Any:
        def step(db: sqlite3.Connection) -> Any:
            db.execute("BEGIN IMMEDIATE")
            answer = _STEPS[script](Tables(db), keys, ask)
            db.execute("COMMIT")
            return answer

        if self._steps % _STEPS_PER_CHECKPOINT == 0:
            self._attempt(self._checkpoint)
        self._steps += 1
        return self._attempt(step)

    def _checkpoint(self, db: sqlite3.Connection) -> None:
        """Fold the log into the file, while the lock keeps all writers out.

        Before 3.51.3, SQLite can lose a commit that restarts the log during another process's checkpoint.
        Its own checkpoints are made without the lock, so they are turned off.
        """
        db.execute("BEGIN IMMEDIATE")
        with closing(sqlite3.connect(self._path, timeout=0)) as other:
            other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        db.execute("ROLLBACK")

    def listen(self, bell: str, hear: Callable[[str], None], goes_on: Callable[[], bool]) -> None:
        heard_until = 0.0
        while goes_on():
            for id, at in self._attempt(partial(_tables.rings_since, bell=bell, heard_until=heard_until)):
                heard_until = max(heard_until, at)
                hear(id)
            time.sleep(_LISTEN_EVERY)

    def close(self) -> None:
        with _in_use:
            self.disconnect()

    def disconnect(self) -> None:
        _connections.discard(self)
        if self._db is not None:
            self._db.close()
            self._db = None

    def _attempt(self, action: Callable[[sqlite3.Connection], T]) -> T:
        give_up_at = time.monotonic() + TIMEOUT
        while True:
            with _in_use:
                try:
                    # If the file was deleted, all must meet in the new one.
                    if self._inode != _inode_of(self._path):
                        self.disconnect()
                    return action(self._db or self._open())
                except (sqlite3.Error, OSError, ValueError, LookupError, TypeError) as error:
                    is_locked = "is locked" in str(error)
                    if not is_locked or (self._db is not None and self._db.in_transaction):
                        self.disconnect()
                    if not is_locked:
                        raise self._explain(error) from error
            if time.monotonic() > give_up_at:
                raise Unreachable("another process holds its lock, and may have been stopped")
            time.sleep(_TRY_LOCK_EVERY)

    def _open(self) -> sqlite3.Connection:
        if self._makes_folder:
            Path(self._path).parent.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileExistsError):  # Closing a file that exists would drop this process's locks on it.
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        self._inode = _inode_of(self._path)
        db = sqlite3.connect(self._path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            self._check_or_set_up(db)
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA wal_autocheckpoint = 0")
        except BaseException:
            db.close()
            raise
        self._db = db
        _connections.add(self)
        return db

    def _check_or_set_up(self, db: sqlite3.Connection) -> None:
        db.execute("BEGIN IMMEDIATE")
        [(owner, version)] = db.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchall()
        if os.path.getsize(self._path) == 0:
            # The users of a file that was deleted may still have this open.
            with suppress(FileNotFoundError):
                os.remove(self._path + "-shm")
            _tables.set_up(db)
        elif owner != APPLICATION_ID:
            raise self._foreign()
        elif version > VERSION:
            raise SharedRateError(
                f"the file of shared limits {self._path!r} has format version {version}, and this release of "
                f"taskqueue reads up to version {VERSION}: use the later release, or another path="
            )
        db.execute("COMMIT")

    def _explain(self, error: Exception) -> Exception:
        """Goes by SQLite's own words, as Python 3.10 does not give its codes."""
        reason = str(error)
        if "not a database" in reason:
            return self._foreign()
        if "No space" in reason or any(sign in reason for sign in _MAY_PASS):
            return Unreachable(reason)
        file = f"the file of shared limits {self._path!r}"
        if isinstance(error, FileNotFoundError):
            return SharedRateError(f"{file} cannot be opened: make its folder, or give another path=")
        if isinstance(error, OSError) or "unable to open" in reason or "readonly" in reason:
            return SharedRateError(f"{file} cannot be opened ({reason}): give a path= that can be written")
        return SharedRateError(f"{file} is damaged ({reason}): stop the programs that use it, and delete it")

    def _foreign(self) -> SharedRateError:
        return SharedRateError(
            f"{self._path!r} is not a file of shared limits, and was left as it is: give another path="
        )


def _inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None


def _disconnect_all() -> None:
    _in_use.acquire()
    for connection in list(_connections):
        connection.disconnect()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_disconnect_all, after_in_parent=_in_use.release, after_in_child=_in_use.release
    )
