"""The cost of a request through `attach`, on a mock transport and against a real server.

The stack is httpx-retries around httpx-limiter, which is only asynchronous. Told nothing, the queue
paces its first few thousand requests while it looks for a limit. The ratios are of processor time after
that, and the last line gives the time that the start takes.
"""

import asyncio
import multiprocessing
import time
from contextlib import closing, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import httpx
from httpx_limiter import AsyncRateLimitedTransport, Rate
from httpx_limiter.aiolimiter import AiolimiterAsyncLimiter
from httpx_retries import RetryTransport

from taskqueue import http_queue
from tests.support.nginx import nginx

from .compare import compare

REQUESTS = 1000
SHORT_ROUND = 100  # A small difference needs many rounds.
WARM_UP = 6000
ROUNDS = 7
GIVEN = {"concurrency": 8, "rate": "1000000/s"}
URL = "https://api.example/items"


def transport():
    return httpx.MockTransport(lambda request: httpx.Response(200, json={"id": 1}))


def stacked():
    limiter = AiolimiterAsyncLimiter.create(Rate.create(10**9))
    return RetryTransport(AsyncRateLimitedTransport(limiter=limiter, transport=transport()))


def blocking(is_attached, url=URL, **limits):
    mock = transport() if url == URL else None
    with http_queue(**limits) as queue, httpx.Client(transport=mock, trust_env=False) as client:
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


def serve_rounds(pipe, library, url, has_queue):
    """In a process of its own, because a library stays wrapped once anything has been attached."""
    with http_queue() as queue, getter(library, url) as get_all:
        if has_queue:
            queue.attach("api.example")
        get_all()
        while pipe.recv():
            began = time.process_time()
            get_all()
            pipe.send(time.process_time() - began)


@contextmanager
def getter(library, url):
    """Gives a function that makes one round's requests."""

    async def new_session():
        return import_module("aiohttp").ClientSession()

    async def get_all_async():
        for _ in range(SHORT_ROUND):
            async with client.get(url) as response:
                await response.read()

    def get_all():
        for _ in range(SHORT_ROUND):
            client.get(url)

    if library == "aiohttp":
        with closing(asyncio.new_event_loop()) as loop:
            client = loop.run_until_complete(new_session())
            yield lambda: loop.run_until_complete(get_all_async())
            loop.run_until_complete(client.close())
    else:
        with (
            httpx.Client(trust_env=False)
            if library == "httpx"
            else import_module(library).Session() as client
        ):
            if library == "requests":
                client.trust_env = False
            yield get_all


@contextmanager
def contender(*args):
    def measure():
        ours.send(True)
        return ours.recv()

    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve_rounds, args=(theirs, *args), daemon=True)
    process.start()
    theirs.close()
    yield measure
    ours.send(False)
    process.join()


def other_hosts(url):
    for library in filter(find_spec, ("httpx", "requests", "aiohttp")):
        with contender(library, url, True) as ours, contender(library, url, False) as theirs:
            title = f"{library}, a host that is not attached / no queue"
            compare(title, ours, theirs, per=SHORT_ROUND, target=1.03, rounds=41)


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
        ("attached Client / bare", lambda: blocking(True), lambda: blocking(False), 1.4),
        ("  under a given rate and cap", lambda: blocking(True, **GIVEN), lambda: blocking(False), 1.4),
        ("attached AsyncClient / bare", on_a_loop(transport, True), on_a_loop(transport), 1.4),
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
        other_hosts(url)
    print(f"the first {REQUESTS} requests of a new queue, one after another, take {start_up():.1f} s")
