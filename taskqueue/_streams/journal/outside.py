"""What a function reads from outside its program: files, and modules that it imports only when it runs."""

import hashlib
import os
import stat
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from .own_code import OwnCode

MOST_BYTES = 1024 * 1024
_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_SQLITE = b"SQLite format 3\0"
_DATABASE_LOGS = ("-wal", "-journal")

Stamp = tuple[int, int]  # A file's size, and when it was last written.


def stamp_of(path: str | Path) -> Stamp | None:
    """None unless it is a regular file. Any text may be given."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def content_of(path: str | Path) -> str | None:
    """A digest of a file. A database is not opened, as closing it would drop this process's locks on it."""
    if str(path).endswith(_DATABASE_SUFFIXES) or any(stamp_of(f"{path}{log}") for log in _DATABASE_LOGS):
        return None
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            if file.peek().startswith(_SQLITE):  # Such as a journal, which every run writes.
                return None
            while piece := file.read(MOST_BYTES):
                digest.update(piece)
    except OSError:
        return None
    return digest.hexdigest()[:32]


def state_of(path: Path) -> str:
    """What is stored of an item's file. It is empty if there is no such file."""
    stamp = stamp_of(path)
    return "" if stamp is None else f"{stamp[0]} {stamp[1]} {content_of(path)}"


def has_changed(path: Path, state: str) -> bool:
    """A copy of a file is the same file. A large one is read only if it has been written since."""
    stamp = stamp_of(path)
    if not state or stamp is None:
        return False
    size, written_at, content = state.split()
    is_untouched = stamp == (int(size), int(written_at))
    if content == "None":
        return not is_untouched
    return not (is_untouched and stamp[0] > MOST_BYTES) and content_of(path) != content


def own_module(name: str, own_code: OwnCode) -> ModuleType | None:
    """Import a module if it is the user's. A library's is left alone, as that may be slow or optional."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        spec = find_spec(package)
        place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
        if not place or not os.path.exists(place) or not own_code.has_place(package, place):
            return None
    elif not own_code.has(sys.modules[package]):
        return None
    return import_module(name)
