"""One queue for both the batch and its client, and each client's own traps."""

import asyncio
import gc
import random
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from taskqueue import GaveUp, KeyLimits, TaskTimeout, current, http_queue
from taskqueue.testing import VirtualClock

from .clients import PATIENCE
from .server import Answer


@pytest.fixture
def httpx():
    return pytest.importorskip("httpx")


@pytest.fixture
def play(httpx):
    """Runs `job(queue, client)` in virtual time, and gives its result and the requests with their times."""

    def play(job, answer=lambda now, request: 200, **settings):
        clock, sent = VirtualClock(), []

        async def handle(request):
            sent.append((clock.now(), request))
            await asyncio.sleep(0.01)
            return httpx.Response(answer(clock.now(), request))

        async def main():
            client = httpx.AsyncClient(transport=httpx.MockTransport(handle), base_url="https://api.example")
            async with http_queue(clock=clock, **settings) as queue:
                return await job(queue, queue.attach(client))

        return clock.run(main()), sent

    return play


def times_of(sent):
    return [at for at, _ in sent]


def test_tasks_of_one_request_run_at_the_full_rate(play):
    _, sent = play(
        lambda q, client: asyncio.gather(*(q.add_async(client.get, "/") for _ in range(50))), rate="10/s"
    )
    assert times_of(sent)[-1] == pytest.approx(4.9, abs=0.25)


def test_the_server_never_sees_more_than_the_rate_however_long_tasks_work_first(play):
    async def job(queue, client):
        async def work():
            await asyncio.sleep(60 - asyncio.get_running_loop().time() % 60)
            await client.get("/")

        await asyncio.gather(*(queue.add_async(work) for _ in range(30)))

    times = times_of(play(job, rate="5/s")[1])
    assert len(times) == 30 and all(b - a >= 1 - 1e-6 for a, b in zip(times, times[5:], strict=False))


def test_a_request_inherits_its_tasks_priority(play):
    async def job(queue, client):
        async def pages(name):
            await asyncio.gather(*(client.get(name) for _ in range(5)))

        slow = queue.add_async(pages, "/slow")
        await asyncio.sleep(0.5)
        await asyncio.gather(slow, queue.options(priority=1).add_async(pages, "/urgent"))

    paths = [request.url.path for _, request in play(job, rate="1/s")[1]]
    assert paths == ["/slow"] * 2 + ["/urgent"] * 5 + ["/slow"] * 3  # One goes as the urgent task starts.


def test_a_stream_stops_when_its_tasks_raise_for_a_revoked_key(play):
    items = iter(range(5000))

    async def job(queue, client):
        async def fetch(_):
            (await client.get("/")).raise_for_status()

        with pytest.raises(GaveUp, match="credentials"):
            async for _, task in queue.stream_async(fetch, items):
                task.exception()

    _, sent = play(job, lambda *_: 401)
    assert len(sent) < 200 and len(list(items)) > 4000


def test_per_key_limits_each_host_and_not_the_tasks_together(play):
    def job(queue, client):
        return asyncio.gather(*(queue.add_async(client.get, f"https://{n % 10}.example") for n in range(30)))

    _, sent = play(job, per_key=KeyLimits(1, rate="1/s"))
    assert times_of(sent) == pytest.approx([0] * 10 + [1] * 10 + [2] * 10, abs=0.1)


@pytest.mark.parametrize(
    ("in_task", "settings", "outlasts"),
    [(True, {}, True), (False, {}, False), (False, {"patience": 600}, True)],
)
def test_outside_a_task_a_request_sits_out_two_minutes(play, in_task, settings, outlasts):
    async def job(queue, client):
        await client.get("/")
        try:
            return (await (queue.add_async(client.get, "/") if in_task else client.get("/"))).status_code
        except GaveUp:
            return "gave up"

    result, sent = play(job, lambda now, _: 503 if 0.015 < now < 300 else 200, **settings)
    assert result == (200 if outlasts else "gave up")
    assert outlasts or 100 < times_of(sent)[-1] < 125


def test_a_host_that_is_held_does_not_hold_the_tasks_of_other_keys(play):
    def job(queue, client):
        add = queue.options(key=lambda url: url).add_async
        return asyncio.gather(*(add(client.get, f"https://{n % 5}.example") for n in range(1000)))

    _, sent = play(job, lambda now, request: 502 if request.url.host[0] == "0" and 0.1 < now < 600 else 200)
    assert max(at for at, request in sent if request.url.host[0] != "0") < 30


def test_a_paging_task_outlasts_an_outage_without_starting_again(play):
    async def job(queue, client):
        async def pages():
            return [(await client.get(f"/{page}")).status_code for page in range(100)], current().attempt

        return await queue.add_async(pages)

    result, sent = play(job, lambda now, _: 503 if 0.3 < now < 180 else 200)
    assert result == ([200] * 100, 1) and len(sent) < 140


def test_a_task_may_fan_out_on_threads_of_its_own(server, session, queue):
    queue.concurrency, refused = 1, server.script(429)

    def fan_out(urls):
        with ThreadPoolExecutor(4) as pool:
            return [response.raise_for_status() for response in pool.map(queue.attach(session).get, urls)]

    assert len(queue.add(fan_out, [server.script(200).url] * 8).result(PATIENCE)) == 8
    assert queue.add(fan_out, [refused.url]).exception(PATIENCE).response.status_code == 429
    assert refused.hits == 3


@pytest.mark.parametrize("by", ["abort", "timeout"])
def test_a_stopped_thread_sends_no_more(server, session, queue, by):
    endpoint, entered, errors = server.script(200), threading.Event(), []

    def work():
        entered.set()
        current().signal.wait(PATIENCE)
        try:
            queue.attach(session).get(endpoint.url)
        except (CancelledError, TaskTimeout) as error:
            errors.append(type(error))

    # A shorter timeout could pass before the function is called.
    task = queue.options(timeout=1 if by == "timeout" else None).add(work)
    if by == "abort":
        entered.wait(PATIENCE)
        task.abort()
    queue.shutdown()
    assert (errors, endpoint.hits) == ([CancelledError if by == "abort" else TaskTimeout], 0)


@pytest.mark.parametrize("thing", [None, b"api.example", threading.Lock, object()], ids=type)
def test_anything_else_is_refused_with_the_list(queue, thing):
    with pytest.raises(TypeError, match=r"httpx.*requests.*aiohttp.*openai or anthropic.*attach the host"):
        queue.attach(thing)


def test_a_client_that_is_built_otherwise_fails_loudly(queue, httpx, monkeypatch):
    monkeypatch.delattr(httpx.Client, "_send_single_request")
    with pytest.raises(RuntimeError, match="does not know this version of httpx"):
        queue.attach(httpx.Client(verify=False))


@pytest.mark.parametrize("package", ["httpx", "httpx2"])
@pytest.mark.parametrize("status", [200, 404])
def test_httpx_keeps_its_mounts_hooks_auth_and_timing(queue, server, package, status):
    httpx, hooked = pytest.importorskip(package), []
    answers = iter([429, 200])
    mock = httpx.MockTransport(
        lambda request: httpx.Response(next(answers), text=request.headers["Authorization"])
    )
    settings = {"mounts": {"all://mock.example": mock}, "event_hooks": {"response": [hooked.append]}}
    with queue.attach(httpx.Client(trust_env=False, verify=False, auth=("a", "b"), **settings)) as client:
        assert client.get("http://mock.example").text == "Basic YTpi"
        assert client.get(server.script(status).url).elapsed.total_seconds() > 0
    assert [response.status_code for response in hooked] == [200, status]


def test_requests_keeps_its_adapters_and_cookies(queue, server, session):
    adapter = pytest.importorskip("requests").adapters.HTTPAdapter()
    queue.attach(session).mount(server.url, adapter)
    assert isinstance(session.get_adapter(server.url), type(adapter))
    session.get_adapter(server.url).config = "mine"
    endpoint = server.script(429, Answer(404, {"Set-Cookie": "a=b"}))
    assert session.get(endpoint.url).json() == {}
    assert (adapter.config, session.cookies["a"], endpoint.hits) == ("mine", "b", 2)


def test_the_users_own_refusal_is_seen_in_a_json_reply(server, session):
    endpoint = server.script(Answer(200, body=b'{"ok": false}'), Answer(200, body=b'{"ok": true}'))
    with http_queue(rate=None, throttled=lambda response: not response.json()["ok"]) as queue:
        assert queue.attach(session).get(endpoint.url, stream=True).json() == {"ok": True}


def test_aiohttp_keeps_a_requests_own_middlewares_and_a_body_outlives_its_response(queue, server):
    aiohttp, seen, rest = pytest.importorskip("aiohttp"), [], threading.Event()
    url = server.script(429, Answer(200, body=b"whole", rest_after=rest)).url

    async def middleware(request, handler):
        seen.append(request.method)
        return await handler(request)

    async def main():
        async with queue.attach(aiohttp.ClientSession()) as session:
            content = (await session.get(url, middlewares=[middleware])).content
            gc.collect()
            rest.set()
            return await content.read(), len(session.connector._acquired)

    assert (asyncio.run(main()), seen, queue.stats().requests.started) == ((b"whole", 0), ["GET"] * 2, 2)


def test_the_dead_hosts_of_a_link_check_do_not_hold_up_the_live_ones(play, httpx):
    def answer(now, request):
        if request.url.host.startswith("dead"):
            raise httpx.ConnectError("refused") from ConnectionRefusedError()
        return 200

    async def check(queue, client):
        links = [f"http://{'live' if number % 5 else 'dead'}{number}.example" for number in range(600)]
        return [link async for link, task in queue.stream_async(client.get, links) if task.exception()]

    failed, sent = play(check, answer)
    assert len(failed) == 120 and all("dead" in link for link in failed)
    assert max(at for at, request in sent if "live" in request.url.host) < 30


def test_an_urgent_task_goes_ahead_of_requests_that_share_its_rate(play):
    async def job(queue, client):
        requests = asyncio.gather(*(client.get("/") for _ in range(20)))
        await asyncio.sleep(0.5)
        started_at = await queue.options(priority=1).add_async(asyncio.get_running_loop().time)
        await requests
        return started_at

    assert play(job, rate="1/s")[0] == 1


def test_retries_that_wait_behind_urgent_tasks_go_on(play):
    async def job(queue, client):
        async def get(host):
            return (await client.get(f"http://{host}/")).status_code

        async def urgent():
            stream = queue.options(priority=1).stream_async(get, ["up"] * 20)
            return [task.result() async for _, task in stream]

        ordinary = asyncio.gather(*(queue.add_async(get, "down") for _ in range(5)))
        await asyncio.sleep(0.5)
        return await asyncio.gather(urgent(), urgent(), ordinary)

    def answer(now, request):
        return 503 if request.url.host == "down" and now < 2 else 200

    assert play(job, answer, rate="20/s")[0] == [[200] * 20, [200] * 20, [200] * 5]


def test_a_request_outside_any_task_sits_out_a_named_wait_but_not_the_silence_after_it(httpx):
    clock = VirtualClock()

    def answer(request):
        return httpx.Response(503, headers={"Retry-After": "300"} if 1 < clock.now() < 200 else {})

    async def main():
        async with http_queue(clock=clock) as queue:
            with pytest.raises(GaveUp):
                await queue.attach(httpx.AsyncClient(transport=httpx.MockTransport(answer))).get("http://a")

    clock.run(main())
    assert 420 < clock.now() < 430


@pytest.mark.parametrize("has_been_called", [False, True])
def test_a_cooldown_for_a_host_holds_its_requests_and_no_others(play, has_been_called):
    async def job(queue, client):
        if has_been_called:
            await client.get("/")
        queue.cooldown_for(30, key="api.example")
        await asyncio.gather(client.get("/held"), client.get("https://other.example/free"))

    times = {request.url.path: at for at, request in play(job)[1]}
    assert times["/free"] < 1 and 30 <= times["/held"] < 31


def stream_rows(count, outcomes):
    async def job(queue, client):
        async def fetch(row):
            (await client.get(f"/{row}")).raise_for_status()

        async for row, task in queue.stream_async(fetch, range(count)):
            outcomes[row] = task.exception()

    return job


def failed_rows(outcomes):
    return {row for row, error in outcomes.items() if error}


def with_bad_rows(bad, status=500):
    return lambda _, request: status if int(request.url.path[1:]) in bad else 200


@pytest.mark.parametrize("seed", range(5))
def test_bad_rows_that_come_to_fill_every_slot_do_not_stop_the_batch(play, seed):
    random.seed(seed)
    bad, outcomes = set(random.sample(range(20, 580), 30)), {}
    play(stream_rows(600, outcomes), with_bad_rows(bad), concurrency=4, rate="5/s")
    assert len(outcomes) == 600
    assert failed_rows(outcomes) == bad


@pytest.mark.parametrize(("slots", "rows", "status"), [(1, 1, 502), (2, 2, 500), (2, 6, 500), (10, 10, 500)])
def test_a_row_that_was_never_tried_has_the_last_word_on_giving_up(play, slots, rows, status):
    bad, outcomes = set(range(50, 50 + rows)), {}
    play(stream_rows(300, outcomes), with_bad_rows(bad, status), concurrency=slots, rate="10/s")
    assert len(outcomes) == 300 and failed_rows(outcomes) == bad


@pytest.mark.parametrize("slots", [1, 4, "auto"])
def test_a_server_that_stays_down_is_given_up_on_however_few_the_slots(play, slots):
    outcomes, began = {}, []

    def answer(now, _):
        began.append(now)
        return 500 if now > 1 else 200

    with pytest.raises(GaveUp):
        play(stream_rows(50_000, outcomes), answer, concurrency=slots, rate="10/s")
    assert len(began) < 170 and 900 < began[-1] < 1150 and len(outcomes) < 1300


def test_on_one_slot_an_outage_of_500s_loses_nothing(play):
    outcomes = {}
    play(stream_rows(200, outcomes), lambda now, _: 500 if 1 < now < 400 else 200, concurrency=1, rate="10/s")
    assert len(outcomes) == 200 and not failed_rows(outcomes)


def test_on_one_slot_two_bad_rows_together_do_not_pass_for_an_outage(play):
    outcomes = {}
    _, sent = play(stream_rows(99, outcomes), with_bad_rows({7, 8, 30, 31}), concurrency=1, rate="10/s")
    assert failed_rows(outcomes) == {7, 8, 30, 31} and times_of(sent)[-1] < 4 * 950


def test_work_goes_on_once_a_revoked_key_is_mended(play):
    outcomes = {}

    async def job(queue, client):
        with pytest.raises(GaveUp):
            await stream_rows(5000, {})(queue, client)
        await asyncio.sleep(60)
        await stream_rows(300, outcomes)(queue, client)

    play(job, lambda now, _: 401 if now < 50 else 200)
    assert len(outcomes) == 300 and not failed_rows(outcomes)


def test_a_loop_whose_requests_are_over_may_block_to_shut_the_queue_down(httpx):
    async def main():
        queue = http_queue(rate=None)
        client = httpx.AsyncClient(transport=httpx.MockTransport(lambda request: httpx.Response(200)))
        queue.attach(client)
        for _ in range(5):
            await client.get("https://api.example")
        queue.options(retry=1).add(fail_once, [ValueError()])
        queue.shutdown()
        return queue.stats()

    def fail_once(errors):
        if errors:
            raise httpx.ConnectError("refused") from errors.pop()

    assert asyncio.run(main()).succeeded == 1


def test_requests_outside_any_task_lose_patience_though_they_were_never_sent(play):
    async def job(queue, client):
        await client.get("/")
        await asyncio.sleep(1)
        results = await asyncio.gather(*(client.get("/") for _ in range(100)), return_exceptions=True)
        return results, asyncio.get_running_loop().time()

    (results, ended_at), sent = play(job, lambda now, request: 503 if now > 0.5 else 200)
    assert len(sent) < 50
    assert all(isinstance(result, GaveUp) for result in results)
    assert 120 < ended_at < 125
