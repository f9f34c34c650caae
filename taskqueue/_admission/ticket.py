"""The records that admission moves about. A `Ticket` waits, and each of its starts is a `Grant`."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from .._limits.interface import ONE_START, Cost, Permit
from .._limits.keys import KeyLimits
from .._support.log import name_of
from .._time.timers import Timer
from .._values.outcome import Outcome
from .._values.retry import Retry
from .gates import KeyGate, ServerGate, Site
from .health import History
from .line import Line
from .parties import Party, PartyGate

NO_RETRY = Retry(0)


class Promise(Protocol):
    """Whoever waits for a ticket's outcome: a `Task`, or a caller that does the work itself."""

    def done(self) -> bool: ...

    def _settle(self, status: int, value: Any, is_logged: bool = False) -> Callable[[], object] | None:
        """Take the outcome, unless there is one. Returns what to call once the lock is let go."""


@dataclass(eq=False)
class Group:
    """The tickets of one stream. Their retries go ahead of the items that have yet to start.

    Attributes:
        source: The stream's own input, which is no task's request body.
        store: Called with a job's arguments and result, outside the lock, when it has succeeded. The job
            keeps its slot, and its task stays unsettled, until any future that this returns is done.
        wake: Called outside the lock when the stream may want to read further.
        stop_reason: Set once nothing more of the stream may start.
        lets_requests_finish: Even then, a task that has sent a request may send its others.
        held_back: How many of its tasks are parked at their key, or backing off. Admission counts them.
        held_back_by_key: The same for each key that has any.
        can_read_on: Whether the stream has more items, and room to read them.
        size: How many items it has read.
        look_ahead: How many more than usual it should read, so that a probe can come from far ahead.
        suspects: How many of its tasks have been at fault, and let others go first.
        gates: Those that its tasks have used, and those that their requests have, up to a limit.
    """

    source: object = None
    store: Callable[[tuple[Any, ...], object], "Future[Any] | None"] | None = None
    wake: Callable[[], object] | None = None
    stop_reason: str | None = None
    lets_requests_finish: bool = False
    held_back: int = 0
    held_back_by_key: dict[Hashable, int] = field(default_factory=dict)
    can_read_on: Callable[[], bool] = bool
    size: int = 0
    look_ahead: int = 0
    suspects: int = 0
    gates: tuple[dict[Hashable, KeyGate], ...] = field(default_factory=lambda: ({}, {}))

    def count_held_back(self, key: Hashable, change: int) -> None:
        self.held_back += change
        count = self.held_back_by_key.get(key, 0) + change
        if count:
            self.held_back_by_key[key] = count
        else:
            del self.held_back_by_key[key]


@dataclass(slots=True)
class Charge:
    """A task's cost, which its first call takes over. `set_cost` corrects all of these permits."""

    cost: Cost
    permits: Sequence[Permit]  # Of whichever grant pays now.
    kept: list[Permit]  # Of the grants that paid before, and have not been given these back.
    gate: KeyGate | None = None  # If a request pays. Others may be parked there.


@dataclass(slots=True)
class Terms:
    """On what terms a ticket runs.

    Tasks that are added the same way share one of these, so it is never changed once in use. A nested call
    and a request each have their own, and only for those does admission fill in the last group of fields.
    """

    priority: float = 0
    cost: Cost = field(default_factory=lambda: ONE_START)
    key: Hashable = None
    key_limits: KeyLimits | None = None  # `None` if the ticket passes no key's gate.
    retry: Retry = NO_RETRY
    has_default_retry: bool = False  # Then failures that are the server's fault do not count against it.
    deadline: float | None = None
    is_call: bool = False  # Its caller does the work: a `slot()` or an attached request.
    timeout: float | None = None
    is_fired: bool = False
    group: Group | None = None

    parent: "Grant | None" = None  # The task or block of this queue that it is nested in.
    seniority: int = 0  # The number of the outermost of those, whose place in line it takes.
    lenders: "tuple[Grant, ...]" = ()  # Those whose slot it may borrow, innermost first.
    enclosing: tuple[Any, ...] = ()  # Everything that it is nested in, of any queue, innermost first.
    idempotent: bool | None = None  # What its view says of repeating a request.

    # False promises no key, time limit or parent, and no fired task, so those checks are skipped.
    has_extras: bool = True
    # These two are only ever set on a copy that limiters are shown.
    expects_refund: bool = False
    is_probe: bool = False

    # Of a request.
    party: Party | None = None  # As it presents itself.
    endpoint: str = ""
    is_repeatable: bool = False

    is_borrowing: bool = False
    trial_for: PartyGate | None = None  # It tests whether that gate's stop holds for its endpoint too.
    charge: Charge | None = None  # If it has taken over its parent's cost.
    to_refund: Sequence[Permit] = ()  # Its parent's permits of the limits that it has yet to reach.

    def for_sharing(self) -> "Terms":
        """Work out `has_extras`. That pays for terms that many tasks will use, once they are all set."""
        extras = (self.key_limits, self.timeout, self.deadline, self.parent)
        self.has_extras = self.is_fired or any(extra is not None for extra in extras)
        return self

    def nest_in(self, parent: "Grant") -> None:
        self.parent = parent
        self.seniority = parent.ticket.terms.seniority or parent.ticket.number

    def copy(self) -> "Terms":
        """Of the fields up to `idempotent`. The rest begin afresh."""
        return Terms(
            self.priority,
            self.cost,
            self.key,
            self.key_limits,
            self.retry,
            self.has_default_retry,
            self.deadline,
            self.is_call,
            self.timeout,
            self.is_fired,
            self.group,
            self.parent,
            self.seniority,
            self.lenders,
            self.enclosing,
            self.idempotent,
        )


class Ticket:
    """Something that wants to start: a task, a block or a request. A million may wait, so it is kept small.

    Until it is over, it is in one of three places: in a `line`, backing off, or holding a `grant`.
    """

    __slots__ = (
        "deadline_timer",
        "fn",
        "gate",
        "grant",
        "line",
        "number",
        "queued_at",
        "site",
        "task",
        "terms",
    )

    is_request: ClassVar[bool] = False

    fn: Callable[..., Any]  # Names it in messages. Tickets with the same code are expected to behave alike.
    args: tuple[Any, ...]  # Only a task has these two.
    kwargs: dict[str, Any]
    terms: Terms
    task: Promise | None  # `None` before it is added, and again once it is settled.
    site: Site
    gate: KeyGate | None
    number: int  # Its place among tickets of the same priority.
    line: "Line[Ticket] | None"
    grant: "Grant | None"  # The latest.
    queued_at: float  # When it last joined a line. It is only kept for `on_event`.
    deadline_timer: Timer | None

    def name(self) -> str:
        """Such as "'fetch'", "a slot() block" or "a request of 'fetch'"."""
        if not self.terms.is_call:
            return name_of(self.fn)
        what = "a request" if self.is_request else "a slot() block"
        parent = self.terms.parent.ticket if self.terms.parent else None
        if parent is None or parent.task is None or parent.terms.is_call:
            return what
        return f"{what} of {name_of(parent.fn)}"

    @property
    def path(self) -> tuple[KeyGate, ...]:
        """The gates of its key that it passes, outermost first."""
        return self.gate.path if self.gate else ()

    @property
    def is_nested(self) -> bool:
        """Whether it is a `slot()` or a call through `wrap`, inside a task or block of this queue."""
        return self.terms.parent is not None and not self.is_request

    def outermost(self) -> "Ticket":
        """The task or block that a nested call is part of, or else itself."""
        ticket = self
        while ticket.terms.parent is not None:
            ticket = ticket.terms.parent.ticket
        return ticket


class Grant:
    """One start of a ticket, from taking a slot to giving it back."""

    number = 1  # Which of the ticket's starts it is.
    spacing = 0.0  # The most that any of its permits took from an even schedule.
    function = 0  # The identity of the ticket's function, where that is needed after it has been let go.
    history: History | None = None  # The ticket's failures so far.
    charge: Charge | None = None  # Once its cost has been corrected or taken over.
    open_reply: Outcome | None = None  # A success whose body is still to come, or how that then failed.
    has_sent = False  # A request of its own has started. Only a stream's tasks keep track.
    is_refunded = False
    is_probe = False
    probed: tuple[ServerGate, ...] = ()  # The gates that wait for its answer. It may leave them before that.
    is_suspect = False  # Its ticket waits for a retry, and is counted among its lane's suspects.
    rejected_at: ServerGate | None = None  # The party of a request of its own that got a 401 or a 402.
    is_retried = False  # It has failed, and its ticket lines up again after its release,
    retry_in = 0.0  # and so many seconds.
    timer: Timer | None = None  # Its timeout, and later the delay before its retry.
    stop_reason: tuple[object] | None = None  # Set once its work has been asked to stop.
    signal: Promise | None = None  # Behind `current().signal`, if that was asked for.

    def __init__(self, ticket: Ticket, serial: int, now: float) -> None:
        self.ticket = ticket
        self.serial = serial  # Tells which of two grants came first.
        self.site = ticket.site  # It changes if a thread hands a coroutine over to a loop.
        self.entered_at = now
        self.awaits_entry = False  # It has permits, and their limiters have yet to hear that it began.
        self.is_over = False  # It has given its slot back.
        self.permits: Sequence[Permit] = ()
        self.unfinished: Sequence[Permit] = ()  # Those whose limiters have yet to hear the outcome.

    def follow(self, previous: "Grant") -> None:
        self.number = previous.number + 1
        self.history = previous.history

    def can_be_refunded(self) -> bool:
        return not (self.is_refunded or self.is_over or self.stop_reason)

    def is_inside(self, other: "Grant") -> bool:
        parent = self.ticket.terms.parent
        while parent is not None and parent is not other:
            parent = parent.ticket.terms.parent
        return parent is other
