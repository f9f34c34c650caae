"""The one record of how an attempt ended. Limits, stats, logs and hooks all read it."""

from collections.abc import Collection
from enum import IntEnum, auto

from .failure import Failure


class Kind(IntEnum):
    """What an attempt's end says about whatever it called. A plain queue knows only a few of these."""

    SUCCEEDED = auto()
    FAILED = auto()  # The task's own error, such as a bug.
    REFUSED = auto()  # It was asked to do less.
    TIMED_OUT = auto()  # No answer came in time.
    UNREACHABLE = auto()  # There was no connection, or it broke.
    SERVER_ERROR = auto()  # The other side failed, which may as well be about this one call.
    CLIENT_BUSY = auto()  # The call never left, because a pool was full or the process had no socket.
    UNAUTHORIZED = auto()  # It was not let in.
    EXHAUSTED = auto()  # Credit or an allowance is used up.


class Outcome:
    """How one attempt ended.

    Attributes:
        kind: What that says about whatever it called.
        value: What the function returned.
        error: What the task fails with if no retry follows. `None` for a success.
        duration: Of a failure: the seconds since the function was entered.
        wait: The seconds for which the other side, or `cooldown_from`, asked to be left alone.
        is_answered: The other side gave an answer, though that may be an error.
        is_vague: It is a refusal that may just as well mean that the other side is down.
        doubt: How often other calls have got past this one. Then a refusal may be about it alone.
        is_repeatable: Another try may succeed, and is safe.
        is_final: No retry may follow, whatever the user's own rule says.
        retry_in: The seconds before another try, or `None` if there must be none.
        refused_by: The limiters that take this failure for "too fast".
        failure: The failure as the user's rules and hooks see it.
    """

    wait: float | None = None
    is_answered = False
    is_vague = False
    doubt = 0
    is_repeatable = False
    is_final = False
    retry_in: float | None = None
    refused_by: Collection[object] = ()
    failure: Failure | None = None

    def __init__(
        self, kind: Kind, value: object = None, error: BaseException | None = None, duration: float = 0.0
    ) -> None:
        self.kind = kind
        self.value = value
        self.error = error
        self.duration = duration

    def describe(self) -> str:
        """For the log, such as "ConnectionError". It never quotes a message, which may hold a secret."""
        error = self.error if self.failure is None else self.failure.error
        return "a failed result" if error is None else type(error).__name__


# Stands for a success that no rule has looked at, so that no record need be made. It is never changed.
PLAIN_SUCCESS = Outcome(Kind.SUCCEEDED)
