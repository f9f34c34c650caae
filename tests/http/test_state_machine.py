"""Hypothesis drives an `http_queue` against a server whose mood changes, and checks it after every step.

It covers what `tests/scheduling/test_state_machine.py` leaves out: nested calls, costs, a moving cap, holds,
giving up, an attached client or host, credentials and signing.
"""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from taskqueue import AutoConcurrency, GaveUp, Rate, http_queue
from taskqueue.testing import VirtualClock
from tests.support.machines import machine_timeout, run_machine
from tests.support.tasks import attempts_in, busiest_window

httpx = pytest.importorskip("httpx")

LATENCY, NAMED_WAIT, DEFAULT_RETRIES, TOKENS = 0.25, 3, 8, 100
MOODS = ["well", "well", "refuses", "names a wait", "faulty", "down", "out of credit"]
WAYS = ["task", "block in a task", "wrapped in a task", "two wrapped at once"]
CUSTOMERS = ["first", "second"]


@dataclass
class Calls:
    """The user's side. It is apart from the machine, which the queue would search for request bodies."""

    queue: object
    view: object
    client: object
    has_tokens: bool

    async def get(self, item):
        headers = {"Authorization": CUSTOMERS[item % 2]} if self.has_tokens else {}
        response = await self.client.get(f"http://api.example/{item}", headers=headers)
        return response.raise_for_status().json()

    async def get_in_a_block(self, item):
        async with self.queue.slot():
            return await self.get(item)

    async def get_wrapped(self, item):
        return await self.view.wrap(self.get)(item)

    async def get_twice(self, item):
        results = await asyncio.gather(self.get_wrapped(item), self.get_wrapped(item), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results[0]


class HttpMachine(RuleBasedStateMachine):
    @initialize(
        most=st.sampled_from([1, 2, 4]),
        is_cap_found=st.booleans(),
        rate=st.sampled_from(["auto", Rate(4, 1), Rate(4 * TOKENS, 1, unit="tokens")]),
        patience=st.sampled_from([20, None]),
        attached=st.sampled_from([None, "client", "host"]),
        credentials=st.sampled_from([None, "two tokens", "signed"]),
        last_way=st.sampled_from(WAYS),
    )
    def make(self, most, is_cap_found, rate, patience, attached, credentials, last_way):
        random.seed(1)  # For the jitter of backoffs.
        self.clock, self.loop = VirtualClock(patience=0), asyncio.new_event_loop()
        self.events, self.futures, self.cancelled = Counter(), [], set()
        self.most, self.rate, self.mood = most, rate, "well"
        self.sent, self.served, self.faults = [], {}, []
        self.in_flight, self.quiet_until, self.has_gone_broke = 0, Counter(), False
        self.first_trouble_at = float("inf")
        self.patience, self.last_way = patience, last_way
        self.queue = http_queue(
            AutoConcurrency(most) if is_cap_found else most,
            rate=rate,
            patience=patience,
            on_event=lambda event: self.events.update([event.kind]),
            clock=self.clock,
        )
        self.view = self.queue.options(cost={"tokens": TOKENS})
        auth = self.sign if credentials == "signed" else None
        self.client = httpx.AsyncClient(transport=httpx.MockTransport(self.answer), auth=auth)
        if attached is not None:
            self.queue.attach(self.client if attached == "client" else "api.example")
        self.calls = Calls(self.queue, self.view, self.client, credentials == "two tokens" and bool(attached))

    def sign(self, request):
        request.headers["Signed-At"] = repr(self.clock.now())
        return request

    async def answer(self, request):
        now, mood, item = self.clock.now(), self.mood, int(request.url.path[1:])
        self.sent.append((now, item))
        customer = request.headers.get("Authorization")
        if float(request.headers.get("Signed-At", now)) != now:
            self.faults.append("a signature was made before a wait")
        if self.quiet_until[customer] - NAMED_WAIT < now < self.quiet_until[customer]:
            self.faults.append("it called before the time that the server had named")
        self.in_flight += 1
        if self.in_flight > self.most:
            self.faults.append("the cap was exceeded")
        try:
            await self.clock.sleep_async(LATENCY)
        finally:
            self.in_flight -= 1
        if mood == "well":
            self.served.setdefault(item, now)
            return httpx.Response(200, json=item)
        self.first_trouble_at = min(self.first_trouble_at, now)
        if mood == "down":
            raise httpx.ConnectError("refused") from ConnectionRefusedError()
        if mood == "names a wait":
            self.quiet_until[customer] = self.clock.now() + NAMED_WAIT
            return httpx.Response(429, headers={"Retry-After": str(NAMED_WAIT)})
        if mood == "out of credit":
            self.has_gone_broke = True
            return httpx.Response(429, json={"error": {"code": "insufficient_quota"}})
        return httpx.Response(429 if mood == "refuses" else 500)

    def step(self, action=lambda: None, seconds=0):
        async def main():
            action()
            await self.clock.advance_async(0)
            await self.clock.advance_async(seconds)

        self.loop.run_until_complete(main())

    @rule(way=st.sampled_from(WAYS), count=st.integers(1, 4))
    def add(self, way, count):
        calls = self.calls
        fn = [calls.get, calls.get_in_a_block, calls.get_wrapped, calls.get_twice][WAYS.index(way)]
        for _ in range(count):
            self.step(lambda: self.futures.append(self.view.add_async(fn, len(self.futures))))

    @rule(mood=st.sampled_from(MOODS))
    def change_the_server(self, mood):
        self.mood = mood

    @rule(seconds=st.sampled_from([0.25, 1, 5, 30]))
    def advance(self, seconds):
        self.step(seconds=seconds)

    @precondition(lambda self: self.futures)
    @rule(index=st.integers(0, 6))
    def cancel(self, index):
        self.cancelled.add(item := -1 - index % len(self.futures) + len(self.futures))
        self.step(self.futures[item].cancel)

    @rule(seconds=st.sampled_from([1, 30]))
    def pause(self, seconds):
        self.step(self.queue.pause, seconds)
        self.step(self.queue.resume)

    @invariant()
    def check_limits(self):
        stats = self.queue.stats()
        assert not self.faults and 1 <= stats.concurrency <= self.most
        if self.rate != "auto":
            # A try that fails gives its tokens back, and an item pays for them once.
            charged = self.served.values() if self.rate.unit else [at for at, _ in self.sent]
            assert busiest_window([(at, 1) for at in sorted(charged)], 1) <= 4
        told = [self.events[kind] for kind in ("started", "succeeded", "retrying")]
        assert told == attempts_in(stats)

    @invariant()
    def check_that_work_is_lost_only_with_cause(self):
        tries = Counter(item for _, item in self.sent)
        for item, future in enumerate(self.futures):
            if future.cancelled():
                assert item in self.cancelled
            elif future.done() and future.exception() is None:
                assert future.result() == item and item in self.served
            elif future.done() and isinstance(future.exception(), GaveUp):
                assert self.events["gave_up"] and (self.has_gone_broke or self.patience is not None)
            elif future.done():
                is_out_of_patience = self.clock.now() >= self.first_trouble_at + (self.patience or 120)
                has_cause = self.has_gone_broke or is_out_of_patience or tries[item] > DEFAULT_RETRIES
                assert has_cause, future.exception()

    def teardown(self):
        if not hasattr(self, "queue"):
            return
        try:
            self.check_that_it_recovers()
        finally:  # A queue that was left with the host attached would take the next run's requests.
            self.step(self.queue.abort)
            self.loop.run_until_complete(self.queue.aclose())
            self.loop.close()

    def check_that_it_recovers(self):
        self.mood = "well"
        self.step(seconds=3600)
        assert all(future.done() for future in self.futures) and self.queue.size == self.queue.pending == 0
        self.add(self.last_way, 1)
        self.step(seconds=3600)
        assert self.futures[-1].result() == len(self.futures) - 1, "it did not recover"
        self.check_limits()
        self.check_that_work_is_lost_only_with_cause()


@machine_timeout
def test_the_guarantees_hold_whatever_the_server_does():
    run_machine(HttpMachine, runs=40, soak_runs=400, steps=30)
