"""Mocks answer, tracers record and caches hit, whether they or `attach` came first."""

import inspect
import tempfile
from contextlib import ExitStack, closing, contextmanager
from unittest.mock import Mock

import pytest

from taskqueue.http._clients import wrapping

from .attached import DRIVERS
from .server import Answer

pytestmark = pytest.mark.slow

MOCKED = b"mocked"


@pytest.fixture(autouse=True)
def never_attached():
    """A library is wrapped only once in a process. Undo that, so that a tool can really come first."""
    for owner, name in list(wrapping._wrapped):
        if getattr(owner, "__module__", owner.__name__).partition(".")[0] in (
            "httpx",
            "requests",
            "urllib3",
            "aiohttp",
        ):
            setattr(owner, name, inspect.unwrap(getattr(owner, name)))
            wrapping._wrapped.remove((owner, name))
            del wrapping._originals[owner, name]


@contextmanager
def respx(library, url):
    with pytest.importorskip("respx").mock() as mock:
        mock.get(url).respond(content=MOCKED)
        yield MOCKED


@contextmanager
def responses(library, url):
    with pytest.importorskip("responses").RequestsMock() as mock:
        mock.get(url, body=MOCKED)
        yield MOCKED


@contextmanager
def requests_mock(library, url):
    with pytest.importorskip("requests_mock").Mocker() as mock:
        mock.get(url, content=MOCKED)
        yield MOCKED


@contextmanager
def aioresponses(library, url):
    usual = pytest.importorskip("aiohttp").ClientResponse

    class Response(usual):
        """aioresponses 0.7.9 leaves out an argument that aiohttp 3.14 needs, queue or no queue."""

        def __init__(self, *args, **options):
            if "stream_writer" in inspect.signature(usual.__init__).parameters:
                options.setdefault("stream_writer", Mock())
            super().__init__(*args, **options)

    with pytest.importorskip("aioresponses").aioresponses() as mock:
        mock.get(url, body=MOCKED, response_class=Response)
        yield MOCKED
        mock.assert_called_once_with(url, data=None)


@contextmanager
def vcrpy(library, url):
    vcr = pytest.importorskip("vcr")
    reply = {"status": {"code": 200, "message": "OK"}, "headers": {}, "body": {"string": MOCKED}}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/cassette.yaml"
        tape = {"requests": [vcr.request.Request("GET", url, None, {})], "responses": [reply]}
        vcr.persisters.filesystem.FilesystemPersister.save_cassette(
            path, tape, vcr.serializers.yamlserializer
        )
        with vcr.use_cassette(path, record_mode="none"):
            yield MOCKED


@contextmanager
def vcrpy_recording(library, url):
    with (
        tempfile.TemporaryDirectory() as folder,
        pytest.importorskip("vcr").use_cassette(f"{folder}/new") as tape,
    ):
        yield b"{}"
        assert tape.responses[-1]["status"]["code"] == 200


@contextmanager
def opentelemetry(library, url):
    module, name = {
        "httpx": ("httpx", "HTTPXClientInstrumentor"),
        "httpx-async": ("httpx", "HTTPXClientInstrumentor"),
        "requests": ("requests", "RequestsInstrumentor"),
        "aiohttp": ("aiohttp_client", "AioHttpClientInstrumentor"),
    }[library]
    spans = pytest.importorskip(
        "opentelemetry.sdk.trace.export.in_memory_span_exporter"
    ).InMemorySpanExporter()
    provider = pytest.importorskip("opentelemetry.sdk.trace").TracerProvider()
    provider.add_span_processor(
        pytest.importorskip("opentelemetry.sdk.trace.export").SimpleSpanProcessor(spans)
    )
    instrumentor = getattr(pytest.importorskip(f"opentelemetry.instrumentation.{module}"), name)()
    instrumentor.instrument(tracer_provider=provider)
    try:
        yield b"{}"
    finally:
        instrumentor.uninstrument()
    assert spans.get_finished_spans()[-1].attributes["http.status_code"] == 200


TOOLS = {
    "httpx": [respx, vcrpy, vcrpy_recording, opentelemetry],
    "httpx-async": [respx, vcrpy, vcrpy_recording, opentelemetry],
    "requests": [responses, requests_mock, vcrpy, vcrpy_recording, opentelemetry],
    "aiohttp": [aioresponses, vcrpy, vcrpy_recording, opentelemetry],
}


@pytest.mark.parametrize(("library", "tool"), [(name, tool) for name in TOOLS for tool in TOOLS[name]])
@pytest.mark.parametrize("by", ["host", "client"])
@pytest.mark.parametrize("first", ["tool", "attach"])
def test_a_tool_works_and_the_queue_outlasts_it(queue, server, library, tool, by, first):
    if (library, tool, by, first) == ("aiohttp", opentelemetry, "client", "attach"):
        pytest.skip("this tracer sees only the sessions that are made after it")
    endpoint = server.script(200)
    with ExitStack() as clients, ExitStack() as tools:
        if first == "tool":
            body = tools.enter_context(tool(library, endpoint.url))
        if by == "host":
            queue.attach(server.url)
        else:
            client = clients.enter_context(closing(DRIVERS[library]()))
            queue.attach(client.client)
        if first == "attach":
            body = tools.enter_context(tool(library, endpoint.url))
        if by == "host":
            client = clients.enter_context(closing(DRIVERS[library]()))
        assert client.fetch("GET", endpoint.url) == (200, body)
        tools.close()
        assert endpoint.hits == (0 if body == MOCKED else 1)
        assert client.fetch("GET", server.script(429, 200).url)[0] == 200
    assert queue.pending == 0


@pytest.mark.parametrize("library", ["httpx", "httpx-async", "requests"])
@pytest.mark.parametrize("by", ["host", "client"])
def test_a_hit_in_a_cache_spends_no_rate(queue, server, tmp_path, library, by):
    hishel = pytest.importorskip("hishel")
    if library == "httpx-async":
        pytest.importorskip("anysqlite")
    with closing(DRIVERS[library]()) as client:
        kind = hishel.AsyncSqliteStorage if client.loop else hishel.SqliteStorage
        storage = kind(database_path=tmp_path / "cache")
        if library == "requests":
            client.client.mount(
                "http://", pytest.importorskip("hishel.requests").CacheAdapter(storage=storage)
            )
        else:
            caches = pytest.importorskip("hishel.httpx")
            kind = caches.AsyncCacheClient if client.loop else caches.CacheClient
            client.client = kind(storage=storage, trust_env=False, verify=False)
        queue.attach(server.url if by == "host" else client.client)
        endpoint = server.script(429, Answer(200, body=b"kept"))
        assert [client.fetch("GET", endpoint.url) for _ in range(10)] == [(200, b"kept")] * 10
    assert (endpoint.hits, queue.stats().requests.started, queue.pending) == (2, 2, 0)


@pytest.mark.parametrize("first", ["tool", "attach"])
def test_a_mock_of_one_session_answers(queue, server, session, first):
    mocker = pytest.importorskip("requests_mock").Mocker(session=session)
    if first == "attach":
        queue.attach(session)
    with mocker:
        queue.attach(session)
        mocker.get(server.url, content=MOCKED)
        assert session.get(server.url).content == MOCKED
    queue.attach(session)
    assert session.get(server.script(429, 200).url).status_code == 200
