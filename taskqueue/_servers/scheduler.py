"""The scheduler of a queue whose tasks call servers. It joins the executor to `server.py`.

Two kinds of job are calls. A *request* is a job that its own caller runs, like a `slot()` block, behind the
gate of its host. A *task* is taken for one call to the server of its key, until it makes a request. Both go
round the executor's one retry loop, and a task holds no thread while it waits there.

Each method here adds to the executor's step of the same name. It tells the job's server what has happened,
and does what the server decides.
"""

from collections.abc import Callable, Hashable
from typing import Any

from .._limits.finder import Finder, Start
from .._limits.interface import Limit
from .._limits.keys import KeyLimits
from .._limits.slot_finder import SlotFinder
from .._scheduling import costs
from .._scheduling.gates import LimitedGate, Surroundings
from .._scheduling.job import Attempt, Job, Promise
from .._scheduling.lifecycle import ENDED
from .._scheduling.reporter import LONG_WAIT
from .._scheduling.scheduler import Scheduler
from .._scheduling.states import RETRY, SETTLED, WAITING
from .._scheduling.terms import Group
from .._time.clock import NEVER
from .._values.errors import GaveUp, TaskTimeout
from .._values.events import Event
from .._values.outcome import Kind, Outcome
from .._values.stats import State
from . import log
from .backpressure import Backpressure
from .breaker import FAILURES_TO_HOLD, Breaker
from .call import MOST_FALLBACKS
from .dependencies import given_up_on_all, note_dependency, note_end_of_task, note_given_up
from .dropped import AFTER_ITS_TASK, DroppedResponses
from .gates import HostKeys, KeyCounts, Policy, RequestGate, ServerKeys, describe_call
from .hold import LONGEST_GAP
from .jobs import is_request, is_under_given_cap
from .outcome import TROUBLE, CallOutcome, printable
from .outlook import QueueOutlook
from .probes import Probes
from .progress import ProgressWatch
from .server import REJECTIONS
from .snapshot import ServerSnapshots
from .time_limits import excuse_wait, is_too_late, postponed_timeout, relieve_line

_SUCCESS = CallOutcome(Kind.SUCCEEDED)
# A task that fails by its own doing has met no limit, just like one that is answered "not found".
_OWN_ERROR = CallOutcome(Kind.FAILED)
_OWN_ERROR.is_answered = True
_MOST_LESSONS = 16  # A call may go on failing for ever.
_PLACES_BACK = 32  # For a call that has been overtaken once. Each further time multiplies that.
_UNTIL_RESUMED = 1e9  # Seconds.


class ServerScheduler(Scheduler):
    """Attributes:
    requests: The gate that all requests pass.
    hosts: The gates of the servers that they go to.
    """

    def __init__(
        self,
        policy: Policy,
        around: Surroundings,
        max_size: int | None,
        classify_timeout: Callable[[Attempt, TaskTimeout], None],
    ) -> None:
        super().__init__(around, max_size, classify_timeout)
        self.requests = self.gate.request_gate = RequestGate(around, self.gate)
        self.backpressure = Backpressure(self.admission, self.requests)
        self.keys = ServerKeys(around, policy, self.backpressure.holds_back)
        self.hosts = HostKeys(around, policy, None)
        self.snapshots = ServerSnapshots(self.admission, self.keys, self.lifecycle, self.hosts, self.requests)
        self.probes = Probes(self.admission)
        self.progress = ProgressWatch(self, self.hosts)
        self.dropped = DroppedResponses(self)
        self._key_counts = KeyCounts(around)
        self._patience = policy.patience
        self._has_bounded_waits = False  # Some job has had a reason not to sit out every wait.

    def configure(self, rates: tuple[Limit, ...], cap: int | Limit | None) -> None:
        super().configure(rates, cap)
        self.requests.copy_limits(rates, cap)
        given_rate = min((rate.starts_per_second for rate in rates), default=NEVER)
        self.hosts.given_rate = given_rate if given_rate < NEVER else None
        self.hosts.finds_caps = not any(rate.is_found_for_all for rate in rates)

    def all_gates(self) -> list[LimitedGate]:
        return [
            *super().all_gates(),
            self.requests,
            *self.hosts.gates.values(),
            *self._key_counts.gates.values(),
        ]

    # Adding

    def line_up(self, now: float, job: Job, room: Promise | None) -> None:
        self.progress.expect(now)
        super().line_up(now, job, room)
        if job.line is not None and is_request(job):
            self.backpressure.note_waiting(job, job.record.task)
        if (job.deadline_timer is not None or not self.lifecycle.allows_retries) and job.state is WAITING:
            self._has_bounded_waits = True
            self._check_wait(now, job)

    def closed_error(self, job: Job, is_follow_up: bool) -> BaseException | None:
        """A task may send from threads of its own, so requests are taken for as long as any task runs."""
        is_finishing = self.lifecycle.state is State.CLOSED and self.gate.running + self.gate.waiting > 0
        if is_request(job) and is_finishing:
            return None
        return super().closed_error(job, is_follow_up)

    def has_room_for(self, job: Job) -> bool:
        return is_request(job) or super().has_room_for(job)

    def gates_for(self, now: float, job: Job) -> tuple[LimitedGate, ...]:
        if not is_request(job):
            return super().gates_for(now, job)
        terms = job.terms
        call = job.record
        gate: Any = self.hosts.gate_of(terms.key, call.host_limits)
        describe_call(call, job)
        gate.server.add(call, now)
        if terms.lenders:
            call.probe = terms.lenders[0].job.record.probe
        task = call.task
        if task is None:
            return gate, self.requests
        self._note_request(now, job, task)
        if call.key_limits is None:
            return gate, self.requests
        return gate, self._key_counts.gate_of(task.job.terms.key, call.key_limits), self.requests

    def _note_request_in(self, now: float, around: Attempt) -> None:
        """A task around a request is no call itself, so its own limits have nothing to find."""
        if not around.job.record.has_requests:
            around.job.record.has_requests = True
            self.ledger.note_call_inside(around)
            for permit in [it for it in around.unfinished if isinstance(it.limiter, Finder | SlotFinder)]:
                # How long tasks work before their first request tells how many it takes to keep servers busy.
                costs.refund_start(now, around, permit, _SUCCESS)

    def note_kept_reply(self, now: float, request: Job) -> None:
        for task in request.parents():
            self._note_request_in(now, task)
            self.admission.reopen(task.job)
            self.ledger.note_kept_reply(task)

    def _note_request(self, now: float, request: Job, task: Attempt) -> None:
        for around in request.parents():
            self._note_request_in(now, around)
            if around.timer is not None:
                around.job.record.unsent = request
        self._count_request(task, 1)
        notes = task.job.record
        notes.requests_made += 1
        has_failed = task.has_met_trouble or task.lacks_reply
        notes.latest_fallback = min(notes.latest_fallback + 1, MOST_FALLBACKS) if has_failed else 0
        request.record.fallback = notes.latest_fallback
        if task.job.terms.group is not None:
            note_dependency(task.job.terms.group, request.record)
        runner = task.runner
        is_crowded = runner.running >= runner.slots and 2 * self.requests.waiting > runner.slots
        call = request.record
        if is_crowded and (call.backend.breaker.hold or call.account.is_stopped(call, now)):
            self.reporter.warn_once(
                "stuck",
                "most threads are taken by tasks that wait for hosts which are stuck. Give each task its "
                "host as a key, with queue.options(key=...), so that it waits without starting",
            )

    def _count_request(self, task: Attempt, change: int) -> None:
        record = task.job.record
        if not task.is_over:
            record.requests += change
            if record.requests == (change > 0):
                self.admission.excuse(task.job, change)

    def note_added_by(self, now: float, adder: Attempt, job: Job) -> None:
        if is_request(job):
            return
        super().note_added_by(now, adder, job)
        probe = adder.job.record.probe
        # The probe may wait for this job, so it is a part of it.
        if probe is not None and job.line is not None:
            job.gates[0].call_of(job, now).probe = probe  # type: ignore[attr-defined]
            self.probes.bring_forward(now, job)

    # Starting

    def dispatch(self, now: float) -> None:
        super().dispatch(now)
        is_stuck = self.backpressure.held_back and not self.requests.running
        if is_stuck and self.probes.look_past_wait(now, self.backpressure):
            super().dispatch(now)

    def start(self, now: float, job: Job) -> None:
        call = job.record
        gate: Any = job.gates[0]
        if is_too_late(now, job):
            return self.miss_deadline(job, now, "was held back, as a reply would have come after")
        gate.server.start(call, now)
        call.is_from_ahead = job.attempt is None and (job.number < 0 or job.terms.seniority < 0)
        if not is_request(job):
            call.has_requests = False
            call.requests_made = call.time_excused = 0
            call.rejected = call.given_up_on = None
            if job.terms.group is not None:
                job.terms.group.begun += job.attempt is None
                note_dependency(job.terms.group, call)
            return super().start(now, job)
        if job.state is WAITING:
            self.backpressure.note_done_waiting(job)
        if job.terms.bill is None or job.attempt is not None:  # A task has paid for its first request itself.
            for limiter in self.requests.charged:
                limiter.charge(now)
            for limiter in call.task.job.gates[0].asked if call.key_limits else ():
                limiter.charge(now)
        if job.line is not None and gate.is_pacing(job):
            gate.paced_at = now
        for task in job.parents():
            task.has_sent = True
            if task.timer is not None and job.attempt is None and (when := excuse_wait(now, task, job)):
                self.set_timeout(task, when)
        super().start(now, job)
        # If the user has given the finder a rule for "too fast", that is asked through the permits.
        if job.attempt and call.finder_permit is not None and call.finder_permit.limiter.on is not None:
            job.attempt.permits = [*job.attempt.permits, call.finder_permit]

    # Ending

    def note_success(self, now: float, attempt: Attempt, outcome: Outcome) -> None:
        self.progress.served_at = now
        job = attempt.job
        call = job.record
        result = outcome if isinstance(outcome, CallOutcome) else _SUCCESS
        if not is_request(job):
            result = self._outcome_of_task(now, attempt, result)
        if is_request(job) or not call.has_requests:
            self.progress.served_call_began_at = max(self.progress.served_call_began_at, call.began_at)
        self._finish(now, attempt, result)
        if self.probes.suspected_run is not None:
            self.probes.note_success(job)

    def _outcome_of_task(self, now: float, attempt: Attempt, outcome: CallOutcome) -> CallOutcome:
        job = attempt.job
        call = job.record
        if call.has_requests:
            self.backpressure.note_success(attempt)
            self.probes.tasks_tried_past_wait = 0
            outcome = _SUCCESS  # Its requests have told their own servers all that a returned response says.
        # A nested job may be a mere helper, or a block whose task has yet to look at the reply.
        if job.terms.parent is not None and not outcome.is_answered and not call.backend.has_failed(call):
            call.backend.breaker.has_answered = True
            return CallOutcome(Kind.FAILED)
        return outcome

    def _finish(self, now: float, attempt: Attempt, outcome: CallOutcome) -> None:
        """Tell the job's server and its limiters how a try went."""
        job = attempt.job
        call = job.record
        gate: Any = job.gates[0]
        if not is_request(job) and call.has_requests and not (attempt.is_taken_over or attempt.has_sent):
            costs.refund(now, attempt)  # A journal has answered all its requests.
            self.ledger.note_free(attempt)
        for task in job.parents() if is_request(job) else ():
            task.has_met_trouble = outcome.kind in TROUBLE
        breaker = call.backend.breaker
        is_calm = breaker.failing_since == NEVER and not call.account.credit.holds
        if breaker.hold is not None:
            self.reporter.let_go_of(breaker.hold.cause)  # It may hold a response.
        lesson = gate.server.finish(call, outcome, now)
        if outcome.kind in TROUBLE and not call.suspicion.times_overtaken:
            starts = (it for it in (*attempt.permits, call.finder_permit) if isinstance(it, Start))
            call.suspicion.lessons = (*call.suspicion.lessons[-_MOST_LESSONS:], *starts)
        if attempt.unfinished:
            self.admission.tell_limiters(now, attempt, _for_limiters(job, outcome, lesson))
        if outcome.status in REJECTIONS:
            self._note_rejection(now, job, outcome)
        if not is_calm or outcome.quotas:
            gate.look_again()
        if outcome.host is not gate.host and outcome.kind is Kind.SUCCEEDED:
            gate.host = outcome.host
            gate.label = printable(outcome.host or "one key")
        if gate.troubles and outcome.kind is Kind.SUCCEEDED:
            log.tell_of_recovery(self.reporter, gate, call, now)

    def _note_rejection(self, now: float, job: Job, outcome: CallOutcome) -> None:
        """A 401 counts only once a task has raised it, because it is also a step of some ways to log in."""
        call = job.record
        if is_request(job):
            for task in job.parents():
                task.job.record.rejected = call
            is_counted = outcome.status == 402
        else:
            # A nested job's error passes through the task around it too, and must count only once.
            is_new = outcome.kind is Kind.UNAUTHORIZED or (outcome.status == 402 and not call.rejected)
            is_counted = is_new and job.terms.parent is None
        if is_counted:
            rejected = call if is_request(job) else call.rejected or call
            rejected.account.credit.note_rejection(rejected, outcome, now)
            if error := rejected.account.give_up_error(rejected, now):
                gate: Any = self.hosts.gates.get(rejected.host, job.gates[0])
                log.tell_of_giving_up(self.reporter, gate, rejected, error, now)

    def judge_failure(self, now: float, attempt: Attempt, outcome: Outcome) -> float | None:
        assert isinstance(outcome, CallOutcome)
        job = attempt.job
        call = job.record
        gate: Any = job.gates[0]
        breaker: Breaker = call.backend.breaker
        was_held = breaker.hold is not None
        failed_probes = breaker.failed_probes
        stopped_until = max(now, call.account.stop_for(call).until)
        self.reporter.let_go_of(call.account.stop_for(call))  # Its cause may hold a response.
        self._finish(now, attempt, outcome)
        outlook = QueueOutlook(self, job, now, self.progress)
        retry_in: float | None = gate.server.retry_in(call, outcome, now, outlook)
        # At the back of a long line, a call's next try would say nothing about this one.
        attempt.keeps_place = is_request(job) or outcome.kind in TROUBLE or job.terms.group is not None

        if outcome.doubt and call.suspicion.times_overtaken:
            # It fails while others succeed. Many such calls would take all the turns and slots if they kept
            # their places, and at the very back they would not show in time that they fail under any load.
            place = abs(job.terms.seniority or job.number) + _PLACES_BACK**call.suspicion.times_overtaken
            job.terms = job.terms.changed(seniority=place)
        if outcome.wait and not call.is_on_its_own and outcome.wait <= self._patience.named_wait:
            self._note_named_wait(now, job, outcome, stopped_until)
        if breaker.hold is not None and not was_held:
            self.reporter.send(Event("held", key=gate.key, failure=outcome.failure))
            self._check_waits(now)
        if error := call.give_up_error(now):
            log.tell_of_giving_up(self.reporter, gate, call, error, now)
            note_given_up(job)
        elif breaker.hold is not None and (not was_held or breaker.failed_probes > failed_probes):
            self.probes.choose(now, job, breaker, retry_in is None, outlook.is_capped_out())
            if now >= breaker.hold.since + LONG_WAIT:
                self.progress.tell_of_hold(now, gate, breaker)
        elif breaker.hold is None and self.probes.suspected_run is breaker and call.failures == 1:
            # If an item from further ahead succeeds, this one is bad and the server is well.
            self.probes.bring_task_forward(now, job.outermost(), breaker.reach(), breaker.reach(later=1))
        gate.look_again()
        return retry_in

    def _note_named_wait(self, now: float, job: Job, outcome: CallOutcome, stopped_until: float) -> None:
        assert outcome.wait is not None
        gate: Any = job.gates[0]
        until = now + outcome.wait
        if not is_request(job):
            return self.cool(now, self.gate if gate.key is None else gate, outcome.wait, outcome)
        if until > stopped_until:
            self.count_cooldown(gate, outcome.wait, until - stopped_until, outcome)
            self._check_waits(now)
        if len(gate.server.accounts) == 1:
            # A limit that processes share tells the others, if the wait is for all that the limit covers.
            gates = (gate, self.gate, self.requests) if len(self.hosts.gates) == 1 else (gate,)
            for limiter, limit in (it for each in gates for it in each.limiters.items()):
                if limit.is_remote:
                    limiter.cool(until, now)

    def refused_by_deadline(self, attempt: Attempt) -> list[object]:
        return []  # Only the server itself can say "too fast".

    def settle(self, now: float, job: Job, status: int, value: object, is_logged: bool = False) -> None:
        was_waiting = job.state is WAITING
        if job.terms.group is not None:
            note_end_of_task(job.terms.group, job, status, value, self.admission.attempts)
        super().settle(now, job, status, value, is_logged)
        if was_waiting:
            self.backpressure.note_done_waiting(job)
            self._remove(job)

    def release(self, now: float, attempt: Attempt) -> None:
        job = attempt.job
        call = job.record
        gate: Any = job.gates[0]
        has_failed = call.lesson is None or call.lesson.kind is not Kind.SUCCEEDED
        if call.is_unanswered and is_request(job) and attempt.retry_in is None:
            relieve_line(now, job, self.admission)
        gate.server.release(call, now)
        if not is_request(job) and call.requests:
            self._close_responses(now, attempt, has_failed)
        elif is_request(job) and job.state is not SETTLED:
            # A try that has failed gives back the task's tokens, so that they are charged only once in all.
            for permit in attempt.permits if attempt.bill else ():
                costs.refund_units(now, attempt, permit)
            if call.task is not None and call.task.job.record.requests_made == 1:
                self.ledger.note_first_request_failed(call.task)
        super().release(now, attempt)

        if job.state is not WAITING:
            self._remove(job)
            if job.number < 0 and not has_failed and not is_request(job):
                self.probes.refill_slot(now, job)
            return
        if is_request(job) and (not attempt.retry_in or call.account.stop_for(call).until > now):
            self.backpressure.note_waiting(job, call.task)
        if self._has_bounded_waits:
            self._check_wait(now, job)

    def put_back(self, now: float, attempt: Attempt) -> None:
        """A request that has not been sent gives up its slot. It backs off until `resume_request`."""
        attempt.retry_in = _UNTIL_RESUMED
        attempt.keeps_place = True
        attempt.job.state = RETRY[attempt.job.state]
        self.release(now, attempt)

    def resume_request(self, now: float, job: Job) -> None:
        if job.state is WAITING and job.attempt is not None:
            self.admission.backoffs.cancel(job.attempt.timer)
            job.attempt.timer = self.admission.backoffs.set(now, job)

    def _remove(self, job: Job) -> None:
        call = job.record
        if call is None or call.is_removed:
            return
        call.is_removed = True
        job.gates[0].server.remove(call)  # type: ignore[attr-defined]
        if is_request(job) and call.task is not None:
            self._count_request(call.task, -1)
            call.task = None
        elif not is_request(job) and call.inputs:
            self.reporter.let_go_of([call.inputs, call.last_outcome])
            call.inputs = call.last_outcome = None

    def _close_responses(self, now: float, task: Attempt, has_failed: bool) -> None:
        """A task has ended with requests under way. Its open responses stop counting.

        They do not if a cap was given for what is attached, and the task's caller may yet read them.
        """
        for other in list(self.admission.attempts):
            job = other.job
            if is_request(job) and job.record.task is task and job.state is SETTLED and not other.stop_reason:
                if has_failed or task.stop_reason or not (job.record.is_attached and is_under_given_cap(job)):
                    job.record.lesson = None
                    self.release(now, other)
                else:
                    self.dropped.look_after(AFTER_ITS_TASK, now)
        if task.job.record.requests:
            task.job.record.requests = 0
            self.admission.excuse(task.job, -1)

    def is_idle(self, now: float) -> bool:
        """Nobody waits for open responses, which may be read later. A queue that has ended lets them go."""
        if self.admission.waiting or self.gate.running:
            return False
        attempts = list(self.admission.attempts)
        if any(attempt.job.task is not None or attempt.stop_reason for attempt in attempts):
            return False
        for attempt in attempts if self.lifecycle.state in ENDED else ():
            self.release(now, attempt)
        return True

    def time_out(self, attempt: Attempt, now: float) -> None:
        if when := postponed_timeout(now, attempt):
            self.set_timeout(attempt, when)
        else:
            super().time_out(attempt, now)

    # Waits that are not worth it

    def cool(self, now: float, gate: LimitedGate, seconds: float, cause: Outcome | None = None) -> None:
        if gate is self.gate:
            self.requests.cool(now + seconds, now)
        super().cool(now, gate, seconds, cause)
        self._check_waits(now)

    def cool_host(self, now: float, key: Hashable, limits: KeyLimits, seconds: float) -> None:
        self.hosts.gate_of(key, limits).cool(now + seconds, now)
        self.hosts.gates[key].look_again()
        self._check_waits(now)

    def _check_waits(self, now: float) -> None:
        for job in self.waiting_jobs() if self._has_bounded_waits else ():
            self._check_wait(now, job)

    def _check_wait(self, now: float, job: Job) -> None:
        if job.deadline_timer is not None and job.deadline_timer[0] <= _stopped_until(job):
            self.miss_deadline(job, now, "would be held by a cooldown beyond")
        elif not self.lifecycle.allows_retries and is_request(job) and _would_wait_long(now, job):
            self.drop(now, job, None)
        elif job.task is not None:
            self.cancel_if_stream_stopped(now, job)

    def may_finish(self, now: float, job: Job) -> bool:
        """A task that has sent a request may send more, unless they would wait long."""
        task: Attempt | None = job.record.task if is_request(job) else None
        is_retry_barred = job.attempt is not None and not self.lifecycle.allows_retries
        if task is None or not task.has_sent or is_retry_barred:
            return False
        self._has_bounded_waits = True  # It is asked again if a hold begins.
        return not _would_wait_long(now, job)

    def refuse(self, now: float, job: Job, error: GaveUp) -> None:
        if self.ledger.give_up_error() is None:
            log.tell_of_giving_up(self.reporter, job.gates[0], job.record, error, now)  # type: ignore[arg-type]
            note_given_up(job)
        super().refuse(now, job, error)

    def reason_to_stop(self, now: float, group: Group, has_untried: bool) -> GaveUp | None:
        return given_up_on_all(now, group, has_untried) or super().reason_to_stop(now, group, has_untried)

    def watch(self, now: float) -> None:
        super().watch(now)
        if self.admission.waiting or self.admission.attempts:
            self.progress.expect(now)


def _would_wait_long(now: float, request: Job) -> bool:
    call = request.record
    is_stuck = call.backend.breaker.hold is not None or call.failures >= FAILURES_TO_HOLD
    return is_stuck or _stopped_until(request) > now + LONGEST_GAP


def _stopped_until(job: Job) -> float:
    """The end of the waits that are known to hold a job."""
    call = job.record
    named = call.account.stop_for(call) if call else None
    return max(
        named.until if named and not named.too_long else -NEVER, *(it.cooldown_until for it in job.gates)
    )


def _for_limiters(job: Job, outcome: CallOutcome, lesson: CallOutcome | None) -> Outcome | None:
    """What the limits at a job's gates should learn. The trouble of one key must not lower the queue's."""
    if outcome.error is None:
        return _SUCCESS if outcome.kind is Kind.FAILED else outcome
    if outcome.kind is Kind.FAILED and not outcome.refused_by:
        return _OWN_ERROR
    is_keys_own = job.terms.key is not None and not is_request(job) and job.record.backend.breaker.hold
    return None if is_keys_own and outcome.kind is not Kind.REFUSED else lesson
