"""A shared limit for each key. Each queue stands for a process."""

import concurrent.futures as cf
import threading
import time

import pytest

from taskqueue import KeyLimits, Rate, http_queue
from tests.support.redis_server import wait_until
from tests.support.tasks import PATIENCE, Boom, boom

from .helpers import Gauge, assert_paced, holding, stays_waiting

HOURLY = Rate(1, 3600)


def client_of(queue, reply, *, by_customer):
    """Returns a function that makes one request for a customer, who has a host or else only a header."""
    httpx = pytest.importorskip("httpx")
    transport = httpx.MockTransport(lambda request: httpx.Response(**reply(request.headers["Customer"])))
    key = (lambda request: request.headers["Customer"]) if by_customer else None
    client = queue.attach(httpx.Client(transport=transport), key=key)
    return lambda name: client.get(
        f"http://{'api' if by_customer else name}.test/", headers={"Customer": name}
    )


def test_each_key_has_one_rate_for_all_queues(shared, make_queue):
    queues = [make_queue(per_key=KeyLimits(rate=shared("20/s"))) for _ in range(2)]
    began = time.monotonic()
    keys = ["a", ("b", 1)]
    tasks = [[it.options(key=key).add(time.monotonic) for it in queues * 3] for key in keys]
    for of_one_key in tasks:
        assert_paced([task.result(PATIENCE) for task in of_one_key], began, 20, 1)


def test_a_key_that_has_used_its_rate_holds_no_other(shared, make_queue):
    one, two = (make_queue(per_key=lambda _: KeyLimits(rate=shared(HOURLY))) for _ in range(2))
    one.options(key="a").add(int).result(PATIENCE)
    held = two.options(key="a").add(int)
    assert two.options(key="b").add(int).result(PATIENCE) == 0
    assert stays_waiting(held)


def test_each_key_has_one_cap_for_all_queues(cap, make_queue):
    one, two = (make_queue(per_key=KeyLimits(cap(1))) for _ in range(2))
    hold = holding(one, key="a")
    held = two.options(key="a").add(int)
    assert two.options(key="b").add(int).result(PATIENCE) == 0
    assert stays_waiting(held)
    hold.release()
    assert held.result(PATIENCE) == 0


def test_a_keys_cooldown_holds_that_key_everywhere_and_no_other(shared, make_queue):
    limits = KeyLimits(rate=shared("100/s"))
    with make_queue(per_key=limits, cooldown_from=lambda _: 3600) as first:
        assert isinstance(first.options(key="a").add(boom).exception(PATIENCE), Boom)
    other = make_queue(per_key=limits)
    held = other.options(key="a").add(int)
    assert other.options(key="b").add(int).result(PATIENCE) == 0
    assert stays_waiting(held)


@pytest.mark.parametrize("by_customer", [False, True])
def test_attached_requests_keep_each_keys_rate_and_cap(shared, cap, by_customer):
    def reply(name):
        starts[name].append(time.monotonic())
        gauges[name](0.03)
        return {"status_code": 200}

    starts = {"a": [], "b": []}
    gauges = {name: Gauge() for name in starts}
    limits = KeyLimits(cap(1), rate=shared("20/s"))
    began = time.monotonic()
    with (
        http_queue(per_key=limits) as one,
        http_queue(per_key=limits) as two,
        cf.ThreadPoolExecutor(12) as pool,
    ):
        clients = [client_of(queue, reply, by_customer=by_customer) for queue in (one, two)]
        calls = [pool.submit(get, name) for get in clients * 3 for name in starts]
        assert [call.result(PATIENCE).status_code for call in calls] == [200] * 12
    for name in starts:
        assert_paced(starts[name], began, 20, 1)
        assert gauges[name].most == 1


@pytest.mark.parametrize("rate", ["100/s", "auto"])
@pytest.mark.parametrize("by_customer", [False, True])
def test_one_customers_retry_after_holds_that_customer_everywhere_and_nobody_else(shared, by_customer, rate):
    limits = KeyLimits(rate=shared(rate))
    refusal = {"status_code": 429, "headers": {"Retry-After": "50"}}
    with http_queue(per_key=limits, retry=0) as first:
        assert client_of(first, lambda _: refusal, by_customer=by_customer)("a").status_code == 429
    other = http_queue(per_key=limits)
    get = client_of(other, lambda _: {"status_code": 200}, by_customer=by_customer)
    with cf.ThreadPoolExecutor() as pool:
        try:
            held = pool.submit(get, "a")
            assert pool.submit(get, "b").result(PATIENCE).status_code == 200
            assert stays_waiting(held, 0.1)
        finally:
            other.abort()


def test_a_key_is_stored_only_as_a_digest(store, shared, cap, make_queue):
    queue = make_queue(per_key=KeyLimits(cap(1), rate=shared(HOURLY)))
    contents = queue.options(key="sk-secret").add(store.contents).result(PATIENCE)
    assert "taskqueue:v1:api:" in contents and "taskqueue:tasks:v1:api:" in contents
    assert "sk-secret" not in contents and b"sk-secret".hex() not in contents


def test_a_key_that_is_not_plain_data_is_refused(shared, cap, make_queue):
    for limits in (KeyLimits(cap(1)), KeyLimits(rate=shared("100/s"))):
        queue = make_queue(per_key=limits)
        with pytest.raises(TypeError, match="same in every process"):
            queue.options(key=("a", object())).add(int)
        assert queue.options(key="a").add(int).result(PATIENCE) == 0


def test_threads_and_connections_do_not_grow_with_keys_and_end_with_the_queue(store, shared, cap, make_queue):
    def threads():
        return sum(it.name.startswith("taskqueue-shared") for it in set(threading.enumerate()) - earlier)

    earlier = set(threading.enumerate())
    with make_queue(4, per_key=lambda _: KeyLimits(cap(1), rate=shared("100/s"))) as queue:
        for keys in (1, 40):
            for task in [queue.options(key=key).add(int) for key in range(keys)]:
                task.result(PATIENCE)
            # One for the rates, one for the caps, and one that hears of free slots.
            wait_until(lambda: (threads(), store.connections()) == (3, 3))
    wait_until(lambda: (threads(), store.connections()) == (0, 0))
