"""The states of a queue, and the triggers that move between them.

1. A trigger that is not in a state's row does nothing.
2. Tasks start only while running or closed: a closed queue finishes what it accepted.
3. Aborted and failed are final. Their tasks are all settled, though callables may still be running.
"""

from typing import Literal, TypeAlias

from .._values.stats import State

Trigger: TypeAlias = Literal["add", "pause", "resume", "stop", "shutdown", "abort", "fail"]

_ENDINGS: dict[Trigger, State] = {"shutdown": State.CLOSED, "abort": State.ABORTED, "fail": State.FAILED}

TRANSITIONS: dict[State, dict[Trigger, State]] = {
    State.RUNNING: {"pause": State.PAUSED, "stop": State.STOPPED, **_ENDINGS},
    State.PAUSED: {"resume": State.RUNNING, "stop": State.STOPPED, **_ENDINGS},
    State.STOPPED: {"add": State.RUNNING, **_ENDINGS},
    State.CLOSED: {"abort": State.ABORTED, "fail": State.FAILED},
    State.ABORTED: {},
    State.FAILED: {},
}

OPEN = State.RUNNING  # Looking up a member of an enum is slow before Python 3.12.
HALTED = (State.PAUSED, State.STOPPED)
FINAL = (State.ABORTED, State.FAILED)
ENDED = (State.CLOSED, *FINAL)
