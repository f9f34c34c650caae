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
ENDPOINTS_FOR_ALL = 3  # So many stand for the rest, as each item of a job may have a path of its own.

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
        self._may_be_left = True  # As its latest call that cannot be repeated showed. Others may be free.

    def hold_for(self, call: Call) -> Hold | None:
        is_affected = call.endpoint in self._endpoints or len(self._endpoints) >= ENDPOINTS_FOR_ALL
        return self.hold if is_affected else None

    def refusal_of_all_work(self) -> GaveUp | None:
        """Tasks may never get to the endpoints that are left, as they call one that is given up first."""
        return self.hold.refusal() if self.hold and self._unsent >= REJECTIONS_TO_GIVE_UP else None

    def ready_at(self, call: Call, now: float) -> float:
        """Raises `GaveUp` unless the call may go, or a probe may yet succeed."""
        hold = self.hold_for(call)
        if hold is None:
            self._unsent = 0
            return now
        self._unsent += hold.probe is None
        return hold.ready_at(call, now)

    def note_accepted(self, call: Call) -> None:
        self.was_accepted = True
        self._may_be_left |= call.is_repeatable is False
        self._rejections = 0
        self.lift_hold(call)

    def lift_hold(self, call: Call) -> None:
        """The call was not turned down. That shows nothing if it was under way when the credit ran out."""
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
        """A payment or an order may be turned down for a balance of its own, so one such call is no proof."""
        may_be_its_own = call.is_repeatable is False and outcome.status in (402, 403) and self._may_be_left
        self._may_be_left = False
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
