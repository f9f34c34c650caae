"""The failures that requests have given up on, so that no task around one tries it all again.

They are known by identity, because the request may have run on a thread that knows nothing of its task.

A request that is not sent at all raises `GaveUp`. That is also the connection error of its client, so that
code which falls back on such an error still does.
"""

from collections import deque
from functools import cache
from typing import Any

from .._support.objects import attribute
from .._values.errors import BudgetSpent, GaveUp
from ._connection import causes
from ._reply import response_in

_MARK = "_taskqueue_gave_up"
# A response is known by its headers, which are all of it that some clients put into their errors.
_headers: deque[object] = deque(maxlen=1024)


def note_given_up(result: object) -> None:
    if isinstance(result, BaseException):
        vars(result)[_MARK] = True
    else:
        _headers.append(attribute(result, "headers"))


def was_given_up(result: object) -> bool:
    """`result` is what a task returned or raised."""
    known = set(map(id, _headers.copy())) - {id(None)}
    for link in causes(result):
        response = response_in(link)
        # requests keeps urllib3's response, and Google's discovery client keeps httplib2's.
        places = (
            attribute(response, "headers"),
            attribute(response, "raw", "headers"),
            attribute(link, "resp"),
        )
        if attribute(link, _MARK) is True or not known.isdisjoint(map(id, places)):
            return True
    return False


def as_client_error(error: GaveUp, client_error: type, fields: dict[str, Any]) -> GaveUp:
    """Give an error of both classes. `fields` stand for what the client's own constructor would set."""
    if isinstance(error, BudgetSpent):  # Code that falls back would only spend more.
        return error
    mixed_class = _mixed_class(client_error)
    mixed: GaveUp = mixed_class.__new__(mixed_class)
    vars(mixed).update(fields)
    make_client_error(mixed, error)
    return mixed


def make_client_error(client_error: Any, error: GaveUp) -> None:
    """Turn a client's error into a `GaveUp` as well."""
    if not isinstance(client_error, GaveUp):
        client_error.__class__ = _mixed_class(client_error.__class__)
    client_error.args = error.args
    client_error.value = error.value
    client_error.__cause__ = error.__cause__


@cache
def _mixed_class(client_error: type) -> Any:
    def for_another_process(error: GaveUp) -> object:
        return GaveUp, error.args  # Its `value` is a response, and few of those can be pickled.

    members = {
        "__module__": GaveUp.__module__,
        "__str__": Exception.__str__,
        "__reduce__": for_another_process,
    }
    return type(GaveUp.__name__, (GaveUp, client_error), members)
