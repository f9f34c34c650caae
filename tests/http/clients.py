"""Each real client behind one signature. All follow redirects, ignore proxies and never retry."""

import asyncio
import inspect
import ssl
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest

from taskqueue import TaskQueue

PATIENCE = 20.0
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Shared, as loading the system's certificates is slow.

urlopen = urllib.request.build_opener(
    urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=_TLS)
).open


def _urllib(_: Any, method: str, url: str, timeout: float) -> Any:
    with urlopen(urllib.request.Request(url, method=method), timeout=timeout) as response:
        response.read()
        return response


def _urllib3(urllib3: Any, method: str, url: str, timeout: float) -> Any:
    retries = urllib3.Retry(connect=0, read=0, other=0, redirect=5, respect_retry_after_header=False)
    with urllib3.PoolManager(ssl_context=_TLS) as pool:
        return pool.request(method, url, timeout=timeout, retries=retries)


def _requests(requests: Any, method: str, url: str, timeout: float, *, check: bool = False) -> Any:
    with requests.Session() as session:
        session.trust_env = False
        response = session.request(method, url, timeout=timeout)
    if check:
        response.raise_for_status()
    return response


def _httpx(httpx: Any, method: str, url: str, timeout: float, *, check: bool = False) -> Any:
    with httpx.Client(trust_env=False, verify=_TLS, follow_redirects=True) as client:
        response = client.request(method, url, timeout=timeout)
    return response.raise_for_status() if check else response


async def _httpx_async(httpx: Any, method: str, url: str, timeout: float) -> Any:
    async with httpx.AsyncClient(trust_env=False, verify=_TLS, follow_redirects=True) as client:
        return await client.request(method, url, timeout=timeout)


async def _aiohttp(aiohttp: Any, method: str, url: str, timeout: float, *, check: bool = False) -> Any:
    limit = aiohttp.ClientTimeout(total=timeout)
    async with aiohttp.ClientSession(timeout=limit, raise_for_status=check) as session:
        session._retry_connection = False  # It would repeat a dropped GET once by itself.
        async with session.request(method, url) as response:
            await response.read()
            return response


def sdk_client(sdk: Any, url: str, *, asynchronous: bool = False, timeout: float = PATIENCE) -> Any:
    prefix = "Async" if asynchronous else ""
    transport = getattr(pytest.importorskip("httpx2"), f"{prefix}Client")
    make = getattr(sdk, prefix + {"openai": "OpenAI", "anthropic": "Anthropic"}[sdk.__name__])
    http_client = transport(trust_env=False, verify=_TLS, follow_redirects=True)
    return make(api_key="test", base_url=url, max_retries=0, timeout=timeout, http_client=http_client)


def _sdk(sdk: Any, method: str, url: str, timeout: float) -> Any:
    with sdk_client(sdk, url, timeout=timeout) as client:
        return getattr(client, method.lower())("/", cast_to=pytest.importorskip("httpx2").Response)


async def _sdk_async(sdk: Any, method: str, url: str, timeout: float) -> Any:
    async with sdk_client(sdk, url, timeout=timeout, asynchronous=True) as client:
        return await getattr(client, method.lower())("/", cast_to=pytest.importorskip("httpx2").Response)


SENDERS: dict[str, Callable[..., Any]] = {
    "urllib": _urllib,
    "urllib3": _urllib3,
    "requests": _requests,
    "requests-raising": partial(_requests, check=True),
    "httpx": _httpx,
    "httpx-raising": partial(_httpx, check=True),
    "httpx-async": _httpx_async,
    "httpx2": _httpx,
    "httpx2-raising": partial(_httpx, check=True),
    "httpx2-async": _httpx_async,
    "aiohttp": _aiohttp,
    "aiohttp-raising": partial(_aiohttp, check=True),
    "openai": _sdk,
    "openai-async": _sdk_async,
    "anthropic": _sdk,
    "anthropic-async": _sdk_async,
}


@dataclass(frozen=True)
class Client:
    name: str
    send: Callable[..., Any]

    @classmethod
    def named(cls, name: str) -> "Client":
        return cls(name, partial(SENDERS[name], pytest.importorskip(name.partition("-")[0])))

    def outcome(self, method: str, url: str, timeout: float = PATIENCE) -> Any:
        """The response or the error of one request, with no queue."""
        try:
            result = self.send(method, url, timeout)
            return asyncio.run(result) if inspect.iscoroutine(result) else result
        except Exception as error:
            return error

    def run(self, queue: TaskQueue, method: str, url: str, timeout: float = PATIENCE) -> "Future[Any]":
        """The finished task of one request."""
        task = queue.add(self.send, method, url, timeout)
        task.exception(PATIENCE)
        return task


def status(response: Any) -> int:
    return int(getattr(response, "status_code", None) or response.status)


def send_with(name: str, method: str, url: str) -> None:
    """For another process, which finds the client by its name."""
    Client.named(name).send(method, url, PATIENCE)
