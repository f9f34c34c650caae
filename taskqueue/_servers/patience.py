"""How long a failing call is retried, and a server that is down is waited for.

Patience runs from the first failure since the server's latest success. By default it is 15 minutes. It is two
minutes where waiting could save little:

1. The calls that fail have been seen to fail while others succeeded.
2. Only calls that may be to blame are left, and they are few.
3. The server has never answered, not even with a refusal.
4. All other work is done, and this server had only a small part of it.

Each decision is made as a call fails, and only if that try began after the patience had ended. So trouble
that is over by then costs nothing.
"""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple, Protocol

from .._time.clock import NEVER
from .._values.outcome import Kind
from .breaker import Breaker
from .call import FAULTS_OF_A_BAD_CALL, Call
from .outcome import CallOutcome

PATIENCE = 15 * 60.0
SHORT_PATIENCE = 120.0
FEW_CALLS = 8
SMALL_PART = 0.1  # Of a job.


class Patience(NamedTuple):
    """Seconds. Any may be infinite.

    Attributes:
        long: The usual one.
        short: That of the four cases above. If the user gave a patience, both are that.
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

    def is_capped_out(self) -> bool:
        """Whether a cap that the user gave keeps that work from starting, and this call counts against it."""

    def is_ending(self) -> bool:
        """Whether the program is waiting for the end of the work."""

    def size(self) -> int:
        """How many items the job has had so far."""

    def is_rest_done(self, since: float) -> bool:
        """Whether other servers have served calls since then, and have now finished."""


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
    """`calls` are all that the server has now, and `served` is how many it has served."""
    waited = call.began_at - breaker.failing_since
    is_capped_out = outlook.is_capped_out()
    # A refusal may be a limit's after all, so it blames a call only if that keeps other work out.
    has_had_time = (
        call.began_at >= max(call.first_failed_at, breaker.relented_at) + patience.for_bad_calls / 2
    )
    may_blame = outcome.kind is not Kind.REFUSED or (is_capped_out and has_had_time)
    if call.faults and not outcome.never_left and (breaker.hold is None or breaker.is_one_call):
        has_had_patience = call.began_at >= call.first_failed_at + patience.long
        if call.is_bad and may_blame and call.faults >= call.retries:
            return Verdict.CALL_FAILS
        if has_had_patience and (call.failures > call.retries or outcome.wait):
            return Verdict.CALL_FAILS
    if (
        call.is_bad
        and is_capped_out
        and may_blame
        and call.failures > call.retries
        and not outcome.never_left
    ):
        return Verdict.CALL_FAILS
    if waited < min(patience.for_bad_calls, patience.long):
        return Verdict.RETRY

    is_to_blame = (call.overtakes >= FAULTS_OF_A_BAD_CALL and is_capped_out) or (
        call.is_bad and breaker.hold is None
    )
    if may_blame and is_to_blame and not outcome.never_left:
        return Verdict.CALL_FAILS
    calls = [other for other in calls if other is call or not other.account.is_stopped(other, call.began_at)]
    has_untried = outlook.has_untried() or any(not other.serial for other in calls)
    in_doubt = sum(not breaker.is_suspect(other) for other in calls)
    if outcome.may_be_the_item and not has_untried:
        # If many have failed at a server that has never answered, those yet to be read would too.
        are_few = in_doubt <= max(FEW_CALLS, SMALL_PART * outlook.size() * breaker.has_answered)
        is_time_up = waited >= patience.long or (waited >= patience.short and outlook.is_ending())
        if breaker.is_one_call or not in_doubt or (are_few and is_time_up):
            return Verdict.FAILING_CALLS_FAIL

    is_hopeless = waited >= patience.long
    if is_hopeless and outcome.may_be_the_item and not (in_doubt or is_capped_out):
        return (
            Verdict.FAILING_CALLS_FAIL
        )  # No untried call could go, so nothing shows that the server is down.
    if waited >= patience.short and not (outcome.kind is Kind.REFUSED and not outcome.is_vague):
        is_small_part = served + len(calls) < SMALL_PART * outlook.size()
        is_hopeless |= not breaker.has_answered
        is_hopeless |= is_small_part and outlook.is_ending() and outlook.is_rest_done(breaker.failing_since)
    if not is_hopeless:
        return Verdict.RETRY
    # The calls that have failed may all be bad, so untried ones have the last word.
    if has_untried and (not breaker.has_looked_far if breaker.is_overdue else is_capped_out):
        return Verdict.CALL_FAILS
    is_still_looking = has_untried and outcome.may_be_the_item and not breaker.has_looked_far
    return Verdict.RETRY if is_still_looking and waited < patience.long else Verdict.GIVE_UP
