"""A backend is whatever serves a set of calls. It has one health, and one set of limits that the queue finds.

A server has a backend for each model. All credentials use that one, unless one of them proves to have limits
of its own. The backend keeps these parts, and acts on what they say:

- its `Breaker`, which *holds* the calls back while the server seems to be down, and lets single *probes* go;
- its finders, which work out a rate and a cap, and the `Doubts` that keep bad calls from misleading those;
- its `Patience`, which is how long the calls go on trying before they fail, or the queue *gives up*.
"""

from collections.abc import Callable, Hashable

from .._limits.finder import Finder
from .._limits.slot_finder import SlotFinder
from .._support.recent import remember
from .._time.clock import NEVER
from .breaker import Breaker
from .call import Call
from .delay import delay_for
from .doubt import Doubts
from .endpoint import Endpoint
from .hold import Hold
from .outcome import TROUBLE, CallOutcome
from .patience import Outlook, Patience, Verdict, verdict_on

MOST_ENDPOINTS = 1000


class Backend:
    """Attributes:
    finder: Finds its rate and its cap from refusals, unless the user has turned that off.
    calls: Those that wait, back off or are in flight.
    served: How many calls it has served.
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
        self.doubts = Doubts()
        self.slots: dict[Hashable, SlotFinder | None] = {}
        self.open_replies: set[Call] = set()  # The calls whose body is being read.
        self._new_slots = new_slots
        self._patience = patience
        self._endpoints: dict[Hashable, Endpoint] = {}

    def endpoint_of(self, call: Call) -> Endpoint:
        """A fallback may differ in only its method, query or body, so fallbacks are counted apart."""
        name = call.endpoint, call.fallback
        if name not in self._endpoints:
            remember(self._endpoints, name, Endpoint(), MOST_ENDPOINTS)
        return self._endpoints[name]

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
        if call.failures or call.is_repeatable or self.endpoint_of(call).is_repeatable:
            return True
        others = (other for other in self.calls if other.account is call.account)
        return not any(other.failures or other.is_repeatable for other in others)

    def has_failed(self, call: Call) -> bool:
        """Whether a call to the same endpoint ever has."""
        return self.endpoint_of(call).is_repeatable is not None

    def note_success(self, call: Call) -> None:
        self.served += 1
        endpoint = self.endpoint_of(call)
        endpoint.is_working = True
        endpoint.served_at = call.began_at
        for symptom in call.suspicions:
            endpoint.lost_at.pop(symptom, None)
        self.doubts.note_served(call, len(self.calls))
        self.breaker.note_success(call)

    def retry_in(self, call: Call, outcome: CallOutcome, now: float, outlook: Outlook) -> float | None:
        """The seconds until a call that has just failed is tried again, or `None` if it is not."""
        is_repeatable = outcome.retry_in is not None
        endpoint = self.endpoint_of(call)
        endpoint.is_repeatable = is_repeatable and endpoint.is_repeatable is not False

        # A count that the user gave is a hard bound, which `outcome.retry_in` has kept to already.
        if outcome.kind not in TROUBLE:  # The failure is the task's own, and says nothing of the server.
            call.own_errors += 1
            has_retries = call.are_retries_a_bound or call.own_errors <= call.most_retries
            return outcome.retry_in if has_retries else None

        endpoint.is_working = False
        breaker = self.breaker
        patience = self._patience
        verdict = verdict_on(call, outcome, breaker, self.calls, self.served, patience, outlook)
        if verdict is not Verdict.RETRY:
            endpoint.lost_at.setdefault(outcome.symptom, now)
        if breaker.hold is not None and breaker.hold.gave_up_because:
            pass
        elif verdict is Verdict.GIVE_UP:
            self.give_up(now, outcome)
        elif verdict is not Verdict.RETRY and not call.are_retries_a_bound:
            self._let_fail(now, call, outcome, verdict)
            return None

        # A verdict needs a try that begins when a patience has ended, so one is planned for that moment.
        ends = [breaker.failing_since + it for it in (patience.for_bad_calls, patience.short, patience.long)]
        time_left = min((end for end in ends if end > call.began_at), default=NEVER) - now
        if breaker.hold is not None and breaker.hold.probe is None and not breaker.hold.gave_up_because:
            breaker.hold.probe_at = min(breaker.hold.probe_at, now + time_left)
        if not is_repeatable or call.are_retries_a_bound:
            return outcome.retry_in
        delay = delay_for(call, outcome, now, max(0.0, time_left), patience, outlook)
        if not outcome.wait:
            breaker.trying_until = max(breaker.trying_until, now + delay)
        return delay

    def _let_fail(self, now: float, call: Call, outcome: CallOutcome, verdict: Verdict) -> None:
        breaker = self.breaker
        if verdict is Verdict.FAILING_CALLS_FAIL and len(self.calls) == 1:
            breaker.recover()  # It was the calls and not the server, so new work need not wait.
        elif verdict is Verdict.FAILING_CALLS_FAIL:
            breaker.hold = None
            # One that had its last try must not pass that on to calls which have only just begun to fail.
            for other in () if call.has_one_more_try else self.calls:
                was_told_to_wait = other.account.is_stopped(other, call.began_at)
                other.has_one_more_try = outcome.symptom in other.suspicions and not was_told_to_wait
        elif call.began_at >= breaker.failing_since + self._patience.short:
            # The finders may have taken this call's failures for a limit.
            for start in call.suspicion.lessons:
                start.limiter.forget()
            # Its slot is free now, so untried items can show whether the server is up.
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
