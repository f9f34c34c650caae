"""Whose limit is it? One host may keep a limit for each credential, model or endpoint, or one for all.

A request passes two gates. Its host's has the limits that the user gave, and knows whether the server is
up. Its *party's* has all that is found or stated: a rate, quotas, waits and credit.

Each credential and model is a party. A credential that has been seen only once may be a signature, which
never recurs, so it shares the party of those that have none until it is seen again.
"""

from collections.abc import Hashable
from typing import NamedTuple

from .._limits.interface import Found
from .._limits.keys import KeyLimits
from .._support.recent import remember
from .endpoints import Endpoints
from .gates import Counters, Noticeboard, ServerGate
from .health import Health


class Party(NamedTuple):
    credential: Hashable = None
    model: str | None = None
    endpoint: str | None = None  # Only once it has proved to have a limit of its own.


NOBODY = Party()


class HostGate(ServerGate):
    """In front of the requests to one host. Its inner gates are those of its parties."""

    def __init__(
        self, board: Noticeboard, counters: Counters, key: Hashable, limits: KeyLimits, health: Health
    ) -> None:
        super().__init__(board, counters, key, limits, health)
        self.are_endpoints_one = False
        self.latest_party: PartyGate | None = None  # The last to be served.
        # A gate that was refused, and the latest serial number then, until any party is served.
        self.refused: tuple[ServerGate, int] | None = None
        self._found: Found | None = None  # By a party that has been forgotten.
        self._credentials: dict[Hashable, None] = {}

    def party_for(self, claimed: Party) -> Party:
        if claimed.credential is None:
            return claimed
        is_known = claimed.credential in self._credentials or not self._credentials
        remember(self._credentials, claimed.credential, None)
        return claimed if is_known else Party(None, claimed.model)

    def found_by_parties(self) -> Found | None:
        return self.latest_party.learnt() if self.latest_party else self._found

    def learnt(self) -> Found | None:
        return super().learnt() or self._found

    def recall(self, found: Found | None) -> None:
        super().recall(found)
        self._found = found

    def drop_inner(self, gate: ServerGate) -> None:
        super().drop_inner(gate)
        if self.latest_party is gate:
            self.latest_party = None
            self._found = gate.learnt()

    def dismantle(self) -> None:
        super().dismantle()
        self.refused = None


class PartyGate(ServerGate):
    """In front of one party's requests, behind its host's gate."""

    outer: HostGate
    name: Party
    endpoints: Endpoints | None = None  # `None` if it is itself that of one endpoint.

    @property
    def server(self) -> HostGate:
        return self.outer

    def stands_in_for(self, claimed: Party) -> bool:
        """Whether a request of that party is here only because its credential was new."""
        return self.name.credential != claimed.credential

    def is_plain(self, now: float) -> bool:
        """Whether nothing is wrong with it or its host, and a success would be no news."""
        host = self.outer
        return (
            self.health.is_calm
            and host.health.is_calm
            and self.cooldown_until <= now
            and host.cooldown_until <= now
            and self.endpoints is not None
            and self.endpoints.stop is None
        )

    def is_stuck(self, now: float) -> bool:
        stop = self.endpoints.stop if self.endpoints else None
        return super().is_stuck(now) or (stop is not None and stop.until > now)

    def has_another_endpoint(self, now: float) -> bool:
        """Whether one that has been serving could go on beside the one that is stopped."""
        return self.endpoints is not None and self.endpoints.has_another(now)
