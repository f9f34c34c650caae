"""Holding, probing and giving up, as a user of `http_queue` sees them."""

import asyncio
import contextlib
import itertools
import random

import pytest

from taskqueue import GaveUp, TaskFailed, TaskTimeout, current, http_queue
from tests.http.fakes import ConnectError, Response


@pytest.fixture(autouse=True)
def same_jitter():
    random.seed(1)


class Api:
    """Answers 200 after a tenth of a second, but `trouble` between two times."""

    def __init__(self, clock, trouble=500, begins=5, ends=float("inf"), headers=None):
        self.clock, self.trouble, self.begins, self.ends, self.headers = (
            clock,
            trouble,
            begins,
            ends,
            headers or {},
        )
        self.calls, self.in_flight = [], 0

    async def get(self, item=None, method="GET"):
        now = self.clock.now()
        self.in_flight += 1
        self.calls.append((now, method, self.in_flight))
        await asyncio.sleep(0.1)
        self.in_flight -= 1
        if not self.begins <= now < self.ends:
            return Response(200, method=method)
        if isinstance(self.trouble, int):
            return Response(self.trouble, self.headers, method)
        raise self.trouble()

    async def post(self, item=None):
        return await self.get(item, "POST")

    def between(self, begins, ends):
        return [call for call in self.calls if begins <= call[0] < ends]


def run_batch(clock, fn, count, **settings):
    async def main():
        async with http_queue(**{"rate": "10/s", **settings}, clock=clock) as queue:
            return await asyncio.gather(
                *(queue.add_async(fn, n) for n in range(count)), return_exceptions=True
            )

    return [outcome for outcome in clock.run(main()) if isinstance(outcome, BaseException)]


@pytest.mark.parametrize("trouble", [500, 502, 503, 504, 429, ConnectError])
@pytest.mark.parametrize("count", [54, 200], ids=["in the last few", "in the middle"])
def test_an_outage_costs_time_and_no_work(clock, trouble, count, logged):
    api = Api(clock, trouble, ends=605)
    assert run_batch(clock, api.get, count) == []
    probes = api.between(7, 605)
    assert 55 < len(probes) < 100 and max(in_flight for _, _, in_flight in probes) == 1
    assert max(b[0] - a[0] for a, b in itertools.pairwise(probes)) < 10.2
    assert clock.now() < 605 + 11 + (count - 50) / 10
    assert ["turned everything away" in logged()[0], "is back" in logged()[1], len(logged())] == [
        True,
        True,
        2,
    ]


def test_a_count_that_the_user_gives_is_a_hard_bound(clock):
    api = Api(clock, 429, begins=0)
    assert [type(error) for error in run_batch(clock, api.get, 3, retry=3)] == [TaskFailed] * 3
    assert len(api.calls) == 3 * 4


@pytest.mark.parametrize("poisoned", [{3}, {3, 4}, {3, 4, 5, 6}, {29}])
@pytest.mark.parametrize("rate", ["10/s", None])
def test_poisoned_items_fail_alone_and_soon(clock, poisoned, rate):
    async def get(item):
        return Response(500 if item in poisoned else 200)

    assert [type(error) for error in run_batch(clock, get, 30, rate=rate)] == [TaskFailed] * len(poisoned)
    assert clock.now() < 150


@pytest.mark.parametrize("refusals", [1, 3])
def test_a_server_that_refuses_every_items_first_tries_loses_nothing(clock, refusals):
    async def get(item):
        return Response(429 if current().attempt <= refusals else 200)

    assert run_batch(clock, get, 200) == []


def test_work_for_an_address_that_never_answered_ends_in_two_minutes(clock, logged):
    errors = run_batch(clock, Api(clock, ConnectError, begins=0).get, 20)
    assert len(errors) == 20 and clock.now() < 150
    assert all(isinstance(error.__cause__ or error, ConnectError) for error in errors)
    assert sum("gave up" in message and "never answered" in message for message in logged()) == 1


def test_a_hold_probes_with_what_can_be_repeated(clock):
    async def main():
        async with http_queue(rate="10/s", clock=clock) as queue:
            tasks = [queue.add_async(api.get) for _ in range(55)] + [
                queue.add_async(api.post) for _ in range(20)
            ]
            return await asyncio.gather(*tasks)

    api = Api(clock, 500, ends=300)
    assert len(clock.run(main())) == 75 and {method for _, method, _ in api.between(5, 300)} == {"GET"}


def test_a_hold_probes_with_no_untried_task_of_a_function_that_could_not_be_repeated(clock):
    async def main():
        async with http_queue(rate="10/s", clock=clock) as queue:
            tasks = [queue.add_async(fn) for _ in range(60) for fn in (api.get, api.post)]
            await asyncio.gather(*tasks, return_exceptions=True)

    api = Api(clock, 500, ends=60)
    clock.run(main())
    assert {method for _, method, _ in api.between(5, 6)} == {"GET", "POST"}
    assert {method for _, method, _ in api.between(6, 60)} == {"GET"}


def test_a_hold_never_makes_an_unsafe_request_repeatable(clock):
    api = Api(clock, 500, ends=100)
    assert len(run_batch(clock, api.post, 200)) == len(api.between(5, 100)) < 30 and len(api.calls) == 200


@pytest.mark.parametrize(("settings", "seconds"), [({}, 900), ({"patience": 60}, 60)])
@pytest.mark.parametrize("trouble", [503, ConnectError])
def test_after_its_patience_it_gives_up_as_a_whole(clock, settings, seconds, trouble, logged):
    errors = run_batch(clock, Api(clock, trouble).get, 200, **settings)
    assert [type(error) for error in errors] == [GaveUp] * 150 and 5 + seconds <= clock.now() < 7 + seconds
    last = errors[-1]
    assert isinstance(last, TaskFailed) and f"away for {seconds} s" in str(last)
    assert last.value.status_code == 503 if trouble == 503 else isinstance(last.__cause__, trouble)
    assert sum("gave up" in message for message in logged()) == 1


def test_with_no_bound_on_patience_it_waits_for_ever(clock):
    assert run_batch(clock, Api(clock, ends=2000).get, 60, patience=None) == []


@pytest.mark.parametrize(("wait", "gives_up_at"), [(600, 1500), (1000, 1900)])
def test_patience_runs_from_the_end_of_the_first_named_wait(clock, wait, gives_up_at):
    api = Api(clock, 429, begins=0, headers={"Retry-After": str(wait)})
    assert [type(error) for error in run_batch(clock, api.get, 5, concurrency=1)] == [GaveUp] * 5
    assert clock.now() == pytest.approx(gives_up_at, abs=1)
    assert all(b[0] - a[0] >= wait for a, b in itertools.pairwise(api.calls))


def test_a_pause_does_not_use_up_patience(clock):
    async def main():
        async with http_queue(rate="10/s", patience=100, clock=clock) as queue:
            tasks = [queue.add_async(api.get) for _ in range(99)]
            await asyncio.sleep(50)
            queue.pause()
            await asyncio.sleep(1000)
            queue.resume()
            return await asyncio.gather(*tasks)

    api = Api(clock, ends=1080)
    assert len(clock.run(main())) == 99


def test_once_it_has_given_up_new_work_fails_unless_a_probe_is_due_and_a_success_ends_that(clock):
    async def main():
        queue = http_queue(rate=None, patience=30, clock=clock)
        await queue.add_async(api.get)
        for _ in range(2):
            with pytest.raises(GaveUp):
                await queue.add_async(api.get)
        calls, gave_up_at = len(api.calls), clock.now()
        await asyncio.sleep(10)
        with pytest.raises(GaveUp):
            await queue.add_async(api.get)
        assert (len(api.calls), clock.now()) == (calls + 1, pytest.approx(gave_up_at + 10.1))
        await asyncio.sleep(100)
        return await asyncio.gather(*(queue.add_async(api.get) for _ in range(9)))

    api = Api(clock, 503, begins=0.05, ends=100)
    assert len(clock.run(main())) == 9


def test_a_hold_that_nobody_waited_in_does_not_fail_later_work(clock):
    async def main():
        queue = http_queue(rate=None, clock=clock)
        await queue.add_async(api.get)
        await asyncio.gather(*(queue.add_async(api.post) for _ in range(5)), return_exceptions=True)
        await asyncio.sleep(3600)
        return await asyncio.gather(*(queue.add_async(api.get) for _ in range(5)))

    api = Api(clock, begins=0.05, ends=1)
    assert len(clock.run(main())) == 5 and clock.now() < 3601


def test_a_deadline_inside_a_known_hold_fails_at_once(clock):
    async def main():
        async with http_queue(1, clock=clock) as queue:
            refused, early = queue.add_async(api.get), queue.options(deadline=30).add_async(api.get)
            patient = queue.options(deadline=90).add_async(api.get)
            with pytest.raises(TaskTimeout, match="cooldown"):
                await early
            with pytest.raises(TaskTimeout, match="cooldown"):
                await queue.options(deadline=30).add_async(api.get)
            assert clock.now() < 1
            return await refused, await patient

    api = Api(clock, 429, begins=0, ends=1, headers={"Retry-After": "60"})
    assert len(clock.run(main())) == 2


def test_each_key_is_held_alone(clock):
    async def main():
        async with http_queue(rate="20/s", clock=clock) as queue:
            for _ in range(100):
                tasks.append(queue.options(key="sick").add_async(sick.get))
                tasks.append(queue.add_async(well.get))
            await asyncio.sleep(20)
            assert len(well.calls) == 100 and queue.stats(key="sick").limited_by == "outage"
            return await asyncio.gather(*tasks)

    sick, well, tasks = Api(clock, ends=300), Api(clock, ends=0), []
    assert len(clock.run(main())) == 200


@pytest.mark.parametrize("nested", ["slot", "wrap", "add_async"])
def test_a_probe_may_leave_its_call_to_other_work(clock, nested):
    async def call():
        if (await api.get()).status_code != 200:
            raise ConnectError

    async def task(_):
        if nested == "slot":
            async with queue.slot():
                return await call()
        return await (queue.wrap(call)() if nested == "wrap" else queue.add_async(call))

    async def main():
        async with queue:
            return await asyncio.gather(*(queue.add_async(task, n) for n in range(90)))

    api, queue = Api(clock, begins=12, ends=300), http_queue(None, rate="10/s", clock=clock)
    assert len(clock.run(main())) == 90 and clock.now() < 350


@pytest.mark.parametrize("nested", ["slot", "wrap"])
def test_once_it_has_given_up_a_probe_ends_with_its_first_failed_call(clock, nested):
    async def call():
        if (await api.get()).status_code != 200:
            raise ConnectError

    async def in_block():
        async with queue.slot():
            await call()

    async def task():
        for _ in range(100):
            with contextlib.suppress(ConnectError):
                await (in_block if nested == "slot" else queue.wrap(call))()

    async def main():
        async with queue:
            for _ in range(2):
                with pytest.raises(GaveUp):
                    await queue.add_async(task)
                await asyncio.sleep(100)

    api, queue = Api(clock, begins=0.05, ends=1000), http_queue(rate=None, patience=30, clock=clock)
    clock.run(main())
    assert len(api.between(100, 2000)) == 1


@pytest.mark.parametrize("nested", ["slot", "wrap", "add_async", "add_async in a block"])
def test_a_probe_that_leaves_its_call_to_other_work_can_end_a_giving_up(clock, nested):
    async def call():
        if (await api.get()).status_code != 200:
            raise ConnectError

    async def task():
        work = {"slot": call, "wrap": queue.wrap(call)}.get(nested, lambda: queue.add_async(call))
        async with queue.slot() if nested in ("slot", "add_async in a block") else contextlib.nullcontext():
            await work()

    async def main():
        async with queue:
            await queue.add_async(task)
            with pytest.raises(GaveUp):
                await queue.add_async(task)
            await asyncio.sleep(100)
            return await asyncio.gather(*(queue.add_async(task) for _ in range(9)))

    api, queue = Api(clock, begins=0.05, ends=100), http_queue(rate=None, patience=30, clock=clock)
    assert len(clock.run(main())) == 9


@pytest.mark.parametrize(("needs", "seconds"), [("a nested retry", 1), ("work from outside", 61)])
def test_a_probe_never_waits_for_ever_on_what_waits_for_it(clock, needs, seconds):
    spent = Response(429, _content=b'{"error": {"code": "insufficient_quota"}}')
    replies = [spent, Response(500), Response(200)]

    async def call():
        return replies.pop(0)

    async def probe():
        return await (queue.wrap(call)() if needs == "a nested retry" else tasks[1])

    async def main():
        async with queue:
            with pytest.raises(TaskFailed):
                await queue.add_async(call)
            await asyncio.sleep(30)
            tasks.append(queue.add_async(probe))
            tasks.append(queue.add_async(lambda: Response(200)))
            return [reply.status_code for reply in await asyncio.gather(*tasks)]

    queue, tasks = http_queue(rate=None, clock=clock), []
    assert clock.run(main()) == [200, 200] and clock.now() < 30 + seconds


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_401_counts_once_however_many_nested_calls_it_leaves(clock, depth):
    httpx, calls = pytest.importorskip("httpx"), []

    async def call(depth):
        if depth:
            return await queue.wrap(call)(depth - 1)
        calls.append(1)
        httpx.Response(401, request=httpx.Request("GET", "https://api.example")).raise_for_status()

    async def main():
        async with queue:
            for _ in range(99):
                with contextlib.suppress(httpx.HTTPStatusError):
                    await queue.add_async(call, depth)

    queue = http_queue(rate=None, clock=clock)
    with pytest.raises(GaveUp, match="50 tasks"):
        clock.run(main())
    assert len(calls) == 50


def test_a_long_run_of_poisoned_items_does_not_pass_for_an_outage(clock):
    async def get(item):
        await asyncio.sleep(0.1)
        return Response(500 if 50 <= item < 120 else 200)

    assert [type(error) for error in run_batch(clock, get, 300)] == [TaskFailed] * 70


@pytest.mark.parametrize("trouble", [500, 429])
@pytest.mark.parametrize("nested", ["a block around the call", "a helper that calls nothing"])
def test_a_nested_success_does_not_hide_an_outage(clock, nested, trouble):
    async def task():
        if nested == "a block around the call":
            async with queue.slot():
                return await api.get()
        await queue.wrap(asyncio.sleep)(0)
        return await api.get()

    async def main():
        async with queue:
            return await asyncio.gather(*(queue.add_async(task) for _ in range(300)))

    api, queue = Api(clock, trouble, begins=2, ends=182), http_queue(clock=clock)
    assert len(clock.run(main())) == 300 and len(api.between(5, 182)) < 60


def test_wrapped_calls_that_return_data_inside_one_long_task_outlast_an_outage(clock, logged):
    async def call():
        await api.get()

    async def main():
        async with http_queue(rate="10/s", clock=clock) as queue, queue.slot():
            return await asyncio.gather(*(queue.wrap(call)() for _ in range(200)))

    api = Api(clock, ConnectError, ends=300)
    assert len(clock.run(main())) == 200 and clock.now() < 340 and len(logged()) == 2


def test_poisoned_items_that_fail_faster_than_others_succeed_end_soon(clock):
    async def get(item):
        await asyncio.sleep(0.05 if item in (3, 9) else 3)
        return Response(500 if item in (3, 9) else 200)

    assert [type(error) for error in run_batch(clock, get, 20, rate="auto")] == [TaskFailed] * 2
    assert clock.now() < 150


def test_slow_calls_that_an_outage_breaks_at_the_end_of_a_batch_are_not_blamed(clock):
    async def get(item):
        await asyncio.sleep(5 - clock.now() if item < 3 and clock.now() < 5 else 0.1)
        if 5 <= clock.now() < 300:
            raise ConnectError
        return Response(200)

    assert run_batch(clock, get, 20) == []


def test_a_lone_item_that_gets_a_502_as_a_job_resumes_ends_soon(clock):
    assert [type(error) for error in run_batch(clock, Api(clock, 502, begins=0).get, 1)] == [TaskFailed]
    assert clock.now() < 150


def test_a_few_bad_items_fail_with_their_own_errors_and_bar_no_other_work(clock):
    async def get(is_bad):
        return Response(500 if is_bad else 200)

    async def main():
        async with http_queue(patience=60, clock=clock) as queue:
            await queue.add_async(get, False)
            bad = await asyncio.gather(*(queue.add_async(get, True) for _ in "ab"), return_exceptions=True)
            return bad, await asyncio.gather(*(queue.add_async(get, False) for _ in range(20)))

    bad, good = clock.run(main())
    assert [type(error) for error in bad] == [TaskFailed] * 2
    assert len(good) == 20
