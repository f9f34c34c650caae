"""Which calls a journal keeps, and which requests get them."""

import asyncio
import gc
import json
import logging
import pickle
import random
import sqlite3
import threading
from contextlib import closing, suppress
from itertools import islice

import pytest

from taskqueue import Backoff, GaveUp, Journal, Retry, TaskQueue, current, http_queue
from tests.support.models import EVENTS, JSON, WAYS, Models, aws_chunks, request_for

httpx = pytest.importorskip("httpx")


class Job:
    """Its functions are compared by `version`, as they name the mock and all that it counts."""

    def __init__(self, path):
        self.path = path
        self.api = Models()
        self.client = httpx.Client(
            transport=httpx.MockTransport(self._handle), base_url="https://api.example"
        )

    def _handle(self, request):
        status, body, headers = self.api.answer(request.url.raw_path.decode(), request.content)
        pieces = (body[start : start + 10] for start in range(0, len(body), 10))
        return httpx.Response(status, headers={name: str(it) for name, it in headers.items()}, content=pieces)

    def ask(self, prompt, way="chat", **options):
        path, body = request_for(way, prompt)
        return self.client.post(path, content=body, **options).raise_for_status().content

    def run(self, fn, items=("item",), retry=0, **options):
        """Gives each item's result or error, and the prompts that were paid for."""
        before = len(self.api.prompts)
        with http_queue(1, rate=None, retry=retry) as queue:
            stream = queue.stream(fn, items, journal=self.path, ordered=True, **{"version": 1} | options)
            results = [task.exception() or task.result() for _, task in stream]
        return results, self.api.prompts[before:]

    def replay(self, fn, items=("item",), **options):
        return self.run(fn, items, replay=True, **options)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "job.db")


@pytest.mark.parametrize("way", WAYS)
def test_the_replies_of_each_service_are_kept(job, way):
    results, paid = job.replay(lambda item: job.ask(item, way))
    assert paid == ["item"]
    assert job.replay(lambda item: job.ask(item, way)) == (results, [])


@pytest.mark.parametrize("way", WAYS)
def test_a_reply_that_the_server_ends_early_is_not_kept(job, way):
    status, body, headers = Models().answer(*request_for(way, "item"))
    job.api.before = lambda prompt: (status, body[: min(100, len(body) - 3)], headers)
    job.replay(lambda item: job.ask(item, way))
    job.api.before = lambda prompt: None
    assert job.replay(lambda item: job.ask(item, way))[1] == ["item"]


@pytest.mark.parametrize(
    ("events", "is_cut"),
    [
        ([{"choices": [{"delta": {"content": "Hal"}}]}], True),
        ([{"candidates": [{"content": {}}]}], True),
        ([{"type": "message_start"}, {"type": "content_block_delta", "delta": {"text": "Hal"}}], True),
        ([{"type": "response.created"}], True),
        ([{"choices": [{"finish_reason": "stop"}]}], False),
        ([{"choices": [{"delta": {}}]}, {"done": True}], False),
        ([{"type": "of an unknown service", "delta": {"text": "Hello"}}], False),
        ([{"text": "Hello from an unknown service", "done": False}], False),
    ],
)
def test_half_an_answer_is_no_result(job, events, is_cut):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    job.api.before = lambda prompt: (200, body, EVENTS)
    [result], _ = job.run(job.ask)
    assert (isinstance(result, httpx.ReadError), len(Journal(job.path))) == (is_cut, not is_cut)


@pytest.mark.parametrize("way", ["ollama, streamed", "converse, streamed"])
def test_half_an_answer_in_a_format_of_its_own_is_no_result(job, way):
    status, body, headers = Models().answer(*request_for(way, "item"))
    first_ends = body.index(b"\n") + 1 if "ollama" in way else int.from_bytes(body[:4], "big")
    job.api.before = lambda prompt: (status, body[:first_ends], headers)
    [result], _ = job.run(lambda item: job.ask(item, way))
    assert isinstance(result, httpx.ReadError) and len(Journal(job.path)) == 0


@pytest.mark.parametrize("is_cut", [True, False], ids=["cut", "whole"])
@pytest.mark.parametrize(
    ("first", "last"),
    [
        ({"role": "assistant", "p": "abc"}, {"stopReason": "end_turn", "p": "ab"}),
        ({"messageStart": {"role": "assistant"}}, {"messageStop": {"stopReason": "end_turn"}}),
        ({"generation": "Hal", "stop_reason": None}, {"generation": "f", "stop_reason": "stop"}),
        ({"outputText": "Hal", "completionReason": None}, {"outputText": "f", "completionReason": "FINISH"}),
    ],
    ids=["Converse", "Nova", "Llama", "Titan"],
)
def test_half_an_answer_through_bedrock_is_no_result(job, first, last, is_cut):
    events = [first] if is_cut else [first, last]
    job.api.before = lambda prompt: (200, *aws_chunks(*events))
    [result], _ = job.run(lambda item: job.ask(item, "invoke, streamed"))
    assert (isinstance(result, httpx.ReadError), len(Journal(job.path))) == (is_cut, not is_cut)


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b'{"error": {"message": "No"}}', JSON),
        (b'{"choices": [{"finish_reason": "error", "message": {"content": "Hal"}}]}', JSON),
        (b'{"status": "failed", "output": [1]}', JSON),
        (b'data: {"choices": [1]}\n\ndata: {"error": {"message": "No"}}\n\ndata: [DONE]\n\n', EVENTS),
    ],
)
def test_a_reply_that_holds_an_error_is_not_kept(job, body, headers):
    job.api.before = lambda prompt: (200, body, headers)
    job.replay(job.ask)
    job.api.before = lambda prompt: None
    assert job.replay(job.ask)[1] == ["item"]


@pytest.mark.parametrize(("last_line", "paid_again"), [("data: [DONE]", []), ("data: {", ["item"])])
@pytest.mark.parametrize("is_closed", [False, True])
def test_a_stream_is_whole_at_its_final_event(job, last_line, paid_again, is_closed):
    left_open = []

    def read_some(item):
        path, body = request_for("chat, streamed", item)
        response = job.client.send(job.client.build_request("POST", path, content=body), stream=True)
        lines = response.iter_lines()
        left_open.append(lines)
        next(line for line in lines if line.startswith(last_line))
        next(lines)
        if is_closed:
            response.close()

    with http_queue() as queue:
        for _ in range(2):
            assert not any(
                task.exception()
                for _, task in queue.stream(read_some, ["item"], journal=job.path, replay=True)
            )
        left_open.clear()
        queue.abort()
    assert job.api.prompts == ["item", *paid_again]


LAST_CHOICE = {
    "chat, streamed": '"finish_reason": "stop"',
    "anthropic, streamed": '"stop_reason": "end_turn"',
}


def reader_up_to(job, way, mark):
    def read(item):
        path, body = request_for(way, item)
        with job.client.stream("POST", path, content=body) as response:
            return next(line for line in response.iter_lines() if mark in line)

    return read


@pytest.mark.parametrize("way", LAST_CHOICE)
def test_a_stream_is_kept_if_its_reader_leaves_once_the_choices_have_ended(job, way):
    read = reader_up_to(job, way, LAST_CHOICE[way])
    results, paid = job.replay(read)
    assert paid == ["item"] and LAST_CHOICE[way] in results[0]
    assert job.replay(read) == (results, [])


def test_it_is_not_kept_if_another_choice_goes_on(job):
    choices = [{"index": 1, "finish_reason": None}, {"index": 0, "finish_reason": "stop"}, {"index": 1}]
    events = "".join(f"data: {json.dumps({'choices': [it]})}\n\n" for it in choices)
    job.api.before = lambda prompt: (200, events.encode(), EVENTS)
    read = reader_up_to(job, "chat, streamed", "stop")
    job.replay(read)
    job.api.before = lambda prompt: None
    assert job.replay(read)[1] == ["item"]


@pytest.mark.parametrize(
    "asked",
    [
        {"n": 2},
        {"prompt": ["a", "b"]},
        {"prompt": [1, 2], "n": 2},
        {"generationConfig": {"candidateCount": 2}},
    ],
)
@pytest.mark.parametrize(("choices_read", "sends"), [(1, 2), (2, 1)])
def test_it_is_kept_only_once_all_the_choices_that_were_asked_for_have_come(job, asked, choices_read, sends):
    field = "candidates" if "generationConfig" in asked else "choices"
    sent = []

    def events():
        sent.append(1)
        for index in range(2):
            yield f"data: {json.dumps({field: [{'index': index, 'finish_reason': 'stop'}]})}\n\n".encode()

    def read(item):
        with client.stream("POST", "/v1/completions", json={"model": "small"} | asked) as response:
            return len(list(islice(filter(None, response.iter_lines()), choices_read)))

    transport = httpx.MockTransport(lambda _: httpx.Response(200, headers=EVENTS, content=events()))
    client = httpx.Client(transport=transport, base_url="https://api.example")
    assert job.replay(read)[0] == job.replay(read)[0] == [choices_read]
    assert len(sent) == sends


def test_it_is_not_kept_if_its_reader_is_cancelled_while_it_waits_for_the_usage(job):
    delays = [60, 0]

    async def events():
        yield b'data: {"choices": [{"finish_reason": "stop"}]}\n\n'
        await asyncio.sleep(delays.pop(0))
        yield b'data: {"usage": {"prompt_tokens": 1}}\n\ndata: [DONE]\n\n'

    async def read(item):
        path, body = request_for("chat, streamed", item)
        async with client.stream("POST", path, content=body) as response:
            with suppress(asyncio.TimeoutError):
                return b"usage" in await asyncio.wait_for(response.aread(), 0.5)

    transport = httpx.MockTransport(lambda _: httpx.Response(200, headers=EVENTS, content=events()))
    client = httpx.AsyncClient(transport=transport, base_url="https://api.example")
    assert (job.replay(read)[0], job.replay(read)[0]) == ([None], [True])


def test_it_is_not_kept_if_it_breaks_there(job):
    sent = []

    def events():
        sent.append(1)
        yield b'data: {"choices": [{"finish_reason": "stop"}]}\n\n'
        raise httpx.ReadError("reset")

    def read(item):
        with suppress(httpx.ReadError):
            reader_up_to(job, "chat, streamed", "[DONE]")(item)

    transport = httpx.MockTransport(lambda _: httpx.Response(200, headers=EVENTS, content=events()))
    job.client = httpx.Client(transport=transport, base_url="https://api.example")
    job.replay(read)
    job.replay(read)
    assert len(sent) == 2


def test_a_stream_that_is_left_before_its_usage_does_not_make_a_budget_give_up(job):
    read = reader_up_to(job, "chat, streamed", LAST_CHOICE["chat, streamed"])
    with http_queue(rate=None, budget={"tokens": 10_000}) as queue:
        tasks = [task for _, task in queue.stream(read, "abc", journal=job.path, replay=True)]
    assert [task.exception() for task in tasks] == [None] * 3


def test_a_stream_is_kept_if_an_sdks_reader_leaves_without_closing_it(job):
    openai = pytest.importorskip("openai")

    def read(item):
        messages = [{"role": "user", "content": item}]
        for chunk in llm.chat.completions.create(model="small", messages=messages, stream=True):
            if chunk.choices[0].finish_reason:
                return chunk.choices[0].finish_reason

    llm = openai.OpenAI(api_key="dummy", base_url="http://127.0.0.1:1/v1", http_client=job.client)
    gc.disable()  # The SDK's stream refers to itself, so a collection would close it.
    try:
        with http_queue(rate=None) as queue:
            for _ in range(2):
                stream = queue.stream(read, ["item"], journal=job.path, replay=True, version=1)
                assert [task.result() for _, task in stream] == ["stop"]
            queue.abort()
    finally:
        gc.enable()
    assert job.api.prompts == ["item"]


def test_other_requests_are_not_kept(job):
    def ask(item):
        job.client.post(
            "/v1/responses", json={"model": "small", "input": "in the background", "background": True}
        )
        job.client.put("/v1/chat/completions", json={"model": "small", "prompt": "put"})

    assert job.replay(ask)[1] == job.replay(ask)[1] == ["in the background", "put"]


@pytest.mark.parametrize(
    ("header", "paid"),
    [
        *((it, []) for it in ["Authorization", "X-Api-Key", "Cookie", "User-Agent", "Accept-Encoding"]),
        *(
            (it, [])
            for it in ["Idempotency-Key", "X-Stainless-Os", "X-Amz-Date", "traceparent", "X-Request-Id"]
        ),
        ("anthropic-beta", ["item"]),
    ],
)
def test_which_headers_make_another_request(job, header, paid):
    job.replay(lambda item: job.ask(item, headers={header: "first-value"}))
    assert job.replay(lambda item: job.ask(item, headers={header: "other"}))[1] == paid
    assert b"first-value" not in job.path.read_bytes()


@pytest.mark.parametrize(("parameter", "paid"), [("key", []), ("api-version", ["item"])])
def test_which_parameters_do(job, parameter, paid):
    job.replay(lambda item: job.ask(item, params={parameter: "1"}))
    assert job.replay(lambda item: job.ask(item, params={parameter: "2"}))[1] == paid


def test_samples_stay_independent(job):
    def sample(count):
        return lambda item: [job.ask("same") for _ in range(count)]

    first, _ = job.replay(sample(2), ["a", "a", "b"])
    second, paid = job.replay(sample(3), ["a", "a", "b"])
    assert [it[:2] for it in second] == first
    assert (len({reply for it in second for reply in it}), len(paid)) == (9, 3)


def test_a_request_that_its_caller_retried_is_found(job):
    def ask_twice(item):
        try:
            return job.ask(item)
        except httpx.HTTPStatusError:
            return job.ask(item)

    failures = iter([(400, b"", {})])
    job.api.before = lambda prompt: next(failures, None)
    assert job.replay(ask_twice)[1] == ["item"]
    assert job.replay(ask_twice)[1] == []


def rejecting(job):
    def ask(item):
        for step in ("one", "two", "three"):
            job.ask(step)
        raise ValueError("this answer will not do")

    return ask


def test_a_failure_rejects_the_last_answer_and_a_second_all_of_them(job):
    paid = [job.run(rejecting(job))[1] for _ in range(3)]
    assert paid == [["one", "two", "three"], ["three"], ["one", "two", "three"]]


def test_so_it_is_for_a_retry(job):
    retry = Retry(2, on=ValueError, backoff=Backoff.fixed(0))
    assert job.run(rejecting(job), retry=retry)[1] == ["one", "two", "three", "three", "one", "two", "three"]


def test_a_function_that_has_changed_gets_the_rejected_answers(job):
    job.run(rejecting(job))
    job.run(rejecting(job))
    assert job.run(rejecting(job), version=2)[1] == []


def test_to_meet_spent_credit_is_not_to_reject_an_answer(job):
    no_credit = 429, b'{"error": {"code": "insufficient_quota"}}', JSON
    job.api.before = lambda prompt: no_credit if prompt == "two" else None

    def ask(item):
        return [job.ask(step) for step in ("one", "two")]

    for _ in range(3):
        with suppress(GaveUp):
            job.run(ask)
    job.api.before = lambda prompt: None
    job.run(ask)
    assert job.api.prompts == ["one", "two"]


def test_a_reply_that_arrives_after_the_loop_was_left_is_kept(job):
    in_flight = threading.Event()
    has_left = threading.Event()

    def hold(prompt):
        if prompt == "slow":
            in_flight.set()
            current().signal.wait(20)
            has_left.wait(20)
        else:
            in_flight.wait(20)

    job.api.before = hold
    with http_queue(2) as queue:
        for _ in queue.stream(job.ask, ["quick", "slow"], journal=job.path, version=1):
            break
        has_left.set()
    results, paid = job.run(job.ask, ["quick", "slow"])
    assert (len(results), paid, sorted(job.api.prompts)) == (2, [], ["quick", "slow"])


def test_the_calls_of_what_a_task_starts_are_kept_too(job):
    async def fan_out(item):
        return await asyncio.gather(*(asyncio.to_thread(job.ask, step) for step in "abc"))

    results, _ = job.replay(fan_out)
    assert job.replay(fan_out) == (results, [])


def test_with_a_codec_calls_are_kept_only_under_replay(job):
    job.run(lambda item: len(job.ask(item)), codec=pickle)
    assert b"item #" not in job.path.read_bytes()
    assert [job.replay(job.ask, codec=pickle)[1] for _ in range(2)] == [["item"], []]


def test_replay_runs_the_function_again_whatever_it_returns(job, caplog):
    job.run(job.ask)
    caplog.set_level(logging.INFO, "taskqueue")
    (result,), paid = job.replay(lambda item: iter([job.ask(item)]), version=2)
    assert (b"item #1" in next(result), paid) == (True, [])
    assert "1 call(s) came from the journal" in caplog.text


def test_a_replay_waits_for_no_rate(job):
    job.replay(job.ask, "ab")
    with http_queue(rate="1/day", deadline=10) as queue:
        stream = queue.stream(job.ask, "ab", journal=job.path, replay=True)
        assert [task.exception() for _, task in stream] == [None, None]


def test_replay_needs_an_http_queue(job):
    with TaskQueue() as queue, pytest.raises(TypeError, match="needs an http_queue"):
        queue.stream(str, [], journal=job.path, replay=True)


def test_replay_warns_once_if_there_is_nothing_to_keep(job, logged):
    job.replay(str, range(100))
    assert ["no call that the journal" in it for it in logged()] == [True]


def test_requests_that_never_match_are_warned_of(job, logged):
    for run in "ab":
        job.replay(lambda item, run=run: job.ask(f"{item} {run}"), range(150))
    assert ["100 items have matched none" in it for it in logged()] == [True]


def test_an_item_that_is_forgotten_is_asked_again(job):
    job.run(job.ask, "abc")
    Journal(job.path).forget(["b"])
    assert job.run(job.ask, "abc")[1] == ["b"]


@pytest.mark.parametrize("seed", range(30))
def test_a_damaged_call_is_an_error_or_a_fresh_call_and_never_a_wrong_reply(job, seed):
    draw = random.Random(seed)
    items = [f"item {number}" for number in range(20)]
    first, _ = job.replay(job.ask, items)
    if seed % 2:
        content = bytearray(job.path.read_bytes())
        start = content.index(b"item ") - 300
        for _ in range(draw.randint(1, 5)):
            content[draw.randrange(start, len(content))] ^= 1 << draw.randrange(8)
        job.path.write_bytes(content)
    else:
        column = draw.choice(["item", "request", "headers", "body"])
        with closing(sqlite3.connect(job.path)) as db, db:
            db.execute(
                f"UPDATE OR REPLACE calls SET {column} = (SELECT {column} FROM calls WHERE rowid = 1) || ' '"
            )
    try:
        second, paid = job.replay(job.ask, items)
    except ValueError as error:
        assert "damaged" in str(error)
        return
    for item, old, new in zip(items, first, second, strict=True):
        assert new == old or (
            item in paid and json.loads(new)["choices"][0]["message"]["content"].startswith(item)
        )


def test_under_replay_data_that_differs_in_every_run_does_not_bring_a_rejected_answer_back(job):
    def ask_in(run):
        return lambda item: int(job.ask(item)) + run

    assert [job.replay(ask_in(run), version=None)[1] for run in range(2)] == [["item"], ["item"]]


def test_a_zipped_stream_is_whole_before_its_trailer(job):
    openai = pytest.importorskip("openai")
    api = Models(is_zipped=True)
    library = pytest.importorskip("httpx2")

    def answer(request):
        status, body, headers = api.answer(request.url.path, request.content)
        return library.Response(status, headers=headers, content=iter([body[:-8], body[-8:]]))

    def read(item):
        messages = [{"role": "user", "content": item}]
        return len(list(llm.chat.completions.create(model="small", messages=messages, stream=True)))

    client = library.Client(transport=library.MockTransport(answer))
    llm = openai.OpenAI(api_key="dummy", base_url="http://127.0.0.1:1/v1", http_client=client)
    assert job.replay(read)[0] == job.replay(read)[0] == [2]
    assert api.prompts == ["item"]


def test_a_reader_that_leaves_before_bedrocks_usage_does_not_make_a_budget_give_up():
    path, request = request_for("converse, streamed", "item")
    _, body, headers = Models().answer(path, request)
    last_event = (
        body.rindex(b":event-type") - 13
    )  # An event begins with three numbers and this name's length.

    def answer(_):
        return httpx.Response(200, headers=headers, content=iter([body[:last_event], body[last_event:]]))

    def read(_):
        with client.stream("POST", f"https://api.example{path}", content=request) as response:
            return b"end_turn" in next(response.iter_bytes())

    client = httpx.Client(transport=httpx.MockTransport(answer))
    with http_queue(rate=None, budget={"tokens": 10_000}) as queue:
        assert [task.result() for _, task in queue.stream(read, "abc")] == [True] * 3
