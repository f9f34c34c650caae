"""The caller of an attached request: what it inherits from the task around it, and how it reports back."""

import asyncio
import concurrent.futures
from collections.abc import Hashable, Sequence
from functools import partial

from .._admission.parties import Party
from .._admission.ticket import Grant, Terms
from .._api.current import enclosing, get_running
from .._limits.interface import ONE_START
from .._runners.loops import OnLoop
from .._scheduling import request_short_cut
from .._scheduling.job import Attempt
from .._scheduling.replies import NOTHING_TO_START
from .._scheduling.requests import Request
from .._values.errors import TaskTimeout
from .._values.outcome import Kind, Outcome
from .caller import Caller
from .engine import Engine


class Sender(Caller):
    __slots__ = ("has_waited",)
    ticket: Request

    def __init__(
        self, engine: Engine, base: Terms, key: Hashable, others: "Sequence[Sender]", patience: float | None
    ) -> None:
        """Raises if the thread task around it has been stopped.

        Args:
            base: The queue's own terms.
            others: The caller's requests that may hold a slot, which this one can then borrow.
            patience: For how long it sits out an unexplained hold if it is made outside any task.
        """
        self.has_waited = False  # Time has passed between its making and its turn.
        limits = engine.key_limits(key, True)
        terms = Terms(0, ONE_START, key, limits, base.retry, base.has_default_retry, base.deadline, True)
        if others:
            grants = (other.grant for other in reversed(others) if other._engine is engine)
            terms.lenders = tuple(grant for grant in grants if grant is not None)
        is_in_task = get_running() is not None and _inherit(engine, terms)
        Caller.__init__(self, engine, Request(terms, None if is_in_task else patience))

    def note_side_effect(self) -> None:
        """This request must not be made twice, so the tasks around it are no longer safe to repeat."""
        parent = self.ticket.terms.parent
        while isinstance(parent, Attempt):
            parent.has_side_effects = True
            parent = parent.ticket.terms.parent

    def present(self, party: Party, endpoint: str, is_repeatable: bool) -> None:
        """Say whose limits it counts against, before it lines up."""
        terms = self.ticket.terms
        terms.party = party
        terms.endpoint = endpoint
        terms.is_repeatable = is_repeatable

    def note_paid_for(self, retries: int) -> None:
        """If its reply breaks off in its task's hands, that may be run again so many times."""
        parent = self.ticket.terms.parent
        if isinstance(parent, Attempt):
            parent.paid_retries = retries

    def record(self, outcome: Outcome) -> bool:
        """Tell how the try went, and keep its slot. Returns whether a retry follows the `release`."""
        engine = self._engine
        grant = self.grant
        self._asyncio_task = None
        if grant is None or engine.lock.is_inherited:
            return False
        engine.settings.classifier.complete(grant, outcome, engine.scheduler.lifecycle.allows_retries)
        return bool(engine.lock.run_pair(engine.scheduler.requests.record, self.ticket, outcome, None))

    def record_headers(self, success: Outcome) -> None:
        """The response is handed over while it is still open."""
        engine = self._engine
        self._asyncio_task = None
        if self.grant is not None and not engine.lock.is_inherited:
            engine.lock.run_pair(engine.scheduler.requests.record_headers, self.ticket, success, None)

    def record_broken_body(self, kind: Kind) -> None:
        engine = self._engine
        if self.grant is not None and not engine.lock.is_inherited:
            engine.lock.run_pair(engine.scheduler.requests.record_broken_body, self.grant, kind, None)

    def release(self, success: Outcome | None = None) -> None:
        """Give the slot back, from any thread. With no outcome at all, the request counts as cancelled."""
        grant = self.grant
        self._asyncio_task = None
        if grant is not None and not self._engine.lock.is_inherited:
            self._engine.lock.run_pair(self._release, grant, success, None)

    # Under the lock

    def _add(self, now: float, loop: asyncio.AbstractEventLoop | None, _: None) -> object:
        engine = self._engine
        site = engine.sending_threads if loop is None else engine.loops.site_of_requests(loop)
        scheduler = engine.scheduler
        if request_short_cut.start(scheduler, now, self.ticket, self, site):
            # A task that waits may now have a slot, or the start that was refunded.
            return None if scheduler.admission.tasks.waiting or scheduler.has_news() else NOTHING_TO_START
        scheduler.requests.add(now, self.ticket, self, site)
        return self._keep_hooks_away if loop is None else None

    def _grant(self, grant: Grant) -> bool:
        self.has_waited = grant.entered_at > self.ticket.made_at
        return super()._grant(grant)

    def _enter(self, now: float, grant: Grant, _: None) -> object:
        return None if self._engine.scheduler.requests.enter(now, grant) else NOTHING_TO_START

    def _release(self, now: float, grant: Grant, success: Outcome | None) -> object:
        scheduler = self._engine.scheduler
        if success is not None and request_short_cut.finish(scheduler, now, grant, success):
            self.grant = None
            return None if scheduler.has_news() else NOTHING_TO_START
        if success is not None:
            scheduler.requests.record(now, self.ticket, success)
        if self.grant is grant:
            self.grant = None
        scheduler.requests.release(now, self.ticket, grant)
        return self._keep_hooks_away if grant.is_retried and grant.site.loop is None else None

    def _leave(self, now: float) -> None:
        grant = self.ticket.grant
        self._engine.scheduler.requests.cancel(now, self.ticket, None, interrupt=False)
        if grant is not None:
            self._release(now, grant, None)

    def _keep_hooks_away(self) -> bool:
        """While it is in line, its thread must run no hook. One that sent a request would wait behind it."""
        return not self.is_woken()

    def _interrupt(self, grant: Grant) -> None:
        # Even on the loop it waits a turn, so that the caller is sure to be at an `await`.
        if isinstance(grant.site, OnLoop):
            grant.site.post(partial(self._cancel_own_task, grant))


def _inherit(engine: Engine, terms: Terms) -> bool:
    """Give a request the terms of the tasks and blocks around it. Returns whether any of them is a task."""
    is_in_task = False
    ends_at = None
    for supervisor, attempt, _ in enclosing():
        if supervisor is not engine.attempts:
            continue
        around = attempt.ticket
        if terms.parent is None:
            _inherit_from_parent(terms, attempt)
        terms.group = around.terms.group
        is_in_task |= not around.terms.is_call
        if (timer := around.deadline_timer) is not None:
            ends_at = timer[0] if ends_at is None else min(ends_at, timer[0])
    if terms.parent is not None:
        terms.deadline = None if ends_at is None else max(0.0, ends_at - engine.settings.clock.now())
    return is_in_task


def _inherit_from_parent(terms: Terms, parent: Attempt) -> None:
    # Nothing else can stop a thread. A coroutine has had its cancel, and may be cleaning up.
    if parent.stop_reason is not None and parent.site.loop is None:
        (reason,) = parent.stop_reason
        if isinstance(reason, TaskTimeout):
            raise TaskTimeout(*reason.args)
        raise concurrent.futures.CancelledError("this request was not sent, as its task was aborted")
    inherited = parent.ticket.terms
    terms.nest_in(parent)
    terms.priority = inherited.priority
    terms.idempotent = inherited.idempotent
    if not inherited.is_call:  # A block is never retried, but its requests are.
        terms.retry = inherited.retry
        terms.has_default_retry = inherited.has_default_retry
