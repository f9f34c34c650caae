"""While a server is *held*, only one call at a time may go to it, as a *probe*.

This is the open state of a circuit breaker, with its half-open trials. Calls wait for the hold to end. Once
the queue has *given up*, they fail unsent instead, though a probe still goes now and then.
"""

from .._time.clock import NEVER
from .._values.errors import GaveUp
from .call import Call
from .outcome import CallOutcome

LONGEST_GAP = 10.0  # Seconds between probes.
STALE_AFTER = 60.0  # Seconds, after which a failure, or a probe that is still out, says nothing about now.
GIVEN_UP_FOR = 300.0  # The same for having given up.


class Hold:
    """Attributes:
    since: When it began.
    cause: The latest failure.
    probe: The call that is out as a probe, if any.
    probe_at: When the next probe may go. While one is out, when to stop waiting for that.
    gave_up_because: Set once the queue has given up.
    """

    def __init__(self, now: float, cause: CallOutcome) -> None:
        self.since = now
        self.cause = cause
        self.probe: Call | None = None
        self.probe_at = -NEVER
        self.gave_up_because: str | None = None
        self._gave_up_at = NEVER
        self._tried_fallback = -1

    def is_probed_by(self, call: Call) -> bool:
        return self.probe is not None and call.probe is self.probe

    def ready_at(self, call: Call, now: float) -> float:
        """Raises `GaveUp` if the queue has given up, unless a probe is due or may yet succeed."""
        if self.is_probed_by(call):
            return now  # The probe has made this call, and may be waiting for it.
        if now < self.probe_at and (error := self.give_up_error()):
            raise error
        return self.probe_at

    def give_up_error(self) -> GaveUp | None:
        if self.gave_up_because is None or self.probe is not None:
            return None
        return gave_up(self.gave_up_because, self.cause)

    def note_start(self, call: Call, now: float, patience: float = STALE_AFTER) -> None:
        """The call goes as a probe. Others wait for its answer for at most `patience` seconds."""
        if not self.is_probed_by(call):
            self.probe = call.probe = call.probe or call
            self.probe_at = now + patience

    def note_end(self, call: Call, now: float) -> None:
        """If a probe has ended and has shown nothing, the next may go at once."""
        if self.probe is call:
            self.plan_probe(now)

    def plan_probe(self, when: float) -> None:
        self.probe = None
        self.probe_at = when

    def quiet_at(self) -> float:
        """When it may be forgotten, if no call comes."""
        return self.probe_at + (GIVEN_UP_FOR if self.gave_up_because else STALE_AFTER)

    def give_up(self, now: float, reason: str) -> None:
        self.gave_up_because = reason
        self._gave_up_at = now
        self.plan_probe(now + LONGEST_GAP)

    def offer_fallback(self, call: Call, now: float) -> None:
        """No call like this one has ever failed.

        Code that has been told of the giving up may fall back on another call, which the queue could not try
        before. So the first such call to come goes as a probe at once, and so does the fallback of that.
        """
        if call.added_at >= self._gave_up_at and call.fallback > self._tried_fallback and self.probe is None:
            self._tried_fallback = call.fallback
            self.plan_probe(now)


def gave_up(reason: str, cause: CallOutcome) -> GaveUp:
    error = GaveUp(f"gave up on {cause.host or 'the server'}, as {reason}", cause.value)
    error.__cause__ = cause.error if cause.failure is None else cause.failure.error
    return error
