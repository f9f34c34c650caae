"""What is dropped is freed. How much is used belongs to the benchmarks."""

import asyncio
import concurrent.futures as cf
import gc
import random
import sys
import threading
import time
import weakref

import pytest

from taskqueue import Backoff, KeyLimits, Retry, TaskQueue
from tests.support.scripts import output_of
from tests.support.tasks import PATIENCE, Freed, Threads, boom


class Thing:
    pass


def watched():
    thing, freed = Thing(), Freed()
    weakref.finalize(thing, freed.set)
    return thing, freed


def test_a_finished_task_frees_its_arguments_and_a_dropped_one_its_result(make_queue, style):
    (argument, argument_freed), (result, result_freed) = watched(), watched()
    task = make_queue().add(style(lambda _, box: box.pop()), argument, box=[result])
    del argument, result
    task.result()
    assert argument_freed.wait(PATIENCE) and not result_freed.is_set()
    del task
    assert result_freed.wait(PATIENCE)


def test_a_dropped_queue_finishes_its_work_and_its_threads_end(style):
    hold = style.hold()
    queue = TaskQueue(1)
    reference, _, last = weakref.ref(queue), queue.add(hold), queue.add(style(threading.current_thread))
    del queue
    assert reference() is None
    hold.release()
    last.result().join(PATIENCE)
    assert not last.result().is_alive()


def test_a_dropped_paused_queue_cancels_what_nobody_can_resume(logged):
    queue = TaskQueue(name="forgotten")
    queue.pause()
    task = queue.add(int)
    del queue
    assert task.cancelled()
    assert logged() == ["'forgotten': 1 task(s) dropped because it is paused and the queue was dropped"]


def test_a_half_read_map_is_freed(make_queue):
    queue, hold, (thing, freed) = make_queue(1), Threads().hold(), watched()
    results = queue.map(lambda fn: fn(), [int, hold, thing])
    del thing
    assert next(results) == 0
    del results
    assert freed.wait(PATIENCE) and queue.size == 0
    hold.release()


@pytest.mark.parametrize(
    "options", [{}, {"priority": lambda n: n % 7}, {"key": lambda n: n % 7, "deadline": 99}]
)
def test_cancelled_tasks_are_freed_while_the_queue_is_paused(make_queue, options):
    queue = make_queue(per_key=KeyLimits(1) if "key" in options else None)
    queue.pause()
    view = queue.options(**options)
    gc.collect()
    before = len(gc.get_objects())
    tasks = [view.add(int, n) for n in range(20_000)]
    random.Random(1).shuffle(tasks)
    while tasks:
        assert tasks.pop().cancel()
    assert queue.size == 0 and len(gc.get_objects()) - before < 200


def test_a_failure_that_nobody_read_is_logged_once_it_is_collected(make_queue, style, logged):
    queue = make_queue(name="a\nb")
    unread, read = queue.add(style(boom)), queue.add(style(boom))
    assert read.exception()
    queue.shutdown()
    assert logged() == []
    del unread, read
    # The thread that ran the task may hold it for a moment longer, and is then the one to log it.
    ends_at = time.monotonic() + PATIENCE
    while not logged() and time.monotonic() < ends_at:
        gc.collect()
    (message,) = logged()
    assert "nobody read" in message and "\n" not in message


def test_a_finaliser_may_call_the_queue_at_any_moment(make_queue):
    queue, tasks = make_queue(4), []

    class Litter:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            tasks.append(queue.add(int))
            queue.stats()

    thresholds = gc.get_threshold()
    gc.set_threshold(1)
    gc.enable()
    try:
        for _ in range(2000):
            Litter()
            queue.add(id, Litter())
        queue.on_idle().result()
    finally:
        gc.set_threshold(*thresholds)
    while len(tasks) < 4000:
        gc.collect()
    assert [task.result(PATIENCE) for task in tasks] == [0] * 4000


def test_polling_a_task_leaves_nothing_behind(make_queue, style):
    task = make_queue().add(style.hold())
    gc.collect()
    before = sys.getallocatedblocks()
    for _ in range(3000):
        with pytest.raises(cf.TimeoutError):
            task.result(0)
    gc.collect()
    assert sys.getallocatedblocks() - before < 1500


def test_a_follow_up_does_not_keep_its_parents_arguments(make_queue, style):
    queue, hold, (argument, freed) = make_queue(1), style.hold(), watched()
    queue.add(style(lambda _: queue.add(hold)), argument)
    del argument
    assert freed.wait(PATIENCE / 2)


def test_cancelled_retries_leave_no_timers(timeline):
    t = timeline(4, retry=Retry(1, backoff=Backoff.fixed(3600)), is_failure=lambda _: True)
    gc.collect()
    before = len(gc.get_objects())
    tasks = [t.queue.add(int) for _ in range(2000)]
    t.advance()
    while tasks:
        assert tasks.pop().cancel()
    gc.collect()
    assert len(gc.get_objects()) - before < 1000


@pytest.mark.skipif(
    sys.version_info[:2] == (3, 12), reason="its `asyncio.run` keeps cancelled tasks in a cycle"
)
def test_asyncio_tasks_are_freed_as_they_end_and_so_on_their_own_thread(make_queue):
    """Free-threaded 3.14 can crash if the last reference to one is dropped on another thread."""
    queue, alive = make_queue(), weakref.WeakSet()

    async def main():
        stream = queue.stream_async(abs, [1, 2])
        await anext(stream)
        running = queue.add(asyncio.Event().wait)
        alive.update(asyncio.all_tasks())
        await asyncio.sleep(0)
        unstarted = queue.add(asyncio.Event().wait)
        alive.update(asyncio.all_tasks())
        unstarted.cancel()
        assert len(alive) >= 4
        return stream, running, unstarted

    gc.disable()
    try:
        kept = asyncio.run(main())
        assert kept and list(alive) == []
    finally:
        gc.enable()


def test_a_key_with_a_rate_leaves_nothing_for_the_collector(clock):
    """Threads of earlier tests may leave some too, so it takes many keys to tell."""

    async def main():
        for key in range(5000):
            await queue.options(key=key).add_async(asyncio.sleep, 0)
        await asyncio.sleep(60)

    queue = TaskQueue(per_key=KeyLimits(rate="1/s"), clock=clock)
    gc.collect()
    gc.disable()
    try:
        clock.run(main())
        assert gc.collect() < 2 * 5000
    finally:
        gc.enable()


def test_thousands_of_calls_made_under_the_lock_all_run(make_queue):
    queue, tasks = make_queue(2), []

    class Key:
        def __hash__(self):
            if len(hashed) == 2:  # By now the queue is looking it up, with its lock held.
                tasks.extend(queue.add(int) for _ in range(3000))
            hashed.append(1)
            return 0

    hashed = []
    queue.options(key=lambda: Key()).add(int).result(PATIENCE)
    assert [task.result(PATIENCE) for task in tasks] == [0] * 3000


def test_the_shared_loop_keeps_nothing_of_a_queue_that_has_ended():
    assert (
        output_of("""
        import gc, weakref
        class Hook:
            def __call__(self, event): pass
        for _ in range(20):
            with TaskQueue(on_event=(hook := Hook())) as queue:
                queue.add(asyncio.sleep, 0)
            seen = weakref.ref(hook)
            del queue, hook
            for thread in set(threading.enumerate()) - {threading.current_thread()}:
                thread.join()
            gc.collect()
            assert seen() is None
    """)
        == []
    )
