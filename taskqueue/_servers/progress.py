"""Says in the log why nothing has succeeded for a while. Such a job would otherwise look as if it hung."""

from typing import Any

from .._scheduling.keys import Keys
from .._scheduling.reporter import LONG_WAIT
from .._scheduling.scheduler import Scheduler
from .._scheduling.states import SETTLED
from .._time.clock import NEVER
from . import log
from .breaker import Breaker
from .gates import ServerGate
from .jobs import is_request


class ProgressWatch:
    """Attributes:
    served_at: When a call last succeeded.
    served_call_began_at: The latest start of any call that has succeeded.
    carries_all: Nothing is attached, so the queue waits for every host that its tasks call.
    """

    def __init__(self, scheduler: Scheduler, hosts: Keys) -> None:
        self.served_at = self.served_call_began_at = self._look_at = -NEVER
        self.carries_all = True
        self._scheduler = scheduler
        self._hosts = hosts

    def expect(self, now: float) -> None:
        """There is work, so look in a while whether any of it has succeeded."""
        if now > self._look_at:
            self._look_later(now + LONG_WAIT)

    def _look_later(self, when: float) -> None:
        self._look_at = when
        self._scheduler.expiries.set(when, self._look)

    def _look(self, now: float) -> None:
        scheduler = self._scheduler
        jobs = [attempt.job for attempt in scheduler.admission.attempts]
        if not (scheduler.admission.waiting or any(job.task for job in jobs)):
            return
        if self.served_at + LONG_WAIT > now:
            return self._look_later(self.served_at + LONG_WAIT)
        stats = scheduler.snapshots.of_queue(now)
        counts = f"{stats.running} running, {stats.waiting} waiting"
        if stats.limited_by == "outage":
            for gate in scheduler.all_gates():
                for backend in gate.server.all_backends() if isinstance(gate, ServerGate) else ():
                    self.tell_of_hold(now, gate, backend.breaker)
        elif stats.limited_by is None:
            log.tell_of_no_progress(scheduler.reporter, "slow calls", ["no call has ended well", counts])
        elif stats.limited_by != "paused":
            details = [scheduler.snapshots.describe_limit(stats), counts]
            if unread := sum(job.state is SETTLED and is_request(job) for job in jobs):
                details.append(f"{unread} slot(s) are held by responses that have not been read or closed")
            log.tell_of_no_progress(scheduler.reporter, stats.limited_by, details)

    def tell_of_hold(self, now: float, gate: Any, breaker: Breaker) -> None:
        advice = ""
        tasks = self._scheduler.gate
        is_gate_of_host = gate.holds_back is None
        if is_gate_of_host and tasks.waiting and tasks.running >= tasks.slots:
            advice += ". Its failing tasks have every slot, so no other item can be tried until patience ends"
        if self.carries_all and len(self._hosts.gates) > 1:
            advice += (
                ". Nothing is attached, so all hosts are waited for: attach only those that the job needs"
            )
        log.tell_of_hold(self._scheduler.reporter, gate, breaker, now, advice)
