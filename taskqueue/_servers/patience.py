"""How long a failing call is retried, and a server that is down is waited for.

Patience runs from the first failure since the server's latest success. By default it is 15 minutes. It is two
minutes where waiting could save little:

1. The calls that fail have been seen to fail while others succeeded.
2. Only calls that may be to blame are left, and they are few.
3. The server has never answered, not even with a refusal.
4. All other work is done, and this server had only a small part of it.

A server is given up only after a try that began once its patience had ended. So trouble that is over by then
costs nothing. But a single call may fail sooner, if it spends its retries while others succeed.

The words for a call that has failed with one symptom, such as a 500, from the least blame to the most:

- It was *overtaken* if a call that started after its failure has succeeded.
- It is a *suspect* if two calls have succeeded that started after its first failed try did.
- It has a *fault* for each time that it was overtaken with no outage in between, and is *bad* if it has two.

A path is a *broken* endpoint if it has never served a call, and has lost one while others were served.

An *item* is one input of a *batch*, which is a stream or all that a queue was given. A *refusal* is a reply
that asks for less, such as a 429. It is *vague* if the server may as well be down, as with a bare 503. A call
that *never left* got no connection, and so is no suspect.
"""

from collections.abc import Collection, Hashable
from enum import Enum, auto
from typing import NamedTuple, Protocol

from .._time.clock import NEVER
from .._values.outcome import Kind
from .breaker import Breaker
from .call import FAULTS_OF_A_BAD_CALL, Call
from .endpoint import Endpoint
from .hold import STALE_AFTER
from .outcome import CallOutcome

PATIENCE = 15 * 60.0
SHORT_PATIENCE = 120.0
FEW_CALLS = 8
SMALL_PART = 0.1  # Of a batch.


class Patience(NamedTuple):
    """Seconds. Any may be infinite.

    Attributes:
        long: The usual one.
        short: That of the four cases above. A patience that the user gives replaces both.
        named_wait: The longest wait that a server may ask for.
    """

    long: float
    short: float
    named_wait: float

    @property
    def for_bad_calls(self) -> float:
        """Even with no end to patience, a call that is to blame must fail some time."""
        return self.short if self.short < NEVER else SHORT_PATIENCE


class Outlook(Protocol):
    """What a server is told of the work that is still to come, when one of its calls has failed."""

    def has_untried(self) -> bool:
        """Whether work waits that has not begun, and may have calls for this server."""

    def is_input_blocked(self) -> bool:
        """Whether more work waits outside the queue, as that or a stream's buffer is full."""

    def is_capped_out(self) -> bool:
        """Whether a cap that the user gave keeps that work from starting, and this call counts against it."""

    def is_ending(self) -> bool:
        """Whether the program is waiting for the end of the work."""

    def size(self) -> int:
        """How many tasks have begun. Those that wait are left out, as any of them may need this server."""

    def is_rest_done(self, since: float) -> bool:
        """Whether the other servers have finished, and were not cut off with this one at that time."""


class Verdict(Enum):
    RETRY = auto()
    CALL_FAILS = auto()  # With its own error.
    FAILING_CALLS_FAIL = auto()  # So do the others that are failing, after one last try.
    GIVE_UP = auto()  # All that wait for the server fail with `GaveUp`.


def verdict_on(
    call: Call,
    outcome: CallOutcome,
    breaker: Breaker,
    calls: Collection[Call],
    served: int,
    patience: Patience,
    outlook: Outlook,
) -> Verdict:
    """A try of `call` has just failed. `calls` are all that the server has, and it has `served` so many."""
    if call.has_one_more_try:
        return Verdict.FAILING_CALLS_FAIL
    is_capped_out = outlook.is_capped_out()
    if _is_to_blame(call, outcome, breaker, patience, is_capped_out):
        return Verdict.CALL_FAILS
    waited = call.began_at - breaker.failing_since
    if waited < min(patience.for_bad_calls, patience.long):
        return Verdict.RETRY

    # Calls that were told to wait say nothing about the server's health.
    calls = [other for other in calls if other is call or not other.account.is_stopped(other, call.began_at)]
    has_untried = outlook.has_untried() or any(not other.has_started for other in calls)
    symptoms = {outcome.symptom, *breaker.symptoms}
    maybe_good = sum(not _is_suspect_for(symptoms, other, breaker) for other in calls)
    is_long_over = waited >= patience.long
    if outcome.may_be_the_item and not has_untried:
        # Cases 1 and 2. A share of the batch counts as few only if the server has ever answered.
        few = max(FEW_CALLS, SMALL_PART * outlook.size()) if breaker.has_answered else FEW_CALLS
        are_few_left = maybe_good <= few and not outlook.is_input_blocked()
        is_time_up = is_long_over or (waited >= patience.short and outlook.is_ending())
        if breaker.is_one_call or not maybe_good or (are_few_left and is_time_up):
            return Verdict.FAILING_CALLS_FAIL
    may_be_the_calls = outcome.may_be_the_item or breaker.is_one_call
    if is_long_over and may_be_the_calls and not (maybe_good or is_capped_out):
        # Only suspects were tried, so nothing shows that the server is down.
        return Verdict.FAILING_CALLS_FAIL

    is_hopeless = is_long_over
    is_clear_refusal = outcome.kind is Kind.REFUSED and not outcome.is_vague
    if waited >= patience.short and not is_clear_refusal:
        # Cases 3 and 4.
        is_small_part = served + len(calls) < SMALL_PART * outlook.size()
        is_hopeless |= not breaker.has_answered
        is_hopeless |= is_small_part and outlook.is_ending() and outlook.is_rest_done(breaker.failing_since)
    if not is_hopeless:
        return Verdict.RETRY

    # The calls that have failed may all be bad, so some untried ones are sent before the server is given up.
    # The breaker `is_overdue` while those get their last chance.
    is_still_looking = (has_untried or outlook.is_input_blocked()) and not breaker.has_looked_far
    is_in_the_way = is_capped_out if outlook.has_untried() else outlook.is_input_blocked()
    if is_still_looking if breaker.is_overdue else is_in_the_way:
        return Verdict.CALL_FAILS  # That makes room for an untried call.
    if is_still_looking and outcome.may_be_the_item and not is_long_over:
        return Verdict.RETRY
    # A success can take far longer than many failures, so an untried call that is still out gets a while.
    is_answer_to_come = any(other.is_from_ahead and other.is_unanswered for other in calls)
    overtime = waited - (patience.long if is_long_over else patience.short)
    return Verdict.RETRY if is_answer_to_come and overtime < STALE_AFTER else Verdict.GIVE_UP


def _is_suspect_for(symptoms: set[Hashable], call: Call, breaker: Breaker) -> bool:
    """A call to a broken endpoint is none. It fails by itself, and its task may have good calls to come."""
    endpoint: Endpoint = call.backend.endpoint_of(call)
    return any(
        breaker.is_suspect(suspicion) and not endpoint.is_broken(symptom, breaker.served_at)
        for symptom, suspicion in call.suspicions.items()
        if symptom in symptoms
    )


def _is_to_blame(
    call: Call, outcome: CallOutcome, breaker: Breaker, patience: Patience, is_capped_out: bool
) -> bool:
    """Whether the call has failed for long enough while others succeeded."""
    suspicion = call.suspicion
    is_server_well = breaker.hold is None or breaker.is_one_call
    has_spent_retries = suspicion.failures > call.most_retries
    has_had_patience = call.began_at >= suspicion.since + patience.long
    # A task may add other work at each try, whose successes would renew the server's patience for ever.
    is_renewed = call.host is None and suspicion.since < breaker.failing_since and not outcome.wait
    if is_renewed and has_spent_retries and call.began_at >= suspicion.since + 2 * patience.long:
        return True
    if outcome.never_left:
        return False
    # Long waits leave time for few tries. Those will do, unless the call competes with others for a limit.
    has_rivals = call.began_at < breaker.served_at + (outcome.wait or 0) + patience.long
    may_be_limit = has_rivals and breaker.served_after_refusal_at >= suspicion.since
    has_tried_enough = has_spent_retries or (outcome.wait and call.is_on_its_own and not may_be_limit)
    if suspicion.faults and is_server_well and has_had_patience and has_tried_enough:
        return True

    # Once calls like it have proved to be bad, it gets about a minute, as it would from a plain pool.
    endpoint: Endpoint = call.backend.endpoint_of(call)
    minute = patience.for_bad_calls / 2
    has_had_a_minute = call.began_at >= suspicion.since + minute
    if has_had_a_minute and endpoint.is_broken(outcome.symptom, breaker.served_at):
        return True
    if outcome.kind is Kind.REFUSED:
        # It may have met a limit after all. So it fails sooner only if it takes a slot that others need, and
        # no refused call has been served for a minute. Eight retries with the usual backoff take that long.
        since = max(suspicion.since, breaker.served_after_refusal_at)
        if not is_capped_out or call.began_at < since + minute:
            return False
    # It may be a good item in an outage. To take that risk pays only if it keeps other work out.
    is_in_the_way = is_capped_out and breaker.has_served_later_call(suspicion)
    if has_had_a_minute and is_in_the_way and endpoint.has_bad_items(outcome.symptom):
        return True
    if call.is_bad and is_server_well and suspicion.faults >= call.most_retries:
        return True
    # Many bad calls together look like an outage between each two successes, and so never get a fault.
    was_always_overtaken = suspicion.times_overtaken > call.most_retries
    if (call.is_bad or was_always_overtaken) and is_capped_out and has_spent_retries:
        return True
    if call.began_at < breaker.failing_since + min(patience.for_bad_calls, patience.long):
        return False
    was_overtaken_often = suspicion.times_overtaken >= FAULTS_OF_A_BAD_CALL
    return (was_overtaken_often and is_capped_out) or (call.is_bad and breaker.hold is None)
