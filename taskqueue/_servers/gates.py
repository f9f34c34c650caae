"""The gates that make tasks and HTTP requests wait for the servers that they call.

A *gate* is a set of limits that a job must pass to start. A task passes the `ServerGate` of its key, and then
the queue's own gate. A request passes the `ServerGate` of its host, and then the `RequestGate`. So a request
never waits for a slot that tasks hold.

Within a server, an *account* is one credential, and a *backend* is what answers it: accounts share one until
they prove to have limits of their own. A *finder* learns a backend's rate and cap from its refusals.
A job's `record` is its `Call`, which names its account and backend.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

from .._limits.automatic import AutoConcurrency, AutoRate
from .._limits.finder import Finder
from .._limits.interface import Limit, Limiter
from .._limits.keys import KeyLimits
from .._limits.slot_finder import SlotFinder
from .._scheduling import loans
from .._scheduling.gates import LimitedGate, Surroundings, in_asking_order
from .._scheduling.job import Job
from .._scheduling.keys import KeyGate, Keys
from .._scheduling.line import Waitlist
from .._support.log import identity_of
from .._support.recent import MOST_REMEMBERED, remember
from .._time.clock import NEVER
from .._values.stats import Counters
from .backend import Backend
from .call import Call
from .patience import Patience
from .server import Server

_ASK_AGAIN_AFTER = 0.05  # Seconds for which a request gives way to an urgent task, before it looks again.


class Policy(NamedTuple):
    """What the user's settings say about every server.

    Attributes:
        reads_quotas: Whether to keep to the quotas that servers state. `rate=None` turns that off.
    """

    patience: Patience
    reads_quotas: bool


class Found(NamedTuple):
    """What is remembered of a server while its key is idle."""

    has_answered: bool = False
    rate: float = 0.0
    limit: float = 0.0


class Trouble(NamedTuple):
    """One that the log has told of, and has not yet said to be over."""

    since: float
    is_given_up: bool


class TaskCall(Call):
    """A task, taken for one call. If it turns out to make requests, those are the real calls.

    Attributes:
        requests: How many requests of its attempt are under way, whether they wait or are in flight.
        requests_made: How many it has made in all.
        latest_fallback: The `fallback` of its latest request.
        has_requests: The attempt has made one, even if a journal answered it.
        unsent: If the attempt has a timeout: its latest request, until that is sent.
        time_excused: The seconds that do not count against that timeout, as counted up to `excused_at`.
        rejected: A request of the attempt whose credentials were turned down.
        given_up_on: The account of a request of the attempt that failed, if the queue had given up on that.

    The rest is left for the rules that judge the task, which are in `service.py` and `http/`.
    """

    requests = 0
    requests_made = 0
    latest_fallback = 0
    has_requests = False
    unsent: Job | None = None
    time_excused = 0.0
    excused_at = -NEVER
    rejected: Call | None = None
    given_up_on: Any = None
    inputs: Any = None
    last_outcome: Any = None
    failed_request: Any = None
    requests_before = 0
    has_unsafe_failure = False


class ServerGate(KeyGate):
    """The gate of one key or host. Besides the limits that the user gave for that, it asks its `Server`."""

    server: Server
    backlog = 0  # For a key of tasks: how many of their requests wait.
    host: str | None = None
    paced_at = -NEVER  # When a call last started that `is_pacing` was true of.
    back_at = -NEVER  # When the log last said that it is back.
    holds_back: Callable[[Job], Waitlist | None] | None = None  # Only the gates of tasks have this.

    def __init__(self, around: Surroundings, counters: Counters, key: Hashable, limits: KeyLimits) -> None:
        super().__init__(around, counters, key, limits)
        self.held_back = Waitlist(is_for_key=True)  # The tasks that wait for its backlog to shrink.
        self.troubles: dict[Hashable, Trouble] = {}  # By what they concern, such as one credential.
        self._waitlists: dict[Hashable, Waitlist] = {}  # By what they wait for, such as one account.
        self._sweep_at_size = 0

    def call_of(self, job: Job, now: float) -> Call:
        """A million tasks may wait, so each gets its call only when it comes to the front."""
        call: Call | None = job.record
        if call is None:
            call = job.record = TaskCall()
            call.endpoint = identity_of(job.fn)
            describe_call(call, job)
            self.server.add(call, now)
        return call

    def kind_of(self, job: Job) -> Hashable:
        """Jobs of one kind wait for the same things, and share a line. Only the first of a line is asked."""
        # An untried call may have to wait until a retry has probed, and so must not stand in its way.
        is_untried = job.attempt is None
        if self.holds_back is not None:
            return identity_of(job.fn), job.terms.parent is None, is_untried
        call = job.record
        needs_budget = call.task in self._around.ledger.set_aside
        waits_alike = call.is_repeatable, call.longest_hold, call.blocks_a_loop, is_untried, needs_budget
        return call.account, call.endpoint, call.fallback, waits_alike

    def blocker(self, job: Job, now: float) -> Waitlist | None:
        if self.holds_back is not None and (waitlist := self.holds_back(job)):
            return waitlist
        call = job.record or self.call_of(job, now)
        # The calls that fill a found cap may be unable to end before this one does. That is so if it blocks
        # their event loop, or if its own caller keeps one of them open and so can lend that one's slot.
        is_borrowing = job.terms.lenders and loans.lender_at(job.gates[-1], job)
        wait = self.server.wait_for(call, now, needs_slot=not (call.blocks_a_loop or is_borrowing))
        if wait is None:
            return super().blocker(job, now)
        if wait.scope not in self._waitlists:
            if len(self._waitlists) > self._sweep_at_size:
                self._waitlists = {scope: it for scope, it in self._waitlists.items() if it.first()}
                self._sweep_at_size = 2 * len(self._waitlists) + 8
            self._waitlists[wait.scope] = Waitlist(is_for_key=True)
        return self._waitlists[wait.scope].until(wait.until, wait.reason)

    def waitlists(self, job: Job | None = None) -> Iterable[Waitlist]:
        scopes = self._waitlists
        call: Any = job and job.record
        if not scopes:
            return self.parked, self.parked_borrowers
        if call is None or call.backend.breaker.hold is not None or call.account.credit.holds:
            return self.parked, self.parked_borrowers, *scopes.values()
        own = (call.account, call.backend, (call.backend, "slots"), call.slots)
        return self.parked, self.parked_borrowers, *(scopes[scope] for scope in own if scope in scopes)

    def is_pacing(self, job: Job, moving_since: float = -NEVER) -> bool:
        """Whether a job waits for its server's own limit, or for a time that the server has named.

        A cap counts only if some call has started after `moving_since`. Otherwise those in it may have hung.
        """
        is_moving = job.record.account.used_at > moving_since
        reasons = ("rate", "cooldown", "concurrency") if is_moving else ("rate", "cooldown")
        paced = [it for it in self._waitlists.values() if it.reason in reasons]
        return job.line is not None and job.line.parked_on in paced

    def quiet_at(self) -> float:
        return max(super().quiet_at(), self.server.quiet_at())


def describe_call(call: Call, job: Job) -> None:
    terms = call.demand = job.terms
    call.most_retries = terms.retry.times
    call.are_retries_a_bound = not terms.has_default_retry


class ServerKeys(Keys):
    """The gates of tasks' keys. All limits are the gate's, and its server only watches for trouble."""

    most_remembered = MOST_REMEMBERED

    def __init__(
        self, around: Surroundings, policy: Policy, holds_back: Callable[[Job], Waitlist | None] | None
    ) -> None:
        super().__init__(around)
        self._policy = policy
        self._holds_back = holds_back
        self._found: dict[Hashable, Found] = {}

    def _make(self, counters: Counters, key: Hashable, limits: KeyLimits) -> ServerGate:
        gate = ServerGate(self._around, counters, key, limits)
        gate.holds_back = self._holds_back
        found = self._found.pop(key, Found())
        new_backend = self._configure(gate, limits, found)
        reads_quotas = self._policy.reads_quotas or bool(limits.rate)
        gate.server = Server(new_backend, self._policy.patience, reads_quotas)
        return gate

    def _configure(self, gate: ServerGate, limits: KeyLimits, found: Found) -> Callable[[], Backend]:
        gate.configure(limits.rate, limits.concurrency)
        for finder in finders_of(gate):
            finder.recall(found.rate, found.limit)
        return partial(Backend, None, None, self._policy.patience, found.has_answered)

    def _forget(self, gate: Any) -> None:
        has_answered = any(backend.breaker.has_answered for backend in gate.server.backends.values())
        paces = [finder.pace for finder in finders_of(gate) if finder.rate is not None]
        if type(gate.key) in (str, bytes, int, tuple, type(None)):
            rate, limit = (paces[0].rate, paces[0].limit) if paces else (0.0, 0.0)
            remember(self._found, gate.key, Found(has_answered, rate, limit))
        self._around.reporter.let_go_of(gate.server)  # Its last failure may hold a response.
        super()._forget(gate)


class HostKeys(ServerKeys):
    """The gates of hosts. Each has the limits that were given for it, and its server finds the others."""

    given_rate: float | None = None  # The queue's. Under it, a host goes slower only after a refusal.
    finds_caps = True  # False if refusals may be due to the calls of other processes.

    def _configure(self, gate: ServerGate, limits: KeyLimits, found: Found) -> Callable[[], Backend]:
        count_apart(gate, limits.rate, limits.concurrency, may_share=True)
        rate = next((limit for limit in limits.rate if isinstance(limit, AutoRate)), None)
        cap = limits.concurrency if isinstance(limits.concurrency, AutoConcurrency) else None
        finds_cap = cap is not None and self.finds_caps

        def new_backend() -> Backend:
            finder = rate.finder(gate, finds_cap, self.given_rate) if rate else None
            if finder is None and finds_cap:
                finder = Finder(gate, None, finds_cap=True)
            if finder is not None:
                finder.recall(found.rate, found.limit)
            new_slots = partial(SlotFinder, gate, cap.most_slots) if cap else None
            return Backend(finder, new_slots, self._policy.patience, found.has_answered)

        return new_backend


class KeyCounts(Keys):
    """With nothing attached, a key's limits hold for the requests of its tasks, on a count of their own."""

    def _make(self, counters: Counters, key: Hashable, limits: KeyLimits) -> KeyGate:
        gate = KeyGate(self._around, counters, key, limits)
        count_apart(gate, limits.rate, limits.concurrency, may_share=False)
        return gate


class RequestGate(LimitedGate):
    """The queue's limits, as they hold for all requests together.

    Attributes:
        charged: The limiters of the queue's own gate that count each request but a task's first as well.
    """

    def __init__(self, around: Surroundings, tasks: LimitedGate) -> None:
        super().__init__(around, Counters())
        self.charged: list[Limiter] = []
        self._tasks = tasks
        # Requests that wait in these two must not keep others behind them.
        self._behind_urgent = Waitlist()
        self._without_budget = Waitlist()

    def copy_limits(self, rates: tuple[Limit, ...], cap: int | Limit | None) -> None:
        """The queue's own gate has just been given these limits."""
        count_apart(self, rates, cap, may_share=False)
        of_tasks = {it: limit for it, limit in self._tasks.limiters.items() if not limit.is_cap}
        given = {it: limit for it, limit in of_tasks.items() if not limit.is_automatic}
        # A rate that can have only one count is asked by both, and refunds a task at its first request.
        shared = {it: limit for it, limit in given.items() if limit.second_count() is None}
        self.asked = [*self._around.ledger.for_requests, *in_asking_order(shared | self.limiters)]
        self.charged = [limiter for limiter in given if limiter not in shared]
        self.look_again()

    def blocker(self, job: Job, now: float) -> Waitlist | None:
        # Each request delays the next task, so a flood of them could keep an urgent task out for ever.
        tasks = self._tasks.parked
        line = tasks.first() if self.charged and tasks.reason == "rate" and tasks.opens_at > now else None
        if line is not None and line.head.terms.priority > job.terms.priority:
            return self._behind_urgent.until(min(tasks.opens_at, now + _ASK_AGAIN_AFTER), "rate")
        if job.attempt is not None and (until := self._around.ledger.retry_ready_at(job, now)) > now:
            return self._without_budget.until(until, "budget")
        return super().blocker(job, now)

    def waitlists(self, job: Job | None = None) -> Iterable[Waitlist]:
        return self.parked, self.parked_borrowers, self._without_budget


def count_apart(
    gate: LimitedGate, rates: tuple[Limit, ...], cap: int | Limit | None, *, may_share: bool
) -> None:
    """Give a gate of requests the limits that were given among these, each with a count apart from tasks'.

    Some rates, such as an `AdaptiveRate`, cannot be counted twice. With `may_share` the gate uses such a
    rate itself, and otherwise goes without it.
    """
    counts = (
        rate.second_count() or (rate if may_share and not rate.is_automatic else None) for rate in rates
    )
    gate.has_given_cap = not isinstance(cap, AutoConcurrency | None)
    if isinstance(cap, AutoConcurrency):
        cap = cap.most_slots
    gate.configure(tuple(filter(None, counts)), cap.second_count() if isinstance(cap, Limit) else cap)


def finders_of(gate: LimitedGate) -> list[Finder]:
    own = [limiter for limiter in gate.limiters if isinstance(limiter, Finder)]
    backends = gate.server.all_backends() if hasattr(gate, "server") else ()
    return own + [backend.finder for backend in backends if backend.finder is not None]
