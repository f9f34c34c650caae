"""Four processes under one limit of 200 a second on Redis."""

import time
from multiprocessing import get_context

import limits
import redis

from taskqueue import TaskQueue
from taskqueue.redis import SharedRate
from tests.support.programs import find
from tests.support.redis_server import RedisServer
from tests.support.tasks import busiest_window

RATE, SECONDS = 200, 8


def ours(url, begin, is_busy):
    starts = []
    with TaskQueue(8, rate=SharedRate(f"{RATE}/s", redis=url, name="api")) as queue:
        time.sleep(begin - time.monotonic())
        for _ in range(RATE * SECONDS if is_busy else 1):
            queue.add(lambda: starts.append(time.monotonic()))
        time.sleep(begin + SECONDS - time.monotonic())
        queue.abort()
    return starts


def moving_window_of_limits(url, begin, is_busy):
    limiter = limits.strategies.MovingWindowRateLimiter(limits.storage.storage_from_string(url))
    limit, starts = limits.parse(f"{RATE}/second"), []
    time.sleep(begin - time.monotonic())
    while time.monotonic() < begin + SECONDS and (is_busy or not starts):
        if limiter.hit(limit, "api"):
            starts.append(time.monotonic())
        else:
            time.sleep(max(0, limiter.get_window_stats(limit, "api").reset_time - time.time()))
    return starts


def main():
    if not find("redis-server"):
        return print("skipped, as redis-server is not installed")
    for contender, busy in ((ours, 4), (ours, 1), (moving_window_of_limits, 4), (moving_window_of_limits, 1)):
        with RedisServer() as server, get_context("spawn").Pool(4) as pool:
            begin = time.monotonic() + 3
            shares = pool.starmap(contender, [(server.url, begin, n < busy) for n in range(4)], chunksize=1)
            script = redis.Redis("127.0.0.1", server.port).info("commandstats")["cmdstat_evalsha"]
        shares = [[at for at in share if at < begin + SECONDS] for share in shares]
        starts = [(at, 1) for share in shares for at in share]
        print(
            f"{contender.__name__}, {busy} busy: {len(starts) / RATE / SECONDS:.1%} of the rate, shared "
            f"{[len(share) for share in shares]}; at most {busiest_window(starts, 1)} in a second and "
            f"{busiest_window(starts, 0.1)} in a tenth; {script['calls'] / len(starts):.2f} calls a start, "
            f"{script['usec_per_call']:.0f} µs each in the server",
            flush=True,
        )
