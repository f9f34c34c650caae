"""What the log at INFO tells of a long job."""

import asyncio

import pytest

from taskqueue import GaveUp, KeyLimits, TaskQueue, http_queue
from tests.http.fakes import ConnectError
from tests.support.llm import MockLlm


@pytest.fixture
def lines(caplog):
    caplog.set_level("INFO", "taskqueue")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "taskqueue"]


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"concurrency": 2}, "limited by concurrency 2; 2 running"),
        ({"concurrency": None, "rate": "12/min"}, "limited by rate 12/min"),
        ({"per_key": KeyLimits(2)}, "limited by key (concurrency)"),
    ],
)
def test_a_limit_that_was_given_shows_every_ten_minutes(clock, lines, settings, text):
    async def main():
        async for _ in (
            TaskQueue(clock=clock, **settings).options(key=1).stream_async(asyncio.sleep, [10] * 700)
        ):
            pass

    clock.run(main())
    assert len(lines()) == 6 and all(text in line for line in lines())


def test_a_night_of_trouble_logs_a_readable_amount_and_no_secret(clock, lines):
    async def fetch(item):
        await asyncio.sleep(20)
        if clock.now() % 3600 > 3300:
            raise ConnectError(item)

    async def main():
        view = http_queue(2, clock=clock).options(key="hunter2")
        return [task.exception() async for _, task in view.stream_async(fetch, ["hunter2"] * 2500)]

    assert not any(clock.run(main()))
    hours, log = clock.now() / 3600, "\n".join(lines())
    assert hours > 7 and len(lines()) < 45 * hours and "hunter2" not in log
    for part in (
        "fetch' failed (ConnectError)",
        "server down",
        "turned everything away",
        "is back",
    ):
        assert part in log


@pytest.mark.parametrize("key", [None, "a"])
def test_the_rate_that_is_shown_is_a_stated_quotas_when_that_sets_the_pace(clock, key):
    httpx, bucket = pytest.importorskip("httpx"), {"level": 60.0, "at": 0.0}

    async def call(_):
        level = min(60, bucket["level"] + 5 * (clock.now() - bucket["at"]))
        bucket.update(level=level - (level >= 1), at=clock.now())
        stated = {
            "limit": 60,
            "remaining": int(bucket["level"]),
            "reset": f"{(60 - bucket['level']) / 5:.3f}s",
        }
        headers = {f"x-ratelimit-{name}-requests": str(value) for name, value in stated.items()}
        await asyncio.sleep(0.1)
        return httpx.Response(
            200 if level >= 1 else 429, headers=headers, request=httpx.Request("GET", "http://a")
        )

    async def main():
        queue = http_queue(clock=clock, per_key=key and KeyLimits(8))
        async with queue.options(key=key).stream_async(call, range(400)) as results:
            async for n, _ in results:
                if n == 200:
                    return queue.stats(key=key).rate

    assert clock.run(main()) == pytest.approx(5, rel=0.1)


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_spent_credit_stops_a_journalled_job_which_goes_on_later(sdk, lines, tmp_path):
    module = pytest.importorskip(sdk)

    def run():
        with http_queue() as queue:
            client = queue.attach(getattr(module, {"openai": "OpenAI"}.get(sdk, "Anthropic"))(**access))
            create = client.chat.completions.create if sdk == "openai" else client.messages.create

            def label(row):
                create(model="m", max_tokens=1, messages=[{"role": "user", "content": f"hunter2 {row}"}])

            with pytest.raises(GaveUp):
                list(queue.stream(label, range(50_000), journal=tmp_path / "job.db"))

    with MockLlm(credit=5).serving() as api:
        access = {"base_url": api.url, "api_key": "hunter2"}
        run()
        api.credit = 5
        run()
    assert api.counts["served"] == 10 and api.counts["unpaid"] <= 2 * 32
    assert "(5 in an earlier run)" in "".join(lines()) and "hunter2" not in "\n".join(lines()).replace(
        str(tmp_path), ""
    )
