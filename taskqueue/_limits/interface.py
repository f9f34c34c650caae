"""What a gate asks of every kind of limit: a rate, a cap that moves, or a cap that processes share.

A `Limit` is a frozen setting. Its `Limiter`s keep the count for one queue or one key.

To add a kind of limit, subclass both, and give an instance of the `Limit` as `rate=`, or with `is_cap` as
`concurrency=`. Each start brings these calls, in this order:

1. `ready_at` answers "now" or "later".
2. `take` charges the start, and gives a `Permit`.
3. `enter` says that the work begins. It never comes if the work is cancelled first.
4. `adjust` and `refund` may correct the charge.
5. `finish` tells the outcome.
6. `release` says that the work has really ended.

Only the first two must be written. Times are those of the queue's monotonic clock. All of it happens under
the queue's lock, so a limiter never blocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from threading import Thread
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._time.clock import NEVER
from .._values.failure import On
from .._values.outcome import Outcome
from .._values.stats import Reason

# What one start is charged, by unit. `None` is the unit of limits that have none.
Cost: TypeAlias = Mapping[str | None, float]
ONE_START: Cost = {None: 1}
STARTS = ""  # The unit of a limit that charges every start 1, whatever it costs. No job's cost can name it.

# How late a start may be and keep its place in an even schedule. A timer is coarser than the gaps
# of a fast rate, and a thread may wait 5 ms for the GIL; anything later is idle time and earns nothing.
CATCH_UP = 0.008


class Demand(Protocol):
    """What a limiter may know about the job that wants to start."""

    cost: Cost
    priority: float
    key: Hashable
    is_block: bool  # Its caller does the work the moment that it starts, as in a `slot()`.
    is_borrowing: bool  # It runs in a slot that another holds.
    parent: Any  # The attempt that it is nested in, or `None`.


class Permit:
    """One start's claim on one limiter.

    Attributes:
        spacing: The seconds of an even schedule that it took.
        debts: What corrections have added to its amount.
        mark: For the limiter's own use.
    """

    debts: tuple["Permit", ...] = ()
    mark: Any = None

    def __init__(self, limiter: "Limiter", amount: float, at: float) -> None:
        self.limiter = limiter
        self.amount = amount
        self.at = at
        self.spacing = 0.0
        self.is_entered = False


class Status(NamedTuple):
    """A limiter as it stands, for stats and for upkeep.

    Attributes:
        rate: The starts that it allows in each `period`, if it is a rate.
        quiet_at: When a new limiter would do as well as this one, if nothing more starts.
        cooldown_until: The end of a cooldown that another process has begun.
        is_unreachable: It is kept outside the process, in a store that does not answer.
    """

    rate: float | None = None
    period: float = 1.0
    quiet_at: float = -NEVER
    cooldown_until: float = -NEVER
    is_unreachable: bool = False


class OwningGate(Protocol):
    """The queue or the key, as its limiter sees it."""

    key: Hashable
    latest_wait: float  # For how many seconds the job that asked last had stood in line.
    hubs: dict[Hashable, Any]  # Where the limiters of all the queue's keys keep the threads that they share.

    def rate_changed(
        self, old: float, new: float, period: float, hook: Callable[[Any], object] | None
    ) -> None:
        """Count and report the change, and have `hook` told."""

    def slots_changed(self, old: float, new: float) -> None:
        """Call it once the limiter's `slots` is set."""

    def look_again(self) -> None:
        """Have the limiter reviewed and asked again, as its last answers may no longer hold."""

    def limiter_failed(self, error: BaseException) -> None:
        """The limiter cannot go on, so the queue fails."""

    def startable(self) -> int:
        """How many jobs wait that have a free slot in this process."""

    def update(self, action: Callable[[float], None]) -> None:
        """From a thread of the limiter's own: call `action(now)` under the lock, and start what then can."""


class Limit(ABC):
    """A frozen setting, which any number of queues may use."""

    unit: str | None = None
    is_cap = False  # It is given as `concurrency`, not as `rate`.
    is_remote = False  # Its count is kept outside the process.
    is_automatic = False  # This queue finds it. It is not given.
    is_found_for_all = False  # Several processes find it together, so this queue need find no rate.

    @property
    def largest_cost(self) -> float:
        return NEVER

    @property
    def starts_per_second(self) -> float:
        """Of a rate that is given: the most that it allows in the long run."""
        return NEVER

    @property
    def most_with_excused(self) -> int:
        """Of an automatic cap: the most that may run, with those that only wait for something else."""
        return 0

    def check_among(self, together: tuple["Limit", ...]) -> None:
        """Raise if this limit cannot be used with those."""

    def for_each_key(self) -> "Limit":
        """The limit as `KeyLimits` holds it."""
        return self

    def check_key(self, key: Hashable) -> None:
        """Raise if it cannot keep a count for this key."""

    def second_count(self) -> "Limit | None":
        """An equal limit whose count is apart from this one's, or `None` if there can be only one count."""
        return self

    @abstractmethod
    def limiters(self, owner: OwningGate, together: tuple["Limit", ...]) -> list["Limiter"]:
        """Start counting. `together` has the gate's rates, and then its cap if that is a `Limit`."""


class Limiter(ABC):
    """One queue's or one key's count against a limit."""

    reason: Reason = "rate"  # What `limited_by` says when `ready_at` has answered "later".
    is_remote = False  # Another process may change its answer.
    slots = NEVER  # How many it allows in flight, now. Its gate does that counting.
    hears_refusals = False  # Whether to work out `outcome.refused_by` for it,
    on: On | None = None  # and by which rule of the user's.

    # For each start

    @abstractmethod
    def ready_at(self, demand: Demand, now: float) -> float:
        """When the job may start. `NEVER` means that time alone will not do it."""

    @abstractmethod
    def take(self, demand: Demand, now: float) -> Permit | None:
        """The job starts. With no permit, the limiter hears no more of it."""

    def enter(self, permit: Permit, now: float) -> None:
        """The work begins."""

    def adjust(self, permit: Permit, cost: Cost, now: float) -> None:
        """The start really cost this much, in the units that are named."""

    def refund(self, permit: Permit, now: float) -> None:
        """A block inside the job is charged the start in its place. `adjust` gives back other units."""

    def finish(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        """The outcome is known. It is `None` if it says nothing about the limit, as for a cancel."""

    def release(self, permit: Permit, now: float) -> None:
        """The work is over, and its slot is given back."""

    # Upkeep

    def charge(self, now: float) -> None:
        """Count one start that did not ask, so that the next ones come later."""

    def review(self, now: float, cooldown_until: float, has_work: bool) -> float:
        """Make any decision that is due, but none before `cooldown_until`. Returns when the next one is."""
        return NEVER

    def cool(self, until: float, now: float) -> None:
        """A cooldown began or grew."""

    def pause(self) -> None:
        """The queue was paused or stopped."""

    def inherit(self, replaced: list["Limiter"]) -> None:
        """It takes the place of these, and may carry on from what one of them has counted or learnt."""

    def recount(self, held: list[Permit]) -> None:
        """Ctrl-C cut a step short. These are all of its permits that have not been released."""

    def status(self) -> Status:
        return Status()

    def close(self) -> list[Thread]:
        """No more starts will be asked of it. Returns its threads, which are on their way out."""
        return []
