"""Which queue, if any, carries a request.

That is the queue to which its client is attached, or else the latest to have attached its host, or else the
`http_queue` of the task that makes it, if nothing is attached to that one.
"""

import re
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Protocol
from urllib.parse import urlsplit

from .._runners.running import enclosing, get_running
from . import _seen
from ._clients.exchange import Carrier
from ._foreign import host_of

CLIENTS_FIELD = "_taskqueue_attachment"
_HOST = re.compile(r"([a-z0-9_*.-]{1,255}|\[[0-9a-f:.]{2,60}\])(:\d{1,5})?")

# While a request is out: its host and library. One library may send through another, which must let it pass.
CARRIED: ContextVar[list[tuple[str | None, str]] | None] = ContextVar("taskqueue.carried", default=None)


class HostCarrier(Carrier, Hashable, Protocol):
    def has_ended(self) -> bool:
        """Whether its queue takes no more requests from this caller."""

    def is_gone(self) -> bool:
        """Whether it takes none from anybody."""


class Pattern:
    """A host with no port stands for all its ports. A URL stands for its own port alone."""

    def __init__(self, given: str) -> None:
        text = given.strip()
        self.is_for_one_port = "://" in text
        parts = urlsplit(text if self.is_for_one_port else f"//{text}")
        address = parts.netloc.rpartition("@")[2].lower()
        match = _HOST.fullmatch(address if address.isascii() else address.encode("idna").decode())
        if match is None or parts.scheme not in ("", "http", "https") or not _can_exist(match):
            raise ValueError(
                "attach() takes a host such as 'api.github.com', 'localhost:8000' or '*.amazonaws.com', "
                "or an http or https URL"
            )
        self.name = match[1].rstrip(".")
        self.is_for_one_port |= match[2] is not None
        usual_ports = {"http": (":80",), "https": (":443",), "": (":80", ":443")}[parts.scheme]
        self.port = "" if match[2] is None or match[2] in usual_ports else match[2]

    def covers(self, host: str) -> bool:
        match = _HOST.fullmatch(host.lower())
        if match is None or (self.is_for_one_port and self.port != (match[2] or "")):
            return False
        name = match[1].rstrip(".")
        return fnmatchcase(name, self.name) if "*" in self.name else name == self.name


def _can_exist(host: re.Match[str]) -> bool:
    name, port = host.groups(":80")
    return all(name.removesuffix(".").split(".")) and 0 < int(port[1:]) < 2**16


OnRequest = Callable[[Any, Any, str, Carrier | None], Carrier | None]
_Hosts = tuple[tuple[Pattern, HostCarrier], ...]

# The latest first. It has no lock, as a finaliser that sends a request may come in at any point.
_hosts: list[tuple[Pattern, HostCarrier]] = []


# The `http_queue`s that have not ended, by their `Attempts`. Each has a function that is told of its tasks'
# requests. It is given the `Attempts`, the attempt, the host and the carrier so far, and returns the carrier.
_live_queues: "weakref.WeakKeyDictionary[Any, OnRequest]" = weakref.WeakKeyDictionary()


def watch_tasks(attempts: Any, on_request: OnRequest) -> None:
    _live_queues[attempts] = on_request


def stop_watching_tasks(attempts: Any) -> None:
    _live_queues.pop(attempts, None)


def others_with(pattern: Pattern) -> list[HostCarrier]:
    """The carriers that have been given any of the same hosts."""
    mine = pattern.name + pattern.port
    return [it for other, it in _hosts if other.covers(mine) or pattern.covers(other.name + other.port)]


def add_host(pattern: Pattern, carrier: HostCarrier) -> None:
    _hosts.insert(0, (pattern, carrier))
    drop_those_gone()


def drop_those_gone() -> None:
    for entry in _hosts.copy():
        if entry[1].is_gone():
            with suppress(ValueError):
                _hosts.remove(entry)
    _carriers_for.cache_clear()


@lru_cache(maxsize=1024)
def _carriers_for(host: str, hosts: _Hosts) -> tuple[HostCarrier, ...]:
    return tuple(carrier for pattern, carrier in hosts if pattern.covers(host))


def may_be_wanted(client: object = None) -> bool:
    """A quick look, before a request's host is worked out."""
    return bool(_live_queues) or hasattr(client, CLIENTS_FIELD)


def carrier_for(host: str | None, client: Any = None) -> Carrier | None:
    """Every adapter asks this for each request, so it is also where the tasks around that hear of it."""
    carrier: Carrier | None = getattr(client, CLIENTS_FIELD, None)
    if host is None:
        return carrier
    if carrier is None and _hosts:
        carrier = next((it for it in _carriers_for(host, tuple(_hosts)) if not it.has_ended()), None)
    running = get_running()
    if running is None:
        _seen.note_ownerless(host)
        return carrier
    # A coroutine may outlive the task that has started it, as the siblings in a failed `gather` do.
    for attempts, attempt, _ in enclosing() or (running,):
        attempt.has_side_effects = True
        if on_request := _live_queues.get(attempts):
            carrier = on_request(attempts, attempt, host, carrier)
        if carrier is None:  # It may go to a backup, and no queue will learn how it went.
            attempt.unanswered = None
    return carrier


def is_carried(host: str | None, library: str) -> bool:
    """Whether a library above this one has taken the request through a queue. That holds for one request."""
    carried = CARRIED.get()
    if not carried or carried[0][0] != host or carried[0][1] == library:
        return False
    carried.clear()
    return True


@lru_cache(maxsize=1024)
def host_at(scheme: str, name: str, port: int | None) -> str | None:
    name = f"[{name}]" if ":" in name and not name.startswith("[") else name
    return host_of(f"{scheme}://{name}:{port}" if port else f"{scheme}://{name}")
