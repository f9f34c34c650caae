"""Runs the scheduler with `AutoRate` against models of servers, on simulated time.

python -m tests.benchmarks.simulation [--first-seed N] [--servers N] [--verbose]
"""

import argparse
import asyncio
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from types import SimpleNamespace

from taskqueue import AutoRate, http_queue
from taskqueue.testing import VirtualClock
from tests.benchmarks.limiters import (
    FixedWindow,
    LeakyBucket,
    Limiter,
    MovingLimit,
    Server,
    SlidingWindow,
    TokenBucket,
)

# The real world.
SEND_JITTER = 0.003  # a request reaches the limiter up to this late
LATENCY_JITTER = 0.1  # and its answer takes this share more or less than the latency


@dataclass
class Scenario:
    """A job, which ends when its `tasks` are over or its `seconds` are up."""

    server: Server
    limit: float  # successes a second that count as 100% goodput
    tasks: float = math.inf
    seconds: float = math.inf
    latency: float = 0.05
    refusal_latency: float | None = None  # where refusals are quicker than real work
    slots: int = 32
    ceiling: float | None = None
    label: str = ""


@dataclass
class Result:
    limit: float
    seconds: float = 0.0
    successes: list[float] = field(default_factory=list)  # the time of each
    refusals: int = 0
    lost: int = 0  # tasks that ran out of retries
    rates: list[tuple[float, float]] = field(default_factory=list)  # (time, rate) at each change

    @property
    def goodput(self) -> float:
        return min(1.0, len(self.successes) / (self.limit * self.seconds))

    @property
    def refused(self) -> float:
        return self.refusals / (self.refusals + len(self.successes))

    def goodput_between(self, begins: float, ends: float) -> float:
        return sum(begins <= at < ends for at in self.successes) / (self.limit * (ends - begins))


def simulate(scenario: Scenario, seed: int = 0) -> Result:
    clock, draw, result = VirtualClock(), random.Random(seed), Result(scenario.limit)
    random.seed(seed)

    async def call(_: int) -> SimpleNamespace:
        await asyncio.sleep(SEND_JITTER * draw.random())
        refused, retry_after = scenario.server.answer(clock.now())
        latency = (refused and scenario.refusal_latency) or scenario.latency
        await asyncio.sleep(latency * (1 + LATENCY_JITTER * (2 * draw.random() - 1)))
        result.refusals += refused
        headers = {"Retry-After": str(retry_after)} if retry_after else {}
        return SimpleNamespace(status_code=429 if refused else 200, headers=headers)

    async def job() -> None:
        rate = AutoRate(scenario.ceiling, on_change=lambda rate: result.rates.append((clock.now(), rate)))
        items = itertools.count() if scenario.tasks == math.inf else range(int(scenario.tasks))
        async with (
            http_queue(scenario.slots, rate=rate, clock=clock) as queue,
            queue.stream_async(call, items) as results,
        ):
            result.rates.append((0.0, queue.stats().rate))
            async for _, task in results:
                if clock.now() >= scenario.seconds:
                    break
                if task.exception():
                    result.lost += 1
                else:
                    result.successes.append(clock.now())

    clock.run(job())
    result.seconds = min(clock.now(), scenario.seconds)
    return result


def fixed_window(count: int, length: float, seed: int) -> FixedWindow:
    """A window that the job enters at a random point."""
    return FixedWindow(count, length, start=-length * random.Random(f"phase {seed}").random())


def moving_limit(latency: float, slots: int) -> Scenario:
    limiter = MovingLimit([(100, 15), (40, 15), (150, 15)], burst=10)
    return Scenario(Server(limiter), (100 + 40 + 150) / 3, seconds=45, latency=latency, slots=slots)


# Each builds a fresh scenario from a seed.
SCENARIOS: dict[str, Callable[[int], Scenario]] = {
    "nginx, 100/s, burst 10": lambda seed: Scenario(Server(LeakyBucket(100, 10)), 100, tasks=3000),
    "limit moves 100, 40, 150": lambda seed: moving_limit(latency=0.05, slots=32),
    "100 per fixed second, Retry-After": lambda seed: Scenario(
        Server(fixed_window(100, 1, seed), retry_after=True), 100, tasks=3000
    ),
    "100/s, 5% refused at random": lambda seed: Scenario(
        Server(LeakyBucket(100, 10), noise=0.05, seed=seed), 100, tasks=3000
    ),
    "the same for 5 minutes": lambda seed: Scenario(
        Server(LeakyBucket(100, 10), noise=0.05, seed=seed), 100, seconds=300
    ),
    "1,000 per fixed 10 seconds": lambda seed: Scenario(
        Server(fixed_window(1000, 10, seed)), 100, seconds=120
    ),
    "leaky bucket, Retry-After": lambda seed: Scenario(
        Server(LeakyBucket(100, 10), retry_after=True), 100, tasks=3000
    ),
    "limit moves, 500 ms of latency": lambda seed: moving_limit(latency=0.5, slots=128),
    "5 a second": lambda seed: Scenario(Server(LeakyBucket(5, 10)), 5, tasks=300),
}


def random_scenario(seed: int, seconds: float = 600) -> Scenario:
    """A server of any kind, with its limit, its latency and a bucket's depth drawn log-uniformly."""
    draw = random.Random(f"server {seed}")

    def between(low: float, high: float) -> float:
        return low * math.pow(high / low, draw.random())

    rate, latency = between(0.5, 1000), between(0.005, 0.5)
    kind = draw.choice(["bucket", "sliding", "fixed"])
    retry_after = draw.random() < 0.5
    limiter: Limiter
    if kind == "bucket":
        burst = math.ceil(rate * between(0.1, 60))
        limiter, label = TokenBucket(rate, burst), f"bucket of {burst}"
        limit = rate + burst / seconds  # so that a deep bucket's first fill flatters nothing
    else:
        length = draw.choice([1, 10, 60])
        count = max(1, round(rate * length))
        limiter = SlidingWindow(count, length) if kind == "sliding" else fixed_window(count, length, seed)
        limit = rate = count / length
        label = f"{kind} {length} s window"
    return Scenario(
        Server(limiter, retry_after=retry_after),
        limit,
        seconds=seconds,
        latency=latency,
        slots=max(32, math.ceil(2 * rate * latency)),
        label=f"{label}, {rate:.3g}/s, {latency * 1000:.0f} ms{', Retry-After' * retry_after}",
    )


def report(name: str, results: Sequence[Result]) -> None:
    goodputs, refused = [each.goodput for each in results], [each.refused for each in results]
    print(
        f"{name:<56}{median(goodputs):>8.1%}{min(goodputs):>8.1%}"
        f"{median(refused):>9.1%}{max(refused):>8.1%}{sum(each.lost for each in results):>6}"
    )


def main(arguments: Sequence[str] | None = ()) -> None:
    parser = argparse.ArgumentParser(description="Simulate AutoRate against models of servers.")
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=20, help="runs of each named scenario")
    parser.add_argument("--servers", type=int, default=200, help="how many random servers")
    parser.add_argument("--verbose", action="store_true", help="print each random server")
    options = parser.parse_args(arguments)
    first = options.first_seed

    print(f"{f'Seeds from {first}':<56}{'goodput':>8}{'worst':>8}{'refused':>9}{'worst':>8}{'lost':>6}")
    for name, build in SCENARIOS.items():
        report(name, [simulate(build(seed), seed) for seed in range(first, first + options.runs)])

    results = []
    for seed in range(first, first + options.servers):
        scenario = random_scenario(seed)
        results.append(simulate(scenario, seed))
        if options.verbose:
            report(f"  {seed}: {scenario.label}", results[-1:])
    if results:
        report(f"{len(results)} random servers, 10 minutes each", results)


if __name__ == "__main__":
    main(None)
