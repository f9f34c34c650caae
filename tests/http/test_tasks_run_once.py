"""A task that has made a request runs once, and with nothing attached the queue carries all its requests."""

import asyncio
import contextvars
import gc
import logging
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, IncompleteRead
from urllib.parse import urlsplit

import pytest

from taskqueue import Backoff, DeadlockError, KeyLimits, Retry, TaskQueue, http_queue
from taskqueue.testing import VirtualClock
from tests.support.tasks import busiest_window

from .attached import until
from .clients import PATIENCE, urlopen
from .fakes import ConnectError
from .jobs import httpx, now, run_attached
from .server import CUT, Answer

LARGE = Answer(200, body=b"x" * 100_000)


def read(url, data=None):
    with urlopen(url, data, PATIENCE) as response:
        return response.read()


def mocked(answer=lambda request: httpx.Response(200)):
    return httpx.Client(transport=httpx.MockTransport(answer), base_url="https://api.example")


@pytest.mark.parametrize("cap", ["auto", 8])
def test_a_row_is_written_once_although_the_server_is_down_for_a_minute(cap):
    rows = Counter()

    async def job(queue, client):
        async def work(number):
            rows[number] += 1
            (await client.get(f"/{number}")).raise_for_status()

        return [task.exception() async for _, task in queue.stream_async(work, range(1000))]

    errors, _ = run_attached(job, lambda at, _: 500 if 2 < at < 62 else 200, concurrency=cap)
    assert errors == [None] * 1000
    assert rows == Counter(range(1000))


@pytest.mark.parametrize("subtasks_on", ["the same queue", "a plain queue"])
def test_a_task_whose_subtasks_make_the_requests_runs_once(subtasks_on):
    orders = []

    def fetch_receipt():
        raise ConnectError("the shop")

    def work():
        subtasks.add(orders.append, "order").result()
        subtasks.options(retry=0).add(fetch_receipt).result()

    with TaskQueue() as plain, http_queue(retry=Retry(2, backoff=Backoff.fixed(0.01))) as queue:
        subtasks = queue if subtasks_on == "the same queue" else plain
        assert isinstance(queue.add(work).exception(), ConnectError)
    assert orders == ["order"]


@pytest.mark.parametrize("error", [ConnectionRefusedError, ConnectError])
@pytest.mark.parametrize("carrier", ["this queue", "another queue", "none"])
def test_a_post_is_sent_once_although_the_database_then_refuses(server, carrier, error):
    orders = server.script(200)

    def work():
        read(orders.url, b"order")
        raise error("the database")

    with http_queue() as other, http_queue() as queue:
        if carrier != "this queue":
            queue.attach("api.example")
        if carrier == "another queue":
            other.attach(server.url)
        task = queue.add(work)
        assert isinstance(task.exception(PATIENCE), error)
    assert (orders.hits, task.attempts) == (1, 1)


def send_unseen(method, url):
    """As an SDK does that has its own copy of urllib3, which the queue does not wrap."""
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, timeout=PATIENCE)) as connection:
        connection.request(method, parts.path)
        response = connection.getresponse()
        response.read()
        return response


def test_a_post_through_plain_http_client_is_sent_once_although_the_next_one_is_refused(server):
    orders = server.script(201)
    payments = server.script(429, 200)

    def work():
        send_unseen("POST", orders.url)
        return send_unseen("POST", payments.url)

    with http_queue() as queue:
        error = queue.add(work).exception(PATIENCE)
    assert orders.hits == 1
    assert error.value.status == 429


def test_a_task_is_retried_if_plain_http_client_has_only_read_before_its_post_is_refused(server):
    prices = server.script(200)
    payments = server.script(429, 200)

    def work():
        send_unseen("GET", prices.url)
        return send_unseen("POST", payments.url)

    with http_queue() as queue:
        assert queue.add(work).result(PATIENCE).status == 200


@pytest.mark.parametrize("where", ["queue", "options", "retry"])
def test_the_user_may_allow_a_task_to_run_again(server, where):
    page = server.script(200)
    errors = [ConnectionRefusedError()]

    def work():
        read(page.url)
        if errors:
            raise errors.pop()

    with http_queue(rerun=True if where == "queue" else None) as queue:
        options = {"options": {"rerun": True}, "retry": {"retry": Retry(1, on=OSError)}}.get(where, {})
        queue.options(**options).add(work).result(PATIENCE)
    assert page.hits == 2


@pytest.mark.parametrize(("rerun", "attempts"), [(None, 2), (False, 1)])
def test_a_task_with_no_request_that_the_queue_saw_is_one_call(rerun, attempts):
    errors = [ConnectError()]

    def work():
        if errors:
            raise errors.pop()

    with http_queue(rerun=rerun) as queue:
        task = queue.add(work)
        task.exception(PATIENCE)
    assert task.attempts == attempts


def test_with_nothing_attached_a_request_is_retried_inside_its_task(server, client):
    page = server.script(503, 429, 200)
    with http_queue() as queue:
        task = client.run(queue, "GET", page.url)
        task.result(PATIENCE)
    assert (page.hits, task.attempts) == (3, 1)


def test_with_nothing_attached_a_request_outside_any_task_is_left_alone():
    with http_queue(), mocked(lambda request: httpx.Response(503)) as client:
        assert client.get("/").status_code == 503


def test_a_link_local_address_is_left_alone():
    with http_queue() as queue, mocked(lambda request: httpx.Response(503)) as client:
        assert queue.add(lambda: client.get("http://169.254.0.1/").status_code).result(PATIENCE) == 503


def test_the_log_names_the_hosts_that_tasks_call_if_none_is_attached(logged):
    with http_queue(rate=None) as queue, mocked() as client:
        queue.attach("api.exmaple")
        for _ in range(30):
            queue.add(client.get, "/").result(PATIENCE)
    (warning,) = logged()
    assert "no request has reached what is attached" in warning and "api.example" in warning


def test_a_task_that_may_have_sent_from_its_own_thread_is_not_run_again(server, logged):
    page = server.script(503)

    def work():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.Context().run, read, page.url).result()

    with http_queue(idempotent=True) as queue:
        assert queue.add(work).exception(PATIENCE).status == 503
    assert page.hits == 1
    assert any("attach the host" in line for line in logged())


def test_a_host_stays_attached_until_the_last_task_has_ended(server):
    pages = [server.script(503, 200) for _ in range(4)]

    def fan_out():
        until(lambda: queue.stats().state.name == "CLOSED")
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(read, [page.url for page in pages]))

    with http_queue() as queue:
        queue.attach(server.url)
        task = queue.add(fan_out)
    assert task.result() == [b"{}"] * 4


@pytest.mark.parametrize("seconds_of_work", [0.2, 4])
def test_tasks_of_one_request_reach_the_whole_rate_however_long_they_work_first(seconds_of_work):
    draw = random.Random(1)

    async def job(queue, client):
        async def work():
            await asyncio.sleep(draw.uniform(0, seconds_of_work))
            await client.get("/")

        await asyncio.gather(*(queue.add_async(work) for _ in range(120)))
        return now()

    took, sent = run_attached(job, latency=0.001, concurrency=int(80 * seconds_of_work), rate="40/s")
    assert took < 3.15 + seconds_of_work
    assert busiest_window([(at, 1) for at, _ in sent], 1) <= 40


def test_tasks_of_many_requests_do_not_pile_up():
    async def job(queue, client):
        async def work():
            await asyncio.sleep(2)
            for _ in range(5):
                await client.get("/")

        return await asyncio.gather(*(queue.add_async(work) for _ in range(200)), return_exceptions=True)

    results, sent = run_attached(job, concurrency=200, rate="10/s", timeout=10)
    assert results.count(None) >= 195
    assert busiest_window([(at, 1) for at, _ in sent], 1) <= 10


def test_an_auth_may_refresh_its_token_on_the_same_host_under_a_lock():
    lock = threading.Lock()
    token = {"fresh_until": 0}
    calls = []

    def answer(request):
        calls.append(request.url.path)
        time.sleep(0.002)
        return httpx.Response(200)

    class Refreshing(httpx.Auth):
        def auth_flow(self, request):
            with lock:
                if len(calls) >= token["fresh_until"]:
                    client.post("/token", auth=None)
                    token["fresh_until"] = len(calls) + 20
            request.headers["Authorization"] = f"Bearer {token['fresh_until']}"
            yield request

    with http_queue(4) as queue, mocked(answer) as client, ThreadPoolExecutor(12) as pool:
        queue.attach("api.example")
        client.auth = Refreshing()
        replies = [pool.submit(client.get, "/page") for _ in range(100)]
        assert [reply.result(PATIENCE).status_code for reply in replies] == [200] * 100
    assert calls.count("/token") > 1


def test_responses_that_nobody_reads_fill_no_automatic_cap(server):
    page = server.script(LARGE)
    with http_queue() as queue:
        responses = list(queue.map(urlopen, [page.url] * 70, timeout=PATIENCE))
    for response in responses:
        with response:
            assert len(response.read()) == 100_000


def test_under_a_given_cap_the_log_names_the_responses_that_nobody_reads(server, logged):
    page = server.script(LARGE)
    clock = VirtualClock()
    with http_queue(2, clock=clock, rate=None) as queue:
        queue.attach(page.url)
        tasks = [queue.add(urlopen, page.url) for _ in range(3)]
        opened = [task.result(PATIENCE) for task in done_of(tasks, 2)]

        def is_logged():
            clock.advance(10)
            return any("responses that have not been read" in line for line in logged())

        until(is_logged)
        for response in opened:
            response.close()
        for task in tasks:
            task.result(PATIENCE).close()


def test_with_nothing_attached_a_task_takes_its_response_out_of_a_given_cap(server):
    page = server.script(LARGE)
    with http_queue(2, rate=None) as queue:
        responses = list(queue.map(urlopen, [page.url] * 5, timeout=PATIENCE))
        for response in responses:
            with response:
                assert response.read()


def done_of(tasks, count):
    until(lambda: sum(task.done() for task in tasks) >= count)
    return [task for task in tasks if task.done()]


def test_two_threads_that_need_each_others_key_get_an_error():
    both = threading.Barrier(2, timeout=PATIENCE)

    def work(other):
        both.wait()
        with queue.options(key=other).slot():
            pass

    with TaskQueue(8, per_key=KeyLimits(1)) as queue:
        tasks = [queue.options(key=own).add(work, other) for own, other in ("ab", "ba")]
        errors = [task.exception(PATIENCE) for task in tasks]
    assert DeadlockError in map(type, errors)


def test_two_coroutines_that_need_each_others_key_get_an_error_in_the_log(logged):
    clock = VirtualClock()

    async def main():
        async def work(other):
            await asyncio.sleep(1)
            async with queue.options(key=other).slot():
                pass

        queue = TaskQueue(8, per_key=KeyLimits(1), clock=clock)
        for own, other in ("ab", "ba"):
            queue.options(key=own).add_async(work, other)
        await asyncio.sleep(30)
        queue.abort()

    clock.run(main())
    assert any("they will wait for ever" in line for line in logged())


@pytest.mark.parametrize(("limits", "warnings"), [({"rate": "5/s"}, 1), ({}, 0)])
def test_a_second_queue_that_takes_a_host_warns_of_the_limits_that_end(logged, limits, warnings):
    with http_queue(name="first", **limits) as first, http_queue() as second:
        first.attach("api.example")
        second.attach("api.example")
    assert sum("'first' was given no longer hold" in line for line in logged()) == warnings


@pytest.mark.parametrize("way", ["raised", "returned"])
def test_the_log_of_a_fired_task_shows_no_secret_of_its_url(caplog, way):
    url = "https://user:" + "PASS" + "WORD@api.example/v1?key=" + "SEC" + "RET"

    def work():
        response = client.post(url)
        return response.raise_for_status() if way == "raised" else response

    with mocked(lambda request: httpx.Response(500)) as client, http_queue() as queue:
        queue.fire(work)
    ours = [logging.Formatter().format(record) for record in caplog.records if record.name == "taskqueue"]
    assert any("api.example" in line for line in ours)
    assert not any("PASSWORD" in line or "SECRET" in line for line in ours)


def test_the_open_response_of_a_task_that_is_retried_is_closed():
    httpx = pytest.importorskip("httpx")

    async def body():
        yield b"later"

    refusal = httpx.Response(429, content=body())
    responses = [httpx.Response(200), refusal]

    async def main():
        async with http_queue(clock=clock) as queue:
            return await queue.add_async(responses.pop)

    clock = VirtualClock()
    assert clock.run(main()).status_code == 200
    assert refusal.is_closed


def test_a_task_whose_download_cannot_be_resumed_is_not_run_again(server):
    first = server.script(200)
    page = server.script(CUT, Answer(200, body=b"[]"))

    def work():
        read(first.url)
        return read(page.url)

    with http_queue() as queue:
        assert isinstance(queue.add(work).exception(PATIENCE), IncompleteRead)
    assert (first.hits, page.hits) == (1, 2)


def test_a_task_is_not_run_again_if_its_own_thread_may_have_met_an_error_that_names_no_host(server):
    charges = server.script(200)

    def work():
        with ThreadPoolExecutor(1) as helper:
            helper.submit(read, charges.url, b"1").result()
            helper.submit(read, "http://127.0.0.1:1", b"1").result()

    with http_queue(retry=2) as queue:
        task = queue.add(work)
    assert isinstance(task.exception(), OSError) and task.attempts == 1


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_nor_if_that_error_is_an_sdks_own_or_the_thread_uses_another_queue(server, is_wrapped):
    class TooManyCharges(Exception):
        http_status = 429

    def charge_twice():
        read(charges.url, b"1")
        raise TooManyCharges

    def work():
        with ThreadPoolExecutor(1) as helper:
            charge = TaskQueue(4).wrap(charge_twice) if is_wrapped else charge_twice
            helper.submit(contextvars.Context().run, charge).result()

    charges = server.script(200)
    with http_queue(retry=2) as queue:
        task = queue.add(work)
    assert isinstance(task.exception(), TooManyCharges) and charges.hits == 1


@pytest.mark.parametrize("caller", ["task", "other thread"])
def test_a_dropped_response_that_only_the_garbage_collector_can_free_leaves_a_given_cap(server, caller):
    def peek():
        cycle = [urlopen(page.url)]
        cycle.append(cycle)

    page = server.script(LARGE)
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with http_queue(2, rate=None, deadline=PATIENCE) as queue, ThreadPoolExecutor(1) as pool:
            if caller != "task":
                queue.attach(server.url)
            # In one context, a request would borrow the slot of the response before it.
            submit = queue.add if caller == "task" else lambda fn: pool.submit(contextvars.Context().run, fn)
            tasks = [submit(peek) for _ in range(4)]
    finally:
        if was_enabled:
            gc.enable()
    assert [task.exception() for task in tasks] == [None] * 4
