"""The states of a job, and every move between them.

1. `scheduler.py` moves a job, and only by these tables. Any other move raises. After Ctrl-C,
   `repair.py` sets the state afresh.
2. A job's task is settled exactly once, by the move `SETTLE`.
3. A job holds a slot from `START` until its callable has really ended. That may be long after its
   task was cancelled or timed out, because a thread cannot be stopped.

    NEW -> (BLOCKED) -> (WAITING) -> STARTING -> RUNNING -> SETTLED -> DONE
                            ^                       |
                            +------ RETRYING <------+
"""

from enum import IntEnum, auto
from typing import Final


class JobState(IntEnum):
    NEW = auto()
    BLOCKED = auto()  # Its `put` waits for room in the queue.
    WAITING = auto()  # It is in a line, or waits out the delay before a retry.
    # These six hold a slot.
    STARTING = auto()  # On its way to a thread or a loop.
    RUNNING = auto()
    TIMED_OUT = auto()  # The user's rules have yet to say whether to retry. The callable goes on.
    TIMED_OUT_AND_ENDED = auto()  # The same, but the callable is over.
    RETRYING = auto()  # It failed, and will be tried again once it has given its slot back.
    SETTLED = auto()  # Its task has its outcome.
    DONE = auto()


# Looking up a member of an enum is slow before Python 3.12.
NEW = JobState.NEW
BLOCKED = JobState.BLOCKED
WAITING = JobState.WAITING
STARTING = JobState.STARTING
RUNNING = JobState.RUNNING
TIMED_OUT = JobState.TIMED_OUT
TIMED_OUT_AND_ENDED = JobState.TIMED_OUT_AND_ENDED
RETRYING = JobState.RETRYING
SETTLED = JobState.SETTLED
DONE = JobState.DONE

TIMING_OUT = (TIMED_OUT, TIMED_OUT_AND_ENDED)
HOLDING_A_SLOT = frozenset([STARTING, RUNNING, TIMED_OUT, TIMED_OUT_AND_ENDED, RETRYING, SETTLED])

# Each move maps the states that it is legal in to the state that it leads to.
BLOCK = {NEW: BLOCKED}
LINE_UP = dict.fromkeys([NEW, BLOCKED], WAITING)
START = dict.fromkeys([NEW, WAITING], STARTING)
ENTER = {STARTING: RUNNING}
TIME_OUT = {RUNNING: TIMED_OUT}
END_LATE = dict.fromkeys([TIMED_OUT, TIMED_OUT_AND_ENDED], TIMED_OUT_AND_ENDED)
RETRY = dict.fromkeys([RUNNING, TIMED_OUT, TIMED_OUT_AND_ENDED], RETRYING)
SETTLE = dict.fromkeys([NEW, BLOCKED, WAITING], DONE) | dict.fromkeys(HOLDING_A_SLOT - {SETTLED}, SETTLED)
RELEASE = {SETTLED: DONE, RETRYING: WAITING}

# The ways in which a task is settled.
UNSETTLED: Final = 0
RETURNED: Final = 1
RAISED: Final = 2
CANCELLED: Final = 3
