"""Priority, costs, keys and live changes."""

import asyncio
import gc
import random
import threading
import weakref

import pytest

from taskqueue import AdaptiveRate, Backoff, KeyLimits, Rate, Retry, TaskQueue, current
from taskqueue._engine.settings import MOST_THREADS
from tests.support.tasks import PATIENCE, Boom, busiest_window

TOKENS = Rate(100, 1, unit="tokens")
TOKEN_BURSTS = Rate(100, 1, unit="tokens", evenly_spaced=False)


@pytest.mark.no_blocks
def test_higher_priority_goes_first_and_equals_keep_their_order(timeline):
    t = timeline(1)
    t.add(name="running", takes=1)
    tasks = [t.add(name=n, priority=p) for n, p in zip("abcdefg", [0, -1, 2, 0, 2, 0.5, 9], strict=True)]
    tasks[-1].cancel()
    assert t.advance(1).names == ["running", *"cefadb"]


@pytest.mark.no_blocks
def test_priority_overtakes_a_task_that_waits_for_the_rate_and_holds_for_retries(timeline):
    t = timeline(rate="1/s", retry=1)
    t.add_many(2, name="plain")
    t.add(Boom, "ok", name="urgent", priority=1)
    assert t.advance(9).names == ["plain", "urgent", "urgent", "plain"]


def test_options_may_be_functions_and_views_nest_and_have_every_way_to_add(make_queue):
    queue, seen = make_queue(1, rate=Rate(1000, 1, evenly_spaced=False)), []
    view = queue.options(priority=lambda n: n, key=5).options(cost=lambda n: n, key=lambda n: n % 2)
    queue.pause()
    view.add(seen.append, 1), view.put(seen.append, 2), view.submit(seen.append, 3), view.fire(seen.append, 4)
    view.options(priority=-1).add(seen.append, 5)
    queue.resume()
    queue.on_idle().result()
    assert seen == [4, 3, 2, 1, 5]
    assert [*view.map(str, [1]), view.wrap(str)(2), next(view.stream(str, [3]))[1].result()] == [
        "1",
        "2",
        "3",
    ]

    async def main():
        streamed = [task.result() async for _, task in view.stream_async(str, [6])]
        return [await view.add_async(str, 4), await (await view.put_async(str, 5)), *streamed]

    assert asyncio.run(main()) == ["4", "5", "6"]


def test_a_cost_takes_its_share_of_an_even_schedule(timeline):
    t = timeline(rate="10/s")
    for cost in (5, 1, 0.5, 1):
        t.add(cost=cost)
    assert t.advance(9).starts() == [0, 0.5, 0.6, 0.65]


def test_a_start_needs_every_limit_and_spends_from_all_or_none(timeline):
    t = timeline(rate=[Rate(2, 10, evenly_spaced=False), TOKEN_BURSTS])
    for tokens in (80, 80, 10, 10, 10):
        t.add(cost={"tokens": tokens})
    assert t.advance(30).starts() == [0, 1, 10, 11, 20] and t.stats.rate == 2


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (None, "how many 'tokens'"),
        (3, "how many 'tokens'"),
        ({"tokens": 101}, "at most 100"),
        ({"token": 1}, "'token'"),
    ],
)
def test_a_cost_that_can_never_start_is_refused_at_add(make_queue, cost, message):
    queue = make_queue(rate=[TOKENS])
    adder = queue if cost is None else queue.options(cost=cost)
    with pytest.raises(ValueError, match=message):
        adder.add(int)
    assert queue.size == queue.pending == 0


@pytest.mark.parametrize("scope", ["queue", "key"])
def test_cheap_tasks_do_not_starve_a_costly_one(timeline, scope):
    t = timeline(rate=TOKEN_BURSTS) if scope == "queue" else timeline(per_key=KeyLimits(rate=TOKEN_BURSTS))
    for step in range(30):
        t.add(cost={"tokens": 5})
        if step == 5:
            t.add(name="costly", cost={"tokens": 100})
        t.advance(0.1)
    assert t.starts("costly") == [1.5]


def test_cheap_threads_do_not_starve_a_costly_coroutine_whose_loop_is_busy(clock):
    async def main():
        async with TaskQueue(8, clock=clock, per_key=KeyLimits(rate=["50/s", TOKEN_BURSTS])) as queue:
            cheap = queue.options(key="a", cost={"tokens": 5})
            await cheap.add_async(clock.now)
            costly = queue.options(key="a", cost={"tokens": 100}).add_async(clock.now)
            for _ in range(10):
                await asyncio.sleep(0.4)
                cheap.options(key="b").add_async(int)  # The loop takes no more until it has begun this.
                cheap.add(int)
            return await costly

    assert clock.run(main()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("rate", "real", "takes", "second"),
    [
        (TOKENS, 20, 0.1, 0.2),
        (TOKENS, 0, 0.1, 0.1),
        (TOKENS, 250, 0.1, 2.5),
        (TOKEN_BURSTS, 20, 0.1, 0.1),
        (TOKEN_BURSTS, 80, 0.1, 1),
        (TOKEN_BURSTS, 150, 0.5, 1.5),
    ],
)
def test_set_cost_corrects_the_estimate(timeline, rate, real, takes, second):
    t = timeline(rate=rate)
    t.add(cost={"tokens": 80}, takes=takes, then=lambda: current().set_cost(tokens=real))
    t.add(cost={"tokens": 80})
    assert t.advance(9).starts() == [0, second]


@pytest.mark.parametrize(("real", "starts"), [(1, [0, 4, 5, 6]), (300, [0, 4, 7, 8])])
def test_a_correction_after_the_window_has_passed_frees_nothing_but_can_owe(timeline, real, starts):
    t = timeline(rate=Rate(100, 1))
    t.add(cost=100, takes=4.5, then=lambda: current().set_cost(real))
    t.advance(4).add_many(3, cost=100)
    assert t.advance(9).starts() == starts


@pytest.mark.parametrize(("added_at", "starts"), [(0, [0, 0.7, 0.9, 1.7]), (5, [0, 5, 5.8, 6.6])])
def test_a_refund_larger_than_the_wait_is_carried_over_but_not_through_idle_time(timeline, added_at, starts):
    t = timeline(rate=Rate(1000, 10))
    t.add(cost=80, takes=0.7, then=lambda: current().set_cost(10))
    t.advance(added_at).add_many(3, cost=80)
    assert t.advance(9).starts() == starts


def test_a_refunded_start_leaves_the_window_with_only_what_it_cost(timeline):
    t = timeline(rate=Rate(100, 1, evenly_spaced=False))
    t.add(cost=80, then=lambda: current().set_cost(20))
    t.advance(0.5).add(cost=70)
    t.advance(0.6).add(cost=80)
    assert t.advance(9).starts() == [0, 0.5, 1.5]


def test_a_debt_run_up_while_nothing_waits_still_counts(timeline):
    t = timeline(rate=Rate(100, 1))
    t.add(cost=10, takes=2, then=lambda: current().set_cost(60))
    t.advance(2).add()
    assert t.advance(9).starts() == [0, 2.5]


def test_set_cost_refuses_an_unknown_unit(timeline):
    task = timeline(rate=TOKENS).add(cost={"tokens": 1}, then=lambda: current().set_cost(token=1))
    assert "'token'" in str(task.exception())


def test_a_cost_above_an_adaptive_rate_goes_alone(timeline):
    t = timeline(rate=AdaptiveRate(1, 9, 1, evenly_spaced=False))
    t.add()
    t.add(cost=9)
    assert t.advance(9).starts() == [0, 1]


def test_a_key_at_its_limit_holds_up_no_other(timeline):
    t = timeline(3, per_key=KeyLimits(2, rate="2/s"))
    t.add_many(4, name="a", key="a", takes=2)
    t.add_many(2, name="b", key="b")
    t.add_many(2, name="no key")
    t.advance(9)
    assert (t.starts("a"), t.starts("b"), t.starts("no key")) == ([0, 0.5, 2, 2.5], [0, 0.5], [0, 0.5])


def test_keys_live_inside_the_queues_limits_and_take_turns(timeline):
    t = timeline(rate="2/s", per_key=KeyLimits(rate="1/s"))
    for key in "aaabbbc":
        t.add(name=key, key=key)
    assert "".join(t.advance(9).names) == "abababc" and t.starts() == [0, 0.5, 1, 1.5, 2, 2.5, 3]


@pytest.mark.no_blocks
def test_a_key_keeps_order_and_priority_through_cancels(timeline):
    t = timeline(per_key=KeyLimits(1))
    tasks = [t.add(name=n, key="k", takes=1, priority=int(n == 4)) for n in range(6)]
    t.advance(0.5)
    tasks[1].cancel()
    assert t.advance(9).names == [0, 4, 2, 3, 5]


def test_per_key_may_be_a_function(timeline):
    t = timeline(per_key=lambda key: KeyLimits(rate=f"{key}/s") if key else "wrong")
    for key in (1, 1, 4, 4):
        t.add(name=key, key=key)
    assert (t.advance(9).starts(1), t.starts(4)) == ([0, 1], [0, 0.25])
    with pytest.raises(TypeError, match="per_key must return"):
        t.add(key=0)


def test_each_key_adapts_alone(timeline):
    t = timeline(per_key=KeyLimits(rate=AdaptiveRate(1, 7, 1, errors_per_interval=1, evenly_spaced=False)))
    t.add_many(9, Boom, name="bad", key="bad")
    t.add_many(15, name="good", key="good")
    t.advance(9)
    assert [t.starts("bad").count(s) for s in range(3)] == [4, 3, 2]
    assert [t.starts("good").count(s) for s in range(3)] == [4, 5, 6]


def test_a_keys_rate_is_not_decided_during_a_pause_or_the_queues_cooldown(timeline):
    t = timeline(per_key=KeyLimits(rate=AdaptiveRate(1, 7, 1, errors_per_interval=1)))
    t.add(Boom, key="k")
    t.advance().queue.cooldown_for(3)
    assert (t.advance(2.9).stats.rate_decreases, t.advance(0.1).stats.rate_decreases) == (0, 1)
    t.add(Boom, key="k")
    t.advance().queue.pause()
    assert t.advance(9).stats.rate_decreases == 1


@pytest.mark.parametrize("per_key", [None, KeyLimits(5)])
@pytest.mark.no_blocks
def test_each_key_cools_down_alone(timeline, per_key):
    t = timeline(per_key=per_key, cooldown_from=lambda _: 3, retry=1)
    t.queue.cooldown_for(2, key="told")
    t.add(Boom, "ok", name="refused", key="refused")
    t.advance(1)
    for key in ("told", "free"):
        t.add(name=key, key=key)
    assert t.stats.cooldown_remaining == 0
    assert [t.advance(9).starts(key) for key in ("refused", "told", "free")] == [[0, 3], [2], [1]]


def test_a_task_with_no_key_cools_the_whole_queue(timeline):
    t = timeline(per_key=KeyLimits(5), cooldown_from=lambda _: 3)
    t.add(Boom)
    t.advance().add(key="k")
    assert t.advance(9).starts() == [0, 3]


def test_an_idle_key_is_forgotten_but_not_while_its_limit_matters(timeline):
    class Host:
        pass

    t, host = timeline(per_key=KeyLimits(rate=Rate(1, 10, evenly_spaced=False))), Host()
    reference = weakref.ref(host)
    t.add(key=host)
    t.advance(9).add(key=host)
    del host
    assert t.advance(10.9).starts() == [0, 10] and reference() is not None
    t.advance(0.1).queue.on_idle().result()
    t.add().result()
    t.style.join_blocks()  # A block's thread has the key until it ends.
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.no_blocks
def test_no_window_is_exceeded_for_costs_limits_or_keys(timeline, seed):
    draw = random.Random(seed)

    def rate(most, unit=None):
        return Rate(
            draw.randint(most // 2, most),
            draw.choice([0.5, 1, 3]),
            evenly_spaced=draw.random() < 0.5,
            unit=unit,
        )

    limits, key_limits = [rate(10), rate(400, "tokens")], [rate(4), rate(200, "tokens")]
    retry = Retry(1, backoff=Backoff.fixed(0.2))
    t = timeline(draw.choice([None, 4]), rate=limits, per_key=KeyLimits(2, rate=key_limits), retry=retry)
    tasks = []
    for _ in range(120):
        key, tokens, outcomes = draw.choice("abc"), draw.randint(1, 100), draw.choice([["ok"], [Boom, "ok"]])
        how = {"priority": draw.randint(-1, 1), "takes": draw.choice([0, 0.4])}
        tasks.append(t.add(*outcomes, name=(key, tokens), key=key, cost={"tokens": tokens}, **how))
        moves = [draw.choice(tasks).cancel, t.queue.pause, t.queue.resume, t.queue.resume, int]
        draw.choice(moves)()
        t.advance(draw.choice([0, 0, 0.05, 0.999, 4]))
    t.queue.resume()
    t.advance(2000)
    assert all(task.done() for task in tasks)
    for keys, rates in (("abc", limits), *((key, key_limits) for key in "abc")):
        for limit in rates:
            spent = [(at, tokens if limit.unit else 1) for at, (key, tokens) in t.log if key in keys]
            assert 0 < busiest_window(spent, limit.per) <= limit.count


def test_a_new_concurrency_holds_for_the_next_start_and_stops_nothing(timeline):
    t = timeline(1)
    t.add_many(6, takes=1)
    t.queue.concurrency = 3
    assert t.counts == (3, 3) and t.queue.concurrency == 3
    t.queue.concurrency = 1
    assert t.advance(1.5).starts() == [0, 0, 0, 1]
    t.queue.concurrency = None
    assert t.advance().starts()[4:] == [1.5, 1.5]


def test_a_new_rate_holds_for_the_next_start(timeline):
    t = timeline(rate="1/min")
    t.add_many(6)
    t.advance(0.1).queue.rate = "2/s"
    t.advance(1).queue.rate = None
    assert t.advance().starts() == [0, 0.5, 1, 1.1, 1.1, 1.1] and t.queue.rate is t.stats.rate is None
    t.queue.rate = ["1/s", "30/min"]
    t.add_many(2)
    assert t.advance(9).starts()[6:] == [1.1, 3.1] and t.queue.rate == (Rate(1, 1), Rate(30, 60))


@pytest.mark.parametrize("others", [[], [Rate(9, 1, evenly_spaced=False)]])
def test_a_new_rate_counts_the_starts_made_under_the_old(timeline, others):
    t = timeline(rate=Rate(4, 1, evenly_spaced=False))
    t.add_many(8)
    t.advance(0.5).queue.rate = [*others, Rate(5, 1, evenly_spaced=False)]
    assert t.advance(9).starts()[4:] == [0.5, 1, 1, 1]


@pytest.mark.parametrize("new", ["2/s", TOKENS])
def test_a_rate_that_would_strand_a_waiting_task_is_refused(timeline, new):
    t = timeline(rate="5/s")
    t.add_many(2, cost=5)
    with pytest.raises(ValueError, match="already in the queue"):
        t.queue.rate = new
    assert t.advance(9).starts() == [0, 1] and t.queue.rate == Rate(5, 1)


def test_a_key_that_opens_lets_all_through_that_fit(timeline):
    t = timeline(per_key=KeyLimits(3))
    t.queue.cooldown_for(1, key="k")
    t.add_many(4, key="k", takes=5)
    assert t.advance(20).starts() == [1, 1, 1, 6]


def test_a_key_in_debt_is_not_forgotten_when_its_window_is_empty(timeline):
    t = timeline(per_key=KeyLimits(rate=Rate(10, 1)))
    t.add(key="k", then=lambda: current().set_cost(50))
    t.advance(4.95).add(key="k")
    assert t.advance(20).starts() == [0, 5]


def test_a_pause_drops_a_keys_settled_window(timeline):
    t = timeline(per_key=KeyLimits(rate=AdaptiveRate(1, 1, 1, timing="settled")))
    t.add_many(2, key="k", takes=9)
    t.advance(2).queue.pause()
    t.queue.resume()
    assert t.advance(20).starts() == [0, 2]


def test_a_keys_rate_does_not_climb_while_none_of_its_tasks_wait(timeline):
    t = timeline(per_key=KeyLimits(rate=AdaptiveRate(1, 7, 1)))
    t.add(key="k", takes=5)
    assert t.advance(9).stats.rate_increases == 0


def test_lifting_the_rate_frees_tasks_held_back_for_a_blocked_loop(clock):
    async def main():
        async with TaskQueue(rate="1/s", clock=clock) as queue:
            for _ in range(3):
                queue.add_async(int)
            queue.rate = None
            assert queue.pending == 3

    asyncio.run(main())


def test_a_keys_rate_is_decided_on_time_though_its_next_start_is_later(timeline, clock):
    changes = []
    t = timeline(
        per_key=KeyLimits(rate=AdaptiveRate(1, 9, 1, on_change=lambda _: changes.append(clock.now())))
    )
    t.add(key="a")
    t.advance(0.9).add_many(2, key="a")
    t.advance(0.5)
    assert changes == [1]


def test_a_task_that_waits_for_a_thread_does_not_keep_its_keys_coroutines_waiting(make_queue):
    first_may_end = threading.Event()
    threads_may_end = threading.Event()
    queue = make_queue(per_key=KeyLimits(1))
    view = queue.options(key="mixed")
    view.submit(asyncio.to_thread, first_may_end.wait)
    view.submit(int)
    last = view.submit(asyncio.sleep, 0, "done")
    for key in range(MOST_THREADS):
        queue.options(key=key).submit(threads_may_end.wait)
    first_may_end.set()
    try:
        assert last.result(PATIENCE) == "done"
    finally:
        threads_may_end.set()
