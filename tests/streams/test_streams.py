"""`stream` and `stream_async`, held to one contract; and `wrap`."""

import asyncio
import contextlib
import gc
import inspect
import itertools
import threading

import pytest

from taskqueue import QueueClosed, Rate, TaskQueue, current
from tests.support.tasks import PATIENCE, Boom, Coroutines, Threads


def test_a_failure_ends_nothing_and_names_its_item(make_queue, consume):
    seen = {}
    consume(make_queue(3), lambda n: 6 // n, [3, 0, 1], lambda n, task: seen.update({n: task}))
    assert (seen[3].result(0), type(seen[0].exception(0)), seen[1].result(0)) == (2, ZeroDivisionError, 6)


def test_no_items_is_no_results(make_queue, consume):
    consume(make_queue(), int, [], lambda *_: pytest.fail("nothing to yield"))


def test_results_come_as_they_finish(make_queue, consume):
    slow, seen = Coroutines().hold(), []
    consume(make_queue(), lambda fn: fn(), [slow, int], lambda fn, _: seen.append(fn) or slow.release())
    assert seen == [int, slow]


def test_or_in_order(make_queue, consume):
    slow, seen = Coroutines().hold(), []
    consume(make_queue(), lambda fn: fn(), [slow, slow.release], lambda fn, _: seen.append(fn), ordered=True)
    assert seen == [slow, slow.release]


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("max_size", [None, 2])
def test_items_are_read_lazily_and_let_go(make_queue, consume, ordered, max_size):
    read, yielded, sizes = [0], itertools.count(1), []

    def items():
        for read[0] in range(1, 3001):
            yield read[0]

    def each(*_):
        count = next(yielded)
        assert read[0] - count < 10
        if count in (100, 2900):
            sizes.append(len(gc.get_objects()))

    consume(make_queue(4, max_size=max_size), abs, items(), each, buffersize=10, ordered=ordered)
    assert next(yielded) == 3001 and sizes[1] - sizes[0] < 1000


def test_leaving_the_loop_aborts_its_own_tasks_and_no_others(make_queue, consume, logged):
    queue, holds = make_queue(3), Coroutines()
    other = queue.add(bystander := holds.hold())

    def items():
        yield from (holds.hold(), int)
        yield from itertools.repeat(holds.hold())

    consume(queue, lambda fn: fn(), items(), lambda *_: True, buffersize=9)
    assert queue.size == 0 and queue.stats().cancelled >= 1
    bystander.release("kept")
    queue.shutdown()
    assert other.result() == "kept" and len(logged()) == 1


@pytest.mark.parametrize(("wrap", "rest"), [(list, ""), (iter, ", besides any that were never read")])
def test_an_error_in_the_loop_logs_what_had_and_had_not_run(make_queue, logged, wrap, rest):
    def call(fn):
        return fn()

    hold = Coroutines().hold()
    with pytest.raises(Boom):
        for _ in make_queue(1, name="q").stream(call, wrap([int, hold, int, int]), buffersize=3):
            raise Boom
    [line] = logged()
    assert line.startswith("'q': the stream of 'test_an_error") and line.endswith(f"had not run{rest}")


def test_the_log_counts_every_item_once(make_queue, logged):
    first, cut_off = Threads().hold(), Threads().hold()

    def items():
        yield from (first, int, cut_off, int, int)
        first.release()

    stream = make_queue(1).stream(lambda fn: fn(), items(), ordered=True)
    next(stream)
    cut_off.wait()
    del stream
    cut_off.release()
    assert logged()[0].endswith("early: 2 item(s) had run (1 not yielded), 1 were cut off, and 2 had not run")


def test_items_that_were_never_read_count_if_their_number_is_known(make_queue, consume, logged):
    consume(make_queue(), abs, iter(range(500)), lambda *_: True, buffersize=1, total=500)
    assert logged()[0].endswith("1 item(s) had run, and 499 had not run")


def test_leaving_at_the_last_item_is_not_early(make_queue, consume, logged):
    consume(make_queue(), abs, range(3), lambda n, _: n == 2, ordered=True, total=3)
    assert logged() == []


def test_closing_on_purpose_is_logged_at_info(make_queue, caplog):
    with caplog.at_level("INFO"), make_queue().stream(abs, range(5), buffersize=1) as results:
        next(results)
    assert [record.levelname for record in caplog.records if "4 had not run" in record.message] == ["INFO"]


def test_an_error_that_is_kept_for_later_does_not_keep_the_stream_open(make_queue, consume):
    def items():
        yield from (Coroutines().hold(), int)
        raise Boom

    queue = make_queue()
    gc.disable()
    try:
        consume(queue, lambda fn: fn(), items(), lambda *_: True)
        assert queue.stats().cancelled == 1
    finally:
        gc.enable()


def test_a_stream_keeps_its_queue_alive():
    assert len(list(TaskQueue(2).options(priority=1).stream(abs, range(99)))) == 99


def test_if_the_items_raise_the_results_under_way_come_first(make_queue, consume):
    hold, seen = Coroutines().hold(), []

    def items():
        yield from (hold, int)
        hold.release()
        raise Boom

    with pytest.raises(Boom):
        consume(make_queue(), lambda fn: fn(), items(), lambda fn, _: seen.append(fn))
    assert set(seen) == {hold, int}


def test_a_queue_that_ends_does_not_end_the_stream_in_silence(make_queue, consume):
    queue = make_queue(1)
    with pytest.raises(QueueClosed):
        consume(queue, abs, range(99), lambda *_: queue.abort(), buffersize=5)


def test_nor_does_an_id_that_raises_stop_iteration(make_queue, consume, tmp_path):
    with pytest.raises(RuntimeError, match="StopIteration"):
        consume(make_queue(), abs, [1], print, journal=tmp_path / "job.db", id=lambda _: next(iter(())))


@pytest.mark.parametrize("bad", [float("nan"), 10**9, -1, "many", None])
def test_an_item_whose_cost_cannot_be_paid_fails_alone(make_queue, consume, bad):
    seen, view = [], make_queue(rate=Rate(10**6, 1)).options(cost=lambda item: item[0] + 0)
    consume(view, len, [[1], [bad], [2]], lambda *pair: seen.append(pair), ordered=True)
    assert [(item, task.attempts) for item, task in seen] == [([1], 1), ([bad], 0), ([2], 1)]
    assert isinstance(seen[1][1].exception(), ValueError | TypeError)


def test_a_cost_that_is_wrong_for_every_item_ends_the_stream(make_queue, consume):
    with pytest.raises(ValueError, match="tokens"):
        consume(make_queue(rate=Rate(9, 1, unit="tokens")), abs, itertools.count(), print)


@pytest.mark.parametrize("error", [None, Boom])
def test_a_stream_is_a_context_manager(make_queue, error, logged):
    def leave():
        if error:
            raise error

    async def main():
        async with queue.stream_async(lambda fn: fn(), [Coroutines().hold(), int]) as results:
            await anext(results)
            leave()
        await results.aclose()
        assert [pair async for pair in results] == []

    def plain():
        with queue.stream(lambda fn: fn(), [Coroutines().hold(), int]) as results:
            next(results)
            leave()
        results.close()
        assert list(results) == []

    queue = make_queue()
    for use in (plain, lambda: asyncio.run(main())):
        with pytest.raises(Boom) if error else contextlib.nullcontext():
            use()
    assert queue.stats().cancelled == 2 and len(logged()) == 2 * bool(error)


def test_an_async_source_may_wait_for_the_consumer(make_queue):
    async def main():
        frontier, seen = asyncio.Queue(), []

        async def pages():
            while (page := await frontier.get()) < 5:
                yield page

        frontier.put_nowait(0)
        async for page, task in make_queue().stream_async(lambda page: page + 1, pages()):
            seen.append(page)
            frontier.put_nowait(task.result())
        return seen

    assert asyncio.run(main()) == [0, 1, 2, 3, 4]


def test_an_async_stream_hears_of_an_abort_from_another_thread(make_queue):
    async def main():
        queue, hold = make_queue(), Coroutines().hold()
        threading.Thread(target=lambda: hold.wait() and queue.abort()).start()
        return [task.cancelled() async for _, task in queue.stream_async(lambda fn: fn(), [hold])]

    assert asyncio.run(main()) == [True]


def test_wrap_keeps_the_signature_and_works_on_methods():
    queue = TaskQueue(1, retry=1, max_size=1)

    class Client:
        @queue.wrap
        def get(self, path: str, *, fn=None):
            """Fetch."""
            assert current().attempt == 2
            return path, fn

        @queue.wrap
        async def get_async(self, path):
            return path, queue.pending

    async def main():
        return await asyncio.gather(*(asyncio.create_task(Client().get_async(n)) for n in range(3)))

    assert Client().get("/", fn=1) == ("/", 1) and asyncio.run(main()) == [(0, 1), (1, 1), (2, 1)]
    assert (
        str(inspect.signature(Client().get)) == "(path: str, *, fn=None)" and Client.get.__doc__ == "Fetch."
    )
    assert inspect.iscoroutinefunction(Client.get_async) and not inspect.iscoroutinefunction(Client.get)


def test_a_closed_stream_signals_its_running_threads(make_queue):
    hold = Threads().hold()
    with make_queue().stream(lambda fn: fn(), [hold, hold.wait]) as results:
        next(results)
    assert hold.current.signal.wait(PATIENCE)
    hold.release()


def test_cancelling_the_consumer_closes_the_stream_at_once(make_queue):
    async def consume(hold):
        async for _ in queue.stream_async(lambda fn: fn(), [hold]):
            pytest.fail("it never finishes")

    async def main():
        consumer = asyncio.ensure_future(consume(hold := Coroutines().hold()))
        await asyncio.to_thread(hold.wait)
        consumer.cancel()
        await asyncio.wait([consumer])
        assert queue.stats().cancelled == 1

    queue = make_queue()
    asyncio.run(main())


def test_leaving_a_chain_of_async_streams_stops_the_first_too():
    async def fetch(number):
        await asyncio.sleep(3600 * number)

    async def main():
        async with TaskQueue(2) as first, TaskQueue(2) as second:
            async for _ in second.stream_async(len, first.stream_async(fetch, range(99))):
                break
        assert first.stats().started <= 3

    gc.disable()
    try:
        asyncio.run(asyncio.wait_for(main(), PATIENCE))
    finally:
        gc.enable()


@pytest.mark.parametrize("turns", range(4))
def test_an_item_that_finds_room_as_its_stream_closes_is_aborted_too(turns):
    async def main():
        async with TaskQueue(1, max_size=1) as queue:
            async for _ in queue.stream_async(asyncio.sleep, [0, 3600, 3600]):
                for _ in range(turns):
                    await asyncio.sleep(0)
                break
        assert queue.stats().succeeded == 1

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_a_second_consumer_of_an_async_stream_is_refused_and_harms_nothing(make_queue):
    async def main():
        gate = asyncio.Event()
        async with make_queue().stream_async(lambda _: gate.wait(), ["item"]) as stream:
            first = asyncio.ensure_future(anext(stream))
            await asyncio.sleep(0)
            with pytest.raises(RuntimeError, match="one consumer"):
                await anext(stream)
            gate.set()
            return (await first)[0]

    assert asyncio.run(main()) == "item"
