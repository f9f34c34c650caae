"""Whose limit is it? One host may keep one for each credential, endpoint or model, or one for all."""

import asyncio
import gc
import itertools
import logging

import pytest

from taskqueue import AutoRate, GaveUp, KeyLimits

from .jobs import httpx, now, run_attached

NO_CREDIT = {"error": {"code": "insufficient_quota"}}


def as_customer(name):
    return {"Authorization": f"Bearer secret-of-{name}"}


def is_from(request, name):
    return request.headers["Authorization"].endswith(name)


async def outcomes(queue, send, arguments):
    """For each argument, its task's error or the time at which it succeeded."""

    async def call(argument):
        (await send(argument)).raise_for_status()
        return now()

    return await asyncio.gather(*(queue.add_async(call, it) for it in arguments), return_exceptions=True)


@pytest.mark.parametrize(
    "refusal",
    [{"headers": {"Retry-After": "7200"}}, {"json": NO_CREDIT}],
    ids=["long wait", "no credit"],
)
def test_one_customers_spent_quota_stops_no_other(refusal, caplog):
    async def job(queue, client):
        return await outcomes(queue, lambda name: client.get("/", headers=as_customer(name)), "AB" * 100)

    def answer(at, request):
        return httpx.Response(429, **refusal) if is_from(request, "A") else 200

    with caplog.at_level(logging.DEBUG, "taskqueue"):
        results, sent = run_attached(job, answer)
    assert all(isinstance(result, (GaveUp, httpx.HTTPStatusError)) for result in results[::2])
    assert max(results[1::2]) < 15
    assert sum(is_from(request, "A") for _, request in sent) < 10
    assert "secret" not in caplog.text


def test_one_customers_wait_holds_no_other():
    async def job(queue, client):
        return await outcomes(queue, lambda name: client.get("/", headers=as_customer(name)), "AB" * 300)

    def answer(at, request):
        is_refused = is_from(request, "A") and 1 < at < 60
        return httpx.Response(429, headers={"Retry-After": "60"}) if is_refused else 200

    results, _ = run_attached(job, answer)
    assert 60 < max(results[::2]) < 100
    assert max(results[1::2]) < 20


def test_a_limit_of_the_host_holds_new_customers_too():
    async def job(queue, client):
        names = [str(number // 3) for number in range(300)]
        return await outcomes(queue, lambda name: client.get("/", headers=as_customer(name)), names)

    def answer(at, request):
        return httpx.Response(429, headers={"Retry-After": str(round(60 - at))}) if 1 < at < 59 else 200

    results, sent = run_attached(job, answer)
    assert max(results) < 120
    assert sum(1.2 < at < 59 for at, _ in sent) < 5


def test_a_signature_that_never_recurs_makes_no_party():
    nonces = itertools.count()

    async def job(queue, client):
        return await outcomes(queue, lambda _: client.get("/", headers=as_customer(next(nonces))), range(200))

    def answer(at, request):
        return httpx.Response(429, headers={"Retry-After": "20"}) if 1 < at < 20 else 200

    results, sent = run_attached(job, answer)
    assert max(results) < 60
    assert not any(1.2 < at < 20 for at, _ in sent)


@pytest.mark.parametrize("header", ["Authorization", "Signature"])
def test_a_signers_first_request_shares_the_waits_of_its_later_ones(header):
    nonces = itertools.count()

    def sign(request):
        request.headers[header] = str(next(nonces))
        return request

    async def job(queue, client):
        client.auth = sign
        first = asyncio.ensure_future(client.get("/1"))
        await asyncio.sleep(1)
        await asyncio.gather(first, client.get("/2"))

    def answer(at, request):
        return httpx.Response(429, headers={"Retry-After": "20"}) if at < 20 else 200

    _, sent = run_attached(job, answer)
    assert [at >= 20 for at, _ in sent] == [False, True, True]


def test_a_limit_given_for_a_host_holds_for_all_its_parties_and_its_stats_sum_them():
    async def job(queue, client):
        await outcomes(queue, lambda name: client.get("/", headers=as_customer(name)), "ABC" * 10)
        return queue.stats(key="api.example")

    stats, sent = run_attached(job, per_key=KeyLimits(rate="2/s"))
    assert all(later - earlier >= 0.999 for (earlier, _), (later, _) in zip(sent, sent[2:], strict=False))
    assert stats.succeeded == 30


@pytest.mark.parametrize(
    "request_for",
    [
        lambda model: {"url": "/v1/chat/completions", "json": {"model": model}},
        lambda model: {"url": f"/openai/deployments/{model}/chat/completions"},
        lambda model: {"url": f"/v1beta/models/{model}:generateContent"},
    ],
    ids=["body", "azure", "gemini"],
)
def test_one_models_wait_holds_no_other(request_for):
    async def job(queue, client):
        return await outcomes(queue, lambda model: client.post(**request_for(model)), ["big", "small"] * 50)

    def answer(at, request):
        is_refused = at < 20 and "big" in f"{request.url} {request.content}"
        return httpx.Response(429, headers={"Retry-After": "20"}) if is_refused else 200

    results, _ = run_attached(job, answer)
    assert min(results[::2]) > 20
    assert max(results[1::2]) < 10


def test_the_stats_of_a_host_sum_the_models_of_an_sdk():
    async def job(queue, client):
        def send(model):
            return client.post("/v1/messages", json={"model": model}, headers={"x-stainless-lang": "python"})

        await outcomes(queue, send, ["big", "small", "small"])
        return queue.stats(key="api.example"), queue.stats(key=("api.example", "small"))

    (of_host, of_model), _ = run_attached(job)
    assert (of_host.succeeded, of_host.requests.started, of_model.succeeded) == (3, 3, 2)


def spent_for_a_day(**more):
    return {"X-RateLimit-Limit": "30", "X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "86400", **more}


@pytest.mark.parametrize("names_it", [{}, {"X-RateLimit-Resource": "search"}], ids=["unnamed", "named"])
def test_an_endpoint_that_is_spent_stops_no_other(names_it):
    async def job(queue, client):
        await outcomes(queue, client.get, ["/repos/1", "/search"])
        return await outcomes(queue, client.get, ["/search"] * 20 + [f"/repos/{it}" for it in range(50)])

    def answer(at, request):
        is_search = request.url.path == "/search"
        return httpx.Response(200, headers=spent_for_a_day(**names_it) if is_search else {})

    results, _ = run_attached(job, answer)
    assert sum(isinstance(result, GaveUp) for result in results[:20]) >= 18
    assert max(results[20:]) < 10


@pytest.mark.parametrize(("more", "trials"), [({}, 1), ({"X-RateLimit-Global": "true"}, 0)])
def test_a_wait_for_the_whole_host_is_tested_by_one_call_at_most(more, trials):
    paths = ["/a", "/b", "/c"]

    async def job(queue, client):
        await outcomes(queue, client.get, paths)
        await asyncio.sleep(5)
        first = asyncio.ensure_future(outcomes(queue, client.get, ["/a"]))
        await asyncio.sleep(1)
        return await outcomes(queue, client.get, paths * 5) + await first

    def answer(at, request):
        return httpx.Response(429, headers={"Retry-After": "100", **more}) if 5 < at < 100 else 200

    results, sent = run_attached(job, answer)
    assert min(results) > 100
    assert sum(5 < at < 100 for at, _ in sent) == 1 + trials


def test_a_reset_too_small_to_count_is_ignored():
    tiny = "0.00000000000000000001"
    headers = {f"x-ratelimit-{name}-requests": it for name, it in [("limit", "9"), ("remaining", "0")]}
    headers["x-ratelimit-reset-requests"] = tiny
    headers |= spent_for_a_day(**{"X-RateLimit-Reset": tiny})

    async def job(queue, client):
        return await outcomes(queue, client.get, ["/"] * 20)

    results, _ = run_attached(job, lambda at, request: httpx.Response(200, headers=headers), latency=0)
    assert max(results) < 30


@pytest.mark.parametrize(("limit", "window"), [(5, 1), (60, 60), (100, 10)])
def test_a_quota_with_no_reset_brings_no_more_refusals_than_none(limit, window):
    def refusals(is_stated):
        used = {}

        def answer(at, request):
            count = used[at // window] = used.get(at // window, 0) + 1
            stated = {"X-RateLimit-Limit": str(limit), "X-RateLimit-Remaining": str(max(0, limit - count))}
            return httpx.Response(200 if count <= limit else 429, headers=stated if is_stated else {})

        async def job(queue, client):
            return await outcomes(queue, client.get, ["/"] * 600)

        results, sent = run_attached(job, answer, latency=0.3)
        assert max(results) < 2 * 600 / limit * window
        return len(sent) - 600

    assert refusals(is_stated=True) <= refusals(is_stated=False)


@pytest.mark.parametrize("second_begins_at", [0.01, 0.5])
def test_a_wait_for_a_new_credential_holds_its_other_requests(second_begins_at):
    def answer(at, request):
        is_refused = request.headers["Authorization"] == "new" and request.url.path == "/1" and at < 5
        return httpx.Response(429, headers={"Retry-After": "20"}) if is_refused else 200

    async def job(queue, client):
        async def get(path, after):
            await asyncio.sleep(after)
            await client.get(path, headers={"Authorization": "new"})

        await client.get("/0", headers={"Authorization": "old"})
        await asyncio.gather(get("/1", 0), get("/2", second_begins_at), get("/3", 2))

    _, sent = run_attached(job, answer, latency=0.2)
    assert not [at for at, _ in sent if 0.6 < at < 20]


def test_one_customers_wait_keeps_no_other_from_probing_a_held_host():
    def answer(at, request):
        if request.url.path == "/limited":
            return httpx.Response(429, headers={"Retry-After": "600"})
        return 500 if request.url.path == "/broken" else 200

    async def job(queue, client):
        for name in "aabb":
            await client.get("/items", headers=as_customer(name))
        waiting = [asyncio.create_task(client.get("/limited", headers=as_customer("a")))]
        await asyncio.sleep(1)
        for _ in range(3):
            await client.post("/broken", headers=as_customer("b"))
        waiting.append(asyncio.create_task(client.get("/limited", headers=as_customer("a"))))
        await asyncio.sleep(1)
        await client.post("/items", headers=as_customer("b"))
        for task in waiting:
            task.cancel()
        return now()

    assert run_attached(job, answer)[0] < 10


def test_a_probe_that_moves_to_its_own_party_leaves_no_gate_waiting_for_it():
    def answer(at, request):
        return 429 if 1 < at < 10.1 else 200

    async def job(queue, client):
        await client.get("/items", headers=as_customer("first"))
        await client.get("/items")
        await asyncio.sleep(1)
        await asyncio.wait([refused := asyncio.create_task(client.get("/items"))], timeout=4)
        refused.cancel()
        await asyncio.sleep(10 - now())
        probe = asyncio.create_task(client.get("/items", headers=as_customer("new")))
        await asyncio.sleep(0.15)
        await asyncio.gather(probe, client.get("/items", headers=as_customer("new")))
        await client.get("/items")
        return now()

    assert run_attached(job, answer, latency=0.2)[0] < 30


def test_a_new_credential_that_tries_an_endpoint_leaves_room_for_the_next_trial():
    is_stopped = False

    async def answer(at, request):
        await asyncio.sleep(float(request.url.params.get("seconds", 0.1)))
        is_refused = is_stopped and request.url.path == "/a"
        return httpx.Response(429, headers={"Retry-After": "100"}) if is_refused else 200

    async def job(queue, client):
        async def stop_a():
            nonlocal is_stopped
            is_stopped = True
            await asyncio.wait([refused := asyncio.create_task(client.get("/a"))], timeout=2)
            refused.cancel()
            is_stopped = False

        async def get(path, name, after):
            await asyncio.sleep(after)
            await client.get(path, headers=as_customer(name))

        await get("/z", "old", 0)
        await asyncio.gather(client.get("/a"), client.get("/b"))
        await stop_a()
        in_both_slots = [get("/z?seconds=5", "old", 0) for _ in range(2)]
        await asyncio.gather(*in_both_slots, get("/b?seconds=1", "new", 1), get("/b", "new", 2))
        await client.get("/a")
        await client.get("/b")
        await asyncio.sleep(20)
        await stop_a()
        return (await asyncio.wait_for(client.get("/b"), 5)).status_code

    assert run_attached(job, answer, per_key=KeyLimits(2), patience=900)[0] == 200


def test_an_everyday_refusal_of_the_trial_does_not_make_the_endpoints_one():
    def answer(at, request):
        if request.url.path == "/search":
            return httpx.Response(429, headers={"Retry-After": "2000"}) if at < 2000 else 200
        return 429 if 1 < at < 2 else 200

    async def job(queue, client):
        await client.get("/items/0")
        await asyncio.sleep(1)
        search = asyncio.create_task(client.get("/search"))
        await asyncio.sleep(0.2)
        await asyncio.gather(*(client.get(f"/items/{number}") for number in range(20)))
        search.cancel()
        return now()

    assert run_attached(job, answer)[0] < 30


def test_an_endpoint_whose_trial_was_served_takes_many_calls_at_once():
    async def job(queue, client):
        await outcomes(queue, client.get, ["/repos/1", "/search"])
        return await outcomes(queue, client.get, [f"/repos/{it}" for it in range(20)])

    def answer(at, request):
        return httpx.Response(200, headers=spent_for_a_day() if request.url.path == "/search" else {})

    results, _ = run_attached(job, answer, latency=5)
    assert max(results) < 20


def test_customers_who_have_left_are_forgotten():
    async def objects_after(client, customers):
        for name in customers:
            for _ in range(5):
                await client.get("/items", headers=as_customer(name))
                await asyncio.sleep(1)
        await asyncio.sleep(3600)
        gc.collect()
        return len(gc.get_objects())

    async def job(queue, _):
        """The client that is given keeps every request."""
        transport = httpx.MockTransport(lambda _: httpx.Response(200))
        client = queue.attach(httpx.AsyncClient(transport=transport, base_url="https://api.example"))
        before = await objects_after(client, range(10))
        return await objects_after(client, range(10, 310)) - before

    assert run_attached(job)[0] < 1000


def test_a_refusal_that_is_over_does_not_hide_a_later_limit_of_the_host():
    def answer(at, request):
        wait = 1 if at < 1 else round(60 - at)
        return httpx.Response(429, headers={"Retry-After": str(wait)}) if at < 59 else 200

    async def job(queue, client):
        early = asyncio.create_task(client.get("/", headers=as_customer("early")))
        await asyncio.sleep(0.5)
        early.cancel()
        await asyncio.sleep(5)
        calls = []
        for name in range(20):
            calls += [asyncio.create_task(client.get("/", headers=as_customer(name))) for _ in range(2)]
            await asyncio.sleep(1)
        await asyncio.gather(*calls)

    _, sent = run_attached(job, answer)
    assert sum(1 < at < 59 for at, _ in sent) < 5


def test_the_retry_of_a_credentials_first_request_keeps_a_wait_that_came_meanwhile():
    replies = {"/first": httpx.Response(500), "/second": httpx.Response(429, headers={"Retry-After": "20"})}

    async def answer(at, request):
        await asyncio.sleep(2 if request.url.path == "/first" else 0.1)
        return replies.pop(request.url.path, 200)

    async def job(queue, client):
        await client.get("/", headers=as_customer("old"))
        await asyncio.gather(*(client.get(path, headers=as_customer("new")) for path in replies))

    _, sent = run_attached(job, answer)
    first_at, retried_at = (at for at, request in sent if request.url.path == "/first")
    assert first_at < 1 and retried_at > 20


def test_a_long_wait_for_the_only_endpoint_starts_no_more_tasks():
    def answer(at, request):
        return httpx.Response(429, headers={"Retry-After": "100"}) if 1 < at < 100 else 200

    async def job(queue, client):
        calls = asyncio.ensure_future(outcomes(queue, client.get, ["/items"] * 1000))
        await asyncio.sleep(30)
        running = queue.stats().running
        await calls
        return running

    assert run_attached(job, answer)[0] < 100


def test_a_call_that_was_under_way_does_not_show_that_the_credit_is_back():
    async def answer(at, request):
        if request.url.query == b"slow":
            return await asyncio.sleep(2, 200)
        return await asyncio.sleep(1, httpx.Response(429, json=NO_CREDIT))

    async def job(queue, client):
        await outcomes(queue, client.get, ["/?spent", "/?slow"])
        return await outcomes(queue, client.get, ["/?later"])

    (later,), sent = run_attached(job, answer)
    assert isinstance(later, GaveUp)
    assert [request.url.query for _, request in sent] == [b"spent", b"slow"]


def test_a_long_run_of_one_customers_items_does_not_hide_the_next_customers():
    def answer(at, request):
        is_spent = request.headers["authorization"] == "spent" and at < 1000
        return httpx.Response(429, headers={"Retry-After": "1000"}) if is_spent else 200

    async def job(queue, client):
        async def fetch(number):
            await client.get(
                f"/items/{number}", headers={"authorization": "spent" if number < 100 else "fresh"}
            )
            return now()

        return await asyncio.gather(*(queue.add_async(fetch, number) for number in range(300)))

    ended_at, _ = run_attached(job, answer)
    assert max(ended_at[100:]) < 10


def test_a_credential_with_a_low_rate_of_its_own_slows_no_other():
    served_at = [-1.0]

    def answer(at, request):
        if not is_from(request, "A"):
            return 200
        if at < served_at[-1] + 1:
            return 429
        served_at.append(at)
        return 200

    async def job(queue, client):
        return await outcomes(queue, lambda name: client.get("/", headers=as_customer(name)), "ABCD" * 150)

    results, sent = run_attached(job, answer)
    assert all(isinstance(result, float) for result in results)
    assert max(at for number, at in enumerate(results) if number % 4) < 30
    assert sum(is_from(request, "A") for _, request in sent) < 1.4 * 150


def test_a_rule_of_an_automatic_rate_is_asked_about_a_hosts_requests():
    asked = []

    async def job(queue, client):
        return await outcomes(queue, client.get, "/")

    statuses = iter([429, 200])
    run_attached(job, lambda at, request: next(statuses), rate=AutoRate(on=asked.append))
    assert [failure.value.status_code for failure in asked] == [429]
