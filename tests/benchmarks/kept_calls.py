"""What it costs to keep a model's reply of 2 KB, and to replay many, on a mock transport."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import httpx

from taskqueue import http_queue
from tests.support.scripts import run_python

from .compare import compare

CALLS = 5000
REPLY = json.dumps({"choices": [{"finish_reason": "stop", "message": {"content": "x" * 2000}}]}).encode()
HEADERS = {"content-type": "application/json"}
client = httpx.Client(
    transport=httpx.MockTransport(lambda _: httpx.Response(200, headers=HEADERS, content=REPLY))
)


def ask(number):
    call = {"model": "small", "messages": [{"role": "user", "content": f"Row {number}"}]}
    return client.post("https://api.example/v1/chat/completions", json=call).status_code


def bare():
    began = time.process_time()
    for number in range(CALLS):
        ask(number)
    return time.process_time() - began


def journalled(**options):
    with tempfile.TemporaryDirectory() as folder, http_queue(8, rate=None) as queue:
        began = time.process_time()
        for _, task in queue.stream(ask, range(CALLS), journal=Path(folder, "job.db"), **options):
            task.result()
        return time.process_time() - began


def added_by_keeping():
    """With a codec, a journal keeps the same results and no calls."""
    return journalled() - journalled(codec=json)


def replay(path, count, rate):
    began = time.perf_counter()
    with http_queue(rate=rate) as queue:
        for _, task in queue.stream(ask, range(count), journal=path, replay=True):
            task.result()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    sent = queue.stats().requests.started
    print(f"{time.perf_counter() - began:.1f} s, peak {peak:.0f} MB, {sent} sent")


def main():
    compare(
        "added by keeping a reply / the bare client", added_by_keeping, bare, per=CALLS, target=0.5, rounds=5
    )
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "job.db"))
        for title, count, rate in [
            ("keeping 100,000", 100_000, None),
            ("replaying 10,000", 10_000, "auto"),
            ("replaying 100,000", 100_000, "auto"),
            ("replaying 100,000 under a rate of 1/s", 100_000, "1/s"),
        ]:
            code = f"from {__name__} import replay; replay({path!r}, {count}, {rate!r})"
            print(f"{title}: {run_python('-c', code, timeout=None).stdout}", end="", flush=True)
