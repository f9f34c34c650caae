"""Takes one HTTP request through the queue: it waits for a slot, and reports how each try went.

The request is sent by the thread or coroutine that made it, and not by a worker. So its job is a *block*,
like a `slot()` block: the queue only says when it may run. An `Attempt` is one try of a job, and holds a
slot. A job's `Terms` are its options, some of which a request inherits from the task that makes it. A *gate*
holds the limits of one host or key, or of all requests. `job.record` is the request's `RequestCall`.

`lock.run` and `lock.run_pair` call a method under the queue's lock, and pass it the time as `now`. In a
forked child `lock.is_inherited` is true, and nothing is reported, because the slot is the parent process's.
"""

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
    task: The attempt of this queue's outermost task or block around the request, if any.
    key_limits: The limits of that task's key, if they hold for its requests too.
    is_attached: False if the user has attached nothing to the queue, which then paces every request that its
        tasks make (`settings.carries_all`), and this request is one of those.
    """

    host_limits: KeyLimits
    task: Attempt | None = None
    key_limits: KeyLimits | None = None
    is_attached = True


class Sender(Caller):
    """The handle by which the HTTP code takes one request through all its tries.

    For each try, call `wait`, which `Caller` provides and which sets `self.attempt`. Then send the request,
    `record_failure` if it fails, and `release` the slot. If a retry is to follow, start again with `wait`.
    """

    def __init__(
        self, engine: Engine, base: Terms, call: RequestCall, key: Hashable, others: "Sequence[Sender]"
    ) -> None:
        """Raises if the request is made by a thread task that has timed out or has been aborted.

        Args:
            base: The queue's default options.
            key: Whose limits the request counts against. As a rule that is its host.
            others: The caller's other requests. If one holds a slot, this request can borrow it, so that the
                caller does not wait for itself.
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
            # Outside a task this may be a web handler, which should not wait long for a server that is down.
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
        """The request is not sent, because a journal has a stored reply to it."""
        terms = self.job.terms
        # `unanswered` has the key of a request that the queue gave up on, and marks the task's result as a
        # possible stopgap. A stored reply from another server, such as a backup, clears that mark. One from
        # the same server does not, as it is no substitute for the reply that is missing.
        if all(attempt.unanswered != (terms.key,) for _, attempt, _ in terms.enclosing):
            self.job.note_reply(True)
        if not self._engine.lock.is_inherited:
            self._engine.lock.run(self._scheduler.note_kept_reply, self.job)

    def record_failure(self, outcome: CallOutcome) -> bool:
        """Report a failed try, and keep the slot. Returns whether a retry follows the `release`."""
        engine = self._engine
        attempt = self.attempt
        self._asyncio_task = None
        if attempt is None or engine.lock.is_inherited:
            return False
        engine.settings.classifier.complete(attempt, outcome, engine.scheduler.lifecycle.allows_retries)
        return bool(engine.lock.run(engine.scheduler.record, attempt, None, outcome))

    def record_headers(self, success: CallOutcome) -> None:
        """Report a success whose body is still to be read. The request keeps its slot until `release`."""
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
        """Call this before *signing*, in which the user's code makes the request's credentials afresh.

        That code may wait for a lock whose holder is fetching a token through this very queue. If all slots
        were held by requests that wait like this, the token could never come. So a request that signs for
        long, while others wait for its slot, gives the slot up. Call `has_lost_slot` after signing.
        """
        self._engine.lock.run_pair(self._watch_signing, self.attempt, None, None)

    def has_lost_slot(self) -> bool:
        """End the watch on signing. Returns true if the slot was given up, so the caller must wait again."""
        return bool(self._engine.lock.run(self._stop_watching_signing))

    # Under the lock

    def _add(self, now: float, loop: asyncio.AbstractEventLoop | None, _: None) -> object:
        """Put the request in line. `loop` is `None` if its caller is a thread."""
        reply = super()._add(now, loop, None)
        return self._keep_hooks_away if loop is None and self._scheduler.reporter.listeners else reply

    def _keep_hooks_away(self) -> bool:
        """Whether the user's hooks must run on another thread, because this request is still in line.

        A hook that sent a request from this thread would wait behind this one for ever. `_add` and `_release`
        return this method to the lock, which calls it before it runs any hooks.
        """
        return not self.is_woken()

    def _record_headers(self, now: float, attempt: Attempt, success: CallOutcome) -> None:
        call = self.job.record
        self._scheduler.record(now, attempt, None, success)
        if not attempt.is_over:
            call.backend.open_replies.add(call)
            self._scheduler.admission.reopen(self.job)
            # A response that is dropped unclosed would keep a slot of the user's cap, so check on it later.
            if is_under_given_cap(self.job):
                self._scheduler.dropped.look_after(AFTER_HEADERS, now)
            # A budget stops holding tasks back for this request now, as the code that reads the response may
            # wait for one of them. So the waiting tasks are checked again.
            if self._scheduler.gate.budget:
                self._scheduler.gate.look_again()

    def _release(self, now: float, attempt: Attempt, result: CallOutcome | Kind | None) -> object:
        call = self.job.record
        parent = self.job.terms.parent
        if parent is not None and parent.stop_reason and isinstance(parent.stop_reason[0], TaskTimeout):
            result = Kind.TIMED_OUT if self.job.state is SETTLED else result
        if isinstance(result, Kind):
            # The body broke off. The caller handles the error, and `lesson` lets the limiters learn from it.
            call.lesson = CallOutcome(result, duration=now - call.began_at)
            result = None
        self._scheduler.finish(now, attempt, None, result)
        if self.job.task is not None:  # The job is not over, so it waits for a retry.
            return self._keep_hooks_away if attempt.runner.loop is None else None
        return None if self._scheduler.admission.waiting else self._scheduler.reply(now)

    def _watch_signing(self, now: float, attempt: Attempt, _: None) -> None:
        def give_way(now: float) -> None:
            job = self.job
            gates = job.gates
            if job.state is not RUNNING or job.attempt is not attempt:
                return
            # The slot is given up only if another job is waiting for one.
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
    """Give a request the terms of this queue's tasks and blocks around it. Returns whether any is a task."""
    is_in_task = False
    ends_at = NEVER
    terms.enclosing = enclosing()
    terms.is_follow_up = not terms.enclosing  # The task that led to the request has already ended.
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
    # A thread cannot be cancelled, so a thread task that should stop gets an error from its next request. A
    # coroutine task has been cancelled already, and may need this request for its clean-up.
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
