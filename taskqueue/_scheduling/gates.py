"""A gate is something that a job must pass in order to start: the queue's limits, or those of a key.

It has a number of slots, and may have limiters such as rates. It only answers whether a job may pass now.
`admission.py` asks it, and updates its counts of running and waiting jobs.

Jobs that must pass the same gates stand in one *line*, and a line that a gate stops is *parked* on a
`Waitlist` of that gate. A job's `terms` are its options. One that is nested in a running job may *borrow*
that one's slot.

Three numbers bound the jobs that run. The `cap` was given or has been found. An automatic cap does not count
*excused* jobs, which only wait for a request or a task of their own, so `slots` is the cap plus those.
Neither ever passes the `ceiling`.
"""

from collections.abc import Callable, Hashable, Iterable
from threading import Thread
from typing import Any

from .._limits.interface import Limit, Limiter
from .._time.clock import NEVER
from .._time.timers import Timer
from .._values.stats import Counters
from .ledger import Ledger
from .line import Job, Waitlist
from .reporter import Reporter


class Gate:
    """Slots, and the lines that wait for them."""

    def __init__(self, is_for_key: bool = False) -> None:
        self.slots = NEVER  # That is infinity.
        self.running = 0  # The slots in use.
        self.is_for_key = is_for_key
        self.parked = Waitlist(is_for_key)
        # Nested jobs that can borrow a slot wait apart, as they must not stand behind jobs that cannot.
        self.parked_borrowers = Waitlist(is_for_key)

    def waitlists(self, job: Job = None) -> Iterable[Waitlist]:
        """All of them. Given a job, a subclass may give only those that its start or end could open."""
        return self.parked, self.parked_borrowers


class Surroundings:
    """What the gates of one queue share.

    Attributes:
        ledger: Counts what the queue has spent, and keeps to any budget.
        update: Runs a function of the time under the queue's lock, for a limiter that has its own thread.
        changed: The gates whose limits may have opened, which admission will look at again.
        error: What a limiter could not go on from. It makes the queue fail.
        totals: The whole queue's counts of cooldowns and of changes of rate.
        is_counting: False once the queue has ended for good, and its counters have stopped.
        hubs: Where shared limits keep the threads and connections that serve all keys.
    """

    def __init__(
        self,
        reporter: Reporter,
        update: Callable[[Callable[[float], None]], None],
        ledger: Ledger | None = None,
    ) -> None:
        self.reporter = reporter
        self.ledger = ledger or Ledger()
        self.update = update
        self.changed: dict[LimitedGate, None] = {}
        self.error: BaseException | None = None
        self.totals = Counters()
        self.is_counting = True
        self.hubs: dict[Hashable, Any] = {}


class LimitedGate(Gate):
    """A gate with limiters and a cooldown. Limits that processes share are called remote."""

    key: Hashable = None
    label = "one key"  # What the log calls it, as a key may be a secret.
    cooldown_until = -NEVER
    timer: Timer | None = None  # When to review its limiters, and whether it can be forgotten.
    forget: "Callable[[Any], None] | None" = None  # Called once it is idle, if it is that of a key.
    # If a queue paces its tasks' HTTP requests, those pass a second gate, which asks some of these limiters.
    request_gate: "LimitedGate | None" = None
    has_given_cap = False  # For a gate of requests: its cap is a number that the user has chosen.
    _excused = 0  # How many of its running jobs do not count against an automatic cap.
    _most_slots = 0.0  # How far they may raise `slots`.
    _given_cap: int | Limit | None = None
    _limits: tuple[Limit, ...] = ()

    def __init__(self, around: Surroundings, counters: Counters, is_for_key: bool = False) -> None:
        super().__init__(is_for_key)
        self.counters = counters
        self.waiting = 0  # The jobs that have yet to pass it, with those that wait out a retry's delay.
        self.latest_wait = 0.0  # That of the job that asked last. It tells limiters of a backlog.
        self.budget: tuple[Limiter, ...] = ()  # It is asked before the limits that can be changed.
        self.limiters: dict[Limiter, Limit] = {}  # Its own, each with the setting that made it.
        self.asked: list[Limiter] = []  # Those that each start must pass, in the order of asking.
        self.cap = NEVER  # What the user and the limiters allow. `slots` adds the excused jobs to that.
        self.hubs = around.hubs
        self._around = around

    def kind_of(self, job: Job) -> Hashable:
        """Jobs of different kinds stand in different lines, as the gate may stop one and pass another."""
        return None

    def blocker(self, job: Job, now: float) -> Waitlist | None:
        """Where a job must wait although there is a slot for it, or `None` if it may pass now."""
        terms = job.terms
        self.latest_wait = now - job.queued_at
        waitlist = self.parked_borrowers
        if not terms.is_borrowing:
            # Nobody passes a job that is waiting here, so cheap jobs cannot starve a costly one.
            if waitlist.heap and waitlist.is_ahead_of(job):
                return waitlist
            waitlist = self.parked
        if waitlist.heap and waitlist.is_ahead_of(job):
            return waitlist
        if self.cooldown_until > now:
            return waitlist.until(self.cooldown_until, "cooldown")
        for limiter in self.asked:
            ready_at = limiter.ready_at(terms, now)
            if ready_at > now:
                return waitlist.until(ready_at, limiter.reason)
        return None

    def cool(self, until: float, now: float) -> float:
        """Let nothing pass before `until`. Returns the seconds that this added to the cooldown."""
        added = until - max(self.cooldown_until, now)
        if added <= 0:
            return 0
        self.cooldown_until = until
        for limiter in self.limiters:
            limiter.cool(until, now)
        self.look_again()
        return added

    def quiet_at(self) -> float:
        """When its cooldown and all its counts will have run out, so that it can be forgotten."""
        return max([self.cooldown_until, *(limiter.status().quiet_at for limiter in self.limiters)])

    def close(self) -> list[Thread]:
        return [thread for limiter in self.limiters for thread in limiter.close()]

    # Its limits

    def configure(self, rates: tuple[Limit, ...], cap: int | Limit | None) -> None:
        limits = (*rates, cap) if isinstance(cap, Limit) else rates
        if limits != self._limits:
            self._replace_limiters(limits)
        self._given_cap = cap
        self.asked = [*self.budget, *in_asking_order(self.limiters)]
        self.count_slots()

    def _replace_limiters(self, limits: tuple[Limit, ...]) -> None:
        # Running attempts hold the slots of a shared cap, so a change of rate must leave its limiter alone.
        lasting = [limit for limit in limits if limit.is_cap and limit.is_remote]
        kept = {old: limit for old, limit in self.limiters.items() if limit in lasting}
        replaced = [old for old in self.limiters if old not in kept]
        new_limits = [limit for limit in limits if limit not in kept.values()]
        made = {limiter: limit for limit in new_limits for limiter in limit.limiters(self, limits)}
        for limiter in made:
            limiter.inherit(replaced)
        for old in replaced:
            if self.limiters[old].is_remote:
                old.close()
        self.limiters = made | kept
        self._limits = limits

    def count_slots(self) -> None:
        """Work out `cap` and `slots` afresh."""
        given = self._given_cap
        if isinstance(given, Limit):
            self.cap = min(limiter.slots for limiter in self.limiters)
            self._most_slots = given.most_with_excused
        else:
            self.cap = given or NEVER
            self._most_slots = 0
        self.excuse(0)

    @property
    def ceiling(self) -> float:
        """The most jobs that may run, however many of them are excused."""
        return self._most_slots or self.slots

    def keeps_jobs_out(self) -> bool:
        """Whether jobs wait here until a running one has ended, however idle that one may be."""
        if self.running >= self.ceiling:
            return self.waiting > 0
        # Running jobs may also have reserved all of a budget, or other processes all of a shared cap.
        reason = self.parked.first() and self.parked.reason
        if reason == "budget":
            # A task that is set aside has given its part of the budget up while it waits for a retry.
            return not self._around.ledger.set_aside
        return reason == "concurrency" and not self._most_slots

    def excuse(self, change: int) -> None:
        """So many more running jobs wait for something else, and do not count against an automatic cap."""
        self._excused += change
        self.slots = max(self.cap, min(self.cap + self._excused, self._most_slots))

    # What its limiters call

    def look_again(self) -> None:
        """A limiter has changed. Mark the gate, so that the jobs which wait here are checked again."""
        self._around.changed[self] = None
        if self.request_gate is not None:
            self.request_gate.look_again()

    def rate_changed(
        self, old: float, new: float, period: float, hook: Callable[[Any], object] | None
    ) -> None:
        around = self._around
        if around.is_counting:
            for counters in (around.totals, self.counters):
                counters.rate_increases += new > old
                counters.rate_decreases += new < old
            around.reporter.limit_changed(self.key, self.label, "rate", old, new, period, hook)

    def slots_changed(self, old: float, new: float) -> None:
        if isinstance(self._given_cap, Limit):  # One limiter of several may not be the one that binds.
            old = self.cap
            self.count_slots()
            new = self.cap
        if self._around.is_counting and old != new and NEVER not in (old, new):
            self._around.reporter.limit_changed(self.key, self.label, "concurrency", old, new, 1.0, None)

    def limiter_failed(self, error: BaseException) -> None:
        self._around.error = self._around.error or error

    def startable(self) -> int:
        """How many waiting jobs have a free slot. A remote limit reserves no more starts than that."""
        has_borrower = self.parked_borrowers.first() is not None
        count = int(min(self.waiting, max(0, self.slots - self.running) + has_borrower))
        return count + (self.request_gate.startable() if self.request_gate else 0)

    def update(self, action: Callable[[float], None]) -> None:
        self._around.update(action)


def in_asking_order(limiters: dict[Limiter, Limit]) -> list[Limiter]:
    """What a shared limit grants expires if it is not used, so it is asked last. A rate expires soonest."""

    def lateness(limiter: Limiter) -> tuple[bool, bool]:
        limit = limiters[limiter]
        return limit.is_remote, limit.is_remote and not limit.is_cap

    return sorted(limiters, key=lateness)
