"""A model of an API on virtual time, whose limits can be combined freely, and a job that calls it."""

import asyncio
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace

from taskqueue import http_queue
from taskqueue.testing import VirtualClock
from tests.benchmarks.limiters import Limiter

SEND_JITTER = 0.003  # A request reaches the server up to this late.


def at(setting, now):
    """A setting is a number, or a function of the time."""
    return setting(now) if callable(setting) else setting


class StatedWindow:
    """Admits `count` in each `length` seconds, and says what remains. Others spend `shared` a second."""

    def __init__(self, count, length, *, shared=0.0, is_sliding=False):
        self._count, self._length, self._shared, self._is_sliding = count, length, shared, is_sliding
        self._expiries, self._next_other = [], 0.0

    def offer(self, now, item):
        while self._shared and self._next_other < now:
            self._take(self._next_other)
            self._next_other += 1 / self._shared
        is_admitted = self._take(now)
        return is_admitted, {
            "X-RateLimit-Limit": self._count,
            "X-RateLimit-Remaining": self._count - len(self._expiries),
            "X-RateLimit-Reset": math.ceil(self._expiries[0] - now),
        }

    def _take(self, now):
        while self._expiries and self._expiries[0] <= now:
            del self._expiries[0]
        if len(self._expiries) == self._count:
            return False
        self._expiries.append(now + self._length - (0 if self._is_sliding else now % self._length))
        return True


class StatedTokens:
    """A bucket that holds a minute's tokens, as language models have. `cost(item)` is what a call takes."""

    def __init__(self, per_minute, cost):
        self._size, self._cost = per_minute, cost
        self._level, self._updated = per_minute, 0.0

    def offer(self, now, item):
        self._level = min(self._size, self._level + (now - self._updated) * self._size / 60)
        self._updated = now
        is_admitted = self._level >= self._cost(item)
        self._level -= self._cost(item) * is_admitted
        return is_admitted, {
            "x-ratelimit-limit-tokens": self._size,
            "x-ratelimit-remaining-tokens": int(self._level),
            "x-ratelimit-reset-tokens": f"{60 * (1 - self._level / self._size):.3f}s",
        }


@dataclass
class Api:
    latency: float | Callable[[float], float] = 0.05
    spread: float = 0.1  # Of the logarithm of the latency.
    refusal_latency: float = 0.02
    refusal_status: int = 429
    limiter: Limiter | None = None  # A rate that it does not state.
    retry_after: bool = False
    noise: float = 0.0  # The share that it refuses at random.
    stated: StatedWindow | StatedTokens | None = None
    cap: float | Callable[[float], float] = math.inf  # It refuses more calls in flight than this.
    workers: int | None = None  # Calls queue for them. They also serve those that the client gave up on.
    timeout: float = math.inf  # The client's.
    hangs: float = 0.0  # The share that it never answers.
    pool: int | None = None  # The client's connections, for which it waits 5 s.
    down: tuple[float, float] = (0, 0)  # Between these times it answers 503.
    host: str = "api.example"

    def begin(self, clock, draw):
        self.clock, self.draw = clock, draw
        self.calls = self.in_flight = self.most_in_flight = 0
        self.successes, self.refusals = [], []  # The time of each. Timeouts count as refusals.
        self._free_at = [0.0] * (self.workers or 0)
        self._connections = asyncio.Semaphore(self.pool or 10**9)
        self._request = SimpleNamespace(method="GET", url=f"https://{self.host}/")

    async def get(self, item):
        self.calls += 1
        if self._connections.locked():
            try:
                await asyncio.wait_for(self._connections.acquire(), 5)
            except asyncio.TimeoutError:
                raise self._timeout("PoolTimeout") from None
        else:
            await self._connections.acquire()
        try:
            await asyncio.sleep(SEND_JITTER * self.draw.random())
            status, headers = self._admit(self.clock.now(), item)
            await (self._work() if status == 200 else asyncio.sleep(self.refusal_latency))
        finally:
            self._connections.release()
        (self.successes if status == 200 else self.refusals).append(self.clock.now())
        headers = {name: str(value) for name, value in headers.items()}
        return SimpleNamespace(status_code=status, headers=headers, request=self._request)

    def _admit(self, now, item):
        if self.down[0] <= now < self.down[1]:
            return 503, {}
        if self.in_flight >= at(self.cap, now) or self.draw.random() < self.noise:
            return self.refusal_status, {}
        if self.limiter and (wait := self.limiter.take(now)):
            return self.refusal_status, {"Retry-After": math.ceil(wait)} if self.retry_after else {}
        is_admitted, headers = self.stated.offer(now, item) if self.stated else (True, {})
        return 200 if is_admitted else 429, headers

    async def _work(self):
        now = self.clock.now()
        seconds = at(self.latency, now) * self.draw.lognormvariate(-(self.spread**2) / 2, self.spread)
        if self._free_at:
            self._free_at.sort()
            self._free_at[0] = max(now, self._free_at[0]) + seconds
            seconds = self._free_at[0] - now
        if self.draw.random() < self.hangs:
            seconds = math.inf
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        await asyncio.sleep(min(seconds, self.timeout))
        self.in_flight -= 1
        if seconds > self.timeout:
            raise self._timeout("ReadTimeout")

    def _timeout(self, name):
        import httpx  # Only the models that time out need it.

        self.refusals.append(self.clock.now())
        return getattr(httpx, name)("timed out", request=httpx.Request("GET", self._request.url))


@dataclass
class Result:
    apis: Sequence[Api]
    seconds: float = 0.0
    errors: list[BaseException] = field(default_factory=list)  # Of the items that were lost.
    stats: object = None  # When the last item ended.

    @property
    def refused(self):
        return sum(len(api.refusals) for api in self.apis) / sum(api.calls for api in self.apis)


def run_job(apis, items, *, seed=0, callers=None, cost=None, **options):
    """Streams `items` calls through `http_queue(**options)`. Several APIs take turns, each under its key.

    With `callers`, so many coroutines each make one call after another instead.
    """
    apis = [apis] if isinstance(apis, Api) else apis
    clock, result = VirtualClock(), Result(apis)
    random.seed(seed)  # For the jitter of retries.

    async def get(item):
        return await apis[item % len(apis)].get(item)

    async def call_in_turn(view, remaining):
        for item in remaining:
            try:
                await view.add_async(get, item)
            except Exception as error:
                result.errors.append(error)

    async def job():
        for api in apis:
            api.begin(clock, random.Random(f"{api.host} {seed}"))
        async with http_queue(clock=clock, **options) as queue:
            view = queue.options(cost=cost) if cost else queue
            if len(apis) > 1:
                view = view.options(key=lambda item: apis[item % len(apis)].host)
            if callers:
                remaining = iter(range(items))
                await asyncio.gather(*(call_in_turn(view, remaining) for _ in range(callers)))
            else:
                async for _, task in view.stream_async(get, range(items)):
                    if task.exception():
                        result.errors.append(task.exception())
            result.seconds, result.stats = clock.now(), queue.stats()

    clock.run(job())
    return result
