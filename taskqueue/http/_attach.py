"""Tying a client or a host to a queue. Each library's classes are wrapped once, and serve both."""

import sys
from collections.abc import Callable, Hashable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from ._imports import when_imported
from ._request import Attachment, Queue
from ._wanted import CLIENTS_FIELD, Pattern, add_host, drop_those_gone

# The module that a library's classes are in, and the file of `_clients` that wraps them.
_LIBRARIES = {
    "httpx": "httpx",
    "httpx2": "httpx",
    "requests": "requests",
    "aiohttp": "aiohttp",
    "urllib3": "urllib3",
    "urllib.request": "urllib",
    "httplib2": "httplib2",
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


def attach(queue: Queue, target: object, key: Callable[[Any], Hashable] | None) -> None:
    if isinstance(target, str):
        pattern = Pattern(target)
        _wrap(*_LIBRARIES)
        queue._engine.after_winding_up.add(drop_those_gone)
        add_host(pattern, Attachment(queue, key))
        return
    for client in (target, getattr(target, "_client", None)):  # An SDK's client holds the real one.
        for (package, name), libraries in _CLIENTS.items():
            if isinstance(client, getattr(sys.modules.get(package), name, ())):
                _wrap(*libraries)
                _attach_client(queue, client, package, key)
                return
    what = f"the class {target.__name__}" if isinstance(target, type) else f"a {type(target).__name__}"
    raise TypeError(
        "attach() takes an httpx or httpx2 Client or AsyncClient, a requests Session, an aiohttp "
        f"ClientSession, or an openai or anthropic client, not {what}. For any other library, attach the "
        "host that it calls, as in queue.attach('api.github.com')"
    )


def _attach_client(queue: Queue, client: Any, package: str, key: Callable[[Any], Hashable] | None) -> None:
    attachment = vars(client).get(CLIENTS_FIELD)
    if package == "requests":
        _file("requests").attach(client)
    if attachment is None or attachment.queue is not queue:
        vars(client)[CLIENTS_FIELD] = Attachment(queue, key)


def _wrap(*libraries: str) -> None:
    for library in libraries:
        when_imported(library, partial(_wrap_module, _LIBRARIES[library]))


def _wrap_module(file: str, module: ModuleType) -> None:
    _file(file).wrap(module)


def _file(name: str) -> ModuleType:
    return import_module(f"._clients.{name}", __package__)
