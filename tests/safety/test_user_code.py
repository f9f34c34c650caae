"""Callbacks, finalisers, classifiers and log handlers that block, are slow, or call back in."""

import asyncio
import concurrent.futures as cf
import contextlib
import gc
import logging
import threading

import pytest

from taskqueue import Backoff, DeadlockError, KeyLimits, Retry, TaskQueue, TaskTimeout, current, http_queue
from tests.http.fakes import Response
from tests.support.tasks import PATIENCE, Boom, Coroutines, Freed, Threads, boom


def test_a_callback_that_blocks_holds_up_no_timeout(make_queue):
    queue, answers = make_queue(timeout=0.02), [cf.Future(), cf.Future()]
    queue.pause()
    for answer in answers:
        task = queue.add(asyncio.sleep, 999)
        task.add_done_callback(
            lambda t, a=answer: a.set_result((t.exception(), queue.add(asyncio.sleep, 999).exception()))
        )
    queue.resume()
    assert {type(error) for answer in answers for error in answer.result(PATIENCE)} == {TaskTimeout}


def test_a_callback_may_wait_for_what_a_later_callback_brings_about(make_queue):
    queue, other, hold = make_queue(), make_queue(), Threads().hold()
    elsewhere = queue.add(hold)
    hold.wait().current.signal.add_callback(hold.release)
    first = queue.add(Coroutines().hold())
    elsewhere.add_done_callback(lambda _: queue.shutdown())
    first.add_done_callback(lambda _: queue.shutdown())
    other.add(queue.abort).result(PATIENCE)
    assert queue.pending == 0


def test_a_slow_callback_does_not_use_up_the_next_tasks_timeout(make_queue):
    queue, hold, gate = make_queue(1, timeout=PATIENCE), Threads().hold(), threading.Event()
    queue.add(hold).add_done_callback(lambda _: gate.wait(PATIENCE))
    following = queue.add(gate.set)
    hold.release()
    assert following.result(PATIENCE / 2) is None


def test_a_log_handler_runs_outside_the_lock(make_queue, style):
    queue, hold, was_free = make_queue(), style.hold(), cf.Future()
    handler, heard = logging.Handler(), Freed()
    was_free.add_done_callback(lambda _: heard.set())
    with cf.ThreadPoolExecutor(1) as other:
        handler.emit = lambda _: was_free.set_result(
            bool(cf.wait([other.submit(queue.stats)], PATIENCE / 2).done)
        )
        gc.collect()
        logging.getLogger("taskqueue").addHandler(handler)
        try:
            queue.add(hold)
            hold.release(Boom)
            assert heard.wait(PATIENCE) and was_free.result()
        finally:
            logging.getLogger("taskqueue").removeHandler(handler)


def test_an_unread_failure_that_is_freed_under_a_queues_lock_is_logged_outside_it(make_queue):
    class Key:
        """Its second hash runs under the lock. It stands for any code in which a collection may begin."""

        is_checked = False

        def __hash__(self):
            if self.is_checked:
                unread.clear()
            self.is_checked = True
            return 0

    def note_if_free(_):
        reader = threading.Thread(target=queue.stats)
        reader.start()
        reader.join(PATIENCE / 4)
        was_free.append(not reader.is_alive())
        heard.set()

    queue, handler, heard = make_queue(per_key=KeyLimits(1)), logging.Handler(), Freed()
    handler.emit, was_free = note_if_free, []
    with TaskQueue(1) as failing:
        unread = [failing.add(boom)]
    gc.collect()
    logging.getLogger("taskqueue").addHandler(handler)
    try:
        queue.stats(key=Key())
        gc.collect()
        assert heard.wait(PATIENCE) and all(was_free)
    finally:
        logging.getLogger("taskqueue").removeHandler(handler)


def test_a_queue_can_be_logged_while_another_thread_holds_its_lock(make_queue):
    class Key:
        def __hash__(self):
            texts.append(other.submit(repr, queue).result(PATIENCE / 4))
            return 0

    queue, texts = make_queue(per_key=KeyLimits(1), name="uploads"), []
    with cf.ThreadPoolExecutor(1) as other:
        queue.stats(key=Key())
    assert set(texts) == {"<TaskQueue 'uploads' running: 0 running, 0 waiting>"}


def test_callbacks_on_a_worker_and_on_the_queues_loop_may_both_shut_it_down(make_queue):
    def shut_down(_):
        has_begun.release()
        queue.shutdown()
        has_ended.release()

    queue, has_begun, has_ended = make_queue(2), threading.Semaphore(0), threading.Semaphore(0)
    holds = Coroutines().hold(), Threads().hold()
    for hold in holds:
        queue.add(hold).add_done_callback(shut_down)
    for hold in holds:
        hold.wait().release()
        assert has_begun.acquire(timeout=PATIENCE)
    assert [has_ended.acquire(timeout=PATIENCE / 4) for _ in holds] == [True, True]


@pytest.mark.parametrize("settings", [{}, {"timeout": 999}])
def test_a_finaliser_on_a_worker_never_hangs_in_shutdown(make_queue, settings):
    queue, hold, ended = make_queue(1, **settings), Threads().hold(), Freed()

    class Client:
        def work(self):
            hold()

        def __del__(self):
            with contextlib.suppress(DeadlockError):
                queue.shutdown()
            ended.set()

    queue.add(Client().work)
    behind = queue.add(int)
    hold.release()
    assert ended.wait(PATIENCE) and behind.result() == 0


def test_a_callable_that_cannot_be_asked_its_name_kills_no_thread(make_queue):
    class Touchy:
        __call__ = boom

        def __getattr__(self, name):
            raise AttributeError(name) if name.startswith("_") and name != "__qualname__" else KeyError(name)

    queue = make_queue(1)
    assert isinstance(queue.add(Touchy()).exception(PATIENCE), Boom) and queue.add(int).result() == 0


def test_a_value_that_cannot_be_asked_its_class_is_returned(make_queue):
    class Proxy:
        __class__ = property(boom)

    assert type(make_queue().add(Proxy).result(PATIENCE)) is Proxy


def test_a_classifier_that_waits_for_its_own_slot_is_refused(make_queue, caplog):
    queue = make_queue(1, retry=Retry(1, on=lambda _: queue.add(int).result()))
    assert isinstance(queue.add(boom).exception(PATIENCE), Boom) and "DeadlockError" in caplog.text


def test_a_wait_is_refused_from_a_loop_inside_a_task_and_from_a_foreign_thread(make_queue):
    async def inner(queue):
        queue.add(int).result()

    queue = make_queue(1)
    assert isinstance(queue.add(lambda: asyncio.run(inner(queue))).exception(PATIENCE), DeadlockError)
    with cf.ThreadPoolExecutor(2) as executor:
        foreign = make_queue(1, executor=executor)
        assert isinstance(foreign.add(lambda: foreign.add(int).result()).exception(PATIENCE), DeadlockError)
        foreign.shutdown()


@pytest.mark.parametrize("first_closes", [False, True])
def test_work_added_from_a_queues_own_loop_keeps_that_loop_running(make_queue, first_closes):
    first, second = make_queue(), make_queue()

    async def hand_on():
        return second.add(asyncio.sleep, 1.2, "outlasted the idle thread")

    task = first.add(hand_on).result()
    if first_closes:
        first.shutdown()
    assert task.result(PATIENCE) == "outlasted the idle thread"


def test_a_coroutine_returned_after_another_queues_loop_has_closed_still_runs(make_queue):
    first, second, hold = make_queue(), make_queue(), Threads().hold()

    async def hand_on():
        return second.add(lambda: hold() or asyncio.sleep(0, "ran"))

    task = first.add(hand_on).result()
    first.shutdown()
    hold.release()
    assert task.result(PATIENCE) == "ran"


@pytest.mark.parametrize("wait", ["result", "stream"])
def test_code_that_interrupts_the_locks_holder_cannot_wait_on_the_queue(make_queue, wait):
    """A key's `__hash__` stands in for a signal handler or a finaliser."""
    queue, hashed, refusals = make_queue(), [], []

    class Key:
        def __hash__(self):
            if len(hashed) == 2:  # By now the queue is looking it up, with its lock held.
                with pytest.raises(DeadlockError, match="interrupted") as refusal:
                    queue.add(int).result() if wait == "result" else next(queue.stream(int, [1]))
                refusals.append(refusal)
            hashed.append(1)
            return 0

    assert queue.options(key=lambda: Key()).add(int).result(PATIENCE) == 0 and len(refusals) == 1
    assert queue.on_idle().result(PATIENCE) is None


def test_a_refusal_that_a_success_makes_stale_is_freed_outside_the_lock(clock):
    class Refusal(Response):
        def __del__(self):
            try:
                with queue.slot():  # Under the lock, this is refused.
                    freed.append(True)
            except DeadlockError:
                freed.append(False)

    queue, freed = http_queue(rate=None, retry=Retry(1, backoff=Backoff.fixed(0)), clock=clock), []
    assert queue.add(lambda: Refusal(429) if current().attempt == 1 else 1).result(PATIENCE) == 1
    queue.on_idle().result(PATIENCE)
    clock.advance(1)
    gc.collect()  # Free-threaded Python leaves the freeing to the object's own thread, which may be asleep.
    assert freed == [True]


def test_a_result_whose_class_cannot_be_hashed_is_returned(make_queue):
    class Comparing(type):
        def __eq__(cls, other):
            return cls is other

    result = Comparing("Result", (), {})()
    assert make_queue(1).add(lambda: result).result(PATIENCE) is result
