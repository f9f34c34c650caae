"""Ctrl-C at each function call of an operation in turn, where a real one lands by chance."""

import asyncio
import contextlib
import contextvars
import gc
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from inspect import CO_GENERATOR

import pytest

from taskqueue import AutoRate, Backoff, KeyLimits, Rate, Retry, TaskQueue, http_queue
from taskqueue.testing import VirtualClock
from tests.support.tasks import PATIENCE, Boom, busiest_window


@pytest.fixture(autouse=True)
def own_garbage():
    """Its finalisers log tracebacks, which on Python 3.11 would break a later test's `ast.parse`."""
    yield
    gc.collect()


def interrupted(action, at, handler=signal.default_int_handler):
    calls = itertools.count()

    def trace(frame, *_):
        is_ours = frame.f_globals["__name__"].startswith("taskqueue") and frame.f_code.co_name[:2] != "__"
        if is_ours and not frame.f_code.co_flags & CO_GENERATOR and next(calls) == at:
            handler(signal.SIGINT, frame)

    earlier = sys.gettrace()
    gc.disable()  # An earlier queue's finaliser would take the interrupt instead.
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
        gc.enable()
    return False


@pytest.mark.parametrize("ahead", [0, 1, 3])
@pytest.mark.parametrize("rate", [None, Rate(2, 1, evenly_spaced=False)])
@pytest.mark.parametrize("per_key", [None, KeyLimits(2, rate=Rate(3, 1, evenly_spaced=False))])
def test_an_add_cut_short_anywhere_costs_no_slot_and_breaks_no_limit(ahead, rate, per_key):
    async def main(at):
        clock, starts = VirtualClock(patience=30), []
        queue = TaskQueue(3, rate=rate, per_key=per_key, clock=clock)

        async def task():
            starts.append((clock.now(), 1))
            await clock.sleep_async(5)

        futures = [queue.add_async(task) for _ in range(ahead)]
        was_cut = interrupted(lambda: queue.add(task), at)
        futures += [queue.add_async(task) for _ in range(4)]
        await clock.advance_async(1.5)
        assert queue.pending == (2 if per_key else 3), at
        await clock.advance_async(60)
        assert all(future.done() for future in futures) and queue.on_idle().done(), at
        assert asyncio.all_tasks() == {asyncio.current_task()}, at
        assert busiest_window(starts, 1) == (2 if rate or per_key else 3), at
        return was_cut

    assert sum(1 for _ in itertools.takewhile(lambda at: asyncio.run(main(at)), itertools.count())) > 3


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("per_key", [None, KeyLimits(1)])
def test_blocks_cut_short_anywhere_cost_no_slot(depth, per_key):
    def nest(queue, depth):
        if depth:
            with queue.slot():
                nest(queue, depth - 1)

    def was_cut(at):
        queue = TaskQueue(1, per_key=per_key)
        is_reached = contextvars.Context().run(interrupted, lambda: nest(queue, depth), at)
        assert (queue.pending, queue.size) == (0, 0) and queue.add(int).result(PATIENCE) == 0, at
        queue.shutdown()
        return is_reached

    assert sum(1 for _ in itertools.takewhile(was_cut, itertools.count())) > 20


EVENTS = {
    "a success": lambda queue, tasks, gates: gates[0].set_result(None),
    "a failure": lambda queue, tasks, gates: gates[0].set_exception(Boom()),
    "a cancel of a running task": lambda queue, tasks, gates: tasks[0].cancel(),
    "a cancel of a waiting task": lambda queue, tasks, gates: tasks[-1].cancel(),
    "a pause": lambda queue, tasks, gates: (queue.pause(), queue.resume()),
    "a new cap": lambda queue, tasks, gates: setattr(queue, "concurrency", 3),
    "an abort": lambda queue, tasks, gates: queue.abort(),
}


@pytest.mark.parametrize("event", EVENTS.values(), ids=EVENTS)
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(
    "make",
    [
        TaskQueue,
        partial(TaskQueue, per_key=KeyLimits(3), retry=1, timeout=99),
        partial(TaskQueue, rate="9999/s", retry=Retry(1, backoff=Backoff.fixed(1))),
        partial(http_queue, rate=AutoRate(max=9999)),
    ],
    ids=["plain", "keyed", "paced", "http"],
)
def test_a_loop_that_goes_on_after_ctrl_c_anywhere_loses_no_task(event, count, make):
    """As in a notebook. The task that it lands in may fail or be cancelled, but each one settles."""

    def survives(at):
        clock = VirtualClock(patience=0)
        queue = make(2, clock=clock)
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            gates = [loop.create_future() for _ in range(count)]
            tasks = loop.run_until_complete(turns(lambda: [queue.add(await_it, gate) for gate in gates]))
            happening = loop.create_task(turns(lambda: event(queue, tasks, gates)))
            was_cut = interrupted(lambda: loop.run_until_complete(happening), at)
            queue.resume()
            for gate in gates:
                gate.done() or gate.set_result(None)
            for _ in range(6):
                clock.advance(1)
                loop.run_until_complete(turns())
            assert all(task.done() for task in tasks) and (queue.pending, queue.size) == (0, 0), at
            assert not asyncio.all_tasks(loop), at
            for future in (*tasks, *gates, happening):
                future.cancelled() or future.exception()
        return was_cut

    assert sum(1 for _ in itertools.takewhile(survives, itertools.count())) > 3


@pytest.mark.parametrize("ending", ["result", "cancel"])
def test_ctrl_c_anywhere_leaves_no_future_of_add_async_pending(ending):
    def survives(at):
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            queue, gate = TaskQueue(1), loop.create_future()
            futures = loop.run_until_complete(
                turns(lambda: [queue.add_async(await_it, gate) for _ in range(3)])
            )
            gate.set_result(None) if ending == "result" else gate.cancel()
            happening = loop.create_task(turns())
            was_cut = interrupted(lambda: loop.run_until_complete(happening), at)
            for _ in range(3):
                loop.run_until_complete(turns())
            assert all(future.done() for future in futures) and queue.on_idle().done(), at
            for future in futures:
                future.cancelled() or future.exception()
        return was_cut

    assert sum(1 for _ in itertools.takewhile(survives, itertools.count())) > 20


async def turns(first=lambda: None):
    outcome = first()
    for _ in range(8):
        await asyncio.sleep(0)
    return outcome


async def await_it(future):
    await future


def test_an_add_from_a_signal_handler_runs_wherever_the_signal_lands():
    def is_reached(at):
        queue, added = TaskQueue(1), []

        async def main():
            for task in [queue.add_async(int), queue.add_async(int)]:
                await task

        def handler(*_):
            added.append(queue.add(str, "added"))

        with contextlib.closing(asyncio.new_event_loop()) as loop:
            interrupted(lambda: loop.run_until_complete(main()), at, handler)
            assert all(task.result(PATIENCE) == "added" for task in added), at
            loop.run_until_complete(queue.aclose())
        return added

    assert sum(1 for _ in itertools.takewhile(is_reached, itertools.count())) > 20


@pytest.mark.parametrize("step", ["an add", "a success"])
def test_a_cancel_from_a_signal_handler_needs_no_later_call_to_take_effect(step):
    def is_reached(at):
        queue, signals = TaskQueue(1), []

        async def set_up():
            return [queue.add(await_it, gate) for gate in gates]

        async def go():
            queue.add(await_it, gates[1]) if step == "an add" else gates[0].set_result(None)
            for _ in range(4):
                await asyncio.sleep(0)

        with contextlib.closing(asyncio.new_event_loop()) as loop:
            gates = [loop.create_future() for _ in range(3)]
            last = loop.run_until_complete(set_up())[-1]
            interrupted(lambda: loop.run_until_complete(go()), at, lambda *_: signals.append(last.cancel()))
            assert last.cancelled() == bool(signals), at
        return signals

    assert sum(1 for _ in itertools.takewhile(is_reached, itertools.count())) > 5


def test_recovery_does_not_run_a_wrapped_call_again_while_its_failure_is_being_judged():
    judging = threading.Event()
    recovered = threading.Event()
    slots_in_use = []

    def slow_rule(failure):
        judging.set()
        recovered.wait(PATIENCE)

    def interrupted(now):
        raise KeyboardInterrupt

    queue = TaskQueue(1, retry=1, cooldown_from=slow_rule)

    @queue.wrap
    def work():
        slots_in_use.append(queue.pending)
        return 1 / (len(slots_in_use) - 1)

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(work)
        assert judging.wait(PATIENCE)
        with pytest.raises(KeyboardInterrupt):
            queue._engine.lock.run(interrupted)
        recovered.set()
        assert call.result(PATIENCE) == 1
    assert slots_in_use == [1, 1]
