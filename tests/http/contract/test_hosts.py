"""One contract for every library when a host is attached, against real servers."""

import asyncio
import gc
import gzip
import io
import subprocess
import sys
import weakref
from contextlib import suppress

import pytest

from taskqueue import TaskTimeout, http_queue
from taskqueue.http._connection import causes
from taskqueue.testing import VirtualClock
from tests.http.attached import OTHER_DRIVERS, until
from tests.http.clients import PATIENCE
from tests.http.server import CUT, DROP, Answer

from .libraries import AWS, libraries, seen_by

PAYLOAD = b"the whole payload"
STORED = Answer(200, body=b"")  # botocore takes any other answer to an upload for an error.


def run_python(code, *args):
    done = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


# Pacing and retries


@libraries()
def test_requests_are_paced(attach, client, server, aside):
    clock = VirtualClock()
    queue = attach(server.url, rate="1/min", clock=clock)
    endpoint = server.script(200)
    client.fetch("GET", endpoint.url)
    second = aside(client.fetch, "GET", endpoint.url)
    until(lambda: queue.size == 1)
    clock.advance(59)
    assert endpoint.hits == 1
    clock.advance(5)
    assert second.result(PATIENCE) == (200, b"{}")


@libraries()
@pytest.mark.parametrize("step", [429, 500, DROP])
def test_each_attempt_is_seen_once(attach, client, server, step):
    queue = attach(server.url)
    endpoint = server.script(step, step, Answer(200, body=PAYLOAD))
    assert client.fetch("GET", endpoint.url) == (200, PAYLOAD)
    assert (endpoint.hits, seen_by(queue), queue.pending) == (3, 3, 0)


@libraries()
def test_the_last_error_is_the_librarys_own(attach, client, refusing_url):
    queue = attach(refusing_url)
    with pytest.raises(client.errors):
        client.fetch("GET", refusing_url + "0")
    assert (seen_by(queue), queue.pending) == (3, 0)


@libraries(but=AWS)
@pytest.mark.parametrize("step", [429, DROP])
def test_a_task_is_not_run_again_for_what_its_request_gave_up_on(attach, client, server, step):
    queue = attach(server.url)
    endpoint = server.script(step)
    client.add(queue, "GET", endpoint.url).exception(PATIENCE)
    assert (queue.stats().started, endpoint.hits) == (1, 3)


@libraries(but=AWS)
def test_a_post_that_may_be_done_is_sent_once(attach, client, server):
    attach(server.url)
    endpoint = server.script(DROP, 200)
    with pytest.raises(client.errors):
        client.fetch("POST", endpoint.url, body=PAYLOAD)
    assert endpoint.hits == 1


@libraries(but=["urllib"])
def test_a_connection_that_was_closed_during_the_wait_is_not_used(attach, client, server, aside):
    queue = attach(server.url)
    endpoint = server.script(STORED)
    client.fetch("PUT", endpoint.url, body=PAYLOAD)
    queue.pause()
    call = aside(client.fetch, "PUT", endpoint.url, body=PAYLOAD)
    until(lambda: queue.size == 1)
    server.hang_up(endpoint.ports[0])
    queue.resume()
    assert call.result(PATIENCE)[0] == 200
    assert client.loop or seen_by(queue) == 2  # A loop may hear of it too late.


@pytest.mark.parametrize("library", ["httpx", "httpx-async", "httpx2", "httpx2-async", "aiohttp"])
def test_a_request_is_not_sent_once_its_client_is_closed(attach, client, server, aside):
    queue = attach(server.url)
    endpoint = server.script(200)
    queue.pause()
    call = aside(client.fetch, "POST", endpoint.url)
    until(lambda: queue.size == 1)
    client.close_client()
    queue.resume()
    with pytest.raises(RuntimeError, match="closed"):
        call.result(PATIENCE)
    assert (endpoint.hits, queue.pending) == (0, 0)


@libraries()
def test_a_request_is_held_through_an_outage(attach, client, server, aside):
    clock = VirtualClock()
    attach(server.url, retry=..., patience=3600, clock=clock)
    endpoint = server.script(200, lambda _: 503 if clock.now() < 300 else 200)
    client.fetch("GET", endpoint.url)
    call = aside(client.fetch, "GET", endpoint.url)
    until(lambda: clock.advance(10) or call.done())
    assert call.result()[0] == 200
    assert 2 < endpoint.hits < 60


@libraries()
def test_cancelling_a_task_takes_its_request_out_of_the_line(attach, client, server):
    queue = attach(server.url)
    endpoint = server.script(Answer(429, {"Retry-After": "600"}))
    task = client.add(queue, "GET", endpoint.url)
    until(lambda: queue.size == 1 and queue.stats().throttled)
    task.cancel() if client.loop else task.abort()
    until(lambda: queue.pending == queue.size == 0)
    assert endpoint.hits == 1


@pytest.mark.parametrize("by", ["urllib3", "requests", "requests, attached itself"])
def test_each_of_urllib3s_own_retries_is_seen(attach, server, session, by):
    urllib3 = pytest.importorskip("urllib3")
    retries = urllib3.Retry(5, status_forcelist=[500])
    session.mount("http://", pytest.importorskip("requests").adapters.HTTPAdapter(max_retries=retries))
    queue = attach(session if "itself" in by else server.url, retry=0)
    endpoint = server.script(500, DROP, 500, 200)
    with urllib3.PoolManager(retries=retries) as pool:
        (pool if by == "urllib3" else session).request("GET", endpoint.url)
    assert (endpoint.hits, seen_by(queue), queue.pending) == (4, 4, 0)


@pytest.mark.slow
@pytest.mark.parametrize("library", AWS)
@pytest.mark.parametrize(
    ("method", "step", "idempotent", "hits"),
    [
        ("GET", 500, None, 3),
        ("GET", DROP, None, 3),
        ("POST", 429, None, 3),
        ("POST", DROP, True, 3),
        ("POST", 500, False, 1),
        # The queue would not repeat these, so botocore's own two attempts hold.
        ("POST", 500, None, 2),
        ("POST", DROP, None, 2),
        ("POST", Answer(408, body=b"<Error><Code>RequestTimeout</Code></Error>"), None, 2),
    ],
)
def test_botocores_retries_do_not_multiply(attach, connect, server, method, step, idempotent, hits):
    attach(server.url, idempotent=idempotent)
    client = connect(attempts=2)
    endpoint = server.script(step)
    with suppress(client.errors):
        client.fetch(method, endpoint.url)
    assert endpoint.hits == hits


@pytest.mark.slow
@pytest.mark.parametrize("library", AWS)
@pytest.mark.parametrize("idempotent", [None, False])
@pytest.mark.parametrize(
    ("status", "code"),
    [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed"), (400, "PriorRequestNotComplete")],
)
def test_botocore_still_acts_on_errors_that_only_it_understands(
    attach, connect, server, idempotent, status, code
):
    attach(server.url, idempotent=idempotent)
    error = f"<Error><Code>{code}</Code><Region>eu-west-1</Region></Error>"
    endpoint = server.script(Answer(status, body=error.encode()), 200)
    assert connect(attempts=2).fetch("GET", endpoint.url)[0] == 200


# Bodies


@libraries()
def test_an_upload_is_sent_again_whole(attach, client, server):
    attach(server.url)
    endpoint = server.script(429, DROP, STORED)
    assert client.fetch("PUT", endpoint.url, body=PAYLOAD)[0] == 200
    assert endpoint.bodies == [PAYLOAD] * 3


@libraries(but=["httpx-async", "httpx2-async", "httplib2"])
def test_a_file_is_sent_again_from_its_start(attach, client, server):
    attach(server.url)
    endpoint = server.script(429, STORED)
    assert client.fetch("PUT", endpoint.url, body=io.BytesIO(PAYLOAD))[0] == 200
    assert endpoint.bodies == [PAYLOAD] * 2


@libraries(but=AWS)
@pytest.mark.parametrize("size", [1, 20_000])
def test_the_last_refusal_is_handed_on_whole(attach, client, server, size):
    queue = attach(server.url)
    assert client.fetch("GET", server.script(Answer(429, body=PAYLOAD * size)).url) == (429, PAYLOAD * size)
    until(lambda: queue.pending == 0)


@libraries(but=["urllib", *AWS])
def test_a_zipped_body_in_chunks_is_decoded_once(attach, client, server):
    attach(server.url)
    headers = {"Content-Encoding": "gzip", "Transfer-Encoding": "chunked"}
    for status in (200, 404):
        url = server.script(Answer(status, headers, gzip.compress(PAYLOAD))).url
        assert client.fetch("GET", url) == (status, PAYLOAD)


@libraries(but=["aiohttp", "urllib", *AWS])  # Those hand a reply over before its body is read.
def test_a_body_that_breaks_off_unseen_is_retried(attach, client, server):
    queue = attach(server.url)
    assert client.fetch("GET", server.script(CUT, Answer(200, body=PAYLOAD)).url) == (200, PAYLOAD)
    assert seen_by(queue) == 2


@libraries(but=["httplib2", *AWS])
@pytest.mark.parametrize("status", [200, 404])
def test_a_streamed_body_that_breaks_off_raises_for_its_reader(attach, client, server, status):
    queue = attach(server.url)
    endpoint = server.script(Answer(status, {"Content-Length": "9", "Connection": "close"}))
    response = client.open("GET", endpoint.url)
    with pytest.raises(client.errors):
        client.read(response)
    until(lambda: queue.pending == 0)
    assert endpoint.hits == (3 if status == 200 else 1)


@libraries(but=["httplib2"])
@pytest.mark.parametrize("ending", ["read", "release", "drop"])
def test_a_streamed_reply_holds_its_slot(attach, client, server, rest, aside, ending):
    queue = attach(server.url, concurrency=1)
    responses = [client.open("GET", server.script(Answer(200, body=PAYLOAD, rest_after=rest)).url)]
    endpoint = server.script(200)
    waiting = aside(client.fetch, "GET", endpoint.url)
    until(lambda: queue.size == 1)
    assert endpoint.hits == 0
    if ending == "read":
        rest.set()
        assert client.read(responses[0]) == PAYLOAD
    elif ending == "release":
        client.release(responses[0])
    else:
        responses.clear()
        if queue.size:
            gc.collect(1)
    assert waiting.result(PATIENCE) == (200, b"{}")


@libraries(but=["urllib", *AWS])
def test_one_pooled_connection_serves_every_attempt(attach, client, server):
    attach(server.url)
    endpoint = server.script(429, 200, 404, 429, 200, 404)
    for _ in range(2):
        client.fetch("GET", endpoint.url)
        client.read(client.open("GET", endpoint.url))
    assert (endpoint.hits, len(set(endpoint.ports))) == (6, 1)


@pytest.mark.parametrize("streams", [False, True])
def test_a_pool_of_one_gets_its_connection_back(attach, server, streams):
    urllib3 = pytest.importorskip("urllib3")
    attach(server.url)
    large = Answer(500, body=PAYLOAD * 20_000)
    with urllib3.HTTPConnectionPool("127.0.0.1", server.server_port, maxsize=1, block=True) as pool:
        for steps in [(200,), (Answer(204, body=b""),), (404,), (DROP, 200), (large, 200), (large,)]:
            url = server.script(*steps).url.removeprefix(server.url)
            assert pool.request("GET", url, preload_content=not streams, pool_timeout=0).data is not None
            assert pool.pool.qsize() == 1


def test_a_streamed_request_that_never_left_does_not_mark_a_later_one(attach, server):
    httpx = pytest.importorskip("httpx")
    attach(server.url)
    request = httpx.Request("GET", server.script(CUT, 200).url)
    with httpx.Client(verify=False) as client:
        with pytest.raises(TypeError, match="auth"):
            client.send(request, stream=True, auth=0)
        assert client.send(request).content == b"{}"


# Routes


@libraries(but=AWS)
@pytest.mark.parametrize(("attached", "seen"), [("both", 3), ("first", 1), ("last", 2)])
def test_each_hop_of_a_redirect_goes_by_its_own_host(attach, client, server, other, attached, seen):
    queue = attach({"both": "127.0.0.1", "first": other.url, "last": server.url}[attached])
    target = server.script(429, 200)
    status, _ = client.fetch("GET", other.redirect(302, target.url).url)
    assert (status, seen_by(queue)) == (429 if attached == "first" else 200, seen)


@libraries()
def test_tls_is_kept(attach, connect, private):
    server, certificate = private
    queue = attach(server.url)
    url = server.script(429, DROP, 200).url
    assert connect(authority=certificate).fetch("GET", url) == (200, b"{}")
    stranger = connect()
    with pytest.raises(stranger.errors, match=r"(?i)certificate"):
        stranger.fetch("GET", url)
    assert seen_by(queue) == 4


@libraries(but=["httplib2"])  # It only tunnels.
def test_a_proxy_is_kept(attach, connect, server, refusing_url):
    queue = attach(refusing_url)
    endpoint = server.script(429, DROP, 200)
    url = endpoint.url.replace(server.url + "/", refusing_url)
    assert connect(proxy=server.url).fetch("GET", url) == (200, b"{}")
    assert [target.removesuffix("/key") for target in endpoint.targets] == [url] * 3
    assert seen_by(queue) == 3


@libraries()
def test_a_tunnel_is_dug_again_for_a_retry(attach, connect, other, private):
    server, certificate = private
    queue = attach(server.url)
    other.tunnels.clear()
    client = connect(proxy=other.url, authority=certificate)
    assert client.fetch("GET", server.script(DROP, 200).url) == (200, b"{}")
    assert (len(other.tunnels), seen_by(queue)) == (2, 2)


@pytest.mark.parametrize("library", ["httpx2", "requests", "urllib3", "urllib"])
def test_a_request_passes_once_through_libraries_that_are_stacked(attach, client, server):
    httpx = pytest.importorskip("httpx")
    pytest.importorskip("httpx2")

    def send_below(request):
        status, body = client.fetch(request.method, str(request.url))
        return httpx.Response(status, content=body)

    queue = attach(server.url)
    endpoint = server.script(429, 200)
    assert httpx.Client(transport=httpx.MockTransport(send_below)).get(endpoint.url).status_code == 200
    assert (endpoint.hits, seen_by(queue)) == (2, 2)


def test_aiohttps_function_for_one_request_is_covered(attach, server):
    aiohttp = pytest.importorskip("aiohttp")
    queue = attach(server.url)

    async def get():
        async with aiohttp.request("GET", server.script(429, 200).url) as response:
            return response.status

    assert (asyncio.run(get()), seen_by(queue)) == (200, 2)


@libraries()
def test_the_queues_deadline_bounds_a_request(attach, client, server, library):
    attach(server.url, deadline=30)
    is_wrapped = library in ("requests", *AWS)  # They turn any `OSError` into an error of their own.
    with pytest.raises(client.errors if is_wrapped else TaskTimeout) as raised:
        client.fetch("GET", server.script(Answer(429, {"Retry-After": "600"})).url)
    assert TaskTimeout in map(type, causes(raised.value))


# Which queue


@libraries()
def test_nothing_changes_for_other_hosts_or_after_the_queue_ends(attach, connect, server, other):
    queue = attach(server.url)
    assert connect().fetch("GET", other.script(429, 200).url)[0] == 429
    queue.shutdown()
    assert connect().fetch("GET", server.script(429, 200).url)[0] == 429
    assert seen_by(queue) == 0


def test_a_subclass_of_a_client_may_call_super(attach, server):
    httpx = pytest.importorskip("httpx")

    class Client(httpx.Client):
        def _send_handling_redirects(self, *args, **options):
            return super()._send_handling_redirects(*args, **options)

    attach(server.url)
    with Client(verify=False) as client:
        assert client.get(server.script(429, 200).url).status_code == 200


@libraries(but=AWS)
def test_the_latest_attach_wins_and_then_the_earlier_holds_again(attach, client, server):
    earlier = attach(server.url)
    later = attach("127.0.0.*")
    url = server.script(200).url
    client.fetch("GET", url)
    assert (seen_by(earlier), seen_by(later)) == (0, 1)
    later.shutdown()
    client.fetch("GET", url)
    assert (seen_by(earlier), seen_by(later)) == (1, 1)


@libraries(but=OTHER_DRIVERS)
def test_a_client_that_is_attached_keeps_its_own_queue(attach, client, server):
    own = attach(client.client)
    hosts = attach(server.url)
    assert client.fetch("GET", server.script(429, 200).url)[0] == 200
    assert (seen_by(own), seen_by(hosts)) == (2, 0)


@pytest.mark.parametrize(
    ("host", "covered", "not_covered"),
    [
        ("api.example", "https://api.example:8443/a", "https://api.example.org"),
        ("api.example:8000", "http://api.example:8000", "http://api.example"),
        ("api.example:443", "https://api.example", "https://api.example:8443"),
        ("https://me:secret@api.example/v1?a=b", "https://api.example/v2", "https://api.example:8443"),
        ("*.example", "https://a.b.example", "https://example"),
        (" API.Example\n", "https://api.EXAMPLE.", "https://myapi.example"),
        ("HTTP://[::1]:8000", "http://[::1]:8000", "http://[::1]"),
        ("bücher.example", "https://bücher.example", "https://bucher.example"),
    ],
)
def test_the_forms_of_a_host(attach, host, covered, not_covered):
    httpx = pytest.importorskip("httpx")
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200)))
    queue = attach(host)
    client.get(not_covered)
    assert seen_by(queue) == 0
    client.get(covered)
    assert seen_by(queue) == 1


@pytest.mark.parametrize(
    "text", ["", " ", ".", "a..b", "a b", "a,b", "/path", "https://", "ftp://a", "a:port", "a:99999", "::1"]
)
def test_text_that_is_no_host_is_refused(queue, text):
    with pytest.raises(ValueError, match="takes a host such as"):
        queue.attach(text)


# Imports


def test_nothing_is_patched_before_the_first_http_queue_nor_imported_by_it():
    code = """
import sys, urllib.request
def state():
    return list(sys.meta_path), urllib.request.AbstractHTTPHandler.do_open
before = state()
import taskqueue
taskqueue.TaskQueue()
print(state() == before)
taskqueue.http_queue().attach("api.example")
print(state() == before, {"httpx", "requests", "aiohttp", "urllib3"} & set(sys.modules))
"""
    assert run_python(code).split() == ["True", "False", "set()"]


def test_a_library_may_be_imported_after_attach(server):
    for name in ("httpx", "requests", "aiohttp"):
        pytest.importorskip(name)
    code = """
import asyncio, sys, taskqueue
queue = taskqueue.http_queue(rate=None)
url = queue.attach(sys.argv[1])
import aiohttp, httpx, requests, urllib.request
async def get():
    async with aiohttp.request("GET", url) as response:
        await response.read()
asyncio.run(get())
httpx.get(url, verify=False)
requests.get(url)
urllib.request.urlopen(url).read()
print(queue.stats().requests.started, type(httpx.__loader__).__name__)
"""
    assert run_python(code, server.script(200).url) == "4 SourceFileLoader"


def test_an_unknown_version_raises_only_from_attach(tmp_path):
    (tmp_path / "httplib2.py").write_text("__version__ = '99'\nclass Http: pass")
    code = """
import sys, taskqueue
sys.path.insert(0, sys.argv[1])
queue = taskqueue.http_queue()
import httplib2
try:
    queue.attach("api.example")
except RuntimeError as error:
    print(error)
"""
    assert "does not know this version of httplib2 99" in run_python(code, str(tmp_path))


def test_an_unknown_version_fails_the_attach_of_a_host(queue, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("urllib3").HTTPConnectionPool, "_make_request", lambda pool: None)
    with pytest.raises(RuntimeError, match=r"version of urllib3.*2\.0 or later"):
        queue.attach("api.example")


def test_a_queue_that_has_ended_is_not_kept_for_its_host():
    with http_queue() as queue:
        queue.attach("ended.example")
    kept = weakref.ref(queue)
    del queue
    gc.collect()
    assert kept() is None


@pytest.mark.slow
def test_httpx_on_trio_passes_untouched_with_one_warning(server):
    pytest.importorskip("trio")
    code = """
import logging, sys, httpx, taskqueue, trio
logging.basicConfig(stream=sys.stdout, format="%(levelname)s")
url = taskqueue.http_queue().attach(sys.argv[1])
async def main():
    async with httpx.AsyncClient(verify=False) as client:
        print([(await client.get(url)).status_code for _ in range(2)])
trio.run(main)
"""
    assert run_python(code, server.script(429, 200).url) == "WARNING\n[429, 200]"
