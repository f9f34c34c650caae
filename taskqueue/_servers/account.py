"""What a server has said to one credential: to wait, that its credit is spent, or what quota it has left.

There is one `Account` for each credential and model, so none of that stops another credential. A *call* is an
HTTP request, or a task that counts as one, over all its tries. A *stop* is a wait that the server has named.

A long stop may be about one endpoint only, as a search often has a small quota of its own. So while one
endpoint is stopped, a single call to another goes as a *trial*. If the trial is served, the stop holds for
its own endpoint alone. If the trial is told to wait too, its stop holds for all endpoints.

A *refusal* is a reply that asks the client to send less, such as a 429.

`NEVER` is infinity, so a time of `-NEVER` is before any other.
"""

from collections.abc import Hashable
from typing import NamedTuple

from .._time.clock import NEVER
from .._values.errors import GaveUp
from .backend import Backend
from .call import Call
from .credit import Credit
from .hold import STALE_AFTER, gave_up
from .outcome import CallOutcome
from .quotas import StatedQuotas

LONG_STOP = 30.0  # Seconds. A shorter stop is not worth a trial.
REFUSALS_TO_SET_APART = 4  # So many excess refusals may get an account a backend of its own.


class Stop(NamedTuple):
    """A wait that the server has named, with the reply that named it."""

    until: float
    cause: CallOutcome | None = None
    too_long: bool = False  # The wait is longer than the user's `max_cooldown`, so calls fail instead.


_NO_STOP = Stop(-NEVER)


class Account:
    """Attributes:
    backend: Tracks whether the server is up, and the rate and concurrency that the queue has found it to
        take. The accounts of one model share a backend, unless one proves to have limits of its own.
    quotas: Paces calls by the quotas that replies state. It is `None` if the user has turned that off.
    credit: Knows whether the server still takes the credential. It has a *hold* for each endpoint that the
        queue has given up on. Calls there fail unsent, except for one now and then that tests the server.
    calls: How many of the account's calls wait, back off or are in flight.
    served: How many of its calls have been served.
    refused: How many refusals it has had, apart from those that may have happened under any load.
    """

    def __init__(self, backend: Backend, quotas: StatedQuotas | None) -> None:
        self.backend = backend
        self.quotas = quotas
        self.credit = Credit()
        self.calls = self.served = self.refused = 0
        self.used_at = -NEVER
        self.stop = _NO_STOP  # For all its endpoints.
        self.latest_stop_ends = -NEVER
        self.stopped_since = NEVER  # The earliest end of a stop since a call was last served.
        self.endpoint_stops: dict[Hashable, Stop] = {}
        self._are_endpoints_apart: bool | None = None  # Whether they stop separately. `None` is unknown.
        self._trial: Call | None = None
        self._excess_refusals = 0.0  # Each refusal adds 1, and each served call takes off a half.
        # When that excess began: the other accounts' refusals, their served calls, and this one's refusals.
        self._counts_before = (0, 0, 0)

    def stop_for(self, call: Call) -> Stop:
        own = self.endpoint_stops.get(call.endpoint, _NO_STOP)
        return own if own.until > self.stop.until else self.stop

    def is_stopped(self, call: Call, now: float) -> bool:
        is_spent = self.quotas is not None and self.quotas.allows_at(call.demand, now) > now + LONG_STOP
        return is_spent or self.stop_for(call).until > now

    def give_up_error(self, call: Call, now: float) -> GaveUp | None:
        """The error that fails the call unsent, if its stop is too long or the credential is given up."""
        stop = self.stop_for(call)
        if stop.cause is not None and stop.too_long and stop.until > now:
            seconds = stop.cause.wait or stop.until - now
            reason = f"it asks for a wait of {seconds:.0f} s; to wait that long, raise max_cooldown="
            return gave_up(reason, stop.cause)
        hold = self.credit.hold_for(call)
        return hold.give_up_error() if hold else None

    def has_given_up_endpoint(self, call: Call, now: float) -> bool:
        """Whether the queue has given up on the call's endpoint in particular, and not on all of them."""
        stop = self.endpoint_stops.get(call.endpoint, _NO_STOP)
        return call.endpoint in self.credit.holds or (stop.too_long and stop.until > now)

    def ready_at(self, call: Call, now: float) -> float:
        """When the call may go, given that no stop applies to it. While a trial is out, it must wait."""
        if self.endpoint_stops and self._needs_trial(now):
            return now if self._trial is None else NEVER
        return now if self.quotas is None else self.quotas.ready_at(call.demand, now)

    def _needs_trial(self, now: float) -> bool:
        self.endpoint_stops = {name: stop for name, stop in self.endpoint_stops.items() if stop.until > now}
        return bool(self.endpoint_stops) and self._are_endpoints_apart is None

    def note_start(self, call: Call, now: float) -> None:
        self.used_at = now
        if hold := self.credit.hold_for(call):
            hold.note_start(call, now)
        if self.endpoint_stops and self._needs_trial(now):
            self._trial = call

    def note_end(self, call: Call, now: float) -> None:
        """A try of the call has ended, with any outcome. If it was the trial, another call may now be."""
        if self._trial is call:
            self._trial = None
        if hold := self.credit.hold_for(call):
            hold.note_end(call, now)

    def note_served(self, call: Call) -> None:
        self.served += 1
        self.stopped_since = NEVER
        if self._excess_refusals:
            self._excess_refusals = max(0.0, self._excess_refusals - 0.5)
        if self._trial is call:
            self._are_endpoints_apart = True
            if self.quotas is not None:
                self.quotas.forget_spent()
            if self.backend.finder is not None:
                # The finder works out the server's rate. It has lowered that for all endpoints because of a
                # stop that has now proved to be about one of them.
                self.backend.finder.forget()

    def note_stop(self, call: Call, stop: Stop, may_be_for_endpoint: bool) -> None:
        """Record a stop, either for the call's endpoint or for the whole account."""
        self.latest_stop_ends = stop.until
        self.stopped_since = min(self.stopped_since, stop.until)
        is_another_stopped = any(name != call.endpoint for name in self.endpoint_stops)
        if may_be_for_endpoint and is_another_stopped and call.endpoint not in self.endpoint_stops:
            # A second endpoint is stopped. That calls for a new trial if endpoints had seemed to stop
            # separately, and otherwise shows that they stop together.
            self._are_endpoints_apart = None if self._are_endpoints_apart else False
        if may_be_for_endpoint and self._are_endpoints_apart is not False:
            earlier = self.endpoint_stops.get(call.endpoint, _NO_STOP)
            self.endpoint_stops[call.endpoint] = stop if stop.until > earlier.until else earlier
        elif stop.until > self.stop.until:
            self.stop = stop

    def note_refusal(self, all_refused: int, all_served: int) -> bool:
        """Count a refusal. Returns whether this account alone keeps being refused, and so has its own limits.

        The arguments are the whole server's counts, without this refusal. The account is alone if, since its
        excess began, the others have had at most half as many refusals as it has, and at least as many served
        calls as it has had refusals.
        """
        if not self._excess_refusals:
            self._counts_before = all_refused - self.refused, all_served - self.served, self.refused
        self.refused += 1
        self._excess_refusals += 1
        others_refused, others_served, own_refused = self._counts_before
        others_refused = all_refused + 1 - self.refused - others_refused
        others_served = all_served - self.served - others_served
        is_alone = others_refused <= (self.refused - own_refused) / 2 <= others_served / 2
        return is_alone and self._excess_refusals >= REFUSALS_TO_SET_APART

    def quiet_at(self) -> float:
        """When the account's stops, holds and quotas will have run out, so that it can be forgotten."""
        # A stop that made the queue give up is kept for longer, so the log can say when the server is back.
        stops = (it.until + STALE_AFTER * it.too_long for it in (self.stop, *self.endpoint_stops.values()))
        holds = (it.quiet_at() for it in self.credit.holds.values())
        return max(*stops, *holds, self.quotas.quiet_at() if self.quotas else -NEVER)
