import io
import sys
import threading

import pytest

from taskqueue import Backoff, Retry, http_queue
from taskqueue._streams import progress
from tests.http.fakes import ConnectError
from tests.support.tasks import PATIENCE, Threads

pytest.importorskip("tqdm")


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self._is_terminal, self._changed = is_terminal, threading.Condition()

    def isatty(self):
        return self._is_terminal

    def write(self, text):
        with self._changed:
            self._changed.notify_all()
            return super().write(text)

    def comes_to_show(self, text):
        with self._changed:
            return self._changed.wait_for(lambda: text in self.getvalue(), PATIENCE)

    @property
    def last(self):
        return self.getvalue().splitlines()[-1]


@pytest.fixture(params=["terminal", "no terminal"])
def show(request, monkeypatch):
    """Called inside the test, as pytest swaps stderr after the fixtures."""

    def show():
        monkeypatch.setattr(progress, "_FIRST_LINE", 0.01)
        monkeypatch.setattr(sys, "stderr", screen := Screen(request.param == "terminal"))
        return screen

    return show


def test_it_shows_the_count_the_limit_failures_and_why_tasks_were_retried(make_queue, consume, show):
    screen, queue = show(), make_queue(rate="60,000/min", retry=Retry(1, backoff=Backoff.fixed(0)))
    consume(queue, lambda n: 1 / n, range(20), lambda _, task: task.exception() and None, progress=True)
    for part in ("20/20", "limit 60,000/min", "1 retried (ZeroDivisionError)", "1 failed"):
        assert part in screen.last
    assert ("\r" in screen.getvalue()) == screen.isatty()


@pytest.mark.parametrize(("total", "count"), [(None, "1 done"), (7, "1/7")])
def test_items_of_unknown_length_take_a_total(make_queue, show, total, count):
    screen = show()
    with make_queue().stream(abs, iter(range(7)), progress=True, total=total, buffersize=1) as results:
        next(results)
        assert screen.comes_to_show(count)


def test_a_total_that_was_too_low_gives_way(make_queue, show):
    screen = show()
    list(make_queue().stream(abs, iter(range(7)), progress=True, total=2))
    assert "7/7" in screen.last


@pytest.mark.parametrize(
    ("settings", "action", "text"),
    [
        ({"concurrency": 1}, lambda queue: None, "limited by concurrency 1"),
        ({"rate": "2/h"}, lambda queue: None, "limited by rate 2/h"),
        ({}, lambda queue: queue.cooldown_for(500), "limited by cooldown "),
        ({}, lambda queue: queue.pause(), "paused"),
    ],
)
def test_it_says_what_holds_the_job_back(make_queue, show, settings, action, text):
    screen, queue, hold = show(), make_queue(**settings), Threads().hold()
    with queue.stream(int, [], progress=True):
        action(queue)
        queue.add(hold), queue.add(int)
        assert screen.comes_to_show(text)
    hold.release()


def test_it_says_that_a_server_is_down(show, clock):
    def refuse():
        raise ConnectError

    screen, queue = show(), http_queue(clock=clock)
    with queue.stream(int, [], progress=True):
        queue.add(int).result()
        tasks = [queue.add(refuse) for _ in range(5)]
        clock.advance(60)
        assert screen.comes_to_show("limited by outage (server down)")
    queue.abort()
    assert all(task.cancelled() for task in tasks)


def test_stored_results_count_as_done_but_not_as_speed(make_queue, show, tmp_path):
    screen = show()
    for _ in range(2):
        list(make_queue().stream(abs, range(30), progress=True, journal=tmp_path / "job.db"))
    assert "30/30" in screen.last and ", 0/s, 30 reused" in screen.last


def test_it_needs_no_stderr(make_queue, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert len(list(make_queue().stream(abs, [1], progress=True))) == 1


def test_it_names_what_it_needs(make_queue, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="pip install tqdm"):
        make_queue().stream(int, [], progress=True)


@pytest.mark.parametrize("total", [-1, 2.5, "9"])
def test_a_total_is_a_count(make_queue, total):
    with pytest.raises((TypeError, ValueError), match="total must be a whole number"):
        make_queue().stream(int, [], total=total)
