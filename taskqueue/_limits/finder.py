"""The limiter behind `AutoRate` and `AutoConcurrency`. It hands each answer to the estimator it concerns.

- A refusal that follows the number in flight lowers a ceiling on the slots. Any other goes to the rate.
  Until a test has confirmed that ceiling, both are lowered.
- A timeout that comes with load, or a full pool in the client, lowers a second ceiling.
- What `finder_trouble.py` takes for trouble goes to none of them.
- The durations of successes tell whether more slots would help.

The slots in force are the fewest that these allow. Starts are counted, and their costs are ignored.
"""

from collections.abc import Callable
from copy import copy
from threading import Thread

from .._time.clock import NEVER
from .._values.failure import On
from .._values.outcome import Kind, Outcome, Quota
from .adaptive import REMEMBER_FOR
from .finder_rate import FIRST_RATE, LONGEST_SHUT_GAP, RECENT_SECONDS, RateEstimator
from .finder_slots import CapDetector, Ceiling, QueueEstimator, Round
from .finder_trouble import OVERLOAD, USUAL_ROUND_TRIP, Sign, Trouble, may_be_sickness, sign_of
from .interface import CATCH_UP, Demand, Found, Limiter, OwningGate, Permit, Status

# A start counts as accepted once its refusal is overdue, since its success may take far longer.
OVERDUE = 1.5  # Times what a refusal takes.
FIRST_OVERDUE = 1.0  # Seconds, until a refusal has been timed.
SLOWEST_REFUSAL = 2.0  # Seconds. A slower one is counted as this.
LONGEST_PROBE_GAP = 10.0  # Between calls to a server in trouble. Much more than that was idle time.
SPARE_RATE = 3  # The rate stops growing at this many times what the calls in flight can use.
MOST_REFUNDS = 512  # Enough to refill all the slots at once.

# A few calls hang under any load. It is overload if a queue was seen, or about one call in three times out.
TIMEOUTS_IN_EXCESS = 3
TIMEOUTS_PER_SUCCESS = 0.5
QUEUE_SEEN = 1.25  # Times the quickest calls.
# Shares of the level that failed. A server goes on working at what timed out, and needs more relief.
SLOTS_AFTER_TIMEOUT = 0.6
SLOTS_AFTER_FULL_POOL = 0.85


class Start(Permit):
    """What the estimators will need to know about one start."""

    __slots__ = (
        "busy_at",
        "entered_at",
        "is_alone",
        "is_answered",
        "is_counted",
        "is_paced",
        "is_vague",
        "is_void",
        "level",
        "round",
        "wait",
    )

    is_vague: bool  # Its refusal may as well have been trouble.

    def __init__(self, limiter: Limiter, now: float, gap: float, busy_at: float, level: int) -> None:
        self.limiter = limiter
        self.amount = 1
        self.at = self.entered_at = now
        self.spacing = gap
        self.is_entered = False
        self.mark = None
        self.busy_at = busy_at  # On a clock that stands still while there is no work.
        self.level = level  # The calls in flight, itself included. 0 once it has left the calling to others.
        self.is_paced = False  # Only the rate held it back, so its success is a reason to go faster.
        self.is_alone = False  # No call began in the second before it.
        self.is_answered = False
        self.is_counted = False
        self.is_void = False  # Its end says nothing about an unstated rate.
        self.wait: float | None = None  # It was refused, and the server asked for so many seconds.
        self.round: Round | None = None


class Finder(Limiter):
    """Finds a rate if it is given `most_rate`, and slots if it is given `most_slots`."""

    hears_refusals = True
    awaits_body = True  # A server may send its headers at once, and queue the real work.

    def __init__(
        self,
        owner: OwningGate,
        most_rate: float | None,
        most_slots: int | None,
        on: On | None = None,
        on_change: Callable[[float], object] | None = None,
        given_rate: float | None = None,
    ) -> None:
        self.on = on
        self._owner = owner
        self._on_change = on_change
        self._bounds = most_rate, most_slots
        self._pace = RateEstimator(given_rate or FIRST_RATE, most_rate) if most_rate else None
        self._is_pacing = self._pace is not None and given_rate is None  # A given rate does, until a refusal.
        self._queue = QueueEstimator(most_slots) if most_slots else None
        self._detector = CapDetector()
        self._cap = Ceiling()
        self._cap_before = Ceiling()  # As it was before the latest run of refusals.
        self._overload = Ceiling()
        self.rate = self._pace.rate if self._pace else None
        self.slots = self._queue.slots if self._queue else NEVER
        self.reason = "rate" if self._pace else "concurrency"
        self._uncounted: list[Start] = []
        self._in_flight = 0
        self._refunds = 0  # Starts that were given back, and let other tasks start unpaced.
        self._anchor = self._started_at = -NEVER  # Where the latest start stood in the schedule, and in time.
        self._busy_at = 0.0
        self._success_takes = self._refusal_takes = 0.0
        self._timeouts = 0.0
        self._succeeded_at = -NEVER
        self._is_rate_cleared = False  # Something else has proved to explain what lowered the rate.
        self._is_last_void = False
        self._trouble = Trouble()

    @property
    def gap(self) -> float:
        """The seconds from one start to the next."""
        return self._pace.gap if self._pace and self._is_pacing else 0.0

    def ready_at(self, demand: Demand, now: float) -> float:
        if self._refunds and not demand.is_call:
            return now
        gap = self.gap
        cap = self._cap
        is_test = cap.step and self._in_flight >= cap.known and self.slots == cap.slots
        if is_test:  # A rate must not fail it, so it waits a second and goes no faster than the slots could.
            gap = max(gap, self._success_takes / cap.slots or 1 / cap.step)
        ready_at = self._anchor + (min(gap, LONGEST_PROBE_GAP) if demand.is_probe else gap)
        return max(ready_at, cap.lowered_at + RECENT_SECONDS) if is_test else ready_at

    def take(self, demand: Demand, now: float) -> Start:
        if self._uncounted:
            self._count_in_order(now)
        pace = self._pace
        is_free = self._refunds and not demand.is_call
        gap = 0.0 if pace is None or is_free else pace.gap
        busy_for = gap + self._success_takes + CATCH_UP
        if pace is not None and pace.shut is not None and not self._is_last_void:
            busy_for += pace.shut.wait + LONGEST_PROBE_GAP + SLOWEST_REFUSAL
        since_last = now - self._started_at
        self._busy_at += min(since_last, busy_for)
        self._started_at = now
        self._in_flight = level = self._in_flight + 1
        gap = gap if self._is_pacing else 0.0
        start = Start(self, now, gap, self._busy_at, level)
        start.is_alone = since_last >= LONGEST_SHUT_GAP
        self._uncounted.append(start)
        if is_free:
            self._refunds -= 1
        elif now - (self._anchor + gap) <= CATCH_UP:
            self._anchor += gap
            start.is_paced = self._success_takes < SPARE_RATE * level * gap
        else:
            self._anchor = now
        if self._queue is not None:
            start.round = self._queue.join(level, self.slots)
            start.mark = demand.key
            if self._cap.slots < NEVER:
                self._cap.passed(level)
                self._update_slots()
        return start

    def enter(self, permit: Permit, now: float) -> None:
        assert isinstance(permit, Start)
        permit.is_entered = True
        permit.entered_at = now

    def refund(self, permit: Permit, now: float) -> None:
        assert isinstance(permit, Start)
        self._in_flight -= 1
        self._refunds = min(self._refunds + 1, MOST_REFUNDS)
        permit.level = 0

    def finish(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        start: Start = permit  # type: ignore[assignment]
        start.is_answered = True
        seconds = None
        if outcome is None:
            start.is_void = True
        elif outcome.kind is Kind.SUCCEEDED:
            seconds = now - start.entered_at
            takes = self._success_takes
            self._succeeded_at = now
            self._success_takes = takes + (seconds - takes) / 10 if takes else seconds
            if self._timeouts:
                self._timeouts = max(0.0, self._timeouts - TIMEOUTS_PER_SUCCESS)
            if self._overload.slots < NEVER:
                self._overload.passed(start.level)
                self._update_slots()
        else:
            self._record_failure(start, outcome, now)
        self._is_last_void = start.is_void
        if start.round is not None and self._queue is not None:
            self._queue.ended(start.round, seconds, self.slots, (start.mark, outcome and outcome.host))
            self._update_slots()
        self._count_in_order(now)

    def release(self, permit: Permit, now: float) -> None:
        if permit.level:  # type: ignore[attr-defined]
            self._in_flight -= 1

    # Failures

    def _record_failure(self, start: Start, outcome: Outcome, now: float) -> None:
        kind = outcome.kind
        queue = self._queue
        # A 404 is the server doing its job. Other failures are no reason to go faster: it may be sick.
        start.is_paced &= kind is Kind.FAILED and outcome.status is not None
        has_queued = queue is not None and self._has_queued(start, outcome, queue)
        trouble = self._trouble
        sign = sign_of(outcome) if self.on is None else Sign.PLAIN
        is_outranked = trouble.has_plainer_sign(sign, start.busy_at)
        is_refusal = self in outcome.refused_by
        is_lone = start.is_alone and not has_queued and sign is not Sign.PLAIN
        may_be_a_window = self._pace is not None and self._pace.may_have_filled_a_window()
        if is_lone and may_be_sickness(outcome, self._success_takes, may_be_a_window):
            trouble.note_lone_failure(sign, now)
            self._is_rate_cleared |= not is_outranked
        if trouble.is_sick(sign, now):
            start.is_void = True
        elif queue is not None and (kind is Kind.CLIENT_BUSY or has_queued):
            # A server that is overloaded serves others meanwhile.
            if kind is Kind.CLIENT_BUSY or self._succeeded_at > start.at:
                self._record_overload(start, kind, queue, now)
        elif any(map(self._is_explained_by, outcome.quotas)) or (
            is_refusal and start.is_counted and self._is_too_late(start, now)
        ):
            start.is_void = True
        elif is_refusal or sign is Sign.OVERLOAD:
            # A connection that fails, or a call that times out all alone, is no sign of going too fast.
            has_no_reply = not is_refusal and outcome.status is None
            start.is_void = is_outranked or (has_no_reply and (kind is Kind.UNREACHABLE or start.level == 1))
            start.is_vague = sign is not Sign.PLAIN
            trouble.note_refusal(sign, start.busy_at)
            self._record_refusal(start, outcome, now)

    def _is_too_late(self, start: Start, now: float) -> bool:
        """For a refusal that was overdue. The rate may have been lowered since that call began."""
        may_be_a_blip = self._trouble.may_be_a_blip(start.at, now)
        return may_be_a_blip or (self._pace is not None and self._pace.has_measured_since(start.busy_at))

    def _is_explained_by(self, quota: Quota) -> bool:
        """It is used up, or too low for a large call. It is no help unless it says when there is more."""
        is_timely = quota.is_bucket or (quota.reset is not None and quota.reset >= self._success_takes)
        return is_timely and quota.remaining < max(1, (quota.limit or 0) / 10 if quota.unit else 0)

    def _has_queued(self, start: Start, outcome: Outcome, queue: QueueEstimator) -> bool:
        """A gateway's error that comes back as quickly as a success is a refusal by another name."""
        usual = min(self._success_takes, QUEUE_SEEN * queue.quickest) or USUAL_ROUND_TRIP
        return outcome.kind in OVERLOAD and start.level > 1 and outcome.duration > usual

    def _record_overload(self, start: Start, kind: Kind, queue: QueueEstimator, now: float) -> None:
        is_news = self._overload.is_news(start.at)
        slots = NEVER
        if is_news and kind is Kind.CLIENT_BUSY:
            slots = int(min(start.level, self.slots) * SLOTS_AFTER_FULL_POOL)
        elif is_news:
            self._timeouts += 1
            if self._timeouts < max(TIMEOUTS_IN_EXCESS, self.slots / 10) and queue.stretch < QUEUE_SEEN:
                return
            slots = int(min(start.level, self.slots) * SLOTS_AFTER_TIMEOUT)
        self._overload.failed(start.level, slots, start.at, now)
        if is_news:
            self._timeouts = 0.0
            queue.restart(self._overload.slots)
        self._update_slots()

    def _record_refusal(self, start: Start, outcome: Outcome, now: float) -> None:
        start.wait = outcome.wait or 0.0
        takes = self._refusal_takes
        seconds = min(max(outcome.duration, CATCH_UP), SLOWEST_REFUSAL)
        self._refusal_takes = takes + (seconds - takes) / 5 if takes else seconds
        for later in reversed(self._uncounted):
            if later is start:
                break
            if later.level > 1:
                later.level -= 1  # The server never had this one in flight.
        if start.is_counted:  # It was overdue, and so has been counted as accepted.
            start.busy_at = self._uncounted[0].busy_at if self._uncounted else self._busy_at
            if self._pace is not None:
                self._pace.retract()
            self._count_refusal(start, start.wait, now)

    # The estimators

    def _count_in_order(self, now: float) -> None:
        """Answers arrive out of order, and the estimators need them in the order of the starts."""
        uncounted = self._uncounted
        pace = self._pace
        takes = self._refusal_takes
        overdue = now - (OVERDUE * takes + CATCH_UP if takes else FIRST_OVERDUE)
        while uncounted and (uncounted[0].is_answered or uncounted[0].at < overdue):
            start = uncounted.pop(0)
            start.is_counted = True
            if start.wait is not None:
                self._count_refusal(start, start.wait, now)
            elif start.is_void:
                if start.is_alone and pace is not None:
                    pace.note_trouble()
            else:
                if self._queue is not None:
                    self._detector.accepted(start.level)
                if pace is not None:
                    if self._is_rate_cleared:
                        pace.forget_limit()
                        self._is_rate_cleared = False
                    round_trip = takes or min(self._success_takes, USUAL_ROUND_TRIP)
                    is_paced = start.is_paced and (start.is_answered or round_trip > 0)
                    pace.accepted(start.busy_at, is_paced, round_trip)
        if pace is not None and pace.rate != self.rate:
            old = self.rate
            self.rate = pace.rate
            self._owner.rate_changed(old or 0, pace.rate, 1.0, self._on_change)

    def _count_refusal(self, start: Start, wait: float, now: float) -> None:
        if self._queue is not None and self._is_explained_by_cap(start, wait, now):
            return
        self._is_rate_cleared = False
        if self._pace is not None and not start.is_void:
            self._is_pacing = True
            self._pace.refused(start.busy_at, wait, start.is_vague)

    def _is_explained_by_cap(self, start: Start, wait: float, now: float) -> bool:
        """Moves the ceiling, and returns whether that is sure to be what the call met."""
        cap = self._cap
        was_confirmed = cap.is_confirmed
        if self._detector.since_refusal:
            self._cap_before = copy(cap)
        if not self._detector.explains(start.level):
            if start.level == 1:  # It refuses with nothing in flight, so this run was not about a cap.
                self._cap = copy(self._cap_before)
                self._update_slots()
            return False
        calls_lost = 1 + start.level * wait / max(self._success_takes, wait, CATCH_UP)
        cap.failed(start.level, start.level - 1, start.at, now, calls_lost)
        cap.passed(cap.slots)
        self._update_slots()
        self._is_rate_cleared |= cap.is_confirmed and not was_confirmed
        return cap.is_confirmed

    def _update_slots(self) -> None:
        assert self._queue is not None
        slots = min(self._queue.slots, self._cap.slots, self._overload.slots)
        if slots != self.slots:
            old = self.slots
            self.slots = slots
            self._owner.slots_changed(old, slots)

    # Upkeep

    def inherit(self, old: Limiter, *, sole_heir: bool) -> None:
        """A change of one setting keeps what was learnt about the other."""
        if not (isinstance(old, Finder) and sole_heir):
            return
        self._anchor = old._anchor
        self._started_at = old._started_at
        self._busy_at = old._busy_at
        if self._bounds[0] == old._bounds[0]:
            self._pace = old._pace
            self.rate = old.rate
        if self._bounds[1] == old._bounds[1]:
            self._queue = old._queue
            self.slots = old.slots
            self._cap = old._cap
            self._overload = old._overload
        old._pace = old._queue = None
        old._cap = Ceiling()
        old._overload = Ceiling()

    def recall(self, found: Found) -> None:
        if self._pace is not None and found.rate is not None and (found.rate_limit or self._is_pacing):
            self._pace.recall(found.rate, found.rate_limit)
            self.rate = self._pace.rate
            self._is_pacing = True
        if self._queue is not None and found.slots < NEVER:
            self.slots = self._queue.slots = min(int(found.slots), self._queue.most)

    def recount(self, held: list[Permit]) -> None:
        self._in_flight = sum(isinstance(start, Start) and start.level > 0 for start in held)
        if self._queue is not None:
            self._queue.restart(self.slots)

    def status(self) -> Status:
        found = Found(self.rate, self._pace.limit if self._pace else 0.0, self.slots)
        return Status(self.rate, quiet_at=self._started_at + REMEMBER_FOR, found=found)

    def close(self) -> list[Thread]:
        self._uncounted.clear()  # Its starts point back here, and a cycle would outlive the key.
        return []
