"""A start takes no more work behind a long backlog than behind a short one. Calls are counted, not timed."""

import asyncio
import cProfile

import pytest

from taskqueue import KeyLimits, TaskQueue, http_queue
from taskqueue.testing import VirtualClock

LIMITS = {
    "rate": {"rate": "10/s"},
    "key rate": {"per_key": KeyLimits(rate="10/s")},
    "key cap": {"per_key": KeyLimits(concurrency=2)},
    "key cap and rate": {"rate": "10/s", "per_key": KeyLimits(concurrency=1)},
    "key rate and rate": {"rate": "15/s", "per_key": KeyLimits(rate="10/s")},
}


def calls_for_each_item(job, count):
    clock = VirtualClock()
    with cProfile.Profile() as profile:
        clock.run(job(clock, count))
    return sum(entry.callcount for entry in profile.getstats()) / count


def growth_of(job):
    calls_for_each_item(job, 2)  # The first run also imports.
    return calls_for_each_item(job, 400) / calls_for_each_item(job, 100)


@pytest.mark.parametrize("make", [TaskQueue, http_queue])
@pytest.mark.parametrize("limits", LIMITS)
def test_tasks_with_keys(make, limits):
    async def job(clock, count):
        async with make(8, clock=clock, **LIMITS[limits]) as queue:
            views = [queue.options(key=index % 2) for index in range(count)]
            await asyncio.gather(*(view.add_async(asyncio.sleep, 0.15) for view in views))

    assert growth_of(job) < 1.2


@pytest.mark.parametrize("limits", LIMITS)
def test_attached_requests(limits):
    httpx = pytest.importorskip("httpx")

    async def answer(request):
        await asyncio.sleep(0.15)
        return httpx.Response(200)

    async def job(clock, count):
        client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
        async with client, http_queue(8, clock=clock, **LIMITS[limits]) as queue:
            queue.attach(client)
            await asyncio.gather(*(client.get(f"http://host-{index % 2}.test/") for index in range(count)))

    assert growth_of(job) < 1.2
