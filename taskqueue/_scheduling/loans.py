"""A nested job may borrow the slot of an attempt that it runs in. Without that, nesting could deadlock.

If every slot were held by a task that waits for a `slot()` block of its own, none could go on. So the block
runs in its task's slot, and only a second block at the same time needs a free one.

A slot that is shared has a stack of holders, and each of them keeps that same list in its `shared_slots`.
Only the holder on top may lend the slot again. The slot is free once all have left, in whatever order.
Each gate is treated by itself, so a block with another key borrows the queue's slot but not the key's.
"""

from .gates import LimitedGate
from .job import Attempt, Job


def lender_at(gate: LimitedGate, job: Job) -> Attempt | None:
    """The attempt that could lend the job a slot of this gate now."""
    lenders: tuple[Attempt, ...] = job.terms.lenders
    for lender in lenders:
        holders = (lender.shared_slots or {}).get(gate, [lender])
        if not lender.is_over and gate in lender.job.gates and holders[-1] is lender:
            return lender
    return None


def lend(gate: LimitedGate, lender: Attempt, borrower: Attempt) -> None:
    holders = (lender.shared_slots or {}).get(gate, [lender])
    for attempt in (lender, borrower):
        attempt.shared_slots = {**(attempt.shared_slots or {}), gate: holders}
    holders.append(borrower)


def leave(gate: LimitedGate, attempt: Attempt) -> Attempt | None:
    """Take an attempt out of its slot at this gate. Returns the attempt that holds the slot now, if any."""
    holders = (attempt.shared_slots or {}).get(gate, [attempt])
    was_first = holders[0] is attempt
    holders.remove(attempt)
    if holders and was_first:
        # A cap that processes share counts a slot by its first holder's permit, so the permit must stay.
        staying = [permit for permit in attempt.permits if permit.limiter in gate.limiters]
        holders[0].permits = [*holders[0].permits, *staying]
        attempt.permits = [permit for permit in attempt.permits if permit not in staying]
    return holders[-1] if holders else None
