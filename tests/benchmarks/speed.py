"""The cost of a task that does nothing, as a ratio to a peer: median (least to most)."""

import asyncio
import compileall
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import aiometer
import pyrate_limiter
import tenacity

from taskqueue import Rate, TaskQueue
from taskqueue.testing import VirtualClock
from tests.benchmarks.compare import compare, timed, traced
from tests.support.scripts import ROOT

BATCH, ONE_AT_A_TIME, COROUTINES, LIMITED, CHAIN, STEPS = 40_000, 10_000, 20_000, 10_000, 600, 2000


def nothing(_=None):
    pass


async def nothing_async(_=None):
    pass


def batch(make, fn=nothing, count=BATCH):
    with make() as executor:
        for future in [executor.submit(fn) for _ in range(count)]:
            future.result()


def one_at_a_time(kind):
    with kind(8) as executor:
        for _ in range(ONE_AT_A_TIME):
            executor.submit(nothing).result()


def with_backlog(kind, count, while_waiting=nothing):
    gate = threading.Event()
    with kind(8) as executor:
        for _ in range(8):
            executor.submit(gate.wait)
        futures = [executor.submit(nothing, None) for _ in range(count)]
        while_waiting()
        gate.set()
    return futures


def bytes_held(kind):
    return traced(partial(with_backlog, kind, BATCH))[0]


def time_per_waiting_task(count):
    began = time.perf_counter()
    with_backlog(TaskQueue, count)
    return (time.perf_counter() - began) / count


async def semaphore_and_gather():
    slots = asyncio.Semaphore(100)

    async def limited():
        async with slots:
            return await nothing_async()

    await asyncio.gather(*[limited() for _ in range(COROUTINES)])


async def add_async_and_gather():
    async with TaskQueue(100) as queue:
        await asyncio.gather(*[queue.add_async(nothing_async) for _ in range(COROUTINES)])


async def stream_async():
    async with TaskQueue(100) as queue:
        async for _, task in queue.stream_async(nothing_async, range(COROUTINES)):
            task.result()


class BareFuture(Future):
    """The least that `wrap_future` accepts: no lock, no queue, no failures."""

    def __init__(self):
        self.callback = None

    def add_done_callback(self, callback):
        self.callback = callback

    def done(self):
        return True

    cancelled = exception = result = nothing

    async def run(self):
        await nothing_async()
        callback, self.callback = self.callback, None
        callback(self)


async def wrap_future_alone():
    futures = [BareFuture() for _ in range(COROUTINES)]
    gathered = asyncio.gather(*map(asyncio.wrap_future, futures))
    for first in range(0, COROUTINES, 100):
        _running = [asyncio.create_task(future.run()) for future in futures[first : first + 100]]
        await asyncio.sleep(0)
    await gathered


async def with_aiometer():
    await aiometer.run_all([nothing_async] * COROUTINES, max_at_once=100)


def glued_together():
    limiter = pyrate_limiter.Limiter(pyrate_limiter.Rate(10**9, pyrate_limiter.Duration.SECOND))

    @tenacity.retry(stop=tenacity.stop_after_attempt(4))
    def limited():
        limiter.try_acquire("task")
        nothing()

    with limiter:
        batch(partial(ThreadPoolExecutor, 8), limited, LIMITED)


def on_a_loop(work):
    return timed(lambda: asyncio.run(work()))


async def around_a_sleep(slot):
    async def limited():
        async with slot():
            await asyncio.sleep(0)

    await asyncio.gather(*[limited() for _ in range(COROUTINES)])


async def semaphore_blocks():
    slots = asyncio.Semaphore(100)
    await around_a_sleep(lambda: slots)


async def slot_blocks():
    async with TaskQueue(100) as queue:
        await around_a_sleep(queue.slot)


def chain(kind):
    with kind(64) as executor:
        future = executor.submit(time.sleep, 0.001)
        for _ in range(CHAIN):
            future = executor.submit(lambda before: before.result() or time.sleep(0.001), future)


def virtual_steps(sleepers):
    async def main():
        async with TaskQueue(clock=clock) as queue:
            for _ in range(sleepers):
                queue.add_async(asyncio.sleep, 2 * STEPS)
            await asyncio.sleep(1)
            began = time.perf_counter()
            for _ in range(STEPS):
                await asyncio.sleep(1)
            return time.perf_counter() - began

    clock = VirtualClock()
    return clock.run(main())


def seconds_to_import(statement):
    program = f"import time; began = time.perf_counter(); {statement}; print(time.perf_counter() - began)"
    return float(subprocess.check_output([sys.executable, "-c", program]))


def wrapped_calls(decorator):
    wrapped = decorator(nothing)
    for _ in range(LIMITED):
        wrapped()


async def wrapped_coroutines(decorator):
    wrapped = decorator(nothing_async)
    for _ in range(LIMITED):
        await wrapped()


def main():
    compileall.compile_dir(ROOT / "taskqueue", quiet=True)  # As an installation does.
    statements = "from taskqueue import TaskQueue", "import asyncio, concurrent.futures.thread"
    ours, standard = (partial(seconds_to_import, statement) for statement in statements)
    compare("importing / asyncio and concurrent.futures", ours, standard, per=1, target=1.5, rounds=21)
    decorators = TaskQueue(8, retry=3).wrap, tenacity.retry(stop=tenacity.stop_after_attempt(4))
    ours, theirs = (timed(partial(wrapped_calls, it)) for it in decorators)
    compare("a wrapped call / tenacity", ours, theirs, per=LIMITED, target=0.75)
    ours, theirs = (on_a_loop(partial(wrapped_coroutines, it)) for it in decorators)
    compare("a wrapped coroutine / tenacity", ours, theirs, per=LIMITED, target=0.75)

    ours, standard = (timed(partial(batch, partial(kind, 8))) for kind in (TaskQueue, ThreadPoolExecutor))
    compare("a batch, 8 slots / ThreadPoolExecutor", ours, standard, per=BATCH, target=0.6)
    limited = partial(TaskQueue, 8, rate=Rate(10**9, 1), retry=3)
    compare(
        "with a rate and retry=3 / the same", timed(partial(batch, limited)), standard, per=BATCH, target=1.0
    )
    ours = timed(partial(batch, limited, count=LIMITED))
    compare("  / with pyrate-limiter and tenacity", ours, timed(glued_together), per=LIMITED)
    ours, standard = (timed(partial(one_at_a_time, kind)) for kind in (TaskQueue, ThreadPoolExecutor))
    compare("one at a time / ThreadPoolExecutor", ours, standard, per=ONE_AT_A_TIME, target=1.1)
    ours, standard = (timed(partial(chain, kind)) for kind in (TaskQueue, ThreadPoolExecutor))
    compare("a chain that waits, 64 slots / the same", ours, standard, per=CHAIN, rounds=3)
    ours, standard = (partial(bytes_held, kind) for kind in (TaskQueue, ThreadPoolExecutor))
    compare("memory per waiting task / the same", ours, standard, per=BATCH, target=0.25, rounds=2, unit="B")

    compare(
        "slot() / Semaphore", on_a_loop(slot_blocks), on_a_loop(semaphore_blocks), per=COROUTINES, target=1.4
    )
    ours, plain = on_a_loop(add_async_and_gather), on_a_loop(semaphore_and_gather)
    compare("add_async and gather / Semaphore and gather", ours, plain, per=COROUTINES, target=2.8)
    compare(
        "  wrap_future and a task, no queue / the same", on_a_loop(wrap_future_alone), plain, per=COROUTINES
    )
    compare("add_async and gather / aiometer", ours, on_a_loop(with_aiometer), per=COROUTINES)
    compare("stream_async / Semaphore and gather", on_a_loop(stream_async), plain, per=COROUTINES, target=1.5)

    many, few = (partial(virtual_steps, sleepers) for sleepers in (500, 5))
    compare("a step of VirtualClock.run, 500 asleep / 5", many, few, per=STEPS)
    many, fewer = (partial(time_per_waiting_task, count) for count in (1_000_000, 100_000))
    compare("a million waiting / 100,000 waiting", many, fewer, per=1, rounds=3)
