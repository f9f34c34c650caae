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
3. If none of the latest calls was served at its first try, the server may fail every call's first tries
   under any load, as a mock in a test often does. So many tries of each call are *excused*, and are doubted
   like those of a bad call. That ends as soon as any call needs fewer tries, or more.
"""

from collections import Counter, deque

from .._values.outcome import Kind
from .call import FAULTS_OF_A_BAD_CALL, Call
from .outcome import CallOutcome

TRUSTED_FAILURES = 6  # Those of the first rule.
# A *contrast* is a success of any call, followed by a failed retry of any other. So many of them, with no
# successful retry, bring in the second rule. A call adds how often it was overtaken, as its retries are few.
CONTRASTS_TO_RETRACT = 6
LATEST_CALLS = 6  # Those of the third rule.


class Doubts:
    def __init__(self) -> None:
        self.distrusted: set[Kind] = set()
        self._trusted: Counter[Kind] = Counter()  # How many more failures get no doubt.
        self._contrasts: Counter[Kind] = Counter()
        self._served_at_contrast = 0
        self.failures_of_served: deque[int] = deque(maxlen=LATEST_CALLS)  # How often each had failed.

    def is_excused(self, call: Call, outcome: CallOutcome) -> bool:
        """The third rule. A failure that is not retried is never excused, as its call would be lost."""
        excused = min(self.failures_of_served, default=0)
        if 0 < excused < call.failures:
            self.failures_of_served.append(0)
        return call.failures <= excused and outcome.retry_in is not None

    def note_successful_retry(self, call: Call) -> None:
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
