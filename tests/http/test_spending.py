"""What `stats().spent` counts, and a `budget` that ends the work."""

import asyncio
import logging
import random
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest

from taskqueue import Backoff, BudgetSpent, GaveUp, Rate, Retry, TaskQueue, current, http_queue
from taskqueue.testing import VirtualClock
from tests.support.llm import ask, client_of
from tests.support.models import EVENTS, JSON, OUTPUT_TOKENS, WAYS, Models, request_for

from .jobs import httpx, now, run_attached


def answering(api, seconds=lambda: 0.05):
    async def answer(_, request):
        await asyncio.sleep(seconds())
        status, body, headers = api.answer(request.url.raw_path.decode(), request.content)
        return httpx.Response(status, headers={name: str(it) for name, it in headers.items()}, content=body)

    return answer


async def call(client, prompt, way="chat"):
    path, body = request_for(way, prompt)
    return (await client.post(path, content=body)).raise_for_status()


def call_router(client, prompt):
    """It states its price, which is a thousandth for each letter."""
    return client.post("/chat/completions", json={"model": "router/small", "messages": [{"content": prompt}]})


def spent_by(work, api=None, **settings):
    async def job(queue, client):
        await queue.add_async(work, client)
        return queue.stats().spent

    return run_attached(job, answering(api or Models()), **settings)[0]


# Counting


@pytest.mark.parametrize("way", WAYS)
def test_usage_adds_up_to_what_was_charged_through_retries_failures_and_replays(tmp_path, way):
    api = Models()
    draw = random.Random(0)
    api.before = lambda prompt: (draw.choice([429, 500]), b"", {}) if draw.random() < 0.2 else None

    async def job(queue, client):
        async def work(item):
            await call(client, f"first {item}", way)
            await call(client, f"second {item}", way)
            assert item % 3

        async for _, task in queue.stream_async(
            work, range(12), journal=tmp_path / "job.db", replay=True, version=1
        ):
            task.exception()
        return queue.stats().spent

    for answers in (24, 4):
        api.charged.clear()
        api.prompts.clear()
        spent, sent = run_attached(job, answering(api))
        spent.pop("usd", None)
        assert spent == {**api.charged, "tokens": api.charged.total(), "calls": len(sent)}
        assert len(api.prompts) == answers


@pytest.mark.parametrize(
    ("way", "model", "provider", "cache"),
    [
        ("chat", "gpt-4o-mini", "openai", {}),
        (
            "anthropic, streamed",
            "claude-haiku-4-5",
            "anthropic",
            {"cache_read_tokens": 2, "cache_write_tokens": 1},
        ),
        ("gemini", "gemini-2.5-flash", "google", {}),
        ("converse", "amazon.nova-lite-v1:0", "aws", {}),
    ],
)
def test_the_price_is_that_of_genai_prices(way, model, provider, cache):
    prices = pytest.importorskip("genai_prices")
    usage = prices.Usage(input_tokens=500, output_tokens=OUTPUT_TOKENS, **cache)
    price = prices.calc_price(usage, model, provider_id=provider).total_price
    assert spent_by(lambda client: call(client, "x" * 500, way))["usd"] == pytest.approx(float(price))


def test_a_replys_own_price_comes_first():
    assert spent_by(lambda client: call_router(client, "x" * 500))["usd"] == 0.5


def test_the_usage_of_a_long_reply_is_found():
    api = Models()
    body = b'{"data": [%s], "usage": {"prompt_tokens": 8, "total_tokens": 8}}' % (b"0.5," * 100_000 + b"0")
    api.before = lambda prompt: (200, body, JSON)
    assert spent_by(lambda client: call(client, "x"), api)["tokens"] == 8


@pytest.mark.parametrize(
    ("calls", "correction", "tokens"), [(0, None, 900), (2, None, 2 * (10 + OUTPUT_TOKENS)), (2, 5, 5)]
)
def test_a_reply_replaces_the_estimate_and_set_cost_beats_both(calls, correction, tokens):
    async def job(queue, client):
        async def work():
            for _ in range(calls):
                if correction:
                    current().set_cost(tokens=correction)
                await call(client, "x" * 10)

        await queue.options(cost={"tokens": 900, "pages": 2}).add_async(work)
        return queue.stats().spent

    spent, _ = run_attached(job, answering(Models()))
    assert (spent["tokens"], spent["pages"], spent["calls"]) == (tokens, 2, calls or 1)


@pytest.mark.parametrize("how", ["no answer", "half a stream"])
@pytest.mark.parametrize("broken", [0, 2])
def test_a_call_that_broke_off_counts_as_an_average_one(how, broken):
    api = Models()

    async def half_a_stream():
        yield b'data: {"choices": [{"delta": {"content": "Hal"}}]}\n\n'
        raise httpx.ReadError("")

    async def answer(now, request):
        if b"broken" not in request.content:
            return await answering(api)(now, request)
        return (
            httpx.ReadTimeout
            if how == "no answer"
            else httpx.Response(200, headers=EVENTS, content=half_a_stream())
        )

    async def job(queue, client):
        prompts = ["x" * 20, "x" * 20]
        prompts.insert(broken, "broken")
        for prompt in prompts:
            await asyncio.gather(queue.add_async(call, client, prompt), return_exceptions=True)
        return queue.stats().spent

    assert run_attached(job, answer, retry=0)[0]["input_tokens"] == 60


def test_a_plain_queue_counts_attempts_and_costs():
    def work(item):
        with queue.slot():
            current().set_cost(tokens=item)
        assert item

    with TaskQueue(2, rate=Rate(10**6, per=1, unit="tokens"), retry=1) as queue:
        tasks = [queue.options(cost={"tokens": 50}).add(work, item) for item in range(4)]
    assert [task.exception() is None for task in tasks] == [False, True, True, True]
    assert queue.stats().spent == {"calls": 5, "tokens": 6}


def test_the_log_the_bar_and_prometheus_show_it(caplog, capsys):
    from prometheus_client import CollectorRegistry

    from taskqueue.prometheus import QueueCollector

    caplog.set_level(logging.INFO, "taskqueue")
    with TaskQueue(1, name="paid", budget={"usd": 9}) as queue:
        list(queue.options(cost={"usd": 0.25}).stream(str, "ab", progress=True))
    registry = CollectorRegistry()
    registry.register(QueueCollector(queue))
    assert registry.get_sample_value("taskqueue_spent", {"queue": "paid", "unit": "usd"}) == 0.5
    assert "2 calls, $0.50" in caplog.text and "2 calls, $0.50" in capsys.readouterr().err


# A budget


@pytest.mark.parametrize("seed", range(210))
def test_a_budget_ends_within_its_bound_and_a_second_run_pays_for_nothing_twice(tmp_path, seed):
    draw = random.Random(seed)
    unit = ("calls", "tokens", "usd")[seed % 3]
    spread = draw.choice([0.2, 0.6, 1.0])
    rows = [
        [
            f"{row} {step} ".ljust(int(draw.lognormvariate(4, spread)), "x")
            for step in range(draw.randint(1, 3))
        ]
        for row in range(draw.randint(30, 120))
    ]
    cost_of = {
        "calls": lambda it: 1,
        "tokens": lambda it: len(it) + OUTPUT_TOKENS,
        "usd": lambda it: len(it) / 1000,
    }[unit]
    costs = [sum(map(cost_of, row)) for row in rows]
    limit = sum(costs) * draw.uniform(0.1, 0.8)
    api = Models()
    answer = answering(api, lambda: draw.expovariate(1))
    outcomes = Counter()

    async def job(queue, client):
        async def work(row):
            return [len((await call_router(client, prompt)).content) for prompt in row]

        try:
            async for _, task in queue.stream_async(work, rows, journal=tmp_path / "job.db", version=1):
                outcomes[type(task.exception())] += 1
        except BudgetSpent:
            return queue.stats().spent[unit]

    spent, _ = run_attached(job, answer, budget={unit: limit})
    assert spent == pytest.approx(sum(map(cost_of, api.prompts)))
    assert abs(spent - limit) <= max(0.05 * limit, *costs)
    assert set(outcomes) <= {type(None), BudgetSpent}
    assert run_attached(job, answer)[0] is None
    assert sorted(api.prompts) == sorted(prompt for row in rows for prompt in row)


def test_a_large_budget_does_not_slow_a_job():
    async def job(queue, client):
        await asyncio.gather(*(queue.add_async(call, client, "x") for _ in range(300)))
        return asyncio.get_running_loop().time()

    bare, bounded = (
        run_attached(job, answering(Models(), lambda: 1), budget=it)[0] for it in (None, {"tokens": 1e6})
    )
    assert bounded <= bare + 3  # The first task runs alone, and the next few nearly so.


def test_tasks_with_a_cost_run_together_from_the_start():
    clock = VirtualClock()

    async def main():
        async with TaskQueue(clock=clock, budget={"pages": 10}) as queue:
            tasks = [queue.options(cost={"pages": 3}).add_async(asyncio.sleep, 1) for _ in range(5)]
            return [type(it) for it in await asyncio.gather(*tasks, return_exceptions=True)]

    assert clock.run(main()) == [type(None)] * 3 + [BudgetSpent] * 2
    assert clock.now() == pytest.approx(1)


def test_a_task_that_loops_for_ever_is_stopped_although_it_falls_back():
    async def loop(client):
        while True:
            try:
                await call_router(client, "x" * 100)
            except httpx.TransportError:
                await asyncio.sleep(1)

    api = Models()
    with pytest.raises(BudgetSpent, match=r"budget of \$2.00"):
        spent_by(loop, api, budget={"usd": 2})
    assert len(api.prompts) == 22


@pytest.mark.parametrize("name", ["openai", "anthropic"])
def test_it_is_no_error_of_an_sdk(name):
    sdk = pytest.importorskip(name)
    with Models().serving() as api, client_of(sdk, api.url) as llm, http_queue(budget={"calls": 2}) as queue:
        error = queue.add(lambda: [ask(llm, "Hello") for _ in range(9)]).exception()
    assert (type(error), len(api.prompts)) == (BudgetSpent, 3)


def test_a_task_may_wait_for_one_that_it_adds():
    with TaskQueue(4, budget={"calls": 100}) as queue:
        assert queue.add(lambda: queue.add(int, "7").result(20)).result(20) == 7


@pytest.mark.parametrize(
    ("unit", "fields", "named"),
    [
        ("tokens", {"model": "gpt-4o", "stream": True}, "gpt-4o.*include_usage"),
        ("usd", {"model": "tiny"}, "tiny.*price"),
    ],
)
@pytest.mark.parametrize("says_cost", [False, True])
def test_what_cannot_be_known_never_counts_as_nothing(unit, fields, named, says_cost):
    async def job(queue, client):
        async def work(item):
            await client.post("/chat/completions", json=fields | {"messages": [{"content": "x"}]})
            if says_cost:
                current().set_cost(**{unit: 1})

        return [task.exception() async for _, task in queue.stream_async(work, range(50))]

    api = Models()
    with pytest.raises(GaveUp, match="budget of" if says_cost else named):
        run_attached(job, answering(api), budget={unit: 10})
    assert len(api.prompts) == (10 if says_cost else 1)


def test_nor_do_tasks_that_the_queue_cannot_see_into():
    with TaskQueue(4, budget={"usd": 1}) as queue, pytest.raises(GaveUp, match="20 tasks in a row"):
        [task.exception() for _, task in queue.stream(str, range(100))]
    assert queue.stats().started == 20


def test_nor_do_streams_that_all_break_off():
    async def half_a_stream():
        yield b'data: {"choices": [{"delta": {"content": "Hal"}}]}\n\n'
        raise httpx.ReadError("")

    async def job(queue, client):
        async def read(prompt):
            path, body = request_for("chat", prompt)
            async with client.stream("POST", path, content=body) as response:
                await response.aread()

        with pytest.raises(GaveUp, match="20 tasks in a row"):
            async for _, task in queue.stream_async(read, ["a prompt"] * 500):
                task.exception()

    def answer(now, request):
        return httpx.Response(200, headers=EVENTS, content=half_a_stream())

    assert len(run_attached(job, answer, budget={"tokens": 1000})[1]) == 20


def test_an_estimate_of_nothing_is_a_cost_like_any_other():
    def work(text):
        current().set_cost(tokens=5)

    with TaskQueue(rate=Rate(10**6, per=1, unit="tokens"), budget={"tokens": 100}) as queue:
        list(queue.options(cost=lambda text: {"tokens": len(text)}).map(work, ["", "some text", ""]))
        assert queue.stats().spent["tokens"] == 15


def test_an_estimate_of_nothing_does_not_get_past_a_budget():
    async def work():
        await asyncio.sleep(1)
        current().set_cost(tokens=50)

    async def main():
        view = queue.options(cost={"tokens": 0})
        await asyncio.gather(*(view.add_async(work) for _ in range(300)), return_exceptions=True)

    clock = VirtualClock()
    queue = TaskQueue(budget={"tokens": 1000}, clock=clock)
    clock.run(main())
    assert queue.stats().spent["tokens"] == 1000


@pytest.mark.parametrize("unit", ["usd", "USD"])
def test_the_unit_of_a_budget_may_be_in_any_case(unit):
    async def job(queue, client):
        calls = (queue.add_async(call_router, client, "x" * 100) for _ in range(30))
        return await asyncio.gather(*calls, return_exceptions=True)

    results, sent = run_attached(job, answering(Models()), budget={unit: 1})
    assert len(sent) == 10 and isinstance(results[-1], BudgetSpent)


def test_a_replay_is_free(tmp_path):
    async def job(queue, client):
        async def work(item):
            await call(client, str(item))

        stream = queue.options(cost={"tokens": 5}).stream_async(
            work, range(30), journal=tmp_path / "db", replay=True
        )
        return [task.result() async for _, task in stream], queue.stats().spent

    run_attached(job, answering(Models()))
    assert run_attached(job, budget={"tokens": 10, "calls": 1})[0] == ([None] * 30, {"calls": 0, "tokens": 0})


def test_a_replay_is_free_although_its_task_repeats_the_usage_with_set_cost(tmp_path):
    async def job(queue, client):
        async def work(item):
            usage = (await call(client, str(item))).json()["usage"]
            current().set_cost(tokens=usage["prompt_tokens"], pages=1)

        async for _, task in queue.stream_async(work, range(5), journal=tmp_path / "db", replay=True):
            task.result()
        return queue.stats().spent

    run_attached(job, answering(Models()))
    assert run_attached(job)[0] == {"calls": 0, "tokens": 0, "pages": 5}


@pytest.mark.parametrize("cap", [1, 4])
@pytest.mark.parametrize(("streams", "keys"), [(1, 2), (1, 5), (2, 1)])
def test_a_spent_budget_ends_the_work_of_every_key_and_stream_at_once(cap, streams, keys):
    async def consume():
        with pytest.raises(BudgetSpent):
            async for _, task in view.stream_async(lambda _: asyncio.sleep(1), range(100)):
                task.exception()

    async def main():
        await asyncio.wait_for(asyncio.gather(*(consume() for _ in range(streams))), 21)

    clock = VirtualClock()
    view = TaskQueue(cap, budget={"calls": 20}, clock=clock).options(key=lambda item: item % keys)
    clock.run(main())


def test_a_large_budget_does_not_slow_a_stream_whose_rows_run_streams():
    async def job(queue, client):
        async def row(number):
            return [task.result() async for _, task in queue.stream_async(partial(call, client), "ab")]

        rows = [task.result() async for _, task in queue.stream_async(row, range(50))]
        return len(rows), now()

    (rows, seconds), _ = run_attached(job, answering(Models(), lambda: 1), budget={"tokens": 10**6})
    assert rows == 50 and seconds < 20


def test_a_large_budget_does_not_slow_urgent_rows_that_await_their_follow_ups():
    async def job(queue, client):
        async def row(number):
            await queue.add_async(call, client, "a")

        rows = [task.result() async for _, task in queue.options(priority=1).stream_async(row, range(50))]
        return len(rows), now()

    (rows, seconds), _ = run_attached(job, answering(Models(), lambda: 1), budget={"tokens": 10**6})
    assert rows == 50 and seconds < 20


def test_a_retry_counts_against_a_budget():
    retry = Retry(100, backoff=Backoff.fixed(0))
    with TaskQueue(1, retry=retry, budget={"calls": 5}) as queue:
        assert isinstance(queue.add(int, "x").exception(), BudgetSpent)
    assert queue.stats().spent == {"calls": 5}


@pytest.mark.parametrize("budget", [20, {}, {"usd": 0}, {"usd": "20"}, {5: 5}])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises((TypeError, ValueError), match="budget"):
        TaskQueue(budget=budget)


def test_a_kept_reply_replaces_an_estimate_although_the_task_fetches_a_page(tmp_path):
    api = Models()

    async def answer(now, request):
        return 200 if request.method == "GET" else await answering(api)(now, request)

    async def job(queue, client):
        async def work(item):
            await client.get("/page")
            await call_router(client, f"{item:10}")

        stream = queue.options(cost={"usd": 0.01}).stream_async(
            work, range(30), journal=tmp_path / "db", replay=True
        )
        with suppress(BudgetSpent):
            async for _, task in stream:
                task.exception()

    for paid in (10, 20, 30):
        run_attached(job, answer, budget={"usd": 0.1})
        assert len(api.prompts) == paid


def test_a_task_that_adds_a_follow_up_keeps_its_reserve():
    async def job(queue, client):
        async def work(item):
            queue.add_async(asyncio.sleep, 0).add_done_callback(lambda it: it.exception())
            await call_router(client, f"{item:10}")

        await asyncio.gather(*(queue.add_async(work, item) for item in range(50)), return_exceptions=True)
        return queue.stats().spent["usd"]

    assert run_attached(job, answering(Models()), budget={"usd": 0.05})[0] <= 0.06 + 1e-9


def test_tasks_that_wait_for_each_other_in_ways_that_are_not_seen_go_on():
    clock = VirtualClock()

    async def main():
        has_run = asyncio.Event()
        async with TaskQueue(clock=clock, budget={"calls": 100}) as queue:
            await asyncio.gather(queue.add_async(has_run.wait), queue.add_async(has_run.set))

    clock.run(main())
    assert clock.now() == pytest.approx(60)


def test_a_batch_is_no_costlier_than_the_budget():
    calls = []
    with TaskQueue(budget={"usd": 2}) as queue, pytest.raises(BudgetSpent):
        for _, task in queue.options(cost={"usd": 0.25}).stream(calls.append, range(100), batch=500):
            task.exception()
    assert calls == [list(range(8))]


def test_the_good_results_of_a_batch_are_stored_although_a_later_call_was_refused(tmp_path):
    api = Models()

    async def job(queue, client):
        async def work(items):
            return [(await asyncio.gather(ask_for(item), return_exceptions=True))[0] for item in items]

        async def ask_for(item):
            return (await call(client, f"item {item}")).status_code

        with suppress(BudgetSpent):
            async for _, task in queue.stream_async(
                work, range(10), batch=10, journal=tmp_path / "db", version=1
            ):
                task.exception()

    for _ in range(2):
        run_attached(job, answering(api), budget={"calls": 5})
    assert api.prompts == [f"item {number}" for number in range(10)]


@pytest.mark.parametrize("failing", [25, 80])
def test_tasks_that_fail_halfway_do_not_make_the_others_look_cheap(failing):
    def answer(at, request):
        return httpx.Response(200, json={"usage": {"prompt_tokens": 1, "completion_tokens": 1, "cost": 1}})

    async def job(queue, client):
        async def work(item):
            await call_router(client, "first")
            assert item >= failing
            await call_router(client, "second")

        with pytest.raises(BudgetSpent):
            async for _, task in queue.stream_async(work, range(80)):
                task.exception()
        return queue.stats().spent["usd"]

    spent, _ = run_attached(job, answer, budget={"usd": 60}, rate=None)
    assert 57 <= spent <= 63
