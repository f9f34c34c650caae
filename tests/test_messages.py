"""An error of the queue's own says what happened, to which task, and what to do."""

import asyncio

import pytest

from taskqueue import GaveUp, QueueClosed, QueueFull, TaskQueue, TaskTimeout, http_queue


async def upload():
    await asyncio.sleep(60)


def test_a_task_that_is_not_taken_is_named(make_queue):
    queue = make_queue(max_size=1)
    queue.pause()
    queue.add(int)
    with pytest.raises(QueueFull, match=r"did not take 'upload'.*put\(\)"):
        queue.add(upload)
    queue.shutdown()
    with pytest.raises(QueueClosed, match=r"did not take 'upload', as it was shut down.*`with` block"):
        queue.add(upload)
    with pytest.raises(QueueClosed, match=r"did not take a slot\(\) block"), queue.slot():
        pass


@pytest.mark.parametrize("limit", ["timeout", "deadline"])
def test_a_time_limit_names_the_task_and_the_setting(clock, limit):
    async def main():
        async with TaskQueue(clock=clock, **{limit: 5}) as queue:
            await queue.add_async(upload)

    with pytest.raises(TaskTimeout, match=rf"^'upload' .* {limit} of 5 s.*raise {limit}="):
        clock.run(main())


def test_giving_up_names_the_task_the_host_and_the_way_out(clock):
    httpx = pytest.importorskip("httpx")
    transport = httpx.MockTransport(lambda _: httpx.Response(429, headers={"Retry-After": "7200"}))

    async def main():
        async with httpx.AsyncClient(transport=transport) as client, http_queue(clock=clock) as queue:
            get = queue.attach(client).get
            for _ in range(2):
                await queue.add_async(get, "https://api.example/secret")

    said = (
        r"^a request of 'AsyncClient.get' was not sent again: gave up on api.example, .*raise max_cooldown=$"
    )
    with pytest.raises(GaveUp, match=said):
        clock.run(main())
