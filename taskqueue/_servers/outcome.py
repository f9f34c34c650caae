"""How one call to a server ended, with all that the server said."""

from collections.abc import Hashable
from typing import NamedTuple

from .._values.outcome import Kind, Outcome

# These failures may pass if one waits.
TROUBLE = (Kind.REFUSED, Kind.UNREACHABLE, Kind.TIMED_OUT, Kind.SERVER_ERROR)


class Quota(NamedTuple):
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


class CallOutcome(Outcome):
    """The values below stand for "not known".

    Attributes:
        quotas: The limits that the reply stated.
        host: The server's name, with its port if the address gave one.
        method: The request's method.
        status: The reply's status.
        never_left: The call got no connection.
        is_global: A wait that it names is known to hold for all the server's endpoints.
    """

    quotas: tuple[Quota, ...] = ()
    host: str | None = None
    method: str | None = None
    status: int | None = None
    never_left = False
    is_global = False

    @property
    def symptom(self) -> Hashable:
        """Failures with one symptom are taken to have one cause."""
        return self.kind, self.status, self.is_vague

    @property
    def may_be_the_item(self) -> bool:
        """Whether one bad item often causes this kind of failure, while the server is well."""
        is_from_gateway = self.kind is Kind.UNREACHABLE and self.is_answered
        return is_from_gateway or self.kind in (Kind.TIMED_OUT, Kind.SERVER_ERROR)

    def describe(self) -> str:
        """Such as "429 from GET api.example"."""
        what = str(self.status or super().describe())
        where = " ".join(printable(part) for part in (self.method, self.host) if part)
        return f"{what} from {where}" if where else what


def printable(text: str) -> str:
    """It came from a user or a server, and must not start a line of its own in the log."""
    return repr(text[:100])[1:-1]
