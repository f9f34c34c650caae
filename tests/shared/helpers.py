import concurrent.futures as cf
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager

from tests.support.redis_server import wait_until
from tests.support.scripts import ROOT
from tests.support.tasks import ThreadHold

_PRELUDE = "import sys, time, taskqueue.local\nfrom taskqueue import *\n"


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


def wait_for_line(store, length, *, of):
    """Until the store knows that so many queues wait for the "rate" or the "cap" named "api"."""

    def waiting():
        if of == "rate":
            return [it["span"] > 0 for it in store.read("taskqueue:v1:api", "line") or ()]
        # A queue that has been granted its slot stays in the line until its next call.
        return [
            it["wanted"] > it["granted"] for it in store.read("taskqueue:tasks:v1:api", "processes") or ()
        ]

    wait_until(lambda: sum(waiting()) == length)


def holding(queue, **options):
    hold = ThreadHold()
    hold.task = queue.options(**options).add(hold)
    return hold.wait()


def stays_waiting(task, seconds=0.2):
    return not cf.wait([task], seconds).done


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
