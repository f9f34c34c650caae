"""Real processes that share limits, through a file and again on Redis."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from importlib.util import find_spec
from itertools import accumulate, pairwise, product
from multiprocessing import get_context
from statistics import median

from servers import serve

from taskqueue import KeyLimits, TaskQueue, http_queue
from tests.support.nginx import nginx
from tests.support.programs import find, free_port
from tests.support.redis_server import RedisServer, wait_until
from tests.support.scripts import ROOT
from tests.support.tasks import busiest_window

from .fleet import make_queue, processes, shared, sleep_until, told_nothing
from .limiters import SlidingWindow

STORES = ("file", "Redis")
SECONDS = 6
ENVIRONMENT = {**os.environ, "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'docs' / 'examples'}"}


@contextmanager
def fresh(store):
    """Yields a file's path or a server's URL."""
    if store == "file":
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/limits.db"
    else:
        with RedisServer() as server:
            yield server.url


def report(text):
    print(f"{text} (load {os.getloadavg()[0]:.1f})", flush=True)


def busiest_second(starts):
    return busiest_window([(at, 1) for at in starts], 1)


def most_at_once(spans):
    steps = sorted(step for began, ended in spans for step in ((began, 1), (ended, -1)))
    return max(accumulate(step for _, step in steps))


# One fixed rate


def keep_busy(queue, begin):
    """Returns when each task started."""
    starts = []

    def endless():
        while time.monotonic() < begin + SECONDS:
            yield

    sleep_until(begin)
    for at in queue.map(lambda _: time.monotonic(), endless(), buffersize=64):
        if at >= begin + SECONDS:
            break
        starts.append(at)
    return starts


def with_own_queue(limit, begin):
    with TaskQueue(32, rate=limit) as queue:
        return keep_busy(queue, begin)


def by_fork(where, rate):
    """The children inherit a queue that the parent has used."""
    fork = get_context("fork")
    results = fork.SimpleQueue()
    with make_queue(where, f"{rate}/s") as queue:
        queue.add(int).result()
        begin = time.monotonic() + 1.5
        children = [fork.Process(target=lambda: results.put(keep_busy(queue, begin))) for _ in range(4)]
        for child in children:
            child.start()
        shares = [results.get() for _ in children]
    for child in children:
        child.join()
    return shares


def by_spawn(where, rate):
    with processes(4) as (pool, begin):
        return list(pool.map(with_own_queue, [shared("SharedRate", f"{rate}/s", where)] * 4, [begin] * 4))


def app(where, rate):
    queue = make_queue(where, f"{rate}/s")

    def answer(request, start_response):
        start_response("200 OK", [])
        return [json.dumps(keep_busy(queue, float(request["QUERY_STRING"]))).encode()]

    return answer


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def by_gunicorn(where, rate):
    """Each of four requests keeps one worker busy."""

    def get(_):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", f"/?{begin}")
        return json.load(connection.getresponse())

    port = free_port()
    command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=4", f"--bind=127.0.0.1:{port}"]
    command += ["--log-level=error", f"{__name__}:app({where!r}, {rate})"]
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(command, env=ENVIRONMENT | {"HOME": home}) as gunicorn,
        ThreadPoolExecutor(4) as pool,
    ):
        try:
            wait_until(lambda: is_listening(port), 60)
            time.sleep(1)  # For it to fork.
            begin = time.monotonic() + 1
            return list(pool.map(get, range(4)))
        finally:
            gunicorn.terminate()


def by_two_scripts(where, rate):
    work = f"keep_busy(make_queue({where!r}, '{rate}/s'), float(input('ready\\n')))"
    command = [sys.executable, "-c", f"from {__name__} import *; print({work})"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    scripts = [subprocess.Popen(command, env=ENVIRONMENT, **pipes) for _ in range(2)]
    for script in scripts:
        script.stdout.readline()
    begin = time.monotonic() + 1
    for script in scripts:
        print(begin, file=script.stdin, flush=True)
    return [json.loads(script.communicate()[0]) for script in scripts]


def with_pyrate(path, rate, begin):
    from pyrate_limiter import Limiter, Rate, SQLiteBucket

    limiter = Limiter(SQLiteBucket.init_from_file([Rate(rate, 1000)], db_path=path, use_file_lock=True))
    starts = []
    sleep_until(begin)
    while limiter.try_acquire("api") and (at := time.monotonic()) < begin + SECONDS:
        starts.append(at)
    return starts


def by_pyrate_limiter(where, rate):
    with processes(4) as (pool, begin):
        return list(pool.map(with_pyrate, [where] * 4, [rate] * 4, [begin + 1] * 4))


def one_rate():
    cases = list(product(STORES, (by_fork, by_spawn, by_gunicorn, by_two_scripts)))
    if find_spec("filelock"):  # Its SQLite bucket needs that to work across processes.
        cases.append(("file", by_pyrate_limiter))
    for rate, (store, launch) in product((20, 1000), cases):
        with fresh(store) as where:
            shares = launch(where, rate)
        starts = [at for share in shares for at in share]
        report(
            f"{store}, {launch.__name__}: {len(starts) / rate / SECONDS:.1%} of {rate}/s, "
            f"at most {busiest_second(starts)} in a second, shared {sorted(map(len, shares))}"
        )


# Processes that are killed or frozen


def log_calls(where, limits, log):
    """Works until it is killed. Each call is logged as it begins, and again when it ends."""
    file = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def call(_):
        began = time.monotonic()
        os.write(file, f"{os.getpid()} {began} inf\n".encode())
        time.sleep(0.02)
        os.write(file, f"{os.getpid()} {began} {time.monotonic()}\n".encode())

    for _ in make_queue(where, **limits).map(call, iter(int, 1), buffersize=16):
        pass


def disturb(where, limits, harm, times):
    """Two processes work on, while others are harmed in turn. Returns every call, and each harm's time."""

    def start():
        started.append(get_context("fork").Process(target=log_calls, args=(where, limits, log.name)))
        started[-1].start()
        return started[-1]

    started = []
    harmed = []
    ends = {}
    with tempfile.NamedTemporaryFile("r") as log:
        try:
            start(), start()
            for _ in range(times):
                victim = start()
                time.sleep(random.uniform(0.3, 0.6))
                os.kill(victim.pid, harm)
                harmed.append(time.monotonic())
                if harm == signal.SIGSTOP:
                    time.sleep(1)
                    os.kill(victim.pid, signal.SIGCONT)
                    time.sleep(0.2)
                    # A kill would leave its slots taken, and this is to measure only the freeze.
                    if "cap" in limits:
                        continue
                victim.kill()
                victim.join()
                ends[victim.pid] = time.monotonic()
            time.sleep(10 if harm == signal.SIGKILL and "cap" in limits else 1)
        finally:
            over = time.monotonic()
            for process in started:
                process.kill()
                process.join()
        calls = {(int(pid), float(began)): float(ended) for pid, began, ended in map(str.split, log)}
    spans = [
        (began, min(ended, ends.get(pid, over))) for (pid, began), ended in calls.items() if began < over
    ]
    return spans, harmed, over


def harmed_processes():
    for store, limits, harm in product(
        STORES, ({"rate": "200/s"}, {"cap": 4}), (signal.SIGKILL, signal.SIGSTOP)
    ):
        times = 6 if "cap" in limits else 12
        with fresh(store) as where:
            spans, harmed, over = disturb(where, limits, harm, times)
        starts = sorted(began for began, _ in spans)
        stalls = [
            max(b - a for a, b in pairwise([since, *(at for at in starts if since < at < until), until]))
            for since, until in pairwise([*harmed, over])
        ]
        most = (
            f"{most_at_once(spans)} at once" if "cap" in limits else f"{busiest_second(starts)} in a second"
        )
        report(
            f"{store}, {limits}, {harm.name} {times} times: at most {most}; nothing started for "
            f"{median(stalls):.2f} s (median), {max(stalls):.2f} s at worst, "
            f"and for over 0.5 s {sum(stall > 0.5 for stall in stalls)} times"
        )


# A limit for each customer


def serve_customers(where, customers, cap, begin):
    """Returns each customer's start, and the threads and open connections that sharing took at the end."""
    limits = KeyLimits(
        cap and shared("SharedConcurrency", cap, where), rate=shared("SharedRate", "5/s", where)
    )
    before = len(os.listdir("/proc/self/fd"))
    sleep_until(begin)
    with TaskQueue(8, per_key=limits) as queue:
        tasks = [queue.options(key=customer).add(time.monotonic) for customer in range(customers)]
        starts = [task.result() for task in tasks]
        time.sleep(0.5)
        threads = sum(thread.name.startswith("taskqueue-shared") for thread in threading.enumerate())
        return starts, threads, len(os.listdir("/proc/self/fd")) - before


def many_customers(caps=(None, 1)):
    for cap, store, customers in product(caps, STORES, (1, 1000)):
        with fresh(store) as where, processes(8) as (pool, begin):
            results = pool.map(serve_customers, [where] * 8, [customers] * 8, [cap] * 8, [begin] * 8)
            starts, threads, files = zip(*results, strict=True)
        report(
            f"{store}, 8 processes, {customers} customer(s) at 5/s with a cap of {cap}: "
            f"{max(map(max, starts)) - begin:.1f} s for {8 * customers} calls, at most "
            f"{max(map(busiest_second, zip(*starts, strict=True)))} in a second for one; "
            f"{max(threads)} threads and {max(files)} file descriptors in a process"
        )


# A rate that nobody states


def sliding_window(limit):
    window = SlidingWindow(limit, 1)
    lock = threading.Lock()

    def answer(*_):
        with lock:
            return 429 if window.take(time.monotonic()) else 200, b"", {}

    return serve(answer)


def found_rate(limit=100, seconds=30):
    apis = {"a sliding window": lambda: sliding_window(limit), "nginx": lambda: nginx(limit, 10)}
    for api, store in product(apis, STORES):
        with fresh(store) as where, apis[api]() as url, processes(4) as (pool, begin):
            logs = list(pool.map(told_nothing, [where] * 4, [url] * 4, [begin] * 4, [begin + seconds] * 4))
        served = [sum(not refused for _, refused in log) for log in logs]
        report(
            f"{store}, 4 processes told nothing, {api} at {limit}/s, {seconds} s from cold: "
            f"{sum(served) / limit / seconds:.1%} of it, "
            f"{1 - sum(served) / sum(map(len, logs)):.1%} refused, shared {served}"
        )


# Dask

_clients = {}


def fetch(number, where, url):
    import httpx

    if not _clients:
        queue = http_queue(shared("SharedConcurrency", 4, where), rate=shared("SharedRate", "50/s", where))
        _clients["api"] = queue.attach(httpx.Client())
    return _clients["api"].get(url, params={"worker": os.getpid()}).status_code


def dask_cluster(calls=400):
    if not find_spec("distributed"):
        return print("Dask is skipped, as it is not installed")
    from distributed import Client

    def answer(path, _):
        began = time.monotonic()
        time.sleep(0.05)
        by_worker[path].append((began, time.monotonic()))
        return 200, b"", {}

    for store in STORES:
        by_worker = defaultdict(list)
        with (
            fresh(store) as where,
            serve(answer) as url,
            Client(n_workers=4, threads_per_worker=4, dashboard_address=None, host="127.0.0.1") as dask,
        ):
            assert dask.gather(dask.map(fetch, range(calls), where=where, url=url)) == [200] * calls
        spans = [span for share in by_worker.values() for span in share]
        starts = [began for began, _ in spans]
        report(
            f"{store}, 4 Dask workers, 50/s and 4 at once: "
            f"the server saw {calls / (max(starts) - min(starts)):.1f}/s, "
            f"at most {busiest_second(starts)} in a second and {most_at_once(spans)} at once, "
            f"shared {sorted(map(len, by_worker.values()))}"
        )


def main():
    if not (find("redis-server") and find("nginx")):
        return print("skipped, as redis-server or nginx is not installed")
    for part in (one_rate, harmed_processes, many_customers, found_rate, dask_cluster):
        part()
