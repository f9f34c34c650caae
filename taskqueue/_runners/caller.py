"""Runners for `slot()` blocks, which their own callers run. Starting one wakes the caller."""

from functools import partial
from typing import Any, Protocol, cast

from .._scheduling.job import Attempt, Runner
from .loops import OnLoop


class WaitingCaller(Protocol):
    thread: int

    def _grant(self, attempt: Attempt) -> bool:
        """Hand it the attempt. Returns true if it was not asleep, and so goes ahead at once."""

    def _cancel_own_task(self, attempt: Attempt) -> None: ...


class CallingThreads(Runner):
    def __init__(self) -> None:
        super().__init__()
        self.callers: dict[Attempt, WaitingCaller] = {}  # Each removes itself when it gives its slot back.

    def start(self, attempt: Attempt) -> bool:
        caller: WaitingCaller = attempt.ticket.task  # type: ignore[assignment]
        self.callers[attempt] = caller
        return caller._grant(attempt)

    def forget(self, attempt: Attempt) -> None:
        self.callers.pop(attempt, None)

    def restart(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            if caller := self.callers.setdefault(attempt, cast(Any, attempt.ticket.task)):
                caller._grant(attempt)

    def activity(self) -> list[tuple[Attempt, int | None]]:
        return [(attempt, caller.thread) for attempt, caller in self.callers.items()]


class CallingCoroutines(OnLoop, CallingThreads):
    """`asyncio.run` cancels these callers itself, and then they leave the line. So it needs no sentinel."""

    def interrupt(self, attempt: Attempt) -> None:
        # Even on the loop it waits a turn, so that the caller is sure to be at an `await`.
        if caller := self.callers.get(attempt):
            self.post(partial(caller._cancel_own_task, attempt))
