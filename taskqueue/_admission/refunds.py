"""A task's first call pays in the task's place, so that a limit holds at the moment of sending.

The task is *refunded* its start. Until then its start keeps one call out, which wastes the rate if tasks
work for long before they call. So the starts of such a function are paced apart from the calls, once it has
passed a trial. That is a risk: if one of them called the server directly, a given rate would be exceeded.
So a function that calls at once is never trusted, as it has nothing to gain, and nor is one that has ever
succeeded without a whole refund.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from .._limits.interface import CATCH_UP, ONE_START, Cost, Limiter
from .._support.log import identity_of
from .._values.outcome import Outcome
from .lane import Lane
from .ticket import Charge, Grant, Terms, Ticket

TRIAL_STARTS = 8  # These follow its first late refund, and must all be refunded.
_MOST_FUNCTIONS = 1000


@dataclass(slots=True)
class _Trial:
    starts_left: int = TRIAL_STARTS
    undecided: set[Grant] = field(default_factory=set)
    trusted: set[Grant] = field(default_factory=set)  # Started on trust, and yet to call.
    has_failed: bool = False

    def is_passed(self) -> bool:
        return not (self.starts_left or self.undecided or self.has_failed)


class Refunds:
    def __init__(self, tasks: Lane, requests: Lane) -> None:
        self.trials: dict[int, _Trial] = {}  # By function. Empty until a given rate has refunded a start.
        self._tasks = tasks
        self._requests = requests

    def take_over(self, now: float, parent: Grant, call: Ticket) -> None:
        """A given limit is refunded only as the call reaches it, or other tasks would start in between.

        So a key's own rate stays charged if the call passes another gate.
        """
        terms = call.terms
        permits = parent.unfinished
        if terms.cost is ONE_START:  # A block with a cost of its own leaves its parent's tokens alone.
            charge = terms.charge = _charge_of(parent)
            charge.permits = ()
            charge.kept = [*charge.kept, *permits]
            charge.gate = call.gate if call.is_request else None
            terms.cost = charge.cost
        terms.to_refund = permits
        parent.is_refunded = True

        gate = parent.ticket.gate
        given = self._tasks.given
        is_whole = True
        if gate is not None and gate.given and (gate is call.gate or gate.key is not None):
            given = given + gate.given
            is_whole = gate is call.gate
        give_back(now, terms, given, of_these=False)
        if given:
            self._note_refund(now, parent, is_whole)

    def demand_of(self, ticket: Ticket) -> Terms:
        """What the limiters are shown of a ticket."""
        terms = ticket.terms
        trial = None if terms.is_call else self.trials.get(identity_of(ticket.fn))
        if trial is None or not trial.is_passed():
            return terms
        # Tasks need only keep ahead of their calls. Once calls pile up, a task competes with them again.
        requests = self._requests
        calls = requests.waiting - requests.backing_off + self._tasks.borrowers.size()
        if calls > len(trial.trusted) // 2:
            return terms
        demand = terms.copy()
        demand.is_borrowing = terms.is_borrowing
        demand.expects_refund = True
        return demand

    def note_start(self, grant: Grant, demand: Terms) -> None:
        grant.function = identity_of(grant.ticket.fn)
        trial = self.trials.get(grant.function)
        if trial is not None and demand.expects_refund:
            trial.trusted.add(grant)
        elif trial is not None and trial.starts_left:
            trial.starts_left -= 1
            trial.undecided.add(grant)

    def note_no_refund(self, now: float, grant: Grant, outcome: Outcome | None) -> None:
        """One that failed or was cancelled may just not have got as far as its call."""
        trial = self.trials.get(grant.function)
        if trial is None:
            return
        has_succeeded = outcome is not None and outcome.error is None
        self.trials[grant.function] = _Trial(has_failed=trial.has_failed or has_succeeded)
        for other in trial.trusted:  # They too may have called the server directly.
            for permit in other.permits:
                permit.limiter.adjust(permit, {None: other.ticket.terms.cost[None]}, now)

    def _note_refund(self, now: float, grant: Grant, is_whole: bool) -> None:
        function = identity_of(grant.ticket.fn)
        has_kept_a_call_out = now - grant.entered_at > max(grant.spacing, CATCH_UP)
        if has_kept_a_call_out and function not in self.trials and len(self.trials) < _MOST_FUNCTIONS:
            self.trials[function] = _Trial()
        trial = self.trials.get(function)
        if trial is not None:
            trial.undecided.discard(grant)
            trial.trusted.discard(grant)
            trial.has_failed |= not is_whole


def give_back(now: float, call: Terms, limiters: Collection[Limiter], *, of_these: bool = True) -> None:
    """Refund what the call's parent has paid to these limiters, or else to all but these."""
    charge = call.charge
    left = []
    for permit in call.to_refund:
        if (permit.limiter in limiters) is not of_these:
            left.append(permit)
            continue
        if charge is not None and permit in charge.kept:
            charge.kept.remove(permit)
        if charge is not None and len(call.cost) > 1:
            permit.limiter.adjust(permit, {unit: 0 for unit in call.cost if unit is not None}, now)
        permit.limiter.refund(permit, now)
    call.to_refund = left


def set_cost(now: float, grant: Grant, cost: Cost) -> None:
    charge = _charge_of(grant)
    charge.cost = {**charge.cost, **cost}
    for permit in (*charge.kept, *charge.permits):
        permit.limiter.adjust(permit, cost, now)
    for gate in (grant.ticket.gate, charge.gate):
        if gate is not None and gate.parked:
            gate.look_again()


def _charge_of(grant: Grant) -> Charge:
    if grant.charge is None:
        grant.charge = Charge(grant.ticket.terms.cost, grant.permits, [])
    return grant.charge
