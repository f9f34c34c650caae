"""Real threads and event loops against one queue, with random cancels, failures and lifecycle calls.

python -m tests.soak.storm [operations] [--uvloop]
"""

import argparse
import asyncio
import collections
import concurrent.futures as cf
import contextlib
import faulthandler
import gc
import importlib
import itertools
import logging
import random
import re
import shutil
import sys
import tempfile
import threading
import uuid
import warnings

import httpx

from taskqueue import (
    AdaptiveRate,
    AutoConcurrency,
    Backoff,
    GaveUp,
    KeyLimits,
    QueueClosed,
    QueueFull,
    Rate,
    Retry,
    TaskQueue,
    TaskTimeout,
    current,
    http_queue,
)
from tests.shared.stores import InFile, OnRedis
from tests.support.programs import IS_FREE_THREADED
from tests.support.redis_server import RedisServer
from tests.support.tasks import attempts_in

STEPS = 600  # For each of six actors, in each round.
HANG = 120
ROUNDS_PER_STORE = 40  # A round with shared limits takes several times as long as another.


class Flaky(ConnectionRefusedError):
    """Under `http_queue`, this is the server's trouble."""


EXPECTED = (Flaky, TaskTimeout, GaveUp, QueueClosed, cf.CancelledError)


class InBlock:
    """Work in its caller's own coroutine: a `slot()` block, or a wrapped call."""

    def __init__(self):
        self.loop = asyncio.get_running_loop()


class Round:
    """One queue, from its making to its shutdown."""

    def __init__(self, seed, loops, store):
        self.seed, self.loops, draw = seed, loops, random.Random(seed)
        self.cap = draw.choice([1, 3, 8])
        self.is_plain = draw.random() < 0.4 and store is None
        rates = [
            None,
            "200000/s",
            Rate(50, 0.001, evenly_spaced=False),
            AdaptiveRate(100, 200, 0.002, timing="settled"),
        ]
        features = {
            "rate": draw.choice(rates),
            "max_size": draw.choice([None, 50]),
            "retry": Retry(2, backoff=draw.choice([None, Backoff.fixed(0.0005)])),
            "per_key": draw.choice([None, KeyLimits(2, rate="100000/s")]),
        }
        if store is not None:
            where = {"name": f"round {seed}", **store.where}
            features["rate"] = store.module.SharedRate("200000/s", **where)
            features["per_key"] = KeyLimits(store.module.SharedConcurrency(2, **where))
        self.events = collections.Counter()
        features["on_event"] = draw.choice([None, lambda event: self.events.update([event.kind])])
        self.has_events = not self.is_plain and features["on_event"] is not None
        cap = self.cap if self.is_plain else draw.choice([self.cap, AutoConcurrency(self.cap)])
        self.client, self.answering, self.draw = None, set(), draw
        self.is_http = not self.is_plain and store is None and draw.random() < 0.5
        if self.is_http:  # Its holds and its giving up are brief enough to happen many times in a round.
            features["per_key"] = draw.choice([None, KeyLimits("auto", rate=None)])
            features["rate"] = draw.choice([None, "200000/s"])
            self.queue = http_queue(cap, patience=0.002, **features)
            if features["rate"] is None:  # Otherwise each host's own rate would begin at twenty a second.
                self.attach(draw)
        else:
            self.queue = TaskQueue(cap, **({"retry": 1} if self.is_plain else features))
        self.may_abort = draw.random() < 0.1
        self.inside, self.faults, self.accepted, self.settled = set(), [], [], []
        self.lock = threading.RLock()  # Collecting a block's coroutine leaves it, on any thread.

    def attach(self, draw):
        self.nonces = itertools.count()
        self.signatures = set()
        settings = {"transport": httpx.MockTransport(self.answer), "auth": draw.choice([None, self.sign])}
        self.client = httpx.Client(**settings)
        self.async_client = httpx.AsyncClient(**settings)
        for target in draw.choice([["*.example"], [self.client, self.async_client]]):
            self.queue.attach(target)

    def sign(self, request):
        request.headers["Signature"] = str(next(self.nonces))
        return request

    def as_a_customer(self):
        return {"Authorization": self.draw.choice(["first", "second"])}

    def enter(self, token):
        with self.lock:
            if token in self.inside:
                self.faults.append("two attempts of one task overlapped")
            self.inside.add(token)
            if len(self.inside) > self.cap and len(self.at_work()) > self.cap:
                self.faults.append("the cap was exceeded")

    def at_work(self):
        """A block on a loop that was closed under it never runs again, and nobody closes it."""
        return [it for it in list(self.inside) if not (isinstance(it, InBlock) and it.loop.is_closed())]

    def leave(self, token, failures):
        with self.lock:
            self.inside.discard(token)
        if current().attempt <= failures:
            raise Flaky
        return token

    def on_thread(self, token, failures):
        self.enter(token)
        return self.leave(token, failures)

    async def on_loop(self, token, failures):
        self.enter(token)
        try:
            await asyncio.sleep(0)
        finally:
            with self.lock:
                self.inside.discard(token)
        return self.leave(token, failures)

    async def parent(self, token, failures):
        """Its nested calls run at once, and are cancelled with it."""
        nested = self.queue.wrap(self.child)(), self.block(self.queue, 0)
        await asyncio.gather(*nested, return_exceptions=True)
        return await self.own_work(token, failures)

    async def child(self):
        await self.on_loop(InBlock(), 0)

    async def own_work(self, token, failures):
        async with self.queue.slot():  # It may not work beside a nested call that has borrowed its slot.
            await self.on_loop(InBlock(), 0)
        return self.leave(token, failures)

    def parent_on_thread(self, token, failures):
        with self.queue.slot():
            self.queue.wrap(self.on_thread)(object(), 0)
        return self.leave(token, failures)

    async def block(self, view, failures):
        with contextlib.suppress(*EXPECTED):
            async with view.slot():
                await self.on_loop(InBlock(), failures)

    def answer(self, request):
        self.answering.add(request)
        if len(self.answering) > self.cap:
            self.faults.append("the cap on requests was exceeded")
        if signature := request.headers.get("Signature"):
            if signature in self.signatures:
                self.faults.append("a signature was sent twice")
            self.signatures.add(signature)
        status = self.draw.choice([200] * 9 + [429, 502])
        self.answering.discard(request)
        return httpx.Response(status, content=request.url.path)

    def requests_on_thread(self, token, failures):
        with self.client.stream("GET", "http://a.example/first"):  # The second borrows its slot.
            self.check(self.client.get("http://a.example/second", headers=self.as_a_customer()))
        return self.leave(token, failures)

    async def requests_on_loop(self, token, failures):
        for response in await asyncio.gather(
            *(self.async_client.get(f"http://{it}.example/{it}", headers=self.as_a_customer()) for it in "ab")
        ):
            self.check(response)
        return self.leave(token, failures)

    def check(self, response):
        if response.text != response.request.url.path:
            self.faults.append("a request got the reply to another")

    def act(self, draw, mine, has_loop):
        queue, roll = self.queue, draw.random()
        if roll < 0.7:
            self.add(draw, mine, has_loop)
        elif roll < 0.85 and mine:
            task = draw.choice(mine[-8:])
            getattr(task, draw.choice(["cancel", "abort"]), task.cancel)()
        elif roll < 0.88:
            cf.wait([task for task in mine[-4:] if isinstance(task, cf.Future)], 0, cf.FIRST_COMPLETED)
        elif roll < 0.91:
            stats = queue.stats()
            assert 0 <= stats.running <= self.cap * (2 if self.client else 1) and stats.waiting >= 0
        elif roll < 0.9101 and self.may_abort:
            queue.abort()
        elif roll < 0.93:
            queue.concurrency = draw.randint(1, self.cap)
        elif roll < 0.94 and not self.is_plain:
            queue.cooldown_for(0.0003, key=draw.choice([None, 1]))
        elif roll < 0.95:
            queue.on_idle().cancel()
        else:
            draw.choice([queue.pause, queue.stop, queue.resume, queue.resume, queue.resume])()

    def add(self, draw, mine, has_loop):
        adder, token = self.queue, object()
        if not self.is_plain and draw.random() < 0.4:
            limit = {draw.choice(["timeout", "deadline"]): draw.choice([0.0002, 0.01, 60])}
            adder = adder.options(priority=draw.randint(-1, 1), key=draw.randint(0, 3), **limit)
        ways = [
            (adder.add, self.on_thread),
            (adder.add, self.on_loop),
            (adder.add, lambda *a: self.on_loop(*a)),
        ]
        add, fn = draw.choice([ways[0], *ways, *[(adder.add_async, self.on_loop)] * 2 * has_loop])
        roll = draw.random()
        if roll < 0.06:
            fn = draw.choice([self.parent, self.parent_on_thread])
            add = adder.add
        elif roll > 0.8 and self.client:
            add, fn = adder.add, draw.choice([self.requests_on_thread, self.requests_on_loop])
        elif roll < 0.2 and has_loop:
            mine.append(asyncio.ensure_future(self.block(adder, draw.choice([0, 0, 1]))))
            return
        elif roll < 0.08:
            with contextlib.suppress(*EXPECTED), adder.options(deadline=0.002).slot():
                self.on_thread(token, draw.choice([0, 0, 1]))
            return
        try:
            task = add(fn, token, draw.choice([0, 0, 0, 1, 5]))
        except (QueueFull, QueueClosed):
            return
        mine.append(task)
        if isinstance(task, cf.Future):
            is_watched = draw.random() < 0.5
            self.accepted.append((task, token, is_watched))
            if is_watched:
                task.add_done_callback(self.settled.append)

    def threaded_actor(self, draw):
        mine = []
        for step in range(STEPS):
            self.act(draw, mine, has_loop=False)
            if step % 40 == 0:
                cf.wait(mine[-1:], 0.003)

    def looping_actor(self, draw):
        async def main(steps):
            mine = []
            for step in range(steps):
                self.act(draw, mine, has_loop=True)
                if step % 4 == 0:
                    await asyncio.sleep(0 if step % 40 else 0.002)
            for future in mine:
                future.add_done_callback(lambda done: done.cancelled() or done.exception())

        for _ in range(3):  # Each ends with work still in the queue.
            if draw.random() < 0.7:
                self.loops.run(main(STEPS // 3))
                continue
            with contextlib.closing(self.loops.new_event_loop()) as loop:
                loop.run_until_complete(main(STEPS // 3))
                # As when a second Ctrl-C cuts the clean-up of `asyncio.run` short, or there is none.
                for task in list(asyncio.all_tasks(loop))[: draw.choice([0, 1, 3])]:
                    task.cancel()

    def run(self):
        with cf.ThreadPoolExecutor(6) as actors:
            roles = [self.threaded_actor, self.looping_actor] * 3
            for actor in [
                actors.submit(role, random.Random(f"{self.seed} {n}")) for n, role in enumerate(roles)
            ]:
                actor.result()
        self.prove_that_every_slot_is_free()
        self.queue.shutdown()
        assert not self.faults, self.faults
        left = self.queue.size, self.queue.pending, self.at_work()
        assert left == (0, 0, []), left
        for task, token, _ in self.accepted:
            assert task.done(), "a task was lost"
            if not task.cancelled():
                assert isinstance(task.exception(), EXPECTED) or task.result() is token
        watched = {task for task, _, is_watched in self.accepted if is_watched}
        assert len(self.settled) == len(watched) and set(self.settled) == watched, (
            "a task did not settle once"
        )
        if self.has_events:
            stats = self.queue.stats()
            told = [self.events[kind] for kind in ("started", "succeeded", "retrying")]
            assert told == attempts_in(stats), "an event was lost"
        return 6 * STEPS

    def prove_that_every_slot_is_free(self):
        """Before `shutdown`, which would shake a stuck queue loose."""
        queue = self.queue
        if queue.stats().state == "aborted":
            return
        queue.resume()
        queue.options(key=uuid.uuid4()).put(int).result()
        queue.on_idle().result()
        queue.concurrency, queue.rate, everyone = self.cap, None, threading.Barrier(self.cap)
        assert (
            len(set(queue.options(key=lambda _: uuid.uuid4(), retry=0).map(everyone.wait, [HANG] * self.cap)))
            == self.cap
        )


@contextlib.contextmanager
def shared_stores():
    """A file, and Redis if it is installed."""
    with contextlib.ExitStack() as stack:
        stores = [InFile(stack.enter_context(tempfile.TemporaryDirectory()))]
        if shutil.which("redis-server"):
            stores.append(OnRedis(stack.enter_context(RedisServer())))
        yield stores


def storm(operations, loops, first_seed, stores):
    """Returns the operations done, and (objects, threads) after the first tenth and at the end."""
    interval, done, seed, marks = sys.getswitchinterval(), 0, first_seed, []
    sys.setswitchinterval(1e-5)
    if IS_FREE_THREADED:
        # Collect only between rounds. There, `asyncio.run` on one thread can free another's task, and a
        # collection at that moment corrupts the interpreter, with or without us (python/cpython#153809).
        gc.disable()
    try:
        for goal in (operations // 10, operations):
            while done < goal:
                faulthandler.dump_traceback_later(HANG, exit=True)
                turn = (seed - first_seed) % ROUNDS_PER_STORE
                done += Round(seed, loops, stores[turn] if turn < len(stores) else None).run()
                seed += 1
                if IS_FREE_THREADED:
                    gc.collect()
            gc.collect()
            marks.append((len(gc.get_objects()), threading.active_count()))
    except BaseException:
        print(f"in the round with seed {seed}", file=sys.stderr)
        raise
    finally:
        sys.setswitchinterval(interval)
        gc.enable()
    return done, *marks


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("operations", type=int, nargs="?", default=100_000)
    parser.add_argument("--uvloop", action="store_true")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    options = parser.parse_args()
    loops = importlib.import_module("uvloop" if options.uvloop else "asyncio")

    complaints = []
    listener = logging.Handler(logging.ERROR)
    listener.addFilter(
        lambda record: (
            not re.search(
                "never retrieved|nobody read|gave up on|pending.*coro=<(Round|AsyncClient)",
                record.getMessage(),
                re.S,
            )
        )
    )  # All are true.
    listener.emit = lambda record: complaints.append(listener.format(record))
    logging.root.addHandler(listener)
    # A loop that is closed with no notice drops the storm's own callers before their first step.
    warnings.filterwarnings(
        "ignore", r"coroutine '(Round\.(block|child)|AsyncClient\.get)' was never awaited"
    )
    threading.excepthook = sys.unraisablehook = complaints.append

    try:
        with shared_stores() as stores:
            done, early, late = storm(options.operations, loops, options.seed, stores)
    finally:
        for complaint in complaints[:3]:
            print(complaint, file=sys.stderr)
    build = sys.version.split()[0] + " free-threaded" * IS_FREE_THREADED
    print(
        f"{build}{', uvloop' * options.uvloop}: {done:,} operations; (objects, threads) {early} then {late}"
    )
    assert not complaints, "errors were logged"
    assert late[0] - early[0] < 2000 and late[1] <= early[1] + 1, "something leaks"


if __name__ == "__main__":
    main()
