"""Whether a failed job is tried again, and how the rules in `_limits/outage.py` apply to jobs."""

from functools import partial
from itertools import islice

from .._engine.reporter import Reporter
from .._limits.outage import Blame, History, Outage
from .._support.log import identity_of
from .._values.outcome import Kind, Outcome
from .job import Attempt, Job
from .line import Line

_CANDIDATES = 100  # Of each line.
_UNANSWERED_TO_WARN = 20  # More than a dead link or two bring about.


def choose_probe(head: Job, outage: Outage, lines: list[Line[Job]]) -> Job:
    """The job to send in place of `head`: one that can be repeated, and is least likely to be at fault.

    The most and the least tried take turns. One finds a server that refuses each item's first tries, and
    the other finds that only a few items are poisoned. Those often lie together, so it looks far ahead.
    Where tasks wait for their slots, the items that are known to be bad get turns too, so that they end.
    """
    if outage.owes_probe:
        return head
    wants_fresh = outage.probes % 2 == 1
    wants_suspect = not wants_fresh and outage.may_hide_good_work()
    looks_ahead = wants_fresh and outage.may_be_bad_items()

    def rank(job: Job) -> tuple[bool, bool, float, int, int]:
        history = job.attempt.history if job.attempt else None
        is_repeatable = history is not None or outage.repeatable.get(identity_of(job.fn), False)
        is_suspect = history is not None and history.own_kind is not None
        tries = job.attempt.number if job.attempt else 0
        return (
            not is_repeatable,
            is_suspect != wants_suspect,
            -job.options.priority,
            tries if wants_fresh else -tries,
            -job.ticket if looks_ahead else job.ticket,
        )

    nearest = (job for line in lines for job in islice(line, _CANDIDATES))
    alike = (job for job in nearest if job.key_gate is head.key_gate and job.runner is head.runner)
    return min([head, *(job for job in alike if job.options.lender is None)], key=rank)


def may_pass(job: Job, outage: Outage, is_borrower: bool) -> bool:
    """Whether a job goes though its key has given up: as the probe that is owed, or nested in the probe."""
    if outage.owes_probe:
        return job.attempt is None
    probe = probe_around(job.options.parent) if is_borrower else None
    return probe is not None and outage.probe in probe.permits


def probe_around(attempt: Attempt | None) -> Attempt | None:
    """This attempt, or the nearest that it is nested in, if that is out as its key's probe."""
    while attempt is not None:
        gate = attempt.job.key_gate
        if gate is not None and gate.outage is not None and gate.outage.probe in attempt.permits:
            break
        attempt = attempt.job.options.parent
    return attempt


def note_success(now: float, attempt: Attempt, outcome: Outcome, reporter: Reporter) -> None:
    """Put a success before its key's `Outage`, and report if that ends a hold."""
    job, gate = attempt.job, attempt.job.key_gate
    outage: Outage = gate.outage
    is_nested = job.options.parent is not None and not job.options.is_request
    if is_nested and outcome.status is None and attempt.function not in outage.repeatable:
        # It may be a helper that calls no server, or a block whose task has yet to look at the reply.
        outage.note_served(outcome.host)
        return
    held_since = outage.held_since
    _free_last_failure_later(outage, reporter)
    if not outage.note_success(outcome, attempt.serial):
        outcome.quotas = ()
    elif held_since is not None and outage.held_since is None:
        reporter.recovered(gate.key, outcome.host, now - held_since)


def blame_for(
    now: float, attempt: Attempt, outcome: Outcome, latest_serial: int, waiting_tasks: int, reporter: Reporter
) -> Blame:
    """Put a failure before its key's `Outage`, and report what comes of that."""
    job, gate = attempt.job, attempt.job.key_gate
    outage: Outage = gate.outage
    assert attempt.history is not None
    was_held, unanswered = outage.held_since is not None, outage.unanswered
    _free_last_failure_later(outage, reporter)
    outage.has_backlog = job.options.is_request and job.options.parent is not None and waiting_tasks > 0
    blame = outage.note_failure(outcome, attempt.serial, attempt.history, _outermost(job), latest_serial, now)
    parent = job.options.parent
    if outcome.kind is Kind.UNAUTHORIZED and parent is not None and parent.job.key_gate is gate:
        parent.history = parent.history or History()
        parent.history.has_unauthorized_call = True
    if outage.last_failure is not None:
        code = identity_of(job.fn)
        outage.repeatable[code] = outage.repeatable.get(code, True) and outcome.retry_in is not None
    if outage.gave_up_because is not None:
        reporter.gave_up(gate.key, outage.error(outage.gave_up_because))
    elif outage.held_since is not None:
        reporter.holding(gate.key, outcome, now - outage.held_since, outage.doubt(), is_new=not was_held)
    elif unanswered < _UNANSWERED_TO_WARN <= outage.unanswered:
        reporter.never_answered(outcome, outage.unanswered)
    return blame


def retry_delay(attempt: Attempt, outcome: Outcome, blame: Blame, longest_wait: float) -> float | None:
    """Seconds until the retry, or `None`. Unless the server is to blame, it spends one of the retries."""
    job, history = attempt.job, attempt.history
    assert history is not None
    if outcome.retry_in is None:
        return None
    if blame is Blame.SERVER and job.options.has_default_retry:
        return outcome.retry_in if job.key_gate.outage.held_since is None else 0.0  # A hold does the waiting.
    own_wait = (outcome.wait or 0.0) if blame is Blame.OTHER_HOST else 0.0
    if history.spent >= job.options.retry.times or own_wait > longest_wait:
        return None
    history.spent += 1
    return max(outcome.retry_in, own_wait)


def _free_last_failure_later(outage: Outage, reporter: Reporter) -> None:
    """The outage is about to drop it, and its response's finaliser must not run under the lock."""
    if outage.last_failure is not None:
        reporter.after_unlock.append(partial(id, outage.last_failure))


def _outermost(job: Job) -> Job:
    """The task that a nested call is part of. An attached request stands for itself."""
    while job.options.parent is not None and not job.options.is_request:
        job = job.options.parent.job
    return job


def is_keys_own(job: Job, outcome: Outcome) -> bool:
    """Whether a failure is the business of its key alone, and must not lower the queue's automatic limits."""
    gate = job.key_gate
    if gate is None or gate.key is None or gate.outage is None or outcome.kind is Kind.CLIENT_BUSY:
        return False
    finds_its_rate = any(limiter.hears_refusals and limiter.rate for limiter in gate.limiters)
    return outcome.kind is not Kind.REFUSED or finds_its_rate or gate.outage.held_since is not None
