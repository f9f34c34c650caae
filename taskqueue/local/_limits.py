from os import PathLike

from .._limits.automatic import AutoRate
from .._limits.fixed import Rate
from .._shared.limits import SharedConcurrencyBase, SharedRateBase
from ._file import store_in


class SharedRate(SharedRateBase):
    """One limit, and one cooldown, for every queue on this machine that uses `name`.

    In `KeyLimits`, each key has its own. While the disk is full nothing starts and nothing is lost. If the
    file cannot be used, or holds `name` at another rate, the queue fails with `SharedRateError`.

    Args:
        rate: A `Rate`, or a string such as "200/s". "auto" or an `AutoRate` is found together.
        name: What is being limited, such as an account.
        path: The file, on a local disk. By default it is in a folder that only this user can open.
    """

    def __init__(
        self, rate: str | Rate | AutoRate, *, name: str, path: str | PathLike[str] | None = None
    ) -> None:
        super().__init__(rate, store_in(path), name)


class SharedConcurrency(SharedConcurrencyBase):
    """At most `count` calls at once, over every queue on this machine that uses `name`.

    A slot is a lease, which is renewed for as long as its callable runs. Those of a process that
    dies are free within 10 seconds.

    Args:
        count: The cap. While queues disagree about it, the smallest holds.
        name: What is being limited, such as an account. A `SharedRate` may have the same name.
        path: The file, on a local disk. By default it is in a folder that only this user can open.
    """

    def __init__(self, count: int, *, name: str, path: str | PathLike[str] | None = None) -> None:
        super().__init__(count, store_in(path), name)
