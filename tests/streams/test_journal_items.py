"""Items and results that a journal could get wrong, and reading a journal with `Journal`."""

import asyncio
import json
import os
import pickle
from dataclasses import dataclass
from functools import cached_property

import pytest

from taskqueue import Journal, TaskQueue


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.db"


def run(path, fn, items, **options):
    with TaskQueue(1) as queue:
        return [task for _, task in queue.stream(fn, items, journal=path, ordered=True, **options)]


def reused(tasks):
    return [task.reused for task in tasks]


def test_a_task_says_whether_its_result_came_from_the_file(path):
    assert (reused(run(path, str, "a")), reused(run(path, str, "ab"))) == ([False], [True, False])


def test_a_path_is_made_again_if_its_file_is_not_as_its_task_left_it(path, tmp_path):
    def tidy(file):
        file.write_text(file.read_text().strip())

    edited, copied, deleted, untouched = files = [tmp_path / name for name in "abcd"]
    for file in files:
        file.write_text(" text ")
    run(path, tidy, files)
    edited.write_text("edit")
    os.utime(copied, (0, 0))
    deleted.unlink()
    assert reused(run(path, tidy, files)) == [False, True, True, True]
    assert reused(run(path, tidy, [edited, untouched])) == [True, True]


def test_a_path_that_the_loop_writes_its_result_to_is_paid_for_once(path, tmp_path):
    output = tmp_path / "answer.txt"
    for is_reused in (False, True, True):
        [task] = run(path, str, [output])
        output.write_text(task.result())
        assert task.reused == is_reused


class Opaque:
    def __init__(self, id, text):
        self.id = id
        self.text = text


@pytest.mark.parametrize("make", [lambda *fields: fields, Opaque])
def test_two_items_that_differ_cannot_share_an_id(path, make):
    def id_of(item):
        return item[0] if isinstance(item, tuple) else item.id

    assert len(run(path, bool, [make(1, "a"), make(1, "a")], id=id_of)) == 2
    with pytest.raises(ValueError, match="same id to two items that differ"):
        run(path, bool, [make(1, "b"), make(1, "a")], id=id_of)


def test_an_async_stream_yields_the_items_before_one_whose_id_is_taken(path):
    yielded = []

    async def main():
        async with TaskQueue(2) as queue:
            async for item, _ in queue.stream_async(len, ["a1", "b1", "a2"], journal=path, id=max):
                yielded.append(item)

    with pytest.raises(ValueError, match="same id to two items that differ"):
        asyncio.run(main())
    assert sorted(yielded) == ["a1", "b1"]


class Text(str):
    pass


def test_a_subclass_of_text_is_stored_as_text(path):
    run(path, Text, "a")
    (task,) = run(path, Text, "a")
    assert (task.reused, task.result(), type(task.result())) == (True, "a", str)


@dataclass
class Label:
    text: str

    def __post_init__(self):
        self.size = len(self.text)

    @cached_property
    def letters(self):
        return iter(self.text)


def label_of(text):
    label = Label(text)
    assert label.letters
    return label


def test_what_a_dataclass_sets_on_itself_is_stored(path):
    run(path, label_of, ["abc"])
    (task,) = run(path, label_of, ["abc"])
    assert (task.reused, vars(task.result())) == (True, {"text": "abc", "size": 3})


@pytest.mark.parametrize("package", ["pandas", "polars"])
def test_a_whole_frame_is_refused_as_the_items(package):
    frame = pytest.importorskip(package).DataFrame({"text": ["a"]})
    with TaskQueue() as queue, pytest.raises(TypeError, match=r'frame\["text"\]'):
        queue.stream(str, frame)


def test_a_job_in_several_parts_is_not_warned_of(path, logged):
    with TaskQueue(4) as queue:
        for start in (0, 200, 400):
            list(queue.stream(str, range(start, start + 200), journal=path))
    assert logged() == []


# Journal


def test_a_journal_is_read_with_no_function(path):
    run(path, label_of, ["one", "three"])
    journal = Journal(path)
    assert (len(journal), journal.get("one"), journal.get("two"), journal.get("two", 0)) == (
        2,
        Label("one"),
        None,
        0,
    )


def test_its_items_may_be_of_the_functions_own_classes(path):
    def size_of(label):
        return label.size

    run(path, size_of, [Label("one")])
    assert Journal(path).get(Label("one")) == 3


def test_it_gives_the_results_of_the_latest_function(path):
    run(path, str.upper, "ab")
    run(path, str.title, ["a", "cd"], if_changed="redo")
    assert [Journal(path).get(item) for item in ("b", "cd")] == [None, "Cd"]


def test_what_is_forgotten_is_made_again(path):
    rows = [{"id": 1}, {"id": 2}, {"id": 2}]
    run(path, json.dumps, rows, id=lambda row: row["id"])
    journal = Journal(path)
    journal.forget(id for id in (2, 3) if journal.get(id))
    assert len(journal) == 1
    assert reused(run(path, json.dumps, rows, id=lambda row: row["id"])) == [True, False, False]


def test_it_can_be_used_inside_the_loop(path):
    with TaskQueue(1) as queue:
        for item, task in queue.stream(str.upper, "abc", journal=path):
            assert Journal(path).get(item) == task.result()
            Journal(path).forget(["b"] if item == "b" else [])
    assert len(Journal(path)) == 2


def test_it_takes_the_streams_codec(path):
    run(path, range, [3], codec=pickle)
    assert Journal(path, codec=pickle).get(3) == range(3)
    with pytest.raises(ValueError, match="codec"):
        Journal(path).get(3)


def test_its_mistakes_are_named(path):
    with pytest.raises(FileNotFoundError, match="no journal"):
        Journal(path)
    assert not path.exists()
    run(path, str, "a")
    with pytest.raises(TypeError, match="put a single one in a list"):
        Journal(path).forget("abc")
    with pytest.raises(TypeError, match="an object of type object"):
        Journal(path).get(object())


@pytest.mark.parametrize("index", [None, [5, 9], [[1, 2], [3, 4]]])
@pytest.mark.parametrize("columns", [["price"], ["id", "price", "text"]])
def test_a_row_by_position_finds_the_equal_one_from_a_loop_over_its_table(path, index, columns):
    table = {"id": [1, 2], "price": [0.5, 2.0], "text": ["a", "b"]}
    frame = pytest.importorskip("pandas").DataFrame(table, index, columns)
    run(path, lambda row: float(row["price"]), [row for _, row in frame.iterrows()])
    Journal(path).forget([frame.iloc[0]])
    assert (len(Journal(path)), Journal(path).get(frame.loc[frame.index[1]])) == (1, 2.0)


def test_a_number_of_numpy_finds_the_equal_one_of_python(path):
    numbers = pytest.importorskip("numpy").arange(3)
    run(path, str, range(3))
    Journal(path).forget(numbers[:2])
    assert (len(Journal(path)), Journal(path).get(numbers[2])) == (1, "2")
