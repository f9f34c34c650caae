"""How many tasks may run under an automatic cap, when they send their requests through the queue.

A task does not count against that cap while its request

1. is in flight, since its host decides how many of those there are;
2. backs off or lets others go first, or dead links would hold up the live ones;
3. waits at all, if tasks have keys, which have caps of their own; or
4. waits at a gate that is stuck, while another gate is being served.
"""

from collections import deque

from .gates import ServerGate
from .lane import Lane
from .parties import PartyGate
from .reporter import Reporter

MOST_STUCK_TASKS = 10_000
_SERVED_WITHIN = 60.0  # Seconds. A gate with no success for longer is not being served.
_SERVED_GATES = 8  # So many of the latest are looked at.


class TaskSlots:
    def __init__(self, tasks: Lane, requests: Lane, reporter: Reporter) -> None:
        self.most = 0.0  # How far the first three rules may raise the cap. 0 if the cap was given.
        self.stuck = 0  # Tasks with a request at a stuck gate.
        self._tasks = tasks
        self._requests = requests
        self._reporter = reporter
        self._served: deque[ServerGate] = deque(maxlen=_SERVED_GATES)

    def note_served(self, gate: ServerGate) -> None:
        if gate.stuck_tasks:
            gate.look_again()
        if gate not in self._served:
            self._served.append(gate)

    def count_stuck(self, now: float, gate: ServerGate) -> None:
        count = len(gate.callers) if _is_stuck(now, gate) else 0
        self.stuck += count - gate.stuck_tasks
        gate.stuck_tasks = count

    def for_scouts(self) -> float:
        """A scout may start beyond an automatic cap."""
        return max(self._tasks.slots, self.most)

    def update(self, now: float) -> None:
        if not self.most:
            return
        tasks = self._tasks
        requests = self._requests
        waiting = requests.waiting if len(tasks.keys.gates) > 1 else requests.backing_off + requests.suspects
        slots = max(tasks.cap, min(tasks.cap + requests.running + waiting, self.most))
        if self.stuck and self._is_another_served(now):
            slots = self._leave_out_stuck(slots)
        tasks.slots = slots

    def _is_another_served(self, now: float) -> bool:
        recent = (gate for gate in self._served if now - gate.served_at < _SERVED_WITHIN)
        return any(not _is_stuck(now, gate) or _has_another_endpoint(now, gate) for gate in recent)

    def _leave_out_stuck(self, slots: float) -> float:
        head = self._tasks.line.head()
        has_no_thread = head is not None and head.site.running >= head.site.slots
        if self.stuck >= MOST_STUCK_TASKS or (has_no_thread and 2 * self.stuck > self._tasks.running):
            self._reporter.too_many_stuck(self.stuck)
        return slots + min(self.stuck, MOST_STUCK_TASKS)


def _is_stuck(now: float, gate: ServerGate) -> bool:
    return gate.is_stuck(now) or (gate.outer is not None and gate.outer.is_stuck(now))


def _has_another_endpoint(now: float, gate: ServerGate) -> bool:
    if not isinstance(gate, PartyGate) or gate.outer.are_endpoints_one or gate.outer.is_held():
        return False
    return gate.has_another_endpoint(now)
