"""Even spacing on the real clock: the share of the rate reached, and the busiest second."""

import asyncio
import time

import aiolimiter
import aiometer

from taskqueue import Backoff, Retry, TaskQueue
from tests.support.tasks import busiest_window

SECONDS = 4


def on_threads(rate, starts):
    with TaskQueue(8, rate=f"{rate}/s") as queue:
        for _ in queue.stream(lambda _: starts.append(time.monotonic()), range(rate * SECONDS)):
            pass


async def on_a_loop(rate, starts):
    async with TaskQueue(rate=f"{rate}/s") as queue:
        async for _ in queue.stream_async(lambda _: starts.append(time.monotonic()), range(rate * SECONDS)):
            pass


async def with_aiolimiter(rate, starts):
    limiter = aiolimiter.AsyncLimiter(1, 1 / rate)
    while not starts or starts[-1] - starts[0] < SECONDS:
        async with limiter:
            starts.append(time.monotonic())


async def with_aiometer(rate, starts):
    async def start():
        starts.append(time.monotonic())

    await aiometer.run_all([start] * min(rate, 1000) * SECONDS, max_per_second=rate)


def cpu_while_waiting():
    queue = TaskQueue(8, rate="1/min", retry=Retry(1, backoff=Backoff.fixed(60)), deadline=600)
    tasks = [queue.add(int, "not a number") for _ in range(1000)]
    time.sleep(1.5)
    began = time.process_time()
    time.sleep(3)
    print(
        f"CPU used in 3 s by a queue with {len(tasks)} waiting: {(time.process_time() - began) * 1000:.2f} ms"
    )
    queue.abort()


def main():
    contenders = {
        "threads": on_threads,
        "asyncio": on_a_loop,
        "aiolimiter": with_aiolimiter,
        "aiometer": with_aiometer,
    }
    for rate in (100, 1000, 10_000):
        for name, contender in contenders.items():
            starts = []
            if coroutine := contender(rate, starts):
                asyncio.run(coroutine)
            reached = (len(starts) - 1) / (max(starts) - min(starts)) / rate
            busiest = busiest_window([(at, 1) for at in starts], 1) / rate
            print(
                f"{rate:>6}/s {name:<11}{reached:7.1%} of the rate; busiest second {busiest:.3f}", flush=True
            )
    cpu_while_waiting()
