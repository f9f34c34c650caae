import asyncio
import gc
import threading
import time
from concurrent.futures import Future

import pytest

from taskqueue import QueueClosed, TaskQueue
from tests.http.server import Server
from tests.support.scripts import run_python
from tests.support.tasks import PATIENCE, Boom, Threads, boom


@pytest.fixture(params=["asyncio", "uvloop"])
def library(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def run(library, caplog):
    yield library.run
    gc.collect(1)
    assert [record.getMessage() for record in caplog.get_records("call") if record.name == "asyncio"] == []


async def forever():
    await asyncio.Event().wait()


def test_add_async_joins_the_line_at_the_call(run):
    async def main():
        async with TaskQueue(2) as queue:
            futures = [queue.add_async(asyncio.sleep, 0, n) for n in range(3)]
            assert (queue.pending, queue.size) == (2, 1) and all(map(asyncio.isfuture, futures))
            assert await asyncio.gather(*futures) == [0, 1, 2]
            assert await queue.add_async(threading.get_ident) == threading.get_ident()
            assert await queue.add_async(queue.add, int) == 0
        with pytest.raises(QueueClosed):
            queue.add_async(int)

    run(main())


@pytest.mark.parametrize("ending", ["result", "error", "abort"])
def test_put_async_gives_the_outcome_of_a_task_that_ended_before_it_returned(run, ending):
    async def main():
        async with TaskQueue(1, max_size=1) as queue:
            first = queue.add_async(forever)
            body = {"result": int, "error": boom, "abort": queue.abort}[ending]
            putting = asyncio.ensure_future(queue.put_async(body))
            await asyncio.sleep(0)
            first.cancel()
            future = await putting
            assert future.done()
            return (await asyncio.gather(future, return_exceptions=True))[0]

    assert type(run(main())) is {"result": int, "error": Boom, "abort": asyncio.CancelledError}[ending]


def test_an_abort_on_another_thread_reaches_the_futures_of_add_async(run):
    async def main():
        queue = TaskQueue(1)
        futures = [queue.add_async(forever) for _ in range(2)]
        await asyncio.to_thread(queue.abort)
        await asyncio.wait(futures)
        return [future.cancelled() for future in futures]

    assert run(main()) == [True, True]


def test_a_failure_is_followed_by_a_success(run):
    async def main():
        queue = TaskQueue(1)
        failing, following = queue.add_async(boom), queue.add_async(asyncio.sleep, 0, "fine")
        with pytest.raises(Boom):
            await failing
        assert await following == "fine"

    run(main())


def test_ten_thousand_coroutines_run_at_once_on_no_thread(run):
    async def main():
        queue, everyone, arrived = TaskQueue(), asyncio.Event(), []

        async def meet():
            arrived.append(1)
            if len(arrived) == 10_000:
                assert set(threading.enumerate()) <= before and queue.pending == 10_000
                everyone.set()
            await everyone.wait()

        await asyncio.gather(*(queue.add_async(meet) for _ in range(10_000)))

    before = set(threading.enumerate())
    run(main())


def test_add_runs_coroutines_on_the_loop_that_was_running(run):
    async def loop_now():
        return asyncio.get_running_loop()

    async def main():
        async with TaskQueue(2) as queue:
            assert await queue.add(loop_now) is await queue.add(lambda: loop_now()) is await loop_now()
            assert await queue.add(threading.get_ident) != threading.get_ident()

    run(main())


def test_blocking_calls_work_in_a_notebook(run):
    async def cell():
        with TaskQueue(2) as queue:
            assert list(queue.map(asyncio.sleep, [0, 0], "ab")) == ["a", "b"]
            assert [task.result() for _, task in queue.stream(lambda n: asyncio.sleep(0, n), [7])] == [7]
            assert queue.wrap(lambda: asyncio.sleep(0, "c"))() == queue.add(str, "c").result()

    run(cell())


def test_stop_iteration_becomes_a_runtime_error_when_awaited(run):
    async def main():
        queue, loop = TaskQueue(), asyncio.get_running_loop()
        for add in (queue.add, queue.add_async, lambda *call: loop.run_in_executor(queue, *call)):
            with pytest.raises(RuntimeError) as raised:
                await add(next, iter(()))
            assert isinstance(raised.value.__cause__, StopIteration)

    run(main())


def test_cancelling_an_await_aborts_the_task(run):
    async def main():
        hold = Threads().hold()
        task = TaskQueue().add(hold)
        awaiter = asyncio.ensure_future(task)
        await asyncio.sleep(0)
        hold.wait()
        awaiter.cancel("bored")
        await asyncio.wait([awaiter])
        assert task.cancel_reason == "bored" and hold.current.signal.is_set()
        hold.release()

    run(main())


def test_awaiting_a_cancelled_task_raises_with_the_reason(run):
    async def main():
        task = TaskQueue().add(forever)
        asyncio.get_running_loop().call_soon(task.cancel, "obsolete")
        with pytest.raises(asyncio.CancelledError, match="obsolete"):
            await task

    run(main())


@pytest.mark.parametrize("steps", range(6))
def test_cancelling_around_the_instant_of_admission_frees_the_slot(run, steps):
    async def main():
        queue = TaskQueue(1)
        first, second = queue.add_async(asyncio.sleep, 0), queue.add_async(forever)
        for _ in range(steps):
            await asyncio.sleep(0)
        second.cancel()
        await first
        assert await queue.add_async(int) == 0 and queue.pending == 0

    run(main())


@pytest.mark.parametrize("steps", range(4))
@pytest.mark.parametrize("body", [forever, lambda: asyncio.sleep(0)])
def test_when_run_returns_its_tasks_are_cancelled_and_the_queue_goes_on(run, steps, body):
    queue, started = TaskQueue(2), []

    async def task():
        started.append(is_dying)
        await body()

    async def main():
        tasks = [queue.add(task) for _ in range(50)]
        for _ in range(steps):
            await asyncio.sleep(0)
        return tasks, queue.add(str, "a thread task")

    is_dying = False
    tasks, thread_task = run(main())
    assert all(task.done() for task in tasks) and tasks[-1].cancelled() and len(started) <= 8
    assert thread_task.result(PATIENCE) == "a thread task"
    assert (queue.pending, queue.size) == (0, 0)
    assert queue.add(asyncio.sleep, 0, "served").result() == "served"


def test_clean_up_on_a_dying_loop_is_not_cut_short_and_may_use_the_queue(run):
    queue, cleaned = TaskQueue(2), []

    async def careful():
        try:
            await forever()
        finally:
            for _ in range(5):
                await asyncio.sleep(0)
            cleaned.append(await queue.add_async(asyncio.sleep, 0, "cleaned"))

    async def main():
        queue.add_async(careful)
        await asyncio.sleep(0)

    run(main())
    assert cleaned == ["cleaned"] and queue.pending == 0


@pytest.mark.parametrize("steps", range(3))
def test_a_loop_closed_with_no_notice_frees_its_slots(library, steps):
    queue, loop = TaskQueue(2), library.new_event_loop()

    async def main():
        tasks = [queue.add(forever) for _ in range(5)]
        for _ in range(steps):
            await asyncio.sleep(0)
        return tasks

    tasks = loop.run_until_complete(main())
    behind = queue.add(str, "behind")
    loop.close()
    assert behind.result(PATIENCE) == "behind" and all(task.cancelled() for task in tasks)
    assert (queue.pending, queue.size) == (0, 0)


def test_a_coroutine_on_a_closed_loop_has_ended_before_its_slot_is_freed(library):
    queue, loop, order = TaskQueue(1), library.new_event_loop(), []

    async def careful():
        try:
            await forever()
        finally:
            order.append("cleaned up")

    async def main():
        queue.add(careful)
        await asyncio.sleep(0)

    loop.run_until_complete(main())
    behind = queue.add(order.append, "next")
    loop.close()
    behind.result(PATIENCE)
    assert order == ["cleaned up", "next"]


def test_a_coroutine_returned_after_its_loop_has_gone_is_cancelled(run):
    queue, hold = TaskQueue(1), Threads().hold()

    async def main():
        return queue.add(lambda: hold() or forever())

    task = run(main())
    hold.release()
    queue.shutdown()
    assert task.cancel_reason == "its event loop ended"


def test_waiting_for_all_tasks_ends(run):
    async def main():
        queue = TaskQueue(1)
        futures = [queue.add_async(asyncio.sleep, 0, n) for n in range(5)]
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        assert await asyncio.gather(*futures) == [0, 1, 2, 3, 4]

    run(main())


def test_a_coroutine_that_raises_an_exit_leaves_the_loop_running(run):
    async def leave():
        raise SystemExit

    async def main():
        queue = TaskQueue()
        task = queue.add(leave)
        await queue.on_idle()
        return task.exception()

    assert isinstance(run(main()), SystemExit)


@pytest.mark.parametrize("where", ["body", "exit"])
def test_cancelling_an_async_with_aborts(run, where):
    async def main():
        queue, tasks = TaskQueue(1), []

        async def block():
            async with queue:
                tasks.extend(queue.add(forever) for _ in range(3))
                if where == "body":
                    await forever()

        outer = asyncio.ensure_future(block())
        await asyncio.sleep(0)
        outer.cancel()
        await asyncio.wait([outer])
        assert outer.cancelled() and all(task.cancelled() for task in tasks)
        assert (queue.stats().state, queue.pending) == ("aborted", 0)

    run(main())


def test_aclose_leaves_the_loop_free(run):
    async def main():
        queue, gate = TaskQueue(1), threading.Event()
        task = queue.add(gate.wait, PATIENCE)
        asyncio.get_running_loop().call_soon(gate.set)
        await queue.aclose()
        assert task.result(0) is True

    run(main())


def test_a_coroutine_that_awaits_its_own_queue_being_idle_is_logged(run, logged):
    async def wait_for_idle(queue):
        idle = asyncio.ensure_future(queue.on_idle())
        await asyncio.sleep(0)
        return idle.cancel()

    async def main():
        queue = TaskQueue()
        assert await queue.add_async(wait_for_idle, queue)

    run(main())
    (message,) = logged()
    assert "wait_for_idle' cannot wait for its own queue" in message


def test_add_async_needs_a_loop():
    with pytest.raises(RuntimeError, match="use add"):
        TaskQueue().add_async(int)


def test_a_slot_that_passes_between_a_thread_and_the_loop_runs_each_task_in_its_own_place(run):
    async def main():
        queue, here = TaskQueue(1), threading.get_ident()
        queue.pause()
        adds = [queue.add, queue.add_async] * 3
        tasks = [add(threading.get_ident) for add in adds]
        queue.resume()
        await queue.on_idle()
        assert [await task == here for task in tasks] == [False, True] * 3

    run(main())


async def careful(cleaned):
    try:
        await forever()
    finally:
        for _ in range(5):
            await asyncio.sleep(0)
        cleaned.append(True)


@pytest.mark.parametrize("max_size", [None, 1])
def test_a_cancelled_wrapped_call_has_cleaned_up_by_the_time_that_it_raises(run, max_size):
    async def main():
        queue, cleaned = TaskQueue(1, max_size=max_size), []
        call = asyncio.create_task(queue.wrap(careful)(cleaned))
        for _ in range(9):
            await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call])
        assert call.cancelled() and cleaned == [True] and queue.pending == 0

    run(main())


def test_a_wrapped_call_keeps_its_slot_until_its_clean_up_is_over(run):
    async def main():
        queue, stages, may_finish = TaskQueue(), asyncio.Queue(), asyncio.Event()

        @queue.wrap
        async def stubborn():
            try:
                stages.put_nowait("working")
                await forever()
            finally:
                stages.put_nowait("cleaning")
                await may_finish.wait()
                stages.put_nowait("cleaned")

        call = asyncio.create_task(stubborn())
        assert await stages.get() == "working" and call.cancel()
        assert await stages.get() == "cleaning" and queue.pending == 1
        may_finish.set()
        await queue.on_idle()
        assert call.cancelled()
        assert stages.get_nowait() == "cleaned"

    run(main())


def test_the_end_of_run_cancels_an_awaited_task_only_once(run):
    queue, cleaned, callers = TaskQueue(), [], []

    async def call():
        await queue.add(careful, cleaned)

    async def main():
        callers.extend(asyncio.create_task(call()) for _ in range(50))
        for _ in range(3):
            await asyncio.sleep(0)

    run(main())
    assert len(cleaned) == 50


def test_asyncio_wait_takes_tasks(run, make_queue):
    async def main():
        queue, slow = make_queue(), Threads().hold()
        tasks = [queue.add(slow), queue.add(str, "quick")]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        assert [task.result() for task in done] == ["quick"] and len(pending) == 1
        asyncio.get_running_loop().call_soon(slow.release, "slow")
        done, _ = await asyncio.wait([*done, *pending])
        assert sorted(task.result() for task in done) == ["quick", "slow"]

    run(main())


def test_a_callback_can_be_taken_back(make_queue):
    queue, hold, heard, unheard = make_queue(), Threads().hold(), [], []
    task = queue.add(hold)
    for callback in (unheard.append, heard.append, unheard.append):
        task.add_done_callback(callback)
    assert task.remove_done_callback(unheard.append) == 2
    hold.release()
    queue.shutdown()
    assert (heard, unheard, task.remove_done_callback(heard.append)) == ([task], [], 0)


@pytest.mark.parametrize("way", ["add", "add_async"])
def test_an_awaited_timeout_error_is_the_very_one_that_was_raised(run, way):
    error = TimeoutError("the user's own")

    async def fail():
        raise error

    async def main():
        with pytest.raises(TimeoutError) as raised:
            await getattr(TaskQueue(), way)(fail)
        assert raised.value is error and raised.traceback[-1].name == "fail"

    run(main())


def test_the_message_of_a_cancelled_await_stays_as_it_is(run):
    async def main():
        async def awaiter():
            try:
                await TaskQueue().add(forever)
            except asyncio.CancelledError as cancelled:
                return cancelled.args

        for message in ([], ["why"]):
            waiting = asyncio.create_task(awaiter())
            await asyncio.sleep(0)
            waiting.cancel(*message)
            assert list(await waiting) == message

    run(main())


@pytest.mark.parametrize("reader", ["_get_snapshot", "_unheard_of"])
def test_awaiting_works_however_a_later_python_reads_a_future(monkeypatch, reader):
    def copy_state(source, destination):
        _, _, result, error = getattr(source, reader)()
        destination.set_exception(error) if error else destination.set_result(result)

    async def main():
        queue = TaskQueue()
        with pytest.raises(Boom):
            await queue.add_async(boom)
        return await queue.add(lambda: time.sleep(0.01) or "result")

    monkeypatch.setattr(Future, reader, lambda it: (True, False, it._result, it._exception), raising=False)
    monkeypatch.setattr(asyncio.futures, "_copy_future_state", copy_state)
    assert asyncio.run(asyncio.wait_for(main(), PATIENCE)) == "result"


def test_a_task_gives_the_snapshot_that_asyncio_asks_for_after_3_14(make_queue):
    queue, hold = make_queue(1), Threads().hold()
    returned, failed = queue.add(int), queue.add(boom)
    error, running, cancelled = failed.exception(), queue.add(hold), queue.add(int)
    cancelled.cancel()
    assert [task._get_snapshot() for task in (returned, failed, running, cancelled)] == [
        (True, False, 0, None),
        (True, False, None, error),
        (False, False, None, None),
        (True, True, None, None),
    ]
    hold.release()


def test_a_python_that_lacks_what_we_rely_on_fails_at_import():
    done = run_python(
        "-c", "import threading, concurrent.futures.thread; del threading._register_atexit; import taskqueue"
    )
    assert "ImportError: taskqueue does not work on Python" in done.stderr


def test_one_async_client_serves_the_streams_of_two_queues_in_turn():
    httpx = pytest.importorskip("httpx")
    client = httpx.AsyncClient(trust_env=False)
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        for _ in range(2):
            with TaskQueue(4) as queue:
                replies = [
                    task.result() for _, task in queue.stream(client.get, [server.script(200).url] * 8)
                ]
            assert [reply.status_code for reply in replies] == [200] * 8
        TaskQueue().add(client.aclose).result()
        server.shutdown()


def test_a_coroutine_may_block_on_a_thread_that_runs_a_coroutine_of_another_queue(make_queue):
    outer, threads, inner = make_queue(), make_queue(), make_queue()

    async def blocks():
        return threads.add(lambda: inner.add(asyncio.sleep, 0, "done").result(PATIENCE)).result(PATIENCE)

    assert outer.add(blocks).result(PATIENCE) == "done"


def test_coroutines_that_one_queue_reaches_through_a_thread_share_their_loop(make_queue):
    queue = make_queue()

    async def loop_here():
        return asyncio.get_running_loop()

    async def outer():
        return await loop_here() is await asyncio.to_thread(lambda: queue.add(loop_here).result(PATIENCE))

    assert queue.add(outer).result(PATIENCE)
