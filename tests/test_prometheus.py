import dataclasses

import pytest

from taskqueue import TaskQueue
from tests.support.scripts import run_script
from tests.support.tasks import Boom

prometheus_client = pytest.importorskip("prometheus_client")
from prometheus_client.parser import text_string_to_metric_families  # noqa: E402

from taskqueue.prometheus import QueueCollector  # noqa: E402


def test_every_figure_is_exported_under_its_queues_name(timeline):
    name = 'odd "name"\\\n'
    t, registry = timeline(rate="4/s", retry=1, name=name), prometheus_client.CollectorRegistry()
    registry.register(QueueCollector(t.queue, TaskQueue(name="plain")))
    t.add(Boom, "ok")
    t.advance(1).queue.cooldown_for(7)
    t.add_many(3)
    t.advance(1).queue.pause()

    text = prometheus_client.generate_latest(registry).decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    figures = {s.name.removeprefix("taskqueue_"): s.value for s in samples if s.labels == {"queue": name}}
    assert {name: value for name, value in figures.items() if value} == {
        "waiting": 3,
        "rate": 4,
        "cooldown_remaining_seconds": 6,
        "started_total": 2,
        "succeeded_total": 1,
        "failed_total": 1,
        "retried_total": 1,
        "cooldowns_total": 1,
        "cooldown_seconds_total": 7,
    }
    assert len(figures) + len({"state", "limited_by", "concurrency"}) == len(dataclasses.fields(t.stats))
    states = {s.labels["queue"]: s.labels["state"] for s in samples if "state" in s.labels and s.value}
    assert states == {name: "paused", "plain": "running"}


def test_queues_that_could_not_be_told_apart_are_refused():
    with pytest.raises(ValueError, match="name of their own"):
        QueueCollector(TaskQueue(name="same"), TaskQueue(name="same"))
    with pytest.raises(TypeError, match="TaskQueue"):
        QueueCollector([TaskQueue()])


@pytest.mark.parametrize(
    ("ours", "theirs", "line"),
    [
        ("prometheus", "prometheus_client", "pip install prometheus-client"),
        ("redis", "redis", "pip install redis"),
    ],
)
def test_a_missing_extra_is_named(ours, theirs, line):
    assert line in run_script(f"sys.modules[{theirs!r}] = None; import taskqueue.{ours}").stderr
