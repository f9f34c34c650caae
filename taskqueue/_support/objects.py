"""Careful looks at the objects of users and of their libraries, which may raise at any touch."""

from contextlib import suppress
from inspect import iscoroutinefunction
from typing import Any


def attribute(thing: object, *path: str) -> Any:
    """Follow a path of attributes, giving None where it ends early."""
    try:
        for name in path:
            thing = getattr(thing, name, None)
    except Exception:  # Properties raise: httpx's `request` does when there is none.
        return None
    return thing


def is_async_file(file: object) -> bool:
    """Such as one of aiofiles or anyio. Where it stands cannot be asked without its event loop."""
    return iscoroutinefunction(attribute(file, "tell"))


def position_of(file: Any) -> int | None:
    """Where a file stands, if it can be put back there."""
    try:
        return int(file.tell()) if not is_async_file(file) and file.seekable() else None
    except (AttributeError, OSError, ValueError):
        return None


def seek_back(file: Any, position: int | None) -> bool:
    if position is not None:
        with suppress(OSError, ValueError):
            file.seek(position)
            return True
    return False
