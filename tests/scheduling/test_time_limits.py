import asyncio
import gc
import threading

import pytest

from taskqueue import AdaptiveRate, Backoff, Retry, TaskTimeout, current
from taskqueue.testing import VirtualClock
from tests.support.tasks import PATIENCE, Boom, Threads


@pytest.mark.no_blocks
def test_a_timeout_fails_the_attempt_on_time_but_a_thread_keeps_its_slot(timeline, style):
    t = timeline(1, timeout=2)
    slow, _ = t.add(takes=5), t.add(takes=1.9)
    assert not t.advance(1.9).stats.failed and t.advance(0.1).stats.failed == 1
    with pytest.raises(TaskTimeout, match="timeout of 2 s") as raised:
        slow.result(0)
    assert isinstance(raised.value, TimeoutError)
    assert t.advance(9).starts() == [0, 5 if style.is_threads else 2]
    assert (t.stats.succeeded, t.stats.failed, t.stats.cancelled) == (1, 1, 0)


@pytest.mark.no_blocks
def test_a_retry_never_overlaps_the_attempt_that_timed_out(timeline, style):
    t = timeline(timeout=2, retry=Retry(1, on=TaskTimeout, backoff=Backoff.fixed(1)))
    task = t.add(takes=5)
    assert t.advance(2.5).counts == ((1, 0) if style.is_threads else (0, 1)) and not task.done()
    assert t.advance(20).starts() == [0, 6 if style.is_threads else 3]
    assert isinstance(task.exception(0), TaskTimeout)


def test_a_timed_out_thread_is_signalled_and_its_next_attempt_is_not(make_queue):
    def task():
        signal = current().signal
        if current().attempt == 1:
            reasons.append(signal.wait(PATIENCE) and signal.reason)
        return signal.is_set()

    reasons, clock = [], VirtualClock()
    future = make_queue(timeout=1, retry=1, clock=clock).add(task)
    clock.advance(1)
    assert future.result() is False and isinstance(reasons[0], TaskTimeout)


@pytest.mark.parametrize(
    "end", [lambda t, task: task.abort(), lambda t, _: t.queue.shutdown(False, cancel_futures=True)]
)
@pytest.mark.no_blocks
def test_a_task_can_be_cancelled_between_its_timeout_and_its_retry(timeline, end):
    t = timeline(timeout=1, retry=Retry(1, backoff=Backoff.fixed(5)))
    task = t.add(takes=5)
    end(t.advance(2), task)
    assert t.advance(20).starts() == [0] and task.cancelled() and t.counts == (0, 0)


@pytest.mark.no_blocks
def test_an_aborted_attempt_does_not_time_out(timeline):
    t = timeline(timeout=1, retry=1)
    task = t.add(takes=5)
    t.advance()
    task.abort()
    assert t.advance(9).stats.failed == 0 and t.counts == (0, 0)


def test_a_timeout_is_a_failure_like_any_other(timeline):
    t = timeline(timeout=0.5, rate=AdaptiveRate(1, 7, 1, errors_per_interval=1), cooldown_from=lambda _: 2)
    t.add(takes=9)
    assert (t.advance(3).stats.rate, t.stats.cooldowns) == (3, 1)


def test_waiting_does_not_count_towards_a_timeout_and_options_override_it(timeline):
    t = timeline(1, timeout=2)
    tasks = [t.add("ok", takes=5, timeout=None), t.add("ok", takes=1), t.add("ok", takes=1, timeout=0.5)]
    t.advance(20)
    assert [type(task.exception(0)) for task in tasks] == [type(None), type(None), TaskTimeout]


@pytest.mark.parametrize(
    "where", ["line", "running", "resting", "paused", "stopped", "cooldown", "timed out"]
)
@pytest.mark.no_blocks
def test_a_deadline_is_final_wherever_the_task_is(timeline, where):
    t = timeline(1, retry=Retry(9, backoff=Backoff.fixed(60)))
    if where in ("line", "stopped"):
        t.add(takes=9)
    elif where == "paused":
        t.queue.pause()
    elif where == "cooldown":
        t.queue.cooldown_for(9)
    takes = 0 if where == "resting" else 9
    task = t.add(Boom, name="mine", takes=takes, deadline=3, timeout=1 if where == "timed out" else None)
    if where == "stopped":
        t.queue.stop()
    t.advance(2.9)
    assert not task.done()
    t.advance(0.1)
    assert "deadline of 3 s" in str(task.exception(0))
    t.queue.resume()
    stats, ran = t.advance(999).stats, where in ("running", "resting", "timed out")
    assert len(t.starts("mine")) == stats.failed == ran and t.counts == (0, 0)


def test_a_deadline_and_a_timeout_at_one_instant_give_one_outcome(timeline):
    t = timeline(timeout=1, deadline=1, retry=3)
    task = t.add(takes=2)
    assert t.advance(9).starts() == [0] and isinstance(task.exception(0), TaskTimeout)
    assert (t.stats.failed, t.stats.retried, t.counts) == (1, 0, (0, 0))


def test_on_the_real_clock_a_stuck_thread_or_callback_delays_no_deadline(make_queue):
    queue, hold, gate = make_queue(1), Threads().hold(), threading.Event()
    queue.pause()
    queue.options(deadline=0.1).add(int).add_done_callback(
        lambda task: task.exception() and gate.wait(PATIENCE)
    )
    stuck = queue.options(deadline=0.3, priority=1).add(hold)
    queue.resume()
    assert isinstance(stuck.exception(PATIENCE / 2), TaskTimeout)
    gate.set()
    hold.release()


def test_tasks_that_finish_early_leave_no_timers(make_queue, style):
    queue = make_queue(4, timeout=3600, deadline=3600)
    queue.add(style.hold())
    gc.collect()
    before = len(gc.get_objects())
    assert sum(queue.map(style(abs), range(5000), buffersize=8)) > 0
    gc.collect()
    assert len(gc.get_objects()) - before < 500


def test_a_deadline_covers_the_wait_for_room(timeline, clock):
    async def main():
        t = timeline(max_size=1)
        t.queue.pause()
        t.add()
        putting = asyncio.ensure_future(t.queue.options(deadline=1).put_async(int))
        await asyncio.sleep(0)
        await clock.advance_async(1)
        with pytest.raises(TaskTimeout):
            await (await putting)
        assert t.counts == (0, 1)

    asyncio.run(main())
