"""A job's whole life, from the top of this file down. `states.py` has the table of its moves.

    add -> dispatch -> enter -> finish -> settle -> release

`enter` is skipped when no limit or timeout counts from that moment. A failure that will be retried is not
settled, and `release` lines it up again.

A job is a task, or a *block*: code that its own caller runs once it has a slot, as in `with queue.slot()`.

A *command* is a method whose first argument is `now`. The engine runs each under the queue's lock, and then
calls `dispatch`, unless the command has replied `NOTHING_TO_START`. No user code runs here: it is left in
`after_unlock`, which the engine runs once it has let go.

The scheduler does not know what its jobs do. A subclass that does may give jobs more gates, and may judge
their failures itself. The methods that are meant for that say so.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from .._limits.interface import Limit
from .._time.clock import NEVER
from .._time.timers import Timers
from .._values.errors import GaveUp, QueueFull, TaskTimeout
from .._values.outcome import PLAIN_SUCCESS, Kind, Outcome
from . import costs, states
from .admission import Admission
from .gates import LimitedGate, Surroundings
from .job import Attempt, Job, Promise, Runner
from .keys import Keys
from .lifecycle import FINAL, HALTED, OPEN, TRANSITIONS, Lifecycle, Trigger
from .replies import NOTHING_TO_START, REFUSED, Reply
from .snapshot import Snapshots
from .stall import StallWatch
from .states import CANCELLED, RAISED, RETRYING, RETURNED, RUNNING, STARTING, TIMING_OUT, WAITING
from .terms import Group

_WATCH_EVERY = 2.0  # Seconds between looks at what holds the work back.


class Scheduler:
    """All of a queue that its lock guards.

    Attributes:
        blocked: The jobs that wait for room under `max_size`. Each has what its `put` waits on, and whether
            it was added by a running task.
        expiries: Timeouts and deadlines. They lead to user code, so only the engine's timer thread ends them.
        idle_waiters: Who waits for the queue to be idle, and whether a failure of the queue is theirs too.
        wake_at: When to dispatch again, if nothing happens before.
        calm_until: Until then, nothing is due or out of the ordinary, so a command may skip the dispatch.
        takes_any_job: It is running, and has no `max_size`.
    """

    def __init__(
        self,
        around: Surroundings,
        max_size: int | None,
        classify_timeout: Callable[[Attempt, TaskTimeout], None],
    ) -> None:
        """`classify_timeout` is called without the lock, and must lead to `record_timeout`."""
        self.reporter = reporter = around.reporter
        self.after_unlock = reporter.after_unlock
        self.admission = admission = Admission(around)
        self.gate = admission.gate
        self.ledger = around.ledger
        self.keys = Keys(around)
        self.lifecycle = Lifecycle(reporter.name)
        self.snapshots = Snapshots(admission, self.keys, self.lifecycle)
        self.max_size = max_size
        self.blocked: OrderedDict[Job, tuple[Promise | None, bool]] = OrderedDict()
        self.expiries: Timers[Callable[[float], None]] = Timers()
        self.stalls = StallWatch(admission, self.blocked, self.expiries)
        self.idle_waiters: dict[Promise, bool] = {}
        self.wake_at = NEVER
        self.calm_until = -NEVER
        self.takes_any_job = max_size is None
        self._watch_at = reporter.now() + _WATCH_EVERY
        self._classify_timeout = classify_timeout
        self.only_gate = (self.gate,)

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
    ) -> Reply | None:
        """If the job is refused, its task has the error.

        `adder` is the running attempt that adds it, if any. Then it is a *follow-up*, which even a queue that
        is shutting down takes. If the queue is at its `max_size`, a job with `room` waits for room and is not
        refused, and so does one that runs on its caller's thread. `room` is settled when that wait is over.
        """
        job.task = task
        job.runner = runner
        terms = job.terms
        is_follow_up = adder is not None and may_follow_up and not adder.is_over
        if not self.takes_any_job and self._turn_away(now, job, is_follow_up, room):
            return REFUSED

        admission = self.admission
        admission.use(runner)
        if adder is not None and terms.parent is None:
            self.ledger.note_follow_up(adder, job)
        if terms.deadline is not None:
            job.deadline_timer = self.expiries.set(now + terms.deadline, partial(self.miss_deadline, job))
        if self.takes_any_job or self.has_room_for(job):
            self.line_up(now, job, room)
        else:
            self.blocked[job] = room, is_follow_up
            job.state = states.BLOCK[job.state]
        if adder is not None:
            self.note_added_by(now, adder, job)
        if job.attempt is None and (adder is not None or terms.group is not None):
            self.cancel_if_stream_stopped(now, job)
        return self.reply(now) if adder is None or not self.stalls.last_added else None

    def reply(self, now: float) -> Reply | None:
        """For a command that has set no backoff: whether it can do without the `dispatch` after it."""
        admission = self.admission
        is_calm = now < self.calm_until and self.takes_any_job and self.wake_at <= self.expiries.earliest
        has_news = admission.ready.heap or admission.around.changed or self.idle_waiters
        return NOTHING_TO_START if is_calm and not has_news else None

    def _turn_away(self, now: float, job: Job, is_follow_up: bool, room: Promise | None) -> bool:
        error = self.closed_error(job, is_follow_up)
        can_wait_for_room = room is not None or job.runner.runs_in_caller
        if error is None and not can_wait_for_room and not self.has_room_for(job):
            error = QueueFull(
                f"{self.reporter.name!r} did not take {job.name()}, as it holds its max_size of "
                f"{self.max_size} tasks; put() waits for room"
            )
        if error is None:
            self.change_state(now, "add")
        else:
            self.settle(now, job, RAISED, error, is_logged=error is self.lifecycle.failure)
        return error is not None

    def closed_error(self, job: Job, is_follow_up: bool) -> BaseException | None:
        return self.lifecycle.closed_error(job, is_follow_up)

    def has_room_for(self, job: Job) -> bool:
        if self.max_size is None or job.terms.parent is not None:
            return True
        return self.gate.waiting + self.gate.running < self.max_size

    def line_up(self, now: float, job: Job, room: Promise | None) -> None:
        admission = self.admission
        job.gates = self.gates_for(now, job)
        parent = job.terms.parent
        # A task's first block is where its real work happens, so the rates charge that in the task's place.
        if parent is not None and job.terms.is_block and not (parent.is_taken_over or parent.is_over):
            costs.take_over(now, parent, job)
            self.ledger.note_call_inside(parent)
            admission.reopen(parent.job)
        job.number = admission.last_number = admission.last_number + 1
        job.queued_at = now
        if not admission.waiting and self._may_start_at_once(now, job):
            self.start(now, job)
        else:
            admission.enqueue(now, job)
            job.state = states.LINE_UP[job.state]
        if room is not None:
            self.settle_latch(room)

    def _may_start_at_once(self, now: float, job: Job) -> bool:
        """With nobody waiting, a job need not join a line. In any unusual case it does all the same."""
        group = job.outermost().terms.group if job.terms.parent else job.terms.group
        if not self.takes_any_job or self.admission.around.changed or (group and group.stop_reason):
            return False
        try:
            return self.admission.blocker(now, job) is None
        except GaveUp:
            return False

    def gates_for(self, now: float, job: Job) -> tuple[LimitedGate, ...]:
        """Those that a new job must pass. A subclass may give others."""
        terms = job.terms
        if terms.key_limits is None:
            return self.only_gate
        return self.keys.gate_of(terms.key, terms.key_limits), self.gate

    def note_added_by(self, now: float, adder: Attempt, job: Job) -> None:
        """The adder may go on to wait for the job."""
        if not adder.is_over:
            self.stalls.note_add(now, adder, job)

    # Starting

    def dispatch(self, now: float) -> None:
        """Start all that can start."""
        admission = self.admission
        while True:
            # Jobs that were waiting for room join their lines.
            while self.blocked and self.has_room_for(job := next(iter(self.blocked))):
                self.line_up(now, job, self.blocked[job][0])
                self.blocked.pop(job, None)

            # The first job of the best line either starts, or has its line parked at a gate.
            head = admission.next_job(now)
            if head is None:
                break
            try:
                waitlist = admission.blocker(now, head)
            except GaveUp as error:
                self.refuse(now, head, error.with_traceback(None))
                continue
            if waitlist is None:
                self.start(now, head)
            else:
                admission.park(head, waitlist)

        if admission.around.error is not None:
            self._fail_queue(now, admission.around.error)
        if self.idle_waiters and self.is_idle(now):
            for waiter in list(self.idle_waiters):
                self.settle_latch(waiter)
            self.idle_waiters.clear()
        if now >= self._watch_at:
            self._watch_at = now + _WATCH_EVERY
            self.watch(now)
        next_retry = admission.backoffs.earliest if admission.paused_at == NEVER else NEVER
        self.wake_at = min(admission.alarms.earliest, self.expiries.earliest, next_retry)
        is_unusual = (
            self.blocked or self.stalls.last_added or self.reporter.listeners or admission.paused_at < NEVER
        )
        is_calm = not (is_unusual or self.gate.budget) and self.gate.cooldown_until <= now
        self.calm_until = min(self.wake_at, self._watch_at) if is_calm else -NEVER

    def start(self, now: float, job: Job) -> None:
        attempt = self.admission.start(now, job)
        job.state = states.START[job.state]
        if self.reporter.listeners:
            self.reporter.tell("started", job, now, waited=now - job.queued_at)
        if not attempt.awaits_entry and job.terms.timeout is None:
            job.state = states.ENTER[job.state]  # Nothing depends on the moment, so nobody need report it.
            job.runner.start(attempt)
        elif job.runner.start(attempt):
            self.enter(now, attempt)

    def enter(self, now: float, attempt: Attempt) -> Reply | None:
        """The work is about to begin. Rates and the timeout count from here."""
        job = attempt.job
        if job.state is not STARTING or job.attempt is not attempt:
            return NOTHING_TO_START
        job.state = states.ENTER[job.state]
        self.admission.enter(now, attempt)
        if job.terms.timeout is not None:
            self.set_timeout(attempt, now + job.terms.timeout)
        return None if attempt.timer or self.admission.ready.heap else NOTHING_TO_START

    # Ending

    def finish(
        self, now: float, attempt: Attempt, value: object, outcome: Outcome | None = PLAIN_SUCCESS
    ) -> None:
        """The work is over. With no outcome it was cancelled, and `value` is the reason."""
        job = attempt.job
        if attempt.is_over:
            return
        if job.state is RUNNING and outcome is not None:
            self.record(now, attempt, value, outcome)
        elif job.state is RUNNING or job.state is STARTING:
            self.cancel(now, job, value, interrupt=False)
        elif job.state in TIMING_OUT:
            job.state = states.END_LATE[job.state]  # A cooldown must begin before the slot is handed on.
            return
        self.release(now, attempt)

    def record(self, now: float, attempt: Attempt, value: object, outcome: Outcome) -> bool:
        """The first half of `finish`, while the slot is kept. Returns whether a retry follows."""
        job = attempt.job
        if job.state is not RUNNING or job.attempt is not attempt:
            pass
        elif outcome.error is None:
            for gate in job.gates:
                gate.counters.succeeded += 1
            attempt.has_succeeded = True
            self.note_success(now, attempt, outcome)
            if self.reporter.listeners:
                self.reporter.tell("succeeded", job, now)
            self.settle(now, job, RETURNED, value)
        else:
            self._record_failure(now, attempt, outcome)
        return job.state is RETRYING

    def record_timeout(self, now: float, attempt: Attempt, outcome: Outcome) -> None:
        job = attempt.job
        if job.attempt is attempt and job.state in TIMING_OUT:
            has_ended = job.state is states.TIMED_OUT_AND_ENDED
            self._record_failure(now, attempt, outcome)
            if has_ended and not attempt.is_over:
                self.release(now, attempt)

    def _record_failure(self, now: float, attempt: Attempt, outcome: Outcome) -> None:
        job = attempt.job
        outcome.duration = now - attempt.entered_at
        if not self.lifecycle.allows_retries:
            outcome.retry_in = None
        attempt.retry_in = self.judge_failure(now, attempt, outcome)
        for gate in job.gates:
            gate.counters.failed += 1
            gate.counters.throttled += outcome.kind is Kind.REFUSED or bool(outcome.refused_by)
            gate.counters.retried += attempt.retry_in is not None
        if attempt.retry_in is None:
            self.fail(now, job, outcome.error, outcome, interrupt=False)
        else:
            self.reporter.retrying(attempt, outcome, now)
            job.state = states.RETRY[job.state]

    def note_success(self, now: float, attempt: Attempt, outcome: Outcome) -> None:
        """Tell the limits. A subclass may learn more from it."""
        if attempt.unfinished:
            self.admission.tell_limiters(now, attempt, outcome)

    def judge_failure(self, now: float, attempt: Attempt, outcome: Outcome) -> float | None:
        """Tell the limits, and return the seconds until the retry, if any. A subclass may know better."""
        job = attempt.job
        if outcome.wait is not None:
            self.cool(now, self.gate if job.terms.key is None else job.gates[0], outcome.wait, outcome)
        self.admission.tell_limiters(now, attempt, outcome)
        # A stream may be waiting to yield this item before the others, so its retry does not go to the back.
        attempt.keeps_place = job.terms.group is not None
        return outcome.retry_in

    def settle(self, now: float, job: Job, status: int, value: object, is_logged: bool = False) -> None:
        """Give the outcome to whoever waits for it. This happens once, whatever races for it."""
        task = job.task
        if task is None:
            return
        state = job.state
        callbacks = task._settle(status, value, is_logged)
        if callbacks is not None:
            self.after_unlock.append(callbacks)
        job.task = None
        job.state = states.SETTLE[state]
        if job.deadline_timer is not None:
            self.expiries.cancel(job.deadline_timer)
            job.deadline_timer = None

        # A job that was not running is taken out of where it was.
        if state is states.TIMED_OUT_AND_ENDED and job.attempt is not None:
            self.release(now, job.attempt)
        if state in states.HOLDING_A_SLOT:
            return
        if state is WAITING:
            self.admission.withdraw(job)
        else:
            room, _ = self.blocked.pop(job, (None, False))
            if room is not None:
                self.settle_latch(room)
            if state is states.NEW:  # It was refused before it was counted among its runner's jobs.
                job.runner.jobs += 1
            self.admission.stop_using(job.runner)
        self.after_unlock.append(job.drop_arguments)

    def settle_latch(self, latch: Promise, status: int = RETURNED, value: object = None) -> None:
        """For a future that has no job behind it, such as the one that `on_idle` returns."""
        callbacks = latch._settle(status, value, True)
        if callbacks is not None:
            self.after_unlock.append(callbacks)

    def release(self, now: float, attempt: Attempt) -> None:
        """The work is over and its outcome is recorded. Free the slot, and line up any retry."""
        job = attempt.job
        state = states.RELEASE[job.state]
        if attempt.timer is not None:
            self.expiries.cancel(attempt.timer)
        self.admission.release(now, attempt, state is WAITING)
        job.state = state
        if self.stalls.last_added:
            self.stalls.note_release(now, attempt)
        if state is WAITING:
            self.cancel_if_stream_stopped(now, job)

    # Ending early

    def cancel(self, now: float, job: Job, reason: object, *, interrupt: bool = True) -> None:
        """Cancel one job, as opposed to dropping it with its queue or its loop."""
        if job.task is not None and job.state not in (states.NEW, states.BLOCKED):
            for gate in job.gates:
                gate.counters.cancelled += 1
        self.drop(now, job, reason, interrupt=interrupt)

    def drop(self, now: float, job: Job, reason: object, *, interrupt: bool = True) -> None:
        if job.task is not None:
            self.reporter.tell("cancelled", job, now)
            self._stop(job, reason, interrupt)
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
        """`is_logged` says that the log has the error already. Otherwise it gets it if nobody reads it."""
        if job.task is not None:
            self.reporter.failed(job, error, outcome, now, is_logged)
            if interrupt:
                self._stop(job, error, True)
            self.settle(now, job, RAISED, error, is_logged or job.terms.is_fired)

    def refuse(self, now: float, job: Job, error: GaveUp) -> None:
        """A gate has said that it is not worth waiting for."""
        if self.ledger.give_up_error() is not None:
            self.reporter.warn_once("budget", str(error))
            for _, attempt, _ in job.terms.enclosing:
                attempt.lacks_budget = True
        error.args = (f"{job.name()} was not sent{' again' if job.attempt else ''}: {error}",)
        job.note_reply(False)
        self.fail(now, job, error, is_logged=True)

    def may_finish(self, now: float, job: Job) -> bool:
        """Whether a waiting job is spared when the others are cancelled, as work that has begun needs it."""
        return False

    def cancel_if_stream_stopped(self, now: float, job: Job) -> None:
        """For a job that has yet to start. If it is nested, its task cannot succeed, and is cancelled too."""
        outermost = job.outermost()
        group = outermost.terms.group
        if group is None or group.stop_reason is None:
            return
        if not (group.lets_started_finish and self.may_finish(now, job)):
            self.cancel(now, outermost, group.stop_reason)
            self.cancel(now, job, group.stop_reason)

    def _stop(self, job: Job, reason: object, interrupt: bool) -> None:
        """Ask the job's running work, if any, to stop."""
        attempt = job.attempt
        if attempt is not None and not attempt.is_over and attempt.stop_reason is None:
            attempt.stop_reason = (reason,)
            if interrupt:
                attempt.runner.interrupt(attempt)
            if attempt.signal is not None:
                self.settle_latch(attempt.signal)

    # Time limits

    def expire(self, now: float) -> None:
        """The alarm has rung. Only this ends timeouts and deadlines, so no caller runs their callbacks."""
        for action in self.expiries.due(now):
            action(now)

    def set_timeout(self, attempt: Attempt, when: float) -> None:
        self.expiries.cancel(attempt.timer)
        attempt.timer = self.expiries.set(when, partial(self.time_out, attempt))

    def stop_timeout(self, now: float, attempt: Attempt) -> None:
        self.expiries.cancel(attempt.timer)

    def time_out(self, attempt: Attempt, now: float) -> None:
        """A timeout is a failure like any other, so the user's rules look at it, outside the lock."""
        job = attempt.job
        attempt.timer = None
        if job.state is RUNNING:
            error = TaskTimeout(
                f"{job.name()} ran for its timeout of {job.terms.timeout:g} s; "
                "if it needs longer, raise timeout="
            )
            self.after_unlock.append(partial(self._classify_timeout, attempt, error))
            job.state = states.TIME_OUT[job.state]
            self._stop(job, error, True)

    def miss_deadline(self, job: Job, now: float, why: str = "was not done by") -> None:
        error = TaskTimeout(
            f"{job.name()} {why} its deadline of {job.terms.deadline:g} s; "
            "that includes all its waits, so raise deadline= or its priority"
        )
        attempt = job.attempt
        if attempt is not None and not attempt.is_over and attempt.retry_in is None:
            for gate in job.gates:
                gate.counters.failed += 1
            if not attempt.awaits_entry:
                outcome = Outcome(Kind.FAILED, None, error, now - attempt.entered_at)
                outcome.refused_by = self.refused_by_deadline(attempt)
                self.admission.tell_limiters(now, attempt, outcome)
        self.fail(now, job, error)

    def refused_by_deadline(self, attempt: Attempt) -> list[object]:
        """The adaptive limiters that have no rule of the user's, and so take any failure for "too fast"."""
        limiters = (permit.limiter for permit in attempt.permits)
        return [limiter for limiter in limiters if limiter.hears_refusals and limiter.on is None]

    # The queue as a whole

    def configure(self, rates: tuple[Limit, ...], cap: int | Limit | None) -> None:
        self.gate.configure(rates, cap)
        self.gate.look_again()

    def cool(self, now: float, gate: LimitedGate, seconds: float, cause: Outcome | None = None) -> None:
        """Let nothing pass a gate for so long."""
        if added := gate.cool(now + seconds, now):
            self.count_cooldown(gate, seconds, added, cause)

    def count_cooldown(self, gate: LimitedGate, seconds: float, added: float, cause: Outcome | None) -> None:
        for counters in (self.admission.around.totals, gate.counters):
            counters.cooldowns += 1
            counters.cooldown_total += added
        self.reporter.cooling(gate.key, seconds, added, cause)

    def change_state(self, now: float, trigger: Trigger | None) -> bool:
        """Follow the table of `lifecycle.py`. Returns whether the state changed."""
        lifecycle = self.lifecycle
        admission = self.admission
        before = lifecycle.state
        lifecycle.state = state = TRANSITIONS[before].get(trigger, before)  # type: ignore[arg-type]
        admission.around.is_counting = state not in FINAL
        self.takes_any_job = state is OPEN and self.max_size is None
        may_start = state not in HALTED and state not in FINAL
        if not may_start and admission.paused_at == NEVER:
            admission.paused_at = now
            for gate in self.all_gates():
                for limiter in gate.limiters:
                    limiter.pause()
        elif may_start and admission.paused_at < NEVER:
            self.resume(now, admission.paused_at)
        return state is not before

    def resume(self, now: float, paused_at: float) -> None:
        self.admission.paused_at = NEVER
        self.admission.backoffs.postpone(now - paused_at)
        for gate in self.all_gates():
            gate.look_again()

    def _fail_queue(self, now: float, error: BaseException) -> None:
        """A limiter cannot go on, so the tasks fail. Functions that are running are left to finish."""
        self.admission.around.error = None
        if self.change_state(now, "fail"):
            self.lifecycle.failure = error
            self.lifecycle.failure_traceback = error.__traceback__
            self.reporter.queue_failed(error)
            for job in self.unsettled():
                self.fail(now, job, error, interrupt=False, is_logged=True)
            for waiter, hears_failure in self.idle_waiters.items():
                if hears_failure:
                    self.settle_latch(waiter, RAISED, error)

    def is_idle(self, now: float) -> bool:
        return not (self.admission.attempts or self.admission.waiting)

    def all_gates(self) -> list[LimitedGate]:
        return [self.gate, *self.keys.gates.values()]

    def waiting_jobs(self) -> list[Job]:
        """In the order in which they lined up."""
        return sorted(self.admission.waiting_jobs(), key=lambda job: job.number)

    def unsettled(self) -> list[Job]:
        running = [attempt.job for attempt in self.admission.attempts if attempt.job.task is not None]
        return [*self.blocked, *running, *self.waiting_jobs()]

    def reason_to_stop(self, now: float, group: Group, has_untried: bool) -> GaveUp | None:
        """A task of a stream has failed. Gives an error if all its further tasks would fail too."""
        return self.ledger.give_up_error()

    def watch(self, now: float) -> None:
        """Called every few seconds while there is work. It logs which limit holds the work back."""
        if self.admission.waiting and (stats := self.snapshots.of_queue(now)).limited_by:
            self.reporter.limited(stats, self.snapshots.describe_limit(stats), now)
