"""The controller behind `AutoRate`, on simulated time."""

import itertools
import math
import random
from statistics import median

import pytest

from taskqueue._limits.finder import RateFinder
from taskqueue._limits.finder_evidence import Mark
from tests.benchmarks.limiters import LeakyBucket, MovingLimit, Outage, Server, TokenBucket
from tests.benchmarks.simulation import SCENARIOS, Scenario, random_scenario, simulate


def unlimited() -> Server:
    return Server(TokenBucket(1e9, 1e9))


@pytest.mark.parametrize(
    ("name", "goodput", "refused"),
    [
        ("nginx, 100/s, burst 10", 0.95, 0.03),
        ("limit moves 100, 40, 150", 0.90, 0.03),
        ("100 per fixed second, Retry-After", 0.85, 0.02),
        ("100/s, 5% refused at random", 0.75, 0.10),
        ("1,000 per fixed 10 seconds", 0.90, 0.03),
        ("leaky bucket, Retry-After", 0.80, 0.01),
        ("limit moves, 500 ms of latency", 0.75, 0.08),
        ("5 a second", 0.95, 0.08),
    ],
)
def test_finds_the_limit(name: str, goodput: float, refused: float) -> None:
    results = [simulate(SCENARIOS[name](seed), seed) for seed in range(3)]
    assert median(each.goodput for each in results) >= goodput
    assert median(each.refused for each in results) <= refused
    assert not any(each.lost for each in results)


def test_slow_random_servers() -> None:
    scenarios = {seed: random_scenario(seed) for seed in range(40)}
    results = [simulate(each, seed) for seed, each in scenarios.items() if each.limit < 5]
    assert median(each.goodput for each in results) >= 0.93
    assert min(each.goodput for each in results) >= 0.70
    assert not any(each.lost for each in results)


def test_random_refusals_do_not_wear_the_rate_down() -> None:
    result = simulate(Scenario(Server(LeakyBucket(20, 10), noise=0.05), 20, seconds=300))
    assert result.goodput_between(200, 300) >= 0.85


def test_refusals_that_come_back_long_before_successes() -> None:
    server = Server(TokenBucket(8, 8))
    result = simulate(Scenario(server, 8, seconds=300, latency=5, refusal_latency=0.05, slots=100))
    assert result.goodput >= 0.9
    assert result.refused <= 0.03


@pytest.mark.parametrize("retry_after", [False, True])
@pytest.mark.parametrize(("begins", "ends"), [(0, 300), (20, 50), (20, 320)])
def test_recovers_from_an_outage(begins: float, ends: float, retry_after: bool) -> None:
    server = Server(Outage(LeakyBucket(20, 10), begins, ends), retry_after=retry_after)
    result = simulate(Scenario(server, 20, seconds=ends + 60))
    assert result.goodput_between(ends + 30, ends + 60) >= 0.8
    assert not result.lost


def test_climbs_back_from_a_very_low_limit() -> None:
    server = Server(MovingLimit([(30, 10), (0.5, 100), (30, 0)], burst=5))
    assert simulate(Scenario(server, 30, seconds=260)).goodput_between(230, 260) >= 0.9


def test_a_doomed_batch_ends() -> None:
    result = simulate(Scenario(Server(Outage(TokenBucket(1, 1), 0, math.inf)), 1, tasks=100))
    assert result.lost == 100
    assert result.seconds < 16 * 60


@pytest.mark.parametrize("ceiling", [0.01, 3, 50])
def test_reaches_the_ceiling_and_stays_under_it(ceiling: float) -> None:
    result = simulate(Scenario(unlimited(), ceiling, tasks=200, ceiling=ceiling))
    assert max(rate for _, rate in result.rates) == result.rates[-1][1] == ceiling


def test_does_not_run_away_while_slots_are_the_bottleneck() -> None:
    result = simulate(Scenario(unlimited(), 64, seconds=60, latency=0.5, slots=32))
    assert 64 <= result.rates[-1][1] <= 64 * 2.5


@pytest.mark.parametrize(("paced", "refused"), [(False, False), (True, None)])
def test_grows_only_on_paced_successes(paced: bool, refused: bool | None) -> None:
    finder = RateFinder(None)
    rate = finder.rate
    for step in range(100):
        finder.ended(finder.started(step / rate, paced), step / rate + 0.01, refused, None)
    assert finder.rate == rate


def test_changes_the_rate_in_steps() -> None:
    rates = [rate for _, rate in simulate(SCENARIOS["nginx, 100/s, burst 10"](0)).rates]
    assert all(abs(new / old - 1) > 0.0099 for old, new in itertools.pairwise(rates))


def test_interrupt_keeps_the_rate_and_drops_the_rest() -> None:
    finder = RateFinder(None)
    rate = finder.rate
    for step in range(10):
        finder.ended(finder.started(step / rate, True), step / rate + 0.01, True, None)
    late = finder.started(2, False)
    assert finder.hold_until > 2

    finder.interrupt()
    finder.ended(finder.started(3, False), 3.01, False, None)
    finder.ended(late, 3.02, True, 1)
    finder.ended(finder.started(5, False), 5.01, False, None)
    assert (finder.rate, finder.hold_until) == (rate, -math.inf)


@pytest.mark.parametrize("seed", range(10))
def test_any_order_of_events_leaves_a_usable_rate(seed: int) -> None:
    draw = random.Random(seed)
    finder, now = RateFinder(None), 0.0
    marks: list[Mark] = []
    for _ in range(2000):
        now += draw.choice([0, 0, 0, 0.001, 0.05, 1, 100 * (seed % 2)])
        if draw.random() < 0.01:
            finder.interrupt()
        elif not marks or draw.random() < 0.5:
            marks.append(finder.started(now, draw.random() < 0.8))
        else:
            mark = marks.pop(draw.randrange(len(marks)))
            finder.ended(mark, now, draw.choice([True, False, None]), draw.choice([None, None, 0, 0.02, 3]))
        assert 0.09 < finder.rate < math.inf
        assert finder.hold_until <= now + 5
