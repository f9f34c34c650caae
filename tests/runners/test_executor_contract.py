"""One suite, passed by the standard executor and by ours."""

import asyncio
import concurrent.futures as cf
import itertools
import sys
import threading

import pytest

from taskqueue import TaskQueue
from tests.support.tasks import PATIENCE, Boom, boom


@pytest.fixture(params=[cf.ThreadPoolExecutor, TaskQueue])
def kind(request):
    return request.param


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


def occupy(executor, gate):
    entered = threading.Event()
    future = executor.submit(lambda: entered.set() or gate.wait(PATIENCE))
    assert entered.wait(PATIENCE)
    return future


def test_submit(kind):
    with kind(2) as executor:
        assert executor.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
        assert executor.submit(int).exception() is None
        assert isinstance(executor.submit(boom).exception(), Boom)
        with pytest.raises(StopIteration):
            executor.submit(next, iter(())).result()


def test_states_and_cancelling(kind, gate):
    with kind(1) as executor:
        running, waiting, called = occupy(executor, gate), executor.submit(boom), []
        waiting.add_done_callback(called.append)
        assert (running.running(), waiting.running(), waiting.done()) == (True, False, False)
        assert (running.cancel(), waiting.cancel(), waiting.cancel()) == (False, True, True)
        assert called == [waiting] and waiting.cancelled() and waiting.done()
        for read in (waiting.result, waiting.exception):
            with pytest.raises(cf.CancelledError):
                read()
        for timeout in (0, -1, 0.01):
            with pytest.raises(cf.TimeoutError):
                running.result(timeout)
        gate.set()
    assert (running.result(), running.cancel(), running.running()) == (True, False, False)


def test_callbacks_run_in_order_and_before_shutdown_returns(kind, gate):
    called = []
    with kind(1) as executor:
        future = occupy(executor, gate)
        for callback in (lambda _: called.append(1), boom, lambda _: called.append(2)):
            future.add_done_callback(callback)
        gate.set()
    future.add_done_callback(lambda _: called.append(3))
    assert called == [1, 2, 3]


def test_one_worker_is_one_thread(kind):
    with kind(1) as executor:
        futures = [executor.submit(threading.current_thread) for _ in range(200)]
        for future in futures:
            future.add_done_callback(id)
    (thread,) = {future.result() for future in futures}
    assert not thread.is_alive()


def test_map(kind):
    with kind(3) as executor:
        assert list(executor.map(pow, range(4), itertools.repeat(2), chunksize=2)) == [0, 1, 4, 9]
        assert list(executor.map(pow)) == []
        results = executor.map(divmod, [1, 1, 1], [1, 0, 1])
        assert next(results) == (1, 0)
        with pytest.raises(ZeroDivisionError):
            next(results)


def test_map_submits_at_once(kind):
    seen = []
    with kind(1) as executor:
        executor.map(seen.append, range(5))
    assert seen == [0, 1, 2, 3, 4]


def test_map_cancels_the_rest_on_timeout(kind, gate):
    seen = []
    with kind(1) as executor:
        occupy(executor, gate)
        with pytest.raises(cf.TimeoutError):
            list(executor.map(seen.append, range(5), timeout=0.01))
        gate.set()
    assert seen == []


def test_map_with_a_buffer(kind):
    if kind is not TaskQueue and sys.version_info < (3, 14):
        kind = TaskQueue  # The standard one has no buffersize before 3.14.
    numbers = itertools.count()
    with kind(2) as executor:
        results = executor.map(str, numbers, buffersize=3)
        assert [next(results), next(results)] == ["0", "1"]
        assert next(numbers) == 5
        with pytest.raises(ValueError, match="buffersize"):
            executor.map(str, [], buffersize=0)
        with pytest.raises(TypeError, match="buffersize"):
            executor.map(str, [], buffersize="2")


def test_shutdown(kind, gate):
    executor = kind(1)
    running, waiting = occupy(executor, gate), executor.submit(int)
    executor.shutdown(wait=False)
    for refused in (lambda: executor.submit(int), lambda: executor.map(int, [1])):
        with pytest.raises(RuntimeError):
            refused()
    gate.set()
    executor.shutdown()
    assert running.done() and waiting.result(0) == 0


def test_shutdown_can_cancel_what_waits(kind, gate):
    executor = kind(1)
    running, waiting = occupy(executor, gate), executor.submit(int)
    executor.shutdown(wait=False, cancel_futures=True)
    assert waiting.cancelled()
    gate.set()
    assert running.result() is True


def test_a_task_cannot_submit_after_shutdown_nor_wait_for_it(kind, gate):
    executor = kind(2)
    late = executor.submit(lambda: gate.wait(PATIENCE) and executor.submit(int))
    joining = executor.submit(lambda: gate.wait(PATIENCE) and executor.shutdown())
    executor.shutdown(wait=False)
    gate.set()
    assert isinstance(late.exception(), RuntimeError) and isinstance(joining.exception(), RuntimeError)


def test_wait_among_other_futures(kind, gate):
    with kind(2) as executor, cf.ThreadPoolExecutor(1) as other:
        slow, foreign = occupy(executor, gate), occupy(other, gate)
        assert cf.wait([slow, foreign], timeout=0.01) == (set(), {slow, foreign})
        quick = executor.submit(int)
        assert cf.wait([slow, foreign, quick], return_when=cf.FIRST_COMPLETED).done == {quick}
        failed = executor.submit(boom)
        assert cf.wait([slow, quick, failed], return_when=cf.FIRST_EXCEPTION).done == {quick, failed}
        gate.set()
        assert cf.wait([slow, foreign, quick, quick]) == ({slow, foreign, quick}, set())
        assert failed.exception()


@pytest.mark.parametrize("ending", ["failure", "cancel"])
def test_a_wait_in_progress_hears_of(kind, gate, ending):
    with kind(1) as executor:
        blocker, last = occupy(executor, gate), executor.submit(boom)
        finished = cf.as_completed([executor.submit(int), last, done := _done()], PATIENCE)
        assert next(finished) is done
        if ending == "cancel":
            last.cancel()
        gate.set()
        assert last in list(finished) and blocker.result()
        assert last.cancelled() or last.exception()


def _done():
    future = cf.Future()
    future.set_result(None)
    return future


def test_as_completed(kind, gate):
    with kind(4) as executor:
        slow = occupy(executor, gate)
        quick = [executor.submit(int, n) for n in range(500)]
        finished = cf.as_completed([slow, *quick])
        assert {next(finished).result() for _ in quick} == set(range(500))
        with pytest.raises(cf.TimeoutError):
            list(cf.as_completed([slow], timeout=0.01))
        gate.set()
        assert list(finished) == [slow]


def test_asyncio_can_use_it(kind):
    async def main():
        with kind(2) as executor:
            ran = await asyncio.get_running_loop().run_in_executor(executor, pow, 2, 5)
            return ran, await asyncio.wrap_future(executor.submit(pow, 2, 6))

    assert asyncio.run(main()) == (32, 64)
