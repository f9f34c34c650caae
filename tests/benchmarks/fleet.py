"""Processes that share a rate or a cap on Redis."""

import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import accumulate, count, product, takewhile
from multiprocessing import get_context
from statistics import median
from urllib.error import HTTPError
from urllib.parse import urlsplit

from taskqueue import TaskQueue, http_queue, local, redis
from tests.support.nginx import nginx
from tests.support.programs import find
from tests.support.redis_server import RedisServer
from tests.support.tasks import busiest_window

RATE, SECONDS = 200, 8


@contextmanager
def processes(size):
    """Yields a pool whose processes are all up, and a moment at which they can begin together."""
    spawn = get_context("spawn")
    all_up = spawn.Barrier(size + 1)
    with ProcessPoolExecutor(size, spawn, wait_for, [all_up]) as pool:
        for _ in range(size):
            pool.submit(int)
        all_up.wait()
        yield pool, time.monotonic() + 1


@contextmanager
def fleet(size):
    with RedisServer() as server, processes(size) as (pool, begin):
        yield server, pool, begin


def wait_for(barrier):
    """Being in this module, it also makes each process import it."""
    barrier.wait()


def sleep_until(moment):
    time.sleep(max(0, moment - time.monotonic()))


def shared(kind, limit, where):
    """`where` is a server's URL or a file's path."""
    if where.startswith("redis://"):
        return getattr(redis, kind)(limit, redis=where, name="api")
    return getattr(local, kind)(limit, path=where, name="api")


def make_queue(where, rate=None, cap=None):
    return TaskQueue(
        shared("SharedConcurrency", cap, where) if cap else 32,
        rate=rate and shared("SharedRate", rate, where),
    )


def call(seconds):
    began = time.monotonic()
    if seconds:
        time.sleep(seconds)
    return began, time.monotonic()


def backfill(url, limits, begin, end, duration):
    """Returns when each call began and ended."""
    with make_queue(url, **limits) as queue:
        queue.pause()
        tasks = [queue.add(call, duration) for _ in range(int(RATE * (end - begin)))]
        sleep_until(begin)
        queue.resume()
        sleep_until(end)
        queue.shutdown(cancel_futures=True)
    return [task.result() for task in tasks if not task.cancelled()]


def cost_to(server, starts):
    script = server.client().info("commandstats")["cmdstat_evalsha"]
    return (
        f"{script['calls'] / starts:.2f} calls a start, {script['usec_per_call']:.0f} µs each in the server"
    )


def ours(url, begin):
    return [began for began, _ in backfill(url, {"rate": f"{RATE}/s"}, begin, begin + SECONDS, 0)]


def moving_window_of_limits(url, begin):
    import limits

    limiter = limits.strategies.MovingWindowRateLimiter(limits.storage.storage_from_string(url))
    limit, starts = limits.parse(f"{RATE}/second"), []
    sleep_until(begin)
    while time.monotonic() < begin + SECONDS:
        if limiter.hit(limit, "api"):
            starts.append(time.monotonic())
        else:
            time.sleep(max(0, limiter.get_window_stats(limit, "api").reset_time - time.time()))
    return starts


def fixed_rate():
    for contender, busy in (
        (ours, 16),
        (ours, 4),
        (ours, 1),
        (moving_window_of_limits, 4),
        (moving_window_of_limits, 1),
    ):
        with fleet(busy) as (server, pool, begin):
            shares = list(pool.map(contender, [server.url] * busy, [begin] * busy))
            cost = cost_to(server, sum(map(len, shares)))
        shares = [[at for at in share if at < begin + SECONDS] for share in shares]
        starts, sizes = [(at, 1) for share in shares for at in share], sorted(map(len, shares))
        print(
            f"{contender.__name__}, {busy} busy: {len(starts) / RATE / SECONDS:.1%} of {RATE}/s, "
            f"{sizes[0]} to {sizes[-1]} each; at most {busiest_window(starts, 1)} in a second and "
            f"{busiest_window(starts, 0.1)} in a tenth; {cost}"
        )


def cap():
    with fleet(8) as (server, pool, begin):
        end = begin + SECONDS
        shares = [pool.submit(backfill, server.url, {"cap": 5}, begin, end, 0.1) for _ in range(8)]
        shares = [share.result() for share in shares]
        calls = [span for share in shares for span in share]
        cost = cost_to(server, len(calls))
    steps = sorted(step for began, ended in calls for step in ((began, 1), (ended, -1)))
    most = max(accumulate(step for _, step in steps))
    busy = sum(max(0, min(ended, end) - began) for began, ended in calls) / (5 * SECONDS)
    print(
        f"8 processes, a cap of 5, calls of 100 ms: at most {most} at once, "
        f"{busy:.1%} busy, shared {sorted(map(len, shares))}; {cost}"
    )


def hold_every_slot(url, held):
    queue = make_queue(url, cap=1)
    queue.add(lambda: (held.set(), time.sleep(600))).result()


def killed_holder():
    spawn = get_context("spawn")
    with RedisServer() as server, make_queue(server.url, cap=1) as queue:
        victim = spawn.Process(target=hold_every_slot, args=(server.url, held := spawn.Event()))
        victim.start()
        held.wait()
        os.kill(victim.pid, signal.SIGKILL)
        killed = time.monotonic()
        print(f"a killed process's slot is free after {queue.add(time.monotonic).result() - killed:.1f} s")


def told_nothing(where, url, begin, end):
    """Returns when each request was sent, and whether it was refused."""
    sent = []

    def get(_):
        connection, at = HTTPConnection(urlsplit(url).netloc), time.monotonic()
        connection.request("GET", "/")
        response = connection.getresponse()
        connection.close()
        sent.append((at, response.status == 429))
        time.sleep(0.05)  # Loopback has no latency.
        if response.status != 200:
            raise HTTPError(url, response.status, response.reason, response.headers, None)

    sleep_until(begin)
    with http_queue(rate=shared("SharedRate", "auto", where)) as queue:
        for _, task in queue.stream(get, takewhile(lambda _: time.monotonic() < end, count()), buffersize=64):
            task.result()
    return [request for request in sent if request[0] < end]


def automatic_rate(limit=100, seconds=30, late=20):
    with nginx(limit, 10) as url, fleet(5) as (server, pool, begin):
        logs = [
            pool.submit(told_nothing, server.url, url, begin + delay, begin + seconds)
            for delay in (0, 0, 0, 0, late)
        ]
        logs = [log.result() for log in logs]

    def served(since, until):
        return [sum(since <= at - begin < until and not refused for at, refused in log) for log in logs]

    print(
        f"4 processes told nothing, nginx at {limit}/s, {seconds} s from cold: "
        f"{sum(served(0, seconds)) / limit / seconds:.1%} of it, "
        f"{1 - sum(served(0, seconds)) / sum(map(len, logs)):.1%} refused, shared {served(0, late)[:4]}; "
        f"in the first second of a fifth, shared {served(late, late + 1)}"
    )


def twenty_urgent_calls(url, limits, in_turn, duration):
    with make_queue(url, **limits) as queue:
        urgent, began = queue.options(priority=1), time.monotonic()
        if in_turn:
            for _ in range(20):
                urgent.add(call, duration).result()
        else:
            wait([urgent.add(call, duration) for _ in range(20)])
        return time.monotonic() - began


def priority():
    limits = [{"rate": "20/s"}, {"rate": "100/s"}, {"cap": 5}, {"rate": "40/s", "cap": 5}]
    cases = [*product(limits, (False, True), [0.1]), *product(limits[:2], [True], [0])]
    for limit, in_turn, duration in cases:
        with fleet(4) as (server, pool, _):
            measure = partial(twenty_urgent_calls, server.url, limit, in_turn, duration)
            alone, begin = measure(), time.monotonic() + 0.3
            end, beside = begin + 3 * (2 * alone + 0.33) + 1, []
            for _ in range(4):
                pool.submit(backfill, server.url, limit, begin, end, 0.1)
            sleep_until(begin + 0.5)
            for _ in range(3):
                time.sleep(0.33)
                beside.append(measure() / alone)
            assert time.monotonic() < end, "the backfill must outlast them"
        print(
            f"20 urgent calls of {duration * 1000:g} ms {'in turn' if in_turn else 'at once'}, {limit}: "
            f"{alone:.2f} s alone, {median(beside):.2f} times that beside 4 backfills "
            f"({max(beside):.2f} at worst)"
        )


def main():
    if not (find("redis-server") and find("nginx")):
        return print("skipped, as redis-server or nginx is not installed")
    for part in (fixed_rate, cap, killed_holder, automatic_rate, priority):
        part()
