"""Tasks that first try a call which never works, and then fall back on another call to the same server."""

import asyncio
from contextlib import suppress

import pytest

from .jobs import httpx, now, run_attached
from .test_sick_servers import number_of

ITEMS = 200
# The method and the path of the call that never works.
FIRST_CHOICES = {
    "another path": ("GET", "/extras/{}"),
    "another method": ("HEAD", "/items/{}"),
    "another query": ("GET", "/items/{}?full=1"),
}


def is_first_choice(request):
    return request.method == "HEAD" or request.url.query or "extras" in request.url.path


def times_of_success(answer, first_choice, **settings):
    method, path = FIRST_CHOICES[first_choice]

    async def job(queue, client):
        async def fetch(number):
            with suppress(httpx.HTTPError):
                await client.request(method, path.format(number))
            (await client.get(f"/items/{number}")).raise_for_status()
            return now()

        return [task.result() async for _, task in queue.stream_async(fetch, range(ITEMS))]

    times, _ = run_attached(job, answer, **settings)
    return times


@pytest.mark.parametrize("failure", [500, 503, 429, httpx.ReadTimeout], ids=str)
@pytest.mark.parametrize("first_choice", FIRST_CHOICES)
@pytest.mark.parametrize("settings", [{}, {"concurrency": 8}], ids=str)
def test_it_costs_one_patience_and_no_item(settings, first_choice, failure):
    def answer(at, request):
        return failure if is_first_choice(request) else 200

    times = times_of_success(answer, first_choice, **settings)

    pool_of_eight = ITEMS / 8 * 62  # The seconds that it would spend on eight retries of each.
    assert len(times) == ITEMS
    assert max(times) < 1000 + pool_of_eight


@pytest.mark.parametrize("first_choice", FIRST_CHOICES)
@pytest.mark.parametrize("settings", [{}, {"concurrency": 8}], ids=str)
def test_the_fallbacks_still_outlast_an_outage(settings, first_choice):
    outage = []

    def answer(at, request):
        if number_of(request) == 60 and not is_first_choice(request):
            outage.append(at)
        is_down = outage and at < outage[0] + 600
        return 500 if is_down or is_first_choice(request) else 200

    assert len(times_of_success(answer, first_choice, **settings)) == ITEMS


def test_posts_that_cannot_be_repeated_are_kept_back_although_their_path_has_never_worked():
    def answer(at, request):
        return 500 if request.method == "POST" and at < 300 else 200

    async def job(queue, client):
        async def order(number):
            return (await client.post(f"/orders/{number}")).raise_for_status()

        tasks = [queue.add_async(order, number) for number in range(1000)]
        await asyncio.sleep(5)
        await client.get("/health")
        return await asyncio.gather(*tasks, return_exceptions=True)

    results, _ = run_attached(job, answer)

    assert sum(isinstance(it, httpx.Response) for it in results) > 900
