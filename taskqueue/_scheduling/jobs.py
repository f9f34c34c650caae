"""A job's whole life, from the top of this file down. `states.py` has the table of its moves.

    add -> (admission) -> begin -> enter -> finish -> settle -> release

`enter` is skipped when no limit or timeout counts from that moment. A failure that will be retried is not
settled, and `release` gives it back to admission.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from .._admission import failures
from .._admission.admission import Admission
from .._admission.line import Line
from .._admission.ticket import Grant, Promise, Ticket
from .._time.timers import Timers
from .._values.errors import QueueFull, TaskTimeout
from .._values.outcome import PLAIN_SUCCESS, Outcome
from . import states
from .job import Attempt, Job, Runner
from .lifecycle import OPEN, Lifecycle
from .owner import TicketOwner
from .replies import NOTHING_TO_START, REFUSED, Reply
from .stall import StallWatch
from .states import (
    DONE,
    NEW,
    RAISED,
    RETRYING,
    RETURNED,
    RUNNING,
    STARTING,
    TIMED_OUT,
    TIMED_OUT_AND_ENDED,
    WAITING,
)


class Jobs(TicketOwner[Job]):
    grant_type: type[Grant] = Attempt

    def __init__(
        self,
        admission: Admission,
        lifecycle: Lifecycle,
        expiries: Timers[Callable[[float], None]],
        threads: Runner,
        max_size: int | None,
        classify_timeout: Callable[[Attempt, TaskTimeout], None],
        close_responses: Callable[[float, Attempt], None],
    ) -> None:
        super().__init__(admission, lifecycle, expiries)
        self.lane = admission.tasks
        self.threads = threads
        self.max_size = max_size
        # Jobs that wait for room, each with what its `put` waits on, and whether it is a follow-up.
        self.blocked: OrderedDict[Job, tuple[Promise | None, bool]] = OrderedDict()
        self.stalls = StallWatch(admission, expiries)
        self._classify_timeout = classify_timeout
        self._close_responses = close_responses

    # Adding

    def add(
        self,
        now: float,
        job: Job,
        task: Promise,
        adder: Grant | None = None,
        may_follow_up: bool = True,
        room: Promise | None = None,
        runner: Runner | None = None,
    ) -> Reply | None:
        """If the job is refused, its task has the error.

        `adder` is the attempt that adds it, if any. If the queue is full, a job with `room`, or a block, is
        blocked rather than refused. `room` is settled once it no longer is.
        """
        job.task = task
        job.site = runner = runner or self.threads
        terms = job.terms
        is_ordinary = self.lifecycle.state is OPEN and self.max_size is None
        is_follow_up = adder is not None and may_follow_up and not adder.is_over
        if not is_ordinary and self._turn_away(now, job, is_follow_up, room):
            return REFUSED
        if not runner.tickets:
            self.admission.sites.add(runner)
        runner.tickets += 1
        if terms.deadline is not None:
            self._set_deadline(now + terms.deadline, job)
        if is_ordinary or not self._has_no_room_for(job):
            self._line_up(now, job, room)
        else:
            self.blocked[job] = room, is_follow_up
            job.state = states.BLOCK[job.state]
        if adder is not None:
            self._note_child(now, adder, job)
        elif terms.group is not None and terms.group.stop_reason is not None:
            self.cancel_if_stream_stopped(now, job)
        return None

    def _turn_away(self, now: float, job: Job, is_follow_up: bool, room: Promise | None) -> bool:
        error = self.lifecycle.closed_error(job, is_follow_up)
        can_wait_for_room = room is not None or job.terms.is_call
        if error is None and not can_wait_for_room and self._has_no_room_for(job):
            error = QueueFull(
                f"{self.reporter.name!r} did not take {job.name()}, as it holds its max_size of "
                f"{self.max_size} tasks; put() waits for room"
            )
        if error is None:
            self.lifecycle.change(now, "add")
        else:
            self.settle(now, job, RAISED, error, is_logged=error is self.lifecycle.failure)
        return error is not None

    def _has_no_room_for(self, job: Job) -> bool:
        if self.max_size is None or job.terms.parent is not None:
            return False
        return self.lane.waiting + self.lane.running >= self.max_size

    def _line_up(self, now: float, job: Job, room: Promise | None) -> None:
        self.admission.enqueue(now, job)
        job.state = states.LINE_UP[job.state]
        if job.deadline_timer is not None:
            self.bound_wait(now, job)
        if room is not None:
            self.settle_latch(room)

    def _note_child(self, now: float, parent: Grant, job: Job) -> None:
        if not parent.is_over:
            self.stalls.note_add(now, parent, job)
        if self.admission.holds is not None and not job.terms.lenders:
            self.admission.holds.note_added_by(now, parent)
        self.cancel_if_stream_stopped(now, job)

    def admit_blocked(self, now: float) -> bool:
        """Returns whether there was room for any."""
        count = len(self.blocked)
        while self.blocked and not self._has_no_room_for(job := next(iter(self.blocked))):
            room, _ = self.blocked[job]
            self._line_up(now, job, room)
            self.blocked.pop(job, None)
        return len(self.blocked) < count

    # Starting

    def begin(self, now: float, attempt: Attempt) -> None:
        job = attempt.ticket
        job.state = states.START[job.state]
        if not attempt.awaits_entry and job.terms.timeout is None:
            job.state = states.ENTER[job.state]  # Nothing depends on the moment, so nobody need report it.
            job.site.start(attempt)
        elif job.site.start(attempt):
            self.enter(now, attempt)

    def enter(self, now: float, attempt: Attempt) -> Reply | None:
        """The callable is about to be called. Rates and the timeout count from here."""
        job = attempt.ticket
        if job.state is not STARTING or job.grant is not attempt:
            return NOTHING_TO_START
        job.state = states.ENTER[job.state]
        may_start_more = self.admission.enter(now, attempt)
        if job.terms.timeout is not None:
            attempt.timer = self.expiries.set(now + job.terms.timeout, partial(self._time_out, attempt))
            return None
        return None if may_start_more else NOTHING_TO_START

    # Ending

    def finish(
        self, now: float, attempt: Attempt, value: object, outcome: Outcome | None = PLAIN_SUCCESS
    ) -> None:
        """The callable is over. With no outcome it was cancelled, for the reason `value`."""
        job = attempt.ticket
        if attempt.is_over:
            return
        if job.state is RUNNING and outcome is not None:
            if outcome.error is None:
                self.admission.succeed(now, attempt, outcome)
                self.settle(now, job, RETURNED, value)
            else:
                self._record_failure(now, attempt, outcome)
        elif job.state is RUNNING or job.state is STARTING:
            self.cancel(now, job, value, interrupt=False)
        elif job.state is TIMED_OUT or job.state is TIMED_OUT_AND_ENDED:
            job.state = states.END_LATE[job.state]  # A cooldown must begin before the slot is handed on.
            return
        self.release(now, attempt)

    def record_failure(self, now: float, attempt: Attempt, outcome: Outcome) -> bool:
        """The first half of `finish`, while the slot is kept. Returns whether a retry follows."""
        job = attempt.ticket
        if job.state is RUNNING and job.grant is attempt:
            self._record_failure(now, attempt, outcome)
        return job.state is RETRYING

    def record_timeout(self, now: float, attempt: Attempt, outcome: Outcome) -> None:
        job = attempt.ticket
        if job.grant is attempt and job.state in (TIMED_OUT, TIMED_OUT_AND_ENDED):
            has_ended = job.state is TIMED_OUT_AND_ENDED
            self._record_failure(now, attempt, outcome)
            if has_ended and not attempt.is_over:
                self.release(now, attempt)

    def _record_failure(self, now: float, attempt: Attempt, outcome: Outcome) -> None:
        job = attempt.ticket
        attempt.has_failed = True
        if failures.judge(self.admission, now, attempt, outcome, self.lifecycle.allows_retries):
            job.state = states.RETRY[job.state]
        else:
            self.fail(now, job, outcome.error, outcome, interrupt=False)

    def settle(self, now: float, ticket: Job, status: int, value: object, is_logged: bool = False) -> None:
        task = ticket.task
        if task is None:
            return
        state = ticket.state
        line = ticket.line
        callbacks = task._settle(status, value, is_logged)
        if callbacks is not None:
            self.after_unlock.append(callbacks)
        ticket.task = None
        ticket.line = None
        ticket.state = states.SETTLE[state]
        if ticket.deadline_timer is not None:
            self.expiries.cancel(ticket.deadline_timer)
            ticket.deadline_timer = None
        if state is not RUNNING:
            self._withdraw(now, ticket, state, line)

    def _withdraw(self, now: float, job: Job, state: states.JobState, line: Line[Ticket] | None) -> None:
        """Take a job that has just been settled out of where it was."""
        if state is TIMED_OUT_AND_ENDED and job.grant is not None:
            self.release(now, job.grant)
        if state in states.HOLDING_A_SLOT:
            return
        if state is WAITING:
            self.admission.withdraw(now, job, line)
        else:
            room, _ = self.blocked.pop(job, (None, False))
            if room is not None:
                self.settle_latch(room)
            job.site.tickets -= state is not NEW
            self.admission.retire_if_unused(job.site)
        self.after_unlock.append(job.drop_arguments)

    def release(self, now: float, attempt: Attempt) -> None:
        """The callable is over and its outcome is recorded. Free the slot, and line up any retry."""
        job = attempt.ticket
        state = states.RELEASE[job.state]
        if attempt.timer is not None:
            self.expiries.cancel(attempt.timer)
        if attempt.has_failed or attempt.stop_reason is not None:
            self._close_responses(now, attempt)
        self.admission.release(now, attempt, state is WAITING)
        job.state = state
        if self.stalls.last_added:
            self.stalls.note_release(now, attempt)
        if state is not DONE:
            self.bound_wait(now, job)
            self.cancel_if_stream_stopped(now, job)

    # Ending early

    def cancel_if_stream_stopped(self, now: float, ticket: Job) -> None:
        outermost = ticket.outermost()
        group = outermost.terms.group
        if group is not None and group.stop_reason is not None:
            assert isinstance(outermost, Job)
            self.cancel(now, outermost, group.stop_reason)
            self.cancel(now, ticket, group.stop_reason)

    def stop_to_retry(self, job: Job, reason: str) -> None:
        job.state = states.RETRY[job.state]
        self._stop(job, reason, True)

    def _interrupt(self, ticket: Job) -> None:
        assert ticket.grant is not None
        ticket.grant.site.interrupt(ticket.grant)

    def _time_out(self, attempt: Attempt, now: float) -> None:
        """A timeout is a failure like any other, so the user's rules look at it, outside the lock."""
        job = attempt.ticket
        attempt.timer = None
        if job.state is RUNNING:
            error = TaskTimeout(
                f"{job.name()} ran for its timeout of {job.terms.timeout:g} s; "
                "if it needs longer, raise timeout="
            )
            self.after_unlock.append(partial(self._classify_timeout, attempt, error))
            job.state = states.TIME_OUT[job.state]
            self._stop(job, error, True)
