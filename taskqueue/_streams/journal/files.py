"""The files that a function names, and those that are items: finding them, and telling if they changed."""

import hashlib
import os
import stat
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

_MOST_BYTES = 1024 * 1024
_MOST_STEPS = 3  # `Path("data") / "prompts" / "label.txt"` takes two to reach its folder.
_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_SQLITE = b"SQLite format 3\0"
_DATABASE_LOGS = ("-wal", "-journal")

Stamp = tuple[int, int]  # A file's size, and when it was last written.


class File(NamedTuple):
    path: Path
    stamp: Stamp
    content: str  # A digest.


def folders_to_search(homes: list[Path], texts: Collection[str]) -> list[Path]:
    """A file's name counts from the working folder, the code's own, or any that the texts lead to."""
    names = sorted({form for text in texts if text.strip("/.") for form in _forms_of(text)})
    folders = latest = list(dict.fromkeys([Path(), *homes]))
    for _ in range(_MOST_STEPS):
        inside = dict.fromkeys(filter(os.path.isdir, (base / name for base in latest for name in names)))
        latest = [folder for folder in inside if folder not in folders]
        folders = folders + latest
    return folders


def find(name: str, folders: list[Path]) -> Iterator[File]:
    """The files of that name that are small, and no database."""
    for path in dict.fromkeys(folder / form for form in _forms_of(name) for folder in folders):
        stamp = stamp_of(path)
        if stamp and stamp[0] < _MOST_BYTES and (content := content_of(path)):
            yield File(path.absolute(), stamp, content)


def _forms_of(name: str) -> list[str]:
    """A text that begins with a slash may be the end of a path, as in `f"{FOLDER}/prompt.txt"`."""
    return [os.path.expanduser(name) if name.startswith("~/") else name, name.lstrip("/")]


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
            while piece := file.read(_MOST_BYTES):
                digest.update(piece)
    except OSError:
        return None
    return digest.hexdigest()[:32]


def state_of(path: Path) -> str:
    """What is stored of an item's file. It is empty if there is none, as the item may name an output."""
    stamp = stamp_of(path)
    return "" if stamp is None else f"{stamp[0]} {stamp[1]} {content_of(path)}"


def has_changed(path: Path, state: str) -> bool:
    """A copy of a file is the same file. A large one is read only if it has been written since."""
    stamp = stamp_of(path)
    if not state or stamp is None:  # A file that was missing then, or is now, is no change.
        return False
    size, written_at, content = state.split()
    is_untouched = stamp == (int(size), int(written_at))
    if content == "None":
        return not is_untouched
    return not (is_untouched and stamp[0] > _MOST_BYTES) and content_of(path) != content
