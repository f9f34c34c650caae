"""The caller of a request: what it inherits from the task around it, and how it reports back."""

import asyncio
import concurrent.futures
from collections.abc import Hashable, Sequence

from .._engine.caller import Caller
from .._engine.engine import Engine
from .._limits.keys import KeyLimits
from .._runners.running import enclosing, get_running
from .._scheduling.job import EMPTY_CONTEXT, NO_KEYWORDS, Attempt, Job
from .._scheduling.states import RUNNING, SETTLED
from .._scheduling.terms import Terms
from .._time.clock import NEVER
from .._values.errors import TaskTimeout
from .._values.outcome import Kind
from .call import Call
from .dropped import AFTER_HEADERS
from .jobs import a_request, is_under_given_cap
from .outcome import CallOutcome
from .scheduler import ServerScheduler
from .settings import ServerSettings

# Seconds. A request that is still making its credentials after so long gives its slot to another.
_SIGNING_TIME = 0.25


class RequestCall(Call):
    """Attributes:
    host_limits: The limits of its host's gate.
    task: The attempt of the outermost task or block around it, if any.
    key_limits: The limits of that task's key, if they hold for its requests too.
    is_attached: If not, it is carried only because a task of the queue has made it.
    """

    host_limits: KeyLimits
    task: Attempt | None = None
    key_limits: KeyLimits | None = None
    is_attached = True


class Sender(Caller):
    """`wait` for an attempt, send, `record` a failure, and `release`. Go round again if `record` said so."""

    def __init__(
        self, engine: Engine, base: Terms, call: RequestCall, key: Hashable, others: "Sequence[Sender]"
    ) -> None:
        """Raises if the thread task around it has been stopped.

        Args:
            base: The queue's own terms.
            key: Whose limits it counts against. As a rule that is its host.
            others: The caller's requests that may hold a slot, which this one can then borrow.
        """
        settings = engine.settings
        scheduler = engine.scheduler
        assert isinstance(settings, ServerSettings) and isinstance(scheduler, ServerScheduler)
        terms = Terms()
        terms.is_block = True
        terms.is_plain = False
        terms.key = key
        terms.retry = base.retry
        terms.has_default_retry = base.has_default_retry
        terms.deadline = base.deadline
        if others:
            attempts = (other.attempt for other in reversed(others) if other._engine is engine)
            terms.lenders = tuple(attempt for attempt in attempts if attempt and not attempt.is_over)
        if get_running() is None or not _inherit(engine, terms, call):
            call.longest_hold = settings.patience_outside_tasks
        gate = scheduler.hosts.gates.get(key)
        if settings.carries_all and call.task is not None:
            call.is_attached = False
            call.key_limits = call.task.job.terms.key_limits if settings.per_key else None
            call.host_limits = gate.key_limits if gate else settings.found_limits(call.key_limits)
        else:
            call.host_limits = gate.key_limits if gate else settings.limits_of_host(key)
        super().__init__(engine, Job(a_request, (), NO_KEYWORDS, EMPTY_CONTEXT, terms, None))
        self._scheduler = scheduler
        self.job.record = call

    @property
    def has_waited(self) -> bool:
        """Whether time has passed between the making of the request and the start of its attempt."""
        call: Call = self.job.record
        return call.began_at > call.added_at

    def note_kept_reply(self) -> None:
        """A journal has answered the request, so it is not sent."""
        terms = self.job.terms
        # A kept reply of a backup makes up for a server that is down, but one of that very server does not.
        if all(attempt.unanswered != (terms.key,) for _, attempt, _ in terms.enclosing):
            self.job.note_reply(True)
        if not self._engine.lock.is_inherited:
            self._engine.lock.run(self._scheduler.note_kept_reply, self.job)

    def record(self, outcome: CallOutcome) -> bool:
        """Tell of a failure, and keep the slot. Returns whether a retry follows the `release`."""
        engine = self._engine
        attempt = self.attempt
        self._asyncio_task = None
        if attempt is None or engine.lock.is_inherited:
            return False
        engine.settings.classifier.complete(attempt, outcome, engine.scheduler.lifecycle.allows_retries)
        return bool(engine.lock.run(engine.scheduler.record, attempt, None, outcome))

    def record_headers(self, success: CallOutcome) -> None:
        """The response is handed over while it is still open, and keeps its slot until its body is read."""
        self._asyncio_task = None
        if self.attempt is not None and not self._engine.lock.is_inherited:
            self._engine.lock.run_pair(self._record_headers, self.attempt, success, None)

    def release(self, success: CallOutcome | None = None, body_failure: Kind | None = None) -> None:
        """Give the slot back, from any thread. With no outcome at all, the request counts as cancelled."""
        attempt = self.attempt
        self._asyncio_task = None
        self.attempt = None
        if attempt is not None and not self._engine.lock.is_inherited:
            self._engine.lock.run_pair(self._release, attempt, success or body_failure, None)

    def watch_signing(self) -> None:
        """The request is about to make its credentials afresh, which runs the user's code.

        That code may wait for a lock whose holder is fetching a token through this very queue. If all slots
        were held by requests that wait like this, the token could never come. So a request that signs for
        long, while others wait for its slot, gives that up. `has_lost_slot` then says so, and it waits again.
        """
        self._engine.lock.run_pair(self._watch_signing, self.attempt, None, None)

    def has_lost_slot(self) -> bool:
        return bool(self._engine.lock.run(self._stop_watching_signing))

    # Under the lock

    def _add(self, now: float, loop: asyncio.AbstractEventLoop | None, _: None) -> object:
        reply = super()._add(now, loop, None)
        return self._keep_hooks_away if loop is None and self._scheduler.reporter.listeners else reply

    def _keep_hooks_away(self) -> bool:
        """While it is in line, its thread must run no hook. One that sent a request would wait behind it."""
        return not self.is_woken()

    def _record_headers(self, now: float, attempt: Attempt, success: CallOutcome) -> None:
        call = self.job.record
        self._scheduler.record(now, attempt, None, success)
        if not attempt.is_over:
            call.backend.open_replies.add(call)
            self._scheduler.admission.reopen(self.job)
            if is_under_given_cap(self.job):
                self._scheduler.dropped.look_after(AFTER_HEADERS, now)
            if self._scheduler.gate.budget:  # Its reader may go on to wait for a task.
                self._scheduler.gate.look_again()

    def _release(self, now: float, attempt: Attempt, result: CallOutcome | Kind | None) -> object:
        call = self.job.record
        parent = self.job.terms.parent
        if parent is not None and parent.stop_reason and isinstance(parent.stop_reason[0], TaskTimeout):
            result = Kind.TIMED_OUT if self.job.state is SETTLED else result
        if isinstance(result, Kind):
            # The body broke off. Its caller deals with that, and the limits must know.
            call.lesson = CallOutcome(result, duration=now - call.began_at)
            result = None
        self._scheduler.finish(now, attempt, None, result)
        if self.job.task is not None:
            return self._keep_hooks_away if attempt.runner.loop is None else None
        return None if self._scheduler.admission.waiting else self._scheduler.reply(now)

    def _watch_signing(self, now: float, attempt: Attempt, _: None) -> None:
        def give_way(now: float) -> None:
            job = self.job
            gates = job.gates
            if job.state is not RUNNING or job.attempt is not attempt:
                return
            if any(gate.parked.first() and gate.running >= gate.slots for gate in gates) or any(
                waitlist.first() and waitlist.reason == "concurrency" for waitlist in gates[0].waitlists(job)
            ):
                self.attempt = None
                self._scheduler.put_back(now, attempt)
            else:
                self._watch_signing(now, attempt, None)

        attempt.timer = self._scheduler.expiries.set(now + _SIGNING_TIME, give_way)

    def _stop_watching_signing(self, now: float) -> bool:
        if self.attempt is None:
            self._scheduler.resume_request(now, self.job)
            return True
        self._scheduler.expiries.cancel(self.attempt.timer)
        return False


def _inherit(engine: Engine, terms: Terms, call: RequestCall) -> bool:
    """Give a request the terms of the tasks and blocks around it. Returns whether any of them is a task."""
    is_in_task = False
    ends_at = NEVER
    terms.enclosing = enclosing()
    terms.is_follow_up = not terms.enclosing  # It has outlived its task.
    for supervisor, attempt, _ in terms.enclosing:
        if supervisor is engine.attempts:
            job = attempt.job
            if terms.parent is None:
                _inherit_from_parent(terms, attempt)
            call.task = attempt
            is_in_task |= not job.terms.is_block
            if timer := job.deadline_timer:  # Another thread may clear it at any time.
                ends_at = min(ends_at, timer[0])
    if terms.parent is not None:
        terms.deadline = None if ends_at == NEVER else max(0.0, ends_at - engine.settings.clock.now())
    return is_in_task


def _inherit_from_parent(terms: Terms, parent: Attempt) -> None:
    # Nothing else can stop a thread. A coroutine has had its cancel, and may be cleaning up.
    if parent.stop_reason is not None and parent.runner.loop is None:
        (reason,) = parent.stop_reason
        if isinstance(reason, TaskTimeout):
            raise TaskTimeout(*reason.args)
        raise concurrent.futures.CancelledError("this request was not sent, as its task was aborted")
    inherited = parent.job.terms
    terms.nest_in(parent)
    terms.priority = inherited.priority
    terms.idempotent = inherited.idempotent
    terms.retry = inherited.retry
    terms.has_default_retry = inherited.has_default_retry
