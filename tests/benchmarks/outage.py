"""nginx is stopped for 90 seconds in the middle of a batch, and again during its last few items.

The settings are the defaults, and the clock is real. It takes about four minutes.
"""

import logging
import sys
import threading
import time

import httpx

from taskqueue import http_queue
from tests.support.nginx import nginx
from tests.support.programs import free_port

ITEMS = 1500
RATE = 100
DOWN = 90
STOP_AFTER = (ITEMS // 2, ITEMS - 5)  # Successes.


def main():
    log = logging.getLogger("taskqueue")
    log.addHandler(handler := logging.StreamHandler(sys.stdout))
    began, port = time.monotonic(), free_port()
    handler.setFormatter(logging.Formatter("  log: %(asctime)s %(levelname)s %(message)s", "%X"))
    sent, served, stop_now = [], [], threading.Semaphore(0)
    counting, may_go = threading.Lock(), threading.Event()

    class Counting(httpx.HTTPTransport):
        def handle_request(self, request):
            sent.append(time.monotonic())
            return super().handle_request(request)

    def fetch(_):
        may_go.wait()  # Only for the instant in which nginx is killed, so that the last items cannot slip by.
        client.get(f"http://127.0.0.1:{port}/").raise_for_status()
        with counting:
            served.append(time.monotonic())
            if len(served) in STOP_AFTER:
                may_go.clear()
                stop_now.release()

    with httpx.Client(transport=Counting(), trust_env=False) as client, http_queue() as queue:
        tasks, outages = [queue.add(fetch, item) for item in range(ITEMS)], []
        for _ in STOP_AFTER:
            with nginx(RATE, burst=10, port=port):
                may_go.set()
                stop_now.acquire()
            may_go.set()
            outages.append(time.monotonic())
            time.sleep(DOWN)
        with nginx(RATE, burst=10, port=port):
            lost = sum(task.exception() is not None for task in tasks)
    log.removeHandler(handler)
    for down in outages:
        back = min((at for at in served if at > down + DOWN), default=float("nan")) - down - DOWN
        calls = sum(down <= at < down + DOWN for at in sent)
        left = ITEMS - sum(at < down + DOWN for at in served)
        print(f"stopped at {down - began:.0f} s with {left} left: {calls} calls, back after {back:.1f} s")
    print(f"lost {lost} of {ITEMS}, in {time.monotonic() - began:.0f} s")
