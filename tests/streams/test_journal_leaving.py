"""Leaving or closing a stream that has a journal, at any moment and from anywhere."""

import asyncio
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from taskqueue import Journal, TaskQueue, current, http_queue
from tests.support.redis_server import wait_until
from tests.support.scripts import output_of
from tests.support.tasks import PATIENCE, Boom

needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.db"


@pytest.mark.parametrize("batch", [None, 1])
@pytest.mark.parametrize("error", [KeyboardInterrupt, Boom])
def test_what_is_running_when_the_loops_body_raises_is_stored(path, batch, error):
    written = []
    is_leaving = threading.Event()

    def write(item):
        if item in (0, [0]):
            wait_until(lambda: queue.size > 1)
        else:
            is_leaving.wait(PATIENCE)
            wait_until(lambda: queue.size == 0)  # The stream has dropped what had not begun.
        written.append(item)

    with pytest.raises(error), TaskQueue(2) as queue:
        for _ in queue.stream(write, range(9), journal=path, batch=batch, version=1):
            wait_until(lambda: queue.pending == 2 and queue.size > 0)
            is_leaving.set()
            raise error
    assert len(written) == len(Journal(path)) == 3


def test_a_slow_function_that_no_abort_could_stop_is_waited_for_and_stored(path, logged):
    has_begun = threading.Event()

    def work(item):
        if item == "quick":
            return has_begun.wait(PATIENCE)
        has_begun.set()
        wait_until(logged)
        return "done"

    with TaskQueue(2) as queue:
        for _ in queue.stream(work, ["quick", "slow"], journal=path, version=1):
            break
    assert Journal(path).get("slow") == "done"
    assert "to store 1 running task" in logged()[0]


def test_a_function_that_goes_on_sending_is_stopped_after_the_first_wait(path):
    httpx = pytest.importorskip("httpx")
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200)))
    has_sent = threading.Event()

    def work(item):
        if item == "quick":
            return has_sent.wait(PATIENCE)
        for _ in range(10 * PATIENCE):
            client.post("https://api.example")
            has_sent.set()
        return "done"

    with http_queue(2, rate="10/s") as queue:
        for _ in queue.stream(work, ["quick", "slow"], journal=path, version=1):
            break
    assert (Journal(path).get("quick"), Journal(path).get("slow")) == (True, None)


def test_an_async_stream_starts_nothing_that_it_was_looking_up_when_its_loop_ended(path):
    begun = []

    async def main():
        has_read = asyncio.Event()

        def items():
            has_read.set()
            yield from range(9)

        streams.append(queue.stream_async(begun.append, items(), journal=path, version=1))
        consumer = asyncio.ensure_future(anext(streams[0]))
        await has_read.wait()
        await asyncio.sleep(0)  # The look-ups go to the executor.
        # The executor has one thread, so they are over by the end of this. The loop has yet to hear of that.
        executor.submit(int).result(PATIENCE)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.wait([consumer])

    streams = []
    with TaskQueue(2) as queue, ThreadPoolExecutor(1) as executor:
        loop = asyncio.new_event_loop()
        loop.set_default_executor(executor)
        loop.run_until_complete(main())
        loop.run_until_complete(streams[0].aclose())
        loop.close()
    assert (begun, queue.stats().started) == ([], 0)


def test_what_returns_only_once_it_is_aborted_is_not_stored(path):
    has_begun = threading.Event()

    def work(item):
        if item == "quick":
            return has_begun.wait(PATIENCE)
        has_begun.set()
        current().signal.wait(PATIENCE)
        return "half done"

    with TaskQueue(2) as queue:
        for _ in queue.stream(work, ["quick", "slow"], journal=path, version=1):
            break
    assert (Journal(path).get("quick"), Journal(path).get("slow")) == (True, None)


@needs_signals
def test_ctrl_c_ends_the_wait_for_running_tasks_and_is_raised(path):
    assert output_of(f"""
        import logging
        logging.disable()
        all_read, has_begun, has_left = (threading.Event() for _ in range(3))

        def items():
            yield from range(9)
            all_read.set()

        def work(item):
            all_read.wait()
            if item:
                has_begun.set()
                has_left.wait()
                while queue.size:
                    time.sleep(0.001)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                current().signal.wait()

        queue = TaskQueue(1)
        try:
            with queue.stream(work, items(), journal={str(path)!r}, version=1) as stream:
                next(stream)
                has_begun.wait()
                has_left.set()
            print("went on")
        except KeyboardInterrupt:
            print("raised")
    """) == ["raised"]


def test_a_close_from_another_thread_ends_a_resuming_stream_with_no_error(path):
    def items():
        yield 0
        closer = threading.Thread(target=stream.close)
        closer.start()
        closer.join()
        yield 1

    with TaskQueue(2) as queue:
        list(queue.stream(hex, range(3), journal=path))
        stream = queue.stream(hex, items(), journal=path)
        assert [item for item, _ in stream] == [0]


@needs_signals
@pytest.mark.parametrize("call", ["stream.close()", "queue.shutdown()"])
def test_a_signal_handler_may_end_the_work_in_the_middle_of_a_look_up(path, call):
    assert output_of(f"""
        import logging
        logging.disable()
        is_signalled = threading.Event()

        def work(item):
            return item == "old" or is_signalled.wait()

        def signal_at_a_query(frame, event, function):
            if event == "c_call" and function.__name__ == "execute":
                sys.setprofile(None)
                is_signalled.set()
                signal.raise_signal(signal.SIGTERM)

        def items():
            yield "new"
            sys.setprofile(signal_at_a_query)
            yield "old"

        queue = TaskQueue(2)
        list(queue.stream(work, ["old"], journal={str(path)!r}, version=1))
        signal.signal(signal.SIGTERM, lambda *_: {call})
        stream = queue.stream(work, items(), journal={str(path)!r}, version=1)
        list(stream)
        print(is_signalled.is_set())
    """) == ["True"]


def test_a_callback_of_on_idle_may_wait_for_a_result_to_be_stored(path):
    may_end = threading.Event()
    is_waiting = threading.Event()
    has_all = threading.Event()
    waited = Future()

    def items():
        yield 0
        queue.on_idle().add_done_callback(wait_for_all)
        may_end.set()
        is_waiting.wait(PATIENCE)
        yield 1

    def wait_for_all(_):
        is_waiting.set()
        waited.set_result(has_all.wait(PATIENCE / 2))

    with TaskQueue(2) as queue:
        list(queue.stream(lambda _: may_end.wait(PATIENCE), items(), journal=path, version=1))
        has_all.set()
    assert waited.result(PATIENCE)


def test_a_codec_that_exits_ends_the_stream(path):
    class Codec:
        dumps = loads = staticmethod(sys.exit)

    with TaskQueue(1) as queue, pytest.raises(SystemExit):
        list(queue.stream(lambda _: object(), [1], journal=path, codec=Codec, version=1))
