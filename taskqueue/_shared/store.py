"""What a shared limit needs of the place where its count is kept."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Script = Literal["rate", "concurrency"]

TIMEOUT = 2.0  # A store that takes longer than this to answer counts as unreachable.


class SharedRateError(RuntimeError):
    """The store turned us away, or holds the name at another rate. Waiting would not help."""


class Unreachable(Exception):
    """Waiting may help."""


class Connection(Protocol):
    """For one thread. Its methods raise `Unreachable` or `SharedRateError`."""

    def run(self, script: Script, keys: list[str], ask: dict[str, Any]) -> Any:
        """Run one step on these counts, all or nothing, by the store's own clock."""

    def listen(self, bell: str, hear: Callable[[str], None], goes_on: Callable[[], bool]) -> None:
        """Pass on each id that a step rings this bell for. An empty one says that some may be missing."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Store:
    """Where the counts are. It holds no connection, so it can be pickled.

    Attributes:
        argument: The name of the argument by which the user chose it.
        title: What the log calls it.
        may_stay_silent: A call may take far longer than `TIMEOUT` before it raises.
    """

    argument: str
    address: str
    title: str
    connect: Callable[[], Connection] = field(repr=False)  # It may hold a password.
    may_stay_silent: bool = False


def text(value: object) -> str:
    """A Redis client gives bytes, unless it was told to decode its replies."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
