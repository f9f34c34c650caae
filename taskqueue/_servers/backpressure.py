"""When is another task of use, if tasks send their requests through the queue?

A task's requests wait at their servers, and not at the queue's own gate. So that gate alone would start tasks
far faster than servers take their requests, and the tasks would pile up and run out of time. Two rules
prevent that:

1. Tasks hold back while many requests of their function wait, unless they have a higher priority than those.
   A request stops counting once a task that started after its own has made a request and succeeded. That
   shows that not all work needs what it waits for, so a stuck host or credential holds up no other.
   The tasks of a key also hold back while `BACKLOG` more of its requests wait than it has tasks at work.
2. In return, a task does not count against an automatic cap while it has a request under way. Its server
   decides how many of those there may be. The scheduler sees to this rule, and this file to the first.
"""

from itertools import islice

from .._scheduling.admission import Admission
from .._scheduling.job import Attempt, Job
from .._scheduling.line import Waitlist
from .._support.log import identity_of
from .gates import RequestGate, ServerGate

BACKLOG = 10  # So many requests may always wait.
# One more may wait for every so many in flight. Each then waits for only part of a call's duration, which
# matters to a task that has a time limit of its own.
_IN_FLIGHT_FOR_EACH = 4


class Backpressure:
    def __init__(self, admission: Admission, requests: RequestGate) -> None:
        self.held_back: dict[int, Waitlist] = {}  # By function: the tasks that wait for a shorter backlog.
        self.backlog: dict[Job, int] = {}  # The requests that count, each with its task's place among starts.
        self._waiting_for_key: dict[Job, ServerGate] = {}  # The requests of tasks that have a key.
        self._newest_success = 0  # The place among starts of the newest task to have succeeded.
        self._admission = admission
        self._requests = requests

    def holds_back(self, task: Job) -> Waitlist | None:
        """Where a task must wait, if it would be of no use now."""
        if task.terms.parent is not None or task.number < 0:
            return None  # It is part of work that has begun, or was moved to the front to test a server.
        most = BACKLOG + self._requests.running // _IN_FLIGHT_FOR_EACH
        gate = task.gates[0]  # That of its key.
        assert isinstance(gate, ServerGate)
        at_work = gate.running - gate.backlog
        if gate.backlog >= BACKLOG + at_work:
            return gate.held_back
        if len(self.backlog) < most:
            return None
        function = identity_of(task.fn)
        alike = (request for request in self.backlog if _may_be_from(request, function))
        as_urgent = (request for request in alike if request.terms.priority >= task.terms.priority)
        is_full = next(islice(as_urgent, most - 1, None), None)
        return self.held_back.setdefault(function, Waitlist()) if is_full else None

    def note_waiting(self, request: Job, task: Attempt | None) -> None:
        serial = task.serial if task else self._admission.last_serial
        if serial >= self._newest_success:
            self.backlog[request] = serial
        if task is not None and task.job.terms.key is not None:
            gate = task.job.gates[0]
            assert isinstance(gate, ServerGate)
            self._waiting_for_key[request] = gate
            gate.backlog += 1

    def note_done_waiting(self, request: Job) -> None:
        self.backlog.pop(request, None)
        if self.held_back:
            self._wake_tasks()
        if gate := self._waiting_for_key.pop(request, None):
            gate.backlog -= 1
            self._admission.unpark(gate.held_back)

    def note_success(self, task: Attempt) -> None:
        """A task that has made a request has succeeded."""
        if task.serial > self._newest_success:
            self._newest_success = task.serial
            self.backlog = {
                request: serial for request, serial in self.backlog.items() if serial > task.serial
            }
            self._wake_tasks()

    def _wake_tasks(self) -> None:
        self.held_back = {function: it for function, it in self.held_back.items() if it.first()}
        for waitlist in self.held_back.values():
            self._admission.unpark(waitlist)


def _may_be_from(request: Job, function: int) -> bool:
    """A request of no task may come from a thread that any task has started."""
    task: Attempt | None = request.record.task
    return task is None or identity_of(task.job.fn) == function
