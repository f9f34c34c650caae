"""What a queue has spent so far, in each unit. Its methods are called under the queue's lock.

An attempt's `cost` counts from when it starts. What replies state replaces that estimate, and `set_cost`
beats both. `budget.py` has a subclass that ends the work at a figure.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

from .._limits.cost import STATED_BY_MODELS
from .._limits.interface import Cost, Limiter
from .._values.errors import GaveUp
from .terms import Bill

# The class of `job.py`, which imports this file by way of `gates.py`.
Attempt: TypeAlias = Any


class Ledger:
    """Attributes:
    gate: That of the queue as a whole, which counts the attempts.
    for_tasks: The limiters that a budget puts in the way of tasks,
    for_requests: and in that of requests.
    set_aside: The running tasks for which a budget keeps no reserve, as they wait for a retry.
    """

    gate: Any
    for_tasks: tuple[Limiter, ...] = ()
    for_requests: tuple[Limiter, ...] = ()

    def __init__(self) -> None:
        self.set_aside: dict[Attempt, Any] = {}
        self._totals: dict[str, float] = {}
        self._no_calls = 0  # The attempts that are no calls themselves, as they have made some.

    def spent(self) -> dict[str, float]:
        requests = self.gate.request_gate.counters.started if self.gate.request_gate else 0
        return self._totals | {"calls": self.gate.counters.started + requests - self._no_calls}

    def open(self, attempt: Attempt) -> None:
        """It starts. Without a budget, the ledger hears only of those that have a cost."""
        if attempt.job.terms.bill is None:
            self._count(attempt, attempt.job.terms.cost)

    def close(self, attempt: Attempt) -> None:
        """It has given its slot back. Only a budget hears of this."""

    def note_follow_up(self, attempt: Attempt, job: Any) -> None:
        """It is adding a job, and may wait for that."""

    def note_first_request_failed(self, attempt: Attempt) -> None:
        """It has had no answer, and waits for nothing but that request's retry."""

    def note_kept_reply(self, attempt: Attempt) -> None:
        """A journal has answered a call of it."""
        self.note_unpaid_call(attempt)

    def note_unpaid_call(self, attempt: Attempt | None) -> None:
        """A call of it has cost nothing. So its estimate does not count, unless another call is paid for."""
        bill = bill_of(attempt)
        if not bill.has_paid_call:
            self._count(attempt, dict.fromkeys(_still_estimated(bill), 0))

    def note_call_inside(self, attempt: Attempt) -> None:
        self._no_calls += attempt.is_call
        attempt.is_call = False

    def note_free(self, attempt: Attempt) -> None:
        """A journal has answered all its calls. What `set_cost` has said of other units still counts."""
        bill = bill_of(attempt)
        still_counted = bill.corrected.difference(STATED_BY_MODELS)
        self._count(attempt, dict.fromkeys(bill.counted.keys() - still_counted, 0))

    def correct(self, attempt: Attempt, cost: Cost) -> None:
        bill_of(attempt).corrected.update(cost)
        self._count(attempt, cost)

    def add_usage(self, attempt: Attempt | None, usage: Mapping[str, float]) -> None:
        """A reply has stated this much. `attempt` is the task that made the call, if there is one."""
        bill = bill_of(attempt)
        for unit in usage.keys() - bill.corrected:
            earlier = bill.counted[unit] if unit in bill.stated else 0
            bill.stated.add(unit)
            self._count(attempt, {unit: earlier + usage[unit]})
        bill.has_paid_call = True
        self._count(attempt, {unit: bill.cost[unit] for unit in _still_estimated(bill)})

    def note_unstated(self, attempt: Attempt | None, usage: Mapping[str, float], model: str) -> None:
        """A good reply of a model has stated no more than this. Only a budget cares what is missing."""

    def note_uncounted_call(self, attempt: Attempt | None) -> None:
        """A call of it has broken off before any showed what one costs. Only a budget cares."""

    def retry_ready_at(self, request: Any, now: float) -> float:
        """When a budget lets a request be sent again. It raises `GaveUp` if it never will."""
        return now

    def give_up_error(self) -> GaveUp | None:
        """Why nothing more will start, if that is so."""
        return None

    def _count(self, attempt: Attempt | None, amounts: Cost) -> None:
        counted = bill_of(attempt).counted
        for unit, amount in amounts.items():
            if unit is not None:
                self._add(attempt, unit, amount - counted.get(unit, 0))
                counted[unit] = amount

    def _add(self, attempt: Attempt | None, unit: str, change: float) -> None:
        self._totals[unit] = self._totals.get(unit, 0) + change


def _still_estimated(bill: Bill) -> set[str | None]:
    """The units of its `cost` that a reply could have replaced, and that nothing has."""
    return (bill.cost.keys() & STATED_BY_MODELS) - bill.stated - bill.corrected


def bill_of(attempt: Attempt | None) -> Bill:
    if attempt is None:
        return Bill({}, [])
    if attempt.bill is None:
        attempt.bill = Bill(attempt.job.terms.cost, list(attempt.permits))
    return attempt.bill  # type: ignore[no-any-return]
