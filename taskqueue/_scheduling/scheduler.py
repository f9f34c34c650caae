"""A job's whole life, from the top of this file down. `states.py` has the table of its moves.

    add -> dispatch -> enter -> record_outcome -> release_slot, and for a retry round again

Every command takes the time, and is called under the queue's lock. The engine calls `dispatch` after
each one. No user code runs here: it is left in `after_unlock`.

Ctrl-C can land at any call. So a job is put in its new place before it leaves the old one, and
`repair.py` can then count everything afresh.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Literal

from .._clock import NEVER
from .._errors import QueueClosed, QueueFull, TaskTimeout
from .._limits.interface import CATCH_UP, Cost, Limiter, Permit
from .._limits.keys import KeyLimits
from .._limits.outage import Blame, History, Outage, Patience
from .._log import name_of
from .._outcome import Kind, Outcome
from .._reporter import Reporter
from .._stats import State
from . import holds, states
from .gates import Counters, Gate, KeyGate, Lane, LimitedGate, Runner
from .job import Attempt, Job, Promise
from .lifecycle import ENDED, FINAL, TRANSITIONS, Call
from .line import Line, outranks
from .loans import Loans
from .states import (
    BACKING_OFF,
    BLOCKED,
    CANCELLED,
    DONE,
    NEW,
    RAISED,
    RETURNED,
    RUNNING,
    SETTLED,
    STARTING,
    TIMED_OUT,
    TIMED_OUT_AND_ENDED,
    WAITING,
)
from .timers import Timers

# Stands for a success that no rule has looked at, so that a record is made only if somebody reads it.
PLAIN_SUCCESS = Outcome(Kind.SUCCEEDED)
STALL_SECONDS = 5.0  # With nothing moving for this long, the queue looks for tasks that wait on each other.
_MOST_GROUP_KEYS = 1000
_OPEN = State.RUNNING


class Scheduler:
    def __init__(
        self,
        reporter: Reporter,
        max_size: int | None,
        patience: Patience | None,
        classify_timeout: Callable[[Attempt, TaskTimeout], None],
        update: Callable[[Callable[[float], None]], None],
    ) -> None:
        """`patience` turns on the rules for a server in trouble. The two callables run without the lock."""
        self.state = State.RUNNING
        self.is_starting = True
        self.closed_because = "it was shut down"
        self.allows_follow_ups = True
        self.allows_retries = True  # Also nested calls, once the queue is closed.
        self.failure: BaseException | None = None
        self.halted_at = NEVER

        self.counters = Counters()
        self.tasks, self.requests = Lane(self, self.counters), Lane(self, self.counters)
        self.most_tasks = 0.0  # How far requests in flight may raise an automatic cap on tasks.
        self.running: dict[Attempt, None] = {}
        self.waiting = 0  # In a line, parked at a gate, or backing off.
        # Jobs that wait for room, each with what its `put` waits on, and whether it is a follow-up.
        self.blocked: OrderedDict[Job, tuple[Promise | None, bool]] = OrderedDict()
        self.idle_waiters: dict[Promise, bool] = {}  # With whether a failure of the queue is theirs too.
        self.runners: set[Runner] = set()
        self.loans = Loans()

        self.backoffs: Timers[Job] = Timers()
        self.reviews: Timers[LimitedGate] = Timers()
        self.expiries: Timers[Callable[[float], None]] = Timers()  # These lead to user code.
        self.uses_time = False
        self.wake_at = NEVER

        self.reporter = reporter
        self.after_unlock = reporter.after_unlock
        self.update = update
        self.max_size = max_size
        self.patience = patience
        self._classify_timeout = classify_timeout
        self._lines = [(self.tasks, self.tasks.line)]
        self._tickets = 0
        self._failure_traceback: TracebackType | None = None
        self.head_ready_at = NEVER
        self._limiter_error: BaseException | None = None
        self._stall_check: Literal["off", "set", "after the next release"] = "off"

    # Adding

    def add(
        self,
        now: float,
        job: Job,
        task: Promise,
        runner: Runner,
        adder: Attempt | None = None,
        may_follow_up: bool = True,
        room: Promise | None = None,
    ) -> bool:
        """Returns whether the job was refused, in which case its task has the error.

        `adder` is the attempt that adds it, if any. If the queue is full, a job with `room`, or a call, is
        blocked rather than refused. `room` is settled once it no longer is.
        """
        job.task, job.runner = task, runner
        if adder is not None:
            self._note_child(now, adder, job)
        is_full = self.max_size is not None and self._is_full() and not self._needs_no_room(job)
        if self.state is not _OPEN or is_full:
            is_follow_up = may_follow_up and adder in self.running
            error = self.refusal(job, is_follow_up)
            if error is None and is_full and room is None and not job.options.is_call:
                name, size = self.reporter.name, self.max_size
                error = QueueFull(f"{name!r} holds its max_size of {size} tasks; put() waits for room")
            if error is not None:
                self.settle(now, job, RAISED, error, is_logged=error is self.failure)
                return True
            self.apply(now, "add")
        if not runner.jobs:
            self.runners.add(runner)
        runner.jobs += 1
        if job.options.deadline is not None:
            self.uses_time = True
            job.deadline_timer = self.expiries.set(
                now + job.options.deadline, partial(self._miss_deadline, job)
            )
        if is_full:
            self.blocked[job] = room, is_follow_up
            job.state = states.BLOCK[job.state]
        else:
            self._accept(now, job)
            if room is not None:
                self.settle_latch(room)
        if adder is not None or job.options.group is not None:
            self.cancel_if_stream_stopped(now, job)
        return False

    def refusal(self, job: Job, is_follow_up: bool) -> BaseException | None:
        name = self.reporter.name
        if self.failure is not None:
            return self.failure.with_traceback(self._failure_traceback)  # Or it would grow with each raise.
        if self.state is State.ABORTED:
            return QueueClosed(f"{name!r} takes no more tasks: it was aborted")
        is_nested = job.options.parent in self.running and self.allows_retries
        if self.state is State.CLOSED and not (is_nested or (is_follow_up and self.allows_follow_ups)):
            return QueueClosed(f"{name!r} takes no more tasks: {self.closed_because}")
        return None

    def _is_full(self) -> bool:
        return self.max_size is not None and self.tasks.jobs >= self.max_size

    def _needs_no_room(self, job: Job) -> bool:
        return job.options.is_request or job.options.parent is not None

    def _accept(self, now: float, job: Job) -> None:
        options = job.options
        lane = self.requests if options.is_request else self.tasks
        lane.jobs += 1
        if options.key_limits is not None:
            gate = job.key_gate = lane.keys.get(options.key) or self.key_gate(
                lane, options.key, options.key_limits
            )
            gate.jobs += 1
            if options.group is not None:
                used = options.group.request_keys if options.is_request else options.group.task_keys
                if len(used) < _MOST_GROUP_KEYS:
                    used.add(options.key)
        job.ticket = self._tickets = self._tickets + 1
        lane.line.push(job)
        job.state = states.LINE_UP[job.state]
        self.waiting += 1
        lane.waiting += 1
        if options.is_call or options.lender is not None or self.patience or self.reporter.listeners:
            self._after_lining_up(now, job, lane)

    def _after_lining_up(self, now: float, job: Job, lane: Lane) -> None:
        options = job.options
        job.queued_at = now
        if len(self._lines) == 1 and (options.is_request or options.lender is not None):
            lanes = self.requests, self.tasks
            self._lines = [(it, line) for it in lanes for line in (it.borrowers, it.line)]
        if options.is_call and options.parent is not None and options.parent.unrecorded:
            self._refund(now, options.parent)
        if options.lender is not None and (lender := self.loans.apply(job)):
            self._lend(now, lender, lane)
        if self.patience and (job.deadline_timer or options.patience):
            self._bound_wait_in_hold(now, job)

    def key_gate(self, lane: Lane, key: Hashable, limits: KeyLimits) -> KeyGate:
        if key not in lane.keys:
            outage = Outage(self.patience, has_many_hosts=key is None) if self.patience else None
            lane.keys[key] = KeyGate(self, lane, key, limits, outage)
            self.uses_time = True
        return lane.keys[key]

    # Starting

    def dispatch(self, now: float) -> None:
        """Start all that can start."""
        if self.uses_time:
            self.head_ready_at = NEVER
            if self.reviews.earliest <= now or self.backoffs.earliest <= now or self._limiter_error:
                self._run_timers(now)
        while True:
            if self.blocked:
                self._admit_blocked(now)
            if not (self.waiting and self.is_starting):
                break
            lines = self._lines
            for lane, line in lines if len(lines) == 1 else self._lines_by_priority():
                if lane.running < lane.slots or line is lane.borrowers:
                    job = line.head()
                    if job is not None and self._try_start(now, job, lane, line):
                        break
            else:
                break
        if self.uses_time:
            retry_at = self.backoffs.earliest if self.is_starting else NEVER
            self.wake_at = min(self.head_ready_at, self.reviews.earliest, self.expiries.earliest, retry_at)
            if self._limiter_error:
                self.dispatch(now)
        if self.idle_waiters and not self.waiting and (not self.running or self._only_responses_open(now)):
            for waiter in list(self.idle_waiters):
                self.settle_latch(waiter)

    def _only_responses_open(self, now: float) -> bool:
        """Nobody waits for these, as they may be read after the wait. A queue that has ended lets them go."""
        if self.tasks.running or any(it.job.state is not SETTLED or it.stop_reason for it in self.running):
            return False
        for attempt in list(self.running) if self.state in ENDED else ():
            self.release_slot(now, attempt)
        return True

    def _admit_blocked(self, now: float) -> None:
        while self.blocked and not self._is_full():
            job, (room, _) = next(iter(self.blocked.items()))
            self._accept(now, job)
            if room is not None:
                self.settle_latch(room)
            self.blocked.pop(job, None)

    def _lines_by_priority(self) -> list[tuple[Lane, Line[Job]]]:
        """Among equals, requests and nested calls go first, as they belong to work that has begun."""
        heads = [(job, entry) for entry in self._lines if entry[0].waiting and (job := entry[1].head())]
        if len(heads) > 1:
            heads.sort(key=lambda head: -head[0].options.priority)
        return [entry for _, entry in heads]

    def _try_start(self, now: float, job: Job, lane: Lane, line: Line[Job]) -> bool:
        """Start, park or fail the head of a line. Returns false if it has to stay there."""
        runner, gate, is_borrower = job.runner, job.key_gate, line is lane.borrowers
        # A runner that is slow to enter its attempts gets no more, or they would come out as a burst.
        if (runner.running >= runner.slots and not is_borrower) or runner.unentered >= CATCH_UP:
            self._park(job, line, runner)
            return True
        if gate is not None:
            ready_at, error = self._ask_key(now, job, gate, line, is_borrower)
            if error is not None:
                return self._reject(now, job, error)
            if ready_at > now:
                return self._hold_at_key(job, gate, line, ready_at)
            if gate.outage is not None and gate.outage.held_since is not None and not is_borrower:
                job = holds.choose_probe(job, gate.outage, [line, *gate.parked.values()])
        if lane.asked or self.tasks.cooldown_until > now:
            ready_at, error = self._ask(now, job, lane, self.tasks.cooldown_until, is_borrower)
            if error is not None:
                return self._reject(now, job, error)
            if ready_at > now:  # Nobody in this line passes, so cheap jobs cannot starve a costly one.
                self.head_ready_at = min(self.head_ready_at, ready_at)
                return False
        self._start(now, job, lane, line, is_borrower)
        return True

    def _ask_key(
        self, now: float, job: Job, gate: KeyGate, line: Line[Job], is_borrower: bool
    ) -> tuple[float, BaseException | None]:
        if gate.running >= gate.slots and not (is_borrower and self.loans.key_lender(job)):
            gate.reason = "concurrency"
            return NEVER, None
        if gate.parked and not is_borrower and line in gate.parked:
            first = gate.parked[line].head()
            if first is not None and outranks(first, job):
                return NEVER, None  # A cheap job must not slip past a costly one.
        return self._ask(now, job, gate, gate.cooldown_until, False)

    def _ask(
        self, now: float, job: Job, gate: LimitedGate, ready_at: float, has_lease: bool
    ) -> tuple[float, BaseException | None]:
        """When the gate's limiters let the job start, or the error if one of them says no."""
        gate.reason = "cooldown" if ready_at > now else None
        for limiter in gate.asked:
            if limiter.is_remote and (ready_at > now or (has_lease and limiter.is_lease)):
                continue  # Asking costs a round trip, and what it granted would expire unused.
            answer = limiter.ready_at(job.options, now)
            if answer > now:
                if (error := limiter.rejection(job.options, now)) is not None:
                    return NEVER, error
                if type(limiter) is Outage:  # It must be asked again in time to give up.
                    gate.reason = "outage" if limiter.is_unexplained(now) else "cooldown"
                    return answer, None
                if answer > ready_at:
                    ready_at, gate.reason = answer, gate.reason or limiter.reason
        return ready_at, None

    def _hold_at_key(self, job: Job, gate: KeyGate, line: Line[Job], ready_at: float) -> bool:
        lane = gate.lane
        lane.last_shut_key = gate
        if gate.key is None and len(lane.keys) == 1 and not gate.parked and line is lane.line:
            self.head_ready_at = min(self.head_ready_at, ready_at)  # There is nobody to let past.
            lane.reason = gate.reason
            return False
        self._park(job, line, gate)
        self._review_by(gate, ready_at)
        self.unpark(job.runner)
        return True

    def _start(self, now: float, job: Job, lane: Lane, line: Line[Job], is_borrower: bool) -> None:
        counters, gate, runner, previous = self.counters, job.key_gate, job.runner, job.attempt
        attempt = Attempt(job, counters.started + 1, now)
        if previous is not None:
            attempt.number = previous.number + 1
            attempt.history, attempt.bodies = previous.history, previous.bodies
        if lane.asked or gate is not None:  # First, so that Ctrl-C cannot leave a start unpaid for.
            self._acquire(now, attempt, lane, is_borrower)
        left = job.line
        assert left is not None
        if left is not line:
            self._count_held_back(job, -1)  # A probe may come straight from its key's gate.
        self.running[attempt] = None
        job.attempt, job.state, job.line = attempt, states.START[job.state], None
        left.remove(job)
        self.waiting -= 1
        lane.waiting -= 1
        runner.running += 1
        counters.started += 1
        if not is_borrower:
            lane.running += 1
        if gate is not None:
            gate.counters.started += 1
            if is_borrower and (lender := self.loans.key_lender(job)):
                self.loans.lend(lender, job, gate)
            else:
                gate.running += 1
        if lane is self.requests:
            self.update_task_slots()
        if self.reporter.listeners:
            self.reporter.started(job, attempt, now)
        if attempt.permits or job.options.timeout is not None:
            runner.unentered += attempt.spacing
            if runner.start(attempt):
                self.enter(now, attempt)
        else:  # Nothing depends on the moment of entry, so the runner need not report it.
            job.state = states.ENTER[job.state]
            runner.start(attempt)
        if runner.parked or gate is not None:
            self._reopen_gates(now, job)

    def _acquire(self, now: float, attempt: Attempt, lane: Lane, has_lease: bool) -> None:
        job, permits = attempt.job, []
        for limiter in lane.asked if job.key_gate is None else (*lane.asked, *job.key_gate.asked):
            if not (has_lease and limiter.is_lease) and (permit := limiter.acquire(job.options, now)):
                permits.append(permit)
                if permit.spacing > attempt.spacing:
                    attempt.spacing = permit.spacing
                if limiter.next_decision < NEVER:
                    self._plan_decision(job, limiter)
        attempt.permits = attempt.unrecorded = permits

    def enter(self, now: float, attempt: Attempt) -> None:
        """The callable is about to be called. Rates and the timeout count from here."""
        job = attempt.job
        if job.state is not STARTING or job.attempt is not attempt:
            return
        job.state, attempt.entered_at = states.ENTER[job.state], now
        if job.options.timeout is not None:
            self.uses_time = True
            attempt.timer = self.expiries.set(now + job.options.timeout, partial(self._time_out, attempt))
        for permit in attempt.permits:
            permit.limiter.enter(permit, now)
        self._after_entry(now, attempt)

    def _after_entry(self, now: float, attempt: Attempt) -> None:
        job = attempt.job
        runner, gate = job.runner, job.key_gate
        runner.unentered = runner.unentered - attempt.spacing if runner.unentered > attempt.spacing else 0.0
        if runner.parked or (gate is not None and gate.parked):
            self._reopen_gates(now, job)

    def hand_over(self, now: float, attempt: Attempt, runner: Runner) -> None:
        """The attempt goes on elsewhere, as when a thread's function has returned a coroutine."""
        attempt.runner.running -= 1
        self.unpark(attempt.runner)
        attempt.runner = runner
        self.runners.add(runner)
        runner.running += 1
        runner.jobs += 1

    # Ending

    def finish(self, now: float, attempt: Attempt, outcome: Outcome | None, value: object) -> None:
        """The callable is over. With no outcome it was cancelled, for the reason `value`."""
        job = attempt.job
        if attempt not in self.running:
            return
        if job.state is RUNNING and outcome is not None:
            self.record_outcome(now, attempt, outcome, value)
        elif job.state is RUNNING or job.state is STARTING:
            self.cancel(now, job, value, interrupt=False)
        elif job.state is TIMED_OUT or job.state is TIMED_OUT_AND_ENDED:
            job.state = states.END_LATE[job.state]  # A cooldown must begin before the slot is handed on.
            return
        self.release_slot(now, attempt)

    def record_outcome(self, now: float, attempt: Attempt, outcome: Outcome, value: object = None) -> bool:
        """Settle the task, or plan its retry. Returns whether there will be one."""
        job = attempt.job
        if job.state is not RUNNING or job.attempt is not attempt:
            return False
        if outcome.error is not None:
            return self._record_failure(now, attempt, outcome)
        self.counters.succeeded += 1
        if attempt.unrecorded or job.key_gate is not None or attempt.timer is not None:
            self._record_success(now, attempt, Outcome(outcome.kind) if outcome is PLAIN_SUCCESS else outcome)
        self.settle(now, job, RETURNED, value)
        return False

    def record_timeout(self, now: float, attempt: Attempt, outcome: Outcome) -> None:
        job = attempt.job
        if job.attempt is attempt and job.state in (TIMED_OUT, TIMED_OUT_AND_ENDED):
            has_ended = job.state is TIMED_OUT_AND_ENDED
            self._record_failure(now, attempt, outcome)
            if has_ended and attempt in self.running:
                self.release_slot(now, attempt)

    def _record_success(self, now: float, attempt: Attempt, outcome: Outcome) -> None:
        gate = attempt.job.key_gate
        outcome.duration = now - attempt.entered_at
        if gate is not None:
            gate.counters.succeeded += 1
            gate.host = outcome.host
            if (outage := gate.outage) is not None:
                held_since = outage.held_since
                if not outage.note_success(outcome, attempt.serial):
                    outcome.quotas = ()
                elif held_since is not None and outage.held_since is None:
                    self.reporter.recovered(gate.key, outcome.host, now - held_since)
        self._tell_limiters(now, attempt, outcome)

    def _record_failure(self, now: float, attempt: Attempt, outcome: Outcome) -> bool:
        job, gate = attempt.job, attempt.job.key_gate
        outcome.duration = now - attempt.entered_at
        history = attempt.history = attempt.history or History()
        blame = Blame.TASK if gate is None or gate.outage is None else self._blame(now, attempt, outcome)
        retry_in = self._retry_delay(attempt, outcome, blame) if self.allows_retries else None
        for counters in self._counters_of(job):
            counters.failed += 1
            counters.throttled += outcome.kind is Kind.REFUSED or bool(outcome.refused_by)
            counters.retried += retry_in is not None
        if blame is Blame.OTHER_HOST:
            self._tell_limiters(now, attempt, Outcome(Kind.FAILED, duration=outcome.duration))
        else:
            if outcome.wait is not None and not (self.patience and outcome.wait > self.patience.named_wait):
                self.cool(now, None if job.options.key is None else gate, outcome.wait, outcome)
            self._tell_limiters(now, attempt, outcome)
        if job.task is None:
            return False  # Its deadline lies inside the hold that it has just brought about.
        if retry_in is None:
            self.fail(now, job, outcome.error, outcome, interrupt=False)
            return False
        history.spent += blame is not Blame.SERVER or not job.options.has_default_retry
        if blame is Blame.SERVER and gate.outage.held_since is not None and job.options.has_default_retry:
            retry_in = 0.0  # The hold does the waiting.
        attempt.retry_in = retry_in
        job.state = states.RETRY[job.state]
        self.reporter.retrying(job, attempt, outcome, now)
        return True

    def _retry_delay(self, attempt: Attempt, outcome: Outcome, blame: Blame) -> float | None:
        options, history = attempt.job.options, attempt.history
        assert history is not None
        is_free = blame is Blame.SERVER and options.has_default_retry
        if outcome.retry_in is None or (history.spent >= options.retry.times and not is_free):
            return None
        if blame is not Blame.OTHER_HOST or outcome.wait is None:
            return outcome.retry_in
        assert self.patience is not None
        return max(outcome.retry_in, outcome.wait) if outcome.wait <= self.patience.named_wait else None

    def _tell_limiters(self, now: float, attempt: Attempt, outcome: Outcome | None) -> None:
        job, permits, attempt.unrecorded = attempt.job, attempt.unrecorded, ()
        if attempt.timer is not None:
            self.expiries.cancel(attempt.timer)
            attempt.timer = None
        if not self.is_starting:
            outcome = None  # A pause must not move a rate.
        is_keys_own = outcome is not None and outcome.error is not None and holds.is_keys_own(job, outcome)
        for permit in permits:
            limiter = permit.limiter
            if is_keys_own and limiter.is_automatic and limiter in self.tasks.limiters:
                assert outcome is not None
                limiter.record(permit, replace(outcome, kind=Kind.FAILED, refused_by=(), wait=None), now)
            else:
                limiter.record(permit, outcome, now)
            if limiter.next_decision < NEVER:
                self._plan_decision(job, limiter)
        if job.key_gate is not None and job.key_gate.parked:
            self.unpark(job.key_gate)

    def settle(self, now: float, job: Job, status: int, value: object, is_logged: bool = False) -> None:
        """Give the task its outcome. This happens once, whatever races for it."""
        task, state = job.task, job.state
        if task is None:
            return
        if self.reporter.listeners and status == RETURNED:
            self.reporter.ended("succeeded", job, now)
        if (callbacks := task._settle(status, value, is_logged)) is not None:
            self.after_unlock.append(callbacks)
        line, job.task, job.line, job.state = job.line, None, None, states.SETTLE[state]
        if job.deadline_timer is not None:
            self.expiries.cancel(job.deadline_timer)
            job.deadline_timer = None
        if state is not RUNNING:
            self._withdraw(now, job, state, line)

    def _withdraw(self, now: float, job: Job, state: states.JobState, line: Line[Job] | None) -> None:
        """Take a job that has just been settled out of where it was."""
        attempt, lane = job.attempt, self.lane_of(job)
        if state is STARTING:
            assert attempt is not None
            for permit in attempt.permits:
                permit.limiter.forgo(permit, now)
            self._after_entry(now, attempt)
        elif state is TIMED_OUT_AND_ENDED:
            assert attempt is not None
            self.release_slot(now, attempt)
        elif state is WAITING or state is BACKING_OFF:
            if line is not None:
                line.remove(job)
            elif attempt is not None and attempt.timer is not None:
                self.backoffs.cancel(attempt.timer)
            if line is None or (job.key_gate is not None and line in job.key_gate.parked.values()):
                self._count_held_back(job, -1)
            self.waiting -= 1
            lane.waiting -= 1
            if job in self.loans.shared:
                self._return_shared_slots(now, job, lane, None)
            self._retire(now, job, lane)
        elif state is BLOCKED:
            room, _ = self.blocked.pop(job, (None, False))
            if room is not None:
                self.settle_latch(room)
            job.runner.jobs -= 1
        if state is NEW or state is BLOCKED:
            self.retire_if_unused(job.runner)
        if state not in states.HOLDING_A_SLOT:
            self.after_unlock.append(job.drop_arguments)

    def release_slot(self, now: float, attempt: Attempt) -> None:
        """The callable is over and its outcome is recorded. Free the slot, and line up any retry."""
        job, runner = attempt.job, attempt.runner
        lane = self.requests if job.options.is_request else self.tasks
        if attempt.unrecorded or attempt.timer is not None:
            self._tell_limiters(now, attempt, None)
        if job.state is SETTLED:
            move = states.RELEASE
        elif attempt.retry_in:
            self.uses_time, move = True, states.BACK_OFF
            attempt.timer = self.backoffs.set(min(now, self.halted_at) + attempt.retry_in, job)
        else:
            move = states.LINE_UP
            self._push_retry(job, lane)
        del self.running[attempt]
        job.state = move[job.state]
        runner.running -= 1
        if self.loans.shared or self.loans.applicants:
            self._return_shared_slots(now, job, lane, attempt)
        else:
            lane.running -= 1
            if job.key_gate is not None:
                job.key_gate.running -= 1
            for permit in attempt.permits:
                permit.limiter.release(permit, now)
        if runner is not job.runner:
            runner.jobs -= 1
            self.retire_if_unused(runner)
        if lane is self.requests:
            self.update_task_slots()
        if self._stall_check != "off":
            attempt.last_added = None
            self._set_stall_check(now)
        if job.state is DONE:
            self._retire(now, job, lane)
            return
        self.waiting += 1
        lane.waiting += 1
        self._reopen_gates(now, job)
        if job.state is WAITING:
            self._after_lining_up(now, job, lane)
        else:
            self._count_held_back(job, 1)
        self.cancel_if_stream_stopped(now, job)

    def _push_retry(self, job: Job, lane: Lane) -> None:
        if job.options.group is None and not job.options.is_request:
            job.ticket = self._tickets = self._tickets + 1
        lane.line.push(job)

    def _retire(self, now: float, job: Job, lane: Lane) -> None:
        runner, gate = job.runner, job.key_gate
        lane.jobs -= 1
        runner.jobs -= 1
        job.attempt = None
        if gate is not None:
            gate.jobs -= 1
        if runner.parked or gate is not None:
            self._reopen_gates(now, job)
            job.key_gate = None
        if not runner.jobs:
            self.retire_if_unused(runner)

    def retire_if_unused(self, runner: Runner) -> None:
        if not runner.jobs:
            runner.retire()
            self.runners.discard(runner)

    # Ending early

    def cancel(self, now: float, job: Job, reason: object, *, interrupt: bool = True) -> None:
        """Cancel one job, as opposed to dropping it with its queue or its loop."""
        if job.task is not None and job.state is not NEW and job.state is not BLOCKED:
            for counters in self._counters_of(job):
                counters.cancelled += 1
        self.drop(now, job, reason, interrupt=interrupt)

    def cancel_if_stream_stopped(self, now: float, job: Job) -> None:
        """For a job that would have to start. A nested call takes its task along, which cannot end well."""
        task = job
        while task.options.parent is not None:
            task = task.options.parent.job
        group = task.options.group
        if group is not None and group.stop_reason is not None:
            self.cancel(now, task, group.stop_reason)
            self.cancel(now, job, group.stop_reason)

    def drop(self, now: float, job: Job, reason: object, *, interrupt: bool = True) -> None:
        if job.task is not None:
            if self.reporter.listeners and job.state is not NEW:
                self.reporter.ended("cancelled", job, now)
            self._stop_callable(job, reason, interrupt)
            self.settle(now, job, CANCELLED, reason)

    def fail(
        self,
        now: float,
        job: Job,
        error: BaseException | None,
        outcome: Outcome | None = None,
        *,
        interrupt: bool = True,
    ) -> None:
        if job.task is not None:
            self.reporter.failed(job, error, outcome, now)
            if interrupt:
                self._stop_callable(job, error, True)
            self.settle(now, job, RAISED, error, job.options.is_fired)

    def _reject(self, now: float, job: Job, error: BaseException) -> bool:
        if job.key_gate is not None:
            self.reporter.gave_up(job.options.key, error)
        self.reporter.failed(job, error, None, now, is_logged=True)
        self.settle(now, job, RAISED, error, is_logged=True)
        return True

    def _stop_callable(self, job: Job, reason: object, interrupt: bool) -> None:
        attempt = job.attempt
        if attempt is not None and attempt in self.running and attempt.stop_reason is None:
            attempt.stop_reason = (reason,)
            if interrupt:
                attempt.runner.interrupt(attempt)
            if attempt.signal is not None:
                self.settle_latch(attempt.signal)

    def _time_out(self, attempt: Attempt, now: float) -> None:
        """A timeout is a failure like any other, so the user's rules look at it, outside the lock."""
        job, attempt.timer = attempt.job, None
        if job.state is RUNNING:
            error = TaskTimeout(f"{name_of(job.fn)} ran for its timeout of {job.options.timeout:g} s")
            self.after_unlock.append(partial(self._classify_timeout, attempt, error))
            job.state = states.TIME_OUT[job.state]
            self._stop_callable(job, error, True)

    def _miss_deadline(self, job: Job, now: float, why: str = "was not done by") -> None:
        error = TaskTimeout(f"{name_of(job.fn)} {why} its deadline of {job.options.deadline:g} s")
        attempt = job.attempt
        if attempt is not None and job.state in (STARTING, RUNNING, TIMED_OUT, TIMED_OUT_AND_ENDED):
            for counters in self._counters_of(job):
                counters.failed += 1
            if job.state is not STARTING:
                limiters = [permit.limiter for permit in attempt.permits if permit.limiter.hears_refusals]
                refused_by = [] if self.patience else [limiter for limiter in limiters if limiter.on is None]
                outcome = Outcome(Kind.FAILED, None, error, now - attempt.entered_at, refused_by=refused_by)
                self._tell_limiters(now, attempt, outcome)
        self.fail(now, job, error)

    def settle_latch(self, latch: Promise, status: int = RETURNED, value: object = None) -> None:
        if (callbacks := latch._settle(status, value, True)) is not None:
            self.after_unlock.append(callbacks)
        self.idle_waiters.pop(latch, None)

    # Nested calls

    def _note_child(self, now: float, parent: Attempt, job: Job) -> None:
        if parent not in self.running:
            return
        if not job.options.is_request:
            parent.last_added = job
            self._set_stall_check(now)
        for permit in parent.unrecorded:
            if type(permit.limiter) is Outage:  # A probe may wait for what it adds, so it must not bar it.
                permit.limiter.record(permit, None, now)
                self.unpark(parent.job.key_gate)

    def _refund(self, now: float, parent: Attempt) -> None:
        """The parent leaves the calling to its nested calls, and they are charged instead."""
        if parent.job.state is RUNNING:
            permits, parent.unrecorded = parent.unrecorded, ()
            for permit in permits:
                permit.limiter.refund(permit, now)
                permit.limiter.record(permit, None, now)
                if permit.limiter.next_decision < NEVER:
                    self._plan_decision(parent.job, permit.limiter)
            self._reopen_gates(now, parent.job)

    def _lend(self, now: float, lender: Job, lane: Lane) -> None:
        job = self.loans.lend_to_next(lender, lane)
        if job is not None and (line := job.line) is not None:
            if job.key_gate is not None and line in job.key_gate.parked.values():
                self._count_held_back(job, -1)
            lane.borrowers.push(job)
            line.remove(job)
            self._reopen_gates(now, job)

    def _return_shared_slots(self, now: float, job: Job, lane: Lane, attempt: Attempt | None) -> None:
        """A slot, and any lease for it, is free only once all who share it have left."""
        shared = self.loans.leave(job)
        for gate in (lane,) if attempt is None else (lane, job.key_gate):
            if gate is not None and not (gate in shared and shared[gate].holders):
                gate.running -= 1
        slot = shared.get(lane)
        permits: list[Permit] = [*(attempt.permits if attempt else ()), *(slot.leases if slot else ())]
        if slot is not None and slot.holders:
            slot.leases = [permit for permit in permits if permit.limiter.is_lease]
            permits = [permit for permit in permits if not permit.limiter.is_lease]
        for permit in permits:
            permit.limiter.release(permit, now)
        for orphan in self.loans.applicants.pop(job, ()):
            if orphan.state is WAITING and (lender := self.loans.apply(orphan)):
                self._lend(now, lender, lane)
        if slot is not None and slot.holders:
            self._lend(now, slot.holders[-1], lane)

    def update_task_slots(self) -> None:
        """A task whose request is in flight does not count against an automatic cap on tasks.

        The request's own host decides how many of those there are.
        """
        tasks = self.tasks
        tasks.slots = max(tasks.cap, min(tasks.cap + self.requests.running, self.most_tasks))

    def _set_stall_check(self, now: float) -> None:
        if self._stall_check != "set":
            self._stall_check, self.uses_time = "set", True
            self.expiries.set(now + STALL_SECONDS, partial(self._check_for_stall, self._progress()))

    def _progress(self) -> tuple[int, int]:
        return self.counters.started, len(self.running)

    def _check_for_stall(self, progress: tuple[int, int], now: float) -> None:
        self._stall_check = "after the next release" if self.waiting or self.blocked else "off"
        if self._stall_check != "off" and progress != self._progress():
            self._set_stall_check(now)
        elif self.is_starting and self.running and all(map(self._has_added_work_with_no_slot, self.running)):
            self.reporter.stalled([name_of(attempt.job.fn) for attempt in self.running], STALL_SECONDS)

    def _has_added_work_with_no_slot(self, attempt: Attempt) -> bool:
        job = attempt.last_added
        if job is None or job.state is not WAITING:
            return job is not None and job.state is BLOCKED
        gates = (job.key_gate,) if job in self.loans.shared else (job.key_gate, job.runner, self.tasks)
        return any(gate is not None and gate.running >= gate.slots for gate in gates)

    # Holds

    def cool(self, now: float, gate: KeyGate | None, seconds: float, cause: Outcome | None = None) -> None:
        """Start nothing, or nothing of one key, for so long."""
        self.uses_time = True
        if added := (gate or self.tasks).cool(now + seconds, now):
            for counters in (self.counters,) if gate is None else (self.counters, gate.counters):
                counters.cooldowns += 1
                counters.cooldown_total += added
            self.reporter.cooling(gate and gate.key, seconds, added, cause)
            if self.patience and self.expiries.earliest <= now + seconds:
                for job in self.waiting_jobs(gate):
                    self._bound_wait_in_hold(now, job)
        if gate is not None:
            self._review(now, gate)

    def _blame(self, now: float, attempt: Attempt, outcome: Outcome) -> Blame:
        job, gate = attempt.job, attempt.job.key_gate
        outage, was_held = gate.outage, gate.outage.held_since is not None
        self.after_unlock.append(partial(id, outage.last_failure))  # So that it is freed outside the lock.
        task, latest = holds.outermost(job), self.counters.started
        blame: Blame = outage.note_failure(outcome, attempt.serial, attempt.history, task, latest, now)
        if outage.last_failure is not None:
            name = name_of(job.fn)
            outage.repeatable[name] = outage.repeatable.get(name, True) and outcome.retry_in is not None
        if outage.gave_up_because is not None:
            self.reporter.gave_up(gate.key, outage.error(outage.gave_up_because))
        elif outage.held_since is not None:
            self.reporter.holding(gate.key, outcome, now - outage.held_since, is_new=not was_held)
            if not was_held and job.options.is_request:
                for waiting in self.waiting_jobs(gate):
                    self._bound_wait_in_hold(now, waiting)
        return blame

    def _bound_wait_in_hold(self, now: float, job: Job) -> None:
        gate, patience = job.key_gate, job.options.patience
        if gate is None or job.task is None:
            return
        if job.deadline_timer and job.deadline_timer[0] <= max(
            gate.cooldown_until, self.tasks.cooldown_until
        ):
            self._miss_deadline(job, now, "would be held by a cooldown beyond")
        elif patience is not None and gate.outage.held_since is not None:
            self.expiries.set(now + patience, partial(self._lose_patience, job, gate.outage.held_since))

    def _lose_patience(self, job: Job, held_since: float, now: float) -> None:
        outage = job.key_gate and job.key_gate.outage
        if job.task is None or outage.held_since != held_since:
            return
        if job.state in (WAITING, BACKING_OFF) and outage.is_unexplained(now):
            reason = f"a request outside any task waits {job.options.patience:g} s at most"
            self.fail(now, job, outage.error(reason))
        else:
            self.expiries.set(now + 1, partial(self._lose_patience, job, held_since))

    # Gates

    def _park(self, job: Job, line: Line[Job], gate: Gate) -> None:
        if line not in gate.parked:
            gate.parked[line] = Line()
        gate.parked[line].push(job)
        line.remove(job)
        if gate is job.key_gate:
            self._count_held_back(job, 1)

    def unpark(self, gate: Gate) -> None:
        """Send back the best job of each line. All borrowers go, as each has a lender of its own to ask."""
        for line, parked in list(gate.parked.items()):
            while (job := parked.head()) is not None:
                line.push(job)
                parked.remove(job)
                if gate is job.key_gate:
                    self._count_held_back(job, -1)
                if line is self.lane_of(job).line:
                    break
            if parked.head() is None:
                del gate.parked[line]

    def _count_held_back(self, job: Job, change: int) -> None:
        group, key = job.options.group, job.options.key
        if group is not None and not job.options.is_request:
            group.held_back += change
            if count := group.held_back_by_key.get(key, 0) + change:
                group.held_back_by_key[key] = count
            else:
                del group.held_back_by_key[key]
            if change > 0 and group.wake is not None:
                self.after_unlock.append(group.wake)

    def _reopen_gates(self, now: float, job: Job) -> None:
        if job.runner.parked:
            self.unpark(job.runner)
        gate = job.key_gate
        if gate is not None and (gate.parked or not gate.jobs):
            self._review(now, gate)

    def reopen_all_gates(self, now: float) -> None:
        for runner in self.runners:
            self.unpark(runner)
        for gate in (self.tasks, *self.tasks.keys.values(), *self.requests.keys.values()):
            self._review(now, gate)

    def _review(self, now: float, gate: LimitedGate) -> None:
        """Something has changed for this gate, or its time has come."""
        quiet_until = max(gate.cooldown_until, self.tasks.cooldown_until)
        review_at = gate.decide(now, quiet_until, gate.jobs > gate.running)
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

    # Time

    def _run_timers(self, now: float) -> None:
        for job in self.backoffs.due(now) if self.is_starting else ():
            if job.state is BACKING_OFF:
                lane = self.lane_of(job)
                self._push_retry(job, lane)
                job.state = states.LINE_UP[job.state]
                self._count_held_back(job, -1)
                self._after_lining_up(now, job, lane)
        for gate in self.reviews.due(now):
            gate.timer = None
            self._review(now, gate)
        if self._limiter_error is not None:
            error, self._limiter_error = self._limiter_error, None
            self.fail_queue(now, error)

    def expire(self, now: float) -> None:
        """The alarm has rung. Only this ends timeouts and deadlines, so no caller runs their callbacks."""
        for action in self.expiries.due(now):
            action(now)

    # The queue as a whole. `controls.py` has the rest.

    def apply(self, now: float, call: Call) -> bool:
        """Follow the lifecycle table. Returns whether the state changed."""
        state = TRANSITIONS[self.state].get(call)
        if state is None:
            return False
        was_starting = self.is_starting
        self.state, self.is_starting = state, state in (State.RUNNING, State.CLOSED)
        gates = [self.tasks, self.requests, *self.tasks.keys.values(), *self.requests.keys.values()]
        if was_starting and not self.is_starting:
            self.halted_at = now
            for gate in gates:
                for limiter in gate.limiters:
                    limiter.pause()
        elif self.is_starting and not was_starting:
            halted_at, self.halted_at = self.halted_at, NEVER
            self.backoffs.postpone(now - halted_at)
            for gate in gates:
                if isinstance(gate, KeyGate) and gate.outage is not None:
                    gate.outage.note_pause(halted_at, now)
            self.reopen_all_gates(now)
        return True

    def fail_queue(self, now: float, error: BaseException) -> None:
        """The tasks fail. Callables that are running are left to finish."""
        if not self.apply(now, "fail"):
            return
        self.failure, self._failure_traceback = error, error.__traceback__
        self.reporter.queue_failed(error)
        for job in self.unsettled_jobs():
            self.reporter.failed(job, error, None, now, is_logged=True)
            self.settle(now, job, RAISED, error, is_logged=True)
        for waiter, hears_failure in list(self.idle_waiters.items()):
            if hears_failure:
                self.settle_latch(waiter, RAISED, error)

    def correct_cost(self, now: float, attempt: Attempt, cost: Cost) -> None:
        for permit in attempt.permits:
            permit.limiter.correct(permit, cost, now)
        self._reopen_gates(now, attempt.job)

    def signal_of(self, attempt: Attempt, new: Promise) -> Promise:
        attempt.signal = attempt.signal or new
        if attempt.stop_reason is not None and not attempt.signal.done():
            attempt.signal._settle(RETURNED, None)  # It is new, so it has no callbacks.
        return attempt.signal

    def lane_of(self, job: Job) -> Lane:
        return self.requests if job.options.is_request else self.tasks

    def _counters_of(self, job: Job) -> list[Counters]:
        return [self.counters] if job.key_gate is None else [self.counters, job.key_gate.counters]

    def waiting_jobs(self, key_gate: KeyGate | None = None) -> list[Job]:
        """All of them, or those of one key, in the order in which they lined up."""
        lanes = (self.tasks, self.requests) if key_gate is None else (key_gate.lane,)
        keys = [gate for lane in lanes for gate in lane.keys.values()] if key_gate is None else [key_gate]
        lines = [line for lane in lanes for line in (lane.line, lane.borrowers)]
        lines += [line for gate in (*self.runners, *keys) for line in gate.parked.values()]
        jobs = {*self.backoffs.before(NEVER), *(job for line in lines for job in line)}
        chosen = (job for job in jobs if job.task is not None and key_gate in (None, job.key_gate))
        return sorted(chosen, key=lambda job: job.ticket)

    def unsettled_jobs(self) -> list[Job]:
        running = [attempt.job for attempt in self.running if attempt.job.task is not None]
        return [*self.blocked, *running, *self.waiting_jobs()]

    # What limiters call

    def limit_changed(
        self,
        gate: LimitedGate,
        limit: Literal["rate", "concurrency"],
        old: float,
        new: float,
        hook: Callable[[Any], object] | None,
    ) -> None:
        if self.state in FINAL:
            return
        if limit == "concurrency":
            self.update_task_slots()
        else:
            for counters in (self.counters, gate.counters) if isinstance(gate, KeyGate) else (self.counters,):
                counters.rate_increases += new > old
                counters.rate_decreases += new < old
        self.reporter.limit_changed(gate.key, gate.host, limit, old, new, hook)

    def limiter_failed(self, error: BaseException) -> None:
        """It may be called in the middle of a step, so `dispatch` does the rest."""
        self._limiter_error, self.uses_time = self._limiter_error or error, True

    def startable(self, gate: LimitedGate) -> int:
        lanes = [self.requests] if gate is self.requests else [self.tasks, self.requests]
        borrowing = sum(job.state is WAITING for job in self.loans.shared)
        return borrowing + sum(int(max(0, min(it.waiting, it.slots - it.running))) for it in lanes)
