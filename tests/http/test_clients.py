"""One contract, for every client."""

import asyncio
from typing import Any

import pytest

from taskqueue import Backoff, Retry, TaskFailed, TaskQueue, http_queue
from taskqueue.http import is_throttled, is_transient

from .clients import Client, sdk_client, status
from .server import CUT, DROP, HANG, Answer, Server, Step

BRIEF = 0.05


def test_a_429_is_waited_out(client: Client, server: Server, queue: TaskQueue) -> None:
    endpoint = server.script(Answer(429, {"Retry-After": "0.01"}), 200)
    assert status(client.run(queue, "POST", endpoint.url).result()) == 200
    assert endpoint.methods == ["POST", "POST"]
    assert queue.stats().cooldown_total == pytest.approx(0.01)


def test_a_request_refused_to_the_end_raises(client: Client, server: Server, queue: TaskQueue) -> None:
    endpoint = server.script(429)
    assert is_throttled(client.run(queue, "POST", endpoint.url).exception())
    assert endpoint.hits == 3


@pytest.mark.parametrize("step", [500, 503, DROP, CUT])
def test_a_post_that_may_be_done_is_sent_once(
    client: Client, server: Server, queue: TaskQueue, step: Step
) -> None:
    endpoint = server.script(step, 200)
    assert is_transient(client.run(queue, "POST", endpoint.url).exception(), idempotent=True)
    assert endpoint.hits == 1


@pytest.mark.parametrize("step", [500, DROP, CUT])
def test_a_get_is_repeated(client: Client, server: Server, queue: TaskQueue, step: Step) -> None:
    endpoint = server.script(step, 200)
    assert status(client.run(queue, "GET", endpoint.url).result()) == 200
    assert endpoint.hits == 2


def test_a_post_that_times_out_is_sent_once(client: Client, server: Server, queue: TaskQueue) -> None:
    endpoint = server.script(HANG)
    assert client.run(queue, "POST", endpoint.url, BRIEF).exception() is not None
    assert endpoint.hits <= 1  # On a busy machine, the time can be up before it is sent.


def test_a_get_that_times_out_may_be_repeated(client: Client, server: Server) -> None:
    assert is_transient(client.outcome("GET", server.script(HANG).url, BRIEF), idempotent=True)


def test_a_refused_connection_is_retried(client: Client, refusing_url: str, queue: TaskQueue) -> None:
    assert not is_throttled(client.run(queue, "POST", refusing_url).exception())
    assert (queue.stats().started, queue.stats(key=refusing_url.split("/")[2]).started) == (1, 3)


def test_a_404_is_not_retried(client: Client, server: Server, queue: TaskQueue) -> None:
    endpoint = server.script(404)
    assert not isinstance(client.run(queue, "GET", endpoint.url).exception(), TaskFailed)
    assert endpoint.hits == 1


@pytest.mark.parametrize("code", [302, 303])
@pytest.mark.parametrize("step", [429, 500, DROP, CUT, None], ids=lambda step: str(step or "refused")[:28])
def test_a_redirected_post_is_sent_once(
    client: Client, server: Server, queue: TaskQueue, refusing_url: str, code: int, step: Step | None
) -> None:
    endpoint = server.redirect(code, refusing_url if step is None else server.script(step).url)
    assert client.run(queue, "POST", endpoint.url).exception() is not None
    assert endpoint.hits == 1


def test_a_redirected_get_is_repeated(client: Client, server: Server, queue: TaskQueue) -> None:
    endpoint = server.redirect(302, server.script(429, DROP, 200).url)
    assert status(client.run(queue, "GET", endpoint.url).result()) == 200


def test_a_post_that_was_only_passed_on_is_repeated(client: Client, server: Server, queue: TaskQueue) -> None:
    if client.name == "urllib":
        pytest.skip("urllib does not follow a 307 with a POST")
    target = server.script(429, 500, 200)
    assert client.run(queue, "POST", server.redirect(307, target.url).url).exception() is not None
    assert target.methods == ["POST", "POST"]


@pytest.mark.parametrize("package", ["openai", "anthropic"])
def test_an_sdks_own_methods(package: str, server: Server) -> None:
    sdk = pytest.importorskip(package)
    endpoint = server.script(Answer(429, {"retry-after-ms": "5"}), 529, Answer(200, body=b'{"id": "reply"}'))

    async def main() -> Any:
        async with (
            sdk_client(sdk, endpoint.url, asynchronous=True) as client,
            http_queue(rate=None, retry=Retry(2, backoff=Backoff.fixed(0))) as queue,
        ):
            create = client.chat.completions.create if package == "openai" else client.messages.create
            messages = [{"role": "user", "content": "Hello"}]
            return await queue.add_async(create, model="test", max_tokens=1, messages=messages)

    assert asyncio.run(main()).id == "reply"
    assert endpoint.hits == 3
