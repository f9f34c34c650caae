"""What the scheduler asks of every kind of limit: a rate, a moving cap, a hold, a quota or a lease.

A `Limit` is a frozen setting. Its `Limiter` keeps the count for one queue or one key.

To add a kind of limit, subclass both, and give an instance of the `Limit` as `rate=`, or with `is_cap` as
`concurrency=`. Override `quiet_at` to keep an idle key's count, and `inherit` to keep it when the user
changes a rate. For each start, the scheduler calls a limiter in this order:

1. `ready_at` answers "now" or "later". After "later", `rejection` may turn that into "no".
2. `acquire` takes the start's share, and gives a `Permit`.
3. `enter` says that the callable is running, or `forgo` that it never will.
4. `record` tells the outcome.
5. `release` says that the callable has really ended.

All of it happens under the queue's lock, so a limiter never blocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from threading import Thread
from typing import Any, Literal, Protocol, TypeAlias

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
    """What a limiter may know about the job that wants to start."""

    cost: Cost
    priority: float
    is_call: bool  # A `slot()` or an attached request, which goes to the server the moment that it starts.
    expects_refund: bool  # Its function's tasks have all called their server through `slot()` or a client.

    @property
    def key(self) -> object: ...

    @property
    def parent(self) -> object:
        """The attempt that it is nested in, or `None`."""


class Permit:
    """One start's claim on one limiter."""

    __slots__ = ("amount", "at", "debts", "limiter", "mark", "spacing")
    debts: tuple["Permit", ...]  # What corrections have added. Few have any, so it is unset until then.

    def __init__(self, limiter: "Limiter", amount: float, at: float, spacing: float = 0.0) -> None:
        self.limiter = limiter
        self.amount = amount
        self.at = at
        # The seconds of an even schedule that it took. A runner that sits on such permits gets no more.
        self.spacing = spacing
        self.mark: Any = None  # For the limiter's own use.


class Owner(Protocol):
    """The queue, as a limiter sees it."""

    def limit_changed(
        self,
        limit: Literal["rate", "concurrency"],
        old: float,
        new: float,
        hook: Callable[[Any], object] | None = None,
    ) -> None:
        """Count and report the change, and have `hook` told. Call it once `rate` or `slots` is set."""

    def limiter_failed(self, error: BaseException) -> None:
        """The limiter cannot go on, so the queue fails."""

    def startable(self) -> int:
        """How many jobs wait that have a free slot in this process."""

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

    def check_among(self, together: tuple["Limit", ...]) -> None:
        """Raise if this limit cannot be used with those."""

    def for_requests(self) -> "Limit":
        """Of a cap: the one that attached requests are counted against, apart from tasks."""
        return self

    @abstractmethod
    def limiter(self, owner: Owner, together: tuple["Limit", ...]) -> "Limiter | None":
        """Start a count. `together` holds all rates of the queue or key, then its cap if that is a `Limit`.

        `None` means that the limiter of another of them keeps this count too.
        """


class Limiter(ABC):
    """One queue's or one key's count against a limit."""

    reason: Reason = "rate"  # What `limited_by` says when `ready_at` has answered "later".
    unit: str | None = None
    rate: float | None = None  # Starts per `period`, now.
    period = 1.0
    slots = NEVER  # How many it allows in flight, now. The scheduler does that counting.
    spare_slots = 0  # How far `slots` gives way if tasks that wait for their own work have them all.
    on: On | None = None  # The user's rule for which failures mean "too fast".
    hears_outcomes = True  # If not, a success need not be recorded.
    hears_refusals = False  # Whether to work out `outcome.refused_by` for it.
    is_automatic = False
    is_found_for_all = False  # As its `Limit` is.
    # Its permit stands for a slot, so a nested call that borrows the slot shares the permit.
    is_lease = False
    next_decision = NEVER  # When to call `decide`. It is read again after `acquire`, `record` and `decide`.
    is_remote = False  # As its `Limit` is.
    is_unreachable = False  # Its server does not answer.
    remote_cooldown = -NEVER  # The end of a cooldown that another process has begun.

    @abstractmethod
    def ready_at(self, demand: Demand, now: float) -> float:
        """When the job may start. `NEVER` means that time alone will not do it."""

    def rejection(self, demand: Demand, now: float) -> BaseException | None:
        """The error to fail the job with, unsent, if it is not worth waiting. A new one for each call."""
        return None

    @abstractmethod
    def acquire(self, demand: Demand, now: float) -> Permit | None:
        """The job starts. With no permit, the limiter hears no more of it."""

    def enter(self, permit: Permit, now: float) -> None:
        """The callable is being entered."""

    def forgo(self, permit: Permit, now: float) -> None:
        """The callable will never be entered."""

    def correct(self, permit: Permit, cost: Cost, now: float) -> None:
        """The start really cost this much, in the units that are named."""

    def refund(self, permit: Permit, now: float) -> None:
        """Its call through `slot()` or a client is charged the start. `correct` gives back other units."""

    def record(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        """The outcome is known. It is `None` if it says nothing about the server, as for a cancel."""

    def release(self, permit: Permit, now: float) -> None:
        """The callable is over, and its slot is given back."""

    def decide(self, now: float, has_work: bool) -> None:
        """Called once `next_decision` has come, and any cooldown is over."""

    def cool(self, until: float, now: float) -> None:
        """A cooldown began or grew."""

    def pause(self) -> None:
        """The queue was paused or stopped."""

    def inherit(self, old: "Limiter", *, sole_heir: bool) -> None:
        """This limiter replaces `old`, whose recent starts still count."""

    def recount(self, held: list[Permit], unentered: list[Permit]) -> None:
        """Ctrl-C cut a step short. These are all of its permits not yet released, and not yet entered."""

    def ceiling(self) -> float:
        """With no `rate` of its own: the starts a second that it holds the work to now, for stats."""
        return NEVER

    def quiet_at(self) -> float:
        """When a new limiter would do as well as this one, if nothing more starts."""
        return -NEVER

    def close(self) -> list[Thread]:
        """No more starts will be asked of it. Returns its threads, which are on their way out."""
        return []
