"""The threads through which limiters talk to their store, so that the queue's lock never waits for it.

A `Link` is a limiter whose count is in a store. Those of all the keys of one limit share a `Hub`, which has
the threads.
"""

import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from threading import Event, Lock, Thread
from typing import Any, TypeVar
from uuid import uuid4

from .._limits.interface import Limiter, OwningGate, Status
from .._support.compat import start_thread
from .._support.log import logger
from .._support.wakeup import Wakeup
from .._time.clock import NEVER
from .._time.timers import Timer, Timers
from .store import TIMEOUT, Connection, Script, Store, Unreachable

T = TypeVar("T")

NO_PRIORITY = -NEVER  # It is lower than that of any job.
_QUIET_AFTER = 10.0  # Seconds for which an idle key keeps its link.
_RETRY_EVERY = 0.25
_LONGEST_SLEEP = 3600.0
_AHEAD_OF_POLLS = 3.0  # Seconds. When many keys wait, their polls must not delay a slot that is given back.


class Link(Limiter):
    """Has its hub run one script whenever it asks for that, and again until it gets an answer.

    All its methods run under the queue's lock.
    """

    is_remote = True

    def __init__(self, hub: "Hub", keys: list[str], owner: OwningGate) -> None:
        self.hub = hub
        self.keys = keys
        self.owner = owner
        self.id = uuid4().hex
        self.timer: Timer | None = None  # Of its next call.
        self.asked: dict[str, Any] = {}  # Its latest request.
        self.asked_at = -NEVER
        self.was_cut_off = False  # The hub has failed to reach the store since this link's last answer.
        self.leases_in_use = 0  # It goes on renewing them even after it is closed.
        self.is_closed = False
        self._priority_sent = NO_PRIORITY  # Of the job for which the store has our request.
        self._used_at = -NEVER

    @abstractmethod
    def request(self, now: float) -> dict[str, Any]:
        """The script's argument. If the call fails, this is called again with no `receive` between."""

    @abstractmethod
    def receive(self, answer: Any, now: float) -> None:
        """Take the script's answer to what was last `asked`."""

    @property
    def due(self) -> float:
        """When its next call is, by `time.monotonic`."""
        return self.timer[0] if self.timer else NEVER

    def call_in(self, seconds: float) -> None:
        """Run the script after this long at the latest."""
        due = time.monotonic() + (seconds if seconds > 0 else -_AHEAD_OF_POLLS)
        # Ctrl-C may have cut an earlier call short, so one for now goes through every step.
        if due < self.due or seconds <= 0:
            self.hub.plan(self, min(due, self.due))

    def status(self) -> Status:
        return Status(quiet_at=self._used_at + _QUIET_AFTER, is_unreachable=self.hub.is_unreachable)

    def close(self) -> list[Thread]:
        self.pause()
        self.is_closed = True
        return self.hub.close(self)


class Hub:
    """Makes its links' calls, one at a time, for as long as any of them is in use.

    Given a `channel`, it also makes a link's call when another process rings for that.
    """

    def __init__(self, store: Store, script: Script, owner: OwningGate, channel: str) -> None:
        self.bell = channel and channel + uuid4().hex
        self.round_trip = 0.0
        self.is_unreachable = False
        self._store = store
        self._script = script
        self._owner = owner
        self._links: dict[str, Link] = {}  # Those that have made a call, and are not finished.
        self._timers: Timers[Link] = Timers()
        self._wakeup = Wakeup()
        self._thread: Thread | None = None
        self._one_thread = Lock()  # Ctrl-C may make `plan` forget that it has started one.
        self._calling_since = NEVER
        self._failures = 0  # In a row.
        self._outages = 0  # Those that are over.

    # Under the queue's lock

    def plan(self, link: Link, due: float) -> None:
        self._links[link.id] = link
        replaced = link.timer
        link.timer = self._timers.set(due, link)
        self._timers.cancel(replaced)
        self._wakeup.ring()
        try:
            self._thread = self._thread or start_thread("taskqueue-shared", self._run, daemon=True)
        except RuntimeError as refusal:
            self._owner.limiter_failed(refusal)

    def close(self, link: Link) -> list[Thread]:
        """The thread ends once every link is finished, and has made the calls that are due."""
        self._drop_if_finished(link)
        self._wakeup.ring()
        return [self._thread] if self._thread and not self.is_unreachable else []

    def _drop_if_finished(self, link: Link) -> None:
        """A last call that is due is still made, but it is not worth waiting out an outage for."""
        has_last_call = link.due <= time.monotonic() and self._failures <= 1
        if link.is_closed and not link.leases_in_use and not has_last_call:
            self._unplan(link)
            self._links.pop(link.id, None)

    def _unplan(self, link: Link) -> None:
        self._timers.cancel(link.timer)
        link.timer = None

    def _prepare_call(self, now: float) -> Link | None:
        for link in self._timers.due(time.monotonic()):
            if link.due <= time.monotonic():  # Or this is a timer that Ctrl-C left behind in `plan`.
                self._unplan(link)
                link.asked = {**link.request(now), "id": link.id}
                link.asked_at = now
                return link
        return None

    def _deliver(self, now: float, link: Link, answer: Any) -> None:
        link.was_cut_off = False
        link.receive(answer, now)
        link.owner.look_again()
        self._drop_if_finished(link)

    def _try_again(self, now: float, failed: Link) -> None:
        failed.call_in(0)
        for link in list(self._links.values()):
            link.was_cut_off = True
            self._drop_if_finished(link)

    def _hear_ring(self, now: float, id: str) -> None:
        """An empty id is for every link."""
        for rung in self._links.keys() & {id} if id else list(self._links):
            self._links[rung].call_in(0)

    def _end_if_unused(self, now: float) -> bool:
        if not self._links:
            self._thread = None
        return not self._links

    def _fail_queue(self, now: float, error: Exception) -> None:
        self._owner.limiter_failed(error)

    # On the calling thread

    def _locked(self, action: Callable[..., T], *args: object) -> T:
        """Call `action(now, *args)` under the queue's lock."""
        results: list[T] = []
        self._owner.update(lambda now: results.append(action(now, *args)))
        return results[0]

    def _run(self) -> None:
        stopped = Event()
        try:
            with self._one_thread, closing(self._store.connect()) as connection:
                if self.bell:
                    _start_helper(self._listen, stopped)
                if self._store.may_stay_silent:
                    _start_helper(self._watch_for_silence, stopped)
                self._serve(connection)
        except Exception as error:
            self._locked(self._fail_queue, error)
        finally:
            stopped.set()

    def _serve(self, connection: Connection) -> None:
        while self._links or not self._locked(self._end_if_unused):
            wait = self._timers.earliest - time.monotonic()
            if wait > 0:
                self._wakeup.wait(min(wait, _LONGEST_SLEEP))
            elif link := self._locked(self._prepare_call):
                self._call(connection, link)

    def _call(self, connection: Connection, link: Link) -> None:
        began = self._calling_since = time.monotonic()
        try:
            answer = connection.run(self._script, link.keys, link.asked)
        except Unreachable as error:
            return self._note_failure(link, str(error))
        finally:
            self._calling_since = NEVER
        # One slow answer, as when this process was frozen, says little about the next.
        took = min(time.monotonic() - began, 4 * self.round_trip + 0.01)
        self.round_trip += (took - self.round_trip) / 4
        self._note_success()
        self._locked(self._deliver, link, answer)

    def _note_failure(self, link: Link, reason: str) -> None:
        self._failures += 1
        self._locked(self._try_again, link)
        if self._failures > 1 and self._links:  # The first may be only a connection that went stale.
            self._report_outage(reason)
            time.sleep(_RETRY_EVERY)

    def _report_outage(self, reason: str) -> None:
        if not self.is_unreachable:
            self.is_unreachable = True
            logger.warning("%s is unreachable, so nothing starts: %s", self._store.title, reason)

    def _note_success(self) -> None:
        if self.is_unreachable:
            logger.warning("%s is back, and work goes on", self._store.title)
        self._outages += self._failures > 0
        self._failures = 0
        self.is_unreachable = False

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

        hear = partial(self._locked, self._hear_ring)
        try:
            with closing(self._store.connect()) as connection:
                while not stopped.is_set():
                    with suppress(Unreachable):
                        connection.listen(self.bell, hear, partial(goes_on, self._outages))
                    stopped.wait(_RETRY_EVERY)
        except Exception as error:
            if not stopped.is_set():  # By then the user may have closed the client.
                self._locked(self._fail_queue, error)


def _start_helper(target: Callable[[Event], None], stopped: Event) -> None:
    Thread(target=target, args=[stopped], name="taskqueue-shared-helper", daemon=True).start()
