"""Finishing an action that Ctrl-C, or a signal handler that raised, stopped halfway. Under the lock."""

from typing import TYPE_CHECKING

from .. import _controls as controls
from .._scheduling.recount import recount
from .._stats import State
from .._task import CANCELLED

if TYPE_CHECKING:
    from .._engine import Engine


def mend(engine: "Engine") -> None:
    core = engine.core
    engine.pool.wake_all()  # A `notify` that was cut short would swallow the next one.
    recount(core, engine.now)
    for attempt in list(core.running):
        if attempt.ended and not attempt.judging:
            engine.settle(attempt.job, CANCELLED, "interrupted")
            if not attempt.concluded:
                engine.conclude(attempt, None, None)
            engine.vacate(attempt)
        elif attempt.runner is core.threads and attempt.thread is None and attempt not in engine.pool.ready:
            engine.pool.ready.append(attempt)
    if core.state is State.ABORTED:
        controls.abort(engine, "interrupted")
    for host in list(engine.hosts.all):
        host.jobs -= {job for job in host.jobs if job.future is None and job.place is None}
        if not host.jobs:
            engine.hosts.dismiss(host)
        host.relaunch([attempt for attempt in core.running if attempt.runner is host.gate])
    engine.after()
