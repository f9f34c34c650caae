"""`stream(fn, items, batch=...)`: many items to a call, and one outcome for each."""

import asyncio
import io
import random
import sqlite3
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from types import SimpleNamespace

import pytest

from taskqueue import (
    Backoff,
    BudgetSpent,
    GaveUp,
    QueueClosed,
    Rate,
    Retry,
    TaskQueue,
    current,
    http_queue,
    service_queue,
)
from taskqueue.testing import VirtualClock
from tests.http.fakes import Response
from tests.support.tasks import PATIENCE, Threads


class Rejected(Exception):
    def __init__(self, status, body=b""):
        self.response = Response(status, method="POST", _content=body)


class Reply:
    """As with a pydantic model, a loop over it gives its fields."""

    def __iter__(self):
        return iter([("data", []), ("model", "small")])


class Busy(Exception):
    pass


@pytest.fixture
def outcomes(consume):
    """Gives each item with its result or error, in the order of yielding."""

    def outcomes(queue, fn, items, **how):
        pairs = []
        consume(
            queue,
            fn,
            items,
            lambda item, task: pairs.append((item, task.exception() or task.result())),
            **how,
        )
        return pairs

    return outcomes


def doubling(calls, reject=lambda batch: None):
    def double(batch):
        calls.append(batch)
        reject(batch)
        return [2 * item for item in batch]

    return double


def test_each_item_gets_its_own_result(outcomes):
    calls = []
    with TaskQueue(2) as queue:
        assert outcomes(queue, doubling(calls), range(25), batch=10, ordered=True) == [
            (n, 2 * n) for n in range(25)
        ]
    assert sorted(map(len, calls)) == [5, 10, 10]


@pytest.mark.parametrize(
    ("returned", "results"), [(None, [None, None]), ((1, 2), [1, 2]), (range(2), [0, 1])]
)
def test_what_may_be_returned(outcomes, returned, results):
    with TaskQueue(1) as queue:
        assert [result for _, result in outcomes(queue, lambda _: returned, "ab", batch=5)] == results


@pytest.mark.parametrize("returned", [[1], [1, 2, 3], "xy", {"a": 1, "b": 2}, 2, Reply()])
def test_any_other_number_of_results_fails_the_items_and_stores_nothing(outcomes, tmp_path, returned):
    for _ in range(2):
        with TaskQueue(1) as queue:
            pairs = outcomes(queue, lambda _: returned, "ab", batch=5, journal=tmp_path / "job.db")
        assert [type(error) for _, error in pairs] == [ValueError] * 2 and "one result for each" in str(
            pairs[0]
        )
        assert queue.stats().started == 1


def test_the_error_for_a_row_count_says_what_to_return(outcomes):
    with TaskQueue(1) as queue:
        [(_, error)] = outcomes(queue, len, "a", batch=5)
    assert "returned an object of type int" in str(error) and "return None" in str(error)


@pytest.mark.parametrize("is_coroutine", [False, True])
def test_the_requests_of_a_lazy_result_are_carried(outcomes, is_coroutine):
    httpx = pytest.importorskip("httpx")
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200)))

    def fetch(batch):
        return (client.get(f"https://api.example/{item}").status_code for item in batch)

    async def fetch_on_loop(batch):
        return fetch(batch)

    with http_queue(rate=None) as queue:
        pairs = outcomes(queue, fetch_on_loop if is_coroutine else fetch, "ab", batch=2)
    assert (pairs, queue.stats().requests.started) == ([("a", 200), ("b", 200)], 2)


def test_a_result_that_cannot_be_read_does_not_run_its_batch_again(outcomes):
    def insert(rows):
        with closing(sqlite3.connect(":memory:")) as database:
            return database.execute("select 1")

    with TaskQueue(1, retry=Retry(1, backoff=Backoff.fixed(0))) as queue:
        pairs = outcomes(queue, insert, "ab", batch=2, split_on=sqlite3.Error)
    assert ([type(error) for _, error in pairs], queue.stats().started) == ([sqlite3.ProgrammingError] * 2, 1)


def test_the_function_of_a_batch_keeps_its_name():
    def insert(rows):
        current().signal.wait(PATIENCE)

    with TaskQueue(1, timeout=0.01) as queue:
        [(_, task)] = queue.stream(insert, "a", batch=2)
    assert "insert' ran for its timeout" in str(task.exception())


def test_the_function_of_a_batch_may_run_in_another_process():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, TaskQueue(1, executor=pool) as queue:
        assert [task.result() for _, task in queue.stream(reversed, "ab", batch=2)] == ["b", "a"]


def test_an_exception_in_an_items_place_fails_it_alone(outcomes):
    error = KeyError()
    with TaskQueue(1) as queue:
        assert outcomes(queue, lambda _: [1, error, 3], "abc", batch=3) == [("a", 1), ("b", error), ("c", 3)]


@pytest.mark.parametrize("retries", [0, 2])
def test_if_the_queue_would_retry_that_error_the_item_joins_a_later_batch(outcomes, retries):
    calls = []

    def fn(batch):
        calls.append(batch)
        return [Busy() if item == "b" else KeyError() if item == "c" else item for item in batch]

    with TaskQueue(1, retry=Retry(retries, on=Busy, backoff=Backoff.fixed(0))) as queue:
        pairs = outcomes(queue, fn, "abc", batch=3, ordered=True)
    assert [type(it) for _, it in pairs] == [str, Busy, KeyError]
    assert calls == [["a", "b", "c"], *[["b"]] * retries]


@pytest.mark.parametrize(
    ("error", "is_split"),
    [
        *((Rejected(status), True) for status in (400, 413, 422)),
        (Rejected(429, b'{"error": {"message": "Request too large for this model"}}'), True),
        (KeyError(), True),
        *((Rejected(status), False) for status in (401, 404, 500)),
        (IndexError(), False),
    ],
)
def test_which_failures_halve_a_batch(outcomes, error, is_split):
    def reject(batch):
        if 5 in batch:
            raise error

    with http_queue(1, rate=None, retry=0) as queue:
        pairs = outcomes(queue, doubling([], reject), range(16), batch=16, split_on=KeyError)
    assert sorted(item for item, result in pairs if result is error) == ([5] if is_split else list(range(16)))
    assert len(pairs) == 16


@pytest.mark.parametrize(
    ("is_bad", "last_size"), [(lambda batch: len(batch) > 30, 25), (lambda batch: 7 in batch, 100)]
)
def test_later_batches_are_smaller_only_if_the_size_was_to_blame(outcomes, is_bad, last_size):
    def reject(batch):
        if is_bad(batch):
            raise KeyError

    calls = []
    with TaskQueue(1) as queue:
        outcomes(queue, doubling(calls, reject), range(5000), batch=100, split_on=KeyError)
    assert Counter(map(len, calls)).most_common(1)[0][0] == last_size
    assert len(calls) < 5000 / last_size + 40


def test_a_batch_has_one_key_and_one_priority(outcomes):
    calls = []
    with TaskQueue(2) as queue:
        view = queue.options(key=lambda item: item % 2, priority=lambda item: item % 3)
        assert len(outcomes(view, doubling(calls), range(600), batch=10)) == 600
    assert {len({item % 6 for item in batch}) for batch in calls} == {1}
    assert len(calls) < 120


def test_more_keys_than_fit_in_the_window_do_not_hold_it_up(outcomes):
    with TaskQueue(1) as queue:
        pairs = outcomes(
            queue.options(key=lambda item: item), doubling([]), range(200), batch=10, ordered=True
        )
    assert [item for item, _ in pairs] == list(range(200))


def test_a_batch_costs_the_sum_and_is_closed_before_that_could_never_fit():
    clock = VirtualClock()
    calls = []

    async def main():
        async with TaskQueue(rate=["2/min", Rate(100, per=60, unit="tokens")], clock=clock) as queue:
            view = queue.options(cost=lambda item: {"tokens": item})
            pairs = [pair async for pair in view.stream_async(doubling(calls), [40, 40, 500, 40], batch=10)]
        return [item for item, task in pairs if task.exception()], queue.stats().spent

    assert clock.run(main()) == ([500], {"calls": 2, "tokens": 120})
    assert calls == [[40, 40], [40]]


def test_when_the_input_pauses_what_there_is_goes():
    clock = VirtualClock()

    async def items():
        yield 1
        yield 2
        await asyncio.sleep(60)
        yield 3

    async def main():
        async with TaskQueue(clock=clock) as queue:
            return [
                (item, clock.now()) async for item, _ in queue.stream_async(doubling([]), items(), batch=10)
            ]

    assert [(item, round(moment - 0.049, 1)) for item, moment in clock.run(main())] == [
        (1, 0),
        (2, 0),
        (3, 60),
    ]


def test_a_journal_keeps_items_and_not_batches(outcomes, tmp_path):
    calls = []
    how = {"journal": tmp_path / "job.db", "version": 1, "ordered": True}
    with TaskQueue(1) as queue:
        outcomes(queue, doubling([]), range(0, 100, 2), batch=7, **how)
        assert outcomes(queue, doubling(calls), range(100), batch=50, **how) == [
            (n, 2 * n) for n in range(100)
        ]
    assert calls == [list(range(1, 100, 2))]


def test_a_bulk_endpoint_refuses_some_items_for_now_and_others_for_good():
    httpx = pytest.importorskip("httpx")
    draw = random.Random(0)
    clock = VirtualClock()
    arrived = Counter()

    def index(request):
        rows = list(map(int, request.content.split()))
        statuses = [400 if row % 97 == 0 else 429 if draw.random() < 0.4 else 201 for row in rows]
        arrived.update(row for row, status in zip(rows, statuses, strict=True) if status == 201)
        return httpx.Response(200, json=statuses)

    async def main():
        async def send(rows):
            reply = await client.post("https://search.example/bulk", content=" ".join(map(str, rows)))
            return [None if status == 201 else Rejected(status) for status in reply.json()]

        client = httpx.AsyncClient(transport=httpx.MockTransport(index))
        async with http_queue(clock=clock) as queue:
            return [
                row
                async for row, task in queue.stream_async(send, range(5000), batch=200)
                if task.exception()
            ]

    assert sorted(clock.run(main())) == list(range(0, 5000, 97))
    assert arrived == Counter(row for row in range(5000) if row % 97)


def test_against_a_limit_on_requests_it_is_near_the_best_that_can_be():
    httpx = pytest.importorskip("httpx")
    clock = VirtualClock()
    random.seed(0)
    served = Counter()

    async def answer(request):
        second = int(clock.now())
        served[second] += 1
        is_served = served[second] <= 2
        await asyncio.sleep(0.2)
        return httpx.Response(200 if is_served else 429)

    async def main():
        async def send(rows):
            (await client.post("https://api.example/bulk")).raise_for_status()

        client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
        async with http_queue(clock=clock) as queue:
            stream = queue.stream_async(send, range(60_000), batch=100)
            return sum([task.exception() is None async for _, task in stream])

    assert clock.run(main()) == 60_000
    assert clock.now() < 300 / 0.9


def test_spent_credit_ends_the_stream(outcomes):
    def reject(batch):
        raise Rejected(429, b'{"error": {"code": "insufficient_quota"}}')

    with http_queue(1) as queue, pytest.raises(GaveUp, match="credit"):
        outcomes(queue, doubling([], reject), range(10**9), batch=10)


def test_a_budget_ends_it_too(outcomes):
    calls = []
    with TaskQueue(2, budget={"calls": 3}) as queue, pytest.raises(BudgetSpent):
        outcomes(queue, doubling(calls), range(10**9), batch=10)
    assert len(calls) == 3


def test_leaving_the_loop_aborts_the_batches():
    was_stopped = threading.Event()

    def fn(batch):
        if 0 not in batch and current().signal.wait(20):
            was_stopped.set()

    with TaskQueue(2) as queue:
        for _ in queue.stream(fn, range(10**9), batch=5):
            break
    assert queue.stats().started <= 3 and (was_stopped.is_set() or queue.stats().started == 1)


def test_an_item_that_backs_off_does_not_outlive_its_queue(logged):
    with service_queue(1, throttled=lambda error: 3000) as queue:
        stream = queue.stream(lambda batch: [None, Busy()], "ab", batch=2)
        assert next(stream)[0] == "a"
    assert isinstance(next(stream)[1].exception(), QueueClosed)
    assert "wait 3000 s for their next batch" in logged()[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 0}, "batch must be"),
        ({"split_on": KeyError}, "only with batch="),
        ({"batch": 2, "split_on": "KeyError"}, "split_on"),
        ({"batch": 2, "journal": "job.db", "replay": True}, "cannot be used with batch="),
        ({"batches": 2}, "not 'batches'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with http_queue() as queue, pytest.raises((TypeError, ValueError), match=message):
        queue.stream(list, [], **options)


def test_a_generator_function_is_refused():
    def fn(batch):
        yield from batch

    with TaskQueue() as queue, pytest.raises(TypeError, match="generator"):
        queue.stream(fn, [], batch=2)


@pytest.mark.parametrize("seed", range(40))
def test_each_item_is_yielded_once_with_its_own_result_and_a_stored_one_is_never_sent_again(
    consume, tmp_path, seed
):
    draw = random.Random(seed)
    items = list(range(draw.randint(0, 150)))
    poisonous, invalid, busy = ({item for item in items if draw.random() < 0.05} for _ in range(3))
    largest = draw.randint(1, 40)
    run = SimpleNamespace(sent=[], yielded=[], stops_at=None)
    stored = set()

    def fn(batch):
        run.sent += batch
        if len(batch) > largest or poisonous.intersection(batch):
            raise KeyError
        refused = {item for item in busy.intersection(batch) if run.sent.count(item) == 1}
        return [IndexError() if item in invalid else Busy() if item in refused else -item for item in batch]

    def each(item, task):
        run.yielded.append(item)
        expected = KeyError if item in poisonous else IndexError if item in invalid else None
        assert isinstance(task.exception(), expected) if expected else task.result() == -item
        return len(run.yielded) == run.stops_at

    for stops_at in (draw.randint(1, 100), draw.randint(1, 100), None):
        run.sent, run.yielded, run.stops_at = [], [], stops_at
        draw.shuffle(items)
        keys = draw.randint(1, 20)
        is_ordered = draw.random() < 0.5
        how = {
            "batch": draw.randint(1, 50),
            "ordered": is_ordered,
            "buffersize": draw.choice([None, None, 1, 30]),
        }
        retry = Retry(1, on=Busy, backoff=Backoff.fixed(0))
        with TaskQueue(draw.randint(1, 4), retry=retry, max_size=draw.choice([None, 2])) as queue:
            view = queue.options(key=lambda item, keys=keys: item % keys)
            consume(view, fn, items, each, journal=tmp_path / "job.db", version=1, split_on=KeyError, **how)
        assert not stored.intersection(run.sent) and len(set(run.yielded)) == len(run.yielded)
        assert not is_ordered or run.yielded == items[: len(run.yielded)]
        stored |= set(run.yielded) - poisonous - invalid
    assert sorted(run.yielded) == sorted(items)


def test_batches_that_were_read_ahead_are_cut_to_the_size_that_the_first_has_found():
    clock = VirtualClock()
    rejected = []

    async def embed(batch):
        await asyncio.sleep(1)
        if len(batch) > 70:
            rejected.append(len(batch))
            raise KeyError
        return batch

    async def main():
        async with TaskQueue(2, clock=clock) as queue:
            stream = queue.stream_async(
                embed, range(10_000), batch=1000, split_on=KeyError, buffersize=10_000
            )
            return [task.result() async for _, task in stream]

    assert sorted(clock.run(main())) == list(range(10_000))
    assert len(rejected) < 50  # To halve each of the ten by itself takes 150.


def test_a_batch_that_never_ran_is_not_halved():
    errors = []
    with TaskQueue(1) as queue:
        stream = queue.stream(list, range(8), batch=8, split_on=Exception)
    with pytest.raises(QueueClosed) as raised:
        for _, task in stream:
            errors.append(task.exception())
    assert errors == [raised.value] * 8  # Each part would have been refused with an error of its own.


def test_an_item_is_not_retried_beyond_its_deadline():
    clock = VirtualClock()

    async def main():
        async with TaskQueue(deadline=25, retry=Retry(10, backoff=Backoff.fixed(10)), clock=clock) as queue:
            return [task async for _, task in queue.stream_async(lambda _: [KeyError()], [1], batch=5)]

    (task,) = clock.run(main())
    assert (type(task.exception()), task.attempts, clock.now()) == (KeyError, 3, 20)


def test_the_log_counts_the_items_of_batches_that_ran_or_were_cut_off(make_queue, logged):
    first, cut_off = Threads().hold(), Threads().hold()

    def items():
        yield from (first, first, int, int, cut_off, cut_off, int)
        first.release()

    def run(batch):
        batch[0]()
        if batch[0] is int:
            has_yielded.wait(PATIENCE)

    has_yielded = threading.Event()
    stream = make_queue(1).stream(run, items(), batch=2, buffersize=8)
    next(stream)
    has_yielded.set()
    cut_off.wait()
    del stream
    cut_off.release()
    assert logged()[0].endswith("early: 4 item(s) had run (3 not yielded), 2 were cut off, and 1 had not run")


def test_the_parts_of_a_batch_that_tested_a_held_server_do_not_outrank_urgent_tasks():
    clock = VirtualClock()
    calls = []

    async def embed(batch):
        calls.append(len(batch))
        number = len(calls)
        if number == 7:
            is_back.set()
        await asyncio.sleep(1)
        if len(batch) > 2:
            raise Busy if 1 < number < 7 else KeyError

    async def urgent():
        calls.append("urgent")
        await asyncio.sleep(1)

    async def add_urgent(queue):
        await is_back.wait()
        await asyncio.gather(*(queue.options(priority=1).add_async(urgent) for _ in range(3)))

    async def main():
        async with service_queue(1, down=Busy, clock=clock) as queue:
            adding = asyncio.create_task(add_urgent(queue))
            async for _ in queue.stream_async(embed, range(8), batch=8, split_on=KeyError):
                pass
            await adding

    is_back = asyncio.Event()
    clock.run(main())
    assert calls[-4:] == [2] * 4


def test_the_events_of_a_batch_have_the_function_that_was_given():
    events = []
    with TaskQueue(on_event=events.append) as queue:
        list(queue.stream(sorted, [1, 2], batch=2))
    assert [(event.fn, event.args) for event in events] == [(sorted, ([1, 2],))] * 2


def test_a_split_on_that_raises_is_logged_and_the_items_get_the_batchs_error(logged):
    def reject(items):
        raise KeyError

    with TaskQueue() as queue:
        stream = queue.stream(reject, [1, 2], batch=2, split_on=lambda error: error.status == 400)
        assert [type(task.exception()) for _, task in stream] == [KeyError, KeyError]
    (message,) = logged()
    assert "split_on raised" in message


ITEMS_WITH_A_SOURCE = {
    "itself": (lambda source: source, lambda item: item),
    "tuple": (lambda source: ("name", source), lambda item: item[1]),
    "dict": (lambda source: {"body": source}, lambda item: item["body"]),
}


def raising(error):
    def fail(count):
        raise error

    return fail


SECOND_RUNS = {
    "halves": raising(ValueError()),
    "the whole batch": raising(Busy()),
    "each item": lambda count: [Busy()] * count,
}


def upload_twice(sources, shape, fail):
    """The first call reads all its items and then fails. Gives each item's outcome."""
    wrap, unwrap = ITEMS_WITH_A_SOURCE[shape]
    clock = VirtualClock()
    calls = []

    async def upload(batch):
        calls.append(batch)
        bodies = [b"".join(unwrap(item)) for item in batch]
        return fail(len(batch)) if len(calls) == 1 else bodies

    async def job():
        async with service_queue(throttled=Busy, clock=clock) as queue:
            stream = queue.stream_async(upload, map(wrap, sources), batch=40, split_on=ValueError)
            return [task.exception() or task.result() async for _, task in stream]

    return clock.run(job())


@pytest.mark.parametrize("shape", ITEMS_WITH_A_SOURCE)
@pytest.mark.parametrize("again", SECOND_RUNS)
def test_a_file_in_an_item_is_whole_in_its_next_batch(shape, again):
    files = [io.BytesIO(b"data") for _ in range(40)]
    assert upload_twice(files, shape, SECOND_RUNS[again]) == [b"data"] * 40


@pytest.mark.parametrize("shape", ITEMS_WITH_A_SOURCE)
@pytest.mark.parametrize("again", SECOND_RUNS)
def test_an_item_with_a_spent_generator_fails_and_is_not_sent_empty(shape, again, logged):
    generators = [(piece for piece in [b"data"]) for _ in range(40)]
    errors = upload_twice(generators, shape, SECOND_RUNS[again])
    assert [isinstance(error, Exception) for error in errors] == [True] * 40
    assert "can be read only once" in " ".join([str(errors[0]), *logged()])


def test_the_files_of_a_task_that_streams_them_are_rewound_for_the_halves():
    def upload(batch):
        bodies = [file.read() for file in batch]
        if len(batch) > 1:
            raise ValueError
        return bodies

    def upload_all(files):
        return [task.result() for _, task in inner.stream(upload, files, batch=2, split_on=ValueError)]

    with TaskQueue() as inner, service_queue() as outer:
        assert outer.add(upload_all, [io.BytesIO(b"data"), io.BytesIO(b"data")]).result() == [b"data"] * 2


def test_a_file_that_a_batch_hands_on_to_a_service_is_rewound():
    clock = VirtualClock()
    service = service_queue(throttled=Busy, clock=clock)
    bodies = []

    async def upload(file):
        bodies.append(file.read())
        if len(bodies) == 1:
            raise Busy
        return bodies[-1]

    async def upload_all(batch):
        return [await service.add(upload, file) for file in batch]

    async def job():
        async with service, TaskQueue(clock=clock) as plain:
            stream = plain.stream_async(upload_all, [io.BytesIO(b"data")], batch=2)
            return [task.result() async for _, task in stream]

    assert clock.run(job()) == [b"data"]


def test_a_file_in_two_fields_of_an_item_is_rewound_for_the_halves():
    def upload(batch):
        bodies = [item["body"].read() for item in batch]
        if len(batch) > 1:
            raise ValueError
        return bodies

    items = [dict.fromkeys(["body", "original"], io.BytesIO(b"data")) for _ in range(2)]
    with TaskQueue() as queue:
        stream = queue.stream(upload, items, batch=2, split_on=ValueError)
        assert [task.result() for _, task in stream] == [b"data"] * 2


def test_a_batch_whose_items_have_one_file_is_not_halved(logged):
    calls = []

    def upload(batch):
        calls.append([file.read(size) for file, size in batch])
        raise ValueError

    file = io.BytesIO(b"aabb")
    with TaskQueue() as queue:
        stream = queue.stream(upload, [(file, 2), (file, 2)], batch=2, split_on=ValueError)
        assert [type(task.exception()) for _, task in stream] == [ValueError] * 2
    assert calls == [[b"aa", b"bb"]]
    assert "others may be using" in logged()[0]
