"""The servers that a stream depends on. It stops once the queue has given up on all of them.

A *call* is an HTTP request, or a task in which none was seen. An *account* is one credential at one server.
The stream's `Group` keeps its latest call for each account and endpoint, apart for the two kinds of call.
The stream stops if all its requests would fail unsent, or else if all its tasks would.

An endpoint that works is of no use if each task also needs one at which the credit is spent. So that counts
as given up too, once many tasks in a row have failed with the `GaveUp` of such an endpoint of its account.
"""

import builtins
from typing import Any

from .._scheduling.job import Job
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


def note_end_of_task(group: Group, status: int, value: object, task: Any) -> None:
    """`task` is its call, or `None` if it has never come to the front of its line."""
    if status == RETURNED:
        group.given_up_in_a_row.clear()
    elif task is not None and task.given_up_on is not None and _is_due_to_giving_up(value):
        # A task whose only request is not sent fails at once, and so overtakes others that will succeed.
        requests = (call for calls in group.depends_on.values() for call in calls.values() if call.host)
        is_counted = task.requests_made > 1 or all(request.is_removed for request in requests)
        group.given_up_in_a_row[task.given_up_on] += is_counted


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
            error = call.refusal(now) or _refusal_at_other_endpoint(group, call)
            if error is None:
                break
        # If all items have been tried on a server that never answered, their own errors say enough.
        if error is not None and (has_untried_items or call.account.served or call.account.credit.holds):
            return error
    return None


def _refusal_at_other_endpoint(group: Group, call: Any) -> GaveUp | None:
    is_needed = group.given_up_in_a_row[call.account] >= _GIVEN_UP_TO_STOP
    holds = call.account.credit.holds.values() if is_needed else ()
    return next(filter(None, map(Hold.refusal, holds)), None)
