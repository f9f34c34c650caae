"""Which requests may pass a cap that the queue has found, because to wait for it could be a deadlock."""

import asyncio
import contextlib

import pytest

from .jobs import httpx, now, run_attached


def test_a_blocking_request_in_a_coroutine_does_not_wait_for_calls_on_its_own_loop():
    blocking = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(201)))

    async def job(queue, client):
        queue.attach(blocking)
        others = [queue.add_async(client.post, "/items") for _ in range(8)]
        await asyncio.sleep(1)
        status = blocking.post("https://api.example/items").status_code
        at = now()
        await asyncio.gather(*others)
        return status, at

    assert run_attached(job, latency=3)[0] == (201, 1)


@pytest.mark.parametrize("is_open", [False, True])
def test_an_open_response_lends_its_slot_to_one_request_at_a_time(is_open):
    async def pieces():
        yield b"one\n"

    def answer(at, request):
        return httpx.Response(200, content=pieces()) if request.url.host == "list.example" else 200

    async def job(queue, client):
        async with client.stream("GET", "https://list.example") if is_open else contextlib.nullcontext():
            began = now()
            await asyncio.gather(*(queue.add_async(client.post, "/items") for _ in range(30)))
        return began

    began, sent = run_attached(job, answer, latency=3)
    in_first_round = [at for at, request in sent if request.method == "POST" and at < began + 3]
    assert len(in_first_round) <= 5 + is_open  # A new endpoint's first call, and the four that may follow.


def test_responses_that_stay_open_until_all_have_come_do_not_fill_a_found_cap_for_ever():
    serving = 0

    async def pieces():
        yield b"whole"

    async def answer(at, request):
        nonlocal serving
        if serving >= 4:
            return await asyncio.sleep(0.02, 429)
        serving += 1
        await asyncio.sleep(0.3)
        serving -= 1
        return httpx.Response(200, content=pieces())

    async def job(queue, client):
        requests = [client.build_request("GET", f"/files/{number}") for number in range(60)]
        opening = asyncio.gather(*(client.send(request, stream=True) for request in requests))
        return [await response.aread() for response in await asyncio.wait_for(opening, 60)]

    assert run_attached(job, answer)[0] == [b"whole"] * 60
