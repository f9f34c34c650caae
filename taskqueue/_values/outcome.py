"""The one record of how an attempt ended. Limits, stats, logs and hooks all read it."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum, auto

from .failure import Failure


class Kind(IntEnum):
    """What an attempt's end says about the server."""

    SUCCEEDED = auto()
    FAILED = auto()  # The task's own error: a bug, a raised 404, a bad certificate.
    REFUSED = auto()  # The server asked for fewer requests.
    TIMED_OUT = auto()  # No answer came in time, or a gateway said so with a 504.
    UNREACHABLE = auto()  # No connection, a broken one, or a gateway said so with a 502.
    SERVER_ERROR = auto()  # A 500, which may as well be about this one request.
    CLIENT_BUSY = auto()  # The request never left: the client's pool was full, or the process had no socket.
    UNAUTHORIZED = auto()  # A raised 401.
    EXHAUSTED = auto()  # Credit, a spend cap or a daily quota is used up.


@dataclass(frozen=True, slots=True)
class Quota:
    """One limit that a server stated in a reply.

    Attributes:
        name: Tells it from the server's other limits, such as "tokens" or "core".
        remaining: What was left once this request had been counted.
        limit: The size of the window or bucket.
        reset: Seconds from the reply until the window ends, or until the bucket is full.
        window: The window's length in seconds, where it is stated.
        is_bucket: It refills steadily. Otherwise it may refill only at the reset.
        unit: The entry of a task's `cost` that it counts, or `None` for requests.
        is_named: The server says which resource or bucket it is, so other endpoints may have another.
    """

    name: str
    remaining: float
    limit: float | None = None
    reset: float | None = None
    window: float | None = None
    is_bucket: bool = False
    unit: str | None = None
    is_named: bool = False


@dataclass(slots=True)
class Outcome:
    """How one attempt ended.

    Attributes:
        kind: What that says about the server.
        value: What the callable returned.
        error: What the task fails with if no retry follows. `None` for a success.
        duration: Of a failure: seconds from when the callable was entered.
        wait: Seconds for which the server, or `cooldown_from`, asked to be left alone.
        quotas: The limits that the reply stated.
        host: The server's name, with its port if the address gave one.
        method: The request's method.
        status: The reply's status, or `None` if there was no reply.
        is_repeatable: Another try may succeed, and is safe.
        never_left: The request got no connection.
        is_final: No retry may follow, whatever the user's own rule says.
        is_global: The refusal is known to hold for all the server's endpoints.
        retry_in: Seconds before another try, or `None` if there must be none.
        refused_by: The limiters that take this failure for "too fast".
        failure: The failure as the user's rules and hooks see it.
    """

    kind: Kind
    value: object = None
    error: BaseException | None = None
    duration: float = 0.0
    wait: float | None = None
    quotas: tuple[Quota, ...] = ()
    host: str | None = None
    method: str | None = None
    status: int | None = None
    is_repeatable: bool = False
    never_left: bool = False
    is_final: bool = False
    is_global: bool = False
    retry_in: float | None = None
    refused_by: Collection[object] = ()
    failure: Failure | None = None

    @property
    def is_plain_refusal(self) -> bool:
        """A bare 503 is none, as it may just as well mean that the server is down."""
        return bool(self.wait) or (self.kind is Kind.REFUSED and self.status != 503)


# Stands for a success that no rule has looked at, so that no record need be made. It is never changed.
PLAIN_SUCCESS = Outcome(Kind.SUCCEEDED)
