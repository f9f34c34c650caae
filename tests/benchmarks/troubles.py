"""Jobs on threads meet a server that flaps, a crawl's dead hosts, and a token that is spent.

The settings are the defaults, and the clock is real. The jobs run side by side, each in its own process, for
about three minutes. The script fails if any of them breaks a promise.
"""

import logging
import math
import multiprocessing
import random
import socket
import sys
import threading
import time
from concurrent.futures import CancelledError, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import httpx

from taskqueue import GaveUp, KeyLimits, http_queue
from tests.support.nginx import nginx
from tests.support.programs import free_port

DEADLINE = 330  # Seconds. A job that has gone wrong could otherwise wait out its whole patience.
LATENCY = 0.05

FLAP_ITEMS = 3000
FLAP_RATE = 50
SPELLS = (2, 12)  # The shortest and the longest that nginx stays up, or down.

PAGES_OF_A_HOST = 50
HOSTS = {"sound": 26, "broken pages": 6, "dying": 3, "turns to 502": 1, "dead": 3, "silent": 1}
LONGEST_TAIL = 180

TOKEN_ITEMS = 1000
SPENT_EVERY = 5  # One item in so many has the token that runs out.
CALLS_LEFT = 10
RESET_AFTER = 90


class Site(ThreadingHTTPServer):
    """On loopback. `answer(request)` gives a status and headers, or None to hang up."""

    request_queue_size = 256

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer = answer
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # A client may hang up.
            super().handle_error(request, client_address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        threading.Thread(target=self.shutdown, daemon=True).start()  # In turn, 40 would take 20 seconds.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        time.sleep(LATENCY)
        reply = self.server.answer(self)
        if reply is None:
            self.close_connection = True
            return
        status, headers = reply
        self.send_response(status)
        for name, value in {**headers, "Content-Length": 0}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def dead_host(is_silent):
    """It keeps its port, so that nobody else can answer there."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if is_silent:
            held.listen()
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def run(queue, fetch, items, view=None):
    """Gives the second at which each item succeeded, and that at which the job ended."""
    began = time.monotonic()
    served = {}
    watchdog = threading.Timer(DEADLINE, queue.abort)
    watchdog.start()
    try:
        for item, task in (view or queue).stream(fetch, items):
            with suppress(CancelledError):
                if task.exception() is None:
                    served[item] = time.monotonic() - began
    except (GaveUp, RuntimeError) as error:
        print(f"  the loop raised {error!r}", flush=True)
    finally:
        watchdog.cancel()
    return served, time.monotonic() - began


def flapping(is_attached):
    port = free_port()
    draw = random.Random(1)
    is_done = threading.Event()
    outages = []

    def flap():
        while not is_done.is_set():
            with nginx(FLAP_RATE, burst=10, port=port):
                is_done.wait(draw.uniform(*SPELLS))
            if not is_done.is_set():
                outages.append(draw.uniform(*SPELLS))
                is_done.wait(outages[-1])

    def fetch(item):
        return client.get(f"http://127.0.0.1:{port}/{item}").raise_for_status()

    flapper = threading.Thread(target=flap)
    flapper.start()
    try:
        with httpx.Client(trust_env=False) as client, http_queue() as queue:
            if is_attached:
                queue.attach(client)
            served, seconds = run(queue, fetch, range(FLAP_ITEMS))
    finally:
        is_done.set()
        flapper.join()
    lost = FLAP_ITEMS - len(served)
    report = f"lost {lost} of {FLAP_ITEMS} in {seconds:.0f} s"
    report += f", with {len(outages)} stops of {sum(outages):.0f} s in all"
    report += f"; the limit alone takes {FLAP_ITEMS / FLAP_RATE:.0f} s"
    return report, not lost


def page_server(kind, broken):
    served = set()

    def answer(request):
        page = int(request.path[1:])
        has_died = len(served) >= PAGES_OF_A_HOST // 2
        if page in broken:
            return 500, {}
        if has_died and kind == "dying":
            return None
        if has_died and kind == "turns to 502":
            return 502, {}
        served.add(page)
        return 200, {}

    return Site(answer)


def crawl(style):
    draw = random.Random(2)
    kinds = [kind for kind, count in HOSTS.items() for _ in range(count)]
    draw.shuffle(kinds)
    urls = []
    good = set()

    def fetch(url):
        return client.get(url).raise_for_status()

    with ExitStack() as stack:
        for kind in kinds:
            broken = draw.sample(range(PAGES_OF_A_HOST), 4) if kind == "broken pages" else []
            if kind in ("dead", "silent"):
                origin = stack.enter_context(dead_host(kind == "silent"))
            else:
                origin = stack.enter_context(page_server(kind, broken)).url
            pages = [f"{origin}/{page}" for page in range(PAGES_OF_A_HOST)]
            urls += pages
            if kind in ("sound", "broken pages"):
                good |= {url for page, url in enumerate(pages) if page not in broken}
        client = stack.enter_context(httpx.Client(trust_env=False))
        settings = {"per_key": KeyLimits(concurrency=2, rate="5/s")} if style == "keys" else {}
        queue = stack.enter_context(http_queue(**settings))
        view = queue.options(key=lambda url: urlsplit(url).netloc) if style == "keys" else queue
        if style == "attached":
            queue.attach(client)
        served, seconds = run(queue, fetch, urls, view)
    lost = len(good - served.keys())
    last = max(served.values(), default=0)
    report = f"got {len(served)} of {len(urls)} pages, lost {lost} good ones"
    report += f"; the last came at {last:.0f} s, and the job ended {seconds - last:.0f} s later"
    return report, not lost and seconds - last <= LONGEST_TAIL


def two_tokens():
    resets_at = time.monotonic() + RESET_AFTER
    early_calls = []
    counting = threading.Lock()

    def answer(request):
        wait = math.ceil(resets_at - time.monotonic())
        if request.headers["Authorization"] != "Bearer spent" or wait <= 0:
            return 200, {}
        with counting:
            early_calls.append(request.path)
            left = CALLS_LEFT - len(early_calls)
        headers = {
            "X-RateLimit-Limit": 5000,
            "X-RateLimit-Remaining": max(0, left),
            "X-RateLimit-Reset": wait,
        }
        return 200 if left >= 0 else 429, headers

    def token_of(item):
        return "fresh" if item % SPENT_EVERY else "spent"

    def fetch(item):
        headers = {"Authorization": f"Bearer {token_of(item)}"}
        return client.get(f"{site.url}/items/{item}", headers=headers).raise_for_status()

    with Site(answer) as site, httpx.Client(trust_env=False) as client, http_queue() as queue:
        queue.attach(client)
        served, seconds = run(queue, fetch, range(TOKEN_ITEMS))
    lost = TOKEN_ITEMS - len(served)
    fresh_done = max((at for item, at in served.items() if token_of(item) == "fresh"), default=math.inf)
    report = (
        f"lost {lost} of {TOKEN_ITEMS} in {seconds:.0f} s; the fresh token was done at {fresh_done:.0f} s"
    )
    report += (
        f"; the spent one, reset at {RESET_AFTER} s, had {max(0, len(early_calls) - CALLS_LEFT)} refusals"
    )
    return report, not lost and fresh_done < RESET_AFTER / 2


JOBS = {
    "nginx by turns": partial(flapping, is_attached=False),
    "nginx by turns, attached": partial(flapping, is_attached=True),
    "crawl": partial(crawl, "plain"),
    "crawl, attached": partial(crawl, "attached"),
    "crawl, with keys": partial(crawl, "keys"),
    "two tokens, attached": two_tokens,
}


def quietly(name):
    logging.getLogger("taskqueue").setLevel(logging.CRITICAL)  # Six logs at once cannot be read.
    return JOBS[name]()


def main():
    broken = []
    with ProcessPoolExecutor(len(JOBS), multiprocessing.get_context("spawn")) as pool:
        for name, (report, has_held) in zip(JOBS, pool.map(quietly, JOBS), strict=True):
            print(f"{name}: {report}", flush=True)
            if not has_held:
                broken.append(name)
    if broken:
        sys.exit(f"broke a promise: {'; '.join(broken)}")
