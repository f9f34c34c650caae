"""How long a held server is waited for. Waiting is in proportion to what it can save.

By default that is 15 minutes. It is two minutes when

1. nothing has ever succeeded there, and it does not even refuse;
2. only items that may be to blame are left, and all but a few have been at fault before; or
3. all other work is done, and this server had only a small part of the job.

The last two need the program to be waiting for the end, unless every item has been at fault.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from .gates import KeyGate, ServerGate
from .lane import Lane
from .probes import history_of
from .strays import StrayGate
from .ticket import Group, Ticket

PATIENCE = 15 * 60.0
SHORT_PATIENCE = 120.0
FEW_ITEMS = 8
SMALL_PART = 0.1  # Of a job.


@dataclass(frozen=True)
class Patience:
    """Seconds. Any may be infinite.

    Attributes:
        hold: How long one hold may last.
        short: The same in the three cases above. If the user gave a patience, it is that.
        alone: For items that are at fault for all that anybody can tell, which must end some time.
        named_wait: The longest wait that a server may name.
    """

    hold: float
    short: float
    alone: float
    named_wait: float


class Ending(Enum):
    ITEMS_FAIL = auto()  # They get a last try and then their own errors, and the server is cleared.
    SERVER_FAILS = auto()  # Those that were tried get their own errors, and the server is given up.
    ALL_FAIL = auto()  # The server is given up, and all that wait fail with `GaveUp`.


@dataclass(frozen=True)
class Work:
    """The work of a queue, as seen from one of its held gates."""

    now: float
    gate: ServerGate
    lane: Lane
    tasks: Lane
    group: Group | None  # Of the item that has waited longest.
    is_closing: bool

    def ending(self, patience: Patience) -> Ending | None:
        """`None` says to go on waiting."""
        health = self.gate.health
        streak = health.streak
        is_short_over = self.now >= streak.since + patience.short
        is_alone_over = self.now >= streak.since + patience.alone
        is_all_over = self.now >= streak.since + patience.hold
        if not (is_short_over or is_alone_over):
            return None
        has_untried = any(history_of(ticket) is None for ticket in self.items())
        if streak.may_be_the_items() and not has_untried:
            blameless = [it for it in map(history_of, self.items()) if it is not None and not it.faults]
            if is_alone_over and not blameless:
                return Ending.ITEMS_FAIL
            in_doubt = sum(not history.was_overtaken for history in blameless)
            # If many have failed at a host that has never answered, those yet to be read would too.
            are_few = in_doubt <= max(FEW_ITEMS, SMALL_PART * self._size() if health.has_answered else 0)
            if are_few and (is_all_over or (is_short_over and self._is_end_awaited())):
                return Ending.ITEMS_FAIL
        may_be_a_run = streak.may_be_the_items() and has_untried
        is_still_looking = may_be_a_run and not health.has_reached_everywhere()
        if is_short_over and not health.has_answered and not is_still_looking:
            return Ending.SERVER_FAILS
        is_told_to_wait = streak.last is not None and streak.last.is_plain_refusal
        if is_short_over and not is_told_to_wait and self._is_small_part_left():
            return Ending.SERVER_FAILS
        if not is_all_over:
            return None
        return Ending.ITEMS_FAIL if may_be_a_run and health.may_be_a_run else Ending.ALL_FAIL

    def end(self, ending: Ending, latest_serial: int) -> None:
        health = self.gate.health
        if ending is not Ending.ALL_FAIL:
            self._fail_those_tried(ending)
        if ending is Ending.ITEMS_FAIL:
            health.blame_items()
            return
        seconds = f"for {self.now - health.hold.since:.0f} s"
        if health.has_answered:
            reason = f"it has turned everything away {seconds}; try again when it is back, or raise patience="
        else:
            reason = f"it has never answered, having been tried {seconds}; check its address"
        health.give_up(self.now, reason, latest_serial)

    def _fail_those_tried(self, ending: Ending) -> None:
        health = self.gate.health
        for witness in health.streak.witnesses:  # Some of them may be in flight.
            health.give_last_try(witness)
        for ticket in list(self.items()):
            history = history_of(ticket)
            if history is None or history.last is None:
                continue
            if ending is Ending.ITEMS_FAIL and not history.is_bad:
                health.give_last_try(history)  # Its failure may have been the server's, which may be back.
            elif ticket.is_request is self.lane.is_for_requests and ticket.grant is not None:
                self.lane.owner.end_with(self.now, ticket, history.last)
            elif history.has_given_way:  # Only the task itself can turn that failure into its own error.
                health.give_last_try(history)

    def items(self) -> Iterator[Ticket]:
        """Those that wait for this gate, and not their party's. Any task may yet have a request for it."""
        for ticket in self.lane.waiting_for(self.gate):
            own = ticket.gate
            if own is self.gate or not (isinstance(own, ServerGate) and own.is_stuck(self.now)):
                yield ticket
        if self.lane is not self.tasks:
            yield from self.tasks.waiting_for(None)

    def _is_end_awaited(self) -> bool:
        return self.is_closing if self.group is None else not self.group.can_read_on()

    def _size(self) -> int:
        tasks = self.tasks
        return self.group.size if self.group else tasks.counters.succeeded + tasks.waiting + tasks.running

    def _is_small_part_left(self) -> bool:
        gate = self.gate
        is_stray = isinstance(gate, StrayGate)
        small_part = SMALL_PART * self._size()
        # A stray's successes may have shown no host, so it may just as well have never answered.
        served = 0 if is_stray else gate.counters.succeeded
        if not (self._is_end_awaited() or is_stray) or served + gate.tickets >= small_part:
            return False
        if self.lane is not self.tasks and self.tasks.line.head() is not None:
            return False
        if any(map(_has_work_going, self.lane.keys.gates.values())):
            return False
        # If every host has failed at once, it is the network, and much may depend on waiting for it.
        left = self.tasks.waiting + self.tasks.running
        streak = gate.health.streak
        has_failed_beside_others = streak.first_serial < self.lane.latest_success < streak.latest_serial
        return left < small_part or has_failed_beside_others


def _has_work_going(gate: KeyGate) -> bool:
    assert isinstance(gate, ServerGate)
    strays = (it for it in gate.inner.values() if isinstance(it, StrayGate))
    return not gate.is_held() and gate.tickets > sum(stray.tickets for stray in strays)
