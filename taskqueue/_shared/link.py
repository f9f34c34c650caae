"""The threads through which limiters talk to their store, so that the queue's lock never waits for it.

Each limiter has a `Link`. The links of all the keys of one limit share a `Hub`, which has the threads.
"""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from threading import Event, Lock, Thread
from typing import Any, Protocol
from uuid import uuid4

from .._limits.interface import OwningGate
from .._support.compat import start_thread
from .._support.log import logger
from .._support.wakeup import Wakeup
from .._time.clock import NEVER
from .._time.timers import Timer, Timers
from .store import TIMEOUT, Connection, Script, Store, Unreachable

QUIET_AFTER = 10.0  # Seconds for which an idle key keeps its link.
_RETRY_EVERY = 0.25
_LONGEST_SLEEP = 3600.0
_AHEAD_OF_POLLS = 3.0  # Seconds. When many keys wait, their polls must not delay a slot that is given back.


class LinkedLimiter(Protocol):
    """A limiter, as its link sees it. The link calls it under the queue's lock."""

    @property
    def is_finished(self) -> bool:
        """It is closed, and holds nothing that is worth waiting out an outage for."""

    def request(self, now: float) -> dict[str, Any]:
        """The script's argument. If the call fails, this is called again with no `receive` between."""

    def receive(self, answer: Any, sent: float, now: float) -> None:
        """Take the script's answer to the last request, which was made at `sent`."""


class Link:
    """Has one script run whenever its limiter asks for that, and again until it gets an answer."""

    def __init__(
        self, hub: "Hub", keys: list[str], owner: OwningGate, caller: LinkedLimiter, id: str
    ) -> None:
        self.hub = hub
        self.keys = keys
        self.owner = owner
        self.caller = caller
        self.id = id
        self.timer: Timer | None = None  # Of its next call, by `time.monotonic`.
        self.was_cut_off = False  # The hub has failed to reach the store since this link's last answer.

    def call_in(self, seconds: float) -> None:
        """Run the script after this long at the latest."""
        due = time.monotonic() + seconds if seconds > 0 else time.monotonic() - _AHEAD_OF_POLLS
        # Ctrl-C may have cut an earlier call short, so one for now goes through every step.
        if self.timer is None or due < self.timer[0] or seconds <= 0:
            self.hub.plan(self, due)

    def close(self) -> list[Thread]:
        return self.hub.close(self)


class Hub:
    """Makes its links' calls, one at a time, for as long as any of them is in use.

    Given a `channel`, it also makes a link's call when another process rings for that.
    """

    def __init__(self, store: Store, script: Script, owner: OwningGate, channel: str = "") -> None:
        self.id = uuid4().hex
        self.bell = channel and channel + self.id
        self.round_trip = 0.0
        self.failures = 0  # In a row.
        self.is_unreachable = False
        self._store = store
        self._script = script
        self._update = owner.update
        self._fail_queue = owner.limiter_failed
        self._links: dict[str, Link] = {}  # Those that have made a call, and are not finished.
        self._due: Timers[Link] = Timers()
        self._wakeup = Wakeup()
        self._thread: Thread | None = None
        self._one_thread = Lock()  # Ctrl-C may make `plan` forget that it has started one.
        self._calling_since = NEVER
        self._outages = 0

    # Under the queue's lock

    def plan(self, link: Link, due: float) -> None:
        self._links[link.id] = link
        earlier = link.timer
        if earlier is None or due < earlier[0]:
            link.timer = self._due.set(due, link)
            if earlier is not None:
                self._due.cancel(earlier)
        self._wakeup.ring()
        try:
            self._thread = self._thread or start_thread("taskqueue-shared", self._run, daemon=True)
        except RuntimeError as refusal:
            self._fail_queue(refusal)

    def close(self, link: Link) -> list[Thread]:
        """The thread ends once every link is finished, and has made the calls that are due."""
        self._drop_if_finished(link)
        self._wakeup.ring()
        return [self._thread] if self._thread and not self.is_unreachable else []

    def _drop_if_finished(self, link: Link) -> None:
        is_due = link.timer is not None and link.timer[0] <= time.monotonic()
        if link.caller.is_finished and (self.failures > 1 or not is_due):
            self._unplan(link)
            self._links.pop(link.id, None)

    def _unplan(self, link: Link) -> None:
        if link.timer is not None:
            self._due.cancel(link.timer)
            link.timer = None

    def _rung(self, id: str, now: float) -> None:
        for link in list(self._links.values()) if not id else filter(None, [self._links.get(id)]):
            link.call_in(0)

    # On the calling thread

    def _run(self) -> None:
        stopped = Event()
        try:
            with self._one_thread, closing(self._store.connect()) as connection:
                if self.bell:
                    _start_helper(partial(self._listen, stopped))
                if self._store.may_stay_silent:
                    _start_helper(partial(self._watch_for_silence, stopped))
                while self._wait_until_due():
                    self._exchange(connection)
        except Exception as error:
            self._fail(error)
        finally:
            stopped.set()

    def _wait_until_due(self) -> bool:
        has_ended = False

        def end_if_unused(now: float) -> None:
            nonlocal has_ended
            has_ended = not self._links
            if has_ended:
                self._thread = None

        while (wait := self._due.earliest - time.monotonic()) > 0:
            if not self._links:
                self._update(end_if_unused)
                if has_ended:
                    return False
            else:
                self._wakeup.wait(min(wait, _LONGEST_SLEEP))
        return True

    def _exchange(self, connection: Connection) -> None:
        calls: list[tuple[Link, dict[str, Any], float]] = []

        def prepare(now: float) -> None:
            link = next(self._due.due(time.monotonic()), None)
            if link is not None:
                self._unplan(link)
                calls.append((link, {**link.caller.request(now), "id": link.id}, now))

        self._update(prepare)
        if not calls:
            return
        link, request, sent = calls[0]
        began = self._calling_since = time.monotonic()
        try:
            answer = connection.run(self._script, link.keys, request)
        except Unreachable as error:
            self._calling_since = NEVER
            self._note_failure(link, str(error))
            return
        self._calling_since = NEVER
        # One slow answer, as when this process was frozen, says little about the next.
        took = min(time.monotonic() - began, 4 * self.round_trip + 0.01)
        self.round_trip += (took - self.round_trip) / 4
        self._note_success()
        self._update(partial(self._deliver, link, answer, sent))

    def _deliver(self, link: Link, answer: Any, sent: float, now: float) -> None:
        link.was_cut_off = False
        link.caller.receive(answer, sent, now)
        link.owner.look_again()
        self._drop_if_finished(link)

    def _note_failure(self, link: Link, reason: str) -> None:
        def try_again(now: float) -> None:
            link.call_in(0)
            for each in list(self._links.values()):
                each.was_cut_off = True
                self._drop_if_finished(each)

        self.failures += 1
        self._update(try_again)
        if self.failures > 1 and self._links:  # The first may be only a connection that went stale.
            self._report_outage(reason)
            time.sleep(_RETRY_EVERY)

    def _report_outage(self, reason: str) -> None:
        if not self.is_unreachable:
            self.is_unreachable = True
            logger.warning("%s is unreachable, so nothing starts: %s", self._store.title, reason)

    def _note_success(self) -> None:
        if self.is_unreachable:
            logger.warning("%s is back, and work goes on", self._store.title)
        self._outages += self.failures > 0
        self.failures = 0
        self.is_unreachable = False

    def _fail(self, error: Exception) -> None:
        self._update(lambda _: self._fail_queue(error))

    # On the helper threads

    def _watch_for_silence(self, stopped: Event) -> None:
        while not stopped.wait(TIMEOUT / 2):
            if time.monotonic() - self._calling_since > TIMEOUT:
                self._report_outage(f"no answer for {TIMEOUT:g} seconds")

    def _listen(self, stopped: Event) -> None:
        """A lost ring only delays the next call, as a limiter that waits also asks now and then."""

        def goes_on(outages: int) -> bool:
            """An outage may have left the connection open to a server that is gone."""
            return outages == self._outages and not stopped.is_set()

        try:
            with closing(self._store.connect()) as connection:
                while not stopped.is_set():
                    with suppress(Unreachable):
                        connection.listen(self.bell, self._hear, partial(goes_on, self._outages))
                    stopped.wait(_RETRY_EVERY)
        except Exception as error:
            if not stopped.is_set():  # By then the user may have closed the client.
                self._fail(error)

    def _hear(self, id: str) -> None:
        self._update(partial(self._rung, id))


def _start_helper(target: Callable[[], None]) -> None:
    Thread(target=target, name="taskqueue-shared-helper", daemon=True).start()
