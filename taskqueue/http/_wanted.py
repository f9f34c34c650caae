"""Which queue, if any, carries a request.

That is the queue to which its client is attached, or else the latest to have attached its host, or else the
`http_queue` of the task that makes it, if nothing is attached to that one.
"""

import re
import weakref
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from .._runners.running import enclosing, get_running
from . import _seen
from ._attachment import Attachment, carrier_in_task
from ._foreign import host_of
from ._request import CARRIED

CLIENTS_FIELD = "_taskqueue_attachment"
_HOST = re.compile(r"([a-z0-9_*.-]{1,255}|\[[0-9a-f:.]{2,60}\])(:\d{1,5})?")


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


# The latest first. It has no lock, as a finaliser that sends a request may come in at any point.
_hosts: list[tuple[Pattern, Attachment]] = []
# The `Attempts` of each `http_queue` that has not ended.
live_queues: "weakref.WeakSet[Any]" = weakref.WeakSet()


def others_with(pattern: Pattern) -> list[Attachment]:
    """The carriers that have been given any of the same hosts."""
    mine = pattern.name + pattern.port
    return [it for other, it in _hosts if other.covers(mine) or pattern.covers(other.name + other.port)]


def add_host(pattern: Pattern, carrier: Attachment) -> None:
    _hosts.insert(0, (pattern, carrier))
    drop_those_gone()


def drop_those_gone() -> None:
    for entry in _hosts.copy():
        if entry[1].is_gone():
            with suppress(ValueError):
                _hosts.remove(entry)
    _carriers_for.cache_clear()


@lru_cache(maxsize=1024)
def _carriers_for(host: str, hosts: tuple[tuple[Pattern, Attachment], ...]) -> tuple[Attachment, ...]:
    return tuple(carrier for pattern, carrier in hosts if pattern.covers(host))


def may_be_wanted(client: object = None) -> bool:
    """A quick look, before a request's host is worked out."""
    return bool(live_queues) or hasattr(client, CLIENTS_FIELD)


def carrier_for(host: str | None, client: Any = None, sent_by: str | None = None) -> Attachment | None:
    """Every adapter asks this for each request, so it is also where the tasks around that hear of it.

    Args:
        sent_by: The library that is about to send it. One that only asks ahead leaves this out.
    """
    carried = CARRIED.get()
    if sent_by and carried and carried[0] == host and carried[1] != sent_by:
        carried.clear()  # A library above has taken it through a queue. That holds for one request.
        return None
    carrier: Attachment | None = getattr(client, CLIENTS_FIELD, None)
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
        if attempts in live_queues:
            carrier = carrier_in_task(attempts.owner, attempt, host, carrier)
        if carrier is None:  # It may go to a backup, and no queue will learn how it went.
            attempt.unanswered = None
    if carrier is None:  # This may be another queue's block, on a thread that a task of ours has started.
        _seen.note_ownerless(host)
    return carrier


@lru_cache(maxsize=1024)
def host_at(scheme: str, name: str, port: int | None) -> str | None:
    name = f"[{name}]" if ":" in name and not name.startswith("[") else name
    return host_of(f"{scheme}://{name}:{port}" if port else f"{scheme}://{name}")
