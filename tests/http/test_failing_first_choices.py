"""Tasks that first try a call which never works, and then fall back on another call to the same server."""

import asyncio
from contextlib import suppress

import pytest

from .jobs import httpx, now, run_attached
from .test_sick_servers import number_of

ITEMS = 200
# The methods and the paths of the calls that never work.
FIRST_CHOICES = {
    "another path": [("GET", "/extras/{}")],
    "another method": [("HEAD", "/items/{}")],
    "another query": [("GET", "/items/{}?full=1")],
    "two queries": [("GET", "/items/{}?full=1"), ("GET", "/items/{}?half=1")],
}


def is_first_choice(request):
    return request.method == "HEAD" or request.url.query or "extras" in request.url.path


def times_of_success(answer, first_choice, **settings):
    async def job(queue, client):
        async def fetch(number):
            for method, path in FIRST_CHOICES[first_choice]:
                with suppress(httpx.HTTPError):
                    await client.request(method, path.format(number))
            (await client.get(f"/items/{number}")).raise_for_status()
            return now()

        return [task.result() async for _, task in queue.stream_async(fetch, range(ITEMS))]

    times, _ = run_attached(job, answer, **settings)
    return times


@pytest.mark.parametrize(
    ("first_choice", "failure"),
    [
        *((first_choice, 500) for first_choice in FIRST_CHOICES),
        ("another path", 429),
        ("another method", httpx.ReadTimeout),
        ("another query", 503),
    ],
    ids=str,
)
@pytest.mark.parametrize("settings", [{}, {"concurrency": 8}], ids=str)
def test_it_costs_one_patience_and_no_item(settings, first_choice, failure):
    def answer(at, request):
        return failure if is_first_choice(request) else 200

    times = times_of_success(answer, first_choice, **settings)

    # That is how long a pool of eight would spend on eight retries of each call.
    pool_seconds = ITEMS * len(FIRST_CHOICES[first_choice]) / 8 * 62
    assert len(times) == ITEMS
    assert max(times) < 1000 + pool_seconds


@pytest.mark.parametrize("status", [429, 503])
def test_a_first_choice_that_always_names_a_wait_costs_no_item(status):
    def answer(at, request):
        return httpx.Response(status, headers={"retry-after": "10"}) if is_first_choice(request) else 200

    assert len(times_of_success(answer, "another path")) == ITEMS


@pytest.mark.parametrize("settings", [{}, {"concurrency": 8}], ids=str)
def test_the_fallbacks_still_outlast_an_outage(settings):
    outage = []

    def answer(at, request):
        if number_of(request) == 60 and not is_first_choice(request):
            outage.append(at)
        is_down = outage and at < outage[0] + 600
        return 500 if is_down or is_first_choice(request) else 200

    assert len(times_of_success(answer, "another query", **settings)) == ITEMS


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


@pytest.mark.parametrize("settings", [{}, {"concurrency": 8}], ids=str)
def test_a_retry_loop_of_the_task_does_not_start_afresh_on_a_bad_item(settings):
    async def job(queue, client):
        async def fetch(number):
            for _ in range(5):
                with suppress(httpx.HTTPError):
                    return (await client.get(f"/items/{number}")).raise_for_status()

        return [task.result() async for _, task in queue.stream_async(fetch, range(400))], now()

    def answer(at, request):
        return 200 if number_of(request) % 20 else 500

    (responses, end), _ = run_attached(job, answer, **settings)

    assert sum(map(bool, responses)) == 380
    assert end < 900


def test_each_round_of_a_tasks_own_retry_loop_begins_with_short_waits():
    rounds = []

    async def job(queue, client):
        async def fetch():
            for _ in range(3):
                rounds.append([])
                with suppress(httpx.HTTPError):
                    await client.get("/items/1")

        await queue.add_async(fetch)

    def answer(at, request):
        rounds[-1].append(at)
        return 500

    run_attached(job, answer)

    assert [tries[1] - tries[0] < 1 for tries in rounds] == [True] * 3
