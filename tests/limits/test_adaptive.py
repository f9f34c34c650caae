import pytest

from taskqueue import AdaptiveRate, AutoRate, Decision, Failure, Observation, Retry, aimd, linear
from tests.support.tasks import Boom, boom, busiest_window


@pytest.fixture
def adaptive(timeline):
    """From 1 to 7 a second, so 4 at first, in bursts; one error lowers it."""

    def make(low=1, high=7, retry=0, **settings):
        changes = []
        settings = {"evenly_spaced": False, "errors_per_interval": 1, "on_change": changes.append, **settings}
        t = timeline(rate=AdaptiveRate(low, high, 1, **settings), retry=retry)
        t.changes = changes
        return t

    return make


def recorder(seen):
    return lambda observation: seen.append(observation) or linear(observation)


@pytest.mark.parametrize(
    ("errors", "waiting", "skipped", "by_linear", "by_aimd"),
    [
        (5, True, False, Decision(99, True), Decision(29, True)),
        (6, False, True, Decision(99, True), Decision(29, True)),
        (0, True, False, Decision(101, False), Decision(103, False)),
        (4, True, False, Decision(100, False), Decision(100, False)),
        (0, False, False, Decision(100, False), Decision(100, False)),
        (0, True, True, Decision(100, False), Decision(100, False)),
    ],
)
def test_the_strategies(errors, waiting, skipped, by_linear, by_aimd):
    seen = Observation(100, 1, 200, errors, 5, waiting, skipped)
    assert (linear(seen), aimd(3, 0.29)(seen)) == (by_linear, by_aimd)


@pytest.mark.parametrize(("low", "high", "first"), [(1, 10, 6), (1, 9, 5), (3, 3, 3)])
def test_it_starts_at_the_midpoint_rounded_up(adaptive, low, high, first):
    assert adaptive(low, high).stats.rate == first


def test_it_climbs_to_max_while_work_waits(adaptive):
    t = adaptive()
    t.add_many(40)
    t.advance(10)
    assert [t.starts().count(second) for second in range(5)] == [4, 5, 6, 7, 7]
    assert t.changes == [5, 6, 7] and (t.stats.rate_increases, t.stats.rate_decreases) == (3, 0)


def test_it_falls_to_min_and_the_spacing_follows(adaptive):
    t = adaptive(evenly_spaced=True, strategy=aimd())
    t.add_many(8, Boom)
    assert t.advance(10).starts() == [0, 0.25, 0.5, 0.75, 1.5, 2.5, 3.5, 4.5]
    assert t.changes == [2, 1] and (t.stats.rate_increases, t.stats.rate_decreases) == (0, 2)


def test_a_lower_rate_judges_the_starts_already_in_the_window(adaptive):
    t = adaptive(strategy=aimd())
    t.add(Boom)
    t.advance(0.9).add_many(5)
    assert t.advance(0.9).starts() == [0, 0.9, 0.9, 0.9]
    assert t.advance(0.1).starts()[4:] == [1.9, 1.9]


def test_errors_must_reach_the_threshold_within_one_interval(adaptive):
    t = adaptive(errors_per_interval=3)
    for _ in range(3):
        t.add_many(2, Boom)
        t.advance(1)
    assert t.changes == []
    t.add_many(3, Boom)
    assert t.advance(1).changes == [3]


def test_an_empty_interval_gets_no_decision(adaptive):
    t = adaptive(strategy=recorder(seen := []))
    t.advance(5).add(Boom, takes=3.5)
    assert len(t.advance(3.4) and seen) == 1
    t.advance(100)
    assert seen == [Observation(4, 1, 7, 0, 1, False, False), Observation(4, 1, 7, 1, 1, False, False)]


@pytest.mark.parametrize(
    ("back_off", "later"), [(True, [2, 2, 2, 3, 3, 3, 4, 4, 4, 4]), (False, [1] * 3 + [2] * 4 + [3] * 3)]
)
def test_backing_off_skips_one_interval_and_the_next_does_not_climb(adaptive, back_off, later):
    t = adaptive(back_off=back_off)
    t.add(Boom)
    t.add_many(13)
    assert t.advance(10).starts()[4:] == later


def test_errors_that_arrive_in_a_skipped_interval_count_but_successes_raise_nothing(adaptive):
    for late, changes in ((Boom, [3, 2]), ("ok", [3])):
        t = adaptive(back_off=True)
        t.add(Boom)
        t.add(late, takes=1.5)
        t.add_many(20)
        assert t.advance(2.5).changes == changes


@pytest.mark.parametrize(
    ("on", "lowered"),
    [
        (Boom, True),
        (KeyError, False),
        ((KeyError, Exception), True),
        (lambda failure: failure.attempt == 1 and isinstance(failure.error, Boom), True),
        (lambda failure: None, False),
        (boom, True),
    ],
)
def test_on_narrows_what_is_a_rate_error(adaptive, on, lowered, logged):
    t = adaptive(on=on)
    task = t.add(Boom)
    assert t.advance(1).changes == [3] * lowered and task.exception()
    assert len(logged()) == (on is boom)


@pytest.mark.no_blocks
def test_retrying_and_lowering_the_rate_are_separate(adaptive):
    t = adaptive(on=KeyError, retry=Retry(1, on=Boom))
    t.add(Boom, "ok")
    assert (t.advance(1).changes, t.stats.retried) == ([], 1)
    t.add(KeyError, "ok")
    assert (t.advance(1).changes, t.stats.retried, t.stats.cooldowns) == ([3], 1, 0)


def test_an_on_change_that_raises_is_logged(adaptive, logged):
    t = adaptive(on_change=boom)
    t.add_many(9)
    assert len(t.advance(1).starts()) == 9 and len(logged()) == 1


def test_on_change_may_call_the_queue(adaptive):
    t = adaptive(on_change=lambda rate: t.queue.pause() or t.changes.append(t.stats.rate))
    t.add_many(30)
    assert t.advance(5).changes == [5] and t.stats.state == "paused"


def test_a_custom_decision_is_clamped(adaptive):
    t = adaptive(strategy=lambda seen: Decision(-5 if seen.error_count else 99, False))
    t.add()
    t.advance(1).add(Boom)
    assert t.advance(1).changes == [7, 1]


@pytest.mark.parametrize("answer", [None, 3, (3, False), Decision(3.0), Decision(True), Decision(3, 1)])
def test_a_bad_decision_fails_the_queue(adaptive, answer, logged):
    t = adaptive(strategy=lambda _: answer)
    tasks = t.add_many(5)
    t.advance(1)
    assert t.stats.state == "failed" and "has failed" in logged()[0]
    assert isinstance(tasks[4].exception(), TypeError) and len(t.starts()) == 4


@pytest.mark.no_blocks
def test_outcomes_in_a_pause_do_not_touch_the_rate_and_resume_starts_a_fresh_interval(adaptive):
    t = adaptive(retry=1)
    t.add(Boom, "ok")
    t.add(Boom, "ok", takes=0.7)
    t.advance(0.5).queue.pause()
    t.advance(2).queue.resume()
    t.add(Boom)
    assert (t.advance(0.9).changes, t.stats.retried) == ([], 3)
    assert t.advance(0.1).changes == [3]


def test_errors_before_a_pause_are_forgotten(adaptive):
    t = adaptive()
    t.add(Boom)
    t.advance(0.5).queue.pause()
    t.queue.resume()
    t.add()
    assert t.advance(5).changes == []


def test_a_cooldown_saves_failures_for_one_decision_at_its_end(adaptive):
    t = adaptive(strategy=recorder(seen := []))
    for takes in (0, 1.5, 2.5):
        t.add(Boom, takes=takes)
    t.advance(0.5).queue.cooldown_for(4)
    assert t.advance(3.9).changes == seen == []
    assert t.advance(0.1).changes == [3] and seen[0].error_count == 3


def test_a_cooldown_replaces_a_back_off(adaptive):
    t = adaptive(back_off=True)
    t.add(Boom)
    t.add_many(12)
    t.advance(1.1).queue.cooldown_for(0.2)
    assert t.advance(1.3).starts()[4:] == [1.3] * 3 + [2.3] * 3


def test_settled_timing_waits_for_the_interval_and_all_its_attempts(adaptive):
    t = adaptive(timing="settled", strategy=recorder(seen := []))
    t.add(Boom, takes=2.5)
    t.add(Boom, takes=0.2)
    t.add_many(9)
    assert t.advance(2.4).starts() == [0] * 4 and seen == []
    assert t.advance(5).starts()[4:] == [2.5] * 3 + [3.5] * 4
    assert [observation.error_count for observation in seen] == [2, 0, 0]


def test_settled_timing_can_back_off(adaptive):
    t = adaptive(timing="settled", back_off=True)
    t.add(Boom, takes=1.5)
    t.add_many(9)
    assert t.advance(9).starts()[4:] == [2.5] * 3 + [3.5] * 3


@pytest.mark.no_blocks
def test_a_cancel_in_a_settled_window_is_no_error_and_counts_when_the_callable_ends(adaptive, style):
    t = adaptive(timing="settled")
    slow = t.add(Boom, takes=3)
    t.add_many(4)
    t.advance(2)
    slow.abort()
    assert t.advance(5).starts()[4:] == [3 if style.is_threads else 2] and t.changes == [5]


def test_a_pause_drops_the_settled_window(adaptive):
    t = adaptive(timing="settled")
    t.add(Boom, takes=5)
    t.add_many(4)
    t.advance(2).queue.pause()
    t.queue.resume()
    assert t.advance(10).starts()[4:] == [2] and t.changes == []


def test_a_returned_false_is_a_failure_only_under_fire(adaptive, style, logged):
    t = adaptive(on=(failures := []).append, retry=1)
    for value in (None, 0, False):
        assert t.queue.fire(style(lambda value: value), value) is None
    plain = t.add(False)
    t.advance(2)
    assert failures == [Failure(None, False, 1), Failure(None, False, 2)] and plain.result() is False
    assert len(logged()) == 1 and "fired task" in logged()[0]


@pytest.mark.no_blocks
def test_auto_rate_finds_a_limit(timeline, clock):
    changes, accepted = [], []

    def server():
        if len(accepted) >= 8 and accepted[-8] > clock.now() - 0.2:
            raise Boom
        accepted.append(clock.now())

    t = timeline(8, rate=AutoRate(on=Boom, on_change=changes.append), retry=20)
    tasks = t.add_many(1200, takes=0.05, then=server)
    stats = t.advance(25).stats
    assert 32 <= stats.rate <= 48 and stats.succeeded > 850 and stats.failed < 80
    assert changes[-1] == stats.rate and len(changes) == stats.rate_increases + stats.rate_decreases
    t.advance(60)
    assert not any(task.exception(0) for task in tasks)


@pytest.mark.parametrize(("most", "count", "per"), [(25, 25, 1), (0.5, 1, 2)])
def test_auto_rate_keeps_to_its_max(timeline, most, count, per):
    t = timeline(rate=AutoRate(most))
    t.add_many(300)
    assert t.advance(10).stats.rate == most
    assert busiest_window([(at, 1) for at in t.starts()], per - 1e-5) == count


def test_auto_rate_does_not_grow_while_slots_hold_the_queue_back(timeline):
    t = timeline(1, rate="auto")
    first = t.stats.rate
    t.add_many(100, takes=0.5)
    assert t.advance(40).stats.rate <= 1.5 * first


def test_auto_rate_does_not_speed_up_against_a_server_that_is_failing(timeline):
    t = timeline(rate=AutoRate(on=Boom))
    first = t.stats.rate
    tasks = t.add_many(100, ConnectionError)
    assert t.advance(60).stats.rate == first and all(task.exception(0) for task in tasks)


def test_auto_rate_keeps_its_rate_through_a_pause(timeline):
    t = timeline(rate="auto")
    t.add_many(50, takes=0.2)
    t.advance(0.5).queue.pause()
    rate = t.stats.rate
    assert t.advance(60).stats.rate == rate
