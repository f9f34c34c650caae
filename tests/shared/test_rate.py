"""A real store keeps real time. So these check only that nothing is too early, which no load can upset."""

import asyncio
import concurrent.futures as cf
import signal
import threading
import time
from contextlib import ExitStack

import pytest

from taskqueue import AdaptiveRate, KeyLimits, Rate, current
from taskqueue.local import SharedRateError
from taskqueue.testing import VirtualClock
from tests.support.redis_server import wait_until
from tests.support.tasks import PATIENCE, Boom, boom, busiest_window

from .helpers import assert_paced, process, wait_for_line


@pytest.fixture
def long_grace(monkeypatch):
    """A start that is some milliseconds late is lost or counted again. A busy machine must not cause that."""
    monkeypatch.setattr("taskqueue._shared.rate_limiter._LEAST_GRACE", PATIENCE)


def worker(store, rate, tasks):
    return process(f"""
        with TaskQueue(8, rate={store.source("SharedRate", rate)}) as queue:
            print("ready")
            sys.stdin.readline()
            for at in queue.map(lambda _: time.monotonic(), range({tasks})):
                print(at)
    """)


def test_four_processes_share_one_limit(store):
    with ExitStack() as stack:
        fleet = [stack.enter_context(worker(store, "200/s", 75)) for _ in range(4)]
        assert [member.stdout.readline() for member in fleet] == ["ready\n"] * 4
        began = time.monotonic()
        for member in fleet:
            print(file=member.stdin, flush=True)
        starts = [float(line) for member in fleet for line in member.stdout]
    assert len(starts) == 300
    assert_paced(starts, began, 200, 1)
    # Each slot can be caught between its start and its look at the clock.
    assert busiest_window([(at, 1) for at in starts], 1) <= 200 + 8


def test_a_frozen_process_holds_nobody_up_and_does_not_start_late(store, shared, make_queue):
    with worker(store, "5/s", 3) as frozen:
        print(file=frozen.stdin, flush=True)
        frozen.stdout.readline(), frozen.stdout.readline()
        other = make_queue(rate=shared("5/s"))
        store.freeze(frozen)
        other.add(int).result()
        began = time.monotonic()
        other.cooldown_for(0.5)
        other.shutdown()
        frozen.send_signal(signal.SIGCONT)
        assert float(frozen.stdout.read().split()[-1]) >= began + 0.5


def test_bursts_keep_the_window_rule(shared, make_queue, style):
    rate, began = shared(Rate(5, 0.2, evenly_spaced=False)), time.monotonic()
    queues = [make_queue(rate=rate), make_queue(rate=rate)]
    tasks = [queue.add(style(time.monotonic)) for queue in queues for _ in range(8)]
    assert_paced([task.result() for task in tasks], began, 5, 0.2, at_once=5)
    assert queues[0].stats().rate == 5


def test_a_cooldown_seen_by_one_holds_all(shared, make_queue):
    began = time.monotonic()
    with make_queue(rate=shared("100/s"), cooldown_from=lambda _: 0.5) as first:
        assert isinstance(first.add(boom).exception(), Boom)
    assert make_queue(rate=shared("100/s")).add(time.monotonic).result() >= began + 0.5


def test_a_start_asked_for_before_the_cooldown_waits_too(shared, make_queue):
    waiter = make_queue(rate=shared(Rate(1, 2)))
    waiter.add(int).result()
    second = waiter.add(int)
    with make_queue(rate=shared(Rate(1, 2))) as teller:
        teller.cooldown_for(1e300)
    while not waiter.stats().cooldown_remaining:
        assert not cf.wait([second], timeout=0.01).done


def test_costs_several_shared_limits_and_a_local_one(shared, make_queue):
    limits = [shared("1000/s", "requests"), shared(Rate(1000, 1, unit="tokens"), "tokens"), Rate(1, 0.02)]
    queue, began = make_queue(rate=limits), time.monotonic()
    cheap = [queue.options(cost={"tokens": 1}).add(time.monotonic) for _ in range(5)]
    costly = [queue.options(cost={"tokens": 100}).add(time.monotonic) for _ in range(4)]
    assert_paced([task.result() for task in cheap], began, 1, 0.02)
    assert_paced([task.result() for task in costly], began, 1, 0.1)
    with pytest.raises(ValueError, match="at most 1000"):
        queue.options(cost={"tokens": 1001}).add(int)


@pytest.mark.usefixtures("long_grace")
def test_a_task_that_costs_no_tokens_takes_none(store, shared, make_queue):
    queue = make_queue(rate=shared(Rate(200, 3600, unit="tokens", evenly_spaced=False), "tokens"))
    for tokens in (0, 0, 7, 0):
        queue.options(cost={"tokens": tokens}).add(int).result(PATIENCE)
    assert store.read("taskqueue:v1:tokens", "used") == 7


@pytest.mark.parametrize("evenly", [True, False])
@pytest.mark.usefixtures("long_grace")
def test_a_refund_reaches_the_fleet(shared, make_queue, evenly):
    rate = shared(Rate(100, 3600, unit="tokens", evenly_spaced=evenly))
    with make_queue(rate=rate) as first:
        first.options(cost={"tokens": 90}).add(lambda: current().set_cost(tokens=0))
    assert make_queue(rate=rate).options(cost={"tokens": 90}).add(int).result(PATIENCE) == 0


def test_a_debt_reaches_the_fleet(shared, make_queue):
    rate, began = shared(Rate(100, 0.5)), time.monotonic()
    with make_queue(rate=rate) as first:
        first.add(lambda: current().set_cost(100))
    assert make_queue(rate=rate).add(time.monotonic).result() >= began + 0.49


def test_one_name_at_two_rates_is_an_error(shared, make_queue):
    make_queue(rate=shared("5/s")).add(int).result()
    with pytest.raises(SharedRateError, match=r"'api' is in use at .*5 starts.*6 starts"):
        make_queue(rate=shared("6/s")).add(int).result()


def test_what_cannot_be_shared_is_refused(store, shared, make_queue):
    elsewhere = store.module.SharedRate("5/s", name="other", **store.elsewhere)
    for call, message in [
        (lambda: shared(AdaptiveRate(1, 5, 1)), "fixed"),
        (lambda: make_queue(rate=[shared("auto"), shared("auto", "other")]), "at most one"),
        (
            lambda: store.module.SharedRate("5/s", name="api", **dict.fromkeys(store.where, 1)),
            "(redis|path) must",
        ),
        (lambda: KeyLimits(rate=[shared("5/s"), elsewhere]), "one server"),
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
        time.sleep(0.6)  # Its reserved start has left the window.
        unblocked = time.monotonic()
        await task
        return unblocked

    late = asyncio.run(main())
    queue.shutdown()
    assert other.add(time.monotonic).result() >= late + 0.5 - 0.001


@pytest.mark.parametrize("evenly", [True, False])
@pytest.mark.usefixtures("long_grace")
def test_processes_go_by_priority_and_then_in_turn(store, shared, make_queue, evenly, monkeypatch):
    monkeypatch.setattr("taskqueue._shared.rate_limiter._LEAD", PATIENCE)  # A late process keeps its turn.
    rate, started, go = shared(Rate(100, 3600, evenly_spaced=evenly)), [], cf.Future()
    first = make_queue(rate=rate)
    first.options(cost=100).add(lambda: (go.result(), current().set_cost(0)))
    wait_until(lambda: first.pending)
    for number, priority in enumerate([0, -1, 0, 0.5]):
        view = make_queue(rate=rate).options(priority=priority, cost=100)
        view.add(lambda n=number: (started.append(n), current().set_cost(0)))
        wait_for_line(store, number + 1, of="rate")
    go.set_result(None)
    wait_until(lambda: len(started) == 4)
    assert started == [3, 0, 2, 1]


@pytest.mark.usefixtures("long_grace")
def test_a_cancelled_task_leaves_the_line_and_takes_no_start(store, shared, make_queue):
    rate = shared(Rate(1, 3600))
    queue = make_queue(rate=rate)
    queue.add(int).result()
    waiting = queue.add(int)
    wait_for_line(store, 1, of="rate")
    waiting.cancel()
    wait_for_line(store, 0, of="rate")
    assert store.read("taskqueue:v1:api", "used") == 1


@pytest.mark.usefixtures("long_grace")
def test_a_nested_call_takes_over_its_parents_start_ahead_of_the_line(store, shared, make_queue):
    def parent():
        other.add(int)
        wait_for_line(store, 1, of="rate")
        with queue.slot():
            return "called"

    queue, other = (make_queue(rate=shared(Rate(1, 3600))) for _ in range(2))
    assert queue.add(parent).result(PATIENCE) == "called" and other.size == 1


@pytest.mark.usefixtures("long_grace")
def test_a_nested_call_refunds_no_tokens(store, shared, make_queue):
    def parent():
        with queue.options(cost={"tokens": 1}).slot():
            return store.read("taskqueue:v1:tokens", "used")

    queue = make_queue(
        rate=[shared(Rate(200, 3600, unit="tokens", evenly_spaced=False), "tokens"), shared("100/s")]
    )
    assert queue.options(cost={"tokens": 100}).add(parent).result(PATIENCE) == 101


def test_tasks_that_reach_their_nested_calls_together_still_call_apart(shared, make_queue):
    def parent():
        together.wait()
        with queue.slot():
            return time.monotonic()

    queue, released = make_queue(4, rate=shared("10/s")), []
    together = threading.Barrier(4, lambda: released.append(time.monotonic()))
    starts = [task.result(PATIENCE) for task in [queue.add(parent) for _ in range(4)]]
    assert_paced(starts, released[0], 10, 1)
