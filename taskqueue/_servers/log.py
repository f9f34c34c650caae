"""What the log says when a server is held, given up or back, and when a job is not getting on.

While a server is *held*, its calls wait, but for a probe now and then. Once the queue has *given up*, they
fail unsent instead. The *scope* of a trouble is the whole server, one account (a credential with a model), or
one endpoint of an account. Each scope's trouble is told once, so a spent path does not hide a later outage.
"""

import logging
from collections.abc import Hashable, Iterable

from .._scheduling.reporter import LONG_WAIT, Reporter
from .._support.recent import remember
from .._time.clock import NEVER
from .._values.errors import GaveUp
from .._values.events import Event
from .._values.failure import Failure
from .breaker import Breaker
from .call import Call
from .gates import ServerGate, Trouble
from .outcome import printable

_WHOLE_SERVER = None


def tell_of_hold(reporter: Reporter, gate: ServerGate, breaker: Breaker, now: float, advice: str) -> None:
    hold = breaker.hold
    if hold is None or _WHOLE_SERVER in gate.troubles:
        return
    gate.troubles[_WHOLE_SERVER] = Trouble(hold.since, is_given_up=False)
    what = "has turned everything away for" if breaker.has_answered else "has never answered, in"
    whom = "every task" if gate.key is None else "the work for that key or host"
    message = f"the server {what} {now - hold.since:.0f} s ({hold.cause.describe()}); holding {whom}"
    reporter.log(
        "hold", logging.WARNING, f"{message}, and probing until it is back or patience= ends{advice}"
    )


def tell_of_giving_up(reporter: Reporter, gate: ServerGate, call: Call, error: GaveUp, now: float) -> None:
    message = str(error)
    scope: Hashable = _WHOLE_SERVER
    if call.account.has_given_up_endpoint(call, now):
        message += "; any other path is still tried" if call.host else ""  # A task has no path.
        scope = _scope_of_endpoint(call)
    elif call.account.give_up_error(call, now):
        scope = _scope_of_account(call)
    trouble = gate.troubles.get(scope, Trouble(now, is_given_up=False))
    if not trouble.is_given_up:
        remember(gate.troubles, scope, Trouble(trouble.since, is_given_up=True))
        reporter.send(Event("gave_up", key=gate.key, failure=Failure(error, error.value)))
        reporter.log("giving up", logging.ERROR, message)


def tell_of_recovery(reporter: Reporter, gate: ServerGate, call: Call, now: float) -> None:
    """The call has been answered. That ends no trouble unless the next one like it would be sent too."""
    if (
        call.backend.breaker.hold
        or call.account.credit.hold_for(call)
        or call.account.give_up_error(call, now)
    ):
        return
    scopes = [_WHOLE_SERVER, _scope_of_endpoint(call)]
    if not call.account.credit.is_given_up_for_all:  # Even then, an endpoint that has kept working is called.
        scopes.append(_scope_of_account(call))
    since = min((gate.troubles.pop(it).since for it in scopes if it in gate.troubles), default=NEVER)
    if gate.back_at <= since < NEVER:  # Troubles that overlap are over with the first of them.
        gate.back_at = now
        name = printable(gate.server.host or "the server")
        reporter.log(
            "recovery", logging.WARNING, f"{name} is back after {now - since:.0f} s, and work goes on"
        )


def tell_of_no_progress(reporter: Reporter, cause: str, details: Iterable[str]) -> None:
    reporter.warn_once(cause, f"nothing has succeeded for {LONG_WAIT:.0f} s: {'; '.join(details)}")


def _scope_of_account(call: Call) -> Hashable:
    return call.credential, call.model


def _scope_of_endpoint(call: Call) -> Hashable:
    return call.credential, call.model, call.endpoint
