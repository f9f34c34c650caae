"""Who starts, and when.

A job's life: `accept` puts it in the line; `next_start` gives it a slot as an `Attempt`; `enter`
says that its callable is running; `conclude` takes the verdict; `vacate` frees the slot and, if
the job is not over, lines it up again. `withdraw` takes it out at any point.
"""

from collections.abc import Hashable
from dataclasses import asdict, dataclass

from .._clock import NEVER
from .._limits.interface import SUCCEEDED, Cost, Limit, MeterOwner, Outcome, Permit
from .._limits.keys import KeyLimits
from .._stats import State, Stats
from .gates import Gate, KeyGate, Keys, RunnerGate
from .job import Attempt, Job, Verdict
from .lifecycle import FINAL, HALTED, TRANSITIONS, Call
from .line import Line
from .throttle import Throttle
from .timers import Timetable

MAX_THREADS = 256  # When there is no cap on concurrency.
_RUNNING = State.RUNNING  # Looking up a member is slow before Python 3.12.


@dataclass(slots=True)
class Counters:
    started: int = 0
    succeeded: int = 0
    failed: int = 0
    retried: int = 0
    cancelled: int = 0
    rate_increases: int = 0
    rate_decreases: int = 0
    cooldowns: int = 0
    cooldown_total: float = 0.0


class Scheduler:
    def __init__(self, concurrency: int | None, limits: tuple[Limit, ...], owner: MeterOwner) -> None:
        self.state = State.RUNNING
        self.is_starting = True
        self.counters = Counters()
        self.waiting = 0  # In the line, parked at a gate, or resting before a retry.
        self.running: dict[Attempt, None] = {}
        self.line: Line[Job] = Line()
        self.resting: Timetable[Job] = Timetable()
        self.expiries: Timetable[Job | Attempt] = Timetable()
        self.throttle = Throttle(limits, owner)
        self.keys = Keys(owner)
        self.threads = RunnerGate(NEVER)
        self.runners = {self.threads}
        # Until a feature that needs the time is used, nobody asks for it.
        self.uses_time = bool(limits)
        self._owner = owner
        self._timetables = self.resting, self.keys.reviews, self.expiries
        self._tickets = 0
        self._head_ready_at = NEVER
        self._halted_at = NEVER
        self.resize(concurrency)

    # A job's life

    def accept(self, job: Job, now: float) -> None:
        terms = job.terms
        if terms.key_limits is not None:
            self.uses_time = True
            job.key = self.keys.gate(terms.key, terms.key_limits)
            job.key.jobs += 1
        if terms.deadline is not None:
            self.book_deadline(job, now)
        self.waiting += 1
        self.line_up(job)

    def book_deadline(self, job: Job, now: float) -> None:
        if job.terms.deadline is not None and job.expiry is None:
            self.uses_time = True
            job.expiry = self.expiries.book(now + job.terms.deadline, job)

    def next_start(self, now: float) -> Attempt | None:
        """The one start gate: every attempt passes here."""
        self._head_ready_at = NEVER
        while self.waiting and self.is_starting and len(self.running) < self.slots:
            job = self.line.head()
            if job is None:
                break
            runner = job.runner
            if runner.running >= runner.slots or (self.uses_time and self.throttle.is_stalled(runner)):
                self._park(job, runner)
            elif job.key is not None and (ready := job.key.ready_at(job, now)) > now:
                self._park(job, job.key)
                self.keys.review_by(job.key, ready)
                runner.send_back(self.line)
            elif self.uses_time and (ready := self.throttle.ready_at(job.terms.cost, now)) > now:
                self._head_ready_at = ready  # Nobody passes, so cheap jobs cannot starve a costly one.
                break
            else:
                return self._start(job, now)
        return None

    def enter(self, attempt: Attempt, now: float) -> None:
        was_entered, attempt.entered = attempt.entered, True
        if attempt.permits and not was_entered:
            for permit in attempt.permits:
                permit.meter.enter(permit, now, forgone=attempt.abandoned)
            if attempt.job.key is not None or attempt.job.runner.parked:
                self._reopen_gates(attempt.job, now)

    def leave_thread(self, attempt: Attempt, loop: RunnerGate) -> None:
        """The attempt goes on as a coroutine."""
        attempt.runner.running -= 1
        attempt.runner.send_back(self.line)
        attempt.runner = loop
        loop.running += 1

    def conclude(self, attempt: Attempt, verdict: Verdict | None, now: float) -> None:
        """Take the outcome. With no verdict (it was cancelled) it is neither success nor failure."""
        attempt.concluded = True
        if verdict is not None:
            if verdict.error is None:
                self.counters.succeeded += 1
            else:
                self._count_failure(attempt, verdict, now)
        if attempt.expiry is not None:
            self.expiries.cancel(attempt.expiry)
            attempt.expiry = None
        if attempt.permits:
            self._tell_meters(attempt, verdict if self.is_starting else None, now)

    def vacate(self, attempt: Attempt, now: float) -> None:
        job = attempt.job
        if not attempt.entered:
            self.enter(attempt, now)
        if job.future is None:
            job.place = None
        elif attempt.retry_in:
            self.uses_time = True
            job.place = self.resting.book(min(now, self._halted_at) + attempt.retry_in, job)
        else:
            self.line_up(job)
        del self.running[attempt]
        attempt.runner.running -= 1
        if job.key is not None:
            job.key.running -= 1
        if job.future is None:
            self._retire(job, now)
        else:
            self.waiting += 1
            self._reopen_gates(job, now)

    def withdraw(self, job: Job, now: float) -> None:
        """The job's future is settled. A slot that it holds is kept until `vacate`."""
        job.future = None
        if job.expiry is not None:
            self.expiries.cancel(job.expiry)
            job.expiry = None
        place = job.place
        if place is None or type(place) is Attempt:
            return
        if isinstance(place, list):
            self.resting.cancel(place)
            job.place = None
        elif isinstance(place, Line):
            place.remove(job)
        self.waiting -= 1
        self._retire(job, now)

    def line_up(self, job: Job) -> None:
        job.ticket = self._tickets = self._tickets + 1
        self.line.push(job)

    def _park(self, job: Job, gate: Gate) -> None:
        gate.park(job)
        self.line.remove(job)

    def occupy(self, job: Job) -> Attempt:
        job.tries += 1
        attempt = Attempt(job)
        self.running[attempt] = None
        job.place = attempt
        job.runner.running += 1
        self.counters.started += 1
        return attempt

    def relay(self, attempt: Attempt, may_go_idle: bool) -> Attempt | bool:
        """A short cut for a plain job's success: `conclude`, `withdraw`, `vacate` and `next_start` in one.

        Gives the next attempt; `True` if none waits; or `False`, changing nothing, if there is more to it.
        """
        runner = attempt.runner
        head = self.line.head() if self.waiting else None
        if head is None:
            is_simple = may_go_idle and not self.waiting and self.state is _RUNNING
        else:
            is_simple = head.runner is runner and head.terms.is_plain and len(self.running) == self.slots
        if not is_simple or self.uses_time or not self.is_starting or runner.parked:
            return False
        attempt.concluded = attempt.ended = True
        self.counters.succeeded += 1
        del self.running[attempt]
        attempt.job.future = attempt.job.place = None
        runner.running -= 1
        if head is None:
            return True
        following = self.occupy(head)
        self.line.remove(head)
        self.waiting -= 1
        return following

    def _start(self, job: Job, now: float) -> Attempt:
        terms = job.terms
        permits: list[Permit] = []
        if self.uses_time:  # First, so that Ctrl-C cannot leave a start unpaid for.
            self.throttle.grant(terms.cost, job.runner, now, permits)
        if job.key is not None:
            job.key.running += 1
            job.key.throttle.grant(terms.cost, job.runner, now, permits)
        attempt = self.occupy(job)
        attempt.permits = permits
        if terms.timeout is not None:
            self.uses_time = True
            attempt.expiry = self.expiries.book(now + terms.timeout, attempt)
        self.line.remove(job)
        self.waiting -= 1
        if job.key is not None or job.runner.parked:
            self._reopen_gates(job, now)
        return attempt

    def _count_failure(self, attempt: Attempt, verdict: Verdict, now: float) -> None:
        self.counters.failed += 1
        if verdict.retry_in is not None:
            self.counters.retried += 1
            attempt.retry_in = verdict.retry_in
        if verdict.cooldown is not None:
            job = attempt.job
            self._cool(job.key if job.terms.key is not None else None, verdict.cooldown, now)

    def _tell_meters(self, attempt: Attempt, verdict: Verdict | None, now: float) -> None:
        for permit in attempt.permits:
            if verdict is None or verdict.error is None:
                permit.meter.ended(permit, None if verdict is None else SUCCEEDED, now)
            else:
                permit.meter.ended(
                    permit, Outcome(True, permit.meter in verdict.refused_by, verdict.cooldown), now
                )
        if attempt.job.key is not None and not attempt.ended:
            self._review(attempt.job.key, now)

    def _retire(self, job: Job, now: float) -> None:
        if job.key is not None:
            job.key.jobs -= 1
        if job.key is not None or job.runner.parked:
            self._reopen_gates(job, now)
            job.key = None

    def _reopen_gates(self, job: Job, now: float) -> None:
        job.runner.send_back(self.line)
        if job.key is not None:
            self._review(job.key, now)

    def _review(self, key: KeyGate, now: float) -> None:
        self.keys.review(key, self.line, now, self.throttle.cooldown_until)

    # Time

    def tick(self, now: float) -> None:
        """Do what is due. Expiries need the user's classifiers, so the caller collects those."""
        if self.throttle.decides and self.throttle.next_decision() <= now:
            self.throttle.decide(now, has_work=self.waiting > 0)
        if self.is_starting and self.resting.bookings:
            for job in self.resting.due(now):
                if isinstance(job.place, list):
                    self.line_up(job)
        if self.keys.gates:
            for key in self.keys.reviews.due(now):
                key.booking = None
                self._review(key, now)

    def wake_at(self, ignoring: object = None) -> float:
        soonest = self._head_ready_at
        if self.throttle.decides:
            soonest = min(soonest, self.throttle.next_decision())
        for timetable in self._timetables if self.is_starting else self._timetables[1:]:
            if timetable.bookings and timetable is not ignoring:
                soonest = min(soonest, timetable.earliest())
        return soonest

    # Controls

    def apply(self, call: Call, now: float) -> bool:
        """Follow the lifecycle table. Returns whether the state changed."""
        state = TRANSITIONS[self.state].get(call)
        if state is None:
            return False
        was_starting, self.is_starting = self.is_starting, state not in HALTED and state not in FINAL
        self.state = state
        if was_starting and not self.is_starting:
            self._halted_at = now
            self.throttle.interrupt()
            for key in self.keys.gates.values():
                key.throttle.interrupt()
        elif self.is_starting and not was_starting:
            self.resting.postpone(now - self._halted_at)
            self._halted_at = NEVER
            self.reopen_all_gates(now)
        return True

    def cool_down(self, seconds: float, key: Hashable, limits: KeyLimits | None, now: float) -> None:
        if self.state not in FINAL:
            self._cool(None if limits is None else self.keys.gate(key, limits), seconds, now)

    def _cool(self, key: KeyGate | None, seconds: float, now: float) -> None:
        self.uses_time = True
        added = (self.throttle if key is None else key.throttle).cool(now + seconds, now)
        if added:
            self.counters.cooldowns += 1
            self.counters.cooldown_total += added
        if key is not None:
            self._review(key, now)

    def correct_cost(self, attempt: Attempt, cost: Cost, now: float) -> None:
        for permit in attempt.permits:
            permit.meter.correct(permit, cost, now)
        self._reopen_gates(attempt.job, now)

    def resize(self, concurrency: int | None) -> None:
        self.slots = concurrency or NEVER
        self.threads.slots = concurrency or MAX_THREADS
        self.threads.send_back(self.line)

    def retune(self, limits: tuple[Limit, ...]) -> None:
        self.uses_time = True
        self.throttle.retune(limits, self._owner)
        for runner in self.runners:
            runner.send_back(self.line)

    def reopen_all_gates(self, now: float) -> None:
        for runner in self.runners:
            runner.send_back(self.line)
        for key in list(self.keys.gates.values()):
            self._review(key, now)

    # Looking on

    def waiting_jobs(self) -> list[Job]:
        gates: list[Gate] = [*self.runners, *self.keys.gates.values()]
        parked = (job for gate in gates for job in gate.members())
        jobs = {*self.line.members(), *self.resting.members(), *parked}
        return sorted(jobs, key=lambda job: job.ticket)

    def stats(self, now: float) -> Stats:
        first = self.throttle.first
        return Stats(
            state=self.state,
            rate=None if first is None else first.rate,
            waiting=self.waiting,
            running=len(self.running),
            cooldown_remaining=0.0 if self.state in FINAL else self.throttle.cooldown_remaining(now),
            **asdict(self.counters),
        )
