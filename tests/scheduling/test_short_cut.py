"""The scheduler's short cuts change no outcome."""

import asyncio
import dataclasses
import random

import pytest

from taskqueue import AdaptiveRate, AutoRate, Backoff, Rate, Retry, TaskQueue, current
from taskqueue._scheduling import short_cut
from taskqueue._scheduling.scheduler import Scheduler
from taskqueue.testing import VirtualClock
from tests.support.tasks import Boom


def play(seed):
    """Everything that a user can see of a random program, in order."""
    draw, clock, seen = random.Random(seed), VirtualClock(), []
    rate = draw.choice(
        [None, None, "1000/s", Rate(3, 2, evenly_spaced=False), AutoRate(), AdaptiveRate(1, 9, 1)]
    )
    retry = draw.choice([1, Retry(1, backoff=Backoff.fixed(3))])
    queue = TaskQueue(
        draw.randint(1, 3), rate=rate, retry=retry, max_size=draw.choice([None, None, 9]), clock=clock
    )
    views = [queue] * 6 + [queue.options(priority=1), queue.options(retry=0)]
    rare = [queue.options(key="k"), queue.options(timeout=2), queue.options(deadline=5)]

    async def work(number, seconds, failures):
        seen.append(("start", number, clock.now(), dataclasses.astuple(queue.stats())))
        await asyncio.sleep(seconds)
        if current().attempt <= failures:
            raise Boom
        return number

    async def as_task(view, *args):
        return await (await view.put_async(work, *args))

    async def as_block(view, *args):
        async with view.slot():
            return await work(*args)

    async def main():
        callers, way = [], draw.choice([as_task, as_block, None])
        for number in range(60):
            view = draw.choice(rare if draw.random() < 0.02 else views)
            call = (way or draw.choice([as_task, as_block]))(
                view, number, draw.randint(0, 3), draw.choice([0, 0, 0, 1, 2])
            )
            callers.append(asyncio.create_task(call))
            await asyncio.sleep(draw.choice([0, 0, 0.3]))
            roll = draw.random()
            if roll < 0.1:
                draw.choice(callers).cancel()
            elif roll < 0.15:
                queue.concurrency = draw.randint(1, 3)
            elif roll < 0.25:
                draw.choice([queue.pause, queue.resume, queue.resume])()
        queue.resume()
        seen.extend(map(repr, await asyncio.gather(*callers, return_exceptions=True)))
        await queue.aclose()

    clock.run(main())
    return [*seen, clock.now(), queue.stats()]


@pytest.mark.parametrize("first_seed", range(0, 120, 40))
def test_a_random_program_goes_the_same_with_and_without_them(monkeypatch, first_seed):
    def counted(*args):
        long_ways.append(1)
        return finish(*args)

    seeds = range(first_seed, first_seed + 40)
    finish = Scheduler.finish
    long_ways = []
    monkeypatch.setattr(Scheduler, "finish", counted)
    with_them = [play(seed) for seed in seeds]
    times_with_them = len(long_ways)
    monkeypatch.setattr(short_cut, "add", Scheduler.add)
    monkeypatch.setattr(short_cut, "succeed", counted)
    monkeypatch.setattr(Scheduler, "reply", lambda *_: None)
    monkeypatch.setattr(Scheduler, "_may_start_at_once", lambda *_: False)
    for seed, seen in zip(seeds, with_them, strict=True):
        assert play(seed) == seen, f"seed {seed}"
    assert len(long_ways) - 2 * times_with_them > 50, "the short cut was hardly taken"


def test_the_last_job_in_line_gets_its_slot_while_another_backs_off():
    clock = VirtualClock()
    errors = [Boom()]

    async def work(seconds):
        await asyncio.sleep(seconds)
        if errors:
            raise errors.pop()

    async def main():
        async with TaskQueue(1, retry=Retry(1, backoff=Backoff.fixed(5)), clock=clock) as queue:
            await asyncio.gather(*(queue.add_async(work, 0.1) for _ in range(4)))

    clock.run(main())
    assert clock.now() == pytest.approx(5.2)
