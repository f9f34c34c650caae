"""Many keys and priorities, flat memory, and the two scheduling examples."""

import asyncio
import gc
import random
import time
from functools import partial

import crawler
import token_limits

from taskqueue import KeyLimits, TaskQueue
from tests.benchmarks.compare import compare, timed, traced

TASKS = 100_000


def spread_over(distinct, option, queue):
    values = [number % distinct for number in range(TASKS)]
    random.Random(1).shuffle(values)
    view = queue.options(**{option: lambda value: value})
    queue.pause()
    for value in values:
        view.add(abs, value)
    queue.resume()
    queue.on_idle().result()


def new_queue(option):
    return TaskQueue(8, per_key=KeyLimits(2, rate="100000/s") if option == "key" else None)


def seconds_per_cancel(count):
    queue = TaskQueue(8)
    queue.pause()
    tasks = [queue.add(abs, 1) for _ in range(count)]
    random.Random(1).shuffle(tasks)
    return timed(lambda: [task.cancel() for task in tasks])() / count


def bytes_left_by_keys(look):
    queue = new_queue("key")
    spread_over(TASKS, "key", queue)
    time.sleep(1.5)
    gc.collect()
    look()


def stream_through(count, is_async, look):
    async def consume():
        async for _ in queue.stream_async(abs, items):
            pass

    items = (number for number in range(count))
    with TaskQueue(8) as queue:
        for _ in asyncio.run(consume()) or () if is_async else queue.stream(abs, items):
            pass
    look()


def main():
    for option in ("priority", "key"):
        many, few = (timed(lambda n=n, o=option: spread_over(n, o, new_queue(o))) for n in (TASKS, 100))
        compare(f"100,000 values of {option} / 100 values", many, few, per=TASKS, target=2.0, rounds=3)
    many, few = (partial(seconds_per_cancel, count) for count in (10 * TASKS, TASKS))
    compare("cancelling a million, in any order / 100,000", many, few, per=1, target=2.0, rounds=3)
    left, peak = traced(bytes_left_by_keys)
    print(f"100,000 keys: {peak / 1e6:.0f} MB at the peak, {left / 1e6:.2f} MB once they are idle")
    for name, is_async in (("stream", False), ("stream_async", True)):
        few, many = (traced(partial(stream_through, count, is_async))[1] for count in (10_000, 1_000_000))
        print(f"{name}: peak of {many / 1e6:.2f} MB for a million items, {few / 1e6:.2f} MB for 10,000")
    token_limits.main()
    print("The quick host alone, then beside a slow one and one that answers 429:")
    crawler.main(names=["quick"])
    crawler.main()
