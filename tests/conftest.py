import gc
import logging
import math
import random
import re
import sys

import pytest

from taskqueue import TaskQueue
from taskqueue.testing import VirtualClock
from tests.support.programs import IS_FREE_THREADED
from tests.support.tasks import CoroutineBlocks, Coroutines, ThreadBlocks, Threads, Timeline

STYLES = {"threads": Threads, "coroutines": Coroutines}
BLOCK_STYLES = {"thread blocks": ThreadBlocks, "coroutine blocks": CoroutineBlocks}
SLOW_SUITES = (
    "tests/redis/",
    "tests/services/test_real_services.py",
    "tests/runners/test_frameworks.py",
    "tests/http/test_nginx.py",
    "tests/http/test_sdks.py",
    "tests/http/test_sick_servers.py",
    "tests/http/test_third_party.py",
    "tests/test_docs.py",
    "tests/test_examples.py",
    "tests/test_packaging.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW_SUITES):
            item.add_marker(pytest.mark.slow)


def pytest_generate_tests(metafunc):
    """One contract for every kind of task. Tests that need a `Task` or a retry leave out blocks."""
    if "style" in metafunc.fixturenames:
        has_blocks = "timeline" in metafunc.fixturenames and not metafunc.definition.get_closest_marker(
            "no_blocks"
        )
        styles = STYLES | BLOCK_STYLES if has_blocks else STYLES
        metafunc.parametrize("style", styles.values(), ids=styles, indirect=True)


@pytest.fixture(autouse=IS_FREE_THREADED)
def no_automatic_collections(collection_between_modules):
    """Free-threaded 3.14 can crash if it collects while one thread frees another's asyncio task.

    That is python/cpython#153809. Tests that run many loops at once would meet it now and then.
    """
    gc.disable()


@pytest.fixture(autouse=True)
def seeded_jitter():
    """Backoffs and the gaps between probes vary at random, and a test must not depend on its luck."""
    random.seed(0)


@pytest.fixture(autouse=True)
def not_a_notebook():
    """Starting a kernel imports this package, and every later progress bar would take that for a notebook."""
    sys.modules.pop("ipykernel", None)


@pytest.fixture(scope="module")
def collection_between_modules():
    gc.collect()


@pytest.fixture
def style(request):
    style = request.param()
    yield style
    style.release_all()
    style.join_blocks()


@pytest.fixture
def clock():
    # Tasks here take their time through the clock, so patience is never used up.
    return VirtualClock(patience=30)


@pytest.fixture
def make_queue():
    queues = []

    def make(*args, **kwargs):
        queues.append(TaskQueue(*args, **kwargs))
        return queues[-1]

    yield make
    for queue in queues:
        queue.abort()


@pytest.fixture
def timeline(style, clock):
    """Makes a queue on the virtual clock, with a record of when its tasks start."""
    timelines = []

    def make(*args, **kwargs):
        timelines.append(Timeline(TaskQueue(*args, clock=clock, **kwargs), clock, style))
        return timelines[-1]

    yield make
    for made in timelines:
        made.queue.abort()
    clock.advance(1e9)


def queue_number_in(message):
    named = re.match(r"'queue-(\d+)'", message)
    return int(named[1]) if named else math.inf


@pytest.fixture(autouse=True)
def last_earlier_queue():
    """Its number is taken before any other fixture of the test can make a queue."""
    return queue_number_in(repr(TaskQueue().name))


@pytest.fixture
def caplog(caplog, monkeypatch, last_earlier_queue):
    """Leaves out what is logged about the queues of earlier tests, which are known by their numbers.

    A failure that nobody read is logged when it is freed, and another thread may do that at any later time.
    """

    def emit_if_of_this_test(record):
        if queue_number_in(record.getMessage()) > last_earlier_queue:
            emit(record)

    emit = caplog.handler.emit
    # A filter would miss the record of a thread that is already on its way to the handler.
    with caplog.handler.lock:
        monkeypatch.setattr(caplog.handler, "emit", emit_if_of_this_test)
    return caplog


@pytest.fixture
def logged(caplog):
    """Gives the warnings and errors logged so far, leaving out those of earlier tests' garbage."""
    gc.collect()
    caplog.clear()
    return lambda: [
        r.getMessage() for r in caplog.records if r.name == "taskqueue" and r.levelno >= logging.WARNING
    ]
