"""Asks a job's limits whether it may start, tells them how it went, and parks it in between."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from .._engine.reporter import Reporter
from .._limits.interface import ONE_START, Cost, Limiter
from .._limits.keys import KeyLimits
from .._limits.outage import Outage, Patience
from .._support.log import identity_of
from .._time.clock import NEVER
from .._time.timers import Timers
from .._values.outcome import Kind, Outcome
from .._values.stats import Reason
from . import holds
from .gates import Counters, Gate, KeyGate, Lane, LimitedGate, Runner
from .job import Attempt, Charge, Job, JobOptions
from .line import Line, outranks
from .loans import Loans
from .refunds import Refunds

# While this many nested calls wait, a task competes with them for its start, so that tasks do not pile up.
_MOST_CALLS_AHEAD = 32

# The time at which a job may start, or the error to fail it with.
Answer: TypeAlias = float | BaseException


class Gatekeeper:
    def __init__(
        self,
        reporter: Reporter,
        patience: Patience | None,
        update: Callable[[Callable[[float], None]], None],
    ) -> None:
        self.counters = Counters()
        self.tasks, self.requests = Lane(self, self.counters), Lane(self, self.counters)
        self.most_tasks = 0.0  # How far requests in flight may raise an automatic cap on tasks.
        self.runners: set[Runner] = set()
        self.loans = Loans()
        self.backoffs: Timers[Job] = Timers()
        self.reviews: Timers[LimitedGate] = Timers()
        self.limiter_error: BaseException | None = None
        self.is_listening = True  # To changes of limits. The counters stop with the queue.
        self.update = update
        self._refunds = Refunds()
        self._reporter = reporter
        self._patience = patience

    def lane_of(self, job: Job) -> Lane:
        return self.requests if job.options.is_request else self.tasks

    def key_gate(self, lane: Lane, key: Hashable, limits: KeyLimits) -> KeyGate:
        if key not in lane.keys:
            outage = Outage(self._patience, has_many_hosts=key is None) if self._patience else None
            lane.keys[key] = KeyGate(self, lane, key, limits, outage)
            if lane is self.requests and key in self.tasks.keys:  # It may be held before its first request.
                lane.keys[key].cooldown_until = self.tasks.keys[key].cooldown_until
        return lane.keys[key]

    def key_gates(self) -> list[KeyGate]:
        return [*self.tasks.keys.values(), *self.requests.keys.values()]

    # Asking

    def ask_key(self, now: float, job: Job, line: Line[Job], is_borrower: bool) -> Answer:
        gate: KeyGate = job.key_gate
        if gate.running >= gate.slots and not (is_borrower and self.loans.key_lender(job)):
            gate.reason = "concurrency"
            return NEVER
        if gate.parked and not is_borrower and line in gate.parked:
            first = gate.parked[line].head()
            if first is not None and outranks(first, job):
                return NEVER  # A cheap job must not slip past a costly one.
        return self.ask(now, job, gate, gate.cooldown_until, False)

    def ask(self, now: float, job: Job, gate: LimitedGate, ready_at: float, is_borrower: bool) -> Answer:
        """What the gate's limiters say, if the job cannot start before `ready_at` in any case."""
        reason: Reason | None = "cooldown" if ready_at > now else None
        demand = self._demand_of(job) if self._refunds.trials else job.options
        if job.options.to_refund:
            _give_back(now, job.options, gate.asked)
        for limiter in gate.asked:
            if limiter.is_remote and (ready_at > now or (is_borrower and limiter.is_lease)):
                continue  # Asking costs a round trip, and what it granted would expire unused.
            answer = limiter.ready_at(demand, now)
            if answer > now:
                if type(limiter) is Outage and holds.may_pass(job, limiter, job in self.loans.shared):
                    continue
                if (error := limiter.rejection(demand, now)) is not None:
                    return error
                if type(limiter) is Outage:  # It must be asked again in time to give up.
                    gate.reason = "outage" if limiter.is_unexplained(now) else "cooldown"
                    return answer
                if answer > ready_at:
                    ready_at, reason = answer, reason or limiter.reason
        gate.reason = reason or gate.reason  # After a start, those behind it still wait for the same reason.
        return ready_at

    def _demand_of(self, job: Job) -> JobOptions:
        if job.options.is_call or not self._refunds.is_expected(job):
            return job.options
        if self.requests.waiting + self.tasks.borrowers.size() >= _MOST_CALLS_AHEAD:
            return job.options
        demand = job.options.copy()
        demand.expects_refund = True
        return demand

    # Telling

    def acquire(self, now: float, attempt: Attempt, lane: Lane, is_borrower: bool) -> None:
        job, permits = attempt.job, []
        demand = self._demand_of(job) if self._refunds.trials else job.options
        for limiter in lane.asked if job.key_gate is None else (*lane.asked, *job.key_gate.asked):
            if not (is_borrower and limiter.is_lease) and (permit := limiter.acquire(demand, now)):
                permits.append(permit)
                attempt.is_heard |= limiter.hears_outcomes
                if permit.spacing > attempt.spacing:
                    attempt.spacing = permit.spacing
                if limiter.next_decision < NEVER:
                    self._plan_decision(job, limiter)
        attempt.permits = attempt.unrecorded = permits
        if (charge := job.options.charge) is not None:
            attempt.charge, charge.permits = charge, permits
        if (self._refunds.trials or job.options.parent is not None) and not job.options.is_request:
            attempt.function, attempt.is_heard = identity_of(job.fn), True
            if permits:
                self._refunds.note_start(attempt)

    def record(self, now: float, attempt: Attempt, outcome: Outcome | None) -> None:
        job, permits, attempt.unrecorded = attempt.job, attempt.unrecorded, ()
        if attempt.function and permits and not attempt.is_refunded:
            self._refunds.note_no_refund(attempt, outcome is not None and outcome.error is None)
        muted = None
        if outcome is not None and outcome.error is not None and holds.is_keys_own(job, outcome):
            muted = replace(outcome, kind=Kind.FAILED, refused_by=(), wait=None)
        for permit in permits:
            limiter = permit.limiter
            is_muted = muted is not None and limiter.is_automatic and limiter in self.tasks.limiters
            limiter.record(permit, muted if is_muted else outcome, now)
            if limiter.next_decision < NEVER:
                self._plan_decision(job, limiter)
        if job.key_gate is not None and job.key_gate.parked:
            self.unpark(job.key_gate)

    def refund(self, now: float, attempt: Attempt, call: Job) -> None:
        """The attempt calls its server through `slot()` or a client. Its first call pays instead.

        A given limit is refunded only as the call reaches it, or other tasks would start in between. So a
        key's fixed rate stays charged if the call passes another gate.
        """
        options, gate = call.options, attempt.job.key_gate
        unreached = gate.limiters if gate is not None and gate is not call.key_gate else []
        kept = [it for it in unreached if it.rate and not it.hears_refusals and gate.key is not None]
        if options.cost is ONE_START:  # A block with a cost of its own leaves its parent's tokens alone.
            charge = options.charge = _charge_of(attempt)
            charge.permits, charge.kept = (), (*charge.kept, *attempt.unrecorded)
            options.cost, charge.request_key = charge.cost, options.key if options.is_request else None
        options.to_refund = attempt.unrecorded
        limiters = [permit.limiter for permit in attempt.unrecorded]
        _give_back(
            now, options, [it for it in limiters if (it.is_automatic or it in unreached) and it not in kept]
        )
        self._refunds.note_refund(attempt, is_whole=not kept)
        attempt.is_refunded = True
        self.record(now, attempt, None)
        self.reopen(now, attempt.job)

    def correct(self, now: float, attempt: Attempt, cost: Cost) -> None:
        """What `set_cost` does."""
        charge = _charge_of(attempt)
        charge.cost = {**charge.cost, **cost}
        for permit in (*charge.kept, *charge.permits):
            permit.limiter.correct(permit, cost, now)
        self.reopen(now, attempt.job)
        if (gate := self.requests.keys.get(charge.request_key)) is not None:
            self.unpark(gate)

    def cool(self, now: float, gate: KeyGate | None, seconds: float, cause: Outcome | None) -> bool:
        """Start nothing, or nothing of one key, for so long. Returns whether that is news."""
        added = (gate or self.tasks).cool(now + seconds, now)
        if added:
            for counters in (self.counters,) if gate is None else (self.counters, gate.counters):
                counters.cooldowns += 1
                counters.cooldown_total += added
            self._reporter.cooling(gate and gate.key, seconds, added, cause)
        if gate is not None:
            self._review(now, gate)
        return added > 0

    def pause(self) -> None:
        for gate in (self.tasks, self.requests, *self.key_gates()):
            for limiter in gate.limiters:
                limiter.pause()

    def resume(self, now: float, paused_at: float) -> None:
        for gate in self.key_gates():
            if gate.outage is not None:
                gate.outage.note_pause(paused_at, now)
        self.reopen_all(now)

    # Parking

    def park(self, job: Job, line: Line[Job], gate: Gate) -> None:
        if line not in gate.parked:
            gate.parked[line] = Line()
        gate.parked[line].push(job)
        line.remove(job)
        if gate is job.key_gate:
            self.count_held_back(job, 1)

    def park_at_key(self, job: Job, line: Line[Job], ready_at: float) -> None:
        self.park(job, line, job.key_gate)
        self._review_by(job.key_gate, ready_at)
        self.unpark(job.runner)

    def unpark(self, gate: Gate) -> None:
        """Send back the best job of each line. At a full gate all borrowers go, to ask their lenders."""
        for line, parked in list(gate.parked.items()):
            while (job := parked.head()) is not None:
                line.push(job)
                parked.remove(job)
                if gate is job.key_gate:
                    self.count_held_back(job, -1)
                if gate.running < gate.slots or line is self.lane_of(job).line:
                    break
            if parked.head() is None:
                del gate.parked[line]

    def take_out(self, job: Job, line: Line[Job]) -> None:
        """The job has just left this line, which may have been one of parked jobs."""
        line.remove(job)
        if job.key_gate is not None and line in job.key_gate.parked.values():
            self.count_held_back(job, -1)

    def count_held_back(self, job: Job, change: int) -> None:
        """A stream reads on past those of its items that their keys hold back."""
        group, key = job.options.group, job.options.key
        if group is not None and not job.options.is_request:
            group.held_back += change
            if count := group.held_back_by_key.get(key, 0) + change:
                group.held_back_by_key[key] = count
            else:
                del group.held_back_by_key[key]
            if change > 0 and group.wake is not None:
                self._reporter.after_unlock.append(group.wake)

    def reopen(self, now: float, job: Job) -> None:
        """The job has moved on, which may let another through its gates."""
        if job.runner.parked:
            self.unpark(job.runner)
        gate = job.key_gate
        if gate is not None and (gate.parked or not gate.jobs):
            if gate.parked or gate.timer is None or gate.outage is None:
                self._review(now, gate)
            else:  # It is remembered for minutes, and the review that is planned will see that it is idle.
                gate.outage.note_idle(now)

    def reopen_all(self, now: float) -> None:
        for runner in self.runners:
            self.unpark(runner)
        for gate in (self.tasks, *self.key_gates()):
            self._review(now, gate)

    def run_reviews(self, now: float) -> None:
        for gate in self.reviews.due(now):
            gate.timer = None
            self._review(now, gate)

    def _review(self, now: float, gate: LimitedGate) -> None:
        """Something has changed for this gate, or its time has come."""
        quiet_until = max(gate.cooldown_until, self.tasks.cooldown_until)
        has_work = gate.jobs > gate.running if isinstance(gate, KeyGate) else self.tasks.waiting > 0
        review_at = gate.decide(
            now, quiet_until, has_work or (gate is self.tasks and self.requests.waiting > 0)
        )
        if gate.parked:
            self.unpark(gate)
        if isinstance(gate, KeyGate) and not gate.jobs:
            if gate.outage is not None:
                gate.outage.note_idle(now)
            # The tasks with no key keep what is known of their server for as long as the queue lasts.
            if review_at == NEVER and not (gate.key is None and gate.outage is not None):
                review_at = gate.quiet_at()
                if review_at <= now:
                    self._cancel_review(gate)
                    gate.lane.forget(gate)
                    return
        self._review_by(gate, review_at)

    def _plan_decision(self, job: Job, limiter: Limiter) -> None:
        gate = job.key_gate if job.key_gate is not None and limiter in job.key_gate.limiters else self.tasks
        self._review_by(gate, limiter.next_decision)

    def _review_by(self, gate: LimitedGate, when: float) -> None:
        if when < NEVER and (gate.timer is None or when < gate.timer[0]):
            self._cancel_review(gate)
            gate.timer = self.reviews.set(when, gate)

    def _cancel_review(self, gate: LimitedGate) -> None:
        if gate.timer is not None:
            self.reviews.cancel(gate.timer)
            gate.timer = None

    # Slots

    def offer_loan(self, now: float, job: Job) -> None:
        """A nested call waits. It gets its parent's slot now, or when its turn comes."""
        if lender := self.loans.add_applicant(job):
            self._lend(now, lender)

    def _lend(self, now: float, lender: Job) -> None:
        lane = self.lane_of(lender)
        job = self.loans.lend_to_next(lender, lane)
        if job is not None and (line := job.line) is not None:
            lane.borrowers.push(job)
            self.take_out(job, line)
            self.reopen(now, job)

    def release(self, now: float, attempt: Attempt) -> None:
        job, loans = attempt.job, self.loans
        lane = self.requests if job.options.is_request else self.tasks
        if job in loans.shared or job in loans.applicants:
            self.release_shared(now, job, attempt)
        else:
            lane.running -= 1
            if job.key_gate is not None:
                job.key_gate.running -= 1
            for permit in attempt.permits:
                permit.limiter.release(permit, now)
        if lane is self.requests:
            self.update_task_slots()

    def release_shared(self, now: float, job: Job, attempt: Attempt | None) -> None:
        """A slot, and any lease for it, is free only once all who share it have left."""
        lane, shared = self.lane_of(job), self.loans.leave(job)
        for gate in (lane,) if attempt is None else (lane, job.key_gate):
            if gate is not None and not (gate in shared and shared[gate].holders):
                gate.running -= 1
        slot = shared.get(lane)
        permits = [*(attempt.permits if attempt else ()), *(slot.leases if slot else ())]
        if slot is not None and slot.holders:
            slot.leases = [permit for permit in permits if permit.limiter.is_lease]
            permits = [permit for permit in permits if not permit.limiter.is_lease]
        for permit in permits:
            permit.limiter.release(permit, now)
        for orphan in self.loans.take_applicants(job):
            self.offer_loan(now, orphan)
        if slot is not None and slot.holders:
            self._lend(now, slot.holders[-1])

    def update_task_slots(self) -> None:
        """A task whose request is in flight does not count against an automatic cap on tasks.

        The request's own host decides how many of those there are. Nor does one whose request backs off, or
        dead hosts would hold up the live ones. Among tasks with keys, which have caps of their own, that
        goes for any wait.
        """
        if self.most_tasks:
            tasks, waiting = self.tasks, self.requests.waiting
            if waiting and len(tasks.keys) <= 1:
                waiting = min(waiting, self.backoffs.size())
            calling = self.requests.running + waiting
            tasks.slots = max(tasks.cap, min(tasks.cap + calling, self.most_tasks))

    def retire_if_unused(self, runner: Runner) -> None:
        if not runner.jobs:
            runner.retire()
            self.runners.discard(runner)

    # What limiters call

    def limit_changed(
        self,
        gate: LimitedGate,
        limit: Literal["rate", "concurrency"],
        old: float,
        new: float,
        hook: Callable[[Any], object] | None,
    ) -> None:
        if not self.is_listening:
            return
        if limit == "concurrency":
            self.update_task_slots()
        else:
            for counters in (self.counters, gate.counters) if isinstance(gate, KeyGate) else (self.counters,):
                counters.rate_increases += new > old
                counters.rate_decreases += new < old
        period = next((it.period for it in gate.limiters if it.rate == new), 1.0)
        self._reporter.limit_changed(gate.key, gate.host, limit, old, new, period, hook)

    def limiter_failed(self, error: BaseException) -> None:
        """It may be called in the middle of a step, so the scheduler's `dispatch` does the rest."""
        self.limiter_error = self.limiter_error or error

    def startable(self, gate: LimitedGate) -> int:
        lanes = [self.requests] if gate is self.requests else [self.tasks, self.requests]
        borrowing = sum(job.line is not None for job in self.loans.shared)
        return borrowing + sum(int(max(0, min(it.waiting, it.slots - it.running))) for it in lanes)


def _charge_of(attempt: Attempt) -> Charge:
    if attempt.charge is None:
        attempt.charge = Charge(attempt.job.options.cost, attempt.permits)
    return attempt.charge


def _give_back(now: float, call: JobOptions, limiters: list[Limiter]) -> None:
    """Refund what the call's parent has paid to these limiters."""
    due = [permit for permit in call.to_refund if permit.limiter in limiters]
    call.to_refund = [permit for permit in call.to_refund if permit not in due]
    units: Cost = {}
    if call.charge is not None:
        call.charge.kept = [permit for permit in call.charge.kept if permit not in due]
        units = {unit: 0 for unit in call.cost if unit is not None}
    for permit in due:
        if units:
            permit.limiter.correct(permit, units, now)
        permit.limiter.refund(permit, now)
