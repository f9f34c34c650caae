"""What a queue tells of itself: events, the log, `limited_by`, stats by key, and dropped work."""

import asyncio
import dataclasses
import logging

import pytest

from taskqueue import AdaptiveRate, Backoff, KeyLimits, Retry, TaskQueue, current, http_queue
from tests.http.fakes import Response
from tests.support.tasks import PATIENCE, Boom, Threads, boom


def test_events_tell_a_tasks_story_in_order(clock):
    async def flaky(seconds, *, failures):
        await asyncio.sleep(seconds)
        if current().attempt <= failures:
            raise Boom

    async def main():
        retry = Retry(1, backoff=Backoff.fixed(5))
        async with TaskQueue(1, retry=retry, on_event=events.append, clock=clock) as queue:
            queue.add_async(asyncio.sleep, 1)
            tasks.append(queue.options(key="k").add(flaky, 2, failures=1))
            assert tasks[0].attempts == 0

    events, tasks = [], []
    clock.run(main())
    story = [event for event in events if event.fn is flaky]
    assert [(e.kind, e.attempt, e.waited, e.duration, e.delay) for e in story] == [
        ("started", 1, 1, None, None),
        ("retrying", 1, None, 2, 5),
        ("started", 2, 0, None, None),
        ("succeeded", 2, None, 2, None),
    ]
    assert all((e.args, e.kwargs, e.key) == ((2,), {"failures": 1}, "k") for e in story)
    assert isinstance(story[1].failure.error, Boom) and tasks[0].attempts == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        story[0].kind = "failed"


def test_every_task_ends_with_one_event_from_whatever_thread(style):
    events = []
    with TaskQueue(8, retry=1, on_event=events.append) as queue:
        queue.pause()
        tasks = [queue.add(style(lambda n: 1 / (n % 3)), n) for n in range(300)]
        tasks[1].cancel()
    stories = {n: [event.kind for event in events if event.args == (n,)] for n in range(300)}
    assert stories.pop(1) == ["cancelled"] and [bool(task.exception()) for task in tasks[::3]] == [True] * 100
    for n, story in stories.items():
        assert story == (["started", "succeeded"] if n % 3 else ["started", "retrying", "started", "failed"])


def test_a_hook_may_call_the_queue_or_raise(make_queue, logged):
    def hook(event):
        seen.append(queue.stats().started)
        raise Boom

    seen, queue = [], make_queue(on_event=hook)
    assert queue.add(int).result() == 0
    queue.shutdown()
    assert seen == [1, 1] and len(logged()) == 2


def test_limits_holds_and_giving_up_are_events_too(clock):
    async def main():
        rate = AdaptiveRate(1, 9, per=1, errors_per_interval=1)
        async with http_queue(rate=rate, patience=20, on_event=events.append, clock=clock) as queue:
            await asyncio.wait([queue.add_async(Response, 429, {"Retry-After": "2"})])

    events = []
    clock.run(main())
    first = {event.kind: event for event in reversed(events)}
    assert (first["limit_changed"].limit, first["limit_changed"].value, first["held"].delay) == ("rate", 4, 2)
    assert first["held"].failure.value.status_code == 429
    assert [event.kind for event in events if event.kind != "retrying"][-2:] == ["gave_up", "failed"]


def test_a_long_run_logs_a_readable_amount_and_no_secret(clock, caplog):
    async def call(secret):
        return Response(429 if current().attempt == 1 else 200)

    async def main():
        async with http_queue(rate="10/s", name="api", clock=clock) as queue:
            async for _, task in queue.options(key="SECRET").stream_async(call, ["SECRET"] * 3000):
                task.result()

    caplog.set_level(logging.INFO, "taskqueue")
    clock.run(main())
    assert "call' failed (429 from GET api.example), and is retried" in caplog.messages[0]
    assert 10 < len(caplog.messages) < 100 and "more like this" in caplog.text and "SECRET" not in caplog.text


REASONS = {
    None: ({}, lambda t: t.add_many(2, takes=9)),
    "concurrency": ({"concurrency": 1}, lambda t: t.add_many(2, takes=9)),
    "rate": ({"rate": "1/min"}, lambda t: t.add_many(2)),
    "cooldown": ({"rate": "1/s"}, lambda t: (t.queue.cooldown_for(9), t.add())),
    "backoff": ({"retry": Retry(1, backoff=Backoff.fixed(9))}, lambda t: t.add(Boom, "ok")),
    "key": ({"per_key": KeyLimits(1)}, lambda t: t.add_many(2, takes=9, key="a")),
    "paused": ({}, lambda t: (t.queue.pause(), t.add())),
}


@pytest.mark.no_blocks
@pytest.mark.parametrize("reason", REASONS)
def test_limited_by_names_what_holds_the_work_back(timeline, reason):
    settings, load = REASONS[reason]
    load(t := timeline(**settings))
    assert t.advance(1).stats.limited_by == reason
    t.queue.resume()
    assert t.advance(99).stats.limited_by is None


@pytest.mark.no_blocks
def test_stats_of_one_key(timeline):
    t = timeline(per_key=KeyLimits(1, rate="2/s"), retry=1)
    t.add_many(3, takes=9, key="slow"), t.add_many(9, key="paced"), t.add(Boom, "ok", key="done")
    t.advance(2.1)
    figures = {
        key: (stats.limited_by, stats.running, stats.waiting, stats.succeeded, stats.retried, stats.rate)
        for key in ("slow", "paced", "done", "unknown")
        if (stats := t.queue.stats(key=key))
    }
    assert figures == {
        "slow": ("concurrency", 1, 2, 0, 0, 2),
        "paced": ("rate", 0, 4, 5, 0, 2),
        "done": (None, 0, 0, 1, 1, None),
        "unknown": (None, 0, 0, 0, 0, None),
    }


@pytest.mark.parametrize(("timeout", "finished"), [(3.5, 3), (99, 9)])
def test_a_shutdown_with_a_timeout_drains_for_that_long_and_counts_the_rest(clock, timeout, finished, logged):
    async def main():
        queue = TaskQueue(1, name="q", clock=clock)
        tasks = [queue.add(asyncio.sleep, 1) for _ in range(9)]
        await queue.aclose(timeout=timeout)
        return sum(not task.cancelled() for task in tasks)

    assert (clock.run(main()), clock.now()) == (finished, min(timeout, 9))
    assert logged() == ["'q': 6 task(s) dropped because its shutdown timed out after 3.5 s"] * (finished < 9)


def test_it_does_not_wait_for_a_thread_that_ignores_its_signal(make_queue):
    queue, hold = make_queue(1), Threads().hold()
    tasks = [queue.add(hold), queue.add(boom)]
    hold.wait()
    queue.shutdown(timeout=0.01)
    assert all(task.cancelled() for task in tasks) and queue.pending == 1
    hold.release()
    assert queue.on_idle().result(PATIENCE) is None


@pytest.mark.parametrize("end", ["the loop ends", "cancel_futures", "abort"])
def test_fired_work_that_is_dropped_is_counted_in_the_log(make_queue, end, logged):
    async def main():
        queue.pause()
        queue.add_async(int)
        for _ in range(98):
            queue.fire(asyncio.sleep, 99)
        if end == "cancel_futures":
            queue.shutdown(wait=False, cancel_futures=True)
        elif end == "abort":
            queue.abort()

    queue = make_queue(1)
    asyncio.run(main())
    (message,) = logged()
    assert "98 task(s) dropped" in message
