"""Ctrl-C while a blocking stream waits. Each program has a process of its own, and gets real signals."""

import sys
import textwrap

import pytest

from tests.support.scripts import run_script

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

# Items 0 and 1 take both slots. Item 0 presses Ctrl-C, and both end once the stream has heard it.
_JOB = """
import logging
heard, calls = threading.Event(), []

class Listener(logging.StreamHandler):
    def emit(self, record):
        super().emit(record)
        if "Ctrl-C: waiting" in record.getMessage():
            heard.set()

logging.getLogger("taskqueue").addHandler(Listener())

def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

def ctrl_c_once(is_ready):
    while not is_ready():
        time.sleep(0.001)
    while not heard.is_set():
        time.sleep(0.05)  # For the stream to fall asleep.
        ctrl_c()
        heard.wait(10)

def items():
    yield from range(10)
    all_read.set()

def work(n):
    calls.append(n)
    if n == 0:
        ctrl_c_once(lambda: all_read.is_set() and len(calls) > 1)
    heard.wait()
    return n

all_read, queue = threading.Event(), TaskQueue(2)
"""


def run(body, after="print(len(calls))"):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    done = run_script(f"{_JOB}\ntry:\n{body}\nexcept KeyboardInterrupt:\n    print('raised')\n{after}")
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout.split(), done.stderr


@pytest.mark.parametrize("ordered", [False, True])
def test_it_starts_nothing_more_yields_what_was_running_and_raises(ordered):
    words, log = run(
        f"""
        for n, task in queue.stream(work, items(), ordered={ordered}):
            print(task.result())
        """,
        after="print(len(calls), signal.getsignal(signal.SIGINT) is signal.default_int_handler)",
    )
    assert sorted(words[:2]) == ["0", "1"] and words[2:] == ["raised", "2", "True"]
    assert "ended early (Ctrl-C): 2 item(s) had run, and 8 had not run" in log


def test_an_ordered_stream_yields_what_is_finished_behind_an_item_that_waits_to_retry():
    words, _ = run("""
        def flaky(n):
            calls.append(n)
            if n == 9:
                ctrl_c_once(all_read.is_set)
            return 1 / (n % 9)

        queue = TaskQueue(1, retry=Retry(1, backoff=Backoff.fixed(3600)))
        for n, task in queue.stream(flaky, items(), ordered=True):
            print(n)
    """)
    assert words == [*"12345678", "raised", "10"]  # Nor is 9 retried, which failed after Ctrl-C.


def test_what_was_running_goes_into_the_journal(tmp_path):
    words, _ = run(
        f"list(queue.stream(work, items(), journal={str(tmp_path / 'job.db')!r}))",
        after=f"list(queue.stream(work, range(10), journal={str(tmp_path / 'job.db')!r})); print(len(calls))",
    )
    assert words == ["raised", "10"]


@pytest.mark.parametrize("enters", ["before", "after"])
def test_a_call_that_waits_inside_a_task_never_starts_and_its_task_is_not_yielded(enters):
    words, _ = run(f"""
        def nested(n):
            if n == 0:
                queue.cooldown_for(3600) if {enters == "before"} else None
                ready.set()
                ctrl_c_once(lambda: all_read.is_set() and queue.size == {9 if enters == "before" else 8})
                return n
            ready.wait() if {enters == "before"} else heard.wait()
            try:
                with queue.slot():
                    calls.append(n)
            except Exception:
                return "a fallback that must not pass for a result"

        def items():
            yield from range(2)
            first_two.set()
            yield from range(2, 10)
            all_read.set()

        ready, first_two, cooldown_for = threading.Event(), threading.Event(), queue.cooldown_for
        queue.cooldown_for = lambda seconds: first_two.wait() and cooldown_for(seconds)
        for n, task in queue.stream(nested, items()):
            print(task.result())
    """)
    assert words == ["0", "raised", "0"]


def test_a_second_one_raises_at_once():
    words, log = run(
        """
        def stubborn(n):
            work(n)
            if n == 0:
                time.sleep(0.05)
                ctrl_c()
            current().signal.wait()

        list(queue.stream(stubborn, items()))
        """
    )
    assert words == ["raised", "2"] and "0 item(s) had run, 2 were cut off, and 8 had not run" in log


def test_a_second_one_in_the_loops_body_does_not_wait_for_a_journals_tasks(tmp_path):
    words, _ = run(
        f"""
        def stubborn(n):
            work(n)
            if n:
                print(current().signal.wait(4))

        for _ in queue.stream(stubborn, items(), journal={str(tmp_path / "job.db")!r}, version=1):
            ctrl_c()
            time.sleep(10)
    """,
        after="queue.shutdown()",
    )
    assert "True" in "".join(words)


def test_a_second_one_in_the_loops_body_is_raised_only_once():
    words, _ = run(
        """
        for _ in queue.stream(work, items()):
            ctrl_c()
            time.sleep(10)
        """,
        after="for _ in range(3): time.sleep(0.001)\nprint('calm')",
    )
    assert words == ["raised", "calm"]


@pytest.mark.parametrize(
    "leave",
    [
        "for _ in queue.stream(work, items()): break",
        "results = queue.stream(work, items())\nfor _ in results: break",
        "with queue.stream(work, items()) as results:\n    for _ in results: break",
        "with queue.stream(work, items()) as results: next(results)",
        "results = queue.stream(work, items()); next(results); results.close()",
        "next(queue.stream(work, items()))",
    ],
)
def test_leaving_the_loop_does_not_lose_the_first(leave):
    words, _ = run(f"{leave}\nfor _ in range(3): time.sleep(0.001)\nprint('went on')")
    assert words == ["raised", "2"]


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("batch", [None, 2])
def test_wherever_it_lands_the_stream_ends_and_raises(batch, ordered):
    """A real Ctrl-C is raised as some function is entered. Each run here chooses the next function."""
    words, _ = run(
        f"""
        import gc, itertools
        gc.disable()  # Python would ignore a Ctrl-C in a finaliser.
        logging.disable()

        def press_at_a_call(frame, event, arg):
            if event == "call" and "_streams" in frame.f_back.f_code.co_filename and next(calls) == chosen:
                pressed.append(frame.f_code.co_name)
                raise KeyboardInterrupt

        for chosen in itertools.count():
            calls, pressed, seen = itertools.count(), [], []
            with queue.stream(list, "abcd", batch={batch}, ordered={ordered}) as stream:
                try:
                    sys.setprofile(press_at_a_call)
                    while len(seen) < 4 or pressed:
                        seen.append(next(stream)[0])
                except KeyboardInterrupt:
                    assert len(set(seen)) == len(seen), pressed
                sys.setprofile(None)
            if not pressed:
                break
        """,
        after="print(chosen > 40)",
    )
    assert words == ["True"]


def test_ctrl_c_inside_the_source_delivers_too():
    words, _ = run("""
        def slow_source():
            yield 1
            ctrl_c()
            time.sleep(10)

        for n, _ in queue.stream(work, slow_source()):
            print(n)
    """)
    assert words == ["1", "raised", "1"]


_TWO_REQUESTS = """
import httpx

def answer(request):
    calls.append(request.url.path)
    return httpx.Response({status} if request.url.path == "/second" else 200)

def two_requests(n):
    if n == 0:
        client.get("/first")
        ctrl_c_once(lambda: all_read.is_set() and queue.stats().running == 2)
    heard.wait()
    return client.get("/second").status_code

queue = http_queue(concurrency=2)
client = queue.attach(httpx.Client(transport=httpx.MockTransport(answer), base_url="https://api.example"))
for n, task in queue.stream(two_requests, items()):
    print(n, task.result())
"""


def test_only_a_task_that_has_sent_a_request_may_send_another():
    pytest.importorskip("httpx")
    words, _ = run(_TWO_REQUESTS.format(status=200), after="print(*calls)")
    assert words == ["0", "200", "raised", "/first", "/second"]


def test_a_task_that_has_sent_a_request_does_not_sit_out_an_outage():
    pytest.importorskip("httpx")
    words, _ = run(_TWO_REQUESTS.format(status=503), after="print(*calls)")
    assert words[:3] == ["raised", "/first", "/second"]
    assert words.count("/second") <= 3
