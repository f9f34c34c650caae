"""Real requests to servers with limits, with 50 ms of latency: medians of three runs.

python -m tests.benchmarks.unknown_limits [server ...]
"""

import asyncio
import itertools
import logging
import random
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from multiprocessing import get_context
from statistics import median
from typing import NamedTuple
from urllib.request import HTTPHandler, build_opener

import aiolimiter
import tenacity

from docs.examples.servers import serve
from taskqueue import http_queue
from tests.benchmarks.flask_apps import gunicorn
from tests.benchmarks.limiters import FixedWindow, LeakyBucket, MovingLimit, Server, SlidingWindow
from tests.support.nginx import nginx, nginx_with_cap
from tests.support.programs import find

LATENCY, SLOTS, RUNS = 0.05, 32, 3
STAGES = [(100, 15), (40, 15), (150, 15)]


class Client(HTTPHandler):
    """Adds the latency, which loopback lacks, and records when each answer came.

    It does so on the connection, as the queue repeats a request unseen by its caller.
    """

    def __init__(self, url, timeout):
        super().__init__()
        self.url, self.timeout, self.began = url, timeout, time.monotonic()
        self.successes, self.refusals = [], []
        self._opener = build_opener(self)
        self._connection = type("Recorded", (RecordedConnection,), {"client": self})

    def now(self):
        return time.monotonic() - self.began

    def http_open(self, request):
        return self.do_open(self._connection, request)

    def get(self, _=None):
        with self._opener.open(self.url, timeout=self.timeout) as response:
            response.read()
        return response


class RecordedConnection(HTTPConnection):
    client: Client

    def connect(self):
        time.sleep(LATENCY)  # Any later, it would keep a worker of the server waiting.
        super().connect()

    def getresponse(self):
        answers = self.client.refusals  # Timeouts too.
        try:
            response = super().getresponse()
            if response.status == 200:
                answers = self.client.successes
            return response
        finally:
            answers.append(self.client.now())


def ours(client, count, **options):
    with http_queue(**options) as queue:
        for _, task in queue.stream(client.get, range(count) if count else itertools.count()):
            task.exception()
            if not count and client.now() > sum(seconds for _, seconds in STAGES):
                break


def persistently(fn):
    """It retries for two minutes, and then the item is lost."""
    wait, stop = tenacity.wait_random_exponential(0.1, 1), tenacity.stop_after_delay(120)
    return tenacity.retry(wait=wait, stop=stop, retry_error_callback=lambda _: None)(fn)


def pool_with_tenacity(client, count):
    with ThreadPoolExecutor(SLOTS) as pool:
        get = persistently(client.get)
        list(pool.map(lambda _: client.now() < 120 and get(), range(count)))


def with_aiolimiter(client, count, settings):
    async def main():
        limiter, slots = aiolimiter.AsyncLimiter(*settings), asyncio.Semaphore(SLOTS)

        @persistently
        async def get():
            async with slots, limiter:
                await asyncio.get_running_loop().run_in_executor(pool, client.get)

        await asyncio.gather(*(get() for _ in range(count)))

    with ThreadPoolExecutor(SLOTS) as pool:
        asyncio.run(main())


@contextmanager
def modelled(limiter, **settings):
    lock, server = threading.Lock(), Server(limiter, seed=random.randrange(10**6), **settings)

    def answer(*_):
        with lock:
            refused, retry_after = server.answer(time.monotonic())
        return 429 if refused else 200, b"", {"Retry-After": retry_after} if retry_after else {}

    with serve(answer) as url:
        yield url


@contextmanager
def capped_by_nginx(cap, seconds):
    def answer(*_):
        time.sleep(seconds)
        return 200, b"", {}

    with serve(answer) as upstream, nginx_with_cap(cap, upstream) as url:
        yield url


class Target(NamedTuple):
    start: Callable  # Gives a context manager that yields the URL.
    capacity: float  # Successes a second.
    timeout: float = 30
    head_start: float = 0  # Seconds' worth of calls that it admits at once.
    side_by_side: int = RUNS  # Most runs are asleep for most of the time.


SERVERS = {
    "limit_req": Target(lambda: nginx(100, 10), 100),
    "limit_conn": Target(lambda: capped_by_nginx(10, 0.5), 10 / 0.5),
    "flask-limiter": Target(lambda: gunicorn("limited_app('100 per 10 seconds')", "--threads=4"), 10, 30, 5),
    "gunicorn": Target(lambda: gunicorn("new_app(0.2)", "--workers=4"), 4 / 0.2, timeout=1),
    "sliding": Target(lambda: modelled(SlidingWindow(500, 2)), 250, side_by_side=1),
    "moving": Target(lambda: modelled(MovingLimit(STAGES, 10, time.monotonic())), (100 + 40 + 150) / 3),
    "window": Target(lambda: modelled(FixedWindow(100, 1, random.random()), retry_after=True), 100),
    "noisy": Target(lambda: modelled(LeakyBucket(100, 10), noise=0.05), 100),
}
OURS, POOL = ("ours, told nothing", ours), ("a pool of 32, tenacity", pool_with_tenacity)
TOLD = [
    ('ours, told "100/s"', partial(ours, rate="100/s")),
    ("aiolimiter(100, 1), tenacity", partial(with_aiolimiter, settings=(100, 1))),
    ("aiolimiter(1, 0.01), tenacity", partial(with_aiolimiter, settings=(1, 0.01))),
]
ROWS = [
    *(("limit_req", 3000, *client) for client in (OURS, POOL, *TOLD)),
    *(("limit_conn", 800, *client) for client in (OURS, POOL)),
    *(("flask-limiter", 350, *client) for client in (OURS, POOL)),
    *(("gunicorn", 800, *client) for client in (OURS, POOL)),
    ("sliding", 45 * 250, *OURS),
    ("moving", 0, *OURS),
    ("window", 3000, *OURS),
    ("noisy", 3000, *OURS),
]


def run(server, count, contender):
    logging.getLogger("taskqueue").setLevel(logging.ERROR)
    target = SERVERS[server]
    with target.start() as url:
        contender(client := Client(url, target.timeout), count)
        took = max(client.successes + client.refusals)
    goodput = len(client.successes) / (target.capacity * (took + target.head_start))
    refused = len(client.refusals) / (len(client.successes) + len(client.refusals))
    return goodput, refused, max(0, count - len(client.successes))


def main(servers=()):
    for server, count, name, contender in ROWS:
        if servers and server not in servers:
            continue
        if server.startswith("limit_") and not find("nginx"):
            print(f"skipped, as nginx is not installed: {name}")
            continue
        with get_context("spawn").Pool(SERVERS[server].side_by_side) as pool:
            runs = sorted(pool.starmap(run, [(server, count, contender)] * RUNS), key=lambda run: run[0])
        goodputs, refused, lost = zip(*runs, strict=True)
        print(
            f"{server:<14}{count or '45 s':>6}  {name:<30} goodput {median(goodputs):6.1%} "
            f"({goodputs[0]:.1%} to {goodputs[-1]:.1%}), "
            f"refused {median(refused):5.1%} (at most {max(refused):.1%}), lost {max(lost)}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
