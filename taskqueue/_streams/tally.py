"""What has become of a stream's items, for its progress bar and for the log line when it ends early."""

from dataclasses import dataclass
from typing import Any

from .._engine.task import Task
from .._scheduling.states import RETURNED
from .._values.errors import GaveUp

# The reasons with which a stream cancels its own tasks. It neither counts nor yields those.
STOPPED = "its stream was stopped"
CLOSED = "its stream was closed"


@dataclass(slots=True)
class Tally:
    total: int | None  # It may be a guess, until the last item has been read.
    read: int = 0
    done: int = 0
    reused: int = 0  # Of those that are done, the ones that came from the journal,
    failed: int = 0  # and the ones that have no result.
    unrun: int = 0  # Of those that failed, the ones whose function had no say in it.
    yielded: int = 0

    def count(self, task: Task[Any]) -> None:
        """An item's task is done. Where two threads could call this, they must hold the queue's lock."""
        if task._status != RETURNED:
            if was_stopped(task):
                return
            self.failed += 1
            self.unrun += not has_run(task)
        self.done += 1
        self.reused += task.reused

    def is_complete(self) -> bool:
        return self.yielded == self.read == self.total

    def describe(self, unyielded: list[Task[Any]], batched: list[Task[Any]]) -> str:
        """Such as "40 item(s) had run (2 not yielded), 8 were cut off, and 952 had not run".

        `batched` has a batch's task once for each item that has yet to get its outcome from that.
        """
        unyielded = unyielded + batched
        ran = self.done - self.unrun + sum(map(has_run, batched))
        cut_off = sum(task.running() for task in unyielded)
        known = max(self.read, self.total or 0)
        notes = [(self.reused, "in an earlier run"), (sum(map(has_run, unyielded)), "not yielded")]
        note = ", ".join(f"{count} {what}" for count, what in notes if count)
        return "".join(
            [
                f"{ran} item(s) had run" + (f" ({note})" if note else ""),
                f", {cut_off} were cut off" if cut_off else "",
                f", and {known - ran - cut_off} had not run",
                ", besides any that were never read" if self.total is None else "",
            ]
        )


def was_stopped(task: Task[Any]) -> bool:
    return task.cancel_reason is STOPPED or task.cancel_reason is CLOSED


def has_run(task: Task[Any]) -> bool:
    """Whether the function gave the task its outcome. It leaves a failure unread."""
    if task._has_failed():
        return task.attempts > 0 and not issubclass(task._value.kind, GaveUp)
    return task._status == RETURNED
