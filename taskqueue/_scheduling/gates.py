"""Gates hold back some jobs without holding up the rest.

A job that reaches the head of the line but finds its own gate shut is *parked* there. Whenever
the gate may have opened, its best parked job goes back to the line with its old ticket. So order
is kept, and a shut gate costs nothing however many jobs wait behind it.
"""

from collections.abc import Hashable

from .._clock import NEVER
from .._limits.interface import MeterOwner
from .._limits.keys import KeyLimits
from .job import Job
from .line import Line, outranks
from .throttle import Throttle
from .timers import Booking, Timetable


class Gate:
    __slots__ = ("parked", "running", "slots")

    def __init__(self, slots: float) -> None:
        self.slots = slots
        self.running = 0
        self.parked: Line[Job] | None = None  # Most gates never need one.

    def park(self, job: Job) -> None:
        if self.parked is None:
            self.parked = Line()
        self.parked.push(job)

    def send_back(self, line: Line[Job]) -> None:
        if self.parked is None:
            return
        job = self.parked.head()
        if job is None:
            self.parked = None
        else:
            line.push(job)
            self.parked.remove(job)

    def members(self) -> list[Job]:
        return self.parked.members() if self.parked else []


class RunnerGate(Gate):
    """In front of the thread pool, or of one event loop."""

    __slots__ = ()


class KeyGate(Gate):
    """In front of one key. `jobs` counts the key's jobs, wherever they are."""

    __slots__ = ("booking", "jobs", "limits", "name", "throttle")

    def __init__(self, name: Hashable, limits: KeyLimits, owner: MeterOwner) -> None:
        super().__init__(limits.concurrency or NEVER)
        self.name = name
        self.limits = limits
        self.throttle = Throttle(limits.rate, owner)
        self.jobs = 0
        self.booking: Booking | None = None

    def ready_at(self, job: Job, now: float) -> float:
        if self.running >= self.slots or self.throttle.is_stalled(job.runner):
            return NEVER
        first = self.parked.head() if self.parked else None
        if first is not None and outranks(first, job):
            return NEVER  # A cheap job must not slip past a costly one.
        return self.throttle.ready_at(job.terms.cost, now)


class Keys:
    """The gates of the keys in use. A key is forgotten once a new gate would do as well."""

    def __init__(self, owner: MeterOwner) -> None:
        self.gates: dict[Hashable, KeyGate] = {}
        self.reviews: Timetable[KeyGate] = Timetable()
        self._owner = owner
        self._forgotten = 0

    def gate(self, name: Hashable, limits: KeyLimits) -> KeyGate:
        gate = self.gates.get(name)
        if gate is None:
            gate = self.gates[name] = KeyGate(name, limits, self._owner)
        return gate

    def review(self, gate: KeyGate, line: Line[Job], now: float, quiet_until: float) -> None:
        """Something changed for this key. No rate is decided before `quiet_until`."""
        decision = max(gate.throttle.next_decision(), quiet_until)
        if decision <= now:
            gate.throttle.decide(now, has_work=gate.jobs > gate.running)
            decision = NEVER
        gate.send_back(line)
        if gate.jobs or decision < NEVER:
            self.review_by(gate, decision)
        elif (quiet := gate.throttle.quiet_at()) > now:
            self.review_by(gate, quiet)
        else:
            self._forget(gate)

    def review_by(self, gate: KeyGate, when: float) -> None:
        if when == NEVER or (gate.booking is not None and gate.booking[0] <= when):
            return
        self._unbook(gate)
        gate.booking = self.reviews.book(when, gate)

    def _unbook(self, gate: KeyGate) -> None:
        if gate.booking is not None:
            self.reviews.cancel(gate.booking)
            gate.booking = None

    def _forget(self, gate: KeyGate) -> None:
        self._unbook(gate)
        gate.throttle.close()
        self.gates.pop(gate.name, None)
        self._forgotten += 1
        if self._forgotten > 4 * len(self.gates):
            self.gates, self._forgotten = dict(self.gates), 0  # A dict never shrinks by itself.
