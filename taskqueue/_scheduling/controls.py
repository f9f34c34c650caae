"""Commands that act on many tickets, or on the queue as a whole."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from .._admission import failures
from .._admission.gates import Site, in_asking_order
from .._admission.ticket import Grant, Group, Promise, Ticket
from .._limits.cost import check_fit
from .._limits.interface import Limit
from .._limits.keys import KeyLimits
from .._values.stats import State
from . import snapshot
from .job import Job
from .lifecycle import FINAL, HALTED, Trigger
from .progress import watch_progress
from .requests import Request
from .scheduler import Scheduler
from .states import RAISED, RETURNED, TIMED_OUT_AND_ENDED

_LOOK_GAP = 2.0
_CLEAN_UP_SECONDS = 0.5  # What callables get to end in, once a shutdown has timed out.


@dataclass(frozen=True)
class QueueLimits:
    """The limits of a queue as a whole."""

    rates: tuple[Limit, ...]
    cap: int | Limit | None
    threads: int
    request_rates: tuple[Limit, ...]  # Besides those of `rates` that are not automatic.
    request_cap: int | Limit | None


def configure(scheduler: Scheduler, limits: QueueLimits) -> None:
    admission = scheduler.admission
    tasks, requests = admission.lanes
    tasks.configure(limits.rates, limits.cap)
    requests.configure(limits.request_rates, limits.request_cap)
    given_rates = {
        it: limit for it, limit in tasks.limiters.items() if it in tasks.given and not limit.is_cap
    }
    requests.asked = in_asking_order(given_rates | requests.limiters)
    is_cap_found = isinstance(limits.cap, Limit) and limits.cap.is_automatic
    admission.task_slots.most = requests.cap if is_cap_found else 0
    scheduler.jobs.threads.slots = limits.threads
    for site in admission.sites:
        site.unentered = 0.0  # That was in seconds of the old rate.
    admission.board.changed.update(dict.fromkeys(admission.sites))
    groups = {grant.ticket.terms.group for grant in admission.granted}
    scheduler.reporter.after_unlock += [group.wake for group in groups if group and group.wake]


def check_that_costs_fit(scheduler: Scheduler, rates: tuple[Limit, ...]) -> None:
    """Raises `ValueError` if a job that may yet have to start could never do so under these rates."""
    for ticket in scheduler.unsettled() if rates else ():
        if ticket.grant is None or ticket.grant.number <= ticket.terms.retry.times:
            check_fit(ticket.terms.cost, rates)


def cool_down(
    now: float,
    scheduler: Scheduler,
    seconds: float,
    key: Hashable,
    limits: KeyLimits | None,
    request_limits: KeyLimits | None,
) -> None:
    admission = scheduler.admission
    if scheduler.lifecycle.state in FINAL:
        return
    if limits is None:
        failures.cool(admission, now, None, seconds)
        return
    gate = admission.tasks.keys.gate_of(key, limits)
    gate.look_again()
    failures.cool(admission, now, gate, seconds)
    if request_limits is not None:  # It may be a host, which has yet to get its first request.
        host = admission.requests.keys.gate_of(key, request_limits)
        host.cool(now + seconds, now)
        host.look_again()
        admission.board.newly_shut[host] = None


def signal_of(grant: Grant, new: Promise) -> Promise:
    grant.signal = grant.signal or new
    if grant.stop_reason is not None and not grant.signal.done():
        grant.signal._settle(RETURNED, None)  # It is new, so it has no callbacks.
    return grant.signal


def watch_for_idle(now: float, scheduler: Scheduler, waiter: Promise, hears_failure: bool) -> None:
    failure = scheduler.lifecycle.failure
    if failure is not None and hears_failure:
        scheduler.jobs.settle_latch(waiter, RAISED, failure)
    else:
        scheduler.idle_waiters[waiter] = hears_failure


def settle_latch(scheduler: Scheduler, latch: Promise, status: int, value: object) -> None:
    """For one that may be waiting for the queue to be idle."""
    scheduler.jobs.settle_latch(latch, status, value)
    scheduler.idle_waiters.pop(latch, None)


def log_binding_limit(now: float, scheduler: Scheduler) -> None:
    """A limit that the user gave never changes, so nothing else would show in the log that it binds."""
    scheduler.next_look = now + _LOOK_GAP
    if scheduler.admission.holds is not None and (scheduler.waiting or scheduler.running):
        watch_progress(now, scheduler)
    if scheduler.waiting and (stats := snapshot.queue_stats(now, scheduler)).limited_by:
        details = snapshot.describe_limit(scheduler, stats)
        scheduler.reporter.limited(stats.limited_by, details, stats.waiting, stats.running, now)


def cancel_all(now: float, scheduler: Scheduler, jobs: Iterable[Job], reason: object) -> None:
    """All in one command, so that no freed slot starts another of them."""
    for job in jobs:
        scheduler.jobs.cancel(now, job, reason)


def stop_stream(now: float, scheduler: Scheduler, group: Group, reason: str) -> None:
    """What is running may finish, but is not retried."""
    group.stop_reason = group.stop_reason or reason
    for ticket in (*scheduler.jobs.blocked, *scheduler.admission.waiting_tickets()):
        scheduler.owner_of(ticket).cancel_if_stream_stopped(now, ticket)


def drop_all(
    now: float,
    scheduler: Scheduler,
    tickets: list[Ticket],
    reason: object,
    why: str | None,
    *,
    interrupt: bool = True,
) -> None:
    """Fired tasks have no future to show that they were dropped, so with `why` the log counts them."""
    if why is not None:
        fired = sum(ticket.terms.is_fired and ticket.task is not None for ticket in tickets)
        scheduler.reporter.dropped(fired, why)
    for ticket in tickets:
        scheduler.owner_of(ticket).drop(now, ticket, reason, interrupt=interrupt)


def shut_down(now: float, scheduler: Scheduler, cancel_waiting: bool, *, is_logged: bool = False) -> None:
    lifecycle = scheduler.lifecycle
    lifecycle.change(now, "shutdown")
    if cancel_waiting:
        lifecycle.allows_follow_ups = False
        lifecycle.allows_retries = False
    _turn_away_blocked(now, scheduler)
    if cancel_waiting:
        retrying = [grant.ticket for grant in scheduler.admission.granted if grant.is_retried]
        tickets = retrying + scheduler.admission.waiting_tickets()
        drop_all(now, scheduler, tickets, None, None if is_logged else "of cancel_futures=True")


def abort(now: float, scheduler: Scheduler, reason: object, *, is_logged: bool = False) -> None:
    scheduler.lifecycle.change(now, "abort")
    if scheduler.lifecycle.failure is None:
        _turn_away_blocked(now, scheduler)
        drop_all(now, scheduler, scheduler.unsettled(), reason, None if is_logged else "it was aborted")


def abort_for_ctrl_c(now: float, scheduler: Scheduler) -> None:
    scheduler.reporter.dropped(scheduler.admission.tasks.waiting, "of Ctrl-C")
    abort(now, scheduler, "interrupted", is_logged=True)


def abort_unless_idle_within(now: float, scheduler: Scheduler, seconds: float, idle: Promise) -> None:
    def abort_the_rest(now: float) -> None:
        if not idle.done():
            unfinished = sum(ticket.terms.parent is None for ticket in scheduler.unsettled())
            scheduler.reporter.dropped(unfinished, f"its shutdown timed out after {seconds:g} s")
            abort(now, scheduler, "the shutdown timed out", is_logged=True)
            scheduler.expiries.set(now + _CLEAN_UP_SECONDS, stop_waiting)

    def stop_waiting(now: float) -> None:
        settle_latch(scheduler, idle, RETURNED, False)

    scheduler.expiries.set(now + seconds, abort_the_rest)


def let_go(now: float, scheduler: Scheduler, why: str, allows_follow_ups: bool = True) -> None:
    """Nobody will call this queue again. Work that is going on finishes; held work never could."""
    lifecycle = scheduler.lifecycle
    is_halted = lifecycle.state in HALTED
    lifecycle.allows_follow_ups &= allows_follow_ups
    if lifecycle.state is not State.CLOSED:
        lifecycle.closed_because = why
    if is_halted:
        scheduler.reporter.dropped(scheduler.waiting, f"it is {lifecycle.state} and {why}")
    shut_down(now, scheduler, is_halted, is_logged=True)


def begin_as(now: float, scheduler: Scheduler, trigger: Trigger, failure: BaseException | None) -> None:
    """Put a forked child's new queue in the state that its parent's was in."""
    scheduler.lifecycle.change(now, trigger)
    scheduler.lifecycle.failure = failure


def tickets_of(scheduler: Scheduler, site: Site) -> list[Ticket]:
    """The unsettled tickets that need this site."""

    def needs_site(ticket: Ticket) -> bool:
        if isinstance(ticket, Job) and ticket.terms.is_call and ticket.state is TIMED_OUT_AND_ENDED:
            return False  # It has left its block.
        grant = ticket.grant
        return ticket.site is site or (grant is not None and not grant.is_over and grant.site is site)

    return list(filter(needs_site, scheduler.unsettled()))


def release_requests(now: float, scheduler: Scheduler, site: Site) -> None:
    """Their event loop will never run again."""
    for grant in list(scheduler.admission.granted):
        if grant.site is site and isinstance(grant.ticket, Request):
            scheduler.requests.release(now, grant.ticket, grant)


def _turn_away_blocked(now: float, scheduler: Scheduler) -> None:
    jobs = scheduler.jobs
    for job, (room, is_follow_up) in list(jobs.blocked.items()):
        if error := scheduler.lifecycle.closed_error(job, is_follow_up):
            if room is not None:
                jobs.settle_latch(room, value=False)  # Which tells its `put` to raise.
            jobs.settle(now, job, RAISED, error, is_logged=True)
