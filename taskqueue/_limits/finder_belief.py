"""What a `RateFinder` believes about the server, and how a measurement changes that."""

from typing import NamedTuple

LOWEST_LIMIT = 0.1
DEEPEST_CUT = 8  # times, in one step

# Multiples of the believed limit.
FALLEN = 0.95  # a measurement below this contradicts the belief,
RISEN = 1.1  # and so does one above this
LEAPT = 1.3  # no window explains one above this
FAR_PROBE = 1.15  # a probe that got this far suggests room, though the measurement shows none

# The share of a refused probe to keep, where the measurement must have fallen short.
KEEP_IF_RISEN = 0.5
KEEP_IF_FAR = 0.25
KEEP_AFTER_COOLDOWN = 0.6  # such probes are slow, and overshoot little,
KEEP_AFTER_FIRST_COOLDOWN = 0.25  # but the first ramp-up is fast

LONG_WINDOW = 5.0  # seconds; a server with so long a memory refuses too late for any guess
LONGEST_WINDOW = 60.0
WINDOW_FADE = 0.95  # per measurement


class Measurement(NamedTuple):
    """The span from the end of one spell of refusals to the end of the next."""

    seconds: float
    accepted_rate: float  # the limit if the server was saturated all along, and otherwise less
    refused_rate: float  # the rate at which the refusals began
    seconds_lost: float
    cooled_down: bool
    shut_long: bool  # as when a window's quota is spent early


class Belief:
    def __init__(self) -> None:
        self.limit = 0.0  # starts per second; 0 until the first measurement
        self.window = 0.0  # seconds for which the server seems to remember a request
        self.probe_cost = 0.0  # seconds lost to the last refusal
        self._in_doubt = False  # the limit is a guess, or was just contradicted
        self._was_shut_long = False
        self._floor = 0.0  # the next cut stops here

    def revise(self, seen: Measurement) -> bool:
        """Take in a measurement, or return `False` to wait for a second opinion."""
        before = self.limit
        was_shut_long, self._was_shut_long = self._was_shut_long, seen.shut_long
        if seen.accepted_rate > LEAPT * before:
            self.window = 0.0

        if seen.accepted_rate < FALLEN * before:
            # A hiccup looks the same as a fall, so ask twice, unless that would cost another brief cooldown.
            confirmed = was_shut_long if seen.shut_long else self._in_doubt or seen.cooled_down
            self._in_doubt = True
            if not confirmed:
                return False
            limit = max(seen.accepted_rate, self._floor)
        elif seen.refused_rate <= before:
            limit, self._in_doubt = seen.accepted_rate, False
        else:
            limit = max(seen.accepted_rate, before + self._share_to_keep(seen) * (seen.refused_rate - before))
            self._in_doubt = FALLEN * limit > before
        self.limit = max(limit, LOWEST_LIMIT)

        # A guess that proves wrong falls back to what was known before it.
        known = max(before, seen.accepted_rate)
        guessed = before > 0 and limit > known
        self._floor = known if guessed else max(seen.accepted_rate, self._floor) / DEEPEST_CUT

        self.probe_cost = seen.seconds_lost
        self.window *= WINDOW_FADE
        if seen.shut_long:
            self.window = max(self.window, min(seen.seconds, 3 * seen.seconds_lost, LONGEST_WINDOW))
        return True

    def _share_to_keep(self, seen: Measurement) -> float:
        if seen.shut_long or self.window >= LONG_WINDOW:
            return 0.0
        if seen.cooled_down:
            return KEEP_AFTER_COOLDOWN if self.limit else KEEP_AFTER_FIRST_COOLDOWN
        if seen.accepted_rate > RISEN * self.limit:
            return KEEP_IF_RISEN
        return KEEP_IF_FAR if seen.refused_rate > FAR_PROBE * self.limit else 0.0
