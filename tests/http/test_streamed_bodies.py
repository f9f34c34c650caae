"""Bodies that come bit by bit, from a mock on virtual time."""

import asyncio
import gc

import pytest

from .jobs import httpx, now, run_attached

TODAY = "Mon, 05 Jan 2026 10:00:00 GMT"
YESTERDAY = "Sun, 04 Jan 2026 10:00:00 GMT"


async def pieces(*contents):
    for content in contents:
        if isinstance(content, Exception):
            raise content
        yield content
        await asyncio.sleep(10)


@pytest.mark.parametrize(("modified", "is_resumed"), [(YESTERDAY, True), (TODAY, False)])
def test_the_rest_of_a_file_that_has_just_been_rewritten_is_not_taken(modified, is_resumed):
    def answer(at, request):
        if "range" in request.headers:
            headers = {"date": TODAY, "last-modified": modified, "content-range": "bytes 4-7/8"}
            return httpx.Response(206, headers=headers, content=pieces(b"5678"))
        headers = {"date": TODAY, "last-modified": YESTERDAY, "content-length": "8", "accept-ranges": "bytes"}
        return httpx.Response(200, headers=headers, content=pieces(b"1234", httpx.ReadError("reset")))

    async def job(queue, client):
        try:
            return (await client.get("/file")).content
        except httpx.ReadError:
            return None

    assert run_attached(job, answer)[0] == (b"12345678" if is_resumed else None)


@pytest.mark.parametrize(("path", "payload"), [("/ask", {"query": "x"}), ("/v1/chat", {"model": "small"})])
def test_the_first_line_of_streamed_json_does_not_wait_for_the_others(path, payload):
    def answer(at, request):
        lines = pieces(*[b'{"text": "hello"}\n'] * 100)
        return httpx.Response(200, headers={"content-type": "application/json"}, content=lines)

    async def job(queue, client):
        async with client.stream("POST", path, json=payload) as response:
            return await anext(response.aiter_lines()), now()

    assert run_attached(job, answer, latency=1)[0] == ('{"text": "hello"}', 1)


@pytest.mark.parametrize("before_break", [[b"abc"], [b"abc", b"def"]], ids=["halfway", "after its last byte"])
@pytest.mark.parametrize("is_read_in_task", [True, False])
def test_a_download_is_resumed_wherever_it_is_read(before_break, is_read_in_task):
    bodies = iter([[*before_break, httpx.ReadError("")], [b"abc", b"def"]])

    async def job(queue, client):
        async def download():
            response = await client.send(client.build_request("GET", "/file"), stream=True)
            if is_read_in_task:
                await response.aread()
            return response

        return await (await queue.add_async(download)).aread()

    content, _ = run_attached(job, lambda at, request: httpx.Response(200, content=pieces(*next(bodies))))
    assert content == b"abcdef"


def test_the_reader_of_a_feed_that_has_fallen_silent_gets_its_timeout():
    async def job(queue, client):
        lines = []
        async with client.stream("GET", "/feed") as response:
            with pytest.raises(httpx.ReadTimeout):
                async for line in response.aiter_lines():
                    lines.append(line)
        return lines

    def answer(at, request):
        return httpx.Response(200, content=pieces(b"first\n", httpx.ReadTimeout("")))

    lines, sent = run_attached(job, answer)
    assert (lines, len(sent)) == (["first"], 2)


def test_a_response_that_is_closed_halfway_does_not_seem_to_have_ended():
    async def job(queue, client):
        async with client.stream("GET", "/file") as response:
            reader = response.aiter_bytes()
            await anext(reader)
        with pytest.raises(httpx.ReadError):
            await anext(reader)

    run_attached(job, lambda at, request: httpx.Response(200, content=pieces(b"1234", b"5678")))


def test_a_hook_can_turn_a_download_down_before_its_body_is_read():
    async def turn_down(response):
        raise LookupError("this is no page")

    async def job(queue, client):
        client.event_hooks["response"].append(turn_down)
        with pytest.raises(LookupError):
            await client.get("/film")
        return now()

    assert run_attached(job, lambda *_: httpx.Response(200, content=pieces(b"1234")), latency=1)[0] == 1


def test_a_response_that_is_dropped_halfway_closes_its_connection():
    closed = []

    class Connection(httpx.AsyncByteStream):
        async def __aiter__(self):
            while True:
                yield b"piece"

        async def aclose(self):
            closed.append(True)

    async def job(queue, client):
        response = await client.send(client.build_request("POST", "/items"), stream=True)
        response.pieces = response.aiter_raw()  # A cycle, as in the stream of an SDK.
        await anext(response.pieces)
        await asyncio.sleep(1)  # The loop lets go of the mock's result.
        del response
        gc.collect()
        await asyncio.sleep(1)
        return len(closed)

    assert run_attached(job, lambda *_: httpx.Response(200, stream=Connection()))[0] == 1
