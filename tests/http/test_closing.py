"""A response that is dropped for a retry gives its connection back. The last one stays open."""

import asyncio
import urllib.error
from typing import Any

import pytest

from taskqueue import TaskFailed, TaskQueue

from .clients import PATIENCE, urlopen
from .server import Answer, Server

# Too long for a client to read ahead, which would free the connection anyway.
REFUSAL = Answer(429, body=b" " * 2_000_000)


def test_urllib(server: Server, queue: TaskQueue) -> None:
    endpoint = server.script(REFUSAL)
    errors = []

    def fetch() -> None:
        try:
            urlopen(endpoint.url)
        except urllib.error.HTTPError as error:
            errors.append(error)
            raise

    assert queue.add(fetch).exception() is errors[-1]
    assert [error.closed for error in errors] == [False]
    assert endpoint.hits == 3
    errors[-1].close()


def test_urllib3(server: Server, queue: TaskQueue) -> None:
    url = server.script(REFUSAL, 200).url
    with pytest.importorskip("urllib3").PoolManager(maxsize=1, block=True, retries=False) as pool:
        task = queue.add(pool.request, "GET", url, preload_content=False, pool_timeout=0)
        assert task.result().read() == b"{}"


@pytest.mark.parametrize("raising", [False, True])
def test_requests(server: Server, queue: TaskQueue, session: Any, raising: bool) -> None:
    url = server.script(REFUSAL).url
    responses = []

    def fetch() -> Any:
        responses.append(response := session.get(url, stream=True))
        return response.raise_for_status() if raising else response

    assert isinstance(queue.add(fetch).exception(), OSError if raising else TaskFailed)
    assert [response.raw.closed for response in responses] == [False]
    assert responses[-1].content == REFUSAL.body


@pytest.mark.parametrize("package", ["httpx", "httpx2"])
def test_httpx(server: Server, queue: TaskQueue, package: str) -> None:
    httpx = pytest.importorskip(package)
    with httpx.Client(trust_env=False, limits=httpx.Limits(max_connections=1)) as client:
        request = client.build_request("GET", server.script(REFUSAL, 200).url)
        assert queue.add(client.send, request, stream=True).result().read() == b"{}"


@pytest.mark.parametrize("package", ["httpx", "httpx2"])
def test_httpx_async(server: Server, queue: TaskQueue, package: str) -> None:
    httpx = pytest.importorskip(package)

    async def main() -> Any:
        async with httpx.AsyncClient(trust_env=False, limits=httpx.Limits(max_connections=1)) as client:
            request = client.build_request("GET", server.script(REFUSAL, 200).url)
            return await (await queue.add_async(client.send, request, stream=True)).aread()

    assert asyncio.run(main()) == b"{}"


def test_aiohttp(server: Server, queue: TaskQueue) -> None:
    aiohttp = pytest.importorskip("aiohttp")
    url = server.script(REFUSAL, 200).url
    responses = []  # Or collecting one would close it.

    async def main() -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=1)) as session:

            async def fetch() -> Any:
                responses.append(await session.get(url))
                return responses[-1]

            response = await asyncio.wait_for(queue.add_async(fetch), PATIENCE)
            assert await response.read() == b"{}"

    asyncio.run(main())
