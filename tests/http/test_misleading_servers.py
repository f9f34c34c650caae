"""Failures that look like a limit or an outage, and are none. They must cost little time and few calls."""

import asyncio
import heapq
import math
import random
from collections import Counter

import pytest

from tests.benchmarks.limiters import TokenBucket
from tests.benchmarks.simulation import simulate

from .jobs import httpx, now, run_attached
from .test_sick_servers import failed, fetch_all, items, number_of


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("bad", [range(17, 41), range(58, 78), range(98, 137)], ids=str)
def test_a_run_of_items_that_are_always_refused_leaves_no_limit_behind(bad, status):
    async def answer(at, request):
        is_bad = number_of(request) in bad
        await asyncio.sleep(0.02 if is_bad else 1.3)
        return status if is_bad else 200

    ended = {}
    (errors, _), _ = run_attached(fetch_all(items(280), ended), answer)
    assert failed(errors) == {f"/items/{number}" for number in bad}
    assert max(at for url, at in ended.items() if errors[url] is None) < 45


@pytest.mark.parametrize("latency", [0.08, 2.8])
def test_a_refused_item_among_the_last_few_is_not_probed_as_an_outage_is(latency):
    async def answer(at, request):
        is_bad = number_of(request) == 355
        await asyncio.sleep(0.02 if is_bad else latency)
        return 503 if is_bad else 200

    (errors, _), sent = run_attached(fetch_all(items(364)), answer)
    assert failed(errors) == {"/items/355"}
    assert Counter(number_of(request) for _, request in sent)[355] < 60


@pytest.mark.parametrize("seed", range(4))
def test_an_endpoint_that_always_refuses_does_not_slow_the_others(seed):
    draw = random.Random(seed)
    took = []

    async def answer(at, request):
        is_bad = request.url.path.startswith("/reports")
        await asyncio.sleep(0.02 if is_bad else 0.8)
        return 503 if is_bad else 200

    async def job(queue, client):
        async def handle(path):
            began = now()
            if (await client.get(path)).status_code == 200:
                took.append(now() - began)

        handlers = []
        for number in range(700):
            await asyncio.sleep(draw.expovariate(9))
            path = f"/{'reports' if draw.random() < 0.06 else 'prices'}/{number}"
            handlers.append(asyncio.ensure_future(handle(path)))
        await asyncio.sleep(30)
        for handler in handlers:
            handler.cancel()
        await asyncio.wait(handlers)

    run_attached(job, answer)
    assert sorted(took)[int(0.9 * len(took))] < 1.3


def test_heavy_noise_that_names_waits_is_not_believed_again_and_again():
    def seconds_for(seed):
        draw = random.Random(seed)

        def answer(at, request):
            return httpx.Response(503, headers={"Retry-After": "1"}) if draw.random() < 0.23 else 200

        (errors, seconds), _ = run_attached(fetch_all(items(600)), answer, latency=0.14)
        assert not failed(errors)
        return seconds

    assert sum(map(seconds_for, range(16))) / 16 < 170


def test_a_limit_that_many_credentials_share_does_not_pass_for_noise():
    bucket = TokenBucket(11, 3)

    def answer(at, request):
        return httpx.Response(429, headers={"Retry-After": "1"}) if bucket.take(at) else 200

    async def job(queue, client):
        async def fetch(item):
            await client.get(f"/items/{item}", headers={"Authorization": f"Bearer {item}"})

        await asyncio.gather(*(queue.add_async(fetch, item) for item in range(700)))
        return now()

    took, sent = run_attached(job, answer, latency=0.4)
    assert took < 90 and len(sent) < 780


@pytest.mark.parametrize("workers", [5, 8, 12, 17, 26])
def test_posts_that_cannot_be_repeated_do_not_pile_up_at_a_server_with_few_workers(workers):
    draw = random.Random(workers)
    free_at = [0.0] * workers
    waits = []

    async def answer(at, request):
        begins = max(at, free_at[0])
        ends = begins + draw.uniform(0.5, 1.5)
        heapq.heapreplace(free_at, ends)
        waits.append(begins - at)
        await asyncio.sleep(ends - at)
        return 200

    async def job(queue, client):
        async for _, task in queue.stream_async(client.post, items(80 * workers)):
            task.result()
        return now()

    took, _ = run_attached(job, answer)
    assert sum(waits) / len(waits) < 0.55
    assert took < 100  # The work alone takes 80 s.


def test_posts_that_just_grow_slower_get_back_the_slots_that_were_cut_in_vain():
    async def answer(at, request):
        await asyncio.sleep(1 + number_of(request) / 20)
        return 200

    async def job(queue, client):
        async for _, task in queue.stream_async(client.post, items(250)):
            task.result()
        return now()

    took, _ = run_attached(job, answer)
    assert took < 320  # A pool of 8 takes 232 s.


@pytest.mark.parametrize(("quota", "window"), [(15, 900), (5, 1800)])
def test_an_item_that_meets_the_end_of_a_long_window_twice_is_not_lost(quota, window):
    used = Counter()

    def answer(at, request):
        used[at // window] += 1
        wait = {"Retry-After": str(int(window - at % window) + 1)}
        return httpx.Response(429, headers=wait) if used[at // window] > quota else 200

    (errors, _), _ = run_attached(fetch_all(items(100)), answer, latency=0.3)
    assert not failed(errors)


def test_bad_items_whose_status_varies_fail_as_soon_as_others():
    draw = random.Random(1)

    async def job(queue, client):
        async def fetch(url):
            (await client.get(url)).raise_for_status()

        tasks = [queue.add_async(fetch, url) for url in items(400)]
        return sum(map(bool, await asyncio.gather(*tasks, return_exceptions=True))), now()

    def answer(at, request):
        return draw.choice([500, 502]) if number_of(request) % 20 == 7 else 200

    (failures, took), _ = run_attached(job, answer, latency=0.1)
    assert failures == 20 and took < 150


def test_items_that_hung_before_an_outage_are_not_its_probes():
    served = {}

    async def answer(at, request):
        number = number_of(request)
        if number < 6 or (number >= 8 and at < 20):
            await asyncio.sleep(40)
            return httpx.ReadTimeout
        served[number] = at
        return 200

    run_attached(fetch_all(items(16)), answer)
    assert sorted(served) == list(range(6, 16))
    assert max(served.values()) < 160  # To probe with each of the six first takes 240 s.


@pytest.mark.parametrize(
    "reply",
    [429, 503, httpx.RemoteProtocolError, httpx.Response(429, headers={"Retry-After": "30"})],
    ids=repr,
)
def test_one_bad_item_of_a_plain_loop_fails_alone(reply):
    async def job(queue, client):
        get = queue.wrap(client.get)
        results = [(await asyncio.gather(get(url), return_exceptions=True))[0] for url in items(20)]
        return [getattr(it, "status_code", None) == 200 for it in results]

    are_served, _ = run_attached(job, lambda _, request: reply if number_of(request) == 5 else 200)
    assert are_served == [number != 5 for number in range(20)]


def test_items_that_each_name_a_wait_until_they_are_ready_are_all_served():
    first_asked_at = {}

    def answer(at, request):
        is_ready = at >= first_asked_at.setdefault(number_of(request), at) + 20
        return 200 if is_ready else httpx.Response(503, headers={"Retry-After": "5"})

    (errors, _), _ = run_attached(fetch_all(items(320), {}), answer)
    assert not failed(errors)


@pytest.mark.parametrize(
    ("status", "text"), [(402, "Insufficient balance"), (403, "Campaign budget exceeded")]
)
@pytest.mark.parametrize(
    ("turned_down", "most_sent"), [([0], 100), ([45], 100), (range(45, 100), 47)], ids=["first", "one", "all"]
)
def test_one_order_that_lacks_money_is_no_proof_of_spent_credit(status, text, turned_down, most_sent):
    async def job(queue, client):
        await asyncio.gather(
            *(queue.add_async(client.post, url) for url in items(100)), return_exceptions=True
        )

    def answer(_, request):
        return httpx.Response(status, json={"error": text}) if number_of(request) in turned_down else 200

    assert len(run_attached(job, answer, concurrency=1)[1]) == most_sent


def test_a_code_that_an_error_only_echoes_is_no_refusal():
    body = {"code": "ThrottlingException"}
    reply = httpx.Response(422, json={"detail": [{"msg": "Field required", "input": body}]})
    assert len(run_attached(lambda _, client: client.post("/errors", json=body), lambda *_: reply)[1]) == 1


def test_a_free_call_between_two_orders_does_not_show_that_there_is_credit():
    async def job(queue, client):
        async def order(url):
            await client.get(url)
            await client.post(url)

        await asyncio.gather(*(queue.add_async(order, url) for url in items(100)), return_exceptions=True)

    def answer(_, request):
        is_unpaid = request.method == "POST" and number_of(request) >= 5
        return httpx.Response(402, json={"error": "Insufficient balance"}) if is_unpaid else 200

    assert len(run_attached(job, answer, concurrency=1)[1]) < 20


def test_an_item_of_a_plain_loop_whose_three_calls_all_fail_does_so_alone():
    async def job(queue, client):
        async def work(url):
            await asyncio.gather(*(get(url) for _ in range(3)))

        async def get(url):
            (await client.get(url)).raise_for_status()

        return [
            (await asyncio.gather(queue.add_async(work, it), return_exceptions=True))[0] for it in items(30)
        ]

    errors, _ = run_attached(job, lambda _, request: 500 if number_of(request) == 3 else 200)
    assert [number for number, error in enumerate(errors) if error] == [3]


def test_a_stated_quota_is_used_up_in_each_window_although_calls_take_over_a_second():
    used = Counter()

    async def answer(at, _):
        window = at // 60
        used[window] += 1
        left = 300 - used[window]
        await asyncio.sleep(1.5)
        stated = {"limit": 300, "remaining": left, "reset": max(0, math.ceil(60 * (window + 1) - now()))}
        return httpx.Response(200, headers={f"x-ratelimit-{name}": str(it) for name, it in stated.items()})

    run_attached(fetch_all(items(900), {}), answer)
    assert list(used.values()) == [300] * 3


def test_the_last_try_of_a_bad_item_does_not_fail_new_work_that_has_met_an_outage():
    outage_ends_at = None

    async def answer(at, request):
        number = number_of(request)
        if number < 2:
            return await asyncio.sleep(1 + 5 * number, 500)
        return await asyncio.sleep(0.05, 500 if number >= 20 and at < outage_ends_at else 200)

    async def job(queue, client):
        nonlocal outage_ends_at
        first = [queue.add_async(client.get, url) for url in items(20)]
        await asyncio.wait(first[:2], return_when=asyncio.FIRST_COMPLETED)
        outage_ends_at = now() + 60
        return await asyncio.gather(*(queue.add_async(client.get, url) for url in items(120)[20:]))

    responses, _ = run_attached(job, answer)
    assert [response.status_code for response in responses] == [200] * 100


def end_and_losses_behind_a_balancer(failure, share, seconds_to_fail, **settings):
    """That share of all tries goes to a machine that is dead."""
    draw = random.Random(0)

    async def answer(at, request):
        is_dead = draw.random() < share
        await asyncio.sleep(seconds_to_fail if is_dead else 0.2)
        return failure if is_dead else 200

    ended = {}
    (errors, _), _ = run_attached(fetch_all(items(1000), ended), answer, **settings)
    return max(ended.values()), len(failed(errors))


@pytest.mark.parametrize("status", [502, 503])
def test_one_dead_machine_of_two_is_not_taken_for_a_limit(status):
    end, losses = end_and_losses_behind_a_balancer(status, 0.5, 0.2, concurrency=8)
    assert end < 400  # A pool of eight takes about 180 s.
    assert losses <= 6  # It would lose the one in 512 that fails nine times.


@pytest.mark.parametrize("share", [0.25, 0.5])
def test_a_machine_that_hangs_does_not_cost_the_others_their_slots(share):
    end, losses = end_and_losses_behind_a_balancer(httpx.ReadTimeout, share, 10, concurrency=8)
    seconds_in_timeouts = 1000 * share / (1 - share) * 10
    assert end < 1.4 * seconds_in_timeouts / 8
    assert losses <= 6


def test_items_that_stood_at_the_back_of_the_line_are_not_taken_for_bad_ones():
    """A slow bucket refuses them a few times early on, and at the end they all compete for it."""
    _, result = simulate("silent rate, windows of 2 to 15 min", 10008)
    assert result.errors == []
