"""The settings `SharedRate` and `SharedConcurrency`, apart from the store that they are given."""

from collections.abc import Hashable
from copy import copy
from functools import partial
from uuid import uuid4

from typing_extensions import Self

from .._limits.automatic import AutoRate
from .._limits.fixed import Rate
from .._limits.interface import Limit, Limiter, OwningGate
from .._limits.parse import parse_limit
from .._streams.journal import plain
from .._streams.journal.classes import Classes
from .._support import checks
from .leases import Leases
from .link import Hub, Link, LinkedLimiter
from .rate_format import key_of
from .rate_limiter import SharedRateLimiter
from .store import Script, Store

_CLASSES = Classes()


class _Shared(Limit):
    is_remote = True
    _is_for_each_key = False
    _is_second_count = False

    def __init__(self, store: Store, name: str) -> None:
        self._name = checks.text("name", name)
        self._store = store

    def for_each_key(self) -> Self:
        twin = copy(self)
        twin._is_for_each_key = True
        return twin

    def second_count(self) -> Limit | None:
        twin = copy(self)
        twin._is_second_count = True
        return None if self.is_found_for_all else twin

    def check_key(self, key: Hashable) -> None:
        _digest_of(key)

    def _name_for(self, owner: OwningGate) -> str:
        return f"{self._name}:{_digest_of(owner.key)}" if self._is_for_each_key else self._name

    def _link(
        self, script: Script, keys: list[str], channel: str, owner: OwningGate, caller: LinkedLimiter
    ) -> Link:
        if not self._is_for_each_key:
            hub = Hub(self._store, script, owner, channel)
            return Link(hub, keys, owner, caller, hub.id)
        place = self._store.address, script
        if place not in owner.hubs:
            owner.hubs[place] = Hub(self._store, script, owner, channel)
        return Link(owner.hubs[place], keys, owner, caller, uuid4().hex)


class SharedRateBase(_Shared):
    def __init__(self, rate: str | Rate | AutoRate, store: Store, name: str) -> None:
        parsed = parse_limit(rate)
        if not isinstance(parsed, Rate | AutoRate):
            raise TypeError(
                f'rate must be fixed, as a Rate or "200/s" is, or "auto" to be shared, not {rate!r}'
            )
        super().__init__(store, name)
        self._rate = parsed
        self.unit = parsed.unit
        self.is_found_for_all = isinstance(parsed, AutoRate)

    @property
    def largest_cost(self) -> float:
        return self._rate.largest_cost

    @property
    def starts_per_second(self) -> float:
        return self._rate.starts_per_second

    def check_among(self, together: tuple[Limit, ...]) -> None:
        shared = [limit for limit in together if isinstance(limit, SharedRateBase)]
        if any(other._store.address != self._store.address for other in shared):
            raise ValueError(
                f"rate must keep its shared limits on one server or file, to spend all or none: {shared}"
            )
        if sum(other._name == self._name for other in shared) > 1:
            raise ValueError(f"rate must give each shared limit a name of its own, not {self._name!r} twice")
        if sum(isinstance(other._rate, AutoRate) for other in shared) > 1:
            raise ValueError(f"rate must have at most one shared limit that is automatic, not {shared}")

    def limiters(self, owner: OwningGate, together: tuple[Limit, ...]) -> list[Limiter]:
        shared = [limit for limit in together if isinstance(limit, SharedRateBase)]
        if shared[0] is not self:
            return []  # The first of them counts for all.
        keys = [key_of(limit._name_for(owner), limit._rate, limit._is_second_count) for limit in shared]
        rates = {limit._name: limit._rate for limit in shared}
        return [SharedRateLimiter(rates, owner, partial(self._link, "rate", keys, "", owner))]


class SharedConcurrencyBase(_Shared):
    is_cap = True

    def __init__(self, count: int, store: Store, name: str) -> None:
        self._count = checks.count("count", count)
        super().__init__(store, name)

    def limiters(self, owner: OwningGate, together: tuple[Limit, ...]) -> list[Limiter]:
        counted = "requests" if self._is_second_count else "tasks"
        key = f"taskqueue:{counted}:v1:{self._name_for(owner)}"
        channel = f"taskqueue:{counted}:v1:{self._name}:"
        return [Leases(self._count, owner, partial(self._link, "concurrency", [key], channel, owner))]


def _digest_of(key: Hashable) -> str:
    """A key may be a customer's token, so only this is stored."""
    try:
        return plain.fingerprint(key, _CLASSES).hex()
    except plain.NotPlain as found:
        raise TypeError(
            f"a key with a shared limit must be the same in every process, but this has {found}: "
            "use plain data, such as text, a number or a tuple of those"
        ) from None
