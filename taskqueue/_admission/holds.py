"""A held server, as admission meets it: who may pass, who probes, and what becomes of those that wait."""

from .._support.log import identity_of
from .._time.clock import NEVER
from .._values.outcome import Kind, Outcome
from . import probes
from .gates import KeyGate, ServerGate
from .health import GIVEN_UP, HEALTHY, HELD
from .lane import Lane
from .parking import Parking
from .patience import Patience, Work
from .reporter import Reporter
from .strays import KeylessGate
from .ticket import Grant, Ticket

REJECTIONS = (401, 402)


class Holds:
    def __init__(
        self, lanes: tuple[Lane, Lane], parking: Parking, patience: Patience, reporter: Reporter
    ) -> None:
        self.patience = patience
        self.is_closing = False  # The program waits for the queue to end.
        self._lanes = lanes
        self._parking = parking
        self._reporter = reporter

    # Waiting

    def check_patience(self, now: float, head: Ticket, gate: ServerGate, latest_serial: int) -> bool:
        """Returns whether that has ended the hold, or the wait of some of its tickets."""
        lane = self._lanes[head.is_request]
        gate.health.note_probe_is_due(now)
        work = Work(now, gate, lane, self._lanes[0], head.terms.group, self.is_closing)
        ending = work.ending(self.patience)
        if ending is None:
            return False
        work.end(ending, latest_serial)
        if gate.health.state is GIVEN_UP:
            self._reporter.gave_up(gate, gate.health.error())
        gate.look_again()
        return True

    def ready_at(self, now: float, ticket: Ticket, gate: ServerGate) -> float:
        """When the next probe may go. Raises `GaveUp` unless one is due, or is out and may yet succeed."""
        health = gate.health
        if now >= health.hold.probe_at or is_part_of_probe(ticket, gate):
            return now
        if health.state is GIVEN_UP and health.hold.probe is None:
            raise health.error()
        gate.reason = "outage" if health.is_unexplained(now) else "cooldown"
        ends = (health.streak.since + it for it in (self.patience.short, self.patience.hold))
        return min(health.hold.probe_at, next((end for end in ends if end > now), NEVER))

    def note_start(self, now: float, grant: Grant, gate: ServerGate) -> None:
        if not is_part_of_probe(grant.ticket, gate):
            gate.health.begin_probe(now, grant)
            grant.probed += (gate,)
        grant.is_probe = True
        if (history := probes.history_of(grant.ticket)) is not None:
            history.is_on_last_try = False  # That was decided in an earlier hold.

    def note_end(self, now: float, grant: Grant) -> None:
        """The probe is over, perhaps with no word from its server."""
        for gate in grant.probed:
            if gate.health.hold.probe is grant:
                gate.health.end_probe(now)
                gate.look_again()

    def note_added_by(self, now: float, adder: Grant | None) -> None:
        """A probe may wait for work that it adds, so it must not bar that."""
        while adder is not None:
            gate = adder.ticket.gate
            if isinstance(gate, ServerGate) and gate.health.hold.probe is adder:
                gate.health.end_probe(now, waits_a_gap=gate.health.state is HELD)
                gate.look_again()
            adder = adder.ticket.terms.parent

    # Finding an untried item

    def look_further(self, ticket: Ticket, gate: ServerGate) -> None:
        """A hold has begun, or a probe has failed. See that the next probe can come from further ahead."""
        health = gate.health
        may_have_other_hosts = not health.has_answered and not health.has_reached_everywhere()
        if not (health.streak.may_be_the_items() or (may_have_other_hosts and ticket.is_request)):
            return
        reach = health.reach()
        group = ticket.terms.group
        if group is not None and group.wake is not None:
            group.look_ahead = max(reach, health.reach(later=1)) + 1
            self._reporter.after_unlock.append(group.wake)
        tasks = self._lanes[0]
        parent = ticket.terms.parent
        if not ticket.is_request or parent is None or tasks.scouts.head() is not None:
            return
        scout = probes.pick_scout(tasks, parent.ticket.outermost(), reach)
        if scout is not None:
            self._parking.move_to(scout, tasks.scouts)

    # Successes

    def note_served(self, now: float, grant: Grant, outcome: Outcome, gate: ServerGate) -> None:
        """The server has done its job, if only by answering with a 404."""
        has_failed_before = grant.function in gate.health.streak.repeatable
        is_a_call = outcome.status is not None or not grant.ticket.is_nested or has_failed_before
        if isinstance(gate, KeylessGate):
            gate.hosts.note_served(outcome.host)
            if is_a_call and not self._speaks_for_all(now, grant, outcome, gate):
                return
        if not is_a_call:  # It may be a helper, or a block whose task has yet to look at the reply.
            gate.health.note_answered()
        elif outcome.status in REJECTIONS:
            self._note_rejection(now, grant, outcome, gate)
        elif not gate.health.is_calm:
            self._note_success(now, grant, outcome, gate)
        if gate.server is not gate and not gate.server.health.is_calm:
            self._note_success(now, grant, outcome, gate.server)

    def _speaks_for_all(self, now: float, grant: Grant, outcome: Outcome, main: KeylessGate) -> bool:
        main.hosts.note_reply(outcome.host)
        if outcome.host in main.inner:
            self._note_success(now, grant, outcome, main.inner[outcome.host])
        if outcome.host is None or main.hosts.speaks_for_all(outcome.host):
            return True
        outcome.quotas = ()
        failure = main.health.streak.last
        return failure is not None and not main.hosts.stops_all(failure.host)

    def _note_success(
        self, now: float, grant: Grant, outcome: Outcome, gate: ServerGate, ends_rejections: bool = True
    ) -> None:
        health = gate.health
        was_held = health.state is not HEALTHY
        held_for = now - health.hold.since
        health.note_success(grant.serial, grant.is_probe, ends_rejections=ends_rejections)
        if was_held and health.state is HEALTHY:
            self._reporter.recovered(gate, outcome.host, held_for)
            gate.look_again()
            if grant.ticket.terms.group is not None:
                grant.ticket.terms.group.look_ahead = 0

    def _note_rejection(self, now: float, grant: Grant, outcome: Outcome, gate: ServerGate) -> None:
        """A 401 counts only once a task has raised it, as it is also a step of some ways to log in."""
        if grant.ticket.is_request:
            parent = grant.ticket.terms.parent
            while parent is not None:
                parent.rejected_at = gate
                parent = parent.ticket.terms.parent
        elif grant.rejected_at is not None:
            if outcome.status == 402:
                return  # Its request has counted that.
            gate = grant.rejected_at
        if outcome.status == 402 or outcome.kind is Kind.UNAUTHORIZED:
            gate.health.note_rejection(now, outcome, grant.serial)
            gate.has_idle_review = False
            gate.look_again()
            if gate.health.state is GIVEN_UP:
                self._reporter.gave_up(gate, gate.health.error())
        elif gate.health.state is not GIVEN_UP or not grant.ticket.is_request:
            self._note_success(now, grant, outcome, gate, ends_rejections=not grant.ticket.is_request)


def is_barred(now: float, gate: KeyGate) -> bool:
    return isinstance(gate, ServerGate) and gate.is_held() and now < gate.health.hold.probe_at


def is_part_of_probe(ticket: Ticket, gate: ServerGate) -> bool:
    return ticket.terms.is_borrowing and gate.health.hold.probe in ticket.terms.lenders


def note_function(grant: Grant) -> None:
    """A job lets go of its function before its end is told, and a nested call's is needed then."""
    grant.function = identity_of(grant.ticket.fn)
