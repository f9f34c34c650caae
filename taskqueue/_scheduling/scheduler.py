"""A job's whole life, from the top of this file down. `states.py` has the table of its moves.

    add -> dispatch -> _start -> enter -> finish -> settle -> release_slot

`enter` is skipped when no rate or timeout counts from that moment. A failure that will be retried is not
settled, and `release_slot` lines it up again.

Every command takes the time, and is called under the queue's lock. The engine calls `dispatch` after
each one. No user code runs here: it is left in `after_unlock`.

Ctrl-C can land at any call. So a job is put in its new place before it leaves the old one, and
`repair.py` can then count everything afresh.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import TracebackType

from .._engine.reporter import Reporter, name_of_job
from .._limits.interface import CATCH_UP
from .._limits.outage import Blame, History, Patience
from .._time.clock import NEVER
from .._time.timers import Timers
from .._values.errors import QueueClosed, QueueFull, TaskTimeout
from .._values.outcome import Kind, Outcome
from .._values.stats import State
from . import holds, states
from .gatekeeper import Gatekeeper
from .gates import Counters, KeyGate, Lane, Runner
from .job import Attempt, Job, Promise
from .lifecycle import ENDED, FINAL, OPEN, TRANSITIONS, Trigger
from .line import Line
from .stall import StallWatch
from .states import (
    BACKING_OFF,
    BLOCKED,
    CANCELLED,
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

# Stands for a success that no rule has looked at, so that a record is made only if a limiter reads it.
PLAIN_SUCCESS = Outcome(Kind.SUCCEEDED)
NOTHING_TO_START = object()  # A command may return this, to spare the `dispatch` after it.
_MOST_GROUP_KEYS = 1000


class Scheduler:
    # With this many attributes, Python finds them quickly only in slots.
    __slots__ = (
        *("allows_follow_ups", "allows_retries", "closed_because", "failure", "may_start", "state"),
        *("blocked", "counters", "gates", "idle_waiters", "loans", "requests", "running", "tasks", "threads"),
        *("backoffs", "expiries", "head_ready_at", "next_look", "uses_time", "wake_at"),
        *("after_unlock", "has_several_lines", "max_size", "patience", "reporter", "stalls"),
        *("_classify_timeout", "_failure_traceback", "_halted_at", "_has_deadlines", "_tickets"),
    )

    def __init__(
        self,
        threads: Runner,
        reporter: Reporter,
        max_size: int | None,
        patience: Patience | None,
        classify_timeout: Callable[[Attempt, TaskTimeout], None],
        update: Callable[[Callable[[float], None]], None],
    ) -> None:
        """`patience` turns on the rules for a server in trouble. The two callables run without the lock."""
        self.state = State.RUNNING
        self.may_start = True
        self.closed_because = "it was shut down"
        self.allows_follow_ups = True
        self.allows_retries = True  # Also nested calls, once the queue is closed.
        self.failure: BaseException | None = None

        self.gates = gates = Gatekeeper(reporter, patience, update)
        self.tasks, self.requests = gates.tasks, gates.requests
        self.counters, self.loans = gates.counters, gates.loans
        self.threads = threads
        self.running: dict[Attempt, None] = {}
        # Jobs that wait for room, each with what its `put` waits on, and whether it is a follow-up.
        self.blocked: OrderedDict[Job, tuple[Promise | None, bool]] = OrderedDict()
        self.idle_waiters: dict[Promise, bool] = {}  # With whether a failure of the queue is theirs too.

        self.backoffs = gates.backoffs
        self.expiries: Timers[Callable[[float], None]] = Timers()  # These lead to user code.
        self.uses_time = False  # Until a feature that needs timers is used, nobody looks at them.
        self.head_ready_at = self.wake_at = NEVER
        self.next_look = NEVER  # When the engine next looks whether a limit binds, for the log.

        self.reporter = reporter
        self.after_unlock = reporter.after_unlock
        self.stalls = StallWatch(self.running, gates, self.expiries, reporter)
        self.max_size = max_size
        self.patience = patience
        self._classify_timeout = classify_timeout
        self._failure_traceback: TracebackType | None = None
        self._halted_at = NEVER
        self.has_several_lines = self._has_deadlines = False
        self._tickets = 0

    # Adding

    def add(
        self,
        now: float,
        job: Job,
        task: Promise,
        adder: Attempt | None = None,
        may_follow_up: bool = True,
        room: Promise | None = None,
        runner: Runner | None = None,
    ) -> object:
        """Returns `True` if the job was refused, in which case its task has the error.

        `adder` is the attempt that adds it, if any. If the queue is full, a job with `room`, or a call, is
        blocked rather than refused. `room` is settled once it no longer is.
        """
        job.task = task
        job.runner = runner = runner or self.threads
        is_ordinary = self.state is OPEN and self.max_size is None
        if not is_ordinary and self._refuse(now, job, may_follow_up and adder in self.running, room):
            return True
        if not runner.jobs:
            self.gates.runners.add(runner)
        runner.jobs += 1
        options = job.options
        if options.deadline is not None:
            self.uses_time = self._has_deadlines = True
            job.deadline_timer = self.expiries.set(now + options.deadline, partial(self._miss_deadline, job))
        if not is_ordinary and self._has_no_room_for(job):
            self.blocked[job] = room, may_follow_up and adder in self.running
            job.state = states.BLOCK[job.state]
        else:
            self._accept(now, job, room)
        if adder is not None:
            self._note_child(now, adder, job)
        elif options.group is not None and options.group.stop_reason is not None:
            self.cancel_if_stream_stopped(now, job)
        elif is_ordinary and not options.has_extras and self.tasks.running >= self.tasks.slots:
            return NOTHING_TO_START
        return False

    def _refuse(self, now: float, job: Job, is_follow_up: bool, room: Promise | None) -> bool:
        error = self.closed_error(job, is_follow_up)
        if error is None and room is None and not job.options.is_call and self._has_no_room_for(job):
            name, size = self.reporter.name, self.max_size
            error = QueueFull(
                f"{name!r} did not take {name_of_job(job)}, as it holds its max_size of {size} tasks; "
                "put() waits for room"
            )
        if error is None:
            self.change_state(now, "add")
        else:
            self.settle(now, job, RAISED, error, is_logged=error is self.failure)
        return error is not None

    def closed_error(self, job: Job, is_follow_up: bool) -> BaseException | None:
        if self.failure is not None:
            return self.failure.with_traceback(self._failure_traceback)  # Or it would grow with each raise.
        if self.state is State.ABORTED:
            return self._closed_to(job, "it was aborted")
        is_nested = job.options.parent in self.running and self.allows_retries
        if self.state is State.CLOSED and not (is_nested or (is_follow_up and self.allows_follow_ups)):
            return self._closed_to(job, self.closed_because)
        return None

    def _closed_to(self, job: Job, reason: str) -> QueueClosed:
        return QueueClosed(
            f"{self.reporter.name!r} did not take {name_of_job(job)}, as {reason}; add work before "
            "the queue ends, such as inside its `with` block"
        )

    def _has_no_room_for(self, job: Job) -> bool:
        if self.max_size is None or job.options.is_request or job.options.parent is not None:
            return False
        return self.tasks.waiting + self.tasks.running >= self.max_size

    def _note_child(self, now: float, parent: Attempt, job: Job) -> None:
        if parent in self.running and not job.options.is_request:
            self.uses_time = True
            self.stalls.note_add(now, parent, job)
        if self.patience and (probe := holds.probe_around(parent)) is not None:
            gate = probe.job.key_gate
            gate.outage.note_probes_child(job.options.is_request or job.options.lender is not None, now)
            self.gates.unpark(gate)
        self.cancel_if_stream_stopped(now, job)

    def _accept(self, now: float, job: Job, room: Promise | None) -> None:
        has_extras = job.options.has_extras
        lane = self._join_key(job) if has_extras else self.tasks
        job.ticket = self._tickets = self._tickets + 1
        lane.line.push(job)
        job.state = states.LINE_UP[job.state]
        lane.waiting += 1
        if has_extras or self.reporter.listeners:
            self._after_lining_up(now, job)
        if room is not None:
            self.settle_latch(room)

    def _join_key(self, job: Job) -> Lane:
        options = job.options
        lane = self.requests if options.is_request else self.tasks
        if options.key_limits is not None:
            gate = lane.keys.get(options.key) or self.gates.key_gate(lane, options.key, options.key_limits)
            job.key_gate, self.uses_time = gate, True
            gate.jobs += 1
            if options.group is not None:
                used = options.group.request_keys if options.is_request else options.group.task_keys
                if len(used) < _MOST_GROUP_KEYS:
                    used.add(options.key)
        return lane

    def _after_lining_up(self, now: float, job: Job) -> None:
        options, parent = job.options, job.options.parent
        job.queued_at = now
        self.has_several_lines |= options.is_request or options.lender is not None
        if options.is_call and parent is not None and not parent.is_refunded and parent.job.state is RUNNING:
            self.gates.refund(now, parent, job)
        if options.is_request and parent is not None:
            self.gates.update_task_slots()
        if options.lender is not None:
            self.gates.offer_loan(now, job)
        if self.patience and (job.deadline_timer or options.longest_hold):
            self._bound_wait_in_hold(now, job)

    # Starting

    def dispatch(self, now: float) -> None:
        """Start all that can start."""
        tasks = self.tasks
        if self.uses_time:
            self.head_ready_at = NEVER
            if self.gates.reviews.earliest <= now or self.backoffs.earliest <= now:
                self._run_timers(now)
        if self.blocked or (self.has_several_lines and (tasks.waiting or self.requests.waiting)):
            while True:
                if self.blocked:
                    self._admit_blocked(now)
                if not (self.may_start and self._advance_best_line(now)):
                    break
        elif self.may_start:
            while tasks.running < tasks.slots and tasks.waiting and self._advance(now, tasks, tasks.line):
                pass
        if self.uses_time:
            wake_at = self.head_ready_at  # Comparing is several times quicker than `min`.
            if self.gates.reviews.earliest < wake_at:
                wake_at = self.gates.reviews.earliest
            if self.expiries.earliest < wake_at:
                wake_at = self.expiries.earliest
            if self.backoffs.earliest < wake_at and self.may_start:
                wake_at = self.backoffs.earliest
            self.wake_at = wake_at
            if self.gates.limiter_error is not None:
                self._fail_queue(now)
        if not tasks.running and self.idle_waiters and not self.waiting and self._only_responses_open(now):
            for waiter in list(self.idle_waiters):
                self.settle_latch(waiter)

    def _only_responses_open(self, now: float) -> bool:
        """Nobody waits for these, as they may be read after the wait. A queue that has ended lets them go."""
        if any(attempt.job.state is not SETTLED or attempt.stop_reason for attempt in self.running):
            return False
        for attempt in list(self.running) if self.state in ENDED else ():
            self.release_slot(now, attempt)
        return True

    def _admit_blocked(self, now: float) -> None:
        while self.blocked and not self._has_no_room_for(job := next(iter(self.blocked))):
            self._accept(now, job, self.blocked[job][0])
            self.blocked.pop(job, None)

    def _advance_best_line(self, now: float) -> bool:
        """Among equals, requests and nested calls go first, as they belong to work that has begun."""
        if not (self.tasks.waiting or self.loans.shared):
            lane = self.requests
            return bool(lane.waiting) and lane.running < lane.slots and self._advance(now, lane, lane.line)
        heads: list[tuple[float, int, Lane, Line[Job]]] = []
        for lane in (self.requests, self.tasks):
            if lane.waiting:
                if self.loans.shared and (job := lane.borrowers.head()):
                    heads.append((-job.options.priority, len(heads), lane, lane.borrowers))
                if lane.running < lane.slots and (job := lane.line.head()):
                    heads.append((-job.options.priority, len(heads), lane, lane.line))
        heads.sort()
        for _, _, lane, line in heads:  # noqa: SIM110 (a generator would double the cost of a request)
            if self._advance(now, lane, line):
                return True
        return False

    def _advance(self, now: float, lane: Lane, line: Line[Job]) -> bool:
        """Start, park or fail the head of a line. Returns false if it has to stay there."""
        job = line.head()
        if job is None:
            return False
        runner, is_borrower = job.runner, line is not lane.line
        # A runner that is slow to enter its attempts gets no more, or they would come out as a burst.
        if (runner.running >= runner.slots and not is_borrower) or runner.unentered >= CATCH_UP:
            self.gates.park(job, line, runner)
            return True
        if (gate := job.key_gate) is not None:
            answer = self.gates.ask_key(now, job, line, is_borrower)
            if isinstance(answer, BaseException):
                return self._reject(now, job, answer)
            if answer > now:
                return self._wait_at_key(job, line, answer)
            if gate.outage is not None and gate.outage.held_since is not None and not is_borrower:
                job = holds.choose_probe(
                    job, gate.outage, [line, *gate.parked.values(), *runner.parked.values()]
                )
        if lane.asked or self.tasks.cooldown_until > now:
            answer = self.gates.ask(now, job, lane, self.tasks.cooldown_until, is_borrower)
            if isinstance(answer, BaseException):
                return self._reject(now, job, answer)
            if answer > now:  # Nobody in this line passes, so cheap jobs cannot starve a costly one.
                self.head_ready_at = min(self.head_ready_at, answer)
                return False
        self._start(now, job, lane, is_borrower)
        return True

    def _wait_at_key(self, job: Job, line: Line[Job], ready_at: float) -> bool:
        gate = job.key_gate
        lane = gate.lane
        lane.last_shut_key = gate
        if gate.key is None and len(lane.keys) == 1 and not gate.parked and line is lane.line:
            lane.reason = gate.reason  # Parking it would let nobody past.
            self.head_ready_at = min(self.head_ready_at, ready_at)
            return False
        self.gates.park_at_key(job, line, ready_at)
        return True

    def _start(self, now: float, job: Job, lane: Lane, is_borrower: bool) -> None:
        runner, line, has_extras = job.runner, job.line, job.options.has_extras
        attempt = Attempt(job, self.counters.started + 1, now)
        if job.attempt is not None:
            attempt.follow(job.attempt)
        if has_extras or lane.asked:  # First, so that Ctrl-C cannot leave a start unpaid for.
            self.gates.acquire(now, attempt, lane, is_borrower)
        self.running[attempt] = None
        job.attempt, job.state, job.line = attempt, states.START[job.state], None
        self.counters.started = attempt.serial
        lane.waiting -= 1
        runner.running += 1
        if not is_borrower:
            lane.running += 1
        if has_extras and job.key_gate is not None:
            self._take_key_slot(now, job, line, is_borrower)  # type: ignore[arg-type]
        else:
            line.remove(job)  # type: ignore[union-attr]
        if self.reporter.listeners:
            self.reporter.started(job, attempt, now)
        if attempt.permits or (has_extras and job.options.timeout is not None):
            runner.unentered += attempt.spacing
            if runner.start(attempt):
                self.enter(now, attempt)
        else:  # Nothing depends on the moment of entry, so the runner need not report it.
            job.state = states.ENTER[job.state]
            runner.start(attempt)
        if runner.parked:
            self.gates.unpark(runner)

    def _take_key_slot(self, now: float, job: Job, line: Line[Job], is_borrower: bool) -> None:
        gate = job.key_gate
        self.gates.take_out(job, line)
        gate.counters.started += 1
        if is_borrower and (lender := self.loans.key_lender(job)):
            self.loans.lend(lender, job, gate)
        else:
            gate.running += 1
        if job.options.is_request:
            self.gates.update_task_slots()
        if gate.parked:
            self.gates.reopen(now, job)

    def enter(self, now: float, attempt: Attempt) -> object:
        """The callable is about to be called. Rates and the timeout count from here."""
        job = attempt.job
        if job.state is not STARTING or job.attempt is not attempt:
            return NOTHING_TO_START
        job.state, attempt.entered_at = states.ENTER[job.state], now
        for permit in attempt.permits:
            permit.limiter.enter(permit, now)
        self._leave_starting(now, attempt)
        if job.options.timeout is not None:
            self.uses_time = True
            attempt.timer = self.expiries.set(now + job.options.timeout, partial(self._time_out, attempt))
        elif self.tasks.running >= self.tasks.slots and not self.has_several_lines:
            return NOTHING_TO_START
        return None

    def _leave_starting(self, now: float, attempt: Attempt) -> None:
        job = attempt.job
        runner, gate = job.runner, job.key_gate
        runner.unentered = runner.unentered - attempt.spacing if runner.unentered > attempt.spacing else 0.0
        if runner.parked:
            self.gates.unpark(runner)
        if gate is not None and gate.parked:
            self.gates.unpark(gate)

    def hand_over(self, now: float, attempt: Attempt, runner: Runner) -> None:
        """The attempt goes on elsewhere, as when a thread's function has returned a coroutine."""
        attempt.runner.running -= 1
        self.gates.unpark(attempt.runner)
        attempt.runner = runner
        self.gates.runners.add(runner)
        runner.running += 1
        runner.jobs += 1

    # Ending

    def finish(
        self, now: float, attempt: Attempt, value: object, outcome: Outcome | None = PLAIN_SUCCESS
    ) -> None:
        """The callable is over. With no outcome it was cancelled, for the reason `value`."""
        job = attempt.job
        if attempt not in self.running:
            return
        if job.state is RUNNING and outcome is not None:
            self._record(now, attempt, outcome, value)
        elif job.state is RUNNING or job.state is STARTING:
            self.cancel(now, job, value, interrupt=False)
        elif job.state is TIMED_OUT or job.state is TIMED_OUT_AND_ENDED:
            job.state = states.END_LATE[job.state]  # A cooldown must begin before the slot is handed on.
            return
        self.release_slot(now, attempt)

    def record_outcome(self, now: float, attempt: Attempt, outcome: Outcome) -> bool:
        """The first half of `finish`, for a callable that keeps its slot. Returns whether a retry follows."""
        if attempt.job.state is RUNNING and attempt.job.attempt is attempt:
            self._record(now, attempt, outcome, None)
        return attempt.job.state is states.RETRYING

    def _record(self, now: float, attempt: Attempt, outcome: Outcome, value: object) -> None:
        """Settle the task, or plan its retry."""
        if outcome.error is not None:
            return self._record_failure(now, attempt, outcome)
        job = attempt.job
        self.counters.succeeded += 1
        if attempt.is_heard or job.key_gate is not None:
            self._record_success(now, attempt, Outcome(outcome.kind) if outcome is PLAIN_SUCCESS else outcome)
        else:
            attempt.unrecorded = ()
        if self.reporter.listeners:
            self.reporter.ended("succeeded", job, now)
        self.settle(now, job, RETURNED, value)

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
            if gate.outage is not None:
                holds.note_success(now, attempt, outcome, self.reporter)
        self.gates.record(now, attempt, outcome if self.may_start else None)  # A pause moves no limit.

    def _record_failure(self, now: float, attempt: Attempt, outcome: Outcome) -> None:
        job, gate, blame = attempt.job, attempt.job.key_gate, Blame.TASK
        longest_wait = self.patience.named_wait if self.patience else NEVER
        outcome.duration = now - attempt.entered_at
        attempt.history = attempt.history or History()
        if gate is not None and gate.outage is not None:
            was_held = gate.outage.held_since is not None
            blame = holds.blame_for(
                now, attempt, outcome, self.counters.started, self.tasks.waiting, self.reporter
            )
            if gate.outage.held_since is not None and not was_held and job.options.is_request:
                self._bound_waits_in_hold(now, gate)
        retry_in = holds.retry_delay(attempt, outcome, blame, longest_wait) if self.allows_retries else None
        for counters in self._counters_of(job):
            counters.failed += 1
            counters.throttled += outcome.kind is Kind.REFUSED or bool(outcome.refused_by)
            counters.retried += retry_in is not None
        heard = outcome
        if blame is Blame.OTHER_HOST:
            heard = Outcome(Kind.FAILED, error=outcome.error, duration=outcome.duration)
        elif outcome.wait is not None and outcome.wait <= longest_wait:
            self.cool(now, None if job.options.key is None else gate, outcome.wait, outcome)
        self.gates.record(now, attempt, heard if self.may_start else None)
        if retry_in is None:
            self.fail(now, job, outcome.error, outcome, interrupt=False)
            return
        attempt.retry_in = retry_in
        job.state = states.RETRY[job.state]
        self.reporter.retrying(job, attempt, outcome, now)

    def settle(self, now: float, job: Job, status: int, value: object, is_logged: bool = False) -> None:
        """Give the task its outcome. This happens once, whatever races for it."""
        task, state, line = job.task, job.state, job.line
        if task is None:
            return
        if (callbacks := task._settle(status, value, is_logged)) is not None:
            self.after_unlock.append(callbacks)
        job.task, job.line, job.state = None, None, states.SETTLE[state]
        if job.deadline_timer is not None:
            self.expiries.cancel(job.deadline_timer)
            job.deadline_timer = None
        if state is not RUNNING:
            self._withdraw(now, job, state, line)

    def _withdraw(self, now: float, job: Job, state: states.JobState, line: Line[Job] | None) -> None:
        """Take a job that has just been settled out of where it was."""
        attempt = job.attempt
        if state is STARTING and attempt is not None:
            for permit in attempt.permits:
                permit.limiter.forgo(permit, now)
            self._leave_starting(now, attempt)
        elif state is TIMED_OUT_AND_ENDED and attempt is not None:
            self.release_slot(now, attempt)
        elif state is WAITING or state is BACKING_OFF:
            if line is not None:
                self.gates.take_out(job, line)
            elif attempt is not None and attempt.timer is not None:
                self.backoffs.cancel(attempt.timer)
                self.gates.count_held_back(job, -1)
            self.gates.lane_of(job).waiting -= 1
            if job in self.loans.shared:
                self.gates.release_shared(now, job, None)
            self._retire(now, job)
        elif state is NEW or state is BLOCKED:
            room, _ = self.blocked.pop(job, (None, False))
            if room is not None:
                self.settle_latch(room)
            job.runner.jobs -= state is BLOCKED
            self.gates.retire_if_unused(job.runner)
        if state not in states.HOLDING_A_SLOT:
            self.after_unlock.append(job.drop_arguments)

    def release_slot(self, now: float, attempt: Attempt) -> None:
        """The callable is over and its outcome is recorded. Free the slot, and line up any retry."""
        job = attempt.job
        if attempt.unrecorded:
            self.gates.record(now, attempt, None)
        if attempt.timer is not None:
            self.expiries.cancel(attempt.timer)
        move = states.RELEASE if job.state is SETTLED else self._place_retry(now, attempt)
        del self.running[attempt]
        job.state = move[job.state]
        attempt.runner.running -= 1
        if attempt.permits or job.options.has_extras or self.has_several_lines:
            self.gates.release(now, attempt)
        else:
            self.tasks.running -= 1
        if attempt.runner is not job.runner:
            attempt.runner.jobs -= 1
            self.gates.retire_if_unused(attempt.runner)
        if self.stalls.last_added:
            self.stalls.note_release(now, attempt)
        if move is states.RELEASE:
            self._retire(now, job)
        else:
            self._wait_again(now, job)

    def _wait_again(self, now: float, job: Job) -> None:
        self.gates.lane_of(job).waiting += 1
        self.gates.reopen(now, job)
        if job.state is WAITING:
            self._after_lining_up(now, job)
        else:
            self.gates.count_held_back(job, 1)
            self.gates.update_task_slots()
            if self.patience and job.deadline_timer:
                self._bound_wait_in_hold(now, job)
        self.cancel_if_stream_stopped(now, job)

    def _place_retry(self, now: float, attempt: Attempt) -> dict[states.JobState, states.JobState]:
        if not attempt.retry_in:
            self._push_retry(attempt.job)
            return states.LINE_UP
        self.uses_time = True
        attempt.timer = self.backoffs.set(min(now, self._halted_at) + attempt.retry_in, attempt.job)
        return states.BACK_OFF

    def _push_retry(self, job: Job) -> None:
        """It goes to the back, unless others that it belongs with wait for it, or its server failed."""
        history = job.attempt.history if job.attempt else None
        if not (job.options.group or job.options.is_request or (history and history.keeps_place)):
            job.ticket = self._tickets = self._tickets + 1
        self.gates.lane_of(job).line.push(job)

    def _retire(self, now: float, job: Job) -> None:
        runner, gate = job.runner, job.key_gate
        runner.jobs -= 1
        job.attempt = None
        if job.options.lender is not None:
            self.loans.remove_applicant(job)
        if gate is not None:
            gate.jobs -= 1
            if gate.parked or not gate.jobs:
                self.gates.reopen(now, job)
            job.key_gate = None
        if runner.parked:
            self.gates.unpark(runner)
        if not runner.jobs:
            self.gates.retire_if_unused(runner)

    # Ending early

    def cancel(self, now: float, job: Job, reason: object, *, interrupt: bool = True) -> None:
        """Cancel one job, as opposed to dropping it with its queue or its loop."""
        if job.task is not None and job.state is not NEW and job.state is not BLOCKED:
            for counters in self._counters_of(job):
                counters.cancelled += 1
        self.drop(now, job, reason, interrupt=interrupt)

    def cancel_if_stream_stopped(self, now: float, job: Job) -> None:
        """For a job that would have to start. A nested call takes its task along, which cannot end well."""
        outermost = job
        while outermost.options.parent is not None:
            outermost = outermost.options.parent.job
        group = outermost.options.group
        if group is not None and group.stop_reason is not None:
            self.cancel(now, outermost, group.stop_reason)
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
        is_logged: bool = False,
    ) -> None:
        if job.task is not None:
            self.reporter.failed(job, error, outcome, now, is_logged)
            if interrupt:
                self._stop_callable(job, error, True)
            self.settle(now, job, RAISED, error, is_logged or job.options.is_fired)

    def _reject(self, now: float, job: Job, error: BaseException) -> bool:
        self.reporter.gave_up(job.options.key, error)
        self.fail(now, job, _unsent(job, error), is_logged=True)
        return True

    def _stop_callable(self, job: Job, reason: object, interrupt: bool) -> None:
        attempt = job.attempt
        if attempt is not None and attempt in self.running and attempt.stop_reason is None:
            attempt.stop_reason = (reason,)
            if interrupt:
                attempt.runner.interrupt(attempt)
            if attempt.signal is not None:
                self.settle_latch(attempt.signal)

    def settle_latch(self, latch: Promise, status: int = RETURNED, value: object = None) -> None:
        if (callbacks := latch._settle(status, value, True)) is not None:
            self.after_unlock.append(callbacks)
        self.idle_waiters.pop(latch, None)

    # Time

    def _run_timers(self, now: float) -> None:
        for job in self.backoffs.due(now) if self.may_start else ():
            if job.state is BACKING_OFF:
                self._push_retry(job)
                job.state = states.LINE_UP[job.state]
                self.gates.count_held_back(job, -1)
                self._after_lining_up(now, job)
        self.gates.run_reviews(now)
        if self.gates.limiter_error is not None:
            self._fail_queue(now)

    def expire(self, now: float) -> None:
        """The alarm has rung. Only this ends timeouts and deadlines, so no caller runs their callbacks."""
        for action in self.expiries.due(now):
            action(now)

    def _time_out(self, attempt: Attempt, now: float) -> None:
        """A timeout is a failure like any other, so the user's rules look at it, outside the lock."""
        job, attempt.timer = attempt.job, None
        if job.state is RUNNING:
            error = TaskTimeout(
                f"{name_of_job(job)} ran for its timeout of {job.options.timeout:g} s; "
                "if it needs longer, raise timeout="
            )
            self.after_unlock.append(partial(self._classify_timeout, attempt, error))
            job.state = states.TIME_OUT[job.state]
            self._stop_callable(job, error, True)

    def _miss_deadline(self, job: Job, now: float, why: str = "was not done by") -> None:
        error = TaskTimeout(
            f"{name_of_job(job)} {why} its deadline of {job.options.deadline:g} s; "
            "that includes all its waits, so raise deadline= or its priority"
        )
        attempt = job.attempt
        if attempt is not None and job.state in (STARTING, RUNNING, TIMED_OUT, TIMED_OUT_AND_ENDED):
            for counters in self._counters_of(job):
                counters.failed += 1
            if job.state is not STARTING and self.may_start:
                limiters = [permit.limiter for permit in attempt.permits if permit.limiter.hears_refusals]
                refused_by = [] if self.patience else [limiter for limiter in limiters if limiter.on is None]
                outcome = Outcome(Kind.FAILED, None, error, now - attempt.entered_at, refused_by=refused_by)
                self.gates.record(now, attempt, outcome)
        self.fail(now, job, error)

    # Holds

    def cool(self, now: float, gate: KeyGate | None, seconds: float, cause: Outcome | None = None) -> None:
        """Start nothing, or nothing of one key, for so long."""
        self.uses_time = True
        is_news = self.gates.cool(now, gate, seconds, cause)
        if is_news and self.patience and self._has_deadlines and self.expiries.earliest <= now + seconds:
            self._bound_waits_in_hold(now, gate)

    def _bound_waits_in_hold(self, now: float, gate: KeyGate | None) -> None:
        for job in self.waiting_jobs(gate):
            self._bound_wait_in_hold(now, job)

    def _bound_wait_in_hold(self, now: float, job: Job) -> None:
        gate, longest, deadline = job.key_gate, job.options.longest_hold, job.deadline_timer
        if gate is None or job.task is None:
            return
        if deadline is not None and deadline[0] <= max(gate.cooldown_until, self.tasks.cooldown_until):
            self._miss_deadline(job, now, "would be held by a cooldown beyond")
        elif longest is not None and gate.outage.held_since is not None:
            self.expiries.set(now + longest, partial(self._lose_patience, job, gate.outage.held_since))

    def _lose_patience(self, job: Job, held_since: float, now: float) -> None:
        if job.task is None or (outage := job.key_gate.outage).held_since != held_since:
            return
        if job.state in (WAITING, BACKING_OFF) and outage.is_unexplained(now):
            reason = (
                f"it is down, and a request outside any task waits {job.options.longest_hold:g} s at most; "
                "to wait longer, give the queue a patience="
            )
            self.fail(now, job, _unsent(job, outage.error(reason)))
        else:
            self.expiries.set(now + 1, partial(self._lose_patience, job, held_since))

    # The queue as a whole. `controls.py` has the rest.

    def change_state(self, now: float, trigger: Trigger) -> bool:
        """Follow the lifecycle table. Returns whether the state changed."""
        state = TRANSITIONS[self.state].get(trigger)
        if state is None:
            return False
        could_start = self.may_start
        self.state, self.may_start = state, state in (State.RUNNING, State.CLOSED)
        self.gates.is_listening = state not in FINAL
        if could_start and not self.may_start:
            self._halted_at = now
            self.gates.pause()
        elif self.may_start and not could_start:
            halted_at, self._halted_at = self._halted_at, NEVER
            self.backoffs.postpone(now - halted_at)
            self.gates.resume(now, halted_at)
        return True

    def _fail_queue(self, now: float) -> None:
        """A limiter cannot go on, so the tasks fail. Callables that are running are left to finish."""
        error, self.gates.limiter_error = self.gates.limiter_error, None
        if error is None or not self.change_state(now, "fail"):
            return
        self.failure, self._failure_traceback = error, error.__traceback__
        self.reporter.queue_failed(error)
        for job in self.unsettled_jobs():
            self.fail(now, job, error, interrupt=False, is_logged=True)
        for waiter, hears_failure in list(self.idle_waiters.items()):
            if hears_failure:
                self.settle_latch(waiter, RAISED, error)

    # Looking on

    @property
    def waiting(self) -> int:
        """Jobs that are in a line, parked at a gate, or backing off."""
        return self.tasks.waiting + self.requests.waiting

    def waiting_jobs(self, key_gate: KeyGate | None = None) -> list[Job]:
        """All of them, or those of one key, in the order in which they lined up."""
        lanes = (self.tasks, self.requests) if key_gate is None else (key_gate.lane,)
        keys = self.gates.key_gates() if key_gate is None else [key_gate]
        lines = [line for lane in lanes for line in (lane.line, lane.borrowers)]
        lines += [line for gate in (*self.gates.runners, *keys) for line in gate.parked.values()]
        jobs = {*self.backoffs.before(NEVER), *(job for line in lines for job in line)}
        chosen = (job for job in jobs if job.task is not None and key_gate in (None, job.key_gate))
        return sorted(chosen, key=lambda job: job.ticket)

    def unsettled_jobs(self) -> list[Job]:
        running = [attempt.job for attempt in self.running if attempt.job.task is not None]
        return [*self.blocked, *running, *self.waiting_jobs()]

    def _counters_of(self, job: Job) -> list[Counters]:
        return [self.counters] if job.key_gate is None else [self.counters, job.key_gate.counters]


def _unsent(job: Job, error: BaseException) -> BaseException:
    """A limit's error says why it gave up. This adds whose error it is."""
    again = " again" if job.attempt else ""
    error.args = (f"{name_of_job(job)} was not sent{again}: {error}",)
    return error
