"""What `http_queue` puts together: retries, cooldowns and the rate."""

import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import pytest

from taskqueue import (
    AdaptiveRate,
    Backoff,
    GaveUp,
    KeyLimits,
    Retry,
    TaskFailed,
    TaskQueue,
    TaskTimeout,
    current,
    http_queue,
)
from taskqueue.testing import VirtualClock

from .clients import PATIENCE
from .fakes import ConnectError, Response

Make = Callable[..., TaskQueue]
AT_ONCE = Backoff.fixed(0)


@pytest.fixture
def clock() -> VirtualClock:
    return VirtualClock(patience=0)  # Some tests keep tasks running; the others call `settle`.


@pytest.fixture
def make(clock: VirtualClock) -> Iterator[Make]:
    queues = []

    def make(**options: Any) -> TaskQueue:
        queues.append(http_queue(clock=clock, **options))
        return queues[-1]

    yield make
    for queue in queues:
        queue.abort()


def settle(queue: TaskQueue) -> None:
    """Wait until no task is running."""
    deadline = time.monotonic() + PATIENCE
    while queue.pending:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def attempts(queue: Any, clock: VirtualClock, outcome: object, view: Any = None) -> list[float]:
    """The times at which a task that always has this outcome is started."""
    starts = []

    def send() -> object:
        starts.append(clock.now())
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    task = (view or queue).add(send)
    while not task.done():
        settle(queue)
        clock.advance(0.5)
    task.exception()
    return starts


def test_defaults(make: Make) -> None:
    assert make().concurrency == 32
    assert make().stats().rate is not None
    assert make(rate=None).stats().rate is None
    assert make(per_key=KeyLimits(concurrency=1)).stats().rate is None
    assert make(per_key=KeyLimits(concurrency=1), rate="5/s").stats().rate == 5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("idempotent", 1),
        ("is_failure", 1),
        ("cooldown_from", 1),
        ("retry", -1),
        ("retry", "3"),
        ("retry", True),
    ],
)
def test_bad_arguments(name: str, value: Any) -> None:
    with pytest.raises((TypeError, ValueError), match=name):
        http_queue(**{name: value})


def test_eight_retries_back_off(make: Make, clock: VirtualClock) -> None:
    starts = attempts(make(rate=None), clock, Response(500))
    assert len(starts) == 9
    assert starts[-1] - starts[-2] >= 15  # Virtual seconds.


@pytest.mark.parametrize("retry", [5, Retry(5)])
@pytest.mark.parametrize("on_view", [False, True])
def test_a_count_changes_only_the_count(make: Make, clock: VirtualClock, retry: Any, on_view: bool) -> None:
    queue = make(rate=None) if on_view else make(rate=None, retry=retry)
    view = queue.options(retry=retry) if on_view else None
    starts = attempts(queue, clock, Response(500), view)
    assert len(starts) == 6
    assert starts[-1] - starts[-2] >= 2
    assert len(attempts(queue, clock, Response(500, method="POST"), view)) == 1


def test_a_rule_of_the_users_own_is_kept(make: Make, clock: VirtualClock) -> None:
    queue = make(rate=None, retry=Retry(1, on=KeyError))
    assert len(attempts(queue, clock, KeyError())) == 2
    assert len(attempts(queue, clock, KeyError(), queue.options(retry=2))) == 3


@pytest.mark.parametrize(
    ("idempotent", "response", "count"),
    [
        (True, Response(500, method="POST"), 2),
        (True, Response(404), 1),
        (False, Response(500), 1),
        (False, Response(429), 2),
    ],
)
def test_idempotent(
    make: Make, clock: VirtualClock, idempotent: bool, response: Response, count: int
) -> None:
    assert len(attempts(make(rate=None, retry=1, idempotent=idempotent), clock, response)) == count


@pytest.mark.parametrize(("idempotent", "count"), [(None, 1), (True, 2)])
def test_the_queues_own_timeout(idempotent: bool | None, count: int) -> None:
    with http_queue(rate=None, retry=Retry(1, backoff=AT_ONCE), timeout=0.02, idempotent=idempotent) as queue:
        assert isinstance(queue.add(lambda: current().signal.wait(PATIENCE)).exception(), TaskTimeout)
    assert queue.stats().started == count


@pytest.mark.parametrize(
    "value",
    [Response(404), Response(403), Response(501), None, {"status": 429}, SimpleNamespace(status=503)],
    ids=repr,
)
def test_an_ordinary_result(queue: TaskQueue, value: object) -> None:
    assert queue.add(lambda: value).result() is value


@pytest.mark.parametrize("options", [{}, {"is_failure": lambda _: False}, {"cooldown_from": lambda _: None}])
@pytest.mark.parametrize(
    "response", [Response(429), Response(403, {"X-RateLimit-Remaining": "0"}), Response(502)]
)
def test_a_refusal_is_never_a_result(make: Make, response: Response, options: dict[str, Any]) -> None:
    with pytest.raises(TaskFailed) as caught:
        make(retry=0, **options).add(lambda: response).result()
    assert caught.value.value is response


def test_the_users_own_failures_count_too(make: Make) -> None:
    with pytest.raises(TaskFailed):
        make(is_failure=lambda value: value == "sorry").add(lambda: "sorry").result()


@pytest.mark.parametrize(
    ("hook", "seconds"),
    [
        (lambda _: None, 10),
        (lambda _: 1, 10),
        (lambda _: timedelta(minutes=1), 60),
        (lambda _: "soon", 10),
        (lambda _: 1 / 0, 10),
    ],
)
def test_the_longer_cooldown_holds(make: Make, hook: Any, seconds: float) -> None:
    queue = make(retry=0, cooldown_from=hook)
    queue.add(Response, 429, {"Retry-After": "10"}).exception()
    assert queue.stats().cooldown_remaining == seconds


def test_retry_after_holds_the_whole_queue(make: Make, clock: VirtualClock) -> None:
    queue = make(rate=None, retry=0)
    start = clock.now()
    queue.add(Response, 429, {"Retry-After": "30"}).exception()
    other = queue.add(clock.now)
    clock.advance(29)
    assert queue.size == 1
    clock.advance(1)
    assert other.result(PATIENCE) == start + 30


def test_a_wait_of_over_an_hour_is_never_cut_short(make: Make, clock: VirtualClock, logged: Any) -> None:
    queue = make(retry=0)
    queue.add(Response, 429, {"Retry-After": "7200"}).exception()
    clock.advance(7199)
    assert isinstance(queue.add(int).exception(), GaveUp)
    clock.advance(1)
    assert queue.add(int).result() == 0
    queue.shutdown()
    assert ["7200 s" in logged()[0], "is back" in logged()[1]] == [True, True]


def test_a_keyed_tasks_retry_after_holds_its_key(make: Make) -> None:
    queue = make(retry=0, per_key=KeyLimits(concurrency=2))
    queue.options(key="a").add(Response, 429, {"Retry-After": "30"}).exception()
    held = queue.options(key="a").add(int)
    assert queue.options(key="b").add(int).result(PATIENCE) == 0
    assert not held.done()


@pytest.mark.parametrize("rate", ["auto", AdaptiveRate(50, 150, per=1)], ids=["auto", "adaptive"])
def test_thirty_refusals_in_flight_are_one_cut_and_one_hold(
    make: Make, clock: VirtualClock, rate: Any
) -> None:
    queue = make(retry=0, rate=rate)
    entered, answer = threading.Semaphore(0), threading.Event()

    def send() -> Response:
        entered.release()
        answer.wait(PATIENCE)
        return Response(429, {"Retry-After": "5"})

    tasks = [queue.add(send) for _ in range(30)]
    for _ in tasks:
        while not entered.acquire(timeout=0.001):
            clock.advance(0.1)
    answer.set()
    assert all(isinstance(task.exception(), TaskFailed) for task in tasks)
    assert queue.stats().cooldown_total == pytest.approx(5)
    clock.advance(10)
    assert queue.stats().rate_decreases <= 1


def test_only_throttles_lower_the_automatic_rate(make: Make, clock: VirtualClock) -> None:
    queue = make(retry=1)
    for outcome in [Response(404), KeyError("id")] * 10:
        assert len(attempts(queue, clock, outcome)) == 1
    for outcome in [Response(500), ConnectError()] * 10:
        assert len(attempts(queue, clock, outcome)) == 2
    assert queue.stats().rate_decreases == 0


@pytest.mark.parametrize("live", [False, True])
def test_only_throttles_lower_a_given_adaptive_rate(make: Make, clock: VirtualClock, live: bool) -> None:
    rate = AdaptiveRate(1, 9, per=1, errors_per_interval=1)
    queue = make(retry=0, rate=None if live else rate)
    if live:
        queue.rate = rate
    for response, decreases in ((Response(500), 0), (Response(429), 1)):
        attempts(queue, clock, response)
        clock.advance(2)
        assert queue.stats().rate_decreases == decreases


def test_a_rates_own_rule_is_kept(make: Make, clock: VirtualClock) -> None:
    queue = make(retry=0, rate=AdaptiveRate(1, 9, per=1, errors_per_interval=1, on=KeyError))
    attempts(queue, clock, KeyError())
    clock.advance(2)
    assert queue.stats().rate_decreases == 1
