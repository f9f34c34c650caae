"""SDKs make their credentials after the wait and for each attempt, against a server that checks their age."""

import asyncio
import inspect
import os
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from taskqueue import Backoff, Retry, http_queue
from tests.support.llm import create

pytestmark = pytest.mark.slow

WAIT = 0.4  # A credential that was made before it is too old.


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)


def new_token():
    return repr(time.monotonic())


async def new_token_async():
    return new_token()


@contextmanager
def checking(header):
    """Refuses the first good token, and rejects any that is old or used. Gives its URL and its statuses."""
    statuses = []
    used = set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            token = self.headers[header].removeprefix("Bearer ")
            is_good = token not in used and time.monotonic() - float(token) < WAIT
            used.add(token)
            statuses.append(401 if not is_good else 200 if statuses else 429)
            self.send_response_only(statuses[-1])
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", statuses
        finally:
            server.shutdown()


@contextmanager
def waiting_before_each_attempt(target):
    with http_queue(rate=None, retry=Retry(1, backoff=Backoff.fixed(WAIT))) as queue:
        queue.attach(target)
        queue.pause()
        resuming = threading.Timer(2 * WAIT, queue.resume)
        resuming.start()
        yield
        resuming.join()


def azure_options(url):
    return {"azure_endpoint": url, "api_version": "2024-02-01", "max_retries": 0}


@pytest.mark.parametrize("by_host", [False, True])
def test_azure_openai(by_host):
    openai = pytest.importorskip("openai")
    with (
        checking("Authorization") as (url, statuses),
        openai.AzureOpenAI(azure_ad_token_provider=new_token, **azure_options(url)) as llm,
        waiting_before_each_attempt(url if by_host else llm),
    ):
        create(llm, "Hello")
    assert statuses == [429, 200]


@pytest.mark.parametrize(("by_host", "provider"), [(False, new_token), (True, new_token_async)])
def test_async_azure_openai(by_host, provider):
    openai = pytest.importorskip("openai")

    async def main(url):
        async with openai.AsyncAzureOpenAI(azure_ad_token_provider=provider, **azure_options(url)) as llm:
            with waiting_before_each_attempt(url if by_host else llm):
                await create(llm, "Hello")

    with checking("Authorization") as (url, statuses):
        asyncio.run(main(url))
    assert statuses == [429, 200]


@pytest.mark.parametrize("is_async", [False, True])
def test_anthropic_on_bedrock(monkeypatch, is_async):
    anthropic = pytest.importorskip("anthropic")
    signer = pytest.importorskip("botocore.auth").SigV4Auth
    add_auth = signer.add_auth
    monkeypatch.setattr(signer, "add_auth", lambda self, request: stamp(request) or add_auth(self, request))
    keys = {"aws_access_key": "test", "aws_secret_key": "test", "aws_region": "us-east-1"}

    async def main(url):
        async with anthropic.AsyncAnthropicBedrock(base_url=url, max_retries=0, **keys) as llm:
            with waiting_before_each_attempt(url):
                await create(llm, "Hello")

    with checking("X-Signed-At") as (url, statuses):
        if is_async:
            asyncio.run(main(url))
        else:
            with (
                anthropic.AnthropicBedrock(base_url=url, max_retries=0, **keys) as llm,
                waiting_before_each_attempt(llm),
            ):
                create(llm, "Hello")
    assert statuses == [429, 200]


def aws_options(url):
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    return {"endpoint_url": url, "region_name": "us-east-1", **keys}


def stamp(request, **_):
    """A signature's own date is in whole seconds, so a finer one is signed with it."""
    del request.headers["X-Signed-At"]
    request.headers["X-Signed-At"] = new_token()


def test_boto3():
    boto3 = pytest.importorskip("boto3")
    with checking("X-Signed-At") as (url, statuses):
        client = boto3.Session().client("dynamodb", **aws_options(url))
        client.meta.events.register("before-sign", stamp)
        with waiting_before_each_attempt(url):
            reply = client.list_tables()
    assert (statuses, reply["ResponseMetadata"]["RetryAttempts"]) == ([429, 200], 0)


def test_aiobotocore():
    session = pytest.importorskip("aiobotocore.session").get_session()

    async def main(url):
        async with session.create_client("dynamodb", **aws_options(url)) as client:
            client.meta.events.register("before-sign", stamp)
            with waiting_before_each_attempt(url):
                return await client.list_tables()

    with checking("X-Signed-At") as (url, statuses):
        reply = asyncio.run(main(url))
    assert (statuses, reply["ResponseMetadata"]["RetryAttempts"]) == ([429, 200], 0)


def test_an_admin_call_is_retried_with_the_admins_key(server):
    openai = pytest.importorskip("openai")
    endpoint = server.script(429, 200)
    if "admin_api_key" not in inspect.signature(openai.OpenAI).parameters:
        pytest.skip("this version has no admin's key")
    with (
        openai.OpenAI(api_key=lambda: "project", admin_api_key="admin", base_url=endpoint.url) as llm,
        http_queue(rate=None, retry=Retry(1, backoff=Backoff.fixed(0))) as queue,
    ):
        queue.attach(llm).admin.organization.users.retrieve("1")
    assert [headers["Authorization"] for headers in endpoint.headers] == ["Bearer admin"] * 2
