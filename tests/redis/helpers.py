import json
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager

from tests.support.redis_server import wait_until
from tests.support.scripts import ROOT

_PRELUDE = "import sys, time\nfrom taskqueue import *\nfrom taskqueue.redis import *\n"


@contextmanager
def process(source):
    """A program of a user's, with pipes to and from it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-uc", _PRELUDE + textwrap.dedent(source)], cwd=ROOT, **pipes
    ) as it:
        try:
            yield it
        finally:
            it.kill()


def assert_paced(starts, since, count, per, *, at_once=1):
    """Lateness can bunch starts up, but cannot bring the nth any sooner."""
    for number, at in enumerate(sorted(starts)):
        assert at - since >= number // at_once * at_once * per / count - 0.001


def wait_for_line(server, length, *, of):
    """Until the server knows that so many queues wait for the "rate" or the "cap" named "api"."""
    key, field, wants = {
        "rate": ("taskqueue:v1:api", "line", "span"),
        "cap": ("taskqueue:tasks:v1:api", "processes", "wanted"),
    }[of]
    client = server.client()
    wait_until(lambda: sum(it[wants] > 0 for it in json.loads(client.hget(key, field) or "[]")) == length)


class Gauge:
    """A task that takes a moment, and counts how many of it run at once."""

    def __init__(self):
        self.most = self._running = 0
        self._lock = threading.Lock()

    def __call__(self, seconds=0.005):
        with self._lock:
            self._running += 1
            self.most = max(self.most, self._running)
        time.sleep(seconds)
        with self._lock:
            self._running -= 1
