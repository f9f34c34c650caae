"""Fixed rates: spacing, the window rule, and rate strings."""

import asyncio
import random
import time
from datetime import timedelta

import pytest

from taskqueue import AutoRate, Backoff, Rate, Retry, TaskQueue
from taskqueue.testing import VirtualClock
from tests.support.tasks import PATIENCE, Boom, Coroutines, busiest_window


@pytest.mark.parametrize(
    ("rate", "adds", "starts"),
    [
        (Rate(4, 1), [0] * 6, [0, 0.25, 0.5, 0.75, 1, 1.25]),
        (Rate(3, timedelta(seconds=1)), [0] * 4, [0, 0.333333, 0.666667, 1]),
        (Rate(4, 1), [0, 0.1, 10, 10, 10], [0, 0.25, 10, 10.25, 10.5]),
        (Rate(4, 1), [0, 0.3, 0.3], [0, 0.3, 0.55]),
        (Rate(4, 1), [0, 0.254, 0.254], [0, 0.254, 0.5]),
        (Rate(3, 1, evenly_spaced=False), [0] * 7, [0, 0, 0, 1, 1, 1, 2]),
        (Rate(3, 1, evenly_spaced=False), [0, *[0.9] * 5], [0, 0.9, 0.9, 1, 1.9, 1.9]),
        (Rate(2, 1, evenly_spaced=False), [0, *[50] * 3], [0, 50, 50, 51]),
    ],
)
def test_timelines(timeline, clock, rate, adds, starts):
    t = timeline(rate=rate)
    for at in adds:
        t.advance(max(0, at - clock.now())).add()
    assert t.advance(100).starts() == starts


def test_rate_and_concurrency_are_independent(timeline):
    t = timeline(2, rate="10/s")
    t.add_many(4, takes=1)
    assert t.advance(5).starts() == [0, 0.1, 1, 1.1] and t.stats.rate == 10


def test_a_pause_earns_no_starts(timeline):
    t = timeline(rate="2/s")
    t.add_many(4)
    t.advance().queue.pause()
    t.advance(10).queue.resume()
    assert t.advance(5).starts() == [0, 10, 10.5, 11]


@pytest.mark.no_blocks
def test_a_task_cancelled_while_waiting_spends_nothing(timeline):
    t = timeline(rate="1/s")
    t.add_many(3)[1].cancel()
    assert t.advance(5).starts() == [0, 1]


def test_each_queue_keeps_its_own_count(timeline):
    rate = Rate(1, 1)
    for t in (timeline(rate=rate), timeline(rate=rate)):
        t.add()
        assert t.advance().starts() == [0]
    with pytest.raises(AttributeError):
        rate.count = 2


@pytest.mark.no_blocks
def test_retries_obey_the_rate(timeline):
    t = timeline(rate=Rate(3, 1, evenly_spaced=False), retry=1)
    t.add_many(3, Boom, "ok")
    assert t.advance(5).starts() == [0, 0, 0, 1, 1, 1]


@pytest.mark.no_blocks
def test_an_hour_of_pacing(timeline):
    t = timeline(rate="1/s")
    t.add_many(3601)
    assert t.advance(3600).starts() == list(range(3601))


@pytest.mark.parametrize(("evenly", "at_once"), [(True, 1), (False, 100)])
def test_a_blocked_loop_earns_no_burst(clock, evenly, at_once):
    async def main():
        queue, starts = TaskQueue(rate=Rate(100, 1, evenly_spaced=evenly), clock=clock), []
        futures = [queue.add_async(lambda: starts.append((clock.now(), 1))) for _ in range(250)]
        clock.advance(1.5)
        await clock.advance_async(0)
        assert len(starts) == at_once
        await clock.advance_async(3)
        await asyncio.gather(*futures)
        assert busiest_window(starts, 1) == 100 and starts[at_once][0] == pytest.approx(1.5 + at_once / 100)

    asyncio.run(main())


def test_a_blocked_loop_does_not_hold_up_threads(clock):
    async def main():
        async with TaskQueue(rate="10/s", clock=clock) as queue:
            for _ in range(3):
                queue.add_async(int)
            on_thread = queue.add(clock.now)
            clock.advance(1)
            assert on_thread.result(0) == pytest.approx(0.1)
            await clock.advance_async(1)

    asyncio.run(main())


def test_a_start_that_never_happens_gives_its_place_back(clock):
    async def main():
        queue = TaskQueue(rate=Rate(1, 60, evenly_spaced=False), clock=clock)
        queue.add(Coroutines()(int)).cancel()
        assert await queue.add_async(clock.now) == 0

    asyncio.run(main())


def test_a_coarse_late_timer_costs_no_starts():
    class CoarseClock(VirtualClock):
        def alarm(self, sleeper):
            alarm = super().alarm(sleeper)
            exact = alarm.set
            alarm.set = lambda when: exact(
                when + 0.002 if when < alarm.when or alarm.when <= self.now() else alarm.when
            )
            return alarm

    clock = CoarseClock(patience=30)
    queue = TaskQueue(8, rate="10000/s", clock=clock)
    for _ in range(3000):
        queue.add(int)
    clock.advance(0.2)
    assert 1950 <= queue.stats().started <= 2001
    queue.abort()


def test_the_real_clock_paces_and_ignores_the_wall_clock(monkeypatch, style):
    monkeypatch.setattr(time, "time", lambda: random.uniform(0, 2e9))
    with TaskQueue(rate=Rate(1, 0.01)) as queue:
        began = time.monotonic()
        tasks = [queue.add(style(time.monotonic)) for _ in range(6)]
    assert tasks[-1].result() - began >= 0.05


@pytest.mark.parametrize("evenly", [True, False])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.no_blocks
def test_no_window_ever_holds_more_than_count(timeline, evenly, seed):
    draw = random.Random(seed)
    count, per = draw.randint(1, 12), draw.choice([0.01, 0.3, 1, 60])
    retry = Retry(2, backoff=draw.choice([None, Backoff.fixed(per / 3)]))
    t = timeline(draw.choice([None, 1, 3]), rate=Rate(count, per, evenly_spaced=evenly), retry=retry)
    tasks = [t.add()]
    moves = [
        lambda: tasks.extend(t.add_many(draw.randint(1, 2 * count))),
        lambda: tasks.append(t.add(*[Boom] * draw.randint(1, 2), "ok", takes=draw.choice([0, per / 2]))),
        lambda: draw.choice(tasks).abort(),
        t.queue.pause,
        t.queue.resume,
        t.queue.resume,
        lambda: t.advance(per * draw.choice([0.001, 0.3, 0.999, 1, 5])),
        lambda: t.advance(per * draw.random()),
    ]
    for _ in range(80):
        draw.choice(moves)()
    t.queue.resume()
    t.advance(per * 1000)
    assert all(task.done() for task in tasks)
    assert 0 < busiest_window([(at, 1) for at, _ in t.log], per) <= count


@pytest.mark.parametrize(
    ("typed", "count", "per"),
    [
        ("5/s", 5, 1),
        ("100/min", 100, 60),
        ("100 requests per minute", 100, 60),
        ("100 API calls a minute", 100, 60),
        ("10 / 5s", 10, 5),
        ("10 every 5 seconds", 10, 5),
        ("1,000/Hour", 1000, 3600),
        ("1\N{NO-BREAK SPACE}000 req/h", 1000, 3600),
        ("10_000/day\n", 10000, 86400),
        ("10k/day", 10000, 86400),
        (" 60 RPM ", 60, 60),
        ("5qps", 5, 1),
        ("0.5/s", 1, 2),
        (".3/s", 1, 10 / 3),
        ("2.5/sec.", 5, 2),
        ("1/250ms", 1, 0.25),
        ("3 per 1.5 min", 3, 90),
        ("\N{FULLWIDTH DIGIT FIVE}\N{FULLWIDTH SOLIDUS}s", 5, 1),
    ],
)
def test_rate_strings(typed, count, per):
    assert TaskQueue(rate=typed).rate == Rate(count, per)


@pytest.mark.parametrize("seed", range(2))
def test_any_text_gives_a_sensible_rate_or_a_clear_error(seed):
    words = [
        "0",
        "1",
        "25",
        "1e999",
        "nan",
        ".",
        ",",
        "-",
        "k",
        "M",
        "/",
        " per ",
        " ",
        "s",
        "min",
        "rpm",
        "tokens",
    ]
    words += ["9" * 400, "\N{FULLWIDTH DIGIT FIVE}", "\N{SUPERSCRIPT TWO}", "\0", "\ud800"]
    draw = random.Random(seed)
    rates = []
    for _ in range(2000):
        text = draw.choice(words[:3]) + "".join(draw.choices(words, k=draw.randint(1, 4)))
        try:
            rates.append(TaskQueue(rate=text).rate)
        except ValueError as error:
            assert "rate" in str(error) or "must be" in str(error)
    assert len(rates) > 10
    assert all(0 < rate.count / rate.per < float("inf") for rate in rates)


def test_auto_is_short_for_auto_rate():
    assert TaskQueue(rate=" Auto").rate == AutoRate()


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "5",
        "fast",
        "0/s",
        "5/0s",
        "-5/s",
        "1,5/s",
        "5/month",
        "5/s/s",
        "nan/s",
        "9 tokens/min",
        "2 million/day",
        pytest.param(f"1/{'9' * 400}s", id="an endless period"),
        pytest.param(f"0.{'0' * 400}1/s", id="a vanishing count"),
    ],
)
def test_a_rate_string_that_is_unclear_is_refused(typed):
    with pytest.raises(ValueError, match="rate must") as raised:
        TaskQueue(rate=typed)
    assert repr(typed) in str(raised.value)


@pytest.mark.parametrize(
    ("typed", "word"), [("5 mbit/s", "mbit"), ("200k TPM", "tpm"), ("3 dozen calls/h", "dozen")]
)
def test_a_word_that_may_change_the_meaning_is_named_and_never_dropped(typed, word):
    with pytest.raises(ValueError, match=f"'{word}' in '{typed}'"):
        TaskQueue(rate=typed)


@pytest.mark.parametrize(
    ("typed", "count", "per"),
    [(f"{100 / 60}/s", 5, 3), (f"{1000 / 7}/min", 1000, 420), ("10 K requests/min", 10_000, 60)],
)
def test_a_computed_rate_keeps_a_short_window_and_a_spaced_k_counts(typed, count, per):
    rate = TaskQueue(rate=typed).rate
    assert (rate.count, rate.per) == (count, pytest.approx(per))


def test_a_timer_that_is_nudged_and_already_due_still_rings(make_queue):
    queue = make_queue(rate=Rate(1, 0.00005))
    for _ in range(1500):
        queue.options(deadline=PATIENCE).add(int)  # The timer sleeps until this, and must then wake sooner.
        assert queue.add(int).result(PATIENCE / 2) == 0
