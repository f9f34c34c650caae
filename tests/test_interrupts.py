"""Ctrl-C at each function call of an operation in turn, where a real one lands by chance."""

import asyncio
import itertools
import sys
from inspect import CO_GENERATOR

import pytest

from taskqueue import KeyLimits, Rate, TaskQueue
from taskqueue.testing import VirtualClock
from tests.support.tasks import busiest_window


def interrupted(action, at):
    calls = itertools.count()

    def trace(frame, *_):
        is_ours = frame.f_globals["__name__"].startswith("taskqueue") and frame.f_code.co_name[:2] != "__"
        if is_ours and not frame.f_code.co_flags & CO_GENERATOR and next(calls) == at:
            raise KeyboardInterrupt

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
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
        assert busiest_window(starts, 1) == (2 if rate or per_key else 3), at
        return was_cut

    assert sum(1 for _ in itertools.takewhile(lambda at: asyncio.run(main(at)), itertools.count())) > 3
