"""Which failures may teach a server's limits, and which are only about their own call?

The finders lower a rate or a cap when calls are refused. But a *bad* call is refused under any load, and must
lower nothing. The sign of one is that it is *overtaken*: after it has failed, a later call succeeds.

The *doubt* about a failure counts how often that has happened. With a doubt of 0 the failure teaches the
finders. With 1 it lowers no rate, and from 2 on its call is taken for a bad one.

Being overtaken is no proof, since under a tight limit it happens to most calls that are refused. The
difference is that those succeed in the end. So all depends on whether retries succeed:

1. If a call succeeds after being overtaken twice, the next few failures of its kind get no doubt.
2. If first tries keep succeeding and retries keep failing, what the failed calls have taught is taken back.
   Failures of that kind are then distrusted, even at a first try, until some retry succeeds.
3. Some servers fail the first tries of every call, as mocks in tests often do. So if the first call to be
   served had failed twice, say, the first two failures of each call are *excused*: they teach the finders
   nothing, and do not make the server look down. That ends for good once a call is served after fewer.
   A call shows this only if the server had more calls than it had failures, as a few may have met an outage.
"""

from collections import Counter

from .._values.outcome import Kind
from .call import FAULTS_OF_A_BAD_CALL, Call
from .outcome import CallOutcome

TRUSTED_FAILURES = 6  # Those of the first rule.
# A *contrast* is a success of any call, followed by a failed retry of any other. So many of them, with no
# successful retry, bring in the second rule. A call adds how often it was overtaken, as its retries are few.
CONTRASTS_TO_RETRACT = 6


class Doubts:
    def __init__(self) -> None:
        self.distrusted: set[Kind] = set()
        self._trusted: Counter[Kind] = Counter()  # How many more failures get no doubt.
        self._contrasts: Counter[Kind] = Counter()
        self._served_at_contrast = 0
        self._excused_failures: int | None = None  # `None` until a call that was served has shown it.

    def note_served(self, call: Call, calls: int) -> None:
        """The server has so many `calls` now, with this one."""
        if self._excused_failures is None:
            self._excused_failures = call.failures if calls > call.failures else None
        elif call.failures < self._excused_failures:
            self._excused_failures = 0
        if call.failures:
            self._note_successful_retry(call)

    def is_excused(self, call: Call, outcome: CallOutcome) -> bool:
        """Never if the call is not retried. An outage would then go unnoticed, and cost all such calls."""
        return call.failures <= (self._excused_failures or 0) and outcome.retry_in is not None

    def _note_successful_retry(self, call: Call) -> None:
        self.distrusted.clear()
        self._contrasts.clear()
        # Its `lessons` are the finders' records of its failures. What those have taught is now proven.
        for start in call.suspicion.lessons:
            start.limiter.prove()
        if call.suspicion.times_overtaken > 1:
            self._trusted[call.suspicion.kind] = TRUSTED_FAILURES

    def about(self, call: Call, outcome: CallOutcome, served: int) -> int:
        """A call that was overtaken has failed again. The server has `served` so many calls in all."""
        if self._trusted[outcome.kind] > 0:
            self._trusted[outcome.kind] -= 1
            return 0
        self._contrasts[outcome.kind] += served > self._served_at_contrast
        self._served_at_contrast = served
        is_told_to_wait_alone = outcome.wait and call.is_on_its_own
        contrasts = self._contrasts[outcome.kind] + call.suspicion.times_overtaken
        if contrasts < CONTRASTS_TO_RETRACT and not is_told_to_wait_alone:
            return call.suspicion.times_overtaken
        for start in call.suspicion.lessons:
            if start.limiter.retract(start):
                self.distrusted.add(outcome.kind)
        return FAULTS_OF_A_BAD_CALL
