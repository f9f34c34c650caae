"""The queue's side of a task or a block: a `Job` is its ticket, and an `Attempt` is one grant of that."""

from collections.abc import Callable
from contextvars import Context
from typing import Any, Protocol

from .._admission.gates import Site
from .._admission.ticket import Grant, Terms, Ticket
from .._values.outcome import Outcome
from .states import NEW

NO_KEYWORDS: dict[str, Any] = {}
EMPTY_CONTEXT = Context()  # Shared, to save memory. Each attempt runs in a copy of its job's context.


class Runner(Site):
    """A site that runs attempts. It is called under the lock, so it must not block."""

    def start(self, attempt: "Attempt") -> bool | None:
        """Have the attempt run, and report its end. Returns true if its callable is entered right now."""
        raise NotImplementedError

    def interrupt(self, attempt: "Attempt") -> None:
        """Make the callable stop, if that can be done."""

    def restart(self, attempts: list["Attempt"]) -> None:
        """Ctrl-C cut a step short. Start those of these attempts that were not started."""

    def activity(self) -> list[tuple["Attempt", int | None]]:
        """Its attempts, each with the thread that runs it, if known. For the virtual clock."""
        raise NotImplementedError


class RetryGuard(Protocol):
    """Keeps a task from being run again on inputs that an attempt has used up. It runs without the lock."""

    @property
    def has_inputs(self) -> bool:
        """Whether the task has any that an attempt could use up."""

    def prepare_retry(self, job: "Job", outcome: Outcome) -> "RetryGuard | None":
        """The attempt has failed. Raises to fail the task instead. Returns what the retry inherits."""

    def before_retry(self, job: "Job") -> None:
        """The retry is about to call the function. Raises to fail the task instead."""


class Job(Ticket):
    __slots__ = ("args", "context", "kwargs", "loop", "state")

    site: Runner
    grant: "Attempt | None"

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
        self.task = None
        self.line = None
        self.grant = None
        self.gate = None
        self.deadline_timer = None

    def drop_arguments(self) -> None:
        """Let go of the user's objects. Finalisers may run, so not under the lock."""
        self.fn = _dropped
        self.args = ()
        self.kwargs = NO_KEYWORDS
        self.context = EMPTY_CONTEXT


class Attempt(Grant):
    """One run of a job."""

    ticket: Job
    site: Runner
    guard: RetryGuard | None = None
    has_failed = False
    paid_retries = 0  # How often it may be run again if a reply that was paid for breaks off.
    has_side_effects = False  # An attached client has made a request for it that is unsafe to repeat.

    def follow(self, previous: Grant) -> None:
        assert isinstance(previous, Attempt)
        super().follow(previous)
        self.guard = previous.guard


def _dropped() -> None:
    raise RuntimeError("this job is over")
