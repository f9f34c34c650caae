"""Inside a task or block, `slot()` and `wrap` may borrow its slot, so nesting never deadlocks."""

import asyncio
import contextlib
import gc
import random
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from taskqueue import AdaptiveRate, Backoff, DeadlockError, KeyLimits, Rate, Retry, TaskQueue, current
from tests.support.scripts import output_of
from tests.support.tasks import PATIENCE, Boom, busiest_window

TIGHT = {
    "one slot": {"concurrency": 1},
    "no room": {"concurrency": 1, "max_size": 1},
    "one slot for the key": {"per_key": KeyLimits(1)},
    "a settled rate": {"concurrency": 1, "rate": AdaptiveRate(1, 1, per=0.001, timing="settled")},
}


@pytest.mark.parametrize("settings", TIGHT.values(), ids=TIGHT)
def test_wrapped_functions_call_each_other(make_queue, settings):
    queue = make_queue(**settings)

    @queue.wrap
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert list(queue.map(fibonacci, [5, 6])) == [5, 8]
    assert (queue.pending, queue.size) == (0, 0)


@pytest.mark.parametrize("settings", TIGHT.values(), ids=TIGHT)
def test_so_do_wrapped_coroutine_functions(clock, settings):
    queue = TaskQueue(clock=clock, **settings)

    @queue.wrap
    async def fibonacci(n):
        return n if n < 2 else sum(await asyncio.gather(fibonacci(n - 1), fibonacci(n - 2)))

    async def main():
        return await asyncio.gather(fibonacci(5), fibonacci(6))

    assert clock.run(main()) == [5, 8] and (queue.pending, queue.size) == (0, 0)


def test_threads_blocks_and_coroutines_nest_in_any_order(make_queue):
    queue, other = make_queue(1), make_queue(1)

    @queue.wrap
    async def innermost():
        async with queue.slot():
            return queue.pending

    @other.wrap
    def through_another_queue():
        return asyncio.run(innermost())

    with queue.slot(), queue.slot():
        assert queue.wrap(through_another_queue)() == 1


def test_more_parents_than_there_are_threads_all_finish(make_queue):
    queue, everyone = make_queue(), threading.Barrier(256)
    child = queue.wrap(abs)
    assert sum(queue.map(lambda n: everyone.wait(PATIENCE) * 0 + child(n), [-1] * 256)) == 256


@pytest.mark.parametrize(("cap", "seconds"), [(1, 6), (2, 3), (3, 2), (9, 1)])
def test_one_child_at_a_time_borrows_and_the_rest_take_free_slots(clock, cap, seconds):
    queue = TaskQueue(cap, clock=clock)
    child = queue.wrap(asyncio.sleep)

    async def main():
        async with queue.slot():
            await asyncio.gather(*(child(1) for _ in range(6)))

    clock.run(main())
    assert clock.now() == seconds


@pytest.mark.parametrize("seed", range(25))
def test_any_tree_of_calls_finishes_within_the_caps(clock, seed):
    draw, at_work, peaks = random.Random(seed), [], []
    cap = draw.randint(1, 3)
    queue = TaskQueue(cap, per_key=KeyLimits(2), rate=draw.choice([None, "7/s"]), retry=1, clock=clock)

    async def node(depth, key):
        at_work.append(key)
        peaks.append((len(at_work), at_work.count(key)))
        try:
            await asyncio.sleep(draw.choice([0, 0.1, 1]))
        finally:
            at_work.remove(key)
        children = [
            asyncio.create_task(call(depth - 1, key)) for _ in range(draw.randint(0, 3) if depth else 0)
        ]
        callers.extend(children)
        if children and draw.random() < 0.8:  # Otherwise they outlive it.
            if draw.random() < 0.3:
                await asyncio.sleep(draw.choice([0, 0.5]))
                children[0].cancel()
            await asyncio.wait(children)
        if draw.random() < 0.2:
            raise Boom

    async def call(depth, key):
        view = queue.options(key=key)
        with contextlib.suppress(Boom):
            if draw.random() < 0.5:
                return await view.wrap(node)(depth, key)
            async with view.slot():
                await node(depth, key)

    async def main():
        callers.extend(asyncio.create_task(call(3, draw.choice("ab"))) for _ in range(5))
        while not all(caller.done() for caller in callers):
            await asyncio.wait(callers)
        await queue.on_idle()

    callers = []
    clock.run(main())
    assert max(total for total, _ in peaks) <= cap and max(of_key for _, of_key in peaks) <= 2
    assert all(caller.cancelled() or caller.exception() is None for caller in callers)
    assert (queue.pending, queue.size) == (0, 0)


def test_a_child_that_outlives_its_parent_keeps_the_slot(clock):
    async def main():
        async with TaskQueue(1, clock=clock) as queue:
            async with queue.slot():
                child = asyncio.create_task(queue.wrap(asyncio.sleep)(5))
                await asyncio.sleep(1)
            assert await queue.add_async(clock.now) == 5
            await child

    clock.run(main())


def test_a_child_that_waits_to_retry_lets_its_sibling_have_the_slot(clock):
    queue, starts = TaskQueue(1, retry=Retry(1, backoff=Backoff.fixed(3)), clock=clock), []

    @queue.wrap
    async def child(failures):
        starts.append(clock.now())
        if current().attempt <= failures:
            raise Boom

    async def main():
        async with queue.slot():
            await asyncio.gather(child(1), child(0))

    clock.run(main())
    assert starts == [0, 0, 3]


@pytest.mark.parametrize("seconds_of_work", [[0], [0.35], [3, 2.9, 2.8, 0]])
@pytest.mark.parametrize("limit", [{"rate": "10/s"}, {"per_key": KeyLimits(rate="10/s")}])
def test_tasks_of_one_block_each_get_their_start_back_and_never_exceed_the_rate(
    clock, limit, seconds_of_work
):
    queue, sent = TaskQueue(**limit, clock=clock), []

    async def task(number):
        await asyncio.sleep(seconds_of_work[number % len(seconds_of_work)])
        async with queue.slot():
            sent.append(clock.now())

    async def main():
        await asyncio.gather(*(queue.add_async(task, number) for number in range(300)))

    clock.run(main())
    # A start is counted twice only until its block refunds it, and never for longer than the rate's window.
    assert sent[-1] <= 30 * (1 + min(1, max(seconds_of_work)))
    assert busiest_window([(at, 1) for at in sent], 0.099) == 1


def test_tasks_whose_starts_are_refunded_still_start_at_the_rate(clock):
    queue, starts = TaskQueue(rate=Rate(10, 1, evenly_spaced=False), clock=clock), []

    async def task():
        starts.append(clock.now())
        await asyncio.sleep(2)
        async with queue.slot():
            pass

    async def main():
        await asyncio.gather(*(queue.add_async(task) for _ in range(300)))

    clock.run(main())
    assert busiest_window([(at, 1) for at in starts], 1) <= 20


def test_tasks_that_call_the_server_themselves_share_the_rate_with_those_that_use_blocks(clock):
    queue, sent, inside = TaskQueue(rate="10/s", clock=clock), [], []

    async def with_blocks():
        inside.append(queue.pending)
        await asyncio.sleep(0.35)
        for _ in range(3):
            async with queue.slot():
                sent.append(clock.now())

    async def direct():
        sent.append(clock.now())

    async def main():
        await asyncio.gather(*(queue.add_async(fn) for _ in range(200) for fn in (with_blocks, direct)))

    clock.run(main())
    assert busiest_window([(at, 1) for at in sent], 1) <= 10 and sent[-1] < 100 and max(inside) < 50


@pytest.mark.parametrize("one_in", [2, 10])
def test_a_function_that_only_sometimes_uses_blocks_keeps_to_the_rate(clock, one_in):
    queue, sent = TaskQueue(rate="10/s", clock=clock), []

    async def task(number):
        if number % one_in:
            sent.append(clock.now())
        for _ in range(0 if number % one_in else 10):
            async with queue.slot():
                sent.append(clock.now())
        await asyncio.sleep(5)

    async def main():
        await asyncio.gather(*(queue.add_async(task, number) for number in range(300)))

    clock.run(main())
    assert busiest_window([(at, 1) for at in sent], 1) == 10


def test_a_function_that_has_once_called_directly_is_always_paced_with_the_blocks(clock):
    queue, sent = TaskQueue(rate="10/s", clock=clock), []

    async def task(number):
        if number == 20 or (number > 100 and number % 2):
            return sent.append(clock.now())
        await asyncio.sleep(2)
        async with queue.slot():
            sent.append(clock.now())

    async def main():
        await asyncio.gather(*(queue.add_async(task, number) for number in range(300)))

    clock.run(main())
    assert busiest_window([(at, 1) for at in sent], 1) == 10


def test_a_parent_in_an_executor_cannot_lend_its_worker_and_is_told_so(make_queue):
    with ThreadPoolExecutor(1) as executor:
        queue = make_queue(1, executor=executor)
        child = queue.wrap(int)
        assert isinstance(queue.add(lambda: child()).exception(PATIENCE), DeadlockError)
        with queue.slot():
            assert child() == 0


def test_a_block_keeps_nothing_of_the_nested_calls_that_are_over(clock):
    class Key:
        pass

    async def main():
        async with TaskQueue(9, clock=clock) as queue, queue.slot():
            async with queue.slot():  # The first block is kept, as it has taken over the cost.
                pass
            borrower = asyncio.create_task(queue.wrap(asyncio.sleep)(9))
            await asyncio.sleep(1)
            async with queue.options(key=(key := Key())).slot():
                seen = weakref.ref(key)
            del key
            await queue.wrap(asyncio.sleep)(0)
            gc.collect()
            assert seen() is None
            await borrower

    clock.run(main())


def test_only_the_first_block_refunds_and_a_wrapped_call_never_does(clock):
    queue, starts = TaskQueue(rate="1/s", clock=clock), []

    async def with_blocks():
        for _ in range(3):
            async with queue.slot():
                starts.append(clock.now())

    async def main():
        await queue.add_async(with_blocks)
        starts.append(await queue.add_async(queue.wrap(in_a_coroutine)))

    async def in_a_coroutine():
        return clock.now()

    clock.run(main())
    assert starts == [0, 1, 2, 4]


def test_a_nested_call_runs_while_the_queue_closes_and_at_exit():
    assert output_of("""
        queue = TaskQueue(1)
        def parent():
            while queue.stats().state != "closed":
                time.sleep(0.001)
            with queue.slot():
                queue.wrap(print)("ran")
        queue.add(parent)
    """) == ["ran"]


def test_a_thread_that_waits_for_a_block_is_freed_when_its_task_is_aborted(make_queue):
    queue, errors = make_queue(), []

    def parent():
        queue.cooldown_for(3600)
        with pytest.raises(CancelledError) as raised, queue.slot():
            pass
        errors.append(raised.value)

    task = queue.add(parent)
    while not queue.size:
        assert not task.done()
    task.abort()
    assert queue.on_idle().result(PATIENCE) is None and len(errors) == 1


def test_two_threads_that_each_need_the_others_key_are_told_so(make_queue):
    queue, both = make_queue(per_key=KeyLimits(1)), threading.Barrier(2)

    def parent(other):
        both.wait(PATIENCE)
        return queue.options(key=other).wrap(int)()

    tasks = [queue.options(key=mine).add(parent, other) for mine, other in ("ab", "ba")]
    assert {type(task.exception(PATIENCE)) for task in tasks} == {DeadlockError, type(None)}
