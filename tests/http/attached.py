"""Each client that can be attached, behind one blocking interface.

An asynchronous client runs on a loop of its own, on another thread.
"""

import asyncio
import inspect
import ssl
import threading

import pytest

from .clients import PATIENCE

_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the system's is slow.


class Driver:
    """`open` gives a response whose body is unread; `fetch` gives its status and whole body."""

    loop = None

    def wait(self, result):
        return self.begin(result).result(PATIENCE) if inspect.isawaitable(result) else result

    def begin(self, awaitable):
        async def run():
            return await awaitable

        return asyncio.run_coroutine_threadsafe(run(), self.loop)

    def add(self, queue, method, url):
        """A future of one request, made by a task of the queue."""

        async def on_the_loop():
            return await queue.add_async(self.send, method, url, stream=False)

        return self.begin(on_the_loop()) if self.loop else queue.add(self.send, method, url, stream=False)

    def start_loop(self):
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def close(self):
        self.wait(self.client.aclose() if hasattr(self.client, "aclose") else self.client.close())
        if self.loop is not None:
            self.wait(self.loop.shutdown_asyncgens())
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self.loop.close()

    def open(self, method, url, **options):
        return self.wait(self.send(method, url, stream=True, **options))

    def fetch(self, method, url, **options):
        response = self.wait(self.send(method, url, stream=False, **options))
        return getattr(response, "status_code", None) or response.status, self.read(response)

    def pieces(self, *pieces):
        async def later():
            for piece in pieces:
                yield piece

        return later() if self.loop else (piece for piece in pieces)


class Httpx(Driver):
    def __init__(self, package, asynchronous, timeout=PATIENCE, proxy=None, authority=None):
        httpx = pytest.importorskip(package)
        if asynchronous:
            self.start_loop()
        verify = ssl.create_default_context(cafile=authority) if authority else _NO_CERTIFICATES
        kind = httpx.AsyncClient if asynchronous else httpx.Client
        self.client = kind(
            trust_env=False, verify=verify, follow_redirects=True, timeout=timeout, proxy=proxy
        )
        self.errors = httpx.TransportError

    def send(self, method, url, *, stream, body=None, form=None):
        request = self.client.build_request(method, url, content=body, files=form)
        return self.client.send(request, stream=stream)

    def read(self, response):
        return self.wait(response.aread() if self.loop else response.read())

    def release(self, response):
        self.wait(response.aclose() if self.loop else response.close())


class Requests(Driver):
    def __init__(self, timeout=PATIENCE, proxy=None, authority=None):
        requests = pytest.importorskip("requests")
        self.client, self._timeout, self.errors = requests.Session(), timeout, requests.RequestException
        self.client.trust_env, self.client.verify = False, str(authority) if authority else True
        self.client.proxies = {"http": proxy} if proxy else {}

    def send(self, method, url, *, stream, body=None, form=None):
        return self.client.request(method, url, data=body, files=form, stream=stream, timeout=self._timeout)

    def read(self, response):
        return response.content

    def release(self, response):
        response.close()


class Aiohttp(Driver):
    def __init__(self, timeout=PATIENCE, proxy=None, authority=None):
        aiohttp = pytest.importorskip("aiohttp")
        self.start_loop()
        self.errors = (aiohttp.ClientError, asyncio.TimeoutError)

        async def make():
            connector = aiohttp.TCPConnector(
                ssl=ssl.create_default_context(cafile=authority) if authority else True
            )
            return aiohttp.ClientSession(
                connector=connector, timeout=aiohttp.ClientTimeout(timeout), proxy=proxy
            )

        self.client = self.wait(make())

    async def send(self, method, url, *, stream, body=None, form=None):
        response = await self.client.request(method, url, data=form or body)
        if not stream:
            await response.read()
        return response

    def read(self, response):
        return response._body if response._body is not None else self.wait(response.read())

    def release(self, response):
        async def release():
            response.release()

        self.wait(release())


DRIVERS = {
    "httpx": lambda **options: Httpx("httpx", False, **options),
    "httpx-async": lambda **options: Httpx("httpx", True, **options),
    "httpx2": lambda **options: Httpx("httpx2", False, **options),
    "httpx2-async": lambda **options: Httpx("httpx2", True, **options),
    "requests": Requests,
    "aiohttp": Aiohttp,
}
