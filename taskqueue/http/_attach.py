"""Tying a client or a host to a queue. Each library's classes are wrapped once, and serve both."""

import sys
from collections.abc import Callable, Hashable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from .._support.log import logger
from ._attachment import Attachment
from ._foreign import host_of
from ._imports import when_imported
from ._wanted import CLIENTS_FIELD, Pattern, add_host, others_with

# The module that a library's classes are in, and the file of `_clients` that wraps them.
_LIBRARIES = {
    "httpx": "httpx",
    "httpx2": "httpx",
    "requests": "requests",
    "aiohttp": "aiohttp",
    "urllib3": "urllib3",
    "urllib.request": "urllib",
    "httplib2": "httplib2",
    "http.client": "unwrapped",
    "botocore.endpoint": "botocore",
    "aiobotocore.endpoint": "botocore",
    "openai._base_client": "openai",
    "anthropic._base_client": "openai",
}
_SDKS = ("openai._base_client", "anthropic._base_client")
# For each kind of client, the libraries that its requests go through.
_CLIENTS = {
    ("httpx", "Client"): ("httpx", *_SDKS),
    ("httpx", "AsyncClient"): ("httpx", *_SDKS),
    ("httpx2", "Client"): ("httpx2", *_SDKS),
    ("httpx2", "AsyncClient"): ("httpx2", *_SDKS),
    ("requests", "Session"): ("requests", "urllib3"),
    ("aiohttp", "ClientSession"): ("aiohttp",),
}
_left_alone: set[str] = set()  # The libraries that the log has warned of.


def attach(queue: Any, target: object, key: Callable[[Any], Hashable] | None) -> None:
    if isinstance(target, str) or host_of(target):  # Clients have classes of their own for URLs.
        pattern = Pattern(str(target))
        _wrap(*_LIBRARIES)
        _warn_of_lost_limits(queue, pattern)
        add_host(pattern, Attachment(queue, key))
        return
    for client in (target, getattr(target, "_client", None)):  # An SDK's client holds the real one.
        for (package, name), libraries in _CLIENTS.items():
            if isinstance(client, getattr(sys.modules.get(package), name, ())):
                _wrap(*libraries)
                if package == "requests":
                    _file(package).attach(client)
                vars(client)[CLIENTS_FIELD] = Attachment(queue, key)
                return
    what = f"the class {target.__name__}" if isinstance(target, type) else f"a {type(target).__name__}"
    raise TypeError(
        "attach() takes an httpx or httpx2 Client or AsyncClient, a requests Session, an aiohttp "
        f"ClientSession, or an openai or anthropic client, not {what}. For any other library, attach the "
        "host that it calls, as in queue.attach('api.github.com')"
    )


def _warn_of_lost_limits(queue: Any, pattern: Pattern) -> None:
    others = {it.queue for it in others_with(pattern) if not it.has_ended()}
    for other in others - {queue}:
        settings = other._engine.settings
        limits = (*settings.rates, settings.cap)
        has_given_limit = settings.per_key or any(
            it and not getattr(it, "is_automatic", False) for it in limits
        )
        if has_given_limit:
            message = "%r has attached %s, so the limits that %r was given no longer hold there"
            logger.warning(message, queue.name, pattern.name + pattern.port, other.name)


def wrap_all() -> None:
    """Wrap each library now, or else when it is imported. One that cannot be wrapped is left alone."""
    for library, file in _LIBRARIES.items():
        when_imported(library, partial(_wrap_or_warn, file))


def _wrap(*libraries: str) -> None:
    """For `attach`, which must not pretend to carry the requests of a library that it cannot wrap."""
    for library in libraries:
        if library in sys.modules:
            _file(_LIBRARIES[library]).wrap(sys.modules[library])


def _wrap_or_warn(file: str, module: ModuleType) -> None:
    try:
        _file(file).wrap(module)
    except (RuntimeError, ImportError, AttributeError) as error:
        if module.__name__ not in _left_alone:
            _left_alone.add(module.__name__)
            logger.warning("the requests of %s are not carried: %s", module.__name__, error)


def _file(name: str) -> ModuleType:
    return import_module(f"._clients.{name}", __package__)
