"""Which POSTs are sent again, and how often, through any client whose host is attached."""

import asyncio
import json
import os
import urllib.request
from contextlib import closing

import pytest

from taskqueue import Backoff, Retry, http_queue

from .server import CUT, DROP, HANG, Answer

KEY = {"Idempotency-Key": "1"}
ASKING = {"model": "small"}


def with_httpx(url, body, headers, timeout):
    with pytest.importorskip("httpx").Client(trust_env=False, verify=False) as client:
        client.post(url, content=body, headers=headers, timeout=timeout).raise_for_status()


def with_requests(url, body, headers, timeout):
    pytest.importorskip("requests").post(url, body, headers=headers, timeout=timeout).raise_for_status()


def with_aiohttp(url, body, headers, timeout):
    aiohttp = pytest.importorskip("aiohttp")

    async def main():
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=timeout)) as session,
            session.post(url, data=body, headers=headers, raise_for_status=True) as response,
        ):
            await response.read()

    asyncio.run(main())


def with_urllib3(url, body, headers, timeout):
    with pytest.importorskip("urllib3").PoolManager() as pool:
        return pool.request("POST", url, body=body, headers=headers, timeout=timeout)


def with_urllib(url, body, headers, timeout):
    with urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=timeout) as response:
        response.read()


def with_httplib2(url, body, headers, timeout):
    with closing(pytest.importorskip("httplib2").Http(timeout=timeout, proxy_info=None)) as http:
        http.request(url, "POST", body, headers)


@pytest.fixture(params=[with_httpx, with_requests, with_aiohttp, with_urllib3, with_urllib, with_httplib2])
def send(request):
    if request.param is not with_urllib:
        pytest.importorskip(request.param.__name__.removeprefix("with_"))
    return request.param


@pytest.fixture
def queue(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http_queue(rate=None, retry=Retry(5, backoff=Backoff.fixed(0))) as queue:
        queue.attach(server.url)
        yield queue


def post(view, send, url, call=ASKING, headers={}, timeout=30):  # noqa: B006
    """Gives the error of the task that sends it."""
    return view.add(send, url, json.dumps(call).encode(), headers, timeout).exception()


@pytest.mark.parametrize(("path", "headers", "hits"), [("", KEY, 5), ("/embeddings", {}, 5), ("", {}, 1)])
def test_a_key_or_inference_makes_a_post_repeatable(queue, server, send, path, headers, hits):
    endpoint = server.script(500, 502, 503, 500, 200)
    post(queue, send, endpoint.url + path, headers=headers)
    assert endpoint.hits == hits


@pytest.mark.parametrize(
    ("step", "path", "headers"), [(DROP, "", KEY), (CUT, "", KEY), (CUT, "/chat", {}), (HANG, "/chat", {})]
)
def test_what_may_be_paid_for_is_sent_three_times(queue, server, send, step, path, headers):
    endpoint = server.script(step)
    assert post(queue, send, endpoint.url + path, headers=headers, timeout=0.1 if step == HANG else 30)
    # These two hand over a reply before its body has come, unless it is a model's, which may hide an error.
    sends = 1 if (step, path) == (CUT, "") and send.__name__ in ("with_aiohttp", "with_urllib") else 3
    assert all(endpoint.arrived.acquire(timeout=5) for _ in range(sends))  # A timeout may come first.
    assert endpoint.hits == sends


@pytest.mark.parametrize(
    ("path", "call", "hits"),
    [
        ("/v1/messages", ASKING, 2),
        ("/v1beta/models/small:generateContent", {}, 2),
        ("/openai/deployments/small/chat/completions", {}, 2),
        ("/responses", ASKING | {"tools": [{"type": "function"}]}, 2),
        ("/responses", ASKING | {"tools": [{"type": "mcp"}]}, 1),
        ("/responses", ASKING | {"conversation": "1"}, 1),
        ("/responses", ASKING | {"background": True}, 1),
        ("/responses", ASKING | {"background": False}, 2),
        ("/v1/messages", ASKING | {"mcp_servers": [{"url": "https://tools.example"}]}, 1),
        ("/v1/chat", ASKING | {"conversation_id": "1"}, 1),
        ("/v1beta/models/small:batchEmbedContents", {}, 2),
        ("/v1beta/models/small:countTokens", {}, 2),
        ("/v1beta/models/small:batchGenerateContent", {}, 1),
        ("/v1/publishers/google/models/small:predict", {}, 2),
        ("/v1/publishers/anthropic/models/small:rawPredict", {}, 2),
        ("/v1/publishers/google/models/small:predictLongRunning", {}, 1),
        ("/api/generate", ASKING, 2),
        ("/api/generate", {"report": 1}, 1),
        ("/v1/messages/count_tokens", ASKING, 2),
        ("/v1/moderations", {"input": "Hello"}, 2),
        ("/v1/fine_tuning/jobs", ASKING, 1),
        ("/chat", {"text": "Hello"}, 1),
        ("/functions/small/invoke", ASKING, 1),
    ],
)
def test_what_counts_as_inference(queue, server, path, call, hits):
    endpoint = server.script(500, 200)
    post(queue, with_urllib, endpoint.url + path, call)
    assert endpoint.hits == hits


@pytest.mark.parametrize(("idempotent", "headers", "hits"), [(True, {}, 2), (False, KEY, 1)])
def test_a_view_decides_for_the_requests_of_its_tasks(queue, server, send, idempotent, headers, hits):
    endpoint = server.script(500, 200)
    post(queue.options(idempotent=idempotent), send, endpoint.url, headers=headers)
    assert endpoint.hits == hits


@pytest.mark.parametrize(
    ("of_queue", "of_view", "hits"), [(None, True, 2), (True, False, 1), (False, True, 2)]
)
def test_a_view_decides_for_tasks_with_nothing_attached(server, of_queue, of_view, hits):
    endpoint = server.script(500, 200)
    with http_queue(rate=None, idempotent=of_queue, retry=Retry(1, backoff=Backoff.fixed(0))) as queue:
        post(queue.options(idempotent=of_view), with_httpx, endpoint.url)
    assert endpoint.hits == hits


def test_a_gateways_200_with_an_error_is_retried(queue, server, send):
    errors = (Answer(200, body=b'\n {"error": {"code": %d}}' % status) for status in (429, 502))
    endpoint = server.script(*errors, 200)
    assert post(queue, send, f"{endpoint.url}/chat/completions") is None
    assert endpoint.hits == 3


@pytest.mark.slow
def test_stripes_key_makes_its_posts_repeatable(queue, server, monkeypatch):
    stripe = pytest.importorskip("stripe")
    monkeypatch.setattr(stripe, "enable_telemetry", False)
    endpoint = server.script(DROP)
    client = stripe.StripeClient("sk_test_dummy", base_addresses={"api": endpoint.url}, max_network_retries=0)
    assert isinstance(queue.add(client.v1.customers.create).exception(), stripe.APIConnectionError)
    assert endpoint.hits == 3


@pytest.mark.slow
def test_botocore_resends_inference_as_its_own_settings_say(queue, server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    boto3 = pytest.importorskip("boto3")
    config = pytest.importorskip("botocore.config").Config(retries={"total_max_attempts": 2})
    endpoint = server.script(DROP)
    session = boto3.Session("test", "test", region_name="us-east-1")
    client = session.client("bedrock-runtime", endpoint_url=endpoint.url, config=config)
    assert queue.add(client.invoke_model, modelId="small", body=b"{}").exception() is not None
    assert (endpoint.hits, queue.stats().requests.started) == (2, 2)


@pytest.mark.parametrize(("headers", "hits"), [(KEY, 2), ({}, 1)])
def test_a_key_makes_a_patch_repeatable(queue, server, session, headers, hits):
    endpoint = server.script(500, 200)
    session.patch(endpoint.url, headers=headers)
    assert endpoint.hits == hits
