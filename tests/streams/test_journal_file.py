"""The journal's file: crashes, full disks, and files that must be refused."""

import os
import signal
import sqlite3
import stat
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from taskqueue import TaskQueue
from tests.streams.killed_job import kill_and_resume
from tests.support.scripts import output_of, run_script

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses signals, modes and limits of POSIX")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.db"


def fill(path, count=300, fn=hex):
    """Returns how many calls it took."""
    with TaskQueue(4) as queue:
        results = {n: task.result() for n, task in queue.stream(fn, range(count), journal=path)}
    assert results == {n: hex(n) for n in range(count)}
    return queue.stats().started


def fill_and_die(path, count=300):
    """Leaves SQLite's log beside the file."""
    done = run_script(f"""
        for n, _ in TaskQueue(1).stream(hex, range({count}), journal={str(path)!r}, ordered=True):
            if n == {count - 1}:
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert done.returncode == -signal.SIGKILL and Path(f"{path}-wal").exists()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if not file.name.endswith("-shm")}


def change(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


@pytest.fixture
def assert_refused(make_queue, consume, path):
    def check(error, message, fn=hex):
        before, queue = contents(path.parent), make_queue()
        with pytest.raises(error, match=message) as refusal:
            consume(queue, fn, range(300), lambda *_: False, journal=path)
        assert str(path) in str(refusal.value) and queue.stats().started == 0
        assert contents(path.parent) == before

    return check


@pytest.mark.parametrize("kind", ["threads", "asyncio"])
def test_after_kill_9_only_what_was_in_flight_is_run_twice(tmp_path, kind):
    report = kill_and_resume(tmp_path, kind, kills=4)
    assert report.is_complete and report.most_repeated <= report.slots and report.yielded_then_repeated == 0


def test_a_journal_is_one_file_that_only_its_owner_can_read(path):
    fill_and_die(path)
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {0o600}
    assert fill(path) == 0 and list(path.parent.iterdir()) == [path]


def test_an_empty_file_becomes_a_journal(path):
    path.touch(0o644)
    assert (fill(path), fill(path), stat.S_IMODE(path.stat().st_mode)) == (300, 0, 0o600)


def test_deleting_the_file_after_a_crash_starts_afresh(path):
    fill_and_die(path)
    path.unlink()
    assert (fill(path), fill(path)) == (300, 0)


@pytest.mark.parametrize("name", ["~/job.db", ":memory:", "50% of ü?mode=ro#.db", b"bytes.db"])
def test_a_path_is_only_a_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert (fill(name, 2), fill(name, 2)) == (2, 0)
    assert os.listdir(tmp_path) == [os.fsdecode(name).removeprefix("~/")]


@pytest.mark.parametrize("content", [b"x", b"id,text\n1,hello\n" * 500, b"SQLite format 3\0"], ids=len)
def test_a_file_that_is_no_database_is_refused(path, assert_refused, content):
    path.write_bytes(content)
    assert_refused(ValueError, "is not a journal")


@pytest.mark.parametrize("statement", ["CREATE TABLE results (a)", "PRAGMA journal_mode = WAL"])
def test_somebody_elses_database_is_refused(path, assert_refused, statement):
    change(path, statement)
    assert_refused(ValueError, "is not a journal")


def test_a_folder_is_refused_and_so_is_a_missing_one(tmp_path):
    with pytest.raises(ValueError, match="is not a journal"):
        fill(tmp_path)
    with pytest.raises(FileNotFoundError, match="a folder that exists"):
        fill(tmp_path / "missing" / "job.db")


def test_a_later_version_is_refused(path, assert_refused):
    fill(path)
    change(path, "PRAGMA user_version = 4")
    assert_refused(ValueError, "format version 4")


@pytest.mark.parametrize("make", [fill, fill_and_die])
def test_another_functions_journal_is_refused(path, assert_refused, make):
    make(path)
    assert_refused(ValueError, "function 'hex', not of 'oct'", fn=oct)
    assert fill(path) == 0


@pytest.mark.parametrize("keep", [-1, -4096, 5000, 200])
def test_a_file_that_was_cut_short_is_refused(path, assert_refused, keep):
    fill(path)
    path.write_bytes(path.read_bytes()[:keep])
    assert_refused(ValueError, "damaged or cut short")


def test_so_is_one_that_was_cut_short_after_a_crash(path, assert_refused):
    fill(path, 1000)
    fill_and_die(path, 1001)
    path.write_bytes(path.read_bytes()[:20_000])
    assert_refused(ValueError, "damaged or cut short")


def test_a_damaged_result_is_never_yielded(path):
    fill(path)
    path.write_bytes(path.read_bytes().replace(b'"0x12b"', b'"0x12c"'))
    with pytest.raises(ValueError, match="damaged"):
        fill(path)


def test_a_journal_in_use_is_refused_to_another_process(path):
    with TaskQueue(1) as queue, queue.stream(hex, range(300), journal=path) as first:
        next(first)
        assert "in use" in run_script(f"TaskQueue().stream(hex, [], journal={str(path)!r})").stderr
        assert len(list(first)) == 299
    assert fill(path) == 0


def test_leaving_the_loop_lets_go_of_the_file(make_queue, consume, path):
    consume(make_queue(), hex, range(300), lambda *_: True, journal=path, buffersize=5)
    assert 0 < fill(path) < 300


def test_a_forked_child_that_exits_leaves_the_parents_journal_alone(path):
    done = run_script(f"""
        for n, _ in TaskQueue(1).stream(hex, range(300), journal={str(path)!r}, ordered=True, buffersize=1):
            if n == 100:
                if os.fork() == 0:
                    sys.exit()
                os.wait()
            if n == 299:
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert done.returncode == -signal.SIGKILL and fill(path) == 0


@pytest.mark.parametrize("exists", [False, True])
def test_a_read_only_folder_is_refused(exists, tmp_path):
    with tempfile.TemporaryDirectory() as folder:  # Other users cannot enter pytest's own.
        path = Path(folder, "job.db")
        if exists:
            fill(path)
            path.chmod(0o666)
        before = contents(path.parent)
        path.parent.chmod(0o555)
        words = output_of(f"""
            # This imports all that a journal needs, as another user may not be able to read the sources.
            list(TaskQueue().stream(hex, [1], journal={str(tmp_path / "writable.db")!r}))
            if os.geteuid() == 0:  # Modes do not stop root.
                os.seteuid(65534)
            try:
                TaskQueue().stream(hex, [1], journal={str(path)!r})
            except PermissionError as error:
                print(error)
            os.seteuid(os.getuid())  # Coverage has a file to write.
        """)
        assert "folder" in words and contents(path.parent) == before


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_full_disk_stops_the_stream_and_loses_nothing_stored(path, room):
    yielded, calls, *error = output_of(f"""
        import logging, resource
        logging.disable()
        resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, resource.RLIM_INFINITY))
        queue, results = TaskQueue(1), []
        try:
            for _, task in queue.stream(hex, range(300), journal={str(path)!r}):
                results.append(task.result())
        except OSError as error:
            print(len(results), queue.stats().started, error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    """)
    assert yielded == calls and "full," in error and (int(calls) > 1) == bool(room)
    assert fill(path) == 300 - max(0, int(calls) - 1)  # Only the result that met the full disk is not stored.
