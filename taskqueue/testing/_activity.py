"""What a queue has under way, so that the virtual clock can let that finish before it moves on."""

from collections.abc import Hashable

from .._engine.engine import Engine


def work_under_way(engine: Engine, skipped_loop: object) -> dict[Hashable, int | None]:
    """All of it other than on that loop, each with the id of its thread, if known. Call it under the lock."""
    admission = engine.scheduler.admission
    found: dict[Hashable, int | None] = {}
    runners = [it for it in admission.runners if it.running and (it.loop or engine) is not skipped_loop]
    if runners:
        # An attempt that waits for other work of the queue holds a slot, but is not at work.
        waiting = {
            it for wait, is_over in engine.waits.watched.items() if not is_over() for it in wait.attempts
        }
        if engine.scheduler.stalls.last_added or any(runner.runs_in_caller for runner in admission.runners):
            waiting.update(job.terms.parent for job in engine.scheduler.unsettled())
        for attempt in admission.attempts:
            if attempt.runner in runners and attempt not in waiting:
                found[attempt] = attempt.runner.thread_of(attempt)
    found |= {number: thread for number, (_, thread) in engine.lock.batches.copy().items()}
    return found | dict.fromkeys(engine.attempts.being_stored.copy())
