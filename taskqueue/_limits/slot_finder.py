"""The limiter that finds how many calls should be in flight, from how long they take.

A server that has too many calls often refuses none, and just lets them queue. By Little's law, more slots
then bring no more successes, and calls only take longer. So each *round* of calls that fill the slots is
compared with the quickest round so far. Calls can also just get slower, which shows when fewer slots do not
help. Timeouts that come with load, and a full pool in the client, lower a `Ceiling` besides.

A call's *level* is the number that were in flight once it had started, itself included.
"""

import math

from .._time.clock import NEVER
from .._values.outcome import Kind, Outcome
from .ceiling import Ceiling
from .interface import Demand, Limiter, OwningGate, Permit

FIRST_SLOTS = 32  # The size of pool that people choose by hand, so a short job is no slower than theirs.
FIRST_CAUTIOUS_SLOTS = 4  # For calls that cannot be repeated, where one timeout is a loss.
# These are multiples of the quickest round's duration.
GROW_BELOW = 1.4  # Chance explains that much.
CAUTIOUS_GROW_BELOW = 1.25
HALVE_ABOVE = 2.2  # Then half as many calls still keep the server's workers busy.
CAUTIOUS_HALVE_ABOVE = 1.6  # A call that queues for longer is too likely to time out.
# The quickest round may have queued too. Halving for one round in so many costs 3% at most.
ROUNDS_TO_RECHECK = 12
# The more that calls differ, the more of them it takes to know a round's mean to this precision.
PRECISION = 0.12
FEWEST_CALLS = 12
MOST_CALLS = 200
FIRST_CALLS = 4  # Only the very first calls are sure to meet no queue.
EARLY_LEVEL = 10  # A small server may time out before a full round ends. A round at this level warns of that.
JITTER = 0.005  # Seconds. Differences below this come from our own threads.
# Shares of the level that failed. A server goes on working at what timed out, and needs more relief.
SLOTS_AFTER_TIMEOUT = 0.6
SLOTS_AFTER_FULL_POOL = 0.85
QUIET = 4.0  # Seconds. If the slots are full and no call ends for so long, they are taken for long calls.


class Round:
    """The durations of some calls that started at about one level. Logarithms tame their long tail."""

    def __init__(self, size: int) -> None:
        self.room = size
        self.awaited = size - size // 5  # It would take too long to wait for the slowest.
        self.logarithms: list[float] = []
        self.has_keys = False  # Then one key's slow server must not cost the others their slots.


class SlotFinder(Limiter):
    """One that `is_cautious` begins with few slots, grows by half at most, and lets fewer calls queue."""

    def __init__(self, owner: OwningGate, most: int, is_cautious: bool = False) -> None:
        self.slots = self._wanted = min(FIRST_CAUTIOUS_SLOTS if is_cautious else FIRST_SLOTS, most)
        self._held: set[Permit] = set()  # Those of the calls in flight.
        self._owner = owner
        self._most = most
        self._is_cautious = is_cautious
        self._grow_below = CAUTIOUS_GROW_BELOW if is_cautious else GROW_BELOW
        self._halve_above = CAUTIOUS_HALVE_ABOVE if is_cautious else HALVE_ABOVE
        self._overload = Ceiling()
        self._first = Round(FIRST_CALLS)
        self._early = Round(FEWEST_CALLS // 2)
        self._round = Round(FEWEST_CALLS)
        self._quickest = NEVER  # The seconds that a call takes when it meets no queue.
        self.usual = 0.0  # What the latest successes took.
        self._before_cut = NEVER  # What calls took before the slots were halved, until the next round.
        self._rounds_held = 0
        self._moved_at = self._succeeded_at = -NEVER
        self._timeouts = 0.0  # How far recent timeouts outnumber half of the successes.

    def ready_at(self, demand: Demand, now: float) -> float:
        return now  # Whoever asks keeps to `slots`.

    def room_at(self, now: float, has_open_replies: bool) -> float:
        """When there is a free slot, for a caller that does not count them itself.

        Long polls and event streams hold their slots without costing the server any work. So the slots double
        if nothing ends for a while. That is not done if the server usually answers and has fallen silent.
        """
        if len(self._held) < self.slots:
            return now
        may_be_long_polls = not (self.usual or self._is_cautious) and self.slots < self._overload.slots
        if self.slots >= self._most or not (has_open_replies or may_be_long_polls):
            return NEVER
        if self.stalls_at <= now:
            self._want(2 * len(self._held))
        return self.stalls_at

    @property
    def stalls_at(self) -> float:
        """If no call begins or ends until then, those in flight are not about to."""
        return self._moved_at + max(QUIET, 3 * self.usual)

    def take(self, demand: Demand, now: float) -> Permit:
        level = len(self._held) + 1
        self._moved_at = now
        permit = Permit(self, level, now)  # Its amount is its level.
        self._held.add(permit)
        if self._first.room:
            chosen = self._first
        elif level >= 0.9 * self.slots or (self._is_cautious and level >= self.slots - 1):
            chosen = self._round
        elif level >= EARLY_LEVEL:
            chosen = self._early
        else:
            return permit
        if chosen.room:
            chosen.room -= 1
            chosen.has_keys |= demand.key is not None and self._owner.key is None
            permit.mark = chosen
        return permit

    def refund(self, permit: Permit, now: float) -> None:
        self.release(permit, now)

    def release(self, permit: Permit, now: float) -> None:
        self._held.discard(permit)

    def finish(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        self._moved_at = now
        if outcome is None or outcome.kind is not Kind.SUCCEEDED:
            if permit.mark is not None:
                permit.mark.room += 1
            if outcome is not None and permit.amount > 1 and not outcome.doubt:
                self._record_failure(permit, outcome, now)
            return
        seconds = now - permit.at + JITTER
        self.usual += (seconds - self.usual) / 4 if self.usual else seconds
        self._succeeded_at = now
        self._timeouts = max(0.0, self._timeouts - 0.5)
        if self._overload.slots < NEVER:
            self._overload.passed(permit.amount)
            self._want(self._wanted)
        if permit.mark is not None:
            self._add_to_round(permit.mark, seconds)

    def add_one_if_full(self) -> None:
        """For when calls are lost to the wait for a slot. A round would take too long to end."""
        if len(self._held) >= self.slots:
            self._want(self._wanted + 1)

    def _record_failure(self, permit: Permit, outcome: Outcome, now: float) -> None:
        """Some calls hang under any load. It is overload if successes slow down, or many time out.

        But many also time out if one of a server's machines hangs, and then fewer slots only make it worse.
        So that sign alone cuts no slots that a plain pool would have, unless each timeout is a loss.
        """
        level = int(permit.amount)
        share = SLOTS_AFTER_FULL_POOL
        if outcome.kind is not Kind.CLIENT_BUSY:
            has_queued = outcome.duration > min(self.usual, GROW_BELOW * self._quickest)
            # A server that is overloaded serves others meanwhile, and one that is down does not.
            is_overload = outcome.kind in (Kind.TIMED_OUT, Kind.UNREACHABLE) or outcome.is_vague
            if not (is_overload and has_queued and self._succeeded_at > permit.at):
                return
            self._timeouts += self._overload.is_news(permit.at)
            are_many = self._timeouts >= max(3, self.slots / 10)
            may_be_too_many = self._is_cautious or self.slots > FIRST_SLOTS
            if self.usual < GROW_BELOW * self._quickest and not (are_many and may_be_too_many):
                return
            share = SLOTS_AFTER_TIMEOUT
        if self._overload.is_news(permit.at):
            self._timeouts = 0.0
            self._overload.failed(level, int(share * min(level, self.slots)), permit.at, now)
            self._restart(self._overload.slots)

    def _add_to_round(self, joined: Round, seconds: float) -> None:
        values = joined.logarithms
        values.append(math.log(seconds))
        if len(values) != joined.awaited:
            return
        mean = sum(values) / len(values)
        variance = sum((value - mean) ** 2 for value in values) / len(values)
        # A round that was quick by luck must not make all later ones look slow.
        at_most = math.exp(mean + math.sqrt(variance / (len(values) - 1)))
        self._quickest = min(self._quickest, at_most)
        if joined.has_keys:
            mean = min(mean, math.log(self._quickest * (self._grow_below + self._halve_above) / 2))
            self._rounds_held = 0
        if joined is self._early and math.exp(mean) > HALVE_ABOVE * self._quickest:
            self._restart(self.slots / 2)
        elif joined is self._round:
            before = self.slots
            self._decide(math.exp(mean), at_most)
            # While the slots are not growing, there is time for a larger sample.
            size = max(FEWEST_CALLS, variance / PRECISION**2, self.slots if self.slots <= before else 0)
            self._early = Round(0)
            self._round = Round(int(min(size, MOST_CALLS)))

    def _decide(self, seconds: float, at_most: float) -> None:
        # Halving a queue makes calls twice as quick. If it did not get halfway there, there was no queue.
        was_cut_in_vain = seconds * GROW_BELOW > self._before_cut
        if was_cut_in_vain:
            self._quickest = at_most
        stretch = max(1.0, seconds / self._quickest)
        self._before_cut = NEVER
        if stretch < self._grow_below:
            # To undo a cut is no risk, as the server has had that many calls before.
            growth = (1.5 if self._is_cautious and not was_cut_in_vain else 2) / stretch
            self._want(max(self._wanted, round(growth * self.slots)))
        elif stretch > self._halve_above or self._rounds_held >= ROUNDS_TO_RECHECK:
            self._want(self.slots / 2)
            self._before_cut = seconds
            self._rounds_held = 0
        else:
            self._rounds_held += 1

    def _restart(self, slots: float) -> None:
        """The slots fall in mid-round, so that round no longer speaks for them."""
        self._want(min(self._wanted, slots))
        self._early = Round(0)
        self._round = Round(FEWEST_CALLS)

    def _want(self, slots: float) -> None:
        old = self.slots
        self._wanted = min(math.ceil(slots), self._most)
        self.slots = min(self._wanted, self._overload.slots)
        if self.slots != old:
            self._owner.slots_changed(old, self.slots)

    def inherit(self, replaced: list[Limiter]) -> None:
        for old in replaced:
            if isinstance(old, SlotFinder) and old._most == self._most:
                self.slots = self._wanted = int(old.slots)

    def recount(self, held: list[Permit]) -> None:
        self._held.intersection_update(held)
        self._restart(self.slots)
