"""Tells what the scheduler does, to the log and to `on_event`.

It is called under the lock, and leaves the telling until the lock is let go. Messages name functions and
kinds of error. They never show an argument or a key, where secrets live.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, TypeAlias

from .._support.interrupts import call_each
from .._support.log import log_failure, logger, name_of
from .._support.recent import remember
from .._values.events import Event, EventKind
from .._values.failure import Failure
from .._values.outcome import Outcome
from .._values.stats import Stats

# The classes of `job.py`, which imports this file by way of `gates.py`.
Job: TypeAlias = Any
Attempt: TypeAlias = Any

LONG_WAIT = 10.0  # Seconds. A wait this long looks like a hang unless the log explains it.
_NOTABLE_CHANGE = 1.25  # A limit is logged again once it has moved by this factor.
_REMINDER = 600.0  # What holds the work back is logged again after so many seconds.
# Each topic that can recur gets a burst of so many lines, and then one line in so many seconds.
_BURST = 10
_SECONDS_PER_LINE = 30.0
_PERIODS = {1.0: "s", 60.0: "min", 3600.0: "h", 86400.0: "day"}


class Reporter:
    def __init__(
        self, name: str, now: Callable[[], float], on_event: Callable[[Event], object] | None
    ) -> None:
        self.name = name
        self.after_unlock: list[Callable[[], object]] = []
        self.listeners: tuple[Callable[[Event], object], ...] = () if on_event is None else (on_event,)
        self.last_retry_cause = ""  # For the progress bar.
        self.warned_of: set[str] = set()  # The topics that have had a warning.
        self.now = now
        self._undelivered: deque[tuple[tuple[Callable[[Any], object], ...], object]] = deque()
        self._delivering = threading.Lock()
        self._allowances: dict[str, tuple[float, float, int]] = {}  # When, the lines left, and those skipped.
        self._logged_limits: dict[tuple[Hashable, str], float] = {}
        self._logged_reason: str | None = None
        self._remind_at = 0.0

    # Jobs

    def tell(self, kind: EventKind, job: Job, now: float, **more: Any) -> None:
        """Send an event about a job."""
        if not self.listeners:
            return
        attempt = job.attempt
        if kind != "started" and attempt is not None and not attempt.is_over:
            more["duration"] = now - attempt.entered_at
        if not job.terms.is_block:
            more.update(fn=(job.terms.group or job).fn, args=job.args, kwargs=MappingProxyType(job.kwargs))
        self.send(Event(kind, key=job.terms.key, attempt=attempt and attempt.number, **more))

    def retrying(self, attempt: Attempt, outcome: Outcome, now: float) -> None:
        self.tell("retrying", attempt.job, now, failure=outcome.failure, delay=attempt.retry_in)
        when = f"in {attempt.retry_in:.2g} s" if attempt.retry_in else "as soon as it may"
        self.last_retry_cause = cause = outcome.describe()
        what = f"attempt {attempt.number} of {attempt.job.name()} failed ({cause}), and is retried {when}"
        self.log("retry", logging.INFO, what)

    def failed(
        self, job: Job, error: BaseException | None, outcome: Outcome | None, now: float, is_logged: bool
    ) -> None:
        failure = outcome.failure if outcome else None
        number = job.attempt.number if job.attempt else 1
        self.tell("failed", job, now, failure=failure or Failure(error, None, number))
        if job.terms.is_fired and not is_logged:
            message = f"{self.name!r}: fired task {name_of(job.fn)} failed"
            self.after_unlock.append(partial(log_failure, message, error))

    # Limits

    def limit_changed(
        self,
        key: Hashable,
        label: str,
        limit: Literal["rate", "concurrency"],
        old: float,
        new: float,
        period: float,
        hook: Callable[[Any], object] | None,
    ) -> None:
        if hook is not None:
            self._deliver_later((hook,), new)
        if self.listeners:
            self.send(Event("limit_changed", key=key, limit=limit, value=new))
        logged = self._logged_limits.get((key, limit))
        if logged is None or not logged / _NOTABLE_CHANGE < new < logged * _NOTABLE_CHANGE:
            remember(self._logged_limits, (key, limit), new)
            whose = "" if key is None else f" for {label}"
            values = (
                describe_rate(it, period) if limit == "rate" else f"{it:g}" for it in (logged or old, new)
            )
            self.log(limit, logging.INFO, f"the {limit}{whose} went from {' to '.join(values)}")

    def limited(self, stats: Stats, details: str, now: float) -> None:
        """What holds the work back is logged when it changes, and now and then while it does not."""
        if stats.limited_by != self._logged_reason or now >= self._remind_at:
            self._logged_reason = stats.limited_by
            self._remind_at = now + _REMINDER
            self.log("limited", logging.INFO, f"{details}; {stats.running} running, {stats.waiting} waiting")

    def cooling(self, key: Hashable, seconds: float, added: float, cause: Outcome | None) -> None:
        self.send(Event("held", key=key, failure=cause.failure if cause else None, delay=seconds))
        if cause is None:
            return
        whom = "every task" if key is None else "the work that shares its limit"
        if added >= LONG_WAIT:
            what = f"a failure holds {whom} for {seconds:.0f} s ({cause.describe()})"
            self.log("cooldown", logging.WARNING, what)
        else:
            what = f"a failure holds {whom} for {seconds:.1f} s ({cause.describe()})"
            self.log("short cooldown", logging.INFO, what)

    # The queue

    def dropped(self, count: int, why: str) -> None:
        if count:
            message = "%r: %d task(s) dropped because %s"
            self.after_unlock.append(partial(logger.warning, message, self.name, count, why))

    def stalled(self, holders: list[str], seconds: float) -> None:
        message = (
            "%r: nothing has moved for %g s, and every slot is held by a task that has added work which "
            "cannot start: %s. If they wait for that work, they will wait for ever. Call it through "
            "queue.wrap or queue.slot(), which borrow the caller's slot of the same key, or give it a "
            "second queue"
        )
        names = ", ".join(list(dict.fromkeys(holders))[:10])
        self.after_unlock.append(partial(logger.error, message, self.name, seconds, names))

    def queue_failed(self, error: BaseException) -> None:
        message = "%r has failed, and so do all its tasks; mend the cause below, and make a new queue"
        self.after_unlock.append(partial(logger.error, message, self.name, exc_info=error))

    # Delivery

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned_of:
            self.log(topic, logging.WARNING, message)

    def log(self, topic: str, level: int, message: str) -> None:
        """Log a line, unless its topic has had too many lately."""
        now = self.now()
        since, lines, skipped = self._allowances.get(topic, (now, _BURST, 0))
        lines = min(_BURST, lines + (now - since) / _SECONDS_PER_LINE)
        if lines < 1:
            self._allowances[topic] = now, lines, skipped + 1
            return
        self._allowances[topic] = now, lines - 1, 0
        if level >= logging.WARNING:
            self.warned_of.add(topic)
        more = f" ({skipped} more like this were not logged)" if skipped else ""
        self.after_unlock.append(partial(logger.log, level, "%r: %s%s", self.name, message, more))

    def let_go_of(self, thing: object) -> None:
        """Keep an object alive until the lock is let go, so that its finaliser does not run under it."""
        self.after_unlock.append(partial(id, thing))

    def send(self, event: Event) -> None:
        if self.listeners:
            self._deliver_later(self.listeners, event)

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


def describe_rate(rate: float, period: float) -> str:
    """Such as "600/min"."""
    count = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
    return f"{count}/{_PERIODS.get(period, f'{period:g}s')}"
