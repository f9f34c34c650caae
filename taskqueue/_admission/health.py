"""Whose fault is a failure: the server's, or the item's?

1. Three failures in a row *hold* a server, until a success. One *probe* goes at a time. After each false
   alarm, it takes twice as many.
2. A failure is the item's own, and spends a retry, if a call that started later then succeeds, unless that
   ends a hold in which probes have failed too. A refusal never is. An item that is at fault twice is *bad*,
   and its further failures say nothing about the server.
3. An item can cause a 500, a 502, a 504 or a timeout. So those hold nobody while it alone gets them.
4. When waiting cannot help, or `patience.py` says that it is no longer worth it, the server is *given up*.
   What waits fails unsent, and a probe now and then may still end that.

    HEALTHY <-> HELD -> GIVEN_UP -> HEALTHY
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

from .._time.clock import NEVER
from .._values.errors import GaveUp
from .._values.outcome import Kind, Outcome

FAILURES_TO_HOLD = 3  # Two happen by chance too often.
MOST_FAILURES_TO_HOLD = 200
FAULTS_OF_A_BAD_ITEM = 2  # Any item may be the last to fail as an outage ends.
REACH_STEPS = 6  # So many probes reach as far ahead as any do. See `probes.py`.
MANY_IN_A_ROW = 50  # For failures that are likely to be about one item, as a 401, a 402 or a bad item's is.
# The gap between probes is this share of the time held so far, so little is lost at the hold's end.
GAP_SHARE = 0.4
SHORTEST_GAP = 0.25
LONGEST_GAP = 10.0
STALE_AFTER = 60.0  # Seconds, after which a failure, or a probe that is still out, says nothing about now.
GIVEN_UP_FOR = 300.0  # The same for having given up.

TROUBLE = (Kind.REFUSED, Kind.UNREACHABLE, Kind.TIMED_OUT, Kind.SERVER_ERROR)


class Condition(Enum):
    HEALTHY = auto()
    HELD = auto()
    GIVEN_UP = auto()


# Looking up a member of an enum is slow before Python 3.12.
HEALTHY = Condition.HEALTHY
HELD = Condition.HELD
GIVEN_UP = Condition.GIVEN_UP


@dataclass(slots=True, eq=False)
class History:
    """One item's failures so far."""

    first_at: float
    last: Outcome | None = None
    spent: int = 0  # The retries that it has used up, other than by `faults`.
    faults: int = 0  # The failures that have proved to be its own.
    failures: int = 0
    backoffs: int = 0
    was_overtaken: bool = False  # A call that started after one of its failures has succeeded.
    has_given_way: bool = False  # Its task was stopped to free a slot, and its next requests carry this on.
    is_on_last_try: bool = False

    @property
    def keeps_place(self) -> bool:
        """At the back of a long line, its next try would say nothing about this one."""
        return self.last is not None and self.last.kind in TROUBLE

    @property
    def is_bad(self) -> bool:
        return self.faults >= FAULTS_OF_A_BAD_ITEM


def item_may_cause(outcome: Outcome) -> bool:
    return outcome.kind in (Kind.TIMED_OUT, Kind.SERVER_ERROR) or outcome.status == 502


def gap_after(seconds: float) -> float:
    return max(SHORTEST_GAP, GAP_SHARE * seconds)


class Health:
    """That of one server, as one key or party sees it. Calls are told apart by rising serial numbers."""

    def __init__(self, has_answered: bool = False) -> None:
        self.state = HEALTHY
        self.has_answered = has_answered  # It has served a call, or refused one.
        self.is_calm = False  # A success would change nothing.
        self.last_failure: Outcome | None = None  # Since the latest success.
        self.failing_since = NEVER  # When patience began to run.
        self.named_until = -NEVER  # The end of the waits that the server has named.
        self.witnesses: set[History] = set()  # The items that have failed since the latest success.
        self.unjudged: dict[History, int] = {}  # With the serial number of the call that failed.
        self.rejections = 0
        self.last_rejection: BaseException | None = None
        self.repeatable: dict[int, bool] = {}  # By function: whether all those failures were safe to repeat.
        self.untried_probes = 0
        self.reach_step = 0  # How far ahead they come from. It stays where one last succeeded.
        self.probe: object = None  # Its grant, while one is out.
        self.probes = 0  # Those that have failed in this hold.
        self.probe_at = -NEVER  # When the next may go.
        self.held_since = NEVER
        self.held_at_serial = 0
        self.first_failed_serial = 0  # Of the first call to fail since a success,
        self.failed_serial = 0  # and of the latest.
        self.gave_up_because = ""
        self._failures = 0
        self._bad_failures = 0
        self._failures_to_hold = FAILURES_TO_HOLD
        self._active_at = -NEVER

    # The evidence

    def note_success(self, serial: int, is_probe: bool) -> None:
        self.has_answered = True
        was_outage = self.probes > 0 and serial > self.held_at_serial
        for history, failed_serial in list(self.unjudged.items()):
            if failed_serial < serial:
                history.was_overtaken |= self.probes < REACH_STEPS
                history.faults += not was_outage
                del self.unjudged[history]
        # Calls that were under way when the credit ran out do not show that it is back.
        if self.state is GIVEN_UP and serial <= self.held_at_serial:
            return
        if is_probe and self.state is HELD and not self.probes and self.may_be_the_items():
            self._failures_to_hold = min(2 * self._failures_to_hold, MOST_FAILURES_TO_HOLD)
        self.recover()
        self.untried_probes = 0
        self.is_calm = not self.unjudged

    def note_failure(
        self,
        now: float,
        outcome: Outcome,
        history: History,
        item: History,
        serial: int,
        latest_serial: int,
        is_probe: bool,
    ) -> None:
        """For a kind in `TROUBLE`. `item` is that of the task around a nested call, or else its own."""
        if is_probe and self.last_failure is not None and self.last_failure.kind not in TROUBLE:
            self.recover()  # It was given up for its credit or credentials, and says no more of that.
            is_probe = False
        self.is_calm = False
        self._active_at = now
        self.failed_serial = serial
        if not self._failures:
            self.first_failed_serial = serial
        history.failures += 1
        if outcome.kind is Kind.REFUSED:
            self.has_answered = True
        elif history.is_on_last_try:
            return
        elif history.is_bad and self.state is HEALTHY:
            history.faults += 1
            self._bad_failures += 1
            if self._bad_failures < MANY_IN_A_ROW:  # Beyond that, a hold ends them all sooner.
                return
        if is_probe:
            self.probes += 1
            self.untried_probes += history.last is None
            self.reach_step += 1
            self._failures_to_hold = FAILURES_TO_HOLD
        if outcome.kind is not Kind.REFUSED:
            self.unjudged.setdefault(history, serial)
        self._failures += 1
        self.witnesses.add(item)
        has_waited_in_vain = self._note_wait(now, outcome)
        self.last_failure = outcome
        if self.state is HEALTHY and not self.is_one_item() and (has_waited_in_vain or self._is_streak(now)):
            self.state = HELD
            self.held_since = now
            self.held_at_serial = latest_serial
        if self.state is not HEALTHY:
            self.probe = None if is_probe or self.state is GIVEN_UP else self.probe
            self._plan_probe(now)

    def _note_wait(self, now: float, outcome: Outcome) -> bool:
        """Patience runs from the end of the first named wait. Returns whether this call came after that."""
        has_named_a_wait = self.named_until >= self.failing_since
        has_waited_in_vain = has_named_a_wait and now - outcome.duration >= self.failing_since
        if not has_named_a_wait:
            self.failing_since = min(self.failing_since, now)
        if outcome.wait:
            self.named_until = max(self.named_until, now + outcome.wait)
            if not has_named_a_wait:
                self.failing_since = self.named_until
        return has_waited_in_vain

    def _is_streak(self, now: float) -> bool:
        is_long = now - self.failing_since >= LONGEST_GAP
        return self._failures >= (FAILURES_TO_HOLD if is_long else self._failures_to_hold)

    def note_rejection(self, now: float, outcome: Outcome, latest_serial: int) -> None:
        """The server has turned down the credentials, or asks for payment."""
        if outcome.error is not None and outcome.error is self.last_rejection:
            return  # A nested call has raised it already.
        self.last_rejection = outcome.error
        self.is_calm = False
        self._active_at = now
        self.has_answered = True
        self.rejections += 1
        if self.rejections < MANY_IN_A_ROW and self.state is not GIVEN_UP:
            return
        if outcome.status == 402:
            reason = f"it has asked for payment for {self.rejections} tasks in a row; add credit"
        else:
            reason = f"it has turned down the credentials of {self.rejections} tasks in a row"
            reason += "; check the key or token"
        self.give_up(now, reason, latest_serial, replace(outcome))

    def may_be_the_items(self) -> bool:
        return self.last_failure is not None and item_may_cause(self.last_failure)

    def has_failed_for(self, seconds: float, now: float) -> bool:
        return now >= self.failing_since + seconds

    def is_one_item(self) -> bool:
        return len(self.witnesses) == 1 and self.may_be_the_items()

    # Probes

    def begin_probe(self, now: float, grant: object) -> None:
        self.probe = grant
        self.probe_at = now + STALE_AFTER  # It may be waiting for work that stands behind it.
        self._active_at = now

    def end_probe(self, now: float, *, waits_a_gap: bool = False) -> None:
        """It has told nothing about the server."""
        self.probe = None
        self.probe_at = max(now, self.named_until)
        if waits_a_gap:
            self._plan_probe(now)

    def _plan_probe(self, now: float) -> None:
        if self.probe is not None:
            return
        gap = min(gap_after(now - self.held_since), LONGEST_GAP)
        if self.state is GIVEN_UP:
            self.probe_at = max(now + LONGEST_GAP, self.named_until)
        else:
            self.probe_at = self.named_until if self.named_until > now else now + gap

    def is_unexplained(self, now: float) -> bool:
        """Whether it is held, with no word from the server on how long for."""
        return self.state is not HEALTHY and now >= self.named_until

    # Changes of state

    def give_up(self, now: float, reason: str, latest_serial: int, cause: Outcome | None = None) -> None:
        if cause is not None:
            self.last_failure = cause
            self.named_until = max(self.named_until, now + (cause.wait or 0))
        if self.state is not GIVEN_UP:
            self.gave_up_because = reason
        self.state = GIVEN_UP
        self.is_calm = False
        self.held_since = min(self.held_since, now)
        self.held_at_serial = latest_serial
        self.probe = None
        self._active_at = now
        self._plan_probe(now)

    def recover(self) -> None:
        self.state = HEALTHY
        self.last_failure = None
        self.failing_since = NEVER
        self.held_since = NEVER
        self.probe = None
        self.probes = 0
        self.rejections = 0
        self.last_rejection = None
        self.witnesses.clear()
        self.repeatable.clear()
        self._failures = 0
        self._bad_failures = 0

    def error(self, reason: str | None = None) -> GaveUp:
        failure = self.last_failure
        assert failure is not None
        raised = failure.error if failure.failure is None else failure.failure.error
        message = f"gave up on {failure.host or 'the server'}, as {reason or self.gave_up_because}"
        error = GaveUp(message, failure.value)
        error.__cause__ = raised
        return error

    # Time in which nothing was tried

    def note_pause(self, began: float, now: float) -> None:
        self.failing_since += max(0.0, now - max(began, self.failing_since))

    def quiet_at(self) -> float:
        """When its failures are stale, unless work waits meanwhile."""
        return max(self._active_at, self.named_until) + (
            GIVEN_UP_FOR if self.state is GIVEN_UP else STALE_AFTER
        )
