"""What the log says when a server is held, given up or back, and when a job is not getting on."""

import logging
from collections.abc import Iterable

from .._scheduling.reporter import LONG_WAIT, Reporter
from .._values.errors import GaveUp
from .._values.events import Event
from .._values.failure import Failure
from .breaker import Breaker
from .gates import ServerGate
from .outcome import printable


def tell_of_hold(reporter: Reporter, gate: ServerGate, breaker: Breaker, now: float, advice: str) -> None:
    hold = breaker.hold
    if hold is None or gate.trouble is not None:
        return
    gate.trouble = "held"
    gate.trouble_since = hold.since
    what = "has turned everything away for" if breaker.has_answered else "has never answered, in"
    whom = "every task" if gate.key is None else "the work for that key or host"
    message = f"the server {what} {now - hold.since:.0f} s ({hold.cause.describe()}); holding {whom}"
    reporter.log("hold", logging.WARNING, f"{message}, and probing until it is back{advice}")


def tell_of_giving_up(reporter: Reporter, gate: ServerGate, error: GaveUp, now: float) -> None:
    if gate.trouble != "gave up":
        gate.trouble_since = gate.trouble_since if gate.trouble else now
        gate.trouble = "gave up"
        reporter.send(Event("gave_up", key=gate.key, failure=Failure(error, error.value)))
        reporter.log("giving up", logging.ERROR, str(error))


def tell_of_recovery(reporter: Reporter, gate: ServerGate, now: float) -> None:
    gate.trouble = None
    name = printable(gate.server.host or "the server")
    message = f"{name} is back after {now - gate.trouble_since:.0f} s, and work goes on"
    reporter.log("recovery", logging.WARNING, message)


def tell_of_no_progress(reporter: Reporter, cause: str, details: Iterable[str]) -> None:
    reporter.warn_once(cause, f"nothing has succeeded for {LONG_WAIT:.0f} s: {'; '.join(details)}")
