"""Growing to hundreds of calls in flight, told nothing, against a real server that has room for all."""

import asyncio
import resource
import sys
import threading
import time
from multiprocessing import get_context
from urllib.request import urlopen

import httpx

from taskqueue import http_queue


def serve(seconds, ports, most_in_flight):
    in_flight = set()

    async def answer(reader, writer):
        try:
            while await reader.readuntil(b"\r\n\r\n"):
                in_flight.add(reader)
                most_in_flight.value = max(most_in_flight.value, len(in_flight))
                await asyncio.sleep(seconds)
                in_flight.remove(reader)
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def listen():
        server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=1024)
        ports.put(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(listen())


class Peaks:
    lost = threads = 0

    def note(self, queue, task):
        self.stats = queue.stats()
        self.lost += task.exception() is not None
        self.threads = max(self.threads, threading.active_count())


def on_threads(url, count, peaks):
    with http_queue() as queue:
        for _, task in queue.stream(lambda _: urlopen(url).close(), range(count)):
            peaks.note(queue, task)


def on_a_loop(url, count, peaks, **settings):
    async def job():
        async with httpx.AsyncClient(trust_env=False, **settings) as client, http_queue() as queue:
            async for _, task in queue.stream_async(lambda _: client.get(url), range(count)):
                peaks.note(queue, task)

    asyncio.run(job())


# Each has the seconds that a call takes, the number of calls, the limit on open files, and the client.
CASES = {
    "threads": (2, 3000, 1024, on_threads, {}),
    "threads, 256 open files": (2, 2000, 256, on_threads, {}),
    "httpx, its pool of 100, a wait of 1 s": (
        3,
        1500,
        1024,
        on_a_loop,
        {"timeout": httpx.Timeout(30, pool=1)},
    ),
    "httpx, no pool, 256 open files": (2, 2000, 256, on_a_loop, {"limits": httpx.Limits()}),
}


def run(name, url, most_in_flight):
    _, count, open_files, client, settings = CASES[name]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    began = time.monotonic()
    client(url, count, peaks := Peaks(), **settings)
    print(
        f"{name:<40} {time.monotonic() - began:3.0f} s, up to {most_in_flight.value} in flight and "
        f"{peaks.threads} threads, {peaks.stats.requests.retried} of {count} retried, {peaks.lost} lost",
        flush=True,
    )


def main(names=()):
    processes = get_context("spawn")
    for name in names or CASES:
        ports = processes.Queue()
        most_in_flight = processes.Value("i")
        server = processes.Process(target=serve, args=(CASES[name][0], ports, most_in_flight))
        server.start()
        try:
            url = f"http://127.0.0.1:{ports.get()}/"
            client = processes.Process(target=run, args=(name, url, most_in_flight))
            client.start()
            client.join()
        finally:
            server.terminate()


if __name__ == "__main__":
    main(sys.argv[1:])
