"""The servers that a stream depends on. It stops once the queue has given up on all of them.

The stream's `Group` keeps the latest call for each account and endpoint. Requests are kept apart from tasks
that count as calls, and it is enough that all of either kind have been given up.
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
    for calls in group.depends_on.values():
        error: GaveUp | None = None
        for call in reversed(calls.values()):
            error = call.refusal(now) or call.account.credit.refusal_of_all_work()
            if error is None:
                break
        # If a server never answered, and each item has its own error to show that, nothing is left to tell.
        if error is not None and (has_untried_items or call.account.served or call.account.credit.hold):
            return error
    return None
