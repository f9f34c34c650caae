"""Credit that is spent at one path of a server, and not at the others."""

import asyncio
import itertools
from contextlib import suppress
from functools import partial

import pytest

from taskqueue import GaveUp

from .jobs import httpx, run_attached

CAPS = pytest.mark.parametrize("settings", [{}, {"concurrency": 1}, {"concurrency": 8}])


def no_credit():
    return httpx.Response(429, json={"error": {"code": "insufficient_quota"}})


def only_paid_is_spent(now, request):
    return no_credit() if "paid" in request.url.path else 200


async def get(client, path):
    return (await client.get(path)).raise_for_status().status_code


def getting(paths):
    async def job(queue, client):
        tasks = [queue.add_async(get, client, path) for path in paths]
        return await asyncio.gather(*tasks, return_exceptions=True)

    return job


def count_sent(sent, word):
    return sum(word in request.url.path for _, request in sent)


@CAPS
def test_a_job_goes_on_without_an_optional_path_whose_quota_is_spent(settings):
    async def job(queue, client):
        async def fetch(number):
            with suppress(httpx.HTTPError):
                await get(client, f"/paid/{number}")
            return await get(client, f"/free/{number}")

        return [task.result() async for _, task in queue.stream_async(fetch, range(300))]

    results, sent = run_attached(job, only_paid_is_spent, **settings)
    assert results == [200] * 300
    assert count_sent(sent, "paid") < 10


@CAPS
def test_items_of_a_spent_path_fail_unsent_among_others_that_succeed(settings):
    paths = [f"/{'free' if number % 5 else 'paid'}/{number}" for number in range(200)]
    results, sent = run_attached(getting(paths), only_paid_is_spent, **settings)
    assert results.count(200) == 160
    assert isinstance(results[195], GaveUp)
    assert count_sent(sent, "paid") < 5


@CAPS
@pytest.mark.parametrize("status", [401, 402])
def test_a_long_run_of_rejections_at_one_path_spares_the_others(settings, status):
    paths = [f"/{'paid' if number < 200 else 'free'}/{number}" for number in range(300)]

    def answer(now, request):
        return status if "paid" in request.url.path else 200

    results, _ = run_attached(getting(paths), answer, **settings)
    assert isinstance(results[199], GaveUp)
    assert results[200:] == [200] * 100


def test_credit_that_is_spent_at_three_paths_is_spent_at_all():
    paths = ["/" + "".join(name) for name in itertools.permutations("abcde")]
    results, sent = run_attached(getting(paths), lambda now, request: no_credit(), concurrency=1)
    assert len(sent) == 3
    assert all(isinstance(result, GaveUp) for result in results[3:])


@CAPS
@pytest.mark.parametrize("spent", ["first", "second"])
def test_an_endless_stream_stops_if_each_task_needs_a_path_that_is_spent(settings, spent):
    def answer(now, request):
        return no_credit() if now > 1 and spent in request.url.path else 200

    async def job(queue, client):
        async def fetch(number):
            await get(client, f"/first/{number}")
            await get(client, f"/second/{number}")

        with pytest.raises(GaveUp, match="credit"):
            async for number, _ in queue.stream_async(fetch, itertools.count()):
                assert number < 500

    run_attached(job, answer, **settings)


def test_a_spent_path_is_used_again_once_a_probe_finds_credit():
    async def job(queue, client):
        before = await getting(["/paid/1"])(queue, client)
        meanwhile = await getting(["/free/1", "/paid/2"])(queue, client)
        await asyncio.sleep(20)
        return before + meanwhile + await getting(["/paid/3", "/paid/4"])(queue, client)

    def answer(now, request):
        return only_paid_is_spent(now, request) if now < 10 else 200

    results, _ = run_attached(job, answer)
    assert isinstance(results[2], GaveUp)
    assert [results[1], *results[3:]] == [200] * 3


def with_optional_call(is_first):
    """A stream of 600 tasks, at ten a second. It gives their errors."""

    async def job(queue, client):
        async def fetch(number):
            for path in ("paid", "free") if is_first else ("free", "paid"):
                with suppress(httpx.HTTPError if path == "paid" else ()):
                    await get(client, f"/{path}/{number}")

        async def numbers():
            for number in range(600):
                yield await asyncio.sleep(0.1, number)

        return [task.exception() async for _, task in queue.stream_async(fetch, numbers())]

    return job


@pytest.mark.parametrize("is_first", [True, False])
def test_one_rejection_does_not_stop_a_path_beside_one_that_is_spent(is_first):
    def answer(now, request):
        return 402 if request.url.path == "/free/100" else only_paid_is_spent(now, request)

    errors, _ = run_attached(with_optional_call(is_first), answer)
    assert errors.count(None) == 599


def test_each_spent_path_has_probes_of_its_own():
    async def job(queue, client):
        results = []
        for number in range(60):
            await asyncio.sleep(1)
            results += await getting([f"/paid/{number}", f"/free/{number}"])(queue, client)
        return results[1::2]

    def answer(now, request):
        return no_credit() if 20 < now < 25 else only_paid_is_spent(now, request)

    results, _ = run_attached(job, answer)
    assert results[35:] == [200] * 25


def test_a_stream_does_not_stop_for_a_spent_path_that_only_other_tasks_call():
    async def job(queue, client):
        await getting([f"/paid/{number}" for number in range(100)])(queue, client)

        async def fetch(number):
            return await get(client, f"/free/{number}") / (number % 10)

        return [task.exception() async for _, task in queue.stream_async(fetch, range(100))]

    errors, _ = run_attached(job, only_paid_is_spent)
    assert errors.count(None) == 90


async def outcomes_of(stream):
    return [task.exception() or task.result() async for _, task in stream]


def name_of(number):
    """A name with no digit, so that it is not taken for an id."""
    return "".join("abcdefghij"[int(digit)] for digit in str(number))


@pytest.mark.parametrize(
    ("trouble", "lines"),
    [(httpx.ConnectError, ["holding the work", "is back"]), (401, ["check the key", "is back"])],
    ids=["outage", "revoked key"],
)
def test_a_spent_path_does_not_keep_later_trouble_out_of_the_log(logged, trouble, lines):
    async def job(queue, client):
        await getting(["/paid/1"])(queue, client)
        tasks = []
        for number in range(400):
            await asyncio.sleep(1)
            tasks.append(queue.add_async(get, client, f"/free/{number}"))
        await asyncio.gather(*tasks, return_exceptions=True)

    run_attached(job, lambda now, request: trouble if 100 < now < 300 else only_paid_is_spent(now, request))
    expected = ["any other path is still tried", *lines]
    assert len(logged()) == len(expected)
    assert all(words in line for words, line in zip(expected, logged(), strict=True))


@CAPS
def test_a_run_of_missing_items_does_not_stop_a_stream_that_goes_without_a_spent_path(settings):
    async def job(queue, client):
        async def fetch(number):
            with suppress(httpx.HTTPError):
                await get(client, f"/paid/{number}")
            return await get(client, f"/{'gone' if 300 <= number < 400 else 'free'}/{number}")

        return await outcomes_of(queue.stream_async(fetch, range(1000)))

    def answer(now, request):
        return 404 if "gone" in request.url.path else only_paid_is_spent(now, request)

    results, _ = run_attached(job, answer, **settings)
    assert results.count(200) == 900


@pytest.mark.parametrize(("lookups", "in_a_row"), [(0, 1), (1, 1), (0, 20)])
def test_items_that_fail_unsent_do_not_stop_a_stream_whose_slow_items_are_under_way(lookups, in_a_row):
    paths = [f"/{'paid' if number // in_a_row % 5 else 'free'}/{number}" for number in range(2000)]

    async def answer(now, request):
        await asyncio.sleep(5 if "free" in request.url.path else 0.05)
        return only_paid_is_spent(now, request)

    async def job(queue, client):
        async def fetch(path):
            for _ in range(lookups):
                await get(client, "/lookup")
            return await get(client, path)

        return await outcomes_of(queue.stream_async(fetch, paths))

    results, _ = run_attached(job, answer)
    assert results.count(200) == 400


def test_the_failures_of_a_dead_host_do_not_count_against_a_spent_path_of_another():
    urls = [f"https://{'dead' if n % 1000 >= 800 else 'api'}.example/free/{n}" for n in range(3000)]
    urls[20] = "/paid/20"

    def answer(now, request):
        return httpx.ConnectError if "dead" in request.url.host else only_paid_is_spent(now, request)

    async def job(queue, client):
        return await outcomes_of(queue.stream_async(partial(get, client), urls))

    results, _ = run_attached(job, answer)
    assert results.count(200) == 2399


def test_a_path_that_works_is_spared_when_many_optional_ones_are_spent(logged):
    async def job(queue, client):
        async def fetch(number):
            with suppress(httpx.HTTPError):
                await get(client, f"/paid/{name_of(number)}")
            return await get(client, f"/free/{number}")

        return await outcomes_of(queue.stream_async(fetch, range(1000)))

    results, sent = run_attached(job, only_paid_is_spent)
    assert results == [200] * 1000
    assert count_sent(sent, "paid") < 30
    assert not any("is back" in line for line in logged())


def test_the_probe_of_a_spent_path_does_not_make_one_unpaid_order_a_proof():
    def answer(now, request):
        is_unpaid = request.url.path == "/orders/5"
        unpaid = httpx.Response(402, json={"error": "insufficient balance"})
        return unpaid if is_unpaid else only_paid_is_spent(now, request)

    async def job(queue, client):
        statuses = []
        for number in range(10):
            if number % 5 == 0:
                await asyncio.sleep(20)
                await getting(["/paid/1"])(queue, client)
            statuses.append((await client.post(f"/orders/{number}")).status_code)
        return statuses

    statuses, _ = run_attached(job, answer)
    assert statuses.count(200) == 9


async def then_cleaning_up(client, number):
    try:
        await get(client, f"/paid/{number}")
    finally:
        await get(client, f"/free/{number}")


async def both_at_once(client, number):
    await asyncio.gather(get(client, f"/paid/{number}"), get(client, f"/free/{number}"))


async def wrapping_the_error(client, number):
    await get(client, f"/free/{number}")
    try:
        await get(client, f"/paid/{number}")
    except httpx.HTTPError as error:
        raise RuntimeError(number) from error


async def between_own_errors(client, number):
    await get(client, f"/free/{number}")
    if number % 2:
        raise ValueError(await asyncio.sleep(1))
    await get(client, f"/paid/{number}")


async def in_a_task_group(client, number):
    if not hasattr(asyncio, "TaskGroup"):
        return await both_at_once(client, number)
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(then_cleaning_up(client, number))
    except Exception as errors:
        raise RuntimeError(number) from errors


@pytest.mark.parametrize(
    "fetch", [then_cleaning_up, both_at_once, wrapping_the_error, between_own_errors, in_a_task_group]
)
def test_a_stream_stops_for_a_spent_path_although_other_requests_of_its_tasks_succeed(fetch):
    async def job(queue, client):
        with pytest.raises(GaveUp, match="credit"):
            async for number, _ in queue.stream_async(partial(fetch, client), itertools.count()):
                assert number < 500

    run_attached(job, only_paid_is_spent)


def test_paths_that_were_spared_are_given_up_together_once_their_credit_is_spent_too():
    pages = [f"/page/{name_of(number)}" for number in range(100)]

    async def job(queue, client):
        await getting(["/paid/1", *pages])(queue, client)
        await asyncio.sleep(100)
        await getting(pages)(queue, client)

    def answer(now, request):
        return no_credit() if now > 100 else only_paid_is_spent(now, request)

    _, sent = run_attached(job, answer, concurrency=1)
    assert sum(now > 100 for now, _ in sent) == 3


def test_credit_that_comes_back_at_several_paths_is_told_of_once(logged):
    async def job(queue, client):
        for number in range(120):
            await asyncio.sleep(1)
            await getting([f"/{'abcd'[number % 4]}"])(queue, client)

    run_attached(job, lambda now, request: no_credit() if 20 < now < 100 else 200)
    assert sum("is back" in line for line in logged()) == 1
