"""A SQLite file as a store. Only a hub's threads open it, so nothing else ever waits for its lock."""

import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from .._shared.store import TIMEOUT, Script, SharedRateError, Store, Unreachable
from . import _tables
from ._concurrency import lease
from ._rate import reserve
from ._tables import APPLICATION_ID, VERSION, Tables

T = TypeVar("T")

_STEPS = {"rate": reserve, "concurrency": lease}
_TRY_LOCK_EVERY = 0.0005  # SQLite's own waits grow to 100 ms, which would starve the unlucky.
_LISTEN_EVERY = 0.005
_STEPS_PER_CHECKPOINT = 200
_SETTINGS = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA wal_autocheckpoint = 0;  -- `_checkpoint` says why.
"""
_TEMPORARY = re.compile("is full|No space|I/O error|locking protocol")
_NOT_WRITABLE = re.compile("unable to open|readonly")

# A child must not inherit an open connection: SQLite would take the parent's locks for its own.
_in_use = threading.RLock()
_connections: dict["_Connection", sqlite3.Connection] = {}  # Those that are open.


def store_in(path: object) -> Store:
    if path is not None and not (isinstance(path, str | os.PathLike) and os.fspath(path)):
        raise TypeError(f"path must be that of a file, such as 'limits.db', or left out, not {path!r}")
    # Not a folder that an environment variable names, as cron and a shell would then disagree.
    address = os.path.realpath(os.path.expanduser(path or "~/.taskqueue/limits.db"))
    connect = partial(_Connection, address, makes_folder=path is None)
    return Store("path", address, f"The file of shared limits {address!r}", connect)


class _Connection:
    def __init__(self, path: str, makes_folder: bool) -> None:
        self._path = path
        self._makes_folder = makes_folder
        self._inode: int | None = None  # That of the file, once it is open and ready.
        self._steps = 0

    def run(self, script: Script, keys: list[str], ask: dict[str, Any]) -> Any:
        def step(db: sqlite3.Connection) -> Any:
            db.execute("BEGIN IMMEDIATE")
            with db:  # It commits, or after an error rolls back.
                return _STEPS[script](Tables(db), keys, ask)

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
        with db, closing(sqlite3.connect(self._path, timeout=0)) as other:
            other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def listen(self, bell: str, hear: Callable[[str], None], goes_on: Callable[[], bool]) -> None:
        heard_until = 0.0
        while goes_on():
            for id, at in self._attempt(partial(_tables.rings_since, bell=bell, heard_until=heard_until)):
                heard_until = max(heard_until, at)
                hear(id)
            time.sleep(_LISTEN_EVERY)

    def close(self) -> None:
        """It is opened again by its next use."""
        with _in_use:
            self._inode = None
            if db := _connections.pop(self, None):
                db.close()

    def _attempt(self, action: Callable[[sqlite3.Connection], T]) -> T:
        give_up_at = time.monotonic() + TIMEOUT
        while time.monotonic() <= give_up_at:
            with _in_use:
                try:
                    # If the file was deleted, all must meet in the new one.
                    if self._inode != _inode_of(self._path):
                        self._open()
                    return action(_connections[self])
                except (sqlite3.Error, OSError, ValueError, LookupError, TypeError) as error:
                    if "is locked" not in str(error):
                        self.close()
                        raise self._explain(error) from error
            time.sleep(_TRY_LOCK_EVERY)
        raise Unreachable("another process holds its lock, and may have been stopped")

    def _open(self) -> None:
        self.close()
        if self._makes_folder:
            Path(self._path).parent.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileExistsError):  # Closing a file that exists would drop this process's locks on it.
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        inode = _inode_of(self._path)
        db = sqlite3.connect(self._path, timeout=0, isolation_level=None, check_same_thread=False)
        _connections[self] = db
        db.execute("BEGIN IMMEDIATE")
        with db:
            self._check_or_set_up(db)
        db.executescript(_SETTINGS)
        self._inode = inode

    def _check_or_set_up(self, db: sqlite3.Connection) -> None:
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

    def _explain(self, error: Exception) -> Exception:
        """Goes by SQLite's own words, as Python 3.10 does not give its codes."""
        reason = str(error)
        if "not a database" in reason:
            return self._foreign()
        if _TEMPORARY.search(reason):
            return Unreachable(reason)
        file = f"the file of shared limits {self._path!r}"
        if isinstance(error, FileNotFoundError):
            return SharedRateError(f"{file} cannot be opened: make its folder, or give another path=")
        if isinstance(error, OSError) or _NOT_WRITABLE.search(reason):
            return SharedRateError(f"{file} cannot be opened ({reason}): give a path= that can be written")
        return SharedRateError(f"{file} is damaged ({reason}): stop the programs that use it, and delete it")

    def _foreign(self) -> SharedRateError:
        return SharedRateError(
            f"{self._path!r} is not a file of shared limits, and was left as it is: give another path="
        )


def _inode_of(path: str) -> int:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return -1


def _close_all() -> None:
    _in_use.acquire()
    for connection in list(_connections):
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_all, after_in_parent=_in_use.release, after_in_child=_in_use.release)
