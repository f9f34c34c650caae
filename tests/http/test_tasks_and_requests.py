"""How tasks and the requests that they make share one queue."""

import asyncio
import contextlib
import gc
import statistics
import threading
from collections import Counter

import pytest

from taskqueue import Rate, TaskQueue, http_queue
from taskqueue.testing import VirtualClock

from .attached import DRIVERS
from .clients import PATIENCE
from .jobs import httpx, now, run_attached
from .server import Answer

LARGE = b"x" * 100_000


class Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    """That of a response which keeps its connection until it is read. It may break off."""

    def __init__(self, error=None):
        self.error = error

    def __iter__(self):
        yield b"page"

    async def __aiter__(self):
        if self.error:
            raise self.error("")
        yield b"page"


def streamed(*_):
    return httpx.Response(200, stream=Body())


def open_page(client):
    return client.send(client.build_request("GET", "https://api.example"), stream=True)


@pytest.fixture(params=["httpx", "requests"])
def blocking_client(request):
    driver = DRIVERS[request.param]()
    yield driver
    driver.close()


@pytest.mark.parametrize("seconds_of_work", [0, 3])
def test_work_that_has_begun_goes_first(seconds_of_work):
    open_tasks = []

    async def job(queue, client):
        async def work(_):
            open_tasks.append(queue.pending)
            await asyncio.sleep(seconds_of_work)
            for _ in range(3):
                await client.get("/")

        return [task.exception() async for _, task in queue.stream_async(work, range(200))]

    errors, sent = run_attached(job, rate="1/s", timeout=20)
    assert errors == [None] * 200
    assert max(open_tasks) < 8
    assert sent[-1][0] < 630


def test_a_tasks_next_request_goes_ahead_of_the_requests_of_newer_tasks():
    async def job(queue, client):
        async def older():
            await client.get("/first")
            await asyncio.sleep(2.5)
            await client.get("/second")

        async def newer():
            await asyncio.gather(*(client.get("/newer") for _ in range(9)))

        await asyncio.gather(queue.add_async(older), queue.add_async(newer))

    _, sent = run_attached(job, rate="1/s")
    assert [at for at, request in sent if request.url.path == "/second"] == [3]


def test_an_upload_may_download_through_the_same_client(server, blocking_client):
    source = server.script(Answer(200, body=b"copied"))
    target = server.script(200)

    def pieces():
        yield blocking_client.fetch("GET", source.url)[1]

    with http_queue(rate=None) as queue:
        queue.attach(blocking_client.client)
        tasks = [queue.add(blocking_client.fetch, "PUT", target.url, body=pieces()) for _ in range(80)]
        assert [task.result(PATIENCE)[0] for task in tasks] == [200] * 80
    assert target.bodies == [b"copied"] * 80


@pytest.mark.parametrize("name", ["httpx-async", "aiohttp"])
def test_so_may_an_asynchronous_upload(server, name):
    source = server.script(Answer(200, body=b"copied"))
    target = server.script(200)

    async def pieces():
        await driver.send("GET", source.url, stream=False)
        yield b"piece"

    with http_queue(1) as queue, contextlib.closing(DRIVERS[name]()) as driver:
        queue.attach(driver.client)
        assert driver.fetch("PUT", target.url, body=pieces())[0] == 200
    assert (source.hits, target.bodies) == (1, [b"piece"])


def test_a_task_that_has_failed_holds_no_slot(server, blocking_client):
    url = server.script(Answer(404, body=LARGE)).url
    with http_queue(4, rate=None) as queue:
        queue.attach(blocking_client.client)
        tasks = [queue.add(lambda: blocking_client.open("GET", url).raise_for_status()) for _ in range(12)]
        assert [task.exception(PATIENCE).response.status_code for task in tasks] == [404] * 12
        assert queue.pending == 0


@pytest.mark.parametrize("is_in_task", [False, True])
@pytest.mark.parametrize("through", [lambda it: asyncio.wait_for(it, 9), asyncio.ensure_future])
def test_a_response_that_was_opened_in_an_awaited_task_lends_its_slot(is_in_task, through):
    async def job(queue, client):
        async def work():
            first = await through(open_page(client))
            second = await through(client.get("/"))
            return await first.aread(), second.content

        return await (queue.add_async(work) if is_in_task else work())

    assert run_attached(job, streamed, concurrency=1)[0] == (b"page", b"page")


@pytest.mark.parametrize("kind", ["started", "retrying", "succeeded"])
def test_a_hook_may_send_through_the_attached_client(server, blocking_client, kind):
    audit = server.script(200)
    is_sent = threading.Event()

    def hook(event):
        if event.kind == kind and not is_sent.is_set():
            is_sent.set()
            blocking_client.fetch("POST", audit.url)

    with http_queue(1, on_event=hook) as queue:
        queue.attach(blocking_client.client)
        assert blocking_client.fetch("GET", server.script(429, Answer(200, body=LARGE)).url)[0] == 200
        assert audit.arrived.acquire(timeout=PATIENCE)


def test_opening_each_page_before_closing_the_last_piles_nothing_up():
    def read_pages(count, page):
        for _ in range(count):
            following = open_page(client)
            page.close()
            page = following
        gc.collect()
        return page, len(gc.get_objects())

    with http_queue(1, rate=None) as queue:
        client = queue.attach(httpx.Client(transport=httpx.MockTransport(streamed)))
        page, before = read_pages(100, open_page(client))
        page, after = read_pages(2000, page)
    assert after - before < 500


@pytest.mark.parametrize("rate", ["500/s", Rate(500, 1, evenly_spaced=False)])
def test_a_given_rate_has_no_slow_start(rate):
    async def job(queue, client):
        async def timed():
            await client.get("/")
            return now()

        return await asyncio.gather(*(timed() for _ in range(100))), queue.stats(key="api.example").rate

    (times, hosts_rate), _ = run_attached(job, rate=rate)
    assert statistics.median(times) < 0.151
    assert hosts_rate == 500


def test_below_a_given_rate_a_host_still_finds_its_limit():
    served = []

    def answer(at, _):
        if len(served) >= 50 and at - served[-50] < 1:
            return 429
        served.append(at)
        return 200

    async def job(queue, client):
        return [task.result() async for _, task in queue.stream_async(client.get, ["/"] * 3000)]

    _, sent = run_attached(job, answer, rate="500/s")
    assert len(sent) < 3300
    assert sent[-1][0] < 70


@pytest.mark.parametrize("trouble", [503, httpx.Response(429, headers={"Retry-After": "600"})], ids=str)
def test_tasks_that_wait_for_a_stuck_host_keep_no_other_work_out(trouble):
    def answer(at, request):
        return trouble if request.url.host == "stuck.example" and at < 600 else 200

    async def job(queue, client):
        urls = [f"https://{'stuck' if number % 2 else 'live'}.example" for number in range(3000)]
        return [task.result() async for _, task in queue.stream_async(client.get, urls)]

    results, sent = run_attached(job, answer)
    assert len(results) == 3000
    assert max(at for at, request in sent if request.url.host == "live.example") < 20


def test_an_outage_of_the_only_host_starts_no_more_tasks():
    async def job(queue, client):
        tasks = asyncio.gather(*(queue.add_async(client.get, "/") for _ in range(2000)))
        await asyncio.sleep(300)
        stats = queue.stats()
        await tasks
        return stats.started - stats.succeeded

    assert run_attached(job, lambda at, _: 503 if 1 < at < 400 else 200)[0] <= 64


def test_stats_count_tasks_and_requests_apart():
    replies = iter([429, 200, 200])

    async def job(queue, client):
        async def work():
            await client.get("/")
            await client.get("/")

        await queue.add_async(work)
        return queue.stats(), queue.stats(key="api.example")

    (stats, of_host), _ = run_attached(job, lambda *_: next(replies))
    assert (stats.started, stats.succeeded, stats.failed, stats.retried, stats.throttled) == (1, 1, 0, 0, 1)
    for counts in (stats.requests, of_host):
        assert (counts.started, counts.succeeded, counts.failed, counts.retried) == (3, 2, 1, 1)
    assert TaskQueue().stats().requests.started == 0


def test_a_loop_that_is_closed_under_its_requests_leaves_no_slot_taken():
    async def hang(_):
        await asyncio.Event().wait()

    with http_queue(1) as queue, contextlib.closing(asyncio.new_event_loop()) as loop:
        client = queue.attach(httpx.AsyncClient(transport=httpx.MockTransport(hang)))
        loop.set_exception_handler(lambda *_: None)
        callers = [loop.create_task(client.get("https://api.example")) for _ in range(3)]
        loop.run_until_complete(asyncio.sleep(0))
        assert (queue.pending, queue.size) == (1, 2)
        loop.close()
        assert (queue.pending, queue.size) == (0, 0)
        assert not any(caller.done() for caller in callers)


def test_a_login_that_begins_with_a_401_does_not_join_up_rejections_that_lie_apart():
    async def job(queue, client):
        async def fetch(number):
            await client.get("/challenge")
            (await client.get("/refused" if number % 2 else "/allowed")).raise_for_status()

        return [type(task.exception()) async for _, task in queue.stream_async(fetch, range(200))]

    errors, _ = run_attached(job, lambda at, it: 200 if it.url.path == "/allowed" else 401, concurrency=1)
    assert Counter(errors) == {type(None): 100, httpx.HTTPStatusError: 100}


@pytest.mark.parametrize("cancel_at", [0.5, 1.5], ids=["in flight", "waiting for the rate"])
def test_a_running_task_may_still_send_after_the_waiting_ones_were_cancelled(cancel_at):
    async def job(queue, client):
        async def work():
            await client.post("/lock")
            await client.post("/unlock")

        for _ in range(3):
            queue.add_async(work)
        await asyncio.sleep(cancel_at)
        await queue.aclose(cancel_futures=True)

    _, sent = run_attached(job, latency=1, concurrency=1, rate="30/min")
    assert [request.url.path for _, request in sent] == ["/lock", "/unlock"]


def test_but_not_if_its_server_would_keep_it_waiting_for_long():
    async def job(queue, client):
        async def work():
            await client.get("/items")
            await asyncio.sleep(2)
            await client.get("/items")

        task = queue.add_async(work)
        await asyncio.sleep(0.5)
        other = asyncio.create_task(client.get("/items"))
        await asyncio.sleep(0.5)
        await queue.aclose(cancel_futures=True)
        await asyncio.gather(task, other, return_exceptions=True)
        return now()

    refusal = httpx.Response(429, headers={"Retry-After": "600"})
    seconds, sent = run_attached(job, lambda at, _: refusal if at >= 0.5 else 200)
    assert seconds < 5
    assert len(sent) == 2


def test_a_task_can_pause_its_queue_while_it_fetches_a_token():
    paths = []

    def answer(request):
        paths.append(request.url.path)
        return httpx.Response(200)

    def fetch_after_new_token():
        queue.pause()
        TaskQueue().pause()  # Another queue's pause makes no difference.
        client.get("/token")
        queue.resume()
        return client.get("/page").status_code

    client = httpx.Client(transport=httpx.MockTransport(answer), base_url="https://api.example")
    with http_queue() as queue:
        assert queue.add(fetch_after_new_token).result(PATIENCE) == 200
    assert paths == ["/token", "/page"]
    assert queue.stats().requests.succeeded == 1


def test_a_task_that_has_paused_its_queue_once_waits_out_a_later_pause():
    clock = VirtualClock()
    client = httpx.AsyncClient(transport=httpx.MockTransport(lambda request: httpx.Response(200)))

    async def fetch(queue):
        queue.pause()
        queue.resume()
        await asyncio.sleep(2)
        await client.get("https://api.example")
        return now()

    async def main():
        async with http_queue(clock=clock) as queue:
            task = queue.add_async(fetch, queue)
            await asyncio.sleep(1)
            queue.pause()
            await asyncio.sleep(9)
            queue.resume()
            return await task

    assert clock.run(main()) == pytest.approx(10)
