"""An `await` is never refused. A queue that seems stuck on awaits says so, once."""

import asyncio
import threading
import time
from collections import Counter
from concurrent.futures import Future
from functools import partial

import pytest

from taskqueue import Backoff, KeyLimits, Retry, TaskQueue, current, http_queue
from taskqueue.testing import VirtualClock
from tests.http.fakes import Response
from tests.support.tasks import PATIENCE


async def child():
    return "child"


@pytest.mark.parametrize("settings", [{"concurrency": 2}, {"per_key": KeyLimits(2)}], ids=["cap", "key"])
def test_a_queue_whose_holders_all_await_added_work_logs_one_error_and_fails_nothing(clock, settings, logged):
    async def parent():
        await asyncio.sleep(1)
        return await queue.add_async(child)

    async def main():
        parents = [queue.add_async(parent) for _ in range(2)]
        await asyncio.sleep(3600)
        (message,) = logged()
        assert "parent'" in message and "queue.wrap" in message
        parents[0].cancel()
        return await parents[1]

    queue = TaskQueue(clock=clock, **settings)
    assert clock.run(main()) == "child"


@pytest.mark.parametrize("key", [None, "a key"])
@pytest.mark.parametrize("parents", [2, 6])
@pytest.mark.parametrize("blocks", [False, True], ids=["await", "result"])
def test_an_automatic_cap_that_has_shrunk_gives_way_to_awaited_work(clock, key, parents, blocks, logged):
    in_flight = []

    async def call():
        """The server takes one call at a time."""
        if in_flight:
            return Response(429)
        in_flight.append(1)
        await asyncio.sleep(1)
        in_flight.pop()
        return Response(200)

    async def parent():
        return await view.add_async(call)

    async def shrink():
        await asyncio.gather(*(view.add_async(call) for _ in range(200)))
        assert queue.stats(key=key).concurrency <= 2

    async def main():
        await shrink()
        work = (lambda: view.add(Response, 200).result()) if blocks else parent
        assert len(await asyncio.gather(*(view.add(work) for _ in range(parents)))) == parents
        await shrink()
        assert not any("nothing has moved" in message for message in logged())

    with http_queue(rate=None, clock=clock) as queue:
        view = queue.options(key=key)
        clock.run(main())


@pytest.mark.parametrize("key", [None, "a key"])
@pytest.mark.parametrize(("roots", "depth"), [(300, 1), (20, 3)])
def test_tasks_that_await_their_follow_ups_finish_under_an_automatic_cap(clock, key, roots, depth, logged):
    calls = Counter()

    async def count_leaves(depth):
        if depth:
            return sum(await asyncio.gather(*(view.add_async(count_leaves, depth - 1) for _ in range(3))))
        calls["in flight"] += 1
        calls["beyond the cap"] += calls["in flight"] > queue.stats(key=key).concurrency
        await asyncio.sleep(1)
        calls["in flight"] -= 1
        return 1

    async def main():
        return await asyncio.gather(*(view.add_async(count_leaves, depth) for _ in range(roots)))

    with http_queue(clock=clock) as queue:
        view = queue.options(key=key)
        assert clock.run(main()) == [3**depth] * roots
    assert not calls["beyond the cap"]
    assert not any("nothing has moved" in message for message in logged())


def test_so_do_those_whose_last_follow_up_ends_first_while_other_work_goes_on(clock):
    async def parent():
        return await asyncio.gather(view.add_async(child), view.options(priority=1).add_async(child))

    async def other_work():
        while True:
            await queue.options(key="other").add_async(asyncio.sleep, 1)

    async def main():
        beside = asyncio.create_task(other_work())
        results = await asyncio.wait_for(asyncio.gather(*(view.add_async(parent) for _ in range(100))), 600)
        beside.cancel()
        return results

    with TaskQueue(per_key=KeyLimits("auto"), clock=clock) as queue:
        view = queue.options(key="parents")
        assert clock.run(main()) == [["child", "child"]] * 100


@pytest.mark.parametrize("how", ["wrap", "fire"])
def test_slow_tasks_that_wait_for_no_follow_up_keep_to_an_automatic_cap(clock, how):
    async def work():
        if how == "fire":
            queue.fire(child)
        await (queue.wrap(asyncio.sleep) if how == "wrap" else asyncio.sleep)(600)

    async def main():
        for _ in range(200):
            queue.fire(work)
        await asyncio.sleep(300)
        stats = queue.stats()
        queue.abort()
        return stats.running, stats.concurrency

    queue = TaskQueue("auto", clock=clock)
    assert clock.run(main()) == (32, 32)


def test_a_request_made_meanwhile_does_not_hide_what_a_task_awaits(clock, logged):
    httpx = pytest.importorskip("httpx")

    async def parent(client):
        added = queue.add_async(child)
        await client.get("https://api.example")
        return await added

    async def main():
        client = httpx.AsyncClient(transport=httpx.MockTransport(lambda _: httpx.Response(200)))
        stuck = queue.add_async(parent, queue.attach(client))
        await asyncio.sleep(3600)
        stuck.cancel()

    queue = http_queue(1, clock=clock)
    clock.run(main())
    assert ["parent'" in message for message in logged() if "nothing has moved" in message] == [True]


@pytest.mark.parametrize("hold", ["a slow task that added nothing", "the rate"])
def test_work_that_something_else_holds_back_is_not_reported(clock, hold, logged):
    async def main():
        async with TaskQueue(2, rate="1/min" if hold == "the rate" else None, clock=clock) as queue:
            if hold != "the rate":
                queue.add_async(asyncio.sleep, 600)
            return await queue.add_async(lambda: queue.add_async(child))

    assert clock.run(main()) == "child" and logged() == []


def test_awaiting_a_child_whose_retry_falls_due_while_the_loop_is_busy_gives_the_result():
    async def flaky():
        if current().attempt == 1:
            asyncio.get_running_loop().call_later(0.1, time.sleep, 0.06)
            raise ConnectionError
        return "result"

    async def main():
        async with TaskQueue(retry=Retry(1, on=ConnectionError, backoff=Backoff.fixed(0.108))) as queue:
            return await queue.add_async(lambda: queue.add_async(flaky))

    assert asyncio.run(main()) == "result"


def test_a_blocking_wait_that_its_own_timeout_will_end_is_left_alone(make_queue):
    def parent():
        task = queue.add(int)
        current().signal.add_callback(task.cancel)
        waiting.set()
        try:
            task.result()
        except BaseException as error:
            ended.set_result(type(error).__name__)

    clock, waiting, ended = VirtualClock(), threading.Event(), Future()
    queue = make_queue(1, clock=clock)
    task = queue.options(timeout=5).add(parent)
    assert waiting.wait(PATIENCE)
    clock.advance(4)
    assert not ended.done()
    clock.advance(1)
    assert ended.result(PATIENCE) == "CancelledError" and isinstance(task.exception(), TimeoutError)


def test_a_long_chain_of_tasks_that_each_wait_for_the_one_before_finishes(make_queue):
    queue = make_queue(64)
    task = queue.add(int)
    for _ in range(600):
        task = queue.add(lambda before: before.result() + 1, task)
    assert task.result() == 600


@pytest.mark.parametrize("make_queue", [http_queue, partial(TaskQueue, "auto")])
@pytest.mark.parametrize("priority", [0, 1])
def test_tasks_that_share_one_follow_up_finish_under_an_automatic_cap(clock, make_queue, priority):
    shared = {}

    async def work():
        await asyncio.sleep(1)
        if not shared:
            shared["token"] = queue.add_async(child)
        return await shared["token"]

    async def main():
        tasks = [queue.options(priority=priority).add_async(work) for _ in range(200)]
        return await asyncio.wait_for(asyncio.gather(*tasks), 60)

    with make_queue(clock=clock) as queue:
        assert clock.run(main()) == ["child"] * 200


def test_threads_that_share_one_follow_up_finish_too():
    shared = {}
    lock = threading.Lock()
    has_added_all = threading.Event()

    def work():
        has_added_all.wait(PATIENCE)
        with lock:
            if not shared:
                shared["token"] = queue.add(str, "token")
        return shared["token"].result(PATIENCE)

    with TaskQueue("auto") as queue:
        tasks = [queue.add(work) for _ in range(100)]
        has_added_all.set()
        assert {task.result() for task in tasks} == {"token"}


def test_tasks_that_await_a_follow_up_each_finish_although_they_outnumber_any_cap(clock):
    async def parent():
        return await queue.add_async(child)

    async def main():
        return await asyncio.wait_for(asyncio.gather(*(queue.add_async(parent) for _ in range(11_000))), 3600)

    with TaskQueue("auto", clock=clock) as queue:
        assert set(clock.run(main())) == {"child"}


@pytest.mark.parametrize("add", ["add", "add_async"])
def test_follow_ups_that_nobody_awaits_keep_their_place(clock, add):
    started = []

    async def page(is_root):
        started.append(is_root)
        if is_root:
            getattr(queue, add)(page, False)
        await asyncio.sleep(20)

    async def main():
        for _ in range(100):
            queue.add_async(page, True)
        await queue.on_idle()

    with TaskQueue("auto", clock=clock) as queue:
        clock.run(main())
    assert started == [True] * 100 + [False] * 100
