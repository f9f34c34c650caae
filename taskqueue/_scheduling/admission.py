"""Decides which job starts next. A job's way through, from the top of this file down:

    enqueue -> blocker -> start -> enter -> tell_limiters -> release, which lines it up again if it is retried

A job must pass *gates*: that of its key, and then the queue's. A gate has slots, and limiters such as rates.
Its `asked` are the limiters that each start must pass. Only a key's gate has a `forget`, which drops it.

Jobs that must pass the same gates wait in one *line*. A line is either `ready` to be looked at, or parked at
the gate that last stopped it. Whatever may have opened a gate moves the first of its parked lines back to
`ready`. If that line then gets any further, the next one follows. So jobs start in order, and the work for
each start does not grow with the number that wait.

A job's `terms` are its options. Its `runner` is the thread pool or event loop that will run it. A job that is
nested in a running one may borrow that one's slot, and `terms.lenders` are those that it may borrow from. A
stream is a lazy `map` over many items, and `terms.group` ties its jobs together.

Ctrl-C can land at any call. So a job is put in its new place before it leaves the old one, and `repair.py`
can then count everything afresh from where the jobs are.
"""

from collections.abc import Hashable, Iterator

from .._limits.interface import CATCH_UP, ONE_START
from .._time.clock import NEVER
from .._time.timers import Timers
from .._values.outcome import Outcome
from .._values.stats import Counters
from . import loans
from .gates import LimitedGate, Surroundings
from .job import Attempt, Job, Runner
from .line import Line, Waitlist


class Admission:
    """Its methods are called under the queue's lock.

    Attributes:
        around: What the gates share, such as the list of those whose limits have changed.
        gate: That of the queue as a whole.
        lines: Those that have any jobs, by what their jobs have in common.
        backoffs: The jobs that wait out the delay before a retry. They are in no line meanwhile.
        alarms: When to look again at a waitlist, or to review a gate.
        attempts: Those that hold a slot.
        runners: The thread pools and event loops that any job needs.
        paused_at: When the queue was paused, or `NEVER` while jobs may start.
    """

    def __init__(self, around: Surroundings) -> None:
        self.around = around
        self.gate = around.ledger.gate = LimitedGate(around, Counters())
        self.gate.budget = around.ledger.for_tasks
        self.lines: dict[Hashable, Line] = {}
        self.ready = Waitlist()
        self.backoffs: Timers[Job] = Timers()
        self.alarms: Timers[Waitlist | LimitedGate] = Timers()
        self.attempts: dict[Attempt, None] = {}
        self.runners: set[Runner] = set()
        self.paused_at = NEVER
        self.waiting = 0  # In lines, or backing off.
        self.last_number = 0  # Jobs are numbered as they line up,
        self.last_serial = 0  # and attempts as they start.

    # Waiting

    def enqueue(self, now: float, job: Job) -> None:
        self.line_up(now, job)
        self._count_waiting(job, 1)

    def _count_waiting(self, job: Job, change: int) -> None:
        self.waiting += change
        for gate in job.gates:
            gate.waiting += change

    def line_up(self, now: float, job: Job) -> None:
        """Put a job in its line, at the place that its number gives it."""
        terms = job.terms
        key = (
            job.runner,
            job.gates,
            terms.group,
            terms.lenders,
            job.gates[0].is_for_key and job.gates[0].kind_of(job),
        )
        line = self.lines.get(key)
        if line is None:
            line = self.lines[key] = Line(key)
            for lender in terms.lenders:
                lender.borrowers = {**(lender.borrowers or {}), line: None}
        job.queued_at = now
        line.push(job)
        if line.held_back:
            self._count_held_back(line, job)
        if line.head is job:  # Otherwise the line is ready or parked already.
            self.ready.push(line, job)

    def leave_line(self, job: Job, line: Line) -> None:
        line.remove(job)
        if line.head is not None:
            self.ready.push(line, line.head)
            self._note_moved_on(line)  # Its next job may stand behind lines that waited only for this one.
        else:
            self.close_line(line, job)
        if line.held_back:
            self._count_held_back(line, job)

    def close_line(self, line: Line, last: Job) -> None:
        line.leave_waitlist()
        del self.lines[line.key]
        self._note_moved_on(line)
        for lender in last.terms.lenders:
            lender.borrowers.pop(line, None)

    def withdraw(self, job: Job) -> None:
        """Take out a job that is in a line or backing off."""
        if job.line is not None:
            self.leave_line(job, job.line)
        elif job.attempt is not None and job.attempt.timer is not None:
            self.backoffs.cancel(job.attempt.timer)
            self._tell_stream(job, -1)
        self._count_waiting(job, -1)
        self._leave(job)

    # Starting

    def next_job(self, now: float) -> Job | None:
        """The most urgent job at the front of a line that is ready. The caller must park or start it."""
        changed = self.around.changed
        if self.backoffs.earliest <= now and self.paused_at == NEVER:
            self._end_backoffs(now)
        if self.alarms.earliest <= now:
            self._ring_alarms(now)
        while changed:
            self._review(now, changed.popitem()[0])
        line = self.ready.first()
        if line is None or self.paused_at < NEVER or self.around.error is not None:
            return None
        job: Job = line.head
        return job

    def blocker(self, now: float, job: Job) -> Waitlist | None:
        """Where the job must wait, or `None` if it may start. A limiter may raise `GaveUp` instead."""
        terms = job.terms
        # Slots are checked first, because asking a shared limit makes it reserve a start.
        for gate in job.gates[::-1]:
            if gate.running >= gate.slots and not (terms.lenders and loans.lender_at(gate, job)):
                return gate.parked.until(NEVER, "concurrency")
        for gate in job.gates:
            if terms.lenders:
                terms.is_borrowing = loans.lender_at(gate, job) is not None
            waitlist = gate.blocker(job, now)
            if waitlist is not None:
                return waitlist
        # A rate spaces its starts some seconds apart. If a busy runner were given more and more of them, they
        # would all begin in one burst. So those that it has yet to begin may span only `CATCH_UP` seconds.
        runner = job.runner
        if runner.seconds_not_begun >= CATCH_UP:
            return (runner.parked_borrowers if terms.is_borrowing else runner.parked).until(NEVER, "rate")
        if runner.running >= runner.slots and not terms.is_borrowing:
            return runner.parked.until(NEVER, "concurrency")
        return None

    def park(self, job: Job, waitlist: Waitlist) -> None:
        line = job.line
        assert line is not None
        waitlist.push(line, job)
        if waitlist.opens_at < NEVER:
            self._set_alarm(waitlist, waitlist.opens_at)
        if line.parked_on is not waitlist:
            self._note_moved_on(line)
            line.parked_on = waitlist
        if job.terms.group is not None:
            self._count_held_back(line, job)

    def start(self, now: float, job: Job) -> Attempt:
        """Give a job its slots, and charge it. No gate may have objected."""
        self.last_serial += 1
        attempt = Attempt(job, self.last_serial, now)
        if job.attempt is not None:
            attempt.number = job.attempt.number + 1
        # The limiters come first, so that Ctrl-C cannot leave a start that was not paid for.
        self.take_permits(now, attempt)

        self.attempts[attempt] = None
        job.attempt = attempt
        job.runner.running += 1
        for gate in job.gates:
            gate.counters.started += 1
            if job.terms.lenders and (lender := loans.lender_at(gate, job)):
                loans.lend(gate, lender, attempt)
            else:
                gate.running += 1
        if (line := job.line) is not None:
            self._count_waiting(job, -1)
            self.leave_line(job, line)
        return attempt

    def take_permits(self, now: float, attempt: Attempt) -> None:
        job = attempt.job
        terms = job.terms
        permits = []
        for gate in job.gates:
            if terms.lenders:
                terms.is_borrowing = loans.lender_at(gate, job) is not None
            for limiter in gate.asked:
                permit = limiter.take(terms, now)
                if permit is not None:
                    permits.append(permit)
                    if permit.spacing > attempt.spacing:
                        attempt.spacing = permit.spacing
        if permits:
            attempt.permits = attempt.unfinished = permits
            attempt.awaits_entry = True
            job.runner.seconds_not_begun += attempt.spacing
        # A nested job may be charged its parent's cost. The parent's `set_cost` then corrects this charge.
        if terms.bill is not None:
            attempt.bill = terms.bill
            attempt.bill.permits += permits
        # The ledger counts what is spent. With the default cost and no budget, there is nothing to count.
        if terms.cost is not ONE_START or self.gate.budget:
            self.around.ledger.open(attempt)

    def enter(self, now: float, attempt: Attempt) -> None:
        """The work is about to begin. Rates count from here, or a blocked loop would save up a burst."""
        attempt.entered_at = now
        for permit in attempt.permits:
            permit.limiter.enter(permit, now)
        self._stop_awaiting_entry(attempt)

    def move(self, attempt: Attempt, runner: Runner) -> None:
        """The work goes on at another runner. A retry would still begin at the first."""
        attempt.runner.running -= 1
        attempt.runner = runner
        runner.running += 1
        self.use(runner)
        self.reopen(attempt.job)

    def excuse(self, job: Job, change: int) -> None:
        """A running job stops counting against automatic caps, or with -1 counts against them again."""
        for gate in job.gates:
            gate.excuse(change)
        if change > 0:
            self.reopen(job)
            if job.terms.group is not None:
                self.around.reporter.after_unlock.append(job.terms.group.wake)

    def _stop_awaiting_entry(self, attempt: Attempt) -> None:
        runner = attempt.job.runner
        attempt.awaits_entry = False
        runner.seconds_not_begun = (
            runner.seconds_not_begun - attempt.spacing if runner.seconds_not_begun > attempt.spacing else 0.0
        )
        # Work that begins may let a rate open, but frees no slot. So only other lines need waking.
        waits_for_slot = self.gate.running >= self.gate.slots and self.gate.parked.first() is not None
        if len(self.lines) > (1 if waits_for_slot else 0):
            self.reopen(attempt.job)

    # Ending

    def tell_limiters(self, now: float, attempt: Attempt, outcome: Outcome | None) -> None:
        """With no outcome, the attempt says nothing about the limits. Nor does any during a pause."""
        permits = attempt.unfinished
        attempt.unfinished = ()
        for permit in permits:
            permit.limiter.finish(permit, outcome if self.paused_at == NEVER else None, now)

    def release(self, now: float, attempt: Attempt, is_retried: bool) -> None:
        """The work has really ended. Free the slots, and line up any retry after `attempt.retry_in`."""
        job = attempt.job
        if attempt.unfinished:
            self.tell_limiters(now, attempt, None)
        if attempt.awaits_entry:
            self._stop_awaiting_entry(attempt)
        if is_retried and attempt.retry_in:
            attempt.timer = self.backoffs.set(min(now, self.paused_at) + attempt.retry_in, job)
            self._tell_stream(job, 1)
        elif is_retried:
            self._line_up_again(now, job)

        del self.attempts[attempt]
        attempt.is_over = True
        attempt.runner.running -= 1
        if self.gate.budget:
            self.around.ledger.close(attempt)
        for gate in job.gates:
            # A slot that was lent or borrowed stays in use while anyone else holds it.
            holder = attempt.shared_slots and loans.leave(gate, attempt)
            if holder:
                self._wake_borrowers(holder)
            else:
                gate.running -= 1
        for permit in attempt.permits:
            permit.limiter.release(permit, now)
        if attempt.borrowers:
            self._wake_borrowers(attempt)
        if self.lines:
            self.reopen(job)
        if attempt.runner is not job.runner:
            self.stop_using(attempt.runner)
        if is_retried:
            self._count_waiting(job, 1)
        else:
            self._leave(job)

    def _line_up_again(self, now: float, job: Job) -> None:
        assert job.attempt is not None
        if not job.attempt.keeps_place:
            job.number = self.last_number = self.last_number + 1
        self.line_up(now, job)

    def _leave(self, job: Job) -> None:
        job.attempt = None
        if job.terms.lenders:
            job.terms.lenders = ()  # Or each nested job would keep all those around it alive.
        self.stop_using(job.runner)
        for gate in job.gates:
            # A review drops the gate of a key that is idle.
            if gate.forget and not (gate.timer or gate.running or gate.waiting):
                gate.look_again()

    def use(self, runner: Runner) -> None:
        self.runners.add(runner)
        runner.jobs += 1

    def stop_using(self, runner: Runner) -> None:
        runner.jobs -= 1
        if not runner.jobs:
            runner.retire()
            self.runners.discard(runner)

    # Waking the lines that are parked

    def reopen(self, job: Job) -> None:
        """The job has moved on, which may let another pass its gates."""
        for gate in (job.runner, *job.gates):
            for waitlist in gate.waitlists(job):
                if waitlist.heap:
                    self.unpark(waitlist)

    def unpark(self, waitlist: Waitlist) -> None:
        line = waitlist.first()
        if line is not None:
            self.ready.push(line, line.head)
        elif waitlist.timer is not None:
            self.alarms.cancel(waitlist.timer)
            waitlist.timer = None

    def _note_moved_on(self, line: Line) -> None:
        """The line no longer waits where it did, so the next one there gets its turn."""
        waitlist = line.parked_on
        line.parked_on = None
        if waitlist is not None:
            self.unpark(waitlist)

    def _wake_borrowers(self, lender: Attempt) -> None:
        for line in lender.borrowers or ():
            self.ready.push(line, line.head)

    def _end_backoffs(self, now: float) -> None:
        for job in self.backoffs.due(now):
            if job.line is None and job.attempt is not None and job.attempt.is_over:
                self._line_up_again(now, job)
                self._tell_stream(job, -1)

    def _ring_alarms(self, now: float) -> None:
        for due in self.alarms.due(now):
            due.timer = None
            if isinstance(due, Waitlist):
                self.unpark(due)
            else:
                due.look_again()

    def _review(self, now: float, gate: LimitedGate) -> None:
        """Let a gate's limiters make the decisions that are due, and drop the gate if its key is idle."""
        cooldown_until = max(gate.cooldown_until, self.gate.cooldown_until)
        has_work = (gate.waiting if gate.forget else self.waiting) > 0
        review_at = min((it.review(now, cooldown_until, has_work) for it in gate.limiters), default=NEVER)
        for waitlist in gate.waitlists():
            self.unpark(waitlist)
        if review_at == NEVER and gate.forget and not (gate.running or gate.waiting):
            review_at = gate.quiet_at()  # Until then, what its limiters have counted still matters.
            if review_at <= now:
                self.alarms.cancel(gate.timer)
                return gate.forget(gate)
        if review_at < NEVER:
            self._set_alarm(gate, review_at)

    def _set_alarm(self, sleeper: Waitlist | LimitedGate, when: float) -> None:
        """An alarm that rings early does no harm, so an earlier one is left as it is."""
        if sleeper.timer is None or when < sleeper.timer[0]:  # A timer begins with its time.
            self.alarms.cancel(sleeper.timer)
            sleeper.timer = self.alarms.set(when, sleeper)

    # A stream gives the queue only a few jobs at a time. It is told which of those wait for their key or
    # for a retry, so that it can add others meanwhile.

    def _count_held_back(self, line: Line, job: Job) -> None:
        count = line.size() if line.parked_on is not None and line.parked_on.is_for_key else 0
        self._tell_stream(job, count - line.held_back)
        line.held_back = count

    def _tell_stream(self, job: Job, change: int) -> None:
        group = job.terms.group
        if group is not None:
            group.count_held_back(job.terms.key, change)
            if change > 0:
                self.around.reporter.after_unlock.append(group.wake)

    # All jobs

    def waiting_jobs(self) -> Iterator[Job]:
        """In no order. The caller must not change the lines while it iterates."""
        for line in self.lines.values():
            yield from line
        yield from (job for job in self.backoffs if job.line is None and job.task is not None)
