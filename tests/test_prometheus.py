import dataclasses

import pytest

from taskqueue import TaskQueue
from tests.support.scripts import run_script
from tests.support.tasks import Boom

prometheus_client = pytest.importorskip("prometheus_client")
from prometheus_client.parser import text_string_to_metric_families  # noqa: E402

from taskqueue.prometheus import QueueCollector  # noqa: E402


def scrape(collector):
    registry = prometheus_client.CollectorRegistry()
    registry.register(collector)
    text = prometheus_client.generate_latest(registry).decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


@pytest.mark.no_blocks
def test_every_figure_is_exported_under_its_queues_name(timeline):
    name = 'odd "name"\\\n'
    t = timeline(5, rate="240/min", retry=1, name=name)
    t.add(Boom, "ok")
    t.advance(1).queue.cooldown_for(7)
    t.add_many(3)
    t.advance(1).queue.pause()

    samples = scrape(QueueCollector(t.queue, TaskQueue(name="plain")))
    assert len({(s.name, *s.labels.values()) for s in samples}) == len(samples)
    figures = {s.name.removeprefix("taskqueue_"): s.value for s in samples if s.labels == {"queue": name}}
    assert {name: value for name, value in figures.items() if value} == {
        "waiting": 3,
        "concurrency": 5,
        "rate": 240,
        "rate_per_second": 4,
        "cooldown_remaining_seconds": 6,
        "started_total": 2,
        "succeeded_total": 1,
        "failed_total": 1,
        "retried_total": 1,
        "cooldowns_total": 1,
        "cooldown_seconds_total": 7,
    }
    exported = {sample.name.removeprefix("taskqueue_").replace("_seconds", "") for sample in samples}
    names = [field.name for field in dataclasses.fields(t.stats) if field.name != "requests"]
    names += [f"requests_{field.name}" for field in dataclasses.fields(t.stats.requests)]
    assert [name for name in names if not exported & {name, f"{name}_total"}] == []
    states = {s.labels["queue"]: s.labels["state"] for s in samples if "state" in s.labels and s.value}
    assert states == {name: "paused", "plain": "running"}
    assert [s.labels for s in samples if "reason" in s.labels and s.value] == [
        {"queue": name, "reason": "paused"}
    ]


@pytest.mark.no_blocks
def test_the_histograms_have_each_attempts_wait_and_run(timeline):
    t = timeline(1)
    collector = QueueCollector(t.queue)
    t.add(takes=2)
    t.add(Boom, takes=5).add_done_callback(lambda task: task.exception())
    t.add().cancel()
    t.advance(10)
    figures = {(s.name.removeprefix("taskqueue_"), s.labels.get("le")): s.value for s in scrape(collector)}
    for metric, total, counts in (("waiting", 2, [1, 2, 2, 2]), ("running", 7, [0, 1, 2, 2])):
        assert (figures[f"{metric}_seconds_count", None], figures[f"{metric}_seconds_sum", None]) == (
            2,
            total,
        )
        assert [
            figures[f"{metric}_seconds_bucket", bound] for bound in ("1.0", "2.5", "5.0", "+Inf")
        ] == counts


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
