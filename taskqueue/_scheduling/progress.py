"""A job that makes no progress looks like a hang, so the log says why, once for each cause."""

from functools import partial

from .._time.clock import NEVER
from . import snapshot
from .scheduler import Scheduler

NO_PROGRESS_FOR = 10.0


def watch_progress(now: float, scheduler: Scheduler) -> None:
    """There is work. Look in a while whether any of it has succeeded, unless a look is planned."""
    if now > scheduler.progress_look_at:
        scheduler.progress_look_at = now + NO_PROGRESS_FOR
        scheduler.expiries.set(scheduler.progress_look_at, partial(_look, scheduler, _successes(scheduler)))


def _successes(scheduler: Scheduler) -> int:
    return sum(lane.counters.succeeded for lane in scheduler.admission.lanes)


def _look(scheduler: Scheduler, successes: int, now: float) -> None:
    is_unsettled = scheduler.waiting or any(grant.ticket.task for grant in scheduler.admission.granted)
    scheduler.progress_look_at = now
    if not is_unsettled:
        return
    if successes != _successes(scheduler):
        scheduler.progress_look_at = -NEVER
        watch_progress(now, scheduler)
        return
    stats = snapshot.queue_stats(now, scheduler)
    if stats.limited_by in ("paused", "outage"):
        return  # The program has asked for the one, and a hold tells of itself.
    counts = f"{stats.running} running, {stats.waiting} waiting"
    if stats.limited_by is None:
        scheduler.reporter.no_progress("slow calls", f"no call has ended well; {counts}", NO_PROGRESS_FOR)
    else:
        details = f"{snapshot.describe_limit(scheduler, stats)}; {counts}"
        scheduler.reporter.no_progress(stats.limited_by, details, NO_PROGRESS_FOR)
