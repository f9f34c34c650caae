"""A budget: a ledger that lets a task start only if there is room for it and for those that are running.

What a task will cost is known only when it ends. So each running task has a reserve. That is its `cost` if it
has one above 0, and is otherwise guessed from the *payers*: the tasks that have ended, and spent something.
While the reserves do not fit, the next task waits. Once none is running and an ordinary task would not fit
either, the budget is spent.

While there are few payers, few tasks may run. One whose first request keeps failing may be a bad item that
will never pay, and the others must not wait for it. So it is *set aside*: it gives up its reserve while it
waits for a retry, and that retry then needs room just as a new task does.

A *follow-up* is a task that a running task has added, and may be waiting for. A *kept reply* is one that a
journal has given in place of the server, at no cost. The ledger's `gate` counts the queue's tasks, and the
`request_gate` of that counts their HTTP requests.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._limits.cost import STATED_BY_MODELS
from .._limits.interface import Cost, Demand, Limiter
from .._time.clock import NEVER
from .._values.errors import BudgetSpent, GaveUp
from .._values.stats import describe_amount
from .job import Attempt, Job
from .ledger import Ledger, bill_of

_MOST_OVER = 1.1  # Beyond this share of a budget, even a running task sends nothing more.
_ROUNDING = 1 + 1e-9
# Fewer payers than this say little of the costliest task to come, so a reserve is many times the most paid.
_FEW = 8
_RUNNING_FOR_EACH_PAYER = 4  # Tasks with no `cost` are let in slowly, as their reserves are only a guess.
_UNPAID_TO_GIVE_UP = 20
# Seconds, for each running task. If nothing has moved for so long, those may be waiting for the next one.
_STUCK = 60.0
_STUCK_BEHIND_RETRY = 2.0  # A task that was set aside has begun, and may well hold a lock that they need.


@dataclass
class _Allowance:
    """The budget in one unit, and what tasks have paid in it."""

    unit: str
    limit: float
    payers: int = 0  # The tasks that have paid and ended.
    paid: float = 0  # Their sum.
    full_payers: int = 0  # Those that succeeded. Another may have stopped halfway, and so proves nothing.
    most_paid: float = 0  # By any task. Those that run count too, as the cheapest tend to end first.
    worst_overrun: float = 1  # Of what a task has paid, over its own estimate.
    unpaid_in_a_row: int = 0
    # The tasks that are running: the sum of their estimates, how many have none, and what they have paid.
    running_estimates: float = 0
    running_unestimated: int = 0
    running_paid: float = 0

    @property
    def seems_uncounted(self) -> bool:
        """Whether so many tasks have paid nothing that their costs are probably not being counted.

        Free tasks end first, so that is certain only once the running ones have paid nothing either.
        """
        return self.unpaid_in_a_row >= _UNPAID_TO_GIVE_UP

    def expected(self, cost: Cost) -> float:
        return cost.get(self.unit) or (self.paid / self.payers if self.payers else 0)

    def still_due(self) -> float:
        """What the running tasks have yet to pay, if they are ordinary ones."""
        in_all = self.running_estimates + self.running_unestimated * self.expected({})
        return max(0, in_all - self.running_paid)

    def needs_more_payers(self, cost: Cost, running: int) -> bool:
        return not cost.get(self.unit) and running >= _RUNNING_FOR_EACH_PAYER * self.full_payers

    def has_room(self, cost: Cost, running: int, left: float) -> bool:
        if self.seems_uncounted or self.needs_more_payers(cost, running):
            return False
        reserve = (self.running_estimates + cost.get(self.unit, 0)) * self.worst_overrun
        if unestimated := self.running_unestimated + (not cost.get(self.unit)):
            for_each = self.most_paid * (1 + (_FEW / self.full_payers) ** 2) if self.full_payers else NEVER
            reserve += unestimated * for_each
        return reserve - self.running_paid <= left

    def count_running(self, task: "_Task", change: int) -> None:
        self.running_estimates += change * task.cost.get(self.unit, 0)
        self.running_unestimated += change * (not task.cost.get(self.unit))
        self.running_paid += change * task.paid.get(self.unit, 0)

    def note_payment(self, task: "_Task", change: float) -> None:
        """The task is running, and its `paid` has just changed by so much."""
        paid = task.paid[self.unit]
        self.running_paid += change
        self.most_paid = max(self.most_paid, paid)
        self.worst_overrun = max(self.worst_overrun, paid / (task.cost.get(self.unit) or NEVER))

    def note_payer(self, amount: float, has_succeeded: bool) -> None:
        self.payers += 1
        self.full_payers += has_succeeded
        self.paid += amount
        self.unpaid_in_a_row = 0


@dataclass
class _Task:
    """One that is running, with all that is nested in it.

    Attributes:
        unknown: For each unit that a reply has left out: the attempt that got that reply, and its model.
        has_uncounted_calls: A call of it broke off, and so may have cost something that no reply stated.
    """

    cost: Cost
    paid: dict[str, float] = field(default_factory=dict)
    unknown: dict[str, tuple[Attempt, str]] = field(default_factory=dict)
    has_follow_ups: bool = False
    has_kept_replies: bool = False
    has_uncounted_calls: bool = False


class _Check(Limiter):
    reason = "budget"

    def __init__(self, ready_at: Callable[[Demand, float], float]) -> None:
        self._ready_at = ready_at

    def ready_at(self, demand: Demand, now: float) -> float:
        return self._ready_at(demand, now)

    def take(self, demand: Demand, now: float) -> None:
        """There is nothing to do, as the start is counted in `Budget.open`."""


class Budget(Ledger):
    def __init__(self, limits: Mapping[str, float]) -> None:
        super().__init__()
        self.for_tasks = (_Check(self._task_ready_at),)
        self.for_requests = (_Check(self._call_ready_at),)
        self._allowances = {unit: _Allowance(unit, limit) for unit, limit in limits.items()}
        self._running: dict[Attempt, _Task] = {}
        self._requests: set[Attempt] = set()  # Those in flight.
        self._held_since = NEVER  # Since when a task has waited, and no other job has begun or ended.
        self._why_spent: str | None = None
        self._why_unknown: str | None = None

    def give_up_error(self) -> GaveUp | None:
        if self._why_unknown is not None:
            return GaveUp(self._why_unknown)
        return None if self._why_spent is None else BudgetSpent(self._why_spent)

    # Deciding. These raise `GaveUp` if nothing more can start.

    def _task_ready_at(self, demand: Any, now: float) -> float:
        if demand.parent is not None:
            return self._call_ready_at(demand, now)
        ready_at = self._room_at(demand, now, _STUCK)
        # Only the retry of a task that was set aside can now show whether tasks pay at all.
        is_undecided = self.set_aside and any(it.seems_uncounted for it in self._allowances.values())
        return NEVER if is_undecided else ready_at

    def retry_ready_at(self, request: Job, now: float) -> float:
        task = request.outermost()
        return self._room_at(task.terms, now, _STUCK_BEHIND_RETRY) if task.attempt in self.set_aside else now

    def _room_at(self, demand: Any, now: float, stuck_after: float) -> float:
        others = self._running.values()
        # A response that the user's code is reading does not count, as that may be waiting for this task.
        has_requests = any(not request.has_succeeded for request in self._requests)
        self._held_since = now if has_requests else min(self._held_since, now)
        has_requests |= bool(self.gate.request_gate and self.gate.request_gate.waiting)
        stuck_at = self._held_since + stuck_after * len(others)
        is_awaited = demand.is_follow_up and not has_requests and all(task.has_follow_ups for task in others)
        may_yet_pay = self.set_aside or (others and not is_awaited)
        spent = self.spent()
        has_room = True
        for allowance in self._allowances.values():
            left = allowance.limit * _ROUNDING - spent.get(allowance.unit, 0)
            if now < stuck_at and not is_awaited:
                has_room &= allowance.has_room(demand.cost, len(others), left)
            elif allowance.seems_uncounted and not (may_yet_pay or allowance.running_paid):
                self._why_unknown = self._why_unknown or _advice_for_unpaid(allowance.unit)
            # The running tasks may be waiting for this one, so their reserves no longer keep it out. But if
            # they are merely slow they will still pay, so room is left for what they are expected to.
            elif allowance.expected(demand.cost) + (0 if is_awaited else allowance.still_due()) > left:
                self._note_spent(allowance)
        if error := self.give_up_error():
            raise error
        return now if has_room else stuck_at

    def _call_ready_at(self, demand: Any, now: float) -> float:
        """For a request or a nested call. It never waits, as it could be waiting for its own task."""
        if (task := self._task_around(demand.parent)) is not None:
            self._check_known(task)
        if self._why_unknown is not None:
            raise GaveUp(self._why_unknown)
        spent = self.spent()
        share = _MOST_OVER if self._running or demand.is_follow_up else 1
        for allowance in self._allowances.values():
            if spent.get(allowance.unit, 0) * _ROUNDING >= allowance.limit * share:
                self._note_spent(allowance)
                raise BudgetSpent(str(self._why_spent))
        return now

    def _note_spent(self, allowance: _Allowance) -> None:
        unit = allowance.unit
        self._why_spent = self._why_spent or (
            f"the budget of {describe_amount(unit, allowance.limit)} has no room left, as "
            f"{describe_amount(unit, self.spent().get(unit, 0))} is spent; raise budget=, or run "
            "again, which goes on from here if the stream has a journal="
        )

    def _check_known(self, task: _Task) -> None:
        """A reply has stated no usage. That is fine if the task has since given it with `set_cost`."""
        for unit, (attempt, model) in task.unknown.items():
            if unit not in bill_of(attempt).cost:
                self._why_unknown = self._why_unknown or _advice_for_unknown(unit, model)

    # Counting

    def open(self, attempt: Attempt) -> None:
        job = attempt.job
        self._held_since = NEVER
        if job.gates[-1] is not self.gate:  # It is an HTTP request, and no task.
            self._requests.add(attempt)
        elif job.terms.parent is None:
            self._start_counting(attempt, _Task(job.terms.cost))
        self._add_to_task(attempt, "calls", 1)
        super().open(attempt)

    def close(self, attempt: Attempt) -> None:
        self._held_since = NEVER
        self._requests.discard(attempt)
        # A retry may now have room. Or if it was a call, its task may now be waiting for a follow-up.
        if self.set_aside or attempt not in self._running:
            self.gate.look_again()
        task = self._stop_counting(attempt) or self.set_aside.pop(attempt, None)
        if task is None:
            return
        self._check_known(task)
        for allowance in self._allowances.values():
            paid = task.paid.get(allowance.unit)
            if not paid and task.has_kept_replies:
                continue  # It says nothing of what a task costs.
            if paid is not None:
                allowance.note_payer(paid, attempt.has_succeeded)
            elif task.has_uncounted_calls or (attempt.has_succeeded and not task.has_follow_ups):
                allowance.unpaid_in_a_row += 1

    def _start_counting(self, attempt: Attempt, task: _Task) -> None:
        self._running[attempt] = task
        for allowance in self._allowances.values():
            allowance.count_running(task, 1)

    def _stop_counting(self, attempt: Attempt) -> _Task | None:
        if task := self._running.pop(attempt, None):
            for allowance in self._allowances.values():
                allowance.count_running(task, -1)
        return task

    def note_first_request_failed(self, attempt: Attempt) -> None:
        allowances = self._allowances.values()
        is_in_the_way = any(
            it.needs_more_payers(attempt.job.terms.cost, len(self._running)) for it in allowances
        )
        if (is_in_the_way or self.set_aside) and (task := self._stop_counting(attempt)):
            self.set_aside[attempt] = task

    def note_follow_up(self, attempt: Attempt, job: Job) -> None:
        if (task := self._task_around(attempt)) is not None:
            task.has_follow_ups = True
            # The next task in line may be waiting for the adder's reserve, and the adder for this follow-up.
            # So the follow-up takes the adder's place in line, unless it came by `fire` and has no future.
            job.terms = job.terms.changed(is_follow_up=True)
            if not job.terms.is_fired:
                job.take_place_of(attempt.job)
            self.gate.look_again()

    def note_kept_reply(self, attempt: Attempt) -> None:
        super().note_kept_reply(attempt)
        if attempt in self._running:
            self._running[attempt].has_kept_replies = True

    def note_call_inside(self, attempt: Attempt) -> None:
        """An attempt counts as one call, until it turns out to make calls of its own."""
        self._add_to_task(attempt, "calls", -1 if attempt.is_call else 0)
        super().note_call_inside(attempt)

    def note_unstated(self, attempt: Attempt | None, usage: Mapping[str, float], model: str) -> None:
        """A model's reply has stated only this `usage`. It should have stated its tokens and have a price."""
        task = self._task_around(attempt)
        for allowance in self._allowances.values():
            unit = allowance.unit
            if unit in usage:
                allowance.unpaid_in_a_row = 0
            elif unit in STATED_BY_MODELS and task is not None and attempt is not None:
                task.unknown[unit] = attempt, model
            elif unit in STATED_BY_MODELS:
                self._why_unknown = self._why_unknown or _advice_for_unknown(unit, model)

    def note_uncounted_call(self, attempt: Attempt | None) -> None:
        if (task := self._task_around(attempt)) is not None:
            task.has_uncounted_calls = True

    def _add(self, attempt: Attempt | None, unit: str, change: float) -> None:
        super()._add(attempt, unit, change)
        self._add_to_task(attempt, unit, change)

    def _add_to_task(self, attempt: Attempt | None, unit: str, change: float) -> None:
        if (task := self._task_around(attempt)) is not None:
            task.paid[unit] = task.paid.get(unit, 0) + change
            if unit in self._allowances:
                self._allowances[unit].note_payment(task, change)

    def _task_around(self, attempt: Attempt | None) -> _Task | None:
        """The running task that the attempt is part of. One that was set aside gets its reserve back."""
        while attempt is not None and attempt.job.terms.parent is not None:
            attempt = attempt.job.terms.parent
        if attempt is not None and attempt in self.set_aside:
            self._start_counting(attempt, self.set_aside.pop(attempt))
        return None if attempt is None else self._running.get(attempt)


def _how_to_say_cost(unit: str) -> str:
    return f"give each task a cost={{{unit!r}: ...}}, or have it call current().set_cost({unit}=...)"


def _advice_for_unknown(unit: str, model: str) -> str:
    advice = 'for a stream of OpenAI, pass stream_options={"include_usage": True}'
    if unit == "usd":
        advice += "; for a price, pip install -U genai-prices"
    return (
        f"gave up, as the budget in {unit!r} cannot be kept: a reply of {model} has no usage"
        f"{' or no price' * (unit == 'usd')}; {advice}; or else {_how_to_say_cost(unit)}"
    )


def _advice_for_unpaid(unit: str) -> str:
    return (
        f"gave up, as the budget in {unit!r} cannot be kept: {_UNPAID_TO_GIVE_UP} tasks in a row have "
        f"ended with no cost and no whole reply of a model that the queue could see; {_how_to_say_cost(unit)}"
    )
