"""A coroutine that waits for a model when its loop is left gets no further, and its reply is kept."""

import asyncio
import threading
from contextlib import asynccontextmanager, suppress

import pytest

from taskqueue import http_queue
from taskqueue.testing import VirtualClock
from tests.support.models import WAYS, Models, request_for
from tests.support.tasks import PATIENCE

httpx = pytest.importorskip("httpx")

ITEMS = ["quick", "slow"]


class Job:
    """On virtual time. The prompt "quick" takes a second, and any other `seconds`."""

    def __init__(self, path, seconds=10, waits_in_body=False):
        self.api = Models()
        self.acted_on = []
        self._path = path
        self._seconds = seconds
        self._waits_in_body = waits_in_body
        self.client = httpx.AsyncClient(
            transport=httpx.MockTransport(self._handle), base_url="https://api.example"
        )

    async def _handle(self, request):
        status, body, headers = self.api.answer(request.url.raw_path.decode(), request.content)
        seconds = 1 if b'"quick"' in request.content else self._seconds

        async def pieces():
            yield body[:10]
            await asyncio.sleep(seconds * self._waits_in_body)
            yield body[10:]

        await asyncio.sleep(seconds * (not self._waits_in_body))
        return httpx.Response(
            status, headers={name: str(it) for name, it in headers.items()}, content=pieces()
        )

    async def ask(self, prompt, way="chat"):
        path, body = request_for(way, prompt)
        async with self.client.stream("POST", path, content=body) as response:
            await response.aread()
        self.acted_on.append(prompt)

    def run(self, fn, leave=None, **settings):
        """Gives the seconds until the queue had ended. `leave` says how to leave at the first result."""
        clock = VirtualClock(patience=PATIENCE)

        async def main():
            with suppress(asyncio.CancelledError):
                async with http_queue(clock=clock, **{"rate": None} | settings) as queue:
                    async for _, task in queue.stream_async(fn, ITEMS, journal=self._path, version=1):
                        task.result()
                        if leave == "cancel":
                            raise asyncio.CancelledError
                        if leave == "break":
                            break

        clock.run(main())
        return clock.now()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("waits_in_body", [False, True])
def test_it_is_paid_for_once_and_acted_on_once(tmp_path, way, waits_in_body):
    job = Job(tmp_path / "job.db", waits_in_body=waits_in_body)
    assert job.run(lambda item: job.ask(item, way), leave="break") == pytest.approx(10)
    assert job.acted_on == ["quick"]
    job.run(lambda item: job.ask(item, way))
    assert job.api.prompts == job.acted_on == ITEMS


def test_so_are_all_the_calls_that_a_task_has_in_flight(tmp_path):
    job = Job(tmp_path / "job.db")

    async def ask_twice(item):
        await asyncio.gather(job.ask(item), job.ask(item))

    job.run(ask_twice, leave="break")
    job.run(ask_twice)
    assert sorted(job.api.prompts) == sorted(2 * ITEMS)


def run_twice_with_a_second_branch(job, ask, second_begins_at):
    """The slow item has the second branch, and the first run leaves its loop early."""

    async def ask_later():
        await asyncio.sleep(second_begins_at)
        await job.ask("second")

    async def work(item):
        await asyncio.gather(ask(item), *([ask_later()] if item == "slow" else []))

    job.run(work, leave="break")
    job.run(work)


def test_the_first_of_two_branches_does_not_act_while_the_second_waits(tmp_path):
    job = Job(tmp_path / "job.db")
    run_twice_with_a_second_branch(job, job.ask, second_begins_at=0.5)
    assert job.api.prompts == job.acted_on == [*ITEMS, "second"]


def test_a_branch_that_runs_out_of_its_own_time_does_not_cut_off_another(tmp_path):
    job = Job(tmp_path / "job.db")

    async def ask_in_time(item):
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(job.ask(item), 10.5)

    run_twice_with_a_second_branch(job, ask_in_time, second_begins_at=0.9)
    assert job.api.prompts == [*ITEMS, "second"]


def test_a_reply_that_nobody_is_reading_spares_no_task(tmp_path):
    job = Job(tmp_path / "job.db", seconds=0)

    async def work(item):
        path, body = request_for("chat, streamed", item)
        async with job.client.stream("POST", path, content=body):
            await asyncio.sleep(30 * (item == "slow"))

    assert job.run(work, leave="break") == pytest.approx(1)


def test_a_call_that_waits_for_its_turn_is_not_sent(tmp_path):
    job = Job(tmp_path / "job.db", seconds=0)

    async def ask_until_stopped(item):
        await job.ask(item)
        while item == "slow":
            await job.ask(item)

    assert job.run(ask_until_stopped, leave="break", rate="3/min") == pytest.approx(1, abs=0.5)


def test_a_call_that_fails_meanwhile_does_not_reach_the_function(tmp_path):
    job = Job(tmp_path / "job.db")
    job.api.before = lambda prompt: (400, b"{}", {}) if prompt == "slow" else None
    job.run(job.ask, leave="break")
    assert job.acted_on == ["quick"]


def test_a_reply_is_awaited_for_a_minute_at_most(tmp_path):
    job = Job(tmp_path / "job.db", seconds=3600)
    assert job.run(job.ask, leave="break") == pytest.approx(61)


def test_a_cancel_such_as_ctrl_c_waits_for_none(tmp_path):
    job = Job(tmp_path / "job.db")
    assert job.run(job.ask, leave="cancel") == pytest.approx(1)


@asynccontextmanager
async def asking_openai(url, is_streamed):
    openai = pytest.importorskip("openai")

    async def ask(prompt):
        messages = [{"role": "user", "content": prompt}]
        reply = await client.chat.completions.create(model="small", messages=messages, stream=is_streamed)
        return [chunk async for chunk in reply] if is_streamed else reply

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="dummy") as client:
        yield ask


@asynccontextmanager
async def asking_aiohttp(url, is_streamed):
    aiohttp = pytest.importorskip("aiohttp")

    async def ask(prompt):
        path, body = request_for("chat, streamed" if is_streamed else "chat", prompt)
        async with session.post(url + path, data=body) as response:
            return await response.read()

    async with aiohttp.ClientSession() as session:
        yield ask


@pytest.mark.parametrize("asking", [asking_openai, asking_aiohttp])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_real_clients_after_a_break(tmp_path, asking, is_streamed):
    in_flight = threading.Event()
    has_left = threading.Event()
    acted_on = []

    def hold(prompt):
        if prompt == "slow":
            in_flight.set()
        (has_left if prompt == "slow" else in_flight).wait(PATIENCE)

    async def main(url):
        async def work(item):
            await ask(item)
            acted_on.append(item)

        async with asking(url, is_streamed) as ask, http_queue() as queue:
            async for _ in queue.stream_async(work, ITEMS, journal=tmp_path / "job.db", version=1):
                if not has_left.is_set():
                    break
            has_left.set()

    with Models().serving() as api:
        api.before = hold
        asyncio.run(main(api.url))
        asyncio.run(main(api.url))
    assert api.prompts == acted_on == ITEMS
