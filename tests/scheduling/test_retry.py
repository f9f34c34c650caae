import asyncio
import concurrent.futures as cf
import math
import threading

import pytest

from taskqueue import Backoff, Failure, Retry, TaskFailed, TaskQueue, current
from tests.support.tasks import Boom, boom


@pytest.mark.no_blocks
def test_the_future_settles_once_with_the_last_outcome(timeline):
    t, settled = timeline(retry=2), []
    hopeless, lucky = t.add(Boom(1), Boom(2), Boom(3), "never"), t.add(Boom, "ok")
    lucky.add_done_callback(settled.append)
    stats = t.advance().stats
    assert (hopeless.exception().args, lucky.result(), settled) == ((3,), "ok", [lucky])
    assert (stats.started, stats.succeeded, stats.failed, stats.retried) == (5, 1, 4, 3)


@pytest.mark.parametrize(
    ("on", "attempts", "logs"),
    [
        (Boom, 3, 0),
        ((KeyError, Boom), 3, 0),
        (KeyError, 1, 0),
        (lambda failure: failure.attempt == 1, 2, 0),
        (lambda _: None, 1, 0),
        (lambda _: 1, 1, 1),
        (boom, 3, 2),
    ],
)
@pytest.mark.no_blocks
def test_on_chooses_what_is_retried(timeline, on, attempts, logs, logged):
    t = timeline(retry=Retry(2, on=on))
    assert t.add(Boom).exception()
    assert (len(t.advance().starts()), len(logged())) == (attempts, logs)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, cf.CancelledError, asyncio.CancelledError])
def test_these_are_never_retried(timeline, error):
    t = timeline(retry=Retry(2, on=BaseException))
    t.add(error)
    assert t.advance().starts() == [0]


@pytest.mark.parametrize(
    ("backoff", "starts"),
    [
        (None, [0, 1, 2, 3]),
        (Backoff.fixed(2), [0, 3, 6, 9]),
        (Backoff.linear(2), [0, 3, 8, 15]),
        (Backoff.exponential(2), [0, 3, 8, 17]),
        (Backoff.exponential(2, max_delay=5), [0, 3, 8, 14]),
        (Backoff.fixed(2, jitter=0.5, random=lambda: 0), [0, 2, 4, 6]),
        (Backoff.exponential(2, max_delay=4, jitter=0.5, random=lambda: 1), [0, 4, 9, 14]),
        (Backoff.exponential(4, max_delay=4, jitter=1, random=lambda: 0.25), [0, 3, 6, 9]),
        *(
            (Backoff.fixed(2, jitter=1, random=r), [0, 3, 6, 9])
            for r in (boom, lambda: 2, lambda: math.nan, str)
        ),
    ],
)
@pytest.mark.no_blocks
def test_delays_count_from_the_end_of_the_attempt(timeline, backoff, starts):
    t = timeline(retry=Retry(3, backoff=backoff))
    t.add(Boom, takes=1)
    assert t.advance(60).starts() == starts


@pytest.mark.no_blocks
def test_retry_two_thousand_does_not_overflow(timeline):
    t = timeline(retry=Retry(2000, backoff=Backoff.exponential(1, max_delay=2)))
    t.add(Boom)
    assert t.advance(5000).starts()[-2:] == [3997, 3999]
    assert (
        math.isfinite(Backoff.exponential(9, jitter=1).delay(2000))
        and Backoff.exponential(0).delay(2000) == 0
    )


@pytest.mark.no_blocks
def test_a_resting_task_holds_no_slot_and_rejoins_at_the_back(timeline):
    t = timeline(1, retry=Retry(1, backoff=Backoff.fixed(1)))
    for name in "ab":
        t.add(Boom, "ok", name=name)
    idle = t.queue.on_idle()
    assert t.advance().counts == (0, 2) and not idle.done()
    t.add(name="slow", takes=2)
    t.add(name="before")
    t.advance(1.5).add(name="after")
    assert t.advance(1).names == ["a", "b", "slow", "before", "a", "b", "after"] and idle.done()


@pytest.mark.no_blocks
def test_an_undelayed_retry_also_goes_to_the_back(timeline):
    t = timeline(1, retry=1)
    t.add(Boom, "ok", name="a", takes=1)
    t.add(name="b")
    assert t.advance(2).names == ["a", "b", "a"]


@pytest.mark.no_blocks
def test_a_resting_task_can_be_cancelled(timeline):
    t = timeline(retry=Retry(1, backoff=Backoff.fixed(1)))
    task = t.add(Boom)
    t.advance()
    assert not task.running() and task.cancel() and t.counts == (0, 0)
    assert t.advance(5).starts() == [0]


@pytest.mark.parametrize(
    ("halt", "go_on"), [("pause", TaskQueue.resume), ("stop", lambda queue: queue.add(int))]
)
@pytest.mark.no_blocks
def test_delays_are_frozen_while_halted(timeline, halt, go_on):
    t = timeline(retry=Retry(1, backoff=Backoff.fixed(10)))
    t.add(Boom, "ok", name="resting")
    t.add(Boom, "ok", name="running", takes=5)
    getattr(t.advance(4).queue, halt)()
    go_on(t.advance(100).queue)
    t.advance(100)
    assert (t.starts("resting"), t.starts("running")) == ([0, 110], [0, 114])


def test_a_hundred_thousand_resting_tasks_cost_no_thread_each(make_queue):
    before = threading.active_count()
    queue = make_queue(4, retry=Retry(1, backoff=Backoff.fixed(3600)), is_failure=lambda value: value == 0)
    for _ in range(100_000):
        queue.add(int)
    queue.add(int, 1).result()
    stats = queue.stats()  # One instant, as tasks move from running to waiting.
    assert stats.waiting + stats.running == 100_000 and threading.active_count() <= before + 5


@pytest.mark.no_blocks
def test_a_value_that_is_a_failure_never_looks_like_a_result(timeline):
    failures = []
    t = timeline(is_failure=lambda value: value > 400, retry=Retry(1, on=lambda f: not failures.append(f)))
    assert t.add(429, 200).result() == 200
    with pytest.raises(TaskFailed, match="returned 503") as raised:
        t.add(429, 503).result()
    assert raised.value.value == 503 and failures == [Failure(None, 429, 1)] * 2
    assert isinstance(t.add("not a number").exception(), TypeError)


@pytest.mark.no_blocks
def test_a_value_with_a_broken_repr_still_fails_cleanly(timeline):
    class Odd:
        __repr__ = boom

    assert "a Odd" in str(timeline(is_failure=bool).add(Odd()).exception())


@pytest.mark.no_blocks
def test_options_change_the_count_or_the_whole_rule(timeline):
    t = timeline(retry=Retry(1, backoff=Backoff.fixed(1)))
    t.add(Boom, name="count", retry=2)
    t.add(Boom, name="rule", retry=Retry(2))
    t.add(Boom, name="none", retry=0)
    t.advance(9)
    assert [t.starts(name) for name in ("count", "rule", "none")] == [[0, 1, 2], [0, 0, 0], [0]]


def test_current_counts_attempts(make_queue, style):
    assert make_queue(retry=5, is_failure=lambda n: n < 3).add(style(lambda: current().attempt)).result() == 3
