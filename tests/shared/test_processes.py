"""Shared limits on their way to another process."""

import os
import pickle
import time

import pytest

from taskqueue import KeyLimits, Rate
from tests.support.scripts import output_of
from tests.support.tasks import PATIENCE

from .helpers import assert_paced, holding, stays_waiting

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def test_a_pickled_limit_has_the_same_count(shared, cap, make_queue):
    limits = {"concurrency": cap(1), "per_key": KeyLimits(rate=shared(Rate(1, 3600)))}
    hold = holding(make_queue(**limits), key="a")
    copy = make_queue(**pickle.loads(pickle.dumps(limits)))
    same_key = copy.options(key="a").add(int)
    other_key = copy.options(key="b").add(int)
    assert stays_waiting(other_key)
    hold.release()
    assert other_key.result(PATIENCE) == 0
    assert stays_waiting(same_key)


@needs_fork
def test_a_queue_that_is_in_use_goes_on_sharing_after_a_fork(store):
    began = time.monotonic()
    starts = output_of(f"""
        queue = TaskQueue({store.source("SharedConcurrency", 2)}, rate={store.source("SharedRate", "20/s")})
        queue.add(int).result()
        tasks = [queue.add(time.monotonic) for _ in range(5)]
        if not (child := os.fork()):
            tasks = [queue.add(time.monotonic) for _ in range(5)]
        os.write(1, "".join(f"{{task.result()}} " for task in tasks).encode())
        if child:
            os.wait()
    """)
    assert len(starts) == 10
    assert_paced(map(float, starts), began, 20, 1)
