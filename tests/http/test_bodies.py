"""A retry never sends an empty or partial body."""

import asyncio
import io
import itertools
import tempfile
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest

from taskqueue import TaskFailed, http_queue

from .clients import urlopen
from .fakes import Response
from .server import CUT

PAYLOAD = b"the whole payload"


@pytest.fixture
def endpoint(server):
    return server.script(429, 200)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "upload").write_bytes(PAYLOAD)
    return tmp_path / "upload"


@pytest.fixture(params=["file", "buffer", "temporary file"])
def file(request, path):
    if request.param == "temporary file":
        with tempfile.TemporaryFile() as temporary:
            temporary.write(PAYLOAD)
            temporary.seek(0)
            yield temporary
    else:
        with path.open("rb") if request.param == "file" else io.BytesIO(PAYLOAD) as opened:
            yield opened


def chunks():
    yield PAYLOAD[:5]
    yield PAYLOAD[5:]


def whole_bodies(endpoint):
    assert all(PAYLOAD in body for body in endpoint.bodies)
    return len(endpoint.bodies)


# Requests that the queue carries

UPLOADS = {
    "data": lambda session, url, file: session.put(url, data=file),
    "files": lambda session, url, file: session.post(url, files={"upload": file}),
    "read first": lambda session, url, file: session.put(url, file.read()),
    "record": lambda session, url, file: session.put(url, SimpleNamespace(source=file).source),
}


@pytest.mark.parametrize("upload", UPLOADS)
def test_a_file_is_sent_whole_again(queue, session, endpoint, file, upload):
    assert queue.add(UPLOADS[upload], session, endpoint.url, file).result().status_code == 200
    assert whole_bodies(endpoint) == 2


def test_a_generator_is_sent_once(queue, session, endpoint, logged):
    error = queue.add(lambda: session.put(endpoint.url, chunks())).exception()
    assert isinstance(error, TaskFailed) and error.value.status_code == 429
    assert whole_bodies(endpoint) == 1
    assert any("its body can be read only once" in line for line in logged())


@pytest.mark.parametrize("body", [chunks, lambda: map(bytes, chunks()), lambda: iter([PAYLOAD])])
def test_a_task_is_not_run_again_on_an_iterator_that_came_in_its_item(queue, session, endpoint, body):
    task = queue.options(rerun=True).add(lambda item: session.put(*item), (endpoint.url, body()))
    assert "can be read only once" in str(task.exception())
    assert whole_bodies(endpoint) == 1


@pytest.mark.parametrize(("status", "sent"), [(429, 2), (504, 1), (CUT, 1)])
def test_a_task_that_forbids_repeats_is_run_again_only_after_a_refusal(
    queue, session, server, logged, status, sent
):
    endpoint = server.script(status, 200)
    view = queue.options(rerun=True, idempotent=False)

    def upload():
        with session.put(endpoint.url, chunks(), stream=True) as response:
            response.raise_for_status()
            return response.content

    task = view.add(upload)
    assert (task.exception() is None, whole_bodies(endpoint)) == (sent == 2, sent)
    assert not any("give rerun=True" in line for line in logged())


def test_a_reader_that_cannot_seek_is_sent_once(queue, endpoint):
    class Reader:
        left = PAYLOAD

        def read(self, size):
            chunk, self.left = self.left[:size], self.left[size:]
            return chunk

    with pytest.importorskip("urllib3").PoolManager(retries=False) as pool:
        assert isinstance(queue.add(pool.request, "PUT", endpoint.url, body=Reader()).exception(), TaskFailed)
    assert whole_bodies(endpoint) == 1


def test_an_upload_before_a_refused_get_is_sent_once(queue, session, server, file):
    upload = server.script(200)
    check = server.script(429)
    task = queue.add(lambda: (session.put(upload.url, data=file), session.get(check.url))[1])
    assert isinstance(task.exception(), TaskFailed)
    assert whole_bodies(upload) == 1


def test_urllib_sends_only_whole_files(queue, endpoint, file):
    task = queue.add(urlopen, urllib.request.Request(endpoint.url, file))
    (task.exception() or task.result()).close()
    assert whole_bodies(endpoint) >= 1


@pytest.mark.parametrize("package", ["httpx", "httpx2"])
def test_httpx_sends_only_whole_files(queue, endpoint, file, package):
    with pytest.importorskip(package).Client(trust_env=False) as client:
        queue.add(client.send, client.build_request("PUT", endpoint.url, content=file)).exception()
    assert whole_bodies(endpoint) >= 1


@pytest.mark.parametrize("kind", ["file", "buffer", "form", "generator"])
def test_aiohttp_sends_only_whole_bodies(queue, endpoint, path, kind):
    aiohttp = pytest.importorskip("aiohttp")

    async def generate():
        yield PAYLOAD

    async def main(file):
        makers = {
            "file": lambda: file,
            "buffer": lambda: io.BytesIO(PAYLOAD),
            "form": lambda: aiohttp.FormData({"upload": file}),
            "generator": generate,
        }
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            with suppress(aiohttp.ClientResponseError):
                (await queue.add_async(session.put, endpoint.url, data=makers[kind]())).close()

    with path.open("rb") as file:
        asyncio.run(main(file))
    assert whole_bodies(endpoint) >= 1


# Tasks whose call the queue cannot see, and which it therefore runs again


class UnseenApi:
    """Refuses the first call."""

    def __init__(self):
        self.bodies = []

    def put(self, source):
        self.bodies.append(source.read() if hasattr(source, "read") else b"".join(source))
        return Response(429 if len(self.bodies) == 1 else 200, method="PUT")


@dataclass
class Upload:
    source: object


SPELLINGS = {
    "tuple": lambda add, api, source: add(lambda item: api.put(item[1]), ("name", source)),
    "list": lambda add, api, source: add(lambda item: api.put(item[1]), ["name", source]),
    "dict": lambda add, api, source: add(lambda item: api.put(item["body"]), {"body": source}),
    "dataclass": lambda add, api, source: add(lambda item: api.put(item.source), Upload(source)),
    "keyword": lambda add, api, source: add(api.put, source=source),
    "positional": lambda add, api, source: add(api.put, source),
    "partial": lambda add, api, source: add(partial(api.put, source=source)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_of_an_unseen_call_is_rewound(queue, file, spelling):
    api = UnseenApi()
    task = SPELLINGS[spelling](queue.add, api, file)
    assert task.result().status_code == 200
    assert api.bodies == [PAYLOAD, PAYLOAD]


@pytest.mark.parametrize("open_output", [io.BytesIO, tempfile.TemporaryFile])
def test_an_output_that_comes_in_each_item_is_not_rewound(queue, open_output):
    api = UnseenApi()

    def send(item):
        item["output"].write(b"row ")
        return api.put(chunks())

    with open_output() as output:
        assert queue.add(send, {"output": output}).result().status_code == 200
        output.seek(0)
        assert output.read() == b"row row "


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_generator_of_an_unseen_call_bars_its_retry(queue, spelling):
    api = UnseenApi()
    with pytest.raises(TaskFailed, match="Open the file inside the task"):
        SPELLINGS[spelling](queue.add, api, chunks()).result()
    assert api.bodies == [PAYLOAD]


def test_a_closed_over_file_that_was_read_bars_the_retry(queue, file):
    """Other tasks may be reading it too, so it is not rewound."""
    api = UnseenApi()
    assert isinstance(queue.add(lambda: api.put(file)).exception(), TaskFailed)
    assert api.bodies == [PAYLOAD]


@pytest.mark.parametrize("counter", [itertools.count, lambda: (number for number in range(9))])
def test_a_counter_among_shared_settings_does_not_bar_a_retry(queue, counter):
    api = UnseenApi()
    ids = counter()
    next(ids)
    task = queue.add(lambda settings: api.put([b"%d" % next(settings["ids"])]), {"ids": ids})
    assert task.result().status_code == 200
    assert api.bodies == [b"1", b"2"]


@pytest.mark.parametrize("is_in_record", [False, True])
@pytest.mark.parametrize("status", [200, 429])
def test_an_asynchronous_file_is_sent_once(server, path, status, is_in_record):
    anyio = pytest.importorskip("anyio")
    httpx = pytest.importorskip("httpx")
    endpoint = server.script(status, 200)

    async def upload(item):
        async with httpx.AsyncClient() as client:
            return await client.put(endpoint.url, content=item[0] if is_in_record else item)

    async def main():
        async with await anyio.open_file(path, "rb") as file, http_queue(rerun=True) as queue:
            return (await queue.add_async(upload, (file,) if is_in_record else file)).status_code

    if status == 200:
        assert asyncio.run(main()) == 200
    else:
        with pytest.raises(TaskFailed, match="can be read only once"):
            asyncio.run(main())
    assert whole_bodies(endpoint) == 1


def test_a_log_file_does_not_bar_a_retry(queue, path):
    api = UnseenApi()

    def send(log):
        log.write("sending\n")
        return api.put(chunks())

    with path.open("w") as log:
        assert queue.add(send, log).result().status_code == 200
    assert path.read_text() == "sending\n" * 2


def test_a_generator_whose_own_source_refuses_it_is_not_sent_again_empty(server, queue):
    endpoint = server.script(200)

    def rows():
        yield PAYLOAD
        raise ConnectionRefusedError

    assert isinstance(queue.add(urlopen, endpoint.url, rows(), 5).exception(), OSError)
    assert queue.stats().requests.started == 1


def test_an_upload_that_is_refused_before_its_100_continue_sends_its_body_the_next_time():
    aiohttp = pytest.importorskip("aiohttp")
    refusals = [b"HTTP/1.1 429 Busy\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"]
    bodies = []

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        if refusals:
            writer.write(refusals.pop())
        else:
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            bodies.append(await reader.readexactly(len(PAYLOAD)))
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async def main():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as site, http_queue(retry=1) as queue:
            url = f"http://127.0.0.1:{site.sockets[0].getsockname()[1]}"
            async with queue.attach(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10))) as session:
                return (await session.put(url, data=PAYLOAD, expect100=True)).status

    assert (asyncio.run(main()), bodies) == (200, [PAYLOAD])
