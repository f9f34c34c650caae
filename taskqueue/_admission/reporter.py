"""Tells what the scheduler does, to the log and to `on_event`.

It is called under the lock, and leaves the telling until the lock is let go. Messages name functions,
methods, hosts and statuses. They never show an argument, a key, a path or a header, where secrets live.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, Literal

from .._safety.interrupts import call_each
from .._support.log import logger, name_of
from .._support.recent import remember
from .._values.errors import TaskFailed
from .._values.events import Event, EventKind
from .._values.failure import Failure
from .._values.outcome import Outcome
from .gates import KeyGate, LimitedGate, ServerGate
from .parties import PartyGate
from .ticket import Grant, Ticket

_LONG_HOLD = 10.0  # A hold this long looks like a hang unless it is explained.
_NOTABLE_CHANGE = 1.25  # A limit is logged again once it has moved by this factor.
# Each kind of line that can recur gets a burst, and then a trickle.
_BURST = 10
_SECONDS_PER_LINE = 30.0
_REMINDER = 600.0
_PERIODS = {1.0: "s", 60.0: "min", 3600.0: "h", 86400.0: "day"}


@dataclass
class _Allowance:
    updated_at: float
    lines: float = _BURST
    skipped: int = 0


class Reporter:
    def __init__(
        self, name: str, now: Callable[[], float], on_event: Callable[[Event], object] | None
    ) -> None:
        self.name = name
        self.after_unlock: list[Callable[[], object]] = []
        self.listeners: tuple[Callable[[Event], object], ...] = () if on_event is None else (on_event,)
        self.last_retry_cause = ""  # For the progress bar.
        self._now = now
        self._undelivered: deque[tuple[tuple[Callable[[Any], object], ...], object]] = deque()
        self._delivering = threading.Lock()
        self._allowances: dict[str, _Allowance] = {}
        self._logged_limits: dict[tuple[Hashable, str], float] = {}
        self._logged_reason = ""
        self._remind_at = 0.0
        self._told_causes: set[str] = set()
        self._troubles: dict[Hashable, Literal["held", "gave up"]] = {}  # Those that the log has told of.

    def add_listener(self, listener: Callable[[Event], object]) -> None:
        self.listeners = (*self.listeners, listener)

    # Tasks

    def started(self, ticket: Ticket, now: float) -> None:
        self._send_about("started", ticket, now, waited=now - getattr(ticket, "queued_at", now))

    def ended(self, kind: EventKind, ticket: Ticket, now: float) -> None:
        self._send_about(kind, ticket, now)

    def retrying(self, grant: Grant, outcome: Outcome, now: float) -> None:
        ticket = grant.ticket
        if self.listeners:
            self._send_about("retrying", ticket, now, failure=outcome.failure, delay=grant.retry_in)
        when = f"in {grant.retry_in:.2g} s" if grant.retry_in else "as soon as it may"
        self.last_retry_cause = cause = describe(outcome)
        what = f"attempt {grant.number} of {ticket.name()} failed ({cause}), and is retried {when}"
        self._log_some("retry", logging.INFO, what)

    def failed(
        self,
        ticket: Ticket,
        error: BaseException | None,
        outcome: Outcome | None,
        now: float,
        is_logged: bool = False,
    ) -> None:
        if self.listeners:
            failure = outcome.failure if outcome else None
            failure = failure or Failure(error, None, _number(ticket) or 1)
            self._send_about("failed", ticket, now, failure=failure)
        if ticket.terms.is_fired and not is_logged:
            message = "%r: fired task %s failed"
            self.after_unlock.append(
                partial(logger.error, message, self.name, name_of(ticket.fn), exc_info=error)
            )

    # Limits and holds

    def limit_changed(
        self,
        key: Hashable,
        host: str | None,
        limit: Literal["rate", "concurrency"],
        old: float,
        new: float,
        period: float,
        hook: Callable[[Any], object] | None,
    ) -> None:
        if hook is not None:
            self._deliver_later((hook,), new)
        if self.listeners:
            self._deliver_later(self.listeners, Event("limit_changed", key=key, limit=limit, value=new))
        logged = self._logged_limits.get((key, limit))
        if logged is None or not logged / _NOTABLE_CHANGE < new < logged * _NOTABLE_CHANGE:
            remember(self._logged_limits, (key, limit), new)
            name = _plain(host) if host else "one key"
            whose = "" if key is None else f" for {name}"
            old = logged or old
            values = (describe_rate(it, period) if limit == "rate" else f"{it:g}" for it in (old, new))
            self._log_some(limit, logging.INFO, f"the {limit}{whose} went from {' to '.join(values)}")

    def limited(self, reason: str, details: str, waiting: int, running: int, now: float) -> None:
        """What holds the work back is logged when it changes, and now and then while it does not."""
        if reason != self._logged_reason or now >= self._remind_at:
            self._logged_reason = reason
            self._remind_at = now + _REMINDER
            self._log_some("limited", logging.INFO, f"{details}; {running} running, {waiting} waiting")

    def cooling(self, gate: LimitedGate, seconds: float, added: float, cause: Outcome | None) -> None:
        if self.listeners:
            self._deliver_later(
                self.listeners,
                Event("held", key=gate.key, failure=cause.failure if cause else None, delay=seconds),
            )
        if cause is not None:
            is_long = added >= _LONG_HOLD
            if is_long:
                self._told_causes.add("cooldown")
            what = (
                f"a failure holds {_whom(gate)} for {seconds:.{0 if is_long else 1}f} s ({describe(cause)})"
            )
            self._log_some(f"cooldown {is_long}", logging.WARNING if is_long else logging.INFO, what)

    def holding(self, gate: ServerGate, outcome: Outcome, now: float, *, is_new: bool) -> None:
        if is_new and self.listeners:
            self._deliver_later(self.listeners, Event("held", key=gate.key, failure=outcome.failure))
        if now - gate.health.hold.since >= _LONG_HOLD:
            self.warn_of_hold(gate, now)

    def warn_of_hold(self, gate: ServerGate, now: float) -> None:
        health = gate.health
        if health.streak.last is None or _name_of_gate(gate) in self._troubles:
            return
        remember(self._troubles, _name_of_gate(gate), "held")
        what = "has turned everything away for" if health.has_answered else "has never answered, in"
        what = f"the server {what} {now - health.hold.since:.0f} s ({describe(health.streak.last)})"
        self._log_some(
            "hold", logging.WARNING, f"{what}; holding {_whom(gate)}, and probing until it is back"
        )

    def recovered(self, gate: KeyGate, host: str | None, seconds: float) -> None:
        if self._troubles.pop(_name_of_gate(gate), None):
            what = f"{_plain(host) if host else 'the server'} is back after {seconds:.0f} s, and work goes on"
            self._log_some("recovery", logging.WARNING, what)

    def gave_up(self, gate: KeyGate, error: BaseException) -> None:
        if self._troubles.get(_name_of_gate(gate)) == "gave up":
            return
        remember(self._troubles, _name_of_gate(gate), "gave up")
        if self.listeners:
            failure = Failure(error, error.value if isinstance(error, TaskFailed) else None)
            self._deliver_later(self.listeners, Event("gave_up", key=gate.key, failure=failure))
        self._log_some("giving up", logging.ERROR, str(error))

    def no_progress(self, cause: str, details: str, seconds: float) -> None:
        if cause not in self._told_causes:
            self._told_causes.add(cause)
            self._log_some(
                "no progress", logging.WARNING, f"nothing has succeeded for {seconds:.0f} s: {details}"
            )

    # The queue

    def dropped(self, count: int, why: str) -> None:
        if count:
            self.after_unlock.append(
                partial(logger.warning, "%r: %d task(s) dropped because %s", self.name, count, why)
            )

    def stalled(self, holders: list[str], seconds: float) -> None:
        message = (
            "%r: nothing has moved for %g s, and every slot is held by a task that has added work which "
            "cannot start: %s. If they wait for that work, they will wait for ever. Call it through "
            "queue.wrap or queue.slot(), which borrow the caller's slot, or give it a second queue"
        )
        names = ", ".join(list(dict.fromkeys(holders))[:10])
        self.after_unlock.append(partial(logger.error, message, self.name, seconds, names))

    def too_many_stuck(self, count: int) -> None:
        if "stuck" not in self._told_causes:
            self._told_causes.add("stuck")
            message = (
                "%r: %d tasks wait for hosts that are stuck, and keep other work out. Give each task its "
                "host as a key, with queue.options(key=...), so that it waits without starting"
            )
            self.after_unlock.append(partial(logger.warning, message, self.name, count))

    def queue_failed(self, error: BaseException) -> None:
        message = "%r has failed, and so do all its tasks; mend the cause below, and make a new queue"
        self.after_unlock.append(partial(logger.error, message, self.name, exc_info=error))

    # Delivery

    def let_go_of(self, thing: object) -> None:
        """It may hold a response, whose finaliser must not run as it is dropped under the lock."""
        if thing is not None:
            self.after_unlock.append(partial(id, thing))

    def _log_some(self, topic: str, level: int, message: str) -> None:
        now = self._now()
        allowance = self._allowances.setdefault(topic, _Allowance(now))
        allowance.lines = min(_BURST, allowance.lines + (now - allowance.updated_at) / _SECONDS_PER_LINE)
        allowance.updated_at = now
        if allowance.lines < 1:
            allowance.skipped += 1
            return
        more = f" ({allowance.skipped} more like this were not logged)" if allowance.skipped else ""
        allowance.lines -= 1
        allowance.skipped = 0
        self.after_unlock.append(partial(logger.log, level, "%r: %s%s", self.name, message, more))

    def _send_about(self, kind: EventKind, ticket: Ticket, now: float, **more: Any) -> None:
        grant = ticket.grant
        if kind != "started" and grant is not None and not grant.is_over:
            more["duration"] = now - grant.entered_at
        if not ticket.terms.is_call:
            more.update(fn=ticket.fn, args=ticket.args, kwargs=MappingProxyType(ticket.kwargs))
        self._deliver_later(
            self.listeners, Event(kind, key=ticket.terms.key, attempt=_number(ticket), **more)
        )

    def _deliver_later(self, hooks: tuple[Callable[[Any], object], ...], news: object) -> None:
        self._undelivered.append((hooks, news))
        self.after_unlock.append(self._deliver)

    def _deliver(self) -> None:
        """One thread at a time calls the hooks, so they hear of things in order."""
        while self._undelivered and self._delivering.acquire(blocking=False):
            try:
                if self._undelivered:
                    call_each(*self._undelivered.popleft())
            finally:
                self._delivering.release()


def describe(outcome: Outcome) -> str:
    """Such as "429 from GET api.example", or "ConnectionError"."""
    error = outcome.error if outcome.failure is None else outcome.failure.error
    if outcome.status:
        what = str(outcome.status)
    else:
        what = "a failed result" if error is None else type(error).__name__
    where = " ".join(_plain(part) for part in (outcome.method, outcome.host) if part)
    return f"{what} from {where}" if where else what


def describe_rate(rate: float, period: float) -> str:
    """Such as "600/min"."""
    count = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
    return f"{count}/{_PERIODS.get(period, f'{period:g}s')}"


def _plain(text: str) -> str:
    """It came from a user or a server, and must not start a line of its own."""
    return repr(text[:100])[1:-1]


def _name_of_gate(gate: KeyGate) -> Hashable:
    return gate.key, gate.name


def _whom(gate: LimitedGate) -> str:
    if isinstance(gate, PartyGate) and gate.name.credential is not None:
        return "the requests with that credential"
    return "every task" if gate.key is None else "the work for that key or host"


def _number(ticket: Ticket) -> int | None:
    return ticket.grant.number if ticket.grant else None
