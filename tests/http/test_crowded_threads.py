"""The warning for tasks that take every thread while their requests wait."""

import threading

from taskqueue import http_queue
from tests.support.redis_server import wait_until
from tests.support.tasks import PATIENCE

from .jobs import httpx

THREADS = 10
WARNING = "most threads are taken"


def client_of(queue, status, headers=None):
    transport = httpx.MockTransport(lambda request: httpx.Response(status, headers=headers))
    return queue.attach(httpx.Client(transport=transport, base_url="https://api.example"))


def send_together(queue, client, count):
    """Returns once all the tasks run, so that an abort cannot leave one waiting for another."""
    all_running = threading.Barrier(count + 1, timeout=PATIENCE)

    def fetch(number):
        all_running.wait()
        client.get(f"/items/{number}")
        return client.get(f"/items/{number}/details")

    tasks = [queue.add(fetch, number) for number in range(count)]
    all_running.wait()
    return tasks


def test_a_host_that_is_only_paced_is_not_called_stuck(caplog):
    with http_queue(concurrency=THREADS, rate="50/s") as queue:
        for task in send_together(queue, client_of(queue, 200), THREADS):
            assert task.result().status_code == 200
    assert WARNING not in caplog.text


def test_a_host_that_is_down_is_called_stuck(caplog):
    with http_queue(concurrency=THREADS) as queue:
        client = client_of(queue, 503)
        send_together(queue, client, THREADS - 1)
        wait_until(lambda: queue.stats().limited_by == "outage")
        send_together(queue, client, 1)
        wait_until(lambda: WARNING in caplog.text)
        queue.abort()


def test_a_host_that_has_named_a_long_wait_is_called_stuck_once(caplog):
    with http_queue(concurrency=THREADS, rate=None) as queue:
        client = client_of(queue, 429, {"Retry-After": "600"})
        send_together(queue, client, THREADS - 2)
        wait_until(lambda: queue.stats().limited_by == "cooldown")
        send_together(queue, client, 2)
        wait_until(lambda: WARNING in caplog.text)
        queue.abort()
    assert caplog.text.count("as a key") == 1
