"""What earlier releases left in Redis still counts. Each hash has the fields that its release wrote."""

import json
import time

import pytest

from tests.support.tasks import PATIENCE

pytest.importorskip("redis")
from taskqueue.redis import SharedRateError


def now_at(server):
    seconds, microseconds = server.client().time()
    return seconds + microseconds / 1e6


def store_rate(server, release, **changes):
    """One start at five a second, made just now."""
    now = now_at(server)
    fields = {
        "rate": "5 starts per 1.0 s, evenly spaced",
        **dict.fromkeys(("born", "latest", "cooldown"), now),
        **dict.fromkeys(("used", "first", "last"), 1),
        "next": now + 0.2,
        "1": f"{now + 1.01} 1",
    }
    if release != "0.1":
        fields |= dict.fromkeys(("next_call", "refunded_at", "no_line_until", "top_priority"), 0)
        fields |= {"line": "{}", "latest_seen": now, "top_until": now + 1}
    server.client().hset("taskqueue:v1:api", mapping=fields | changes)


@pytest.mark.parametrize("release", ["0.1", "0.2 and 0.3"])
def test_a_stored_start_and_a_stored_cooldown_are_kept_to(server, shared, make_queue, release):
    began = time.monotonic()
    store_rate(server, release)
    assert make_queue(rate=shared("5/s")).add(time.monotonic).result(PATIENCE) >= began + 0.2
    began = time.monotonic()
    store_rate(server, release, cooldown=now_at(server) + 0.5)
    assert make_queue(rate=shared("5/s")).add(time.monotonic).result(PATIENCE) >= began + 0.5


def test_a_stored_rate_is_compared_with_the_given_one(server, shared, make_queue):
    store_rate(server, "0.1")
    with pytest.raises(SharedRateError, match="in use at"):
        make_queue(rate=shared("6/s")).add(int).result(PATIENCE)


def test_a_rate_that_0_2_found_carries_over(server, shared, make_queue):
    estimate = {"limit": 300, "rate": 295.5, "gap": 1 / 295.5, "probe": 1.5, "span": {"starts": 0}}
    store_rate(server, "0.2", rate="auto", estimate=json.dumps(estimate))
    server.client().rename("taskqueue:v1:api", "taskqueue:auto:v1:api")
    queue = make_queue(rate=shared("auto"))
    queue.add(int).result(PATIENCE)
    assert queue.stats().rate == pytest.approx(300, rel=0.2)


def test_a_stored_lease_holds_its_slot(server, cap, make_queue):
    now = now_at(server)
    lease = {"id": "old", "heard": now, "expires": now + 2, "priority": "0.0"}
    lease |= {"running": 1, "count": 1, "call": 1, "granted": 0, "wanted": 0}
    fields = {"processes": json.dumps([lease]), "settled": 0, "updated": now, "born": now}
    server.client().hset("taskqueue:tasks:v1:api", mapping=fields)
    assert make_queue(cap(1)).add(now_at, server).result(PATIENCE) >= now + 2
