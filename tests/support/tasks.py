"""Tasks for tests, in both styles."""

import asyncio
import threading
import time
from concurrent.futures import Future

from taskqueue import current

PATIENCE = 30  # Real seconds after which a wait is a hang.


class Boom(Exception):
    pass


def boom(*_):
    raise Boom


def outcome_of(outcome):
    if isinstance(outcome, BaseException) or (
        isinstance(outcome, type) and issubclass(outcome, BaseException)
    ):
        raise outcome
    return outcome


class Freed:
    """An event with no lock, as a finaliser may set it on the very thread that waits."""

    _is_set = False

    def set(self):
        self._is_set = True

    def is_set(self):
        return self._is_set

    def wait(self, timeout):
        # A free-threaded build leaves the last step to the thread that made the object, so that must wake.
        return any(self._is_set or time.sleep(0.001) for _ in range(int(timeout * 1000)))


class Hold:
    """A task that runs until the test lets it go."""

    def __init__(self):
        self._entered = threading.Event()
        self.outcome = Future()
        self.outcome.set_running_or_notify_cancel()

    def enter(self):
        self.current = current()
        self._entered.set()

    def wait(self):
        assert self._entered.wait(PATIENCE)
        return self

    def release(self, outcome=None):
        if not self.outcome.done():
            self.outcome.set_result(outcome)


class ThreadHold(Hold):
    def __call__(self):
        self.enter()
        return outcome_of(self.outcome.result(PATIENCE))


class CoroutineHold(Hold):
    async def __call__(self):
        self.enter()
        return outcome_of(await asyncio.wrap_future(self.outcome))


class Style:
    def __init__(self):
        self._holds = []
        self._block_threads = []

    def hold(self):
        self._holds.append(self.hold_class())
        return self._holds[-1]

    def add(self, queue, task):
        return queue.add(task)

    def release_all(self):
        for hold in self._holds:
            hold.release()

    def join_blocks(self):
        """Or their threads and loops would go on ending during the next test."""
        for thread in self._block_threads:
            thread.join(PATIENCE)
            assert not thread.is_alive()

    def _start_block(self, slot, run):
        block = Block(slot, run)
        self._block_threads.append(block.thread)
        return block


class Threads(Style):
    hold_class = ThreadHold
    is_threads = True

    def __call__(self, fn):
        return fn

    def slow(self, clock, seconds, before, after):
        def task():
            before()
            clock.sleep(seconds)
            return after()

        return task


class Coroutines(Style):
    hold_class = CoroutineHold
    is_threads = False

    def __call__(self, fn):
        async def task(*args, **kwargs):
            return fn(*args, **kwargs)

        return task

    def slow(self, clock, seconds, before, after):
        async def task():
            before()
            if seconds:
                await clock.sleep_async(seconds)
            return after()

        return task


class Block(Future):
    """The future of a `slot()` block that runs on a thread of its own."""

    def __init__(self, slot, run):
        super().__init__()
        self._slot, self.thread = slot, threading.Thread(target=self._settle, args=[run], daemon=True)
        self.thread.start()
        while not hasattr(slot.job, "runner"):  # So that blocks line up in the order in which they are made.
            self.thread.join(0.0001)

    def _settle(self, run):
        try:
            self.set_result(run())
        except BaseException as error:
            self.set_exception(error)

    def done(self):
        if self._slot.done() and self._slot.job.attempt is None:  # No clock can see it between those two.
            self.thread.join(PATIENCE)
        return super().done()

    def result(self, timeout=None):
        return super().result(None if self.done() else timeout)

    def exception(self, timeout=None):
        return super().exception(None if self.done() else timeout)


class ThreadBlocks(Threads):
    def add(self, queue, task):
        def run():
            with slot:
                return task()

        slot = queue.slot()
        return self._start_block(slot, run)


class CoroutineBlocks(Coroutines):
    def add(self, queue, task):
        async def run():
            async with slot:
                return await task()

        slot = queue.slot()
        return self._start_block(slot, lambda: asyncio.run(run()))


class Timeline:
    def __init__(self, queue, clock, style):
        self.queue, self.clock, self.style = queue, clock, style
        self.log = []

    def add(self, *outcomes, takes=0, name=None, then=None, **options):
        """A task whose attempts end with these outcomes. The last one repeats."""

        def after():
            if then:
                then()
            return outcome_of(outcomes[min(current().attempt, len(outcomes)) - 1] if outcomes else name)

        task = self.style.slow(self.clock, takes, lambda: self.log.append((self.clock.now(), name)), after)
        return self.style.add(self.queue.options(**options), task)

    def add_many(self, count, *outcomes, **how):
        return [self.add(*outcomes, **how) for _ in range(count)]

    def advance(self, seconds=0):
        self.clock.advance(seconds)
        return self

    def starts(self, name=...):
        return [round(at, 6) for at, whose in self.log if name in (..., whose)]

    @property
    def names(self):
        return [name for _, name in self.log]

    @property
    def stats(self):
        return self.queue.stats()

    @property
    def counts(self):
        return self.queue.pending, self.queue.size


def busiest_window(starts, per):
    """The most that any half-open window holds, of `(time, cost)` pairs."""
    starts, most, total, oldest = sorted(starts), 0, 0, 0
    for at, cost in starts:
        total += cost
        while starts[oldest][0] + per <= at + 1e-9:
            total -= starts[oldest][1]
            oldest += 1
        most = max(most, total)
    return most


def attempts_in(stats):
    """Those of tasks and requests together: started, succeeded and retried."""
    return [getattr(stats, it) + getattr(stats.requests, it) for it in ("started", "succeeded", "retried")]
