import asyncio
import logging
import socket
import threading
import time

import pytest

from taskqueue import TaskQueue
from taskqueue.testing import VirtualClock
from tests.support.tasks import Boom, ThreadHold


def test_it_lets_the_callers_own_coroutines_add_more_at_each_stop(clock):
    async def one_by_one(queue):
        return [await queue.add_async(clock.now) for _ in range(5)]

    async def streamed(queue):
        return [
            task.result()
            async for _, task in queue.stream_async(lambda _: clock.now(), range(5), buffersize=1)
        ]

    async def main():
        jobs = asyncio.gather(*(job(TaskQueue(rate="1/s", clock=clock)) for job in (one_by_one, streamed)))
        await clock.advance_async(60)
        return jobs.result()

    assert asyncio.run(main()) == [[0, 1, 2, 3, 4]] * 2


def test_small_steps_add_up_exactly(timeline):
    t = timeline(rate="1/s")
    t.add_many(2)
    for _ in range(10):
        assert len(t.starts()) <= 1
        t.advance(0.1)
    assert t.starts() == [0, 1]


def test_a_test_that_fails_inside_a_with_block_does_not_hang(clock):
    with pytest.raises(Boom), TaskQueue(rate="1/s", clock=clock) as queue:
        tasks = [queue.add(int) for _ in range(3)]
        clock.advance(1)
        raise Boom
    assert [task.cancelled() for task in tasks] == [False, False, True]


def test_run_makes_sleeps_and_timeouts_virtual(clock):
    async def main():
        await asyncio.sleep(3 * 86400)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 0.5)
        await clock.sleep_async(1)
        return clock.now(), asyncio.get_running_loop().time()

    assert clock.run(main()) == (3 * 86400 + 1.5,) * 2


def test_run_lets_threads_finish_before_it_jumps(clock):
    def on_thread():
        time.sleep(0.01)
        clock.sleep(10)
        with queue.slot(), queue.slot():
            return clock.now()

    async def main():
        ticker = asyncio.create_task(asyncio.sleep(3600))
        await asyncio.to_thread(time.sleep, 0.01)
        return await asyncio.gather(queue.add(clock.now), queue.add(on_thread)), ticker.done()

    queue = TaskQueue(rate="1/min", clock=clock)
    assert clock.run(main()) == ([0, 70], False)


def test_run_waits_for_a_real_socket(clock):
    async def main():
        reader, writer = await asyncio.open_connection(sock=ours)
        threading.Timer(0.02, theirs.send, [b"reply\n"]).start()
        try:
            return await asyncio.wait_for(reader.readline(), 5), clock.now()
        finally:
            writer.close()

    ours, theirs = socket.socketpair()
    with theirs:
        assert clock.run(main()) == (b"reply\n", 0)


def test_run_raises_if_nothing_can_ever_happen_and_cleans_up():
    async def main():
        queue.add_async(asyncio.Event().wait)
        await queue.add_async(int)

    clock = VirtualClock()
    queue = TaskQueue(1, clock=clock)
    with pytest.raises(RuntimeError, match="nothing can ever happen"):
        clock.run(main())
    assert (queue.pending, queue.size, clock.run(asyncio.sleep(1, "again"))) == (0, 0, "again")


def test_advance_async_inside_run_stops_after_what_is_due(clock):
    async def main():
        queue = TaskQueue(rate="1/s", clock=clock)
        tasks = [queue.add(int) for _ in range(5)]
        await clock.advance_async(2)
        done = [task.done() for task in tasks]
        await queue.aclose()
        return done

    assert clock.run(main()) == [True] * 3 + [False] * 2


def test_run_says_what_is_wrong_with_its_call(clock):
    async def main():
        clock.run(asyncio.sleep(0))

    with pytest.raises(TypeError, match=r"clock.run\(main\(\)\)"):
        clock.run(main)
    with pytest.raises(RuntimeError, match="advance_async"):
        asyncio.run(main())


@pytest.mark.parametrize("days", [200, 365, 10_000])
def test_a_sleep_of_many_months_ends(clock, days):
    clock.run(asyncio.sleep(days * 86_400))
    assert clock.now() == pytest.approx(days * 86_400)


def test_a_sleep_for_ever_is_nothing_to_jump_to():
    with pytest.raises(RuntimeError, match="nothing can ever happen"):
        VirtualClock().run(asyncio.sleep(float("inf")))


@pytest.mark.parametrize("is_virtual", [True, False])
def test_a_shutdown_that_may_look_like_a_hang_says_why(clock, is_virtual, monkeypatch, caplog):
    def release_on_warning(record):
        if record.args[:1] == (queue.name,) and record.levelno == logging.WARNING:
            hold.release()
        return True

    queue, hold = TaskQueue(**{"clock": clock} if is_virtual else {}), ThreadHold()
    monkeypatch.setattr("taskqueue._engine.process.EXPLAIN_AFTER", 0.01)
    monkeypatch.setattr(logging.getLogger("taskqueue"), "filters", [release_on_warning])
    queue.add(hold)
    hold.wait()
    queue.abort()
    queue.shutdown()
    assert ("VirtualClock to be advanced" if is_virtual else "waits for 1 running call") in caplog.text
