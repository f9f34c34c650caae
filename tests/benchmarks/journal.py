"""What a journal costs, how a resumed job scales, and a job that is killed a hundred times."""

import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.streams.killed_job import kill_and_resume
from tests.support.scripts import run_python

# Each run has a process of its own, so that its peak memory is its own.
_JOB = """
import asyncio, logging, resource, sys, time
from taskqueue import TaskQueue

logging.disable()
style, count, path = sys.argv[1], int(sys.argv[2]), sys.argv[3]
rows = ({"id": n, "text": f"the text of row {n}"} for n in range(count))

def label(row):
    return {"label": "positive", "score": row["id"] / 7}

async def label_async(row):
    return label(row)

async def count_async(results):
    done = 0
    async for _, task in results:
        done += task.exception() is None
    return done

queue, began = TaskQueue(32), time.perf_counter()
if style == "batches of 500":
    stream = queue.stream(lambda batch: list(map(label, batch)), rows, journal=path, batch=500)
    done = sum(task.exception() is None for _, task in stream)
elif style == "stream":
    done = sum(task.exception() is None for _, task in queue.stream(label, rows, journal=path))
else:
    done = asyncio.run(count_async(queue.stream_async(label_async, rows, journal=path)))
took = time.perf_counter() - began
assert done == count
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(took, time.process_time(), peak, queue.stats().started)
"""
_TABLE_JOB = """
import sys, time
import numpy, pandas
from taskqueue import TaskQueue

kind, columns, path = sys.argv[1], int(sys.argv[2]), sys.argv[3]
if kind.endswith("texts"):
    texts = ["x" * 993 + f"{n:07}" for n in range(1_000_000)]
    table = pandas.DataFrame({"text": texts}, dtype=object if "object" in kind else None)
else:
    table = numpy.ones((125_000_000 // columns, columns))
    table = pandas.DataFrame(table, copy=False) if kind == "DataFrame" else table

began, cpu_began = time.perf_counter(), time.process_time()
with TaskQueue(1) as queue, queue.stream(lambda n: len(table) + n, [1], journal=path) as results:
    next(results)
    print(time.perf_counter() - began, time.process_time() - cpu_began)
"""
_TARGET = 10_000


def run(style, count, path):
    """Returns the seconds taken, those of CPU time, the peak memory in MB, and the number of calls."""
    done = run_python("-c", _JOB, style, str(count), path, timeout=None)
    assert done.returncode == 0, done.stderr
    took, cpu, peak, calls = done.stdout.split()
    return float(took), float(cpu), int(peak) / 1e6, int(calls)


def throughput_and_resuming(style, sizes=(100_000, 1_000_000)):
    for count in sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "job.db")
            took, cpu, peak, _ = run(style, count, path)
            verdict = "met" if count / took >= _TARGET else "MISSED"
            print(
                f"{style}, {count:,} items: {count / took:,.0f} stored a second "
                f"(target {_TARGET:,}: {verdict}), {count / cpu:,.0f} a CPU second, "
                f"peak {peak:.0f} MB, file {os.path.getsize(path) / 1e6:.0f} MB"
            )
            took, _, peak, calls = run(style, count, path)
            print(
                f"  resumed: {took / count * 1e6:.1f} µs an item, peak {peak:.0f} MB, {calls} calls",
                flush=True,
            )


def start_with_a_large_table():
    tables = [("ndarray", 100), ("DataFrame", 10), ("DataFrame", 100), ("DataFrame", 1000)]
    for kind, columns in (*tables, ("DataFrame of texts", 1), ("DataFrame of object texts", 1)):
        with tempfile.TemporaryDirectory() as folder:
            done = run_python("-c", _TABLE_JOB, kind, str(columns), os.path.join(folder, "job.db"))
        assert done.returncode == 0, done.stderr
        took, cpu = map(float, done.stdout.split())
        print(
            f"a function that names a 1 GB {kind} of {columns} columns: first result after {took:.2f} s "
            f"(target 5 s: {'met' if took < 5 else 'MISSED'}), {cpu:.2f} s of CPU time",
            flush=True,
        )


def killed(style, kills=100):
    with tempfile.TemporaryDirectory() as folder:
        report = kill_and_resume(Path(folder), style, kills)
    print(
        f"{style}, killed {kills} times: {report.items:,} results exactly once: {report.is_complete}; "
        f"{report.repeated} calls made again, at most {report.most_repeated} for one kill "
        f"({report.slots} slots), {report.yielded_then_repeated} of them after being yielded",
        flush=True,
    )


def main():
    if find_spec("pandas"):
        start_with_a_large_table()
    else:
        print("The start with a 1 GB table is not measured: pip install pandas")
    for style in ("stream", "stream_async", "batches of 500"):
        throughput_and_resuming(style)
    for style in ("threads", "asyncio"):
        killed(style)
