"""Under default settings, a server in trouble costs time and never work. Whole jobs, in virtual time."""

import asyncio
import gc
import logging
import random
from collections import Counter, deque
from dataclasses import dataclass, field

import pytest

from taskqueue import GaveUp, KeyLimits, TaskFailed, current, http_queue
from taskqueue.testing import VirtualClock

from .server import Answer

httpx = pytest.importorskip("httpx")


@dataclass
class Run:
    sent: list[float] = field(default_factory=list)
    tries: Counter = field(default_factory=Counter)
    errors: dict[int, BaseException] = field(default_factory=dict)
    seconds: float = 0.0
    stats: object = None


@pytest.fixture(params=["tasks", "attached"])
def play(request):
    """Runs one call for each item against `answer(now, item)`, which gives a status or a response."""

    def play(answer, items, *, one_by_one=False, method="GET", host=lambda item: "api", **settings):
        clock, run = VirtualClock(), Run()
        random.seed(items)

        async def handle(sent):
            item = int(sent.url.path[1:])
            run.sent.append(clock.now())
            run.tries[item] += 1
            reply = answer(clock.now(), item)
            reply = await reply if asyncio.iscoroutine(reply) else await asyncio.sleep(0.05, reply)
            if isinstance(reply, type):
                raise reply("")
            return httpx.Response(reply) if isinstance(reply, int) else reply

        async def main():
            client = httpx.AsyncClient(transport=httpx.MockTransport(handle))

            async def call(item):
                (await client.request(method, f"https://{host(item)}.example/{item}")).raise_for_status()

            async with http_queue(clock=clock, **settings) as queue:
                if request.param == "attached":
                    queue.attach(client)
                view = queue.options(key=host) if "per_key" in settings else queue
                tasks = []
                for item in range(items):
                    tasks.append(view.add_async(call, item))
                    if one_by_one:
                        await asyncio.wait(tasks[-1:])
                results = await asyncio.gather(*tasks, return_exceptions=True)
                run.errors = {item: error for item, error in enumerate(results) if error is not None}
                run.seconds, run.stats = clock.now(), queue.stats()

        clock.run(main())
        return run

    return play


def window(count, seconds, status=429):
    """A server that allows so many calls in any so many seconds."""
    starts = deque([-seconds] * count, maxlen=count)

    def answer(now, item):
        if now < starts[0] + seconds:
            return status
        starts.append(now)
        return 200

    return answer


@pytest.mark.parametrize("failure", [500, 502, 503, 522, httpx.ConnectError, httpx.ReadTimeout], ids=str)
def test_three_minutes_of_outage(play, failure):
    run = play(lambda now, _: failure if 0.5 < now < 180.5 else 200, 500)
    assert not run.errors
    assert len(run.sent) - 500 < 100
    assert sum(5 < at < 180 for at in run.sent) < 30
    assert run.seconds < 220


def test_an_outage_during_the_last_item(play):
    run = play(lambda now, item: httpx.ConnectError if item == 9 and now < 300 else 200, 10, one_by_one=True)
    assert not run.errors and run.seconds < 311


@pytest.mark.parametrize("failure", [500, 503, httpx.ConnectError], ids=str)
@pytest.mark.parametrize("first", ["an outage", "a blip", "the same outage, but for one reply"])
def test_tasks_that_meet_a_second_outage_are_not_blamed(play, failure, first):
    served, down_until = [], 0.0
    outages = {"an outage": {100: 90, 295: 200}, "a blip": {100: 0.02, 297: 200}}.get(
        first, {290: 90, 291: 200}
    )

    def answer(now, item):
        nonlocal down_until
        if now < down_until:
            return failure
        served.append(item)
        down_until = now + outages.get(len(served), 0)
        return 200

    assert not play(answer, 300).errors


def test_refusals_use_up_none_of_the_retries_for_a_later_error(play):
    replies_when_alone = iter([502, 502, 200])

    def answer(now, item):
        if item != 5:
            return 200
        return 429 if now < 110 else next(replies_when_alone)

    run = play(answer, 100, rate="1/s")
    assert not run.errors
    assert run.sent[-1] - run.sent[-3] < 5


@pytest.mark.parametrize("items", [70, 71, 72])
def test_one_call_after_another_under_a_silent_window(play, items):
    assert not play(window(60, 60), items, one_by_one=True).errors


def test_a_server_that_only_slows_down(play):
    free_at = [0.0] * 4

    async def answer(now, item):
        free_at.append(done := max(now, free_at.pop(0)) + 0.2)
        await asyncio.sleep(min(1, done - now))
        return 200 if done - now <= 1 else httpx.ReadTimeout

    assert not play(answer, 400).errors


def test_a_gateway_that_times_out_above_two_a_second(play):
    assert not play(window(2, 1, 504), 200).errors


def test_costs_are_harmless_with_only_automatic_limits():
    clock = VirtualClock()

    async def call():
        current().set_cost(tokens=900)
        await asyncio.sleep(0.05)

    async def main():
        async with http_queue(clock=clock) as queue:
            await asyncio.gather(*(queue.options(cost=500).add_async(call) for _ in range(50)))

    clock.run(main())
    assert clock.now() < 5


def test_a_polite_cap_for_each_host_still_finds_the_rate(play):
    assert not play(window(1, 1), 200, per_key=KeyLimits(4)).errors


@pytest.mark.parametrize("failure", [500, httpx.ReadTimeout], ids=str)
@pytest.mark.parametrize("items", [1, 300])
def test_a_poisoned_item_ends_as_it_would_alone(play, failure, items):
    run = play(lambda _, item: failure if item == items // 2 else 200, items)
    assert list(run.errors) == [items // 2]
    assert run.tries[items // 2] <= 12 and run.seconds < 150


def test_the_dead_hosts_of_a_link_check_hold_nobody(play):
    run = play(lambda _, item: 200 if item % 3 else httpx.ConnectError, 150, host=str)
    assert list(run.errors) == list(range(0, 150, 3))
    assert max(run.tries.values()) < 35 and run.seconds < 150


def test_a_mistyped_address_does_not_wait_for_patience(play):
    run = play(lambda *_: httpx.ConnectError, 20)
    assert len(run.errors) == 20 and run.seconds < 150


def test_holding_never_repeats_an_unsafe_request(play):
    run = play(lambda now, _: 502 if 0.5 < now < 60 else 200, 300, method="POST")
    assert max(run.tries.values()) == 1 and 0 < len(run.errors) < 60


def test_a_given_count_stays_a_hard_bound(play):
    assert (
        max(play(lambda now, _: 503 if 0.06 < now < 600 else 200, 5, one_by_one=True, retry=3).tries.values())
        == 4
    )


def test_it_gives_up_after_its_patience_and_says_so_once(play, caplog):
    run = play(lambda now, _: 503 if now > 0.5 else 200, 500, patience=100)
    assert run.errors and all(isinstance(error, GaveUp) for error in run.errors.values())
    assert 100 < run.seconds < 115
    assert sum("gave up" in record.getMessage() for record in caplog.records) == 1


@pytest.mark.parametrize(
    ("status", "body", "most_sent"), [(429, {"error": {"code": "insufficient_quota"}}, 70), (401, {}, 130)]
)
def test_spent_credit_or_a_revoked_key_stops_the_batch(play, logged, status, body, most_sent):
    run = play(lambda _, item: httpx.Response(status, json=body) if item >= 10 else 200, 1000)
    assert len(run.errors) == 990 and len(run.sent) < most_sent
    assert isinstance(run.errors[999], GaveUp)
    assert sum("gave up" in line for line in logged()) == 1


@pytest.mark.parametrize("max_cooldown", [3600, None])
def test_it_never_calls_before_a_named_time(play, max_cooldown):
    def answer(now, item):
        return httpx.Response(429, headers={"Retry-After": "7200"}) if item == 1 and now < 7200 else 200

    run = play(answer, 5, one_by_one=True, max_cooldown=max_cooldown)
    assert not [at for at in run.sent if 1 < at < 7200]
    assert list(run.errors) == ([1, 2, 3, 4] if max_cooldown else [])


@pytest.mark.parametrize(("status", "text"), [(403, "You have exceeded a secondary rate limit"), (522, "")])
def test_refusals_that_looked_like_results_are_retried(status, text):
    clock = VirtualClock()
    request = httpx.Request("GET", "https://api.example")
    answers = [httpx.Response(200), httpx.Response(status, text=text, request=request)]

    async def main():
        async with http_queue(clock=clock) as queue:
            return await queue.add_async(lambda: asyncio.sleep(0, answers.pop()))

    assert clock.run(main()).status_code == 200
    assert (clock.now() >= 60) is (status == 403)


def test_a_request_that_can_never_pass_fails_once_and_alone(play):
    too_large = {"error": {"message": "Request too large for gpt", "code": "rate_limit_exceeded"}}
    run = play(lambda _, item: httpx.Response(429, json=too_large) if item == 7 else 200, 100)
    assert (list(run.errors), len(run.sent), run.stats.rate_decreases) == ([7], 100, 0)


def test_a_wait_on_a_404_holds_nothing(play):
    run = play(lambda *_: httpx.Response(404, headers={"Retry-After": "3599"}), 50)
    assert run.seconds < 10 and run.stats.cooldowns == 0


def test_one_answer_of_throttled_holds_and_retries(play):
    def throttled(result):
        return getattr(result, "status_code", None) == 420 and 30

    run = play(
        lambda now, _: 420 if now < 10 else 200, 5, one_by_one=True, method="POST", throttled=throttled
    )
    assert not run.errors and run.stats.throttled == 1 and 30 <= run.sent[1] < 35


def test_a_secret_in_a_url_reaches_no_log(server, queue, caplog):
    aiohttp = pytest.importorskip("aiohttp")
    url = server.script(Answer(429, {"Retry-After": "0.01", "X-Key": "SECRET"})).url + "/SECRET?key=SECRET"

    async def main():
        async with aiohttp.ClientSession() as session:
            queue.fire(session.get, url)
            await queue.on_idle()
            with pytest.raises(TaskFailed) as caught:
                await queue.add_async(queue.attach(session).get, url)
            return str(caught.value)

    with caplog.at_level(logging.DEBUG, "taskqueue"):
        message = asyncio.run(main())
        gc.collect()
    assert "429 from GET 127.0.0.1" in message and "429 from GET 127.0.0.1" in caplog.text
    assert "SECRET" not in message + caplog.text
