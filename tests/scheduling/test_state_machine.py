"""Hypothesis drives the public API on the virtual clock, and checks the guarantees after every step."""

import asyncio
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from taskqueue import Backoff, KeyLimits, QueueClosed, QueueFull, Rate, Retry, TaskQueue, TaskTimeout, current
from taskqueue.testing import VirtualClock
from tests.support.machines import machine_timeout, run_machine
from tests.support.tasks import Boom, busiest_window

# Binary fractions, so that the model's arithmetic is exact.
SECONDS = st.sampled_from([0.25, 0.5, 1, 3])
CAPS = st.sampled_from([1, 2, 4, None])
RATES = st.none() | st.builds(
    Rate, st.sampled_from([2, 4]), st.sampled_from([1, 2]), evenly_spaced=st.booleans()
)
OPTIONS = st.just({}) | st.fixed_dictionaries(
    {},
    optional={
        "priority": st.integers(-1, 1),
        "key": st.sampled_from("ab"),
        "cost": st.just(2),
        "timeout": SECONDS,
        "deadline": SECONDS,
    },
)
WAYS = ["add", "submit", "put", "fire", "coroutine", "returned coroutine", "add_async", "put_async", "block"]


@dataclass(eq=False)
class Record:
    """One accepted task, as it looks from outside."""

    serial: int
    way: str
    options: dict
    added_at: float
    failures: int
    takes: float
    future: object = None
    settlements: list = field(default_factory=list)
    starts: list = field(default_factory=list)
    inside: int = 0
    ended_at: float = 0
    retries: int = 0

    @property
    def key(self):
        return self.options.get("key")

    @property
    def cost(self):
        return self.options.get("cost", 1)

    @property
    def place(self):
        is_thread = self.way in (*WAYS[:4], "returned coroutine")
        return "pool" if is_thread else "caller" if self.way == "block" else "loop"

    @property
    def rank(self):
        return -self.options.get("priority", 0), self.serial


class QueueMachine(RuleBasedStateMachine):
    @initialize(
        concurrency=CAPS,
        rate=RATES,
        max_size=st.sampled_from([None, None, 4]),
        retries=st.integers(0, 2),
        delay=st.sampled_from([0, 1]),
        per_key=st.none() | st.builds(KeyLimits, CAPS, rate=RATES),
    )
    def make(self, concurrency, rate, max_size, retries, delay, per_key):
        self.clock, self.loop = VirtualClock(patience=30), asyncio.new_event_loop()
        self.events = []
        retry = Retry(retries, backoff=Backoff.fixed(delay))
        self.queue = TaskQueue(
            concurrency,
            rate=rate,
            max_size=max_size,
            retry=retry,
            per_key=per_key,
            on_event=self.note_event,
            clock=self.clock,
        )
        self.max_size, self.retries, self.delay, self.per_key = (
            max_size,
            retries,
            delay,
            per_key or KeyLimits(),
        )
        self.records, self.log, self.checked, self.cooldowns = [], [], 0, {None: 0, "a": 0, "b": 0}
        self.rate_since, self.halted_until, self.was_pending, self.before = 0, 0, 0, self.queue.stats()

    def note_event(self, event):
        self.events.append(event)

    def step(self, action=None, seconds=0):
        """Act on the loop, then let everything that can happen, happen."""

        async def main():
            outcome = action() if action else None
            if asyncio.iscoroutine(outcome):
                outcome = await outcome
            await self.clock.advance_async(0)
            await self.clock.advance_async(seconds)
            return [outcome]

        return self.loop.run_until_complete(main())[0]

    def body(self, record):
        def enter():
            record.inside += 1
            record.starts.append(self.clock.now())
            self.log.append((self.clock.now(), record, current().attempt, record.inside))

        def leave():
            record.inside -= 1
            record.ended_at = self.clock.now()

        def outcome():
            if current().attempt <= record.failures:
                raise Boom(record.serial)
            return record.serial

        def on_thread():
            enter()
            self.clock.sleep(record.takes)
            leave()
            return outcome()

        async def on_loop():
            enter()
            try:
                await self.clock.sleep_async(record.takes)
            finally:
                leave()
            return outcome()

        if record.way == "returned coroutine":
            return lambda: on_loop()
        return on_thread if record.way in WAYS[:4] else on_loop

    @rule(way=st.sampled_from(WAYS), options=OPTIONS, failures=st.integers(0, 2), takes=st.just(0) | SECONDS)
    def add(self, way, options, failures, takes):
        if way == "fire":
            options = {name: value for name, value in options.items() if name != "deadline"}
        stats = self.queue.stats()
        is_full = self.max_size is not None and stats.waiting + stats.running >= self.max_size
        if is_full and way in ("put", "put_async", "block"):
            return
        record = Record(len(self.records), way, options, self.clock.now(), failures, takes)
        view = self.queue.options(**options)
        if way == "block":
            call = partial(self.open_block, view)
        else:
            call, record.retries = getattr(view, "add" if "coroutine" in way else way), self.retries
        refusal = QueueClosed if stats.state in ("closed", "aborted") else QueueFull if is_full else None
        if refusal:
            with pytest.raises(refusal):
                self.step(lambda: call(self.body(record)))
            return
        self.records.append(record)
        record.future = self.step(lambda: call(self.body(record)))
        if record.future is not None:
            record.future.add_done_callback(record.settlements.append)
            self.step()

    async def open_block(self, view, body):
        async def block():
            async with view.slot():
                return await body()

        caller = asyncio.create_task(block())
        await asyncio.sleep(0)
        if caller.done() and isinstance(caller.exception(), QueueClosed):
            await caller
        return caller

    @rule(count=st.integers(2, 4), way=st.sampled_from(WAYS), options=OPTIONS, takes=SECONDS)
    def add_several(self, count, way, options, takes):
        for _ in range(count):
            self.add(way, options, 0, takes)
            self.check()

    @precondition(lambda self: self.records)
    @rule(index=st.integers(0, 6), how=st.sampled_from(["cancel", "abort"]))
    def cancel(self, index, how):
        record = self.records[-1 - index % len(self.records)]
        if isinstance(record.future, Future):
            is_safe = record.future.done() or (how == "cancel" and record.inside and record.way in WAYS[:4])
            expected = record.future.cancelled() or not is_safe
            assert self.step(getattr(record.future, how)) == expected
        elif record.future is not None:
            self.step(record.future.cancel)
            self.step()

    @rule(seconds=SECONDS)
    def advance(self, seconds):
        self.step(seconds=seconds)

    @rule(call=st.sampled_from(["pause", "resume", "resume", "stop"]))
    def control(self, call):
        self.step(getattr(self.queue, call))

    @precondition(lambda self: len(self.records) > 8)
    @rule(how=st.sampled_from(["abort", "shutdown", "cancel_futures"]))
    def end(self, how):
        self.step(
            self.queue.abort
            if how == "abort"
            else lambda: self.queue.shutdown(False, cancel_futures=how != "shutdown")
        )

    @rule(seconds=SECONDS, key=st.sampled_from([None, "a"]))
    def cool_down(self, seconds, key):
        self.cooldowns[key] = max(self.cooldowns[key], self.clock.now() + seconds)
        self.step(lambda: self.queue.cooldown_for(seconds, key=key))

    @rule(concurrency=CAPS)
    def resize(self, concurrency):
        self.step(lambda: setattr(self.queue, "concurrency", concurrency))

    @rule(rate=RATES)
    def retune(self, rate):
        self.rate_since = len(self.log)
        self.step(lambda: setattr(self.queue, "rate", rate))

    def is_over(self, record):
        if record.future is not None:
            return record.future.done()
        timed_out = record.takes >= record.options.get("timeout", 99)
        needed = self.retries + 1 if timed_out else min(record.failures, self.retries) + 1
        return len(record.starts) == needed

    @invariant()
    def check(self):
        stats, new = self.queue.stats(), self.log[self.checked :]
        running = [record for record in self.records if record.inside]
        waiting = [record for record in self.records if not record.inside and not self.is_over(record)]
        self.check_settlements()
        self.check_counts(stats, running, waiting)
        self.check_caps(stats, new, running)
        if stats.state == "running":
            self.check_order(new, waiting)
            self.check_nothing_waits_that_could_start(running, waiting)
        else:
            self.halted_until = float("inf")
        if stats.state == "running" and self.before.state != "running":
            self.halted_until = self.clock.now()
        self.checked, self.before = len(self.log), stats

    def check_settlements(self):
        for record in self.records:
            assert len(record.starts) <= record.retries + 1
            future = record.future
            if future is None:
                continue
            assert len(record.settlements) == future.done()
            if self.clock.now() >= record.added_at + record.options.get("deadline", 1e99):
                assert future.done()
            if future.done() and not future.cancelled():
                error = future.exception()
                if isinstance(error, TaskTimeout):
                    assert record.options.keys() & {"timeout", "deadline"}
                elif isinstance(error, QueueClosed):
                    assert record.way == "block" and self.queue.stats().state in ("closed", "aborted")
                else:
                    assert (error.args[0] if error else future.result()) == record.serial
                    assert (error is None) == (len(record.starts) > record.failures)

    def check_counts(self, stats, running, waiting):
        assert stats.running == self.queue.pending == len(running)
        if stats.state in ("running", "paused", "stopped"):
            assert stats.waiting == self.queue.size == len(waiting)
        assert self.queue.on_idle().done() == (stats.running == stats.waiting == 0)
        assert len(self.log) <= stats.started and stats.retried <= stats.failed
        assert stats.succeeded + stats.failed <= stats.started
        kinds = Counter(event.kind for event in self.events)
        assert (kinds["started"], kinds["succeeded"]) == (stats.started, stats.succeeded)
        assert kinds["retrying"] == stats.retried and (stats.limited_by is None) == (stats.waiting == 0)
        for counter in ("started", "succeeded", "failed", "retried", "cancelled", "cooldown_total"):
            assert getattr(stats, counter) >= getattr(self.before, counter)

    def check_caps(self, stats, new, running):
        if new:
            assert stats.running <= (self.queue.concurrency or 1e9)
            assert stats.state in ("running", "closed")
        for at, record, _, overlapping in new:
            assert overlapping == 1 and at >= max(self.cooldowns[None], self.cooldowns[record.key])
        assert stats.running + stats.waiting <= (self.max_size or 1e9)
        if rate := self.queue.rate:
            assert busiest_window(self.spent(self.rate_since), rate.per) <= rate.count
        for key in self.cooldowns:
            assert sum(record.key == key for record in running) <= (self.per_key.concurrency or 1e9)
            for rate in self.per_key.rate:
                assert busiest_window(self.spent(0, key), rate.per) <= rate.count

    def spent(self, since, key=...):
        return [(at, record.cost) for at, record, *_ in self.log[since:] if key in (..., record.key)]

    def check_order(self, new, waiting):
        """No task first starts while one of its key that outranks it still waits for its own first start.

        The exception is a loop or pool that has just been given a paced task, and takes no more until it
        has entered that one.
        """
        for at, started, attempt, _ in new:
            busy = {record.place for when, record, *_ in new if when == at} - {started.place}
            for other in waiting:
                if attempt == 1 and not other.starts and other.key == started.key:
                    assert started.rank < other.rank or other.place in busy

    def check_nothing_waits_that_could_start(self, running, waiting):
        now = self.clock.now()
        if len(running) >= (self.queue.concurrency or 1e9) or now < self.cooldowns[None]:
            return
        if self.queue.rate and not self.surely_fits(self.queue.rate, self.spent(0)):
            return
        for record in waiting:
            is_resting = record.starts and now < max(record.ended_at, self.halted_until) + self.delay
            is_key_full = sum(other.key == record.key for other in running) >= (
                self.per_key.concurrency or 1e9
            )
            is_key_paced = not all(
                self.surely_fits(rate, self.spent(0, record.key)) for rate in self.per_key.rate
            )
            assert is_resting or is_key_full or is_key_paced or now < self.cooldowns[record.key], record

    def surely_fits(self, rate, spent):
        """Whether the costliest task, of 2, would."""
        now = self.clock.now()
        if rate.evenly_spaced and any(now < at + cost * rate.per / rate.count for at, cost in spent):
            return False
        return sum(cost for at, cost in spent if now < at + rate.per) + 2 <= rate.count

    def teardown(self):
        if hasattr(self, "queue"):
            self.step(lambda: self.queue.shutdown(wait=False), seconds=10_000)
            self.step(self.queue.aclose)
            self.loop.close()
            self.check_settlements()
            assert all(record.future is None or record.future.done() for record in self.records)
            assert self.queue.size == self.queue.pending == 0
            ends = [event for event in self.events if event.kind in ("succeeded", "failed", "cancelled")]
            assert len(ends) == len(self.records)


@machine_timeout
def test_the_guarantees_hold_after_every_step():
    run_machine(QueueMachine, runs=120, soak_runs=1000, steps=40)
