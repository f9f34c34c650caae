"""Runs the scheduler with `AutoRate` against models of servers, on simulated time.

python -m tests.benchmarks.simulation [--first-seed N] [--servers N] [--verbose]
"""

import argparse
import heapq
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from taskqueue import AutoRate
from taskqueue._scheduling.job import SUCCESS, Attempt, Job, Terms, Verdict
from taskqueue._scheduling.scheduler import Scheduler
from taskqueue.http._queue import _BACKOFF, _RETRIES
from tests.benchmarks.limiters import (
    FixedWindow,
    LeakyBucket,
    Limiter,
    MovingLimit,
    Server,
    SlidingWindow,
    TokenBucket,
)

READ_AHEAD = 1000  # as `stream` does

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


class Simulation:
    """The queue's own scheduler and pacer, with events in place of threads, clients and a clock."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self._scenario = scenario
        self._random = random.Random(seed)
        self._backoff = replace(_BACKOFF, random=self._random.random)
        self._core = Scheduler(scenario.slots, (AutoRate(scenario.ceiling),), self)
        self._result = Result(scenario.limit, rates=[(0.0, self._core.throttle.first.rate)])
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._terms = Terms()
        self._unread = scenario.tasks
        self._now = 0.0

    def run(self) -> Result:
        core, events = self._core, self._events
        for _ in range(READ_AHEAD + self._scenario.slots):
            self._read_another()
        while (core.waiting or core.running) and self._now < self._scenario.seconds:
            core.tick(self._now)
            while attempt := core.next_start(self._now):
                core.enter(attempt, self._now)
                self._after(SEND_JITTER * self._random.random(), self._arrive, attempt)
            wake_at = core.wake_at()
            if events and events[0][0] <= wake_at:
                self._now, _, handle, args = heapq.heappop(events)
                handle(*args)
            else:
                self._now = wake_at
        self._result.seconds = min(self._now, self._scenario.seconds)
        return self._result

    def rate_changed(self, hook: None, old: float, new: float) -> None:
        self._result.rates.append((self._now, new))

    def _after(self, delay: float, handle: Callable[..., None], *args: Any) -> None:
        heapq.heappush(self._events, (self._now + delay, next(self._order), handle, args))

    def _arrive(self, attempt: Attempt) -> None:
        refused, retry_after = self._scenario.server.answer(self._now)
        latency = (refused and self._scenario.refusal_latency) or self._scenario.latency
        jitter = 1 + LATENCY_JITTER * (2 * self._random.random() - 1)
        self._after(latency * jitter, self._end, attempt, refused, retry_after)

    def _end(self, attempt: Attempt, refused: bool, retry_after: int | None) -> None:
        verdict, is_final = SUCCESS, not refused or attempt.number > _RETRIES
        if refused:
            retry_in = None if is_final else self._backoff.delay(attempt.number)
            verdict = Verdict(ConnectionError(), retry_in, retry_after, self._core.throttle.meters)
            self._result.refusals += 1
            self._result.lost += is_final
        else:
            self._result.successes.append(self._now)
        self._core.conclude(attempt, verdict, self._now)
        if is_final:
            self._core.withdraw(attempt.job, self._now)
            self._read_another()
        self._core.vacate(attempt, self._now)

    def _read_another(self) -> None:
        if self._unread:
            self._unread -= 1
            job = Job(int, (), {}, None, self._terms)
            job.future, job.runner = "unsettled", self._core.threads
            self._core.accept(job, self._now)


def simulate(scenario: Scenario, seed: int = 0) -> Result:
    return Simulation(scenario, seed).run()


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
