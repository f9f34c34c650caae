"""A task of a `service_queue` is never run again on a file or an iterator that it has used up."""

import asyncio
import gzip
import io
import mmap
import threading
from contextlib import suppress

import pytest

from taskqueue import Retry, TaskFailed, current, http_queue, service_queue
from taskqueue.testing import VirtualClock
from tests.support.scripts import output_of


class Gone(Exception):
    pass


def insert_after_one_failure(rows):
    read = []

    def insert(rows):
        read.append(list(rows))
        if len(read) == 1:
            raise Gone

    with service_queue(down=Exception, retry=Retry(3)) as queue:
        return queue.add(insert, rows).exception(), read


@pytest.mark.parametrize("open_file", [open, gzip.open])
def test_a_file_among_the_arguments_is_rewound(tmp_path, open_file):
    with open_file(tmp_path / "rows", "wt") as file:
        file.write("row")
    with open_file(tmp_path / "rows", "rt") as file:
        assert insert_after_one_failure(file) == (None, [["row"], ["row"]])


def test_so_are_bytes_that_are_passed_as_a_file():
    assert insert_after_one_failure(io.BytesIO(b"row")) == (None, [[b"row"], [b"row"]])


def test_a_closed_over_file_that_has_been_read_bars_the_retry():
    file = io.BytesIO(b"row")
    read = []

    def upload():
        read.append(file.read())
        raise Gone

    with service_queue(down=Gone, retry=Retry(3)) as queue:
        assert "can be read only once" in str(queue.add(upload).exception())
    assert read == [b"row"]


def test_so_is_text():
    assert insert_after_one_failure(io.StringIO("row")) == (None, [["row"], ["row"]])


@pytest.mark.parametrize("is_field", [False, True])
@pytest.mark.parametrize("size", [2, 4], ids=["read in part", "read to its end"])
def test_a_file_in_which_another_task_has_sought_its_part_is_not_moved_and_bars_the_retry(is_field, size):
    clock = VirtualClock()
    file = io.BytesIO(b"AABB")
    source = {"file": file} if is_field else file

    def file_in(source):
        return source["file"] if is_field else source

    async def refused(source):
        file_in(source).read(size)
        await asyncio.sleep(1)
        raise Gone

    async def second_part(source):
        file_in(source).seek(2)
        await asyncio.sleep(60)
        return file_in(source).read(2)

    async def main():
        async with service_queue(2, down=Gone, rate=None, clock=clock) as queue:
            tasks = queue.add(refused, source), queue.add(second_part, source)
            return await asyncio.gather(*tasks, return_exceptions=True)

    error, part = clock.run(main())
    assert "others may be using" in str(error)
    assert part == b"BB"


def test_a_file_that_an_idle_task_has_too_is_never_sent_empty():
    clock = VirtualClock()
    file = io.BytesIO(b"row")
    bodies = []

    async def hold(file):
        await asyncio.sleep(60)

    async def upload(file):
        bodies.append(file.read())
        raise Gone

    async def main():
        async with service_queue(2, down=Gone, rate=None, clock=clock) as queue:
            queue.add(hold, file)
            with pytest.raises(TaskFailed, match="others may be using"):
                await queue.add(upload, file)

    clock.run(main())
    assert bodies == [b"row"]


def test_a_file_from_which_later_tasks_have_read_on_is_not_rewound():
    clock = VirtualClock()
    file = io.BytesIO(b"abc")

    async def send_next(file):
        row = file.read(1)
        if row == b"a":
            raise Gone
        return row

    async def main():
        async with service_queue(1, down=Gone, rate=None, clock=clock) as queue:
            tasks = [queue.add(send_next, file) for _ in range(3)]
            return await asyncio.gather(*tasks, return_exceptions=True)

    error, *rows = clock.run(main())
    assert "others may be using" in str(error)
    assert rows == [b"b", b"c"]


def test_a_file_from_which_another_task_has_read_through_its_closure_is_not_rewound():
    clock = VirtualClock()
    file = io.BytesIO(b"abc")

    async def refused(file):
        file.read(1)
        await asyncio.sleep(1)
        raise Gone

    async def send_next():
        return file.read(1)

    async def main():
        async with service_queue(2, down=Gone, rate=None, clock=clock) as queue:
            return await asyncio.gather(
                queue.add(refused, file), queue.add(send_next), return_exceptions=True
            )

    error, row = clock.run(main())
    assert "others may be using" in str(error)
    assert (row, file.read()) == (b"b", b"c")


def test_a_rewind_that_blocks_holds_up_no_task_with_another_file():
    is_seeking = threading.Event()
    may_go_on = threading.Event()

    class Remote(io.BytesIO):
        def seek(self, position):
            is_seeking.set()
            may_go_on.wait()
            return super().seek(position)

    def upload(file):
        body = file.read()
        if not is_seeking.is_set():
            raise Gone
        return body

    with service_queue(2, down=Gone, rate=None) as queue:
        try:
            slow = queue.add(upload, Remote(b"far"))
            is_seeking.wait()
            assert queue.add(upload, io.BytesIO(b"near")).result(30) == b"near"
        finally:
            may_go_on.set()
        assert slow.result() == b"far"


def test_a_mapped_file_in_a_field_is_never_sent_empty():
    clock = VirtualClock()
    bodies = []

    async def upload(item):
        bodies.append(item[1].read())
        if len(bodies) == 1:
            raise Gone

    async def main(file):
        async with service_queue(down=Gone, clock=clock) as queue:
            with suppress(TaskFailed):  # Before Python 3.13 it does not say that it can seek.
                await queue.add(upload, ("name", file))

    with mmap.mmap(-1, 3) as file:
        clock.run(main(file))
    assert set(bodies) == {bytes(3)}


def test_a_spent_iterator_bars_the_retry_for_an_error_of_a_nested_call():
    clock = VirtualClock()
    inner = service_queue(down=Gone, retry=0, clock=clock)

    @inner.wrap
    async def insert(row):
        raise Gone

    async def insert_next(rows):
        await insert(next(rows))

    async def main():
        async with inner, service_queue(retry=Retry(1, on=Gone), clock=clock) as queue:
            with pytest.raises(TaskFailed, match="can be read only once"):
                await queue.add(insert_next, iter([1, 2]))

    clock.run(main())


@pytest.mark.parametrize("make", [service_queue, http_queue])
def test_a_spent_iterator_bars_the_retry_for_a_value_that_is_a_failure(make):
    with make(retry=Retry(1, on=lambda failure: True), is_failure=lambda row: row == 1) as queue:
        error = queue.add(next, iter([1, 2])).exception()
    assert "can be read only once" in str(error)
    assert error.value == 1


def test_a_file_that_an_earlier_task_had_is_rewound():
    file = io.BytesIO(b"row")
    with service_queue() as queue:
        failed = queue.add(int, file)
        assert isinstance(failed.exception(), TypeError)
    assert insert_after_one_failure(file) == (None, [[b"row"], [b"row"]])


@pytest.mark.parametrize("is_waited_for", [True, False], ids=["nested", "handed on"])
def test_a_file_that_a_task_gives_to_another_is_rewound(is_waited_for):
    clock = VirtualClock()
    queue = service_queue(down=Gone, clock=clock)

    async def upload(file):
        body = file.read()
        if current().attempt == 1:
            raise Gone
        return body

    async def check_and_upload(file):
        task = queue.add(upload, file)
        await (task if is_waited_for else asyncio.sleep(0.01))
        return [task]

    async def main():
        async with queue:
            [task] = await queue.add(check_and_upload, io.BytesIO(b"row"))
            return await task

    assert clock.run(main()) == b"row"


def test_a_log_that_a_task_is_given_is_not_written_over():
    clock = VirtualClock()
    log = io.StringIO()

    async def insert(log):
        log.write("task, ")
        await asyncio.sleep(2)
        raise Gone

    async def main():
        async with service_queue(down=Gone, clock=clock) as queue:
            task = queue.add(insert, log)
            await asyncio.sleep(1)
            log.write("program")
            with pytest.raises(TaskFailed, match="others may be using"):
                await task

    clock.run(main())
    assert log.getvalue() == "task, program"


def test_an_iterator_that_is_spent_bars_the_retry():
    error, read = insert_after_one_failure(zip("a", "b", strict=True))
    assert "can be read only once" in str(error)
    assert (type(error.__cause__), read) == (Gone, [[("a", "b")]])


@pytest.mark.parametrize("batch", [None, 2])
@pytest.mark.parametrize("has_header_file", [False, True])
def test_a_buffer_that_a_task_fills_in_one_attempt_is_rewound_after_a_later_one(has_header_file, batch):
    record = {"header": io.BytesIO(b"header") if has_header_file else b"header", "body": io.BytesIO()}
    sent = []

    def upload(_record_or_batch):
        body = record["body"]
        if not body.getvalue():
            body.write(b"row")
            body.seek(0)
            raise Gone
        sent.append(body.read())
        if len(sent) == 1:
            raise Gone
        return ["stored"]

    with service_queue(down=Gone, rate=None, retry=Retry(3)) as queue:
        [(_, task)] = queue.stream(upload, [record], batch=batch)
    assert task.exception() is None
    assert sent == [b"row", b"row"]


def test_a_file_is_still_rewound_once_its_task_has_put_a_reader_in_its_place():
    sent = []

    def upload(record):
        if current().attempt == 1:
            record["file"] = ("rows.csv", record["file"])
        _, file = record["file"]
        record["lines"] = (line.upper() for line in file)
        sent.append(list(record["lines"]))
        if len(sent) < 3:
            raise Gone

    with service_queue(down=Gone, rate=None, retry=Retry(3)) as queue:
        queue.add(upload, {"file": io.BytesIO(b"row")}).result()
    assert sent == [[b"ROW"]] * 3


def test_a_child_that_is_forked_during_a_rewind_can_use_that_file():
    program = """
        import io

        is_seeking = threading.Event()
        may_go_on = threading.Event()

        class Remote(io.BytesIO):
            def seek(self, position):
                is_seeking.set()
                may_go_on.wait()
                return super().seek(position)

        def upload(file):
            file.read()
            if not is_seeking.is_set():
                raise ConnectionRefusedError

        async def look_at(file):
            return file.getvalue().decode()

        async def in_child():
            async with service_queue() as queue:
                print(await queue.add_async(look_at, file))

        file = Remote(b"row")
        with service_queue() as queue:
            queue.add(upload, file)
            is_seeking.wait()
            if (child := os.fork()) == 0:
                signal.alarm(30)
                asyncio.run(in_child())
                os._exit(0)
            os.waitpid(child, 0)
            may_go_on.set()
    """
    assert output_of(program) == ["row"]
