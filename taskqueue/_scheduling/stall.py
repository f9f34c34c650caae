"""Notices when running tasks have added work that cannot start, and nothing moves.

The tasks may be waiting for that work, which would be a deadlock, or they may just be slow. An `await` gives
no way to tell, so under a concurrency cap that the user gave, this module only logs an error. But an
*automatic* cap, whose size the queue chooses, must not bring about a deadlock. If one is full and has let
nothing start for a while, the tasks in it that may be waiting are *excused*: they stop counting against it
until they end. The freed slots go first to the jobs that those tasks have added and that somebody is waiting
for, because any other task might only take a slot and then wait as well.

A `Job` is a piece of work, and an `Attempt` is one run of it. A `Gate` holds the cap of the queue or of one
key. `job.line` is the line in which a job waits to start, or `None` if it is in none.

A *follow-up* is a task that a running task has added, and whose future it has been given. A *nested call* is
one that a running task makes through `wrap` or `slot`. Only a nested call has a `terms.parent`.
"""

from collections.abc import Callable, Collection
from functools import partial

from .._time.timers import Timers
from .admission import Admission
from .deadlock import Wait, WaitGraph
from .gates import Gate
from .job import Attempt, Job
from .states import WAITING

STALL_SECONDS = 5.0
# A start counts as movement for a little less, so that those which one check allows are old at the next.
_RECENT = 0.9 * STALL_SECONDS


class StallWatch:
    def __init__(
        self, admission: Admission, blocked: Collection[Job], timers: Timers[Callable[[float], None]]
    ) -> None:
        """`blocked` has the jobs that cannot be added yet, as the queue is at its `max_size`."""
        self.last_added: dict[Attempt, Job] = {}  # For each running attempt that has added any job.
        self._follow_ups: dict[Attempt, list[Job]] = {}  # By the attempt that holds their futures.
        self._admission = admission
        self._blocked = blocked
        self._timers = timers
        self._is_timer_set = False

    def note_add(self, now: float, attempt: Attempt, job: Job) -> None:
        self.last_added[attempt] = job
        # A task added by `fire` gives its adder no future to wait for, so it is not listed as a follow-up.
        if job.terms.parent is None and not job.terms.is_fired:
            self._follow_ups.setdefault(attempt, []).append(job)
        self._look_later(now)

    def note_release(self, now: float, attempt: Attempt) -> None:
        """Forget an attempt that has given its slot back, and undo any room that excusing it has made."""
        self.last_added.pop(attempt, None)
        self._follow_ups.pop(attempt, None)
        if attempt.is_excused:
            attempt.is_excused = False
            self._admission.excuse(attempt.job, -1)
        if self.last_added:
            self._look_later(now)

    def attempts_to_excuse(self, moving: Collection[Gate] = ()) -> list[Attempt]:
        """The attempts that may be waiting for a job they added, and hold a slot of a full automatic cap.

        The gates in `moving` have let a job start lately, so they do not count as full.
        """
        # A gate's `slots` is how many jobs may run now, and its `ceiling` is how far excusing can raise that.
        # Only an automatic cap has a `ceiling` above its `slots`.
        return [
            attempt
            for attempt in self.last_added
            if not attempt.is_excused and self._may_be_waiting(attempt)
            if any(it.slots <= it.running < it.ceiling and it not in moving for it in attempt.job.gates)
        ]

    def _may_be_waiting(self, attempt: Attempt) -> bool:
        """Whether the attempt has added a follow-up, or its latest nested call is still in line.

        A nested call that has started does not count, because the task is then working and not waiting.
        """
        job = self.last_added[attempt]
        return attempt in self._follow_ups or (job.terms.parent is not None and job.line is not None)

    def _is_stalled(self) -> bool:
        """Whether it would be a deadlock if each attempt were waiting for the job that it added last."""
        waits = [Wait(goal=partial(list, [job]), attempts=[it]) for it, job in self.last_added.items()]
        graph = WaitGraph(self._admission, self._blocked, waits, trusts_timers=False)
        return any(map(graph.is_deadlocked, waits))

    def _look_later(self, now: float) -> None:
        if not self._is_timer_set:
            self._is_timer_set = True
            self._timers.set(now + STALL_SECONDS, partial(self._look, self._progress()))

    def _progress(self) -> tuple[int, int]:
        """How many attempts have started so far, and how many are running."""
        return self._admission.last_serial, len(self._admission.attempts)

    def _look(self, earlier_progress: tuple[int, int], now: float) -> None:
        """When the timer rings: log a stall if nothing has moved, and excuse attempts that may be stuck."""
        self._is_timer_set = False
        if not self.last_added:
            return
        # A job that waits and is in no line is waiting out the delay before a retry.
        is_any_backing_off = any(it.state is WAITING and it.line is None for it in self.last_added.values())
        if earlier_progress != self._progress() or is_any_backing_off or self.attempts_to_excuse():
            self._look_later(now)
        elif self._is_stalled():
            names = [attempt.job.name() for attempt in self.last_added]
            self._admission.around.reporter.stalled(names, STALL_SECONDS)
        recent = (attempt for attempt in self._admission.attempts if attempt.entered_at > now - _RECENT)
        stalled = self.attempts_to_excuse(moving={gate for it in recent for gate in it.job.gates})
        for attempt in stalled:
            attempt.is_excused = True
            self._admission.excuse(attempt.job, 1)
        for jobs in self._follow_ups.values():
            # Drop finished jobs, which have no `task`, or the list would grow for as long as its task adds.
            jobs[:] = (job for job in jobs if job.task is not None)
        if stalled:
            self._bring_follow_ups_forward(now)

    def _bring_follow_ups_forward(self, now: float) -> None:
        """Give each awaited follow-up of an excused attempt the place in line that its adder had.

        A job with a `seniority` has taken another job's place already, so it is not moved again.
        """
        excused = ((adder, jobs) for adder, jobs in self._follow_ups.items() if adder.is_excused)
        in_own_place = ((adder, job) for adder, jobs in excused for job in jobs if not job.terms.seniority)
        moved = []
        for adder, job in in_own_place:
            if job.line is not None and job.task is not None and job.task._is_awaited():
                self._admission.leave_line(job, job.line)
                job.take_place_of(adder.job)
                moved.append(job)
        # A line is rebuilt when a job that has left it returns. All jobs leave first, so one rebuild will do.
        for job in moved:
            self._admission.line_up(now, job)
