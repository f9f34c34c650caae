"""Whether a server still takes a credential. Its credit may be spent, or the credential may be turned down.

A *rejection* is a reply that turns it down, such as a 401. Once the queue has *given up* on a credential, its
calls fail unsent, but for a *probe* now and then.

One path often has a daily quota or a price of its own, and a job may do well without that path. So giving up
holds only for the endpoints that have turned the credential down, until several have.
"""

from collections.abc import Hashable

from .._values.errors import GaveUp
from .call import Call
from .hold import Hold
from .outcome import CallOutcome

REJECTIONS_TO_GIVE_UP = 50  # Fewer in a row may well be about single items.
# Once so many endpoints have turned it down, all are given up, as each item may have a path of its own.
ENDPOINTS_FOR_ALL = 3

_REASONS: dict[int | None, str] = {
    402: "it has asked for payment for {} tasks in a row; add credit",
    404: "it has not found the model for {} tasks in a row; check its name",
}
_OTHER_REASON = "it has turned down the credentials of {} tasks in a row; check the key or token"


class Credit:
    """Attributes:
    hold: Set once the queue has given up, until a probe succeeds.
    was_accepted: The server has ever served a call with this credential, and not with a rejection.
    """

    def __init__(self) -> None:
        self.hold: Hold | None = None
        self.was_accepted = False
        self._rejections = 0  # In a row.
        self._unsent = 0  # How many calls in a row have come to an endpoint that is given up.
        self._endpoints: set[Hashable] = set()  # Those that have turned the credential down.
        # A reply that says the credit is spent clears this, until a call succeeds that cannot be repeated.
        # A repeatable call may be free, so its success proves nothing.
        self._may_have_credit = True

    def hold_for(self, call: Call) -> Hold | None:
        is_affected = call.endpoint in self._endpoints or len(self._endpoints) >= ENDPOINTS_FOR_ALL
        return self.hold if is_affected else None

    def refusal_of_all_work(self) -> GaveUp | None:
        """Gives an error if many calls in a row have come to endpoints that are given up.

        Each task may call one of those first, and so never get to the endpoints that still work.
        """
        return self.hold.refusal() if self.hold and self._unsent >= REJECTIONS_TO_GIVE_UP else None

    def ready_at(self, call: Call, now: float) -> float:
        """Raises `GaveUp` unless the call may go, or a probe may yet succeed."""
        hold = self.hold_for(call)
        if hold is None:
            self._unsent = 0
            return now
        self._unsent += hold.probe is None  # While a probe is out, the call waits and does not fail.
        return hold.ready_at(call, now)

    def note_accepted(self, call: Call) -> None:
        self.was_accepted = True
        self._may_have_credit |= call.is_repeatable is False
        self._rejections = 0
        self.lift_hold(call)

    def lift_hold(self, call: Call) -> None:
        """Only the probe can lift a hold, as any other call may have been sent before the credit ran out."""
        if self.hold is None or self.hold.is_probed_by(call):
            self.hold = None
            self._endpoints.clear()
            self._unsent = 0

    def note_rejection(self, call: Call, outcome: CallOutcome, now: float) -> None:
        """The server has turned down the credentials, asks for payment, or does not know the model."""
        is_held = self.hold_for(call) is not None
        self._rejections = max(self._rejections + 1, REJECTIONS_TO_GIVE_UP * is_held)
        self._note_endpoint(call)
        if self._rejections >= REJECTIONS_TO_GIVE_UP:
            self._give_up(now, _REASONS.get(outcome.status, _OTHER_REASON).format(self._rejections), outcome)

    def note_exhaustion(self, call: Call, outcome: CallOutcome, now: float) -> None:
        """The server says that credit is used up.

        A payment or an order may only have lacked funds of its own. So it takes two such calls to give up.
        """
        may_be_its_own = (
            call.is_repeatable is False and outcome.status in (402, 403) and self._may_have_credit
        )
        self._may_have_credit = False
        self._note_endpoint(call)
        if not may_be_its_own:
            reason = "its credit or quota is used up; add credit, or wait until the quota is renewed"
            self._give_up(now, reason, outcome)

    def _note_endpoint(self, call: Call) -> None:
        if len(self._endpoints) < ENDPOINTS_FOR_ALL:
            self._endpoints.add(call.endpoint)

    def _give_up(self, now: float, reason: str, cause: CallOutcome) -> None:
        self.hold = Hold(now, cause)
        self.hold.give_up(now, reason)
