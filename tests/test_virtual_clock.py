import asyncio

import pytest

from taskqueue import TaskQueue
from tests.support.tasks import Boom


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
