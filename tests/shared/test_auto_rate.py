"""One automatic rate for many queues."""

import concurrent.futures as cf
import threading
import time

import pytest

from taskqueue import AutoRate, Backoff, Retry, current, http_queue
from taskqueue._shared.fleet_finder import REFUNDED, STARTED, FleetFinder
from tests.support.tasks import PATIENCE, Boom, boom

from .helpers import assert_paced


def finish(queue, count, fn=int):
    return [task.result(PATIENCE) for task in [queue.add(fn) for _ in range(count)]]


def speed_up(queue):
    """Successes raise the rate only while the queue keeps up with it, which a busy machine may delay."""
    while queue.stats().rate < 30:
        finish(queue, 10)


def test_what_one_learns_a_newcomer_knows(shared, make_queue):
    changes = []
    with make_queue(rate=shared(AutoRate(on_change=changes.append))) as first:
        speed_up(first)
    newcomer = make_queue(rate=shared("auto"))
    finish(newcomer, 1)
    assert changes[-1] == first.stats().rate and newcomer.stats().rate > 0.99 * changes[-1]


def test_refusals_in_one_slow_the_others(shared, make_queue):
    other = make_queue(rate=shared("auto"))
    speed_up(other)
    before = other.stats().rate
    with make_queue(rate=shared("auto"), retry=Retry(2, backoff=Backoff.fixed(0))) as refused:
        finish(refused, 2, lambda: current().attempt > 2 or boom())
    finish(other, 1)
    assert other.stats().rate < before and other.stats().rate_decreases


def test_refusals_are_not_blamed_on_one_processs_concurrency(shared, make_queue):
    def refused_in_a_crowd():
        with crowd:
            running.append(None)
            is_refused = len(running) > 2
        time.sleep(0.25)
        running.pop()
        return is_refused and boom()

    crowd, running = threading.Lock(), []
    queue = make_queue("auto", rate=shared("auto"))
    speed_up(queue)
    before = queue.concurrency
    cf.wait([queue.add(refused_in_a_crowd) for _ in range(20)])
    assert queue.stats().failed and queue.concurrency >= before


def test_other_failures_and_costs_change_nothing(shared, make_queue):
    queue = make_queue(rate=shared(AutoRate(on=ConnectionError)))
    tasks = [queue.options(cost=500).add(lambda: (current().set_cost(tokens=900), boom())) for _ in range(5)]
    assert all(isinstance(task.exception(PATIENCE), Boom) for task in tasks) and queue.stats().rate == 20


@pytest.mark.parametrize("as_max", [True, False])
def test_a_given_limit_is_never_exceeded(shared, make_queue, as_max):
    rate = shared(AutoRate(12)) if as_max else [shared("auto"), shared("12/s", "ceiling")]
    began = time.monotonic()
    assert_paced(finish(make_queue(rate=rate), 10, time.monotonic), began, 12, 1)


def test_a_start_that_is_given_back_late_is_not_reported_as_accepted(shared, make_queue, monkeypatch):
    def parent():
        time.sleep(0.1)
        finish(other, 1)  # Its call makes the store forget the parent's start.
        with queue.slot():
            pass

    heard = []
    monkeypatch.setattr(FleetFinder, "hear", lambda _, start, what, *details: heard.append((start, what)))
    queue, other = make_queue(rate=shared("auto")), make_queue(rate=shared("auto"))
    finish(queue, 1, parent)
    other.shutdown(), queue.shutdown()
    finish(make_queue(rate=shared("auto")), 1)  # It hears whatever is left.
    first = next(start for start, what in heard if what == STARTED)
    said = [what for start, what in heard if start == first]
    assert REFUNDED in said and "SUCCEEDED" not in said


def test_an_attached_client_goes_by_the_fleets_rate_and_tells_it_of_a_wait(shared, make_queue):
    httpx = pytest.importorskip("httpx")
    replies = [httpx.Response(200), httpx.Response(429, headers={"Retry-After": "1"})]
    with http_queue(rate=shared("auto"), retry=0) as queue:
        client = queue.attach(httpx.Client(transport=httpx.MockTransport(lambda _: replies.pop(0))))
        client.get("http://api.test/")
        assert queue.stats(key="api.test").rate is None and queue.stats().rate
        began = time.monotonic()
        assert client.get("http://api.test/").status_code == 429
    assert make_queue(rate=shared("auto")).add(time.monotonic).result(PATIENCE) >= began + 1
