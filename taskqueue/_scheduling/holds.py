"""Questions about jobs that come up while a server is in trouble. `_limits/outage.py` has the rules."""

from itertools import islice

from .._limits.outage import Outage
from .._log import name_of
from .._outcome import Kind, Outcome
from .job import Job
from .line import Line

_CANDIDATES = 100  # Of each line.


def choose_probe(head: Job, outage: Outage, lines: list[Line[Job]]) -> Job:
    """The job to send in place of `head`: one that can be repeated, and is least likely to be at fault."""

    def rank(job: Job) -> tuple[bool, bool, float, int, int]:
        history = job.attempt.history if job.attempt else None
        is_repeatable = history is not None or outage.repeatable.get(name_of(job.fn), False)
        is_suspect = history is not None and history.own_kind is not None
        tries = job.attempt.number if job.attempt else 0
        return not is_repeatable, is_suspect, -job.options.priority, tries, job.ticket

    nearest = (job for line in lines for job in islice(line, _CANDIDATES))
    alike = (job for job in nearest if job.key_gate is head.key_gate and job.runner is head.runner)
    return min([head, *(job for job in alike if job.options.lender is None)], key=rank)


def outermost(job: Job) -> Job:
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
