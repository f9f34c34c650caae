"""What is particular to `slot()` blocks. They also pass the contract in the tests that use `timeline`."""

import asyncio
import contextlib
import contextvars
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from taskqueue import (
    AdaptiveRate,
    DeadlockError,
    KeyLimits,
    QueueClosed,
    TaskQueue,
    TaskTimeout,
    current,
)
from tests.support.scripts import output_of
from tests.support.tasks import PATIENCE, Boom, Threads


async def block(view, seconds=0):
    async with view.slot():
        await asyncio.sleep(seconds)


def test_a_block_runs_on_its_callers_thread_and_knows_its_attempt(make_queue):
    queue, here = make_queue(1), threading.get_ident()
    with queue.slot():
        assert (threading.get_ident(), current().attempt, queue.pending) == (here, 1, 1)
    assert (queue.pending, queue.stats().succeeded) == (0, 1)
    with pytest.raises(RuntimeError, match="inside a task"):
        current()


def test_blocks_and_tasks_wait_in_one_line(clock):
    async def main():
        async with TaskQueue(1, clock=clock) as queue:

            async def in_block(name, **options):
                async with queue.options(**options).slot():
                    order.append((name, asyncio.current_task().get_name()))

            queue.add_async(asyncio.sleep, 1)
            callers = [asyncio.create_task(in_block("first"), name="mine")]
            await asyncio.sleep(0)
            queue.add(order.append, "task")
            callers.append(asyncio.create_task(in_block("urgent", priority=1), name="also mine"))
            await asyncio.sleep(0)

    order = []
    clock.run(main())
    assert order == [("urgent", "also mine"), ("first", "mine"), "task"]


def test_an_error_is_a_failed_attempt_that_is_never_retried(make_queue, clock, logged):
    rate = AdaptiveRate(1, 9, per=1, errors_per_interval=1)
    queue, error = make_queue(rate=rate, retry=3, cooldown_from=lambda _: 2, clock=clock), Boom()
    with pytest.raises(Boom) as raised, queue.slot():
        raise error
    clock.advance(3)
    stats = queue.stats()
    assert raised.value is error and logged() == []
    assert (stats.started, stats.failed, stats.retried, stats.cooldowns, stats.rate) == (1, 1, 0, 1, 4)


def test_a_block_has_no_result_for_is_failure_to_judge(make_queue):
    queue = make_queue(is_failure=lambda _: True)
    with queue.slot():
        pass
    assert queue.stats().succeeded == 1


@pytest.mark.parametrize("turns", range(5))
def test_a_cancel_at_any_moment_leaves_the_line_and_costs_no_slot(clock, turns):
    async def main():
        queue = TaskQueue(1, clock=clock)
        callers = [asyncio.create_task(block(queue, seconds)) for seconds in (0, 99, 0)]
        for _ in range(turns):
            await asyncio.sleep(0)
        callers[1].cancel()
        await asyncio.wait(callers)
        assert [caller.cancelled() for caller in callers] == [False, True, False]
        assert (queue.pending, queue.size, queue.stats().failed, clock.now()) == (0, 0, 0, 0)

    clock.run(main())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX signals")
def test_ctrl_c_during_the_wait_leaves_the_line():
    assert output_of("""
        queue, gate = TaskQueue(1), threading.Event()
        queue.add(gate.wait)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            with queue.slot():
                print("never")
        except KeyboardInterrupt:
            print(queue.size)
        gate.set()
        with queue.slot():
            print("ran")
    """) == ["0", "ran"]


@pytest.mark.parametrize("limit", ["timeout", "deadline"])
def test_a_time_limit_stops_an_open_block_with_task_timeout(clock, limit):
    async def main():
        queue = TaskQueue(clock=clock, **{limit: 5})
        with pytest.raises(TaskTimeout, match=f"{limit} of 5 s"):
            await block(queue, 99)
        await asyncio.sleep(1)  # The cancel that stopped it is used up.
        assert (clock.now(), queue.pending, queue.stats().failed) == (6, 0, 1)

    clock.run(main())


@pytest.mark.parametrize("limit", ["timeout", "deadline"])
def test_on_a_thread_it_is_signalled_and_raises_as_it_ends(make_queue, clock, limit):
    queue = make_queue(clock=clock, **{limit: 5})
    with pytest.raises(TaskTimeout), queue.slot():
        clock.advance(5)
        assert current().signal.is_set() and queue.pending == 1
    assert (queue.pending, queue.stats().failed, queue.stats().succeeded) == (0, 1, 0)


def test_a_deadline_ends_the_wait(clock):
    async def main():
        queue = TaskQueue(1, clock=clock)
        queue.add_async(asyncio.sleep, 99)
        with pytest.raises(TaskTimeout):
            await block(queue.options(deadline=3))
        assert (clock.now(), queue.size) == (3, 0)

    clock.run(main())


def test_abort_ends_open_and_waiting_blocks_with_queue_closed(clock):
    async def main():
        queue = TaskQueue(1, clock=clock)
        callers = [asyncio.create_task(block(queue, 99)) for _ in range(2)]
        await asyncio.sleep(1)
        queue.abort()
        callers.append(block(queue))
        assert list(map(type, await asyncio.gather(*callers, return_exceptions=True))) == [QueueClosed] * 3
        assert (clock.now(), queue.pending) == (1, 0)

    clock.run(main())


@pytest.mark.parametrize("end", [TaskQueue.abort, lambda queue: queue.shutdown(False, cancel_futures=True)])
def test_a_waiting_thread_hears_of_the_end_too(make_queue, end):
    queue = make_queue(1)
    with ThreadPoolExecutor(1) as other, queue.slot():
        # On a free-threaded build, a new thread would inherit the block and borrow its slot.
        waiter = other.submit(contextvars.Context().run, lambda: queue.slot().__enter__())
        while not queue.size:
            assert not waiter.done()
        end(queue)
        assert isinstance(waiter.exception(PATIENCE), QueueClosed)
    assert queue.pending == 0


def test_shutdown_and_on_idle_wait_for_open_blocks_and_those_in_line(clock):
    async def main():
        queue = TaskQueue(1, max_size=2, clock=clock)
        callers = [asyncio.create_task(block(queue, 5)) for _ in range(3)]
        await asyncio.sleep(0)
        assert (queue.pending, queue.size) == (1, 1)  # The third waits for room.
        await queue.on_idle()
        callers += [asyncio.create_task(block(queue, 5)) for _ in range(2)]
        await asyncio.sleep(0)
        await queue.aclose()
        assert clock.now() == 25 and await asyncio.gather(*callers) == [None] * 5
        with pytest.raises(QueueClosed):
            await block(queue)

    clock.run(main())


def test_a_view_gives_its_key_and_cost(clock):
    async def main():
        queue = TaskQueue(per_key=KeyLimits(rate="10/s"), clock=clock)
        for key, cost in [("a", 10), ("b", 1), ("a", 1)]:
            async with queue.options(key=key, cost=cost).slot():
                starts.append(clock.now())

    starts = []
    clock.run(main())
    assert starts == [0, 0, 1]


def test_an_async_block_cannot_be_entered_twice_either(make_queue):
    async def main():
        async with (slot := queue.slot()):
            with pytest.raises(RuntimeError, match="only once"):
                await slot.__aenter__()
            assert queue.pending == 1

    queue = make_queue(1)
    asyncio.run(main())
    assert queue.pending == 0


def test_what_cannot_work_is_refused_with_the_reason(make_queue):
    queue = make_queue(1)
    with pytest.raises(TypeError, match="no arguments to compute its key"):
        queue.options(key=len).slot()
    with (slot := queue.slot()), pytest.raises(RuntimeError, match="only once"), slot:
        pass
    with queue.slot(), pytest.raises(DeadlockError, match=r"a slot\(\) block would wait for ever"):
        queue.add(int).result()
    assert queue.on_idle().result(PATIENCE) is None


def test_a_plain_with_cannot_block_the_loop_that_holds_the_slot():
    async def main():
        queue = TaskQueue(1)
        holder = asyncio.create_task(block(queue, 0.01))
        await asyncio.sleep(0)
        with pytest.raises(DeadlockError, match="await"), queue.slot():
            pass
        await holder
        assert (queue.pending, queue.size) == (0, 0)

    asyncio.run(main())


@pytest.mark.parametrize("loops", ["asyncio", "uvloop"])
def test_a_loop_that_is_closed_with_no_notice_gives_its_blocks_slots_back(make_queue, loops):
    async def main():
        callers = [asyncio.create_task(block(queue, 99)) for _ in range(3)]
        await asyncio.sleep(0)
        for caller in callers:
            caller._log_destroy_pending = False

    queue = make_queue(1)
    with contextlib.closing(pytest.importorskip(loops).new_event_loop()) as loop:
        loop.run_until_complete(main())
        behind = queue.add(str, "behind")
    assert behind.result(PATIENCE) == "behind" and (queue.pending, queue.size) == (0, 0)


def test_a_block_may_be_left_on_another_thread(make_queue):
    """As a web framework does with a dependency that is a generator."""
    queue, hold = make_queue(1), Threads().hold()
    slot = queue.slot()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(slot.__enter__).result()
        behind = queue.add(hold)
        second.submit(slot.__exit__, None, None, None).result()
    hold.release("ran")
    assert behind.result(PATIENCE) == "ran"


def test_exit_does_not_wait_for_a_daemon_threads_block():
    assert output_of("""
        queue, inside = TaskQueue(2), threading.Event()
        def stay():
            with queue.slot():
                inside.set()
                time.sleep(999)
        threading.Thread(target=stay, daemon=True).start()
        inside.wait()
        queue.add(print, "ran")
    """) == ["ran"]
