"""A budget holds, and an answer is paid for once, also where calls are wrapped, nested or cut off."""

import asyncio
import json
import time
from collections import Counter
from contextlib import suppress

import pytest

from taskqueue import BudgetSpent, GaveUp, Journal, TaskQueue, current, http_queue
from taskqueue.testing import VirtualClock
from tests.support.tasks import PATIENCE

httpx = pytest.importorskip("httpx")

URL = "https://models.example/v1/chat/completions"
TOKENS = 100  # Of each answer.


class Model:
    """A mock whose `seconds_for` gives the time that a prompt takes. Any other host is down."""

    def __init__(self, seconds_for=lambda prompt: 1):
        self.paid = Counter()
        self.is_down = False
        self.client = httpx.AsyncClient(transport=httpx.MockTransport(self._answer))
        self._seconds_for = seconds_for

    @property
    def billed(self):
        return TOKENS * self.paid.total()

    async def ask(self, prompt, url=URL):
        response = await self.client.post(url, json={"model": "small", "input": prompt})
        return response.raise_for_status().json()["text"]

    async def _answer(self, request):
        if self.is_down or request.url != URL:
            raise httpx.ConnectError("refused")
        prompt = json.loads(request.content)["input"]
        if isinstance(prompt, list) and "bad" in prompt:
            return httpx.Response(400, json={"error": {"message": "too long"}})
        self.paid[str(prompt)] += 1
        await asyncio.sleep(self._seconds_for(prompt))
        if prompt == "cut" and self.paid["cut"] < 3:
            return httpx.Response(200, headers={"content-type": "text/event-stream"}, content=cut_events())
        return httpx.Response(200, json={"text": prompt, "usage": {"total_tokens": TOKENS}})


async def cut_events():
    yield b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
    raise httpx.ReadError("reset")


def run(job, make_queue=http_queue, clock=None, **settings):
    """A second queue needs the same `clock`, or a slow write to its journal looks like a deadlock."""
    clock = clock or VirtualClock(patience=PATIENCE)

    async def main():
        async with make_queue(clock=clock, **settings) as queue:
            return await job(queue)

    return clock.run(main())


async def outcomes(queue, fn, items, **how):
    found = {}
    with suppress(BudgetSpent):
        async for item, task in queue.stream_async(fn, items, **how):
            found[item] = task.exception() or task.result()
    return found


def test_the_calls_of_a_wrapped_function_count_against_the_budget():
    model = Model()

    async def job(queue):
        ask = queue.wrap(model.ask)
        await outcomes(queue, lambda item: ask(item), range(200))
        return queue.stats().spent["tokens"]

    assert run(job, budget={"tokens": 1000}) == model.billed == 1000


def test_a_call_that_a_timeout_cuts_off_counts_as_an_average_one():
    model = Model(lambda prompt: 20 if prompt % 2 else 1)
    run(lambda queue: outcomes(queue, model.ask, range(200)), budget={"tokens": 5000}, timeout=10)
    assert model.billed == 5000


def test_calls_that_outlive_their_task_are_still_carried():
    model = Model()

    async def ask_often():
        for step in range(3):
            await model.ask(step)

    async def job(queue):
        others = []
        await queue.add_async(lambda: others.append(asyncio.ensure_future(ask_often())))
        await asyncio.gather(*others)
        return queue.stats().spent["tokens"]

    assert run(job) == model.billed == 3 * TOKENS


def test_tasks_that_add_follow_ups_before_they_pay_keep_to_the_budget():
    model = Model()

    async def job(queue):
        async def visit(node):
            for child in (2 * node, 2 * node + 1) if node < 200 else ():
                queue.add_async(visit, child).add_done_callback(lambda it: it.exception())
            await model.ask(node)

        await queue.add_async(visit, 1)

    run(job, concurrency=32, budget={"tokens": 1000})
    assert 1000 <= model.billed <= 1000 + TOKENS


@pytest.mark.parametrize("seconds", [30, 150, 600, 1800])
def test_slow_tasks_keep_to_the_budget(seconds):
    async def work(item):
        await asyncio.sleep(seconds)
        current().set_cost(usd=1)

    async def job(queue):
        await outcomes(queue, work, range(100))
        return queue.stats().spent["usd"]

    assert run(job, TaskQueue, concurrency=32, budget={"usd": 10}) == 10


def test_the_estimate_of_a_rejected_batch_is_not_spent():
    model = Model()
    texts = ["bad", *map(str, range(999))]

    def job(queue):
        return outcomes(queue.options(cost={"tokens": 10}), model.ask, texts, batch=1000)

    found = run(job, budget={"tokens": 15_000})
    assert [text for text in texts if found[text] != text] == ["bad"]


def test_a_result_is_not_stored_if_its_wrapped_call_was_refused(tmp_path):
    model = Model()

    def job(queue):
        ask = queue.wrap(model.ask)

        async def work(item):
            with suppress(BudgetSpent):
                return [await ask(step) for step in range(5)]

        return outcomes(queue, work, ["a"], journal=tmp_path / "job.db", version=1)

    assert run(job, budget={"tokens": 250}) == {"a": None}
    assert run(job) == {"a": [0, 1, 2, 3, 4]}
    assert model.billed == 5 * TOKENS


def test_a_result_is_not_stored_if_another_queue_has_refused_its_request(tmp_path, clock):
    model = Model()

    async def work(item):
        with suppress(BudgetSpent):
            return await model.ask(item)

    async def job(api):
        api.attach(model.client)
        async with TaskQueue(1, clock=clock) as queue:
            return await outcomes(queue, work, "abc", journal=tmp_path / "job.db", version=1)

    assert run(job, clock=clock, budget={"tokens": TOKENS}) == {"a": "a", "b": None, "c": None}
    assert run(job, clock=clock) == {"a": "a", "b": "b", "c": "c"}


def test_a_stream_that_the_server_breaks_rejects_no_earlier_answer(tmp_path):
    model = Model()

    async def work(item):
        await model.ask("first")
        async with model.client.stream("POST", URL, json={"model": "small", "input": "cut"}) as response:
            await response.aread()

    run(lambda queue: outcomes(queue, work, ["a"], journal=tmp_path / "job.db", version=1), rerun=True)
    assert model.paid == {"first": 1, "cut": 3}


def test_a_kept_reply_of_a_backup_makes_up_for_a_primary_that_is_down(tmp_path):
    model = Model()
    path = tmp_path / "job.db"

    async def work(item):
        try:
            return await model.ask(item, "https://down.example/v1/chat/completions")
        except httpx.HTTPError:
            return await model.ask(item)

    for version in (1, 2):
        how = {"journal": path, "version": version, "if_changed": "redo"}
        run(lambda queue, how=how: outcomes(queue, work, range(100), **how), concurrency=4, patience=2)
    assert (len(Journal(path)), model.paid.total()) == (100, 100)


def test_a_call_that_outlives_its_failed_task_does_not_keep_the_journal_open(tmp_path):
    model = Model()
    path = tmp_path / "job.db"

    async def ask_later(item):
        await asyncio.sleep(5)
        await model.ask(item)

    async def fail_if_first(item):
        assert item != "a"

    async def work(item):
        await asyncio.gather(fail_if_first(item), ask_later(item))

    run(lambda queue: outcomes(queue, work, "ab", journal=path, version=1))
    assert not path.with_name("job.db-wal").exists()  # SQLite removes its log when the file is closed.
    assert len(Journal(path)) == 1


def test_a_task_may_wait_for_a_follow_up_while_its_response_is_open():
    async def lines():
        yield b"one\n"

    client = httpx.AsyncClient(transport=httpx.MockTransport(lambda _: httpx.Response(200, content=lines())))

    async def job(queue):
        async def work():
            async with client.stream("GET", "https://list.example"):
                return await queue.add_async(asyncio.get_running_loop().time)

        return await queue.add_async(work)

    assert run(job, budget={"calls": 100}) < 1


def test_a_rejected_call_leaves_the_estimate_of_a_task_whose_next_call_is_paid_for():
    model = Model()

    async def work(item):
        with suppress(httpx.HTTPStatusError):
            await model.ask(["bad"])
        await model.ask(item)

    run(lambda queue: outcomes(queue.options(cost={"usd": 1}), work, range(100)), budget={"usd": 10})
    assert model.paid.total() == 10


def test_a_call_that_was_in_flight_does_not_make_up_for_one_that_the_budget_refused(tmp_path):
    model = Model(lambda prompt: 30 if prompt == "slow" else 1)

    async def chain():
        with suppress(BudgetSpent):
            return [await model.ask(step) for step in range(5)]

    def job(queue):
        def work(item):
            return asyncio.gather(chain(), model.ask("slow"))

        return outcomes(queue, work, ["a"], journal=tmp_path / "job.db", version=1)

    assert run(job, budget={"tokens": 250}) == {"a": [None, "slow"]}
    assert run(job) == {"a": [[0, 1, 2, 3, 4], "slow"]}


def test_a_kept_reply_does_not_make_up_for_an_outage_of_its_own_server(tmp_path):
    model = Model()

    def job_with(prompt):
        async def work(item):
            with suppress(httpx.HTTPError):
                await model.ask(prompt)
            return await model.ask("last")

        how = {"journal": tmp_path / "job.db", "version": prompt, "if_changed": "redo"}
        return lambda queue: outcomes(queue, work, range(20), **how)

    run(job_with("old"))
    model.is_down = True
    with suppress(GaveUp):
        run(job_with("new"), patience=2)
    model.is_down = False
    run(job_with("new"))
    assert model.paid == {"old": 20, "new": 20, "last": 20}


def test_a_backup_that_no_queue_carries_makes_up_for_a_primary_that_is_down(tmp_path, clock):
    primary = Model()
    primary.is_down = True
    backup = Model()

    async def work(item):
        try:
            return await primary.ask(item)
        except httpx.HTTPError:
            return await backup.ask(item)

    async def job(api):
        api.attach(primary.client)
        async with TaskQueue(20, clock=clock) as queue:
            await outcomes(queue, work, range(20), journal=tmp_path / "job.db", version=1)

    run(job, clock=clock, patience=2)
    assert len(Journal(tmp_path / "job.db")) == 20


def test_a_reply_that_the_users_rule_calls_a_refusal_is_not_kept(tmp_path):
    replies = iter([{"busy": True}, {"text": "hello"}])
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json=next(replies)))
    client = httpx.AsyncClient(transport=transport)

    async def work(item):
        return (await client.post(URL, json={"model": "small"})).json()

    def job(queue):
        return outcomes(queue, work, ["a"], journal=tmp_path / "job.db", replay=True)

    def is_busy(reply):
        return isinstance(reply, httpx.Response) and "busy" in reply.json()

    assert run(job, throttled=is_busy) == run(job, throttled=is_busy) == {"a": {"text": "hello"}}


@pytest.mark.parametrize(("ended", "calls"), [([0], 2), ([0, 1], 1)])
def test_a_stream_of_googles_is_whole_once_all_its_candidates_have_ended(tmp_path, ended, calls):
    sent = []

    async def events():
        for candidate in [{"index": 1}, *({"index": index, "finishReason": "STOP"} for index in ended)]:
            yield f"data: {json.dumps({'candidates': [candidate]})}\n\n".encode()
        raise httpx.ReadError("reset")

    def answer(request):
        sent.append(request)
        return httpx.Response(200, headers={"content-type": "text/event-stream"}, content=events())

    async def work(item):
        url = "https://models.example/v1beta/models/small:streamGenerateContent"
        client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
        with suppress(httpx.ReadError):
            async with client.stream("POST", url, json={"contents": item}) as response:
                await response.aread()

    for _ in range(2):
        run(lambda queue: outcomes(queue, work, ["a"], journal=tmp_path / "job.db", replay=True))
    assert len(sent) == calls


@pytest.mark.parametrize("batch", [None, 2])
def test_the_calls_of_a_stream_inside_a_task_are_kept_under_that_tasks_item(tmp_path, batch):
    model = Model()

    async def job(queue):
        async def ask_in_parts(item):
            return await outcomes(queue, model.ask, item, batch=batch)

        return await outcomes(queue, ask_in_parts, ["abcd"], journal=tmp_path / "job.db", replay=True)

    assert run(job) == run(job) == {"abcd": {it: it for it in "abcd"}}
    assert set(model.paid.values()) == {1}


def test_a_loop_that_was_just_left_is_not_blocked_by_reading_its_journal(tmp_path):
    model = Model(lambda prompt: 100 if prompt == "slow" else 1)

    async def job(queue):
        async for _ in queue.stream_async(
            model.ask, ["slow", "quick"], journal=tmp_path / "job.db", version=1
        ):
            break
        began = time.monotonic()
        return len(Journal(tmp_path / "job.db")), time.monotonic() - began < PATIENCE

    assert run(job) == (1, True)


@pytest.mark.parametrize("paying_every", [2, 5])
def test_rows_that_need_no_model_do_not_make_a_budget_give_up(paying_every):
    model = Model()

    async def work(number):
        return number % paying_every or await model.ask(number)

    assert len(run(lambda queue: outcomes(queue, work, range(1000)), budget={"tokens": 10**9})) == 1000


class FailingModel(Model):
    def __init__(self, status, fails):
        super().__init__()
        self.last_answer_at = 0
        self._status = status
        self._fails = fails

    async def _answer(self, request):
        if self._fails(json.loads(request.content)["input"]):
            return httpx.Response(self._status)
        self.last_answer_at = asyncio.get_running_loop().time()
        return await super()._answer(request)


@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize("bad", [range(1), range(1, 5), range(30)])
@pytest.mark.parametrize("unit", ["tokens", "calls"])
def test_bad_items_at_the_front_keep_no_others_waiting_under_a_budget(status, bad, unit):
    model = FailingModel(status, bad.__contains__)
    run(lambda queue: outcomes(queue, model.ask, range(200)), budget={unit: 10**9})
    assert len(model.paid) == 200 - len(bad)
    assert model.last_answer_at < 60


@pytest.mark.parametrize("affordable", [1, 3, 10, 40])
@pytest.mark.parametrize("calls", [1, 3])
def test_the_tasks_that_have_gathered_in_an_outage_keep_to_the_budget(affordable, calls):
    model = FailingModel(503, lambda _: asyncio.get_running_loop().time() < 100)

    async def work(number):
        for _ in range(calls):
            await model.ask(number)

    cost = calls * TOKENS
    run(lambda queue: outcomes(queue, work, range(200)), budget={"tokens": affordable * cost})
    assert model.billed == pytest.approx(affordable * cost, rel=0.05, abs=cost)


@pytest.mark.parametrize(("status", "paid"), [(500, 1), (404, 2)])
def test_an_own_error_after_a_servers_trouble_rejects_no_answer(tmp_path, status, paid):
    model = Model()
    sink = httpx.AsyncClient(transport=httpx.MockTransport(lambda _: httpx.Response(status)))

    async def work(item):
        response = await sink.post("https://sink.example", content=await model.ask(item))
        raise RuntimeError(f"the upload got {response.status_code}")

    for _ in range(2):
        run(lambda queue: outcomes(queue, work, ["a"], journal=tmp_path / "job.db", version=1))
    assert model.paid == {"a": paid}


@pytest.mark.parametrize("path", ["images/generations", "audio/transcriptions", "responses"])
def test_an_sdks_other_calls_of_models_are_counted_but_not_kept(tmp_path, path):
    reply = {"usage": {"input_tokens": 60, "output_tokens": 40}}
    client = httpx.AsyncClient(transport=httpx.MockTransport(lambda _: httpx.Response(200, json=reply)))

    async def work(item):
        await client.post(
            f"https://models.example/v1/{path}", json={}, headers={"x-stainless-lang": "python"}
        )

    async def job(queue):
        await outcomes(queue, work, ["a"], journal=tmp_path / "job.db", replay=True)
        return queue.stats().spent["tokens"]

    assert run(job) == run(job) == 100


def test_a_task_that_has_paid_keeps_its_reserve_through_an_outage():
    model = FailingModel(503, lambda prompt: prompt == "second" and asyncio.get_running_loop().time() < 100)

    async def work(number):
        await model.ask(number)
        return await model.ask("second")

    found = run(lambda queue: outcomes(queue, work, range(200)), budget={"tokens": 40 * TOKENS})
    assert list(found.values()).count("second") == 20


def test_tasks_that_gather_calls_in_an_outage_keep_to_the_budget():
    model = FailingModel(503, lambda _: asyncio.get_running_loop().time() < 400)

    async def work(number):
        await asyncio.gather(model.ask(number), model.ask(number))

    run(lambda queue: outcomes(queue, work, range(200)), budget={"tokens": 10 * TOKENS})
    assert model.billed == 10 * TOKENS


def test_a_retry_waits_only_a_moment_for_a_task_that_needs_its_lock():
    model = FailingModel(503, lambda _: asyncio.get_running_loop().time() < 0.1)

    async def job(queue):
        async def work(number):
            async with lock:
                await model.ask(number)

        lock = asyncio.Lock()
        await outcomes(queue, work, range(3))

    run(job, budget={"tokens": 10**9})
    assert len(model.paid) == 3 and model.last_answer_at < 10


def test_a_budget_gives_up_on_uncounted_follow_ups_of_a_task_that_goes_on():
    ran = []

    async def job(queue):
        async def driver():
            for number in range(500):
                await queue.add_async(ran.append, number)

        with pytest.raises(GaveUp, match="cannot be kept"):
            await queue.add_async(driver)

    run(job, budget={"tokens": 1000})
    assert len(ran) == 20


def test_free_follow_ups_do_not_make_a_budget_give_up_while_their_task_pays():
    model = Model()

    async def job(queue):
        async def work(item):
            answer = await model.ask(item)
            for _ in range(30):
                await queue.add_async(asyncio.sleep, 0)
            return answer

        return await outcomes(queue, work, "abc")

    assert run(job, budget={"tokens": 100 * TOKENS}) == {item: item for item in "abc"}
