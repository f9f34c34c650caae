"""Ctrl-C, or a signal handler that raises, can stop the main thread at any call in the scheduler."""

from collections.abc import Iterable

from .._admission.gates import Site
from .._admission.recount import recount
from .._values.stats import State
from . import controls
from .job import Attempt, Job, Runner
from .requests import Request
from .scheduler import Scheduler
from .states import BLOCKED, CANCELLED, STARTING, WAITING


def repair_after_interrupt(
    now: float, scheduler: Scheduler, sites: Iterable[Site], ended: set[Attempt]
) -> None:
    """No ticket is ever without a place, so its state can be set afresh from where it is.

    `ended` has the attempts whose callable is over, and whose end is still to be reported.
    """
    admission = scheduler.admission
    jobs = scheduler.jobs
    scheduler.lifecycle.tell_admission(now)
    admission.sites.update(sites)
    waiting = recount(admission, now)
    for ticket in waiting:
        if isinstance(ticket, Job):
            ticket.state = WAITING
    for attempt in scheduler.attempts():
        if attempt.ticket.state is WAITING:
            attempt.ticket.state = STARTING
    _repair_blocked(scheduler)
    for grant in jobs.stalls.last_added.keys() - admission.granted.keys():
        del jobs.stalls.last_added[grant]

    for ticket in scheduler.unsettled():
        if ticket.task is not None and ticket.task.done():  # It keeps the outcome that it has.
            scheduler.owner_of(ticket).settle(now, ticket, CANCELLED, None)
    if scheduler.lifecycle.state is State.ABORTED:
        controls.abort(now, scheduler, "interrupted")
    _start_again(scheduler, ended)


def _repair_blocked(scheduler: Scheduler) -> None:
    jobs = scheduler.jobs
    for job, (room, _) in list(jobs.blocked.items()):
        if job.state is BLOCKED:
            job.site.tickets += 1
            continue
        del jobs.blocked[job]
        if room is not None:
            jobs.settle_latch(room)


def _start_again(scheduler: Scheduler, ended: set[Attempt]) -> None:
    """The last start may not have reached its runner or its caller."""
    admission = scheduler.admission
    attempts = [attempt for attempt in scheduler.attempts() if attempt not in ended]
    for site in list(admission.sites):
        if isinstance(site, Runner):
            site.restart([attempt for attempt in attempts if attempt.site is site])
        admission.retire_if_unused(site)
    for grant in list(admission.granted):
        request = grant.ticket
        if isinstance(request, Request) and request.task is not None:
            request.task._grant(grant)
