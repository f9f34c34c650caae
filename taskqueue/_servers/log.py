"""What the log says when a server is held, given up or back, and when a job is not getting on.

Each trouble is told once, and so is its end. Its *scope* is the whole server, one credential, or one endpoint
of that credential. Trouble in one scope, such as a path whose quota is spent, does not hide that in another.
"""

import logging
from collections.abc import Hashable, Iterable

from .._scheduling.reporter import LONG_WAIT, Reporter
from .._support.recent import remember
from .._values.errors import GaveUp
from .._values.events import Event
from .._values.failure import Failure
from .breaker import Breaker
from .call import Call
from .gates import ServerGate
from .outcome import printable

_WHOLE_SERVER = None


def tell_of_hold(reporter: Reporter, gate: ServerGate, breaker: Breaker, now: float, advice: str) -> None:
    hold = breaker.hold
    if hold is None or _WHOLE_SERVER in gate.troubles:
        return
    gate.troubles[_WHOLE_SERVER] = False, hold.since
    what = "has turned everything away for" if breaker.has_answered else "has never answered, in"
    whom = "every task" if gate.key is None else "the work for that key or host"
    message = f"the server {what} {now - hold.since:.0f} s ({hold.cause.describe()}); holding {whom}"
    reporter.log("hold", logging.WARNING, f"{message}, and probing until it is back{advice}")


def tell_of_giving_up(reporter: Reporter, gate: ServerGate, call: Call, error: GaveUp, now: float) -> None:
    server, account, endpoint = _scopes_of(call)
    message = str(error)
    scope = account if call.account.refusal(call, now) else server
    if call.account.has_given_up_endpoint(call, now):
        message += "; any other path is still tried"
        scope = endpoint
    has_given_up, since = gate.troubles.get(scope, (False, now))
    if not has_given_up:
        remember(gate.troubles, scope, (True, since))
        reporter.send(Event("gave_up", key=gate.key, failure=Failure(error, error.value)))
        reporter.log("giving up", logging.ERROR, message)


def tell_of_recovery(reporter: Reporter, gate: ServerGate, call: Call, now: float) -> None:
    """The call has been answered. That ends no trouble unless the next one like it would be sent too."""
    if call.backend.breaker.hold or call.account.credit.hold_for(call) or call.account.refusal(call, now):
        return
    server, account, endpoint = _scopes_of(call)
    # An endpoint that is spared may work although its credential is given up.
    scopes = (server, endpoint) if call.account.credit.is_given_up_for_all else (server, account, endpoint)
    if beginnings := [gate.troubles.pop(scope)[1] for scope in scopes if scope in gate.troubles]:
        name = printable(gate.server.host or "the server")
        message = f"{name} is back after {now - min(beginnings):.0f} s, and work goes on"
        reporter.log("recovery", logging.WARNING, message)


def tell_of_no_progress(reporter: Reporter, cause: str, details: Iterable[str]) -> None:
    reporter.warn_once(cause, f"nothing has succeeded for {LONG_WAIT:.0f} s: {'; '.join(details)}")


def _scopes_of(call: Call) -> tuple[Hashable, Hashable, Hashable]:
    account = call.credential, call.model
    return _WHOLE_SERVER, account, (account, call.endpoint)
