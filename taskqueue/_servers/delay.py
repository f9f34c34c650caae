"""How long a call waits for its next try, after a refusal or a server's fault.

While a server is *held*, it seems to be down, and its breaker lets single calls through now and then. A call
is *overtaken* if a later one succeeds after it has failed. It gets a *fault* for that unless there was an
outage in between, and is *bad* once it has two. *Patience* is how long the queue goes on trying.
"""

from .._time.clock import NEVER
from .._values.outcome import Kind
from .._values.retry import Backoff
from .breaker import GAP_SHARE, Breaker, gap_after
from .call import Call
from .hold import LONGEST_GAP
from .outcome import CallOutcome
from .patience import Outlook, Patience

BACKOFF = Backoff.exponential(0.25, max_delay=30, jitter=0.5)


def delay_for(
    call: Call, outcome: CallOutcome, now: float, time_left: float, patience: Patience, outlook: Outlook
) -> float:
    """`time_left` is that until the next end of a patience, at which a last try is due."""
    breaker: Breaker = call.backend.breaker
    suspicion = call.suspicion
    is_held = breaker.hold is not None

    # The server has named a wait for all. Another call then goes first, in case it was meant for this one.
    if outcome.wait and not call.is_on_its_own:
        has_others = len(call.backend.calls) > 1 or outlook.has_untried()
        delay = outcome.wait + gap_after(0) * has_others
        return min(delay, max(0.0, call.account.stopped_since + patience.long - now))

    # A hold does the waiting. But a call that is refused while others succeed would make a poor probe.
    was_overtaken = suspicion.times_overtaken or (is_held and breaker.is_suspect(suspicion))
    may_be_bad = outcome.kind is Kind.REFUSED and was_overtaken and not outlook.is_capped_out()
    if is_held and not may_be_bad:
        return 0.0

    suspicion.backoffs += 1
    backoff = BACKOFF.delay(suspicion.backoffs)
    age = now - suspicion.since
    if may_be_bad and (is_held or not call.is_bad):
        return backoff
    if may_be_bad:
        # It may be refused for the whole of its patience, and should not cost many calls meanwhile.
        return min(max(backoff, GAP_SHARE * age), max(backoff, patience.long - age))
    if outcome.kind is Kind.REFUSED or outcome.never_left:
        # A limit or a lack of connections has stopped it. Bad luck must not make it wait ever longer.
        return min(backoff, gap_after(age))
    if not breaker.is_one_call or suspicion.faults or outlook.is_capped_out():
        # Unless it is bad, its tries are what will show that the server is back.
        return min(backoff, time_left, NEVER if call.is_bad else LONGEST_GAP)

    # Nothing shows whether the call or the server is at fault. So its last retry waits for patience to end.
    is_last = suspicion.backoffs >= call.most_retries and time_left <= patience.for_bad_calls
    return time_left if is_last else min(backoff, time_left)
