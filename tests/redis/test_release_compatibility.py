"""During a rolling upgrade, processes of earlier versions and of this one share their limits.

`released_rate.lua` is the script of version 0.1.0, and `released_0_2/` has those of version 0.2.0, byte for
byte. They must never be edited.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from taskqueue import Rate
from tests.shared.helpers import assert_paced, holding, stays_waiting, wait_for_line
from tests.support.redis_server import wait_until
from tests.support.tasks import PATIENCE

pytest.importorskip("redis")
from taskqueue.redis import SharedRateError


class ReleasedProcess:
    """Makes the requests that version 0.1.0 made."""

    def __init__(self, server, count, per, *, evenly=True):
        self._script = server.client().register_script(
            Path(__file__).with_name("released_rate.lua").read_text()
        )
        rate = f"{count} starts per {float(per)!r} s, {'evenly spaced' if evenly else 'in bursts'}"
        self._limit = {
            "rate": rate,
            "count": count,
            "per": per,
            "gap": per / count if evenly else 0,
            "amount": 1,
        }

    def ask(self, starts=0, cooldown=0):
        request = {
            "limits": [self._limit],
            "starts": starts,
            "holding": 0,
            "grace": 0.01,
            "cooldown": cooldown,
        }
        request |= {"corrections": [], "if_void": [], "known_at": 0, "known_start": 0, "known_cooldown": 0}
        return self._script(["taskqueue:v1:api"], [json.dumps(request)])

    def seconds_to_next_start(self):
        _, now, _, (start, _) = self.ask(starts=1)
        return float(start) - float(now)

    def start(self):
        time.sleep(self.seconds_to_next_start())
        return time.monotonic()


@pytest.mark.parametrize("evenly", [True, False])
def test_both_keep_one_rate_and_the_new_one_is_not_starved(server, shared, make_queue, evenly):
    old = ReleasedProcess(server, 2, 0.1, evenly=evenly)
    queue, began = make_queue(rate=shared(Rate(2, 0.1, evenly_spaced=evenly))), time.monotonic()

    def keep_busy():
        starts = []
        while not tasks[-1].done() and time.monotonic() < began + PATIENCE:
            starts.append(old.start())
        return starts

    tasks = [queue.add(time.monotonic) for _ in range(6)]
    with ThreadPoolExecutor() as pool:
        old_starts = [at for busy in [pool.submit(keep_busy) for _ in range(2)] for at in busy.result()]
    assert old_starts and tasks[-1].done()
    assert_paced(old_starts + [task.result() for task in tasks], began, 2, 0.1, at_once=1 if evenly else 2)


def test_each_hears_the_others_cooldown(server, shared, make_queue):
    old, began = ReleasedProcess(server, 100, 1), time.monotonic()
    old.ask(cooldown=0.3)
    with make_queue(rate=shared("100/s")) as queue:
        assert queue.add(time.monotonic).result() >= began + 0.3
        queue.cooldown_for(3600)
    assert old.seconds_to_next_start() > 3000


def test_each_sees_that_the_other_has_another_rate(server, shared, make_queue):
    ReleasedProcess(server, 5, 1).ask(starts=1)
    with pytest.raises(SharedRateError, match="in use at"):
        make_queue(rate=shared("6/s")).add(int).result()
    make_queue(rate=shared("5/s")).add(int).result()
    assert ReleasedProcess(server, 6, 1).ask(starts=1)[0] == b"conflict"


def script_of_0_2(server, *names):
    folder = Path(__file__).with_name("released_0_2")
    return server.client().register_script("\n".join((folder / name).read_text() for name in names))


def ask_rate_as_0_2(server, key, limit, known_rate=0):
    """Asks for one start, and returns the seconds until it, or `None` if it has to stand in line."""
    ask = {"id": "old", "limits": [limit], "amounts": [1], "priority": "0.0", "is_call": False, "starts": 1}
    ask |= {"refunds": 0, "has_more": False, "lead": 0.02, "short_lead": 0.003, "grace": 0.01, "cooldown": 0}
    ask |= {"corrections": [], "outcomes": [], "known_rate": known_rate}
    ask |= {"known_at": 0, "known_start": 0, "known_cooldown": 0}
    now, _, _, _, *starts = script_of_0_2(server, "estimator.lua", "rate.lua")([key], [json.dumps(ask)])
    return float(starts[0][0]) - float(now) if starts else None


def test_0_2_and_this_version_keep_one_rate(server, shared, make_queue):
    limit = {"rate": "20 starts per 1.0 s, evenly spaced", "count": 20, "per": 1.0, "gap": 0.05}
    queue, began = make_queue(rate=shared("20/s")), time.monotonic()
    tasks = [queue.add(time.monotonic) for _ in range(5)]
    starts = []
    while len(starts) < 5:
        wait = ask_rate_as_0_2(server, "taskqueue:v1:api", limit)
        time.sleep(0.005 if wait is None else max(0, wait))
        if wait is not None:
            starts.append(time.monotonic())
    assert_paced(starts + [task.result(PATIENCE) for task in tasks], began, 20, 1)


def test_a_rate_that_0_2_found_carries_over(server, shared, make_queue):
    limit = {"rate": "auto", "count": 2**53, "per": 0, "ceiling": 2**53}
    ask_rate_as_0_2(server, "taskqueue:auto:v1:api", limit, known_rate=300)
    queue = make_queue(rate=shared("auto"))
    queue.add(int).result(PATIENCE)
    assert queue.stats().rate == pytest.approx(300, rel=0.2)


def test_0_2_and_this_version_keep_one_cap(server, store, cap, make_queue):
    def granted_to_old(running, wanted):
        ask = {"id": "old", "call": 1, "count": 1, "term": 60, "channel": channel, "priority": "0.0"}
        ask |= {
            "running": running,
            "wanted": wanted,
            "has_started": False,
            "was_cut_off": False,
            "known_at": 0,
        }
        return script_of_0_2(server, "concurrency.lua")([channel[:-1]], [json.dumps(ask)])[1]

    channel = "taskqueue:tasks:v1:api:"
    queue = make_queue(cap(1))
    hold = holding(queue)
    assert granted_to_old(running=0, wanted=1) == 0
    hold.release()
    wait_until(lambda: granted_to_old(running=0, wanted=1) == 1)
    assert granted_to_old(running=1, wanted=0) == 0
    task = queue.add(int)
    wait_for_line(store, 1, of="cap")
    assert stays_waiting(task)
    granted_to_old(running=0, wanted=0)
    assert task.result(PATIENCE) == 0
