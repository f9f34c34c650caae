"""The servers that a stream depends on. It stops once the queue has given up on all of them.

A *call* is an HTTP request, or a task in which none was seen. An *account* is one credential at one server.
The stream's `Group` keeps its latest call for each account and endpoint, apart for the two kinds of call.
The stream stops if all its requests would fail unsent, or else if all its tasks would.
"""

from typing import Any

from .._scheduling.terms import Group
from .._support.recent import remember
from .._values.errors import GaveUp

_MOST_DEPENDENCIES = 1000


def note_dependency(group: Group, call: Any) -> None:
    calls = group.depends_on.setdefault(type(call), {})
    remember(calls, (call.account, call.endpoint), call, _MOST_DEPENDENCIES)


def given_up_on_all(now: float, group: Group, has_untried_items: bool) -> GaveUp | None:
    """Gives the error that the stream should raise, if it should stop."""
    for calls in group.depends_on.values():
        error: GaveUp | None = None
        for call in reversed(calls.values()):
            error = call.refusal(now) or call.account.credit.refusal_of_all_work()
            if error is None:
                break
        # If all items have been tried on a server that never answered, their own errors say enough.
        if error is not None and (has_untried_items or call.account.served or call.account.credit.hold):
            return error
    return None
