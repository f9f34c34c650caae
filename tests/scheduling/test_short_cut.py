"""The scheduler's short cuts change no outcome."""

import asyncio
import dataclasses
import random

import pytest

from taskqueue import AdaptiveRate, AutoRate, Rate, TaskQueue, current, http_queue
from taskqueue._scheduling.jobs import Jobs
from taskqueue._scheduling.requests import Requests
from taskqueue._scheduling.scheduler import Scheduler
from taskqueue.testing import VirtualClock
from tests.support.tasks import Boom


def play(seed):
    """Everything that a user can see of a random program, in order."""
    draw, clock, seen = random.Random(seed), VirtualClock(), []
    rate = draw.choice(
        [None, None, "1000/s", Rate(3, 2, evenly_spaced=False), AutoRate(), AdaptiveRate(1, 9, 1)]
    )
    queue = TaskQueue(
        draw.randint(1, 3), rate=rate, retry=1, max_size=draw.choice([None, None, 9]), clock=clock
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


def play_requests(seed):
    """The same for an attached client, inside tasks and outside them."""
    httpx = pytest.importorskip("httpx")
    draw, clock, seen = random.Random(seed), VirtualClock(), []
    random.seed(seed)
    settings = draw.choice([{}, {}, {"concurrency": 3}, {"rate": None}, {"rate": "50/s"}])
    queue = http_queue(clock=clock, **settings)
    tokens = {"limit": "1000", "remaining": "100", "reset": "2s"}
    stated = draw.choice([{}, {}, {f"x-ratelimit-{name}-tokens": value for name, value in tokens.items()}])
    odd_replies = [
        httpx.Response(404),
        httpx.Response(401),
        httpx.Response(500),
        httpx.Response(429, headers={"Retry-After": "1"}),
        httpx.Response(200, headers={"X-RateLimit-Remaining": "2", "X-RateLimit-Reset": "3"}),
    ]

    async def answer(request):
        stats = [queue.stats(), queue.stats(key=request.url.host)]
        seen.append((str(request.url), clock.now(), stats))
        await asyncio.sleep(draw.choice([0.01, 0.1, 1]))
        return draw.choice(odd_replies) if draw.random() < 0.05 else httpx.Response(200, headers=stated)

    async def fetch(client, number):
        url = f"https://{draw.choice('aab')}.example/{draw.choice(['users', 'posts'])}/{number}"
        headers = {"Authorization": draw.choice("xxy")}
        return [(await client.get(url, headers=headers)).status_code for _ in range(draw.randint(1, 2))]

    async def main():
        client = queue.attach(httpx.AsyncClient(transport=httpx.MockTransport(answer)))
        callers = []
        for number in range(60):
            view = draw.choice(
                [None, queue, queue, queue.options(deadline=5), queue.options(cost={"tokens": 400})]
            )
            call = fetch(client, number) if view is None else view.add_async(fetch, client, number)
            callers.append(asyncio.ensure_future(call))
            await asyncio.sleep(draw.choice([0, 0.1, 0.3, 0.3]))
            if draw.random() < 0.05:
                draw.choice(callers).cancel()
        seen.extend(map(repr, await asyncio.gather(*callers, return_exceptions=True)))
        await queue.aclose()

    clock.run(main())
    return [*seen, clock.now(), queue.stats()]


@pytest.mark.parametrize("first_seed", range(0, 120, 40))
@pytest.mark.parametrize(
    ("program", "owner", "ending"), [(play, Jobs, "finish"), (play_requests, Requests, "record")]
)
def test_a_random_program_goes_the_same_with_and_without_it(monkeypatch, first_seed, program, owner, ending):
    def counted(*args):
        long_ways.append(1)
        return end(*args)

    seeds, end, long_ways = range(first_seed, first_seed + 40), getattr(owner, ending), []
    monkeypatch.setattr(owner, ending, counted)
    with_it, times_with_it = [program(seed) for seed in seeds], len(long_ways)
    monkeypatch.setattr(Scheduler, "_plan_short_cuts", lambda *_: None)
    for seed, seen in zip(seeds, with_it, strict=True):
        assert program(seed) == seen, f"seed {seed}"
    assert len(long_ways) - 2 * times_with_it > 50, "the short cut was hardly taken"
