"""Hypothesis drives three queues that share a cap and a rate, and checks them after every step."""

import threading
import time
from itertools import count

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from taskqueue import KeyLimits, TaskQueue
from tests.support.machines import machine_timeout, run_machine
from tests.support.redis_server import wait_until
from tests.support.tasks import PATIENCE

from .helpers import assert_paced

RATE = 200
KEYS = "ab"
QUEUES = st.integers(0, 2)
NAMES = count()


class Work:
    def __init__(self, machine, place, key):
        self.place = place
        self.key = key
        self.may_end = threading.Event()
        self.runs = 0
        self.task = machine.queues[place].options(key=key).add(machine.run, self)


class SharingMachine(RuleBasedStateMachine):
    def __init__(self, shared, cap):
        super().__init__()
        self.shared = shared
        self.cap = cap
        self.queues = []

    @initialize(most=st.integers(1, 3), is_for_each_key=st.booleans())
    def make(self, most, is_for_each_key):
        self.most = most
        self.is_for_each_key = is_for_each_key
        self.name = f"run {next(NAMES)}"
        self.began = time.monotonic()
        self.lock = threading.Lock()
        self.works = []
        self.running = set()
        self.starts = []
        self.paused = set()
        self.is_cap_exceeded = False
        self.queues = [self.new_queue() for _ in range(3)]

    def new_queue(self):
        cap = self.cap(self.most, self.name)
        rate = self.shared(f"{RATE}/s", self.name)
        if self.is_for_each_key:
            return TaskQueue(2 * self.most, rate=rate, per_key=KeyLimits(cap))
        return TaskQueue(cap, rate=rate)

    def sharing_a_cap_with(self, key, works):
        return [work for work in works if work.key == key or not self.is_for_each_key]

    def run(self, work):
        with self.lock:
            work.runs += 1
            self.starts.append(time.monotonic())
            self.running.add(work)
            self.is_cap_exceeded |= len(self.sharing_a_cap_with(work.key, self.running)) > self.most
        work.may_end.wait(10 * PATIENCE)
        with self.lock:
            self.running.discard(work)

    @rule(place=QUEUES, key=st.sampled_from(KEYS), tasks=st.integers(1, 3))
    def add(self, place, key, tasks):
        self.works += [Work(self, place, key) for _ in range(tasks)]

    @precondition(lambda self: self.works)
    @rule(index=st.integers(0, 9))
    def let_one_end(self, index):
        self.works[index % len(self.works)].may_end.set()

    @precondition(lambda self: self.works)
    @rule(index=st.integers(0, 9))
    def cancel(self, index):
        self.works[-1 - index % len(self.works)].task.cancel()

    @rule(place=QUEUES)
    def pause_or_resume(self, place):
        self.paused ^= {place}
        (self.queues[place].pause if place in self.paused else self.queues[place].resume)()

    @rule(place=QUEUES)
    def restart(self, place):
        self.queues[place].abort()
        self.end_work_of(place)
        self.queues[place] = self.new_queue()

    def end_work_of(self, place):
        for work in self.works:
            if work.place == place:
                work.may_end.set()
        self.queues[place].shutdown()
        self.paused.discard(place)

    def is_no_slot_wasted(self):
        with self.lock:
            running = list(self.running)
        waiting = [it for it in self.works if not (it.runs or it.task.done() or it.place in self.paused)]
        return all(len(self.sharing_a_cap_with(it.key, running)) == self.most for it in waiting)

    @invariant()
    def check(self):
        wait_until(self.is_no_slot_wasted)
        assert not self.is_cap_exceeded

    def teardown(self):
        if not self.queues:
            return
        for work in self.works:
            work.may_end.set()
        for place in range(3):
            self.end_work_of(place)
        assert all(work.runs == 1 or (work.task.cancelled() and not work.runs) for work in self.works)
        assert not self.is_cap_exceeded
        assert_paced(self.starts, self.began, RATE, 1)


@machine_timeout
def test_shared_limits_hold_and_waste_no_slot(shared, cap):
    run_machine(lambda: SharingMachine(shared, cap), runs=10, soak_runs=100, steps=20)
