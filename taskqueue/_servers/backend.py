"""A backend is whatever serves a set of calls, and so has one health and one set of limits to be found.

A server has one for each model. Its credentials share that, unless one of them proves to have limits of its
own.
"""

from collections import Counter
from collections.abc import Callable, Hashable

from .._limits.finder import Finder
from .._limits.slot_finder import SlotFinder
from .._support.recent import remember
from .._time.clock import NEVER
from .._values.outcome import Kind
from .._values.retry import Backoff
from .breaker import GAP_SHARE, Breaker, gap_after
from .call import FAULTS_OF_A_BAD_CALL, Call
from .hold import LONGEST_GAP, Hold
from .outcome import TROUBLE, CallOutcome
from .patience import Outlook, Patience, Verdict, verdict_on

BACKOFF = Backoff.exponential(0.25, max_delay=30, jitter=0.5)
# Under a tight limit, most refused calls are overtaken by others, and then succeed after all. Each that does
# makes so many more such failures believed.
TRUSTED_RETRIES = 6
# A *contrast* is a call that is served at its first try, followed by a retry that fails. After so many with
# no retry served, the failures are about the calls, and what those have taught about limits is forgotten.
# A call's own contrasts count twice, as one bad call may be retried only seldom.
CONTRASTS_TO_RETRACT = 6
MOST_ENDPOINTS = 1000


class Backend:
    """Attributes:
    finder: Finds its rate and its cap from refusals, unless the user has turned that off.
    calls: Those that wait, back off or are in flight.
    served: How many calls it has served.
    working: The endpoints whose latest call was served.
    distrusted: The kinds of failure with which a bad call has misled the finder, until a retry succeeds.
    """

    def __init__(
        self,
        finder: Finder | None,
        new_slots: Callable[[bool], SlotFinder] | None,
        patience: Patience,
        has_answered: bool,
    ) -> None:
        """`new_slots` is told whether the calls are unsafe to repeat."""
        self.finder = finder
        self.breaker = Breaker(has_answered)
        self.calls: dict[Call, None] = {}
        self.served = 0
        self.working: dict[Hashable, None] = {}
        self.distrusted: set[Kind] = set()
        self.slots: dict[Hashable, SlotFinder | None] = {}
        self.open_replies: set[Call] = set()  # The calls whose body is being read.
        self._new_slots = new_slots
        self._patience = patience
        self._trusted_retries: Counter[Kind] = Counter()
        self._contrasts: Counter[Kind] = Counter()
        self._served_at_contrast = 0
        # For endpoints that have failed: whether each was retried.
        self._repeatable: dict[Hashable, bool] = {}

    def add(self, call: Call) -> None:
        """Each endpoint has slots of its own, so long polls never keep quick calls out.

        But a crawl has a new endpoint for each page. So the first call to each goes by the common slots.
        """
        call.backend = self
        self.calls[call] = None
        if self._new_slots is None:
            return
        is_cautious = call.is_repeatable is False
        name = call.endpoint, is_cautious
        if name not in self.slots:
            remember(self.slots, name, None, MOST_ENDPOINTS)
            name = None, is_cautious
        call.slots = self.slots.get(name)
        if call.slots is None:
            call.slots = self.slots[name] = self._new_slots(is_cautious)

    def remove(self, call: Call) -> None:
        self.calls.pop(call, None)
        if call.failures:
            self.breaker.forget(call)

    def may_probe(self, call: Call) -> bool:
        """A call that cannot be repeated would be lost if it failed, so it probes only if no other could."""
        if call.failures or call.is_repeatable or self._repeatable.get(call.endpoint):
            return True
        others = (other for other in self.calls if other.account is call.account)
        return not any(other.failures or other.is_repeatable for other in others)

    def has_failed(self, call: Call) -> bool:
        """Whether a call to the same endpoint ever has."""
        return call.endpoint in self._repeatable

    def note_success(self, call: Call) -> None:
        self.served += 1
        if call.endpoint not in self.working:
            remember(self.working, call.endpoint, None, MOST_ENDPOINTS)
        if call.failures:
            self.distrusted.clear()
            self._contrasts.clear()
            for start in call.suspicion.lessons:
                start.limiter.prove()
        if call.suspicion.times_overtaken > 1:
            self._trusted_retries[call.suspicion.kind] = TRUSTED_RETRIES
        self.breaker.note_success(call)

    def doubt_about(self, call: Call, outcome: CallOutcome) -> int:
        """A call that others have got past has failed again. Gives the outcome's `doubt`."""
        if self._trusted_retries[outcome.kind] > 0:
            self._trusted_retries[outcome.kind] -= 1
            return 0
        self._contrasts[outcome.kind] += self.served > self._served_at_contrast
        self._served_at_contrast = self.served
        is_wait_its_own = outcome.wait and call.is_on_its_own
        contrasts = self._contrasts[outcome.kind] + call.suspicion.times_overtaken
        if contrasts < CONTRASTS_TO_RETRACT and not is_wait_its_own:
            return call.suspicion.times_overtaken
        for start in call.suspicion.lessons:
            if start.limiter.retract(start):
                self.distrusted.add(outcome.kind)
        return FAULTS_OF_A_BAD_CALL

    def retry_in(self, call: Call, outcome: CallOutcome, now: float, outlook: Outlook) -> float | None:
        """The seconds until a call that has just failed is tried again, or `None` if it is not."""
        is_repeatable = outcome.retry_in is not None
        remember(self._repeatable, call.endpoint, is_repeatable and self._repeatable.get(call.endpoint, True))
        if outcome.kind not in TROUBLE:
            call.backoffs += 1
            return (
                outcome.retry_in if call.are_retries_a_bound or call.backoffs <= call.most_retries else None
            )

        self.working.pop(call.endpoint, None)
        breaker = self.breaker
        patience = self._patience
        verdict = verdict_on(call, outcome, breaker, self.calls, self.served, patience, outlook)
        if breaker.hold is not None and breaker.hold.gave_up_because:
            pass
        elif verdict is Verdict.GIVE_UP:
            self.give_up(now, outcome)
        elif verdict is not Verdict.RETRY and not call.are_retries_a_bound:
            self._let_fail(now, call, verdict)
            return None
        ends = [breaker.failing_since + it for it in (patience.for_bad_calls, patience.short, patience.long)]
        time_left = min((end for end in ends if end > call.began_at), default=NEVER) - now
        if breaker.hold is not None and breaker.hold.probe is None and not breaker.hold.gave_up_because:
            breaker.hold.probe_at = min(breaker.hold.probe_at, now + time_left)
        if not is_repeatable or call.are_retries_a_bound:
            return outcome.retry_in
        delay = self._delay(call, outcome, now, max(0.0, time_left), outlook)
        if not outcome.wait:
            breaker.busy_until = max(breaker.busy_until, now + delay)
        return delay

    def _delay(
        self, call: Call, outcome: CallOutcome, now: float, time_left: float, outlook: Outlook
    ) -> float:
        """`time_left` is that until the next end of a patience, at which a last try is due."""
        if outcome.wait and not call.is_on_its_own:
            # Another call goes first when the wait is over, in case it was meant for this one alone.
            delay = outcome.wait + gap_after(0) * (len(self.calls) > 1 or outlook.has_untried())
            return min(delay, max(0.0, call.account.stopped_since + self._patience.long - now))
        # One of a job's last calls cannot be overtaken, so in a hold it is enough that it is a suspect.
        was_passed = call.suspicion.times_overtaken or (
            self.breaker.hold is not None and self.breaker.is_suspect(call.suspicion)
        )
        may_be_bad = outcome.kind is Kind.REFUSED and was_passed and not outlook.is_capped_out()
        if self.breaker.hold is not None and not may_be_bad:
            return 0.0  # The hold does the waiting.
        call.backoffs += 1
        backoff = BACKOFF.delay(call.backoffs)
        age = now - call.suspicion.since
        if may_be_bad and not (call.is_bad and self.breaker.hold is None):
            return backoff
        if may_be_bad:
            # It may be refused for the whole of its patience, and should not cost many calls meanwhile.
            return min(max(backoff, GAP_SHARE * age), max(backoff, self._patience.long - age))
        if outcome.kind is Kind.REFUSED or outcome.never_left:
            return min(backoff, gap_after(age))  # Bad luck must not make it wait ever longer.
        if not self.breaker.is_one_call or call.suspicion.faults or outlook.is_capped_out():
            return min(backoff, time_left, NEVER if call.is_bad else LONGEST_GAP)
        is_last = call.backoffs >= call.most_retries and time_left <= self._patience.for_bad_calls
        return time_left if is_last else min(backoff, time_left)

    def _let_fail(self, now: float, call: Call, verdict: Verdict) -> None:
        breaker = self.breaker
        if verdict is Verdict.FAILING_CALLS_FAIL and len(self.calls) == 1:
            breaker.recover()  # It was the calls and not the server, so new work need not wait.
        elif verdict is Verdict.FAILING_CALLS_FAIL:
            breaker.hold = None
        elif call.began_at >= breaker.failing_since + self._patience.short:
            for start in call.suspicion.lessons:
                start.limiter.forget()  # It has taken this call's failures for a spell of refusals.
            if not (breaker.is_overdue or breaker.is_suspect(call.suspicion)):
                breaker.is_overdue = True
                breaker.untried_probes = 0
            if breaker.hold is not None:
                breaker.hold.plan_probe(now)

    def give_up(self, now: float, cause: CallOutcome) -> None:
        breaker = self.breaker
        hold = breaker.hold = breaker.hold or Hold(now, cause)
        seconds = f"for {now - min(hold.since, breaker.failing_since):.0f} s"
        if breaker.has_answered:
            reason = f"it has turned everything away {seconds}; try again when it is back, or raise patience="
        else:
            reason = f"it has never answered, having been tried {seconds}; check its address"
        hold.give_up(now, reason)
