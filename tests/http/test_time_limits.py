"""A time limit must not run out on a wait that is the queue's own doing."""

import asyncio
import random
import statistics

import pytest

from tests.benchmarks.limiters import TokenBucket

from .jobs import httpx, now, run_attached


async def count_failures(queue, fn, count):
    return sum([bool(task.exception()) async for _, task in queue.stream_async(fn, range(count))])


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("concurrency", ["auto", 32])
def test_the_wait_for_a_found_limit_uses_up_no_tasks_timeout(method, concurrency):
    async def job(queue, client):
        return await count_failures(queue, lambda _: client.request(method, "/items"), 300)

    assert run_attached(job, latency=5, timeout=6, concurrency=concurrency)[0] == 0


def test_the_rest_of_that_timeout_runs_once_the_request_is_sent():
    ran_for = []

    async def job(queue, client):
        async def work(_):
            await asyncio.sleep(1)
            await client.post("/items")
            sent_at = now() - 5
            try:
                await asyncio.sleep(100)
            finally:
                ran_for.append(now() - sent_at)

        return await count_failures(queue, work, 20)

    assert run_attached(job, latency=5, timeout=10)[0] == 20
    assert ran_for == pytest.approx([9] * 20)


def test_the_wait_for_a_retry_of_its_own_request_does_use_it_up():
    async def job(queue, client):
        return await count_failures(queue, lambda _: client.get("/items"), 1), now()

    refusal = httpx.Response(429, headers={"Retry-After": "600"})
    assert run_attached(job, lambda *_: refusal, timeout=5)[0] == (1, pytest.approx(5))


def test_requests_wait_for_only_part_of_a_call_so_a_tasks_own_time_limit_holds():
    async def job(queue, client):
        return await count_failures(queue, lambda _: asyncio.wait_for(client.get("/items"), 30), 1000)

    assert run_attached(job, lambda *_: asyncio.sleep(random.uniform(5, 20), 200))[0] == 0


@pytest.mark.parametrize("slow", [20, 50])
def test_slow_requests_that_wait_hold_back_no_task_of_another_function(slow):
    async def job(queue, client):
        for _ in range(slow):
            queue.add_async(lambda: client.post("/reports"))
        await asyncio.sleep(1)
        await count_failures(queue, lambda _: client.get("https://other.example"), 100)
        return now()

    assert (
        run_attached(job, lambda _, request: asyncio.sleep(60 if request.method == "POST" else 0.1, 200))[0]
        < 5
    )


def test_a_task_does_time_out_behind_calls_that_never_end():
    async def job(queue, client):
        hung = [asyncio.create_task(client.post("/items")) for _ in range(8)]
        await asyncio.sleep(1)
        failures = await count_failures(queue, lambda _: client.post("/items"), 3)
        for call in hung:
            call.cancel()
        return failures, now()

    (failures, seconds), _ = run_attached(job, latency=3600, timeout=10)
    assert failures == 3 and seconds < 30


def test_the_wait_of_a_later_request_uses_up_no_timeout():
    async def job(queue, client):
        async def work(_):
            await client.get("/items")
            await client.post("/items")

        return await count_failures(queue, work, 200)

    assert run_attached(job, latency=3, timeout=7)[0] == 0


def test_the_waits_of_its_requests_for_a_given_rate_do_count():
    async def job(queue, client):
        return await count_failures(queue, lambda _: asyncio.gather(*map(client.get, "abcdefgh")), 1), now()

    assert run_attached(job, rate="1/s", timeout=3)[0] == (1, pytest.approx(3))


def served_within(seconds, limit, method, per_second, answer):
    """Whether each request of half a minute's steady traffic was answered well in time."""

    async def job(queue, client):
        async def handle(number):
            await asyncio.sleep(number / per_second)
            if limit == "wait_for":
                return await asyncio.wait_for(client.request(method, "/items"), seconds)
            return await queue.options(deadline=seconds).add_async(client.request, method, "/items")

        return await asyncio.gather(*map(handle, range(30 * per_second)), return_exceptions=True)

    return [getattr(it, "status_code", None) == 200 for it in run_attached(job, answer)[0]]


@pytest.mark.parametrize("limit", ["deadline", "wait_for"])
@pytest.mark.parametrize(
    ("method", "per_second", "least_served"), [("POST", 10, 0.9), ("GET", 100, 0.8)], ids=["POST", "GET"]
)
def test_a_service_with_a_time_limit_finds_the_slots_that_its_traffic_needs(
    limit, method, per_second, least_served
):
    served = served_within(
        2, limit, method, per_second, lambda *_: asyncio.sleep(random.uniform(0.8, 1.2), 200)
    )
    assert statistics.mean(served) >= least_served
    assert all(served[-5 * per_second :])


@pytest.mark.parametrize(("limit", "least_used"), [("deadline", 0.9), ("wait_for", 0.5)])
def test_a_service_with_a_time_limit_keeps_using_a_server_that_it_overloads(limit, least_used):
    bucket = TokenBucket(5, 5)
    served = served_within(
        3, limit, "GET", 20, lambda at, _: 429 if bucket.take(at) else asyncio.sleep(1, 200)
    )
    assert sum(served) >= least_used * 5 * 30


def test_posts_with_a_deadline_do_not_pile_up_in_the_queue_of_a_small_server():
    workers = asyncio.Semaphore(2)

    async def answer(*_):
        async with workers:
            return await asyncio.sleep(1, 200)

    async def timing_out(*_):
        try:
            return await asyncio.wait_for(answer(), 5)
        except asyncio.TimeoutError:
            return httpx.ReadTimeout

    async def job(queue, client):
        return await count_failures(queue, lambda _: client.post("/items"), 60)

    assert run_attached(job, timing_out, deadline=50)[0] == 0


def test_a_wait_that_was_named_to_another_task_uses_up_no_timeout():
    def answer(at, _):
        return httpx.Response(429, headers={"Retry-After": "20"}) if at < 1 else 200

    async def job(queue, client):
        first = asyncio.create_task(client.get("/first"))
        await asyncio.sleep(1)
        return await asyncio.gather(count_failures(queue, lambda _: client.get("/items"), 20), first)

    assert run_attached(job, answer, timeout=5)[0][0] == 0
