"""Credit that is spent at one path of a server, and not at the others."""

import asyncio
import itertools
from contextlib import suppress

import pytest

from taskqueue import GaveUp

from .jobs import httpx, run_attached

CAPS = pytest.mark.parametrize("settings", [{}, {"concurrency": 1}, {"concurrency": 8}])


def no_credit():
    return httpx.Response(429, json={"error": {"code": "insufficient_quota"}})


def only_paid_is_spent(now, request):
    return no_credit() if "paid" in request.url.path else 200


async def get(client, path):
    return (await client.get(path)).raise_for_status().status_code


def getting(paths):
    async def job(queue, client):
        tasks = [queue.add_async(get, client, path) for path in paths]
        return await asyncio.gather(*tasks, return_exceptions=True)

    return job


def count_sent(sent, word):
    return sum(word in request.url.path for _, request in sent)


@CAPS
def test_a_job_goes_on_without_an_optional_path_whose_quota_is_spent(settings):
    async def job(queue, client):
        async def fetch(number):
            with suppress(httpx.HTTPError):
                await get(client, f"/paid/{number}")
            return await get(client, f"/free/{number}")

        return [task.result() async for _, task in queue.stream_async(fetch, range(300))]

    results, sent = run_attached(job, only_paid_is_spent, **settings)
    assert results == [200] * 300
    assert count_sent(sent, "paid") < 10


@CAPS
def test_items_of_a_spent_path_fail_unsent_among_others_that_succeed(settings):
    paths = [f"/{'free' if number % 5 else 'paid'}/{number}" for number in range(200)]
    results, sent = run_attached(getting(paths), only_paid_is_spent, **settings)
    assert results.count(200) == 160
    assert isinstance(results[195], GaveUp)
    assert count_sent(sent, "paid") < 5


@CAPS
@pytest.mark.parametrize("status", [401, 402])
def test_a_long_run_of_rejections_at_one_path_spares_the_others(settings, status):
    paths = [f"/{'paid' if number < 200 else 'free'}/{number}" for number in range(300)]

    def answer(now, request):
        return status if "paid" in request.url.path else 200

    results, _ = run_attached(getting(paths), answer, **settings)
    assert isinstance(results[199], GaveUp)
    assert results[200:] == [200] * 100


def test_credit_that_is_spent_at_three_paths_is_spent_at_all():
    paths = ["/" + "".join(name) for name in itertools.permutations("abcde")]
    results, sent = run_attached(getting(paths), lambda now, request: no_credit(), concurrency=1)
    assert len(sent) == 3
    assert all(isinstance(result, GaveUp) for result in results[3:])


@CAPS
def test_an_endless_stream_stops_although_its_tasks_no_longer_get_to_their_second_path(settings):
    def answer(now, request):
        return no_credit() if now > 1 and "first" in request.url.path else 200

    async def job(queue, client):
        async def fetch(number):
            await get(client, f"/first/{number}")
            await get(client, f"/second/{number}")

        with pytest.raises(GaveUp, match="credit"):
            async for number, _ in queue.stream_async(fetch, itertools.count()):
                assert number < 5000

    run_attached(job, answer, **settings)


def test_a_spent_path_is_used_again_once_a_probe_finds_credit():
    async def job(queue, client):
        before = await getting(["/paid/1"])(queue, client)
        meanwhile = await getting(["/free/1", "/paid/2"])(queue, client)
        await asyncio.sleep(20)
        return before + meanwhile + await getting(["/paid/3", "/paid/4"])(queue, client)

    def answer(now, request):
        return only_paid_is_spent(now, request) if now < 10 else 200

    results, _ = run_attached(job, answer)
    assert isinstance(results[2], GaveUp)
    assert [results[1], *results[3:]] == [200] * 3
