"""A body that breaks off is resumed where its caller reads, and is never spliced from two contents."""

import gzip
import io
import itertools
import random
import shutil
import tracemalloc
from dataclasses import dataclass, field
from http.client import IncompleteRead

import pytest

from taskqueue import Backoff, Retry, http_queue
from tests.http.attached import until
from tests.http.clients import PATIENCE, urlopen
from tests.http.server import Answer

from .libraries import AWS, libraries, seen_by

CONTENT = random.Random(0).randbytes(150_000).hex().encode()
OTHER_CONTENT = CONTENT[::-1]
RANGES = {"ETag": '"1"', "Accept-Ranges": "bytes"}
DATED = {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT", "Date": "Tue, 02 Jan 2024 00:00:00 GMT"}
SERVERS = {
    "with ranges": RANGES,
    "with ranges by date": DATED | {"Accept-Ranges": "bytes"},
    "without ranges": {},
    "with a tag but no ranges": {"ETag": '"1"'},
    "in chunks": {"Transfer-Encoding": "chunked"},
}
TEN_TIMES = Retry(9, backoff=Backoff.fixed(0))
LEFT_ZIPPED = ("urllib", *AWS)  # They leave a `Content-Encoding` to their caller.


@dataclass
class File:
    """A step of a script. Its first answers break off, each at the next of `cuts`."""

    headers: dict
    content: bytes = CONTENT
    cuts: list = field(default_factory=lambda: [20_000, 70_000])
    stalls: bool = False
    bytes_sent: int = 0

    def __call__(self, asked):
        headers = self.headers
        start = 0
        is_same = asked["If-Range"] == (headers.get("ETag") or headers.get("Last-Modified"))
        if asked["Range"] and "Accept-Ranges" in headers and is_same:
            start = int(asked["Range"].removeprefix("bytes=").removesuffix("-"))
            headers = headers | {
                "Content-Range": f"bytes {start}-{len(self.content) - 1}/{len(self.content)}"
            }
        body = self.content[start:]
        cut_after = self.cuts.pop(0) - start if self.cuts else None
        self.bytes_sent += len(body[:cut_after])
        status = 206 if "Content-Range" in headers else 200
        return Answer(status, headers, body, cut_after=cut_after, stalls=self.stalls)


def download_as_task(client, url):
    with http_queue(rate=None) as queue:
        queue.attach("127.0.0.1")
        task = queue.add(client.download, url)
    assert (task.attempts, queue.pending) == (1, 0)
    return task.result()


@libraries()
@pytest.mark.parametrize("kind", SERVERS)
@pytest.mark.parametrize("is_zipped", [False, True], ids=["plain", "zipped"])
def test_a_download_that_is_cut_arrives_whole(attach, client, server, library, kind, is_zipped):
    queue = attach(server.url, retry=TEN_TIMES)
    file = File(SERVERS[kind], cuts=[20_000, 70_000, 70_001, 140_000])
    if is_zipped:
        file.content = gzip.compress(CONTENT)
        file.headers = file.headers | {"Content-Encoding": "gzip"}
    task = queue.add(client.download, server.script(file).url)
    assert task.result(PATIENCE) == (file.content if library in LEFT_ZIPPED else CONTENT)
    assert (task.attempts, seen_by(queue)) == (1, 5)
    until(lambda: queue.pending == 0)


@libraries(but=["httplib2"])  # It gives a body only once that is whole, so it asks for all of it again.
@pytest.mark.parametrize("way", ["download", "fetch"])
def test_with_ranges_no_byte_is_sent_twice(attach, client, server, way):
    attach(server.url)
    file = File(RANGES)
    url = server.script(file).url
    assert (client.download(url) if way == "download" else client.fetch("GET", url)[1]) == CONTENT
    assert file.bytes_sent == len(CONTENT)


@libraries(but=["httplib2"])
def test_by_default_any_number_of_cuts_is_outlasted_while_it_gets_further(client, server):
    file = File(RANGES, cuts=list(range(5000, 200_000, 5000)))
    assert download_as_task(client, server.script(file).url) == CONTENT


@libraries(but=["aiohttp"])  # Its driver's timeout is for the whole request.
def test_a_download_that_stalls_arrives_whole(attach, connect, server):
    attach(server.url, retry=TEN_TIMES)
    file = File(RANGES, cuts=[20_000], stalls=True)
    assert connect(timeout=0.5).download(server.script(file).url) == CONTENT


@pytest.mark.parametrize("library", ["httpx", "requests", "urllib"])
@pytest.mark.parametrize("again_at", [0, 10_000, 20_000])
def test_a_download_of_no_stated_length_outlasts_a_second_stall(connect, server, again_at):
    file = File(SERVERS["in chunks"], cuts=[20_000, again_at], stalls=True)
    assert download_as_task(connect(timeout=0.25), server.script(file).url) == CONTENT


@libraries(but=AWS)
def test_the_rest_is_asked_of_the_last_hop_of_a_redirect(attach, client, server, other):
    attach("127.0.0.1")
    first = other.redirect(302, server.script(File(RANGES)).url)
    assert (client.download(first.url), first.hits) == (CONTENT, 1)


@libraries()
def test_a_refusal_of_the_rest_is_waited_out(attach, client, server):
    attach(server.url, retry=TEN_TIMES)
    file = File(RANGES)
    assert client.download(server.script(file, 429, 502, file).url) == CONTENT


@libraries(but=["urllib3", "urllib", "httplib2"])  # They have no signer to ask.
def test_the_rest_is_signed_afresh(attach, client, server, library):
    attach(server.url)
    nonces = itertools.count()

    def sign(request, **_):
        request.headers["X-Nonce"] = str(next(nonces))
        return None if library in AWS else request

    async def middleware(request, handler):
        return await handler(sign(request))

    if library in AWS:
        client.fetch("GET", server.script(200).url)
        client.client.meta.events.register("before-sign", sign)
    elif library == "aiohttp":
        client.client._middlewares = (middleware,)
    else:
        client.client.auth = sign
    endpoint = server.script(File(RANGES))
    assert client.download(endpoint.url) == CONTENT
    assert [headers.get_all("X-Nonce") for headers in endpoint.headers] == [["0"], ["1"], ["2"]]


RECENT = {"Last-Modified": DATED["Date"], "Date": DATED["Date"], "Accept-Ranges": "bytes"}
WEAK = {"ETag": 'W/"1"', "Accept-Ranges": "bytes"}
THE_REST = {"Content-Range": f"bytes 20000-{len(CONTENT) - 1}/{len(CONTENT)}"}
CHANGES = {
    "a new tag": (RANGES, File(RANGES | {"ETag": '"2"'}, OTHER_CONTENT, [])),
    "no version": ({}, File({}, OTHER_CONTENT, [])),
    "a weak tag": (WEAK, File(WEAK, OTHER_CONTENT, [])),
    "within one second": (RECENT, File(RECENT, OTHER_CONTENT, [])),
    "longer": ({}, File({}, CONTENT + b"more", [])),
    "shorter than was read": (SERVERS["in chunks"], File(SERVERS["in chunks"], CONTENT[:100], [])),
    "If-Range is ignored": (RANGES, Answer(206, THE_REST | {"ETag": '"2"'}, OTHER_CONTENT[20_000:])),
    "another range": (RANGES, Answer(206, RANGES | {"Content-Range": "bytes 0-1/300000"}, b"ab")),
    "gone": (RANGES, 404),
}


@libraries(but=["httplib2"])
@pytest.mark.parametrize("change", CHANGES)
def test_content_that_has_changed_is_never_spliced(attach, client, server, change):
    headers, second = CHANGES[change]
    with pytest.raises(Exception) as bare:
        client.download(server.script(File(headers)).url)
    queue = attach(server.url)
    endpoint = server.script(File(headers), second)
    with pytest.raises(bare.type):
        client.download(endpoint.url)
    assert endpoint.hits == 2
    until(lambda: queue.pending == 0)


@libraries(but=["httplib2"])
@pytest.mark.parametrize(
    "file",
    [
        lambda: File({"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}),
        lambda: File(SERVERS["in chunks"], CONTENT * 5, [1_400_000]),
    ],
    ids=["events", "a long feed"],
)
def test_what_may_be_live_is_not_resumed(attach, client, server, file):
    endpoint = server.script(file())
    attach(server.url)
    with pytest.raises(Exception, match=r"(?i)incomplete|not completed|prematurely|broken"):
        client.download(endpoint.url)
    assert endpoint.hits == 1


@libraries(but=["httplib2", *AWS])
def test_the_reply_to_a_post_is_not_resumed(attach, client, server):
    attach(server.url)
    endpoint = server.script(File(RANGES))
    with pytest.raises(client.errors):
        client.read(client.open("POST", endpoint.url))
    assert endpoint.hits == 1


def copied(file):
    target = io.BytesIO()
    shutil.copyfileobj(file, target)
    return target.getvalue()


def read_into(file):
    buffer = bytearray(len(CONTENT))
    return bytes(buffer[: file.readinto(buffer)])


WAYS = {
    "urllib3's stream": ("urllib3", lambda response: b"".join(response.stream(1000))),
    "requests' raw": ("requests", lambda response: copied(response.raw)),
    "requests' lines": ("requests", lambda response: b"".join(response.iter_lines())),
    "urlopen, copied": ("urllib", copied),
    "urlopen, by lines": ("urllib", b"".join),
    "urlopen, into a buffer": ("urllib", read_into),
    "boto3's Body": ("botocore", lambda response: b"".join(response.body.iter_chunks())),
    "httpx's raw pieces": ("httpx", lambda response: b"".join(response.iter_raw())),
}


@pytest.mark.parametrize(("library", "read"), WAYS.values(), ids=WAYS)
def test_every_way_of_reading_gets_the_whole_or_an_error(attach, client, server, read):
    attach(server.url)
    assert read(client.open("GET", server.script(File({})).url)) == CONTENT
    with pytest.raises(Exception, match=r"IncompleteRead|bytes expected|peer closed"):
        read(client.open("GET", server.script(File({}), 404).url))


def test_half_a_file_is_no_success(server):
    def download(url):
        with urlopen(url, timeout=PATIENCE) as response:
            return copied(response)

    with http_queue() as queue:
        task = queue.add(download, server.script(File({}), 404).url)
    assert isinstance(task.exception(), IncompleteRead)


def test_a_pool_of_one_connection_can_resume(attach, server):
    urllib3 = pytest.importorskip("urllib3")
    attach(server.url, concurrency=1)
    with urllib3.HTTPConnectionPool("127.0.0.1", server.server_port, maxsize=1, block=True) as pool:
        for _ in range(2):
            path = server.script(File(RANGES)).url.removeprefix(server.url)
            assert pool.request("GET", path, preload_content=False, pool_timeout=0).data == CONTENT


@pytest.mark.parametrize("library", ["urllib"])
def test_what_the_caller_has_had_is_not_kept(attach, client, server):
    attach(server.url)
    content = bytes(30_000_000)
    headers = {"Content-Length": str(len(content)), "Connection": "close"}
    url = server.script(Answer(200, headers, content[:20_000_000]), Answer(200, body=content)).url
    tracemalloc.start()
    try:
        response = client.open("GET", url)
        size = sum(map(len, iter(lambda: response.read(65536), b"")))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size == len(content)
    assert peak < 8_000_000  # A few pieces of a megabyte are alive at once, as many as the timing brings.
