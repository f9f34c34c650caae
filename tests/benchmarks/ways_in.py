"""Every way to add work, at a hundred and at a million items, as a ratio to its peer."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import tenacity

from taskqueue import TaskQueue, http_queue, service_queue
from tests.benchmarks.compare import compare, timed

THREADS, COROUTINES, BATCH = 8, 100, 500
ROUNDS = {100: 41, 1_000_000: 1}


def nothing(_=None):
    pass


async def nothing_async(_=None):
    pass


def one_by_one(make, way, count):
    with make(THREADS) as executor:
        add = getattr(executor, way)
        for future in [add(nothing, item) for item in range(count)]:
            future.result()


def without_results(make, way, count):
    with make(THREADS) as executor:
        add = getattr(executor, way)
        for item in range(count):
            add(nothing, item)


def mapped(make, count):
    with make(THREADS) as executor:
        for _ in executor.map(nothing, range(count)):
            pass


def streamed(make, count, **options):
    with make(THREADS) as queue:
        for _, task in queue.stream(nothing, range(count), **options):
            task.result()


def wrapped(decorator, count):
    fn = decorator(nothing)
    for item in range(count):
        fn(item)


def in_blocks(slot, count):
    for item in range(count):
        with slot():
            nothing(item)


async def under_a_semaphore(count):
    slots = asyncio.Semaphore(COROUTINES)
    await in_blocks_async(lambda: slots, count)


async def in_blocks_async(slot, count):
    async def limited(item):
        async with slot():
            await nothing_async(item)

    await asyncio.gather(*map(limited, range(count)))


async def added_async(count):
    async with TaskQueue(COROUTINES) as queue:
        await asyncio.gather(*[queue.add_async(nothing_async, item) for item in range(count)])


async def put_async(count):
    async with TaskQueue(COROUTINES) as queue:
        await asyncio.gather(*[await queue.put_async(nothing_async, item) for item in range(count)])


async def streamed_async(make, count, **options):
    async with make(COROUTINES) as queue:
        async for _, task in queue.stream_async(nothing_async, range(count), **options):
            task.result()


async def wrapped_async(decorator, count):
    fn = decorator(nothing_async)
    for item in range(count):
        await fn(item)


def on_a_loop(work, *args, **options):
    return lambda count: asyncio.run(work(*args, count, **options))


def comparisons():
    """Each is a title, our way and the peer's."""
    pool = partial(one_by_one, ThreadPoolExecutor, "submit")
    pool_map = partial(mapped, ThreadPoolExecutor)
    gather = on_a_loop(under_a_semaphore)
    retrying = tenacity.retry(stop=tenacity.stop_after_attempt(4))
    queue = TaskQueue(COROUTINES, retry=3)
    semaphore = threading.Semaphore(THREADS)
    budgeted = partial(TaskQueue, budget={"calls": 10**9})

    for way in ("add", "submit", "put"):
        yield f"{way} / the pool's submit", partial(one_by_one, TaskQueue, way), pool
    fired = partial(without_results, TaskQueue, "fire")
    yield "fire / the pool's submit", fired, partial(without_results, ThreadPoolExecutor, "submit")
    yield "map / the pool's map", partial(mapped, TaskQueue), pool_map
    yield "stream / the same", partial(streamed, TaskQueue), pool_map
    yield "  in batches", partial(streamed, TaskQueue, batch=BATCH), pool_map
    yield "  under a budget", partial(streamed, budgeted), pool_map
    yield "  on an http_queue", partial(streamed, partial(http_queue, rate=None)), pool_map
    yield "  on a service_queue", partial(streamed, partial(service_queue, rate=None)), pool_map
    yield "wrap / tenacity", partial(wrapped, queue.wrap), partial(wrapped, retrying)
    yield "slot / threading.Semaphore", partial(in_blocks, queue.slot), partial(in_blocks, lambda: semaphore)

    yield "add_async / Semaphore and gather", on_a_loop(added_async), gather
    yield "put_async / the same", on_a_loop(put_async), gather
    yield "async with slot / the same", on_a_loop(in_blocks_async, queue.slot), gather
    yield "stream_async / the same", on_a_loop(streamed_async, TaskQueue), gather
    yield "  in batches", on_a_loop(streamed_async, TaskQueue, batch=BATCH), gather
    yield "  under a budget", on_a_loop(streamed_async, budgeted), gather
    yield (
        "wrap of a coroutine / tenacity",
        on_a_loop(wrapped_async, queue.wrap),
        on_a_loop(wrapped_async, retrying),
    )


def main():
    for count, rounds in ROUNDS.items():
        print(f"{count:,} items")
        for title, ours, theirs in comparisons():
            compare(
                title, timed(partial(ours, count)), timed(partial(theirs, count)), per=count, rounds=rounds
            )
