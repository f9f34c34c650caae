"""Runners for jobs that their callers run, such as `slot()` blocks. To start one is to wake its caller."""

from functools import partial
from typing import Any

from .._scheduling.job import Attempt, Runner
from .loops import OnLoop


class CallingThreads(Runner):
    """The `task` of each of its jobs is a `Caller`, which is in `_engine/caller.py`."""

    runs_in_caller = True

    def start(self, attempt: Attempt) -> bool:
        caller: Any = attempt.job.task
        attempt.caller = caller
        is_awake: bool = caller.grant(attempt)
        return is_awake

    def restart(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            if attempt.job.task is not None:
                self.start(attempt)

    def thread_of(self, attempt: Attempt) -> int | None:
        thread: int | None = attempt.caller and attempt.caller.thread
        return thread


class CallingCoroutines(OnLoop, CallingThreads):
    """`asyncio.run` cancels these callers itself, and then they leave the line. So it needs no sentinel."""

    def interrupt(self, attempt: Attempt) -> None:
        # Even on the loop it waits a turn, so that the caller is sure to be at an `await`.
        self.post(partial(attempt.caller.cancel_own_task, attempt))
