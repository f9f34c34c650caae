import dataclasses
import math
import threading

import pytest

from taskqueue import AdaptiveRate, Backoff, QueueClosed, Retry, State, current, linear
from tests.support.tasks import PATIENCE, Boom, Threads


class StrategyBroke(Exception):
    pass


def fail(t):
    """Reach the first decision, with a strategy that raises."""
    t.broken.append(True)
    t.advance(100)


def add(t):
    try:
        t.add()
    except (QueueClosed, StrategyBroke) as refusal:
        return type(refusal)


CALLS = {
    "add": add,
    "pause": lambda t: t.queue.pause(),
    "resume": lambda t: t.queue.resume(),
    "stop": lambda t: t.queue.stop(),
    "abort": lambda t: t.queue.abort("why"),
    "shutdown": lambda t: t.queue.shutdown(wait=False),
    "fail": fail,
    "cooldown": lambda t: t.queue.cooldown_for(1),
}
WAY_IN = {"running": "resume", "paused": "pause", "stopped": "stop"}
WAY_IN |= {"aborted": "abort", "failed": "fail", "closed": "shutdown"}
TABLE = """
            add      pause    resume   stop     abort    shutdown  fail     cooldown
    running running  paused   running  stopped  aborted  closed    failed   running
    paused  paused   paused   running  stopped  aborted  closed    paused   paused
    stopped running  stopped  stopped  stopped  aborted  closed    stopped  stopped
    aborted aborted  aborted  aborted  aborted  aborted  aborted   aborted  aborted
    failed  failed   failed   failed   failed   failed   failed    failed   failed
    closed  closed   closed   closed   closed   aborted  closed    failed   closed
"""
HEADING, *ROWS = (line.split() for line in TABLE.strip().splitlines())
CELLS = [(row[0], call, after) for row in ROWS for call, after in zip(HEADING, row[1:], strict=True)]


@pytest.fixture
def queue_in(timeline):
    """A queue in that state, with one task that runs until 1000 and one that waits behind it."""

    def make(state):
        broken = []

        def strategy(seen):
            if broken:
                raise StrategyBroke
            return linear(seen)

        t = timeline(1, rate=AdaptiveRate(9, 9, 100, evenly_spaced=False, strategy=strategy), retry=1)
        t.broken, t.attempts = broken, []
        t.running = t.add("late", takes=1000, then=lambda: t.attempts.append(current()))
        t.waiting = t.add("next")
        t.earlier_idle = t.advance().queue.on_idle()
        CALLS[WAY_IN[state]](t)
        assert t.stats.state == state == str(State(state))
        return t

    return make


@pytest.mark.parametrize(("state", "call", "after"), CELLS)
@pytest.mark.no_blocks
def test_every_state_against_every_call(queue_in, state, call, after):
    t = queue_in(state)
    answer = CALLS[call](t)
    assert t.stats.state == after
    if call == "add":
        assert answer == {"aborted": QueueClosed, "closed": QueueClosed, "failed": StrategyBroke}.get(state)
    if call == "cooldown":
        assert t.stats.cooldown_remaining == t.stats.cooldowns == (after not in ("aborted", "failed"))
    t.broken.clear()
    t.advance(2000)
    idle = t.queue.on_idle()
    if after == "aborted":
        assert t.running.cancel_reason == t.waiting.cancel_reason == "why" and idle.result(0) is None
    elif after == "failed":
        assert {type(f.exception(0)) for f in (t.running, t.waiting, idle, t.earlier_idle)} == {StrategyBroke}
    elif after in ("paused", "stopped"):
        assert t.running.result(0) == "late" and not t.waiting.done() and not idle.done()
    else:
        assert (t.running.result(0), t.waiting.result(0), idle.result(0)) == ("late", "next", None)


@pytest.mark.parametrize("state", WAY_IN)
@pytest.mark.parametrize("seconds", [-1, math.nan, math.inf])
def test_a_bad_cooldown_is_refused_in_every_state(queue_in, state, seconds):
    with pytest.raises(ValueError, match="seconds"):
        queue_in(state).queue.cooldown_for(seconds)


@pytest.mark.parametrize("ending", ["abort", "fail"])
def test_an_ending_clears_the_cooldown_and_freezes_the_counters(queue_in, ending):
    t = queue_in("running")
    t.queue.cooldown_for(500 if ending == "abort" else 50)
    CALLS[ending](t)
    frozen = t.stats
    assert frozen.cooldown_remaining == frozen.waiting == frozen.cancelled == 0
    assert t.advance(2000).stats == dataclasses.replace(frozen, running=0)
    t.queue.shutdown()
    with pytest.raises(dataclasses.FrozenInstanceError):
        frozen.started = 9


def test_after_failure_the_callables_run_on_unsignalled(queue_in):
    t = queue_in("failed")
    assert t.counts == (1, 0) and t.earlier_idle.done()
    assert not t.advance(2000).attempts[0].signal.is_set()


def test_after_abort_idle_waits_for_running_threads(make_queue):
    queue = make_queue(retry=3)
    queue.add(hold := Threads().hold())
    hold.wait()
    queue.abort("why")
    idle = queue.on_idle()
    assert not idle.done() and hold.current.signal.reason == "why"
    hold.release(Boom)
    idle.result()
    assert queue.stats().started == 1


@pytest.mark.no_blocks
def test_a_failure_in_a_stopped_queue_restarts_nothing(timeline):
    t = timeline(retry=1)
    task = t.add(Boom, "ok", takes=1)
    t.advance().queue.stop()
    assert t.advance(9).counts == (0, 1) and not task.done() and t.stats.state == "stopped"


@pytest.mark.no_blocks
def test_an_add_refused_for_room_restarts_nothing(timeline):
    t = timeline(max_size=1)
    t.queue.pause()
    t.add()
    t.queue.stop()
    with pytest.raises(Exception, match="max_size"):
        t.add()
    assert t.stats.state == "stopped"
    assert t.queue.put(int).result() == 0 and t.stats.state == "running"


@pytest.mark.no_blocks
def test_shutdown_finishes_retries(timeline):
    t = timeline(retry=Retry(2, backoff=Backoff.fixed(5)))
    task = t.add(Boom, Boom, "ok")
    t.advance().queue.pause()
    t.advance(10).queue.shutdown(wait=False)
    assert t.advance(20).starts() == [0, 15, 20] and task.result(0) == "ok"


@pytest.mark.no_blocks
def test_cancel_futures_also_ends_retries(timeline):
    t = timeline(1, retry=Retry(2, backoff=Backoff.fixed(5)))
    resting, running, waiting = t.add(Boom), t.add(Boom, takes=1), t.add()
    t.advance().queue.shutdown(wait=False)
    t.queue.shutdown(wait=False, cancel_futures=True)
    assert resting.cancelled() and waiting.cancelled()
    assert t.advance(1).counts == (0, 0) and isinstance(running.exception(0), Boom)


def test_tasks_may_add_follow_ups_while_shutdown_drains(make_queue, style):
    seen = []

    def crawl(page):
        seen.append(page)
        for link in (2 * page, 2 * page + 1):
            if link < 200:
                queue.add(style(crawl), link)

    with make_queue(3) as queue:
        queue.pause()
        queue.add(style(crawl), 1)
    assert sorted(seen) == list(range(1, 200))


def test_but_not_after_cancel_futures_nor_from_another_queue(make_queue):
    queue, other, gate = make_queue(), make_queue(), threading.Event()
    late = queue.add(lambda: gate.wait(PATIENCE) and queue.add(int))
    queue.shutdown(wait=False)
    assert isinstance(other.add(queue.add, int).exception(), QueueClosed)
    queue.shutdown(wait=False, cancel_futures=True)
    gate.set()
    assert isinstance(late.exception(), QueueClosed)


def test_an_ordinary_error_leaves_a_with_block_by_draining(make_queue):
    with pytest.raises(Boom), make_queue(1) as queue:
        queue.pause()
        task = queue.add(int)
        raise Boom
    assert task.result(0) == 0


def test_abort_finds_a_resting_task_that_never_stood_in_line(make_queue, clock):
    queue = make_queue(retry=Retry(1, backoff=Backoff.fixed(9)), clock=clock)
    for _ in range(20):  # Until a worker is asleep, and takes the next task at once.
        queue.add(int).result()
    tasks = [queue.add(int, "not a number") for _ in range(2)]
    clock.advance(0)
    queue.abort()
    assert all(task.cancelled() for task in tasks)


@pytest.mark.parametrize("halt", ["pause", "stop"])
def test_a_slot_freed_while_a_plain_queue_is_halted_starts_nothing(make_queue, style, halt):
    queue, hold = make_queue(1), style.hold()
    first = queue.add(hold)
    queue.add(style(int))
    getattr(queue, halt)()
    hold.release()
    first.result()
    assert (queue.stats().started, queue.size) == (1, 1)
