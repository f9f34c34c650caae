"""All that joins a journal, which keeps the replies of models, to the clients, which get them."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol


class KeptReply(NamedTuple):
    """A whole and successful reply. Its body is decoded, and its headers hold no credential."""

    headers: dict[str, str]
    body: bytes


class KeptCalls(Protocol):
    """Those of one item of a stream. A request is known by its digest. Any thread may call this.

    Attributes:
        last_write: It is done once all that was given to `keep` is in the file.
        before_end: Functions to call when the task ends. Each may still `keep` a reply that was left open.
        asking: The calls for whose replies the task is waiting just now.
        closed_task: The item's task, once its stream is closed. A coroutine that is `asking` is left running.
    """

    last_write: Future[None] | None
    before_end: set[Callable[[], None]]
    asking: set[object]
    closed_task: Any

    def find(self, request: bytes) -> KeptReply | None:
        """Give a reply that this run of the task has not had yet. If there is none, the request is sent."""

    def keep(self, request: bytes, reply: KeptReply) -> None:
        """It never blocks."""


# A stream sets it for each task, and so whatever that task starts has it too.
KEPT_CALLS: ContextVar[KeptCalls | None] = ContextVar("taskqueue.kept_calls", default=None)

if hasattr(os, "register_at_fork"):  # A child has no thread that writes the journal.
    os.register_at_fork(after_in_child=lambda: KEPT_CALLS.set(None))
