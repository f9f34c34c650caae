"""The queue's side of a task or a `slot()` block. A `Job` waits, and each of its starts is an `Attempt`."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import Context
from typing import Any, Protocol

from .._limits.interface import Permit
from .._support.log import name_of
from .._time.timers import Timer
from .gates import Gate, LimitedGate
from .line import Line
from .states import NEW
from .terms import Bill, Terms

NO_KEYWORDS: dict[str, Any] = {}
EMPTY_CONTEXT = Context()  # Shared, to save memory. Each attempt runs in a copy of its job's context.


class Promise(Protocol):
    """Whoever waits for a job's outcome: a `Task`, or a caller that does the work itself."""

    def done(self) -> bool: ...

    def _is_awaited(self) -> bool:
        """Whether a thread, a coroutine or a callback is waiting for the outcome."""

    def _settle(self, status: int, value: Any, is_logged: bool = False) -> Callable[[], object] | None:
        """Take the outcome, unless there is one. Returns what to call once the lock is let go."""


class Runner(Gate):
    """A place where attempts run: the thread pool, an event loop, or the callers' own threads.

    It is a gate too, because it may have no thread to spare. It is called under the lock, so it never blocks.
    """

    loop: Any = None  # The event loop that its work needs.
    runs_in_caller = False  # Its jobs are run by their own callers, who wait for that.

    def __init__(self) -> None:
        super().__init__()
        self.jobs = 0  # How many jobs need it, whether they wait or run.
        self.seconds_not_begun = 0.0  # Of a rate's schedule, that went to attempts which it has yet to begin.

    def start(self, attempt: "Attempt") -> bool | None:
        """Have the attempt run, and report its end. Returns true if its work begins at this very moment."""
        raise NotImplementedError

    def interrupt(self, attempt: "Attempt") -> None:
        """Make the work stop, if that can be done."""

    def restart(self, attempts: list["Attempt"]) -> None:
        """Ctrl-C cut a step short. Start those of these attempts that were not started."""

    def thread_of(self, attempt: "Attempt") -> int | None:
        """The id of the thread that runs one of its attempts, if known. The virtual clock asks for this."""
        raise NotImplementedError

    def retire(self) -> None:
        """No job needs it any more."""


class Job:
    """Something that wants to start. A million may wait, so it is kept small."""

    __slots__ = (
        "args",
        "attempt",
        "context",
        "deadline_timer",
        "fn",
        "gates",
        "kwargs",
        "line",
        "loop",
        "number",
        "queued_at",
        "record",
        "runner",
        "state",
        "task",
        "terms",
    )

    runner: Runner
    gates: tuple[LimitedGate, ...]  # Those that it must pass. The last is that of the queue as a whole.
    number: int  # Its place among jobs of the same priority. Lower goes first.
    queued_at: float  # When it last joined a line.
    record: Any  # Left for a subclass of the scheduler, which may keep notes on each job.

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: Context,
        terms: Terms,
        loop: Any,
    ) -> None:
        self.fn = fn
        self.args = args
        self.kwargs = kwargs or NO_KEYWORDS
        self.context = context
        self.terms = terms
        self.loop = loop  # Where a coroutine of this job runs. `None` is the library's own loop.
        self.state = NEW
        self.task: Promise | None = None  # Set from when the job is added until it is settled.
        self.record = None
        self.line: Line | None = None
        self.attempt: Attempt | None = None  # The latest one.
        self.deadline_timer: Timer | None = None

    def name(self) -> str:
        """For messages, such as "'fetch'" or "a slot() block of 'fetch'"."""
        if not self.terms.is_block:
            return name_of(self.fn)
        what = self.fn()  # A block's function does nothing but say what kind of block it is.
        parent = self.terms.parent
        if parent is None or parent.job.task is None or parent.job.terms.is_block:
            return str(what)
        return f"{what} of {name_of(parent.job.fn)}"

    def parents(self) -> Iterator["Attempt"]:
        """The attempts of the same queue that it is nested in, innermost first."""
        parent = self.terms.parent
        while parent is not None:
            yield parent
            parent = parent.job.terms.parent

    def note_reply(self, has_reply: bool) -> None:
        """Tell all that it runs in, of any queue, whether it has got what it was for."""
        for _, attempt, _ in self.terms.enclosing:
            attempt.unanswered = None if has_reply else (self.terms.key,)

    def take_place_of(self, other: "Job") -> None:
        """From now on it lines up where the other stood, unless its priority is higher."""
        self.terms = self.terms.changed(
            seniority=self.terms.seniority or abs(other.terms.seniority or other.number),
            priority=max(self.terms.priority, other.terms.priority),
        )

    def outermost(self) -> "Job":
        """The job that a nested one is part of, or else itself."""
        job = self
        while job.terms.parent is not None:
            job = job.terms.parent.job
        return job

    def drop_arguments(self) -> None:
        """Let go of the user's objects. Their finalisers may run, so never call this under the lock."""
        if not self.terms.is_block:
            self.fn = str
        self.args = ()
        self.kwargs = NO_KEYWORDS
        self.context = EMPTY_CONTEXT


class Attempt:
    """One start of a job, from taking a slot to giving it back."""

    number = 1  # Which of the job's starts it is.
    bill: Bill | None = None  # Made when its cost is first corrected or taken over.
    is_taken_over = False  # A block inside it has taken over its start.
    is_call = True  # It has made no call of its own, and so counts as one.
    has_succeeded = False
    has_side_effects = False  # It was seen to act on the outside world, or to add a task that may.
    paused_at: float | None = None  # When the latest pause began that it has asked for, and so may end.
    is_excused = False  # It may be waiting for a task that it has added, so automatic caps leave it out.
    # The key of a call of it that the queue has given up on, unless a later call has made up for that.
    unanswered: tuple[Hashable] | None = None
    has_met_trouble = False  # Its latest call has failed by the other side's doing.
    lacks_budget = False  # A budget has refused a call of it. Nothing makes up for that.
    has_sent = False  # A request of it has started, or one of a job that is nested in it.
    retry_in: float | None = None  # If it has failed and is retried: how many seconds after its release.
    keeps_place = False  # Its retry returns to its old place in line, and not to the back.
    timer: Timer | None = None  # Its timeout, and later the delay before its retry.
    stop_reason: tuple[object] | None = None  # Set once its work has been asked to stop.
    signal: Promise | None = None  # Behind `current().signal`, if that was asked for.
    watches_signal = False  # It was the job's own function that asked.
    caller: Any = None  # Who runs it, if that is the job's own caller.
    shared_slots: "dict[Gate, list[Attempt]] | None" = None  # These two belong to `loans.py`.
    borrowers: dict[Line, None] | None = None

    def __init__(self, job: Job, serial: int, now: float) -> None:
        self.job = job
        self.serial = serial  # Tells which of two attempts began first.
        self.runner = job.runner  # It changes if a thread hands a coroutine over to a loop.
        self.entered_at = now
        self.is_over = False  # It has given its slot back.
        self.permits: Sequence[Permit] = ()  # One from each limiter that wants to hear how it goes.
        self.unfinished: Sequence[Permit] = ()  # Those whose limiters have yet to hear the outcome.
        self.awaits_entry = False  # Its limiters have yet to hear that its work has begun.
        self.spacing = 0.0  # The most seconds that any of its permits took from an even schedule.

    @property
    def lacks_reply(self) -> bool:
        """If so, what it returns may be a stopgap, and what it raises is not its own doing."""
        return self.lacks_budget or self.unanswered is not None
