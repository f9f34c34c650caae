"""The threads through which one limiter talks to the server, so that the queue's lock never waits for it."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Event, Lock, Thread
from typing import Any, Protocol
from uuid import uuid4

from redis import Redis, exceptions

from .._limits.interface import Owner
from .._support.compat import start_thread
from .._support.log import logger
from .._support.wakeup import Wakeup
from .._time.clock import NEVER
from ._server import TIMEOUT, Server, Unreachable

_RETRY_EVERY = 0.25
_LONGEST_SLEEP = 3600.0


class Caller(Protocol):
    """A limiter, as its link sees it. The link calls it under the queue's lock."""

    @property
    def is_finished(self) -> bool:
        """It is closed, and holds nothing that is worth waiting out an outage for."""

    def request(self, now: float) -> dict[str, Any]:
        """The script's argument. If the call fails, this is called again with no `receive` between."""

    def receive(self, answer: Any, sent: float, now: float) -> None:
        """Take the script's answer to the last request, which was made at `sent`."""


class Link:
    """Runs one script whenever its limiter asks for that, and again until it gets an answer.

    With a `channel`, it also runs the script when another process publishes to `channel` plus our id.
    """

    def __init__(
        self, server: Server, script: str, keys: list[str], owner: Owner, caller: Caller, channel: str = ""
    ) -> None:
        self.round_trip = 0.0
        self.failures = 0  # In a row.
        self.is_unreachable = False
        self._server = server
        self._script = script
        self._keys = keys
        self._owner = owner
        self._caller = caller
        self._channel = channel
        self._wakeup = Wakeup()
        self._thread: Thread | None = None
        self._has_thread = Lock()
        self._stopped = Event()
        self._due = NEVER  # Of the next call, by `time.monotonic`.
        self._is_due_now = False  # Set by our own threads, which do not hold the lock that guards `_due`.
        self._calling_since = NEVER
        self._outages = 0

    # Under the queue's lock

    def call_in(self, seconds: float) -> None:
        """Run the script after this long at the latest."""
        due = time.monotonic() + seconds
        if seconds > 0 and due >= self._due:
            return
        # Ctrl-C may have cut an earlier call short, so one for now goes through every step.
        self._due = min(due, self._due)
        self._wakeup.ring()
        try:
            self._thread = self._thread or start_thread("taskqueue-redis", self._run, daemon=True)
        except RuntimeError as refusal:
            self._owner.limiter_failed(refusal)

    def close(self) -> list[Thread]:
        """The thread ends once the limiter is finished, and has made the calls that are due."""
        self._wakeup.ring()
        return [self._thread] if self._thread and not self.is_unreachable else []

    # On the calling thread

    def _run(self) -> None:
        if not self._has_thread.acquire(blocking=False):
            return  # Ctrl-C made `call_in` forget the first one.
        client = self._server.client()
        our_id = uuid4().hex
        try:
            script = client.register_script(self._script)
            if self._channel:
                self._start_helper(partial(self._listen, self._channel + our_id))
            if not self._server.is_url:
                self._start_helper(self._watch_for_silence)
            while self._wait_until_due():
                try:
                    self._exchange(partial(self._call, client, script, our_id))
                except Unreachable as error:
                    if self._caller.is_finished and self.failures:
                        return
                    self._note_failure(str(error))
        except Exception as error:
            self._fail(error)
        finally:
            self._stopped.set()
            self._server.dispose(client)

    def _wait_until_due(self) -> bool:
        while not self._is_due_now and (wait := self._due - time.monotonic()) > 0:
            if self._caller.is_finished:
                return self._due <= time.monotonic()  # Its last call may have been asked for just now.
            self._wakeup.wait(min(wait, _LONGEST_SLEEP))
        return True

    def _exchange(self, call: Callable[[dict[str, Any]], Any]) -> None:
        request: dict[str, Any] = {}
        sent = 0.0

        def prepare(now: float) -> None:
            nonlocal request, sent
            self._due = NEVER
            self._is_due_now = False
            request = self._caller.request(now)
            sent = now

        self._owner.update(prepare)
        began = self._calling_since = time.monotonic()
        try:
            answer = self._server.attempt(partial(call, request))
        finally:
            self._calling_since = NEVER
        # One slow answer, as when this process was frozen, says little about the next.
        took = min(time.monotonic() - began, 4 * self.round_trip + 0.01)
        self.round_trip += (took - self.round_trip) / 4
        self._note_success()
        self._owner.update(partial(self._caller.receive, answer, sent))

    def _call(self, client: Redis, script: Callable[..., Any], our_id: str, request: dict[str, Any]) -> Any:
        try:
            return script(self._keys, [json.dumps({**request, "id": our_id})])
        except exceptions.ReadOnlyError:
            # After a failover the host name may lead to the new master, but only on a new connection.
            with client.client() as borrower:  # type: ignore[no-untyped-call]
                borrower.connection.disconnect()
            raise

    def _note_failure(self, reason: str) -> None:
        self.failures += 1
        if self.failures > 1:  # The first may be only a connection that went stale.
            self._report_outage(reason)
            time.sleep(_RETRY_EVERY)
        self._is_due_now = True

    def _report_outage(self, reason: str) -> None:
        if not self.is_unreachable:
            self.is_unreachable = True
            logger.warning("Redis at %s is unreachable, so nothing starts: %s", self._server.address, reason)

    def _note_success(self) -> None:
        if self.is_unreachable:
            logger.warning("Redis at %s is back, and work goes on", self._server.address)
        self._outages += self.failures > 0
        self.failures = 0
        self.is_unreachable = False

    def _fail(self, error: Exception) -> None:
        self._owner.update(lambda _: self._owner.limiter_failed(error))

    # On the helper threads

    def _start_helper(self, target: Callable[[], None]) -> None:
        Thread(target=target, name="taskqueue-redis-helper", daemon=True).start()

    def _watch_for_silence(self) -> None:
        """The user's client may wait and retry for a long time before it raises."""
        while not self._stopped.wait(TIMEOUT / 2):
            if time.monotonic() - self._calling_since > TIMEOUT:
                self._report_outage(f"no answer for {TIMEOUT:g} seconds")

    def _listen(self, channel: str) -> None:
        """A lost message only delays the next call, as a limiter that waits also asks now and then."""
        client = self._server.client()
        try:
            while not self._stopped.is_set():
                with suppress(Unreachable):
                    self._server.attempt(partial(self._subscribe, client, channel))
                self._stopped.wait(_RETRY_EVERY)
        except Exception as error:
            if not self._stopped.is_set():  # By then the user may have closed the client.
                self._fail(error)
        finally:
            self._server.dispose(client)

    def _subscribe(self, client: Redis, channel: str) -> None:
        """Returns after an outage, which may have left this connection open to a server that is gone."""
        outages = self._outages
        with client.pubsub() as subscription:
            subscription.subscribe(channel)
            while outages == self._outages and not self._stopped.is_set():
                # The confirmation counts as a message, which makes up for any that came before it.
                if subscription.get_message(timeout=_RETRY_EVERY):
                    self._is_due_now = True
                    self._wakeup.ring()
