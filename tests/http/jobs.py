"""Whole jobs with an attached client, on virtual time."""

import asyncio
import inspect
import random

import pytest

from taskqueue import http_queue
from taskqueue.testing import VirtualClock

httpx = pytest.importorskip("httpx")


def run_attached(job, answer=lambda now, request: 200, latency=0.05, **settings):
    """Runs `job(queue, client)`. Gives its result, and the requests that were sent with their times.

    `answer` gives a status, a response, or an exception class, and may be a coroutine function.
    """
    clock = VirtualClock()
    sent = []
    random.seed(0)  # For the jitter of backoffs.

    async def handle(request):
        sent.append((clock.now(), request))
        reply = answer(clock.now(), request)
        reply = await reply if inspect.isawaitable(reply) else await asyncio.sleep(latency, reply)
        if isinstance(reply, type):
            raise reply("")
        return httpx.Response(reply) if isinstance(reply, int) else reply

    async def main():
        client = httpx.AsyncClient(transport=httpx.MockTransport(handle), base_url="https://api.example")
        async with http_queue(clock=clock, **settings) as queue:
            return await job(queue, queue.attach(client))

    return clock.run(main()), sent


def now():
    return asyncio.get_running_loop().time()
