"""Nested calls borrow the slot of the task or block that they are made in, one at a time.

A slot that has been lent has a stack of holders. Only the one on top may lend it again, and the
slot is free once they have all left, in whatever order.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from .._limits.interface import Permit
from .gates import Gate
from .job import Attempt, Job
from .states import HOLDING_A_SLOT, WAITING


@dataclass(eq=False)
class SharedSlot:
    holders: list[Job]
    leases: list[Permit] = field(default_factory=list)  # Left by holders that have gone.


def holds_slot(attempt: Attempt) -> bool:
    return attempt.job.attempt is attempt and attempt.job.state in HOLDING_A_SLOT


def lenders(job: Job) -> Iterator[Job]:
    """The jobs that it is nested in and that still hold a slot, innermost first."""
    lender = job.options.lender
    while lender is not None:
        if holds_slot(lender):
            yield lender.job
        lender = lender.job.options.lender


class Loans:
    def __init__(self) -> None:
        self.shared: dict[Job, dict[Gate, SharedSlot]] = {}
        self.applicants: dict[Job, OrderedDict[Job, None]] = {}  # Waiting nested calls, by their lender.

    def add_applicant(self, job: Job) -> Job | None:
        """Note that a nested call waits. Returns its lender, if it has one left."""
        lender = next(lenders(job), None)
        if lender is not None:
            self.applicants.setdefault(lender, OrderedDict())[job] = None
        return lender

    def remove_applicant(self, job: Job) -> None:
        lender = next(lenders(job), None)
        if lender in self.applicants:
            self.applicants[lender].pop(job, None)

    def lend_to_next(self, lender: Job, lane: Gate) -> Job | None:
        """Lend the slot to the longest-waiting nested call, if it is not lent already."""
        applicants = self.applicants.get(lender)
        while applicants and self.can_lend(lender, lane):
            job, _ = applicants.popitem(last=False)
            if job.state is WAITING and job not in self.shared:
                self.lend(lender, job, lane)
                return job
        return None

    def take_applicants(self, lender: Job) -> list[Job]:
        return [job for job in self.applicants.pop(lender, ()) if job.state is WAITING]

    def can_lend(self, lender: Job, gate: Gate) -> bool:
        slot = self.shared.get(lender, {}).get(gate)
        return slot is None or slot.holders[-1] is lender

    def key_lender(self, job: Job) -> Job | None:
        """Who could lend a slot of its key to this job, which has borrowed one of its lane."""
        gate = job.key_gate
        return next((it for it in lenders(job) if it.key_gate is gate and self.can_lend(it, gate)), None)

    def lend(self, lender: Job, borrower: Job, gate: Gate) -> None:
        slot = self.shared.get(lender, {}).get(gate) or SharedSlot([lender])
        for job in (lender, borrower):  # Ctrl-C must not leave either with an empty entry.
            self.shared[job] = {**self.shared.get(job, {}), gate: slot}
        slot.holders.append(borrower)

    def leave(self, job: Job) -> dict[Gate, SharedSlot]:
        """Returns the slots that the job shared. Those that have no holders left are free."""
        slots = self.shared.pop(job, {})
        for slot in slots.values():
            slot.holders = [holder for holder in slot.holders if holder is not job]
        return slots
