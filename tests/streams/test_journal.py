"""What a journal stores, and what a second run makes of it."""

import asyncio
import collections
import functools
import json
import pickle
import shutil
import sqlite3
import threading
from contextlib import closing
from datetime import date, datetime, timedelta, tzinfo
from pathlib import Path
from zoneinfo import ZoneInfo, available_timezones

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskqueue import Backoff, Retry, TaskQueue, current, http_queue
from taskqueue._streams.journal import copies
from tests.streams.plain_values import VALUES, shape
from tests.support.scripts import output_of
from tests.support.tasks import Boom, Coroutines

KEEP = {"if_changed": "keep"}  # These tests tell a stored result from a new one by changing the function.


class Row:
    def __init__(self, number):
        self.number = number


class Work:
    """A function for a stream that notes its calls."""

    def __init__(self, answer=lambda item: item):
        self.calls, self._answer = [], answer

    def __call__(self, item):
        self.calls.append(item)
        return self._answer(item)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.db"


@pytest.fixture
def run(make_queue, consume, path):
    """Runs a journalled stream. What it yields is in `run.seen`, even if it raises."""

    def run(fn, items, queue=None, **how):
        def each(item, task):
            run.seen.append((item, task.exception() or task.result()))

        run.seen = []
        consume(queue or make_queue(1), fn, items, each, **{"journal": path, "ordered": True, **KEEP, **how})
        return [result for _, result in run.seen]

    return run


def test_a_second_run_calls_only_what_did_not_succeed(run):
    first, second = Work(lambda n: 6 // n), Work(lambda n: "again")
    run(first, [3, 0, 1])
    assert run(second, [3, 0, 1]) == [2, "again", 6] and second.calls == [0]


@pytest.mark.parametrize("ordered", [False, True])
def test_the_input_may_be_reordered_cut_and_extended(run, make_queue, ordered):
    run(Work(lambda n: -n), range(500))
    work, items = Work(lambda n: -n), range(700, 100, -1)
    run(work, items, make_queue(4, max_size=3), ordered=ordered)
    assert sorted(work.calls) == list(range(500, 701))
    assert (run.seen if ordered else sorted(run.seen, reverse=True)) == [(n, -n) for n in items]


def test_the_third_copy_matches_the_third(run):
    answers = iter([1, 0, 3])
    run(Work(lambda _: 3 // next(answers)), "aaa")
    assert run(Work(lambda _: "new"), "aaaa") == [3, "new", 1, "new"]


@pytest.mark.parametrize("bits", [8, copies._FILTER_BITS], ids=["a full filter", "an empty filter"])
def test_copies_are_counted_however_far_apart(make_queue, path, monkeypatch, bits):
    def results(work):
        return [
            task.result() for _, task in make_queue(1).stream(work, items, journal=path, ordered=True, **KEEP)
        ]

    monkeypatch.setattr(copies, "_FILTER_BITS", bits)
    items, numbers = [*range(600), 599, 0, 300, 0], iter(range(999))
    assert results(Work(lambda _: next(numbers))) == results(Work(lambda _: "new")) == list(range(604))


def test_an_item_is_known_by_its_content_before_the_call(run):
    run(Work(lambda row: row.pop("a")), [{"a": 1, "b": {"x", "y"}}])
    assert run(Work(lambda _: "new"), [{"b": {"y", "x"}, "a": 1}, {"b": {"x", "y"}}]) == [1, "new"]


def test_an_item_is_known_in_a_process_that_hashes_differently(path, monkeypatch):
    for seed in "123":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        assert output_of(f"""
            import logging; logging.disable()
            items = [set("abcdefgh"), {{frozenset(word): 1 for word in {{"ab", "cd", "ef"}}}}]
            for _, task in TaskQueue().stream(lambda _: {seed}, items, journal={str(path)!r}, **{KEEP}):
                print(task.result())
        """) == ["1", "1"]


def test_a_result_is_stored_before_the_consumer_can_change_it(make_queue, consume, run, path):
    consume(make_queue(), Work(lambda _: [1]), "a", lambda _, task: task.result().clear(), journal=path)
    assert run(Work(), "a") == [[1]]


def test_plain_data_comes_back_the_same_and_no_two_kinds_are_confused(run):
    run(Work(), VALUES)
    results = run(work := Work(), VALUES[::-1])
    assert shape(results) == shape(VALUES[::-1]) and work.calls == []


def test_long_lists_of_floats_come_back_the_same(run):
    vector = [-0.0, float("nan"), float("inf"), 5e-324, *(1 / number for number in range(1, 100))]
    values = [vector, {"embedding": vector}, [vector, vector], tuple(vector), [*vector, 1], [*vector, None]]
    run(Work(), values)
    results = run(work := Work(), values)
    assert shape(results) == shape(values)
    assert work.calls == []


def test_an_embedding_takes_less_room_than_its_decimal_numbers(run, path):
    vector = [1 / number for number in range(1, 1537)]
    run(Work(lambda _: vector), range(100))
    assert path.stat().st_size < 0.6 * 100 * len(json.dumps(vector))


def test_a_journal_of_version_1_is_read(run, path):
    """Never make this file again: it stands for the journals that users have."""
    shutil.copy(Path(__file__).with_name("journal_v1.db"), path)
    work = Work(lambda _: "new")
    assert shape(run(work, VALUES)) == shape(VALUES)
    assert run(work, ["twice", "twice", "twice"]) == ["first", "second", "new"]
    assert run(work, ["as text"], codec=json) == [{"a": [1]}]
    assert run(work, ["as bytes"], codec=pickle) == [range(3)]


_HASHABLE = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.binary(), st.fractions(), st.dates()),
    *(st.decimals(allow_nan=False), st.datetimes(), st.times(), st.timedeltas(), st.complex_numbers()),
    *(st.text(st.characters()), st.sampled_from(["$dict", "$int", "$"])),
)
_PLAIN = st.recursive(
    _HASHABLE | st.sets(_HASHABLE, max_size=3),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(_HASHABLE, inner),
    max_leaves=8,
)


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.lists(_PLAIN, min_size=4, max_size=8))
def test_any_plain_data_comes_back_the_same(tmp_path_factory, values):
    path, again = tmp_path_factory.mktemp("any") / "job.db", Work()
    with TaskQueue() as queue:
        list(queue.stream(Work(), values, journal=path))
        results = [task.result() for _, task in queue.stream(again, values, journal=path, ordered=True)]
    assert shape(results) == shape(values) and again.calls == []


def test_a_time_keeps_its_zone_or_at_least_its_instant(run):
    class Custom(tzinfo):
        def utcoffset(self, _):
            return timedelta(hours=-3)

    zones = [Custom(), *map(ZoneInfo, available_timezones() & {"Europe/Paris"})]
    moments = [datetime(2024, 7, 1, tzinfo=zone) for zone in zones]
    run(Work(lambda _: moments), "a")
    [stored] = run(Work(), "a")
    assert stored == moments and [moment.tzinfo for moment in stored[1:]] == zones[1:]


def test_reuse_is_logged_once_with_the_journals_date(run, caplog, path):
    caplog.set_level("INFO", "taskqueue")
    run(Work(), "ab")
    run(Work(), "c")
    assert "reusing" not in caplog.text
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE about SET value = '2020-06-15T12:00:00+00:00' WHERE name = 'created'")
    run(Work(), "abc")
    [line] = [message for message in caplog.messages if "reusing" in message]
    assert "2020-06-1" in line and str(path) in line


def test_a_stored_result_costs_no_start(run, make_queue):
    run(Work(), "abc")
    (queue := make_queue(rate="1/h")).pause()
    assert run(Work(), "abc", queue) == ["a", "b", "c"] and queue.stats().started == 0


def test_an_item_that_is_not_plain_needs_an_id(run):
    with pytest.raises(TypeError, match=r"the item has an object of type Row.*id="):
        run(work := Work(), [1, [Row(2)], 3])
    assert work.calls == [1] and run.seen == [(1, 1)]
    with pytest.raises(TypeError, match="id= returned an object of type Row"):
        run(Work(), [2], id=Row)
    run(Work(lambda row: row.number), [Row(2)], id=lambda row: row.number)
    assert run(Work(lambda _: "new"), [Row(3), Row(2)], id=lambda row: row.number) == ["new", 2]


def _contains_itself():
    (cycle := []).append(cycle)
    return cycle


class Day(date):
    pass


@pytest.mark.parametrize(
    "odd",
    [
        *(Row(1), {"a": [Row(1)]}, collections.OrderedDict(), Day(2024, 1, 1), _contains_itself()),
    ],
    ids=lambda odd: type(odd).__name__,
)
def test_a_result_that_is_not_plain_is_yielded_and_then_stops_the_stream(run, odd):
    work = Work(lambda n: odd if n == 1 else n)
    with pytest.raises(TypeError, match=r"return plain data.*codec=pickle"):
        run(work, range(50))
    assert work.calls == [0, 1] and len(run.seen) == 2 and run.seen[1][1] is odd


@pytest.mark.parametrize(("codec", "value"), [(pickle, range(3)), (json, {"a": [1]})])
def test_a_codec_may_be_added_to_a_journal_of_plain_results(run, codec, value):
    run(Work(), "a")
    run(Work(lambda _: value), "ab", codec=codec)
    assert run(work := Work(), "ab", codec=codec) == ["a", value] and work.calls == []


class Trap:
    sprung = False

    def __reduce__(self):
        return setattr, (Trap, "sprung", True)


def test_nothing_is_unpickled_unless_the_caller_passes_pickle(run):
    run(Work(lambda _: Trap()), "a", codec=pickle)
    with pytest.raises(ValueError, match="pass the same codec="):
        run(Work(), "a")
    with pytest.raises(ValueError, match="cannot be read back"):
        run(Work(), "a", codec=json)
    assert not Trap.sprung


def test_a_codec_that_fails_stops_the_stream_but_loses_no_result(run):
    with pytest.raises(TypeError, match=r"codec\.dumps raised"):
        run(Work(lambda _: threading.Lock()), "ab", codec=pickle)
    assert [item for item, _ in run.seen] == ["a"]

    class Broken:
        dumps = loads = staticmethod(len)

    with pytest.raises(TypeError, match="must return bytes or text, not int"):
        run(Work(), "a", codec=Broken)


def test_only_the_attempt_that_succeeds_is_stored(run, make_queue):
    def flaky(_):
        if current().attempt == 1:
            raise Boom
        return current().attempt

    run(Work(flaky), "a", make_queue(retry=Retry(1, backoff=Backoff.fixed(0))))
    assert run(Work(), "a") == [2]


def test_a_returned_refusal_is_not_stored(run):
    httpx = pytest.importorskip("httpx")
    refusal = httpx.Response(429, request=httpx.Request("GET", "http://localhost/"))
    with http_queue(retry=0) as queue:
        run(Work(lambda _: refusal), "a", queue, codec=pickle)
    assert run(Work(), "a", codec=pickle) == ["a"]


def test_results_that_were_never_yielded_are_stored_too(make_queue, run, path):
    def items():
        """A stream reads on only while it has nothing to yield."""
        queue.pause()
        yield from "abcd"
        queue.resume()

    queue, last = make_queue(1), Coroutines().hold()
    with queue.stream(Work(lambda item: last() if item == "d" else item), items(), journal=path) as results:
        next(results)
        last.wait()
    assert run(Work(lambda _: "new"), "abcd") == ["a", "b", "c", "new"]


def test_a_partial_or_a_wrapper_has_its_functions_name(run):
    def label(item, suffix=""):
        return item + suffix

    run(functools.partial(label, suffix="!"), "a")
    assert run(functools.lru_cache(label), "a") == ["a!"]


def test_no_event_loop_touches_the_file(make_queue, path, monkeypatch):
    on_a_loop, connect = [], sqlite3.connect

    def watched(*args, **kwargs):
        db = connect(*args, **kwargs)
        db.set_trace_callback(lambda _: on_a_loop.append(asyncio._get_running_loop() is not None))
        return db

    async def echo(item):
        return item

    async def main():
        return [item async for item, _ in make_queue().stream_async(echo, "abc", journal=path)]

    monkeypatch.setattr(sqlite3, "connect", watched)
    list(make_queue().stream(echo, "a", journal=path))
    assert len(asyncio.run(main())) == 3 and set(on_a_loop) == {False}


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"journal": True}, "path of a file"),
        ({"journal": ""}, "path of a file"),
        ({"journal": "job.db", "id": "number"}, "id must be a plain function"),
        ({"journal": "job.db", "codec": "pickle"}, "dumps and loads"),
        ({"id": str}, "only with journal="),
        ({"codec": pickle}, "only with journal="),
    ],
)
@pytest.mark.parametrize("method", ["stream", "stream_async"])
def test_bad_arguments_are_refused_before_a_file_is_made(
    make_queue, tmp_path, monkeypatch, method, how, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TypeError, match=message):
        getattr(make_queue(), method)(abs, [1], **how)
    assert list(tmp_path.iterdir()) == []
