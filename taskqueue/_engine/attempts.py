"""Where running attempts send their news. Each method takes the lock itself, unless it is given `now`.

An *attempt* is one run of a job's function, and the job's `terms` are its options. A job that belongs to a
stream has a `group`, which has the hooks of that stream's journal. A success is then finished only once the
journal has stored it, and the journal is told of any attempt that ends with nothing to store.

The `Classifier` makes an `Outcome` of what the function returned or raised. A success needs none if no rule,
hook, time limit or journal has to look at it. Its `rules` are *plain* unless the queue knows of servers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._limits.interface import Cost
from .._runners.loop_registry import Loops
from .._runners.loops import OnLoop
from .._scheduling import controls, costs, short_cut
from .._scheduling.job import Attempt
from .._scheduling.replies import CALLBACKS_ELSEWHERE, Reply
from .._scheduling.scheduler import Scheduler
from .._scheduling.states import DONE, RUNNING
from .._values.errors import TaskTimeout
from .._values.outcome import PLAIN_SUCCESS, Kind, Outcome
from .lock import QueueLock
from .settings import Settings
from .task import Latch, OwningQueue


class Attempts:
    def __init__(self, owner: OwningQueue, settings: Settings, lock: QueueLock, scheduler: Scheduler) -> None:
        self.name = settings.name
        self.read: Callable[..., Any] = lock.read
        self.loops = Loops(self)
        self.being_stored: set[Attempt] = set()  # Successes that a stream's journal is still writing.
        self.succeed = partial(short_cut.succeed, scheduler)
        self.owner = owner
        self._settings = settings
        self._classifier = classifier = settings.classifier
        self._reads_successes = not classifier.rules.is_plain or classifier.is_failure is not None
        self._lock = lock
        self._scheduler = scheduler
        self._reporter = scheduler.reporter

    # Running

    def enter(self, attempt: Attempt) -> None:
        self._lock.run_pair(self._enter, attempt, None, None)

    def _enter(self, now: float, attempt: Attempt, _: None) -> object:
        return self._scheduler.enter(now, attempt)

    def invoke(self, attempt: Attempt) -> Any:
        """Call the job's function."""
        job = attempt.job
        if self._reads_successes:
            self._classifier.rules.prepare(attempt)  # Such as by rewinding its files for a retry.
        return job.fn(*job.args, **job.kwargs)

    def signal_of(self, attempt: Attempt) -> Latch:
        """The future that is settled when the attempt is asked to stop. A wait for it is never a deadlock."""
        signal: Latch = self.read(controls.signal_of, attempt, attempt.signal or Latch(self.owner, [None]))
        return signal

    def set_cost(self, attempt: Attempt, cost: Cost) -> None:
        self._settings.check_units(cost, attempt.job.terms.key_limits)
        self._lock.run(costs.set_cost, self._scheduler.ledger, attempt, cost)

    # Ending

    def report(
        self, attempt: Attempt, value: object, error: BaseException | None, worker: int | None = None
    ) -> Attempt | None:
        """The callable is over. Returns the worker's next attempt, if there is one at once."""
        job = attempt.job
        terms = job.terms
        following: Attempt | None
        if (
            error is not None
            or (value is False and terms.is_fired)  # That is how a task of `fire` may fail.
            or terms.timeout is not None
            or self._reads_successes
            or self._reporter.listeners
            or job.state is not RUNNING
            or (terms.group is not None and terms.group.on_no_result)
        ):
            following = self._report_in_full(attempt, value, error, worker)
        else:
            job.drop_arguments()  # A slow finaliser must not delay the next callable after its start.
            following = self._lock.run_pair(self.succeed, attempt, value, worker)
        return following

    def _report_in_full(
        self, attempt: Attempt, value: object, error: BaseException | None, worker: int | None
    ) -> Attempt | None:
        job = attempt.job
        terms = job.terms
        outcome = PLAIN_SUCCESS  # It is not looked at, as the task has its outcome already.
        group = terms.group
        if job.state is RUNNING:
            may_retry = self._scheduler.lifecycle.allows_retries
            outcome = self._classifier.classify(attempt, value, error, may_retry)
            if outcome.error is not None:
                # It is not the function's doing if the queue has given up on a call that it made.
                is_excused = attempt.lacks_reply or attempt.has_met_trouble or outcome.is_final
                _tell_of_no_result(attempt, has_failed=outcome.kind is Kind.FAILED and not is_excused)
                self._discard_if_retried(attempt, outcome)
            elif group is not None and attempt.lacks_reply and not group.shows_failures(job, value):
                group.has_hidden_failure = True  # It may have swallowed an error, so it is not stored.
                _tell_of_no_result(attempt)
            elif group is not None and group.store and self._store(attempt, outcome, value):
                return None
            else:
                _tell_of_no_result(attempt)  # A stream that has just been closed has no `store`.
                if terms.timeout is None and not self._reporter.listeners:
                    job.drop_arguments()
        else:
            _tell_of_no_result(attempt)
        following: Attempt | None = self._lock.run_pair(self._finish_as_classified, attempt, outcome, worker)
        if job.state is DONE:
            job.drop_arguments()
        return following

    def _finish_as_classified(self, now: float, attempt: Attempt, outcome: Outcome) -> None:
        self._scheduler.finish(now, attempt, outcome.value, outcome)

    def _discard_if_retried(self, attempt: Attempt, outcome: Outcome) -> None:
        """The slot is kept meanwhile, as the retry may need the connection that the failure holds."""
        rules = self._classifier.rules
        if rules.is_plain or outcome.retry_in is None:
            return
        if self._lock.run(self._scheduler.record, attempt, None, outcome):
            rules.discard(outcome)

    def _store(self, attempt: Attempt, outcome: Outcome, value: object) -> bool:
        """Returns whether the attempt is left to finish later, once its stream has stored the result."""
        job = attempt.job
        store = job.terms.group.store if job.terms.group else None
        if attempt.timer is not None:  # The function has returned in time, however long storing takes.
            self._lock.run(self._scheduler.stop_timeout, attempt)
        stored = store(job, value) if store else None
        if stored is None:
            return False

        def finish(_: object) -> None:
            self._lock.run(self._finish_stored, attempt, value, outcome)
            self.being_stored.discard(attempt)
            if job.state is DONE:
                job.drop_arguments()

        self.being_stored.add(attempt)
        stored.add_done_callback(finish)
        return True

    def _finish_stored(self, now: float, attempt: Attempt, value: object, outcome: Outcome) -> Reply | None:
        """This is the journal's one thread. A hook that ran on it would hold up all other results."""
        has_hooks = self._reporter.listeners or self._scheduler.idle_waiters
        if not (self._reads_successes or has_hooks):
            return self.succeed(now, attempt, value)
        self._scheduler.finish(now, attempt, value, outcome)
        return CALLBACKS_ELSEWHERE if has_hooks else None

    def report_cancelled(self, attempt: Attempt, reason: object) -> None:
        """The coroutine ended by cancellation, whether ours or not."""
        _tell_of_no_result(attempt)
        self._lock.run(self._scheduler.finish, attempt, reason, None)
        if attempt.job.state is DONE:
            attempt.job.drop_arguments()

    def report_timeout(self, attempt: Attempt, error: TaskTimeout) -> None:
        may_retry = self._scheduler.lifecycle.allows_retries and not attempt.job.terms.is_block
        outcome = self._classifier.classify(attempt, None, error, may_retry)
        self._lock.run(self._scheduler.record_timeout, attempt, outcome)

    # Loops that end

    def loop_ended(self, runner: OnLoop) -> None:
        if not self._lock.is_inherited:  # In a forked child, the jobs are still the parent's.
            self._lock.run(self.evict, runner, runner.loop.is_closed(), "its event loop ended")

    def evict(self, now: float, runner: OnLoop, is_for_good: bool, why: str | None) -> int:
        """Cancel the jobs of a loop that has ended. Returns how many there were."""
        scheduler = self._scheduler
        jobs = controls.jobs_of(scheduler, runner) if self.loops.seal(runner) else []
        # `asyncio.run` has cancelled them itself, and a second cancel would cut their clean-up short.
        controls.drop_all(now, scheduler, jobs, "its event loop ended", why, interrupt=False)
        if is_for_good and not runner.is_discarded:
            runner.is_discarded = True
            doomed = [it for it in scheduler.admission.attempts if it.runner is runner]
            self._lock.after_unlock += [partial(runner.discard, attempt) for attempt in doomed]
        return len(jobs)


def _tell_of_no_result(attempt: Attempt, has_failed: bool = False) -> None:
    group = attempt.job.terms.group
    if group is not None and group.on_no_result is not None:
        group.on_no_result(attempt, has_failed)
