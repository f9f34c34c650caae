"""A real server keeps real time. So these check only that nothing is too early, which no load can upset."""

import asyncio
import concurrent.futures as cf
import logging
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback

import pytest

from taskqueue import KeyLimits, Rate, current
from taskqueue.testing import VirtualClock
from tests.support.redis_server import RedisServer
from tests.support.scripts import ROOT, run_script
from tests.support.tasks import PATIENCE, Boom, boom, busiest_window

redis = pytest.importorskip("redis")
from taskqueue.redis import SharedRate, SharedRateError  # noqa: E402

SECRET = "hunter2"


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def shared(server):
    return lambda rate, name="api": SharedRate(rate, redis=server.url, name=name)


@pytest.fixture
def outage():
    """Set when the queue logs that the server is unreachable."""

    class Listener(logging.Handler):
        def emit(self, record):
            if "unreachable" in record.msg:
                noticed.set()

    noticed, listener = threading.Event(), Listener()
    logging.getLogger("taskqueue").addHandler(listener)
    yield noticed
    logging.getLogger("taskqueue").removeHandler(listener)


def assert_paced(starts, since, count, per, *, at_once=1):
    """Lateness can bunch starts up, but cannot bring the nth any sooner."""
    for number, at in enumerate(sorted(starts)):
        assert at - since >= number // at_once * at_once * per / count - 0.001


def worker(url, rate, tasks):
    source = f"""
import sys, time
from taskqueue import TaskQueue
from taskqueue.redis import SharedRate
with TaskQueue(8, rate=SharedRate({rate!r}, redis={url!r}, name="api")) as queue:
    print("ready", flush=True)
    sys.stdin.readline()
    for at in queue.map(lambda _: time.monotonic(), range({tasks})):
        print(at, flush=True)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", source], cwd=ROOT, **pipes)


def test_four_processes_share_one_limit(server):
    fleet = [worker(server.url, "200/s", 75) for _ in range(4)]
    assert [process.stdout.readline() for process in fleet] == ["ready\n"] * 4
    began = time.monotonic()
    for process in fleet:
        print(file=process.stdin, flush=True)
    starts = [float(line) for process in fleet for line in process.communicate()[0].split()]
    assert len(starts) == 300
    assert_paced(starts, began, 200, 1)
    # Each slot can be caught between its start and its look at the clock.
    assert busiest_window([(at, 1) for at in starts], 1) <= 200 + 8


def test_a_frozen_process_does_not_spend_its_passes_late(server, shared, make_queue):
    with worker(server.url, "5/s", 3) as process:
        print(file=process.stdin, flush=True)
        process.stdout.readline(), process.stdout.readline()
        other = make_queue(rate=shared("5/s"))
        process.send_signal(signal.SIGSTOP)
        other.add(int).result()
        began = time.monotonic()
        other.cooldown_for(0.5)
        other.shutdown()
        process.send_signal(signal.SIGCONT)
        assert float(process.stdout.read().split()[-1]) >= began + 0.5


@pytest.mark.parametrize("as_client", [False, True])
def test_bursts_keep_the_window_rule(server, make_queue, style, as_client):
    where = redis.Redis("127.0.0.1", server.port, decode_responses=True) if as_client else f" {server.url}\n"
    rate, began = SharedRate(Rate(5, 0.2, evenly_spaced=False), redis=where, name="api"), time.monotonic()
    queues = [make_queue(rate=rate), make_queue(rate=rate)]
    tasks = [queue.add(style(time.monotonic)) for queue in queues for _ in range(8)]
    assert_paced([task.result() for task in tasks], began, 5, 0.2, at_once=5)
    assert queues[0].stats().rate == 5


def test_a_cooldown_seen_by_one_holds_all(shared, make_queue):
    began = time.monotonic()
    with make_queue(rate=shared("100/s"), cooldown_from=lambda _: 0.5) as first:
        assert isinstance(first.add(boom).exception(), Boom)
    assert make_queue(rate=shared("100/s")).add(time.monotonic).result() >= began + 0.5


def test_a_start_booked_before_the_cooldown_waits_too(shared, make_queue):
    waiter = make_queue(rate=shared(Rate(1, 2)))
    waiter.add(int).result()
    booked = waiter.add(int)
    with make_queue(rate=shared(Rate(1, 2))) as teller:
        teller.cooldown_for(1e300)
    while not waiter.stats().cooldown_remaining:
        assert not cf.wait([booked], timeout=0.01).done


def test_costs_several_shared_limits_and_a_local_one(shared, make_queue):
    limits = [shared("1000/s", "requests"), shared(Rate(1000, 1, unit="tokens"), "tokens"), Rate(1, 0.02)]
    queue, began = make_queue(rate=limits), time.monotonic()
    cheap = [queue.options(cost={"tokens": 1}).add(time.monotonic) for _ in range(5)]
    costly = [queue.options(cost={"tokens": 100}).add(time.monotonic) for _ in range(4)]
    assert_paced([task.result() for task in cheap], began, 1, 0.02)
    assert_paced([task.result() for task in costly], began, 1, 0.1)
    with pytest.raises(ValueError, match="at most 1000"):
        queue.options(cost={"tokens": 1001}).add(int)


@pytest.mark.parametrize("evenly", [True, False])
def test_a_refund_reaches_the_fleet(shared, make_queue, evenly):
    rate = shared(Rate(100, 3600, unit="tokens", evenly_spaced=evenly))
    with make_queue(rate=rate) as first:
        first.options(cost={"tokens": 90}).add(lambda: current().set_cost(tokens=0))
    assert make_queue(rate=rate).options(cost={"tokens": 90}).add(int).result(PATIENCE) == 0


@pytest.mark.parametrize("evenly", [True, False])
def test_a_pass_that_expires_unused_does_not_cost_a_whole_window(server, shared, make_queue, evenly):
    queue, client = (
        make_queue(rate=shared(Rate(1, 3600, evenly_spaced=evenly))),
        redis.Redis("127.0.0.1", server.port),
    )
    client.client_pause(300)  # The answer comes too late to be trusted.
    assert queue.add(int).result(PATIENCE) == 0


def test_a_debt_reaches_the_fleet(shared, make_queue):
    rate, began = shared(Rate(100, 0.5)), time.monotonic()
    with make_queue(rate=rate) as first:
        first.add(lambda: current().set_cost(100))
    assert make_queue(rate=rate).add(time.monotonic).result() >= began + 0.49


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("evenly", [True, False])
def test_no_loss_or_burst_on_restart(server, shared, make_queue, outage, evenly, saved, logged):
    queue, began = make_queue(rate=shared(Rate(10, 1, evenly_spaced=evenly))), time.monotonic()
    tasks = [queue.add(time.monotonic)]
    tasks[0].result()
    if saved:
        redis.Redis("127.0.0.1", server.port).save()
    tasks += [queue.add(time.monotonic) for _ in range(9 - 6 * evenly)]
    tasks[-1].result()
    server.kill()
    later = [queue.add(time.monotonic) for _ in range(10)]
    assert outage.wait(PATIENCE) and queue.size == 10
    back = time.monotonic()
    server.start()
    assert_paced([task.result() for task in tasks + later], began, 10, 1, at_once=1 if evenly else 10)
    assert_paced([task.result() for task in later], back, 10, 1, at_once=1 if evenly else 10)
    assert ["unreachable" in logged()[0], "is back" in logged()[1]] == [True, True]


def test_a_server_that_hangs_blocks_no_loop(server, shared, make_queue, outage):
    async def main():
        await queue.add_async(int)
        server.process.send_signal(signal.SIGSTOP)
        future = queue.add_async(str, "after")
        assert await asyncio.to_thread(outage.wait, PATIENCE) and queue.size == 1
        server.process.send_signal(signal.SIGCONT)
        return await future

    queue = make_queue(rate=shared("100/s"))
    assert asyncio.run(main()) == "after"


def test_exit_does_not_wait_for_an_unreachable_server(server):
    server.kill()
    done = run_script(f"""
        from taskqueue.redis import SharedRate
        url = "redis://:{SECRET}@127.0.0.1:{server.port}"
        queue = TaskQueue(rate=SharedRate("5/s", redis=url, name="api"))
        queue.add(print, "never")
    """)
    assert (done.returncode, done.stdout) == (0, "")
    assert "1 task(s) dropped" in done.stderr and SECRET not in done.stderr


def test_a_wrong_password_is_a_clear_error_that_does_not_show_it(make_queue, caplog):
    with RedisServer("--requirepass", "p@ss/word") as server:
        for password in (f":{SECRET}@", ""):
            rate = SharedRate("5/s", redis=f"redis://{password}127.0.0.1:{server.port}", name="api")
            queue = make_queue(rate=rate)
            error = queue.add(int).exception(PATIENCE)
            assert isinstance(error, SharedRateError) and "password" in str(error)
            assert queue.stats().state == "failed"
            assert SECRET not in repr(rate) + caplog.text + "".join(traceback.format_exception(error))
        rate = SharedRate("5/s", redis=f"REDIS://:p%40ss%2Fword@127.0.0.1:{server.port}", name="api")
        assert make_queue(rate=pickle.loads(pickle.dumps(rate))).add(int).result() == 0


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:1",
        f"http://:{SECRET}@127.0.0.1",
        f"redis://:{SECRET}@127.0.0.1:port",
        f"redis://:{SECRET}/x@127.0.0.1",
        f"redis://:1#{SECRET}@127.0.0.1",
        f"redis://:{SECRET}@127.0.0.1/zero",
        f"redis://:{SECRET}@127.0.0.1?colour=red",
    ],
)
def test_a_malformed_url_is_refused_at_once(url):
    with pytest.raises(ValueError, match="redis must be a URL") as raised:
        SharedRate("5/s", redis=url, name="api")
    assert SECRET not in str(raised.value) and raised.value.__context__ is None


def test_one_name_at_two_rates_is_an_error(shared, make_queue):
    make_queue(rate=shared("5/s")).add(int).result()
    with pytest.raises(SharedRateError, match=r"'api' is in use at .*5 starts.*6 starts"):
        make_queue(rate=shared("6/s")).add(int).result()


def test_keys_carry_a_version_keep_the_name_as_text_and_expire(server, shared, make_queue):
    name = "a b\n'{é}:*"
    queue = make_queue(rate=shared("5/s", name))
    queue.add(int).result()
    queue.rate = shared("5/s", "second")
    queue.add(int).result()
    client = redis.Redis("127.0.0.1", server.port, decode_responses=True)
    assert sorted(client.keys()) == [f"taskqueue:v1:{name}", "taskqueue:v1:second"]
    assert all(0 < client.ttl(key) <= 12 for key in client.keys())  # noqa: SIM118


def test_what_cannot_be_shared_is_refused(shared, make_queue):
    elsewhere = SharedRate("5/s", redis="redis://127.0.0.1:1", name="other")
    for call, message in [
        (lambda: shared("auto"), "fixed"),
        (lambda: SharedRate("5/s", redis=6379, name="api"), "redis must"),
        (lambda: KeyLimits(rate=shared("5/s")), "local"),
        (lambda: make_queue(rate=shared("5/s"), clock=VirtualClock()), "virtual clock"),
        (lambda: make_queue(rate=[shared("5/s"), shared("9/min")]), "name of its own"),
        (lambda: make_queue(rate=[shared("5/s"), elsewhere]), "one server"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_start_that_a_blocked_loop_makes_late_is_counted_again(shared, make_queue):
    rate = shared(Rate(1, 0.5))
    queue, other = make_queue(rate=rate), make_queue(rate=rate)

    async def main():
        task = queue.add_async(int)
        while not queue.pending:
            time.sleep(0.001)
        time.sleep(0.6)  # Its booked start has left the window.
        unblocked = time.monotonic()
        await task
        return unblocked

    late = asyncio.run(main())
    queue.shutdown()
    assert other.add(time.monotonic).result() >= late + 0.5 - 0.001
