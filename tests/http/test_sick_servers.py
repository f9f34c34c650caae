"""Whole jobs against a server in trouble, or with bad items. No setting is given unless a test says so."""

import asyncio
import contextlib
import logging
import random
from collections import Counter, deque
from email.utils import formatdate

import pytest

from taskqueue import GaveUp, KeyLimits

from .jobs import httpx, now, run_attached


def fetch_all(urls, ended=None, **stream_options):
    """A job that gives each URL's error, or `None`, and the time at which it ended."""

    async def job(queue, client):
        async def fetch(url):
            (await client.get(url)).raise_for_status()

        errors = {}
        async for url, task in queue.stream_async(fetch, urls, **stream_options):
            errors[url] = task.exception()
            if ended is not None:
                ended[url] = now()
        return errors, now()

    return job


def items(count):
    return [f"/items/{number}" for number in range(count)]


def number_of(request):
    return int(request.url.path.rpartition("/")[2])


def failed(errors):
    return {url for url, error in errors.items() if error is not None}


# The server


@pytest.mark.parametrize(
    ("up", "down", "failure", "most_seconds"),
    [(20, 20, 503, 400), (2, 2, 503, 700), (5, 8, httpx.ConnectError, 900)],
)
def test_a_server_that_flaps_loses_nothing_and_is_used_while_it_is_up(up, down, failure, most_seconds):
    def answer(at, request):
        return 200 if at % (up + down) < up else failure

    (errors, took), _ = run_attached(fetch_all(items(500)), answer, latency=1, concurrency=4)
    assert not failed(errors)
    assert took < most_seconds


@pytest.mark.parametrize("seed", range(3))
def test_late_refusals_leave_the_rate_as_it_was(seed):
    def took(trouble):
        draw = random.Random(seed)

        async def answer(at, request):
            await asyncio.sleep(draw.uniform(2, 6))
            return 503 if 20 <= now() < 20 + trouble else 200

        (errors, seconds), _ = run_attached(fetch_all(items(1500)), answer)
        assert not failed(errors)
        return seconds

    assert took(trouble=6) < took(trouble=0) + 60


def test_an_item_that_meets_many_short_outages_is_not_blamed_for_them():
    tries = Counter()

    def answer(at, request):
        tries[number_of(request)] += 1
        return httpx.ConnectError if number_of(request) == 40 and tries[40] <= 12 else 200

    (errors, _), _ = run_attached(fetch_all(items(600)), answer, latency=1, concurrency=2)
    assert not failed(errors)


def test_two_outages_that_look_alike_are_not_taken_for_a_window():
    served = []
    down_until = 0.0

    def answer(at, request):
        nonlocal down_until
        if at < down_until:
            return 503
        served.append(at)
        down_until = at + 200 if len(served) in (5, 10) else 0
        return 200

    (errors, took), _ = run_attached(fetch_all(items(500)), answer)
    assert not failed(errors)
    assert took < 460


def test_a_slow_limit_that_shows_only_in_bare_503s_is_still_found():
    free_at = 0.0

    def answer(at, request):
        nonlocal free_at
        if at < free_at:
            return 503
        free_at = at + 4
        return 200

    (errors, took), sent = run_attached(fetch_all(items(200)), answer)
    assert not failed(errors)
    assert took < 1.5 * 4 * 200
    assert len(sent) < 1.7 * 200


def test_one_quick_reply_does_not_make_a_rate_pass_for_a_cap():
    starts = deque([-1.0] * 4, maxlen=4)

    async def answer(at, request):
        if number_of(request) == 4:
            return await asyncio.sleep(0.02, 200)
        if at < starts[0] + 1:
            return await asyncio.sleep(0.02, 429)
        starts.append(at)
        return await asyncio.sleep(4, 200)

    (errors, took), _ = run_attached(fetch_all(items(400)), answer)
    assert not failed(errors)
    assert took < 1.5 * 400 / 4


def test_the_first_refusal_after_an_outage_measures_nothing_across_it():
    starts = deque([-1.0] * 8, maxlen=8)

    async def answer(at, request):
        if 2.2 < at < 55:
            return await asyncio.sleep(0.6, 503)
        if at < starts[0] + 1:
            return await asyncio.sleep(0.02, httpx.Response(429, headers={"Retry-After": "1"}))
        starts.append(at)
        return await asyncio.sleep(0.6, 200)

    (errors, took), _ = run_attached(fetch_all(items(560)), answer)
    assert not failed(errors)
    assert took < 55 + 1.5 * 560 / 8


def test_an_outage_after_an_idle_time_loses_nothing():
    async def job(queue, client):
        await fetch_all(items(5))(queue, client)
        await asyncio.sleep(310)
        return await fetch_all(items(500))(queue, client)

    (errors, took), _ = run_attached(job, lambda at, request: httpx.ConnectError if 300 < at < 610 else 200)
    assert not failed(errors)
    assert took < 660


def test_named_waits_on_every_other_call_do_not_wear_the_rate_down():
    statuses = iter([200, 429] * 1000)

    def answer(at, request):
        return httpx.Response(next(statuses), headers={"Retry-After": "1"})

    (errors, took), _ = run_attached(fetch_all(items(300)), answer)
    assert not failed(errors)
    assert took < 900  # The waits alone take 300 s.


def test_an_item_that_is_always_told_to_wait_fails_once_nothing_has_been_served_for_a_patience():
    tries = Counter()

    def answer(at, request):
        number = number_of(request)
        tries[number] += 1
        if number == 3:
            return httpx.Response(503, headers={"Retry-After": "500"})
        return 429 if number % 50 == 49 and tries[number] == 1 else 200  # So it looks as if it has a limit.

    ended = {}
    (errors, took), _ = run_attached(fetch_all(items(300), ended), answer)
    assert [url for url, error in errors.items() if error] == ["/items/3"]
    del ended["/items/3"]
    assert took < max(ended.values()) + 900 + 2 * 500


def test_a_job_that_makes_no_progress_says_why_once(caplog):
    def answer(at, request):
        return httpx.Response(429, headers={"Retry-After": "25"}) if 0.2 < at < 20 else 200

    with caplog.at_level(logging.WARNING, "taskqueue"):
        run_attached(fetch_all(items(20)), answer)
    (record,) = caplog.records
    assert "25 s" in record.getMessage()


@pytest.mark.parametrize("begins", [4, 9])
def test_an_outage_is_told_of_once_nothing_has_succeeded_for_ten_seconds(begins, logged):
    async def job(queue, client):
        work = asyncio.create_task(fetch_all(items(400))(queue, client))
        await asyncio.sleep(begins + 10.2)
        messages = logged()
        await work
        return messages

    (message,), _ = run_attached(
        job, lambda at, _: httpx.ConnectError if begins < at < 30 else 200, rate="20/s"
    )
    assert "ConnectError" in message


def test_fifty_demands_for_payment_in_a_row_end_the_job():
    async def job(queue, client):
        with pytest.raises(GaveUp, match="payment"):
            await fetch_all(items(500))(queue, client)

    _, sent = run_attached(job, lambda at, request: 200 if number_of(request) < 20 else 402)
    assert len(sent) < 120


def test_a_few_demands_for_payment_fail_only_their_items():
    (errors, _), _ = run_attached(fetch_all(items(500)), lambda at, it: 200 if number_of(it) % 3 else 402)
    assert failed(errors) == set(items(500)[::3])


@pytest.mark.parametrize("is_the_queues", [False, True])
def test_a_server_that_queues_its_bodies_gets_few_slots(is_the_queues):
    workers = None
    open_bodies = []

    class Body(httpx.AsyncByteStream):
        async def __aiter__(self):
            work = asyncio.ensure_future(self.work())
            done, _ = await asyncio.wait([work], timeout=None if is_the_queues else 5)
            if not done:
                raise httpx.ReadTimeout("")
            yield b"done"

        async def work(self):
            async with workers:
                await asyncio.sleep(1)

    async def job(queue, client):
        nonlocal workers
        workers = asyncio.Semaphore(4)
        reading = set()

        async def download(url):
            async with client.stream("GET", url) as response:
                reading.add(url)
                open_bodies.append(len(reading))
                try:
                    await response.aread()
                finally:
                    reading.discard(url)

        return [task.exception() async for _, task in queue.stream_async(download, items(300))]

    settings = {"timeout": 5, "rerun": True} if is_the_queues else {}
    errors, _ = run_attached(job, lambda at, request: httpx.Response(200, stream=Body()), **settings)
    # The queue's own timeout also counts the time for which a task's request waits for a slot.
    assert sum(error is not None for error in errors) <= (10 if is_the_queues else 0)
    assert max(open_bodies[-100:]) <= (20 if is_the_queues else 12)


# Bad items


@pytest.mark.parametrize("concurrency", [None, 1, 4])
@pytest.mark.parametrize("failure", [500, 502, 504, httpx.ReadTimeout])
@pytest.mark.parametrize(
    ("count", "bad"),
    [(20, range(18, 20)), (1, range(1)), (600, range(200)), (600, range(100, 400)), (200, range(5, 200, 10))],
    ids=["last", "alone", "first", "run", "scattered"],
)
def test_bad_items_fail_with_their_own_errors_and_hold_nobody_for_long(count, bad, failure, concurrency):
    ended = {}
    errors = {}

    async def job(queue, client):
        async def fetch(number):
            (await client.get(f"/items/{number}")).raise_for_status()

        with contextlib.suppress(GaveUp):
            async for number, task in queue.stream_async(fetch, range(count)):
                errors[number] = task.exception()
                ended[number] = now()
        return now()

    settings = {"concurrency": concurrency} if concurrency else {}
    took, _ = run_attached(job, lambda at, it: failure if number_of(it) in bad else 200, **settings)
    good = errors.keys() - failed(errors)
    assert good == set(range(count)) - set(bad)
    last_good = max((ended[number] for number in good), default=0)
    if concurrency and len(bad) >= concurrency and good:
        # Bad items that hold every slot look like an outage, until patience ends.
        assert took < 1100 * min(len(bad) / concurrency, 20)
        return
    assert all(isinstance(errors[number], httpx.HTTPError) for number in bad)
    assert last_good < 30 + count / 2
    assert took < last_good + 250


def test_a_silent_host_of_a_crawl_gets_one_short_patience_though_its_pages_are_read_late():
    urls = [f"https://host-{number % 40}.example/{number}" for number in range(2000)]

    async def answer(at, request):
        is_silent = request.url.host == "host-0.example"
        await asyncio.sleep(5 if is_silent else 0.1)
        return httpx.ReadTimeout if is_silent else 200

    async def job(queue, client):
        by_host = queue.options(key=lambda url: httpx.URL(url).host)
        return [url async for url, task in by_host.stream_async(client.get, urls) if task.exception()], now()

    (lost, took), _ = run_attached(job, answer, per_key=KeyLimits(4))
    assert sorted(lost) == sorted(urls[::40])
    assert took < 240


def test_a_patience_that_was_given_gets_its_full_time():
    def answer(at, request):
        return 500 if number_of(request) >= 18 and at < 600 else 200

    (errors, _), _ = run_attached(fetch_all(items(20)), answer, patience=900)
    assert not failed(errors)


def test_a_wrong_address_ends_the_job_in_two_minutes():
    async def job(queue, client):
        with pytest.raises(GaveUp, match="check its address"):
            await fetch_all(items(5000))(queue, client)
        return now()

    took, _ = run_attached(job, lambda at, request: httpx.ConnectError)
    assert 120 <= took < 135


def test_a_crawl_ends_soon_after_its_last_good_page():
    urls = [f"https://host{number % 40}.example/{number}" for number in range(2000)]
    ended = {}

    def answer(at, request):
        host = number_of(request) % 40
        if host < 2 or (host < 4 and at > 2):
            return httpx.ConnectError
        return 500 if number_of(request) % 97 == 5 else 200

    (errors, took), _ = run_attached(fetch_all(urls, ended), answer, latency=0.3)
    good = [url for number, url in enumerate(urls) if number % 40 >= 4 and number % 97 != 5]
    assert len(errors) == 2000
    assert not failed(errors) & set(good)
    assert max(ended[url] for url in good) < 60
    assert took < 200


@pytest.mark.parametrize("is_attached", [False, True])
def test_the_dead_hosts_of_a_crawl_that_is_sorted_by_host_cost_no_other_pages(is_attached):
    def answer(at, request):
        host, page = divmod(number_of(request), 50)
        return httpx.ConnectError if host in (5, 11) or (host == 8 and page > 20) else 200

    async def job(queue, client):
        client = client if is_attached else httpx.AsyncClient(transport=client._transport)

        async def fetch(number):
            return (await client.get(f"https://host{number // 50}.example/{number}")).raise_for_status()

        ended = [now() async for _, task in queue.stream_async(fetch, range(1500)) if not task.exception()]
        return ended, now()

    (ended, took), _ = run_attached(job, answer, latency=0.3)
    assert len(ended) == 1500 - 50 - 50 - 29
    assert ended[-1] < 60
    assert took < 200


def test_a_window_of_a_second_whose_stated_reset_is_rounded_up_is_used_in_full():
    window = {"ends": 0.0, "left": 0}

    def answer(at, request):
        if at >= window["ends"]:
            window.update(ends=at + 1, left=15)
        window["left"] -= 1
        headers = {
            "Date": formatdate(1_800_000_000 + at - 0.9, usegmt=True),
            "X-RateLimit-Limit": "15",
            "X-RateLimit-Remaining": str(max(0, window["left"])),
            "X-RateLimit-Reset": str(1_800_000_000 + window["ends"] + 1),
            "Retry-After": "1",
        }
        return httpx.Response(200 if window["left"] >= 0 else 429, headers=headers)

    (errors, took), _ = run_attached(fetch_all(items(1800)), answer)
    assert not failed(errors)
    assert took < 120 / 0.8


@pytest.mark.parametrize("up_from", [7, 31, 52])
def test_a_server_that_is_up_for_three_seconds_in_each_minute_loses_nothing(up_from):
    def answer(at, request):
        return 200 if at < 1 or up_from <= at % 60 < up_from + 3 else httpx.ConnectError

    (errors, _), _ = run_attached(fetch_all(items(1000)), answer, latency=0.3)
    assert len(errors) == 1000 and not failed(errors)


@pytest.mark.parametrize("place", ["params", "headers"])
def test_a_key_that_is_told_to_wait_holds_no_other_wherever_it_stands(place):
    name = {"params": "api_key", "headers": "X-Auth-Token"}[place]

    def answer(at, request):
        is_spent = "spent" in (request.url.params.get(name), request.headers.get(name)) and at < 1800
        return httpx.Response(429, headers={"Retry-After": "1800"}) if is_spent else 200

    async def job(queue, client):
        async def fetch(key):
            (await client.get("/", **{place: {name: key}})).raise_for_status()
            return now()

        return await asyncio.gather(*(queue.add_async(fetch, key) for key in ["spent", "fresh"] * 50))

    times, _ = run_attached(job, answer)
    assert max(times[1::2]) < 30 and min(times[::2]) > 1800
