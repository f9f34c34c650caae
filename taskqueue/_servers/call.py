"""One thing that is asked of a server, over all its tries: a request, or a task that counts as one."""

from collections.abc import Hashable, Mapping
from typing import Any

from .._limits.interface import Demand, Permit
from .._time.clock import NEVER
from .._values.errors import GaveUp
from .._values.outcome import Kind
from .outcome import CallOutcome

# A call that has this many faults keeps failing while others succeed. Any call may get one by bad luck.
FAULTS_OF_A_BAD_CALL = 2
MOST_FALLBACKS = 3  # So many are told apart. A task that goes on failing is rather in a loop.


class Suspicion:
    """What speaks against a call for one way of failing, such as a 500.

    Each way has its own, as a call that has met a limit or an earlier outage is no suspect for the next one.
    """

    failures = 0
    backoffs = 0  # After how many of those it has waited by itself, and not in a hold.
    first_serial = NEVER  # That of the call's first try to fail in this way.
    times_overtaken = 0  # After how many of the failures a call that started later has succeeded.
    faults = 0  # The same, if there was no outage in between.
    lessons: tuple[Any, ...] = ()  # The permits that finders gave the failed tries, until it was overtaken.

    def __init__(self, kind: Kind, since: float) -> None:
        self.kind = kind
        self.since = since


NO_SUSPICION = Suspicion(Kind.SUCCEEDED, NEVER)  # It is never changed.


class Call:
    # What its maker says of it.
    demand: Demand  # Its cost and priority.
    host: str | None = None  # It is not known beforehand for a task.
    credential: Hashable = None
    model: str | None = None
    endpoint: Hashable = None  # Calls to one endpoint are expected to behave alike.
    is_repeatable: bool | None = None  # Whether it is safe to send twice, if that is known beforehand.
    blocks_a_loop = False  # Its caller is a coroutine that waits without `await`, so its whole loop waits.
    fallback = 0  # How many calls of its task have failed in a row before it, up to `MOST_FALLBACKS`.
    most_retries = 0
    are_retries_a_bound = False  # If not, only its own faults count against `most_retries`.
    longest_hold = NEVER  # The seconds that it waits for a server that is down, if less than the patience.

    # Its failures so far.
    failures = 0
    suspicions: Mapping[Hashable, Suspicion] = {}  # By symptom. It is replaced, and never changed.
    suspicion = NO_SUSPICION  # That for its latest failure which spoke of the server.
    has_one_more_try = False  # A call that failed in the same way has been found to be at fault.
    retry_due_at = NEVER  # When it could be tried again, if nothing else stood in its way.
    own_errors = 0  # The failures that said nothing of the server.

    def __init__(self) -> None:
        # Where the server has put it. The classes are in `account.py`, `backend.py` and `slot_finder.py`.
        self.account: Any = None
        self.backend: Any = None
        self.slots: Any = None
        self.added_at = 0.0
        self.is_removed = False

        # Its latest try.
        self.serial = 0  # Tells which of two tries at one backend began first. It is 0 until the first try.
        self.began_at = 0.0
        self.is_unanswered = False  # It has begun, and has had neither a reply nor an error.
        self.is_from_ahead = False  # It is the first try of an item that was taken from further on in line.
        self.finder_permit: Any = None  # Those of the limiters that the server keeps.
        self.slot_permit: Permit | None = None
        self.quota_permit: Any = None
        self.lesson: Any = None  # The `CallOutcome` that limiters may learn from, if there is one.
        self.probe: Call | None = None  # Itself if this try is a probe, or else the probe that it is part of.

    def suspicion_for(self, outcome: CallOutcome) -> Suspicion:
        return self.suspicions.get(outcome.symptom, NO_SUSPICION)

    def note_trouble(self, outcome: CallOutcome, now: float) -> None:
        self.suspicions = {outcome.symptom: Suspicion(outcome.kind, now), **self.suspicions}
        self.suspicion = self.suspicion_for(outcome)
        self.suspicion.failures += 1
        self.failures += 1

    def give_up_error(self, now: float) -> GaveUp | None:
        """The error that a call like this one would get, if the queue has given up."""
        hold = self.account.backend.breaker.hold
        error: GaveUp | None = self.account.give_up_error(self, now) or (hold and hold.give_up_error())
        return error

    @property
    def has_started(self) -> bool:
        return self.serial > 0

    @property
    def is_bad(self) -> bool:
        return self.suspicion.faults >= FAULTS_OF_A_BAD_CALL

    @property
    def is_on_its_own(self) -> bool:
        """Whether a wait that it has just been told of holds only for itself. The first two hold for all."""
        return self.suspicion.faults > 0 and self.suspicion.failures > FAULTS_OF_A_BAD_CALL
