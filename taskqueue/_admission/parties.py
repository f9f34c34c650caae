"""Whose limit is it? One host may keep a limit for each credential, model or endpoint, or one for all.

A request passes two gates. Its host's has the limits that the user gave, and knows whether the server is
up. Its *party's* has all that is found or stated: a rate, quotas, waits and credit.

- Each credential and model is a party. A credential that has been seen only once may be a signature, which
  never recurs, so it shares the party of those that have none.
- A spent quota that names its resource binds only the endpoints that have stated it.
- When one endpoint is told to stop, another may try one call. If that is served, the endpoint gets a party
  of its own. If it is refused too, the host's endpoints are one from then on.

Tasks with no key, whose client is not attached, may call many hosts. One that fails at a host which few of
them call moves to a gate for that host, so that it holds up only its like.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from .._values.outcome import Outcome

LONG_STOP = 30.0  # Seconds. A shorter one is not worth a call that may be refused.
RECENT_REPLIES = 20
MOST_REMEMBERED = 10_000
ANY_OTHER_ENDPOINT = "*"

Key = TypeVar("Key")
Value = TypeVar("Value")


class Party(NamedTuple):
    credential: Hashable = None
    model: str | None = None
    endpoint: str | None = None  # Only once it has proved to have a limit of its own.


NOBODY = Party()


class Stop(NamedTuple):
    """An endpoint has been told to wait, or has spent its quota."""

    endpoint: str
    until: float
    resource: str | None  # The name that the quota gave for what it counts.


@dataclass(eq=False)
class Endpoints:
    """Those of one party."""

    served: dict[str, str | None] = field(default_factory=dict)  # With the resource that each last stated.
    apart: set[str] = field(default_factory=set)
    stop: Stop | None = None
    trial: object = None  # The ticket of the one call, while that is under way.

    def note_stop(self, now: float, stop: Stop) -> bool:
        """Returns whether it is news."""
        is_news = self.stop is None or self.stop.until <= now or self.stop.endpoint != stop.endpoint
        self.stop = stop
        self.apart.discard(ANY_OTHER_ENDPOINT)
        if stop.resource is None:
            self.served.pop(stop.endpoint, None)
        return is_news

    def name_for(self, now: float, endpoint: str) -> str | None:
        """That of the gate which its requests should pass in place of the party's, if any."""
        stop = self.stop
        if endpoint in self.apart:
            return endpoint
        if stop is None or stop.until <= now or endpoint == stop.endpoint:
            return None
        if stop.resource is None:
            return endpoint if endpoint in self.served else None
        resource = self.served.get(endpoint)
        return None if resource == stop.resource else resource or ANY_OTHER_ENDPOINT

    def needs_trial(self, name: str) -> bool:
        """Not if it is known to be apart, or is a resource that the server itself has named."""
        return name not in self.apart and (name == ANY_OTHER_ENDPOINT or name in self.served)

    def has_another(self, now: float) -> bool:
        """Whether an endpoint that has been serving could go on beside the one that is stopped."""
        return self.stop is not None and any(self.name_for(now, endpoint) for endpoint in self.served)


def stop_in(now: float, endpoint: str, outcome: Outcome) -> Stop | None:
    """What a reply says of its endpoint, if that may leave room for another."""
    spent = [it for it in outcome.quotas if it.remaining < 1 and it.reset and not it.is_bucket]
    seconds = max([outcome.wait or 0.0, *(quota.reset or 0.0 for quota in spent)])
    resource = next((quota.name for quota in spent if quota.is_named), None)
    if seconds > LONG_STOP or (seconds and resource):
        return Stop(endpoint, now + seconds, resource)
    return None


@dataclass(eq=False)
class Credentials:
    """Those that one host has seen."""

    seen: dict[Hashable, None] = field(default_factory=dict)
    are_endpoints_one: bool = False
    # A gate that was refused, and the latest serial number then, until any party is served.
    refused: tuple[object, int] | None = None

    def party_of(self, claimed: Party) -> Party:
        is_known = claimed.credential is None or claimed.credential in self.seen or not self.seen
        if claimed.credential is not None:
            remember(self.seen, claimed.credential, None)
        return claimed if is_known else Party(None, claimed.model)


class Hosts:
    """Those that the tasks with no key call, as far as their results show."""

    def __init__(self) -> None:
        self.served: dict[str | None, int] = {}  # How often. `None` stands for a success that showed no host.
        self._served_in_all = 0
        self._recent: deque[str | None] = deque(maxlen=RECENT_REPLIES)

    def note_reply(self, host: str | None) -> None:
        self._recent.append(host)

    def note_served(self, host: str | None) -> None:
        remember(self.served, host, self.served.get(host, 0) + 1)
        self._served_in_all += 1

    def stops_all(self, host: str | None) -> bool:
        """Whether its outage is the job's. A crawl may come sorted by host, so this looks far back."""
        is_one_of_many = len(self.served) > 2 and 2 * self.served.get(host, 0) < self._served_in_all
        return self.speaks_for_all(host) and (host is None or not is_one_of_many)

    def has_answered(self, host: str | None) -> bool:
        return host in self.served or None in self.served or (host is None and bool(self.served))

    def speaks_for_all(self, host: str | None) -> bool:
        recent = self._recent
        if recent.count(host) == len(recent) or len({host, *recent} - {None}) < 2:
            return True
        return host is not None and 2 * recent.count(host) > len(recent)


def remember(table: dict[Key, Value], key: Key, value: Value) -> None:
    """Keeps the latest entries of a table that could grow without end."""
    table[key] = value
    if len(table) > MOST_REMEMBERED:
        del table[next(iter(table))]
