"""The settings `SharedRate` and `SharedConcurrency`, apart from the store that they are given."""

from collections.abc import Hashable
from copy import copy
from typing import Generic, TypeVar, cast

from typing_extensions import Self

from .._limits.automatic import AutoRate
from .._limits.fixed import Rate
from .._limits.interface import Limit, Limiter, OwningGate
from .._limits.parse import parse_limit
from .._streams.journal import plain
from .._streams.journal.classes import Classes
from .._support import checks
from .leases import Leases
from .link import Hub
from .rate_limiter import SharedRateLimiter
from .store import Script, Store

T = TypeVar("T")

_CLASSES = Classes()


class _Shared(Limit, Generic[T]):
    is_remote = True
    _is_for_each_key = False
    _prefix_for_requests: str

    def __init__(self, given: T, store: Store, name: str, prefix: str) -> None:
        self._given = given
        self._name = checks.text("name", name)
        self._store = store
        self._prefix = prefix  # Of its keys in the store.

    def __repr__(self) -> str:
        where = f"{self._store.argument}={self._store.address!r}"
        return f"{type(self).__name__}({self._given!r}, name={self._name!r}, {where})"

    def for_each_key(self) -> Self:
        twin = copy(self)
        twin._is_for_each_key = True
        return twin

    def second_count(self) -> Limit | None:
        twin = copy(self)
        twin._prefix = self._prefix_for_requests
        return None if self.is_found_for_all else twin

    def check_key(self, key: Hashable) -> None:
        _digest_of(key)

    def _key_for(self, owner: OwningGate) -> str:
        suffix = f":{_digest_of(owner.key)}" if self._is_for_each_key else ""
        return self._prefix + self._name + suffix

    def _hub_for(self, owner: OwningGate, script: Script, channel: str = "") -> Hub:
        """The keys of a queue share one. The queue's own limit has another, so that they cannot delay it."""
        hubs = owner.hubs if self._is_for_each_key else {}
        place = self._store.address, script
        if place not in hubs:
            hubs[place] = Hub(self._store, script, owner, channel)
        return cast(Hub, hubs[place])


class SharedRateBase(_Shared[Rate | AutoRate]):
    _prefix_for_requests = "taskqueue:sent:v1:"

    def __init__(self, rate: str | Rate | AutoRate, store: Store, name: str) -> None:
        parsed = parse_limit(rate)
        if not isinstance(parsed, Rate | AutoRate):
            raise TypeError(
                f'rate must be fixed, as a Rate or "200/s" is, or "auto" to be shared, not {rate!r}'
            )
        self.unit = parsed.unit
        self.is_found_for_all = isinstance(parsed, AutoRate)
        super().__init__(
            parsed, store, name, "taskqueue:auto:v1:" if self.is_found_for_all else "taskqueue:v1:"
        )

    @property
    def largest_cost(self) -> float:
        return self._given.largest_cost

    @property
    def starts_per_second(self) -> float:
        return self._given.starts_per_second

    def check_among(self, together: tuple[Limit, ...]) -> None:
        shared = [limit for limit in together if isinstance(limit, SharedRateBase)]
        if any(other._store.address != self._store.address for other in shared):
            raise ValueError(
                f"rate must keep its shared limits on one server or file, to spend all or none: {shared}"
            )
        if sum(other._name == self._name for other in shared) > 1:
            raise ValueError(f"rate must give each shared limit a name of its own, not {self._name!r} twice")
        if sum(other.is_found_for_all for other in shared) > 1:
            raise ValueError(f"rate must have at most one shared limit that is automatic, not {shared}")

    def limiters(self, owner: OwningGate, together: tuple[Limit, ...]) -> list[Limiter]:
        shared = [limit for limit in together if isinstance(limit, SharedRateBase)]
        if shared[0] is not self:
            return []  # The first of them counts for all.
        keys = [limit._key_for(owner) for limit in shared]
        rates = {limit._name: limit._given for limit in shared}
        return [SharedRateLimiter(rates, self._hub_for(owner, "rate"), keys, owner)]


class SharedConcurrencyBase(_Shared[int]):
    is_cap = True
    _prefix_for_requests = "taskqueue:requests:v1:"

    def __init__(self, count: int, store: Store, name: str) -> None:
        super().__init__(checks.count("count", count), store, name, "taskqueue:tasks:v1:")

    def limiters(self, owner: OwningGate, together: tuple[Limit, ...]) -> list[Limiter]:
        hub = self._hub_for(owner, "concurrency", channel=f"{self._prefix}{self._name}:")
        return [Leases(self._given, hub, self._key_for(owner), owner)]


def _digest_of(key: Hashable) -> str:
    """A key may be a customer's token, so only this is stored."""
    try:
        return plain.fingerprint(key, _CLASSES).hex()
    except plain.NotPlain as found:
        raise TypeError(
            f"a key with a shared limit must be the same in every process, but this has {found}: "
            "use plain data, such as text, a number or a tuple of those"
        ) from None
