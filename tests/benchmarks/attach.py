"""The cost of a request through `attach`, on a mock transport.

The stack is httpx-retries around httpx-limiter, which is only asynchronous. No limit ever binds.
"""

import asyncio
import time

import httpx
from httpx_limiter import AsyncRateLimitedTransport, Rate
from httpx_limiter.aiolimiter import AiolimiterAsyncLimiter
from httpx_retries import RetryTransport

from taskqueue import http_queue

from .compare import compare

REQUESTS = 1000
ROUNDS = 15
URL = "https://api.example/items"


def transport():
    return httpx.MockTransport(lambda request: httpx.Response(200, json={"id": 1}))


def stacked():
    limiter = AiolimiterAsyncLimiter.create(Rate.create(10**9))
    return RetryTransport(AsyncRateLimitedTransport(limiter=limiter, transport=transport()))


# The time is the processor's: told nothing, the queue paces its first requests, and that wait is no cost.


def blocking(is_attached):
    with http_queue() as queue, httpx.Client(transport=transport()) as client:
        get = (queue.attach(client) if is_attached else client).get
        for _ in range(REQUESTS):
            get(URL)
        began = time.process_time()
        for _ in range(REQUESTS):
            get(URL)
        return time.process_time() - began


async def asynchronous(make_transport, is_attached=False):
    async with http_queue() as queue, httpx.AsyncClient(transport=make_transport()) as client:
        get = (queue.attach(client) if is_attached else client).get
        for _ in range(REQUESTS):
            await get(URL)
        began = time.process_time()
        for _ in range(REQUESTS):
            await get(URL)
        return time.process_time() - began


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
