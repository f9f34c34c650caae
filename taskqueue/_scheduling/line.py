"""Where jobs wait.

Jobs that must pass the same gates stand in one `Line`. Only the first of a line is ever looked at, since what
stops it would stop the others too. If a gate stops it, the whole line is *parked* on that gate's `Waitlist`.
So a shut gate costs nothing however many jobs wait behind it, and it holds up no line that does not need it.

A higher priority goes first, and then the lower number. A nested job stands where the job around it stood, so
work that has begun goes before newer work. A number below 0 goes before any priority.
"""

from collections import deque
from collections.abc import Hashable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count, islice
from typing import Any, TypeAlias

from .._time.clock import NEVER
from .._time.timers import Timer
from .._values.stats import Reason

# This file needs only a job's `terms`, `number` and `line`, and `job.py` imports it.
Job: TypeAlias = Any
Rank: TypeAlias = tuple[float, int, int]  # Lower goes first.

_tie_breakers = count()
_NO_JOBS: deque[Job] = deque(maxlen=0)


def rank_of(job: Job) -> Rank:
    terms = job.terms
    place = terms.seniority or job.number
    return -terms.priority if place > 0 else -NEVER, place, job.number


class Line:
    """A deque for ordinary arrivals, and a heap for those that have a priority or return to an old place.

    A job is in the line while its `line` says so. One that leaves from the middle leaves a gap. The gaps are
    swept once they outnumber the jobs, so any order of leaving takes linear time. They are also swept when
    such a job comes back, or it would stand in its old place as well.

    Even an empty deque takes 700 bytes, and each of a million keys may have a line of one job. So a job that
    finds the line empty goes in the heap too, and the deque is made for the second.
    """

    __slots__ = ("_gaps", "_ordinary", "_ranked", "entry", "head", "held_back", "key", "parked_on")

    def __init__(self, key: Hashable) -> None:
        self.key = key  # What its jobs have in common.
        self.head: Job = None  # The job that goes next.
        self.entry: list[Any] = [None, None, None]  # Its item in the heap of the waitlist that it is on.
        self.parked_on: Waitlist | None = None  # Where it was last parked, unless it has moved on since.
        self.held_back = 0  # How many of its jobs their stream has been told to count as held back.
        self._ordinary = _NO_JOBS
        self._ranked: list[tuple[Rank, Job]] = []
        self._gaps: dict[Job, None] = {}

    def push(self, job: Job) -> None:
        if job in self._gaps:
            self.sweep()
        ordinary = self._ordinary
        terms = job.terms
        if (
            self.head is None
            or terms.priority
            or terms.seniority
            or job.number < 0
            or (ordinary and job.number < ordinary[-1].number)
        ):
            heappush(self._ranked, (rank_of(job), job))
        elif ordinary:
            ordinary.append(job)
        else:
            self._ordinary = deque([job])
        job.line = self
        self._find_head()

    def push_if_like_last(self, job: Job) -> bool:
        """For a new job. If it is just like the last one, it belongs right behind that."""
        ordinary = self._ordinary
        if not (ordinary and ordinary[-1].terms is job.terms and ordinary[-1].runner is job.runner):
            return False
        job.line = self
        ordinary.append(job)
        return True

    def remove(self, job: Job) -> None:
        job.line = None
        ordinary = self._ordinary
        if ordinary and ordinary[0] is job:
            ordinary.popleft()
        elif self._ranked and self._ranked[0][1] is job:
            heappop(self._ranked)
        else:
            self._gaps[job] = None
            if len(self._gaps) > self.size():
                return self.sweep()
        if self._gaps or self._ranked:
            self._find_head()
        else:
            self.head = ordinary[0] if ordinary else None

    def _find_head(self) -> None:
        ordinary = self._ordinary
        ranked = self._ranked
        while ordinary and ordinary[0].line is not self:
            self._gaps.pop(ordinary.popleft(), None)
        while ranked and ranked[0][1].line is not self:
            self._gaps.pop(heappop(ranked)[1], None)
        if ranked and not (ordinary and rank_of(ordinary[0]) < ranked[0][0]):
            self.head = ranked[0][1]
        else:
            self.head = ordinary[0] if ordinary else None

    def leave_waitlist(self) -> None:
        self.entry[2] = None  # To blank an item of a heap is cheaper than to remove it.

    def size(self) -> int:
        return len(self._ordinary) + len(self._ranked) - len(self._gaps)

    def __iter__(self) -> Iterator[Job]:
        """Roughly from the front."""
        yield from (job for _, job in self._ranked if job.line is self)
        yield from (job for job in self._ordinary if job.line is self)

    def among_last(self, most: int) -> Iterator[Job]:
        """Jobs that include the last so many to arrive. It spares a search of all the ordinary ones."""
        yield from islice((job for job in reversed(self._ordinary) if job.line is self), most)
        yield from (job for _, job in self._ranked if job.line is self)

    def sweep(self) -> None:
        self._ordinary = deque(job for job in self._ordinary if job.line is self)
        ranked = [row for row in self._ranked if row[1].line is self]
        heapify(ranked)
        self._ranked = ranked
        self._gaps.clear()
        self._find_head()


class Waitlist:
    """Lines that wait for the same thing, in the order of their first jobs. A line is on one at a time.

    Attributes:
        heap: Its items are `[rank, tie breaker, line]`. A line that leaves blanks its item.
        reason: What they wait for, as `Stats.limited_by` calls it.
        opens_at: When to ask again, or `NEVER` if time alone will not help.
        timer: The timer that has been set for that.
        is_for_key: Only the jobs of one key wait here, so a stream should read on past them.
    """

    __slots__ = ("heap", "is_for_key", "opens_at", "reason", "timer")

    def __init__(self, is_for_key: bool = False) -> None:
        self.heap: list[list[Any]] = []
        self.reason: Reason = "concurrency"
        self.opens_at = NEVER
        self.timer: Timer | None = None
        self.is_for_key = is_for_key

    def until(self, when: float, reason: Reason) -> "Waitlist":
        """For a gate to answer with: "wait here, until then, for this reason"."""
        self.opens_at = when
        self.reason = reason
        return self

    def push(self, line: Line, head: Job) -> None:
        line.entry[2] = None
        line.entry = entry = [rank_of(head), next(_tie_breakers), line]
        heappush(self.heap, entry)

    def first(self) -> Line | None:
        heap = self.heap
        while heap and heap[0][2] is None:
            heappop(heap)
        return heap[0][2] if heap else None

    def is_ahead_of(self, job: Job) -> bool:
        return self.first() not in (None, job.line) and self.heap[0][0] < rank_of(job)
