"""A job for each of several popular SDKs, whose host is attached, against a service in trouble.

Each function is given the service's URL, and gives a function that returns the names of all the items.
The SDKs keep their own retries. They are heavy and read the environment, so they get a process of their own.
"""

import asyncio
import itertools
import json
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from taskqueue import http_queue
from tests.support.llm import Bucket, MockLlm

ITEMS = [str(number) for number in range(16)]
RATE = 6  # What the queue is given.
AT_ONCE = 2
_SERVED_BEFORE_LIMIT = 11  # Until then, only the queue holds a client back.
_SERVED_BEFORE_OUTAGE = 13
OFFLINE = {
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "HF_HUBOFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # It reads no `.env`.
    "no_proxy": "*",
}


class Service:
    """Serves freely, and then under a limit. Then it answers 503 for a while, and then does not listen."""

    def __init__(self, answer, outage):
        self.arrivals = []
        self.statuses = []
        self._answer = answer
        self._outage = outage
        self._limit = Bucket(2, period=0.5)
        self._lock = threading.Lock()
        self._is_sick = False
        self._trouble = threading.Thread(target=self._break_down)
        self._port = socket.socket()  # Keeps the port ours while nothing listens.
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._port.getsockname()[1]}"

    @contextmanager
    def serving(self):
        self._listen()
        try:
            yield
        finally:
            if self._trouble.is_alive():
                self._trouble.join()
            self._stop_listening()
            self._port.close()

    def reply(self, path, body):
        with self._lock:
            self.arrivals.append(time.monotonic())
            status = 503 if self._is_sick else 429 if self._is_over_limit() else 200
            self.statuses.append(status)
            if status != 200:
                return status, {"error": {"code": status, "message": "Later"}}, {}
            if self.statuses.count(200) == _SERVED_BEFORE_OUTAGE:
                self._is_sick = True
        return 200, *self._answer(self.url, path, body)

    def note_sent(self, status):
        """The outage is timed from its first 503, so that every client meets it."""
        with self._lock:
            if status == 503 and self._trouble.ident is None:
                self._trouble.start()

    def _is_over_limit(self):
        if self.statuses.count(200) < _SERVED_BEFORE_LIMIT:
            return False
        if 429 not in self.statuses or self._limit.wait_for(1):  # Even the slowest client meets one refusal.
            return True
        self._limit.level -= 1
        return False

    def _break_down(self):
        time.sleep(self._outage / 2)
        self._stop_listening()
        time.sleep(self._outage / 2)
        self._is_sick = False
        self._listen()

    def _listen(self):
        self._server = ThreadingHTTPServer(self._port.getsockname(), _Handler)
        self._server.service = self
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def _stop_listening(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, document, headers = self.server.service.reply(self.path, sent)
        body = json.dumps(document).encode()
        usual = {"Content-Type": "application/json", "Content-Length": len(body)}
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in (usual | {"X-Elastic-Product": "Elasticsearch"} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)
        self.server.service.note_sent(status)

    do_POST = do_DELETE = do_GET


def _field(name, path, body=b"", default="0"):
    return dict(parse_qsl(f"{urlsplit(path).query}&{body.decode()}")).get(name, default)


def _after(item):
    """The token of the next page, if there is one."""
    return None if item == ITEMS[-1] else str(int(item) + 1)


def _side_by_side(ask):
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(ask, ITEMS))


def _chat(text):
    return [{"role": "user", "content": text}]


def pygithub(url):
    from github import Auth, Github

    github = Github(base_url=url, auth=Auth.Token("test"))
    return lambda: [user.login for user in github.get_users()]


def _github_page(url, path, body):
    item = _field("since", path)
    link = {"Link": f'<{url}/users?since={_after(item)}>; rel="next"'} if _after(item) else {}
    return [{"login": item}], link


def boto3(url):
    import boto3

    session = boto3.Session("test", "test", region_name="us-east-1")
    pages = session.client("lambda", endpoint_url=url).get_paginator("list_functions").paginate()
    return lambda: list(pages.search("Functions[].FunctionName"))


def _aws_page(url, path, body):
    item = _field("Marker", path)
    return {"Functions": [{"FunctionName": item}], "NextMarker": _after(item)}, {}


def _stripe_customers(url):
    import stripe

    stripe.enable_telemetry = False
    return stripe.StripeClient("sk_test_dummy", base_addresses={"api": url}).v1.customers


def stripe_pages(url):
    customers = _stripe_customers(url)
    return lambda: [customer.id for customer in customers.list().auto_paging_iter()]


def _stripe_page(url, path, body):
    item = _after(_field("starting_after", path, default="-1"))
    data = [{"object": "customer", "id": item}]
    return {"object": "list", "url": "/v1/customers", "data": data, "has_more": bool(_after(item))}, {}


def stripe_posts(url):
    customers = _stripe_customers(url)
    return lambda: _side_by_side(lambda item: customers.create({"name": item}).id)


def _stripe_customer(url, path, body):
    return {"object": "customer", "id": _field("name", path, body)}, {}


def slack(url):
    from slack_sdk import WebClient

    client = WebClient("xoxb-test", base_url=f"{url}/")
    return lambda: [user["id"] for page in client.users_list(limit=1) for user in page["members"]]


def _slack_page(url, path, body):
    item = _field("cursor", path, body)
    cursor = {"next_cursor": _after(item) or ""}
    return {"ok": True, "members": [{"id": item}], "response_metadata": cursor}, {}


def elasticsearch(url):
    from elasticsearch import Elasticsearch, helpers

    client = Elasticsearch(url, api_key="test")
    return lambda: [hit["_id"] for hit in helpers.scan(client, index="items")]


def _elasticsearch_page(url, path, body):
    number = int(json.loads(body).get("scroll_id", 0))
    hits = {"hits": [{"_id": item} for item in ITEMS[number : number + 1]]}
    return {"_scroll_id": str(number + 1), "_shards": {"successful": 1, "total": 1}, "hits": hits}, {}


def google_api(url):
    from googleapiclient.discovery import build

    options = {"api_endpoint": url}
    files = build("drive", "v3", developerKey="test", client_options=options, static_discovery=True).files()

    def names():
        request = files.list()
        while request is not None:
            page = request.execute()
            yield from (file["id"] for file in page["files"])
            request = files.list_next(request, page)

    return lambda: list(names())


def _drive_page(url, path, body):
    item = _field("pageToken", path)
    return {"files": [{"id": item}], "nextPageToken": _after(item)}, {}


def _langchain_model(url):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="small", base_url=url, api_key="test").with_config(max_concurrency=AT_ONCE)


def langchain_batch(url):
    model = _langchain_model(url)
    return lambda: [reply.content for reply in model.batch(ITEMS)]


def langchain_abatch(url):
    model = _langchain_model(url)
    return lambda: [reply.content for reply in asyncio.run(model.abatch(ITEMS))]


def _litellm():
    import litellm

    litellm.telemetry = False
    litellm.suppress_debug_info = True
    return litellm


def litellm_openai(url):
    completion = _litellm().completion

    def ask(item):
        reply = completion("openai/small", _chat(item), api_base=url, api_key="test")
        return reply.choices[0].message.content

    return lambda: _side_by_side(ask)


def litellm_anthropic_async(url):
    completion = _litellm().acompletion

    async def ask(item, room):
        async with room:
            reply = await completion("anthropic/small", _chat(item), api_base=url, api_key="test")
        return reply.choices[0].message.content

    async def main():
        room = asyncio.Semaphore(AT_ONCE)
        return await asyncio.gather(*map(ask, ITEMS, itertools.repeat(room)))

    return lambda: asyncio.run(main())


def _completion(url, path, body):
    call = json.loads(body)
    content = call["messages"][-1]["content"]
    call["messages"] = _chat(content if isinstance(content, str) else content[0]["text"])
    return json.loads(MockLlm().answer(path, json.dumps(call))[1]), {}


def google_genai(url):
    from google import genai

    client = genai.Client(vertexai=False, api_key="test", http_options={"base_url": url})
    return lambda: _side_by_side(lambda it: client.models.generate_content(model="small", contents=it).text)


def _gemini_answer(url, path, body):
    return {"candidates": [{"content": json.loads(body)["contents"][0]}]}, {}


JOBS = {
    pygithub: _github_page,
    boto3: _aws_page,
    stripe_pages: _stripe_page,
    stripe_posts: _stripe_customer,
    slack: _slack_page,
    elasticsearch: _elasticsearch_page,
    google_api: _drive_page,
    langchain_batch: _completion,
    langchain_abatch: _completion,
    litellm_openai: _completion,
    litellm_anthropic_async: _completion,
    google_genai: _gemini_answer,
}
# These read with POSTs. Only their user can say that one which got a bare 503 is safe to repeat.
_READ_WITH_POSTS = (slack, elasticsearch)


@dataclass
class Report:
    result: object  # The items, or the error as text.
    arrivals: list[float]
    statuses: list[int]
    requests_started: int
    task_attempts: int


def _run(job, service, work):
    idempotent = True if job in _READ_WITH_POSTS else None
    with service.serving(), http_queue(rate=f"{RATE}/s", idempotent=idempotent) as queue:
        queue.attach(service.url)
        task = queue.add(work)
        result = task.result() if task.exception() is None else repr(task.exception())
    return Report(result, service.arrivals, service.statuses, queue.stats().requests.started, task.attempts)


def _stay_on_loopback():
    look_up = socket.getaddrinfo

    def only_loopback(host, *args, **kwargs):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise socket.gaierror(socket.EAI_NONAME, f"{host} is not on loopback")
        return look_up(host, *args, **kwargs)

    socket.getaddrinfo = only_loopback
    os.environ.update(OFFLINE)


def run_all(outage):
    """Runs the jobs side by side, each with its own service and queue."""
    _stay_on_loopback()
    services = [Service(answer, outage) for answer in JOBS.values()]
    works = [job(service.url) for job, service in zip(JOBS, services, strict=True)]
    with ThreadPoolExecutor(len(JOBS)) as pool:
        reports = pool.map(_run, JOBS, services, works)
        return {job.__name__: report for job, report in zip(JOBS, reports, strict=True)}
