"""Coroutines that await their own queue: refused if it could never end, and left alone if it could."""

import asyncio
import concurrent.futures as cf
import contextlib
import sys
import threading
from contextvars import Context

import pytest

from taskqueue import DeadlockError, KeyLimits, TaskQueue, TaskTimeout
from taskqueue.testing import VirtualClock
from tests.support.tasks import PATIENCE, Threads

needs_3_11 = pytest.mark.skipif(sys.version_info < (3, 11), reason="new in Python 3.11")


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request, caplog):
    loops = pytest.importorskip(request.param)
    yield lambda main: loops.run(asyncio.wait_for(main, PATIENCE))
    assert not [record for record in caplog.get_records("call") if "in callback" in record.getMessage()]


async def child(*_):
    return "child"


async def outcome_of(future):
    return (await asyncio.gather(future, return_exceptions=True))[0]


async def deadlock_is_found(queue):
    """Shows that the loop has been looked at, as often as it takes. The queue needs `KeyLimits(1)`."""
    view = queue.options(key=object())
    assert isinstance(await outcome_of(view.add_async(lambda: view.add_async(child))), DeadlockError)


async def put_async(queue):
    await (await queue.put_async(child))


async def task_group(queue):
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(2):
                group.create_task(queue.wrap(child)())
    except Exception as group:
        raise group.exceptions[0] from None


async def wait(queue):
    done, _ = await asyncio.wait([queue.add_async(child), queue.add_async(child)])
    raise [future.exception() for future in done][1]


async def stream(queue, **how):
    async for _, task in queue.stream_async(child, range(3), **how):
        task.result()


async def after_a_timeout_that_is_over(queue):
    asyncio.get_running_loop().call_later(3600, int).cancel()
    await queue.add_async(child)


AWAITS = {
    "after a timeout that is over": after_a_timeout_that_is_over,
    "add_async": lambda queue: queue.add_async(child),
    "add": lambda queue: queue.add(child),
    "thread": lambda queue: queue.add(int),
    "put_async": put_async,
    "wrap": lambda queue: queue.wrap(child)(),
    "run_in_executor": lambda queue: asyncio.get_running_loop().run_in_executor(queue, int),
    "gather": lambda queue: asyncio.gather(asyncio.sleep(0), queue.add_async(child), queue.wrap(child)()),
    "create_task": lambda queue: asyncio.create_task(queue.wrap(child)()),
    "shield": lambda queue: asyncio.shield(queue.add_async(child)),
    "wait": wait,
    "task_group": pytest.param(task_group, marks=needs_3_11),
    "stream": stream,
    "stream with a full buffer": lambda queue: stream(queue, ordered=True, buffersize=1),
    "idle": lambda queue: asyncio.gather(queue.on_idle()),
}


@pytest.mark.parametrize("parent", AWAITS.values(), ids=AWAITS)
def test_the_only_slot_cannot_await_its_queue(run, parent):
    async def main():
        async with TaskQueue(1) as queue:
            assert isinstance(await outcome_of(queue.add_async(parent, queue)), DeadlockError)
            assert await queue.add_async(child) == "child"

    run(main())


@pytest.mark.parametrize("parent", [put_async, stream])
def test_the_only_slot_cannot_await_room(parent):
    async def main():
        async with TaskQueue(1, max_size=1) as queue:
            assert isinstance(await outcome_of(queue.add_async(parent, queue)), DeadlockError)
        assert queue.stats().started == 1

    asyncio.run(main())


def test_one_parent_is_refused_and_the_others_finish(run):
    async def main():
        queue.pause()
        parents = [queue.add_async(lambda: queue.add_async(child)) for _ in range(3)]
        queue.resume()
        return await asyncio.gather(*parents, return_exceptions=True)

    with TaskQueue(3) as queue:
        *finished, refused = run(main())
    assert finished == ["child", "child"] and "held by a task that itself waits" in str(refused)


def test_a_deadlock_between_two_loops_and_a_thread_is_seen(make_queue):
    queue, everyone = make_queue(3), threading.Barrier(3)

    async def on_loop():
        everyone.wait(PATIENCE)
        return await queue.add(child)

    def on_thread():
        everyone.wait(PATIENCE)
        return queue.add(child).result()

    async def main():
        return await asyncio.gather(queue.add(on_loop), *elsewhere, return_exceptions=True)

    elsewhere = [queue.add(on_loop), queue.add(on_thread)]
    assert sorted(type(outcome).__name__ for outcome in asyncio.run(main())) == [
        "DeadlockError",
        "str",
        "str",
    ]


def test_a_thread_that_only_looks_on_is_not_refused(make_queue):
    queue = make_queue(1)
    queue.pause()
    parents = [queue.add(put_async, queue) for _ in range(3)]
    queue.resume()
    assert queue.on_idle().result() is None
    assert all(isinstance(parent.exception(), DeadlockError) for parent in parents)


async def under_timeout(future):
    async with asyncio.timeout(3600):
        return await future


async def or_else(future, other):
    await asyncio.wait([future, other], return_when=asyncio.FIRST_COMPLETED)


async def with_a_rescuer(future, rescue):
    rescuer = asyncio.create_task(rescue())
    try:
        await future
    finally:
        rescuer.cancel()


async def poll():
    while True:
        await asyncio.sleep(0.001)


async def keep_busy():
    while True:
        await asyncio.sleep(0)


WAITS_THAT_CAN_END = {
    "a sub-task that polls": lambda future, _: with_a_rescuer(future, poll),
    "a sub-task that is busy": lambda future, _: with_a_rescuer(future, keep_busy),
    "a sub-task that waits": lambda future, _: with_a_rescuer(future, asyncio.Event().wait),
    "wait_for": lambda future, _: asyncio.wait_for(future, 3600),
    "timeout": pytest.param(lambda future, _: under_timeout(future), marks=needs_3_11),
    "wait": lambda future, _: asyncio.wait([future], timeout=3600),
    "gather": asyncio.gather,
    "first": or_else,
}


@pytest.mark.parametrize("waits", WAITS_THAT_CAN_END.values(), ids=WAITS_THAT_CAN_END)
def test_an_await_that_something_else_can_end_is_left_alone(run, waits):
    async def main():
        async with TaskQueue(per_key=KeyLimits(1)) as queue:
            other = asyncio.get_running_loop().create_future()
            parent = queue.add_async(lambda: waits(queue.add_async(child), other))
            await deadlock_is_found(queue)
            await deadlock_is_found(queue)
            assert (queue.pending, queue.size) == (1, 1)
            assert parent.cancel()

    run(main())


@needs_3_11
def test_so_is_one_on_a_task_from_outside_that_has_a_timeout():
    async def main():
        async with TaskQueue(per_key=KeyLimits(1)) as queue:
            outsider = asyncio.create_task(under_timeout(queue.wrap(child)()))
            parent = queue.add_async(lambda: asyncio.shield(outsider))
            await deadlock_is_found(queue)
            await deadlock_is_found(queue)
            assert parent.cancel() and await outsider == "child"

    asyncio.run(main())


@pytest.mark.parametrize("limit", ["timeout", "deadline"])
@pytest.mark.parametrize("limited", ["parent", "child"])
def test_so_is_one_that_a_time_limit_of_the_queue_can_end(limit, limited):
    async def main():
        async with TaskQueue(per_key=KeyLimits(1), clock=clock) as queue:
            views = {"parent": queue, "child": queue, limited: queue.options(**{limit: 60})}
            parent = views["parent"].add_async(lambda: views["child"].add_async(child))
            await deadlock_is_found(queue)
            await deadlock_is_found(queue)
            await clock.advance_async(60)
            return await outcome_of(parent)

    clock = VirtualClock(patience=0.01)
    # A timeout runs from the start, which this child never gets.
    expected = DeadlockError if (limited, limit) == ("child", "timeout") else TaskTimeout
    assert isinstance(asyncio.run(main()), expected)


def test_so_is_a_wait_for_room_that_has_a_deadline():
    async def main():
        async with TaskQueue(1, max_size=1) as queue:
            view = queue.options(deadline=0.4)
            assert isinstance(await outcome_of(queue.add_async(put_async, view)), TaskTimeout)
            assert isinstance(await outcome_of(queue.add(lambda: view.put(int).result())), TaskTimeout)

    asyncio.run(main())


def test_so_is_any_on_a_loop_whose_timers_cannot_be_seen():
    class Secretive(asyncio.SelectorEventLoop):
        """As qasync's, which leaves its timers to Qt."""

        def call_at(self, when, callback, *args, context=None):
            handle = asyncio.TimerHandle(when, callback, args, self, context)
            super().call_at(when, lambda: handle.cancelled() or handle._run(), context=Context())
            return handle

    async def main():
        async with TaskQueue(1) as queue:
            return await queue.add_async(lambda: asyncio.wait([queue.add_async(child)], timeout=0.4))

    with contextlib.closing(Secretive()) as loop:
        done, (later,) = loop.run_until_complete(main())
    assert not done and later.result() == "child"


def test_an_await_is_left_alone_while_a_slot_may_come_free():
    async def main():
        async with TaskQueue(per_key=lambda key: KeyLimits(2 if key is None else 1)) as queue:
            gate = asyncio.Event()
            queue.add_async(gate.wait)
            parent = queue.add_async(lambda: queue.add_async(child))
            await deadlock_is_found(queue)
            await deadlock_is_found(queue)
            gate.set()
            assert await parent == "child"

    asyncio.run(main())


def test_a_wait_that_was_seen_no_longer_counts_once_its_task_is_aborted():
    async def main():
        async with TaskQueue(per_key=lambda key: KeyLimits(2 if key is None else 1)) as queue:
            hold = Threads().hold()
            thread = queue.add(lambda: hold() or queue.add(str, "ran").result())
            parent = queue.add(shielded, queue)
            await deadlock_is_found(queue)
            await deadlock_is_found(queue)
            parent.abort()
            hold.release()
            assert not cf.wait([thread], timeout=0.1).done  # Meanwhile this loop cannot look again.
            assert await thread == "ran"

    async def shielded(queue):
        await asyncio.shield(queue.add_async(child))

    asyncio.run(main())


def test_sub_tasks_that_await_each_other_do_not_trap_the_check():
    async def knot():
        async def wait_for_both():
            await asyncio.wait(pair)

        pair = [asyncio.create_task(wait_for_both()) for _ in range(2)]
        await wait_for_both()

    async def main():
        async with TaskQueue(per_key=KeyLimits(1)) as queue:
            knotted = queue.add_async(knot)
            await deadlock_is_found(queue)
            assert knotted.cancel()

    asyncio.run(main())
