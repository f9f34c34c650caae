"""Looking at the objects of clients that are never imported."""

import re

# These packages name their errors as httpx does.
_LIKE_HTTPX = dict.fromkeys(("httpx2", "httpcore", "httpcore2"), "httpx")
_ADDRESS = re.compile(r"(\w+)://(?:[^/?#]*@)?([\w.-]{1,255}|\[[\w:.%]{1,60}\])(:\d{1,5})?(?:[/?#]|$)")
_USUAL_PORTS = {"http": ":80", "https": ":443"}


def package_of(module: object) -> str:
    """The top-level package of a module name."""
    return str(module).partition(".")[0]


def lineage(thing: object) -> list[str]:
    """The class of `thing` and its bases, nearest first, as "package.Class"."""
    classes = ((package_of(cls.__module__), cls.__name__) for cls in type(thing).__mro__)
    return [f"{_LIKE_HTTPX.get(package, package)}.{name}" for package, name in classes]


def host_of(url: object) -> str | None:
    """The host of any client's URL, with its port if that is unusual, and never with a password."""
    if url is None:
        return None
    if type(netloc := getattr(url, "netloc", None)) is bytes:  # httpx has done the work.
        return netloc.decode() or None
    if not (match := _ADDRESS.match(str(url))):
        return None
    scheme, host, port = match.groups("")
    return host.lower() + ("" if port == _USUAL_PORTS.get(scheme) else port)
