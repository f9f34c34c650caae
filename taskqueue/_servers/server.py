"""One server, as its calls meet it. A call's way through, from the top of this file down:

    add -> wait_for -> start -> finish -> release, and round again if it is retried -> remove

This class only makes decisions. It does no I/O, has no lock, is told the time, and knows nothing of the tasks
that its calls belong to. Each call must satisfy two parts of it:

- its `Account`, which has what the server has said to that credential: waits, quotas and credit;
- that account's `Backend`, which knows whether the server is up, and finds its limits.

A *stop* is a wait that the server has named, as with `Retry-After`. A *hold* is the queue's own pause while
the server seems to be down, in which single calls go as *probes*. A *refusal* is a reply such as 429, and is
*vague* if it may also mean that the server is down, as a bare 503 does. A *lesson* is what limits learn from
a try.
"""

from collections.abc import Callable, Hashable
from copy import copy
from typing import NamedTuple

from .._limits.finder import REMEMBER_FOR
from .._time.clock import NEVER
from .._values.outcome import Kind
from .._values.stats import Reason
from .account import LONG_STOP, Account, Stop
from .backend import Backend
from .call import FAULTS_OF_A_BAD_CALL, Call
from .hold import LONGEST_GAP, STALE_AFTER, gave_up
from .outcome import TROUBLE, CallOutcome
from .patience import Outlook, Patience
from .quotas import SHORTEST_WINDOW, StatedQuotas

REJECTIONS = (401, 402)


class Wait(NamedTuple):
    """Until when a call must wait and why. All calls with the same `scope` wait for the same thing."""

    until: float
    reason: Reason
    scope: Hashable


class Server:
    """Attributes:
    host: Its name, as its latest success gave that.
    backends: The shared ones, by model.
    accounts: By credential and model.
    """

    def __init__(self, new_backend: Callable[[], Backend], patience: Patience, reads_quotas: bool) -> None:
        self.host: str | None = None
        self.backends: dict[str | None, Backend] = {}
        self.accounts: dict[Hashable, Account] = {}
        self.served = self._refused = 0
        self._new_backend = new_backend
        self._patience = patience
        self._reads_quotas = reads_quotas
        self._told_to_wait: Account | None = None  # The latest, unless a call has been served since.
        self._newcomers_wait_until = -NEVER
        self._sweep_at_size = 0

    def add(self, call: Call, now: float) -> None:
        name = call.credential, call.model
        account = self.accounts.get(name)
        if account is None:
            if len(self.accounts) > self._sweep_at_size:
                self.forget_idle_accounts(now)
            if call.model not in self.backends:
                self.backends[call.model] = self._new_backend()
            quotas = StatedQuotas(self._patience.named_wait) if self._reads_quotas else None
            account = self.accounts[name] = Account(self.backends[call.model], quotas)
        account.calls += 1
        call.account = account
        call.added_at = now
        account.backend.add(call)

    def wait_for(self, call: Call, now: float, needs_slot: bool) -> Wait | None:
        """`None` says that the call may go now. Raises `GaveUp` if it is not worth waiting."""
        account: Account = call.account
        backend = account.backend
        # Its credential has proved to have limits of its own, and has got a backend of its own for those.
        if call.backend is not backend:
            call.backend.remove(call)
            backend.add(call)

        stop = account.stop_for(call) if account.endpoint_stops else account.stop
        if stop.until > now:
            return self._sit_out(call, stop, now)
        if self._newcomers_wait_until > now and not account.served:
            return Wait(self._newcomers_wait_until, "cooldown", account)
        if backend.breaker.hold is not None and (wait := self._wait_for_probe(call, now)):
            return wait
        if (hold := account.credit.hold_for(call)) and (until := hold.ready_at(call, now)) > now:
            return Wait(until, "outage", hold)
        if (until := account.ready_at(call, now)) > now:
            return Wait(until, "rate", account)

        finder = backend.finder
        if needs_slot and call.slots is not None:
            has_open_replies = bool(backend.open_replies)
            # Open replies may stay so until this call is answered. If nothing moves, it passes the cap.
            until = call.slots.stalls_at if has_open_replies else NEVER
            if finder is not None and finder.in_flight >= finder.slots and until > now:
                return Wait(until, "concurrency", (backend, "slots"))
            if (until := call.slots.room_at(now, has_open_replies)) > now:
                return Wait(until, "concurrency", call.slots)
        if finder is not None and (until := finder.ready_at(call.demand, now)) > now:
            hold = backend.breaker.hold
            # A rate that has been found must not keep a probe waiting for long.
            if hold is None or (until := min(until, hold.probe_at + LONGEST_GAP)) > now:
                return Wait(until, "rate", backend)
        return None

    def _sit_out(self, call: Call, stop: Stop, now: float) -> Wait:
        """A server may name one wait after another. Patience runs from the end of the first."""
        account: Account = call.account
        is_new_fallback = call.fallback and not call.backend.has_failed(call)
        is_spared = is_new_fallback or call.backend.breaker.spares(call)
        ends_at = NEVER if is_spared else account.stopped_since + self._patience.long
        if now >= ends_at and stop.cause is not None:
            raise gave_up("it has kept asking for waits; try again later, or raise patience=", stop.cause)
        if error := account.give_up_error(call, now):
            raise error
        return Wait(
            min(stop.until, ends_at),
            "cooldown",
            account if stop is account.stop else (account, call.endpoint),
        )

    def _wait_for_probe(self, call: Call, now: float) -> Wait | None:
        backend: Backend = call.backend
        breaker = backend.breaker
        if breaker.hold is not None and not backend.has_failed(call):
            breaker.hold.offer_fallback(call, now)
        until = breaker.ready_at(call, now)
        hold = breaker.hold
        if hold is None:
            return None
        ends_at = max(call.added_at, breaker.failing_since, call.account.latest_stop_ends) + call.longest_hold
        if now >= ends_at:
            reason = (
                f"it is down, and a request outside any task waits {call.longest_hold:g} s at most; "
                "to wait longer, give the queue a patience="
            )
            raise gave_up(reason, hold.cause)
        may_probe = hold.is_probed_by(call) or backend.may_probe(call)
        if call.host is None and call.demand.parent is not None and hold.probe is None:
            # Other tasks may need the slot of the task around this one to probe. So it takes a missed turn.
            may_probe |= now >= hold.probe_at + LONGEST_GAP
        # The failures may all be those of one endpoint, so a call to one that has worked need not wait.
        is_elsewhere = backend.endpoint_of(call).is_working and not (hold.probe or hold.gave_up_because)
        if may_probe and (until <= now or is_elsewhere):
            return None
        until = until if until > now else now + LONGEST_GAP
        return Wait(min(until, ends_at), "outage", (backend, may_probe, call.longest_hold))

    def start(self, call: Call, now: float) -> None:
        account: Account = call.account
        backend = account.backend
        demand = call.demand
        if now > call.retry_due_at + STALE_AFTER and backend.breaker.hold is None:
            # It has stood at the back of a long line. It had no chance there, so that uses up no patience.
            for suspicion in call.suspicions.values():
                suspicion.since += now - call.retry_due_at
        call.retry_due_at = NEVER  # A try that gives its slot back unsent starts once more.
        call.began_at = now
        call.is_unanswered = True
        account.note_start(call, now)
        backend.breaker.note_start(call, now)
        call.finder_permit = backend.finder and backend.finder.take(demand, now)
        call.slot_permit = call.slots and call.slots.take(demand, now)
        call.quota_permit = account.quotas and account.quotas.take(demand, now)

    def finish(self, call: Call, outcome: CallOutcome, now: float) -> CallOutcome | None:
        """Take in how a try went. Returns what limiters should learn from it, if anything."""
        account: Account = call.account
        call.is_unanswered = False
        lesson: CallOutcome | None = outcome
        if outcome.kind in TROUBLE:
            lesson = self._note_trouble(call, outcome, now)
        elif outcome.kind is Kind.EXHAUSTED:
            account.credit.note_exhaustion(call, outcome, now)
        elif outcome.kind is Kind.SUCCEEDED or outcome.is_answered:
            self.served += 1
            self.host = outcome.host
            self._told_to_wait = None
            account.note_served(call)
            if outcome.status == 404 and call.model is not None and not account.credit.was_accepted:
                account.credit.note_rejection(call, outcome, now)
            elif outcome.status not in REJECTIONS:
                account.credit.note_accepted(call)
            call.backend.note_success(call)
        if outcome.quotas or outcome.wait:
            self._note_wait(call, outcome, now)

        if call.quota_permit is not None:
            account.quotas.finish(call.quota_permit, outcome, now)  # type: ignore[union-attr]
            call.quota_permit = None
        # A refusal that a stated quota explains says nothing about any other limit.
        if (
            outcome.quotas
            and outcome.error is not None
            and account.quotas
            and account.quotas.explains(outcome)
        ):
            lesson = None
        if (permit := call.finder_permit) is not None:
            if lesson is not None and lesson.kind is Kind.REFUSED and permit.limiter.on is None:
                lesson.refused_by = [*lesson.refused_by, permit.limiter]
            permit.limiter.finish(permit, lesson, now)
        call.lesson = lesson
        return lesson

    def _note_trouble(self, call: Call, outcome: CallOutcome, now: float) -> CallOutcome | None:
        account: Account = call.account
        backend: Backend = call.backend
        call.note_trouble(outcome, now)
        if backend.endpoint_of(call).is_broken(outcome.symptom, backend.breaker.served_at):
            # It counts as bad from the start, so that its failures hold up no other call.
            call.suspicion.faults = max(call.suspicion.faults, FAULTS_OF_A_BAD_CALL)
        account.credit.lift_hold(call)  # A probe that fails for another reason has found credit.
        # A call that got no connection cannot be to blame. But a task may have called some other server.
        outcome.never_left &= call.host is not None or (self.served > 0 and outcome.host == self.host)
        backend.breaker.has_answered |= outcome.kind is Kind.REFUSED
        is_excused = backend.doubts.is_excused(call, outcome)
        backend.breaker.note_failure(call, outcome, now, is_excused)
        if is_excused:
            outcome.doubt = FAULTS_OF_A_BAD_CALL  # Like a bad call, it fails under any load.
            return outcome
        if call.suspicion.times_overtaken and (doubt := backend.doubts.about(call, outcome, backend.served)):
            outcome.doubt = doubt  # Others get past it, so it may fail under any load.
            return outcome
        if outcome.kind is Kind.REFUSED:
            if account.note_refusal(self._refused, self.served) and backend is self.backends[call.model]:
                account.backend = self._new_backend()
            self._refused += 1
        if outcome.kind in backend.doubts.distrusted and outcome.is_answered:
            # Calls that always fail are often neighbours in a batch, so this is taken for one more of them.
            outcome.doubt = FAULTS_OF_A_BAD_CALL
            return outcome
        if outcome.wait and any(
            it is not account and it.used_at > now - STALE_AFTER for it in self.accounts.values()
        ):
            # The wait holds only its own account, and the others go on.
            lesson = copy(outcome)
            lesson.wait = None
            return lesson if outcome.wait <= LONG_STOP else None
        return outcome

    def _note_wait(self, call: Call, outcome: CallOutcome, now: float) -> None:
        """A quota that is spent is a wait too, if it may be that of one endpoint."""
        windows = (it for it in outcome.quotas if not it.is_bucket and (it.reset or 0) > SHORTEST_WINDOW)
        spent = [it for it in windows if it.remaining < 1]
        reset = max((quota.reset or 0.0 for quota in spent), default=0.0) if self._reads_quotas else 0.0
        seconds = max(outcome.wait or 0.0, reset)
        may_be_for_endpoint = seconds > LONG_STOP or any(quota.is_named for quota in spent)
        # Only a request is known to have one endpoint and one host. A task may call anything.
        may_be_for_endpoint &= call.host is not None and not outcome.is_global
        # A call that keeps being told to wait, while others are served, sits that out alone.
        if call.is_on_its_own or not (seconds and (outcome.wait or may_be_for_endpoint)):
            return
        account: Account = call.account
        stop = Stop(now + seconds, outcome, seconds > self._patience.named_wait)
        account.note_stop(call, stop, may_be_for_endpoint)
        if outcome.wait:
            # If a second credential is told to wait at its very first call, new ones would all be.
            if self._told_to_wait not in (None, account) and not account.served:
                self._newcomers_wait_until = now + min(seconds, STALE_AFTER)
            self._told_to_wait = account

    def retry_in(self, call: Call, outcome: CallOutcome, now: float, outlook: Outlook) -> float | None:
        """After `finish`, for a failure: the seconds until the next try, or `None` if there is none."""
        delay: float | None = call.backend.retry_in(call, outcome, now, outlook)
        own_wait = (outcome.wait or 0.0) if call.is_on_its_own else 0.0
        if delay is None or own_wait > self._patience.named_wait:
            return None
        if call.give_up_error(now):
            return 0.0  # It is refused at once. If it waited, it would come back as a probe for ever.
        delay = max(delay, own_wait)
        call.retry_due_at = now + delay
        return delay

    def release(self, call: Call, now: float) -> None:
        """The try is over, and its reply has been read."""
        account: Account = call.account
        account.note_end(call, now)
        call.backend.open_replies.discard(call)
        call.backend.breaker.note_end(call, now)
        if call.quota_permit is not None:
            account.quotas.finish(call.quota_permit, None, now)  # type: ignore[union-attr]
        if (permit := call.finder_permit) is not None:
            if not permit.is_answered:
                permit.limiter.finish(permit, None, now)
            permit.limiter.release(permit, now)
        if (permit := call.slot_permit) is not None:
            # A server may send its headers at once and queue the real work, so the body counts too.
            permit.limiter.finish(permit, call.lesson, now)
            permit.limiter.release(permit, now)
        call.finder_permit = call.slot_permit = call.quota_permit = call.lesson = call.probe = None

    def remove(self, call: Call) -> None:
        call.account.calls -= 1
        call.backend.remove(call)

    # Upkeep

    def all_backends(self) -> set[Backend]:
        return {*self.backends.values(), *(account.backend for account in self.accounts.values())}

    def forget_idle_accounts(self, now: float) -> None:
        self.accounts = {
            name: account
            for name, account in self.accounts.items()
            if account.calls or max(account.quiet_at(), account.used_at + REMEMBER_FOR) > now
        }
        self._sweep_at_size = 2 * len(self.accounts)

    def quiet_at(self) -> float:
        """When a new server would do as well as this one, if nothing more starts."""
        ends = [max(account.quiet_at(), account.used_at + REMEMBER_FOR) for account in self.accounts.values()]
        for backend in self.backends.values():
            hold = backend.breaker.hold
            ends.append(hold.quiet_at() if hold else backend.breaker.trying_until + STALE_AFTER)
        return max(ends, default=-NEVER)
