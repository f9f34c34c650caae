"""How an `http_queue` judges its tasks, and above all whether it runs one again.

A task that has made a request, or has added a task that might, is not run again. Its requests are retried one
by one, and the function may have done anything in between. Only `rerun=True` or a `Retry` with an `on` allows
more.

A task in which no request was seen, as with gRPC or an executor, is taken for one call. It is judged by the
server's reply or the client's error that it returns or raises.

The engine asks all this outside its lock.
"""

from collections.abc import Callable, Hashable
from typing import Any

from .._engine.classifier import Rules
from .._scheduling.job import Attempt
from .._scheduling.terms import Terms
from .._servers.inputs import note_outcome, prepare_inputs
from .._servers.outcome import TROUBLE, CallOutcome, printable
from .._servers.service import read_answer
from .._support.log import log_failure, logger
from .._values.errors import TaskTimeout
from .._values.outcome import Kind
from . import _seen
from ._classify import read_outcome, result_in
from ._close import close_response
from ._connection import causes, is_bare
from ._foreign import lineage
from ._given_up import note_given_up, was_given_up
from ._reply import response_in
from ._usage import Meter

_OF_GRPC = frozenset({"grpc.RpcError", "google.GoogleAPICallError"})
_TASKS_TO_WARN = 10  # If so many end and nothing that is attached has had a request, it is probably misspelt.
_RERUN_ADVICE = (
    "%s failed (%s), and is not run again, as it has made a request or added a task. "
    "If it is safe to run from its start, give rerun=True"
)
_BODY_ADVICE = (
    "a request failed (%s), and is not sent again, as its body can be read only once. "
    "Pass bytes or a file, or make the body inside the task and give rerun=True"
)
_ATTACH_ADVICE = (
    "%s failed at %s, and is not run again, as it may have sent that request from a thread "
    "of its own. To have such requests paced and retried, attach the host: queue.attach(%r)"
)


class HttpRules(Rules):
    """Attributes:
    missed_hosts: The hosts that tasks have called, until a request reaches something that is attached.
        It is `None` while nothing is attached, and again once there is nothing more to warn of.
    """

    is_plain = False
    sees_requests = True

    def __init__(
        self,
        idempotent: bool | None = None,
        throttled: Callable[[Any], object] | None = None,
        rerun: bool | None = None,
    ) -> None:
        self.idempotent = idempotent
        self.own_rule = None if throttled is None else _OwnRule(throttled)
        self.missed_hosts: dict[str, None] | None = None
        self.meter = Meter()
        self._rerun = rerun
        self._tasks_ended = 0
        self._advised: set[Hashable] = set()

    def prepare(self, attempt: Attempt) -> None:
        if error := prepare_inputs(attempt.job):
            note_given_up(error)
            raise error
        notes = attempt.job.record
        notes.requests_before = _seen.ownerless_count
        notes.has_unsafe_failure = False

    def read(self, attempt: Attempt, value: object, error: BaseException | None) -> CallOutcome:
        if self.missed_hosts is not None:
            self._count_miss()
        terms = attempt.job.terms
        rerun = self._rerun_for(terms)
        idempotent = self.idempotent if terms.idempotent is None else terms.idempotent
        outcome = self.read_result(value, error, (rerun or None) if idempotent is None else idempotent)
        note_outcome(attempt.job, outcome)
        if outcome.kind is Kind.SUCCEEDED:
            return outcome

        notes = attempt.job.record
        result = result_in(value, error)
        is_bare_error = isinstance(result, BaseException) and is_bare(result)
        if was_given_up(error if result is None else result) and not (rerun and notes.has_unsafe_failure):
            outcome.is_final = True
            _take_for_tasks_own(outcome)  # The request's own server has heard of it already.
        elif rerun:
            pass
        elif isinstance(result, TaskTimeout) and not attempt.has_side_effects:
            outcome.is_repeatable &= rerun is None
        elif is_bare_error:
            _take_for_tasks_own(outcome)
        elif attempt.has_side_effects:
            outcome.is_repeatable = False
            if rerun is None and outcome.kind in TROUBLE and terms.retry.on is None:
                self._advise_once("rerun", _RERUN_ADVICE, attempt.job.name(), outcome.describe())
        else:
            # Many errors do not say which request they are about, so that may be the latest one.
            host = outcome.host or (_seen.latest if _OF_GRPC.isdisjoint(lineage(result)) else None)
            outcome.is_repeatable &= rerun is None and not self._may_have_sent(attempt, host)
        return outcome

    def read_result(self, value: Any, error: BaseException | None, idempotent: bool | None) -> CallOutcome:
        """What a task's result or error says about a server. It never raises."""
        return read_outcome(value, error, idempotent, self.own_rule)

    def read_item(self, error: BaseException) -> CallOutcome:
        return self.read_result(None, error, idempotent=True)  # Its function has said that it was not done.

    def blames_input(self, error: Exception) -> bool:
        """A request that is larger than a whole limit gets a 429 from some, which is then no refusal."""
        outcomes = (self.read_result(None, link, None) for link in causes(error))
        return any(it.status in (400, 413, 422, 429) and it.kind is Kind.FAILED for it in outcomes)

    def _may_have_sent(self, attempt: Attempt, host: str | None) -> bool:
        """A thread that a task starts does not know of the task, so its requests seem to belong to none."""
        if host is None or _seen.ownerless.get(host, 0) <= attempt.job.record.requests_before:
            return False
        self._advise_once(("attach", host), _ATTACH_ADVICE, attempt.job.name(), printable(host), host)
        return True

    def _rerun_for(self, terms: Terms) -> bool | None:
        return self._rerun if terms.rerun is None else terms.rerun

    def tell_of_spent_body(self, outcome: CallOutcome, task: Attempt | None) -> None:
        if task is None or not self._rerun_for(task.job.terms):
            self._advise_once("spent body", _BODY_ADVICE, outcome.describe())

    def _advise_once(self, topic: Hashable, message: str, *details: str) -> None:
        if topic not in self._advised:
            self._advised.add(topic)
            logger.warning(message, *details)

    def _count_miss(self) -> None:
        self._tasks_ended += 1
        missed = self.missed_hosts
        if self._tasks_ended >= _TASKS_TO_WARN and missed is not None:
            self.missed_hosts = None
            message = "%d tasks have ended, and no request has reached what is attached. They called: %s"
            hosts = ", ".join(map(printable, list(missed))) or "no host that the queue can see"
            logger.warning(message, self._tasks_ended, hosts)

    def discard(self, outcome: Any) -> None:
        """A retry is certain, so the response's connection can go back to its client."""
        error = outcome.error if outcome.value is None else None
        close_response(result_in(outcome.value, error))


def _take_for_tasks_own(outcome: CallOutcome) -> None:
    if outcome.kind is not Kind.UNAUTHORIZED:
        outcome.kind = Kind.FAILED
    outcome.is_repeatable = False
    outcome.wait = None
    outcome.quotas = ()


class _OwnRule:
    """The user's `throttled`, made safe to call."""

    def __init__(self, throttled: Callable[[Any], object]) -> None:
        self._throttled = throttled
        self._mistakes: set[type] = set()

    def __call__(self, result: object) -> tuple[bool, float | None]:
        if isinstance(result, BaseException) and not isinstance(result, Exception):
            return False, None
        # A rule that is written for responses also works behind `raise_for_status`.
        response = response_in(result)
        mistake = None
        for candidate in (result,) if response is result else (result, response):
            try:
                is_refusal, wait = read_answer(self._throttled(candidate))
                if is_refusal:
                    return True, wait
                mistake = None
            except Exception as error:
                mistake = error
        if mistake is not None and type(result) not in self._mistakes:
            self._mistakes.add(type(result))
            what = f"`throttled` raised for a {type(result).__name__}, which is taken for no refusal"
            log_failure(f"{what}. It is given every result and every error.", mistake)
        return False, None
