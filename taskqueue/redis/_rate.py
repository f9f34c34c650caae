"""One rate for many processes."""

from redis import Redis

from .._limits.automatic import AutoRate
from .._limits.fixed import Rate
from .._limits.interface import Limit, Limiter, Owner
from .._limits.parse import parse_limit
from .._support import checks
from ._rate_limiter import SharedRateLimiter
from ._server import Server


class SharedRate(Limit):
    """One limit, and one cooldown, for every queue that uses `name` on that server.

    While the server is unreachable nothing starts and nothing is lost. If it refuses us, or holds
    `name` at another rate, the queue fails with `SharedRateError`.

    Args:
        rate: A `Rate`, or a string such as "200/s". "auto" or an `AutoRate` is found together.
        redis: A URL, or a `redis.Redis` to use as it is.
        name: What is being limited, such as an account.
    """

    is_remote = True

    def __init__(self, rate: str | Rate | AutoRate, *, redis: str | Redis, name: str) -> None:
        parsed = parse_limit(rate)
        if not isinstance(parsed, Rate | AutoRate):
            raise TypeError(
                f'rate must be fixed, as a Rate or "200/s" is, or "auto" to be shared, not {rate!r}'
            )
        self._rate = parsed
        self._name = checks.text("name", name)
        self._server = Server(redis)
        self.unit = parsed.unit
        self.is_found_for_all = isinstance(parsed, AutoRate)

    @property
    def largest_cost(self) -> float:
        return self._rate.largest_cost

    @property
    def starts_per_second(self) -> float:
        return self._rate.starts_per_second

    def check_among(self, together: tuple[Limit, ...]) -> None:
        shared = [limit for limit in together if isinstance(limit, SharedRate)]
        if any(other._server.address != self._server.address for other in shared):
            raise ValueError(
                f"rate must keep its shared limits on one server, to spend all or none: {shared}"
            )
        if sum(other._name == self._name for other in shared) > 1:
            raise ValueError(f"rate must give each shared limit a name of its own, not {self._name!r} twice")
        if sum(isinstance(other._rate, AutoRate) for other in shared) > 1:
            raise ValueError(f"rate must have at most one shared limit that is automatic, not {shared}")

    def limiter(self, owner: Owner, together: tuple[Limit, ...]) -> Limiter | None:
        shared = [limit for limit in together if isinstance(limit, SharedRate)]
        if shared[0] is not self:
            return None
        return SharedRateLimiter(self._server, {limit._name: limit._rate for limit in shared}, owner)

    def __repr__(self) -> str:
        return f"SharedRate({self._rate!r}, redis={self._server.address!r}, name={self._name!r})"
