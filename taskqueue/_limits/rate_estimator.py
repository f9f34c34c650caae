"""How fast may calls start? A server that refuses is saturated, so what it accepted shows its limit.

The rate goes round a cycle, much as in TCP's CUBIC:

1. The server refuses. While it stays shut, starts grow sparse.
2. It accepts again. What it took just before it shut is the new *limit*. What it took on average, the shut
   time included, is surely safe, so the rate begins there.
3. Accepted calls bring the rate back to just under the limit, and double a small *excess* on top of it again
   and again. The more the refusals cost, and the less the new limit surprised, the slower that goes.

The first ramp-up is the same excess, on top of a limit of 0.

Under a limit the *throughput*, which is the calls accepted in a second, stays the same however fast they are
sent. If it falls with each slowdown, the server refuses a share of the calls at any rate. So the slowdowns
have been in vain, and are undone. That is put to the test: refusals are overlooked for a while, but only
as long as the throughput is clearly higher for it.

A server that stays shut for long may have a window of a minute or so, may lock out those who go too fast, or
may have been down. One such *spell* cannot tell which, but the next can:

- A window lets the same count through each time, however fast the calls come. Only its average rate counts.
- A lockout comes at the same rate each time. So go on somewhat below that, and test it rarely.
- If the refusals are *vague*, as a bare 503 is, it most likely was down. Only three spells in a row with one
  count show a window, and a spell that then comes early undoes that.
"""

import math
from bisect import bisect_left

FIRST_RATE = 20.0  # It fills the first 32 slots in well under two seconds.
LOWEST_RATE = 0.01
HIGHEST_RATE = 1e6
SMALLEST_STEP = 0.01  # Of the rate, since each change calls a user's hook.

# Shares of the limit.
CRUISE = 0.98  # Room for calls that bunch up on their way.
FIRST_EXCESS = 0.003  # So a test of the limit lies about four doublings away.
BOLD_EXCESS = 0.4  # One that gets this far shows that the limit has risen, and grows twice as fast.
DEEPEST_DIP = 0.85  # An average that is lower still is mostly time wasted in a cooldown.
DEEPEST_FALL = 0.25  # In one short spell of refusals. A limit that is lower still will show again at once.
SUSPICIOUS_FALL = 0.7  # A limit that falls below this is likely to be too low.
EXCESS_AFTER_DOUBT = 0.2  # For a limit that is likely to be too low.
LEAST_EXCESS_AFTER_DOUBT = 0.3  # Starts a second. An outage early in a job leaves a limit of almost nothing.

# Slowdowns are in vain once the throughput has fallen by this factor.
VAIN_FALL = 4
STEEPEST_STEP = 1.45  # The most that one measurement adds to that, as a single low one may be an outage's.
BURSTY_MEASUREMENTS = 3  # The first few fall steeply under a real limit too, as a token bucket runs empty.
LONG_WAIT = 20.0  # Seconds. Under waits like that, measurements swing with whether they include one.
OVERLOOKED_CALLS = 100  # No other slowdown then begins until so many calls are accepted,
GAIN_FROM_UNDOING = 2  # unless they come at less than this many times the throughput before,
HEAD_START = 5  # and have fallen behind that by so many calls.

# The seconds in which the excess doubles.
QUICKEST_DOUBLING = 0.35  # Any quicker, and a window of one second is far overrun before it objects.
ROUND_TRIPS = 2  # Slow enough to hear of an overshoot before it doubles,
CALLS_PER_DOUBLING = 40  # to lose about one call in a hundred to refusals,
DOUBLING_PER_SECOND_LOST = 8  # and a thirtieth of the time to cooldowns,
SLOWEST_DOUBLING = 20.0  # but quick enough to find within minutes that the limit has risen.
DOUBLING_AFTER_DOUBT = 8.0  # Back at speed soon after an outage, yet no burst into a second window.
SURPRISE = 0.15  # A limit that has moved by this share is checked twice as soon.

# A measurement needs this many seconds and starts, or else a cooldown, which is too dear to wait for more.
FEWEST_SECONDS = 0.25
FEWEST_STARTS = 10
# "Just before". Most limits count by the second.
RECENT_SECONDS = 1.0
RECENT_CALLS = 16
LONG_SHUT = 2.5  # Seconds. No limit that counts by the second is shut for so long, even with rounding.
LONG_SHUT_IF_VAGUE = 1.2  # Those name no wait, so nothing is rounded.
ALIKE = 1.5  # Counts within this factor of each other are the same window's.
ALIKE_IF_VAGUE = 1.1
DOUBLINGS_PER_WINDOW = 3  # So the excess takes a window to reach the limit.
USUAL_WINDOW = 60.0  # A first long shut counts for no more than this, and a far longer wait for nothing.
BELOW_LOCKOUT = 0.9  # The share of a lockout's rate to go on at.
# While the server is shut, a start waits this share of the time so far, up to so many seconds.
SHUT_GAP_SHARE = 1.5
LONGEST_SHUT_GAP = 1.0


class Shut:
    """A run of refusals, which lasts until a later call is accepted."""

    def __init__(self, began: float) -> None:
        self.began = began
        self.latest = began  # The start that was last refused.
        self.until = began  # The same, or the end of a wait that the server has named.
        self.wait = 0.0  # What the server last asked for.
        self.is_vague = True


class RateEstimator:
    """Give it the answer to each call, in the order in which the calls started, and read `rate` or `gap`.

    Times are those of the starts. They should leave out any time in which there was no work.
    """

    def __init__(self, first: float = FIRST_RATE, most: float = HIGHEST_RATE) -> None:
        self.most = most
        self._ramp_up_from(first)
        self._doubling = 0.0
        self._close_measurements = 0  # In a row, each within a few calls of the one before.
        self._fall = 1.0  # The factor by which the throughput has fallen during those.
        self._throughput = 0.0  # What the next measurement is compared with.
        self._throughput_to_beat = math.inf  # It is finite while refusals are being overlooked.
        self._lockout_rate = math.inf  # What the server accepted just before it last locked calls out.
        self._calls = self._refusals = 0  # Accepted in all, and refused since the last measurement.
        self._recent: list[float] = []
        self._prune_at = 0
        # The time, and the calls so far, at the last measurement and at the end of the last long shut.
        self._measured = self._long_shut_ended = (0.0, 0)
        self._last_window = (0, 0.0)  # The calls accepted before that shut, and its length.
        self._was_alike = False  # Those were like the ones before them.

    def _ramp_up_from(self, rate: float) -> None:
        """No limit is known, so all of the rate is excess."""
        self.rate = self._excess = min(rate, self.most)  # Starts a second.
        self.gap = 1 / self.rate  # Seconds until the next start, which is more while the server is shut.
        self.shut: Shut | None = None
        self.limit = 0.0
        self._dip = 0.0
        self._last_lost = 0.0
        self._safe_rate = 0.0  # What the server should keep up with, going by the last measurement.
        self._rate_before_window = 0.0  # To go back to, if a window turns out to be none.

    @property
    def is_testing(self) -> bool:
        """Whether a limit has been found, and the rate is more than the server has been seen to keep up."""
        return 0 < self._safe_rate < self.rate

    def accepted(self, at: float, is_paced: bool, round_trip: float) -> None:
        """`is_paced` says that only the rate held the call back. `round_trip` is what a refusal takes."""
        shut = self.shut
        recent = self._recent
        if not recent:
            self._begin_measurement(at)
            self._long_shut_ended = at, self._calls
            self.shut = None
        elif shut is not None:
            if at < shut.until:  # It was under way when the cooldown began.
                self._calls += 1
                return
            self._reopen(shut, at)
        self._calls += 1
        recent.append(at)
        if len(recent) > self._prune_at:
            self._forget_all_but_recent()
        if is_paced and self.rate < self.most:
            doubling = max(QUICKEST_DOUBLING, ROUND_TRIPS * round_trip, self._last_lost)
            if self.limit:
                doubling = max(doubling, self._doubling / (1 + self._excess / (BOLD_EXCESS * self.limit)))
            # Each call stands for the time between two starts, so idle time raises nothing.
            growth = 2 ** min(1 / (self.rate * doubling), 0.5)
            self._excess *= growth
            self._dip /= growth * growth
            rate = self._target_rate()
            if rate >= self.rate * (1 + SMALLEST_STEP) or rate == self.most:
                self.rate = rate
        self.gap = 1 / self.rate

    def refused(self, at: float, wait: float = 0.0, is_vague: bool = False) -> None:
        """`wait` is the cooldown that the server asked for. The caller obeys it."""
        shut = self.shut
        if shut is None:
            shut = self.shut = Shut(at)
        self._refusals += 1
        shut.latest = max(shut.latest, at)
        shut.until = max(shut.until, at + wait)
        shut.wait = wait or shut.wait
        shut.is_vague &= is_vague
        self.gap = max(1 / self.rate, min(SHUT_GAP_SHARE * (at - shut.began), LONGEST_SHUT_GAP))

    def retract(self) -> None:
        """A call that was given as accepted was not. Give it again as refused."""
        if self._calls > self._measured[1]:
            self._calls -= 1
        del self._recent[-1:]  # If none is left, these refusals measure no limit, as at the very start.

    def recall(self, rate: float, limit: float) -> None:
        """Begin from what another has found. This server's limit may be higher, so that is tested soon."""
        self.limit = min(limit, self.most)
        self.rate = min(max(CRUISE * self.limit, rate), self.most)
        self._excess = max(EXCESS_AFTER_DOUBT * self.limit, self.rate - CRUISE * self.limit)
        self.gap = 1 / self.rate

    def has_measured_since(self, at: float) -> bool:
        return at < self._measured[0]

    def forget_limit(self) -> None:
        """Something else explains the refusals so far, so ramp up again."""
        if self.shut is not None:  # The time that those refusals took must not lower the next limit.
            self._begin_measurement(self.shut.latest)
            self._long_shut_ended = self._measured
        self._ramp_up_from(max(self.rate, FIRST_RATE))

    def _target_rate(self) -> float:
        return min(CRUISE * (self.limit - self._dip) + self._excess, self.most)

    def _begin_measurement(self, at: float) -> None:
        self._measured = at, self._calls
        self._refusals = 0

    def _forget_all_but_recent(self) -> None:
        recent = self._recent
        too_old = bisect_left(recent, recent[-1] - RECENT_SECONDS)
        del recent[: min(too_old, max(0, len(recent) - RECENT_CALLS))]
        self._prune_at = 2 * len(recent) + RECENT_CALLS

    def _reopen(self, shut: Shut, at: float) -> None:
        self.shut = None
        began, calls_before = self._measured
        calls = self._calls - calls_before
        if calls < OVERLOOKED_CALLS and calls + HEAD_START > self._throughput_to_beat * (at - began):
            return
        self._throughput_to_beat = math.inf
        excess = self._excess
        if self.limit:
            self._excess = FIRST_EXCESS * self.limit
        longest_short = LONG_SHUT_IF_VAGUE if shut.is_vague else LONG_SHUT + 1 / self.rate
        if shut.until - shut.began > longest_short:
            self._measure_spell(shut, at, excess)
        else:
            self._measure(shut, at)
        self.rate = self._target_rate()
        if self.has_measured_since(began) and calls:
            self._undo_if_in_vain(calls, at - began, shut.wait)

    def _undo_if_in_vain(self, calls: int, seconds: float, wait: float) -> None:
        throughput = calls / seconds
        step = min(self._throughput / throughput, STEEPEST_STEP)
        self._close_measurements = self._close_measurements + 1 if calls < CALLS_PER_DOUBLING else 0
        self._fall = max(1.0, self._fall * step) if self._close_measurements else 1.0
        # The rate cannot follow a limit that is below the lowest, so its measurements swing too.
        may_swing = wait > LONG_WAIT or self.limit <= LOWEST_RATE
        # The rest of a steep fall is left to count at the next measurements, if those are as low.
        keeps_rest = self._close_measurements > BURSTY_MEASUREMENTS and not may_swing
        self._throughput = self._throughput / step if keeps_rest else throughput
        if self._fall >= VAIN_FALL:
            self.forget_limit()
            self._fall = 1.0
            self._close_measurements = 0
            self._throughput_to_beat = GAIN_FROM_UNDOING * throughput

    def _measure(self, shut: Shut, at: float) -> None:
        seconds = at - self._measured[0]
        calls = self._calls - self._measured[1]
        is_enough = seconds >= FEWEST_SECONDS and calls + 2 * self._refusals >= FEWEST_STARTS
        if seconds <= 0 or not (is_enough or shut.wait or not self.limit):
            return
        just_before = self._rate_until(shut.latest)
        before = self.limit
        average = calls / seconds
        average = max(average, DEEPEST_FALL * before)
        self._set_limit(max(average, just_before), average, shut, at)
        # A measure falls short if it was taken while the rate rose, or if the server stopped for a moment, as
        # a locked database does. So a surprise is checked at once, unless a named wait makes that costly.
        has_risen = self.limit > (1 + SURPRISE) * before
        has_stopped = (shut.latest - shut.began) * before >= FEWEST_STARTS
        has_fallen = has_stopped and self.limit < SUSPICIOUS_FALL * before
        if (has_risen or has_fallen) and (not shut.wait or (calls < FEWEST_STARTS and not before)):
            self._excess = EXCESS_AFTER_DOUBT * self.limit

    def _rate_until(self, end: float) -> float:
        self._forget_all_but_recent()
        return len(self._recent) / max(RECENT_SECONDS, end - self._recent[0])

    def _measure_spell(self, shut: Shut, at: float, excess: float) -> None:
        """The server was shut for long. The top of this file says what that may mean."""
        began, calls_before = self._long_shut_ended
        calls = self._calls - calls_before
        length = at - shut.began
        calls_then, length_then = self._last_window
        alike = ALIKE_IF_VAGUE if shut.is_vague else ALIKE
        is_alike = calls_then / alike <= calls <= calls_then * alike and length <= 2 * length_then
        # The first refusals may have gone uncounted, so this goes by the last call that was accepted.
        just_before = len(self._recent) - bisect_left(self._recent, self._recent[-1] - RECENT_SECONDS)
        is_lockout_again = just_before >= self._lockout_rate
        is_window = is_alike and (self._was_alike if shut.is_vague else not is_lockout_again)
        if self._rate_before_window:  # Pacing has changed the counts, but a window keeps its average.
            is_window = calls / (at - began) >= self.limit / alike
        self._was_alike = is_alike
        self._long_shut_ended = at, self._calls
        self._last_window = calls, length
        self._begin_measurement(at)
        if is_window:
            self._rate_before_window = self._rate_before_window or self.rate
            self._set_limit(calls / (at - began), calls / (at - began), shut, at)
            self._doubling = max(self._doubling, (at - began) / DOUBLINGS_PER_WINDOW)
        elif self._rate_before_window:
            # Going slower has let fewer calls through, so the spells come with time and not with load.
            self.rate = max(self.rate, self._rate_before_window)
            self.forget_limit()
        elif shut.is_vague or (self.limit and not calls_then):
            self._excess = excess
        elif calls_then and just_before > 1:
            self._lockout_rate = just_before
            self._set_limit(BELOW_LOCKOUT * just_before, BELOW_LOCKOUT * just_before, shut, at)
            self._doubling = max(SLOWEST_DOUBLING, length)
        elif shut.wait < 2 * USUAL_WINDOW:
            average = calls / (min(at, shut.began + USUAL_WINDOW) - began)
            self._set_limit(average, average, shut, at)
            self._excess = max(EXCESS_AFTER_DOUBT * self.limit, LEAST_EXCESS_AFTER_DOUBT)
            self._doubling = min(DOUBLING_AFTER_DOUBT, (at - began) / DOUBLINGS_PER_WINDOW)

    def _set_limit(self, limit: float, average: float, shut: Shut, at: float) -> None:
        before = self.limit
        limit = max(min(limit, self.rate), LOWEST_RATE)
        lost = max(0.0, at - shut.began - 1 / self.rate)
        thrifty = DOUBLING_PER_SECOND_LOST * lost + CALLS_PER_DOUBLING / limit
        moved_by = min(abs(math.log(limit / before)), 1) if before else 1
        doubling = min(thrifty, SLOWEST_DOUBLING) / (1 + moved_by / SURPRISE)
        # A window can be tested no sooner than before.
        is_same_window = self._rate_before_window and moved_by < SURPRISE
        self._doubling = max(doubling, self._doubling) if is_same_window else doubling
        self._last_lost = min(lost, RECENT_SECONDS)
        if shut.wait:
            self._safe_rate = limit  # The wait has spoilt the average.
        elif limit < CRUISE * before:
            self._safe_rate = (1 + SURPRISE / 2) * limit  # Noise would make each measure lower than the last.
        else:
            self._safe_rate = min(average, limit)
        self.limit = limit
        self._excess = FIRST_EXCESS * limit
        safe = max(average, DEEPEST_DIP * limit if shut.wait else LOWEST_RATE)
        self._dip = max(0.0, limit - safe)
        self._begin_measurement(at)
