"""Whose fault is a failure: the server's, or the item's?

1. Three failures in a row *hold* a server, until a success. One *probe* goes at a time. After each false
   alarm, it takes twice as many.
2. A failure is the item's own, and spends a retry, if a call that started later then succeeds, unless that
   ends a hold in which probes have failed too. An item that is at fault twice is *bad*, and its further
   failures say nothing about the server.
3. An item can cause a 500, a 502, a 504 or a timeout, so those hold nobody while it alone gets them. It
   cannot cause a refusal, nor keep a host that serves others from taking its connection.
4. When waiting cannot help, or `patience.py` says that it is no longer worth it, the server is *given up*.
   What waits fails unsent, and a probe now and then may still end that.

    HEALTHY <-> HELD -> GIVEN_UP -> HEALTHY

Other files read a `Health` and its two records, and change them only through its methods.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from .._time.clock import NEVER
from .._values.errors import GaveUp
from .._values.outcome import Kind, Outcome

FAILURES_TO_HOLD = 3  # Two happen by chance too often.
FAULTS_OF_A_BAD_ITEM = 2  # Any item may be the last to fail as an outage ends.
MANY_IN_A_ROW = 50  # For failures that are likely to be about one item, as a 401, a 402 or a bad item's is.
REACHES = (3, 15, 63, 255, 1023, 0)  # How many places ahead in the line each probe in turn comes from.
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


class FailedCall(NamedTuple):
    """One whose outcome is of a kind in `TROUBLE`."""

    outcome: Outcome
    serial: int  # Calls are told apart by rising numbers.
    history: History
    item: History  # That of the task around a nested call, or else its own.
    function: int
    is_repeatable: bool
    is_probe: bool
    is_blameless: bool  # No item could have caused it.


@dataclass(slots=True)
class Streak:
    """A server's failures since its latest success."""

    last: Outcome | None = None
    since: float = NEVER  # When patience began to run.
    first_serial: int = 0
    latest_serial: int = 0
    count: int = 0
    of_bad_items: int = 0
    rejections: int = 0
    last_rejection: BaseException | None = None
    witnesses: set[History] = field(default_factory=set)  # The items that have failed.
    repeatable: dict[int, bool] = field(default_factory=dict)  # By function: whether all were safe to repeat.

    def may_be_the_items(self) -> bool:
        last = self.last
        return last is not None and (last.kind in (Kind.TIMED_OUT, Kind.SERVER_ERROR) or last.status == 502)

    def is_one_item(self) -> bool:
        return len(self.witnesses) == 1 and self.may_be_the_items()


@dataclass(slots=True)
class Hold:
    """The time for which a server is held or given up."""

    since: float = NEVER
    serial: int = 0  # Of the latest call to start before that.
    failed_probes: int = 0
    probe: object = None  # Its grant, while one is out.
    probe_at: float = -NEVER  # When the next may go.
    gave_up_because: str = ""


def gap_after(seconds: float) -> float:
    return max(SHORTEST_GAP, GAP_SHARE * seconds)


class Health:
    """That of one server, as one key or party sees it."""

    def __init__(self, let_go_of: Callable[[object], None], has_answered: bool = False) -> None:
        """`let_go_of` is given each failure that is forgotten, which may hold a response."""
        self._let_go_of = let_go_of
        self.state = HEALTHY
        self.streak = Streak()
        self.hold = Hold()
        self.has_answered = has_answered  # It has served a call, or refused one.
        self.is_calm = False  # A success would change nothing.
        self.may_be_a_run = True  # Of bad items. No untried item has failed as a probe, and none was blamed.
        self._unjudged: dict[History, int] = {}  # With the serial number of the call that failed.
        self._on_last_try: list[History] = []  # Since the latest success.
        self._named_until = -NEVER  # The end of the waits that the server has named.
        self._reach_step = 0  # It stays where a probe last succeeded.
        self._failures_to_hold = FAILURES_TO_HOLD
        self._active_at = -NEVER

    # The evidence

    def note_answered(self, has_answered: bool = True) -> None:
        self.has_answered = has_answered

    def note_success(self, serial: int, is_probe: bool, *, ends_rejections: bool = True) -> None:
        self.has_answered = True
        self._judge_failures_before(serial)
        # Calls that were under way when the credit ran out do not show that it is back.
        if self.state is GIVEN_UP and serial <= self.hold.serial:
            return
        was_false_alarm = is_probe and self.state is HELD and not self.hold.failed_probes
        if was_false_alarm and self.streak.may_be_the_items():
            self._failures_to_hold = min(2 * self._failures_to_hold, MANY_IN_A_ROW)
        rejections = 0 if ends_rejections else self.streak.rejections
        self.recover()
        self._call_off_last_tries()
        self.streak.rejections = rejections
        self.may_be_a_run = True
        self.is_calm = not (self._unjudged or rejections)

    def _judge_failures_before(self, serial: int) -> None:
        was_outage = self.hold.failed_probes > 0 and serial > self.hold.serial
        for history, failed_serial in list(self._unjudged.items()):
            if failed_serial < serial:
                history.was_overtaken |= not self.has_reached_everywhere()
                history.faults += not was_outage
                del self._unjudged[history]

    def _call_off_last_tries(self) -> None:
        """Not all that were left are bad after all, so the next failure may be a new outage."""
        for history in self._on_last_try:
            history.is_on_last_try &= history.is_bad
        self._let_go_of(self._on_last_try)
        self._on_last_try = []

    def note_failure(self, now: float, call: FailedCall, latest_serial: int) -> None:
        is_probe = call.is_probe
        if is_probe and self.streak.last is not None and self.streak.last.kind not in TROUBLE:
            self.recover()  # It was given up for its credit or credentials, and says no more of that.
            is_probe = False
        self._note_call(now, call)
        if not call.is_blameless and self._is_items_own(call.history):
            return
        if is_probe:
            self.hold.failed_probes += 1
            self.may_be_a_run &= call.history.last is not None
            self._reach_step += 1
            self._failures_to_hold = FAILURES_TO_HOLD
        if not call.is_blameless:
            self._unjudged.setdefault(call.history, call.serial)
        streak = self.streak
        streak.count += 1
        streak.witnesses.add(call.item)
        self._note_last(call.outcome)
        has_waited_in_vain = self._note_wait(now, call.outcome)
        if self.state is HEALTHY and not streak.is_one_item() and (has_waited_in_vain or self._is_long(now)):
            self.state = HELD
            self.hold = Hold(now, latest_serial)
        if is_probe or self.state is GIVEN_UP:
            self.hold.probe = None
        if self.state is not HEALTHY and self.hold.probe is None:
            self._plan_probe(now, call.outcome.duration)

    def _note_last(self, outcome: Outcome) -> None:
        self._let_go_of(self.streak.last)
        self.streak.last = outcome

    def _note_call(self, now: float, call: FailedCall) -> None:
        streak = self.streak
        self.is_calm = False
        self.has_answered |= call.outcome.kind is Kind.REFUSED
        self._active_at = now
        call.history.failures += 1
        streak.first_serial = streak.first_serial if streak.count else call.serial
        streak.latest_serial = call.serial
        streak.repeatable[call.function] = streak.repeatable.get(call.function, True) and call.is_repeatable

    def _is_items_own(self, history: History) -> bool:
        """Whether that is known without waiting for a later call. If so, it is counted against the item."""
        if history.is_on_last_try:
            return True
        if not history.is_bad or self.state is not HEALTHY:
            return False
        history.faults += 1
        self.streak.of_bad_items += 1
        return self.streak.of_bad_items < MANY_IN_A_ROW  # Beyond that, a hold ends them all sooner.

    def _note_wait(self, now: float, outcome: Outcome) -> bool:
        """Patience runs from the end of the first named wait. Returns whether this call came after that."""
        streak = self.streak
        had_named_a_wait = self._named_until >= streak.since
        if outcome.wait:
            self._named_until = max(self._named_until, now + outcome.wait)
        if had_named_a_wait:
            return now - outcome.duration >= streak.since
        streak.since = self._named_until if outcome.wait else min(streak.since, now)
        return False

    def _is_long(self, now: float) -> bool:
        has_lasted = now - self.streak.since >= LONGEST_GAP
        return self.streak.count >= (FAILURES_TO_HOLD if has_lasted else self._failures_to_hold)

    def note_rejection(self, now: float, outcome: Outcome, latest_serial: int) -> None:
        """The server has turned down the credentials, or asks for payment."""
        streak = self.streak
        if outcome.error is not None and outcome.error is streak.last_rejection:
            return  # A nested call has raised it already.
        self._let_go_of(streak.last_rejection)
        streak.last_rejection = outcome.error
        streak.rejections += 1
        self.is_calm = False
        self.has_answered = True
        self._active_at = now
        if streak.rejections < MANY_IN_A_ROW and self.state is not GIVEN_UP:
            return
        tasks = f"{streak.rejections} tasks in a row"
        if outcome.status == 402:
            reason = f"it has asked for payment for {tasks}; add credit"
        else:
            reason = f"it has turned down the credentials of {tasks}; check the key or token"
        self.give_up(now, reason, latest_serial, replace(outcome))

    def note_pause(self, began: float, now: float) -> None:
        self.streak.since += max(0.0, now - max(began, self.streak.since))
        self.hold.probe_at = max(self.hold.probe_at, now)

    def note_probe_is_due(self, now: float) -> None:
        """A long time in which none could go, as when other work had every slot, uses up no patience."""
        if self.hold.probe is None and now > self.hold.probe_at + STALE_AFTER:
            self.note_pause(self.hold.probe_at, now)

    # Probes

    def begin_probe(self, now: float, grant: object) -> None:
        self.hold.probe = grant
        self.hold.probe_at = now + STALE_AFTER  # It may be waiting for work that stands behind it.
        self._active_at = now

    def end_probe(self, now: float, *, waits_a_gap: bool = False) -> None:
        """It has told nothing about the server."""
        self.hold.probe = None
        self.hold.probe_at = max(now, self._named_until)
        if waits_a_gap:
            self._plan_probe(now)

    def _plan_probe(self, now: float, took: float = 0.0) -> None:
        """The time that the last call `took` to fail is part of the gap."""
        if self.state is GIVEN_UP:
            self.hold.probe_at = max(now + LONGEST_GAP, self._named_until)
        elif self._named_until > now:
            self.hold.probe_at = self._named_until
        else:
            gap = min(gap_after(now - self.hold.since), LONGEST_GAP)
            self.hold.probe_at = now + max(0.0, gap - took)

    def reach(self, later: int = 0) -> int:
        """That of the next probe, or of a later one."""
        return REACHES[(self._reach_step + later) % len(REACHES)]

    def has_reached_everywhere(self) -> bool:
        return self.hold.failed_probes >= len(REACHES)

    # Changes of state

    def give_up(self, now: float, reason: str, latest_serial: int, cause: Outcome | None = None) -> None:
        if cause is not None:
            self._note_last(cause)
            self._named_until = max(self._named_until, now + (cause.wait or 0))
        hold = self.hold
        hold.gave_up_because = hold.gave_up_because or reason
        hold.since = min(hold.since, now)
        hold.serial = latest_serial
        hold.probe = None
        self.state = GIVEN_UP
        self.is_calm = False
        self._active_at = now
        self._plan_probe(now)

    def give_last_try(self, history: History) -> None:
        history.is_on_last_try = True
        self._on_last_try.append(history)

    def blame_items(self) -> None:
        """If the next ones fail as well, it is the server after all."""
        self.recover()
        self.may_be_a_run = False

    def recover(self) -> None:
        self._let_go_of(self.streak)
        self.state = HEALTHY
        self.streak = Streak()
        self.hold = Hold()

    # Questions

    def is_unexplained(self, now: float) -> bool:
        """Whether it is held, with no word from the server on how long for."""
        return self.state is not HEALTHY and now >= self._named_until

    def quiet_at(self) -> float:
        """When its failures are stale, unless work waits meanwhile."""
        stale_after = GIVEN_UP_FOR if self.state is GIVEN_UP else STALE_AFTER
        return max(self._active_at, self._named_until) + stale_after

    def error(self, reason: str | None = None) -> GaveUp:
        failure = self.streak.last
        assert failure is not None
        message = f"gave up on {failure.host or 'the server'}, as {reason or self.hold.gave_up_because}"
        error = GaveUp(message, failure.value)
        error.__cause__ = failure.error if failure.failure is None else failure.failure.error
        return error
