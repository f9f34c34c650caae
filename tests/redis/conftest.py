import logging
import socket
import threading

import pytest

from tests.shared.conftest import cap, shared  # noqa: F401
from tests.shared.stores import OnRedis
from tests.support.redis_server import RedisServer


@pytest.fixture(autouse=True)
def _never_the_default_port(monkeypatch):
    """A server there is somebody else's, so a fault that leads to it must not get that far."""
    connect, attempts = socket.socket.connect, []

    def guarded(self, address):
        if address[1:2] == (6379,):
            attempts.append(address)
            raise ConnectionRefusedError
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", guarded)
    yield
    assert attempts == []


@pytest.fixture
def server():
    pytest.importorskip("redis")
    with RedisServer() as server:
        yield server


@pytest.fixture
def store(server):
    """The tests that are imported from tests/shared run again on this."""
    return OnRedis(server)


@pytest.fixture
def outage(server):
    """Set when a queue logs that this server is unreachable, and not that an earlier test's is."""

    class Listener(logging.Handler):
        def emit(self, record):
            if f":{server.port}/0 is unreachable" in record.getMessage():
                noticed.set()

    noticed, listener = threading.Event(), Listener()
    logging.getLogger("taskqueue").addHandler(listener)
    yield noticed
    logging.getLogger("taskqueue").removeHandler(listener)
