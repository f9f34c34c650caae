"""What a queue has under way, so that the virtual clock can let that finish before it moves on."""

from collections.abc import Hashable

from .._admission.gates import Site
from .._admission.ticket import Grant
from .._safety.blocking import BlockingWaits
from .._scheduling.job import Runner
from .._scheduling.requests import Request
from .._scheduling.scheduler import Scheduler
from .attempts import Attempts
from .lock import QueueLock


def work_under_way(
    lock: QueueLock, scheduler: Scheduler, attempts: Attempts, waits: BlockingWaits, skipped_loop: object
) -> list[tuple[Hashable, int | None]]:
    """All of it other than on that loop, each with the id of its thread, if known. Call it under the lock."""
    admission = scheduler.admission
    sites = [site for site in admission.sites if site.loop is None or site.loop is not skipped_loop]
    running: list[tuple[Grant, int | None]] = []
    for site in sites:
        running += site.activity() if isinstance(site, Runner) else []
    if any(site.running for site in sites):
        running += _requests_in_flight(scheduler, sites)
    waiting = _waiting_on_the_queue(scheduler, waits) if running else set()

    found: list[tuple[Hashable, int | None]] = []
    found += [(grant, thread) for grant, thread in running if not grant.is_over and grant not in waiting]
    found += [(number, thread) for number, (_, thread) in lock.batches.copy().items()]
    found += [(attempt, None) for attempt in attempts.being_stored.copy()]
    return found


def _requests_in_flight(scheduler: Scheduler, sites: list[Site]) -> list[tuple[Grant, int | None]]:
    found: list[tuple[Grant, int | None]] = []
    for grant in scheduler.admission.granted:
        request = grant.ticket
        if isinstance(request, Request) and grant.site in sites:
            found.append((grant, request.thread))
    return found


def _waiting_on_the_queue(scheduler: Scheduler, waits: BlockingWaits) -> set[Grant]:
    """These are not at work, though they hold a slot."""
    admission = scheduler.admission
    waiting: set[Grant] = {
        attempt for wait in waits.watched if not wait.is_over() for attempt in wait.attempts
    }
    if admission.loans.applicants or admission.requests.running or admission.requests.waiting:
        tickets = (*admission.waiting_tickets(), *(grant.ticket for grant in admission.granted))
        waiting.update(it.terms.parent for it in tickets if it.terms.parent and it.task)
    return waiting
