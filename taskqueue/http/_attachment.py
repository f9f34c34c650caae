"""What takes the requests of a client, a host or a queue's own tasks through that queue."""

import re
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

from .._engine.options import Options
from .._runners.running import enclosing
from .._scheduling.job import Attempt
from .._scheduling.lifecycle import ENDED, FINAL
from .._scheduling.scheduler import Scheduler
from .._scheduling.terms import Terms
from .._values.stats import State
from ._body import run_blocking
from ._clients.exchange import Exchange
from ._request import RetryLoop

# Clouds keep their credentials at these addresses, and an SDK expects to learn at once that there are none.
_LINK_LOCAL = re.compile(r"169\.254\.\d+\.\d+(:|$)|\[(fe[89ab].:|fd00:ec2:)|metadata\.google\.internal\b")
_NO_OPTIONS = Options(Terms(), {})  # A request takes all its terms from the task around it.
_MOST_HOSTS_NAMED = 10


class Attachment:
    """What carries the requests of one client or host through a queue.

    Attributes:
        queue: Has the `_engine`, which a fork replaces, and the `_options`.
        key: The user's function that says whose limits a request counts against.
    """

    def __init__(self, queue: Any, key: Callable[[Any], Hashable] | None) -> None:
        self.queue = queue
        self.key = key

    def has_ended(self) -> bool:
        """A queue that was shut down still carries requests until its last task has ended."""
        engine = self.queue._engine
        scheduler = engine.scheduler
        state = scheduler.lifecycle.state
        if state not in ENDED or (state not in FINAL and scheduler.gate.running + scheduler.gate.waiting):
            return False
        return not any(supervisor is engine.attempts for supervisor, _, _ in enclosing())

    def is_gone(self) -> bool:
        scheduler = self.queue._engine.scheduler
        admission = scheduler.admission
        return scheduler.lifecycle.state in ENDED and not (admission.waiting or admission.attempts)

    def send(self, exchange: Exchange) -> Any:
        """Gives the last response, or raises the client's last error or the queue's own.

        Unless the exchange is blocking, the result must be awaited.
        """
        sending = RetryLoop(self.queue, self.key, exchange).send()
        return run_blocking(sending) if exchange.is_blocking else sending


def carrier_in_task(
    engine: Any, attempt: Attempt, host: str, carrier: Attachment | None
) -> Attachment | None:
    """A task of an `http_queue` is making a request. `carrier` is whatever has a better claim to that."""
    is_unclaimed = carrier is None and engine.settings.carries_all
    if is_unclaimed and not (_LINK_LOCAL.match(host) or _is_in_own_pause(engine.scheduler, attempt)):
        own = Attachment(SimpleNamespace(_engine=engine, _options=_NO_OPTIONS), None)
        return None if attempt.is_over and own.has_ended() else own
    is_ours = carrier is not None and carrier.queue._engine is engine
    missed = engine.settings.classifier.rules.missed_hosts
    if not is_ours and missed is not None and len(missed) < _MOST_HOSTS_NAMED:
        missed[host] = None
    return carrier


def _is_in_own_pause(scheduler: Scheduler, attempt: Attempt) -> bool:
    """A task may pause its queue while it fetches a new token. That request could never get its turn."""
    return attempt.paused_at == scheduler.admission.paused_at and scheduler.lifecycle.state is State.PAUSED
