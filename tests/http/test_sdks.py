"""The real openai and anthropic clients, against loopback servers."""

import asyncio
import itertools
import json
import os

import pytest

from taskqueue import Backoff, GaveUp, QueueClosed, Retry, http_queue
from tests.support.llm import MockLlm, ask, ask_async, client_of, create

from .clients import PATIENCE
from .server import CUT, DROP, Answer

QUICKLY = {"rate": None, "retry": Retry(3, backoff=Backoff.fixed(0))}


@pytest.fixture(params=["openai", "anthropic"])
def sdk(request, monkeypatch):
    sdk = pytest.importorskip(request.param)
    monkeypatch.setitem(os.environ, "no_proxy", "127.0.0.1")
    monkeypatch.setattr(sdk._base_client.BaseClient, "_calculate_retry_timeout", lambda *_, **__: 0.0)
    return sdk


@pytest.fixture(params=["sync client", "async client", "sync host", "async host"])
def run(request, sdk):
    """Makes one call as a task, with its client or host attached. Gives the task and the queue's stats."""
    is_async = request.param.startswith("async")

    async def main(url, settings, options):
        llm = client_of(sdk, url, asynchronous=is_async, **options)
        async with http_queue(**QUICKLY | settings) as queue:
            target = url if request.param.endswith("host") else llm
            assert queue.attach(target) is target
            task = queue.add(create, llm, "Hello")
        await llm.close() if is_async else llm.close()
        return task, queue.stats()

    return lambda url, settings={}, **options: asyncio.run(main(url, settings, options))


@pytest.mark.parametrize("status", [429, 500, 529])
def test_a_post_is_as_repeatable_as_the_sdk_treats_it(run, server, status):
    endpoint = server.script(status, status, status, Answer(200, body=b'{"id": "reply"}'))
    assert run(endpoint.url)[0].result().id == "reply"
    assert endpoint.bodies == [endpoint.bodies[0]] * 4


@pytest.mark.parametrize("status", [429, 500])
def test_retries_do_not_multiply(run, sdk, server, status):
    endpoint = server.script(status)
    task, _ = run(endpoint.url)
    assert isinstance(task.exception(), sdk.APIStatusError) and task.exception().status_code == status
    assert (endpoint.hits, task.attempts) == (4, 1)


def test_nor_do_they_for_a_server_that_is_not_there(run, sdk, refusing_url):
    task, stats = run(refusing_url)
    assert isinstance(task.exception(), sdk.APIConnectionError)
    assert (stats.started, stats.requests.started, task.attempts) == (1, 4, 1)


@pytest.mark.parametrize(("step", "idempotent"), [(DROP, None), (DROP, True), (CUT, None)])
@pytest.mark.parametrize("max_retries", [0, 2])
def test_what_may_be_paid_for_is_resent_as_often_as_the_sdk_allows(
    run, sdk, server, step, idempotent, max_retries
):
    endpoint = server.script(step)
    task, _ = run(endpoint.url, {"idempotent": idempotent}, max_retries=max_retries)
    assert isinstance(task.exception(), sdk.APIConnectionError)
    assert endpoint.hits == 1 + max_retries


@pytest.mark.parametrize("step", [500, DROP, CUT])
def test_idempotent_false_holds_for_the_sdk_too(run, server, step):
    endpoint = server.script(step)
    assert run(endpoint.url, {"idempotent": False})[0].exception() is not None
    assert endpoint.hits == 1


def test_a_failure_is_not_held_against_the_next_call(sdk, server, refusing_url):
    endpoint = server.script(DROP, Answer(200, body=b'{"id": "reply"}'))
    with http_queue(**QUICKLY) as queue, queue.attach(client_of(sdk, endpoint.url)) as llm:
        with pytest.raises(sdk.APIConnectionError):
            create(llm.with_options(base_url=refusing_url), "Hello")
        assert create(llm, "Hello").id == "reply"


def test_giving_up_on_a_host_reaches_the_caller_with_its_reason(sdk):
    with MockLlm(credit=0).serving() as api, client_of(sdk, api.url) as llm, http_queue() as queue:
        queue.attach(api.url)
        with pytest.raises(sdk.APIStatusError):
            ask(llm, "Hello")
        with pytest.raises(GaveUp, match="credit"):
            ask(llm, "Hello")
    assert api.counts["calls"] == 1


def test_the_queues_own_errors_reach_the_caller(sdk):
    with MockLlm(credit=0).serving() as api, client_of(sdk, api.url) as llm:
        with http_queue() as queue:
            with pytest.raises(sdk.APIStatusError):
                ask(queue.attach(llm), "Hello")
            with pytest.raises(GaveUp, match="credit"):
                ask(llm, "Hello")
        with pytest.raises(QueueClosed):
            ask(llm, "Hello")
    assert api.counts["calls"] == 1


def test_each_model_has_its_own_limits(sdk):
    with MockLlm({"big": (1, 10_000)}, period=600).serving() as api, client_of(sdk, api.url) as llm:
        queue = http_queue()
        assert ask(queue.attach(llm), "Hello", model="big") == "Hello"
        held = queue.add(ask, llm, "Hello", model="big")
        assert queue.add(ask, llm, "Hello", model="small").result(PATIENCE) == "Hello"
        assert queue.stats(key=(api.url.removeprefix("http://"), "small")).succeeded == 1
        assert not held.done()
        queue.abort()
        queue.shutdown()


@pytest.mark.parametrize("max_retries", [0, 2])
def test_a_stream_that_breaks_off_inside_a_task_is_paid_for_once(sdk, server, max_retries):
    endpoint = server.script(CUT)
    with client_of(sdk, endpoint.url, max_retries=max_retries) as llm, http_queue(**QUICKLY) as queue:
        task = queue.add(ask, queue.attach(llm), "Hi", stream=True)
    assert task.exception() is not None
    assert endpoint.hits == 1


def test_the_log_says_once_that_rerun_would_retry_a_stream_that_breaks_off(sdk, logged):
    with (
        MockLlm(overloads=2).serving() as api,
        client_of(sdk, api.url) as llm,
        http_queue(**QUICKLY) as queue,
    ):
        assert all(queue.add(ask, llm, "Hi", stream=True).exception(PATIENCE) for _ in range(2))
    (message,) = logged()
    assert "rerun=True" in message


@pytest.mark.parametrize("is_attached", [False, True])
def test_with_rerun_an_overload_event_inside_a_stream_is_retried(sdk, is_attached):
    async def main(url):
        async with client_of(sdk, url, asynchronous=True) as llm, http_queue(rerun=True, **QUICKLY) as queue:
            return await queue.add_async(
                ask_async, queue.attach(llm) if is_attached else llm, "Hi", stream=True
            )

    with MockLlm(overloads=2).serving() as api:
        assert asyncio.run(main(api.url)) == "Hi"
    assert api.counts["calls"] == 3


@pytest.mark.parametrize("is_attached", [False, True])
def test_spent_credit_stops_a_long_stream_within_one_round(sdk, is_attached):
    served, items = 0, itertools.islice(itertools.count(), 50_000)
    with (
        MockLlm(credit=20).serving() as api,
        client_of(sdk, api.url) as llm,
        http_queue(8, rate=None) as queue,
    ):
        if is_attached:
            queue.attach(llm)
        else:
            llm.max_retries = 0
        with pytest.raises(GaveUp, match="credit"):
            for _, task in queue.stream(lambda item: ask(llm, str(item)), items):
                served += task.exception() is None
    assert served == 20 and 1 <= api.counts["unpaid"] <= 8
    assert next(items) < 5000


def make_batch(llm):
    if hasattr(llm, "chat"):
        return llm.batches.create(input_file_id="1", endpoint="/v1/embeddings", completion_window="24h")
    return llm.post(
        "/v1/messages/batches", body={"requests": [{"params": {"model": "small"}}]}, cast_to=object
    )


def start_tuning(llm):
    return llm.post("/fine_tuning/jobs", body={"model": "small", "training_file": "1"}, cast_to=object)


@pytest.mark.parametrize("call", [make_batch, start_tuning])
@pytest.mark.parametrize("max_retries", [0, 2])
def test_the_queue_adds_no_retry_to_a_post_with_side_effects(sdk, server, call, max_retries):
    endpoint = server.script(504)
    with client_of(sdk, endpoint.url, max_retries=max_retries) as llm, http_queue(**QUICKLY) as queue:
        assert isinstance(queue.add(call, llm).exception(), sdk.APIStatusError)
    assert endpoint.hits == 1 + max_retries


def test_a_post_with_side_effects_is_sent_again_after_a_refusal(sdk, server):
    endpoint = server.script(429, 200)
    with client_of(sdk, endpoint.url, max_retries=0) as llm, http_queue(**QUICKLY) as queue:
        assert queue.add(make_batch, llm).exception() is None
    assert endpoint.hits == 2


@pytest.mark.parametrize("max_retries", [0, 2, 5])
def test_a_models_call_that_meets_504s_is_sent_three_times(run, server, max_retries):
    endpoint = server.script(504)
    run(endpoint.url, {"retry": Retry(9, backoff=Backoff.fixed(0))}, max_retries=max_retries)
    assert endpoint.hits == 3


EMPTY_MESSAGE = {"id": "1", "choices": [{"message": {"role": "assistant", "content": ""}}]}


@pytest.mark.parametrize("beside", [{}, EMPTY_MESSAGE], ids=["alone", "beside an empty message"])
def test_a_gateways_refusal_inside_a_200_is_one(run, server, beside):
    refusal = Answer(200, body=json.dumps(beside | {"error": {"code": 429}}).encode())
    task, stats = run(server.script(refusal, Answer(200, body=b'{"id": "reply"}')).url)
    assert (task.result().id, stats.throttled) == ("reply", 1)


def events(*data):
    body = "".join(f"data: {json.dumps(it)}\n\n" for it in data)
    return Answer(200, {"Content-Type": "text/event-stream"}, body.encode())


ASKING = {"model": "small", "stream": True}
CREATED = {"type": "response.created", "response": {"id": "1", "error": None}}
DELTA = {"type": "response.output_text.delta", "delta": "Hello"}
FAILED = {"type": "response.failed", "response": {"error": {"code": "server_error", "message": "Sorry"}}}
LIMITED = {"type": "error", "code": "rate_limit_exceeded", "message": "Please try again"}
INVALID = {"type": "error", "code": "invalid_prompt", "message": "No"}


@pytest.mark.parametrize("sdk", ["openai"], indirect=True)
@pytest.mark.parametrize(
    ("first", "hits", "refusals"),
    [
        ((FAILED,), 2, 0),
        ((CREATED, FAILED), 2, 0),
        ((LIMITED,), 2, 1),
        ((INVALID,), 1, 0),
        ((DELTA, FAILED), 1, 0),
    ],
)
def test_an_error_that_begins_a_stream_is_the_requests_own(sdk, server, first, hits, refusals):
    endpoint = server.script(events(*first), events(CREATED, DELTA))
    # This is what `responses.create` does, which old versions lack.
    options = {"body": ASKING, "cast_to": object, "stream": True, "stream_cls": sdk.Stream[object]}
    with client_of(sdk, endpoint.url) as llm, http_queue(**QUICKLY) as queue:
        task = queue.add(lambda: [event["type"] for event in llm.post("/responses", **options)])
    assert (endpoint.hits, queue.stats().throttled) == (hits, refusals)
    assert hits == 1 or task.result() == [CREATED["type"], DELTA["type"]]


def test_a_clients_base_url_can_be_attached(sdk, server):
    endpoint = server.script(429, 200)
    with client_of(sdk, endpoint.url, max_retries=0) as llm, http_queue(**QUICKLY) as queue:
        queue.attach(llm.base_url)
        create(llm, "Hello")
    assert endpoint.hits == 2


def test_giving_up_is_also_the_sdks_connection_error(sdk):
    with MockLlm(credit=0).serving() as api, client_of(sdk, api.url) as llm, http_queue() as queue:
        queue.add(ask, queue.attach(llm), "Hello").exception()
        with pytest.raises(sdk.APIConnectionError, match="credit") as raised:
            ask(llm, "Hello")
    assert isinstance(raised.value, GaveUp)


def test_a_backup_is_called_once_the_primary_is_given_up(sdk, refusing_url):
    def answer(text):
        try:
            return ask(primary, text)
        except sdk.APIError:
            return ask(backup, text)

    texts = [str(number) for number in range(40)]
    with (
        MockLlm().serving() as api,
        client_of(sdk, refusing_url) as primary,
        client_of(sdk, api.url) as backup,
        http_queue(patience=1) as queue,
    ):
        assert sorted(task.result() for _, task in queue.stream(answer, texts)) == sorted(texts)


def test_a_refusal_inside_a_200_is_not_stored_once_the_retries_are_spent(sdk, server, tmp_path):
    refusal = Answer(200, body=b'{"error": {"code": 429}}')
    endpoint = server.script(*[refusal] * 4, Answer(200, body=b'{"id": "reply"}'))

    def ask_for_id(text):
        return create(llm, text).id

    with client_of(sdk, endpoint.url) as llm, http_queue(**QUICKLY) as queue:
        for expected in (None, "reply"):
            ((_, task),) = queue.stream(ask_for_id, ["Hello"], journal=tmp_path / "answers")
            assert task.result() == expected
