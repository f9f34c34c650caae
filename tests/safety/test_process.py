"""Exit, Ctrl-C, signals and fork, each in a process of its own."""

import os

import pytest

from tests.http.server import serving
from tests.support.scripts import output_of, run_python, run_script

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX signals and fork")


def test_a_script_that_just_ends_finishes_its_work():
    assert output_of("""
        async def later(): print("coroutine")
        queue = TaskQueue(1, rate="50/s")
        for word in "abc":
            queue.add(print, word)
        queue.add(later)
        queue.add(lambda: later())
        TaskQueue(1).add(time.sleep, 0.01)
    """) == ["a", "b", "c", "coroutine", "coroutine"]


def test_a_failure_that_is_still_unread_at_exit_is_logged():
    done = run_script("""
        with TaskQueue(1) as queue:
            task = queue.add(lambda: 1 / 0)
    """)
    assert "nobody read its result" in done.stderr and "ZeroDivisionError" in done.stderr


def test_a_retry_that_is_pending_at_exit_runs():
    assert output_of("""
        def flaky():
            print(current().attempt)
            assert current().attempt == 2
        queue = TaskQueue(retry=Retry(1, backoff=Backoff.fixed(0.2)))
        queue.add(flaky)
    """) == ["1", "2"]


def test_nothing_is_added_once_exit_has_begun():
    assert output_of("""
        import atexit
        def refused(queue):
            try:
                queue.add(int)
            except QueueClosed as error:
                print("exiting" in str(error))
        def follow_up():
            while queue.stats().state != "closed":
                time.sleep(0.001)
            refused(queue)
        queue = TaskQueue()
        queue.add(follow_up)
        atexit.register(lambda: refused(TaskQueue()))
    """) == ["True", "True"]


@pytest.mark.parametrize(
    "hold",
    [
        "queue = TaskQueue(); queue.pause(); [queue.add(print, 1) for _ in range(3)]",
        "queue = TaskQueue(); [queue.pause(), *(queue.add(print, 1) for _ in range(3)), queue.stop()]",
        "from taskqueue.testing import VirtualClock; clock = VirtualClock()\n"
        "queue = TaskQueue(rate='1/s', clock=clock); [queue.add(clock.sleep, 1) for _ in range(4)]",
        "queue = TaskQueue(1)\nasync def main(): [queue.add(asyncio.sleep, 99) for _ in range(3)]\n"
        "loop = asyncio.new_event_loop(); loop.run_until_complete(main())",
    ],
    ids=["paused", "stopped", "virtual clock", "stopped loop"],
)
def test_exit_drops_work_that_could_never_finish_and_says_so(hold):
    done = run_script(hold)
    assert (done.returncode, done.stdout) == (0, "")
    assert "3 task(s) dropped" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("names", ["jobs, api", "api, jobs"])
def test_exit_does_not_wait_for_a_task_that_waits_for_such_work_in_another_queue(names):
    done = run_script(f"""
        {names} = TaskQueue(1), TaskQueue(1)
        async def main():
            api.fire(asyncio.sleep, 99)
            jobs.add(lambda behind: print(behind.result()), api.add(str, "ran"))
        loop = asyncio.new_event_loop()
        loop.run_until_complete(main())
    """)
    assert (done.returncode, done.stdout) == (0, "ran\n") and "1 task(s) dropped" in done.stderr


def test_a_long_exit_says_why_and_ctrl_c_ends_it():
    done = run_script("""
        import logging
        class Impatient(logging.StreamHandler):
            def emit(self, record):
                super().emit(record)
                if "exit waits" in record.msg:
                    os.kill(os.getpid(), signal.SIGINT)
        logging.getLogger("taskqueue").addHandler(Impatient())
        queue = TaskQueue()
        queue.cooldown_for(3600)
        queue.add(print, "never")
    """)
    assert "1 waiting task(s), behind a cooldown of 359" in done.stderr and "1 task(s) dropped" in done.stderr
    assert done.stdout == "" and "Traceback" not in done.stderr


CTRL_C = {
    "result": "backlog()[-1].result()",
    "caught": "try: backlog()[-1].result()\nexcept KeyboardInterrupt: sys.exit(1)",
    "caught in as_completed": "import concurrent.futures as cf\n"
    "try: list(cf.as_completed(backlog()))\nexcept KeyboardInterrupt: sys.exit(1)",
    "caught, and noted in another queue": "try: backlog()[-1].result()\n"
    "except KeyboardInterrupt: TaskQueue().add(int); sys.exit(1)",
    "elsewhere": "backlog(); time.sleep(99)",
    "with body": "with queue: backlog(); time.sleep(99)",
    "with exit": "with queue: backlog()",
    "async": "async def main():\n async with queue: backlog()\nasyncio.run(main())",
}


@pytest.mark.parametrize("wait", CTRL_C.values(), ids=CTRL_C)
def test_ctrl_c_ends_the_process_once_the_running_call_returns(wait):
    done = run_script(
        "queue = TaskQueue(1)\n"
        "def backlog(): return [queue.add(work, n) for n in range(3600)]\n"
        "def work(number):\n"
        "    time.sleep(0.3)\n"
        "    os.kill(os.getpid(), signal.SIGINT)\n"
        "    current().signal.wait()\n"
        "    print('returned', number)\n" + wait
    )
    assert done.stdout == "returned 0\n" and done.returncode != 0
    assert "dropped" in done.stderr or "asyncio.run" in wait


def test_ctrl_c_that_is_caught_around_one_queue_leaves_another_to_finish():
    done = run_script("""
        first, second = TaskQueue(1), TaskQueue(1)
        first.pause()
        stuck = first.add(print, "never")
        second.add(stuck.exception).add_done_callback(lambda task: task.exception())
        second.add(print, "finished")
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            stuck.result()
        except KeyboardInterrupt:
            pass
    """)
    assert (done.returncode, done.stdout) == (0, "finished\n") and "1 task(s) dropped" in done.stderr


def test_a_program_that_carries_on_after_ctrl_c_is_finished_at_exit():
    assert output_of("""
        import concurrent.futures as cf
        queue, gate = TaskQueue(1), threading.Event()
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            queue.add(gate.wait).result()
        except KeyboardInterrupt:
            queue.add(time.sleep, 0.1)
            queue.add(print, "finished")
            gate.set()
            next(cf.as_completed([TaskQueue().add(time.sleep, 0.01)]))
    """) == ["finished"]


@pytest.mark.parametrize("handler", ["signal.default_int_handler", "lambda *_: sys.exit()"])
def test_a_signal_that_lands_in_a_coroutine_task_is_not_swallowed(handler):
    assert output_of(f"""
        signal.signal(signal.SIGALRM, {handler})
        async def spin():
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            while True:
                time.sleep(0.001)
        async def main():
            queue.add(spin).add_done_callback(lambda task: task.exception())
            await asyncio.sleep(99)
        queue = TaskQueue()
        try:
            asyncio.run(main())
        except (KeyboardInterrupt, SystemExit):
            print("heard", queue.pending)
    """) == ["heard", "0"]


@pytest.mark.parametrize("call", ["shutdown", "abort"])
def test_a_signal_handler_may_end_the_queue_in_the_middle_of_an_add(call):
    assert output_of(f"""
        signal.signal(signal.SIGALRM, lambda *_: queue.{call}())
        for round in range(150):
            queue, tasks = TaskQueue(2), []
            signal.setitimer(signal.ITIMER_REAL, 0.0002 + round * 0.00001)
            try:
                while True:
                    tasks.append(queue.add(int))
            except QueueClosed:
                queue.shutdown()
            assert all(task.done() for task in tasks)
        print("ended")
    """) == ["ended"]


@pytest.mark.parametrize(
    ("queue", "call", "is_under_way"),
    [
        ("TaskQueue(rate='1/day')", "[queue.wrap(int)() for _ in range(2)]", "queue.size"),
        ("http_queue()", "queue.attach(url); urlopen(url)", "queue.pending"),
    ],
)
def test_a_signal_handler_cannot_wait_for_the_call_that_it_has_interrupted(queue, call, is_under_way):
    assert output_of(f"""
        import socket
        from urllib.request import urlopen

        def terminate():
            while not {is_under_way}:
                time.sleep(0.001)
            while not is_handled.wait(0.1):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

        def shut_down(*_):
            if not is_handled.is_set():
                is_handled.set()
                queue.shutdown()

        silent = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{{silent.getsockname()[1]}}"
        queue, is_handled = {queue}, threading.Event()
        signal.signal(signal.SIGTERM, shut_down)
        threading.Thread(target=terminate).start()
        try:
            {call}
        except DeadlockError as error:
            print("interrupted" in str(error))
    """) == ["True"]


@pytest.mark.parametrize(
    ("awaited", "call"),
    [
        ("queue.add_async(abs, 1)", "queue.abort()"),
        ("queue.add_async(abs, 1)", "queue.resume()"),
        ("block()", "queue.resume()"),
        ("anext(queue.stream_async(abs, [1]))", "queue.abort()"),
        ("woken.wait()", "TaskQueue().add(wake)"),
    ],
)
def test_a_call_from_a_signal_handler_wakes_a_sleeping_loop(awaited, call):
    assert output_of(f"""
        async def block():
            async with queue.slot():
                pass
        async def wake():
            woken.set()
        async def main():
            waiter = asyncio.ensure_future({awaited})
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            await asyncio.wait([waiter])
            waiter.cancelled() or waiter.exception()
            print("woke")
        queue, woken = TaskQueue(), asyncio.Event()
        queue.pause()
        signal.signal(signal.SIGALRM, lambda *_: {call})
        asyncio.run(main())
    """) == ["woke"]


@pytest.mark.parametrize("settings", ["", "rate='1000000/s', per_key=KeyLimits(2), deadline=99, timeout=99"])
def test_an_add_cut_short_by_ctrl_c_leaves_the_queue_whole(settings):
    assert output_of(f"""
        def interrupt(_, frame):
            # Not where Python would only print it, nor in `Thread.start`, whose own lock it can leak.
            while frame and frame.f_code.co_name not in ("add", "_remove", "__del__", "_forget", "start"):
                frame = frame.f_back
            if frame and frame.f_code.co_name == "add":
                raise KeyboardInterrupt
            signal.setitimer(signal.ITIMER_REAL, 0.00003)
        signal.signal(signal.SIGALRM, interrupt)
        queue = TaskQueue(3, {settings})
        list(queue.map(threading.Barrier(2).wait, [9, 9]))
        for round in range(1500):
            tasks = []
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.00001 + round % 97 * 0.000002)
                while True:
                    tasks.append(queue.add(int))
            except KeyboardInterrupt:
                queue.on_idle().result(20)
            assert [task.result(0) for task in tasks] == [0] * len(tasks)
        print(queue.pending, queue.size, *sorted(queue.map(threading.Barrier(2).wait, [9, 9])))
    """) == ["0", "0", "0", "1"]


def test_a_forked_child_runs_its_own_work_and_none_of_the_parents():
    assert output_of("""
        import logging; logging.disable(logging.WARNING)  # The child says that the rate is not shared.
        queue, gate, parent = TaskQueue(2, rate="1000/s"), threading.Event(), os.getpid()
        view = queue.options(priority=1)
        queue.add(asyncio.sleep, 0).result()
        queue.add(gate.wait), queue.add(gate.wait)
        inherited = queue.add(lambda: print("parent" if os.getpid() == parent else "stolen"))
        if os.fork() == 0:
            gate.set()
            print(queue.size, view.add(str, "child").result(), queue.add(asyncio.sleep, 0, "loop").result())
            try:
                inherited.result()
            except DeadlockError as error:
                print("fork" in str(error), inherited.cancel())
            sys.exit()
        os.wait()
        gate.set()
        inherited.result()
        print(queue.add(asyncio.sleep, 0, "loop").result())
    """) == ["0", "child", "loop", "True", "False", "parent", "loop"]


def test_a_server_may_fork_workers_from_a_busy_queue_made_at_import():
    assert output_of("""
        import logging; logging.disable(logging.WARNING)  # Each child says that the rate is not shared.
        queue, stop = TaskQueue(4, rate="100000/s"), threading.Event()
        def churn():
            while not stop.is_set():
                queue.add(int).result()
        threading.Thread(target=churn).start()
        codes = set()
        for _ in range(30):
            if os.fork() == 0:
                os._exit(queue.add(int, "7").result(20))
            codes.add(os.waitstatus_to_exitcode(os.wait()[1]))
        stop.set()
        print(codes)
    """) == ["{7}"]


def test_a_task_may_fork_and_a_paused_queue_stays_paused_in_the_child():
    assert output_of("""
        import multiprocessing
        def child():
            print(queue.stats().state)
            queue.resume()
            queue.add(lambda: time.sleep(0.05) or print("drained"))
        def forks():
            queue.pause()
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
            return process.exitcode
        queue = TaskQueue(1)
        print(queue.add(forks).result())
    """) == ["paused", "drained", "0"]


def test_importing_loads_no_extra():
    extras = {"redis", "prometheus_client", "tqdm", "requests", "httpx", "aiohttp", "urllib3", "distributed"}
    assert output_of(f"print(set(sys.modules) & {extras})") == ["set()"]


@pytest.mark.parametrize("where", ["in a new thread's first steps", "inside the threading module"])
def test_a_finaliser_may_call_the_queue_while_it_starts_a_thread(where):
    assert output_of(f"""
        queue, may_start, is_inside = TaskQueue(), threading.Event(), threading.Event()
        def finaliser():
            is_inside.set()
            may_start.wait()
            print(queue.pending)
        def census():
            with threading._active_limbo_lock:  # As `enumerate` does, and every thread as it ends.
                finaliser()
        def spy(frame, event, _):
            if event == "call" and frame.f_code.co_name == "start_thread":
                may_start.set()
        if "first steps" in {where!r}:
            first_step = threading.Thread._set_native_id
            threading.Thread._set_native_id = lambda thread: (finaliser(), first_step(thread))
        else:
            threading.Thread(target=census).start()
            is_inside.wait()
        sys.setprofile(spy)
        print(queue.add(str, "ran").result())
    """) == ["1", "ran"]


@pytest.mark.parametrize("steps", ["patch(); make()", "make(); patch()"], ids=["patched first", "preloaded"])
def test_it_works_under_gevent(steps):
    pytest.importorskip("gevent")
    done = run_python(
        "-c",
        f"""
def patch():
    from gevent import monkey
    monkey.patch_all()
def make():
    global queue
    from taskqueue import TaskQueue
    queue = TaskQueue(3)
{steps}
import time
with queue:
    print(sorted(n for n, _ in queue.stream(time.sleep, [0.03, 0.01, 0.02])), queue.add(abs, -1).result())
""",
    )
    assert (done.returncode, done.stdout) == (0, "[0.01, 0.02, 0.03] 1\n"), done.stderr


@pytest.mark.parametrize(
    "fork", ["pass", "os.fork() and sys.exit(os.wait()[1] != 0)"], ids=["same", "forked"]
)
def test_a_session_that_was_attached_before_gevent_patched_still_works(fork):
    pytest.importorskip("gevent")
    pytest.importorskip("requests")
    with serving() as server:
        done = run_python(
            "-c",
            f"""
import os, sys, requests, taskqueue
queue = taskqueue.http_queue(2, rate="100/s")
session = queue.attach(requests.Session())
session.trust_env = False
{fork}
from gevent import monkey, joinall, spawn
monkey.patch_all(ssl=False)
handlers = joinall([spawn(session.get, "{server.script(429, 200).url}") for _ in range(10)])
print({{handler.get().status_code for handler in handlers}})
""",
        )
    assert (done.returncode, done.stdout) == (0, "{200}\n"), done.stderr


@pytest.mark.parametrize("wait", ["task.result()", "task.result(99)", "list(queue.stream(work, [0]))"])
def test_a_ctrl_c_that_does_not_end_the_wait_for_a_lock_is_still_noticed(wait):
    """`interrupt_main` wakes nobody. Nor does Ctrl-C on Windows, or a signal just before the sleep."""
    done = run_script(f"""
import _thread
def work(_):
    main = threading.main_thread().ident
    while sys._current_frames()[main].f_code.co_name not in ("wait", "_sleep_in_slices"):
        time.sleep(0.001)
    time.sleep(0.05)
    _thread.interrupt_main()
    print(noticed.wait(10))
noticed = threading.Event()
signal.signal(signal.SIGINT, lambda *_: noticed.set())
with TaskQueue(1) as queue:
    task = queue.add(work, 0) if "task" in {wait!r} else None
    {wait}
""")
    assert done.stdout == "True\n", done.stderr


@pytest.mark.parametrize("body", ["pass", "try: time.sleep(99)\n    except KeyboardInterrupt: sys.exit(130)"])
def test_after_ctrl_c_a_with_block_ends_only_when_its_running_call_has(body):
    done = run_script(f"""
def work():
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGINT)
    current().signal.wait()
    time.sleep(0.1)
import contextlib
with contextlib.suppress(BaseException), TaskQueue(1) as queue:
    queue.add(work), queue.add(print, "never")
    {body}
print(queue.pending)
""")
    assert done.stdout == "0\n"
