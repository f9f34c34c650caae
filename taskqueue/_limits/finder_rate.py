"""How fast may calls start? A server that refuses is saturated, so what it accepted shows its limit.

The rate goes round a cycle, much as in TCP's CUBIC:

1. The server refuses. While it stays shut, starts grow sparse.
2. It accepts again. What it took just before it shut is the new *limit*. What it took on average, the shut
   time included, is surely safe, so the rate begins there.
3. Accepted calls bring the rate back to just under the limit, and double a small *probe* on top of it again
   and again. The more the refusals cost, and the less the new limit surprised, the slower that goes.

The first ramp-up is the same probe, on top of a limit of 0. A server that stays shut for long has a long
window, and then only the average counts. But it may have been down, so that has to happen twice. If its
refusals are *vague*, as a bare 503 is, it most likely was down, so that takes three times with one count.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

from .finder_doubt import Doubt, Spell
from .finder_noise import Noise

FIRST_RATE = 20.0  # It fills the first 32 slots in well under two seconds.
LOWEST_RATE = 0.01
HIGHEST_RATE = 1e6
SMALLEST_STEP = 0.01  # Of the rate, since each change calls a user's hook.

# Shares of the limit.
CRUISE = 0.98  # Room for calls that bunch up on their way.
FIRST_PROBE = 0.003  # So a test of the limit lies about four doublings away.
BOLD_PROBE = 0.4  # One that gets this far shows that the limit has risen, and grows twice as fast.
DEEPEST_DIP = 0.85  # An average that is lower still is mostly time wasted in a cooldown.
DEEPEST_FALL = 0.25  # In one short spell of refusals. A limit that is lower still will show again at once.
PROBE_AFTER_DOUBT = 0.2  # For a limit that is likely to be too low.
LEAST_PROBE_AFTER_DOUBT = 0.3  # Starts a second. An outage early in a job leaves a limit of almost nothing.

# The seconds in which the probe doubles.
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
DOUBLINGS_PER_WINDOW = 3  # So the probe takes a window to reach the limit.
USUAL_WINDOW = 60.0  # A first long shut counts for no more than this, and a far longer wait for nothing.
# While the server is shut, a start waits this share of the time so far, up to so many seconds.
SHUT_GAP_SHARE = 1.5
LONGEST_SHUT_GAP = 1.0


@dataclass(slots=True)
class Shut:
    """A run of refusals, which lasts until a later call is accepted."""

    began: float
    latest: float  # The start that was last refused.
    wait: float = 0.0  # What the server last asked for.
    is_vague: bool = True


class RateEstimator:
    """Give it the answer to each call, in the order in which the calls started, and read `rate` or `gap`.

    Times are those of the starts. They should leave out any time in which there was no work.
    """

    def __init__(self, first: float = FIRST_RATE, most: float = HIGHEST_RATE) -> None:
        self.rate = self._probe = min(first, most)  # Starts a second.
        self.gap = 1 / self.rate  # Seconds until the next start, which is more while the server is shut.
        self.shut: Shut | None = None
        self.most = most
        self.limit = 0.0
        self._dip = 0.0
        self._doubling = 0.0
        self._last_lost = 0.0
        self._noise = Noise()
        self._doubt = Doubt()
        self._window_calls = 0  # What each window is believed to admit, if the limit is a window's.
        self._calls = self._refusals = 0  # Accepted in all, and refused since the last measurement.
        self._recent: list[float] = []
        self._prune_at = 0
        # The time, and the calls so far, at the last measurement and at the end of the last long shut.
        self._measured = self._long_shut_ended = (0.0, 0)
        self._last_window = (0, 0.0)  # The calls accepted before that shut, and its length.
        self._was_alike = False  # Those were like the ones before them.

    def accepted(self, at: float, is_paced: bool, round_trip: float) -> None:
        """`is_paced` says that only the rate held the call back. `round_trip` is what a refusal takes."""
        shut = self.shut
        recent = self._recent
        if not recent:
            self._begin_measurement(at)
            self._long_shut_ended = self._long_shut_ended if self._calls else (at, 0)
            self.shut = None
        elif shut is not None:
            if at < shut.latest + shut.wait:  # It was under way when the cooldown began.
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
                doubling = max(doubling, self._doubling / (1 + self._probe / (BOLD_PROBE * self.limit)))
            # Each call stands for the time between two starts, so idle time raises nothing.
            growth = 2 ** min(1 / (self.rate * doubling), 0.5)
            self._probe *= growth
            self._dip /= growth * growth
            rate = self._target_rate()
            if rate >= self.rate * (1 + SMALLEST_STEP) or rate == self.most:
                self.rate = rate
        self.gap = 1 / self.rate

    def refused(self, at: float, wait: float = 0.0, is_vague: bool = False) -> None:
        """`wait` is the cooldown that the server asked for. The caller obeys it."""
        shut = self.shut
        if shut is None:
            if self._noise.excuses(self._calls, self.rate, names_wait=wait > 0):
                return
            shut = self.shut = Shut(at, at)
        self._refusals += 1
        shut.latest = max(shut.latest, at)
        shut.wait = wait or shut.wait
        shut.is_vague &= is_vague
        self.gap = max(1 / self.rate, min(SHUT_GAP_SHARE * (at - shut.began), LONGEST_SHUT_GAP))

    def retract(self) -> None:
        """A call that was given as accepted was not. Give it again as refused."""
        if self._calls > self._measured[1]:
            self._calls -= 1
        if len(self._recent) > 1:
            self._recent.pop()

    def recall(self, rate: float, limit: float) -> None:
        """Begin from what another has found. This server's limit may be higher, so that is tested soon."""
        self.limit = min(limit, self.most)
        self.rate = min(max(CRUISE * self.limit, rate), self.most)
        self._probe = max(PROBE_AFTER_DOUBT * self.limit, self.rate - CRUISE * self.limit)
        self.gap = 1 / self.rate

    def note_trouble(self) -> None:
        """Calls fail, and are not refused. So nothing is measured until one is accepted again."""
        self._recent.clear()
        self.shut = None
        self.gap = 1 / self.rate

    def has_measured_since(self, at: float) -> bool:
        return at < self._measured[0]

    def may_have_filled_a_window(self) -> bool:
        return self._calls - self._long_shut_ended[1] >= FEWEST_STARTS

    def forget_limit(self) -> None:
        """Something else explains the refusals so far, so ramp up again."""
        self.rate = self._probe = min(max(self.rate, FIRST_RATE), self.most)
        self.shut = None
        self.limit = 0.0
        self._dip = 0.0
        self._last_lost = 0.0

    def _target_rate(self) -> float:
        return min(CRUISE * (self.limit - self._dip) + self._probe, self.most)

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
        probe = self._probe
        if self.limit:
            self._probe = FIRST_PROBE * self.limit
        longest_short = LONG_SHUT_IF_VAGUE if shut.is_vague else LONG_SHUT + 1 / self.rate
        if shut.latest + shut.wait - shut.began > longest_short:
            self._measure_window(shut, at, probe)
        else:
            self._measure(shut, at)
        self.rate = self._target_rate()

    def _measure(self, shut: Shut, at: float) -> None:
        seconds = at - self._measured[0]
        calls = self._calls - self._measured[1]
        is_enough = seconds >= FEWEST_SECONDS and calls + 2 * self._refusals >= FEWEST_STARTS
        if seconds <= 0 or not (is_enough or shut.wait or not self.limit):
            return
        self._forget_all_but_recent()
        just_before = len(self._recent) / max(RECENT_SECONDS, shut.latest - self._recent[0])
        before = self.limit
        average = calls / seconds
        if self._is_trouble(average, at, self._refused_share(), is_refuted=False):
            return
        average = max(average, DEEPEST_FALL * before)
        self._set_limit(max(average, just_before), average, shut, at)
        # A measure that was taken while the rate rose falls short. Check it at once, unless that is dear.
        has_risen = self.limit > (1 + SURPRISE) * before
        if has_risen and (not shut.wait or (calls < FEWEST_STARTS and not before)):
            self._probe = PROBE_AFTER_DOUBT * self.limit

    def _measure_window(self, shut: Shut, at: float, probe: float) -> None:
        """A window admits as many calls each time, and is shut about as long. An outage is like no other."""
        began, calls_before = self._long_shut_ended
        calls = self._calls - calls_before
        length = at - shut.began
        calls_then, length_then = self._last_window
        alike = ALIKE_IF_VAGUE if shut.is_vague else ALIKE
        is_alike = calls_then / alike <= calls <= calls_then * alike and length <= 2 * length_then
        is_window = is_alike and (self._was_alike or not shut.is_vague)
        self._was_alike = is_alike
        is_refuted = calls < self._window_calls / ALIKE
        refused_share = self._refused_share()
        self._long_shut_ended = at, self._calls
        self._last_window = calls, length
        self._begin_measurement(at)
        if (self.limit or shut.is_vague) and not (is_window or is_refuted):
            if not self._window_calls:
                self._probe = probe
            return
        average = calls / (at - began)
        if self._is_trouble(average, at, refused_share, is_refuted):
            return
        if is_window:
            self._set_limit(average, average, shut, at)
            self._doubling = max(self._doubling, (at - began) / DOUBLINGS_PER_WINDOW)
        elif not self.limit and shut.wait < 2 * USUAL_WINDOW:
            average = calls / (min(at, shut.began + USUAL_WINDOW) - began)
            self._set_limit(average, average, shut, at)
            self._probe = max(PROBE_AFTER_DOUBT * self.limit, LEAST_PROBE_AFTER_DOUBT)
            self._doubling = min(DOUBLING_AFTER_DOUBT, (at - began) / DOUBLINGS_PER_WINDOW)
        self._window_calls = max(self._window_calls, calls) if is_window else calls

    def _refused_share(self) -> float:
        """Since the last measurement."""
        return self._refusals / max(1, self._calls - self._measured[1] + self._refusals)

    def _is_trouble(self, average: float, at: float, refused_share: float, is_refuted: bool) -> bool:
        """If so, the rate goes back to what it was, and the server may well take more than that."""
        spell = Spell(at, self.rate, average, self.rate > self.limit, refused_share, is_refuted)
        floor = self._doubt.floor(spell)
        if not floor:
            return False
        if floor > self.limit:
            self.limit = floor
            self._doubling = DOUBLING_AFTER_DOUBT
        self._probe = max(self._probe, PROBE_AFTER_DOUBT * floor)
        self._dip = 0.0
        self._window_calls = 0
        self._begin_measurement(at)
        return True

    def _set_limit(self, limit: float, average: float, shut: Shut, at: float) -> None:
        before = self.limit
        limit = min(max(limit, LOWEST_RATE), self.rate)
        lost = max(0.0, at - shut.began - 1 / self.rate)
        thrifty = DOUBLING_PER_SECOND_LOST * lost + CALLS_PER_DOUBLING / limit
        moved_by = min(abs(math.log(limit / before)), 1) if before else 1
        doubling = min(thrifty, SLOWEST_DOUBLING) / (1 + moved_by / SURPRISE)
        is_same_window = self._window_calls and moved_by < SURPRISE  # It can be tested no sooner than before.
        self._doubling = max(doubling, self._doubling) if is_same_window else doubling
        self._last_lost = min(lost, RECENT_SECONDS)
        self._noise.limit_measured(limit, min(average, limit), was_probing=self.rate > before)
        self.limit = limit
        self._probe = FIRST_PROBE * limit
        safe = max(average, DEEPEST_DIP * limit if shut.wait else LOWEST_RATE)
        self._dip = max(0.0, limit - safe)
        self._begin_measurement(at)
