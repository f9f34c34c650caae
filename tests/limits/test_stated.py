"""Limits that a server states in its replies are kept to without being refused first."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from taskqueue import GaveUp, http_queue
from taskqueue.testing import VirtualClock
from tests.benchmarks.limiters import LeakyBucket, TokenBucket
from tests.benchmarks.simulated_api import Api, StatedTokens, StatedWindow, run_job
from tests.limits.test_automatic import finish


@pytest.mark.parametrize("latency", [0.02, 0.5])
@pytest.mark.parametrize("is_sliding", [False, True])
@pytest.mark.parametrize("length", [10, 900])
def test_a_window_is_spent_and_never_overdrawn(length, is_sliding, latency):
    api = Api(latency, stated=StatedWindow(100, length, is_sliding=is_sliding))
    finish(api, 350, within=3 * length + 8, refused=0)


def test_a_window_that_is_shorter_than_a_call_is_still_used():
    finish(Api(3, stated=StatedWindow(10, 1)), 600, within=85, refused=0.05)


def test_a_quota_that_another_client_uses_too():
    finish(Api(0.2, stated=StatedWindow(300, 60, shared=2)), 900, within=4 * 60, refused=0.005)


def test_what_is_stated_is_no_promise():
    api = Api(stated=StatedWindow(10_000, 60), limiter=LeakyBucket(10, 2))
    finish(api, 600, within=64, refused=0.065)  # From 2.9% to 6.2% are refused, depending on the seed.


@pytest.mark.parametrize("latency", [1, 8])
def test_the_cost_of_a_call_is_learnt_from_what_remains(latency):
    draw = random.Random(0)
    costs = [draw.uniform(200, 1800) for _ in range(600)]
    api = Api(latency, spread=0.5, stated=StatedTokens(100_000, costs.__getitem__))
    finish(api, 600, within=60 * (sum(costs) / 100_000 - 1) + 10 + 4 * latency, refused=0.002)


def test_given_costs_are_used_though_they_differ_a_hundredfold():
    def cost(item):
        return 30_000 if item % 50 == 49 else 300

    api = Api(1, stated=StatedTokens(100_000, cost))
    finish(api, 500, within=220, refused=0, cost=lambda item: {"tokens": cost(item)})


def test_a_bucket_that_states_no_reset():
    class Shop:
        def __init__(self):
            self.bucket = TokenBucket(2, 40)

        def offer(self, now, item):
            is_admitted = not self.bucket.take(now)
            return is_admitted, {"X-Shopify-Shop-Api-Call-Limit": f"{40 - int(self.bucket._tokens)}/40"}

    finish(Api(0.2, stated=Shop()), 240, within=105, refused=0)


def test_a_quota_that_is_spent_for_longer_than_max_cooldown_gives_up_unsent():
    api = Api(stated=StatedWindow(50, 86_400))
    result = run_job(api, 60, callers=4)
    assert api.calls == len(api.successes) == 50
    assert [type(error) for error in result.errors] == [GaveUp] * 10
    assert "max_cooldown" in str(result.errors[0]) and result.seconds < 5


@pytest.mark.parametrize("other_host", [False, True])
def test_a_quota_that_few_replies_state_holds_nothing(other_host):
    clock = VirtualClock()

    async def get(item):
        await asyncio.sleep(0.05)
        host, headers = "api.example", {}
        if item == 20:
            host = "rare.example" if other_host else host
            headers = {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "1800"}
        request = SimpleNamespace(method="GET", url=f"https://{host}/")
        return SimpleNamespace(status_code=200, headers=headers, request=request)

    async def job():
        async with http_queue(clock=clock) as queue:
            await asyncio.gather(*(queue.add_async(get, item) for item in range(200)))

    clock.run(job())
    assert clock.now() < 5


def test_what_others_spend_is_not_taken_for_the_cost_of_a_request():
    api = Api(2, stated=StatedWindow(5000, 86_400, shared=100))
    result = run_job(api, 30, callers=1)
    assert len(api.successes) >= 22  # The others leave room for 25.
    assert {type(error) for error in result.errors} == {GaveUp}
