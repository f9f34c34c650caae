"""The limiter that finds a limit from refusals: a rate, a cap on the calls in flight, or both.

It only sorts the evidence, and leaves the estimates to others:

1. Answers arrive out of order, and are put back in the order of their calls' starts.
2. `chance.py` says whether a refusal is to be believed.
3. If refusals follow the number in flight, they lower a `Ceiling`. Any others go to the `RateEstimator`.
   Until a test has confirmed the ceiling, they go to both.

Starts are counted, and their costs are ignored.
"""

from collections import deque
from collections.abc import Callable
from threading import Thread

from .._time.clock import NEVER
from .._values.failure import On
from .._values.outcome import Kind, Outcome
from .ceiling import CapDetector, Ceiling
from .chance import Chance
from .interface import CATCH_UP, Demand, Limiter, OwningGate, Permit, Status
from .rate_estimator import FIRST_RATE, HIGHEST_RATE, RECENT_SECONDS, RateEstimator

# A start counts as accepted once its refusal is overdue, since its success may take far longer.
OVERDUE = 1.5  # Times what a refusal takes.
PROMPT = 0.5  # Seconds. What a call takes beyond this is the server's work, which a refusal skips.
SPARE_RATE = 3  # The rate stops growing at this many times what the calls in flight can use.
LONGEST_GAP = 10.0  # Seconds between the starts of calls that fail. Much more than that was idle time.
REMEMBER_FOR = 60.0  # Seconds for which an idle key keeps its finder.
BACKLOG = 4  # A call that has waited for so many turns does not come at its own pace.
MOST_REFUNDS = 512  # Enough to refill all the slots at once.


class Start(Permit):
    """What the estimators will need to know about one start.

    Attributes:
        busy_at: Its time on a clock that stands still while there is no work.
        level: The calls in flight, itself included.
        amount: 1 while it is in flight, and 0 once it has been refunded or released.
        is_paced: Only the rate held it back, so its success is a reason to go faster.
        is_safe: It kept within a limit that had been found, or else came at its own pace.
        is_counted: The estimators have been told of it.
        is_void: Its end says nothing about a limit.
        refusal: How it was refused, if it was: the seconds to wait, and whether that was vague.
        lesson: Which of the finder's lessons its refusal was part of, if it was believed.
    """

    busy_at = 0.0
    level = 0
    is_paced = False
    is_safe = False
    is_answered = False
    is_counted = False
    is_void = False
    refusal: tuple[float, bool] | None = None
    lesson: int | None = None


class Finder(Limiter):
    """Finds a rate if it is given `most_rate`, and a cap if `finds_cap`.

    With a `given_rate`, which something else keeps to, it paces nothing until a refusal has been believed.
    """

    hears_refusals = True

    def __init__(
        self,
        owner: OwningGate,
        most_rate: float | None,
        finds_cap: bool,
        on: On | None = None,
        on_change: Callable[[float], object] | None = None,
        given_rate: float | None = None,
    ) -> None:
        self.on = on
        self._finds_rate = most_rate is not None
        # Where no rate is to be found, the estimator is told of no calls, and so never knows of a limit.
        self.pace = RateEstimator(given_rate or FIRST_RATE, most_rate or HIGHEST_RATE)
        self.rate = self.pace.rate if self._finds_rate else None
        self.reason = "rate" if self._finds_rate else "concurrency"
        self.in_flight = 0
        self._owner = owner
        self._on_change = on_change
        self._is_pacing = self._finds_rate and given_rate is None
        self._detector = CapDetector() if finds_cap else None
        self._cap = Ceiling()
        self._chance = Chance()
        self._uncounted: deque[Start] = deque()
        self._refunds = 0  # Starts that were given back, and let as many tasks start unpaced.
        self._anchor = self._started_at = -NEVER  # Where the latest start stood in the schedule, and in time.
        self._busy_at = 0.0
        self._success_takes = self._refusal_takes = 0.0
        self._believed_at = -NEVER
        self._proven_rate = 0.0
        self._proven_slots = NEVER
        self._lesson = 0  # Goes up whenever all that has been learnt is forgotten.

    @property
    def gap(self) -> float:
        """The seconds from one start to the next."""
        return self.pace.gap if self._is_pacing else 0.0

    def ready_at(self, demand: Demand, now: float) -> float:
        if self._refunds and not demand.is_block:
            return now
        cap = self._cap
        if not cap.step or self.in_flight < cap.known:
            return self._anchor + self.gap
        # This call tests a higher cap. A rate must not fail it, so it goes no faster than the slots could.
        gap = max(self.gap, self._success_takes / cap.slots or 1 / cap.step)
        return max(self._anchor + gap, cap.lowered_at + RECENT_SECONDS)

    def take(self, demand: Demand, now: float) -> Start:
        if self._uncounted:
            self._count_in_order(now)
        gap = self.gap
        shut = self.pace.shut
        busy_for = gap + self._success_takes + (shut.wait + LONGEST_GAP if shut else CATCH_UP)
        self._busy_at += min(now - self._started_at, busy_for)
        self._started_at = now
        self.in_flight += 1
        start = Start(self, 1, now)
        start.busy_at = self._busy_at
        start.level = self.in_flight
        self._uncounted.append(start)
        if self._refunds and not demand.is_block:
            self._refunds -= 1
        elif now - (self._anchor + gap) <= CATCH_UP:
            self._anchor = min(self._anchor + gap, now)
            start.spacing = gap
            start.is_paced = self._success_takes < SPARE_RATE * start.level * gap
        else:
            self._anchor = now
        start.is_safe = self._is_safe(start)
        if self._cap.slots < NEVER:
            self._cap.passed(start.level)
            self._report_slots()
        return start

    def refund(self, permit: Permit, now: float) -> None:
        self.release(permit, now)
        self._refunds = min(self._refunds + 1, MOST_REFUNDS)

    def release(self, permit: Permit, now: float) -> None:
        self.in_flight -= permit.amount > 0
        permit.amount = 0

    def finish(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        assert isinstance(permit, Start)
        permit.is_answered = True
        if outcome is None or not permit.amount:
            permit.is_void = True
        elif outcome.kind is Kind.SUCCEEDED:
            self._success_takes = _blend(self._success_takes, now - permit.at)
        elif outcome.doubt:
            self._record_doubtful(permit, outcome, now)
        elif self._is_refusal(permit, outcome):
            self._record_refusal(permit, outcome, now)
        else:
            # An answer such as "not found" is the server doing its job. Other failures teach nothing.
            permit.is_void = not (outcome.kind is Kind.FAILED and outcome.is_answered)
        self._count_in_order(now)

    def _record_doubtful(self, start: Start, outcome: Outcome, now: float) -> None:
        """A call that others have got past has failed again. That lowers no rate."""
        is_refusal = outcome.kind is Kind.REFUSED
        if is_refusal and outcome.doubt > 1:
            self._anchor = min(self._anchor, now - self.gap)  # A bad call must not use up the turns.
        elif is_refusal and not self.pace.limit:
            self._is_explained_by_cap(start, 0, now)  # The same call may be the one too many each time.
        # An error counts as accepted, or the time that bad calls take would make the server look slow.
        start.is_void = is_refusal or outcome.doubt == 1 or not self._finds_rate or self.pace.shut is not None
        start.is_safe = False
        start.level = 0

    def _is_refusal(self, start: Start, outcome: Outcome) -> bool:
        """Some servers limit calls with a vague error. But a limit does not first spend time on the work."""
        is_prompt = outcome.duration <= max(PROMPT, self._success_takes / 2)
        if self in outcome.refused_by:
            return is_prompt or not outcome.is_vague or self.on is not None
        if outcome.kind is Kind.TIMED_OUT and self._detector is None and start.level > 1:
            return True  # The user has fixed the cap, so only a lower rate can bring relief.
        return is_prompt and outcome.is_answered and outcome.kind in (Kind.TIMED_OUT, Kind.UNREACHABLE)

    def _record_refusal(self, start: Start, outcome: Outcome, now: float) -> None:
        start.refusal = outcome.wait or 0.0, outcome.is_vague or self not in outcome.refused_by
        self._refusal_takes = _blend(self._refusal_takes, min(max(outcome.duration, CATCH_UP), 4 * PROMPT))
        for later in reversed(self._uncounted):
            if later is start:
                break
            later.level = max(1, later.level - 1)  # The server never had the refused call in flight.
        if start.is_counted and not self.pace.has_measured_since(start.busy_at):
            # It was overdue, and so has been counted as accepted. It now counts again, as the latest.
            start.busy_at = self._uncounted[0].busy_at if self._uncounted else self._busy_at
            self.pace.retract()
            self._count_refusal(start, *start.refusal, now)

    def _count_in_order(self, now: float) -> None:
        uncounted = self._uncounted
        pace = self.pace
        round_trip = self._refusal_takes or min(self._success_takes, PROMPT)
        overdue = now - (OVERDUE * self._refusal_takes + CATCH_UP if self._refusal_takes else 2 * PROMPT)
        while uncounted and (uncounted[0].is_answered or uncounted[0].at < overdue):
            start = uncounted.popleft()
            start.is_counted = True
            if start.refusal is not None:
                self._count_refusal(start, *start.refusal, now)
            elif not start.is_void:
                self._chance.accepted(start.is_safe and start.at > self._believed_at)
                if self._detector is not None:
                    self._detector.accepted(start.level)
                if self._finds_rate:
                    is_paced = start.is_paced and (start.is_answered or round_trip > 0)
                    pace.accepted(start.busy_at, is_paced, round_trip)
        if self._finds_rate and pace.rate != self.rate:
            self._owner.rate_changed(self.rate or 0, pace.rate, 1.0, self._on_change)
            self.rate = pace.rate

    def _has_limit(self) -> bool:
        return self._cap.is_confirmed or self.pace.limit > 0

    def _is_safe(self, start: Start) -> bool:
        if self._is_test(start) or self.pace.shut:
            return False
        is_at_own_pace = self._finds_rate and self._owner.latest_wait * self.pace.rate < BACKLOG
        return self._has_limit() or is_at_own_pace

    def _is_test(self, start: Start) -> bool:
        """Whether a call goes beyond what the server is known to take, since a limit was found."""
        cap = self._cap
        tests_cap = start.level > cap.known and (cap.is_confirmed or cap.step <= 2)
        return tests_cap or self.pace.is_testing

    def _count_refusal(self, start: Start, wait: float, is_vague: bool, now: float) -> None:
        # Once a refusal is believed, the calls that were under way are no longer known to have been safe.
        is_safe = start.is_safe and start.at > self._believed_at
        is_unlikely = start.is_safe and not (wait or self._has_limit())
        is_expected = self._is_test(start) or (wait > 0 and not self._chance.is_noisy)
        is_believed = self._chance.refused(is_safe, is_expected, is_unlikely, is_vague)
        if self._chance.has_doubled():
            return self.forget()
        if not (is_believed or self.pace.shut):
            # Noise uses up no limit, so it passes its turn on.
            self._anchor = min(self._anchor, now - self.gap)
            if self._detector is not None:
                self._detector.explains(start.level)
            return
        start.lesson = self._lesson
        self._believed_at = now
        if not self._is_explained_by_cap(start, wait, now) and self._finds_rate:
            self._is_pacing = True
            self.pace.refused(start.busy_at, wait, is_vague)

    def _is_explained_by_cap(self, start: Start, wait: float, now: float) -> bool:
        """Moves the ceiling, and returns whether that is sure to be what the call met."""
        cap = self._cap
        if self._detector is None:
            return False
        if cap.is_confirmed and start.level <= cap.known:
            # The cap may have fallen, and then the levels that were accepted so far would only mislead.
            self._detector = CapDetector()
            cap.is_confirmed = False
        if not self._detector.explains(start.level):
            if start.level == 1 and not cap.is_confirmed:  # It refuses with nothing in flight.
                self._cap = Ceiling()
                self._report_slots()
            return False
        was_confirmed = cap.is_confirmed
        calls_lost = 1 + start.level * wait / max(self._success_takes, wait, CATCH_UP)
        cap.failed(start.level, start.level - 1, start.at, now, calls_lost)
        cap.passed(cap.slots)
        self._report_slots()
        if cap.is_confirmed and not was_confirmed:
            self.pace.forget_limit()
        return cap.is_confirmed

    def prove(self) -> None:
        """A call that had failed has been served, so the limits that are known now are not about items."""
        self._proven_rate = self.pace.limit
        self._proven_slots = self._cap.known if self._cap.is_confirmed else NEVER

    def retract(self, start: Start) -> bool:
        """A refusal has turned out to be about its own call. Returns whether it had taught anything.

        If it had, the search goes back to the limits that were last proven.
        """
        if start.lesson != self._lesson:
            return False
        self.forget()
        self._chance = Chance()  # It has taken such refusals for noise.
        self.recall(self._proven_rate, self._proven_rate)
        if self._proven_slots < NEVER:
            self._cap.failed(int(self._proven_slots) + 1, self._proven_slots, start.at, start.at)
            self._report_slots()
        return True

    def forget(self) -> None:
        self._lesson += 1
        self._cap = Ceiling()
        self._report_slots()
        self.pace.forget_limit()

    def _report_slots(self) -> None:
        old = self.slots
        self.slots = self._cap.slots
        if self.slots != old:
            self._owner.slots_changed(old, self.slots)

    # Upkeep

    def inherit(self, replaced: list[Limiter]) -> None:
        """A change of one setting keeps what was learnt about the other."""
        for old in (old for old in replaced if isinstance(old, Finder)):
            self._anchor = old._anchor
            self._started_at = old._started_at
            self._busy_at = old._busy_at
            if self._finds_rate and old._finds_rate and self.pace.most == old.pace.most:
                self.pace, old.pace = old.pace, RateEstimator()
                old._finds_rate = False  # The answers that it has yet to hear teach nothing.
                self.rate = old.rate
            if self._detector and old._detector:
                self._cap, old._cap = old._cap, Ceiling()
                self.slots = old.slots

    def recall(self, rate: float, limit: float) -> None:
        """Begin from what another finder has found."""
        if self._finds_rate and rate and (limit or self._is_pacing):
            self.pace.recall(rate, limit)
            self.rate = self.pace.rate
            self._is_pacing = True

    def recount(self, held: list[Permit]) -> None:
        self.in_flight = sum(start.amount > 0 for start in held)

    def status(self) -> Status:
        return Status(self.rate, quiet_at=self._started_at + REMEMBER_FOR)

    def close(self) -> list[Thread]:
        self._uncounted.clear()  # Its starts point back here, and a cycle would outlive the key.
        return []


def _blend(average: float, sample: float) -> float:
    return average + (sample - average) / 8 if average else sample
