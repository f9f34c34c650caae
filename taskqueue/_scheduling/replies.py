from enum import Enum, auto


class Reply(Enum):
    """What a command may tell the lock that runs it. Most have nothing to tell, and return `None`."""

    NOTHING_TO_START = auto()  # So the `dispatch` after it can be spared.
    REFUSED = auto()  # The queue did not take the job.
    CALLBACKS_ELSEWHERE = auto()  # The command's thread has no time for user code.


# Looking up a member of an enum is slow before Python 3.12.
NOTHING_TO_START = Reply.NOTHING_TO_START
REFUSED = Reply.REFUSED
CALLBACKS_ELSEWHERE = Reply.CALLBACKS_ELSEWHERE
