"""One contract for every attached client, against real servers."""

import asyncio
import gc
import gzip
import io
import json
import time
from concurrent.futures import CancelledError
from contextlib import ExitStack

import pytest

from taskqueue import Backoff, GaveUp, QueueClosed, Retry, TaskFailed, TaskTimeout, http_queue

from .attached import DRIVERS, until
from .clients import PATIENCE
from .server import CUT, DROP, HANG, Answer, serving

PAYLOAD = b"the whole payload"
THRICE = Retry(2, backoff=Backoff.fixed(0))


@pytest.fixture(params=DRIVERS)
def attach(request):
    """Gives a queue and a client that is attached to it. Settings of the queue go in `queue`."""
    with ExitStack() as stack:

        def attach(queue=(), key=None, **options):
            driver = DRIVERS[request.param](**options)
            stack.callback(driver.close)
            made = http_queue(**{"rate": None, "retry": THRICE} | dict(queue))
            stack.callback(made.abort)
            assert made.attach(driver.client, key=key) is driver.client
            return made, driver

        yield attach


def test_a_refusal_repeats_one_page_and_not_the_task(attach, server):
    queue, client = attach({"concurrency": 1})
    pages = [server.script(429, Answer(200, body=b"%d" % n)) for n in range(3)]
    task = queue.add(lambda: [client.fetch("GET", page.url) for page in pages])
    assert task.result(PATIENCE) == [(200, b"0"), (200, b"1"), (200, b"2")]
    assert (task.attempts, [page.hits for page in pages]) == (1, [2, 2, 2])
    assert (queue.stats().started, queue.stats().requests.started, queue.stats().throttled) == (1, 6, 3)


def test_each_hop_of_a_redirect_is_a_request(attach, server):
    _, client = attach()
    target = server.script(429, 500, 200)
    first = server.redirect(303, target.url)
    assert client.fetch("POST", first.url, body=PAYLOAD) == (200, b"{}")
    assert (first.methods, target.methods) == (["POST"], ["GET"] * 3)


@pytest.mark.parametrize("size", [10, 300_000])
@pytest.mark.parametrize("zipped", [False, True])
def test_the_last_refusal_is_handed_on_whole(attach, server, size, zipped):
    queue, client = attach()
    body = bytes(range(250)) * (size // 250) + b"end"
    answer = (
        Answer(429, {"Content-Encoding": "gzip"}, gzip.compress(body, 0))
        if zipped
        else Answer(429, body=body)
    )
    endpoint = server.script(answer)
    assert client.fetch("GET", endpoint.url) == (429, body)
    queue, client = attach()  # The first queue now holds this server.
    assert client.read(client.open("GET", endpoint.url)) == body
    until(lambda: queue.pending == 0)
    assert endpoint.hits == 6


def test_the_last_error_is_the_clients_own(attach, server, refusing_url):
    queue, client = attach()
    endpoint = server.script(DROP)
    for url in (endpoint.url, refusing_url):
        with pytest.raises(client.errors):
            client.fetch("GET", url)
    assert (endpoint.hits, queue.stats().requests.started, queue.pending) == (3, 6, 0)


@pytest.mark.parametrize("step", [500, 503, DROP, CUT])
def test_a_post_that_may_be_done_is_sent_once(attach, server, step):
    queue, client = attach()
    endpoint = server.script(step, 200)
    assert queue.add(lambda: client.fetch("POST", endpoint.url, body=PAYLOAD)[1][9]).exception(PATIENCE)
    assert endpoint.hits == 1


@pytest.mark.parametrize("step", [429, DROP])
@pytest.mark.parametrize("on", [None, lambda _: True], ids=["by default", "with a rule"])
def test_a_task_is_not_run_again_for_what_its_request_gave_up_on(attach, server, step, on):
    queue, client = attach()
    endpoint = server.script(step)
    view = queue.options(retry=Retry(2, on=on, backoff=Backoff.fixed(0)))
    task = client.add(view, "GET", endpoint.url)
    assert isinstance(task.exception(PATIENCE), TaskFailed if step == 429 else client.errors)
    assert (queue.stats().started, queue.stats().requests.started, endpoint.hits) == (1, 3, 3)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_refusal_in_a_body_is_seen_in_a_streamed_reply(attach, server, zipped):
    _, client = attach()
    body = json.dumps({"error": {"errors": [{"reason": "rateLimitExceeded"}]}}).encode()
    refusal = (
        Answer(403, {"Content-Encoding": "gzip"}, gzip.compress(body)) if zipped else Answer(403, body=body)
    )
    graphql = Answer(200, body=b'{"errors": [{"type": "RATE_LIMITED"}]}')
    endpoint = server.script(refusal, graphql, Answer(200, body=b'{"data": 1}'))
    assert client.read(client.open("POST", endpoint.url, body=b'{"query": "{a}"}')) == b'{"data": 1}'


def test_an_error_reply_that_breaks_off_still_raises_for_its_reader(attach, server):
    _, client = attach()
    response = client.open(
        "GET", server.script(Answer(404, {"Content-Length": "9", "Connection": "close"})).url
    )
    with pytest.raises(client.errors):
        client.read(response)


def test_spent_credit_stops_the_requests_that_follow(attach, server):
    _, client = attach()
    endpoint = server.script(Answer(429, body=b'{"error": {"code": "insufficient_quota"}}'))
    assert client.fetch("GET", endpoint.url)[0] == 429
    with pytest.raises(GaveUp):
        client.fetch("GET", endpoint.url)
    assert endpoint.hits == 1


@pytest.mark.parametrize("ending", ["read", "release", "drop"])
def test_a_streamed_reply_holds_its_slot(attach, server, rest, aside, ending):
    queue, client = attach({"concurrency": 1})
    responses = [client.open("GET", server.script(Answer(200, body=PAYLOAD, rest_after=rest)).url)]
    other = server.script(200)
    waiting = aside(client.fetch, "GET", other.url)
    until(lambda: queue.size == 1)
    assert other.hits == 0
    gc.disable()  # A drop must not depend on the collector, which an idle process never runs.
    try:
        if ending == "read":
            rest.set()
            assert client.read(responses[0]) == PAYLOAD
        elif ending == "release":
            client.release(responses[0])
        else:
            responses.clear()
            if client.loop:  # A free-threaded build frees it on the thread that made it, so that must wake.
                client.wait(asyncio.sleep(0))
        assert waiting.result(PATIENCE) == (200, b"{}")
    finally:
        gc.enable()


def test_a_caller_with_a_response_open_borrows_its_slot(attach, server, rest):
    queue, client = attach({"concurrency": 1})
    urls = [server.script(Answer(200, rest_after=rest)).url, server.script(429, 200).url]

    def nested():
        outer = client.open("GET", urls[0])
        return [client.fetch("GET", urls[1])[0] for _ in range(2)], client.release(outer)

    async def nested_async():
        outer = await client.send("GET", urls[0], stream=True)
        inner = [await client.send("GET", urls[1], stream=False) for _ in range(2)]
        rest.set()
        await (outer.aread() if hasattr(outer, "aread") else outer.read())
        return [getattr(response, "status", None) or response.status_code for response in inner], None

    assert (client.wait(nested_async()) if client.loop else nested())[0] == [200, 200]
    until(lambda: queue.pending == 0)


@pytest.mark.parametrize("kind", ["bytes", "file", "buffer", "form"])
def test_an_upload_is_sent_again_byte_for_byte(attach, server, tmp_path, kind):
    _, client = attach()
    if kind in ("file", "buffer") and client.loop and hasattr(client.client, "aclose"):
        pytest.skip("an asynchronous httpx client takes no blocking file as its content")
    endpoint = server.script(429, DROP, 200)
    (tmp_path / "upload").write_bytes(PAYLOAD)
    with io.BytesIO(PAYLOAD) if kind == "buffer" else (tmp_path / "upload").open("rb") as file:
        options = (
            {"form": {"upload": file}} if kind == "form" else {"body": PAYLOAD if kind == "bytes" else file}
        )
        assert client.fetch("PUT", endpoint.url, **options)[0] == 200
    assert endpoint.bodies == [endpoint.bodies[0]] * 3 and PAYLOAD in endpoint.bodies[0]


def test_a_generator_is_sent_once(attach, server):
    _, client = attach()
    endpoint = server.script(429, 200)
    assert client.fetch("PUT", endpoint.url, body=client.pieces(PAYLOAD[:5], PAYLOAD[5:]))[0] == 429
    assert endpoint.bodies == [PAYLOAD]


def test_a_generator_that_never_left_is_tried_again(attach, refusing_url):
    queue, client = attach()
    with pytest.raises(client.errors):
        client.fetch("POST", refusing_url, body=client.pieces(PAYLOAD))
    assert queue.stats().requests.started == 3


def test_cancelling_a_task_takes_its_request_out_of_the_line(attach, server):
    queue, client = attach()
    endpoint = server.script(Answer(429, {"Retry-After": "600"}))
    task = client.add(queue, "GET", endpoint.url)
    until(lambda: queue.size == 1 and queue.stats().throttled)
    task.cancel() if client.loop else task.abort()
    until(lambda: queue.pending == queue.size == 0)
    assert endpoint.hits == 1


@pytest.mark.parametrize("by", ["its caller", "abort", "deadline"])
def test_a_coroutine_is_stopped_in_mid_request(attach, server, by):
    queue, client = attach({"deadline": 0.2 if by == "deadline" else None})
    if client.loop is None:
        pytest.skip("a thread cannot be stopped")
    endpoint = server.script(HANG)
    call = client.begin(client.send("GET", endpoint.url, stream=False))
    if by != "deadline":
        assert endpoint.arrived.acquire(timeout=PATIENCE)
        queue.abort() if by == "abort" else call.cancel()
    with pytest.raises({"its caller": CancelledError, "abort": QueueClosed, "deadline": TaskTimeout}[by]):
        call.result(PATIENCE)
    until(lambda: queue.pending == 0)


def test_shutdown_does_not_wait_for_a_response_that_is_read_after_it(attach, server, rest, aside):
    queue, client = attach()
    response = client.open("GET", server.script(Answer(200, body=PAYLOAD, rest_after=rest)).url)
    aside(queue.shutdown).result(PATIENCE)
    rest.set()
    assert (queue.pending, client.read(response)) == (0, PAYLOAD)


def test_a_proxy_is_kept(attach, server, refusing_url):
    _, client = attach(proxy=server.url)
    endpoint = server.script(429, 200)
    url = endpoint.url.replace(server.url + "/", refusing_url)
    assert client.fetch("GET", url) == (200, b"{}")
    assert endpoint.targets == [url, url]


def test_a_private_certificate_is_kept_and_an_unknown_one_is_final(attach, private):
    server, certificate = private
    url = server.script(429, 200).url
    assert attach(authority=certificate)[1].fetch("GET", url) == (200, b"{}")
    queue, client = attach()
    with pytest.raises(client.errors, match=r"(?i)certificate"):
        client.fetch("GET", url)
    assert queue.stats().requests.started == 1


def test_time_in_the_queue_is_not_the_clients(attach, server, aside):
    queue, client = attach({"retry": 5}, timeout=0.15)
    queue.pause()
    call = aside(client.fetch, "GET", server.script(200).url)
    until(lambda: queue.size == 1)
    time.sleep(0.2)
    queue.resume()
    assert call.result(PATIENCE)[0] == 200


@pytest.mark.parametrize("stalls", ["headers", "body"])
def test_the_clients_timeout_still_holds(attach, server, rest, stalls):
    queue, client = attach({"retry": 0}, timeout=0.05)
    with pytest.raises(client.errors):
        client.fetch("GET", server.script(HANG if stalls == "headers" else Answer(200, rest_after=rest)).url)
    until(lambda: queue.pending == 0)


def test_each_host_is_held_by_itself(attach, server):
    queue, client = attach({"retry": 0})
    with serving() as other:
        assert client.fetch("GET", other.script(Answer(429, {"Retry-After": "600"})).url)[0] == 429
        assert client.fetch("GET", server.script(200).url)[0] == 200
        assert queue.stats(key=f"127.0.0.1:{other.server_port}").cooldown_remaining > 500


def test_a_key_of_the_users_own(attach, server):
    queue, client = attach({"retry": 0}, key=lambda request: request.method)
    url = server.script(Answer(429, {"Retry-After": "600"}), 200).url
    assert [client.fetch(method, url)[0] for method in ("POST", "GET")] == [429, 200]
    assert queue.stats(key="POST").cooldown_remaining > 500


def test_the_queues_deadline_bounds_a_request(attach, server):
    _, client = attach({"deadline": 30})
    with pytest.raises(TaskTimeout):
        client.fetch("GET", server.script(Answer(429, {"Retry-After": "600"})).url)


def test_the_latest_attach_sets_the_key(attach, server):
    queue, client = attach()
    queue.attach(client.client, key=lambda request: "search")
    client.fetch("GET", server.script(200).url)
    assert queue.stats(key="search").succeeded == 1


def test_a_closed_queue_refuses_and_a_new_one_takes_over(attach, server):
    queue, client = attach()
    url = server.script(200).url
    queue.attach(client.client)
    client.fetch("GET", url)
    queue.shutdown()
    with pytest.raises(QueueClosed):
        client.fetch("GET", url)
    with http_queue() as second:
        second.attach(client.client)
        assert client.fetch("GET", url)[0] == 200
    assert (queue.stats().requests.started, second.stats().requests.started) == (1, 1)
