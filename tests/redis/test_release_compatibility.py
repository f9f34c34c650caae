"""During a rolling upgrade, processes of version 0.1.0 and of this one share a fixed rate.

`released_rate.lua` is that version's script, byte for byte. It must never be edited.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from taskqueue import Rate
from tests.support.tasks import PATIENCE

from .helpers import assert_paced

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
