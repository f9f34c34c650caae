"""A task's cost holds at the moment of sending, however long its request was held up."""

import asyncio

import pytest

from taskqueue import AutoRate, KeyLimits, Rate, current, http_queue
from tests.support.tasks import busiest_window

httpx = pytest.importorskip("httpx")

TOKENS = Rate(30_000, per=60, unit="tokens")


@pytest.fixture(params=["attached", "in a block", "attached, in a block"])
def play(request, clock):
    """Runs `work(call)` as so many tasks, and gives the times of the requests that were served."""

    how = request.param

    def play(work, count, options, is_down=lambda now: False, **settings):
        served = []

        async def answer(_):
            sent_at = clock.now()
            await asyncio.sleep(1)
            if is_down(sent_at):
                return httpx.Response(503)
            served.append(sent_at)
            return httpx.Response(200)

        async def call():
            if how == "attached":
                return await client.get("https://api.example")
            async with queue.slot():
                return (await client.get("https://api.example")).raise_for_status()

        async def main():
            async with queue:
                await asyncio.gather(*(queue.options(**options).add_async(work, call) for _ in range(count)))

        queue = http_queue(clock=clock, **settings)
        client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
        if "attached" in how:
            queue.attach(client)
        clock.run(main())
        return served

    return play


async def at_once(call):
    await call()


def busiest_minute(times):
    return busiest_window([(at, 1) for at in times], 60)


def test_a_task_does_not_wait_out_its_own_tokens(play):
    async def two_calls(call):
        await call()
        await call()

    served = play(two_calls, 3, {"cost": {"tokens": 20_000}}, rate=TOKENS, timeout=30)
    assert served == pytest.approx([0, 1, 60, 61, 120, 121], abs=0.1)


def test_requests_that_an_outage_held_up_keep_to_the_token_limit(play):
    served = play(
        at_once, 60, {"cost": {"tokens": 3000}}, lambda now: 30 < now < 200, rate=["500/min", TOKENS]
    )
    assert len(served) == 60 and busiest_minute(served) == 10


@pytest.mark.parametrize(
    ("rate", "cost"), [("10/min", 5), (TOKENS, {"tokens": 15_000})], ids=["plain", "tokens"]
)
@pytest.mark.parametrize("ready_at", [0, 200])
def test_a_cost_holds_however_long_tasks_work_first(play, clock, rate, cost, ready_at):
    async def work(call):
        await asyncio.sleep(ready_at - clock.now())
        await call()

    served = play(work, 24, {"cost": cost}, rate=rate)
    assert busiest_minute(served) == 2 and served[-1] < ready_at + 12 * 60


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("real", "a_minute"), [(1000, 30), (6000, 5)])
def test_set_cost_corrects_what_the_call_is_charged(play, when, real, a_minute):
    async def work(call):
        if when == "before":
            current().set_cost(tokens=real)
        await call()
        current().set_cost(tokens=real)

    served = play(work, 120, {"cost": {"tokens": 3000}}, rate=TOKENS)
    assert served[-1] == pytest.approx(120 / a_minute * 60, rel=0.1)


def test_a_plain_set_cost_counts_for_a_task_that_gave_no_estimate(play):
    async def work(call):
        await call()
        current().set_cost(10)

    assert play(work, 100, {}, rate="20/min")[-1] == pytest.approx(100 * 30, rel=0.1)


@pytest.mark.parametrize(("count", "unit"), [(10, None), (30_000, "tokens")])
@pytest.mark.parametrize("holder", ["rate", "per_key"])
def test_under_a_limit_that_allows_bursts_tasks_wait_in_line_and_not_on_their_timeouts(
    play, count, unit, holder
):
    rate, options = Rate(count, 60, evenly_spaced=False, unit=unit), {"cost": {unit: 3000}} if unit else {}
    if holder == "per_key":
        rate, options = KeyLimits(rate=rate), {**options, "key": "api.example"}
        if unit is None:  # Tasks with no key share a limit, and the blocks have none.
            rate = {"api.example": rate, None: KeyLimits(rate=None)}.get
    served = play(at_once, 100, options, timeout=30, **{holder: rate})
    assert len(served) == 100 and busiest_minute(served) == 10


def test_under_a_slow_rate_tasks_do_not_get_ahead_of_their_calls(play):
    assert play(at_once, 30, {}, rate="1/min", timeout=30) == pytest.approx(range(0, 1800, 60), abs=0.5)


def test_a_nested_block_needs_a_cost_if_nothing_around_it_gave_one(make_queue):
    queue = make_queue(per_key=lambda key: KeyLimits(rate=TOKENS if key else None))
    with queue.slot(), pytest.raises(ValueError, match="how many 'tokens'"):
        queue.options(key="a model").slot()


def test_the_ceiling_of_an_automatic_rate_counts_starts(play):
    assert play(at_once, 20, {"cost": 500}, rate=AutoRate(max=10))[-1] < 5


@pytest.mark.parametrize("key", ["a tenant", "api.example"])
def test_a_keys_rate_holds_for_its_tasks_whichever_key_their_calls_have(play, key):
    def per_key(asked):
        return KeyLimits(rate="2/min" if asked == key else None)

    served = play(at_once, 20, {"key": key}, per_key=per_key)
    assert busiest_minute(served) == 2 and served[-1] < 10 * 60
