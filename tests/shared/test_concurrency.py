"""One cap for many queues. Each queue stands for a process, where it need not be killed."""

import concurrent.futures as cf
import itertools
import time

import pytest

from taskqueue import KeyLimits, Rate, TaskTimeout, http_queue
from taskqueue.testing import VirtualClock
from tests.safety.test_interrupts import interrupted
from tests.support.redis_server import wait_until
from tests.support.tasks import PATIENCE

from .helpers import Gauge, assert_paced, holding, process, stays_waiting, wait_for_line


def test_more_queues_than_slots_never_exceed_the_cap(cap, make_queue):
    queues, gauge = [make_queue(cap(5)) for _ in range(8)], Gauge()
    for task in [queue.add(gauge) for _ in range(25) for queue in queues]:
        task.result(PATIENCE)
    assert gauge.most <= 5 and queues[0].concurrency == 5


def test_one_queue_can_have_every_slot_and_the_next_waits_for_one(store, cap, make_queue, style):
    first, second, holds = make_queue(cap(3)), make_queue(cap(3)), [style.hold() for _ in range(3)]
    for hold in holds:
        first.add(hold)
    for hold in holds:
        hold.wait()
    task = second.add(style(int))
    wait_for_line(store, 1, of="cap")
    assert not task.done() and second.stats().limited_by == "concurrency"
    holds[0].release()
    assert task.result(PATIENCE) == 0


def test_a_killed_process_loses_its_slot_and_a_call_that_goes_on_keeps_its(
    store, cap, make_queue, monkeypatch
):
    monkeypatch.setattr("taskqueue._shared.leases._TERM", 4)
    overdue = holding(make_queue(cap(2)), timeout=1)  # A shorter one could pass before the call begins.
    assert isinstance(overdue.task.exception(PATIENCE), TaskTimeout)
    with process(f"""
        taskqueue._shared.leases._TERM = 4
        queue = TaskQueue({store.source("SharedConcurrency", 2)})
        queue.add(lambda: (print("running"), time.sleep(600))).result()
    """) as victim:
        victim.stdout.readline()
    queue = make_queue(cap(2))
    heir = holding(queue)  # So a whole term has gone by, for the overdue call too.
    last = queue.add(int)
    assert stays_waiting(last, 0.7)
    overdue.release()
    assert last.result(PATIENCE) == 0
    heir.release()


@pytest.mark.parametrize("leave", ["abort", "change the cap", "change the rate"])
def test_a_running_call_keeps_its_slot_whatever_becomes_of_its_queue(cap, make_queue, leave):
    queue = make_queue(cap(1))
    hold = holding(queue)
    if leave == "abort":
        queue.abort()
    elif leave == "change the cap":
        queue.concurrency = 4
    else:
        queue.rate = "5/s"
    task = make_queue(cap(1)).add(int)
    assert stays_waiting(task)
    hold.release()
    assert task.result(5) == 0  # Sooner than its lease would have run out.


def test_processes_go_by_priority_and_then_in_turn(store, cap, make_queue):
    hold, started = holding(make_queue(cap(1))), []
    for number, priority in enumerate([0, -1, 0, 0.5]):
        view = make_queue(cap(1)).options(priority=priority)
        view.add(started.append, number), view.add(started.append, number)
        wait_for_line(store, number + 1, of="cap")
    hold.release()
    wait_until(lambda: len(started) == 8)
    assert started == [3, 3, 0, 2, 0, 2, 1, 1]


def test_a_cancelled_task_leaves_the_line(store, cap, make_queue):
    hold = holding(make_queue(cap(1)))
    task = make_queue(cap(1)).add(int)
    wait_for_line(store, 1, of="cap")
    task.cancel()
    hold.release()
    assert make_queue(cap(1)).add(int).result(5) == 0


def test_a_lease_that_waits_for_a_rate_goes_to_a_more_urgent_process(store, cap, shared, make_queue):
    slow = make_queue(cap(1), rate=shared(Rate(1, 3600)))
    slow.add(int).result()
    slow.add(int)
    wait_for_line(store, 1, of="rate")
    assert make_queue(cap(1)).options(priority=1).add(int).result(PATIENCE) == 0


def test_a_rate_and_a_cap_may_share_a_name(cap, shared, make_queue):
    queues = [make_queue(cap(2), rate=shared("100/s")) for _ in range(4)]
    gauge, began = Gauge(), time.monotonic()
    tasks = [queue.add(lambda: (time.monotonic(), gauge(0.02))[0]) for queue in queues for _ in range(8)]
    assert_paced([task.result(PATIENCE) for task in tasks], began, 100, 1)
    assert gauge.most <= 2


def test_a_nested_call_shares_its_parents_lease(cap, make_queue):
    def parent():
        with queue.slot():
            return "nested"

    queue = make_queue(cap(1))
    assert queue.add(parent).result(PATIENCE) == "nested"


def test_attached_requests_have_a_shared_cap_of_their_own(cap):
    httpx = pytest.importorskip("httpx")
    gauge = Gauge()
    transport = httpx.MockTransport(lambda _: gauge() or httpx.Response(200))
    with (
        http_queue(cap(1), rate=None) as one,
        http_queue(cap(1), rate=None) as two,
        cf.ThreadPoolExecutor() as pool,
    ):
        calls = []
        for queue in (one, two):
            get = queue.attach(httpx.Client(transport=transport)).get
            calls += [add(get, "http://api.test/") for add in (queue.add, pool.submit) for _ in range(5)]
        assert [call.result(PATIENCE).status_code for call in calls] == [200] * 20
    assert gauge.most == 1


def test_an_add_cut_short_anywhere_leaves_nothing_calling_the_store(store, cap, make_queue, monkeypatch):
    def was_cut(at):
        queue.add(int).result(PATIENCE)
        time.sleep(0.01)  # So that the next call to be planned is a renewal, which the add brings forward.
        return interrupted(lambda: queue.add(int), at)

    monkeypatch.setattr("taskqueue._shared.leases._RENEW_EVERY", 0.05)
    queue = make_queue(cap(2))
    hold = holding(queue)
    assert sum(1 for _ in itertools.takewhile(was_cut, itertools.count())) > 3
    time.sleep(0.05)  # Every renewal that was planned has fallen due.
    hold.release()
    queue.shutdown(wait=False)
    wait_until(lambda: store.connections() == 0)


def test_the_smallest_count_holds_while_queues_disagree(cap, make_queue):
    hold = holding(make_queue(cap(1)))
    task = make_queue(cap(5)).add(int)
    assert stays_waiting(task)
    hold.release()
    assert task.result(PATIENCE) == 0


def test_what_cannot_be_a_shared_cap_is_refused(cap, shared, make_queue):
    for call, message in [
        (lambda: cap(0), "count must"),
        (lambda: cap("auto"), "count must"),
        (lambda: cap(5, " "), "name must"),
        (
            lambda: make_queue(per_key=KeyLimits(cap(5)), clock=VirtualClock()).options(key=1).add(int),
            "virtual clock",
        ),
        (lambda: make_queue(cap(5), clock=VirtualClock()), "virtual clock"),
        (lambda: make_queue(rate=cap(5)), "rate must"),
        (lambda: make_queue(shared("5/s")), "concurrency must"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
