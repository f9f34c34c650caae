"""`stream` and `stream_async`, held to one contract; the progress bar; and `wrap`."""

import asyncio
import contextlib
import gc
import inspect
import itertools
import sys
import threading

import pytest

from taskqueue import QueueClosed, TaskQueue, current
from tests.support.tasks import PATIENCE, Boom, Coroutines, Threads


async def as_async(items):
    for item in items:
        yield item


@pytest.fixture(params=["stream", "stream_async", "stream_async of an async source"])
def consume(request):
    """Calls `each(item, task)` for what a stream yields, leaving the loop if that returns true."""

    def consume(queue, fn, items, each, **how):
        async def main():
            source = as_async(items) if "source" in request.param else items
            async for item, task in queue.stream_async(fn, source, **how):
                if each(item, task):
                    break

        if request.param != "stream":
            return asyncio.run(main())
        for item, task in queue.stream(fn, items, **how):
            if each(item, task):
                break

    return consume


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


def test_an_error_in_the_loop_logs_what_is_dropped(make_queue, consume, logged):
    def each(*_):
        raise Boom

    with pytest.raises(Boom):
        consume(make_queue(name="q"), lambda fn: fn(), [Coroutines().hold(), int], each)
    assert logged() == ["'q': a stream was cut short; 1 item(s) dropped"]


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


def test_nor_does_an_option_that_raises_stop_iteration(make_queue, consume):
    with pytest.raises(RuntimeError, match="StopIteration"):
        consume(make_queue().options(priority=lambda _: next(iter(()))), abs, [1], print)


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


def test_the_bar_shows_totals_rate_retries_and_failures(make_queue, capsys):
    pytest.importorskip("tqdm")
    queue = make_queue(rate="60,000/min", retry=1)
    assert len(list(queue.stream(lambda n: 1 / n, range(20), progress=True))) == 20
    last = capsys.readouterr().err.split("\r")[-1]
    assert all(part in last for part in ("20/20", "left", "limit 60,000/min", "1 retried", "1 failed"))


def test_the_bar_shows_a_cooldown_and_needs_no_total(make_queue, consume, capsys):
    pytest.importorskip("tqdm")
    queue = make_queue()
    consume(queue, lambda _: queue.cooldown_for(500), iter([1]), lambda *_: False, progress=True)
    last = capsys.readouterr().err.split("\r")[-1]
    assert "1 done" in last and "cooldown" in last


def test_the_bar_names_what_it_needs(make_queue, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="pip install tqdm"):
        make_queue().stream(int, [], progress=True)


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
