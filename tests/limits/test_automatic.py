"""Limits that are found, not given: whole jobs through `http_queue`, on virtual time."""

import asyncio
import bisect
import itertools
import math
import random

import pytest

from taskqueue import AutoConcurrency, AutoRate, Backoff, KeyLimits, Retry, TaskQueue, current, http_queue
from taskqueue._limits.rate_estimator import RateEstimator
from taskqueue.testing import VirtualClock
from tests.benchmarks.limiters import FixedWindow, LeakyBucket, MovingLimit, SlidingWindow, TokenBucket
from tests.benchmarks.simulated_api import Api, run_job


def finish(api, items, *, within, refused, **options):
    result = run_job(api, items, **options)
    assert result.errors == []
    assert result.seconds <= within
    assert result.refused <= refused
    return result.stats


def served(api, begins, ends):
    return sum(begins <= at < ends for at in api.successes) / (ends - begins)


def busiest_second(times):
    return max(bisect.bisect_left(times, at + 1 - 1e-9) - number for number, at in enumerate(times))


# Rates


@pytest.mark.parametrize(
    ("limiter", "retry_after", "within"),
    [
        (lambda: LeakyBucket(20, 2), False, 63),
        (lambda: LeakyBucket(20, 2), True, 72),
        (lambda: TokenBucket(20, 100), False, 60),
        (lambda: SlidingWindow(20, 1), True, 70),
        (lambda: SlidingWindow(40, 2), False, 66),
        (lambda: FixedWindow(200, 10, -3), False, 64),
    ],
)
def test_finds_a_silent_rate(limiter, retry_after, within):
    finish(Api(limiter=limiter(), retry_after=retry_after), 1200, within=within, refused=0.04)


def test_a_window_of_minutes_is_paced_and_not_taken_for_an_outage():
    stats = finish(Api(limiter=FixedWindow(150, 300)), 1200, within=8.5 * 300, refused=0.1)
    assert stats.rate == pytest.approx(0.5, rel=0.2)


def test_follows_a_rate_that_falls_and_rises():
    api = Api(limiter=MovingLimit([(30, 20), (6, 30), (40, 0)], burst=3))
    finish(api, 2000, within=118, refused=0.06)
    assert served(api, 25, 50) >= 5.5
    assert served(api, 90, 100) >= 30


def test_random_refusals_do_not_wear_the_rate_down():
    api = Api(limiter=LeakyBucket(20, 10), noise=0.05)
    finish(api, 2000, within=115, refused=0.11)


def test_a_deep_bucket_that_names_waits_does_not_pass_for_noise():
    finish(Api(limiter=TokenBucket(2.3, 15), retry_after=True), 600, within=600 / 2.3, refused=0.04)


def test_a_limit_that_names_waits_does_not_pass_for_noise():
    api = Api(0.02, limiter=FixedWindow(19, 1, -0.6), retry_after=True)
    finish(api, 1500, within=1500 / 19 / 0.85, refused=0.015)


@pytest.mark.parametrize("seconds", [5, 40, 600])
@pytest.mark.parametrize("limiter", [lambda: LeakyBucket(10, 2), lambda: SlidingWindow(50, 5)])
def test_an_outage_does_not_wreck_the_rate(limiter, seconds):
    api = Api(limiter=limiter(), down=(40, 40 + seconds))
    finish(api, 900, within=115 + seconds, refused=0.15)
    assert served(api, 50 + seconds, 70 + seconds) >= 8.4


@pytest.mark.parametrize("begins", [0.03, 1, 10])
def test_an_outage_before_any_limit_was_met_leaves_none_behind(begins):
    api = Api(1, down=(begins, 300))
    finish(api, 1500, within=375, refused=0.1, concurrency=32)
    assert served(api, 330, 340) >= 30


@pytest.mark.parametrize("status", [502, 503, 504])
def test_a_window_that_is_shown_by_a_prompt_5xx_is_not_flooded(status):
    stats = finish(Api(limiter=SlidingWindow(160, 10), refusal_status=status), 2400, within=170, refused=0.15)
    assert stats.rate == pytest.approx(16, rel=0.2)


@pytest.mark.parametrize("status", [502, 504])
@pytest.mark.parametrize("seed", range(4))
def test_a_quick_bucket_that_is_shown_by_a_5xx_loses_nothing(status, seed):
    api = Api(0.011, refusal_latency=0.011, limiter=TokenBucket(4.6, 15), refusal_status=status)
    finish(api, 690, within=170, refused=0.2, seed=seed)


def test_a_504_above_a_rate_loses_nothing():
    finish(Api(limiter=SlidingWindow(2, 1), refusal_status=504), 200, within=120, refused=0.09)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    "limiter", [lambda seed: SlidingWindow(60, 60), lambda seed: FixedWindow(60, 60, -seed)]
)
def test_calls_one_after_another_are_never_lost_to_a_window(limiter, seed):
    finish(Api(limiter=limiter(seed)), 70, within=85, refused=0.25, callers=1, seed=seed)


@pytest.mark.parametrize("most", [0.1, 2.5, 50])
def test_reaches_a_given_rate_and_never_exceeds_it(most):
    api = Api(spread=0)
    stats = finish(api, 200, within=200 / most + 1, refused=0, rate=AutoRate(most))
    assert stats.rate == most
    assert served(api, 0, api.successes[-1] + 1 / most) <= most


def test_the_rate_does_not_run_away_while_slots_hold_the_queue_back():
    stats = finish(Api(0.5), 1000, within=33, refused=0, concurrency=16)
    assert 32 <= stats.rate <= 4 * 32


@pytest.mark.parametrize("cost", [500, {"tokens": 900}])
def test_costs_do_not_slow_an_automatic_rate(cost):
    assert run_job(Api(), 100, cost=cost).seconds == run_job(Api(), 100).seconds


@pytest.mark.parametrize("make", [http_queue, lambda: TaskQueue(rate="auto")])
def test_a_cost_set_later_is_harmless(make):
    with make() as queue:
        task = queue.add(lambda: current().set_cost(tokens=900) or "paid for")
    assert task.result() == "paid for"


# Calls in flight


def test_begins_with_32_slots_and_keeps_them_while_they_hold_nothing_back():
    stats = finish(Api(limiter=LeakyBucket(10, 2)), 300, within=33, refused=0.09)
    assert stats.concurrency <= 32
    with http_queue() as queue:
        assert queue.concurrency == 32


@pytest.mark.parametrize("spread", [0.1, 1.0])
def test_slots_grow_while_they_bring_more_successes(spread):
    api = Api(10, spread=spread)
    finish(api, 2500, within=400, refused=0, concurrency=AutoConcurrency(max=200))
    assert api.most_in_flight == 200


def test_slow_calls_reach_a_rate_that_needs_many_in_flight():
    api = Api(10, spread=0.5, limiter=TokenBucket(10, 20))
    finish(api, 2000, within=265, refused=0.03)
    assert api.most_in_flight >= 100


@pytest.mark.parametrize("options", [{}, {"rate": None}, {"rate": "1000/s"}])
@pytest.mark.parametrize("cap", [2, 12])
def test_a_cap_lowers_the_slots_and_not_the_rate(cap, options):
    stats = finish(
        Api(1, spread=0.5, cap=cap), 100 * cap, within=110, refused=0.2 if options else 0.03, **options
    )
    assert cap <= stats.concurrency <= cap + 3
    assert stats.rate is None or stats.rate > 1.5 * cap


def test_follows_a_cap_that_falls_and_rises():
    api = Api(1, spread=0.5, cap=lambda now: 12 if now < 40 else 4 if now < 120 else 20)
    finish(api, 2000, within=215, refused=0.04)
    assert served(api, 70, 120) >= 3.5
    assert api.most_in_flight == 20


@pytest.mark.parametrize(("cap", "per_second"), [(5, 5), (20, 10)])
def test_the_lower_of_a_cap_and_a_rate_is_found(cap, per_second):
    api = Api(1, spread=0.5, cap=cap, limiter=TokenBucket(10, 10))
    finish(api, 100 * per_second, within=112, refused=0.04)


def test_slots_shrink_when_calls_merely_queue():
    stats = finish(Api(0.5, workers=3), 600, within=104, refused=0)
    assert 3 <= stats.concurrency <= 12


@pytest.mark.parametrize("options", [{}, {"concurrency": 32}])
def test_a_server_that_slows_down_is_not_flooded(options):
    pytest.importorskip("httpx")
    api = Api(0.2, workers=4, timeout=1)
    finish(api, 400, within=35 if options else 23, refused=0.2 if options else 0.1, **options)


def test_calls_that_just_get_slower_keep_their_slots():
    api = Api(lambda now: 1 if now < 15 else 4, spread=0.3)
    finish(api, 2000, within=125, refused=0, concurrency=AutoConcurrency(64))
    assert served(api, 50, 90) >= 0.95 * 64 / 4


def test_calls_that_hang_under_any_load_cost_no_slots():
    pytest.importorskip("httpx")
    api = Api(1, hangs=0.05, timeout=5)
    finish(api, 1500, within=50, refused=0.07, concurrency=AutoConcurrency(64))
    assert served(api, 10, 25) >= 0.9 * 64 * 0.95 / (0.95 * 1 + 0.05 * 5)


def test_keeps_near_the_clients_own_pool():
    pytest.importorskip("httpx")
    stats = finish(Api(25, spread=0.5, pool=40), 1600, within=1120, refused=0.05)
    assert stats.concurrency <= 64


def test_leaves_half_of_the_open_files(monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (100, 100))
    finish(api := Api(5), 500, within=70, refused=0)
    assert api.most_in_flight == 50


def test_each_key_finds_its_own_limits():
    apis = [Api(host="a.example", limiter=LeakyBucket(5, 2)), Api(0.6, host="b.example", cap=3)]
    finish(apis, 600, within=68, refused=0.05, per_key=KeyLimits())


def test_a_queue_at_one_host_does_not_take_the_slots_of_the_others():
    apis = [Api(0.5, host="a.example", workers=2), Api(0.5, host="b.example", workers=2)]
    assert finish(apis, 400, within=57, refused=0, per_key=KeyLimits(None)).concurrency >= 32


def test_a_keys_given_cap_still_gets_an_automatic_rate():
    apis = [Api(host=host, limiter=SlidingWindow(1, 1)) for host in ("a.example", "b.example")]
    finish(apis, 200, within=125, refused=0.12, per_key=KeyLimits(4))


# On any queue


def test_a_plain_queue_finds_a_cap_from_its_failures():
    clock, in_flight = VirtualClock(), 0

    async def call(_):
        nonlocal in_flight
        if in_flight >= 5:
            raise ConnectionError
        in_flight += 1
        await asyncio.sleep(1)
        in_flight -= 1

    async def job():
        async with TaskQueue("auto", retry=Retry(5, backoff=Backoff.fixed(0.2)), clock=clock) as queue:
            return [
                task.exception() async for _, task in queue.stream_async(call, range(300))
            ], queue.concurrency

    errors, concurrency = clock.run(job())
    assert not any(errors) and 5 <= concurrency <= 6 and clock.now() <= 65


def test_tasks_that_call_through_slots_are_paced_once():
    clock, starts = VirtualClock(), []

    async def job():
        async def task(_):
            await asyncio.sleep(0.02)
            async with queue.slot():
                starts.append(clock.now())

        async with TaskQueue(32, rate=AutoRate(10), clock=clock) as queue:
            await asyncio.gather(*(queue.add_async(task, n) for n in range(100)))

    clock.run(job())
    assert busiest_second(starts) <= 10
    assert clock.now() <= 11


def test_changing_the_concurrency_keeps_the_rate_that_was_found():
    clock, api = VirtualClock(), Api(limiter=LeakyBucket(5, 2))
    api.begin(clock, random.Random(0))

    async def job():
        async with http_queue(clock=clock) as queue:
            await asyncio.gather(*(queue.add_async(api.get, n) for n in range(100)))
            queue.concurrency = 4
            return queue.stats()

    stats = clock.run(job())
    assert stats.concurrency == 4 and stats.rate == pytest.approx(5, rel=0.15)


def test_changing_the_rate_keeps_the_cap_that_was_found():
    clock, api = VirtualClock(), Api(1, cap=4)
    api.begin(clock, random.Random(0))

    async def job():
        async with http_queue(clock=clock) as queue:
            await asyncio.gather(*(queue.add_async(api.get, n) for n in range(200)))
            queue.rate = AutoRate(max=50)
            return queue.concurrency

    assert clock.run(job()) in (4, 5)


def test_a_new_max_counts_the_starts_made_under_the_old_one():
    clock, starts = VirtualClock(), []

    async def job():
        async with TaskQueue(rate=AutoRate(max=10), clock=clock) as queue:
            futures = [queue.add_async(lambda: starts.append(clock.now())) for _ in range(20)]
            await futures[9]
            queue.rate = AutoRate(max=5)

    clock.run(job())
    assert starts[10] >= starts[5] + 1 - 1e-9


def test_the_rate_changes_in_steps_and_tells_the_hook():
    rates = []
    stats = finish(Api(), 300, within=3, refused=0, rate=AutoRate(on_change=rates.append))
    assert rates[-1] == stats.rate
    assert all(new >= 1.01 * old for old, new in itertools.pairwise(rates))


@pytest.mark.parametrize("seed", range(20))
def test_any_answers_leave_a_usable_rate(seed):
    draw, now = random.Random(seed), 0.0
    estimator = RateEstimator(most=draw.choice([0.005, 3, 1e6]))
    for _ in range(1000):
        now += draw.choice([0, 0, 0, 0.001, 0.05, 1, 100 * (seed % 2)])
        if draw.random() < 0.05:
            draw.choice([estimator.retract, estimator.retract, estimator.forget_limit])()
        if draw.random() < seed / 25:
            estimator.refused(now, draw.choice([0, 0, 0.02, 3]))
        else:
            estimator.accepted(now, draw.random() < 0.8, draw.choice([0, 0.05]))
        assert 0.003 < estimator.rate <= estimator.most
        assert 1 / estimator.rate <= estimator.gap < math.inf
