"""A few hundred files, downloaded from threads and then from asyncio, under a cap."""

import asyncio
import hashlib
import sysconfig
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

from servers import serve
from unknown_limit import fetch

from taskqueue import TaskQueue

CAP = 8
LIBRARY = Path(sysconfig.get_path("stdlib"))


class FileServer:
    def __init__(self, files):
        self.files, self.peak, self._inside, self._lock = files, 0, 0, threading.Lock()

    def __call__(self, path, _):
        with self._lock:
            self._inside += 1
            self.peak = max(self.peak, self._inside)
        time.sleep(0.01)
        with self._lock:
            self._inside -= 1
        return (200, self.files[path].read_bytes(), {}) if path in self.files else (404, b"", {})


async def fetch_async(url):
    """The least of an HTTP client, as the standard library has none for asyncio."""
    parts = urlsplit(url)
    reader, writer = await asyncio.open_connection(parts.hostname, parts.port)
    try:
        writer.write(f"GET {parts.path} HTTP/1.0\r\n\r\n".encode())
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    finally:
        writer.close()
    if head.split()[1] != b"200":
        raise OSError(head.splitlines()[0].decode())
    return body


def from_threads(urls):
    with TaskQueue(CAP) as queue:
        tasks = [queue.add(fetch, url) for url in urls]
    return [task.exception() or task.result() for task in tasks]


async def from_asyncio(urls):
    async with TaskQueue(CAP) as queue:
        return await asyncio.gather(
            *(queue.add_async(fetch_async, url) for url in urls), return_exceptions=True
        )


def main():
    sources = sorted([*LIBRARY.glob("*.py"), *LIBRARY.glob("[a-e]*/*.py")])[:300]
    files = {f"/{source.relative_to(LIBRARY).as_posix()}": source for source in sources}
    checksums = {path: hashlib.sha256(source.read_bytes()).digest() for path, source in files.items()}
    paths, reports = ["/missing.py", *files], []
    print(f"Downloading {len(files)} of the standard library's sources, and one that does not exist.")
    for style, download in (
        ("threads", from_threads),
        ("asyncio", lambda urls: asyncio.run(from_asyncio(urls))),
    ):
        with serve(server := FileServer(files)) as site:
            outcomes = dict(zip(paths, download([site + path for path in paths]), strict=True))
        failed = [path for path, outcome in outcomes.items() if isinstance(outcome, Exception)]
        intact = sum(hashlib.sha256(outcomes[p]).digest() == checksums[p] for p in files if p not in failed)
        print(f"  {style}: {intact} checksums match; failed: {failed}; ", end="")
        print(f"peak at the server {server.peak}, cap {CAP}")
        reports.append((len(files) - intact, failed, server.peak))
    return reports


if __name__ == "__main__":
    main()
