"""One thing that is asked of a server, over all its tries: a request, or a task that counts as one."""

from collections.abc import Hashable
from typing import Any

from .._limits.interface import Demand, Permit
from .._time.clock import NEVER
from .._values.outcome import Kind

# A call that has this many faults keeps failing while others succeed. Any call may get one by bad luck.
FAULTS_OF_A_BAD_CALL = 2


class Call:
    # What its maker says of it.
    demand: Demand  # Its cost and priority.
    host: str | None = None  # It is not known beforehand for a task.
    credential: Hashable = None
    model: str | None = None
    endpoint: Hashable = None  # Calls to one endpoint are expected to behave alike.
    is_repeatable: bool | None = None  # Whether it is safe to send twice, if that is known beforehand.
    is_nested = False  # Its caller has another call under way, which cannot end before this one does.
    most_retries = 0
    are_retries_a_bound = False  # If not, only its own faults count against `most_retries`.
    longest_hold = NEVER  # The seconds that it waits for a server that is down, if less than the patience.

    # Where the server has put it. The classes are in `account.py`, `backend.py` and `slot_finder.py`.
    account: Any = None
    backend: Any = None
    slots: Any = None
    added_at = 0.0
    is_removed = False

    # Its latest try.
    serial = 0  # Tells which of two tries at one backend began first. It is 0 until the first try.
    began_at = 0.0
    is_from_ahead = False  # It is the first try of an item that was brought forward from further on in line.
    finder_permit: Any = None  # Those of the limiters that the server keeps.
    slot_permit: Permit | None = None
    quota_permit: Any = None
    lesson: Any = None  # The `CallOutcome` that limiters may learn from, if there is one.
    probe: "Call | None" = None  # Itself if this try is a probe, or else the probe that it is a part of.

    # Its failures so far.
    failures = 0
    last_refusal: object = False  # What kind of refusal the latest was, if it was one.
    was_only_refused = True
    last_trouble: Kind | None = None  # The kind of its latest failure that spoke of the server.
    times_overtaken = 0  # After how many of them a call that started later has succeeded.
    faults = 0  # The same, if there was no outage in between.
    backoffs = 0  # The retries for which it has waited by itself, and not in a hold.
    first_failed_at = NEVER
    first_failed_serial = NEVER
    lessons: tuple[Any, ...] = ()  # The permits that finders gave its failed tries, until it was overtaken.

    @property
    def has_started(self) -> bool:
        return self.serial > 0

    @property
    def is_bad(self) -> bool:
        return self.faults >= FAULTS_OF_A_BAD_CALL

    @property
    def is_on_its_own(self) -> bool:
        """Whether a wait that it has just been told of holds only for itself. The first two hold for all."""
        return self.faults > 0 and self.failures > FAULTS_OF_A_BAD_CALL
