"""The scheduler by itself: every command in every state of a job, with no thread, loop or clock."""

from contextvars import Context

import pytest

from taskqueue import Rate, Retry
from taskqueue._scheduling import states
from taskqueue._scheduling.gates import Surroundings
from taskqueue._scheduling.job import Job, Runner
from taskqueue._scheduling.reporter import Reporter
from taskqueue._scheduling.scheduler import Scheduler
from taskqueue._scheduling.states import JobState
from taskqueue._scheduling.terms import Terms
from taskqueue._values.outcome import Kind, Outcome


class Recorder(Runner):
    """Stands for both the runner and the task."""

    def __init__(self):
        super().__init__()
        self.started, self.interrupted, self.outcomes = [], [], []

    def start(self, attempt):
        self.started.append(attempt)

    def interrupt(self, attempt):
        self.interrupted.append(attempt)

    def done(self):
        return bool(self.outcomes)

    def _settle(self, status, value, is_logged=False):
        self.outcomes.append(status)


def failure(retry_in=None):
    outcome = Outcome(Kind.FAILED, error=ValueError())
    outcome.retry_in = retry_in
    return outcome


class Bench:
    """One job, with a timeout of 10 s and a deadline of 100 s, on a queue with one slot."""

    def __init__(self):
        self.now, self.seen = 0.0, Recorder()
        reporter = Reporter("q", lambda: self.now, None)
        self.scheduler = Scheduler(Surroundings(reporter, None), 1, lambda *_: None)
        self.scheduler.configure((Rate(99, 1),), 1)
        self.job = self.new_job(Terms().changed(retry=Retry(9), timeout=10, deadline=100))

    def new_job(self, options):
        return Job(int, (), {}, Context(), options, None)

    def do(self, step):
        name, *args = STEPS[step](self)
        getattr(self.scheduler, name)(self.now, *args)
        self.scheduler.dispatch(self.now)

    def fill(self):
        return "add", self.new_job(Terms()), Recorder(), Recorder()

    def at(self, seconds):
        self.now += seconds
        return ("expire",)

    @property
    def state(self):
        is_backing_off = self.job.state is JobState.WAITING and self.job.line is None
        return "BACKING_OFF" if is_backing_off else self.job.state.name

    @property
    def attempt(self):
        return self.seen.started[-1]


STEPS = {
    "pause": lambda b: ("change_state", "pause"),
    "fill": Bench.fill,
    "add": lambda b: ("add", b.job, b.seen, b.seen),
    "put": lambda b: ("add", b.job, b.seen, b.seen, None, True, Recorder()),
    "enter": lambda b: ("enter", b.attempt),
    "succeed": lambda b: ("finish", b.attempt, "result"),
    "fail": lambda b: ("finish", b.attempt, None, failure()),
    "fail, to retry at once": lambda b: ("finish", b.attempt, None, failure(0)),
    "fail, to retry later": lambda b: ("finish", b.attempt, None, failure(500)),
    "end by a cancel": lambda b: ("finish", b.attempt, None, None),
    "record a failure": lambda b: ("record", b.attempt, None, failure(500)),
    "time out": lambda b: b.at(10),
    "retry the timeout": lambda b: ("record_timeout", b.attempt, failure(500)),
    "fail the timeout": lambda b: ("record_timeout", b.attempt, failure()),
    "cancel": lambda b: ("cancel", b.job, None),
    "miss the deadline": lambda b: b.at(100),
}
WAYS_THERE = {
    "BLOCKED": ["fill", "put"],
    "WAITING": ["pause", "add"],
    "STARTING": ["add"],
    "RUNNING": ["add", "enter"],
    "TIMED_OUT": ["add", "enter", "time out"],
    "TIMED_OUT_AND_ENDED": ["add", "enter", "time out", "succeed"],
    "RETRYING": ["add", "enter", "record a failure"],
    "BACKING_OFF": ["add", "enter", "fail, to retry later"],
    "SETTLED": ["add", "enter", "cancel"],
    "DONE": ["add", "enter", "succeed"],
}
RETURNED, RAISED, CANCELLED = states.RETURNED, states.RAISED, states.CANCELLED
ENDS = ["succeed", "fail", "fail, to retry at once", "fail, to retry later", "end by a cancel"]
# For each state, the steps that change it: the state that follows, and how the task is settled.
TABLE = {
    "BLOCKED": {"cancel": ("DONE", CANCELLED), "miss the deadline": ("DONE", RAISED)},
    "WAITING": {"cancel": ("DONE", CANCELLED), "miss the deadline": ("DONE", RAISED)},
    "STARTING": {
        "enter": ("RUNNING", None),
        **dict.fromkeys(ENDS, ("DONE", CANCELLED)),
        "cancel": ("SETTLED", CANCELLED),
        "miss the deadline": ("SETTLED", RAISED),
    },
    "RUNNING": {
        "succeed": ("DONE", RETURNED),
        "fail": ("DONE", RAISED),
        "fail, to retry at once": ("WAITING", None),
        "fail, to retry later": ("BACKING_OFF", None),
        "end by a cancel": ("DONE", CANCELLED),
        "record a failure": ("RETRYING", None),
        "time out": ("TIMED_OUT", None),
        "cancel": ("SETTLED", CANCELLED),
        "miss the deadline": ("SETTLED", RAISED),
    },
    "TIMED_OUT": {
        **dict.fromkeys(ENDS, ("TIMED_OUT_AND_ENDED", None)),
        "retry the timeout": ("RETRYING", None),
        "fail the timeout": ("SETTLED", RAISED),
        "cancel": ("SETTLED", CANCELLED),
        "miss the deadline": ("SETTLED", RAISED),
    },
    "TIMED_OUT_AND_ENDED": {
        "retry the timeout": ("BACKING_OFF", None),
        "fail the timeout": ("DONE", RAISED),
        "cancel": ("DONE", CANCELLED),
        "miss the deadline": ("DONE", RAISED),
    },
    "RETRYING": {
        **dict.fromkeys(ENDS, ("BACKING_OFF", None)),
        "cancel": ("SETTLED", CANCELLED),
        "miss the deadline": ("SETTLED", RAISED),
    },
    "BACKING_OFF": {"cancel": ("DONE", CANCELLED), "miss the deadline": ("DONE", RAISED)},
    "SETTLED": dict.fromkeys(ENDS, ("DONE", None)),
    "DONE": {},
}
WITHOUT_AN_ATTEMPT = ["time out", "cancel", "miss the deadline"]
CASES = [
    (state, step)
    for state in TABLE
    for step in (WITHOUT_AN_ATTEMPT if state in ("BLOCKED", "WAITING") else list(STEPS)[4:])
]


def bench_in(state):
    bench = Bench()
    for step in WAYS_THERE[state]:
        bench.do(step)
    assert bench.state == state
    return bench


@pytest.mark.parametrize(("state", "step"), CASES)
def test_every_step_in_every_state(state, step):
    bench = bench_in(state)
    before = list(bench.seen.outcomes)
    bench.do(step)
    following, outcome = TABLE[state].get(step, (state, None))
    assert bench.state == following
    assert bench.seen.outcomes == before + [outcome] * (outcome is not None) and len(bench.seen.outcomes) <= 1

    scheduler, others = bench.scheduler, state == "BLOCKED"
    holds_slot = bench.job.state in states.HOLDING_A_SLOT
    assert (scheduler.gate.running, len(scheduler.admission.attempts)) == (holds_slot + others,) * 2
    assert (
        scheduler.admission.waiting
        == len(scheduler.waiting_jobs())
        == (following in ("WAITING", "BACKING_OFF"))
    )
    assert (bench.seen.running, bench.seen.jobs) == (holds_slot, following != "DONE")
    if following == "DONE":
        assert scheduler.expiries.earliest == scheduler.admission.backoffs.earliest == float("inf")


def test_the_table_has_every_state_that_a_job_can_rest_in():
    assert {*TABLE, "NEW"} == {state.name for state in JobState} | {"BACKING_OFF"}


@pytest.mark.parametrize("steps", [["cancel"], ["time out", "cancel"], ["miss the deadline", "cancel"]])
def test_a_callable_is_interrupted_once(steps):
    bench = bench_in("RUNNING")
    for step in steps:
        bench.do(step)
    assert bench.seen.interrupted == [bench.attempt]


def test_a_move_that_is_not_in_the_table_raises():
    bench = bench_in("RUNNING")
    with pytest.raises(KeyError, match="RUNNING"):
        bench.scheduler.release(0, bench.attempt)
