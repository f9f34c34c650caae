"""Order, slots, outcomes and contexts."""

import asyncio
import contextvars
import functools
import threading
import traceback
from concurrent.futures import (
    Executor,
    Future,
    InvalidStateError,
    ThreadPoolExecutor,
    as_completed,
    wait,
)
from unittest import mock

import pytest

from taskqueue import Backoff, Retry, Task, TaskQueue, current
from taskqueue.testing import VirtualClock
from tests.support.tasks import PATIENCE, Boom, Coroutines, Threads, boom, outcome_of


def test_it_is_an_executor_that_gives_futures():
    with TaskQueue(2, name="mine") as queue:
        task = queue.add(lambda fn, *, self: fn + self, 1, self=2)
    assert isinstance(queue, Executor) and isinstance(task, Future) and isinstance(task, Task)
    assert task.result() == 3
    assert repr(queue) == "<TaskQueue 'mine' closed: 0 running, 0 waiting>"
    assert "finished" in repr(task)
    with pytest.raises(InvalidStateError):
        task.set_result(4)


def test_a_free_slot_is_taken_inside_add(make_queue, style):
    queue = make_queue(2)
    tasks = [queue.add(style.hold()) for _ in range(3)]
    assert (queue.pending, queue.size) == (2, 1)
    assert [task.running() for task in tasks] == [True, True, False]


def test_a_failure_frees_its_slot_and_keeps_its_traceback(make_queue, style):
    queue = make_queue(1)
    failing, following = queue.add(style(boom)), queue.add(style(lambda: "fine"))
    assert following.result() == "fine"
    assert (queue.pending, queue.size) == (0, 0)
    depths = set()
    for _ in range(2):
        with pytest.raises(Boom) as raised:
            failing.result()
        frames = traceback.extract_tb(raised.tb)
        depths.add(len(frames))
    assert frames[-1].name == "boom" and len(depths) == 1


def test_threads_and_coroutines_share_one_line(make_queue):
    queue, order = make_queue(1), []
    queue.add(first := Threads().hold())
    tasks = [queue.add((Threads(), Coroutines())[n % 3 == 0](order.append), n) for n in range(60)]
    first.release()
    wait(tasks)
    assert order == list(range(60))


def test_the_cap_holds_across_threads_and_loops(make_queue):
    queue, inside, peaks = make_queue(3), set(), []

    async def visit():
        inside.add(token := object())
        await asyncio.sleep(0)
        peaks.append(len(inside))
        inside.remove(token)

    async def caller():
        await asyncio.gather(*(queue.add_async(visit) for _ in range(200)))

    with ThreadPoolExecutor(4) as callers:
        for called in [callers.submit(asyncio.run, caller()) for _ in range(4)]:
            called.result()
    assert len(peaks) == 800 and max(peaks) <= 3


def test_with_no_cap_a_task_without_a_thread_waits_and_coroutines_pass_it(make_queue):
    queue, gate = make_queue(), threading.Event()
    tasks = [queue.add(gate.wait, PATIENCE) for _ in range(260)]
    assert (queue.pending, queue.size) == (256, 4)
    assert queue.add(asyncio.sleep, 0, "passed").result() == "passed"
    assert tasks[256].cancel()
    gate.set()
    assert [task.result() for task in tasks[257:]] == [True] * 3


def test_a_large_cap_gets_as_many_threads(make_queue):
    queue, everyone = make_queue(300), threading.Barrier(300)
    assert sorted(queue.map(everyone.wait, [PATIENCE] * 300)) == list(range(300))


def test_threads_start_on_demand_and_end_when_idle(make_queue, style):
    before = set(threading.enumerate())
    queue = make_queue(8)
    assert set(threading.enumerate()) <= before
    thread = queue.add(style(threading.current_thread)).result()
    # The shared loop's thread may be left from an earlier test.
    assert thread is not threading.current_thread() and set(threading.enumerate()) - before <= {thread}
    thread.join(PATIENCE)
    assert not thread.is_alive()
    assert queue.add(style(lambda: "again")).result() == "again"


def test_the_own_loop_outlives_its_thread(make_queue):
    async def where():
        return asyncio.get_running_loop(), threading.current_thread()

    queue = make_queue()
    loop, thread = queue.add(where).result()
    thread.join(PATIENCE)
    assert queue.add(where).result()[0] is loop
    queue.shutdown()
    assert make_queue().add(where).result()[0] is loop  # A client that is tied to it serves the next queue.


async def double(number):
    await asyncio.sleep(0)
    return 2 * number


class Doubler:
    async def __call__(self, number):
        return await double(number)

    async def method(self, number):
        return await double(number)


@functools.wraps(double)
def decorated(number):
    return double(number)


DISGUISES = [double, functools.partial(double), Doubler(), Doubler().method, decorated]


@pytest.mark.parametrize("fn", [*DISGUISES, lambda n: double(n)])
def test_a_coroutine_is_awaited_however_it_is_made(make_queue, fn):
    assert make_queue(1).add(fn, 21).result() == 42


@pytest.mark.parametrize("fn", [*DISGUISES, functools.partial(decorated)])
def test_wrap_keeps_a_disguised_coroutine_function_one(make_queue, fn):
    assert asyncio.run(make_queue(1).wrap(fn)(21)) == 42


def test_a_returned_coroutine_keeps_the_slot(make_queue):
    queue, hold = make_queue(1), Coroutines().hold()
    task, following = queue.add(lambda: hold()), queue.add(int)
    hold.wait()
    assert (queue.pending, queue.size) == (1, 1)
    hold.release("late")
    assert (task.result(), following.result()) == ("late", 0)


def test_a_returned_future_is_an_ordinary_value(make_queue):
    future = Future()
    assert make_queue().add(lambda: future).result() is future


def test_a_task_sees_the_context_of_its_adder_and_leaks_nothing(make_queue, style):
    variable, seen = contextvars.ContextVar("variable", default="unset"), []

    def change_and_fail():
        seen.append(variable.get())
        variable.set("changed")
        raise Boom

    queue = make_queue(1, retry=1, is_failure=lambda _: seen.append(variable.get()))
    variable.set("adder")
    assert isinstance(queue.add(style(change_and_fail)).exception(), Boom)
    assert contextvars.Context().run(queue.add, style(variable.get)).result() == "unset"
    assert seen == ["adder", "adder", "unset"] and variable.get() == "adder"


def test_tasks_added_in_an_empty_context_do_not_share_their_changes(make_queue, style):
    variable, queue = contextvars.ContextVar("variable", default="unset"), make_queue(4)

    def change():
        return variable.set("changed").old_value

    tasks = [contextvars.Context().run(queue.add, style(change)) for _ in range(20)]
    assert {task.result() for task in tasks} == {contextvars.Token.MISSING}


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
def test_an_exit_from_a_task_or_callback_harms_nothing(make_queue, style, error, logged):
    def leave(*_):
        raise error

    queue, hold = make_queue(1, retry=2), style.hold()
    task = queue.add(hold)
    task.add_done_callback(leave)
    task.add_done_callback(lambda _: called.set())
    called = threading.Event()
    hold.release(error)
    assert isinstance(task.exception(), error) and called.wait(PATIENCE)
    assert queue.add(style(int)).result() == 0
    assert queue.stats().retried == 0 and "leave" in logged()[0]


def test_callbacks_and_classifiers_may_call_the_queue(make_queue, style):
    def meddle(*_):
        queue.pause()
        queue.add(int).cancel()
        queue.resume()
        states.append(queue.stats().state)

    states, hold = [], style.hold()
    queue = make_queue(1, is_failure=meddle)
    task, meddled = queue.add(hold), threading.Event()
    task.add_done_callback(meddle)
    task.add_done_callback(lambda _: meddled.set())
    hold.release()
    assert meddled.wait(PATIENCE)
    queue.abort()
    queue.shutdown()
    assert len(states) >= 2


@pytest.mark.parametrize(
    "finished",
    [lambda task: task, lambda task: wait([task]).done.pop(), lambda task: next(as_completed([task]))],
    ids=["result", "wait", "as_completed"],
)
def test_a_callback_may_wait_for_a_task_on_the_only_worker(make_queue, finished):
    queue, hold, answer = make_queue(1), Threads().hold(), Future()
    queue.add(hold).add_done_callback(lambda _: answer.set_result(finished(queue.add(str, "inner")).result()))
    hold.release()
    assert answer.result(PATIENCE) == "inner"


def test_a_callback_keeps_its_stand_in_until_its_last_task_is_done(make_queue):
    queue, hold, answer = make_queue(1), Threads().hold(), Future()

    def callback(_):
        retried = queue.options(retry=Retry(1, backoff=Backoff.fixed(1.2)))  # An idle worker stays for less.
        tasks = [queue.add(int), retried.add(lambda: 1 // (current().attempt - 1))]
        answer.set_result([task.result() for task in as_completed(tasks)])

    queue.add(hold).add_done_callback(callback)
    hold.release()
    assert sorted(answer.result(PATIENCE)) == [0, 1]


def test_a_slow_callback_does_not_hold_up_the_next_task(make_queue):
    queue, threads, gate = make_queue(2), Threads(), threading.Event()
    first, second = threads.hold(), threads.hold()
    queue.add(first).add_done_callback(lambda _: gate.wait(PATIENCE))
    queue.add(second)
    third = queue.add(gate.set)
    first.release()
    second.release()
    assert third.result(PATIENCE / 2) is None


def test_current_works_only_inside_a_task(make_queue, style):
    assert make_queue().add(style(lambda: current().attempt)).result() == 1
    with pytest.raises(RuntimeError, match="inside a task"):
        current()


@pytest.fixture
def refuse_threads(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    return lambda: monkeypatch.setattr(threading.Thread, "start", refuse)


def test_with_no_new_thread_a_task_runs_on_an_old_one(make_queue, refuse_threads):
    queue, hold = make_queue(4), Threads().hold()
    queue.add(hold)
    refuse_threads()
    task = queue.add(lambda: "ran")
    hold.release()
    assert task.result() == "ran"


def test_with_no_thread_at_all_a_task_fails_and_never_runs(make_queue, refuse_threads, monkeypatch, style):
    queue, ran = make_queue(1), []
    refuse_threads()
    with pytest.raises(RuntimeError, match="new thread"):
        queue.add(style(ran.append), 1).result()
    monkeypatch.undo()
    queue.add(style(ran.append), 2).result()
    assert ran == [2] and queue.pending == 0


def test_a_thread_that_is_refused_after_add_has_returned_is_tried_again(make_queue, monkeypatch):
    queue, start, refusals = make_queue(), threading.Thread.start, [RuntimeError("can't start new thread")]
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()
        monkeypatch.setattr(
            threading.Thread, "start", lambda t: outcome_of(refusals.pop()) if refusals else start(t)
        )
        with threading._active_limbo_lock:  # So the start is left to a thread that can wait.
            task = other.submit(queue.add, str, "ran").result(PATIENCE)
    assert task.result(PATIENCE) == "ran" and not refusals


def test_a_mock_in_place_of_the_thread_class_does_no_harm(make_queue):
    with mock.patch("threading.Thread", wraps=threading.Thread):
        assert make_queue().add(int).result(PATIENCE) == 0


def test_with_no_timer_thread_waiting_tasks_fail(make_queue, refuse_threads):
    queue = make_queue()
    refuse_threads()
    queue.cooldown_for(3600)
    with pytest.raises(RuntimeError, match="new thread"):
        queue.add(int).result()


def test_with_no_thread_to_spare_the_timer_runs_callbacks_itself(make_queue, refuse_threads):
    queue, heard = make_queue(), Future()
    queue.pause()
    queue.options(deadline=3600).add(int)
    refuse_threads()
    task = queue.options(deadline=0.05).add(int)
    task.add_done_callback(lambda done: heard.set_result(done.exception()))
    assert isinstance(heard.result(PATIENCE), TimeoutError)


def test_with_no_thread_for_its_coroutine_a_task_fails(make_queue, refuse_threads):
    queue = make_queue(1)
    with pytest.raises(RuntimeError, match="new thread"):
        queue.add(lambda: refuse_threads() or double(1)).result()
    assert queue.pending == 0


def test_a_thread_that_hands_over_a_coroutine_is_free_for_a_waiting_task(make_queue):
    queue, gate, hold = make_queue(), threading.Event(), Coroutines().hold()
    for _ in range(256):
        queue.add(lambda: gate.wait(PATIENCE) and hold())
    waiting = queue.add(int)
    gate.set()
    assert waiting.result(PATIENCE / 2) == 0


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("settings", [{"timeout": 3600}, {"retry": Retry(1, backoff=Backoff.fixed(0.01))}])
def test_with_few_threads_retries_and_timeouts_run_on_those_there_are(
    make_queue, monkeypatch, threads, settings
):
    def start_some(thread):
        if sum(other.is_alive() for other in started) >= threads:
            raise RuntimeError("can't start new thread")
        started.append(thread)
        start(thread)

    def task(number):
        if "retry" in settings and current().attempt == 1:
            raise Boom
        return number

    start, started, queue = threading.Thread.start, [], make_queue(16, **settings)
    monkeypatch.setattr(threading.Thread, "start", start_some)
    assert [future.result(PATIENCE) for future in [queue.add(task, n) for n in range(50)]] == list(range(50))


def test_a_task_that_waits_for_a_thread_has_not_begun_its_timeout(make_queue, refuse_threads):
    clock = VirtualClock(patience=0)
    queue, hold = make_queue(2, clock=clock), Threads().hold()
    queue.add(hold)
    hold.wait()
    refuse_threads()
    task = queue.options(timeout=1).add(str, "ran")
    clock.advance(5)
    hold.release()
    assert task.result(PATIENCE) == "ran"


def test_a_coroutine_on_the_own_loop_may_block_on_another_queues_coroutines(make_queue):
    async def outer():
        return list(inner.map(double, [1, 2]))

    inner = make_queue()
    assert make_queue().add(outer).result(PATIENCE) == [2, 4]
