"""What became of a stream's items, for the log line of a stream that ends early."""

from collections.abc import Iterable
from typing import Any

from .._engine.task import Task
from .._values.errors import GaveUp


class Tally:
    def __init__(self, total: int | None) -> None:
        self.total = total
        self.read = 0
        self.yielded = 0
        self.reused = 0
        self.yielded_unrun = 0
        self.is_all_read = False

    def is_complete(self) -> bool:
        return self.yielded == self.read and (self.is_all_read or self.read == self.total)

    def describe(self, unyielded: Iterable[Task[Any]]) -> str:
        """Such as "40 item(s) had run (2 not yielded), 8 were cut off, and 952 had not run"."""
        tasks = list(unyielded)
        undelivered = sum(map(has_run, tasks))
        cut_off = sum(task.running() for task in tasks)
        ran = self.yielded - self.yielded_unrun + undelivered
        known = self.read if self.is_all_read else max(self.read, self.total or 0)
        notes = [(self.reused, "in an earlier run"), (undelivered, "not yielded")]
        note = ", ".join(f"{count} {what}" for count, what in notes if count)
        return "".join(
            [
                f"{ran} item(s) had run" + (f" ({note})" if note else ""),
                f", {cut_off} were cut off" if cut_off else "",
                f", and {known - ran - cut_off} had not run",
                "" if self.is_all_read or self.total is not None else ", besides any that were never read",
            ]
        )


def has_run(task: Task[Any]) -> bool:
    """Whether the function gave the task its outcome. It leaves a failure unread."""
    if task._has_failed():
        return task.attempts > 0 and not issubclass(task._value.kind, GaveUp)
    return task.done() and not task.cancelled()
