"""A bad argument is refused at once, by name and value."""

import asyncio
import math
from concurrent.futures import Executor
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction

import pytest

from taskqueue import AdaptiveRate, AutoRate, Backoff, KeyLimits, Rate, Retry, TaskQueue, aimd
from taskqueue.testing import VirtualClock

NEVER_A_NUMBER = [math.nan, math.inf, True, "3", 10**400]
BAD = {
    "count": [*NEVER_A_NUMBER, 0, -1, 1.5],
    "count or 0": [*NEVER_A_NUMBER, -1, 1.5],
    "positive": [*NEVER_A_NUMBER, 0, -1],
    "delay": [*NEVER_A_NUMBER, -1],
    "number": NEVER_A_NUMBER,
    "fraction": [*NEVER_A_NUMBER, -0.1, 1.1],
    "function": [3, asyncio.sleep],
    "on": [3, int, (KeyError, 3), [KeyError], KeyError(), asyncio.sleep],
    "flag": [1, "no", None],
    "text": [3, " "],
    "object": [3, "three"],
}


def adaptive(**given):
    return AdaptiveRate(**{"min": 1, "max": 2, "per": 1, **given})


def options(**given):
    return TaskQueue().options(**given)


def assign(**given):
    setattr(TaskQueue(), *given.popitem())


ARGUMENTS = [
    (TaskQueue, "count", "concurrency max_size"),
    (TaskQueue, "count or 0", "retry"),
    (TaskQueue, "positive", "max_cooldown timeout deadline"),
    (TaskQueue, "function", "is_failure cooldown_from"),
    (TaskQueue, "text", "name"),
    (TaskQueue, "object", "clock per_key executor rate"),
    (assign, "count", "concurrency"),
    (assign, "object", "rate"),
    (lambda **given: Rate(**{"per": 1, **given}), "count", "count"),
    (lambda **given: Rate(1, **given), "positive", "per"),
    (lambda **given: Rate(1, 1, **given), "flag", "evenly_spaced"),
    (lambda **given: Rate(1, 1, **given), "text", "unit"),
    (adaptive, "count", "min max errors_per_interval"),
    (adaptive, "positive", "per"),
    (adaptive, "flag", "evenly_spaced back_off"),
    (adaptive, "function", "strategy on_change"),
    (adaptive, "on", "on"),
    (adaptive, "object", "timing"),
    (aimd, "count", "increase_by"),
    (aimd, "fraction", "decrease_factor"),
    (AutoRate, "positive", "max"),
    (AutoRate, "on", "on"),
    (AutoRate, "function", "on_change"),
    (Retry, "count or 0", "times"),
    (lambda **given: Retry(1, **given), "on", "on"),
    (lambda **given: Retry(1, **given), "object", "backoff"),
    (Backoff.linear, "delay", "base"),
    (lambda **given: Backoff.fixed(1, **given), "delay", "max_delay"),
    (lambda **given: Backoff.fixed(1, **given), "fraction", "jitter"),
    (lambda **given: Backoff.fixed(1, **given), "function", "random"),
    (lambda **given: Backoff(base=1, **given), "object", "growth"),
    (KeyLimits, "count", "concurrency"),
    (options, "number", "priority"),
    (options, "positive", "cost timeout deadline"),
    (options, "count or 0", "retry"),
    (lambda **given: TaskQueue().stream(int, [], **given), "count", "buffersize"),
    (lambda **given: TaskQueue().stream(int, [], **given), "flag", "ordered progress"),
    (VirtualClock().advance, "delay", "seconds"),
]


@pytest.mark.parametrize(
    ("call", "kind", "name"), [(c, k, n) for c, k, names in ARGUMENTS for n in names.split()]
)
def test_the_error_names_the_argument_and_the_value(call, kind, name):
    for value in BAD[kind]:
        with pytest.raises((TypeError, ValueError), match=f"^{name} must") as raised:
            call(**{name: value})
        assert repr(value) in str(raised.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TaskQueue(rate=5), '"5/s"'),
        (lambda: TaskQueue(executor=Executor()), "concurrency"),
        (lambda: adaptive(min=3), "at most max"),
        (lambda: adaptive(strategy=aimd), "parentheses"),
        (lambda: aimd(decrease_factor=1), "between"),
        (lambda: aimd(decrease_factor=0), "between"),
        (lambda: options(prio=1), "'prio'"),
        (lambda: options(key=[]), "hashable"),
        (lambda: options(cost={"tokens": -1}), r"cost\['tokens'\]"),
        (lambda: options(priority=str).add(int), "priority"),
        (lambda: TaskQueue().add(None), r"add\(f, arg\)"),
        (lambda: TaskQueue().add(asyncio.sleep(1)), r"add_async\(sleep, arg\)"),
        (lambda: TaskQueue().stream(int, 5), "items"),
        (lambda: TaskQueue().stream_async(int, 5), "items"),
    ],
)
def test_common_slips_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_numbers_may_come_in_any_form():
    assert Rate(1e3, timedelta(minutes=1)) == Rate(Decimal(1000), Fraction(60)) == Rate(1000, 60)
    assert type(TaskQueue(4.0).concurrency) is int
