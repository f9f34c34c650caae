"""Streams with batches, budgets and kept calls on real threads, while their queue is steered at random."""

import json
import random
import sys
from collections import Counter
from concurrent.futures import CancelledError
from contextlib import suppress

import pytest

from taskqueue import Backoff, BudgetSpent, QueueClosed, Retry, http_queue
from tests.support.machines import IS_SOAK
from tests.support.models import Models

httpx = pytest.importorskip("httpx")
ITEMS = range(60)


class Busy(Exception):
    pass


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("seed", range(300 if IS_SOAK else 8))
def test_it_ends_and_leaves_nothing_behind(consume, tmp_path, seed):
    draw = random.Random(seed)
    batch = draw.choice([None, 1, 7])
    api = Models()
    api.before = lambda prompt: (429, b"", {}) if draw.random() < 0.05 else None

    def handle(request):
        status, body, headers = api.answer(request.url.path, request.content)
        return httpx.Response(status, headers=headers, content=body)

    def ask(item):
        call = {"model": "router/small", "prompt": f"{item} "}
        reply = client.post("https://api.example/chat/completions", json=call).raise_for_status()
        return int(json.loads(reply.content)["choices"][0]["message"]["content"].split()[0])

    def ask_many(items):
        return [Busy() if draw.random() < 0.1 else ask(item) for item in items]

    def each(item, task):
        yielded[item] += 1
        assert task.cancelled() or task.exception() or task.result() == item
        if not is_last and draw.random() < 0.05:
            steps = [queue.abort, lambda: queue.shutdown(wait=False), lambda: (queue.pause(), queue.resume())]
            draw.choice(steps)()
        return not is_last and draw.random() < 0.02

    client = httpx.Client(transport=httpx.MockTransport(handle))
    retry = Retry(30, backoff=Backoff.fixed(0.001))
    for is_last in (False, False, False, True):
        yielded = Counter()
        budget = None if is_last else draw.choice([None, {"calls": 20}, {"usd": 0.05}])
        how = {"journal": tmp_path / "job.db", "version": 1, "batch": batch, "ordered": draw.random() < 0.5}
        options = {
            "rate": None,
            "retry": retry,
            "throttled": lambda it: isinstance(it, Busy),
            "budget": budget,
        }
        with (
            http_queue(draw.randint(1, 8), **options) as queue,
            suppress(BudgetSpent, QueueClosed, CancelledError),
        ):
            consume(queue, ask if batch is None else ask_many, ITEMS, each, **how)
        assert (queue.size, queue.pending, max(yielded.values(), default=1)) == (0, 0, 1)
    assert sorted(yielded) == list(ITEMS)
    assert batch is not None or len(api.prompts) == len(ITEMS)
