"""Any bound of the user's can keep untried items out while calls fail. No good item is lost for that."""

import asyncio
import random
from contextlib import suppress

import pytest

from taskqueue import AutoConcurrency, GaveUp, KeyLimits, TaskQueue, http_queue
from taskqueue.local import SharedConcurrency

from .jobs import httpx, now, run_attached
from .test_sick_servers import failed, fetch_all, items, number_of

ITEMS = 60
# The arguments of the queue, and those of the stream.
BOUNDS = {
    "a cap": ({"concurrency": 2}, {}),
    "a ceiling": ({"concurrency": AutoConcurrency(max=2)}, {}),
    "a ceiling for the key": ({"per_key": KeyLimits(AutoConcurrency(max=2))}, {}),
    "max_size": ({"max_size": 3}, {}),
    "buffersize": ({}, {"buffersize": 3}),
    "buffersize and order": ({}, {"buffersize": 3, "ordered": True}),
    "a budget": ({"budget": {"calls": 100_000}}, {}),
}


def errors_under(bound, answer, requests_of=lambda url: [url]):
    settings, options = BOUNDS[bound]

    async def job(queue, client):
        async def fetch(url):
            for response in await asyncio.gather(*map(client.get, requests_of(url))):
                response.raise_for_status()

        stream = queue.options(key="api.example").stream_async(fetch, items(ITEMS), **options)
        with suppress(GaveUp):  # Bad items that are left at the end look like an outage.
            async for url, task in stream:
                errors[url] = task.exception()

    unread = LookupError("the stream ended before this item")
    errors = dict.fromkeys(items(ITEMS), unread)
    run_attached(job, answer, **settings)
    return errors


@pytest.mark.parametrize("status", [500, 503])
@pytest.mark.parametrize("bad", [range(5), range(20, 26)], ids=str)
@pytest.mark.parametrize("bound", BOUNDS)
def test_a_run_of_bad_items_is_got_past(bound, bad, status):
    errors = errors_under(bound, lambda at, request: status if number_of(request) in bad else 200)
    assert failed(errors) == {f"/items/{number}" for number in bad}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("cap", [16, 32])
def test_a_server_is_not_given_up_while_an_item_from_beyond_a_run_is_being_served(cap, seed):
    durations = random.Random(seed)
    served = []

    async def answer(at, request):
        if number_of(request) in range(89, 189):
            return await asyncio.sleep(0.02, 502)
        await asyncio.sleep(20 * durations.uniform(0.5, 1.5))
        served.append(request)
        return 200

    with suppress(GaveUp):  # Bad items that are left at the end look like an outage.
        run_attached(fetch_all(items(350)), answer, concurrency=cap)
    assert len(served) == 250


def test_a_run_of_bad_items_that_also_make_good_requests_is_got_past():
    def answer(at, request):
        return 500 if number_of(request) in range(20, 26) and not request.url.query else 200

    errors = errors_under("buffersize", answer, lambda url: [f"{url}?a", url, f"{url}?b"])
    assert failed(errors) == {f"/items/{number}" for number in range(20, 26)}


@pytest.mark.parametrize("bound", BOUNDS)
def test_a_long_outage_is_outlasted(bound):
    def answer(at, request):
        return 500 if number_of(request) >= 15 and at < 400 else 200

    assert failed(errors_under(bound, answer)) == set()


@pytest.mark.parametrize("bound", BOUNDS)
def test_a_server_that_stays_down_is_still_given_up(bound):
    times = []

    def answer(at, request):
        times.append(at)
        return 500 if at > 0.3 else 200

    errors = errors_under(bound, answer)
    assert any(isinstance(error, GaveUp) for error in errors.values())
    assert 900 < times[-1] < 1100


def test_tasks_that_always_fail_do_not_use_up_a_low_rate():
    """The queue sees no request here, so each task is one call."""

    async def job(queue, client):
        async def call(number):
            request = httpx.Request("GET", f"https://api.example/items/{number}")
            httpx.Response(500 if number in range(20, 30) else 200, request=request).raise_for_status()
            return now()

        return [
            task.result() async for _, task in queue.stream_async(call, range(120)) if not task.exception()
        ]

    times, _ = run_attached(job, rate="4/min")
    assert len(times) == 110
    assert max(times) < 15 * (110 + 9 * 10)  # That is what a pool would spend on nine tries of each.


def test_a_bad_item_in_the_last_slot_of_a_shared_cap_costs_no_good_ones(tmp_path):
    def answer(request):
        return httpx.Response(500 if number_of(request) == 2 else 200)

    def fetch(url):
        client.get(url).raise_for_status()

    client = httpx.Client(transport=httpx.MockTransport(answer), base_url="https://api.example")
    cap = SharedConcurrency(2, name="api", path=tmp_path / "limits.db")
    with TaskQueue(cap) as other, other.slot(), http_queue(cap, patience=1) as queue:
        errors = {url: task.exception() for url, task in queue.stream(fetch, items(10))}
    assert failed(errors) == {"/items/2"}


def refuses_for_400_seconds(at, request):
    return httpx.ConnectError if 0.12 < at < 400 else 200


def test_a_job_in_batches_is_not_taken_for_a_small_part_of_itself():
    async def job(queue, client):
        async def send(batch):
            await client.get(f"/items/{batch[0]}")

        return [task.exception() async for _, task in queue.stream_async(send, range(2000), batch=100)]

    errors, _ = run_attached(job, refuses_for_400_seconds, concurrency=2)
    assert errors == [None] * 2000


def test_nor_is_the_rest_of_a_resumed_job(tmp_path):
    def run(count, *server):
        async def job(queue, client):
            async def fetch(url):
                return (await client.get(url)).status_code

            stream = queue.stream_async(fetch, items(count), journal=tmp_path / "job.db", version=1)
            return [task.result() async for _, task in stream]

        statuses, _ = run_attached(job, *server)
        return statuses

    run(300)
    assert run(320, refuses_for_400_seconds) == [200] * 320


def test_nor_is_a_host_that_most_tasks_have_yet_to_call():
    def answer(at, request):
        return 200 if request.url.host == "store.example" else refuses_for_400_seconds(at, request)

    async def job(queue, client):
        async def copy(url):
            await client.get(url)
            await asyncio.sleep(1)
            return (await client.put(f"https://store.example{url}")).status_code

        tasks = [queue.add_async(copy, url) for url in items(1000)]
        await queue.aclose()
        return await asyncio.gather(*tasks)

    statuses, _ = run_attached(job, answer)
    assert statuses == [200] * 1000


@pytest.mark.parametrize("settings", [{}, {"concurrency": 8}], ids=str)
def test_an_outage_of_the_network_is_outlasted_although_each_host_is_a_small_part(settings):
    served = []

    async def answer(at, request):
        if len(served) >= 300 and at < 400:
            return httpx.ConnectError
        await asyncio.sleep(0.5)  # So some calls succeed after others have begun to fail.
        served.append(request)
        return 200

    async def job(queue, client):
        urls = [f"https://host-{number % 30}.example/{number}" for number in range(900)]
        return [task.exception() async for _, task in queue.stream_async(client.get, urls)]

    errors, _ = run_attached(job, answer, **settings)
    assert errors == [None] * 900


@pytest.mark.parametrize("status", [500, 503, 429])
def test_bad_items_that_fill_a_cap_again_and_again_cost_about_a_minute_each(status):
    bad = set(random.Random(1).sample(range(270), 90))
    served_at = []

    async def job(queue, client):
        async def fetch(url):
            (await client.get(url)).raise_for_status()
            served_at.append(now())

        await asyncio.gather(*(queue.add_async(fetch, url) for url in items(300)), return_exceptions=True)

    run_attached(job, lambda at, request: status if number_of(request) in bad else 200, concurrency=8)

    assert len(served_at) == 300 - len(bad)
    assert max(served_at) < len(bad) / 8 * 100


def test_an_outage_is_still_outlasted_once_bad_items_are_known():
    def answer(at, request):
        number = number_of(request)
        if number == 40:
            outage.append(at)
        is_down = outage and at < outage[0] + 600
        return 500 if number in range(5, 10) or is_down else 200

    outage = []
    assert failed(errors_under("a cap", answer)) == {f"/items/{number}" for number in range(5, 10)}


@pytest.mark.parametrize("status", [500, 502])
def test_bad_items_that_leave_one_slot_to_slow_good_ones_are_not_retried_for_ever(status):
    bad = range(40, 70)

    async def answer(at, request):
        if number_of(request) in bad:
            return await asyncio.sleep(0.05, status)
        return await asyncio.sleep(random.uniform(3, 7), 200)

    async def job(queue, client):
        async def fetch(url):
            (await client.get(url)).raise_for_status()

        return {url: task.exception() async for url, task in queue.stream_async(fetch, items(400))}

    errors, sent = run_attached(job, answer, concurrency=16)
    assert failed(errors) == {f"/items/{number}" for number in bad}
    assert len(sent) < 400 + 25 * len(bad)
