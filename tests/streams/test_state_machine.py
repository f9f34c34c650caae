"""Hypothesis drives a journalled stream through several runs, with batches and budgets, on virtual time.

Its requests are carried with no `attach`, to a model whose mood changes.
"""

import asyncio
import json
import random
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from taskqueue import BudgetSpent, http_queue
from taskqueue.testing import VirtualClock
from tests.support.machines import machine_timeout, run_machine

httpx = pytest.importorskip("httpx")

LATENCY = 0.25
MOST_INPUTS = 5
MOODS = ["well", "well", "refuses", "names a wait", "down"]
RUNS = {
    "batch": st.sampled_from([None, 1, 3, 8]),
    "budget": st.sampled_from([None, 40, 150]),
    "cap": st.sampled_from([1, 3, "auto"]),
    "gives_cost": st.booleans(),
    "ordered": st.booleans(),
}


def tokens_of(item):
    return 1 + item % 4


def is_bad(item):
    return item % 11 == 7


class Model:
    def __init__(self):
        self.mood = "well"
        self.charged = 0
        self.sent = []  # Each call's items, and what had been charged before it.
        self.served = Counter()

    async def answer(self, request):
        items = json.loads(request.content)["input"]
        mood = self.mood
        self.sent.append((items, self.charged))
        await asyncio.sleep(LATENCY)
        if mood == "down":
            raise httpx.ConnectError("refused") from ConnectionRefusedError()
        if mood != "well":
            return httpx.Response(429, headers={"Retry-After": "3"} if mood == "names a wait" else {})
        if len(items) > MOST_INPUTS or any(map(is_bad, items)):
            return httpx.Response(400)
        tokens = sum(map(tokens_of, items))
        self.charged += tokens
        self.served.update(items)
        return httpx.Response(
            200, json={"data": [-item for item in items], "usage": {"total_tokens": tokens}}
        )


class Run:
    """One queue and one stream, whose input waits for more items until it is ended."""

    def __init__(self, clock, journal, items, stored, *, batch, budget, cap, gives_cost, ordered):
        self.model = Model()
        self.batch = batch
        self.budget = budget
        self.gives_cost = gives_cost
        self.is_ordered = ordered
        self.stored_before = set(stored)
        self.yielded = []
        self.input = asyncio.Queue()
        for item in range(items):
            self.input.put_nowait(item)
        self.client = httpx.AsyncClient(transport=httpx.MockTransport(self.model.answer))
        self.queue = http_queue(cap, patience=None, budget=budget and {"tokens": budget}, clock=clock)
        view = self.queue.options(cost=lambda item: {"tokens": tokens_of(item)}) if gives_cost else self.queue
        fn = self.embed if batch else self.embed_one
        self.stream = view.stream_async(
            fn, self.items(), batch=batch, ordered=ordered, journal=journal, version=1
        )
        self.consumer = asyncio.ensure_future(self.consume())

    async def items(self):
        while (item := await self.input.get()) is not None:
            yield item

    async def embed(self, items):
        call = {"model": "small", "input": items}
        reply = await self.client.post("https://api.example/v1/embeddings", json=call)
        return reply.raise_for_status().json()["data"]

    async def embed_one(self, item):
        return (await self.embed([item]))[0]

    async def consume(self):
        with suppress(BudgetSpent):
            async for item, task in self.stream:
                self.yielded.append((item, task.exception() or task.result()))

    async def leave(self):
        self.consumer.cancel()
        with suppress(asyncio.CancelledError):
            await self.consumer
        await self.stream.aclose()
        await self.queue.aclose()
        assert self.queue.size == self.queue.pending == 0

    def check(self):
        items = [item for item, _ in self.yielded]
        assert len(set(items)) == len(items)
        assert not self.is_ordered or items == sorted(items)
        for item, result in self.yielded:
            if isinstance(result, BudgetSpent):
                assert self.budget
            elif is_bad(item):
                assert result.response.status_code == 400
            else:
                assert result == -item
        assert max(self.model.served.values(), default=1) == 1
        for sent, charged_before in self.model.sent:
            assert len(sent) <= (self.batch or 1) and self.stored_before.isdisjoint(sent)
            assert self.budget is None or charged_before < 1.1 * self.budget
        if self.budget and self.gives_cost:
            assert self.model.charged <= self.budget
        if not self.gives_cost:
            assert self.queue.stats().spent.get("tokens", 0) == self.model.charged


class StreamMachine(RuleBasedStateMachine):
    """`VirtualClock.run` cannot be left and taken up again, so it has a thread, which waits between steps."""

    def __init__(self):
        super().__init__()
        random.seed(1)  # For the jitter of backoffs.
        self.clock = VirtualClock(patience=30)
        self.folder = tempfile.TemporaryDirectory()
        self.steps = SimpleQueue()
        self.errors = SimpleQueue()
        self.thread = Thread(target=self.clock.run, args=[self.take_steps()], daemon=True)
        self.thread.start()
        self.items = 0
        self.stored = set()
        self.run = None

    async def take_steps(self):
        while (step := self.steps.get()) is not None:
            try:
                await step()
                await self.clock.advance_async(0)
            except BaseException as error:
                self.errors.put(error)
            else:
                self.errors.put(None)

    def take(self, step):
        self.steps.put(step)
        if error := self.errors.get():
            raise error

    async def begin_run(self, **options):
        if self.run is not None:
            await self.run.leave()
            self.stored |= {item for item, result in self.run.yielded if result == -item}
        self.run = Run(self.clock, Path(self.folder.name, "job.db"), self.items, self.stored, **options)

    @initialize(**RUNS)
    def begin(self, **options):
        self.take(lambda: self.begin_run(**options))

    @rule(**RUNS)
    def leave_and_run_again(self, **options):
        self.take(lambda: self.begin_run(**options))

    @rule(count=st.sampled_from([1, 4, 25]))
    def add_items(self, count):
        async def add():
            for item in range(self.items, self.items + count):
                self.run.input.put_nowait(item)

        self.take(add)
        self.items += count

    @rule(mood=st.sampled_from(MOODS))
    def change_the_server(self, mood):
        self.run.model.mood = mood

    @rule(seconds=st.sampled_from([0.1, 0.3, 1, 12]), is_paused=st.sampled_from([False, False, True]))
    def advance(self, seconds, is_paused):
        if is_paused:
            self.run.queue.pause()
        self.take(lambda: asyncio.sleep(seconds))
        self.run.queue.resume()

    @invariant()
    def check(self):
        self.run.check()
        assert not self.run.consumer.done() or self.run.consumer.result() is None

    async def finish_run(self):
        run = self.run
        run.model.mood = "well"
        run.input.put_nowait(None)
        await asyncio.wait_for(run.consumer, 3600)
        run.check()

    async def finish_job(self):
        await self.finish_run()
        await self.begin_run(batch=self.run.batch, budget=None, cap=3, gives_cost=False, ordered=True)
        await self.finish_run()
        assert [item for item, _ in self.run.yielded] == list(range(self.items))
        await self.run.leave()

    def teardown(self):
        try:
            if self.run is not None:
                self.take(self.finish_job)
        finally:
            self.steps.put(None)
            self.thread.join()
            self.folder.cleanup()


@machine_timeout
def test_each_item_gets_its_own_result_and_is_paid_for_once():
    run_machine(StreamMachine, runs=25, soak_runs=400, steps=20)
