import socket
from collections.abc import Iterator
from typing import Any

import pytest

from taskqueue import Backoff, Retry, TaskQueue, http_queue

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
