"""`stats()` as Prometheus metrics."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, get_args

try:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError(
        "taskqueue.prometheus needs prometheus-client: pip install prometheus-client"
    ) from error

from ._api.queue import TaskQueue
from ._values.events import Event
from ._values.stats import Reason, RequestStats, State

__all__ = ["QueueCollector"]

# A figure of `_figures_of`, its metric, and its help.
_GAUGES = [
    ("waiting", "waiting", "Tasks waiting, for a first attempt or a retry."),
    ("running", "running", "Tasks that hold a slot."),
    ("concurrency", "concurrency", "The cap now in force."),
    ("rate", "rate", "Starts per interval that the first limit allows now."),
    ("rate_per_second", "rate_per_second", "The rate, per second."),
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
    *(
        (
            f"requests_{name}",
            f"requests_{name}",
            f"As taskqueue_{name}, for the requests of attached clients.",
        )
        for name in vars(RequestStats())
    ),
]
# A figure that has an amount for each value of a label, that label, and its help.
_LABELLED_GAUGES = [
    ("state", "state", "1 for the state it is in."),
    ("limited_by", "reason", "1 for what holds the waiting tasks back."),
    ("spent", "unit", "The total so far in each unit."),  # It falls when an estimate proves too high.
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
        snapshots = {queue.name: _figures_of(queue) for queue in self._queues}
        for kind, rows in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, metric, description in rows:
                family = kind(f"taskqueue_{metric}", description, labels=["queue"])
                for name, figures in snapshots.items():
                    if figures[field] is not None:
                        family.add_metric([name], figures[field])
                yield family
        for field, label, description in _LABELLED_GAUGES:
            family = GaugeMetricFamily(f"taskqueue_{field}", description, labels=["queue", label])
            for name, figures in snapshots.items():
                for value, amount in figures[field].items():
                    family.add_metric([name, value], amount)
            yield family
        yield from self._histograms()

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


def _figures_of(queue: TaskQueue) -> dict[str, Any]:
    """The fields of its `Stats`, in the form that the tables above name."""
    stats = queue.stats()
    rate, period = queue._engine.lock.read(queue._engine.scheduler.snapshots.rate)
    return {
        **vars(stats),
        **{f"requests_{name}": count for name, count in vars(stats.requests).items()},
        "rate_per_second": None if rate is None else rate / period,
        "state": {state.value: stats.state == state for state in State},
        "limited_by": {reason: stats.limited_by == reason for reason in get_args(Reason)},
    }
