"""Which functions always call their server through `slot()` or a client, and so refund their start.

A rate paces the starts of such a function apart from its calls. If one of them called the server itself
after all, the rate would be exceeded. So a function must first pass a trial, and one that has ever
succeeded without a whole refund is never trusted again.
"""

from dataclasses import dataclass, field

from .._support.log import identity_of
from .job import Attempt, Job

TRIAL_STARTS = 8  # These follow its first refund, and must all be refunded.
_MOST_FUNCTIONS = 1000


@dataclass(slots=True)
class _Trial:
    starts_left: int = TRIAL_STARTS
    undecided: set[int] = field(default_factory=set)  # The serial numbers of attempts.
    has_failed: bool = False


class Refunds:
    def __init__(self) -> None:
        self.trials: dict[int, _Trial] = {}  # By function. Empty until something has been refunded.

    def is_expected(self, job: Job) -> bool:
        trial = self.trials.get(identity_of(job.fn))
        return trial is not None and not (trial.starts_left or trial.undecided or trial.has_failed)

    def note_start(self, attempt: Attempt) -> None:
        trial = self.trials.get(attempt.function)
        if trial is not None and trial.starts_left:
            trial.starts_left -= 1
            trial.undecided.add(attempt.serial)

    def note_refund(self, attempt: Attempt, *, is_whole: bool) -> None:
        function = identity_of(attempt.job.fn)
        if function not in self.trials and len(self.trials) < _MOST_FUNCTIONS:
            self.trials[function] = _Trial()
        if (trial := self.trials.get(function)) is not None:
            trial.undecided.discard(attempt.serial)
            trial.has_failed |= not is_whole

    def note_no_refund(self, attempt: Attempt, has_succeeded: bool) -> None:
        """One that failed or was cancelled may just not have got as far as its call."""
        if (trial := self.trials.get(attempt.function)) is not None:
            self.trials[attempt.function] = _Trial(has_failed=trial.has_failed or has_succeeded)
