"""What can become of the file."""

import asyncio
import stat
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from taskqueue import Rate
from taskqueue.local import SharedRate, SharedRateError
from taskqueue.local._file import store_in
from tests.support.scripts import output_of, run_script
from tests.support.tasks import PATIENCE

from .helpers import stays_waiting

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


@pytest.fixture
def use(shared, make_queue):
    def use():
        with make_queue(rate=shared("100/s")) as queue:
            return queue.add(int).result(PATIENCE)

    return use


@pytest.fixture
def machine(monkeypatch):
    """The clocks that the file goes by. They stand still until they are set."""
    clocks = SimpleNamespace(uptime=5000.0, date=2e9)
    fake = SimpleNamespace(monotonic=lambda: clocks.uptime, time=lambda: clocks.date)
    monkeypatch.setattr("taskqueue.local._tables.time", fake)
    return clocks


def asking(process):
    """For the only slot of a cap."""
    ask = {"id": process, "bell": process, "count": 1, "term": 9, "running": 0, "wanted": 1, "priority": "0"}
    return ask | {"has_started": False, "was_cut_off": False, "known_at": 0}


def is_granted(store, process, **changes):
    ask = asking(process) | changes
    connection = store_in(store.path).connect()
    _, granted = connection.run("concurrency", ["cap"], ask)
    connection.close()
    return granted == 1


@pytest.mark.parametrize("damage", ["pages", "state", "table"])
def test_a_damaged_file_is_a_clear_error(store, use, damage):
    use()
    if damage == "pages":
        whole = store.path.read_bytes()
        store.path.write_bytes(whole[:4096].ljust(len(whole), b"\xff"))
    else:
        store.query("UPDATE counts SET state = '{'" if damage == "state" else "DROP TABLE log")
    with pytest.raises(SharedRateError, match=r"limits\.db.* is damaged.*delete it"):
        use()


@pytest.mark.parametrize("content", [b"Dear diary\n" * 500, b"\n", None], ids=["text", "a byte", "database"])
def test_a_file_that_is_not_ours_is_left_as_it_was(store, use, content):
    if content:
        store.path.write_bytes(content)
    else:
        store.query("CREATE TABLE customers (name)")
    before = store.path.read_bytes()
    with pytest.raises(SharedRateError, match="not a file of shared limits"):
        use()
    assert store.path.read_bytes() == before
    assert list(store.path.parent.iterdir()) == [store.path]


def test_a_file_from_a_later_version_is_a_clear_error(store, use):
    use()
    store.query("PRAGMA user_version = 2")
    with pytest.raises(SharedRateError, match="format version 2"):
        use()


def test_a_path_that_cannot_be_written_is_a_clear_error(tmp_path, make_queue):
    for path in (tmp_path, tmp_path / "missing" / "limits.db"):
        with pytest.raises(SharedRateError, match="cannot be opened"):
            make_queue(rate=SharedRate("5/s", name="api", path=path)).add(int).result(PATIENCE)


@posix_only
def test_a_full_disk_holds_the_work_and_loses_none(store):
    done = run_script(f"""
        import logging, resource
        noticed = threading.Event()
        logging.getLogger("taskqueue").addFilter(lambda record: noticed.set() or True)
        queue = TaskQueue(rate={store.source("SharedRate", "100/s")})
        queue.add(int).result()
        room = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, room[1]))
        tasks = [queue.add(str, number) for number in range(3)]
        noticed.wait()
        print(queue.size)
        resource.setrlimit(resource.RLIMIT_FSIZE, room)
        print(*(task.result() for task in tasks))
    """)
    assert done.stdout.split() == ["3", "0", "1", "2"], done.stderr
    assert "nothing starts" in done.stderr and "is back" in done.stderr


def test_a_wait_for_the_files_lock_blocks_neither_the_queue_nor_a_loop(store, shared, make_queue):
    async def main():
        await queue.add_async(int)
        with store.locked():
            future = queue.add_async(str, "after")
            await asyncio.sleep(0.1)
            assert queue.stats().waiting == 1
        return await future

    queue = make_queue(rate=shared("100/s"))
    assert asyncio.run(main()) == "after"


@posix_only
def test_only_this_user_can_open_the_default_folder(tmp_path, make_queue, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    make_queue(rate=SharedRate("5/s", name="api")).add(int).result(PATIENCE)
    folder = tmp_path / ".taskqueue"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}


def test_a_count_survives_a_restart_with_no_redis_package(store, shared, make_queue):
    assert output_of(f"""
        sys.modules["redis"] = None
        print(TaskQueue(rate={store.source("SharedRate", "1/hour")}).add(int).result())
    """) == ["0"]
    assert stays_waiting(make_queue(rate=shared(Rate(1, 3600))).add(int))


@pytest.mark.parametrize(("uptime", "date_change"), [(1e9, 0), (0, 0), (1e9, 1e8)])
def test_a_reboot_never_stalls_a_rate(store, use, uptime, date_change):
    use()
    # As if it had been written at that uptime, and perhaps before the date was set back.
    store.query(
        "UPDATE clock SET offset = offset + steady - ?, steady = ?, wall = wall + ?",
        uptime,
        uptime,
        date_change,
    )
    assert use() == 0


def test_a_reboot_frees_the_slots_that_were_held(store, machine):
    assert is_granted(store, "before")
    machine.uptime = 20
    machine.date += 30
    assert is_granted(store, "after")


def test_a_process_that_was_frozen_with_the_lock_takes_no_slot_from_those_it_shut_out(store, machine):
    assert is_granted(store, "running")
    machine.uptime += 30
    machine.date += 30
    assert not is_granted(store, "thawed", known_at=machine.date - 30)
    machine.uptime += 1.5
    assert not is_granted(store, "thawed", known_at=machine.date)
    machine.uptime += 1.5
    assert is_granted(store, "thawed", known_at=machine.date)


@posix_only
@pytest.mark.parametrize("deleted", ["limits.db", "limits.db*"])
def test_those_who_use_a_file_that_is_deleted_meet_in_the_new_one(store, deleted):
    ask = asking("old")
    with closing(store_in(store.path).connect()) as old:
        old.run("concurrency", ["other"], ask)
        for file in store.path.parent.glob(deleted):
            file.unlink()
        assert is_granted(store, "new")
        assert old.run("concurrency", ["cap"], ask)[1] == 0


def test_the_log_stays_short(store):
    ask = asking("a")
    with closing(store_in(store.path).connect()) as connection:
        for _ in range(3000):
            connection.run("concurrency", ["cap"], ask)
        assert store.path.with_name("limits.db-wal").stat().st_size < 4_000_000
