import concurrent.futures
from datetime import timedelta

import pytest

from tests.support.tasks import Boom, boom


def test_it_holds_starts_and_nothing_else(timeline):
    t = timeline(1)
    running, _ = t.add(takes=1), t.add()
    t.advance().queue.cooldown_for(timedelta(seconds=5))
    assert t.advance(2).stats.cooldown_remaining == 3 and running.done() and t.counts == (0, 1)
    assert t.advance(9).starts() == [0, 5] and t.stats.cooldown_remaining == 0


def test_the_latest_end_wins(timeline):
    t = timeline(max_cooldown=10)
    t.queue.cooldown_for(0)
    t.queue.cooldown_for(5)
    t.add()
    for seconds in (1, 3, 999, 10):
        t.advance(2 if seconds == 1 else 0).queue.cooldown_for(seconds)
    assert t.advance(99).starts() == [12]
    assert (t.stats.cooldowns, t.stats.cooldown_total) == (2, 12)


@pytest.mark.parametrize("halt", ["pause", "stop"])
def test_it_runs_down_while_halted_and_going_on_does_not_end_it(timeline, halt):
    t = timeline()
    t.queue.cooldown_for(5)
    t.add()
    getattr(t.queue, halt)()
    assert t.advance(3).stats.cooldown_remaining == 2
    t.queue.resume()
    t.add()
    assert t.advance(9).starts() == [5, 5]


@pytest.mark.parametrize("halt", ["pause", "stop"])
def test_its_end_resumes_nothing(timeline, halt):
    t = timeline()
    t.queue.cooldown_for(5)
    t.add()
    getattr(t.queue, halt)()
    assert t.advance(9).starts() == []


def test_shutdown_waits_it_out(timeline):
    t = timeline()
    t.queue.cooldown_for(5)
    t.add()
    t.queue.shutdown(wait=False)
    assert t.advance(9).starts() == [5]


def test_a_huge_one_overflows_nothing(make_queue):
    queue = make_queue()
    queue.cooldown_for(1e300)
    task = queue.add(int)
    with pytest.raises(concurrent.futures.TimeoutError):
        task.result(0.02)
    queue.abort()
    assert task.cancelled()
    assert make_queue().add(int).result(1e300) == 0


def test_a_failure_cools_down_before_its_slot_is_handed_on(timeline, logged):
    t = timeline(1, cooldown_from=lambda failure: failure.error.args[0], max_cooldown=20, name="api")
    tasks = [t.add(Boom(seconds)) for seconds in (3, None, 999, 0)]
    assert t.advance(99).starts() == [0, 3, 3, 23] and t.stats.retried == 0
    assert logged() == ["'api': a failure holds every task for 20 s (Boom)"] and all(
        task.exception() for task in tasks
    )


@pytest.mark.no_blocks
def test_failures_in_flight_together_do_not_add_up(timeline):
    t = timeline(cooldown_from=lambda _: 2, retry=1)
    t.add_many(30, Boom, "ok", takes=1)
    assert t.advance(9).starts()[30:] == [3] * 30 and t.stats.cooldowns == 1


@pytest.mark.parametrize("cooldown_from", [boom, lambda _: -1, lambda _: "5", lambda _: float("nan")])
@pytest.mark.no_blocks
def test_a_broken_cooldown_from_is_logged_and_ignored(timeline, cooldown_from, logged):
    t = timeline(cooldown_from=cooldown_from, retry=1)
    assert t.add(Boom, "ok").result() == "ok" and "cooldown_from" in logged()[0]
