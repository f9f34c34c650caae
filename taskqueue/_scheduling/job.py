"""The records that the scheduler moves about."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .._limits.interface import ONE_START, Cost, Meter, Permit
from .._limits.keys import KeyLimits
from .._retry import Retry
from .timers import Booking

if TYPE_CHECKING:
    from .gates import KeyGate, RunnerGate

_NO_RETRY = Retry(0)


@dataclass(slots=True)
class Terms:
    """How a job is to be run. Jobs added the same way share one, so it is never changed."""

    priority: float = 0
    cost: Cost = field(default_factory=lambda: ONE_START)
    key: Hashable = None
    key_limits: KeyLimits | None = None
    retry: Retry = _NO_RETRY
    timeout: float | None = None
    deadline: float | None = None
    fired: bool = False
    is_plain: bool = field(init=False)  # Nothing but its place in the line matters, unless it fails.

    def __post_init__(self) -> None:
        self.is_plain = not (self.key_limits or self.timeout or self.deadline or self.fired)


class Job:
    """The queue's side of a task. A million may wait at once, so it is kept small.

    Its `place` is a `Line`, a `Booking` while it waits to retry, its `Attempt` while it holds a
    slot, or `None`. Its `future` is `None` once the outcome is known.
    """

    __slots__ = (
        *("args", "context", "fn", "kwargs"),
        *("future", "host", "loop"),
        *("expiry", "key", "place", "priority", "runner", "terms", "ticket", "tries"),
    )

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: Context,
        terms: Terms,
    ) -> None:
        self.fn = fn
        self.args = args
        self.kwargs = kwargs or _NO_KEYWORDS
        self.context = context
        self.terms = terms
        self.priority = terms.priority
        self.ticket = self.tries = 0
        self.place: object = None
        self.runner: RunnerGate
        self.key: KeyGate | None = None
        self.expiry: Booking | None = None
        # The runtime's own; the core only carries them.
        self.future: Any = None
        self.loop: Any = None
        self.host: Any = None

    def release(self) -> None:
        """Let go of the user's objects. Finalisers may run, so not under the lock."""
        self.fn, self.args, self.kwargs, self.context = _released, (), _NO_KEYWORDS, _NO_CONTEXT


class Attempt:
    """One run of a job, from taking a slot to giving it back.

    It *concludes* when its outcome is known, and *ends* when its callable is over. The two
    differ when it is cancelled or times out; the slot is held until both have happened.
    """

    entered = False
    ended = False
    concluded = False
    abandoned = False  # Cancelled or timed out: what the callable returns is dropped.
    judging = False  # It timed out, and the user's classifiers have yet to say what follows.
    retry_in = 0.0
    permits: Sequence[Permit] = ()
    expiry: Booking | None = None
    # The runtime's own.
    thread: int | None = None
    handle: Any = None
    signal: Any = None
    signalled = False
    reason: object = None

    def __init__(self, job: Job) -> None:
        self.job = job
        self.number = job.tries
        self.runner = job.runner


class Verdict(NamedTuple):
    """What the user's classifiers made of an attempt."""

    error: BaseException | None = None
    retry_in: float | None = None
    cooldown: float | None = None
    refused_by: Sequence[Meter] = ()


SUCCESS = Verdict()

_NO_KEYWORDS: dict[str, Any] = {}
_NO_CONTEXT = Context()


def _released() -> None:
    raise RuntimeError("this job is over")
