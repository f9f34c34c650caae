import os
from contextlib import ExitStack

import pytest

from taskqueue import http_queue
from tests.http.server import serving

from .libraries import LIBRARIES, THRICE


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def attach(stack):
    """Gives a new queue, to which that host or client is attached."""

    def attach(target, **settings):
        queue = http_queue(**{"rate": None, "retry": THRICE} | settings)
        stack.callback(queue.abort)
        assert queue.attach(target) is target
        return queue

    return attach


@pytest.fixture
def connect(stack, library):
    def connect(**options):
        driver = LIBRARIES[library](**options)
        stack.callback(driver.close)
        return driver

    return connect


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture(scope="module")
def other():
    with serving() as other:
        yield other
