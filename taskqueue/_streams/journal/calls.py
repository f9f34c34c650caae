"""The calls that a journal keeps for one item, and which of them the item's task has rejected.

To raise is how a function rejects an answer. After one failure the task's last request is sent afresh, and
after another all of them are. Otherwise a bad answer would fail its item for ever.
"""

import json
import random
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count

from ..._runners.running import enclosing
from ..._support.log import logger
from ..._values.kept_calls import KeptReply
from .schema import Call, Failures
from .writer import Writer

_UNMATCHED_TO_WARN = 100
_WITHOUT_CALLS_TO_WARN = 20
_serials = random.Random()  # The program may have seeded the shared one.


@dataclass
class CallLog:
    """What the items of one stream share. The counts are only for the log, so threads may race for them."""

    writer: Writer
    queue_name: str
    path: str
    expects_calls: bool
    found: int = 0
    kept: int = 0
    unmatched_items: int = 0
    successes: int = 0

    def note_success(self, has_matched_none: bool) -> None:
        self.successes += 1
        self.unmatched_items += has_matched_none
        if has_matched_none and self.unmatched_items == _UNMATCHED_TO_WARN:
            logger.warning(
                "%r: %d items have matched none of their calls in the journal %r, and have asked afresh; "
                "unless you have changed the prompt, look for a time or a random id in the requests",
                *(self.queue_name, _UNMATCHED_TO_WARN, self.path),
            )
        if self.expects_calls and self.successes == _WITHOUT_CALLS_TO_WARN and not (self.found or self.kept):
            logger.warning(
                "%r: with replay=True, %d tasks have made no call that the journal %r could keep, so the "
                "next run will repeat all their work; it keeps only calls of models that the queue sees",
                *(self.queue_name, _WITHOUT_CALLS_TO_WARN, self.path),
            )

    def report(self) -> None:
        if self.found:
            logger.info("%r: %d call(s) came from the journal %r", self.queue_name, self.found, self.path)


class ItemCalls:
    """The `KeptCalls` of one copy of an item. A task's threads share it, so each change is one step."""

    last_write: Future[None] | None = None
    closed_task: object = None
    _has_succeeded = False  # A task that it has added may still make calls.
    _last_request: bytes | None = None

    def __init__(self, log: CallLog, stored: list[Call], failures: Failures) -> None:
        self._log = log
        self._key = failures.item, failures.copy
        self._failures = failures
        self._is_unmatched = bool(stored)  # It has stored calls, and no request has matched one yet.
        # Both are by request, and by which of several equal requests it is.
        self._good = {(it.request, it.number): it for it in stored if it.serial not in failures.rejected}
        self._used: dict[tuple[bytes, int], Call] = {}  # By this run of the task.
        self.before_end: set[Callable[[], None]] = set()
        self.asking: set[object] = set()

    def find(self, request: bytes) -> KeptReply | None:
        # The file stays open until the task ends, even if that is aborted, so that the reply can be kept.
        # A call may outlive its item's task, though, and then nothing would end that wait.
        for _, attempt, thread in enclosing():
            if attempt.job.terms.group and not self._has_succeeded:
                self._log.writer.awaited[self] = thread
        self._last_request = request
        # A task's second equal request gets the second reply, so that samples stay independent.
        for number in count(1):
            if call := self._good.pop((request, number), None):
                self._used[request, number] = call
                self._is_unmatched = False
                self._log.found += 1
                return KeptReply(json.loads(call.headers), call.body)
            if (request, number) not in self._used:
                break
        return None

    def keep(self, request: bytes, reply: KeptReply) -> None:
        serial = _serials.randbytes(8)
        for number in count(1):
            call = Call(*self._key, request, number, serial, json.dumps(reply.headers), reply.body)
            if self._used.setdefault((request, number), call) is call:
                break
        self._log.kept += 1
        self.last_write = self._log.writer.write(call)

    def note_success(self) -> None:
        used = self._end_run()
        self._log.note_success(self._is_unmatched and bool(used))
        if self._failures.times:
            self.last_write = self._log.writer.write(Failures(*self._key))
        self._has_succeeded = True
        self._log.writer.stop_awaiting(self)

    def note_failure(self, has_rejected: bool) -> None:
        """One run of the task is over. A retry may follow, and then finds what was not rejected."""
        used = self._end_run()
        if has_rejected and used:
            last = [key for key in used if key[0] == self._last_request][-1:]
            rejected = list(used) if self._failures.times else last
            serials = b"".join(used.pop(key).serial for key in rejected)
            self._failures = Failures(*self._key, self._failures.times + 1, self._failures.rejected + serials)
            self.last_write = self._log.writer.write(self._failures)
        self._good.update(used)
        self._log.writer.stop_awaiting(self)

    def _end_run(self) -> dict[tuple[bytes, int], Call]:
        """Gives the calls that it has used, with any whose replies it has left open."""
        for keep_open_reply in self.before_end.copy():
            keep_open_reply()
        used = self._used
        self._used = {}
        return used
