"""Tasks with no key, whose client is not attached, may call many hosts.

One that fails at a host which few of them call is a *stray*. It moves to a gate for that host, so that it
holds up only its like.
"""

from collections import deque

from .._support.recent import remember
from .gates import ServerGate

RECENT_REPLIES = 20


class Hosts:
    """Those that the tasks with no key call, as far as their results show."""

    def __init__(self) -> None:
        self._served: dict[str | None, int] = {}  # How often. `None` is for a success that showed no host.
        self._served_in_all = 0
        self._recent: deque[str | None] = deque(maxlen=RECENT_REPLIES)

    def note_reply(self, host: str | None) -> None:
        self._recent.append(host)

    def note_served(self, host: str | None, count: int = 1) -> None:
        """A count of 0 says only that it is there."""
        remember(self._served, host, self._served.get(host, 0) + count)
        self._served_in_all += count

    def stops_all(self, host: str | None) -> bool:
        """Whether its outage is the job's. A crawl may come sorted by host, so this looks far back."""
        is_one_of_many = len(self._served) > 2 and 2 * self._served.get(host, 0) < self._served_in_all
        return self.speaks_for_all(host) and (host is None or not is_one_of_many)

    def has_answered(self, host: str | None) -> bool:
        return host in self._served or None in self._served or (host is None and bool(self._served))

    def speaks_for_all(self, host: str | None) -> bool:
        recent = self._recent
        if recent.count(host) == len(recent) or len({host, *recent} - {None}) < 2:
            return True
        return host is not None and 2 * recent.count(host) > len(recent)


class KeylessGate(ServerGate):
    """In front of the tasks with no key. Its inner gates are those of its strays, by host."""

    hosts: Hosts


class StrayGate(ServerGate):
    """In front of the strays of one host."""
