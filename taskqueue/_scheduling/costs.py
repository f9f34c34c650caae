"""Correcting what an attempt has been charged by its rates."""

from .._limits.interface import ONE_START, Cost, Permit
from .._values.outcome import Outcome
from .job import Attempt, Job
from .ledger import Ledger, bill_of


def set_cost(now: float, ledger: Ledger, attempt: Attempt, cost: Cost) -> None:
    """The attempt has said what it really cost."""
    bill = bill_of(attempt)
    bill.cost = {**bill.cost, **cost}
    ledger.correct(attempt, cost)
    for permit in bill.permits:
        permit.limiter.adjust(permit, cost, now)
    for gate in (*attempt.job.gates, *bill.gates):
        gate.look_again()


def take_over(now: float, parent: Attempt, block: Job) -> None:
    """The first block inside an attempt pays in that attempt's place.

    The block is where the real work happens, so a rate should hold at that moment, and should not count the
    work twice. The parent is refunded by each limiter that the block must pass too. A block that was given a
    cost of its own leaves its parent's tokens and other units alone.
    """
    parent.is_taken_over = True
    bill = bill_of(parent)
    takes_cost = block.terms.cost is ONE_START
    if takes_cost:
        block.terms.cost = bill.cost
        block.terms.bill = bill
        bill.gates += block.gates
    asked = [limiter for gate in block.gates for limiter in gate.asked]
    for permit in [permit for permit in parent.unfinished if permit.limiter in asked]:
        if takes_cost:
            refund_units(now, parent, permit)
        refund_start(now, parent, permit, None)


def refund(now: float, attempt: Attempt) -> None:
    """The attempt has done nothing that its limits are there for."""
    for permit in attempt.unfinished:
        refund_units(now, attempt, permit)
        refund_start(now, attempt, permit, None)


def refund_units(now: float, attempt: Attempt, permit: Permit) -> None:
    """Give back the tokens and other named units, but not the start itself."""
    bill = bill_of(attempt)
    permit.limiter.adjust(permit, {unit: 0 for unit in bill.cost if unit is not None}, now)
    bill.permits = [other for other in bill.permits if other is not permit]


def refund_start(now: float, attempt: Attempt, permit: Permit, outcome: Outcome | None) -> None:
    """The permit's limiter is told this outcome now, and will not hear of the attempt's own."""
    permit.limiter.refund(permit, now)
    permit.limiter.finish(permit, outcome, now)
    attempt.unfinished = [other for other in attempt.unfinished if other is not permit]
