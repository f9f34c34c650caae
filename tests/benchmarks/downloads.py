"""A 1 GB download from nginx on loopback, carried by a queue and bare.

A server that names a version of the file is trusted to resume it. Without that, the queue keeps a checksum.
"""

import asyncio
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import aiohttp
import httpx
import requests

from taskqueue import http_queue
from tests.support.nginx import nginx_with_files

from .compare import compare, traced

MEGABYTES = 1000
PIECE = 64 * 1024


def with_httpx(url):
    with httpx.stream("GET", url, trust_env=False, verify=False) as response:
        return sum(map(len, response.iter_bytes()))


def with_requests(url):
    with requests.get(url, stream=True) as response:
        return sum(map(len, response.iter_content(PIECE)))


def with_urllib(url):
    with urlopen(url) as response:
        return sum(map(len, iter(partial(response.read, PIECE), b"")))


def with_aiohttp(url):
    async def download():
        size = 0
        async with aiohttp.request("GET", url) as response:
            async for piece in response.content.iter_chunked(PIECE):
                size += len(piece)
        return size

    return asyncio.run(download())


def seconds(download, url, is_carried):
    with http_queue() as queue:
        queue.attach(url if is_carried else "api.example")
        began = time.perf_counter()
        assert download(url) == MEGABYTES * 10**6
        return time.perf_counter() - began


def peak_of(download, url):
    def work(measure):
        seconds(download, url, is_carried=True)
        measure()

    return traced(work)[1]


def main():
    os.environ["no_proxy"] = "127.0.0.1"
    with tempfile.TemporaryDirectory() as name:
        with (Path(name) / "file").open("wb") as file:
            for _ in range(MEGABYTES):
                file.write(os.urandom(10**6))
        for has_versions in (True, False):
            print("with a version" if has_versions else "with none")
            with nginx_with_files(Path(name), has_versions) as root:
                for download in (with_httpx, with_requests, with_urllib, with_aiohttp):
                    ours, theirs = (partial(seconds, download, root + "file", it) for it in (True, False))
                    title = (
                        f"  {download.__name__[5:]}, at most {peak_of(download, root + 'file') / 1e6:.1f} MB"
                    )
                    compare(title, ours, theirs, per=1, target=1.1, unit="s")
