"""The contract of a shared rate on Redis, and what only a server can do to one."""

import time

import pytest

from taskqueue import Rate
from tests.shared.helpers import assert_paced
from tests.shared.test_rate import *  # noqa: F403
from tests.support.tasks import PATIENCE


@pytest.mark.parametrize("evenly", [True, False])
def test_a_reservation_that_expires_unused_does_not_cost_a_whole_window(server, shared, make_queue, evenly):
    queue = make_queue(rate=shared(Rate(1, 3600, evenly_spaced=evenly)))
    server.client().client_pause(300)  # The answer comes too late to be trusted.
    assert queue.add(int).result(PATIENCE) == 0


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("evenly", [True, False])
def test_no_loss_or_burst_on_restart(server, shared, make_queue, outage, evenly, saved, logged):
    queue, began = make_queue(rate=shared(Rate(10, 1, evenly_spaced=evenly))), time.monotonic()
    tasks = [queue.add(time.monotonic)]
    tasks[0].result()
    if saved:
        server.client().save()
    tasks += [queue.add(time.monotonic) for _ in range(9 - 6 * evenly)]
    tasks[-1].result()
    server.kill()
    later = [queue.add(time.monotonic) for _ in range(10)]
    assert outage.wait(PATIENCE) and queue.size == 10
    back = time.monotonic()
    server.start()
    assert_paced([task.result() for task in tasks + later], began, 10, 1, at_once=1 if evenly else 10)
    assert_paced([task.result() for task in later], back, 10, 1, at_once=1 if evenly else 10)
    went, came = (message for message in logged() if f":{server.port}/" in message)
    assert "unreachable" in went and "is back" in came


def test_keys_carry_a_version_keep_the_name_as_text_and_expire(server, shared, make_queue):
    name = "a b\n'{é}:*"
    queue = make_queue(rate=shared("5/s", name))
    queue.add(int).result()
    queue.rate = shared("5/s", "second")
    queue.add(int).result()
    client = server.client(decode_responses=True)
    assert sorted(client.keys()) == [f"taskqueue:v1:{name}", "taskqueue:v1:second"]
    assert all(0 < client.ttl(key) <= 12 for key in client.keys())  # noqa: SIM118
