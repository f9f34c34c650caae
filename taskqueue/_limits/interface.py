"""What admission asks of every kind of limit: a rate, a moving cap, a quota or a shared cap.

A `Limit` is a frozen setting. Its `Limiter` keeps the count for one queue or one key.

To add a kind of limit, subclass both, and give an instance of the `Limit` as `rate=`, or with `is_cap` as
`concurrency=`. Each start brings these calls, in this order:

1. `ready_at` answers "now" or "later".
2. `take` charges the start, and gives a `Permit`.
3. `enter` says that the work begins. It never comes if the work is cancelled first.
4. `adjust` and `refund` may correct the charge.
5. `finish` tells the outcome.
6. `release` says that the work has really ended.

The first two must be written. One that counts starts also needs `refund`, and a `status` that says until when
its count matters. Times are those of the queue's monotonic clock.

All of it happens under the queue's lock, so a limiter never blocks. Nobody asks a limiter what kind it is.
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

# How late a start may be and keep its place in an even schedule. A timer is coarser than the gaps
# of a fast rate, and a thread may wait 5 ms for the GIL; anything later is idle time and earns nothing.
CATCH_UP = 0.008


class Demand(Protocol):
    """What a limiter may know about the ticket that wants to start."""

    cost: Cost
    priority: float
    is_call: bool  # A `slot()` or an attached request, which goes to the server the moment that it starts.
    is_borrowing: bool  # It runs in a slot that another holds.
    is_probe: bool  # It tests a held server, so what has been found must not keep it waiting for long.
    expects_refund: bool  # Its function's tasks have all called their server through `slot()` or a client.

    @property
    def key(self) -> object: ...

    @property
    def parent(self) -> object:
        """The attempt that it is nested in, or `None`."""


class Permit:
    """One start's claim on one limiter."""

    __slots__ = ("amount", "at", "debts", "is_entered", "limiter", "mark", "spacing")
    debts: tuple["Permit", ...]  # What corrections have added. Few have any, so it is unset until then.

    def __init__(self, limiter: "Limiter", amount: float, at: float, spacing: float = 0.0) -> None:
        self.limiter = limiter
        self.amount = amount
        self.at = at
        # The seconds of an even schedule that it took. A site that sits on such permits gets no more.
        self.spacing = spacing
        # These two are for the limiter's own use.
        self.is_entered = False
        self.mark: Any = None


class Found(NamedTuple):
    """The limits that a search has found, from which another can begin."""

    rate: float | None
    rate_limit: float  # 0 if the server has never refused.
    slots: float


class Status(NamedTuple):
    """A limiter as it stands, for stats and for upkeep.

    Attributes:
        rate: The starts that it allows in each `period`, if it is a rate.
        ceiling: With no rate of its own: the starts a second that it holds the work to now.
        quiet_at: When a new limiter would do as well as this one, if nothing more starts.
        cooldown_until: The end of a cooldown that another process has begun.
        is_unreachable: It is kept on a server, which does not answer.
        found: What it has learnt that is worth keeping.
    """

    rate: float | None = None
    period: float = 1.0
    ceiling: float = NEVER
    quiet_at: float = -NEVER
    cooldown_until: float = -NEVER
    is_unreachable: bool = False
    found: Found | None = None


class OwningGate(Protocol):
    """The queue or the key, as its limiter sees it."""

    key: Hashable

    @property
    def hubs(self) -> dict[Hashable, Any]:
        """Where the limiters of all the queue's keys keep the threads that they share."""

    def rate_changed(
        self, old: float, new: float, period: float, hook: Callable[[Any], object] | None
    ) -> None:
        """Count and report the change, and have `hook` told."""

    def slots_changed(self, old: float, new: float) -> None:
        """Call it once the limiter's `slots` is set."""

    def look_again(self) -> None:
        """Have the limiter's `review` called, as the time that it last gave may have changed."""

    def limiter_failed(self, error: BaseException) -> None:
        """The limiter cannot go on, so the queue fails."""

    def startable(self) -> int:
        """How many tickets wait that have a free slot in this process."""

    def update(self, action: Callable[[float], None]) -> None:
        """From a thread of the limiter's own: call `action(now)` under the lock, and start what then can."""


class Limit(ABC):
    """A frozen setting, which any number of queues may use."""

    unit: str | None = None
    is_remote = False  # It is kept on a server.
    is_automatic = False  # It is found, not given. Attached requests find their own, for each host.
    is_found_for_all = False  # It is found for tasks and attached requests together, so hosts find none.
    is_cap = False  # It is given as `concurrency`, not as `rate`.

    @property
    def largest_cost(self) -> float:
        return NEVER

    @property
    def starts_per_second(self) -> float:
        """Of a rate that is given: the most that it allows in the long run."""
        return NEVER

    @property
    def spare_slots(self) -> int:
        """Of a cap: how far it gives way if tasks that wait for their own work have all its slots."""
        return 0

    @property
    def is_for_each_party(self) -> bool:
        """Whether each credential and model of a host has its own. A bound that was given is for all."""
        return False

    @property
    def is_leased(self) -> bool:
        """Whether it is a cap whose slots a server hands out."""
        return self.is_cap and self.is_remote

    def check_among(self, together: tuple["Limit", ...]) -> None:
        """Raise if this limit cannot be used with those."""

    def for_each_key(self) -> "Limit":
        """The limit as `KeyLimits` holds it."""
        return self

    def check_key(self, key: Hashable) -> None:
        """Raise if it cannot keep a count for this key."""

    def for_requests(self) -> "Limit":
        """Of a cap: the one that attached requests are counted against, apart from tasks."""
        return self

    @abstractmethod
    def limiter(self, owner: OwningGate, together: tuple["Limit", ...]) -> "Limiter | None":
        """Start a count. `together` holds all rates of the queue or key, then its cap if that is a `Limit`.

        `None` means that the limiter of another of them keeps this count too.
        """


class Limiter(ABC):
    """One queue's or one key's count against a limit."""

    reason: Reason = "rate"  # What `limited_by` says when `ready_at` has answered "later".
    slots = NEVER  # How many it allows in flight, now. Its gate does that counting.
    hears_refusals = False  # Whether to work out `outcome.refused_by` for it,
    on: On | None = None  # and by which rule of the user's.
    awaits_body = False  # It hears of a response that is still open only once that is over.

    # For each start

    @abstractmethod
    def ready_at(self, demand: Demand, now: float) -> float:
        """When the ticket may start. `NEVER` means that time alone will not do it.

        Raises:
            GaveUp: It is not worth waiting.
        """

    @abstractmethod
    def take(self, demand: Demand, now: float) -> Permit | None:
        """The ticket starts. With no permit, the limiter hears no more of it."""

    def enter(self, permit: Permit, now: float) -> None:
        """The work begins."""

    def adjust(self, permit: Permit, cost: Cost, now: float) -> None:
        """The start really cost this much, in the units that are named."""

    def refund(self, permit: Permit, now: float) -> None:
        """Its call through `slot()` or a client is charged the start. `adjust` gives back other units."""

    def finish(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        """The outcome is known. It is `None` if it says nothing about the server, as for a cancel."""

    def release(self, permit: Permit, now: float) -> None:
        """The work is over, and its slot is given back."""

    # Upkeep

    def review(self, now: float, quiet_until: float, has_work: bool) -> float:
        """Make any decision that is due, but none before `quiet_until`. Returns when the next one is."""
        return NEVER

    def cool(self, until: float, now: float) -> None:
        """A cooldown began or grew."""

    def pause(self) -> None:
        """The queue was paused or stopped."""

    def inherit(self, old: "Limiter", *, sole_heir: bool) -> None:
        """This limiter replaces `old`, whose recent starts still count."""

    def recall(self, found: Found) -> None:
        """It is new, and may begin from what another has found."""

    def recount(self, held: list[Permit]) -> None:
        """Ctrl-C cut a step short. These are all of its permits that have not been released."""

    def status(self) -> Status:
        return Status()

    def close(self) -> list[Thread]:
        """No more starts will be asked of it. Returns its threads, which are on their way out."""
        return []
