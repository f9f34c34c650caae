"""The records that the scheduler moves about."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, Protocol

from .._limits.interface import ONE_START, Cost, Permit
from .._limits.keys import KeyLimits
from .._limits.outage import History
from .._time.timers import Timer
from .._values.retry import Retry
from .line import Line
from .states import NEW

NO_RETRY = Retry(0)


class Promise(Protocol):
    """Whoever waits for a job: a `Task`, or a caller that runs the job itself."""

    def done(self) -> bool: ...

    def _settle(self, status: int, value: Any, is_logged: bool = False) -> Callable[[], object] | None:
        """Take the outcome, unless there is one. Returns what to call once the lock is let go."""


@dataclass(eq=False)
class Group:
    """The jobs of one stream. Their retries go ahead of the items that have yet to start.

    Attributes:
        source: The stream's own input, which is no task's request body.
        store: Called with a job's arguments and result, outside the lock, when it has succeeded. The job
            keeps its slot, and its task stays unsettled, until any future that this returns is done.
        wake: Called outside the lock when the stream may want to read further.
        stop_reason: Set once nothing more of the stream may start.
        held_back: How many of the jobs are parked at their key, or backing off. The scheduler counts them.
        held_back_by_key: The same for each key that has any.
        task_keys: The keys that the jobs have used, up to a limit. Likewise the scheduler's.
        request_keys: The same for their attached requests.
    """

    source: object = None
    store: Callable[[tuple[Any, ...], object], "Future[Any] | None"] | None = None
    wake: Callable[[], object] | None = None
    stop_reason: str | None = None
    held_back: int = 0
    held_back_by_key: dict[Hashable, int] = field(default_factory=dict)
    task_keys: set[Hashable] = field(default_factory=set)
    request_keys: set[Hashable] = field(default_factory=set)


@dataclass(slots=True)
class Charge:
    """An attempt's cost, which its first call takes over. `set_cost` corrects all of these permits."""

    cost: Cost
    permits: Sequence[Permit]  # Of whichever attempt pays now.
    kept: Sequence[Permit] = ()  # Of the attempts that paid before, and have not been given these back.
    request_key: Hashable = None  # If a request pays. Others may be parked there.


@dataclass(slots=True)
class JobOptions:
    """How a job is to be run. Jobs added the same way share one, so it is never changed once in use."""

    priority: float = 0
    cost: Cost = field(default_factory=lambda: ONE_START)
    key: Hashable = None
    key_limits: KeyLimits | None = None  # `None` if the job passes no key's gate.
    retry: Retry = NO_RETRY
    has_default_retry: bool = False  # Then failures that are the server's fault do not count against it.
    timeout: float | None = None
    deadline: float | None = None
    longest_hold: float | None = None  # How long it sits out an unexplained hold, if less than its key.
    is_fired: bool = False
    is_call: bool = False  # Its caller runs it: a `slot()` or an attached request.
    is_request: bool = False
    group: Group | None = None
    parent: "Attempt | None" = None  # The task or block of this queue that it is nested in.
    lender: "Attempt | None" = None  # The attempt whose slot it may borrow.
    enclosing: tuple[Any, ...] = ()  # Everything that it is nested in, of any queue, innermost first.
    charge: Charge | None = None  # Set on a call's own options, if it takes over its parent's cost.
    to_refund: Sequence[Permit] = ()  # Likewise: its parent's permits of limits that it has yet to reach.
    expects_refund: bool = False  # Only ever set on the copy that limiters are shown.
    # False promises no key, time limit or parent, and no fired task or request, so those checks are skipped.
    has_extras: bool = True

    def for_sharing(self) -> "JobOptions":
        """Work out `has_extras`. That pays for options that many jobs will use, once they are all set."""
        extras = self.key_limits, self.timeout, self.deadline, self.parent, self.lender
        self.has_extras = self.is_fired or self.is_request or any(extra is not None for extra in extras)
        return self

    def copy(self) -> "JobOptions":
        """Takes a fifth of the time of `dataclasses.replace`."""
        return JobOptions(
            self.priority,
            self.cost,
            self.key,
            self.key_limits,
            self.retry,
            self.has_default_retry,
            self.timeout,
            self.deadline,
            self.longest_hold,
            self.is_fired,
            self.is_call,
            self.is_request,
            self.group,
            self.parent,
            self.lender,
            self.enclosing,
        )


class Job:
    """The queue's side of a task. A million may wait at once, so it is kept small."""

    __slots__ = (
        *("args", "context", "fn", "kwargs", "loop", "options"),
        *("attempt", "deadline_timer", "key_gate", "line", "queued_at", "runner", "state", "task", "ticket"),
    )
    ticket: int  # Its place among jobs of the same priority.
    queued_at: float  # When it last joined a line. It is only kept for `on_event`.
    runner: Any  # The `Runner` that its attempts start on.

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: Context,
        options: JobOptions,
        loop: Any,
    ) -> None:
        self.fn = fn
        self.args = args
        self.kwargs = kwargs or NO_KEYWORDS
        self.context = context
        self.options = options
        self.loop = loop  # Where a coroutine of this job runs. `None` is the library's own loop.
        self.state = NEW
        self.task: Promise | None = None  # `None` before it is added, and again once it is settled.
        self.line: Line[Job] | None = None
        self.attempt: Attempt | None = None  # The latest.
        self.key_gate: Any = None  # A `KeyGate`.
        self.deadline_timer: Timer | None = None

    def drop_arguments(self) -> None:
        """Let go of the user's objects. Finalisers may run, so not under the lock."""
        self.fn, self.args, self.kwargs, self.context = _dropped, (), NO_KEYWORDS, EMPTY_CONTEXT


class Attempt:
    """One run of a job, from taking a slot to giving it back."""

    spacing = 0.0  # The most that any of its permits took from an even schedule.
    retry_in = 0.0
    function = 0  # Its function's identity, where that is needed after the job has let go of the function.
    history: History | None = None  # The job's failures so far.
    stop_reason: tuple[object] | None = None  # Set once its callable has been asked to stop.
    bodies: object = None  # The classifier's note of its request bodies. The scheduler only passes it on.
    charge: Charge | None = None  # Once its cost has been corrected or taken over.
    is_refunded = False
    has_side_effects = False  # An attached client has sent a request for it that is unsafe to repeat.
    signal: Promise | None = (
        None  # Behind `current().signal`, if it was asked for. Settled with `stop_reason`.
    )

    def __init__(self, job: Job, serial: int, now: float) -> None:
        self.job = job
        self.serial = serial  # Tells which of two attempts started first.
        self.number = 1
        self.entered_at = now
        self.permits: Sequence[Permit] = ()
        self.unrecorded: Sequence[Permit] = ()  # Those whose limiters have yet to hear the outcome.
        self.is_heard = False  # Something wants to hear even of a success.
        self.timer: Timer | None = None  # Its timeout, and later the delay before its retry.
        self.runner = job.runner  # It changes if a thread hands a coroutine over to a loop.

    def follow(self, previous: "Attempt") -> None:
        self.number, self.history, self.bodies = previous.number + 1, previous.history, previous.bodies


NO_KEYWORDS: dict[str, Any] = {}
EMPTY_CONTEXT = Context()  # Shared, to save memory. Each attempt runs in a copy of its job's context.


def _dropped() -> None:
    raise RuntimeError("this job is over")
