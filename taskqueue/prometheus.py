"""`stats()` as Prometheus metrics."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import fields
from itertools import accumulate
from typing import get_args

try:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError(
        "taskqueue.prometheus needs prometheus-client: pip install prometheus-client"
    ) from error

from ._api.queue import TaskQueue
from ._values.events import Event
from ._values.stats import Reason, RequestStats, State, Stats

__all__ = ["QueueCollector"]

# A field of `Stats`, its metric, and its help.
_GAUGES = [
    ("waiting", "waiting", "Tasks waiting, for a first attempt or a retry."),
    ("running", "running", "Tasks that hold a slot."),
    ("concurrency", "concurrency", "The cap now in force."),
    ("rate", "rate", "Starts per interval that the first limit allows now."),
    ("cooldown_remaining", "cooldown_remaining_seconds", "Time until the cooldown ends."),
]
_COUNTERS = [
    ("started", "started", "Attempts begun."),
    ("succeeded", "succeeded", "Attempts that succeeded."),
    ("failed", "failed", "Attempts that failed."),
    ("throttled", "throttled", 'Failed attempts that meant "too fast".'),
    ("retried", "retried", "Failed attempts that were given another try."),
    ("cancelled", "cancelled", "Tasks cancelled one by one."),
    ("rate_increases", "rate_increases", "Times an adaptive rate went up."),
    ("rate_decreases", "rate_decreases", "Times an adaptive rate went down."),
    ("cooldowns", "cooldowns", "Cooldowns that moved the end later."),
    ("cooldown_total", "cooldown_seconds", "Time that cooldowns added."),
]
# Fields of `Stats` that have one of a few values. Each value gets a label.
_CHOICES = [
    ("state", "state", [state.value for state in State], "1 for the state it is in."),
    ("limited_by", "reason", get_args(Reason), "1 for what holds the waiting tasks back."),
]
# A field of `Event`, its metric, and its help.
_HISTOGRAMS = [
    ("waited", "waiting_seconds", "Time that attempts waited to start."),
    ("duration", "running_seconds", "Time that attempts ran."),
]
_BOUNDS = (
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    10.0,
    30.0,
    60.0,
    120.0,
    300.0,
    900.0,
    3600.0,
)


class _Timings:
    """One queue's histograms. It hears of one event at a time, so it needs no lock."""

    def __init__(self, queue: TaskQueue) -> None:
        self.engine = queue._engine
        self.counts = {field: [0] * (len(_BOUNDS) + 1) for field, _, _ in _HISTOGRAMS}
        self.sums = dict.fromkeys(self.counts, 0.0)
        self.engine.listen(self._observe)

    def _observe(self, event: Event) -> None:
        for field, counts in self.counts.items():
            if (seconds := getattr(event, field)) is not None:
                counts[bisect_left(_BOUNDS, seconds)] += 1
                self.sums[field] += seconds


class QueueCollector(Collector):
    """Exports each queue's `stats()`, with its name as the label `queue`. Register one for all queues.

    The histograms count from when the collector is made.
    """

    def __init__(self, *queues: TaskQueue) -> None:
        for queue in queues:
            if not isinstance(queue, TaskQueue):
                raise TypeError(f"queues must each be a TaskQueue, not {queue!r}")
        names = [queue.name for queue in queues]
        if len(set(names)) < len(names):
            raise ValueError(f"queues must each have a name of their own, not {names}")
        self._queues = queues
        self._timings = {queue.name: _Timings(queue) for queue in queues}

    def collect(self) -> Iterator[Metric]:
        snapshots = {queue.name: queue.stats() for queue in self._queues}
        for kind, rows in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, metric, description in rows:
                family = kind(f"taskqueue_{metric}", description, labels=["queue"])
                for name, stats in snapshots.items():
                    if (value := getattr(stats, field)) is not None:
                        family.add_metric([name], value)
                yield family
        for field, label, values, description in _CHOICES:
            choices = GaugeMetricFamily(f"taskqueue_{field}", description, labels=["queue", label])
            for name, stats in snapshots.items():
                for value in values:
                    choices.add_metric([name, value], getattr(stats, field) == value)
            yield choices
        yield from _counts_of_requests(snapshots)
        yield _spending(snapshots)
        yield self._rates_per_second()
        yield from self._histograms()

    def _rates_per_second(self) -> Metric:
        family = GaugeMetricFamily("taskqueue_rate_per_second", "The rate, per second.", labels=["queue"])
        for queue in self._queues:
            rate, period = queue._engine.lock.read(queue._engine.scheduler.snapshots.rate)
            if rate is not None:
                family.add_metric([queue.name], rate / period)
        return family

    def _histograms(self) -> Iterator[Metric]:
        for queue in self._queues:
            if self._timings[queue.name].engine is not queue._engine:  # A forked child counts afresh.
                self._timings[queue.name] = _Timings(queue)
        for field, metric, description in _HISTOGRAMS:
            family = HistogramMetricFamily(f"taskqueue_{metric}", description, labels=["queue"])
            for name, timings in self._timings.items():
                buckets = zip([*map(str, _BOUNDS), "+Inf"], accumulate(timings.counts[field]), strict=True)
                family.add_metric([name], list(buckets), timings.sums[field])
            yield family


def _counts_of_requests(snapshots: dict[str, Stats]) -> Iterator[Metric]:
    for field in fields(RequestStats):
        description = f"As taskqueue_{field.name}, for the requests of attached clients."
        family = CounterMetricFamily(f"taskqueue_requests_{field.name}", description, labels=["queue"])
        for name, stats in snapshots.items():
            family.add_metric([name], getattr(stats.requests, field.name))
        yield family


def _spending(snapshots: dict[str, Stats]) -> Metric:
    """It is a gauge, as a total falls when an estimate proves too high."""
    family = GaugeMetricFamily("taskqueue_spent", "The total so far in each unit.", labels=["queue", "unit"])
    for name, stats in snapshots.items():
        for unit, amount in stats.spent.items():
            family.add_metric([name, unit], amount)
    return family
