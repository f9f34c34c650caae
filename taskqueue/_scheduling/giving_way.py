"""Only an untried item can tell bad items from a sick server, and it needs a slot.

So if the slots are all taken, a task whose request keeps failing *gives way*: it is stopped, and is run again
later. That is only done to a task that is safe to repeat, under the default retries.
"""

from .._admission import failures
from .._admission.admission import Admission
from .._admission.health import FAILURES_TO_HOLD, STALE_AFTER, History
from .._admission.parties import PartyGate
from .._admission.ticket import Grant
from .._values.outcome import Outcome
from .job import Attempt
from .jobs import Jobs
from .states import RUNNING


def give_way_if_due(jobs: Jobs, now: float, request: Grant, made_at: float, outcome: Outcome) -> None:
    """The request has just failed, and is to be retried."""
    attempt = request.ticket.terms.parent
    history = request.history
    gate = request.ticket.gate
    assert history is not None and isinstance(gate, PartyGate)
    if not (isinstance(attempt, Attempt) and _is_safe_to_run_again(attempt) and _is_suspect(history, gate)):
        return
    # What the task has done so far would be lost, so it first waits for about as long as that took.
    has_waited = now - history.first_at >= min(made_at - attempt.entered_at, STALE_AFTER)
    if not (has_waited and _keeps_others_out(jobs.admission, attempt)):
        return
    history.has_given_way = True
    attempt.history = history
    attempt.is_retried = True
    attempt.retry_in = request.retry_in
    for counters in failures.counters_of(jobs.admission, attempt.ticket):
        counters.failed += 1
        counters.retried += 1
    jobs.reporter.retrying(attempt, outcome, now)
    jobs.stop_to_retry(attempt.ticket, "it gave way to another task, and will be run again")


def _is_safe_to_run_again(attempt: Attempt) -> bool:
    terms = attempt.ticket.terms
    is_whole_task = not terms.is_call and terms.parent is None
    is_safe = not attempt.has_side_effects and attempt.guard is not None and not attempt.guard.has_inputs
    return attempt.ticket.state is RUNNING and is_whole_task and is_safe and terms.has_default_retry


def _is_suspect(history: History, gate: PartyGate) -> bool:
    has_kept_failing = gate.outer.is_held() or history.backoffs >= FAILURES_TO_HOLD
    return history.is_bad or (has_kept_failing and gate.outer.health.streak.may_be_the_items())


def _keeps_others_out(admission: Admission, attempt: Attempt) -> bool:
    tasks = admission.tasks
    key = attempt.ticket.gate
    if key is not None and key.parked and key.running >= key.slots:
        return True
    is_full = tasks.running >= admission.task_slots.for_scouts() or attempt.site.running >= attempt.site.slots
    return is_full and tasks.waiting > tasks.backing_off
