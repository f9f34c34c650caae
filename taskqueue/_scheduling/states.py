"""The states of a job, and every move between them.

1. Only the scheduler moves a job, and only by one of these tables. Any other move raises.
2. A job's task is settled exactly once, by the move `SETTLE`.
3. A job holds a slot from `START` until its callable has really ended. That may be long after its
   task was cancelled or timed out, because a thread cannot be stopped.

    NEW -> (BLOCKED) -> WAITING -> STARTING -> RUNNING -> SETTLED -> DONE
                           ^                      |
                           +--- (BACKING_OFF) <- RETRYING
"""

from enum import IntEnum, auto
from typing import Final


class JobState(IntEnum):
    NEW = auto()
    BLOCKED = auto()  # Its `put` waits for room in the queue.
    WAITING = auto()  # In a line, or parked at a gate.
    BACKING_OFF = auto()  # Waiting out the delay before a retry.
    # These six hold a slot.
    STARTING = auto()  # On its way to a thread or a loop.
    RUNNING = auto()
    TIMED_OUT = auto()  # The user's rules have yet to say whether to retry. The callable goes on.
    TIMED_OUT_AND_ENDED = auto()  # The same, but the callable is over.
    RETRYING = auto()  # It failed, and will be tried again once it has given its slot back.
    SETTLED = auto()  # Its task has its outcome.
    DONE = auto()


# Looking up a member of an enum is slow before Python 3.12.
NEW, BLOCKED, WAITING, BACKING_OFF, STARTING, RUNNING = list(JobState)[:6]
TIMED_OUT, TIMED_OUT_AND_ENDED, RETRYING, SETTLED, DONE = list(JobState)[6:]


# Each move maps the states that it is legal in to the state that it leads to.
BLOCK = {NEW: BLOCKED}
LINE_UP = dict.fromkeys([NEW, BLOCKED, BACKING_OFF, RETRYING], WAITING)
START = {WAITING: STARTING}
ENTER = {STARTING: RUNNING}
TIME_OUT = {RUNNING: TIMED_OUT}
END_LATE = dict.fromkeys([TIMED_OUT, TIMED_OUT_AND_ENDED], TIMED_OUT_AND_ENDED)
RETRY = dict.fromkeys([RUNNING, TIMED_OUT, TIMED_OUT_AND_ENDED], RETRYING)
BACK_OFF = {RETRYING: BACKING_OFF}
SETTLE = dict.fromkeys([NEW, BLOCKED, WAITING, BACKING_OFF], DONE) | dict.fromkeys(
    [STARTING, RUNNING, TIMED_OUT, TIMED_OUT_AND_ENDED, RETRYING], SETTLED
)
RELEASE = {SETTLED: DONE}

HOLDING_A_SLOT = frozenset([STARTING, RUNNING, TIMED_OUT, TIMED_OUT_AND_ENDED, RETRYING, SETTLED])

# The ways in which a task is settled.
UNSETTLED: Final = 0
RETURNED: Final = 1
RAISED: Final = 2
CANCELLED: Final = 3
