"""Against a real limiter, nothing is lost."""

import asyncio
from collections.abc import Iterator
from typing import Any

import pytest

from taskqueue import Backoff, Retry, http_queue
from tests.support.nginx import nginx, nginx_with_http2

from .clients import PATIENCE, Client, status

REQUESTS = 40


@pytest.fixture
def url() -> Iterator[str]:
    with nginx(rate=100, burst=10) as url:
        yield url


def test_with_nothing_told(url: str) -> None:
    send = Client.named("urllib").send
    with http_queue() as queue:
        tasks = [queue.add(send, "GET", url, PATIENCE) for _ in range(REQUESTS)]
    assert [status(task.result()) for task in tasks] == [200] * REQUESTS


def test_from_a_loop(url: str) -> None:
    httpx = pytest.importorskip("httpx")

    async def main() -> list[Any]:
        async with httpx.AsyncClient(trust_env=False) as client, http_queue(rate="200/s") as queue:
            return await asyncio.gather(*(queue.add_async(client.get, url) for _ in range(REQUESTS)))

    assert [response.status_code for response in asyncio.run(main())] == [200] * REQUESTS


def test_with_no_rate_every_refusal_is_made_good(session: Any) -> None:
    retry = Retry(1000, backoff=Backoff.fixed(0.05, jitter=1))
    with nginx(rate=10, burst=0) as url, http_queue(rate=None, retry=retry) as queue:
        tasks = [queue.add(session.get, url) for _ in range(8)]
    assert [task.result().status_code for task in tasks] == [200] * 8
    assert queue.stats().requests.retried > 0


@pytest.mark.slow
@pytest.mark.parametrize("on", ["threads", "a loop"])
def test_no_get_is_lost_when_an_http2_connection_is_ended(on: str) -> None:
    httpx = pytest.importorskip("httpx")
    pytest.importorskip("h2")
    options = {"http1": False, "http2": True, "trust_env": False, "verify": False}

    async def main(url: str) -> list[Any]:
        async with httpx.AsyncClient(**options) as client, http_queue() as queue:
            return await asyncio.gather(*(queue.add_async(client.get, url) for _ in range(2000)))

    with nginx_with_http2(requests_per_connection=100) as url:
        if on == "threads":
            with httpx.Client(**options) as client, http_queue() as queue:
                responses = list(queue.map(client.get, [url] * 2000))
        else:
            responses = asyncio.run(main(url))
    assert [(it.status_code, it.http_version) for it in responses] == [(200, "HTTP/2")] * 2000
