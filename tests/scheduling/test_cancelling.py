import asyncio
import concurrent.futures as cf
import threading

import pytest

from taskqueue import current
from tests.support.tasks import PATIENCE, Coroutines, Threads


def test_cancel_removes_a_waiting_task_and_carries_its_reason(make_queue, style):
    queue, ran = make_queue(1), []
    queue.add(hold := style.hold())
    task = queue.add(style(ran.append), 1)
    assert task.cancel_reason is None
    assert task.cancel("not needed") and task.abort("again")
    assert (queue.size, task.cancel_reason, queue.stats().cancelled) == (0, "not needed", 1)
    with pytest.raises(cf.CancelledError, match="not needed"):
        task.result()
    assert cf.wait([task], timeout=0).done == {task}
    hold.release()
    queue.shutdown()
    assert ran == []


def test_cancel_leaves_a_running_thread_alone(make_queue):
    task = make_queue().add(hold := Threads().hold())
    assert not task.cancel() and not hold.wait().current.signal.is_set()
    hold.release("finished")
    assert task.result() == "finished"
    assert not task.abort() and task.cancel_reason is None


def test_an_aborted_thread_is_signalled_and_keeps_its_slot(make_queue):
    queue, closed = make_queue(1, retry=3), []
    task, following = queue.add(hold := Threads().hold()), queue.add(int)
    signal = hold.wait().current.signal
    signal.add_callback(lambda: closed.append("before"))
    assert not signal.wait(0) and signal.reason is None
    assert task.abort("enough") and task.cancelled()
    signal.add_callback(lambda: closed.append("after"))
    assert (signal.wait(), signal.reason, closed) == (True, "enough", ["before", "after"])
    assert (queue.pending, queue.size) == (1, 1)
    hold.release(ValueError)
    following.result()
    stats = queue.stats()
    assert (stats.started, stats.succeeded, stats.failed, stats.retried, stats.cancelled) == (2, 1, 0, 0, 1)


def test_a_signal_first_looked_at_after_the_abort_is_set(make_queue, style):
    task = make_queue().add(hold := style.hold())
    hold.wait()
    task.abort()
    assert hold.current.signal.is_set()


def test_abort_wakes_a_thread_that_waits_on_its_signal(make_queue):
    queue, entered, woke = make_queue(), threading.Event(), []
    task = queue.add(lambda: entered.set() or woke.append(current().signal.wait()))
    entered.wait(PATIENCE)
    task.abort()
    queue.shutdown()
    assert woke == [True]


def test_a_cancelled_coroutine_keeps_its_slot_while_it_cleans_up(make_queue):
    queue, work, clean_up = make_queue(1), Coroutines().hold(), Coroutines().hold()

    async def careful():
        try:
            await work()
        finally:
            await clean_up()

    task, following = queue.add(careful), queue.add(int)
    work.wait()
    assert task.cancel()
    clean_up.wait()
    assert (queue.pending, queue.size) == (1, 1)
    clean_up.release()
    assert following.result() == 0


def test_a_coroutine_that_raises_cancelled_is_cancelled_not_retried(make_queue):
    queue = make_queue(retry=3)
    task = queue.add(hold := Coroutines().hold())
    hold.release(asyncio.CancelledError("from within"))
    queue.shutdown()
    assert task.cancel_reason == "from within"
    assert (queue.stats().started, queue.stats().failed, queue.stats().cancelled) == (1, 0, 1)


def test_a_coroutine_returned_by_an_aborted_thread_never_runs(make_queue):
    queue, hold, ran = make_queue(), Threads().hold(), []
    task = queue.add(lambda: hold() or Coroutines()(ran.append)(1))
    hold.wait()
    task.abort()
    hold.release()
    queue.shutdown()
    assert ran == []


def test_abort_racing_the_finish_has_one_winner(make_queue, style):
    queue, outcomes, aborted = make_queue(2), [], 0
    for number in range(5000):
        task = queue.add(style(int), number)
        task.add_done_callback(outcomes.append)
        if number % 3 == 0:
            cf.wait([task], timeout=0.00002)
        if task.abort():
            aborted += 1
        else:
            assert task.result() == number
    queue.shutdown()
    stats = queue.stats()
    assert len(outcomes) == len(set(outcomes)) == 5000
    assert (stats.cancelled, stats.succeeded, stats.running) == (aborted, 5000 - aborted, 0)
