"""The servers that a stream depends on. It stops once the queue has given up on all of them.

A *call* is an HTTP request, or a task in which none was seen. An *account* is one credential at one server.
The stream's `Group` keeps its latest call for each account and endpoint, apart for the two kinds of call.
The stream stops if all its requests would fail unsent, or else if all its tasks would.

An endpoint that works is of no use if each task also needs one at which the credit is spent. So that counts
as given up too, once many tasks in a row have failed with the `GaveUp` of such an endpoint of its account.
Those fail quickly and overtake the others, so "in a row" goes by the order in which the tasks started.
"""

import builtins
from bisect import bisect
from collections.abc import Iterable
from typing import Any

from .._scheduling.job import Attempt, Job
from .._scheduling.states import RETURNED
from .._scheduling.terms import Group
from .._support.recent import remember
from .._values.errors import GaveUp
from .hold import Hold

_MOST_DEPENDENCIES = 1000
_GIVEN_UP_TO_STOP = 50
_MOST_WRAPPERS = 8  # A chain of causes can be a circle.
_EXCEPTION_GROUP = getattr(builtins, "BaseExceptionGroup", ())  # Python 3.10 has none.


def note_dependency(group: Group, call: Any) -> None:
    calls = group.depends_on.setdefault(type(call), {})
    remember(calls, (call.account, call.endpoint), call, _MOST_DEPENDENCIES)


def note_given_up(request: Job) -> None:
    """The request has failed, and the queue has given up on calls like it."""
    for task in request.parents():
        task.job.record.given_up_on = request.record.account


def note_end_of_task(group: Group, job: Job, status: int, value: object, running: Iterable[Attempt]) -> None:
    """`running` is in the order of the starts."""
    runs = group.given_up_in_a_row
    if status == RETURNED:
        runs.clear()
    elif job.attempt and (account := job.record.given_up_on) and _is_due_to_giving_up(value):
        # A task that has called nothing else shows only that some items need it, if others are being served.
        requests = (call for calls in group.depends_on.values() for call in calls.values() if call.host)
        is_counted = job.record.requests_made > 1 or all(request.is_removed for request in requests)
        runs[account, job.attempt.serial] += is_counted
        # Only a task that is still running divides one run of failures from the next.
        dividers = [0, *(it.serial for it in running if it.job.terms.group is group and it.job is not job)]
        for account, serial in list(runs):
            length = runs.pop((account, serial))
            runs[account, dividers[bisect(dividers, serial) - 1]] += length


def _is_due_to_giving_up(error: Any, wrappers: int = 0) -> bool:
    """A task may handle the failure of an optional call, and then fail for some other reason."""
    kind: Any = type(error)  # `isinstance` could run the user's code, and this is under the queue's lock.
    if not issubclass(kind, BaseException) or wrappers > _MOST_WRAPPERS:
        return False
    inner = error.exceptions if issubclass(kind, _EXCEPTION_GROUP) else [error.__cause__]
    return issubclass(kind, GaveUp) or any(_is_due_to_giving_up(it, wrappers + 1) for it in inner)


def given_up_on_all(now: float, group: Group, has_untried_items: bool) -> GaveUp | None:
    """Gives the error that the stream should raise, if it should stop."""
    for calls in group.depends_on.values():
        error: GaveUp | None = None
        for call in reversed(calls.values()):
            error = call.give_up_error(now) or _error_at_other_endpoint(group, call)
            if error is None:
                break
        # If all items have been tried on a server that never answered, their own errors say enough.
        if error is not None and (has_untried_items or call.account.served or call.account.credit.holds):
            return error
    return None


def _error_at_other_endpoint(group: Group, call: Any) -> GaveUp | None:
    runs = (length for (account, _), length in group.given_up_in_a_row.items() if account is call.account)
    holds = call.account.credit.holds.values() if max(runs, default=0) >= _GIVEN_UP_TO_STOP else ()
    return next(filter(None, map(Hold.give_up_error, holds)), None)
