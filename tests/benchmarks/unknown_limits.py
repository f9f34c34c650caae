"""Real requests through rate-limited servers, with 50 ms of latency: medians of three runs."""

import asyncio
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context
from statistics import median
from urllib.error import HTTPError

import aiolimiter
import tenacity
from servers import serve
from unknown_limit import fetch

from taskqueue import AutoRate, http_queue
from tests.benchmarks.limiters import FixedWindow, LeakyBucket, MovingLimit, Server
from tests.benchmarks.plot import draw_moving_limit
from tests.support.nginx import nginx
from tests.support.programs import find

LATENCY, SLOTS, RUNS = 0.05, 32, 3
STAGES = [(100, 15), (40, 15), (150, 15)]


class Client:
    """Adds the latency, which loopback lacks, and records when each answer came."""

    def __init__(self, url):
        self.url, self.began = url, time.monotonic()
        self.successes, self.refusals, self.rates = [], [], []

    def now(self):
        return time.monotonic() - self.began

    def get(self, _=None):
        answers = self.successes
        try:
            fetch(self.url)
        except HTTPError:
            answers = self.refusals
            raise
        finally:
            time.sleep(LATENCY)
            answers.append(self.now())


def ours(client, count, rate=None):
    auto = AutoRate(on_change=lambda rate: client.rates.append((client.now(), rate)))
    with http_queue(rate=rate or auto) as queue:
        for _, task in queue.stream(client.get, range(count) if count else itertools.count()):
            task.result()
            if not count and client.now() > sum(seconds for _, seconds in STAGES):
                break


def persistently(fn):
    return tenacity.retry(wait=tenacity.wait_random_exponential(0.1, 1))(fn)


def tenacity_alone(client, count):
    with ThreadPoolExecutor(SLOTS) as pool:
        list(pool.map(persistently(client.get), range(count)))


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
def modelled(server):
    lock = threading.Lock()

    def answer(*_):
        with lock:
            refused, retry_after = server.answer(time.monotonic())
        return 429 if refused else 200, b"", {"Retry-After": retry_after} if retry_after else {}

    with serve(answer) as url:
        yield url


SERVERS = {
    "nginx": lambda: nginx(100, 10),
    "moving": lambda: modelled(Server(MovingLimit(STAGES, 10, time.monotonic()))),
    "window": lambda: modelled(Server(FixedWindow(100, 1, random.random()), retry_after=True)),
    "noisy": lambda: modelled(Server(LeakyBucket(100, 10), noise=0.05, seed=random.randrange(10**6))),
}
PEERS = [
    ("tenacity alone", tenacity_alone),
    ("aiolimiter(100, 1), tenacity", partial(with_aiolimiter, settings=(100, 1))),
    ("aiolimiter(1, 0.01), tenacity", partial(with_aiolimiter, settings=(1, 0.01))),
]
ROWS = [
    ("nginx", 1000, 'ours, told "100/s"', partial(ours, rate="100/s")),
    *(("nginx", 1000, *peer) for peer in PEERS),
    ("nginx", 3000, "ours, told nothing", ours),
    *(("nginx", 3000, *peer) for peer in PEERS),
    ("moving", 0, "ours, told nothing", ours),
    ("window", 3000, "ours, told nothing", ours),
    ("noisy", 3000, "ours, told nothing", ours),
]


def run(server, count, contender):
    with SERVERS[server]() as url:
        contender(client := Client(url), count)
    took = max(client.successes)
    capacity = 100 * took if count else sum(rate * seconds for rate, seconds in STAGES)
    assert not count or len(client.successes) == count, "a request was lost"
    answers = len(client.successes) + len(client.refusals)
    return len(client.successes) / capacity, len(client.refusals) / answers, client


def main():
    for server, count, name, contender in ROWS:
        if server == "nginx" and not find("nginx"):
            print(f"skipped, as nginx is not installed: {name}")
            continue
        with get_context("spawn").Pool(RUNS) as pool:  # Side by side: each is mostly asleep.
            runs = sorted(pool.starmap(run, [(server, count, contender)] * RUNS), key=lambda run: run[0])
        goodputs, refused, clients = zip(*runs, strict=True)
        print(
            f"{server:<7}{count or '45 s':>5}  {name:<30} goodput {median(goodputs):6.1%} "
            f"({goodputs[0]:.1%} to {goodputs[-1]:.1%}), "
            f"refused {median(refused):5.1%} (at most {max(refused):.1%})",
            flush=True,
        )
        if server == "moving":
            draw_moving_limit(STAGES, clients[RUNS // 2])
