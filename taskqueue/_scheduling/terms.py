"""The terms on which a job runs: its options, and its place among the jobs that it belongs with."""

from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

from .._limits.interface import ONE_START, Cost, Permit
from .._limits.keys import KeyLimits
from .._values.retry import Retry

NO_RETRY = Retry(0)


class Group:
    """The jobs of one stream, which the stream can stop together.

    The scheduler also counts here what the stream needs to know to decide how far it reads ahead.

    Attributes:
        fn: The stream's function as the user gave it. That of a job may wrap it.
        inputs_of: Gives the files and iterators in a job's items, if the job is a batch.
        store: Called outside the lock with a job that has succeeded, and with its result. The job
            keeps its slot, and its task stays unsettled, until any future that this returns is done.
        shows_failures: Given the same, says whether the result itself tells which of its parts have failed.
        on_no_result: Called outside the lock with an attempt whose function has ended in any other way, and
            with whether that was a failure of its own.
        wake: Called outside the lock when the stream may want to read further.
        can_read_on: Says whether the stream has more items, and room to read them.
        has_unread: Says whether it has more items, whether or not there is room for them.
        stop_reason: Set once no more jobs of the stream may start.
        lets_started_finish: Even then, a job that has acted on the outside world may go on to its end.
        given_up_in_a_row: How many of its jobs have failed since one has returned. They are counted by what
            had been given up, and by the serial of the last attempt before them that is still running.
        has_hidden_failure: A job has returned a result although the queue had given up on a call of it.
        held_back: How many of its jobs wait for their key, or for the delay before a retry.
        held_back_by_key: The same count for each key that has any.
        look_ahead: How many more items than usual the stream should read.
        begun: How many of its jobs have begun. Only a subclass of the scheduler fills in this and the next.
        depends_on: What its jobs have needed so far.
    """

    def __init__(
        self,
        fn: Callable[..., object],
        wake: Callable[[], object],
        can_read_on: Callable[[], bool],
        has_unread: Callable[[], bool],
    ) -> None:
        self.fn = fn
        self.inputs_of: Callable[[Any], list[Any]] | None = None
        self.store: Callable[[Any, object], Future[Any] | None] | None = None
        self.shows_failures: Callable[[Any, object], bool] = lambda job, value: False
        self.on_no_result: Callable[[Any, bool], None] | None = None
        self.wake = wake
        self.can_read_on = can_read_on
        self.has_unread = has_unread
        self.stop_reason: str | None = None
        self.lets_started_finish = False
        self.has_hidden_failure = False
        self.held_back = 0
        self.held_back_by_key: dict[Hashable, int] = {}
        self.look_ahead = 0
        self.begun = 0
        self.given_up_in_a_row: Counter[tuple[Hashable, int]] = Counter()
        self.depends_on: dict[Any, Any] = {}

    def count_held_back(self, key: Hashable, change: int) -> None:
        self.held_back += change
        count = self.held_back_by_key.pop(key, 0) + change
        if count:
            self.held_back_by_key[key] = count


class Bill:
    """What one attempt costs, and the permits on which that was charged. `set_cost` corrects those.

    Attributes:
        counted: What the queue's ledger has entered for it so far.
        stated: The units in which replies have replaced its estimate,
        corrected: and those in which `set_cost` has.
    """

    def __init__(self, cost: Cost, permits: list[Permit]) -> None:
        self.cost = cost
        self.permits = permits
        self.gates: tuple[Any, ...] = ()  # Those of the block that has taken it over. Jobs may wait there.
        self.counted: dict[str, float] = {}
        self.stated: set[str] = set()
        self.corrected: set[str | None] = set()
        self.has_paid_call = False


class Terms:
    """Jobs that are added in the same way share one of these, so it is never changed once it is in use.

    A nested job, which is one that runs inside another's attempt, always has terms of its own. The values
    below are the defaults, so that making or copying one costs only for the fields that are set.
    """

    priority: float = 0
    cost: Cost = ONE_START
    key: Hashable = None
    key_limits: KeyLimits | None = None  # `None` if the job passes no key's gate.
    retry: Retry = NO_RETRY
    has_default_retry = False  # The user gave no `retry`, so its count is no hard bound.
    timeout: float | None = None
    deadline: float | None = None
    is_block = False  # The job has no function. Its caller runs code of its own, as in a `slot()`.
    is_fired = False  # It was added by `fire`, so nobody will read its result.
    is_follow_up = False  # A task has added it, and does not enclose it. Only a budget goes by this.
    group: Group | None = None
    seniority = 0  # The number of a job whose place in line it takes, such as the outermost one around it.
    idempotent: bool | None = None  # These two are only passed on, to the rules that judge failures.
    rerun: bool | None = None

    # The rest is set only for a nested job. The attempts that it names are of the class `Attempt`.
    parent: Any = None  # The innermost attempt of the same queue that it runs in.
    enclosing: tuple[Any, ...] = ()  # All that it runs in, of any queue, innermost first.
    lenders: tuple[Any, ...] = ()  # The attempts whose slots it may borrow, innermost first.
    is_borrowing = False  # It has a loan at the gate that is asking its limiters about it just now.
    bill: Bill | None = None  # That of its parent, if it has taken over the parent's cost.

    is_plain = True  # It has no key, time limit or parent.

    def changed(self, **values: Any) -> "Terms":
        terms = Terms()
        terms.__dict__.update(self.__dict__, **values)
        terms.is_plain = not (terms.key_limits or terms.timeout or terms.parent) and terms.deadline is None
        return terms

    def nest_in(self, parent: Any) -> None:
        self.is_plain = False
        self.parent = parent
        self.seniority = parent.job.terms.seniority or parent.job.number
