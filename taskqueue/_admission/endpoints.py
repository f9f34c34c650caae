"""A stuck endpoint must not stop a working one of the same party.

- A spent quota that names its resource binds only the endpoints that have stated it.
- When one endpoint is told to stop, another may try one call. If that is served, the endpoint gets a party
  of its own. If it is told to stop too, the host's endpoints are one from then on.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from .._values.outcome import Outcome

LONG_STOP = 30.0  # Seconds. A shorter one is not worth a call that may be refused.
ANY_OTHER_ENDPOINT = "*"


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
        return self.stop is not None and any(self.name_for(now, endpoint) for endpoint in self.served)


def stop_in(now: float, endpoint: str, outcome: Outcome) -> Stop | None:
    """What a reply says of its endpoint, if that may leave room for another."""
    spent = [it for it in outcome.quotas if it.remaining < 1 and it.reset and not it.is_bucket]
    seconds = max([outcome.wait or 0.0, *(quota.reset or 0.0 for quota in spent)])
    resource = next((quota.name for quota in spent if quota.is_named), None)
    if seconds > LONG_STOP or (seconds and resource):
        return Stop(endpoint, now + seconds, resource)
    return None
