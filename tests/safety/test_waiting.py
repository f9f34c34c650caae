"""`max_size`, `on_idle`, and waits that could never end."""

import asyncio
import concurrent.futures as cf
import queue as standard_queue
import threading

import pytest

from taskqueue import (
    AdaptiveRate,
    Backoff,
    DeadlockError,
    KeyLimits,
    QueueClosed,
    QueueFull,
    Retry,
    TaskQueue,
)
from taskqueue.testing import VirtualClock
from tests.support.tasks import PATIENCE, Boom, Threads


@pytest.mark.no_blocks
def test_max_size_counts_running_waiting_and_resting_tasks(timeline):
    t = timeline(1, max_size=3, retry=Retry(1, backoff=Backoff.fixed(10)))
    t.add(Boom, "ok")
    t.add_many(2, takes=1)
    t.advance()
    with pytest.raises(QueueFull, match="max_size of 3") as raised:
        t.add()
    assert isinstance(raised.value, standard_queue.Full) and t.counts == (1, 2)
    t.advance(1).add()
    assert t.counts == (1, 2)


def test_put_waits_for_room(make_queue, style):
    queue, hold = make_queue(1, max_size=1), style.hold()
    queue.put(hold)
    with cf.ThreadPoolExecutor(1) as other:
        putting = other.submit(queue.put, style(str), "later")
        assert not cf.wait([putting], timeout=0.02).done
        hold.release()
        assert putting.result().result() == "later"


def test_put_async_takes_turns_and_can_be_cancelled():
    async def main():
        queue, gate, ran = TaskQueue(1, max_size=1), asyncio.Event(), []
        await queue.put_async(gate.wait)
        putters = [asyncio.ensure_future(queue.put_async(ran.append, n)) for n in range(4)]
        await asyncio.sleep(0)
        putters.pop(1).cancel()
        await asyncio.sleep(0)
        assert (queue.pending, queue.size) == (1, 0)
        gate.set()
        await asyncio.gather(*await asyncio.gather(*putters))
        assert ran == [0, 2, 3] and queue.stats().cancelled == 0

    asyncio.run(main())


@pytest.mark.parametrize("end", [TaskQueue.abort, lambda queue: queue.shutdown(wait=False)])
def test_a_waiting_put_is_refused_when_the_queue_ends(end):
    async def main():
        queue, gate = TaskQueue(1, max_size=1), asyncio.Event()
        await queue.put_async(gate.wait)
        putter = asyncio.ensure_future(queue.put_async(int))
        await asyncio.sleep(0)
        end(queue)
        with pytest.raises(QueueClosed):
            await putter

    asyncio.run(main())


def test_map_waits_for_room(make_queue, style):
    assert list(make_queue(2, max_size=2).map(style(abs), range(100))) == list(range(100))


def test_on_idle_is_done_at_once_and_stays_done(make_queue, style):
    queue = make_queue()
    idle = queue.on_idle()
    queue.add(style.hold())
    assert idle.done() and not queue.on_idle().done()


def test_idle_waiters_wake_after_the_tasks_and_apart_from_each_other(make_queue, style):
    queue, order = make_queue(), []
    task = queue.add(hold := style.hold())
    quitter, *waiters = (queue.on_idle() for _ in range(3))
    for waiter in waiters:
        waiter.add_done_callback(lambda _: order.append((task.done(), [other.done() for other in waiters])))
    assert quitter.cancel()
    hold.release()
    queue.shutdown()
    assert order == [(True, [True, True])] * 2 and quitter.cancelled()


WAITS = {
    "result": lambda queue: queue.add(int).result(),
    "exception": lambda queue: queue.add(int).exception(),
    "idle": lambda queue: queue.on_idle().result(),
    "map": lambda queue: list(queue.map(int, [1])),
    "stream": lambda queue: list(queue.stream(int, [1, 2])),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_the_only_slot_cannot_wait_on_its_queue(make_queue, style, wait):
    queue = make_queue(1)
    assert isinstance(queue.add(style(wait), queue).exception(), DeadlockError)
    assert queue.add(int).result() == 0


def test_the_only_slot_cannot_wait_for_room(make_queue):
    queue = make_queue(1, max_size=1)
    assert isinstance(queue.add(queue.put, int).exception(), DeadlockError)
    assert (queue.pending, queue.size) == (0, 0)


def test_only_the_wait_that_closes_the_deadlock_is_refused(make_queue):
    queue, everyone = make_queue(3), threading.Barrier(3)

    def parent():
        everyone.wait(PATIENCE)
        return queue.add(int).result()

    errors = [task.exception() for task in [queue.add(parent) for _ in range(3)]]
    assert sorted(type(error).__name__ for error in errors) == ["DeadlockError", "NoneType", "NoneType"]


def test_a_wait_that_can_end_is_allowed(make_queue):
    queue, hold = make_queue(2), Threads().hold()
    queue.add(hold)
    parent = queue.add(lambda: queue.add(str, "child").result())
    assert not cf.wait([parent], timeout=0.1).done
    hold.release()
    assert parent.result() == "child"


def test_so_is_a_wait_for_a_task_that_only_the_rate_holds_back(make_queue):
    clock = VirtualClock()
    queue = make_queue(2, rate="1/min", clock=clock)
    parent = queue.add(lambda: queue.add(str, "child").result())
    while not queue.size:
        assert not cf.wait([parent], timeout=0.01).done
    assert not cf.wait([parent], timeout=0.1).done
    clock.advance(60)
    assert parent.result() == "child"


def test_so_is_a_wait_for_a_stuck_task_that_will_time_out(make_queue):
    clock, both = VirtualClock(), threading.Barrier(3)
    queue, outcome = make_queue(2, clock=clock), cf.Future()

    def stuck():
        both.wait(PATIENCE)
        outcome.set_result(queue.add(str, "child").result())

    def waiter(task):
        both.wait(PATIENCE)
        return task.exception()

    outer = queue.add(waiter, queue.options(timeout=9).add(stuck))
    both.wait(PATIENCE)
    assert not cf.wait([outer], timeout=0.15).done
    clock.advance(9)
    assert isinstance(outer.result(), TimeoutError) and outcome.result(PATIENCE) == "child"


def test_a_wait_with_a_timeout_or_a_deadline_just_times_out(make_queue):
    queue = make_queue(1)
    assert isinstance(queue.add(lambda: queue.add(int).result(0.01)).exception(), cf.TimeoutError)
    assert isinstance(
        queue.add(lambda: queue.options(deadline=0.01).add(int).result()).exception(), TimeoutError
    )


def test_a_task_cannot_wait_for_itself(make_queue):
    queue, itself = make_queue(4), cf.Future()
    itself.set_result(queue.add(lambda: itself.result().result()))
    assert isinstance(itself.result().exception(), DeadlockError)


def test_a_deadlock_within_one_key_is_seen(make_queue):
    queue, hold = make_queue(4, per_key=KeyLimits(1)), Threads().hold()
    queue.options(key="other").add(hold)
    view = queue.options(key="mine")
    assert isinstance(view.add(lambda: view.add(int).result()).exception(), DeadlockError)
    hold.release()


def test_a_settled_window_that_waits_for_the_waiter_is_seen(make_queue):
    queue = make_queue(4, rate=AdaptiveRate(1, 1, per=0.02, timing="settled"))
    assert isinstance(queue.add(lambda: queue.add(int).result()).exception(), DeadlockError)


def test_even_behind_the_distant_deadline_of_another_task(make_queue):
    def parent():
        queue.options(deadline=3600).add(int)
        queue.add(int).result()

    queue = make_queue(4, rate=AdaptiveRate(1, 1, per=0.02, timing="settled"))
    assert isinstance(queue.add(parent).exception(PATIENCE), DeadlockError)


@pytest.mark.parametrize("limit", ["timeout", "deadline"])
def test_but_not_if_the_waiters_own_time_limit_will_close_the_window(make_queue, limit):
    clock, outcome = VirtualClock(), cf.Future()
    queue = make_queue(4, rate=AdaptiveRate(1, 1, per=1, timing="settled"), clock=clock)
    hold = Threads().hold()
    parent = queue.options(**{limit: 9}).add(lambda: hold() or outcome.set_result(queue.add(int).result()))
    hold.wait()
    clock.advance(2)
    hold.release()
    assert not cf.wait([parent], timeout=0.1).done
    clock.advance(9)
    assert outcome.result(PATIENCE) == 0 and isinstance(parent.exception(), TimeoutError)


def test_a_deadlock_that_closes_later_is_seen(make_queue):
    queue = make_queue(2)
    hold = Threads().hold()
    queue.add(hold)
    parent = queue.add(lambda: queue.add(int).result())
    assert not cf.wait([parent], timeout=0.02).done
    queue.concurrency = 1
    hold.release()
    assert isinstance(parent.exception(), DeadlockError)


LOOP_WAITS = {
    "coroutine": lambda queue: queue.add(asyncio.sleep, 0).result(),
    "returned coroutine": lambda queue: queue.add(lambda: asyncio.sleep(0)).result(),
    "behind a coroutine": lambda queue: [queue.add(asyncio.sleep, 0), queue.add(int)][1].result(),
    "shutdown": lambda queue: [queue.add(asyncio.sleep, 0), queue.shutdown()],
    "room": lambda queue: [queue.put(asyncio.sleep, 0) for _ in range(3)],
    "paused": lambda queue: [queue.pause(), queue.add(asyncio.sleep, 0), queue.on_idle().result()],
}


@pytest.mark.parametrize("wait", LOOP_WAITS.values(), ids=LOOP_WAITS)
def test_a_loop_cannot_block_on_work_that_needs_it(wait):
    async def main():
        async with TaskQueue(1, max_size=2) as queue:
            with pytest.raises(DeadlockError, match="await"):
                wait(queue)

    asyncio.run(main())


def test_a_thread_cannot_block_on_a_loop_that_it_has_stopped(make_queue):
    async def main():
        return queue.add(asyncio.Event().wait)

    queue, loop = make_queue(), asyncio.new_event_loop()
    task = loop.run_until_complete(main())
    with pytest.raises(DeadlockError):
        task.result()
    loop.close()


def test_a_shutdown_that_blocks_the_loop_of_a_returned_coroutine_raises(make_queue):
    async def main():
        queue = make_queue()
        has_begun = asyncio.Event()

        async def work():
            has_begun.set()
            await asyncio.Event().wait()

        queue.add(lambda: work())
        await has_begun.wait()
        with pytest.raises(DeadlockError):
            queue.shutdown()

    asyncio.run(main())
