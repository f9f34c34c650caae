"""`service_queue`, on virtual time."""

import asyncio
import gzip
import io
import mmap
import random
import textwrap
import threading
from collections import Counter
from contextlib import suppress
from datetime import timedelta

import pytest

from taskqueue import GaveUp, Retry, TaskFailed, current, http_queue, service_queue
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


def insert_after_one_failure(rows):
    read = []

    def insert(rows):
        read.append(list(rows))
        if len(read) == 1:
            raise Gone

    with service_queue(down=Exception, retry=Retry(3)) as queue:
        return queue.add(insert, rows).exception(), read


@pytest.mark.parametrize("open_file", [open, gzip.open])
def test_a_file_among_the_arguments_is_rewound(tmp_path, open_file):
    with open_file(tmp_path / "rows", "wt") as file:
        file.write("row")
    with open_file(tmp_path / "rows", "rt") as file:
        assert insert_after_one_failure(file) == (None, [["row"], ["row"]])


def test_so_are_bytes_that_are_passed_as_a_file():
    assert insert_after_one_failure(io.BytesIO(b"row")) == (None, [[b"row"], [b"row"]])


def test_a_closed_over_file_that_has_been_read_bars_the_retry():
    file = io.BytesIO(b"row")
    read = []

    def upload():
        read.append(file.read())
        raise Gone

    with service_queue(down=Gone, retry=Retry(3)) as queue:
        assert "can be read only once" in str(queue.add(upload).exception())
    assert read == [b"row"]


def test_so_is_text():
    assert insert_after_one_failure(io.StringIO("row")) == (None, [["row"], ["row"]])


@pytest.mark.parametrize("is_field", [False, True])
@pytest.mark.parametrize("size", [2, 4], ids=["read in part", "read to its end"])
def test_a_file_in_which_another_task_has_sought_its_part_is_not_moved_and_bars_the_retry(is_field, size):
    clock = VirtualClock()
    file = io.BytesIO(b"AABB")
    source = {"file": file} if is_field else file

    def file_in(source):
        return source["file"] if is_field else source

    async def refused(source):
        file_in(source).read(size)
        await asyncio.sleep(1)
        raise Gone

    async def second_part(source):
        file_in(source).seek(2)
        await asyncio.sleep(60)
        return file_in(source).read(2)

    async def main():
        async with service_queue(2, down=Gone, rate=None, clock=clock) as queue:
            tasks = queue.add(refused, source), queue.add(second_part, source)
            return await asyncio.gather(*tasks, return_exceptions=True)

    error, part = clock.run(main())
    assert "others may be using" in str(error)
    assert part == b"BB"


def test_a_file_that_an_idle_task_has_too_is_never_sent_empty():
    clock = VirtualClock()
    file = io.BytesIO(b"row")
    bodies = []

    async def hold(file):
        await asyncio.sleep(60)

    async def upload(file):
        bodies.append(file.read())
        raise Gone

    async def main():
        async with service_queue(2, down=Gone, rate=None, clock=clock) as queue:
            queue.add(hold, file)
            with pytest.raises(TaskFailed, match="others may be using"):
                await queue.add(upload, file)

    clock.run(main())
    assert bodies == [b"row"]


def test_a_file_from_which_later_tasks_have_read_on_is_not_rewound():
    clock = VirtualClock()
    file = io.BytesIO(b"abc")

    async def send_next(file):
        row = file.read(1)
        if row == b"a":
            raise Gone
        return row

    async def main():
        async with service_queue(1, down=Gone, rate=None, clock=clock) as queue:
            tasks = [queue.add(send_next, file) for _ in range(3)]
            return await asyncio.gather(*tasks, return_exceptions=True)

    error, *rows = clock.run(main())
    assert "others may be using" in str(error)
    assert rows == [b"b", b"c"]


def test_a_file_from_which_another_task_has_read_through_its_closure_is_not_rewound():
    clock = VirtualClock()
    file = io.BytesIO(b"abc")

    async def refused(file):
        file.read(1)
        await asyncio.sleep(1)
        raise Gone

    async def send_next():
        return file.read(1)

    async def main():
        async with service_queue(2, down=Gone, rate=None, clock=clock) as queue:
            return await asyncio.gather(
                queue.add(refused, file), queue.add(send_next), return_exceptions=True
            )

    error, row = clock.run(main())
    assert "others may be using" in str(error)
    assert (row, file.read()) == (b"b", b"c")


def test_a_rewind_that_blocks_holds_up_no_task_with_another_file():
    is_seeking = threading.Event()
    may_go_on = threading.Event()

    class Remote(io.BytesIO):
        def seek(self, position):
            is_seeking.set()
            may_go_on.wait()
            return super().seek(position)

    def upload(file):
        body = file.read()
        if not is_seeking.is_set():
            raise Gone
        return body

    with service_queue(2, down=Gone, rate=None) as queue:
        try:
            slow = queue.add(upload, Remote(b"far"))
            is_seeking.wait()
            assert queue.add(upload, io.BytesIO(b"near")).result(30) == b"near"
        finally:
            may_go_on.set()
        assert slow.result() == b"far"


def test_a_mapped_file_in_a_field_is_never_sent_empty():
    clock = VirtualClock()
    bodies = []

    async def upload(item):
        bodies.append(item[1].read())
        if len(bodies) == 1:
            raise Gone

    async def main(file):
        async with service_queue(down=Gone, clock=clock) as queue:
            with suppress(TaskFailed):  # Before Python 3.13 it does not say that it can seek.
                await queue.add(upload, ("name", file))

    with mmap.mmap(-1, 3) as file:
        clock.run(main(file))
    assert set(bodies) == {bytes(3)}


def test_a_spent_iterator_bars_the_retry_for_an_error_of_a_nested_call():
    clock = VirtualClock()
    inner = service_queue(down=Gone, retry=0, clock=clock)

    @inner.wrap
    async def insert(row):
        raise Gone

    async def insert_next(rows):
        await insert(next(rows))

    async def main():
        async with inner, service_queue(retry=Retry(1, on=Gone), clock=clock) as queue:
            with pytest.raises(TaskFailed, match="can be read only once"):
                await queue.add(insert_next, iter([1, 2]))

    clock.run(main())


@pytest.mark.parametrize("make", [service_queue, http_queue])
def test_a_spent_iterator_bars_the_retry_for_a_value_that_is_a_failure(make):
    with make(retry=Retry(1, on=lambda failure: True), is_failure=lambda row: row == 1) as queue:
        error = queue.add(next, iter([1, 2])).exception()
    assert "can be read only once" in str(error)
    assert error.value == 1


def test_a_file_that_an_earlier_task_had_is_rewound():
    file = io.BytesIO(b"row")
    with service_queue() as queue:
        failed = queue.add(int, file)
        assert isinstance(failed.exception(), TypeError)
    assert insert_after_one_failure(file) == (None, [[b"row"], [b"row"]])


@pytest.mark.parametrize("is_waited_for", [True, False], ids=["nested", "handed on"])
def test_a_file_that_a_task_gives_to_another_is_rewound(is_waited_for):
    clock = VirtualClock()
    queue = service_queue(down=Gone, clock=clock)

    async def upload(file):
        body = file.read()
        if current().attempt == 1:
            raise Gone
        return body

    async def check_and_upload(file):
        task = queue.add(upload, file)
        await (task if is_waited_for else asyncio.sleep(0.01))
        return [task]

    async def main():
        async with queue:
            [task] = await queue.add(check_and_upload, io.BytesIO(b"row"))
            return await task

    assert clock.run(main()) == b"row"


def test_a_log_that_a_task_is_given_is_not_written_over():
    clock = VirtualClock()
    log = io.StringIO()

    async def insert(log):
        log.write("task, ")
        await asyncio.sleep(2)
        raise Gone

    async def main():
        async with service_queue(down=Gone, clock=clock) as queue:
            task = queue.add(insert, log)
            await asyncio.sleep(1)
            log.write("program")
            with pytest.raises(TaskFailed, match="others may be using"):
                await task

    clock.run(main())
    assert log.getvalue() == "task, program"


def test_an_iterator_that_is_spent_bars_the_retry():
    error, read = insert_after_one_failure(zip("a", "b", strict=True))
    assert "can be read only once" in str(error)
    assert (type(error.__cause__), read) == (Gone, [[("a", "b")]])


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
