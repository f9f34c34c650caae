"""Keeps the time limits of tasks and requests from running out on waits that are the queue's own doing.

Tasks start ahead of their turn at a server, so that its limits can be found. The time that their requests
then wait for those limits is *excused*: it does not count against the task's `timeout`.
A `deadline` does count that time, and so does a caller's own limit, such as `asyncio.wait_for`.
"""

from heapq import nlargest
from typing import Any

from .._scheduling.admission import Admission
from .._scheduling.job import Attempt, Job
from .._scheduling.states import RUNNING

_TIME_NEEDED = 1.25  # Times what successes take. Under a deadline, those are only the quicker calls.
_MOVED_UP = 2  # For each call that is cut off, so that most of those sent have all their time.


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


def is_too_late(now: float, job: Job) -> bool:
    """Whether a request should leave its turn to another, as its deadline would cut it off."""
    line = job.line
    slots = job.record.slots
    if job.deadline_timer is None or slots is None or line is None or line.size() == 1:
        return False
    if line.parked_on is not None and line.parked_on.reason == "concurrency":
        return False  # Slots are added only while calls fill them.
    # If even a new request has too little time, the next in line would do no better.
    is_late: bool = job.deadline_timer[0] - now < _TIME_NEEDED * slots.usual < job.terms.deadline
    return is_late


def relieve_line(now: float, request: Job, admission: Admission) -> None:
    """The request has been cancelled in flight, perhaps by a time limit that only its caller knows.

    If the wait for a found limit took the time that it needed, those behind it will be cut off as well.
    With no success, that limit would never rise. So a few jobs that have only just come take its place.
    """
    call = request.record
    gate: Any = request.gates[0]
    if call.slots is None or now - call.began_at >= call.slots.usual or gate.paced_at < call.added_at:
        return
    call.slots.add_one_if_full()
    cut_off = request.outermost()
    fresh_since = (cut_off.queued_at + call.began_at) / 2
    lines = (line for line in admission.lines.values() if line.head.gates[0] is cut_off.gates[0])
    last = (job for line in lines for job in line.among_last(_MOVED_UP))
    as_urgent = (job for job in last if job.terms.priority == cut_off.terms.priority)
    fresh = (job for job in as_urgent if job.attempt is None and job.queued_at > fresh_since)
    for job in nlargest(_MOVED_UP, fresh, key=lambda job: job.number):
        admission.leave_line(job, job.line)
        job.take_place_of(cut_off)
        admission.line_up(now, job)
