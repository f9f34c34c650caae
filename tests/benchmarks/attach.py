"""The cost of a request through `attach`, on a mock transport and against a real server.

The stack is httpx-retries around httpx-limiter, which is only asynchronous. Told nothing, the queue
paces its first few thousand requests while it looks for a limit. The ratios are of processor time after
that, and the last line gives the time that the start takes.
"""

import asyncio
import time
from functools import partial

import httpx
from httpx_limiter import AsyncRateLimitedTransport, Rate
from httpx_limiter.aiolimiter import AiolimiterAsyncLimiter
from httpx_retries import RetryTransport

from taskqueue import http_queue
from tests.support.nginx import nginx

from .compare import compare

REQUESTS = 1000
WARM_UP = 6000
ROUNDS = 7
URL = "https://api.example/items"


def transport():
    return httpx.MockTransport(lambda request: httpx.Response(200, json={"id": 1}))


def stacked():
    limiter = AiolimiterAsyncLimiter.create(Rate.create(10**9))
    return RetryTransport(AsyncRateLimitedTransport(limiter=limiter, transport=transport()))


def blocking(is_attached, url=URL):
    mock = transport() if url == URL else None
    with http_queue() as queue, httpx.Client(transport=mock, trust_env=False) as client:
        get = (queue.attach(client) if is_attached else client).get
        for _ in range(WARM_UP):
            get(url)
        began = time.process_time()
        for _ in range(REQUESTS):
            get(url)
        return time.process_time() - began


async def asynchronous(make_transport, is_attached=False):
    async with http_queue() as queue, httpx.AsyncClient(transport=make_transport()) as client:
        get = (queue.attach(client) if is_attached else client).get
        for _ in range(WARM_UP):
            await get(URL)
        began = time.process_time()
        for _ in range(REQUESTS):
            await get(URL)
        return time.process_time() - began


def start_up():
    with http_queue() as queue, queue.attach(httpx.Client(transport=transport())) as client:
        began = time.perf_counter()
        for _ in range(REQUESTS):
            client.get(URL)
        return time.perf_counter() - began


def main():
    def on_a_loop(*args):
        return lambda: asyncio.run(asynchronous(*args))

    for title, ours, theirs, target in [
        ("attached Client / bare", lambda: blocking(True), lambda: blocking(False), 1.3),
        ("attached AsyncClient / bare", on_a_loop(transport, True), on_a_loop(transport), 1.3),
        (
            "attached AsyncClient / limiter and retry stack",
            on_a_loop(transport, True),
            on_a_loop(stacked),
            1.0,
        ),
    ]:
        compare(title, ours, theirs, per=REQUESTS, target=target, rounds=ROUNDS)
    with nginx(rate=10**6, burst=10**6) as url:
        ours, theirs = (partial(blocking, is_attached, url) for is_attached in (True, False))
        compare("attached Client / bare, against nginx on loopback", ours, theirs, per=REQUESTS)
    print(f"the first {REQUESTS} requests of a new queue, one after another, take {start_up():.1f} s")
