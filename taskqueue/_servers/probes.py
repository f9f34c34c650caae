"""Chooses the job that should test a server in trouble, and brings it to the front of its line.

A *call* is an HTTP request, or a task in which no request was seen. After several calls fail in a row, the
server's circuit `Breaker` *holds* it: only one call at a time may go to it, as a *probe*. Whichever call is
first in line when a probe is due goes. So to choose a probe is to move it to the front.

An *item* is one of the user's inputs, for which a task is run. Bad items are often neighbours, and a *run* of
them looks just like an outage. Only an untried item from further on can tell the two apart. The *reach* is
how many places ahead in line that item is taken from, and `REACHES` lists the reaches that are tried in turn.
A request exists only once its task has started, so an untried request is got by starting a task early.

A `Job` is a task or a request. Its `record` is its `Call`, and its `attempt` is `None` until it is tried. For
a request, `outermost()` is the task that made it, if any. A job's first gate is that of its host or key.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from .._scheduling.admission import Admission
from .._scheduling.job import Job
from .._scheduling.line import Waitlist
from .._support.log import identity_of
from .account import LONG_STOP
from .backpressure import Backpressure
from .breaker import REACHES, Breaker
from .jobs import is_request


class Probes:
    """Attributes:
    suspected_run: The breaker whose latest hold may have been due to a run of bad items. It is cleared once
        the line has moved past that run.
    tasks_tried_past_wait: How many tasks in a row `look_past_wait` has tried to start early. The scheduler
        sets it to 0 when a task that has made requests succeeds.
    """

    def __init__(self, admission: Admission) -> None:
        self.suspected_run: Breaker | None = None
        self.tasks_tried_past_wait = 0
        self._admission = admission
        self._task_past_wait: Job | None = None  # The latest of those tasks.

    def choose(
        self, now: float, failed: Job, breaker: Breaker, is_last_try: bool, is_capped_out: bool
    ) -> None:
        """Choose the next probe, now that the job `failed` has failed at the server that `breaker` holds.

        `is_capped_out` says that other tasks wait for a slot, a thread or a budget that the task of `failed`
        is using. Another task can then start only once `failed` has had its last try (`is_last_try`).
        """
        hold = breaker.hold
        assert hold is not None
        # A failure to connect is never an item's fault, so the first in line will do as the probe. But if the
        # call is a request, tasks from further on are still of use, as they may call other hosts.
        if hold.cause.never_left and not is_request(failed):
            return
        self.suspected_run = breaker
        backend = failed.record.backend
        choice = breaker.next_probe()
        wants_task = is_last_try if is_capped_out else choice == "untried"
        reaches = breaker.reach(), breaker.reach(later=1)
        self._read_ahead(failed.outermost(), max(reaches))
        if wants_task and self.bring_task_forward(now, failed.outermost(), *reaches):
            return
        calls = ((job, job.record) for job in self._in_line_with(failed) if job.record)
        waiting = [job for job, it in calls if it.backend is backend]
        # Calls that have been told to wait will do only if no other could go sooner.
        waiting = [job for job in waiting if not job.record.account.is_stopped(job.record, now)] or waiting
        untried = [job for job in waiting if job.attempt is None and backend.may_probe(job.record)]
        tried = [job for job in waiting if job.attempt is not None]
        if choice == "untried" and untried:
            self.bring_forward(now, untried[min(breaker.reach(), len(untried) - 1)])
        elif tried and is_capped_out:
            # Slots come free only as calls fail for the last time, which takes a try. So the calls take
            # turns, and the one whose latest try is oldest goes next.
            self.bring_forward(now, min(tried, key=lambda job: job.record.began_at))
        elif tried:
            sign = -1 if choice == "most tried" else 1
            suspicions = {job: job.record.suspicion_for(hold.cause) for job in tried}
            # A call that has failed while others succeeded is probably bad, and so is chosen last.
            ranks = {
                job: (it.faults, breaker.is_suspect(it), sign * it.failures) for job, it in suspicions.items()
            }
            self.bring_forward(now, min(tried, key=ranks.__getitem__))

    def note_success(self, job: Job) -> None:
        """Stop suspecting a run of bad items once a job succeeds that was not brought forward."""
        call = job.record
        breaker: Breaker = call.backend.breaker
        if breaker is self.suspected_run and not (call.is_from_ahead or breaker.hold):
            self.suspected_run = None
            if (group := job.outermost().terms.group) is not None:
                group.look_ahead = 0

    def refill_slot(self, now: float, task: Job) -> None:
        """`task` was brought forward, has succeeded, and has given its slot back.

        If that is the only free slot, it goes to another task from further on, as the next in line is
        probably part of the run of bad items.
        """
        if self.suspected_run is not None and any(gate.running + 1 >= gate.ceiling for gate in task.gates):
            self.bring_task_forward(now, task, max(REACHES), 0)

    def look_past_wait(self, now: float, backpressure: Backpressure) -> bool:
        """Start a task from further on in line, to see whether it can get past a long wait.

        `backpressure` keeps tasks from starting (`held_back`) while many requests wait (`backlog`). If the
        server has told those requests to wait for long, a later task may still get through, as it may use
        another host or credential. Returns whether such a task was looked for, even if none was found.
        """
        request = next(iter(backpressure.backlog), None)
        line = next(filter(None, map(Waitlist.first, backpressure.held_back.values())), None)
        last = self._task_past_wait
        # The task that was chosen last has shown nothing yet if it is unfinished and has no request out.
        is_last_undecided = (
            last is not None and last.task is not None and not (last.record and last.record.requests)
        )
        if request is None or line is None or is_last_undecided or self.tasks_tried_past_wait >= len(REACHES):
            return False
        if request.record.account.stop_for(request.record).until < now + LONG_STOP:
            return False
        reach, next_reach, *_ = (*REACHES, 0)[self.tasks_tried_past_wait :]
        self._task_past_wait = self.bring_task_forward(now, line.head, reach, next_reach)
        self.tasks_tried_past_wait += 1
        return True

    def bring_task_forward(self, now: float, like: Job, reach: int, next_reach: int) -> Job | None:
        """Bring forward and return an untried task of the same key and function as `like`, if there is one.

        The task is up to `reach` places ahead. `next_reach` only tells a stream how far to read ahead.
        """
        self._read_ahead(like, max(reach, next_reach))
        if like.terms.is_block:
            return None
        gate: Any = like.gates[0]
        function = gate.call_of(like, now).endpoint
        alike = (job for job in self._in_line_with(like) if identity_of(job.fn) == function)
        nearest = list(islice((job for job in alike if job.attempt is None), reach + 1))
        if not nearest:
            return None
        # A task with a negative number was chosen before and has yet to start, so it keeps its turn.
        chosen = nearest[0] if nearest[0].number < 0 else nearest[-1]
        self.bring_forward(now, chosen)
        return chosen

    def bring_forward(self, now: float, job: Job) -> None:
        """Move a job to the front of its line, if it is in one, by giving it the lowest number yet.

        A job whose number is below 0 goes before any priority, and the lowest number goes first.
        """
        admission = self._admission
        line = job.line
        if line is not None:
            admission.leave_line(job, line)
            admission.last_number += 1
            job.number = -admission.last_number
            if job.terms.seniority:  # A nested job is ordered by its `seniority`, and not by its number.
                job.terms.seniority = job.number
            admission.line_up(now, job)

    def _read_ahead(self, task: Job, reach: int) -> None:
        """If the task belongs to a stream (its `group`), have the stream read `reach` items further ahead.

        A stream makes tasks of its input only a few items at a time, so the line would be too short.
        """
        group = task.terms.group
        if group is not None:
            group.look_ahead = reach + 1
            self._admission.around.reporter.after_unlock.append(group.wake)

    def _in_line_with(self, job: Job) -> Iterator[Job]:
        """The first few thousand jobs of each line that leads to the same server."""
        for line in self._admission.lines.values():
            if line.head.gates[0] is job.gates[0]:
                yield from islice(line, 4096)
