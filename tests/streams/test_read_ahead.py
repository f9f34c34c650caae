"""How far a stream reads, and how many results it keeps. All of it is on the virtual clock."""

import asyncio
import itertools
import threading
from collections import Counter

import pytest

from taskqueue import Backoff, GaveUp, KeyLimits, Retry, TaskQueue, current, http_queue
from tests.http.fakes import ConnectError
from tests.support.tasks import PATIENCE, Boom


class Counted:
    """Items that count how many were read."""

    def __init__(self, items):
        self._items, self.read = items, 0

    def __iter__(self):
        for item in self._items:
            self.read += 1
            yield item


async def a_second(item):
    await asyncio.sleep(1)
    return item


def most_kept(clock, queue, view=None, count=1500, **how):
    """The most results that waited for a consumer that is slower than the queue."""

    async def main():
        most, yielded = 0, 0
        async for _ in (view or queue).stream_async(a_second, range(count), **how):
            await asyncio.sleep(10**4 if yielded % 500 == 0 else 0)
            most, yielded = max(most, queue.stats().succeeded - yielded), yielded + 1
        assert yielded == count
        return most

    return clock.run(main())


def test_items_that_end_while_they_back_off_leave_the_window_as_it_was(clock):
    async def fails_at_first(item):
        if item < 200:
            raise Boom
        await asyncio.sleep(0.05)

    async def main():
        queue = TaskQueue(4, retry=Retry(1, backoff=Backoff.fixed(9)), deadline=1, clock=clock)
        items, yielded = Counted(range(900)), 0
        async for _ in queue.stream_async(fails_at_first, items):
            if (yielded := yielded + 1) == 700:
                await asyncio.sleep(0.5)
                return items.read - yielded

    assert clock.run(main()) <= 2 * 4 + 17


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("slots", [4, 50])
def test_the_results_kept_for_a_slow_consumer_follow_the_slots(clock, slots, ordered):
    assert slots < most_kept(clock, TaskQueue(slots, clock=clock), ordered=ordered) <= 2 * slots + 17


@pytest.mark.parametrize("key", ["one", lambda n: n % 3], ids=["fixed", "computed"])
def test_also_when_keys_hold_the_items_back(clock, key):
    queue = TaskQueue(8, per_key=KeyLimits(2), clock=clock)
    assert most_kept(clock, queue, queue.options(key=key)) <= 100


def test_and_for_a_blocking_stream(make_queue):
    queue = make_queue(4)
    for yielded, _ in enumerate(queue.stream(abs, range(300))):
        queue.on_idle().result()
        assert queue.stats().succeeded - yielded <= 25


@pytest.mark.parametrize("slots", [600, None])
def test_every_slot_is_filled_and_work_is_left_waiting(clock, slots):
    async def main():
        async for _ in queue.stream_async(a_second, range(5000)):
            break

    async def watch():
        consumer = asyncio.ensure_future(main())
        await asyncio.sleep(0.5)
        stats = queue.stats()
        await consumer
        return stats.running, stats.waiting > 0

    queue = TaskQueue(slots, clock=clock)
    assert clock.run(watch()) == ((600, True) if slots else (1000, False))


def test_it_reads_on_when_the_cap_is_raised(make_queue):
    queue, together = make_queue(1), threading.Barrier(60)

    def meet(n):
        if n == 0:
            while queue.size < 17:
                threading.Event().wait(0.001)
            queue.concurrency = 60
        together.wait(PATIENCE)

    assert [task.exception() for _, task in queue.stream(meet, range(60))] == [None] * 60


def test_a_computed_priority_has_many_items_to_choose_from(clock):
    async def main():
        view = TaskQueue(1, clock=clock).options(priority=lambda n: n)
        return [n async for n, _ in view.stream_async(a_second, range(200))]

    assert clock.run(main()) == [0, *range(199, 0, -1)]


@pytest.mark.parametrize("trouble", ["slow", "cooling", "failing"])
def test_healthy_keys_go_on_past_one_that_holds_its_items_back(clock, trouble):
    async def fetch(n):
        if n % 2 and trouble == "failing":
            raise Boom
        await asyncio.sleep(10**6 if n % 2 else 1)

    async def main():
        queue = TaskQueue(8, per_key=KeyLimits(4), retry=Retry(1, backoff=Backoff.fixed(10**6)), clock=clock)
        if trouble == "cooling":
            queue.cooldown_for(10**6, key=1)
        healthy = 0
        async for n, _ in queue.options(key=lambda n: n % 2).stream_async(fetch, range(5000)):
            healthy += n % 2 == 0
            if healthy == 2500:
                return clock.now()

    assert clock.run(main()) == 2500 / 4


def test_so_they_do_in_a_blocking_stream_and_each_key_keeps_its_order(make_queue):
    queue, opened, seen = make_queue(4, per_key=KeyLimits(1)), threading.Event(), {0: [], 1: []}

    def fetch(n):
        assert n % 2 == 0 or opened.wait(PATIENCE)
        seen[n % 2].append(n)

    for n, task in queue.options(key=lambda n: n % 2).stream(fetch, range(4000)):
        task.result()
        if n == 3998:
            opened.set()
    assert seen == {0: list(range(0, 4000, 2)), 1: list(range(1, 4000, 2))}


@pytest.mark.parametrize(("buffersize", "most"), [(None, 100_000), (50, 50)])
def test_there_is_a_bound_to_what_is_read_past(clock, buffersize, most):
    async def main():
        queue = TaskQueue(8, per_key=KeyLimits(1), clock=clock)
        async for _ in queue.options(key=bool).stream_async(a_second, items, buffersize=buffersize):
            return items.read

    items = Counted(itertools.repeat(1))
    assert clock.run(main()) == most


def test_items_that_back_off_leave_no_slot_idle(clock):
    async def flaky(n):
        await asyncio.sleep(1)
        if n % 4 == 0 and current().attempt == 1:
            raise Boom

    async def main():
        queue = TaskQueue(4, retry=Retry(1, backoff=Backoff.fixed(1000)), clock=clock)
        return [clock.now() async for n, _ in queue.stream_async(flaky, range(400)) if n % 4][-1]

    assert clock.run(main()) == 100


def test_a_retry_goes_ahead_of_the_items_that_have_not_started(clock):
    async def flaky(n):
        await asyncio.sleep(1)
        if n % 30 == 0 and current().attempt == 1:
            raise Boom

    async def main():
        queue, ahead = TaskQueue(4, retry=Retry(1, backoff=Backoff.fixed(1)), clock=clock), 0
        async for n, _ in queue.stream_async(flaky, range(600), ordered=True, buffersize=1000):
            ahead = max(ahead, queue.stats().succeeded - n)
        return ahead

    assert clock.run(main()) <= 16


def test_an_ordered_stream_works_on_behind_a_slow_item(clock):
    async def main():
        queue = TaskQueue(4, clock=clock)
        async for _ in queue.stream_async(asyncio.sleep, [10**6] + [1] * 1500, ordered=True):
            return queue.stats().succeeded

    assert clock.run(main()) == 1000


def crawl(clock, hosts, dead, count):
    """Each host serves one page, and then the dead ones refuse connections for good."""
    served, outcomes, items = set(), Counter(), Counted(range(count))

    async def fetch(n):
        await asyncio.sleep(1)
        if n % hosts in dead and n % hosts in served:
            raise ConnectError
        served.add(n % hosts)

    async def main():
        queue = http_queue(8, rate=None, per_key=KeyLimits(2, rate=None), patience=60, clock=clock)
        view = queue.options(key=lambda n: n % hosts) if hosts > 1 else queue
        try:
            async for _, task in view.stream_async(fetch, items):
                outcomes[type(task.exception()).__name__] += 1
        except GaveUp:
            outcomes["raised"] += 1

    clock.run(main())
    return outcomes, items.read


def test_a_stream_whose_server_is_given_up_on_yields_what_it_read_and_raises(clock, logged):
    outcomes, read = crawl(clock, hosts=1, dead={0}, count=50_000)
    assert outcomes.pop("raised") == 1 and outcomes.total() == read < 100 and outcomes["GaveUp"] > 0
    assert "ended early (GaveUp): 1 item(s) had run" in logged()[-1]


def test_with_keys_only_the_items_concerned_fail_until_all_have_given_up(clock):
    outcomes, _ = crawl(clock, hosts=2, dead={1}, count=600)
    assert "raised" not in outcomes and (outcomes["NoneType"], outcomes.total()) == (301, 600)
    outcomes, read = crawl(clock, hosts=2, dead={0, 1}, count=600)
    assert outcomes.pop("raised") == 1 and outcomes.total() == read
