"""Whole jobs through `http_queue()` with default settings, against models of servers on virtual time.

python -m tests.benchmarks.simulation [--first-seed N] [--runs N] [--verbose] [part of a name ...]

Speed is the time that the server's limit allows, over ours. Refused counts timeouts too.
"""

import argparse
import logging
import math
import random
from dataclasses import dataclass, field
from statistics import mean, median

from taskqueue import KeyLimits
from tests.benchmarks.limiters import FixedWindow, MovingLimit, SlidingWindow, TokenBucket
from tests.benchmarks.simulated_api import Api, StatedTokens, StatedWindow, run_job


class Draw(random.Random):
    def about(self, low, high):
        """Each power of ten is as likely as any other."""
        return math.exp(self.uniform(math.log(low), math.log(high)))


@dataclass
class Job:
    api: Api | list[Api]
    items: int
    shortest: float  # The seconds that a client who knew the server would need.
    options: dict = field(default_factory=dict)


def silent_rate(draw, seconds, rates=(2, 200), latencies=(0.01, 0.5), windows=(1, 1, 10), **more):
    """A bucket, or a sliding or fixed window. Half of them send `Retry-After`."""
    window, latency = draw.choice(windows), draw.about(*latencies)
    count = max(1, round(window * draw.about(*rates)))
    rate = count / window
    limiter = draw.choice(
        [
            TokenBucket(rate, max(2, rate * window * draw.about(0.1, 1))),
            SlidingWindow(count, window),
            FixedWindow(count, window, -window * draw.random()),
        ]
    )
    settings = {"retry_after": draw.random() < 0.5, "refusal_latency": min(latency, 0.1), **more}
    items = round(rate * seconds)
    return Job(Api(latency, limiter=limiter, **settings), items, items / rate + latency)


def no_limit(draw):
    items, latency = round(draw.about(10, 300)), draw.about(0.05, 10)
    return Job(Api(latency), items, 1 + latency * math.ceil(items / 32))  # As a pool of 32 would.


def moving_rate(draw):
    rate, seconds = draw.about(10, 100), draw.about(15, 60)
    stages = [(rate * share, seconds) for share in (1, 0.4, 1.5)]
    return Job(
        Api(limiter=MovingLimit(stages, math.ceil(rate / 10))), round(2.9 * rate * seconds), 3 * seconds
    )


def sliding_two_seconds(draw):
    return Job(Api(refusal_latency=0.05, limiter=SlidingWindow(500, 2)), 250 * 45, 45)


def outage(draw):
    job, seconds = silent_rate(draw, 120, rates=(5, 50)), draw.about(5, 600)
    job.api.down, job.shortest = (30, 30 + seconds), job.shortest + seconds
    return job


def cap(draw, turns=100):
    most, latency = round(draw.about(2, 100)), draw.about(0.2, 5)
    return Job(Api(latency, spread=0.5, cap=most), turns * most, (turns + 2) * latency)


def moving_cap(draw):
    most, latency = round(draw.about(3, 30)), draw.about(0.2, 5)
    caps = [2 * most, most, 3 * most]
    api = Api(latency, spread=0.5, cap=lambda now: caps[min(2, int(now / latency / 60))])
    return Job(api, 60 * sum(caps), 182 * latency)


def cap_and_rate(draw):
    job = silent_rate(draw, 200, rates=(3, 30), latencies=(0.3, 3), spread=0.5)
    needed = job.items * job.api.latency / job.shortest
    job.api.cap = max(2, round(needed * draw.about(0.4, 2.5)))
    job.shortest *= max(1, needed / job.api.cap)
    return job


def workers(draw):
    count, latency = round(draw.about(2, 60)), draw.about(0.1, 2)
    api = Api(latency, spread=0.3, workers=count, timeout=latency * draw.about(4, 20))
    return Job(api, 150 * count, 151 * latency)


def client_pool(draw):
    latency = draw.about(1, 30)
    return Job(Api(latency, spread=0.5, pool=100), 6000, 63 * latency)


def slowing_calls(draw):
    """Calls with a long tail come to take three times as long, though the server has room for all."""
    latency = draw.about(2, 10)
    api = Api(lambda now: latency * (3 if now > 30 * latency else 1), spread=1, cap=150)
    return Job(api, 150 * (30 + 25), (30 + 75 + 30) * latency)


def stated_window(draw, **more):
    count, length = round(draw.about(50, 600)), draw.choice([10, 60, 900])
    stated = StatedWindow(count, length, is_sliding=draw.random() < 0.5, **more)
    return Job(Api(draw.about(0.02, 0.5), stated=stated), round(3.5 * count), 3 * length + count / 100)


def shared_quota(draw):
    count = round(draw.about(200, 2000))
    stated = StatedWindow(count, 60, shared=count / 60 / 3)
    return Job(Api(draw.about(0.02, 0.5), stated=stated), 3 * count, 4.5 * 60)


def stated_and_silent(draw):
    job = silent_rate(draw, 120, rates=(2, 50))
    job.api.stated = StatedWindow(job.items, 60)
    return job


def tokens(draw):
    calls = draw.about(30, 500)  # A minute.
    costs = [1000 * draw.lognormvariate(-0.18, 0.6) for _ in range(round(8 * calls))]
    api = Api(draw.about(1, 10), spread=0.5, stated=StatedTokens(round(1000 * calls), costs.__getitem__))
    return Job(api, len(costs), 60 * (sum(costs) / 1000 / calls - 1) + api.latency)


def one_caller(draw):
    job = silent_rate(draw, 150, rates=(0.5, 5), latencies=(0.01, 0.1))
    job.options["callers"] = 1
    return job


def several_hosts(draw):
    """Each has a limit of its own kind, and as many items as it can serve in the same time."""
    rate = draw.about(3, 20)
    apis = [
        Api(host="a.example", limiter=TokenBucket(rate, 5)),
        Api(4 / rate, host="b.example", spread=0.5, cap=4),
        Api(6 / rate, host="c.example", workers=6, timeout=60 / rate),
        Api(host="d.example", stated=StatedWindow(round(10 * rate), 10)),
    ]
    return Job(apis, 4 * round(120 * rate), 120, {"per_key": KeyLimits()})


FAMILIES = {
    "no limit, 10 to 300 calls": no_limit,
    "silent rate, 10 s": lambda draw: silent_rate(draw, 10, windows=[1]),
    "silent rate, 1 min": lambda draw: silent_rate(draw, 60),
    "silent rate, 10 min": lambda draw: silent_rate(draw, 600, rates=(0.5, 20), windows=(1, 10, 60)),
    "silent rate, windows of 2 to 15 min": lambda draw: silent_rate(
        draw, 3600, rates=(0.2, 2), windows=(120, 300, 900)
    ),
    "silent rate, calls of 3 to 20 s": lambda draw: silent_rate(draw, 600, (3, 15), (3, 20), spread=0.5),
    "silent rate, 3% refused at random": lambda draw: silent_rate(
        draw, 120, rates=(10, 60), noise=0.03, retry_after=False
    ),
    "silent rate, one call at a time": one_caller,
    "silent rate, shown by a 504": lambda draw: silent_rate(
        draw, 150, rates=(2, 20), refusal_status=504, retry_after=False
    ),
    "silent rate that falls and rises": moving_rate,
    "silent rate, and an outage": outage,
    "500 in any 2 s, for 45 s": sliding_two_seconds,
    "cap, 20 calls a slot": lambda draw: cap(draw, 20),
    "cap, 100 calls a slot": cap,
    "cap that falls and rises": moving_cap,
    "cap and silent rate": cap_and_rate,
    "cap, and calls that get slower": slowing_calls,
    "workers and a timeout": workers,
    "client's pool of 100": client_pool,
    "stated window": stated_window,
    "stated window, shared with another client": shared_quota,
    "stated window and a lower silent rate": stated_and_silent,
    "stated tokens, no cost given": tokens,
    "four hosts with different limits": several_hosts,
}


def simulate(name, seed):
    """Returns the speed and the result."""
    job = FAMILIES[name](Draw(f"{name} {seed}"))
    result = run_job(job.api, job.items, seed=seed, **job.options)
    return min(1.0, job.shortest / result.seconds), result


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=11)
    parser.add_argument("--verbose", action="store_true", help="print each run")
    options = parser.parse_args(arguments)
    logging.getLogger("taskqueue").setLevel(logging.ERROR)

    title = f"Seeds from {options.first_seed}"
    print(f"{title:<44}{'speed':>7}{'worst':>7}{'refused':>9}{'worst':>7}{'lost':>6}")
    for name in (name for name in FAMILIES if any(part in name for part in options.names)):
        speeds, refused, lost = [], [], 0
        for seed in range(options.first_seed, options.first_seed + options.runs):
            speed, result = simulate(name, seed)
            speeds.append(speed)
            refused.append(result.refused)
            lost += len(result.errors)
            if options.verbose:
                print(f"  {seed}: {speed:.0%}, {result.refused:.1%}, {result.errors[:1]}, {result.apis[0]}")
        row = f"{median(speeds):>7.0%}{min(speeds):>7.0%}{mean(refused):>9.1%}{max(refused):>7.1%}"
        print(f"{name:<44}{row}{lost:>6}", flush=True)


if __name__ == "__main__":
    main(None)
