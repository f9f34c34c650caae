"""What the queue knows of the work that is still to come, at the moment when a call to a server has failed.

`patience.py` asks this to decide whether the call is retried, or fails, or the server is given up. Two things
matter there: how much work depends on the server, and whether the failing tasks keep untried work from
starting, which could show that the server is well.

A job's `gates` are the limits that it must pass, from those of its key to those of the whole queue. A `group`
is the jobs of one stream.
"""

from .._scheduling.job import Job
from .._scheduling.scheduler import Scheduler
from .._values.stats import State
from .hold import LONGEST_GAP
from .progress import ProgressWatch


class QueueOutlook:
    """The outlook from one job that has just failed: a request, or a task that counts as one call."""

    def __init__(self, scheduler: Scheduler, job: Job, now: float, progress: ProgressWatch) -> None:
        task = job.outermost()  # The task that has made the request, or else the job itself.
        self._scheduler = scheduler
        self._job = job
        self._task = task if task.gates[-1] is scheduler.gate else None  # A request may belong to none.
        self._now = now
        self._progress = progress

    def has_untried(self) -> bool:
        """Whether a task of the same key waits that has never started."""
        if self._task is None:
            return False
        gate = self._task.gates[0]
        lines = (line for line in self._scheduler.admission.lines.values() if line.head.gates[0] is gate)
        return any(job.attempt is None for line in lines for job in line)

    def is_input_blocked(self) -> bool:
        """Whether a stream has items that it has no room to read, or a `put` waits for room."""
        group = self._job.outermost().terms.group
        is_buffer_full = group is not None and group.has_unread() and not group.can_read_on()
        return is_buffer_full or bool(self._scheduler.blocked)

    def is_capped_out(self) -> bool:
        """Whether other tasks wait for a thread, a slot or a budget of which this task holds a part."""
        task = self._task
        if task is None or task is self._job:
            return False  # A task that is itself the call gives its slot back while it waits.
        is_full = task.runner.running >= task.runner.slots and task.runner.parked.first() is not None
        return is_full or any(gate.keeps_jobs_out() for gate in task.gates)

    def is_ending(self) -> bool:
        """Whether no more work will come before some of this has ended."""
        group = self._job.outermost().terms.group
        return self._scheduler.lifecycle.state is State.CLOSED if group is None else not group.can_read_on()

    def size(self) -> int:
        """How many items of the stream have started, or else how many jobs of the queue."""
        group = self._job.outermost().terms.group
        counters = (self._task or self._job).gates[-1].counters
        return group.begun if group else counters.started - counters.retried

    def is_rest_done(self, since: float) -> bool:
        """Whether the other servers have finished their part. This one has been failing `since` that time."""
        if self._now <= self._progress.served_at + LONGEST_GAP:
            return False  # Some call has succeeded lately.
        if self._progress.served_call_began_at > since:
            return True
        # No later call was served anywhere. So it may be the network, and much may depend on waiting.
        gate = self._scheduler.gate
        return gate.waiting + gate.running < self.size() / 10 and not self.is_input_blocked()
