"""`executor=`: the same batch on threads, a process pool and Dask."""

import concurrent.futures as cf
import contextlib
import multiprocessing
import pickle
import threading

import pytest

from taskqueue import Retry, current
from tests.support import remote_work
from tests.support.scripts import output_of
from tests.support.tasks import PATIENCE, Threads


def process_pool():
    return cf.ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


@contextlib.contextmanager
def dask_executor():
    distributed, dask = pytest.importorskip("distributed"), pytest.importorskip("dask")
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),  # Leave the retrying to us.
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client.get_executor()


KINDS = {
    "own": contextlib.nullcontext,
    "threads": cf.ThreadPoolExecutor,
    "processes": process_pool,
    "dask": dask_executor,
}


@pytest.fixture(scope="module", params=KINDS)
def executor(request):
    with KINDS[request.param]() as executor:
        yield executor


def is_remote(executor):
    return executor is not None and not isinstance(executor, cf.ThreadPoolExecutor)


def test_a_batch_with_a_rate_and_retries_gives_the_same_results(make_queue, executor, tmp_path):
    with make_queue(4, rate="200/s", retry=Retry(2, on=ConnectionError), executor=executor) as queue:
        failing, *tasks = (queue.add(remote_work.square_on_second_try, tmp_path, n) for n in range(20))
    assert isinstance(failing.exception(), ZeroDivisionError)
    assert [task.result() for task in tasks] == [(100 // n, n * n) for n in range(1, 20)]
    assert (queue.stats().started, queue.stats().retried) == (27, 7)
    assert executor is None or executor.submit(abs, -1).result() == 1


def test_equal_calls_each_run_and_get_every_argument(make_queue, executor):
    queue = make_queue(4, executor=executor)
    assert len({task.result() for task in [queue.add(remote_work.unique) for _ in range(4)]}) == 4
    claimed = {"key": 1, "priority": 2, "pure": 3, "retries": 4}
    assert queue.add(dict, **claimed).result() == claimed


def test_what_cannot_cross_to_another_process_fails_alone(make_queue, executor):
    queue = make_queue(2, executor=executor)
    tasks = [queue.add(id, threading.Lock()), queue.add(threading.Lock), queue.add(current)]
    assert [task.exception(PATIENCE) is not None for task in tasks] == [is_remote(executor)] * 3
    error = queue.add(remote_work.raise_awkward).exception(PATIENCE)
    assert "refused" in str(error) and isinstance(error, pickle.PicklingError | remote_work.Awkward)
    assert queue.add(abs, -1).result() == 1


def test_a_batch_survives_a_dask_worker_being_killed(make_queue, tmp_path):
    with dask_executor() as executor, make_queue(2, retry=3, executor=executor) as queue:
        assert list(queue.map(remote_work.die_once, [tmp_path] * 12, range(12))) == list(range(12))
    assert queue.stats().retried >= 1


def test_a_killed_pool_process_fails_its_attempt_and_frees_the_slot(make_queue, tmp_path):
    with process_pool() as executor:
        queue = make_queue(1, executor=executor)
        assert isinstance(queue.add(remote_work.die_once, tmp_path, 5).exception(), cf.BrokenExecutor)
        assert queue.pending == 0


def test_abort_withdraws_a_call_that_the_executor_has_not_begun(make_queue):
    with cf.ThreadPoolExecutor(1) as executor:
        queue, hold, ran = make_queue(2, executor=executor), Threads().hold(), []
        running = queue.add(hold)
        hold.wait()
        queue.add(ran.append, 1).abort()
        queue.add(int).abort()
        running.abort()
        assert hold.current.signal.is_set() and not queue.on_idle().done()
        hold.release()
        queue.shutdown()
    assert ran == []


def test_exit_finishes_the_backlog_before_the_pool_closes():
    assert output_of("""
        TaskQueue().add(int)
        import concurrent.futures, multiprocessing
        pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        queue = TaskQueue(1, executor=pool)
        for word in "abc":
            queue.add(print, word)
    """) == ["a", "b", "c"]
