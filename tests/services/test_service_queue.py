"""`service_queue`, on virtual time."""

import asyncio
import random
import textwrap
from collections import Counter
from datetime import timedelta

import pytest

from taskqueue import GaveUp, service_queue
from taskqueue.testing import VirtualClock
from tests.support.scripts import run_python


class Busy(Exception):
    pass


class Gone(Exception):
    pass


def run(error_at, items=200, **settings):
    """Gives each task's outcome, and the time and item of each call. `error_at(now, in_flight, item)`."""
    clock = VirtualClock()
    random.seed(0)
    calls = []
    in_flight = set()

    async def call(item):
        calls.append((clock.now(), item))
        if error := error_at(clock.now(), len(in_flight), item):
            await asyncio.sleep(0.01)
            raise error
        in_flight.add(item)
        await asyncio.sleep(0.5)
        in_flight.remove(item)
        return item

    async def main():
        async with service_queue(clock=clock, **settings) as queue:
            tasks = [queue.add_async(call, item) for item in range(items)]
            return await asyncio.gather(*tasks, return_exceptions=True)

    return clock.run(main()), calls


@pytest.mark.parametrize("throttled", [Busy, (KeyError, Busy), lambda error: isinstance(error, Busy)])
def test_it_finds_a_cap(throttled):
    results, calls = run(lambda _, busy, item: busy >= 12 and Busy(), 2000, throttled=throttled)
    assert results == list(range(2000))
    assert len(calls) < 2000 * 1.06
    assert calls[-1][0] < 2000 * 0.5 / 12 * 1.2


@pytest.mark.parametrize("locked_for", [1, 1.5, 2])
def test_a_short_lock_does_not_halve_a_rate_that_was_found(locked_for):
    def seconds(locked_for):
        accepted = [-1] * 10

        def error_at(now, in_flight, item):
            if 20 <= now < 20 + locked_for or now < accepted[-10] + 0.2:
                return Busy()
            accepted.append(now)

        results, calls = run(error_at, 3000, throttled=Busy)
        assert results == list(range(3000))
        return calls[-1][0]

    assert seconds(locked_for) < seconds(0) + locked_for + 5


@pytest.mark.parametrize("locked_for", [7, 12, 30])
def test_calls_that_wait_for_a_lock_and_are_then_refused_leave_no_slow_rate_behind(locked_for):
    async def insert(item):
        wait = locked_for - clock.now()
        await asyncio.sleep(min(max(wait, 0.01), 5))
        if wait > 5:
            raise Busy

    async def main():
        async with service_queue(throttled=Busy, clock=clock) as queue:
            await asyncio.gather(*(queue.add_async(insert, item) for item in range(200)))

    clock = VirtualClock()
    clock.run(main())
    assert clock.now() < locked_for + 12


@pytest.mark.parametrize(("error", "settings"), [(ConnectionRefusedError, {}), (Gone, {"down": Gone})])
def test_it_outlasts_an_outage_with_few_calls(error, settings):
    results, calls = run(lambda now, *_: 2 < now < 600 and error(), **settings)
    assert results == list(range(200))
    assert sum(3 < at < 600 for at, _ in calls) < 120
    assert calls[-1][0] < 630


def test_it_gives_up_when_patience_ends():
    results, calls = run(lambda now, *_: now > 1 and Gone(), down=Gone, patience=30)
    assert isinstance(results[-1], GaveUp) and isinstance(results[-1].__cause__, Gone)
    assert 30 < calls[-1][0] < 45


@pytest.mark.parametrize("seconds", [40, 40.0, timedelta(seconds=40)])
def test_throttled_may_name_a_wait(seconds):
    results, calls = run(lambda now, *_: 1 < now < 2 and Busy(), throttled=lambda error: seconds)
    assert results == list(range(200))
    assert not any(1.2 < at < 41 for at, _ in calls)


def test_throttled_is_asked_before_down():
    _, calls = run(lambda now, *_: now < 1 and Busy(), 1, throttled=lambda error: 40, down=Exception)
    assert calls[1][0] >= 40


def test_any_other_error_is_the_tasks_own():
    results, calls = run(lambda now, busy, item: item % 2 and ValueError(), throttled=Busy)
    assert all(isinstance(result, ValueError) for result in results[1::2])
    assert results[::2] == list(range(0, 200, 2))
    assert Counter(item for _, item in calls) == Counter(range(200))


def test_an_item_that_always_fails_holds_no_other():
    results, calls = run(lambda now, busy, item: item == 7 and Gone(), down=Gone)
    assert isinstance(results.pop(7), Gone)
    assert all(isinstance(result, int) for result in results)
    assert max(at for at, item in calls if item != 7) < 10


def test_a_rule_that_raises_is_logged_and_repeats_nothing(logged):
    results, calls = run(lambda *_: Busy(), 1, throttled=lambda error: error.code)
    assert isinstance(results[0], Busy) and len(calls) == 1
    assert any("`throttled` raised for a Busy" in line for line in logged())


@pytest.mark.parametrize("name", ["throttled", "down"])
@pytest.mark.parametrize("rule", [451, "Busy", int, (Busy, 1)])
def test_a_rule_must_name_errors(name, rule):
    with pytest.raises(TypeError, match=name):
        service_queue(**{name: rule})


def test_it_wraps_no_library():
    program = """
        import sys
        from taskqueue import service_queue
        with service_queue() as queue:
            queue.add(int).result()
        print("taskqueue.http" in sys.modules)
    """
    assert run_python("-c", textwrap.dedent(program)).stdout.split() == ["False"]


def test_errors_of_the_tasks_own_do_not_keep_the_rate_low():
    clock = VirtualClock()

    async def insert(row):
        await asyncio.sleep(0.01)
        raise KeyError("duplicate")

    async def main():
        async with service_queue(clock=clock) as queue:
            await asyncio.gather(
                *(queue.add_async(insert, row) for row in range(1000)), return_exceptions=True
            )

    clock.run(main())
    assert clock.now() < 5  # At the first rate it would take 50 s.


@pytest.mark.parametrize("seed", range(6))
def test_a_hold_ends_although_some_tasks_have_failed_with_errors_of_their_own(seed):
    clock = VirtualClock()
    draw = random.Random(seed)
    connections = 0

    async def insert(rows):
        nonlocal connections
        await asyncio.sleep(draw.uniform(0.01, 0.08))
        if connections >= 3:
            raise Busy
        connections += 1
        await asyncio.sleep(0.05 + len(rows) / 2000)
        connections -= 1
        if any(row % 1000 == 7 for row in rows):
            raise KeyError

    async def main():
        async with service_queue(throttled=Busy, clock=clock) as queue:
            stream = queue.stream_async(insert, range(5000), batch=500, split_on=KeyError)
            return sorted([row async for row, task in stream if task.exception()])

    assert clock.run(asyncio.wait_for(main(), 300)) == list(range(7, 5000, 1000))


def test_a_nested_call_probes_if_the_task_that_failed_waits_for_its_slot():
    async def send():
        if clock.now() < 5:
            raise ConnectionRefusedError

    async def report():
        await queue.wrap(asyncio.sleep)(0)

    async def main():
        async with queue:
            first = queue.add_async(send)
            await asyncio.sleep(3)
            await asyncio.wait_for(asyncio.gather(first, queue.options(key="a").add_async(report)), 60)

    clock = VirtualClock()
    queue = service_queue(1, clock=clock)
    clock.run(main())
    assert clock.now() < 30


def test_a_task_that_is_always_refused_a_connection_fails_although_its_follow_ups_succeed():
    async def send():
        queue.fire(asyncio.sleep, 0.1)
        await asyncio.sleep(0.2)
        raise ConnectionRefusedError

    async def main():
        async with queue:
            with pytest.raises(ConnectionRefusedError):
                await asyncio.wait_for(queue.add_async(send), 600)

    clock = VirtualClock()
    queue = service_queue(clock=clock, patience=60)
    clock.run(main())
    assert 120 <= clock.now() < 140


@pytest.mark.parametrize("is_other_queue", [False, True])
def test_a_task_is_not_run_again_for_a_nested_call_that_has_had_its_retries(is_other_queue):
    clock = VirtualClock()
    sent = Counter()

    async def send(to):
        sent[to] += 1
        if to == "shop":
            raise Gone

    async def notify():
        for to in ("customer", "shop"):
            await (other if is_other_queue else queue).wrap(send)(to)

    async def main():
        return await asyncio.gather(queue.add_async(notify), return_exceptions=True)

    with (
        service_queue(down=Gone, retry=3, clock=clock) as queue,
        service_queue(down=Gone, retry=3, clock=clock) as other,
    ):
        assert list(map(type, clock.run(main()))) == [Gone]
    assert sent == {"customer": 1, "shop": 4}


def test_but_it_is_for_an_error_that_only_its_own_queue_names():
    errors = [Gone()]

    def send():
        if errors:
            raise errors.pop()

    with service_queue() as inner, service_queue(down=Gone) as outer:
        task = outer.add(inner.wrap(send))
    assert (task.exception(), task.attempts) == (None, 2)
