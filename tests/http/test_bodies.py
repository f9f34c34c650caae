"""A retry never sends an empty or partial body."""

import asyncio
import csv
import io
import itertools
import sqlite3
import sys
import tempfile
import threading
import urllib.request
import zipfile
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import IO, Any
from unittest.mock import MagicMock

import pytest

from taskqueue import Event, Retry, TaskFailed, TaskQueue, http_queue

from .clients import urlopen
from .server import Endpoint, Server

PAYLOAD = b"the whole payload"


@pytest.fixture
def endpoint(server: Server) -> Endpoint:
    return server.script(429, 200)


@pytest.fixture
def path(tmp_path: Path) -> Path:
    (tmp_path / "upload").write_bytes(PAYLOAD)
    return tmp_path / "upload"


@pytest.fixture(params=["file", "buffer", "temporary file"])
def file(request: pytest.FixtureRequest, path: Path) -> Iterator[IO[bytes]]:
    if request.param == "temporary file":
        with tempfile.TemporaryFile() as temporary:
            temporary.write(PAYLOAD)
            temporary.seek(0)
            yield temporary
    else:
        with path.open("rb") if request.param == "file" else io.BytesIO(PAYLOAD) as opened:
            yield opened


def chunks() -> Iterator[bytes]:
    yield PAYLOAD[:5]
    yield PAYLOAD[5:]


def assert_not_retried(task: "Future[Any]", endpoint: Endpoint) -> TaskFailed:
    with pytest.raises(TaskFailed, match=r"Open the file inside the task.*attach") as caught:
        task.result()
    (body,) = endpoint.bodies
    assert PAYLOAD in body
    return caught.value


def assert_sent_whole(task: "Future[Any]", endpoint: Endpoint) -> None:
    task.result()
    assert [PAYLOAD in body for body in endpoint.bodies] == [True, True]


def assert_retried(task: "Future[Any]", endpoint: Endpoint) -> None:
    task.result()
    assert endpoint.hits == 2


@dataclass
class Upload:
    session: Any
    url: str
    source: Any

    def send(self) -> Any:
        return self.session.put(self.url, self.source)

    def __call__(self) -> Any:
        return self.send()


def put(session: Any, url: str, source: Any) -> Any:
    return session.put(url, source)


def script(session: Any, url: str, source: Any) -> Any:
    return eval("lambda: session.put(url, source)", {"session": session, "url": url, "source": source})


SPELLINGS: dict[str, Callable[..., Any]] = {
    "keyword": lambda add, s, url, f: add(s.put, url, data=f),
    "positional": lambda add, s, url, f: add(s.put, url, f),
    "files": lambda add, s, url, f: add(s.post, url, files={"upload": f}),
    "nested files": lambda add, s, url, f: add(s.post, url, files=[("upload", ("name", f, "text/plain"))]),
    "partial": lambda add, s, url, f: add(partial(s.put, data=f), url),
    "closure": lambda add, s, url, f: add(lambda: s.put(url, data=f)),
    "closure that reads": lambda add, s, url, f: add(lambda: s.put(url, f.read())),
    "closure that wraps": lambda add, s, url, f: add(lambda: s.put(url, (f.read() for _ in range(1)))),
    "closure's closure": lambda add, s, url, f: (lambda send: add(lambda: send()))(lambda: s.put(url, f)),
    "default": lambda add, s, url, f: add(lambda source=f: s.put(url, source)),
    "helper": lambda add, s, url, f: add(put, s, url, f),
    "global": lambda add, s, url, f: add(script(s, url, f)),
    "method": lambda add, s, url, f: add(Upload(s, url, f).send),
    "callable": lambda add, s, url, f: add(Upload(s, url, f)),
    "record": lambda add, s, url, f: add(lambda job: s.put(url, job.source), SimpleNamespace(source=f)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_open_file(queue: TaskQueue, session: Any, endpoint: Endpoint, file: Any, spelling: str) -> None:
    task = SPELLINGS[spelling](queue.add, session, endpoint.url, file)
    if spelling in ("keyword", "positional", "files", "nested files", "partial", "helper", "record"):
        assert_sent_whole(task, endpoint)
    else:
        assert assert_not_retried(task, endpoint).value.status_code == 429


@pytest.mark.parametrize("spelling", ["keyword", "positional", "partial", "closure", "helper", "method"])
def test_a_generator(queue: TaskQueue, session: Any, endpoint: Endpoint, spelling: str) -> None:
    assert_not_retried(SPELLINGS[spelling](queue.add, session, endpoint.url, chunks()), endpoint)


def test_a_reader_of_the_users_own(queue: TaskQueue, endpoint: Endpoint) -> None:
    class Reader:
        left = PAYLOAD

        def read(self, size: int) -> bytes:
            chunk, self.left = self.left[:size], self.left[size:]
            return chunk

    with pytest.importorskip("urllib3").PoolManager(retries=False) as pool:
        assert_not_retried(queue.add(pool.request, "PUT", endpoint.url, body=Reader()), endpoint)


@pytest.mark.parametrize("make", [tempfile.NamedTemporaryFile, tempfile.SpooledTemporaryFile])
def test_a_wrapped_file(queue: TaskQueue, session: Any, endpoint: Endpoint, make: Any) -> None:
    with make() as file:
        file.write(PAYLOAD)
        file.seek(0)
        assert_not_retried(queue.add(lambda: session.put(endpoint.url, file.read())), endpoint)


def test_a_text_buffer(queue: TaskQueue, session: Any, endpoint: Endpoint) -> None:
    table = io.StringIO(PAYLOAD.decode())
    assert_not_retried(queue.add(lambda: session.post(endpoint.url, files={"table": table})), endpoint)


def test_an_upload_before_a_refused_get(queue: TaskQueue, session: Any, server: Server, file: Any) -> None:
    upload, check = server.script(200), server.script(429)
    assert_not_retried(
        queue.add(lambda: (session.put(upload.url, data=file), session.get(check.url))[1]), upload
    )


def test_a_urllib_request(queue: TaskQueue, endpoint: Endpoint, file: Any) -> None:
    error = assert_not_retried(queue.add(urlopen, urllib.request.Request(endpoint.url, file)), endpoint)
    assert isinstance(error.__cause__, urllib.request.HTTPError)
    error.__cause__.close()


@pytest.mark.parametrize("package", ["httpx", "httpx2"])
def test_an_httpx_request(queue: TaskQueue, endpoint: Endpoint, file: Any, package: str) -> None:
    with pytest.importorskip(package).Client(trust_env=False) as client:
        request = client.build_request("PUT", endpoint.url, content=file)
        assert_not_retried(queue.add(client.send, request), endpoint)


class SlowToClose(io.BufferedReader):
    """aiohttp closes a body on another thread, which may get to it only once a retry is under way."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        self.may_close = threading.Event()

    def close(self) -> None:
        self.may_close.wait()
        super().close()


@pytest.mark.parametrize("kind", ["method", "helper", "helper that raises its own error", "unsent"])
def test_a_file_that_aiohttp_has_yet_to_close(
    queue: TaskQueue, endpoint: Endpoint, refusing_url: str, path: Path, kind: str
) -> None:
    aiohttp = pytest.importorskip("aiohttp")

    async def upload(session: Any, file: IO[bytes]) -> Any:
        return await session.put(endpoint.url, data=file)

    async def upload_and_time_out(session: Any, file: IO[bytes]) -> None:
        await upload(session, file)
        raise asyncio.TimeoutError

    async def main(file: SlowToClose) -> None:
        async with aiohttp.ClientSession() as session:
            try:
                if kind == "method":
                    await queue.add_async(session.put, endpoint.url, data=file)
                elif kind == "helper":
                    await queue.add_async(upload, session, file)
                elif kind == "unsent":
                    await queue.add_async(session.put, refusing_url, data=file)
                else:
                    retry = Retry(1, on=asyncio.TimeoutError)
                    await queue.options(retry=retry).add_async(upload_and_time_out, session, file)
            finally:
                file.may_close.set()

    with SlowToClose(path) as file, pytest.raises(TaskFailed, match="inside the task"):
        asyncio.run(main(file))
    assert endpoint.hits == (kind != "unsent")


@pytest.mark.parametrize("on", [None, Exception])
@pytest.mark.parametrize("kind", ["form", "closure"])
def test_an_unsent_file_that_aiohttp_closes_before_the_retry(
    refusing_url: str, path: Path, kind: str, on: Any
) -> None:
    aiohttp = pytest.importorskip("aiohttp")

    def close_on_retry(event: Event) -> None:
        if event.kind == "retrying":
            file.may_close.set()
            file.close()

    async def main() -> None:
        async with aiohttp.ClientSession() as session:
            try:
                if kind == "form":
                    await queue.add_async(session.put, refusing_url, data=aiohttp.FormData({"upload": file}))
                else:
                    await queue.add_async(lambda: session.put(refusing_url, data=file))
            finally:
                file.may_close.set()

    fails_clearly = pytest.raises(TaskFailed, match=r"got ClientConnectorError.*inside the task")
    queue = http_queue(retry=Retry(5, on=on), on_event=close_on_retry)
    with SlowToClose(path) as file, queue, fails_clearly:
        asyncio.run(main())


def test_an_open_file_that_aiohttp_is_not_given(queue: TaskQueue, endpoint: Endpoint, path: Path) -> None:
    aiohttp = pytest.importorskip("aiohttp")

    async def main() -> None:
        async with aiohttp.ClientSession() as session:
            task = queue.add_async(lambda: session.put(endpoint.url, data=Path(file.name).read_bytes()))
            (await task).close()

    with path.open("rb") as file:
        asyncio.run(main())
    assert endpoint.bodies == [PAYLOAD, PAYLOAD]


def test_a_streams_own_input_may_close_before_an_aiohttp_retry(endpoint: Endpoint, path: Path) -> None:
    aiohttp = pytest.importorskip("aiohttp")

    async def main() -> list[int]:
        def send(row: bytes) -> Any:
            return session.put(endpoint.url, data=row, headers={"From": file.name})

        async with aiohttp.ClientSession() as session, queue:
            return [task.result().status async for _, task in queue.stream_async(send, file)]

    queue = http_queue(on_event=lambda event: event.kind == "retrying" and file.close())
    with path.open("rb") as file:
        assert asyncio.run(main()) == [200]


def test_a_file_that_is_closed_while_it_is_looked_at(
    queue: TaskQueue, session: Any, endpoint: Endpoint, path: Path
) -> None:
    class ClosedMeanwhile(io.BufferedReader):
        def tell(self) -> int:
            """Once it has been read, answer as a real one can if another thread closes it just then."""
            if super().tell():
                self.close()
            return 0

    with ClosedMeanwhile(io.FileIO(path)) as file:
        assert_not_retried(queue.add(lambda: session.put(endpoint.url, data=file.read())), endpoint)


def test_a_buffer_given_to_aiohttp(queue: TaskQueue, endpoint: Endpoint) -> None:
    async def main() -> None:
        async with pytest.importorskip("aiohttp").ClientSession() as session:
            (await queue.add_async(session.put, endpoint.url, data=io.BytesIO(PAYLOAD))).close()

    asyncio.run(main())
    assert endpoint.bodies == [PAYLOAD, PAYLOAD]


@pytest.mark.parametrize("kind", ["file", "form", "generator"])
def test_aiohttp(queue: TaskQueue, endpoint: Endpoint, path: Path, kind: str) -> None:
    aiohttp = pytest.importorskip("aiohttp")

    async def generate() -> AsyncIterator[bytes]:
        yield PAYLOAD

    async def main(file: IO[bytes]) -> None:
        data = {"file": file, "form": aiohttp.FormData({"upload": file}), "generator": generate()}[kind]
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await queue.add_async(session.put, endpoint.url, data=data)

    with path.open("rb") as file, pytest.raises(TaskFailed, match="inside the task"):
        asyncio.run(main(file))
    assert endpoint.hits == 1


def test_a_body_made_inside_the_task_is_sent_whole(
    queue: TaskQueue, session: Any, server: Server, path: Path
) -> None:
    def upload(url: str) -> Any:
        with path.open("rb") as file:
            return session.put(url, data=file)

    for send in (upload, lambda url: session.put(url, data=chunks()), partial(session.put, data=PAYLOAD)):
        endpoint = server.script(429, 200)
        queue.add(send, endpoint.url).result()
        assert endpoint.bodies == [PAYLOAD, PAYLOAD]


def test_a_buffer_that_is_copied(queue: TaskQueue, session: Any, endpoint: Endpoint) -> None:
    buffer = io.BytesIO(PAYLOAD)
    assert_retried(queue.add(lambda: session.put(endpoint.url, data=buffer.getvalue())), endpoint)


def test_an_archive(queue: TaskQueue, session: Any, endpoint: Endpoint) -> None:
    with zipfile.ZipFile(io.BytesIO(), "w") as archive:
        archive.writestr("upload", PAYLOAD)
        assert_retried(queue.add(lambda: session.put(endpoint.url, data=archive.read("upload"))), endpoint)


@pytest.mark.parametrize("mode", ["w", "a", "a+", "w+", "memory"])
def test_a_log(queue: TaskQueue, session: Any, endpoint: Endpoint, path: Path, mode: str) -> None:
    with io.StringIO() if mode == "memory" else path.open(mode) as log:

        def send(same_log: IO[str]) -> Any:
            log.write("sending\n")
            print("sending", file=same_log, flush=True)
            print("sending", file=sys.stderr)
            return session.post(endpoint.url, data=PAYLOAD)

        assert_retried(queue.add(send, log), endpoint)


@pytest.mark.parametrize("mode", ["wb", "ab", "a+b"])
def test_an_output_file_passed_on(
    queue: TaskQueue, session: Any, endpoint: Endpoint, path: Path, mode: str
) -> None:
    def save(response: Any, output: Any) -> None:
        response.raise_for_status()
        output.write(response.content)

    with path.open(mode) as output:
        assert_retried(queue.add(lambda: save(session.post(endpoint.url, data=PAYLOAD), output)), endpoint)


def test_a_buffer_to_download_to(queue: TaskQueue, session: Any, endpoint: Endpoint) -> None:
    def download(url: str, output: IO[bytes]) -> None:
        response = session.get(url)
        response.raise_for_status()
        output.write(response.content)

    output = io.BytesIO()
    output.write(b"earlier downloads")
    assert_retried(queue.add(lambda: download(endpoint.url, output)), endpoint)


@pytest.mark.parametrize("make", [itertools.count, lambda: iter("abc")])
def test_an_unrelated_iterator(queue: TaskQueue, session: Any, endpoint: Endpoint, make: Any) -> None:
    ids = make()
    task = queue.add(lambda: session.post(endpoint.url, data=PAYLOAD, headers={"X-Id": str(next(ids))}))
    assert_retried(task, endpoint)


def test_an_input_file_that_the_task_leaves_alone(
    queue: TaskQueue, session: Any, endpoint: Endpoint, file: Any
) -> None:
    job = SimpleNamespace(url=endpoint.url, file=file)
    assert_retried(queue.add(lambda: session.post(job.url, data=PAYLOAD)), endpoint)


def test_a_cursor(queue: TaskQueue, session: Any, endpoint: Endpoint) -> None:
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:
        cursor = database.cursor()
        task = queue.add(lambda: cursor.execute("select 1") and session.post(endpoint.url, data=PAYLOAD))
        assert_retried(task, endpoint)


def test_a_mock(queue: TaskQueue) -> None:
    assert queue.add(MagicMock(side_effect=[ConnectionRefusedError(), "sent"])).result() == "sent"


def test_a_file_beside_a_large_form(queue: TaskQueue, session: Any, endpoint: Endpoint, file: Any) -> None:
    form = {str(row): [[n] for n in range(30)] for row in range(60)}
    task = queue.add(session.post, endpoint.url, data=form, files={"upload": ("name", file)})
    assert_sent_whole(task, endpoint)


@dataclass
class Document:
    name: str
    handle: IO[bytes]

    @property
    def source(self) -> IO[bytes]:
        return self.handle


@pytest.mark.parametrize("is_argument", [False, True])
def test_files_inside_records(queue: TaskQueue, session: Any, endpoint: Endpoint, is_argument: bool) -> None:
    docs = [Document(str(n), io.BytesIO(PAYLOAD)) for n in range(3)]

    def upload(docs: list[Document]) -> Any:
        return session.post(endpoint.url, files=[("f", (doc.name, doc.source)) for doc in docs])

    if is_argument:
        queue.add(upload, docs).result()
        assert [body.count(PAYLOAD) for body in endpoint.bodies] == [3, 3]
    else:
        assert_not_retried(queue.add(lambda: upload(docs)), endpoint)


@pytest.mark.parametrize("wrap", [lambda file: file, lambda file: Document("", file)], ids=["bare", "record"])
def test_a_file_far_down_a_list(queue: TaskQueue, session: Any, endpoint: Endpoint, wrap: Any) -> None:
    files = [wrap(io.BytesIO(PAYLOAD)) for _ in range(3000)]
    task = queue.add(lambda: session.put(endpoint.url, data=getattr(files[-1], "handle", None) or files[-1]))
    assert_not_retried(task, endpoint)


def test_a_file_is_put_back_where_it_was(queue: TaskQueue, session: Any, server: Server) -> None:
    queue.add(session.put, server.script(200).url, data=PAYLOAD).result()  # It is now known to have no file.
    endpoint, file = server.script(429, 429, 200), io.BytesIO(b"skipped" + PAYLOAD)
    file.seek(len(b"skipped"))
    queue.add(session.put, endpoint.url, data=file).result()
    assert endpoint.bodies == [PAYLOAD] * 3


def test_a_piece_of_a_shared_file(queue: TaskQueue, session: Any, endpoint: Endpoint) -> None:
    def send_next(file: IO[bytes]) -> Any:
        return session.put(endpoint.url, data=file.read(len(PAYLOAD)))

    assert_not_retried(queue.add(send_next, io.BytesIO(PAYLOAD * 2)), endpoint)


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_an_object_that_merely_has_a_read(
    queue: TaskQueue, session: Any, endpoint: Endpoint, method: str
) -> None:
    class Api:
        def read(self, id: int) -> Any:
            return session.request(method, endpoint.url, json={"id": id} if method == "POST" else None)

    assert_retried(queue.add(lambda api: api.read(1), Api()), endpoint)


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_request_with_no_body_is_never_denied(
    queue: TaskQueue, session: Any, endpoint: Endpoint, file: Any, method: str
) -> None:
    ids = (n for n in range(9))
    task = queue.add(
        lambda: session.request(method, endpoint.url, headers={"X-Id": f"{next(ids)} {file.read(1)}"})
    )
    assert_retried(task, endpoint)


def test_the_streams_own_input(queue: TaskQueue, session: Any, endpoint: Endpoint, path: Path) -> None:
    path.write_text("id\n" + "1\n" * 5000)
    with path.open() as file:
        rows = csv.DictReader(file)

        def send(row: object) -> Any:
            return session.post(endpoint.url, json=[row, rows.fieldnames, file.name])

        for _, task in itertools.islice(queue.stream(send, rows, buffersize=1), 1):
            assert task.result().status_code == 200


def test_an_iterator_that_a_library_keeps_for_itself(queue, session, endpoint, tmp_path, monkeypatch):
    library = ModuleType("numbering")
    library.__file__ = str(tmp_path / "site-packages" / "numbering.py")
    exec("IDS = (str(n) for n in range(9))\ndef next_id(): return next(IDS)", vars(library))
    monkeypatch.setitem(sys.modules, "numbering", library)
    next_id = library.next_id
    task = queue.add(lambda: session.post(endpoint.url, data=PAYLOAD, headers={"X-Id": next_id()}))
    assert_retried(task, endpoint)
