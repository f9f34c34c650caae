"""A journal never costs what was stored."""

import asyncio
import importlib
import json
import pickle
import random
import shutil
import sqlite3
import threading
from contextlib import closing
from pathlib import Path
from zlib import crc32

import pytest

from taskqueue import GaveUp, Journal, TaskQueue, http_queue
from taskqueue._streams.batches import buffer_for
from taskqueue.testing import VirtualClock
from tests.http.fakes import Response
from tests.streams import format_2_job
from tests.support.redis_server import wait_until
from tests.support.scripts import run_script
from tests.support.tasks import PATIENCE


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.db"


def results_of(path, fn=hex, items=range(200), **how):
    with TaskQueue(2) as queue:
        return {item: task.result() for item, task in queue.stream(fn, items, journal=path, **how)}


def play(path, reply_to, count, **how):
    """Gives the items that were yielded, those that succeeded, the time, and what the loop raised."""
    clock = VirtualClock(patience=PATIENCE)
    yielded = {}

    async def call(item):
        reply = reply_to(item)
        return item if reply is None else reply

    async def main():
        async with http_queue(clock=clock, rate=None) as queue:
            stream = queue.stream_async(call, range(count), journal=path, if_changed="keep", **how)
            async for item, task in stream:
                yielded[item] = task.exception() is None

    raised = None
    try:
        clock.run(main())
    except GaveUp as error:
        raised = error
    return set(yielded), {item for item in yielded if yielded[item]}, clock.now(), raised


@pytest.mark.parametrize("ordered", [False, True])
def test_a_run_with_only_a_few_bad_items_left_ends_soon_and_yields_every_item(path, ordered):
    bad = {100, 1400, 2700}
    results_of(path, int, set(range(3000)) - bad)
    yielded, good, seconds, raised = play(path, lambda item: Response(500), 3000, ordered=ordered)
    assert (len(yielded), yielded - good, raised) == (3000, bad, None)
    assert seconds < 240


@pytest.mark.parametrize("ordered", [False, True])
def test_giving_up_withholds_no_stored_result(path, ordered):
    stored = set(range(2000, 3000, 7))
    results_of(path, int, stored)
    spent = b'{"error": {"code": "insufficient_quota"}}'
    _, good, _, raised = play(path, lambda item: Response(429, _content=spent), 5000, ordered=ordered)
    assert good == stored
    assert isinstance(raised, GaveUp)


@pytest.mark.parametrize("seed", range(3))
def test_damage_anywhere_gives_an_error_or_the_right_results(path, seed):
    expected = results_of(path)
    whole = path.read_bytes()
    draw = random.Random(seed)
    used = [place for place, byte in enumerate(whole) if byte]
    refused = 0
    for _ in range(50):
        damaged = bytearray(whole)
        damaged[draw.choice(used)] ^= 1 << draw.randrange(8)
        path.write_bytes(damaged)
        try:
            assert results_of(path) == expected
        except (ValueError, OSError):
            refused += 1
    assert refused > 10


def test_an_index_that_points_at_another_row_is_noticed(path):
    results_of(path)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE results SET (result, checksum) = (SELECT result, checksum FROM results LIMIT 1)")
    with pytest.raises(ValueError, match="damaged"):
        results_of(path)


def test_a_new_stream_takes_over_from_one_that_nobody_waits_on(path):
    with TaskQueue(2) as queue:
        old = queue.stream(hex, range(1000), journal=path)
        first, _ = next(old)
        assert results_of(path, items=range(1000))[first] == hex(first)
        with pytest.raises(RuntimeError, match="took over its journal"):
            next(old)


def test_so_does_an_async_one(path):
    async def main():
        async with TaskQueue(2) as queue:
            old = queue.stream_async(hex, range(1000), journal=path)
            await anext(old)
            assert len([pair async for pair in queue.stream_async(hex, range(1000), journal=path)]) == 1000
            with pytest.raises(RuntimeError, match="took over its journal"):
                await anext(old)

    asyncio.run(main())


def test_but_not_from_one_that_is_being_waited_on(path):
    has_started = threading.Event()
    may_end = threading.Event()

    def wait(item):
        has_started.set()
        return may_end.wait(30)

    consumer = threading.Thread(target=results_of, args=(path, wait, [1]))
    consumer.start()
    has_started.wait(30)
    with pytest.raises(OSError, match="in use"):
        results_of(path, wait, [1])
    may_end.set()
    consumer.join()


def test_reading_a_journal_just_as_its_stream_begins_loses_no_result(path, monkeypatch):
    def read_and_begin(*arguments):
        assert len(Journal(path)) == 0  # As another thread may do at this moment.
        return buffer_for(*arguments)

    monkeypatch.setattr("taskqueue._streams.stream.buffer_for", read_and_begin)
    assert len(results_of(path)) == len(Journal(path)) == 200


def test_a_stream_that_fails_to_begin_lets_go_of_its_journal(path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr("taskqueue._streams.stream.buffer_for", interrupt)
        results_of(path)
    assert len(results_of(path)) == 200


def test_after_one_ctrl_c_a_task_that_has_sent_a_request_sends_its_others(path):
    pytest.importorskip("httpx")
    done = run_script(f"""
        import collections, httpx
        sent = collections.Counter()

        def answer(request):
            sent[request.url.path] += 1
            if sum(sent.values()) == 6:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return httpx.Response(200)

        def work(item):
            return [client.get(f"http://api.example/{{item}}").status_code for _ in range(4)]

        with http_queue(4, rate="40/s") as queue:
            client = queue.attach(httpx.Client(transport=httpx.MockTransport(answer)))
            try:
                for _ in queue.stream(work, range(100), journal={str(path)!r}):
                    pass
            except KeyboardInterrupt:
                print(set(sent.values()), len(sent) < 10)
    """)
    assert done.stdout == "{4} True\n"


# Format 1


def write_format_1(path, count):
    """As the release that had only that format did. Its log is left beside it, as after a crash."""
    source = path.with_name("source.db")
    shutil.copy(Path(__file__).with_name("journal_v1.db"), source)
    results_of(fresh := path.with_name("fresh.db"), items=range(count))
    with closing(sqlite3.connect(fresh)) as db:
        rows = db.execute("SELECT item, copy, encoding, result FROM results").fetchall()
    with closing(sqlite3.connect(source)) as db:
        db.execute("PRAGMA wal_autocheckpoint = 0")
        with db:
            db.execute("UPDATE about SET value = 'hex' WHERE name = 'function'")
            db.execute("DELETE FROM results")
            db.executemany("INSERT INTO results VALUES (?, ?, ?, ?, ?)", [(*it, crc32(it[3])) for it in rows])
        shutil.copy(source, path)
        shutil.copy(f"{source}-wal", f"{path}-wal")


def calls_to_finish(path, count):
    with TaskQueue(2) as queue:
        assert all(task.result() == hex(item) for item, task in queue.stream(hex, range(count), journal=path))
    return queue.stats().started


def test_format_1_opens_whole_after_a_crash_and_warns_once(path, logged):
    write_format_1(path, 300)
    assert calls_to_finish(path, 300) == calls_to_finish(path, 300) == 0
    assert ["delete it if the function" in message for message in logged()] == [True]


@pytest.mark.parametrize("statement", ["ALTER TABLE", "INSERT OR REPLACE INTO results", "DROP", "COMMIT"])
def test_a_migration_that_is_killed_loses_nothing(path, statement):
    write_format_1(path, 300)
    kill_while_opening(path, statement, "hex")
    assert calls_to_finish(path, 300) == 0


def kill_while_opening(path, statement, function):
    done = run_script(f"""
        import sqlite3, tests.streams.format_2_job as job
        connect = sqlite3.connect

        def connect_and_watch(*args, **options):
            db = connect(*args, **options)
            db.execute("PRAGMA cache_size = 1")
            db.set_trace_callback(lambda text: text.startswith({statement!r}) and signal.raise_signal(9))
            return db

        sqlite3.connect = connect_and_watch
        TaskQueue(1).stream({function}, [], journal={str(path)!r})
    """)
    assert done.returncode == -9


# Format 2


@pytest.fixture
def old_job(path):
    for ending in ("", "-wal"):
        shutil.copy(Path(__file__).with_name(f"journal_v2.db{ending}"), f"{path}{ending}")
    return importlib.reload(format_2_job)


def test_format_2_opens_whole_after_a_crash_and_names_what_it_cannot_check(path, old_job, logged):
    for _ in range(2):
        results = results_of(path, old_job.label, range(10))
        assert results == {number: old_job.Label(f"Label {number} 3") for number in range(10)}
    assert old_job.errors == []
    assert ["did not record" in message and "TABLE" in message for message in logged()] == [True]
    old_job.TABLE[-1] = 0
    with pytest.raises(ValueError, match="TABLE"):
        results_of(path, old_job.label)


@pytest.mark.parametrize("edit", ["PROMPT = 'Sort'", "SETTINGS['temperature'] = 1", "SETTINGS['seed'] = 1"])
def test_what_format_2_has_recorded_is_still_compared(path, old_job, edit):
    exec(edit, vars(old_job))
    with pytest.raises(ValueError, match=edit.partition(" ")[0].replace("[", r"\[")):
        results_of(path, old_job.label)


def test_a_dict_of_templates_is_no_change_to_format_2(path):
    jinja2 = pytest.importorskip("jinja2")
    templates = {"label": jinja2.Template("Label {{ number }}")}

    def label(number):
        return templates["label"].render(number=number)

    results_of(path, label, [1])
    with closing(sqlite3.connect(path)) as db, db:  # The recipe is put as format 2 wrote it.
        parts = json.loads(db.execute("SELECT recipe FROM makers").fetchone()[0])["parts"]
        recipe = json.dumps([parts | {"templates['label']": "that of its class alone"}, []])
        db.execute("UPDATE makers SET recipe = ?, checksum = ?", (recipe, crc32(f"1 {recipe}".encode())))
    with TaskQueue(1) as queue:
        assert [task.reused for _, task in queue.stream(label, [1], journal=path)] == [True]


@pytest.mark.parametrize("statement", ["ALTER TABLE", "CREATE TABLE failures", "INSERT OR REPLACE", "COMMIT"])
def test_nor_does_a_migration_from_format_2_lose_anything(path, old_job, statement):
    kill_while_opening(path, statement, "job.label")
    assert (len(results_of(path, old_job.label, range(10))), old_job.errors) == (10, [])


def test_a_file_of_either_format_can_be_read(path, old_job):
    write_format_1(first := path.with_name("first.db"), 300)
    assert (len(Journal(first)), Journal(first).get(255)) == (300, "0xff")
    assert len(Journal(path)) == 10
    assert (len(results_of(path, old_job.label, range(10))), old_job.errors) == (10, [])


def test_the_time_that_storing_takes_is_no_part_of_a_timeout(path, clock):
    class SlowCodec:
        loads = staticmethod(pickle.loads)

        @staticmethod
        def dumps(value):
            clock.advance(5)
            return pickle.dumps(value)

    with TaskQueue(1, timeout=1, retry=1, clock=clock) as queue:
        tasks = [task for _, task in queue.stream(hex, range(3), journal=path, codec=SlowCodec)]
    assert [(task.result(), task.attempts) for task in tasks] == [("0x0", 1), ("0x1", 1), ("0x2", 1)]


def test_a_hook_may_wait_for_the_queue_while_results_are_stored(path):
    answers = []

    def on_event(event):
        if event.kind == "succeeded" and event.args == (0,):
            answers.append(queue.add(abs, -1).result(PATIENCE))

    with TaskQueue(4, on_event=on_event) as queue:
        assert len(list(queue.stream(hex, range(50), journal=path))) == 50
        wait_until(lambda: answers)
    assert answers == [1]
