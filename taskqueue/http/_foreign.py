"""Looking at the objects of clients that are never imported."""

from typing import Any

CLIENTS = frozenset(
    {"urllib", "urllib3", "requests", "httpx", "httpx2", "aiohttp", "openai", "anthropic", "botocore"}
)


def attribute(thing: object, *path: str) -> Any:
    """Follow a path of attributes, giving None where it ends early."""
    try:
        for name in path:
            thing = getattr(thing, name, None)
    except Exception:  # Properties raise: httpx's `request` does when there is none.
        return None
    return thing


def package_of(module: object) -> str:
    """The top-level package of a module name."""
    return str(module).partition(".")[0]


def lineage(thing: object) -> list[str]:
    """The class of `thing` and its bases, nearest first, as "package.Class". httpx2 counts as httpx."""
    return [
        f"{package_of(cls.__module__)}.{cls.__name__}".replace("httpx2.", "httpx.")
        for cls in type(thing).__mro__
    ]
