from redis import Redis

from .._limits.automatic import AutoRate
from .._limits.fixed import Rate
from .._shared.limits import SharedConcurrencyBase, SharedRateBase
from ._server import store_on


class SharedRate(SharedRateBase):
    """One limit, and one cooldown, for every queue that uses `name` on that server.

    In `KeyLimits`, each key has its own. While the server is unreachable nothing starts and nothing is lost.
    If it refuses us, or holds `name` at another rate, the queue fails with `SharedRateError`.

    Args:
        rate: A `Rate`, or a string such as "200/s". "auto" or an `AutoRate` is found together.
        redis: A URL, or a `redis.Redis` to use as it is.
        name: What is being limited, such as an account.
    """

    def __init__(self, rate: str | Rate | AutoRate, *, redis: str | Redis, name: str) -> None:
        super().__init__(rate, store_on(redis), name)


class SharedConcurrency(SharedConcurrencyBase):
    """At most `count` calls at once, over every queue that uses `name` on that server.

    A slot is a lease, which is renewed for as long as its callable runs. Those of a process that
    dies are free within 10 seconds. While the server is unreachable nothing starts and nothing is lost.

    Args:
        count: The cap. While queues disagree about it, the smallest holds.
        redis: A URL, or a `redis.Redis` to use as it is.
        name: What is being limited, such as an account. A `SharedRate` may have the same name.
    """

    def __init__(self, count: int, *, redis: str | Redis, name: str) -> None:
        super().__init__(count, store_on(redis), name)
