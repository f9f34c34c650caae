"""A pytest plugin that stalls threads at random, as a busy machine does.

A test that passes only while threads keep their usual order fails here within a few runs, where it would
otherwise fail once in thousands. Threads stall where they hand work to each other, and never under the lock.
"""

import random
import time

import pytest

from taskqueue._engine.lock import QueueLock
from taskqueue._engine.workers import Workers

# Seconds. The short ones are what a thread waits for a busy core, and the long one outlasts a short timeout.
STALLS_IN_A_TEST = [*[0.01] * 11, 0.15]


@pytest.fixture(autouse=True)
def stalls(monkeypatch):
    chooser = random.Random()  # Tests seed the shared one.
    chance = chooser.choice([0.3, 0.1, 0.02])  # A low one reaches the later steps of a long test.
    left = chooser.sample(STALLS_IN_A_TEST, len(STALLS_IN_A_TEST))
    sleep = time.sleep

    def stall_before(owner, name):
        method = getattr(owner, name)

        def stalled(self, *args):
            lock = self if owner is QueueLock else self._lock
            if left and chooser.random() < chance and not lock.is_held_here():
                stall = sum(left[-1:])  # Another thread may just have taken the last one.
                del left[-1:]
                sleep(stall)
            return method(self, *args)

        monkeypatch.setattr(owner, name, stalled)

    stall_before(Workers, "_call")
    stall_before(QueueLock, "run_pair")
    stall_before(QueueLock, "_run_batch")
