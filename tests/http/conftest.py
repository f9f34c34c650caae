import contextvars
import socket
import ssl
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from taskqueue import Backoff, Retry, TaskQueue, http_queue
from tests.support.programs import require

from .clients import SENDERS, Client
from .server import Server, serving


@pytest.fixture(scope="package")
def server() -> Iterator[Server]:
    with serving() as server:
        yield server


@pytest.fixture
def refusing_url() -> Iterator[str]:
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}/"


@pytest.fixture(params=SENDERS)
def client(request: pytest.FixtureRequest) -> Client:
    return Client.named(request.param)


@pytest.fixture
def queue() -> Iterator[TaskQueue]:
    """Three attempts, with no waits of the queue's own."""
    with http_queue(rate=None, retry=Retry(2, backoff=Backoff.fixed(0))) as queue:
        yield queue


@pytest.fixture
def session() -> Iterator[Any]:
    with pytest.importorskip("requests").Session() as session:
        session.trust_env = False
        yield session


@pytest.fixture
def rest():
    """Lets a reply that was held back end."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def aside():
    """Runs a call as another caller would: on a thread that has no response open."""
    with ThreadPoolExecutor(4) as pool:
        # On a free-threaded build, a new thread would inherit the open response and borrow its slot.
        yield lambda *call, **options: pool.submit(contextvars.Context().run, *call, **options)
        pool.shutdown(wait=False)


@pytest.fixture(scope="package")
def private(tmp_path_factory):
    """A server with a certificate of its own, and that certificate."""
    folder = tmp_path_factory.mktemp("tls")
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -days 2"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext keyUsage=digitalSignature,keyCertSign"
    subprocess.run(
        [require("openssl"), *command.split(), *names.split()], cwd=folder, check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert", folder / "key")
    with serving(context) as server:
        yield server, folder / "cert"
