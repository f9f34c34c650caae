"""Whose fault is a failure: the server's, or the task's?

1. A failure that another task's success has overtaken is the task's own, and spends one of its retries.
   Failing in two long outages proves nothing, though there were successes between them.
2. When a server that has served a call turns everything away, it is in trouble. Its key is held, one
   probe goes at a time, and failures spend no retries. The next success ends the hold.
3. One task alone is enough to show that, unless it gets a 500 or a timeout, which it may well have caused,
   or a 502 before anything has succeeded.
4. After `patience`, or when waiting cannot help, the key gives up, and what waits fails unsent.
5. Tasks with no key may call many hosts. Then only the host that most of them call can hold them all.
6. Attached requests keep their tasks' slots, so a few bad ones can keep out the work that would clear the
   server. While tasks wait behind them, a third lone failure is not the task's own, and requests
   that have never been tried may go before the key gives up for good: one, or until FEW_TASKS have failed.
"""

from collections import deque
from dataclasses import dataclass, replace
from enum import Enum, auto

from .._time.clock import NEVER
from .._values.errors import GaveUp
from .._values.outcome import Kind, Outcome

FAILURES_TO_HOLD = 3  # In a row. Two happen by chance too often.
REFUSALS_TO_BLAME = 3  # A busy server refuses innocent tasks too, so one overtaken refusal proves nothing.
MOST_PARDONS = 2  # Or a task that brings about each of those outages itself would never end.
MOST_LONE_TASKS = 2  # In a row. On one slot, an outage costs this many, and one more bad item costs a hold.
UNAUTHORIZED_TO_GIVE_UP = 50
FEW_TASKS = 8  # If no more than these have failed, and with 500s or timeouts, they may all be bad.
# The gap between probes is this share of the time held so far, so little is lost at the hold's end.
GAP_SHARE = 0.4
SHORTEST_GAP = 0.25
LONGEST_GAP = 10.0
LONGEST_PROBE = 60.0  # Once a key has given up, another then goes: the probe may wait for work behind it.
RECENT_REPLIES = 20
STALE_AFTER = 60.0  # Seconds without work, after which old failures say nothing about the server.
REMEMBER_FOR = 300.0  # Seconds for which an idle key remembers that its server has served it.

_TROUBLE = (Kind.REFUSED, Kind.UNREACHABLE, Kind.TIMED_OUT, Kind.SERVER_ERROR)
_MAY_BE_THE_TASKS = (Kind.TIMED_OUT, Kind.SERVER_ERROR)


@dataclass(frozen=True)
class Patience:
    """How long one hold may last, and the longest wait that a server may name. Both may be infinite."""

    hold: float
    named_wait: float


@dataclass(slots=True)
class History:
    """One task's failures so far."""

    spent: int = 0  # The retries that they have used up.
    last_kind: Kind | None = None
    failing_since: int = 0  # A success with a higher serial number overtakes its failures of that kind.
    overtaken: int = 0
    pardons: int = 0
    keeps_place: bool = False  # At the back of a long line, its next try would say nothing about this one.
    own_kind: Kind | None = None  # A kind of failure that has proved to be this task's own.
    has_unauthorized_call: bool = False  # A call nested in it has counted that 401 already.


class Blame(Enum):
    TASK = auto()  # The failure spends a retry.
    SERVER = auto()  # It spends none.
    OTHER_HOST = auto()  # It spends one, and must not hold or slow the tasks that call other hosts.


class Condition(Enum):
    HEALTHY = auto()
    HELD = auto()
    GIVEN_UP = auto()


HEALTHY, HELD, GIVEN_UP = Condition


class Health:
    """Holds one key while its server is in trouble. Attempts are told apart by rising serial numbers."""

    def __init__(self, patience: Patience, *, has_many_hosts: bool = False) -> None:
        self.state = HEALTHY
        self.held_since: float | None = None
        self.gave_up_because: str | None = None
        self.last_failure: Outcome | None = None
        self.repeatable: dict[int, bool] = {}  # By function: whether all its recent failures were.
        self.probes = 0
        self.probe: object = None  # Its grant, while one is out.
        self._probe_began = -NEVER
        self.has_backlog = False  # Tasks waited to start when one of these requests last failed.
        self.owes_probe = False  # It has given up, but a request that has never been tried may still go.
        self.unanswered = 0  # Failed connections to an address that has never answered.
        self._patience = patience
        self._recent_hosts: deque[str | None] | None = (
            deque(maxlen=RECENT_REPLIES) if has_many_hosts else None
        )
        self._served: dict[str | None, None] = {}  # `None` stands for a success that showed no host.
        self._latest_success = 0
        self._latest_serial = 0
        self._gave_up_at_serial = 0
        self._outage_ended_at_serial = 0
        self._failures = 0
        self._witnesses: set[object] = set()
        self._unauthorized: tuple[str | None, int] = None, 0
        self._first_wait_ends: float | None = None
        self._named_until = self._probe_at = self._active_at = -NEVER
        self._paused_for = 0.0
        self._lone_tasks = 0  # Those blamed for failing alone since the latest success.
        self._idle_since = NEVER

    # As a limit

    def ready_at(self, now: float) -> float:
        if self._failures and now > self._idle_since + STALE_AFTER and self.gave_up_because is None:
            self._recover()
        self._idle_since = NEVER
        if self.held_since is None:
            return now
        if self.gave_up_because is not None:
            if self.probe is not None and now >= self._probe_began + LONGEST_PROBE:
                self.probe = None
            return self._probe_at if self.probe is None else self._probe_began + LONGEST_PROBE
        probe_at = self._probe_at if self.probe is None else NEVER
        give_up_at = (self._first_wait_ends or self.held_since) + self._paused_for + self._patience.hold
        if now < give_up_at:
            return min(probe_at, give_up_at)
        reason = f"it has turned everything away for {now - self.held_since:.0f} s"
        advice = self.doubt() or "try again when it is back, or raise patience="
        self._give_up(f"{reason}; {advice}", now)
        self.owes_probe = self.may_hide_good_work()
        return self._probe_at

    def rejection(self) -> GaveUp | None:
        """Work that comes while a probe is out waits to hear how that went."""
        return self.error(self.gave_up_because) if self.gave_up_because and self.probe is None else None

    def note_start(self, grant: object, now: float) -> None:
        self._active_at = now
        self._idle_since = NEVER
        if self.held_since is None or self.probe is not None:  # A probe's nested call is part of it.
            return
        self.probe = grant
        self._probe_began = now
        self.owes_probe = False
        self.probes += 1
        self._plan_probe(now)

    def quiet_at(self) -> float:
        return max(self._active_at + REMEMBER_FOR, self._named_until)

    def error(self, reason: str) -> GaveUp:
        failure = self.last_failure
        assert failure is not None
        error = GaveUp(f"gave up on {failure.host or 'the server'}, as {reason}", failure.value)
        error.__cause__ = failure.error
        return error

    def is_unexplained(self, now: float) -> bool:
        """Whether it is held, with no word from the server on how long for."""
        return self.held_since is not None and now >= self._named_until

    def doubt(self) -> str | None:
        """Says so, if the tasks that were tried may be at fault rather than the server."""
        failure = self.last_failure
        tried = len(self._witnesses)
        if failure is None or failure.kind not in _MAY_BE_THE_TASKS or tried > FEW_TASKS:
            return None
        return f"only {tried} tasks were tried, and if they are bad themselves, retry= ends them sooner"

    def may_be_bad_items(self) -> bool:
        failure = self.last_failure
        return failure is not None and (failure.kind in _MAY_BE_THE_TASKS or failure.status == 502)

    def may_hide_good_work(self) -> bool:
        return self.has_backlog and self.may_be_bad_items()

    def note_probes_child(self, is_nested: bool, now: float) -> None:
        """A probe may wait for what it adds, so it must not bar that, nor have it rejected."""
        if self.gave_up_because is None:
            self.probe = None
        elif not is_nested:
            self.probe = None
            self._probe_at = now

    def note_idle(self, now: float) -> None:
        self._idle_since = max(now, self._named_until)
        if self.gave_up_because is not None and self.doubt():
            self._probe_at = self._idle_since  # Other work may well succeed.

    def note_pause(self, began: float, now: float) -> None:
        if self.held_since is not None:
            self._paused_for += max(0.0, now - max(began, self._first_wait_ends or self.held_since))

    # The evidence

    def note_served(self, host: str | None) -> None:
        self._served[host] = None
        if len(self._served) > RECENT_REPLIES:
            del self._served[next(iter(self._served))]

    def note_success(self, outcome: Outcome, serial: int) -> bool:
        """Returns whether the reply speaks for all the key's tasks."""
        host = outcome.host
        recent = self._recent_hosts
        if host not in self._served:
            self.note_served(host)
        if recent is not None:
            recent.append(host)
            if host is not None and recent.count(host) < len(recent) and not self._speaks_for_all(host):
                if self.gave_up_because is None:
                    self._probe_at = self._named_until  # That probe told nothing of the host in trouble.
                return False
        if serial > self._latest_success:
            self._latest_success = serial
            self._lone_tasks = 0
        # Calls that were under way when the credit ran out do not show that it is back.
        if self.last_failure is not None and serial > self._gave_up_at_serial:
            if self.held_since is not None and self._active_at - self.held_since >= LONGEST_GAP:
                self._outage_ended_at_serial = self._latest_serial
            self._recover()
        return True

    def note_failure(
        self, outcome: Outcome, serial: int, history: History, task: object, latest_serial: int, now: float
    ) -> Blame:
        """`task` is the same for all attempts of one task, and for calls nested in it."""
        kind = outcome.kind
        is_first = history.last_kind is None
        self._latest_serial = latest_serial
        is_overtaken = self._add_to_history(history, kind, serial)
        if kind is Kind.CLIENT_BUSY or (kind is Kind.FAILED and outcome.status is None):
            return Blame.TASK
        if kind is Kind.FAILED:  # A 404, say. The server is doing its job.
            return Blame.TASK if self.note_success(outcome, serial) else Blame.OTHER_HOST
        if self._recent_hosts is not None:
            if is_first:  # Or a dead host's retries would soon be most of the replies.
                self._recent_hosts.append(outcome.host)
            if not self._speaks_for_all(outcome.host):
                return Blame.OTHER_HOST
        is_counted = kind is Kind.UNAUTHORIZED and history.has_unauthorized_call
        if is_counted or self._is_hopeless(outcome, now) or kind not in _TROUBLE:
            return Blame.TASK
        if is_overtaken:
            history.overtaken += 1
            if kind is not Kind.REFUSED or history.overtaken >= REFUSALS_TO_BLAME:
                history.own_kind = kind
        if not self._has_answered(outcome):
            self.unanswered += kind is Kind.UNREACHABLE
            return Blame.TASK
        if history.own_kind is kind:
            return Blame.TASK
        self._add_to_streak(outcome, history, task, now)
        history.keeps_place |= self.held_since is not None
        is_excused = self.held_since is not None or (kind is Kind.REFUSED and not is_overtaken)
        return Blame.SERVER if is_excused else Blame.TASK

    def _add_to_history(self, history: History, kind: Kind, serial: int) -> bool:
        """Returns whether the task failed in this way before, and another has succeeded since."""
        is_overtaken = kind is history.last_kind and self._latest_success > history.failing_since
        is_pardonable = history.failing_since <= self._outage_ended_at_serial
        if is_overtaken or kind is not history.last_kind:
            # A server that goes down breaks its slowest calls, though it has answered later ones.
            history.failing_since = max(serial, self._latest_success) if kind is Kind.UNREACHABLE else serial
        history.last_kind = kind
        history.keeps_place = kind in _TROUBLE and kind is not Kind.REFUSED
        if is_overtaken and is_pardonable:
            history.pardons += 1
            return history.pardons > MOST_PARDONS
        return is_overtaken

    def _speaks_for_all(self, host: str | None) -> bool:
        recent = self._recent_hosts or deque()
        if len({host, *recent} - {None}) < 2:
            return True
        return host is not None and 2 * recent.count(host) > len(recent)

    def _has_answered(self, outcome: Outcome) -> bool:
        """A refusal or a gateway's 502 shows that the address is right. A 500 may be the batch's bug."""
        if outcome.kind is Kind.REFUSED or (outcome.kind is Kind.UNREACHABLE and outcome.status):
            return True
        served = self._served
        return outcome.host in served or None in served or (outcome.host is None and bool(served))

    def _is_hopeless(self, outcome: Outcome, now: float) -> bool:
        host, count = self._unauthorized
        count = 0 if outcome.kind is not Kind.UNAUTHORIZED else count + 1 if host == outcome.host else 1
        self._unauthorized = outcome.host, count
        if count:
            self.last_failure = replace(outcome)
        if outcome.kind is Kind.EXHAUSTED:
            reason = "its credit or quota is used up; add credit, or wait until the quota is renewed"
        elif count >= UNAUTHORIZED_TO_GIVE_UP:
            reason = f"it has turned down the credentials of {count} tasks in a row; check the key or token"
        elif (outcome.wait or 0) > self._patience.named_wait:
            reason = f"it asks for a wait of {outcome.wait:.0f} s; to wait that long, raise max_cooldown="
        else:
            return False
        self.last_failure = replace(outcome)
        self._named_until = max(self._named_until, now + (outcome.wait or 0))
        self._give_up(reason, now)
        return True

    def _add_to_streak(self, outcome: Outcome, history: History, task: object, now: float) -> None:
        self.last_failure = replace(outcome)  # A copy, as the scheduler goes on to fill in the original.
        self._failures += 1
        if len(self._witnesses) <= FEW_TASKS:
            self._witnesses.add(task)
        if self.gave_up_because is not None:  # The failure may be that of a call nested in the probe.
            self.probe, self.owes_probe = None, self.has_backlog and self.doubt() is not None
        has_waited_in_vain = now - outcome.duration >= (self._first_wait_ends or NEVER)
        if outcome.wait:
            self._named_until = max(self._named_until, now + outcome.wait)
            if self._first_wait_ends is None:
                self._first_wait_ends = now + outcome.wait
                self._paused_for = 0.0
        if self.held_since is None and (self._failures >= FAILURES_TO_HOLD or has_waited_in_vain):
            is_unproven = outcome.kind is Kind.UNREACHABLE and not self._served
            is_in_series = self.has_backlog and self._lone_tasks >= MOST_LONE_TASKS
            is_alone = len(self._witnesses) < 2 and not is_in_series
            if (is_unproven or outcome.kind in _MAY_BE_THE_TASKS) and is_alone:
                history.own_kind = outcome.kind
                self._lone_tasks += 1
                self._recover()
            else:
                self.state = HELD
                self.held_since = now
        if self.held_since is not None:
            self._plan_probe(now)

    def _plan_probe(self, now: float) -> None:
        assert self.held_since is not None
        gap = min(max(SHORTEST_GAP, GAP_SHARE * (now - self.held_since)), LONGEST_GAP)
        if self.gave_up_because is not None:
            self._probe_at = max(now + LONGEST_GAP, self._named_until)
        else:
            self._probe_at = self._named_until if self._named_until > now else now + gap

    def _give_up(self, reason: str, now: float) -> None:
        if self.held_since is None:
            self.held_since = now
        self.state = GIVEN_UP
        self.gave_up_because = self.gave_up_because or reason
        self._gave_up_at_serial = self._latest_serial
        self.probe = None
        self._plan_probe(now)

    def _recover(self) -> None:
        self.state = HEALTHY
        self.held_since = self.gave_up_because = self.last_failure = None
        self._first_wait_ends = self.probe = None
        self._failures = 0
        self._paused_for = 0.0
        self._unauthorized = (None, 0)
        self.owes_probe = False
        self._witnesses.clear()
        self.repeatable.clear()
