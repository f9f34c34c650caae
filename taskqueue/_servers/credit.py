"""Whether a server still takes a credential. Its credit may be spent, or the credential may be turned down.

A *rejection* is a reply that turns it down, such as a 401. Once the queue has *given up* on a credential, its
calls fail unsent, but for a *probe* now and then.

One path often has a daily quota or a price of its own, and a job may do well without that path. So giving up
holds only for the endpoints that have turned the credential down, until several have. Even then it spares
those that have worked since the first of them was given up.
"""

from collections.abc import Hashable

from .._support.recent import remember
from .call import Call
from .hold import Hold
from .outcome import CallOutcome

REJECTIONS_TO_GIVE_UP = 50  # Fewer in a row may well be about single items.
# Once so many endpoints in a row turn it down, all are given up, as each item may have a path of its own.
ENDPOINTS_FOR_ALL = 3
_MOST_HOLDS = 1000
_ALL_ENDPOINTS = object()

_REASONS: dict[int | None, str] = {
    402: f"it has asked for payment for {REJECTIONS_TO_GIVE_UP} calls in a row; add credit",
    404: f"it has not found the model for {REJECTIONS_TO_GIVE_UP} calls in a row; check its name",
}
_OTHER_REASON = (
    f"it has turned down the credentials of {REJECTIONS_TO_GIVE_UP} tasks in a row; check the key or token"
)


class Credit:
    """Attributes:
    holds: For each endpoint that the queue has given up on, until a probe there succeeds.
    was_accepted: The server has ever served a call with this credential, and not with a rejection.
    """

    def __init__(self) -> None:
        self.holds: dict[Hashable, Hold] = {}
        self.was_accepted = False
        # Since a call was last accepted: how many were rejected, and which endpoints have turned any down.
        self._rejections = 0
        self._endpoints: set[Hashable] = set()
        self._spared: dict[Hashable, None] = {}  # The endpoints that have worked while another was held.
        # A reply that says the credit is spent clears this, until a call succeeds that cannot be repeated.
        # A repeatable call may be free, so its success proves nothing.
        self._may_have_credit = True

    @property
    def is_given_up_for_all(self) -> bool:
        return _ALL_ENDPOINTS in self.holds

    def hold_for(self, call: Call) -> Hold | None:
        if not self.holds or call.endpoint in self._spared:
            return None
        return self.holds.get(_ALL_ENDPOINTS) or self.holds.get(call.endpoint)

    def note_accepted(self, call: Call) -> None:
        self.was_accepted = True
        self._may_have_credit |= call.is_repeatable is False
        self._rejections = 0
        self._endpoints.clear()
        self.lift_hold(call)
        if self.holds and not self.hold_for(call):
            remember(self._spared, call.endpoint, None, _MOST_HOLDS)

    def lift_hold(self, call: Call) -> None:
        """Only its probe can lift a hold, as any other call may have been sent before the credit ran out."""
        if call.probe is not None:
            self.holds = {endpoint: it for endpoint, it in self.holds.items() if not it.is_probed_by(call)}

    def note_rejection(self, call: Call, outcome: CallOutcome, now: float) -> None:
        """The server has turned down the credentials, asks for payment, or does not know the model."""
        self._rejections += 1
        self._endpoints.add(call.endpoint)
        if self._rejections >= REJECTIONS_TO_GIVE_UP or self.hold_for(call):
            self._give_up(call, now, _REASONS.get(outcome.status, _OTHER_REASON), outcome)

    def note_exhaustion(self, call: Call, outcome: CallOutcome, now: float) -> None:
        """The server says that credit is used up.

        A payment or an order may only have lacked funds of its own. So it takes two such calls to give up.
        """
        may_be_its_own = (
            call.is_repeatable is False and outcome.status in (402, 403) and self._may_have_credit
        )
        self._may_have_credit &= self.hold_for(call) is not None  # A probe that fails is no news.
        self._endpoints.add(call.endpoint)
        if self.hold_for(call) or not may_be_its_own:
            reason = "its credit or quota is used up; add credit, or wait until the quota is renewed"
            self._give_up(call, now, reason, outcome)

    def _give_up(self, call: Call, now: float, reason: str, cause: CallOutcome) -> None:
        if call.endpoint in self._spared:
            self._spared.clear()  # What has kept them working has run out too.
        is_for_all = len(self._endpoints) >= ENDPOINTS_FOR_ALL or self.is_given_up_for_all
        if is_for_all:
            self._endpoints.clear()
            self.holds.clear()
        hold = Hold(now, cause)
        hold.give_up(now, reason)
        remember(self.holds, _ALL_ENDPOINTS if is_for_all else call.endpoint, hold, _MOST_HOLDS)
