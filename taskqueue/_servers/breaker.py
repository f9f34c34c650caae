"""Is the server down, or are only some calls failing? This is a circuit breaker that can tell.

1. A few failures in a row *hold* the server: only single calls may go, as *probes*, until one succeeds. "In a
   row" goes by the order in which the calls started, since failures come back sooner than successes. If the
   very first probe succeeds, it was a false alarm, and the next hold takes twice as many failures.
2. A probe that lasts several times as long as the failures did has got through, and others may follow it.
3. A call is *overtaken* if it has failed, and a call that started after that succeeds. That is a *fault* of
   the call, unless there was an outage: a hold in which several calls have failed, and so has a probe.
4. A call is *bad* once it has two faults for one symptom, such as a 500. Its further failures of that kind
   say nothing about the server. A call has a `Suspicion` for each symptom, which keeps those counts.

A *refusal* is a reply that asks for less, such as a 429. An *item* is one input of a batch. Bad items are
often neighbours, and then look just like an outage. Only an untried item from further on in line can tell
them apart, so the breaker says which call should probe next. It does not decide how long it is worth waiting.
"""

import random
from collections.abc import Hashable
from typing import Literal

from .._time.clock import NEVER
from .._values.outcome import Kind
from .call import NO_SUSPICION, Call, Suspicion
from .hold import LONGEST_GAP, STALE_AFTER, Hold
from .outcome import CallOutcome

FAILURES_TO_HOLD = 3  # Two happen by chance too often.
MOST_FAILURES_TO_HOLD = 48
# How many waiting items each untried probe in turn skips. The last one is the item at the front.
REACHES = (3, 15, 63, 255, 1023, 0)
# The gap between probes is this share of the time held so far, so little is lost at the hold's end.
GAP_SHARE = 0.4
SHORTEST_GAP = 0.25


def gap_after(seconds: float) -> float:
    """It varies, or probes could keep missing a server that is up for a moment in each minute."""
    return min(max(SHORTEST_GAP, GAP_SHARE * seconds), LONGEST_GAP * random.uniform(0.6, 1))


class Breaker:
    """Attributes:
    hold: Set while the server is held.
    has_answered: The server has served a call, or has refused one.
    served_at: When the call that it served last had begun.
    served_after_refusal_at: The same for a call that it had refused, which shows that it has a limit.
    failing_since: When patience began to run, or `NEVER` if nothing has failed since the latest success.
    is_one_call: All the failures since that time are those of one call.
    symptoms: Those of the failures since that time, as far as a bad item could have caused them.
    is_overdue: Patience has run out, and a few untried calls get a last chance. The backend sets this.
    untried_probes: How many untried calls have failed as probes since `failing_since`.
    reach_step: Which of `REACHES` is next. It stays where a probe last succeeded.
    """

    def __init__(self, has_answered: bool) -> None:
        self.has_answered = has_answered
        self.reach_step = 0
        self.served_at = self.served_after_refusal_at = -NEVER
        self.trying_until = -NEVER  # The end of the latest failure, or of the backoff after it.
        self._last_serial = 0
        self._served_serial = 0  # The highest serial of a try that has succeeded.
        self._served_before = 0  # The highest one before that.
        self._failed: dict[int, bool] = {}  # Later tries that did not, and if each counts towards a hold.
        # For the calls that have failed since they were last overtaken: the latest serial at the time.
        self._unjudged: dict[Suspicion, int] = {}
        self._failures_to_hold = FAILURES_TO_HOLD
        self.recover()

    def recover(self) -> None:
        self.hold: Hold | None = None
        self.failing_since = NEVER
        self.is_one_call = True
        self.symptoms: set[Hashable] = set()
        self.is_overdue = False
        self.untried_probes = 0
        self.failed_probes = 0
        self._first_failed: Call | None = None
        self._held_since = NEVER
        self._run_began = 0  # The serial of the first of the failures that led to the hold.
        self._slowest_failure = 0.0

    def ready_at(self, call: Call, now: float) -> float:
        """Raises `GaveUp` if the call is not worth its wait."""
        hold = self.hold
        if hold is None:
            return now
        if hold.gave_up_because is None and hold.probe is not None and now >= hold.probe_at:
            self.hold = None  # The probe has got through.
            return now
        return now if hold.probe is None and self.spares(call) else hold.ready_at(call, now)

    def spares(self, call: Call) -> bool:
        """One call's failures are too little to keep another waiting, or to fail it unsent."""
        return self.is_one_call and not call.failures

    def note_start(self, call: Call, now: float) -> None:
        call.serial = self._last_serial = self._last_serial + 1
        hold = self.hold
        if hold is not None:
            got_through_after = max(3 * self._slowest_failure, SHORTEST_GAP)
            hold.note_start(call, now, STALE_AFTER if hold.gave_up_because else got_through_after)

    def note_success(self, call: Call) -> None:
        """The server has done its job, if only by saying "not found"."""
        self.has_answered = True
        self.served_at = call.began_at
        if call.suspicion.kind is Kind.REFUSED:
            self.served_after_refusal_at = call.began_at
        if call.serial > self._served_serial:
            self._served_before = self._served_serial
            self._served_serial = call.serial
        if self.failing_since == NEVER and not self._unjudged:
            return
        self._failed = {serial: it for serial, it in self._failed.items() if serial > call.serial}
        was_outage = self.failed_probes and not self.is_one_call
        for other in [other for other, serial in self._unjudged.items() if serial < call.serial]:
            del self._unjudged[other]
            other.times_overtaken += 1
            other.faults += not was_outage
        hold = self.hold
        # A call that set out before the trouble began does not show that it is over. Once the queue has given
        # up, only the probe does.
        if hold and (not hold.is_probed_by(call) if hold.gave_up_because else call.serial < self._run_began):
            return
        if self._held_since < NEVER:
            doubled = min(2 * self._failures_to_hold, MOST_FAILURES_TO_HOLD)
            self._failures_to_hold = FAILURES_TO_HOLD if self.failed_probes else doubled
        self.recover()

    def note_end(self, call: Call, now: float) -> None:
        """A try is over. It may have said nothing about the server, as when it is cancelled."""
        if self._failed and call.serial > self._served_serial:
            self._failed.setdefault(call.serial, False)
        if self.hold is not None:
            self.hold.note_end(call, now)

    def note_failure(self, call: Call, outcome: CallOutcome, now: float, is_excused: bool) -> None:
        """`is_excused` says that the server fails this try of every call, so it counts against nobody."""
        if call.began_at > self.trying_until + STALE_AFTER:
            self.failing_since += call.began_at - self.trying_until  # Time with no tries uses up no patience.
        self.trying_until = max(self.trying_until, now)
        self.failing_since = min(self.failing_since, now)
        call.suspicion.first_serial = min(call.suspicion.first_serial, call.serial)
        self._first_failed = self._first_failed or call
        self.is_one_call &= call is self._first_failed
        self._slowest_failure = max(self._slowest_failure, outcome.duration)
        if outcome.may_be_the_item:
            self.symptoms.add(outcome.symptom)
        if not (outcome.never_left or is_excused):  # No item is to blame for a lack of connections.
            self._unjudged.setdefault(call.suspicion, self._last_serial)
        if call.serial > self._served_serial:
            is_own = call.is_bad or (call.suspicion.times_overtaken > 0 and outcome.kind is Kind.REFUSED)
            self._failed[call.serial] = not is_excused and (outcome.never_left or not is_own)

        hold = self.hold
        if self.is_overdue:  # A full buffer has nothing further on, so any untried call has to do.
            self.untried_probes += call.failures == 1
        if hold is None and self._should_hold(call, outcome, now):
            self._held_since = min(self._held_since, now)
            hold = self.hold = Hold(self._held_since, outcome)
        elif hold is not None and hold.is_probed_by(call):
            self.failed_probes += 1
            self.untried_probes += call.is_from_ahead and not self.is_overdue
            self.reach_step += call.is_from_ahead
        elif hold is None or hold.probe is not None:
            return
        hold.cause = outcome
        gap = LONGEST_GAP if hold.gave_up_because else gap_after(now - hold.since) - outcome.duration
        hold.plan_probe(now + gap)

    def _should_hold(self, call: Call, outcome: CallOutcome, now: float) -> bool:
        if not self._failed.get(call.serial) or (self.is_one_call and outcome.may_be_the_item):
            return False
        first = last = call.serial
        while first - 1 in self._failed:
            first -= 1
        while last + 1 in self._failed:
            last += 1
        in_a_row = sum(self._failed[serial] for serial in range(first, last + 1))
        if self._held_since == NEVER:
            self._run_began = first
        # A false alarm is over in moments, so longer trouble needs no more failures than at first.
        has_lasted = now >= self.failing_since + LONGEST_GAP
        return in_a_row >= (FAILURES_TO_HOLD if has_lasted else self._failures_to_hold)

    def is_suspect(self, suspicion: Suspicion) -> bool:
        """Whether two calls have succeeded that started after its first failed try. One could be luck."""
        return suspicion.first_serial < self._served_before

    def has_served_later_call(self, suspicion: Suspicion) -> bool:
        """Whether even one has."""
        return suspicion.first_serial < self._served_serial

    def forget(self, call: Call) -> None:
        """Hold nothing against the call."""
        for suspicion in call.suspicions.values():
            self._unjudged.pop(suspicion, None)
        call.suspicions = {}
        call.suspicion = NO_SUSPICION

    @property
    def has_looked_far(self) -> bool:
        """Whether untried items from every reach have failed as probes."""
        # Once patience has run out, several slots are freed at once, and the items that take them all come
        # from one reach. So twice as many are asked for then.
        return self.untried_probes >= len(REACHES) * (2 if self.is_overdue else 1)

    def reach(self, later: int = 0) -> int:
        """How many places ahead in line the next untried probe should come from, or a later one."""
        return REACHES[(self.reach_step + later) % len(REACHES)]

    def next_probe(self) -> Literal["untried", "least tried", "most tried"]:
        """Which call should go next. Some servers refuse each item's first tries, hence the last kind."""
        turn = self.failed_probes % 3
        if turn == 2:
            return "most tried" if self.failed_probes % 2 else "least tried"
        return "least tried" if turn and self.has_looked_far else "untried"
