"""The failures that attached requests have given up on, so that no task around one tries it all again.

They are known by identity, because the request may have run on a thread that knows nothing of its task.
"""

from collections import deque

from ._connection import causes
from ._foreign import attribute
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
    for link in causes(result) if isinstance(result, BaseException) else [result]:
        response = response_in(link)
        # requests keeps urllib3's response, and Google's discovery client keeps httplib2's.
        places = (
            attribute(response, "headers"),
            attribute(response, "raw", "headers"),
            attribute(link, "resp"),
        )
        known = set(map(id, _headers.copy()))
        if attribute(link, _MARK) is True or any(it is not None and id(it) in known for it in places):
            return True
    return False
