"""Keeps the time limits of tasks and requests from running out on waits that are the queue's own doing.

Tasks start ahead of their turn at a server, so that its limits can be found. The time that their requests
then wait for those limits is *excused*: it does not count against the task's `timeout`.
A `deadline` includes every wait, so a request that could no longer meet its own is not sent.
"""

from typing import Any

from .._scheduling.job import Attempt, Job
from .._scheduling.states import RUNNING

_TIME_NEEDED = 1.25  # Times what successes take. Under a deadline, those are only the quicker calls.


def excuse_wait(now: float, task: Attempt, request: Job) -> float | None:
    """The request is about to be sent for the first time. Returns when the task times out, if that moves."""
    notes = task.job.record
    if notes.unsent is request:
        notes.unsent = None
    added_at = request.record.added_at
    gate: Any = request.gates[0]
    timeout = task.job.terms.timeout
    if not timeout or gate.paced_at < added_at or task.job.state is not RUNNING or task.is_over:
        return None
    # Other requests of the task may have waited at the same time.
    excused: float = notes.time_excused + now - max(added_at, notes.excused_at)
    notes.time_excused = excused
    notes.excused_at = now
    return task.entered_at + timeout + excused


def postponed_timeout(now: float, task: Attempt) -> float | None:
    """The task's timeout is due. Returns a later time if its request is in the middle of an excused wait."""
    request = task.job.record.unsent
    timeout = task.job.terms.timeout
    if timeout and request and request.gates[0].is_pacing(request, moving_since=now - timeout):
        return now + timeout
    return None


def is_too_late(job: Job, time_left: float) -> bool:
    """Whether a request should leave its turn to another that waits, as it would be cut off in flight.

    Otherwise, once the line is long, every request is sent too late, and no success ever raises the limits.
    """
    slots = job.record.slots
    has_rival = job.line is not None and job.line.size() > 1
    return has_rival and slots is not None and time_left < _TIME_NEEDED * slots.usual
