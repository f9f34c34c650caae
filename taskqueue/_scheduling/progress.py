"""A job that makes no progress looks like a hang, so the log says why, once for each cause."""

from functools import partial

from .._admission.gates import ServerGate
from .._admission.health import HELD
from . import snapshot
from .scheduler import Scheduler

NO_PROGRESS_FOR = 10.0


def watch_progress(now: float, scheduler: Scheduler) -> None:
    """There is work. Look in a while whether any of it has succeeded, unless a look is planned."""
    if now > scheduler.progress_look_at:
        _look_at(scheduler, now + NO_PROGRESS_FOR)


def _look_at(scheduler: Scheduler, when: float) -> None:
    scheduler.progress_look_at = when
    scheduler.expiries.set(when, partial(_look, scheduler))


def _look(scheduler: Scheduler, now: float) -> None:
    is_unsettled = scheduler.waiting or any(grant.ticket.task for grant in scheduler.admission.granted)
    scheduler.progress_look_at = now
    if not is_unsettled:
        return
    due = max(lane.served_at for lane in scheduler.admission.lanes) + NO_PROGRESS_FOR
    if due > now:
        _look_at(scheduler, due)
        return
    stats = snapshot.queue_stats(now, scheduler)
    if stats.limited_by == "outage":
        for gate in scheduler.admission.key_gates():
            if isinstance(gate, ServerGate) and gate.health.state is HELD:
                scheduler.reporter.warn_of_hold(gate, now)
    if stats.limited_by in ("paused", "outage"):
        return
    counts = f"{stats.running} running, {stats.waiting} waiting"
    if stats.limited_by is None:
        scheduler.reporter.no_progress("slow calls", f"no call has ended well; {counts}", NO_PROGRESS_FOR)
    else:
        details = f"{snapshot.describe_limit(scheduler, stats)}; {counts}"
        scheduler.reporter.no_progress(stats.limited_by, details, NO_PROGRESS_FOR)
