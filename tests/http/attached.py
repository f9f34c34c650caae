"""Each client that can be attached, behind one blocking interface.

An asynchronous client runs on a loop of its own, on another thread.
"""

import asyncio
import inspect
import ssl
import threading
import time
import urllib.error
import urllib.request
from functools import cache
from http.client import HTTPException
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from .clients import PATIENCE

_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the system's is slow.


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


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

    def close_client(self):
        self.wait(self.client.aclose() if hasattr(self.client, "aclose") else self.client.close())

    def close(self):
        self.close_client()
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

    def download(self, url):
        """The body, read by a caller who streams."""
        return self.read(self.open("GET", url))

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
        self.client.proxies = {"http": proxy, "https": proxy} if proxy else {}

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


def _trusting(authority):
    return ssl.create_default_context(cafile=authority) if authority else _NO_CERTIFICATES


class Urllib3(Driver):
    def __init__(self, timeout=PATIENCE, proxy=None, authority=None):
        urllib3 = pytest.importorskip("urllib3")
        retries = urllib3.Retry(connect=0, read=0, other=0, redirect=5, respect_retry_after_header=False)
        options = {"timeout": timeout, "retries": retries, "ssl_context": _trusting(authority)}
        self.client = urllib3.ProxyManager(proxy, **options) if proxy else urllib3.PoolManager(**options)
        self.errors = urllib3.exceptions.HTTPError

    def send(self, method, url, *, stream, body=None):
        return self.client.request(method, url, body=body, preload_content=not stream)

    def read(self, response):
        return response.data

    def release(self, response):
        response.close()

    def close(self):
        self.client.clear()


class Urllib(Driver):
    errors = (OSError, HTTPException)

    def __init__(self, timeout=PATIENCE, proxy=None, authority=None):
        proxies = urllib.request.ProxyHandler({"http": proxy, "https": proxy} if proxy else {})
        tls = urllib.request.HTTPSHandler(context=_trusting(authority))
        self.client = urllib.request.build_opener(proxies, tls)
        self._timeout = timeout

    def send(self, method, url, *, stream, body=None):
        try:
            return self.client.open(urllib.request.Request(url, body, method=method), timeout=self._timeout)
        except urllib.error.HTTPError as reply:
            return reply

    def read(self, response):
        return response.read()

    def release(self, response):
        response.close()


class Httplib2(Driver):
    errors = (OSError, HTTPException)

    def __init__(self, timeout=PATIENCE, proxy=None, authority=None):
        httplib2 = pytest.importorskip("httplib2")
        if proxy:
            pytest.importorskip("socks")
            proxy = httplib2.proxy_info_from_url(proxy, noproxy="")
        self.client = httplib2.Http(timeout=timeout, proxy_info=proxy, ca_certs=authority and str(authority))

    def send(self, method, url, *, stream, body=None):
        response, response.body = self.client.request(url, method, body)
        return response

    def read(self, response):
        return response.body


@cache
def _aws_session(package):
    """Shared, as loading the description of a service is slow."""
    return pytest.importorskip(f"{package}.session").get_session()


class Botocore(Driver):
    """Reads and writes an object of S3. The endpoint's number is the bucket."""

    package = "botocore"

    def __init__(self, timeout=PATIENCE, proxy=None, authority=None, attempts=1):
        self._session = _aws_session(self.package)
        self._exceptions = pytest.importorskip("botocore.exceptions")
        self.errors = self._exceptions.BotoCoreError
        config = pytest.importorskip("botocore.config").Config(
            retries={"total_max_attempts": attempts, "mode": "standard"},
            read_timeout=timeout,
            proxies={"http": proxy, "https": proxy} if proxy else {},
            s3={"addressing_style": "path"},
            request_checksum_calculation="when_required",
        )
        self._options = {
            "region_name": "us-east-1",
            "aws_access_key_id": "dummy",
            "aws_secret_access_key": "dummy",
            "verify": authority and str(authority),
            "config": config,
        }
        self.client = None

    def _create(self, url):
        return self._session.create_client("s3", endpoint_url=url.rpartition("/")[0], **self._options)

    def _call(self, method, url, body):
        where = {"Bucket": urlsplit(url).path[1:], "Key": "key"}
        if method == "GET":
            return self.client.get_object(**where)
        if method == "POST":
            return self.client.create_multipart_upload(**where)
        return self.client.put_object(Body=body, **where)

    def _response(self, result):
        return SimpleNamespace(status=result["ResponseMetadata"]["HTTPStatusCode"], body=result.get("Body"))

    def send(self, method, url, *, stream, body=None):
        self.client = self.client or self._create(url)
        try:
            return self._response(self._call(method, url, body))
        except self._exceptions.ClientError as error:
            return self._response(error.response)

    def read(self, response):
        return self.wait(response.body.read()) if response.body else b""

    def release(self, response):
        response.body.close()

    def close(self):
        self.client = self.client or SimpleNamespace(close=lambda: None)
        super().close()


class Aiobotocore(Botocore):
    package = "aiobotocore"

    def __init__(self, **options):
        super().__init__(**options)
        self.start_loop()

    async def send(self, method, url, *, stream, body=None):
        self.client = self.client or await self._create(url).__aenter__()
        try:
            return self._response(await self._call(method, url, body))
        except self._exceptions.ClientError as error:
            return self._response(error.response)

    def release(self, response):
        async def release():
            response.body.close()

        self.wait(release())


DRIVERS = {
    "httpx": lambda **options: Httpx("httpx", False, **options),
    "httpx-async": lambda **options: Httpx("httpx", True, **options),
    "httpx2": lambda **options: Httpx("httpx2", False, **options),
    "httpx2-async": lambda **options: Httpx("httpx2", True, **options),
    "requests": Requests,
    "aiohttp": Aiohttp,
}
# Those that can be attached only by host.
OTHER_DRIVERS = {
    "urllib3": Urllib3,
    "urllib": Urllib,
    "httplib2": Httplib2,
    "botocore": Botocore,
    "aiobotocore": Aiobotocore,
}
