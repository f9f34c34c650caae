"""Servers that refuse most calls. Some do so at any rate, and others have a limit that is very low."""

import asyncio
import math
import random
import statistics
from collections import Counter
from functools import partial

import pytest

from tests.benchmarks.limiters import FixedWindow, SlidingWindow, TokenBucket

from .jobs import httpx, run_attached
from .test_sick_servers import failed, fetch_all, items, number_of


def told_to_wait(seconds):
    return httpx.Response(429, headers={"Retry-After": str(math.ceil(seconds))})


def failing_first(tries, reply):
    """Fails so many tries of each item."""
    sent = Counter()

    def answer(at, request):
        sent[request.url] += 1
        return 200 if sent[request.url] > tries else reply()

    return answer


@pytest.mark.parametrize("tries", [1, 2, 3])
@pytest.mark.parametrize("reply", [429, 503, 500, httpx.ConnectError], ids=str)
def test_a_server_that_fails_the_first_tries_of_every_item_has_no_limit(tries, reply):
    (errors, seconds), sent = run_attached(fetch_all(items(400)), failing_first(tries, lambda: reply))
    assert not failed(errors)
    assert len(sent) == 400 * (tries + 1)
    assert seconds < 15 * tries


def test_a_server_that_fails_all_first_tries_has_no_limit_although_its_first_call_comes_alone():
    async def job(queue, client):
        await queue.add_async(client.get, "/list")
        return await fetch_all(items(100))(queue, client)

    (errors, seconds), _ = run_attached(job, failing_first(2, lambda: 429))
    assert not failed(errors)
    assert seconds < 60


def test_items_that_are_each_told_to_wait_three_times_are_all_served():
    answer = failing_first(3, lambda: told_to_wait(1))
    (errors, seconds), _ = run_attached(fetch_all(items(400)), answer, latency=0.2)
    assert not failed(errors)
    assert seconds < 250


def test_an_outage_holds_a_server_that_fails_the_first_tries_of_every_item():
    when_up = failing_first(2, lambda: 503)

    def answer(at, request):
        return 503 if 10 < at < 310 else when_up(at, request)

    (errors, _), sent = run_attached(fetch_all(items(2000)), answer, concurrency=32)
    assert not failed(errors)
    assert sum(10 < at < 310 for at, _ in sent) < 200


def test_posts_that_cannot_be_repeated_are_held_even_if_all_before_them_needed_a_retry():
    at_first = failing_first(1, lambda: 429)

    def answer(at, request):
        return 500 if number_of(request) >= 10 and at < 30 else at_first(at, request)

    async def job(queue, client):
        async def post(url):
            return (await client.post(url)).status_code

        return [task.result() async for _, task in queue.stream_async(post, items(300))]

    statuses, _ = run_attached(job, answer, concurrency=1)
    assert 0 < statuses.count(500) < 25


def seconds_if_half_are_refused_twice(seed):
    refused = set(random.Random(seed).sample(range(400), 200))
    at_first = failing_first(2, lambda: 429)

    def answer(at, request):
        return at_first(at, request) if number_of(request) in refused else 200

    (errors, seconds), _ = run_attached(fetch_all(items(400)), answer, latency=0.2)
    assert not failed(errors)
    return seconds


def test_slowdowns_that_lower_the_throughput_and_not_the_refusals_are_undone():
    assert statistics.mean(map(seconds_if_half_are_refused_twice, range(8))) < 120


@pytest.mark.parametrize("names_wait", [False, True])
@pytest.mark.parametrize("burst", [1, 5])
@pytest.mark.parametrize("gap", [10, 60])
def test_a_limit_of_a_few_calls_a_minute_is_not_taken_for_noise(gap, burst, names_wait):
    bucket = TokenBucket(1 / gap, burst)

    async def answer(at, request):
        wait = bucket.take(at)
        await asyncio.sleep(0.2)
        return 200 if not wait else told_to_wait(wait) if names_wait else 429

    (errors, seconds), sent = run_attached(fetch_all(items(150)), answer)
    assert not failed(errors)
    assert len(sent) < 260
    assert seconds < 1.3 * 150 * gap


def limited_by(limiter):
    return lambda at, request: told_to_wait(wait) if (wait := limiter.take(at)) else 200


@pytest.mark.parametrize("latency", [0.2, 1])
@pytest.mark.parametrize("count", [10, 15])
def test_a_sliding_window_of_a_minute_is_not_taken_for_noise(count, latency):
    (errors, _), sent = run_attached(fetch_all(items(200)), limited_by(SlidingWindow(count, 60)), latency)
    assert not failed(errors)
    assert len(sent) < 300


@pytest.mark.parametrize("limiter", [partial(TokenBucket, 1 / 6, 30), partial(FixedWindow, 3, 60, 7)])
@pytest.mark.parametrize("latency", [0.2, 1])
def test_a_slowdown_that_was_undone_comes_back_if_the_throughput_does_not_rise(limiter, latency):
    (errors, _), sent = run_attached(fetch_all(items(200)), limited_by(limiter()), latency)
    assert not failed(errors)
    assert len(sent) < 700


@pytest.mark.parametrize("listings", [1, 2])
def test_an_outage_of_the_first_calls_does_not_hide_the_next_outage(listings):
    async def job(queue, client):
        await asyncio.gather(*(queue.add_async(client.get, f"/lists/{n}") for n in range(listings)))
        return await fetch_all(items(1000))(queue, client)

    def answer(at, request):
        return 503 if at < (40 if "lists" in request.url.path else 340) else 200

    (errors, _), sent = run_attached(job, answer)
    assert not failed(errors)
    assert len(sent) < 1200


def test_a_plain_loop_learns_a_limit_although_its_first_call_has_failed_by_chance():
    replies = [503]
    limited = limited_by(TokenBucket(10, 1))

    async def job(queue, client):
        return [(await client.get(url)).status_code for url in items(300)]

    statuses, sent = run_attached(job, lambda at, request: replies.pop() if replies else limited(at, request))
    assert statuses == [200] * 300
    assert len(sent) < 330


def test_a_plain_loop_learns_a_limit_although_each_of_its_calls_is_refused_alike():
    bucket = TokenBucket(0.5, 5)

    async def job(queue, client):
        return [(await client.get(url)).status_code for url in items(200)]

    statuses, sent = run_attached(job, lambda at, request: 429 if bucket.take(at) else 200)
    assert statuses == [200] * 200
    assert len(sent) < 260


def test_waits_that_the_polls_of_many_jobs_are_told_leave_no_limit_behind():
    began = {}

    def answer(at, request):
        is_ready = at > began.setdefault(number_of(request), at) + 20
        return 200 if is_ready or request.method == "POST" else told_to_wait(5)

    async def job(queue, client):
        async def run(url):
            await client.post(url)
            return (await client.get(url.replace("items", "status"))).status_code

        return [task.result() async for _, task in queue.stream_async(run, items(400))]

    statuses, sent = run_attached(job, answer, latency=0.2, concurrency=8)
    assert statuses == [200] * 400
    assert sent[-1][0] < 3000
