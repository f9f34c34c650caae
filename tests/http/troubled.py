"""A job and a server in trouble, both drawn from a seed, on virtual time."""

import asyncio
import contextlib
import math
import random
from dataclasses import dataclass, field
from functools import cached_property

import pytest

from taskqueue import AutoConcurrency, GaveUp, http_queue
from taskqueue.testing import VirtualClock

httpx = pytest.importorskip("httpx")

UNREACHABLE = "unreachable"
TIMEOUT = "timeout"
ITEM_FAILURES = (500, 502, 504, TIMEOUT)  # An item can cause these as well as a server can.
SERVER_FAILURES = (503, UNREACHABLE)
FEW = 8
BRIEF = 80  # Seconds. Well within the short patience.
FOR_EVER = 100_000


@dataclass(frozen=True)
class Trouble:
    after: int  # It begins when so many items have succeeded, and the trouble before it is over.
    failure: int | str
    down: float
    up: float = 0.0
    times: int = 1


@dataclass
class Plan:
    seed: int
    items: int
    steps: int  # The requests of one task.
    latency: float
    is_attached: bool
    is_ordered: bool
    is_late: bool  # A failure takes as long as a success.
    cap: int | None  # The user's.
    bound: str = "concurrency"  # How the user gives that.
    rate: float = math.inf  # The server's.
    at_once: float = math.inf  # The server's.
    troubles: list[Trouble] = field(default_factory=list)
    bad: range | list[int] = range(0)
    bad_step: int = 0
    bad_failure: int | str = 500
    spent: range = range(0)  # The items whose credential runs out.
    calls_left: int = 0
    resets_at: float = 0.0
    states_quota: bool = False  # If not, it names a wait.

    @property
    def timeout(self):
        return max(2.0, 5 * self.latency)

    @cached_property
    def may_fill_cap(self):
        return bool(self.cap) and len(self.bad) >= self.cap

    @property
    def good(self):
        return set(range(self.items)) - set(self.bad)


def spread(draw, low, high):
    """Each order of magnitude is as likely as the next."""
    return round(low * (high / low) ** draw.random(), 2)


def draw_plan(seed):
    draw = random.Random(seed)
    plan = Plan(
        seed=seed,
        items=round(spread(draw, 40, 400)),
        steps=draw.randint(1, 3),
        latency=spread(draw, 0.05, 2),
        is_attached=draw.random() < 0.6,
        is_ordered=draw.random() < 0.2,
        is_late=draw.random() < 0.5,
        cap=draw.choice([None, None, None, 1, 4, 16]),
    )
    limit = draw.choice(["none", "rate", "concurrency"])
    if limit == "rate":
        plan.rate = spread(draw, 2, 30)
    elif limit == "concurrency":
        plan.at_once = draw.randint(3, 20)
    plan.bad = draw_bad_items(draw, plan.items)
    plan.bad_step = draw.randrange(plan.steps)
    plan.bad_failure = draw.choice(ITEM_FAILURES)
    troubles = [draw_trouble(draw, plan) for _ in range(draw.choice([0, 1, 1, 2, 3]))]
    plan.troubles = sorted(troubles, key=lambda trouble: trouble.after)
    # The queue sees a credential only in a request that is attached.
    if plan.is_attached and draw.random() < 0.3:
        every = draw.randint(3, 12)
        plan.spent = range(draw.randrange(every), plan.items, every)
        plan.calls_left = draw.randint(0, 5)
        plan.resets_at = draw.randint(2000, 3400)
        plan.states_quota = draw.random() < 0.5
        plan.is_ordered = False  # Nothing could be yielded until the reset.
    if plan.cap:
        # No probe can come from beyond a full buffer, and an item that fails alone has less patience.
        may_be_buffer = plan.cap > 1 and len(plan.bad) <= FEW and not (plan.is_ordered or plan.spent)
        plan.bound = draw.choice(["concurrency", "ceiling", *["max_size", "buffersize"] * may_be_buffer])
    return plan


def draw_bad_items(draw, items):
    length = round(spread(draw, 3, items / 2))
    first = draw.randrange(items // 3)
    none = range(0)
    lone = [draw.randrange(items)]
    scattered = sorted(draw.sample(range(items), 1 + items // draw.randint(15, 50)))
    in_a_row = range(first, first + length)
    at_the_start = range(length)
    at_the_end = range(items - draw.randint(1, FEW), items)
    return draw.choice([none, none, lone, scattered, in_a_row, at_the_start, at_the_end])


def draw_trouble(draw, plan):
    good = len(plan.good)
    after = draw.choice([0, good - draw.randint(1, 4), *draw.sample(range(1, good), 4)])
    failure = draw.choice(ITEM_FAILURES + 2 * SERVER_FAILURES)
    if draw.random() < 0.7:
        return Trouble(after, failure, down=spread(draw, 1, 600))
    # A whole task fits between two spells, or no client could get on.
    up = max(spread(draw, 2, 40), 4 * plan.steps * plan.latency)
    return Trouble(after, failure, down=spread(draw, 2, 40), up=up, times=draw.randint(3, 10))


@dataclass
class Call:
    item: int
    began: float
    ended: float = math.inf


class Run:
    """Plays a plan, and keeps what happened."""

    def __init__(self, plan):
        self.plan = plan
        self.calls = []
        self.spells = []  # Each is its start, its end, and how calls fail in it.
        self.succeeded = {}  # The time, by item.
        self.failed = {}  # The time and the error, by item.
        self.yielded = []
        self.most_tasks = 0
        self.refusals_of_spent = 0
        self.ended = math.inf
        self._clock = VirtualClock()
        self._draw = random.Random(plan.seed)
        self._coming = list(plan.troubles)
        self._tasks = 0
        self._serving = 0
        self._calls_left = plan.calls_left
        self._bucket_full_at = 0.0
        random.seed(plan.seed)  # For the jitter of retries.
        self._clock.run(asyncio.wait_for(self._job(), FOR_EVER))

    # The user's side

    async def _job(self):
        plan = self.plan
        bounds = {
            "concurrency": {"concurrency": plan.cap or "auto"},
            "ceiling": {"concurrency": AutoConcurrency(max=plan.cap or 1)},
            "max_size": {"max_size": plan.cap},
        }
        settings = bounds.get(plan.bound, {})
        options = {"ordered": plan.is_ordered, "buffersize": plan.cap if plan.bound == "buffersize" else None}
        self._client = httpx.AsyncClient(transport=httpx.MockTransport(self._handle))
        self._begin_trouble()
        self._keep_within_patience()
        async with self._client, http_queue(clock=self._clock, **settings) as queue:
            if plan.is_attached:
                queue.attach(self._client)
            stream = queue.stream_async(self._task, range(plan.items), **options)
            with contextlib.suppress(*[GaveUp] * plan.may_fill_cap):
                async for item, task in stream:
                    self.yielded.append(item)
                    if task.exception() is not None:
                        self.failed[item] = self._clock.now(), task.exception()
        self.ended = self._clock.now()

    async def _task(self, item):
        headers = {"Authorization": f"Bearer {'spent' if item in self.plan.spent else 'fresh'}"}
        self._tasks += 1
        self.most_tasks = max(self.most_tasks, self._tasks)
        try:
            for step in range(self.plan.steps):
                response = await self._client.get(f"https://api.example/items/{item}/{step}", headers=headers)
                response.raise_for_status()
        finally:
            self._tasks -= 1
        self.succeeded[item] = self._clock.now()
        self._begin_trouble()
        self._keep_within_patience()
        return response

    # The server's side

    def _begin_trouble(self):
        now = self._clock.now()
        is_calm = all(end <= now for _, end, _ in self.spells)
        if not (is_calm and self._coming and self._coming[0].after <= len(self.succeeded)):
            return
        trouble = self._coming.pop(0)
        for _ in range(trouble.times):
            self.spells.append((now, now + trouble.down, trouble.failure))
            now += trouble.down + trouble.up

    def _keep_within_patience(self):
        """Patience is short at the very start, and for the last few items if they may be to blame."""
        plan = self.plan
        left = plan.good - set(plan.spent) - self.succeeded.keys()
        if not self.succeeded:
            cut_short = (*ITEM_FAILURES, UNREACHABLE)
        elif len(left) <= max(FEW, plan.items / 10):
            cut_short = ITEM_FAILURES
        else:
            return
        latest = self._clock.now() + BRIEF
        self.spells = [
            (start, min(end, latest) if failure in cut_short else end, failure)
            for start, end, failure in self.spells
            if start < latest or failure not in cut_short
        ]

    async def _handle(self, request):
        item, step = map(int, request.url.path.split("/")[-2:])
        call = Call(item, self._clock.now())
        self.calls.append(call)
        try:
            return await self._answer(call.began, item, step)
        finally:
            call.ended = self._clock.now()

    async def _answer(self, now, item, step):
        plan = self.plan
        for start, end, failure in self.spells:
            if start <= now < end:
                return await self._fail(failure)
        headers = {}
        if item in plan.spent and now < plan.resets_at:
            self._calls_left -= 1
            headers = self._quota_headers(now)
            if self._calls_left < 0:
                self.refusals_of_spent += 1
                return await asyncio.sleep(0.02, httpx.Response(429, headers=headers))
        if not self._admit(now):
            return await asyncio.sleep(0.02, httpx.Response(429))
        if item in plan.bad and step == plan.bad_step:
            return await self._fail(plan.bad_failure)
        self._serving += 1
        await asyncio.sleep(self._latency())
        self._serving -= 1
        return httpx.Response(200, headers=headers)

    def _quota_headers(self, now):
        wait = str(math.ceil(self.plan.resets_at - now))
        if self.plan.states_quota:
            left = str(max(0, self._calls_left))
            return {"X-RateLimit-Limit": "5000", "X-RateLimit-Remaining": left, "X-RateLimit-Reset": wait}
        return {"Retry-After": wait} if self._calls_left < 0 else {}

    def _admit(self, now):
        """The rate is a bucket that holds two seconds' worth, which is enough for any one task."""
        full_at = max(now, self._bucket_full_at) + 1 / self.plan.rate
        if full_at > now + 2 or self._serving >= self.plan.at_once:
            return False
        self._bucket_full_at = full_at
        return True

    async def _fail(self, failure):
        if failure == TIMEOUT:
            await asyncio.sleep(self.plan.timeout)
            raise httpx.ReadTimeout("timed out")
        await asyncio.sleep(self._latency() if self.plan.is_late else 0.02)
        if failure == UNREACHABLE:
            raise httpx.ConnectError("connection refused")
        return httpx.Response(failure)

    def _latency(self):
        return self.plan.latency * self._draw.uniform(0.8, 1.2)
