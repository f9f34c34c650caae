"""`stats()` as Prometheus metrics."""

from collections.abc import Iterator

try:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError(
        "taskqueue.prometheus needs prometheus-client: pip install prometheus-client"
    ) from error

from ._queue import TaskQueue
from ._stats import State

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
    ("throttled", "throttled", "Failed attempts that meant too fast."),
    ("retried", "retried", "Failed attempts that were given another try."),
    ("cancelled", "cancelled", "Tasks cancelled one by one."),
    ("rate_increases", "rate_increases", "Times an adaptive rate went up."),
    ("rate_decreases", "rate_decreases", "Times an adaptive rate went down."),
    ("cooldowns", "cooldowns", "Cooldowns that moved the end later."),
    ("cooldown_total", "cooldown_seconds", "Time that cooldowns added."),
]


class QueueCollector(Collector):
    """Exports each queue's `stats()`, with its name as the label `queue`. Register one for all queues."""

    def __init__(self, *queues: TaskQueue) -> None:
        for queue in queues:
            if not isinstance(queue, TaskQueue):
                raise TypeError(f"queues must each be a TaskQueue, not {queue!r}")
        names = [queue.name for queue in queues]
        if len(set(names)) < len(names):
            raise ValueError(f"queues must each have a name of their own, not {names}")
        self._queues = queues

    def collect(self) -> Iterator[Metric]:
        snapshots = {queue.name: queue.stats() for queue in self._queues}
        for kind, rows in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, metric, description in rows:
                family = kind(f"taskqueue_{metric}", description, labels=["queue"])
                for name, stats in snapshots.items():
                    if (value := getattr(stats, field)) is not None:
                        family.add_metric([name], value)
                yield family
        states = GaugeMetricFamily("taskqueue_state", "1 for the state it is in.", labels=["queue", "state"])
        for name, stats in snapshots.items():
            for state in State:
                states.add_metric([name, state.value], stats.state is state)
        yield states
