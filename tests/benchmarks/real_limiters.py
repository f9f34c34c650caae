"""Jobs of two minutes against limiters that people really run, beside a pool of 8 with retries.

python -m tests.benchmarks.real_limiters [server ...]
"""

import logging
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple

import httpx
import tenacity

from docs.examples.servers import serve
from taskqueue import http_queue
from tests.benchmarks.flask_apps import gunicorn
from tests.support.nginx import nginx_that_delays
from tests.support.programs import find, free_port
from tests.support.redis_server import wait_until

SECONDS = 120
LATENCY = 0.05

HAPROXY = """
defaults
    mode http
    timeout connect 5s
    timeout client 30s
    timeout server 30s
    timeout queue 1s
listen api
    bind 127.0.0.1:{port}
    {rules}
    server upstream {upstream} {server_options}
"""
# As in HAProxy's own manual, the requests that it denies count too.
RATE_TABLE = """stick-table type ip size 1k expire 30s store http_req_rate(10s)
    http-request track-sc0 src
    http-request deny deny_status 429 if { sc_http_req_rate(0) gt 100 }"""


def upstream(seconds):
    return serve(lambda *_: time.sleep(seconds) or (200, b"", {}))


@contextmanager
def haproxy(seconds, rules="", server_options=""):
    port = free_port()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with upstream(seconds) as url, tempfile.NamedTemporaryFile("w") as config:
        address = httpx.URL(url).netloc.decode()
        config.write(HAPROXY.format(port=port, rules=rules, upstream=address, server_options=server_options))
        config.flush()
        with subprocess.Popen([find("haproxy"), "-db", "-f", config.name]) as process:
            try:
                wait_until(is_listening)
                yield f"http://127.0.0.1:{port}/"
            finally:
                process.terminate()


@contextmanager
def delaying_nginx():
    with upstream(0) as url, nginx_that_delays(3, 100, url) as front:
        yield front


def slowapi_app(has_headers):
    from slowapi import Limiter, _rate_limit_exceeded_handler
    from slowapi.errors import RateLimitExceeded
    from starlette.applications import Starlette
    from starlette.responses import Response
    from starlette.routing import Route

    limiter = Limiter(lambda request: "everyone", headers_enabled=has_headers)
    logging.getLogger("slowapi").disabled = True

    @limiter.limit("15/second")
    async def work(request):
        return Response("done")

    routes = [Route("/", work), Route("/ready", lambda request: Response("ready"))]
    app = Starlette(routes=routes, exception_handlers={RateLimitExceeded: _rate_limit_exceeded_handler})
    app.state.limiter = limiter
    return app


def rest_framework_app():
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.http import HttpResponse
    from django.urls import path

    throttling = {
        "DEFAULT_THROTTLE_CLASSES": ["rest_framework.throttling.AnonRateThrottle"],
        "DEFAULT_THROTTLE_RATES": {"anon": "10/s"},
        "DEFAULT_AUTHENTICATION_CLASSES": [],
        "UNAUTHENTICATED_USER": None,
    }
    settings.configure(
        ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="test", REST_FRAMEWORK=throttling
    )
    app = get_wsgi_application()
    logging.getLogger("django.request").disabled = True
    from rest_framework.decorators import api_view

    def answer(request):
        return HttpResponse("done")

    urlpatterns.extend([path("", api_view()(answer)), path("ready", answer)])
    return app


urlpatterns = []  # Django looks for this name.


class Target(NamedTuple):
    start: Callable  # Gives a context manager that yields the URL.
    capacity: float  # Successes a second.
    method: str = "GET"


served = partial(gunicorn, module="tests.benchmarks.real_limiters")
UVICORN = "--worker-class=uvicorn.workers.UvicornWorker"
SERVERS = {
    "haproxy-rate": Target(lambda: haproxy(0, rules=RATE_TABLE), 10),
    "haproxy-maxconn": Target(lambda: haproxy(0.4, server_options="maxconn 4"), 4 / 0.4, "POST"),
    "nginx-delay": Target(delaying_nginx, 3, "POST"),
    "slowapi": Target(lambda: served("slowapi_app(False)", UVICORN), 15),
    "slowapi-headers": Target(lambda: served("slowapi_app(True)", UVICORN), 15),
    "rest-framework": Target(lambda: served("rest_framework_app()"), 10),
}


def ours(call, items):
    with http_queue() as queue:
        for _, task in queue.stream(call, items):
            task.exception()


def pool(call, items):
    """It repeats only what was refused, as a POST that timed out may have been carried out."""
    retrying = tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: "429" in str(error)),
        wait=tenacity.wait_random_exponential(0.25, 30),
        stop=tenacity.stop_after_attempt(9),
    )
    with ThreadPoolExecutor(8) as threads:
        for item in items:
            threads.submit(retrying(call), item)


def run(name, contender):
    logging.getLogger("taskqueue").setLevel(logging.ERROR)
    target = SERVERS[name]
    items = range(round(SECONDS * target.capacity))
    sent = []
    done = []

    def call(item):
        if time.monotonic() < began + 2 * SECONDS:  # What is left by then counts as lost.
            time.sleep(LATENCY)
            client.request(target.method, url).raise_for_status()
            done.append(item)

    class Counting(httpx.HTTPTransport):
        def handle_request(self, request):
            sent.append(request.method)
            return super().handle_request(request)

    with target.start() as url, httpx.Client(transport=Counting(), trust_env=False) as client:
        began = time.monotonic()
        contender(call, items)
        took = time.monotonic() - began
    reached = len(done) / target.capacity / took
    wasted = 1 - len(done) / len(sent)
    figures = f"reached {reached:6.1%}, wasted {wasted:5.1%}, lost {len(items) - len(done)}"
    return f"{name:<16}{target.method:<5}{contender.__name__:<5} {figures}"


def main(names=()):
    runs = [(name, contender) for name in names or SERVERS for contender in (ours, pool)]
    with get_context("spawn").Pool(len(runs)) as processes:  # They sleep for most of the time.
        print(*processes.starmap(run, runs, chunksize=1), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
